"""Tables of predictions, as the csv module and openpyxl read them back."""

import csv
import json
import random

import numpy as np
import openpyxl
import pytest

from snugtune import InputError
from snugtune.report import tables
from snugtune.report.tables import write_table

RISKY = ["=1+1", " =A1", "\u2003@x", "+a", "-a", "\tb"]
SAFE = ["a=1", "é", "007", "-1.5", "-", "#N/A", "TRUE", "_a"]
ROWS = [{"first": text, "number": 0.5, "last": "plain"} for text in RISKY + SAFE]
ROWS += [{"first": "a", "number": float("nan"), "last": ["=b", 1]}]


def test_only_cells_that_a_spreadsheet_would_run_gain_an_apostrophe(tmp_path):
    write_table(tmp_path / "a.csv", ROWS)
    with (tmp_path / "a.csv").open(encoding="utf-8-sig", newline="") as file:
        _, *rows, last = csv.reader(file)
    assert rows == [[text, "0.5", "plain"] for text in [f"'{text}" for text in RISKY] + SAFE]
    assert last == ["a", "", '["=b", 1]']


def test_text_stays_text_in_a_sheet(tmp_path):
    write_table(tmp_path / "a.xlsx", [*ROWS[:-1], {"first": "a\x01", "number": 0.5, "last": "plain"}])
    _, *rows = openpyxl.load_workbook(tmp_path / "a.xlsx").active.iter_rows()
    found = [[(cell.value, cell.data_type) for cell in row] for row in rows]
    assert found == [[(text, "s"), (0.5, "n"), ("plain", "s")] for text in [*RISKY, *SAFE, "a\\x01"]]


@pytest.mark.parametrize("ending", ["csv", "xlsx", "jsonl"])
def test_columns_that_come_late_or_change_their_type_keep_every_cell_in_its_place(ending, tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "_TOGETHER", 4)
    rng, path = random.Random(0), tmp_path / f"a.{ending}"
    values = [("a", "a"), (7, 7), (0.25, 0.25), (float("inf"), None), (None, None), (np.float32(0.5), 0.5)]
    pairs = [{"n": (n, n)} | {f"c{rng.randrange(n // 3 + 1)}": rng.choice(values) for _ in "ab"} for n in range(50)]
    given, plain = ([{name: pair[side] for name, pair in row.items()} for row in pairs] for side in (0, 1))
    assert write_table(path, iter(given)) == 50
    names = list(dict.fromkeys(name for row in given for name in row))
    grid = [names, *([row.get(name) for name in names] for row in plain)]
    if ending == "jsonl":
        assert list(map(json.loads, path.read_text().splitlines())) == plain
    elif ending == "xlsx":
        assert list(map(list, openpyxl.load_workbook(path).active.values)) == grid
    else:
        texts = [["" if cell is None else str(cell) for cell in row] for row in grid]
        assert list(csv.reader(path.read_text("utf-8-sig").splitlines())) == texts


def test_a_cell_too_long_for_a_sheet_is_named_and_no_file_is_left(tmp_path):
    with pytest.raises(InputError, match='Row 301: the "a" cell has over 32,767'):
        write_table(tmp_path / "a.xlsx", [{"a": "b"}] * 300 + [{"a": ["b" * 32_765]}])
    assert not list(tmp_path.iterdir())
