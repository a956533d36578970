"""What several labels, regression, KTO, ORPO and SimPO learn at their defaults, on rows made from public data.

python benchmarks/tasks.py DATA_FOLDER CASE [FIELD=VALUE ...]
"""

import csv
import json
import random
import re
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import yaml

import snugtune

ENCODER, DECODER = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"
TAGS = ("card", "transfer", "top_up", "cash", "payment", "pending", "declined", "charge", "exchange", "verify")


def shuffled(rows):
    return random.Random(0).sample(rows, len(rows))


def lines(file):
    return shuffled([json.loads(line) for line in file.read_text().splitlines()])


def tagged(data):
    """Banking77's queries, each with those of TAGS that the name of its intent has."""
    with (data / "banking77/train.csv").open(newline="") as file:
        rows = shuffled(list(csv.DictReader(file)))
    return [{"text": row["text"], "label": ",".join(tag for tag in TAGS if tag in row["category"])} for row in rows]


def prices(data):
    """GSM8K's shorter questions, each priced at 100,000 and 25,000 more for each step of its solution."""
    rows = [row for row in lines(data / "gsm8k/train.jsonl") if len(row["question"]) < 220]
    return [{"text": row["question"], "value": 100_000 + 25_000 * row["answer"].count("\n")} for row in rows]


def tag_counts(data, offset=10):
    """The number of each query's tags, plus an offset that puts the values far from 0."""
    return [{"text": row["text"], "value": offset + len(re.findall(r"\w+", row["label"]))} for row in tagged(data)]


def replies(data):
    """A coffee order's first turn. Its own reply is chosen, and the last reply of another order is rejected."""
    chats = [row["messages"] for row in lines(data / "taskmaster4/chats.jsonl")]
    pairs = pairwise(chats)
    return [{"prompt": a[0]["content"], "chosen": a[1]["content"], "rejected": b[-1]["content"]} for a, b in pairs]


def rated(data):
    """One answer of each of those pairs."""
    return [
        {"prompt": pair["prompt"], "completion": pair["chosen" if n % 2 else "rejected"], "label": bool(n % 2)}
        for n, pair in enumerate(replies(data))
    ]


# Each has its rows, how many of them are trained and evaluated on, and its job.
CASES = {
    "labels": (tagged, 400, 500, {"model": ENCODER}),
    "prices": (prices, 400, 300, {"model": ENCODER, "task": "regress"}),
    "years": (lambda data: tag_counts(data, 2000), 400, 300, {"model": ENCODER, "task": "regress"}),
    "decoder": (tag_counts, 640, 200, {"model": DECODER, "task": "regress", "epochs": 2}),
    "orpo": (replies, 96, 50, {"model": DECODER, "task": "orpo"}),
    "simpo": (replies, 96, 50, {"model": DECODER, "task": "simpo"}),
    "kto": (rated, 128, 50, {"model": DECODER, "task": "kto"}),
}

if __name__ == "__main__":
    data, case, *changes = sys.argv[1:]
    make, trained, held, fields = CASES[case]
    fields |= {name: yaml.safe_load(value) for name, value in (change.split("=") for change in changes)}
    rows, started = make(Path(data)), time.process_time()
    with tempfile.TemporaryDirectory() as out:
        run = snugtune.train(data=rows[:trained], eval_data=rows[-held:], out=out, **{"eval_every": 0} | fields)
        for line in (line for line in run.metrics if "eval_loss" in line):
            print(case, {name: round(value, 3) for name, value in line.items() if isinstance(value, int | float)})
    print(f"{time.process_time() - started:.0f} CPU seconds")
