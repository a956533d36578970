"""Seconds and resident memory from a file of many rows to its first batch. Prints a line of JSON for each size.

python benchmarks/startup.py --rows 100000 1000000 --kind answers
"""

import argparse
import csv
import json
import random
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import psutil

from snugtune.data.dataset import open_data
from snugtune.spec.job import Job
from snugtune.spec.sizes import MiB

WORDS = "the a card my order has not arrived yet can you please check why payment was declined twice today".split()  # noqa: SIM905


def sentences() -> Iterator[str]:
    """Mostly short, with the long tail that real data has."""
    draw = random.Random(0)
    while True:
        yield " ".join(draw.choices(WORDS, k=1 + int(draw.lognormvariate(3.2, 0.6))))


def write(folder: Path, kind: str, rows: int) -> Path:
    path, text = folder / ("rows.csv" if kind == "labels" else "rows.jsonl"), sentences()
    with path.open("w", newline="") as file:
        if kind == "labels":
            csv.writer(file).writerow(["text", "label"])
            csv.writer(file).writerows([next(text), row % 7] for row in range(rows))
            return path
        for _ in range(rows):
            if kind == "chats":
                row: Any = {"messages": [{"role": role, "content": next(text)} for role in ("user", "assistant") * 2]}
            elif kind == "texts":
                row = {"text": next(text)}
            else:
                row = {"prompt": next(text), "completion": next(text)}
            print(json.dumps(row), file=file)
    return path


def measure(model: str, path: Path, max_length: int | None) -> dict[str, Any]:
    from transformers import AutoTokenizer

    tokenizer, process, done = AutoTokenizer.from_pretrained(model), psutil.Process(), threading.Event()
    resident = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.05):
            resident.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    start, cpu_start = time.perf_counter(), time.process_time()
    data = open_data(Job(model=model, data=path, max_length=max_length), tokenizer, context=8192)
    next(data.train.batches(8, seed=0))
    seconds = time.perf_counter() - start
    done.set()
    return {
        "rows": data.whole.rows,
        "file_mib": round(path.stat().st_size / MiB),
        "seconds": round(seconds, 1),
        "cpu_seconds": round(time.process_time() - cpu_start, 1),
        "resident_before_mib": round(resident[0] / MiB),
        "resident_peak_mib": round(max(resident) / MiB),
        "planned_tokens": sum(data.sizes.largest[0]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--kind", choices=["answers", "chats", "labels", "texts"], default="answers")
    parser.add_argument("--max-length", type=int)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    for rows in options.rows:
        # A fresh process for each size, so that one's memory does not hide the next one's.
        with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, get_context("spawn")) as pool:
            path = write(Path(folder), options.kind, rows)
            result = pool.submit(measure, options.model, path, options.max_length).result()
        print(json.dumps({"kind": options.kind} | result), flush=True)


if __name__ == "__main__":
    main()
