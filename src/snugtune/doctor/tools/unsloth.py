"""Unsloth's calls and their defaults, and those that it gives TRL's trainers."""

import re
from typing import Any

from snugtune.doctor.reading.script import Script
from snugtune.doctor.reading.values import Function, Term, is_call, terms
from snugtune.doctor.tools import translating, trl
from snugtune.doctor.tools.settings import Entries, Settings, Tool, Unseen, as_list, shown
from snugtune.doctor.tools.sharding import read_sharding
from snugtune.doctor.tools.tool_job import ToolJob
from snugtune.doctor.tools.unsloth_data import read_script_data

_ATTENTION, _MLP = ["q_proj", "k_proj", "v_proj", "o_proj"], ["gate_proj", "up_proj", "down_proj"]
TOOL = Tool(
    "Unsloth",
    defaults=trl.CONFIG_DEFAULTS
    | {"load_in_4bit": True, "model_max_seq_length": 2048, "use_gradient_checkpointing": "unsloth", "bias": "none"}
    | {"lora_r": 16, "lora_alpha": 16, "lora_target_modules": _ATTENTION + _MLP, "init_lora_weights": True}
    | {f"finetune_{part}": True for part in ("language_layers", "attention_modules", "mlp_modules")}
    | {"gpu_memory_utilization": 0.5},
    spellings=trl.SPELLINGS
    | {
        "model_name_or_path": "model_name",
        "model_revision": "revision",
        "max_length": "max_seq_length max_length",
        "dtype": "dtype torch_dtype",
        "lora_r": "r",
        "lora_target_modules": "target_modules",
        "lora_target_parameters": "target_parameters",
        "lora_modules_to_save": "modules_to_save",
    },
    idle=r"random_state|fast_inference|gpu_memory_utilization|max_lora_rank|offload_embedding|use_gradient_checkpointing"
    r"|finetune_(vision|audio)_layers|load_in_16bit|fix_tokenizer|device_map\w*|float8_kv_cache|task_type|auto_model"
    r"|unsloth_\w+|use_exact_model_name|text_only|id2label|label2id|bf16|fp16",
    methods=r"use_dora|q_galore_config|layers_to_transform|finetune_last_n_layers",
)
# Unsloth puts these into the configs of TRL's trainers, and leaves transformers' TrainingArguments as they are.
_IN_TRL_CONFIGS: dict[str, Any] = {
    "per_device_train_batch_size": 4,
    "gradient_accumulation_steps": 2,
    "per_device_eval_batch_size": 4,
}
_IN_TRL_CONFIGS |= {"weight_decay": 0.001, "seed": 3407, "optim": "adamw_8bit", "learning_rate": 5e-5}
_IN_TRL_CONFIGS |= {"warmup_ratio": 0.1, "logging_steps": 1}
_TASKS = {
    "SFT": "sft",
    "Unsloth": "sft",
    "DPO": "dpo",
    "ORPO": "orpo",
    "KTO": "kto",
    "GRPO": "grpo",
    "Reward": "reward",
}
_LOADER = re.compile(r"Fast(Language|Vision|Text|Llama|Mistral|Qwen\d|Gemma\d?|SentenceTransformer)?(Model)?")
_OBJECTS = ("model", "tokenizer", "processing_class", "args", "train_dataset", "eval_dataset", "formatting_func")


def read(script: Script) -> ToolJob | None:
    loads = [call for call in script.named("from_pretrained") if _LOADER.fullmatch(call.owner)]
    if not loads:
        return None
    trainers = _trainers(script)
    trainer = next(iter(trainers), None)
    used = terms(trainer.get("model", at=0)) if trainer else []
    load = next((term for term in used if term in loads), loads[0])
    adapter = next((term for term in (used if load in used else script.calls) if is_call(term, "get_peft_model")), None)
    config = trainer and trainer.get("args", at=1)
    entries = _entries(load, adapter, config, trainer)
    job = ToolJob(TOOL.name, Settings(TOOL, entries, script.source.path, script.source.place))
    settings, holding = job.settings, job.holding
    translating.read_model(job)
    job.not_modelled("its own kernels and checkpointing are not modelled")
    _read_task(job, trainer)
    if (isinstance(config, Term) and config.name != "TrainingArguments") or (trainer and config is None):
        settings.defaults |= trl.TASK_DEFAULTS.get(job.task or "", {}) | _IN_TRL_CONFIGS
        settings.defaults |= {"beta": 0.001, "loss_type": "bnpo"} if job.task == "grpo" else {}
    else:
        settings.defaults["learning_rate"] = translating.TRAINER_DEFAULTS["learning_rate"]
    _hide_defaults(job, load, adapter, config)
    read_sharding(job, None, script.launch.processes or 1)  # Unsloth takes one card, however many it sees.
    _read_weights(job, adapter)
    dtype = translating.dtype_named(settings.text("dtype"))
    holding.dtype = dtype
    job.set(dtype=dtype)
    if not trainer:
        return job
    _read_length(job)
    translating.read_objective(job)
    if job.task == "grpo":
        functions = as_list(trainer.get("reward_funcs"))
        names = [
            getattr(each.node, "name", "a lambda") if isinstance(each, Function) else shown(_plain(each))
            for each in functions
        ]
        translating.ask_for_rewards(job, names)
        _fill_groups(job)
    read_script_data(job, script, trainer)
    translating.read_training(job)
    holding.checkpointing, holding.fused_loss = settings.is_on("use_gradient_checkpointing"), True
    if settings.is_on("fast_inference"):
        holding.vllm_share = settings.number("gpu_memory_utilization")
    job.left_out += [
        f"the {later.name} at {settings.place(later.node.lineno)}. It trains next, as a second job would from this run"
        for later in trainers[1:]
    ]
    return job


def _trainers(script: Script) -> list[Term]:
    """Those that are started, in order; or else all that are made."""
    made = [call for call in script.calls if call.name.endswith("Trainer") and not call.name.startswith("Patch")]
    made = [call for call in made if call.get("model", at=0) is not None]
    starts = [call.base for call in script.named("train")] + [call.get(at=0) for call in script.named("unsloth_train")]
    started = (next((term for term in terms(start) if term in made), None) for start in starts)
    return list(dict.fromkeys(filter(None, started))) or made


def _plain(value: Any, depth: int = 0) -> Any:
    if isinstance(value, Term) and value.kind == "name" and value.path.startswith("torch."):
        return value.name
    if isinstance(value, list | dict) and depth < 4:
        cells = [_plain(cell, depth + 1) for cell in (value.values() if isinstance(value, dict) else value)]
        if not any(isinstance(cell, Unseen) for cell in cells):
            return dict(zip(map(str, value), cells, strict=True)) if isinstance(value, dict) else cells
    if isinstance(value, bool | int | float | str | None):
        return value
    return Unseen(f"{value.name}(...)" if is_call(value) else "a value that the script works out")


def _entries(load: Term, adapter: Term | None, config: Any, trainer: Term | None) -> Entries:
    """The arguments of all four calls in one table. The trainer's own override its config's, as Unsloth has it."""
    entries = Entries()
    for call in (load, adapter, config, trainer):
        if not isinstance(call, Term):
            continue
        positional = ("model_name", "max_seq_length") if call is load else ("model", "r") if call is adapter else ()
        for name, value in (dict(zip(positional, call.args, strict=False)) | call.kwargs | call.members).items():
            if name in (*_OBJECTS, "reward_funcs", "**") or (call is adapter and name == "max_seq_length"):
                continue
            key = "model_max_seq_length" if call is load and name == "max_seq_length" else str(name)
            if value is not None or key not in entries.values:
                entries.put(key, _plain(value), getattr(call.node_of(name) or call.node, "lineno", None))
    return entries


def _hide_defaults(job: ToolJob, load: Term, adapter: Term | None, config: Any) -> None:
    """Arguments that cannot be seen, as in `**options`, may set any field. No default stands in for those."""
    for call, what in ((load, "from_pretrained"), (adapter, "get_peft_model"), (config, "the trainer's config")):
        if isinstance(call, Term) and (
            "**" in call.kwargs or not re.search("Config$|Arguments$|_", call.name) or not is_call(call)
        ):
            why = f"the arguments of {what} ({job.settings.place(getattr(call.node, 'lineno', 1))}) cannot be seen"
            job.refuse(f"{why}. Write them out in the script")
            job.no_floor = why


def _read_task(job: ToolJob, trainer: Term | None) -> None:
    settings = job.settings
    if not trainer:
        job.refuse("it has no trainer")
        return
    job.task = _TASKS.get(trainer.name.removesuffix("Trainer"))
    if trainer.name == "CPOTrainer" and settings.peek("loss_type") == "simpo":
        job.task = settings.text("loss_type")
    elif trainer.name == "Trainer" and "num_labels" in settings.values:
        job.task = "classify"
        job.set(labels=settings.count("num_labels"), balance_classes=False)
    if not job.task:
        job.refuse(
            f"snugtune has no task for its {trainer.name}"
            if trainer.name != "Trainer"
            else "what its Trainer learns is not known"
        )
    made = terms(trainer.get("train_dataset"), trainer.get("data_collator"))
    media = any(re.search("VisionDataCollator|^(decoded_)?(image|audio)s?$", term.name) for term in made)
    if media or settings.given("whisper_task"):
        job.refuse("it trains on images or audio, and jobs are only written for text")


def _read_weights(job: ToolJob, adapter: Term | None) -> None:
    settings = job.settings
    full, sixteen = settings.flag("full_finetuning"), settings.flag("load_in_16bit")
    if not settings.given("lora_target_modules") and adapter and adapter.owner in ("FastModel", "FastVisionModel"):
        attention, mlp = settings.flag("finetune_attention_modules"), settings.flag("finetune_mlp_modules")
        settings.defaults["lora_target_modules"] = "all" if attention and mlp else _ATTENTION * attention + _MLP * mlp
    if full or adapter:
        translating.read_tuning(
            job, None if settings.hidden("full_finetuning") else "full" if full else "lora", "full_finetuning"
        )
    else:
        job.holding.tune = "other"
        job.to_fill.append("tune: there is neither get_peft_model nor full_finetuning. LoRA is the default here.")
    four, eight = settings.flag("load_in_4bit"), settings.flag("load_in_8bit")
    if full:
        settings.used |= {settings.key(f"lora_{name}") for name in ("r", "alpha", "dropout", "target_modules")}
    elif settings.is_on("load_in_fp8"):
        job.holding.bits = 8
        job.set(quantize="fp8")
        settings.used.add("load_in_fp8")
    elif eight or (four and not sixteen):
        translating.read_quantisation(job, 8 if eight else 4, "load_in_8bit" if eight else "load_in_4bit")
    elif "bnb-4bit" in (job.model or "") and not settings.hidden("load_in_4bit"):
        job.to_fill.append("model: Unsloth loads the 16-bit version of this 4-bit model. Name that one.")
    if settings.hidden("load_in_4bit", "load_in_8bit"):
        job.no_floor = "it cannot be seen whether the weights are quantised"
    job.holding.double_quant, job.holding.host_embeddings = True, settings.is_on("offload_embedding")


def _read_length(job: ToolJob) -> None:
    """For SFT, the model's max_seq_length stands unless the trainer is given a smaller one under that same name."""
    settings = job.settings
    most = settings.count("model_max_seq_length")
    if job.task == "sft" and not settings.hidden("max_length"):
        own = settings.count("max_length") if settings.given("max_length") else None
        if settings.key("max_length") == "max_length" and own and most and own != most:
            job.change(
                "max_length", f"Unsloth overrides it with the model's max_seq_length, {most:,}, and so does this job."
            )
        elif own:
            most = min(own, most or own)
        settings.values.pop("max_length", None)
        settings.values.pop("max_seq_length", None)
    if job.task in ("sft", "classify", "grpo"):
        settings.defaults["max_length"] = most
    translating.read_length(job)


def _fill_groups(job: ToolJob) -> None:
    """Where an update is not a whole number of groups, Unsloth makes each pass one group."""
    settings = job.settings
    batch, accumulate = settings.count("per_device_train_batch_size"), settings.count("gradient_accumulation_steps")
    group = job.fields.get("group_size")
    if batch and accumulate and group and batch * accumulate * (job.sharding.cards or 1) % group:
        settings.values["per_device_train_batch_size"] = group
