import csv
import datetime
import gzip
import io
import json

import datasets
import openpyxl
import pandas as pd
import pytest
from data.samples import assistant, contents, opened, sequences, user
from hypothesis import given, settings
from hypothesis import strategies as st

from snugtune.data.files import lines
from snugtune.data.files.tables import read_csv
from snugtune.data.records import MAX_ROW_BYTES, Reading
from snugtune.spec.errors import InputError

CELLS = [("N/A", "yes"), ("007", "no"), ('a, "b";\tc\nd', "yes"), ("café", "no")]
ROWS = [{"text": text, "label": label} for text, label in CELLS]
FRAME = pd.DataFrame(ROWS)
CSV = FRAME.to_csv(index=False)
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def written(folder, name, content):
    path = folder / name
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


SAVED = {
    "clean.csv": CSV,
    "semicolons.csv": FRAME.to_csv(index=False, sep=";"),
    "pipes.csv": FRAME.to_csv(index=False, sep="|"),
    "tabs.tsv": FRAME.to_csv(index=False, sep="\t"),
    "windows.CSV": "\ufeff" + CSV.replace("\n", "\r\n"),
    "title.csv": "Export of tickets, 2026\n,\n\n" + CSV,
    "hint.csv": "sep=;\n" + FRAME.to_csv(index=False, sep=";"),
    "gaps.csv": CSV.replace("no\n", "no\n\n,\n"),
    "header.csv": CSV.replace("text,label", " Text ,LABEL"),
    "spaced.csv": CSV.replace(",label", ", label").replace(",yes", ", yes").replace(",no", ", no"),
    "index.csv": FRAME.to_csv(),
    "trailing.csv": FRAME.assign(**{"": ""}).to_csv(index=False),
    "joined.csv": CSV.replace("007", "text,label\n007"),
    "fenced.csv": f"```csv\n{CSV}```\n",
    "clean.jsonl": JSONL,
    "windows.jsonl": "\ufeff" + JSONL.replace("\n", "\r\n\r\n"),
    "keys.jsonl": JSONL.replace('"text"', '"Text "', 2),
    "lines.json": JSONL,
    "array.json": json.dumps(ROWS),
    "indented.json": json.dumps(ROWS, indent=2),
    "array.jsonl": json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"data": ROWS}, indent=2),
    "objects.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "packed.jsonl.gz": gzip.compress(JSONL.encode(), mtime=0),
    "frame.parquet": FRAME.to_parquet(),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_equals_the_clean_rows(tmp_path, name):
    data = opened(written(tmp_path, name, SAVED[name]))
    assert contents(data) == CELLS
    assert data.fingerprint == opened(ROWS).fingerprint


@pytest.mark.parametrize(
    "make",
    [
        lambda: FRAME,
        lambda: FRAME.to_dict("list"),
        lambda: datasets.Dataset.from_list(ROWS),
        lambda: datasets.Dataset.from_list(ROWS).data.table,
        lambda: datasets.DatasetDict(test=datasets.Dataset.from_list(ROWS[:2]), train=datasets.Dataset.from_list(ROWS)),
    ],
)
def test_python_objects_equal_the_clean_rows(make):
    assert contents(opened(make())) == CELLS


def test_excel_cells_read_as_they_show(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["About this file"])
    sheet = book.create_sheet("Rows")
    for row in (
        ["Tickets"],
        [],
        ["Text", "Label"],
        [7, 1],
        [datetime.date(2026, 1, 2), 2.0],
        [],
        ["N/A", 1],
        [None, 2],
    ):
        sheet.append(row)
    sheet["A4"].number_format = "000"
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(InputError, match='row 8: the "Text" cell is empty'):
        opened(tmp_path / "a.xlsx")
    assert contents(opened(tmp_path / "a.xlsx", skip_bad_rows=True)) == [
        ("007", "1"),
        ("2026-01-02", "2"),
        ("N/A", "1"),
    ]


def test_chats_survive_parquet_and_frames(tmp_path):
    call = {"function": {"name": "f", "arguments": "{}"}}
    rows = [{"messages": [user("q"), assistant("a")]}, {"messages": [user("q"), assistant(None, tool_calls=[call])]}]
    pd.DataFrame(rows).to_parquet(tmp_path / "a.parquet")
    pd.DataFrame(rows).to_csv(tmp_path / "a.csv")
    expected = list(map(sequences, opened(rows).train))
    for source in (tmp_path / "a.parquet", pd.read_parquet(tmp_path / "a.parquet"), tmp_path / "a.csv"):
        assert list(map(sequences, opened(source).train)) == expected


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("a.txt", "one \n\ntwo, three\r\n", ["one \n\ntwo, three\n"]),
        ("a.csv", 'Prompt\none, two\n"three; ""four"""\n', ["one, two", 'three; "four"']),
        ("a.tsv", 'id\ttext\n1\t"Hi" he said\n2\t"open\n3\tend\n', ['"Hi" he said', '"open', "end"]),
    ],
)
def test_plain_text(tmp_path, name, content, texts):
    assert [text for text, _ in contents(opened(written(tmp_path, name, content)))] == [f"{t}</s>" for t in texts]


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.tuples(*[st.text('a ,;\t|"\né', max_size=8).map("x{}".format)] * 2), min_size=1),
    st.sampled_from(",;\t|"),
)
def test_whatever_the_csv_module_writes_is_read_back(tmp_path_factory, rows, separator):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=separator).writerows([("text", "label"), *rows])
    path = written(tmp_path_factory.getbasetemp(), "any.csv", buffer.getvalue())
    assert [tuple(cells.values()) for *_, cells in read_csv(path, Reading(frozenset({"text", "label"})))] == rows


def test_a_json_array_is_read_through_a_moving_window(tmp_path, monkeypatch):
    monkeypatch.setattr(lines, "MAX_ROW_BYTES", 100)
    rows = [{"text": "é" * (n % 40 + 1)} for n in range(200)]
    path = written(tmp_path, "a.json", json.dumps(rows, indent=1, ensure_ascii=False))
    assert [cells for *_, cells in lines.read_json(path, Reading(frozenset()))] == rows


GOOD = {".csv": ("text,label\na,x\n", "b,y\nc,y\n"), ".jsonl": ('{"text": "a"}\n\n', '{"text": "b"}\n{"text": "c"}\n')}
BAD = {
    "ragged": (".csv", b"a,stray,x\n", "it has 3 cells, but the header has 2"),
    "short": (".csv", b"a\n", "it has 1 cell, but"),
    "empty": (".csv", b"a,\n", 'the "label" cell is empty'),
    "quote": (".csv", b'"a,x\n', "a quote is not closed"),
    "latin": (".csv", "café,x\n".encode("cp1252"), "it is not UTF-8"),
    "fraction": (".csv", b"a,0.5\n", "not a whole number"),
    "broken": (".jsonl", b'{"text": "a\n', "it is not valid JSON"),
    "null": (".jsonl", b'{"text": null}\n', 'the "text" cell is empty'),
    "absent": (".jsonl", b'{"id": 3}\n', 'the "text" cell is missing'),
    "object": (".jsonl", b'{"text": {"a": 1}}\n', 'the "text" cell is an object'),
    "number": (".jsonl", b"12\n", "it is a number"),
    "surrogate": (".jsonl", b'{"text": "\\ud83d"}\n', "half of a surrogate pair"),
    "deep": (".jsonl", b'{"text": ' + b"[" * 100_000 + b"\n", "nested over the limit of 32"),
    "large": (".jsonl", b'{"text": "' + b"a" * MAX_ROW_BYTES + b'"}\n', "over the limit of 4 MiB"),
}


@pytest.mark.parametrize("fault", BAD)
def test_a_bad_row_is_named_or_skipped_and_counted(tmp_path, fault):
    suffix, bad, cause = BAD[fault]
    before, after = (part.encode() for part in GOOD[suffix])
    path = written(tmp_path, f"rows{suffix}", before + bad + after)
    with pytest.raises(InputError, match=rf"rows{suffix}, row 3: .*{cause}.*\n.*--skip-bad-rows"):
        opened(path)
    data = opened(path, skip_bad_rows=True)
    assert [text[0] for text, _ in contents(data)] == ["a", "b", "c"]
    assert data.rows_dropped == 1


def test_the_message_counts_the_bad_rows(tmp_path):
    with pytest.raises(InputError, match=r"Fill it in, or pass --skip-bad-rows .* \(2 in this file\)\.$"):
        opened(written(tmp_path, "a.csv", "text,label\na,x\nb,\nc,y\n,y\n"))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", CSV.encode("utf-16"), "row 1: it is UTF-16"),
        ("a.csv", "text,label\n", "has no rows"),
        ("a.csv", "text,Text\na,b\n", '2 columns are named "text"'),
        ("a.jsonl", "", "has no rows"),
        ("a.json", '[\n{"text": "a"},\n{"text" "b"}\n]', r"row 2: it is not valid JSON \(line 3"),
        ("a.json", '[{"text": "a"},', "row 2: it is not valid JSON"),
        ("a.xlsx", "text", "not an Excel workbook"),
        ("a.parquet", "text", "not a whole Parquet file"),
        ("a.jsonl.gz", "text", "cannot read it"),
        ("a.doc", "text", "known format"),
    ],
)
def test_a_file_that_cannot_be_used_says_why(tmp_path, name, content, cause):
    with pytest.raises(InputError, match=cause):
        opened(written(tmp_path, name, content), skip_bad_rows=True)


def test_a_missing_file_offers_the_nearest(tmp_path):
    written(tmp_path, "train.csv", CSV)
    with pytest.raises(InputError, match=r'no such file or folder\. Did you mean "train\.csv"'):
        opened(tmp_path / "trian.csv")
    with pytest.raises(InputError, match="Pass it again from Python"):
        opened("python:DataFrame")


def test_a_folder_gives_its_own_splits(tmp_path):
    for name, text in (("train-0.txt", "a"), ("train-1.txt", "b"), ("test.txt", "c"), (".cache/train.txt", "d")):
        written(tmp_path, name, text)
    data = opened(tmp_path, eval_data=tmp_path)
    assert ([text for text, _ in contents(data)], data.held_out.rows) == (["a</s>", "b</s>"], 1)
    datasets.Dataset.from_list(ROWS).save_to_disk(tmp_path / "saved")
    assert contents(opened(tmp_path / "saved")) == CELLS


def test_a_hub_data_set_brings_its_class_names(monkeypatch):
    def load_dataset(name, subset, split):
        if (name, subset, split) != ("owner/set", "small", None):
            raise FileNotFoundError("no such data set")
        return datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS).class_encode_column("label"))

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    data = opened("owner/set:small")
    assert (contents(data), data.label_values) == (CELLS, (0, 1))
    with pytest.raises(InputError, match="did not load as a hub data set: no such data set"):
        opened("owner/other")


def test_a_cell_that_is_merged_over_rows_is_in_each(tmp_path):
    book = openpyxl.Workbook()
    for row in (["question", "answer", "context"], ["q1", "a", "pen"], ["q2", "a"], ["q3", "a"]):
        book.active.append(row)
    book.active.merge_cells("C2:C3")
    book.save(tmp_path / "a.xlsx")
    assert [each.query for each in opened(tmp_path / "a.xlsx").train] == ["q1\n\npen", "q2\n\npen", "q3"]


def test_a_first_row_that_is_a_sentence_is_not_a_header(tmp_path):
    assert opened(written(tmp_path, "a.csv", "The goats are fed.\nThe ewes are not.\n")).train.rows == 2


def test_a_manuals_pages_are_not_splits(tmp_path):
    for name in ("intro.md", "training.md", "testing.md", "dev/setup.md", "test.md"):
        written(tmp_path, name, f"On {name}")
    assert len(opened(tmp_path).sources) == 4
