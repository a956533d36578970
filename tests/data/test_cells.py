"""Cells as they were meant: through Arrow, in spreadsheets, in other encodings, and beside stray quotes."""

import json
from datetime import date, datetime, time, timedelta

import datasets
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from data.samples import assistant, contents, opened, sequences, user

from snugtune.data.files.number_formats import shown_moment, shown_number
from snugtune.data.files.sources import open_records
from snugtune.data.records import MAX_ROW_BYTES, Reading
from snugtune.spec.errors import InputError


def calls(*arguments):
    called = ([{"type": "function", "function": {"name": "f", "arguments": each}}] for each in arguments)
    return [{"messages": [user("q"), assistant("", tool_calls=each)]} for each in called]


def trained(source, **fields):
    return [sequences(example)[0][1] for example in opened(source, **fields).train]


def cells(source, **how):
    return [row for *_, row in open_records(source, Reading(frozenset({"text", "label"}), **how)).read()]


def test_arrows_padding_goes_at_any_depth(tmp_path):
    rows = calls({"unit": "kiln"}, {"times": 2, "at": {"x": 1.5}}, {"at": {"y": [{"a": 1}, {"b": "c"}]}})
    table, path = pa.Table.from_pylist(rows), tmp_path / "a.parquet"
    pq.write_table(table, path)
    frames = pd.read_parquet(path), pd.read_parquet(path, dtype_backend="pyarrow")
    for source in (path, table, datasets.Dataset(table), *frames):
        assert trained(source) == trained(rows)
    assert cells(datasets.Dataset(table).to_iterable_dataset().map(dict)) == rows
    assert cells(path, format_1=True) == table.to_pylist() != rows


def test_a_null_that_was_written_stays(tmp_path):
    rows = calls({"unit": None}, {"unit": "kiln"})
    (tmp_path / "a.json").write_text(json.dumps(rows))
    typed = datasets.Dataset.from_list(rows, features=datasets.Features(messages=datasets.List(datasets.Json())))
    pq.write_table(typed.data.table, tmp_path / "a.parquet")
    for source in (tmp_path / "a.json", pd.DataFrame(rows), typed, tmp_path / "a.parquet"):
        assert '"unit": null' in trained(source)[0]


def test_parquet_keeps_its_class_names_and_minus_one_is_no_class(tmp_path):
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["bad", "good"]))
    table = datasets.Dataset.from_dict({"text": list("abc"), "label": [1, -1, 0]}, features=features).data.table
    pq.write_table(table, path := tmp_path / "a.parquet")
    for source in (path, table):
        with pytest.raises(InputError, match='row 2: the "label" cell is empty'):
            opened(source)
        assert contents(opened(source, skip_bad_rows=True)) == [("a", "good"), ("c", "bad")]
    assert opened(path, run_format=1).labels == ("-1", "0", "1")


@pytest.mark.parametrize(
    ("value", "code", "shown"),
    [
        (0.19, "0%", "19%"),
        (0.12345, "0.00%", "12.35%"),
        (2.675, "0.00", "2.68"),
        (1234567.5, "#,##0", "1,234,568"),
        (-12.5, "$#,##0.00", "-$12.50"),
        (-1234, '"$"#,##0_);[Red]("$"#,##0)', "($1,234)"),
        (0, r'_(* #,##0_);_(* \(#,##0\);_(* "-"??_);_(@_)', "-"),
        (9.5, r"#,##0.00\ [$€-407]", "9.50 €"),
        (1250000, '0.0,,"M"', "1.3M"),
        (0.5, "#.##", ".5"),
        (-0.001, "0.00", "0.00"),
        (5551234567, r"[<=9999999]###\-####;\(###\)\ ###\-####", "(555) 123-4567"),
        (12345, "0.00E+00", "1.23E+04"),
        (0.00099999, "0.0E+0", "1.0E-3"),
        (1.75, "# ?/?", "1 3/4"),
        (0.3, "# ?/8", "2/8"),
        (3, 'General" kg"', "3 kg"),
        (-0.1 - 0.2, "General", "-0.3"),
        (42, "@", "42"),
        (date(2024, 3, 4), "d mmm yyyy", "4 Mar 2024"),
        (date(2024, 3, 4), r"[$-F800]dddd\,\ mmmm\ dd\,\ yyyy", "Monday, March 04, 2024"),
        (date(2024, 3, 4), "mm-dd-yy", "2024-03-04"),
        (datetime(2024, 3, 4, 0, 5, 59, 999000), "dd/mm/yy hh:mm:ss", "04/03/24 00:06:00"),
        (time(12, 7), "h:mm AM/PM", "12:07 PM"),
        (time(0, 1, 2, 340000), "mm:ss.0", "01:02.3"),
        (timedelta(hours=30, minutes=5), "[h]:mm", "30:05"),
    ],
)
def test_number_formats(value, code, shown):
    assert (shown_number if isinstance(value, int | float) else shown_moment)(value, code) == shown


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
        sheet["B2"].number_format = "0%"
    book.save(path)
    return path


def test_a_sheets_errors_and_empty_formulas_are_bad_rows_where_they_are_used(tmp_path):
    rows = [["prompt", "answer", "id"], ["a", 0.19, "#REF!"], ["b", True, "=1+1"], ["c", "#N/A"], ["d", "=B2"]]
    path = workbook(tmp_path / "a.xlsx", Rows=rows)
    with pytest.raises(InputError, match=r'row 4: the "answer" cell shows the error #N/A.\n.*\(2 in this file'):
        opened(path)
    assert trained(path, skip_bad_rows=True) == ["19%<|im_end|>", "TRUE<|im_end|>"]
    assert [row["answer"] for row in cells(path, format_1=True)] == ["0.19", "True", "#N/A", ""]
    with pytest.raises(InputError, match='row 2: the "answer" cell is a formula with no stored value'):
        opened(workbook(path, Rows=rows[::4]))


def test_every_sheet_of_rows_is_read_and_the_others_are_named(tmp_path):
    sheets = {title: [["prompt", "answer"], ["q", title]] for title in ("May", "June", "Test")}
    path = workbook(tmp_path / "a.xlsx", About=[["Read me"], ["first"]], **sheets)
    data = opened(path, eval_data=path)
    assert ([each.name for each in data.sources], data.held_out.rows) == ([f"{path}:May", f"{path}:June"], 1)
    assert '"About" (with other columns), "Test" (for evaluation)' in data.notes[0]
    assert (trained(f"{path}:Test"), trained(path, run_format=1)) == (["Test<|im_end|>"], ["May<|im_end|>"])
    with pytest.raises(InputError, match=r'no sheet "Jnue"\. Did you mean "June"'):
        opened(f"{path}:Jnue")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "UTF8"])
@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.json", "a.txt"])
def test_encoding(tmp_path, name, encoding):
    text = {"a.csv": "text\ncafé", "a.jsonl": '{"text": "café"}', "a.json": '[{"text": "café"}]', "a.txt": "café"}[name]
    (tmp_path / name).write_bytes(text.encode(encoding))
    assert contents(opened(tmp_path / name, encoding=encoding)) == [("café</s>", ())]
    with pytest.raises(InputError, match="--encoding"):
        opened(tmp_path / name, encoding="ascii" if encoding == "UTF8" else None)


@pytest.mark.parametrize(
    ("body", "rows", "before"),
    [
        ('"Best\tpos\ndull\tneg\nthe 27"\tneg\n', [('"Best', "pos"), ("dull", "neg"), ('the 27"', "neg")], 1),
        ('"Best\tpos\nend\tneg"\n', [('"Best', "pos"), ("end", 'neg"')], 1),
        ('code\t"if a:\n\tb()"\n', [("code", "if a:\n\tb()")], 1),
    ],
)
def test_stray_quotes_do_not_merge_a_tsv_files_rows(tmp_path, body, rows, before):
    (tmp_path / "a.tsv").write_text("text\tlabel\n" + body)
    assert [tuple(row.values()) for row in cells(tmp_path / "a.tsv")] == rows
    assert len(cells(tmp_path / "a.tsv", format_1=True)) == before


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("indent", [None, 2])
def test_a_row_whose_first_key_holds_a_list_is_a_row(tmp_path, indent, count):
    rows = [{"examples": ["a", "b"], "text": str(n)} for n in range(count)]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(row, indent=indent) + "\n" for row in rows))
    assert cells(tmp_path / "a.jsonl") == rows
    assert cells(tmp_path / "a.jsonl", format_1=True) == [{"text": "a"}, {"text": "b"}]


@pytest.mark.parametrize("line", [MAX_ROW_BYTES + 9, 50_000])
def test_an_overlong_quoted_cell_is_one_bad_row(tmp_path, line):
    cell = ("z" * line + ",y\n") * (MAX_ROW_BYTES // line + 1) + 'more "",y\nlast,y'
    (tmp_path / "a.csv").write_text(f'text,label\na,x\n"{cell}",x\nb,y\n')
    data = opened(tmp_path / "a.csv", skip_bad_rows=True)
    assert (contents(data), data.rows_dropped) == ([("a", "x"), ("b", "y")], 1)


def test_a_quote_that_never_closes_loses_only_its_own_row(tmp_path):
    (tmp_path / "a.csv").write_text('text,label\n"a,x\n' + ("z" * 50_000 + ",y\n") * 90)
    assert [isinstance(row, dict) for row in cells(tmp_path / "a.csv")] == [False] + [True] * 90
