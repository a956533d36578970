"""Several columns in one input, and the columns that are left over."""

import pandas as pd
import pytest
from data.samples import assistant, contents, only, opened, text, tokenizer, user
from hypothesis import given
from hypothesis import strategies as st

from snugtune.spec.errors import InputError

QA = {"question": "How many goats?", "answer": "Nine."}
PROSE = "The goats are kept in the east pen."


def asked(row, **fields):
    return only(row, **fields).query


def test_public_sets_work_as_published():
    dolly = {"instruction": "How many?", "context": PROSE, "response": "Nine.", "category": "closed_qa"}
    data = opened([dolly, dolly | {"context": ""}])
    assert (data.task, [each.query for each in data.train]) == ("sft", [f"How many?\n\n{PROSE}", "How many?"])
    assert '"context" follows the prompt' in data.notes[0]
    alpaca = {"instruction": "Count.", "input": "A pen.", "output": "Nine."}
    written = "Do the task.\n\n### Instruction:\n{instruction}\n\n### Input:\n{input}\n\n### Response:\n{output}"
    assert asked(alpaca | {"text": written.format(**alpaca)}) == "Count.\n\nA pen."


@pytest.mark.parametrize(
    "extra",
    [
        {"prompt_id": "9f3a", "createdAt": "Mon Jan 4 14:34:46 UTC 2027", "score": 0.5, "url": "https://example.com/a"},
        {"source": "A Farmer's Guide to Keeping Goats", "chosen_model": "goat-7b", "tags": ["farm", "count"]},
        {"customer": "Ada Byron", "answer_length": 5, "weight": 1, "images": [], "context": None},
        {"final_answer": "nine.", "metadata": {"note": PROSE}},
    ],
)
def test_metadata_passes_with_a_note(extra):
    data = opened([QA | extra])
    assert [each.query for each in data.train] == [QA["question"]]
    assert f'columns not used: "{next(iter(extra))}"' in data.notes[0]


@pytest.mark.parametrize(
    ("extra", "advice"),
    [
        ({"title": "Goats, ewes"}, r"--prompt-template '\{question\}\\n\\n\{title\}'"),
        ({"choices": ["Nine", "Ten"]}, "--prompt-template"),
        ({"Complex_CoT": "Count them"}, "rename it to reasoning_content"),
        ({"xyz": PROSE}, "--answer-column xyz"),
        ({"xyz": "山羊は東の囲いで飼われています"}, "--answer-column xyz"),
        ({"my notes": {"first": [PROSE]}}, "--ignore-columns 'my notes'"),
        ({"source": PROSE * 5}, "--ignore-columns source"),
        ({"history": "They met."}, "--ignore-columns history"),
        ({"images": ["a.png"]}, "cannot be read here"),
        ({"kto_tag": False}, "first remove"),
        ({"weight": 0.5}, "first remove"),
        ({"label": False}, "first remove"),
    ],
)
def test_content_stops_the_job_until_it_is_settled(extra, advice):
    (name,) = extra
    rows = [QA] * 150 + [QA | extra]  # Columns are told from the first hundred rows.
    with pytest.raises(
        InputError, match=f'(?s)row 151: the column "{name.lower().replace(" ", "_")}" would not be used'
    ):
        opened(rows, task="sft", skip_bad_rows=True)
    with pytest.raises(InputError, match=advice):
        opened(rows[-1:], task="sft")
    assert opened(rows, task="sft", ignore_columns=[name]).train.rows == 151


@pytest.mark.parametrize(
    "row",
    [
        {"system": "Be kind.", "messages": [{"role": "system", "content": "Be brief."}, user("q"), assistant("a")]},
        {"prompt": [user("q")], "input": "A pen.", "completion": "a"},
        {"prompt": "Another question?", "chosen": [user("q"), assistant("a")], "rejected": [user("q"), assistant("b")]},
        {"text": "Goats.", "system": "Be brief."},
    ],
)
def test_a_known_column_that_has_no_place_is_not_dropped(row):
    with pytest.raises(InputError, match="would not be used"):
        opened([row])


@given(st.dictionaries(st.sampled_from(["context", "input", "system", "hint", "abc", "passage"]), st.integers(0, 9)))
def test_prose_is_trained_on_or_refused(columns):
    extra = {name: f"{PROSE} There are {count} in {name}." for name, count in columns.items()}
    try:
        found = only(QA | extra)
    except InputError:
        assert extra.keys() & {"hint", "abc"}
    else:
        assert all(cell in text(found.trunk) for cell in extra.values())


def test_columns_feed_a_reward_but_pictures_do_not():
    row = QA | {"solution": PROSE, "context": "A pen."}
    found = only(row, task="grpo", reward=len, max_new_tokens=4)
    assert (found.query, set(found.columns)) == ("How many goats?\n\nA pen.", {"answer", "solution", "context"})
    with pytest.raises(InputError, match="cannot be read here"):
        only(row | {"image": "a.png"}, task="grpo", reward=len, max_new_tokens=4)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{Sub Title}: {question}", "{x}: How many goats?"),
        ("{{{n}}}\\n{options}", "{9}\nNine\nTen"),
        ("{pen.side} {options[1]} {pen}", 'east Ten {"side": "east"}'),
    ],
)
def test_a_template_composes_the_prompt(template, expected):
    row = QA | {"sub title": "{x}", "n": 9, "options": ["Nine", "Ten"], "pen": {"side": "east"}}
    assert asked(row, prompt_template=template, ignore_columns="question,sub title,options") == expected


def test_a_template_composes_texts_to_classify_or_continue():
    frame = pd.DataFrame({"title": ["A", None], "body": ["b", "c"], "label": [0, 1]})
    assert contents(opened(frame, prompt_template="{title}|{body}")) == [("A|b", "0"), ("|c", "1")]
    assert contents(opened(frame[["title", "body"]], prompt_template="{title}|{body}"))[0] == ("A|b</s>", ())


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{qestion}", 'column "qestion", which is not there. Did you mean "question"'),
        ("{{question}}", "names no column"),
        ("{question", "cannot be read"),
        ("{question!r}", "more or less than"),
        ("{question.__class__}", 'row 1: it has no "question.__class__"'),
    ],
)
def test_a_bad_template_is_refused(template, message):
    with pytest.raises(InputError, match=message):
        opened([QA], prompt_template=template)


def labelled(**columns):
    return [columns | {"label": label} for label in (0, 1)]


@pytest.mark.parametrize(
    ("rows", "fields"),
    [
        (labelled(hypothesis="two", premise="one", idx=3, genre="fiction"), {}),
        (labelled(sentence="two", question="one"), {}),
        (labelled(qid1=7, question1="one", question2="two"), {}),
        (labelled(left="one", right="two"), {}),
        (labelled(left="two", right="one"), {"pair_columns": "right,left"}),
        (labelled(prompt="one", response="two"), {"task": "classify"}),
    ],
)
def test_two_texts_to_classify_are_a_pair(rows, fields):
    stock = tokenizer("encoder")("one", "two")["input_ids"]
    assert [each.trunk.tokens.tolist() for each in opened(rows, "encoder", **fields).train] == [stock] * 2
    assert contents(opened(rows, **fields))[0] == ("one\n\ntwo", "0")


@given(st.integers(1, 12), st.integers(1, 12), st.integers(5, 30))
def test_a_pair_is_cut_as_transformers_cuts_it(first, second, length):
    texts = "abcdefghijkl"[:first], "mnopqrstuvwx"[:second]
    found, _ = opened(labelled(premise=texts[0], hypothesis=texts[1]), "encoder", max_length=length).train
    assert found.trunk.tokens.tolist() == tokenizer("encoder")(*texts, truncation=True, max_length=length)["input_ids"]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"text": "one", "explanation": PROSE}, "--pair-columns text,explanation"),
        ({"title": "one", "summary": "two", "text": "three"}, "--prompt-template"),
    ],
)
def test_other_texts_beside_a_label_are_not_guessed_at(columns, message):
    with pytest.raises(InputError, match=message):
        opened(labelled(**columns))


@pytest.mark.parametrize("second", ["agent_reply", "clean_text", "response", "xyz"])
def test_a_text_that_could_give_the_label_away_does_not_become_input(second):
    with pytest.raises(InputError, match=f"--pair-columns text,{second}"):
        opened(labelled(text="My parcel is late.", **{second: PROSE}))


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"instruction": "Translate.", "source": "Bonjour", "target": "Hello"}], 'column "source" would not'),
        ([QA | {"A": 9, "B": 10}], 'columns "A", "B" would not'),
        ([QA | {"option1": "goats", "option2": "ewes"}], 'columns "option1", "option2" would not'),
        ([QA | {"table": {"rows": [["east"]]}}], 'column "table" would not'),
        ([QA | {"split": split} for split in ("train", "test")], 'row 2: the column "split" marks'),
        ([{"text": "Late again", "airline_sentiment": "negative"}], "--label-column"),
        ([{"prompt": [user("q"), assistant("a")], "completion": "b"}], "already ends with an answer"),
    ],
)
def test_short_cells_can_carry_meaning_too(rows, message):
    with pytest.raises(InputError, match=message):
        opened(rows)


def test_a_finished_chat_is_not_the_prompt_of_another_answer():
    row = {"problem": "q", "solution": "a", "messages": [user("q"), assistant("a")]}
    assert text(only(row, answer_column="solution").trunk) == text(only({"prompt": "q", "answer": "a"}).trunk)


def test_translations():
    expected = text(only({"prompt": "Hello", "answer": "Bonjour"}).trunk)
    nested = {"prompt_column": "translation.en", "answer_column": "translation.fr"}
    assert text(only({"translation": {"en": "Hello", "fr": "Bonjour"}}, **nested).trunk) == expected
    assert text(only({"source": "Hello", "target": "Bonjour"}).trunk) == expected


def test_a_misspelt_column_to_ignore_is_refused():
    with pytest.raises(InputError, match=r'no column "inptu" to ignore\. Did you mean "input"'):
        opened([QA | {"input": "A pen."}], ignore_columns="inptu")


def test_blank_rows_of_a_corpus_are_passed_over():
    data = opened([{"text": line} for line in ("", " = Goats = \n", "\n", "They eat.", "", "", "")])
    assert ([each.row for each in data.train], data.rows_dropped) == ([2, 4], 0)
