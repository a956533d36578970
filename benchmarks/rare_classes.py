"""Whether DistilBERT learns rare classes from a few hundred rows of Banking77. A line of JSON for each draw.

    python benchmarks/rare_classes.py --data FOLDER 2 3 4 5 6           # at the defaults; a minute each on one core
    python benchmarks/rare_classes.py --data FOLDER --epochs 5 --no-balance-classes 0 1

FOLDER has banking77/train.csv and test.csv, with the columns "text" and "category".
"""

import argparse
import csv
import random
import tempfile
from collections import defaultdict
from pathlib import Path

from workbench import report

import snugtune

SIZES = (150, 150, 40, 12, 8)


def read(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def drawn(train, seed):
    """Five classes, from the commonest to the rarest, and their rows."""
    rng, rows = random.Random(seed), defaultdict(list)
    for row in train:
        rows[row["category"]].append(row)
    large = rng.sample(sorted(name for name in rows if len(rows[name]) >= SIZES[0]), 2)
    names = large + rng.sample(sorted(name for name in rows if len(rows[name]) >= SIZES[2] and name not in large), 3)
    return names, [row for name, size in zip(names, SIZES, strict=True) for row in rng.sample(rows[name], size)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("draws", nargs="+", type=int)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--epochs", type=float)
    parser.add_argument("--balance-classes", action=argparse.BooleanOptionalAction)
    arguments = parser.parse_args()
    train, test = (read(arguments.data / "banking77" / f"{split}.csv") for split in ("train", "test"))
    fields = {"epochs": arguments.epochs, "balance_classes": arguments.balance_classes}
    for seed in arguments.draws:
        names, rows = drawn(train, seed)
        with tempfile.TemporaryDirectory() as out:
            run = snugtune.train(model="distilbert/distilbert-base-uncased", data=rows, out=out, **fields)
            scores = run.evaluate([row for row in test if row["category"] in names])
        recalls = [round(scores["per_class"][name]["recall"], 3) for name in names]
        report({"draw": seed, "accuracy": scores["accuracy"], "recalls": recalls})


if __name__ == "__main__":
    main()
