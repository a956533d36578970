"""The models, rows and runs that the cases of wide.py name. A value "@name" in a job is made on first use.

"@gsm8k-24" is the first 24 rows of that kind as JSON lines, and "@labels-24.csv" the same as a table. "@config-8b" is a
folder with only a config, "@llama-run" a run, and "@3x100-records" the records of 3 runs of 100 updates.
"""

import csv
import json
import random
import shutil
from importlib.resources import files
from itertools import cycle, islice, pairwise
from pathlib import Path

import tasks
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
    "caller": _LLAMA | {"model_type": "llama"},  # with Qwen2.5's chat template, which has a place for tools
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
POST = f"""Out of memory on the first step
I am tuning Llama 3 on one RTX 4090 (24 GB), and it dies at once. What am I doing wrong?

```python
{SCRIPT}```

torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 896.00 MiB. GPU 0 has a total capacity of 23.64 GiB of \
which 312.81 MiB is free. Of the allocated memory 22.71 GiB is allocated by PyTorch, and 151.20 MiB is reserved by \
PyTorch but unallocated.
"""
AXOLOTL = """base_model: meta-llama/Meta-Llama-3-8B
adapter: lora
lora_r: 16
lora_target_linear: true
datasets:
  - path: tatsu-lab/alpaca
    type: alpaca
sequence_len: 4096
sample_packing: true
micro_batch_size: 4
gradient_checkpointing: false
bf16: true
"""
TEXTS = {"reward.py": REWARD, "script.py": SCRIPT, "post.md": POST, "axolotl.yml": AXOLOTL}
CONFIGS = {
    "8b": SHAPES["llama3-8b"],
    "70b": SHAPES["llama3-8b"]
    | {"num_hidden_layers": 80, "hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64},
}
_ORDER = {"type": "object", "properties": {"order": {"type": "string"}}, "required": ["order"]}
TOOLS = [{"type": "function", "function": {"name": "place", "description": "Place an order.", "parameters": _ORDER}}]


def job_of(model, data, task="sft", **more):
    """Two epochs, so that the second one's loss can be compared with the first's."""
    same = {"dtype": "float32", "lora_rank": 16, "lora_alpha": 32, "batch_size": 8, "epochs": 2, "learning_rate": 1e-3}
    plain = {"eval_fraction": 0, "warmup": 0, "schedule": "constant"}
    return {"model": model, "data": data, "task": task} | same | plain | more


LAUNCH = job_of(CHAT_MODEL, "@intents-2", batch_size=2, learning_rate=2e-4)
CLASSIFY = job_of(ENCODER, "@labels-256", "classify", tune="full", batch_size=32, learning_rate=2e-4)
RUNS = {
    "chat": LAUNCH | {"data": "@chats-1"},
    "llama": job_of("@llama", "@gsm8k-4"),
    "encoder": CLASSIFY,
    "thin": CLASSIFY | {"model": "@thin", "data": "@topics-256"},
    "scorer": job_of("@llama", "@pairs-4", "reward", tune="full", learning_rate=1e-5),
}


def turn(role, text):
    return [{"role": role, "content": text}]


def _json_lines(path):
    return list(map(json.loads, path.read_text(encoding="utf-8").splitlines()))


def _banking(data, split="train"):
    with (data / f"banking77/{split}.csv").open(encoding="utf-8") as file:
        rows = [(row["text"], row["category"]) for row in csv.DictReader(file)]
    random.Random(0).shuffle(rows)  # the file is in the order of its labels
    return rows


def _columns(path, *names):
    return [{name: row[name] for name in names} for row in _json_lines(path)]


def _answered(pairs):
    return [{"prompt": turn("user", prompt), "completion": turn("assistant", answer)} for prompt, answer in pairs]


def _gsm8k(data, split="train"):
    return _answered(row.values() for row in _columns(data / f"gsm8k/{split}.jsonl", "question", "answer"))


def _tosses(data):
    toss = random.Random(0).choices
    return [{"prompt": text, "completion": " ".join(toss("aI", k=20))} for text, _ in _banking(data)]


def _instructions(data):
    rows = json.loads((data / "self-instruct/seed_tasks.json").read_bytes())
    return _answered((f"{row['instruction']}\n\n{row['input']}".strip(), row["output"]) for row in rows)


def _calls(data):
    """Coffee orders in which the assistant first calls a tool with the customer's words."""
    for row in reversed(_json_lines(data / "taskmaster4/chats.jsonl")):
        first, *rest = row["messages"]
        call = {"type": "function", "function": {"name": "place", "arguments": {"order": first["content"]}}}
        calling = {"role": "assistant", "content": "", "tool_calls": [call]}
        yield {"messages": [first, calling, *turn("tool", "Placed."), *rest], "tools": TOOLS}


def _two_texts(data):
    """A question with its own solution or another's."""
    rows = _json_lines(data / "gsm8k/test.jsonl")
    for number, pair in enumerate(pairwise(rows)):
        yield {"premise": pair[0]["question"], "hypothesis": pair[number % 2]["answer"], "label": "ab"[number % 2]}


def _preferences(data):
    """Whole chats, which TRL's trainers all read alike."""
    for row in tasks.replies(data):
        yield {name: turn("user" if name == "prompt" else "assistant", text) for name, text in row.items()}


def _ratings(data):
    for number, row in enumerate(_json_lines(data / "oasst/pairs.jsonl")[::-1]):
        yield {"prompt": row["prompt"], "completion": row[("chosen", "rejected")[number % 2]], "label": not number % 2}


def _predictions(data):
    for text, label in _banking(data, "test"):
        yield {"text": text, "category": label, "predicted_label": label, "predicted_probability": 1 / len(text)}


# Each kind of rows, in a form that both sides read.
ROWS = {
    "labels": lambda data: [{"text": text, "label": label} for text, label in _banking(data)],
    "topics": lambda data: [{"text": text, "label": str("card" in label)} for text, label in _banking(data)],
    "tickets": lambda data: [{"text": text} for text, _ in _banking(data, "test")],
    "intents": lambda data: [{"text": f"{text} {label}"} for text, label in _banking(data)],
    "questions": lambda data: [{"prompt": turn("user", text)} for text, _ in _banking(data)],
    "quiz": lambda data: _answered(_banking(data, "test")),
    "tags": lambda data: [row | {"label": row["label"].split(",")} for row in tasks.tagged(data) if row["label"]],
    "values": lambda data: [{"text": row["text"], "label": float(row["value"])} for row in tasks.tag_counts(data, 0)],
    "tosses": _tosses,
    "predictions": _predictions,
    "long": lambda data: [{"input_ids": [3 + place % 251 for place in range(LONG)]}],
    "chats": lambda data: _columns(data / "taskmaster4/chats.jsonl", "messages"),
    "calls": _calls,
    "replies": _preferences,
    "pairs": lambda data: _columns(data / "oasst/pairs.jsonl", "prompt", "chosen", "rejected"),
    "ratings": _ratings,
    "answers": lambda data: _answered(
        row.values() for row in _columns(data / "qa_feedback/pairs.jsonl", "prompt", "chosen")
    ),
    "passages": lambda data: [{"text": row["prompt"]} for row in _json_lines(data / "qa_feedback/pairs.jsonl")[::-1]],
    "gsm8k": _gsm8k,
    "exam": lambda data: _gsm8k(data, "test"),
    "prompts": lambda data: [{"prompt": row["prompt"]} for row in _gsm8k(data)],
    "solutions": _two_texts,
    "instructions": _instructions,
}


def _write_rows(path, rows):
    with path.open("w", encoding="utf-8", newline="") as file:
        if path.suffix == ".csv":
            csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
        else:
            file.writelines((row["text"] if path.suffix == ".txt" else json.dumps(row)) + "\n" for row in rows)


def _write_records(path, runs, updates):
    """All that `compare` reads of a run."""
    for number in range(runs):
        (run := path / str(number)).mkdir(parents=True)
        (run / "job.yaml").write_text(f"model: a\nseed: {number}\n")
        lines = [{"step": step, "loss": 1 / step, "learning_rate": 1e-4} for step in range(1, updates + 1)]
        _write_rows(run / "metrics.jsonl", [*lines, {"step": updates, "eval_loss": 1 + number / 10}])


def _write_model(name, path, data):
    """Random weights, with SmolLM2's chat template and a tokenizer of their vocabulary's size."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(CHAT_MODEL)
    if name in MODELS:
        SHAPES[f"narrow-{name}"] = MODELS[name]
        texts = [json.dumps(row) for kind in ("gsm8k", "pairs", "chats") for row in ROWS[kind](data)[:200]]
        tokenizer = tokenizer.train_new_from_iterator(texts, VOCABULARY, show_progress=False)
    if name == "caller":
        tokenizer.chat_template = (files("trl") / "chat_templates/qwen2_5.jinja").read_text(encoding="utf-8")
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
        kind, _, last = name.rpartition("-")
        path = Path(self.folder, name + ".jsonl" * last.isdigit())
        if path.exists():
            pass
        elif kind in ROWS and last != "run":
            _write_rows(path, list(islice(cycle(ROWS[kind](self.data)), int(Path(last).stem))))
        elif last == "run":
            self.apart(wide_ours.run, "train", self.resolved(RUNS[kind]) | {"epochs": 1, "out": str(path)})
        elif last == "records":
            _write_records(path, *map(int, kind.split("x")))
        elif name == "coin":  # a random model cannot find a reward in a few updates; one that tosses a coin can
            job = self.resolved(job_of("@llama", "@tosses-128", tune="full", batch_size=4, epochs=1))
            self.apart(wide_ours.run, "train", job | {"out": f"{path}-run"})
            shutil.move(f"{path}-run/model", path)
            (path / "snugtune.json").unlink()
        elif kind == "config":
            path.mkdir()
            (path / "config.json").write_text(json.dumps(CONFIGS[last]))
        elif name in TEXTS:
            path.write_text(TEXTS[name])
        else:
            self.apart(_write_model, name, path, self.data)
        if last == "records":
            return sorted(map(str, path.iterdir()))
        return f"{path}:heads" if name == "reward.py" else str(path)
