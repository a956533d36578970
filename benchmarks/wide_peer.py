"""The peer's side of wide.py: the same jobs in TRL, transformers and PEFT. What a job does not set is their default."""

import json
import runpy
import subprocess
import sys
import tempfile
import time
from contextlib import redirect_stdout
from importlib import import_module
from pathlib import Path

from wide_ours import timed_writing

GENERATED_TOGETHER, SCORED_TOGETHER = 16, 32  # rows; transformers' own default is one
TRAINERS = {
    "reward": ("trl", "Reward"),
    "orpo": ("trl.experimental.orpo", "ORPO"),
    "simpo": ("trl.experimental.cpo", "CPO"),
}


def _rows(path):
    from datasets import Dataset

    with tempfile.TemporaryDirectory() as cache:  # or the second run would find the first one's work
        read = Dataset.from_csv if path.endswith(".csv") else Dataset.from_json
        return read(path, cache_dir=cache, keep_in_memory=True)


def _windows(path, tokenizer, length):
    from datasets import Dataset

    tokens = tokenizer(Path(path).read_text(encoding="utf-8"))["input_ids"]
    return Dataset.from_dict({"input_ids": [tokens[at : at + length] for at in range(0, len(tokens), length)]})


def _tokenized(rows, tokenizer):
    """A text or a pair of texts to classify."""
    names = [name for name in rows.column_names if name != "label"]
    return rows.map(lambda some: tokenizer(*(some[name] for name in names), truncation=True), batched=True)


def _with_targets(rows):
    """The rows with labels as the model's own loss takes them, and the number of its outputs."""
    if isinstance(rows[0]["label"], float):
        return rows, 1
    if isinstance(rows[0]["label"], list):
        names = sorted({name for labels in rows["label"] for name in labels})
        flags = [[float(name in labels) for name in names] for labels in rows["label"]]
        return rows.remove_columns("label").add_column("label", flags), len(names)
    rows = rows.class_encode_column("label")
    return rows, rows.features["label"].num_classes


def _logger(out):
    """Writes the lines of snugtune's metrics.jsonl that wide.py reads."""
    from transformers import TrainerCallback

    class Logger(TrainerCallback):
        def on_epoch_begin(self, *_, **__):
            self.started = time.perf_counter()

        def on_log(self, *_, logs, **__):
            if "loss" in logs:
                line = {name: float(logs[name]) for name in ("loss", "reward") if name in logs}
                with Path(out, "metrics.jsonl").open("a") as file:
                    print(json.dumps(line | {"seconds": time.perf_counter() - self.started}), file=file)
                self.started = time.perf_counter()

    return Logger()


def _model(job, labels):
    import torch
    import transformers

    options = {"dtype": getattr(torch, job["dtype"])}
    if job.get("quantize") == "nf4":
        four_bits = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": options["dtype"]}
        options["quantization_config"] = transformers.BitsAndBytesConfig(load_in_4bit=True, **four_bits)
    elif job.get("quantize") == "int8":
        options["quantization_config"] = transformers.BitsAndBytesConfig(load_in_8bit=True)
    if not labels:
        return transformers.AutoModelForCausalLM.from_pretrained(job["model"], **options)
    return transformers.AutoModelForSequenceClassification.from_pretrained(job["model"], num_labels=labels, **options)


def _adapter(job, model):
    import torch
    from peft import LoraConfig

    if job.get("tune") == "full":
        return None
    # Not "all-linear", which would adapt a mixture's router too, and its experts at the full rank.
    inner = [name for name, module in model.base_model.named_modules() if isinstance(module, torch.nn.Linear)]
    experts = {}
    if active := getattr(model.config, "num_experts_per_tok", None):
        stacks, rank = ["experts.gate_up_proj", "experts.down_proj"], max(1, job["lora_rank"] // active)
        experts = {"target_parameters": stacks, "rank_pattern": dict.fromkeys(stacks, rank)}
        experts["alpha_pattern"] = dict.fromkeys(stacks, job["lora_alpha"] * rank / job["lora_rank"])
        model.config.router_aux_loss_coef = 0.0  # snugtune has no balance loss while the routers are frozen.
    return LoraConfig(
        r=job["lora_rank"],
        lora_alpha=job["lora_alpha"],
        target_modules=sorted({name.rpartition(".")[2] for name in inner}),
        task_type="SEQ_CLS" if job["task"] in ("reward", "classify") else "CAUSAL_LM",
        **experts,
    )


def train(job):
    import transformers

    task, path, out = job["task"], job["data"], job["out"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(job["model"])
    rows = _windows(path, tokenizer, job["max_length"]) if path.endswith(".txt") else _rows(path)
    settings = {
        "num_train_epochs": job["epochs"],
        "max_steps": job.get("max_steps", -1),
        "per_device_train_batch_size": job["batch_size"] * job.get("group_size", 1),
        "per_device_eval_batch_size": job["batch_size"] * job.get("group_size", 1),
        "learning_rate": job["learning_rate"],
        "lr_scheduler_type": job.get("schedule", "linear"),
        "use_cpu": True,
        "bf16": False,  # it means autocast: here the model itself has the job's dtype, as in snugtune
        "logging_steps": 1,
        "save_steps": job.get("save_every", 500),
        "save_total_limit": job.get("keep_checkpoints"),
        "report_to": "none",
        "disable_tqdm": True,
    }
    parts = {"processing_class": tokenizer, "callbacks": [_logger(out)]}
    if job.get("eval_every"):
        settings |= {"eval_strategy": "steps", "eval_steps": job["eval_every"], "eval_on_start": True}
        parts["eval_dataset"] = _rows(job["eval_data"])
    if task in ("classify", "regress"):
        rows, outputs = _with_targets(rows)
        model = _model(job, outputs)
        model.config.pad_token_id = tokenizer.pad_token_id
        if adapter := _adapter(job, model):
            from peft import get_peft_model

            model = get_peft_model(model, adapter)
        settings = transformers.TrainingArguments(out, **settings)
        trainer = transformers.Trainer(model, settings, train_dataset=_tokenized(rows, tokenizer), **parts)
    else:
        if task == "grpo":
            file, _, function = job["reward"].rpartition(":")
            parts["reward_funcs"] = runpy.run_path(file)[function]
            settings |= {"num_generations": job["group_size"], "max_completion_length": job["max_new_tokens"]}
        else:
            settings["max_length"] = job.get("max_length")  # by default it would cut rows at 1,024 tokens
        if task == "simpo":
            settings |= {"loss_type": "simpo", "cpo_alpha": 0.0, "beta": 2.0}
        if task in ("orpo", "simpo"):
            settings["max_length"] = 1024  # These two need a limit, which no row reaches.
        module, name = TRAINERS.get(task, ("trl", task.upper()))
        trl, model = import_module(module), _model(job, int(task == "reward"))
        settings, adapter = getattr(trl, f"{name}Config")(out, **settings), _adapter(job, model)
        trainer = getattr(trl, f"{name}Trainer")(model, args=settings, train_dataset=rows, peft_config=adapter, **parts)
    trainer.train(resume_from_checkpoint=any(Path(out).glob("checkpoint-*")))
    trainer.save_model()
    if task != "classify" or "eval_data" not in job:
        return {}
    held = _tokenized(_rows(job["eval_data"]), tokenizer)
    guesses = trainer.predict(held.remove_columns("label")).predictions.argmax(-1)
    return {"eval_accuracy": float((guesses == rows.features["label"].str2int(list(held["label"]))).mean())}


def _trained(job):
    """The model that snugtune trained, so that both sides use the same weights."""
    import torch
    import transformers

    folder = Path(job["run"], "model") if Path(job["run"]).is_dir() else job["run"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    if Path(folder, "adapter_config.json").exists():
        from peft import AutoPeftModelForCausalLM as Builder
    elif Path(folder).is_dir():
        Builder = transformers.AutoModelForSequenceClassification
    else:
        Builder = transformers.AutoModelForCausalLM
    return Builder.from_pretrained(folder, dtype=torch.float32), tokenizer


def _json_lines(path):
    return list(map(json.loads, Path(path).read_text().splitlines()))


def _generated(model, tokenizer, chats, most):
    """Greedy answers, each with whether it ended."""
    tokenizer.padding_side = "left"
    for at in range(0, len(chats), GENERATED_TOGETHER):
        options = {"add_generation_prompt": True, "padding": True, "return_tensors": "pt"}
        inputs = tokenizer.apply_chat_template(chats[at : at + GENERATED_TOGETHER], **options)
        for tokens in model.generate(**inputs, max_new_tokens=most, do_sample=False)[:, inputs["input_ids"].shape[1] :]:
            yield {
                "text": tokenizer.decode(tokens, skip_special_tokens=True),
                "ended": tokenizer.eos_token_id in tokens,
            }


def _logits(model, tokenizer, texts):
    import torch

    batches = (texts[at : at + SCORED_TOGETHER] for at in range(0, len(texts), SCORED_TOGETHER))
    with torch.no_grad():
        return torch.cat([model(**tokenizer(some, padding=True, return_tensors="pt")).logits for some in batches])


def evaluate(job):
    """With a metric it only generates, though snugtune also works out the loss."""
    import torch

    (model, tokenizer), rows = _trained(job), _json_lines(job["data"])
    if "metric" in job:
        answers = list(_generated(model, tokenizer, [row["prompt"] for row in rows], job["max_new_tokens"]))
        right = sum(row["completion"][0]["content"] in each["text"] for row, each in zip(rows, answers, strict=True))
        return {"contains": right / len(rows), "cut_fraction": sum(not each["ended"] for each in answers) / len(rows)}
    if not model.can_generate():
        labels = torch.tensor([model.config.label2id[row["label"]] for row in rows])
        logits = _logits(model, tokenizer, [row["text"] for row in rows])
        return {"loss": torch.nn.functional.cross_entropy(logits, labels).item()}
    from trl import SFTConfig, SFTTrainer

    with tempfile.TemporaryDirectory() as out:
        settings, rows = (
            SFTConfig(out, use_cpu=True, bf16=False, report_to="none", disable_tqdm=True),
            _rows(job["data"]),
        )
        trainer = SFTTrainer(model, settings, train_dataset=rows.take(1), eval_dataset=rows, processing_class=tokenizer)
        return {"loss": trainer.evaluate()["eval_loss"]}


def predict(job):
    model, tokenizer = _trained(job)
    if "out" in job:
        return _predict_table(job, model, tokenizer)
    rows = _json_lines(job["data"]) if "data" in job else [{"prompt": [{"role": "user", "content": job["text"]}]}]
    if model.can_generate():
        return list(_generated(model, tokenizer, [row["prompt"] for row in rows], job["max_new_tokens"]))
    if model.config.num_labels == 1:
        texts = tokenizer.apply_chat_template([row["messages"] for row in rows], tokenize=False)
        texts = [text.rstrip() for text in texts]  # The model was trained to give its score at the end token.
        model.config.pad_token_id = tokenizer.pad_token_id = 0  # So that token must not be taken for padding.
        return [{"score": score} for score in _logits(model, tokenizer, texts)[:, 0].tolist()]
    best = _logits(model, tokenizer, [row["text"] for row in rows]).argmax(1)
    return [{"label": model.config.id2label[index]} for index in best.tolist()]


def _predict_table(job, model, tokenizer):
    import pandas as pd

    frame, names = pd.read_csv(job["data"]), model.config.id2label
    chances = _logits(model, tokenizer, frame["text"].tolist()).softmax(1).numpy()
    frame["input_row"], frame["predicted_probability"] = frame.index + 2, chances.max(1)
    frame["predicted_label"] = frame["predicted_value"] = [names[index] for index in chances.argmax(1)]
    frame[[f"probability_{name}" for name in names.values()]] = chances
    (frame.to_csv if job["out"].endswith(".csv") else frame.to_excel)(job["out"], index=False)
    return {"rows": len(frame)}


def write(job):
    import pandas as pd

    return timed_writing(job, lambda path, rows: pd.DataFrame(rows).to_csv(path, index=False))


def chat(job):
    from transformers import pipeline

    answer, messages = pipeline("text-generation", job["run"], dtype=job["dtype"]), []
    for text in job["turns"]:
        asked = [*messages, {"role": "user", "content": text}]
        messages = answer(asked, max_new_tokens=job["max_new_tokens"], do_sample=False)[0]["generated_text"]
    return [{"text": message["content"]} for message in messages[1::2]]


def export(job):
    model, tokenizer = _trained(job)
    model.merge_and_unload().save_pretrained(job["out"])
    tokenizer.save_pretrained(job["out"])
    if job.get("format") == "gguf":
        convert = [Path(job["llama_cpp"], "convert_hf_to_gguf.py"), job["out"], "--outtype", job["quantize"]]
        subprocess.run([sys.executable, *convert, "--outfile", f"{job['out']}/model.gguf"], check=True, stdout=2)
    return {}


def data(job):
    """Every row's tokens, as SFTTrainer and Trainer get them before they train."""
    from transformers import AutoTokenizer

    def chat_tokens(row):
        return tokenizer.apply_chat_template(row["messages"], tools=row.get("tools"))

    tokenizer, path = AutoTokenizer.from_pretrained(job["model"]), job["data"]
    if path.endswith(".txt"):
        rows = _windows(path, tokenizer, 2048)
    elif "label" in (rows := _rows(path)).column_names:
        rows = _tokenized(_with_targets(rows)[0], tokenizer)
    else:
        rows = rows.map(chat_tokens, keep_in_memory=True)
    return {"tokens": sum(map(len, rows["input_ids"]))}


def compare(job):
    """Each run's settings and last held-out loss."""
    import pandas as pd
    import yaml

    return [
        yaml.safe_load(Path(run, "job.yaml").read_text())
        | {"eval_loss": pd.read_json(Path(run, "metrics.jsonl"), lines=True)["eval_loss"].dropna().iloc[-1]}
        for run in job["runs"]
    ]


def run(command, job):
    commands = {"eval": evaluate} | {
        each.__name__: each for each in (train, predict, write, chat, export, data, compare)
    }
    return commands[command](job)


if __name__ == "__main__":
    with redirect_stdout(sys.stderr):
        result = run(sys.argv[1], json.loads(sys.argv[2]))
    print(json.dumps(result))
