"""Label cells as several labels, as numbers and as ratings."""

import datasets
import openpyxl
import pytest
from data.samples import assistant, opened, sequences, user

from snugtune.spec.errors import InputError


def rows(cells, column="label"):
    return [{"text": f"row {n}", column: cell} for n, cell in enumerate(cells)]


def sets(data):
    return [{data.labels[index] for index in example.label} for example in data.whole]


BOTH, CARD, BILLING = {"billing", "card"}, {"card"}, {"billing"}


@pytest.mark.parametrize(
    ("cells", "fields", "expected"),
    [
        (["billing,card", "card,billing", "login"], {}, [BOTH, BOTH, {"login"}]),
        (["billing", "card; billing", "card", "card | billing", ""], {}, [BILLING, BOTH, CARD, BOTH, set()]),
        ([["billing", "card"], [], "card", None], {}, [BOTH, set(), CARD, set()]),
        (['["billing", "card"]', "['card']", "[]", "['card' 'billing']"], {}, [BOTH, CARD, set(), BOTH]),
        ([{"billing": True, "card": 1}, {"billing": False, "card": 1}], {}, [BOTH, CARD]),
        ([[1.0, 0.0, 1.0], [0, 1, 0], [0, 0, 0]], {}, [{"0", "2"}, {"1"}, set()]),
        (["[1. 0. 1.]", "[0. 1. 0.]"], {}, [{"0", "2"}, {"1"}]),
        (["[billing, card]", "[card]", "[billing]"], {}, [BOTH, CARD, BILLING]),
        (["('billing', 'card')", "('card',)", "()", "{billing,card}", "set()"], {}, [BOTH, CARD, set(), BOTH, set()]),
        (["1,0,1", "0,1,0", ["1", "0", "0"]], {}, [{"0", "2"}, {"1"}, {"0"}]),
        ([[0, 1], [1], [3, 27]], {}, [{"0", "1"}, {"1"}, {"3", "27"}]),
        (["1,0", "1", "0,1,2", "0,2,1"], {}, [{"0", "1"}, {"1"}, {"0", "1", "2"}, {"0", "1", "2"}]),
        (["A, B; C", "A, B", "C"], {}, [{"A, B", "C"}, {"A, B"}, {"C"}]),
        ([["A, B", "C"], ["C"]], {}, [{"A, B", "C"}, {"C"}]),
        (["billing,card", "login", " "], {"multi_label": True}, [BOTH, {"login"}, set()]),
    ],
)
def test_several_labels_are_read_and_the_filled_job_reads_them_alike(cells, fields, expected):
    data = opened(rows(cells), **fields)
    assert data.job.multi_label and sets(data) == expected
    assert opened(rows(cells), multi_label=True).fingerprint == data.fingerprint


def test_several_labels_are_found_after_the_first_rows():
    data = opened(rows(["billing", "card"] * 80 + ["card,billing"]))
    assert sets(data)[-2:] == [CARD, BOTH] and any("read as several labels" in note for note in data.notes)


@pytest.mark.parametrize(
    "cells", [["billing,card", "login"], ["Paris, Texas", "Austin, Texas"], ["a; b", "c"], ["1,5", "1", "5", "2,5"]]
)
def test_cells_that_could_be_either_are_refused_until_the_job_says(cells):
    with pytest.raises(InputError, match=r"--multi-label .* --no-multi-label"):
        opened(rows(cells))
    assert sorted(opened(rows(cells), multi_label=False).labels) == sorted(cells)


def test_a_name_with_a_comma_is_one_class_with_a_note():
    data = opened(rows(["Arts, Crafts", "Music", "2,0"]))
    assert data.label_values == (2, "Arts, Crafts", "Music") and not data.job.multi_label
    assert any('"Arts, Crafts" is read as one class' in note for note in data.notes)


def test_an_empty_cell_is_not_left_out_of_rows_that_turn_out_to_have_several_labels():
    cells = ["a", "b"] * 60 + ["", "b,a"]
    with pytest.raises(InputError, match="changes which rows are bad"):
        opened(rows(cells), skip_bad_rows=True)
    assert sets(opened([*rows(cells[::-1]), {"label": "a"}], skip_bad_rows=True))[:2] == [{"a", "b"}, set()]


@pytest.mark.parametrize("run_format", [1, 2])
def test_an_older_run_keeps_its_classes(run_format):
    assert opened(rows(["a,b", "b,a", "a", "1,0"]), run_format=run_format).label_values == (1, "a", "a,b", "b,a")


def test_a_list_of_class_labels_keeps_its_names():
    kinds = {"text": datasets.Value("string"), "labels": datasets.Sequence(datasets.ClassLabel(names=["x", "y", "z"]))}
    table = datasets.Dataset.from_list(rows([[0, 2], [1], []], "labels"), datasets.Features(kinds))
    assert sets(opened(table)) == [{"x", "z"}, {"y"}, set()]


def test_a_rare_label_among_common_ones_is_both_held_out_and_trained_on():
    cells = ["a", "b", "a,b"] * 40 + ["a,rare", "b,rare", "rare,a", "a,b,rare", "rare,b", "lone,a"]
    for seed in range(5):
        data = opened(rows(cells), seed=seed, eval_fraction=0.05)
        held, trained = ({data.labels[n] for row in split for n in row.label} for split in (data.held_out, data.train))
        assert held == {"a", "b", "rare"} and trained == {*held, "lone"}
    assert data.job.epochs > 1 and not data.job.balance_classes


@pytest.mark.parametrize(
    ("cells", "fields", "expected"),
    [
        ([1, 4.5, "-3", "1e3", ".5"], {}, [1, 4.5, -3, 1000, 0.5]),
        (["3,5", "1.234", "1.234,50", "1 000", "0,125"], {}, [3.5, 1234, 1234.5, 1000, 0.125]),
        (["$1,234", "-$5", "$1,234,567.5"], {}, [1234, -5, 1234567.5]),
        (["950", "1,200", "1,234"], {}, [950, 1200, 1234]),
        (["950 €", "1.200 €"], {}, [950, 1200]),
        (["1.250", "7"], {}, [1.25, 7]),
        (["19%", "2.5 %"], {}, [19, 2.5]),
        (["1,234", "2,345"], {"decimal_mark": "comma"}, [1.234, 2.345]),
    ],
)
def test_values_are_read_as_people_write_them(cells, fields, expected):
    assert [row.label for row in opened(rows(cells, "price"), task="regress", **fields).whole] == expected


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["1,234", "2,345"], "--decimal-mark"),
        (["3.5", "3,5"], "row 2.*decimal mark"),
        (["$3", "4 €"], "row 2.*another unit"),
        (["19%", "0.2"], "row 2.*another unit"),
        ([1, "many"], "row 2.*not a number"),
        ([1, True], "row 2.*not a number"),
        ([1, float("inf")], "row 2.*too large"),
        ([1, None], "row 2.*empty"),
        ([3, 3.0], "every value to train on is 3"),
        ([1999, 2001], "has no bias"),
    ],
)
def test_values_that_cannot_be_learned_are_refused(cells, message):
    with pytest.raises(InputError, match=message):
        opened(rows(cells), task="regress")


def test_a_table_with_decimal_commas_is_read(tmp_path):
    (tmp_path / "stars.csv").write_text("Review;Stars\nGut, aber teuer;3,5\nSchlecht;1\n")
    assert [row.label for row in opened(str(tmp_path / "stars.csv"), task="regress").whole] == [3.5, 1]


def test_of_two_columns_of_numbers_neither_is_taken_unasked():
    both = [row | {"stars": n} for n, row in enumerate(rows([3, 9], "price"))]
    with pytest.raises(InputError, match="--label-column"):
        opened(both, task="regress")
    assert opened(both, task="regress", label_column="stars").tally.spread == (0.5, 0.5)


@pytest.mark.parametrize(
    ("form", "fields"),
    [
        (lambda answer, good: {"prompt": "Hi", "completion": answer, "label": good}, {}),
        (lambda answer, good: {"prompt": [user("Hi")], "completion": [assistant(answer)], "label": int(good)}, {}),
        (lambda answer, good: {"instruction": "Hi", "output": answer, "kto_tag": str(good)}, {}),
        (
            lambda answer, good: {
                "messages": [user("a"), assistant("b"), user("Hi"), assistant(answer)],
                "vote": "thumbs up" if good else "thumbs down",
            },
            {"label_column": "vote"},
        ),
    ],
)
def test_rated_answers_train_their_last_answer(form, fields):
    data = opened([form("Yes", True), form("No", False)], task="kto", **fields)
    assert [(sequences(row)[0][1], row.label) for row in data.whole] == [("Yes<|im_end|>", 1), ("No<|im_end|>", 0)]
    assert all(len(row.branches) == 1 for row in data.whole)


def test_very_uneven_ratings_are_weighted_to_count_the_same():
    rated = [{"prompt": f"{n}?", "completion": "a", "label": n < 8} for n in range(10)]
    job = opened(rated, task="kto").job
    assert (job.desirable_weight, job.undesirable_weight) == (0.625, 2.5)
    assert opened(rated, task="kto", desirable_weight=1).job.undesirable_weight is None
    with pytest.raises(InputError, match=r"row 1.*neither good nor bad"):
        opened([row | {"label": 4} for row in rated], task="kto")


@pytest.mark.parametrize(
    ("cells", "task", "said"),
    [
        (["1.200 €", "12.500 €"], "regress", "row 1: .* two ways"),
        (["950", "1.200"], "regress", "row 2: .* two ways"),
        (["1", "2"] * 50 + ["1.234", "1.234,50"], "regress", "row 102: .* decimal mark is"),
        ([[1, 0, 1], [0, 1, 0], [1]], "classify", "row 3: .* for each of 3 labels"),
        ([[1, 0, 1], [-1, -1, -1]], "classify", "row 2: .* other than 0, 1"),
        ([[]] * 100 + [[1, 0, 1]], "classify", "row 101: .* which the first rows do not"),
    ],
)
def test_a_cell_that_could_be_misread_is_refused(cells, task, said):
    with pytest.raises(InputError, match=said):
        opened(rows(cells), task=task)


def test_a_neutral_rating_is_not_taken_for_a_bad_one():
    with pytest.raises(InputError, match=r"row 2: .* beside -1"):
        opened([{"prompt": "a", "completion": "b", "label": rating} for rating in (1, 0, -1)], task="kto")


def test_a_value_is_the_sheets_own_number_and_a_percentage_is_never_in_the_thousands(tmp_path):
    book, formats = openpyxl.Workbook(), {-950: "#,##0;[Red]#,##0", 1.26: "0", 1_200_000: "#,##0,", 0.194: "0%"}
    book.active.append(["text", "label"])
    for number, (value, shown_as) in enumerate(formats.items(), 2):
        book.active.append([f"row {number}", value])
        book.active.cell(number, 2).number_format = shown_as
    book.save(tmp_path / "values.xlsx")
    assert [each.label for each in opened(tmp_path / "values.xlsx", task="regress").whole] == [-950, 1.26, 1.2e6, 19.4]
    assert [each.label for each in opened(rows(["87.500%", "100%"]), task="regress").whole] == [87.5, 100]
