"""The model card of an export. It names no path of the machine that made it."""

import html
import json
import re
from typing import Any

import yaml

from snugtune.families.config import is_encoder
from snugtune.report.text import plain, public_name
from snugtune.spec.entries import code_name
from snugtune.spec.tasks import task_named
from snugtune.storage.source import Source

_SETTINGS = ("batch_size", "learning_rate", "schedule", "beta", "max_length", "seed")
_CHAT = '[{"role": "user", "content": "..."}]'
_PARTS = '[{"type": "image", "path": "photo.jpg"}, {"type": "text", "text": "..."}]'
_CHAT_WITH_IMAGE = f'[{{"role": "user", "content": {_PARTS}}}]'


def model_card(source: Source, dtype: str, name: str, summary: dict[str, Any], commands: str = "") -> str:
    """`summary` is the run's, where it describes these very weights. `commands` are those that run a GGUF file."""
    record, base = source.record, source.base if source.adapter and source.repo else source.record["job"]["model"]
    job, task = record["job"], task_named(record["task"])
    tag = "text-generation" if task.generates else "text-classification"
    tag = "image-text-to-text" if record.get("images") else tag
    library, usage = (
        ("gguf", f"sh\n{commands}") if commands else ("transformers", f"python\n{_usage(source, tag, name)}")
    )
    front = {"library_name": library, "pipeline_tag": tag, "tags": ["snugtune", record["task"]]}
    if public_name(base) == base:
        front["base_model"] = base
    over = (
        f", merged into the dequantised {record['quantize'].upper()} base"
        if record["quantize"] != "none"
        else ", merged"
    )
    facts = {
        "trained": "every weight" if job["tune"] == "full" else f"LoRA of rank {job['lora_rank']}{over}",
        "dtype": dtype,
        **{setting: job[setting] for setting in _SETTINGS},
        "loss": job.get("loss") and code_name(job["loss"]),
        "updates": summary.get("final_step"),
        "rows": summary.get("rows"),
        **{key: f"{value:.4f}" for key, value in summary.items() if key[:5] == "eval_" and isinstance(value, float)},
    }
    method = f"the objective {_text(code_name(job['objective']))}" if job.get("objective") else task.title
    sections = [
        f"---\n{yaml.safe_dump(front, sort_keys=False)}---",
        f"# {_text(name)}",
        f"{_text(public_name(base))}, trained for {method} with snugtune. The base model's licence applies.",
        f"## Use\n\n```{usage}\n```",
        "## Training\n\n" + _table(("Setting", "Value"), {k: v for k, v in facts.items() if v is not None}),
    ]
    if record["labels"]:
        values = dict(zip(record["labels"], record["label_values"], strict=True))
        sections.append("## Labels\n\n" + _table(("Label", "Value in the training data"), values))
    return "\n\n".join(sections) + "\n"


def _usage(source: Source, tag: str, name: str) -> str:
    record, encoder = source.record, is_encoder(source.config)
    lines = ["from transformers import pipeline", "", f'model = pipeline("{tag}", {json.dumps(name)})']
    chat, rewards = record["format"]["kind"] != "text", task_named(record["task"]).head == "score"
    if tag == "image-text-to-text":
        return "\n".join([*lines, f"print(model(text={_CHAT_WITH_IMAGE}, max_new_tokens=256))"])
    if tag == "text-generation":
        given = _CHAT if chat else '"..."'
        return "\n".join([*lines, f"print(model({given}, max_new_tokens=256))"])
    options = ', function_to_apply="none"' * (not record["labels"]) + ", top_k=None" * bool(
        record["job"].get("multi_label")
    )
    if chat:
        messages = _CHAT[:-1] + ', {"role": "assistant", "content": "..."}]' if rewards else _CHAT
        lines.append(f"text = model.tokenizer.apply_chat_template({messages}, tokenize=False){'.rstrip()' * rewards}")
        options += ", add_special_tokens=False"
    else:
        ends = " + model.tokenizer.eos_token" * (rewards and not encoder)
        lines.append(f'text = "..."{ends}')
    return "\n".join([*lines, f"print(model(text{options}))"])


def _table(heads: tuple[str, str], rows: dict[str, Any]) -> str:
    lines = [heads, ("---", "---"), *((_text(key), _text(value)) for key, value in rows.items())]
    return "\n".join(f"| {left} | {right} |" for left, right in lines)


def _text(value: Any) -> str:
    """Never Markdown or HTML."""
    words = " ".join(plain(str(value)).plain.split())
    return re.sub(r"[\\`*\[\]|~]|\b_|_\b", r"\\\g<0>", html.escape(words, quote=False))
