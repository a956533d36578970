"""The cases of wide.py, and the models, rows and runs that they name. A value "@name" is made on first use."""

import csv
import json
import random
import shutil
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path

import wide_ours
from workbench import SHAPES, checkpoint

CHAT_MODEL, ENCODER = "HuggingFaceTB/SmolLM2-135M-Instruct", "sentence-transformers/all-MiniLM-L6-v2"
VOCABULARY, LONG = 4096, 32768
# Narrow, with a vocabulary shrunk to match, so that the layers have about the share of the work that they really do.
_NARROW = {"num_hidden_layers": 4, "hidden_size": 256, "num_attention_heads": 4, "vocab_size": VOCABULARY}
_LLAMA = _NARROW | {"intermediate_size": 768, "num_key_value_heads": 2, "max_position_embeddings": LONG}
_THIN = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 96}
MODELS = {
    "llama": _LLAMA | {"model_type": "llama"},
    "mistral": _LLAMA | {"model_type": "mistral", "sliding_window": 256},
    "falcon": _NARROW | {"model_type": "falcon"},
    "mixture": _LLAMA | {"model_type": "qwen3_moe", "num_experts": 16, "num_experts_per_tok": 4}
    | {"moe_intermediate_size": 192},
    "qwen3.5": _LLAMA | {"model_type": "qwen3_5_text", "num_attention_heads": 2, "num_key_value_heads": 1}
    | {"head_dim": 128, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
    | {"linear_key_head_dim": 64, "linear_value_head_dim": 64},
    "gemma4": _LLAMA | {"model_type": "gemma4_text", "intermediate_size": 1024, "num_key_value_heads": 1}
    | {"head_dim": 64, "global_head_dim": 128, "layer_types": ["sliding_attention", "full_attention"] * 2}
    | {"num_kv_shared_layers": 2, "hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": VOCABULARY}
    | {"final_logit_softcapping": 30.0},
    "thin": _LLAMA | _THIN | {"model_type": "llama", "num_attention_heads": 1, "num_key_value_heads": 1},
}  # fmt: skip
REWARD = """def heads(completions, **_):
    texts = [answer if isinstance(answer, str) else answer[0]["content"] for answer in completions]
    return [text.split().count("a") / max(1, len(text.split())) for text in texts]
"""
SCRIPT = """from datasets import load_dataset
from transformers import AutoModelForCausalLM
from trl import SFTConfig, SFTTrainer

model = AutoModelForCausalLM.from_pretrained("meta-llama/Meta-Llama-3-8B")
settings = SFTConfig("out", per_device_train_batch_size=8, max_length=2048)
SFTTrainer(model, settings, train_dataset=load_dataset("trl-lib/Capybara", split="train")).train()
"""


@dataclass(frozen=True)
class Case:
    work: str
    command: str
    job: dict
    peer: str = ""
    by: str = "python"
    to_first_update: bool = False
    resumes: bool = False  # from the end of its first epoch, which is not timed


def _job(model, data, task="sft", **more):
    """Two epochs, so that the second one's loss can be compared with the first's."""
    same = {"dtype": "float32", "lora_rank": 16, "lora_alpha": 32, "batch_size": 8, "epochs": 2, "learning_rate": 1e-3}
    plain = {"eval_fraction": 0, "warmup": 0, "schedule": "constant"}
    return {"model": model, "data": data, "task": task} | same | plain | more


def _train(work, *job, peer="TRL", **more):
    return Case(work, "train", _job(*job, **more), peer)


_LAUNCH = _job(CHAT_MODEL, "@intents-2", batch_size=2, learning_rate=2e-4)
_MANY = _job("@llama", "@chats-10000", max_steps=4)
_CLASSIFY = _job(ENCODER, "@labels-256", "classify", tune="full", batch_size=32, learning_rate=2e-4)
_SAMPLING = {"reward": "@reward", "max_new_tokens": 16, "batch_size": 4, "epochs": 8, "learning_rate": 1e-3}
_8B = {"model": "@config-8b", "gpu": "rtx4090"}
_ASK = {"run": "@chat-run", "max_new_tokens": 32}
CASES = {
    "launch": Case("SmolLM2-135M, to the first update", "train", _LAUNCH, "TRL", "cli", True),
    "launch-script": Case("the same, from a script", "train", _LAUNCH, "TRL", "script", True),
    "resume": Case("the same, from a checkpoint", "train", _LAUNCH, "TRL", "cli", True, True),
    "launch-many": Case("Llama, from a file of 10,000 chats", "train", _MANY, "TRL", "cli", True),
    "ragged": _train("Llama, GSM8K rows", "@llama", "@gsm8k-24"),
    "chats": _train("Llama, chats of several turns", "@llama", "@chats-32"),
    "short": _train("Llama, Banking77 rows, 32 an update", "@llama", "@intents-96", batch_size=32),
    "long": _train("one thin layer, a row of 32,768 tokens", "@thin", "@long-1", batch_size=1),
    "mistral": _train("Mistral, rows longer than its window", "@mistral", "@answers-4", batch_size=4),
    "falcon": _train("Falcon, GSM8K rows", "@falcon", "@gsm8k-16"),
    "mixture": _train("Qwen3 with 16 experts, GSM8K rows", "@mixture", "@gsm8k-16"),
    "qwen3.5": _train("Qwen3.5, GSM8K rows", "@qwen3.5", "@gsm8k-24"),
    "gemma4": _train("Gemma 4 with shared keys, GSM8K rows", "@gemma4", "@gsm8k-24"),
    "encoder": Case("MiniLM, every weight, Banking77", "train", _CLASSIFY, "`Trainer`"),
    "bfloat16": _train("Llama in bfloat16", "@llama", "@intents-4", dtype="bfloat16"),
    "float16": _train("Llama in float16", "@llama", "@intents-4", dtype="float16"),
    "nf4": _train("Llama in 4 bits, GSM8K rows", "@llama", "@gsm8k-8", quantize="nf4"),
    "dpo": _train("Llama, OASST pairs", "@llama", "@pairs-4", "dpo", batch_size=4),
    "reward": _train("Llama, OASST pairs", "@llama", "@pairs-4", "reward", batch_size=4, learning_rate=1e-4),
    "grpo": _train("Llama, 4 x 4 answers of 16 tokens", "@coin", "@questions-4", "grpo", group_size=4, **_SAMPLING),
    "ppo": _train("Llama, 4 answers of 16 tokens", "@coin", "@questions-4", "ppo", peer="", **_SAMPLING),
    "checkpoint": _train(
        "42M weights, all trained, saved at each of 4 updates", "@true-width", "@intents-2",
        tune="full", learning_rate=1e-4, epochs=4, save_every=1, keep_checkpoints=1,
    ),
    "eval": Case("SmolLM2-135M, 4 GSM8K rows", "eval", {"run": "@chat-run", "data": "@gsm8k-4"}, "TRL", "cli"),
    "eval-many": Case("Llama, 128 GSM8K rows", "eval", {"run": "@llama-run", "data": "@gsm8k-128"}, "TRL"),
    "predict": Case("SmolLM2-135M, 32 tokens", "predict", _ASK | {"text": "Why does bread rise?"}, "PEFT", "cli"),
    "predict-many": Case("Llama, 128 prompts", "predict", _ASK | {"run": "@llama-run", "data": "@prompts-128"}, "PEFT"),
    "predict-labels": Case(
        "MiniLM, 1,000 rows", "predict", {"run": "@encoder-run", "data": "@labels-1000"}, "transformers"
    ),
    "export": Case("SmolLM2-135M; only snugtune checks the result", "export", {"run": "@chat-run"}, "PEFT", "cli"),
    "export-unchecked": Case("the same with no check", "export", {"run": "@chat-run", "check": False}, "PEFT"),
    "data": Case("100 chats", "data", {"model": CHAT_MODEL, "data": "@chats-100"}, "datasets", "cli"),
    "data-many": Case("10,000 chats", "data", {"model": CHAT_MODEL, "data": "@chats-10000"}, "datasets", "cli"),
    "plan": Case("Llama-3-8B on an RTX 4090", "plan", _8B | {"max_length": 2048}, by="cli"),
    "plan-refused": Case("every weight, which does not fit", "plan", _8B | {"max_length": 8192, "tune": "full"}),
    "doctor": Case("a TRL script for Llama-3-8B", "doctor", _8B | {"script": "@script"}, by="cli"),
}  # fmt: skip


def turn(role, text):
    return [{"role": role, "content": text}]


def _json_lines(path):
    return map(json.loads, path.read_text(encoding="utf-8").splitlines())


def _rows(kind, data):
    """In the forms that both sides read."""
    if kind in ("labels", "intents", "questions", "tosses"):
        with (data / "banking77/train.csv").open(encoding="utf-8") as file:
            rows = list(csv.DictReader(file))
        random.Random(0).shuffle(rows)  # the file is in the order of its labels
        if kind == "labels":
            return [{"text": row["text"], "label": row["category"]} for row in rows]
        if kind == "questions":
            return [{"prompt": turn("user", row["text"])} for row in rows]
        if kind == "tosses":
            toss = random.Random(0).choices
            return [{"prompt": row["text"], "completion": " ".join(toss("aI", k=20))} for row in rows]
        return [{"text": f"{row['text']} {row['category']}"} for row in rows]
    if kind == "long":
        return [{"input_ids": [3 + place % 251 for place in range(LONG)]}]
    if kind == "chats":
        return [{"messages": row["messages"]} for row in _json_lines(data / "taskmaster4/chats.jsonl")]
    if kind == "pairs":
        rows = _json_lines(data / "oasst/pairs.jsonl")
        return [{name: row[name] for name in ("prompt", "chosen", "rejected")} for row in rows]
    if kind == "answers":
        pairs = [(row["prompt"], row["chosen"]) for row in _json_lines(data / "qa_feedback/pairs.jsonl")]
    else:
        pairs = [(row["question"], row["answer"]) for row in _json_lines(data / "gsm8k/train.jsonl")]
    if kind == "prompts":
        return [{"prompt": turn("user", prompt)} for prompt, _ in pairs]
    return [{"prompt": turn("user", prompt), "completion": turn("assistant", answer)} for prompt, answer in pairs]


def _write_model(name, path, data):
    """Random weights, with SmolLM2's chat template and a tokenizer of their vocabulary's size."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(CHAT_MODEL)
    if name in MODELS:
        SHAPES[f"narrow-{name}"] = MODELS[name]
        texts = [json.dumps(row) for kind in ("gsm8k", "pairs", "chats") for row in _rows(kind, data)[:200]]
        tokenizer = tokenizer.train_new_from_iterator(texts, VOCABULARY, show_progress=False)
    made = checkpoint(f"narrow-{name}", path.parent) if name in MODELS else checkpoint("smollm2-135m", path.parent, 4)
    tokenizer.save_pretrained(made)
    shutil.move(made, path)


class Inputs:
    """`apart` calls a function in another process, which keeps torch's memory out of this one."""

    def __init__(self, data, folder, apart):
        self.data, self.folder, self.apart = data, folder, apart
        folder.mkdir(parents=True, exist_ok=True)

    def resolved(self, job):
        return {name: self.made(value[1:]) if str(value).startswith("@") else value for name, value in job.items()}

    def made(self, name):
        kind, _, count = name.rpartition("-")
        path = Path(self.folder, name + (".jsonl" if count.isdigit() else ".py" * (name in ("reward", "script"))))
        if path.exists():
            pass
        elif count.isdigit():
            rows = islice(cycle(_rows(kind, self.data)), int(count))
            path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        elif count == "run":
            jobs = {"chat": _LAUNCH | {"data": "@chats-1"}, "llama": _job("@llama", "@gsm8k-4"), "encoder": _CLASSIFY}
            self.apart(wide_ours.run, "train", self.resolved(jobs[kind]) | {"epochs": 1, "out": str(path)})
        elif name == "coin":  # a random model cannot find a reward in a few updates; one that tosses a coin can
            job = self.resolved(_job("@llama", "@tosses-128", tune="full", batch_size=4, epochs=1))
            self.apart(wide_ours.run, "train", job | {"out": f"{path}-run"})
            shutil.move(f"{path}-run/model", path)
            (path / "snugtune.json").unlink()
        elif kind == "config":
            path.mkdir()
            (path / "config.json").write_text(json.dumps(SHAPES["llama3-8b"]))
        elif path.suffix == ".py":
            path.write_text(REWARD if name == "reward" else SCRIPT)
        else:
            self.apart(_write_model, name, path, self.data)
        return f"{path}:heads" if name == "reward" else str(path)
