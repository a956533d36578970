"""Two whole jobs on real models, beside TRL and transformers' Trainer: too long to be among wide.py's cases.

    python benchmarks/cpu.py sft DATA/gsm8k/train.jsonl
    python benchmarks/cpu.py classify DATA/banking77/train.csv --eval-data DATA/banking77/test.csv

Prints one JSON object. `cpu_seconds` is the figure to read on a machine that is doing other work, with one thread.
"""

import argparse
import csv
import json
import os
import sys
import tempfile
from pathlib import Path

from wide import SIDES, measure
from wide_cases import Case
from wide_inputs import CHAT_MODEL, turn
from workbench import report

SFT_ROWS = 96
JOBS = {
    "sft": {"model": CHAT_MODEL, "batch_size": 8, "lora_rank": 16, "lora_alpha": 32},
    "classify": {"model": "distilbert/distilbert-base-uncased", "batch_size": 32, "tune": "full", "eval_every": 0},
}


def converted(task, source, path):
    """The rows, in a form that both sides read."""
    with Path(source).open(encoding="utf-8") as file:
        if task == "classify":
            rows = [{"text": row["text"], "label": row["category"]} for row in csv.DictReader(file)]
        else:
            rows = [
                {"prompt": turn("user", row["question"]), "completion": turn("assistant", row["answer"])}
                for row in map(json.loads, file.readlines()[:SFT_ROWS])
            ]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("data")
    parser.add_argument("--eval-data")
    parser.add_argument("--only", choices=SIDES)
    arguments = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    task, sides = arguments.job, [arguments.only] if arguments.only else SIDES
    job = JOBS[task] | {"task": task, "dtype": "float32", "epochs": 1, "learning_rate": 2e-4}
    with tempfile.TemporaryDirectory() as folder:
        for name in ("data", "eval_data"):
            source = getattr(arguments, name)
            job |= {name: converted(task, source, Path(folder, f"{name}.jsonl"))} if source else {"eval_fraction": 0}
        case = Case(task, "train", job, by="script")
        found = report({side: measure(case, side, job, f"{folder}/{side}") for side in sides})
    if not all(each["learned"] for each in found.values()):
        sys.exit("A loss did not fall, so its timing does not count.")


if __name__ == "__main__":
    main()
