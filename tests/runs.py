"""Small finished runs, and stock models made from what they save."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from peft import PeftModel

import snugtune
from snugtune.engine.learner import Learner

WORDS = ["red", "green", "blue", "amber", "grey", "teal", "pink", "black"]
ROWS = {
    "sft": [{"prompt": f"{word} {n}?", "completion": f"{word}!"} for n in range(3) for word in WORDS],
    "text": [{"text": f"{word} and {word}, {n}"} for n in range(3) for word in WORDS],
    "classify": [
        {"text": f"{word} {n}", "label": index % 3 + 1, "label_text": ("warm", "<b>cool</b>", "dull")[index % 3]}
        for n in range(3)
        for index, word in enumerate(WORDS)
    ],
    "pairs": [{"prompt": f"{word} {n}?", "chosen": f"{word}!", "rejected": "no"} for n in range(3) for word in WORDS],
    "prompts": [{"prompt": f"{word} {n}?"} for n in range(3) for word in WORDS],
}
_KINDS = {"reward": "pairs", "dpo": "pairs", "ppo": "prompts", "grpo": "prompts"}


def vowels(query, response):
    return sum(map(response.count, "aeiou")) + len(response) / 10


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def train(model, folder, task="sft", kind=None, **fields):
    """A run in folder/run, on rows in folder/rows.jsonl."""
    folder.mkdir(exist_ok=True)
    data = write(folder / "rows.jsonl", ROWS[kind or _KINDS.get(task, task)])
    defaults = {"max_steps": 3, "learning_rate": 5e-3, "lora_rank": 4, "eval_fraction": 0.2, "eval_every": 0}
    if task in ("ppo", "grpo"):
        defaults |= {"reward": f"{__file__}:vowels", "max_new_tokens": 4, "batch_size": 2, "group_size": 2, "beta": 0.1}
    fields = defaults | {"dtype": "float32"} | fields
    return snugtune.train(model=str(model), data=data, task=task, out=folder / "run", **fields)


def stopped(monkeypatch, after, *job, **fields):
    """Train, with Ctrl-C pressed once the optimizer has made `after` steps."""
    gradient = Learner.gradient

    def interrupted(learner, examples):
        if learner.optimizer.steps >= after:
            raise KeyboardInterrupt
        return gradient(learner, examples)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Learner, "gradient", interrupted)
        snugtune.train(*job, **fields)


def put(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("mine")


def with_peft(folder):
    """What a run saved in `folder`, loaded by transformers and PEFT: the model in float32, and its tokenizer."""
    record = json.loads((Path(folder) / "snugtune.json").read_text())
    builder, options = transformers.AutoModelForCausalLM, {"dtype": torch.float32}
    if record["task"] in ("classify", "reward"):
        builder, options["num_labels"] = transformers.AutoModelForSequenceClassification, len(record["labels"]) or 1
    tokenizer, adapter = transformers.AutoTokenizer.from_pretrained(folder), Path(folder) / "adapter_config.json"
    if not adapter.exists():
        return builder.from_pretrained(folder, **options).eval(), tokenizer
    base = builder.from_pretrained(json.loads(adapter.read_text())["base_model_name_or_path"], **options)
    base.resize_token_embeddings(record["vocabulary"], mean_resizing=False)
    return PeftModel.from_pretrained(base, folder).eval(), tokenizer


def asking(tokenizer, prompt):
    chat = [{"role": "user", "content": prompt}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")["input_ids"]


@torch.no_grad()
def greedy(model, tokenizer, prompt, new_tokens):
    tokens = asking(tokenizer, prompt)
    unknown = list(range(len(tokenizer), model.config.vocab_size))
    options = {"max_new_tokens": new_tokens, "do_sample": False, "eos_token_id": tokenizer.eos_token_id}
    written = model.generate(input_ids=tokens, suppress_tokens=unknown, **options)[0, tokens.shape[1] :]
    return tokenizer.decode(written, skip_special_tokens=True)


@torch.no_grad()
def answer_logprobs(model, tokenizer, prompt, answer):
    start = asking(tokenizer, prompt)[0]
    tokens = torch.cat([start, torch.tensor([*tokenizer.encode(answer), tokenizer.eos_token_id])])
    logps = model(input_ids=tokens[None]).logits[0, :-1].log_softmax(-1)
    return logps.gather(1, tokens[1:, None])[len(start) - 1 :, 0]


def sft_loss(model, tokenizer, rows):
    found = [answer_logprobs(model, tokenizer, row["prompt"], row["completion"]) for row in rows]
    return -torch.cat(found).mean().item()
