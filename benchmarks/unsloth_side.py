"""One of speed.py's workloads through Unsloth's own trainer. speed.py runs it, in an interpreter that has Unsloth.

It imports, says so, reads the work as a line of JSON, and answers with another.
"""

import json
import os
import statistics
import sys
import tempfile
import time
from itertools import pairwise

# Unsloth must patch the other libraries before they are imported.
from unsloth import FastLanguageModel  # isort: skip

import torch
import trl
import unsloth
from datasets import Dataset
from transformers import TrainerCallback
from workbench import WARM_UP

PROJECTIONS = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]


class Ticks(TrainerCallback):
    def __init__(self):
        self.times = []

    def on_step_end(self, *_, **__):
        torch.cuda.synchronize()
        self.times.append(time.time())


def timed(model, task, count, length, answer, steps, data, at_once=None, recompute=True, full=False, **loading):
    longest, mode = length + (answer + 16) * (task == "dpo"), recompute and "unsloth"
    loading = {"load_in_4bit": False, "dtype": torch.bfloat16, "full_finetuning": full} | loading
    network, tokenizer = FastLanguageModel.from_pretrained(model, longest, use_gradient_checkpointing=mode, **loading)
    if not full:
        adapters = {"r": 16, "lora_alpha": 16, "target_modules": PROJECTIONS, "use_gradient_checkpointing": mode}
        network = FastLanguageModel.get_peft_model(network, **adapters)
    trainer_type, settings_type = (trl.DPOTrainer, trl.DPOConfig) if task == "dpo" else (trl.SFTTrainer, trl.SFTConfig)
    settings = settings_type(
        output_dir=tempfile.mkdtemp(), max_steps=steps, max_length=longest, bf16=True, gradient_checkpointing=recompute,
        per_device_train_batch_size=at_once or count, gradient_accumulation_steps=count // (at_once or count),
        optim="adamw_8bit" if full else "adamw_torch_fused", learning_rate=2e-5 if full else 2e-4, warmup_steps=0,
        lr_scheduler_type="constant", logging_steps=1, save_strategy="no", report_to="none", disable_tqdm=True,
    )  # fmt: skip
    data, ticks = Dataset.from_list(data * steps), Ticks()
    trainer = trainer_type(network, args=settings, train_dataset=data, processing_class=tokenizer, callbacks=[ticks])
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    trainer.train()
    losses = [line["loss"] for line in trainer.state.log_history if "loss" in line]
    seconds = statistics.median(later - earlier for earlier, later in pairwise(ticks.times[WARM_UP - 1 :]))
    return {
        "tokens_per_second": round(count * (length + 2 * answer * (task == "dpo")) / seconds, 1),
        "loss": [round(losses[0], 4), round(losses[-1], 4)],
        "learned": losses[-1] < losses[0],
        "reserved_bytes": torch.cuda.max_memory_reserved(),
        "first_update_at": ticks.times[0],
        "versions": f"Unsloth {unsloth.__version__}, TRL {trl.__version__}",
    }


if __name__ == "__main__":
    print("\nimported", flush=True)
    print("\n" + json.dumps(timed(**json.loads(sys.stdin.readline()))), flush=True)
    os._exit(0)  # its worker threads would keep the card for a while
