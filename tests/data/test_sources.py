"""Several sources: lists, folders, globs, the hub, and weights."""

import json
from collections import Counter
from itertools import islice
from pathlib import Path

import datasets
import pandas as pd
import pytest
from data.samples import assistant, contents, opened, sequences, tokenizer, user
from hypothesis import given
from hypothesis import strategies as st

from snugtune.data.format import PromptFormat
from snugtune.data.queries import Unanswerable, open_queries
from snugtune.report.data import describe
from snugtune.spec.errors import InputError
from snugtune.spec.job import Job
from snugtune.spec.run_files import LISTING


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, *rows):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    with Path(name).open("w") as file:
        if name.endswith(".csv"):
            pd.DataFrame(rows or [{"text": name}]).to_csv(file, index=False)
        elif ".json" in name:
            file.writelines(json.dumps(row) + "\n" for row in rows or [{"text": name}])
        else:
            file.write(name)
    return name


def texts(data):
    return [text.removesuffix("</s>") for text, _ in contents(data)]


def test_each_source_is_read_in_its_own_dialect_and_counted():
    sources = [
        write("chats.jsonl", {"messages": [user("q"), assistant("one")]}),
        write("pairs.csv", {"question": "q", "answer": "two"}, {"question": "q", "answer": "three"}),
        pd.DataFrame({"instruction": ["q"], "output": ["four"]}),
        write("five.md"),
    ]
    data = opened(sources)
    trained = [sequences(example)[0][1] for example in data.train]
    assert trained == ["one<|im_end|>", "two<|im_end|>", "three<|im_end|>", "four<|im_end|>", "ive.md</s>"]
    shown = describe(data, tokenizer())
    counts = [("chats.jsonl", 1), ("pairs.csv", 2), ("data[2]", 1), ("five.md", 1)]
    assert [(source["name"], source["rows"]) for source in shown["sources"]] == counts
    assert [(each["file"], each["row"]) for each in shown["examples"][1:3]] == [("pairs.csv", 2), ("pairs.csv", 3)]
    assert "Rows by source: chats.jsonl 1, pairs.csv 2, data[2] 1, five.md 1." in data.notes


def test_prompts_in_a_later_source_still_get_the_template():
    data = opened([*(write(f"{n}.txt") for n in range(9)), write("z.csv", {"prompt": "q", "answer": "a"})])
    assert (data.format.kind, sequences(list(data.train)[-1])[0][1]) == ("chat", "a<|im_end|>")


@pytest.mark.parametrize(
    ("second", "fields", "cause"),
    [
        ("b.jsnol", {}, 'b.jsnol: there is no such file.*Did you mean "b.jsonl"'),
        ("labels.csv", {}, "a.jsonl holds rows for sft, but labels.csv holds rows for classify"),
        ("b.jsonl", {}, r'b.jsonl, row 2: the "text" cell is empty'),
        ("b.jsonl", {"text_column": "txet"}, 'no column "txet"'),
        ("none/*.csv", {}, "matches no data file"),
        (iter([{"text": "a"}]), {}, r"data\[1\] is a stream"),
        ({"path": "./a.jsonl", "weight": 2}, {}, "the weights 1 and 2"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(second, fields, cause):
    write("b.jsonl", {"text": "b"}, {"text": ""})
    write("labels.csv", {"text": "a", "label": 1})
    with pytest.raises(InputError, match=cause):
        opened([write("a.jsonl"), second], **fields)


def test_a_named_column_need_only_be_in_one_source():
    data = opened([write("a.jsonl"), write("b.csv", {"id": 1, "story": "b"})], text_column="story")
    assert texts(data) == ["a.jsonl", "b"]


def test_shards_and_evaluation_rows_are_read_as_one_file_would_be():
    rows = [{"premise": f"It is {n}.", "hypothesis": "So it is.", "label": n} for n in range(2)]
    shards = [write("a.csv", rows[0]), write("b.csv", rows[1])]
    assert contents(opened(shards, "encoder", eval_data=rows)) == contents(opened(rows, "encoder"))
    titled = write("c.csv", {"title": "T", "body": "B", "answer": "a"})
    chats = write("d.jsonl", {"messages": [user("T: B"), assistant("a")]})
    first, second, document = texts(opened([titled, chats, write("e.txt")], prompt_template="{title}: {body}"))
    assert (first, document) == (second, "e.txt")
    with pytest.raises(InputError, match='prompt_template names the column "titel"'):
        opened([write("f.txt"), "e.txt"], prompt_template="{titel}: {body}")


def test_a_file_that_is_reached_twice_counts_once_at_its_own_weight():
    Path("link.jsonl").symlink_to(write("a.jsonl"))
    write("b.jsonl")
    data = opened([".", "*.jsonl", {"path": "a.jsonl", "weight": 3}])
    assert [(each.name, each.weight) for each in data.sources] == [("a.jsonl", 3), ("b.jsonl", 1)]
    assert data.train.rows == 4
    assert any("read once" in note for note in data.notes)


FOLDERS = [
    "+a.jsonl +b.csv +c.md val.jsonl test.csv README.txt readme_zh.md LICENSE.txt requirements.txt dataset_info.json",
    "+billing.txt +staff-training.txt +blood-test.txt +dev-guide.md +license-renewal.txt +security.md SECURITY.md",
    "+train-00000-of-00002.jsonl +train-00001-of-00002.jsonl all.jsonl validation-00000-of-00001.jsonl",
    "+wiki.train.txt wiki.valid.txt wiki.test.txt",
    "+alpaca_train.jsonl squad_dev.jsonl myTestSet.csv held-out.csv",
    "+train/a.txt +train/b.txt test/c.txt",
    "+a.jsonl +train-times.csv +staff-training.jsonl",
    f"+a.jsonl runs/x/{LISTING} runs/x/metrics.jsonl m/config.json m/model.safetensors m/a.txt .git/a.txt a.pdf",
    f"+a.jsonl {LISTING} metrics.jsonl summary.json held_out.rows.jsonl model/snugtune.json checkpoints/1/a.json",
]


@pytest.mark.parametrize("files", FOLDERS)
def test_a_folder_trains_on_its_training_files_alone(files):
    for name in files.split():
        write(name.lstrip("+"))
    data = opened(".")
    assert texts(data) == sorted(name[1:] for name in files.split() if name.startswith("+"))
    assert ("Passed over" in data.notes[0]) == any(name[0] != "+" for name in files.split())


def test_globs_and_named_files():
    for name in ("d/train.jsonl", "d/more.jsonl", "d/test.jsonl", "d/README.md", f"d/run/{LISTING}", "d/run/a.jsonl"):
        write(name)
    assert texts(opened("d/**/*.jsonl")) == texts(opened("d/*")) == ["d/more.jsonl", "d/train.jsonl"]
    assert texts(opened("d/test*")) == ["d/test.jsonl"]
    assert texts(opened("d/*.jsonl", eval_data="d/more.jsonl")) == ["d/train.jsonl"]
    named = opened(["d/README.md", "d/test.jsonl"])
    assert texts(named) == ["d/README.md", "d/test.jsonl"]
    assert any('Training on "README.md", "test.jsonl"' in note for note in named.notes)
    assert texts(opened("d", earlier={"evaluating": True})) == ["d/test.jsonl"]
    with pytest.raises(InputError, match=r'"test.csv" \(for evaluation\).\nTo read one of those, name it'):
        opened(Path(write("e/test.csv")).parent)


def test_shards_share_a_note_and_an_empty_or_bad_one_is_counted(tmp_path):
    for n in range(3):
        write(f"{n}.jsonl", {"text": str(n), "score": 1})
    (tmp_path / "empty.jsonl").touch()
    (tmp_path / "latin.txt").write_bytes(b"caf\xe9")
    data = opened(".", skip_bad_rows=True)
    assert (texts(data), data.rows_dropped) == (["0", "1", "2"], 1)
    assert sum(note.startswith("0.jsonl and 2 other sources: ") for note in data.notes) == 1


def test_format_1_reads_folders_and_lists_as_it_did():
    for name in ("d/a.txt", "d/README.txt", "d/b.md", "d/val.jsonl", "e/a.txt", "e/staff-training.txt"):
        write(name)
    assert texts(opened("d", run_format=1)) == ["d/README.txt", "d/a.txt", "d/val.jsonl"]
    assert texts(opened("e", run_format=1)) == ["e/staff-training.txt"]
    assert texts(opened(["d/val.jsonl", "e.csv"], run_format=1)) == ["d/val.jsonl", "e.csv"]


@given(st.integers(4, 20), st.sampled_from([0.25, 0.5, 1, 2, 2.5]), st.integers(1, 9), st.integers(0, 99))
def test_an_epoch_sees_each_row_as_often_as_its_weight_says(rows, weight, size, seed):
    light, heavy = ([{"text": f"{name}{n}"} for n in range(rows)] for name in "ab")
    data = opened([light, {"path": heavy, "weight": weight}], eval_fraction=0.2, seed=seed, batch_size=size)
    held = {(each.file, each.row) for each in data.held_out}
    per_epoch = -(-data.train.rows // size)

    def drawn(start, batches):
        return [(e.file, e.row) for batch in islice(data.train.batches(size, seed, start), batches) for e in batch]

    for epoch in range(2):
        times = Counter(drawn(epoch * per_epoch, per_epoch))
        assert not held & times.keys()
        for count in data.sources:
            own = [times[count.name, n] for n in range(1, rows + 1) if (count.name, n) not in held]
            assert sum(own) == max(1, round(count.weight * len(own)))
            assert max(own) - min(own) <= 1
    assert drawn(0, 2 * per_epoch)[data.train.rows :] == drawn(per_epoch, per_epoch)
    later = {(each.file, each.row) for each in data.train.after_first_epoch(seed)}
    assert len(later) + len(set(drawn(0, per_epoch))) + len(held) == 2 * rows


def test_a_fraction_is_drawn_afresh_and_weights_are_part_of_the_data():
    rows = [{"text": "x" * n} for n in range(1, 41)]
    half, double = (opened({"path": rows, "weight": weight}, batch_size=2) for weight in (0.5, 2))
    first, second = ({each.row for each in batch} for batch in islice(half.train.batches(20, 0), 2))
    assert first != second
    assert len({half.fingerprint, double.fingerprint, opened(rows).fingerprint}) == 3
    assert double.sizes.largest == ((41,), (41,))


def test_the_hub_takes_slices_revisions_and_streams(tmp_path, monkeypatch):
    write("set/train.jsonl", *({"text": str(n)} for n in range(10)))
    write("set/test.jsonl")
    revisions, load = [], datasets.load_dataset

    def local(name, subset, split, revision=None, **options):
        assert name == "owner/set"
        revisions.append(revision)
        return load(str(tmp_path / "set"), subset, split=split, cache_dir=str(tmp_path / "cache"), **options)

    monkeypatch.setattr(datasets, "load_dataset", local)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    assert texts(opened("owner/set@refs/pr/1::train[:20%]+train[-1:]")) == ["0", "1", "9"]
    assert texts(opened(["owner/set::train[2:4]@v2", write("a.csv")], streaming=True)) == ["2", "3", "a.csv"]
    stream = opened("owner/set", streaming=True, max_steps=1, max_length=9)
    assert (stream.train.rows, len(texts(stream)), revisions) == (None, 10, ["refs/pr/1", "v2", None])
    with pytest.raises(InputError, match="must count rows from the start"):
        opened("owner/set::train[:5%]", streaming=True)
    with pytest.raises(InputError, match='only the split "test"'):
        opened(datasets.DatasetDict(test=datasets.Dataset.from_dict({"text": ["a"]})))


@pytest.mark.parametrize("rows", [[{}], [{}, {"text": "a"}, {}], [*[{}] * 150, {"text": "a"}]])
def test_predict_gives_an_empty_row_its_place(rows, tmp_path):
    job, form = Job.read(model="m").filled("sft"), PromptFormat("text")
    files = [tmp_path / write("a.jsonl", *rows), tmp_path / write("b.csv", {"prompt": "q"})]
    for source, expected in ((rows, rows), (files, [*rows, True])):
        found = open_queries(source, job, tokenizer(), context=99, encoder=False, format=form)
        assert [isinstance(each, Unanswerable) for each in found] == [not row for row in expected]
