"""The peer's side of wide.py: the same jobs in TRL, transformers and PEFT. What a job does not set is their default."""

import json
import runpy
import sys
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path

GENERATED_TOGETHER, SCORED_TOGETHER = 16, 32  # rows; transformers' own default is one


def _rows(path):
    from datasets import Dataset

    with tempfile.TemporaryDirectory() as cache:  # or the second run would find the first one's work
        return Dataset.from_json(path, cache_dir=cache, keep_in_memory=True)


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
        task_type="SEQ_CLS" if job["task"] == "reward" else "CAUSAL_LM",
        **experts,
    )


def train(job):
    import transformers

    task, rows, out = job["task"], _rows(job["data"]), job["out"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(job["model"])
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
    if task == "classify":
        rows = rows.class_encode_column("label").map(lambda some: tokenizer(some["text"]), batched=True)
        model, settings = (
            _model(job, rows.features["label"].num_classes),
            transformers.TrainingArguments(out, **settings),
        )
        trainer = transformers.Trainer(model, settings, train_dataset=rows, **parts)
    else:
        import trl

        if task == "grpo":
            file, _, function = job["reward"].rpartition(":")
            parts["reward_funcs"] = runpy.run_path(file)[function]
            settings |= {"num_generations": job["group_size"], "max_completion_length": job["max_new_tokens"]}
        else:
            settings["max_length"] = job.get("max_length")  # by default it would cut rows at 1,024 tokens
        name, model = "Reward" if task == "reward" else task.upper(), _model(job, int(task == "reward"))
        settings, adapter = getattr(trl, f"{name}Config")(out, **settings), _adapter(job, model)
        trainer = getattr(trl, f"{name}Trainer")(model, args=settings, train_dataset=rows, peft_config=adapter, **parts)
    trainer.train(resume_from_checkpoint=any(Path(out).glob("checkpoint-*")))
    trainer.save_model()
    if task != "classify" or "eval_data" not in job:
        return {}
    held = _rows(job["eval_data"]).map(lambda some: tokenizer(some["text"]), batched=True)
    guesses = trainer.predict(held.remove_columns("label")).predictions.argmax(-1)
    return {"eval_accuracy": float((guesses == rows.features["label"].str2int(list(held["label"]))).mean())}


def _trained(job):
    """The model that snugtune trained, so that both sides use the same weights."""
    import torch
    import transformers

    folder = Path(job["run"], "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    if not (folder / "adapter_config.json").exists():
        return transformers.AutoModelForSequenceClassification.from_pretrained(folder), tokenizer
    from peft import AutoPeftModelForCausalLM

    return AutoPeftModelForCausalLM.from_pretrained(folder, dtype=torch.float32), tokenizer


def evaluate(job):
    from trl import SFTConfig, SFTTrainer

    (model, tokenizer), rows = _trained(job), _rows(job["data"])
    with tempfile.TemporaryDirectory() as out:
        settings = SFTConfig(out, use_cpu=True, bf16=False, report_to="none", disable_tqdm=True)
        trainer = SFTTrainer(model, settings, train_dataset=rows.take(1), eval_dataset=rows, processing_class=tokenizer)
        return {"loss": trainer.evaluate()["eval_loss"]}


def predict(job):
    import torch

    model, tokenizer = _trained(job)
    lines = Path(job["data"]).read_text().splitlines() if "data" in job else ()
    rows, found = [json.loads(line) for line in lines] or [{"prompt": [{"role": "user", "content": job["text"]}]}], []
    together = GENERATED_TOGETHER if model.can_generate() else SCORED_TOGETHER
    for some in (rows[at : at + together] for at in range(0, len(rows), together)):
        if model.can_generate():
            tokenizer.padding_side = "left"
            options = {"add_generation_prompt": True, "padding": True, "return_tensors": "pt"}
            inputs = tokenizer.apply_chat_template([row["prompt"] for row in some], **options)
            tokens = model.generate(**inputs, max_new_tokens=job["max_new_tokens"], do_sample=False)
            answers = tokenizer.batch_decode(tokens[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
            found += [{"text": answer} for answer in answers]
        else:
            with torch.no_grad():
                logits = model(**tokenizer([row["text"] for row in some], padding=True, return_tensors="pt")).logits
            found += [{"label": model.config.id2label[index]} for index in logits.argmax(1).tolist()]
    return found


def export(job):
    model, tokenizer = _trained(job)
    model.merge_and_unload().save_pretrained(job["out"])
    tokenizer.save_pretrained(job["out"])
    return {}


def data(job):
    """Every row's tokens, as SFTTrainer makes them before it trains."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(job["model"])
    rows = _rows(job["data"]).map(lambda row: tokenizer.apply_chat_template(row["messages"]), keep_in_memory=True)
    return {"tokens": sum(map(len, rows["input_ids"]))}


def run(command, job):
    return {"train": train, "eval": evaluate, "predict": predict, "export": export, "data": data}[command](job)


if __name__ == "__main__":
    with redirect_stdout(sys.stderr):
        result = run(sys.argv[1], json.loads(sys.argv[2]))
    print(json.dumps(result))
