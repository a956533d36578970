"""CPU seconds of the commands that judge a model, on small and large inputs, beside a peer where there is one.

OMP_NUM_THREADS=1 python benchmarks/judging.py --data FOLDER      # FOLDER has banking77/test.csv
"""

import argparse
import csv
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
import torch
import transformers
from workbench import SHAPES, report

import snugtune
from snugtune.report import tables

MODEL, NEW_TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 16
PEER_CHAT = (
    "import transformers;"
    f"chat = transformers.pipeline('text-generation', '{MODEL}', dtype='float32');"
    f"print(chat([{{'role': 'user', 'content': input()}}], max_new_tokens={NEW_TOKENS}, do_sample=False))"
)


def here(work):
    started = time.process_time()
    work()
    return round(time.process_time() - started, 2)


def launched(*words, typed=""):
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    subprocess.run([sys.executable, *map(str, words)], input=typed, text=True, capture_output=True, check=True)
    return round(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before, 2)


def compare(folder, runs, updates):
    """The runs are only their records, which is all that it reads."""
    for number in range(runs):
        (run := folder / f"{updates}-{number}").mkdir()
        (run / "job.yaml").write_text(f"model: a\nseed: {number}\n")
        lines = ({"step": step, "loss": 1 / step, "learning_rate": 1e-4} for step in range(1, updates + 1))
        (run / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return launched("-m", "snugtune", "compare", *folder.glob(f"{updates}-*"), "--out", folder / "page.html")


def peer_metric(rows):
    """Batches of 32 through `generate`. It works out no loss, which snugtune's side does too."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    for start in range(0, len(rows), 32):
        chats = [[{"role": "user", "content": row["prompt"]}] for row in rows[start : start + 32]]
        inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
        tokenizer.batch_decode(model.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False))


def cases(folder, texts):
    yield "compare, 3 runs of 100 updates", compare(folder, 3, 100), None
    yield "compare, 8 runs of 100,000 updates", compare(folder, 8, 100_000), None
    options, typed = ["--max-new-tokens", NEW_TOKENS, "--dtype", "float32"], texts[0]["text"] + "\n"
    ours = launched("-m", "snugtune", "chat", MODEL, *options, typed=typed)
    yield "chat, to the end of the first answer", ours, launched("-c", PEER_CHAT, typed=typed)
    for count in (4, 64):
        rows = [{"prompt": row["text"], "answer": row["category"]} for row in texts[:: len(texts) // count][:count]]
        fields = {"metric": "contains", "max_new_tokens": NEW_TOKENS, "dtype": "float32"}
        ours = here(lambda rows=rows, fields=fields: snugtune.Run(MODEL).evaluate(rows, **fields))
        yield f"eval with a metric, {count} rows", ours, here(lambda rows=rows: peer_metric(rows))
    rows = [row | {"predicted_label": row["category"], "predicted_probability": 0.5} for row in texts * 33][:100_000]
    for ending, write in (("csv", pd.DataFrame.to_csv), ("xlsx", pd.DataFrame.to_excel)):
        path = folder / f"rows.{ending}"
        ours = here(lambda path=path: tables.write_table(path, rows))
        yield f"writing 100,000 predictions as {ending}", ours, here(lambda p=path, w=write: w(pd.DataFrame(rows), p))
    for shape in ("qwen3-0.6b", "llama3-8b"):
        transformers.AutoConfig.for_model(**SHAPES[shape]).save_pretrained(folder / shape)
        words = "--model", folder / shape, "--max-length", 2048, "--gpu", "any"
        yield f"plan --gpu any, {shape}", launched("-m", "snugtune", "plan", *words), None


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    with (parser.parse_args().data / "banking77" / "test.csv").open(newline="", encoding="utf-8") as file:
        texts = list(csv.DictReader(file))
    with tempfile.TemporaryDirectory() as folder:
        for case, ours, peer in cases(Path(folder), texts):
            report({"case": case, "cpu_seconds": ours, "peer_cpu_seconds": peer})


if __name__ == "__main__":
    main()
