"""Predictions and metrics of many lines, against the standard library's readers."""

import csv
import json
import math
import random

import numpy as np
import pytest

import snugtune
from snugtune.report.tables import write_table

# Each cell with what a CSV file and a JSON line must hold for it.
CELLS = [
    ('a,\n"b', 'a,\n"b', 'a,\n"b'),
    ("=1+1", "'=1+1", "=1+1"),
    ("-3", "-3", "-3"),
    (7, "7", 7),
    (0.25, "0.25", 0.25),
    (math.inf, "", None),
    (None, "", None),
    (np.float64("nan"), "", None),
    (np.arange(2), "[0, 1]", [0, 1]),
    ({"a": (1, math.nan)}, '{"a": [1, null]}', {"a": [1, None]}),
]


@pytest.mark.parametrize("count", [1, 63, 64, 65, 200])
def test_every_row_is_written_in_order_with_a_column_that_only_the_last_has(tmp_path, count):
    drawn = random.Random(count).choices(CELLS, k=count)
    rows = [{"n": n, "cell": cell} for n, (cell, _, _) in enumerate(drawn)]
    rows[-1]["late"] = "z"
    assert write_table(tmp_path / "a.csv", iter(rows)) == write_table(tmp_path / "a.jsonl", rows) == count
    with (tmp_path / "a.csv").open(encoding="utf-8-sig", newline="") as file:
        header, *found = csv.reader(file)
    assert header == ["n", "cell", "late"]
    assert found == [[str(n), shown, "z" * (n == count - 1)] for n, (_, shown, _) in enumerate(drawn)]
    lines = (tmp_path / "a.jsonl").read_text().splitlines()
    assert [json.loads(line)["cell"] for line in lines] == [value for _, _, value in drawn]


def test_compare_reads_metrics_as_json_does(tmp_path):
    draw = random.Random(0)
    values = [draw.random() * 10 ** draw.randint(-30, 30) for _ in range(500)]
    values += [math.nan, -math.inf, 10**30, "\ud800", {"é": [1, None]}]
    lines = [json.dumps({"step": step, "value": value}) for step, value in enumerate(values)]
    (tmp_path / "job.yaml").write_text("model: a\n")
    (tmp_path / "metrics.jsonl").write_text("\n".join([*lines, '{"step": 9']))
    assert [json.dumps(line) for line in snugtune.compare(tmp_path).records[0].lines] == lines
