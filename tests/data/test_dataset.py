import subprocess
import sys
from dataclasses import asdict

import pandas as pd
import pytest
import tiny
from data.samples import assistant, contents, opened, sequences, text, tokenizer, user

from snugtune.data.format import PromptFormat
from snugtune.data.queries import open_queries
from snugtune.spec.errors import InputError


def table(*columns):
    return [{name: f"{name} {n}" for name in columns} for n in range(2)]


@pytest.mark.parametrize(
    ("columns", "fields", "task", "trained"),
    [
        (["id", "poem"], {}, "sft", "oem 0</s>"),
        (["Question", "Answer"], {}, "sft", "Answer 0<|im_end|>"),
        (["input", "output"], {}, "sft", "output 0<|im_end|>"),
        (["instruction", "output", "text"], {"ignore_columns": "text"}, "sft", "output 0<|im_end|>"),
        (["problem", "solution"], {}, "sft", "solution 0<|im_end|>"),
        (["prompt", "response", "category"], {}, "sft", "response 0<|im_end|>"),
        (["de", "en", "label"], {"prompt_column": "DE", "answer_column": "en"}, "sft", "en 0<|im_end|>"),
        (["Sentence", "intent"], {}, "classify", ""),
        (["review", "label"], {}, "classify", ""),
        (["text", "mood"], {"label_column": "mood"}, "classify", ""),
        (["prompt", "chosen", "rejected"], {}, "dpo", "chosen 0<|im_end|>"),
    ],
)
def test_the_columns_tell_the_task(columns, fields, task, trained):
    data = opened(table(*columns), **fields)
    assert (data.task, data.job.task, sequences(next(iter(data.train)))[0][1]) == (task, task, trained)


@pytest.mark.parametrize(
    ("columns", "fields", "message"),
    [
        (["review", "mood"], {}, 'Its columns are "review", "mood".\nName them'),
        (["prompt", "fix"], {}, "--answer-column"),
        (["prompt", "response", "label"], {}, "--task sft or --task classify"),
        (["review"], {"text_column": "reveiw"}, 'no column "reveiw". Did you mean "review"'),
        (["prompt"], {"reward": len}, "--task ppo or --task grpo"),
        (["text"], {"task": "dpo"}, '"chosen" and "rejected"'),
    ],
)
def test_doubt_is_an_error(columns, fields, message):
    with pytest.raises(InputError, match=message):
        opened(table(*columns), **fields)


def labelled(*labels):
    return [{"text": f"t{n}", "label": label} for n, label in enumerate(labels)]


@pytest.mark.parametrize(
    ("given", "values"),
    [
        ([7, 1, 10, -1], (-1, 1, 7, 10)),
        ([2.0, "1", " 2 ", "1.0"], (1, 2)),
        (["c10", "C2", "007", "N/A"], ("007", "C2", "c10", "N/A")),
        ([True, False], ("False", "True")),
    ],
)
def test_labels_are_sorted_naturally(given, values):
    data = opened(labelled(*given))
    assert (data.label_values, data.labels) == (values, tuple(map(str, values)))


def test_label_text_names_the_classes_for_this_run_and_later_ones():
    frame = pd.DataFrame({"text": list("abc"), "label_text": ["sad", "glad", "sad"], "label": [7, 1, 7]})
    data = opened(frame, eval_data=labelled(7.0))
    assert (data.labels, data.label_values) == (("glad", "sad"), (1, 7))
    assert [example.label for example in (*data.train, *data.held_out)] == [1, 0, 1, 1]
    assert contents(opened(frame[:1], earlier={"labels": data.labels})) == [("a", "sad")]
    assert contents(opened(labelled(7), earlier={"labels": data.labels, "label_values": (1, 7)})) == [("t0", "sad")]


@pytest.mark.parametrize(
    ("rows", "fields", "message"),
    [
        (labelled("a", "a"), {}, 'every row read has the label "a"'),
        (labelled("a", "b"), {"eval_data": labelled("a", "c")}, 'eval_data, row 2: the label "c" is not among'),
        (pd.DataFrame(labelled(1, None, 2)), {}, 'row 2: the "label" cell is empty'),
        ([row | {"label_text": row["text"]} for row in labelled(1, 2, 1)], {}, 'row 3: the label "1" is named "t2"'),
    ],
)
def test_label_faults_are_named_before_training(rows, fields, message):
    with pytest.raises(InputError, match=message):
        opened(rows, **fields)


def test_labels_that_look_like_slips_are_reported():
    assert 'separate classes: "Yes", "yes"' in " ".join(opened(labelled("yes", "Yes", "no")).notes)
    notes = " ".join(opened(labelled(1, 2, 1, 2, "N/A")).notes)
    assert 'each is a class: "N/A"' in notes
    assert 'only one row: "N/A"' in notes


@pytest.mark.parametrize(
    ("rows", "fraction", "held"), [(19, None, 0), (100, None, 5), (5000, None, 200), (90, 0.1, 9), (2, 0.9, 1)]
)
def test_the_held_out_share(rows, fraction, held):
    data = opened([f"row {n}" for n in range(rows)], eval_fraction=fraction)
    numbers = [example.row for example in data.held_out or ()]
    assert (len(numbers), data.train.rows) == (held, rows - held)
    assert sorted(numbers + [example.row for example in data.train]) == list(range(1, rows + 1))


def test_holding_out_follows_the_seed_and_leaves_every_class_a_row():
    splits = [opened(labelled(*range(10), *[0] * 30), eval_fraction=0.5, seed=seed) for seed in (0, 0, 1)]
    assert all({example.label for example in data.train} == set(range(10)) for data in splits)
    first, again, other = ([example.row for example in data.held_out] for data in splits)
    assert first == again != other


def test_evaluation_rows_that_are_also_trained_on_are_reported():
    assert "also occur in training: 2 of 3." in " ".join(opened(["a", "b", "c"], eval_data=["c", "d", "a"]).notes)


def test_the_fingerprint_follows_the_content():
    changed = [
        opened(labelled(1, 2)),
        opened(labelled(2, 1)),
        opened(labelled(1, 2)[::-1]),
        opened(labelled(1, 2), eval_data=labelled(1)),
        opened(labelled(1, 2), eval_data=labelled(2)),
    ]
    assert len({data.fingerprint for data in changed}) == len(changed)


def test_sizes_cover_evaluation_rows():
    sizes = opened(["a", "abc"], eval_data=["abcde"], batch_size=2).sizes
    assert (sizes.largest, sizes.mean_tokens) == (((6,), (4,)), 3)


def inputs(source, data, style="chatml", context=4096):
    format = PromptFormat(**asdict(data.format))
    found = open_queries(source, data.job, tokenizer(style), context=context, encoder=style == "encoder", format=format)
    return [text(example.trunk) for example in found]


@pytest.mark.parametrize("style", ["chatml", "mistral", "base"])
def test_prediction_asks_as_training_did(style):
    data = opened([{"de": "q", "en": "a"}], style, prompt_column="de", answer_column="en")
    ((whole, answer),) = sequences(next(iter(data.train)))
    for source in (["q"], [[user("q")]], [[user("q"), assistant("x")]], pd.DataFrame({"de": ["q"], "en": [None]})):
        assert inputs(source, data, style) == [whole.removesuffix(answer)]


def test_prediction_on_plain_text_and_classes():
    assert inputs(["Once", "x" * 99], opened(["a"]), context=64) == ["Once", "x" * 32]
    classifier = opened(labelled(1, 2), "encoder")
    assert inputs([{"text": "a", "label": 9}, {"text": ""}], classifier, "encoder") == ["<s>a</s>", "<s></s>"]
    with pytest.raises(InputError, match=r"row 2: .* is missing\.\nFill it in\.$"):
        inputs(["a", {"other": "b"}], opened(["a"], skip_bad_rows=True))


@pytest.mark.parametrize("style", ["chatml", "qwen", "base", "encoder"])
def test_a_reward_model_scores_the_sequence_it_was_trained_on(style):
    cases = [
        ({"prompt": "q", "chosen": "a", "rejected": "b"}, {"prompt": "q", "response": "a"}),
        ({"prompt": [user("q")], "chosen": "a", "rejected": "b"}, [user("q"), assistant("a")]),
        ({"chosen": "good", "rejected": "bad"}, "good"),
    ]
    for pair, scored in cases:
        data = opened([pair], style, task="reward")
        assert inputs([scored], data, style) == [sequences(next(iter(data.train)))[0][0]]


def test_an_earlier_runs_format_is_kept():
    pair, earlier = {"prompt": "q", "chosen": "a", "rejected": "b"}, {"format": PromptFormat("plain")}
    assert text(next(iter(opened([pair], earlier=earlier).train)).trunk) == "User: q\n\nAssistant:"
    assert contents(opened(["q"], task="ppo", earlier={"format": PromptFormat("text")})) == [("q", ())]


def test_importing_the_data_layer_is_light():
    heavy = "{'torch', 'transformers', 'pandas', 'datasets', 'pyarrow', 'openpyxl'}"
    code = f"import sys, snugtune.data.dataset; print({heavy} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "set()\n"


@pytest.mark.skipif(not tiny.SHARED.exists(), reason="needs the shared data sets")
@pytest.mark.parametrize(
    ("name", "task", "rows", "labels"),
    [
        ("banking77/test.csv", "classify", 3080, 77),
        ("self-instruct/seed_tasks.json", "sft", 168, 0),
        ("taskmaster4/chats.jsonl", "sft", 1000, 0),
        ("oasst/pairs.jsonl", "dpo", 200, 0),
    ],
)
def test_public_data_sets(name, task, rows, labels):
    data = opened(tiny.SHARED / "data" / name, context=32768)
    assert (data.task, data.train.rows, len(data.labels), data.rows_cut) == (task, rows, labels, 0)
