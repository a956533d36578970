"""LoRA on SmolVLM-256M with drawn pictures, beside TRL: CPU seconds from launch to saved model, and peak memory.

Each side also gives the loss of its first and last update, to show that it learned.

python benchmarks/vision.py [EPOCHS]
"""

import json
import os
import random
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

MODEL, SIDE, BATCH, RATE = "HuggingFaceTB/SmolVLM-256M-Instruct", 512, 4, 1e-3


def rows():
    example, rng = runpy.run_path(str(Path(__file__).parents[1] / "examples/pictures.py")), random.Random(0)
    return [example["row"](colour, rng) for colour in [*example["WORDS"]] * 4]


def ours(epochs, out):
    import snugtune

    job = {"max_image_size": SIDE, "batch_size": BATCH, "learning_rate": RATE, "eval_fraction": 0}
    run = snugtune.train(model=MODEL, data=rows(), epochs=epochs, dtype="float32", out=out, **job)
    return [line["loss"] for line in run.metrics if "loss" in line]


def trl(epochs, out):
    import datasets
    import peft
    import transformers
    from trl import SFTConfig, SFTTrainer

    chats = [
        {
            "images": [row["image"]],
            "prompt": [{"role": "user", "content": row["question"]}],
            "completion": [{"role": "assistant", "content": row["answer"]}],
        }
        for row in rows()
    ]
    processor = transformers.AutoProcessor.from_pretrained(MODEL, size={"longest_edge": SIDE})
    lora = peft.LoraConfig(r=16, lora_alpha=32, target_modules=r".*text_model.*_proj")
    options = {"per_device_train_batch_size": BATCH, "learning_rate": RATE, "num_train_epochs": epochs}
    options |= {"bf16": False, "use_cpu": True, "gradient_checkpointing": False, "max_length": None}
    options["logging_steps"] = 1
    config = SFTConfig(out, report_to=[], save_strategy="no", model_init_kwargs={"dtype": "float32"}, **options)
    data = datasets.Dataset.from_list(chats)
    trainer = SFTTrainer(MODEL, config, train_dataset=data, processing_class=processor, peft_config=lora)
    trainer.train()
    trainer.save_model()
    return [line["loss"] for line in trainer.state.log_history if "loss" in line]


def measured(side, epochs):
    with tempfile.TemporaryDirectory() as folder:
        child = subprocess.Popen([sys.executable, __file__, epochs, side, f"{folder}/run"], stdout=sys.stderr)
        _, status, usage = os.wait4(child.pid, 0)
        if status:
            sys.exit(f"{side} failed.")
        found = {"side": side, "cpu_seconds": round(usage.ru_utime + usage.ru_stime, 1), "peak": usage.ru_maxrss * 1024}
        found["losses"] = json.loads(Path(folder, "losses.json").read_text())
        if side == "ours":
            found["predicted"] = json.loads(Path(folder, "run/summary.json").read_text())["predicted_peak_bytes"]
    return found


if __name__ == "__main__":
    epochs, *child = sys.argv[1:] or ["5"]
    if child:
        losses = {"ours": ours, "trl": trl}[child[0]](int(epochs), child[1])
        Path(child[1]).with_name("losses.json").write_text(json.dumps([round(losses[0], 3), round(losses[-1], 3)]))
    else:
        for side in ("ours", "trl"):
            print(json.dumps(measured(side, epochs)), flush=True)
