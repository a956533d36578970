"""snugtune beside TRL and transformers' Trainer on a CPU: the same job, start to finish, each in a fresh process.

    python benchmarks/cpu.py sft DATA/gsm8k/train.jsonl
    python benchmarks/cpu.py classify DATA/banking77/train.csv --eval-data DATA/banking77/test.csv

Prints one JSON object. `cpu_seconds` is the figure to read on a machine that is doing other work, with one thread.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SFT_MODEL, CLASSIFY_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilbert-base-uncased"
SFT_ROWS, RATE = 96, 2e-4


def sft_rows(arguments):
    return [json.loads(line) for line in Path(arguments.data).read_text().splitlines()[:SFT_ROWS]]


def snugtune_sft(arguments, out):
    import snugtune

    run = snugtune.train(model=SFT_MODEL, data=sft_rows(arguments), eval_fraction=0, learning_rate=RATE, out=out)
    return {"losses": [line["loss"] for line in run.metrics], "dtype": run.summary["settings"]["dtype"]}


def trl_sft(arguments, out):
    import torch
    from datasets import Dataset
    from peft import LoraConfig
    from trl import SFTConfig, SFTTrainer

    def turn(role, text):
        return [{"role": role, "content": text}]

    rows = [
        {"prompt": turn("user", r["question"]), "completion": turn("assistant", r["answer"])}
        for r in sft_rows(arguments)
    ]
    # TRL's default is bfloat16. Where the CPU only emulates it, that would make the peer many times slower.
    bf16 = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    settings = SFTConfig(
        out, num_train_epochs=1, learning_rate=RATE, use_cpu=True, bf16=bf16, logging_steps=1, report_to="none"
    )
    adapter = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    trainer = SFTTrainer(SFT_MODEL, args=settings, train_dataset=Dataset.from_list(rows), peft_config=adapter)
    trainer.train()
    trainer.save_model()
    return {"losses": [line["loss"] for line in trainer.state.log_history if "loss" in line], "bf16": bf16}


def snugtune_classify(arguments, out):
    import snugtune

    run = snugtune.train(
        model=CLASSIFY_MODEL, data=arguments.data, eval_data=arguments.eval_data, tune="full", batch_size=32,
        learning_rate=RATE, eval_every=0, out=out,
    )  # fmt: skip
    losses = [line["loss"] for line in run.metrics if "loss" in line]
    return {"losses": losses, "accuracy": run.summary["eval_accuracy"]}


def trainer_classify(arguments, out):
    import pandas as pd
    import transformers
    from datasets import Dataset

    train, test = pd.read_csv(arguments.data), pd.read_csv(arguments.eval_data)
    names = sorted(set(train.category))
    tokenizer = transformers.AutoTokenizer.from_pretrained(CLASSIFY_MODEL)

    def encoded(frame):
        return Dataset.from_dict({**tokenizer(list(frame.text)), "label": [names.index(c) for c in frame.category]})

    trainer = transformers.Trainer(
        transformers.AutoModelForSequenceClassification.from_pretrained(CLASSIFY_MODEL, num_labels=len(names)),
        transformers.TrainingArguments(
            out, num_train_epochs=1, per_device_train_batch_size=32, per_device_eval_batch_size=32,
            learning_rate=RATE, use_cpu=True, logging_steps=1, save_strategy="no", report_to="none",
        ),
        train_dataset=encoded(train),
        processing_class=tokenizer,
        compute_metrics=lambda found: {"accuracy": float((found.predictions.argmax(-1) == found.label_ids).mean())},
    )  # fmt: skip
    trainer.train()
    trainer.save_model()
    losses = [line["loss"] for line in trainer.state.log_history if "loss" in line]
    return {"losses": losses, "accuracy": trainer.evaluate(encoded(test))["eval_accuracy"]}


SIDES = {
    "sft": {"snugtune": snugtune_sft, "peer": trl_sft},
    "classify": {"snugtune": snugtune_classify, "peer": trainer_classify},
}


def timed(side):
    """Run one side in a process of its own."""
    with tempfile.TemporaryDirectory() as folder:
        before, started = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
        command = [sys.executable, __file__, *sys.argv[1:], "--side", side, "--out", folder]
        subprocess.run(command, check=True, stdout=sys.stderr, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
        seconds, after = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN)
        result = json.loads(Path(folder, "result.json").read_text())
    losses = result.pop("losses")
    quarter = len(losses) // 4
    first, last = sum(losses[:quarter]) / quarter, sum(losses[-quarter:]) / quarter
    if not last < first:
        sys.exit(f"{side} did not learn: its loss went from {first:.3f} to {last:.3f}.")
    used = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    return result | {
        "seconds": round(seconds, 1),
        "cpu_seconds": round(used, 1),
        "loss": [round(first, 3), round(last, 3)],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("job", choices=SIDES)
    parser.add_argument("data")
    parser.add_argument("--eval-data")
    parser.add_argument("--only", choices=["snugtune", "peer"])
    parser.add_argument("--side", help=argparse.SUPPRESS)
    parser.add_argument("--out", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.side:
        result = SIDES[arguments.job][arguments.side](arguments, f"{arguments.out}/run")
        result["peak_mib"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
        Path(arguments.out, "result.json").write_text(json.dumps(result))
    else:
        print(json.dumps({side: timed(side) for side in SIDES[arguments.job] if arguments.only in (None, side)}))


if __name__ == "__main__":
    main()
