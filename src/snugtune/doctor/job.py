"""The script's job as a snugtune job file. Labels, padding and saving are snugtune's, so their bugs stay behind."""

import os
from pathlib import Path
from typing import Any

import yaml

from snugtune.doctor.reading.models import names_in
from snugtune.doctor.reading.rows import columns_used, data_name
from snugtune.doctor.reading.script import Script
from snugtune.doctor.reading.values import Term, is_call, terms
from snugtune.doctor.rules.case import Case
from snugtune.doctor.rules.changes import model_of
from snugtune.spec.errors import InputError
from snugtune.spec.job import Job

_HEADER = "# Written by snugtune doctor"
_TASKS = {"CausalLM": "sft", "SequenceClassification": "classify"}
_SAME = {"epochs": "num_train_epochs", "max_steps": "max_steps", "weight_decay": "weight_decay", "seed": "seed"}
_SAME |= {"max_grad_norm": "max_grad_norm", "ppo_epochs": "ppo_epochs", "group_size": "num_generations"}


def _interval(script: Script, what: str, *strategies: str) -> Any:
    strategy = script.option(*strategies)
    return "epoch" if strategy == "epoch" else None if strategy == "no" else script.option(f"{what}_steps")


def _training(case: Case) -> dict[str, Any]:
    script, setup = case.script, case.setup
    fields = {ours: script.option(theirs) for ours, theirs in _SAME.items()}
    rows = setup.batch * (setup.accumulate if script.trainer else 1) * max(setup.processes, setup.gathered_cards)
    if setup.objective == "grpo":
        rows = max(rows // script.count("num_generations", default=8), 1)
    elif script.steps_ppo:
        rows = script.count("batch_size", default=128)
    elif not script.trainer:
        rows *= next((value for name, value in script.reading.constants.items() if "accum" in name and value > 0), 1)
        fields["epochs"] = next(
            (value for name, value in script.reading.constants.items() if name.endswith("epochs")), None
        )
    if script.trainer and not script.steps_ppo and not fields["epochs"] and not fields["max_steps"]:
        fields["epochs"] = 3  # the Trainer's default
    schedule, reports = script.option("lr_scheduler_type"), script.option("report_to")
    reports = names_in(reports if isinstance(reports, list) else [reports or script.option("log_with")])
    sampling = script.sampling or script.settings
    return fields | {
        "batch_size": rows,
        "learning_rate": script.optimizer.get("lr", at=1) if script.optimizer else script.option("learning_rate"),
        "schedule": schedule.partition("_")[0] if isinstance(schedule, str) else None,
        "warmup": script.option("warmup_steps") or script.option("warmup_ratio"),
        "optimizer": "adamw_8bit" if setup.optimizer == "8bit" or "8bit" in str(script.option("optim")) else None,
        "beta": script.option("beta", "init_kl_coef", "kl_coef"),
        "eval_every": _interval(script, "eval", "eval_strategy", "evaluation_strategy"),
        "save_every": _interval(script, "save", "save_strategy"),
        "keep_checkpoints": script.option("save_total_limit"),
        "keep_best": script.option("load_best_model_at_end"),
        "report_to": [name for name in reports if name in ("wandb", "tensorboard")] or None,
        **{name: sampling.get(name) for name in ("temperature", "top_p", "top_k") if sampling and setup.new_tokens},
    }


def _tuning(case: Case) -> dict[str, Any]:
    net, lora = case.setup.net, model_of(case).lora
    if not lora:
        return {"tune": "full" if net.full and not net.bits else "lora", "quantize": "nf4" if net.bits else None}
    return {
        "quantize": "nf4" if net.bits else None,
        "lora_rank": net.rank,
        "lora_alpha": lora.get("lora_alpha", default=8 if lora.name == "LoraConfig" else None),
        "lora_dropout": lora.get("lora_dropout"),
        "lora_targets": [
            name for name in names_in(lora.get("target_modules")) if name not in ("lm_head", "embed_tokens")
        ]
        or None,
        "train_embeddings": any("embed" in name or "lm_head" in name for name in net.saved) or None,
    }


def _inputs(case: Case, task: str) -> tuple[dict[str, Any], list[str]]:
    """The fields that name files and columns, and comments for those that the user must fill in."""
    script, folder = case.script, case.script.source.path.parent
    fields: dict[str, Any] = {}
    todo = []

    def locate(field: str, name: str | None, ending: str = "") -> None:
        if name and os.path.lexists(folder / name):
            fields[field] = str((folder / name).resolve()) + ending
        elif (
            name
            and field != "reward"
            and not Path(name).suffix
            and any(call.name == "load_dataset" for call in terms(script.data))
        ):
            fields[field] = name
        else:
            why = "it is not beside the script: give its path" if name else "the script does not name it: fill it in"
            todo.append(f"# {field}: {' '.join((name or '').split())}{ending}  ({why})")

    locate("data", name := data_name(script.data))
    if (other := data_name(script.eval_data)) and other != name:
        locate("eval_data", other)
    elif split := next((term for term in terms(script.data) if term.name == "train_test_split"), None):
        fields["eval_fraction"] = split.get("test_size", at=0)
    texts = {
        name
        for call in script.tokenisations
        for name in columns_used(call.args[:1])[:1]
        if len(call.args) == 1 and getattr(call.args[0], "kind", "") == "member"
    }
    if task in ("sft", "classify") and len(texts) == 1:
        fields["text_column"] = texts.pop()
    if task in ("ppo", "grpo"):
        scores = (
            script.start.get("scores", at=2) if script.steps_ppo and script.start else script.option("reward_funcs")
        )
        own = (
            term
            for term in terms(scores)
            if term.path.count(".") == 1 and not term.path.startswith(("torch", "builtins", "numpy"))
        )
        reward = next(own, Term("name", ""))
        locate("reward", reward.path and f"{reward.owner}.py", f":{reward.name}" if reward.name else "")
    return fields, todo


def write_job(case: Case, path: Path, model: str | None) -> list[str]:
    """Returns what the user must still do."""
    script, setup, machine = case.script, case.setup, case.machine
    task = _TASKS.get(setup.net.head) if setup.objective == "plain" else setup.objective
    if script.trainer and script.trainer.name == "ORPOTrainer":  # Its memory is traced as DPO's, but its loss is not.
        task = "orpo"
    name = model or model_of(case).name
    if not task or not isinstance(name, str):
        why = "name the model with --model" if task else "snugtune has no task for this kind of model"
        return [f"No job was written: {why}."]
    inputs, todo = _inputs(case, task)
    limited = 0 < case.length.limit < float("inf") or not case.data
    wanted = {"task": task, **inputs, **_tuning(case), **_training(case)}
    if setup.new_tokens:
        wanted |= {"max_prompt_length": setup.prompt, "max_new_tokens": setup.new_tokens}
    elif limited:
        limit = case.length.limit if 0 < case.length.limit < float("inf") else setup.length
        wanted |= {"max_length": int(limit), "max_prompt_length": script.option("max_prompt_length")}
    wanted |= {
        "labels": setup.net.labels if task == "classify" else None,
        "gpus": script.cards if script.cards > 1 else None,
    }
    wanted |= {"gpu": machine.card and machine.card.name, "memory": None if machine.card else machine.capacity}
    fields: dict[str, Any] = {"model": str(Path(name).resolve()) if model and Path(model).is_dir() else name}
    for field, value in wanted.items():
        if value is not None and not is_call(value) and isinstance(value, int | float | str | list):
            try:  # a value that snugtune has no like of, such as max_steps=-1, is left to its default
                Job.read(**fields, **{field: value})
            except InputError:
                continue
            fields[field] = value
    if model and isinstance(own := model_of(case).name, str) and own != model:
        todo.insert(
            0,
            f"# The script's model is {' '.join(own.split())}. Name it below to train, if that folder has no weights.",
        )
    text = "\n".join(
        [
            f"{_HEADER}. Run: snugtune train FILE",
            *todo,
            yaml.safe_dump(fields, sort_keys=False, allow_unicode=True),
        ]
    )
    try:
        if path.exists() and not _is_ours(path):
            raise InputError(f"{path} exists, and the doctor did not write it. Name another file for --write-job.")
        path.write_text(text, encoding="utf-8", errors="replace")
    except OSError as error:
        raise InputError(f"{path}: cannot write the job ({error.strerror}).") from None
    return [f"The job is in {path}." + (" See the comments at its top." if todo else "")]


def _is_ours(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_HEADER)) in (b"", _HEADER.encode())
