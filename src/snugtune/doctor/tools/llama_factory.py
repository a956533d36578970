"""LLaMA-Factory's fields and defaults, and its dataset_info.json."""

import re
from typing import Any

from snugtune.doctor.tools import translating
from snugtune.doctor.tools.commands import Command
from snugtune.doctor.tools.data_sets import DataSet, ask_to_rename, chat_column, check_speakers, read_data
from snugtune.doctor.tools.files import find, read_mapping
from snugtune.doctor.tools.settings import Tool, as_mapping, as_number, is_off, shown
from snugtune.doctor.tools.sharding import read_sharding
from snugtune.doctor.tools.tool_job import ToolJob

PREFERENCE_DEFAULTS = {"beta": 0.1, "loss_type": "sigmoid", "simpo_gamma": 0.5}
PREFERENCE_SPELLINGS = {
    "beta": "pref_beta dpo_beta",
    "loss_type": "pref_loss dpo_loss",
    "sft_weight": "pref_ftx dpo_ftx",
}
TOOL = Tool(
    "LLaMA-Factory",
    defaults=translating.TRAINER_DEFAULTS
    | PREFERENCE_DEFAULTS
    | {"stage": "sft", "finetuning_type": "lora", "max_length": 2048, "dataset_dir": "data", "mix_strategy": "concat"}
    | {"lora_r": 8, "lora_target_modules": "all", "quantization_type": "nf4", "double_quantization": True}
    | {"desirable_weight": 1, "undesirable_weight": 1, "ppo_epochs": 4, "enable_thinking": True}
    | {
        "max_completion_length": 1024,
        "temperature": 0.95,
        "top_p": 0.7,
        "top_k": 50,
        "ignore_pad_token_for_loss": True,
    },
    spellings=PREFERENCE_SPELLINGS
    | {
        "max_length": "cutoff_len",
        "lora_r": "lora_rank",
        "lora_target_modules": "lora_target",
        "lora_modules_to_save": "additional_target",
        "desirable_weight": "kto_chosen_weight",
        "undesirable_weight": "kto_rejected_weight",
        "max_completion_length": "max_new_tokens",
        "eval_strategy": "eval_strategy evaluation_strategy",
        "early_stopping_patience": "early_stopping_steps",
        "attn_implementation": "flash_attn",
        "use_liger_kernel": "enable_liger_kernel use_liger_kernel",
        "tensor_parallel_size": "tensor_model_parallel_size",
        "expert_parallel_size": "expert_model_parallel_size",
        "context_parallel_size": "context_parallel_size hyper_parallel_cp_size",
    },
    idle=r"preprocessing_\w+|plot_loss|flash_attn|enable_liger_kernel|use_unsloth(_gc)?|use_reentrant_gc|use_v1_kernels"
    r"|disable_gradient_checkpointing|upcast_\w+|(image|video|audio)_\w+|media_dir|freeze_(vision|multi)\w+|buffer_size"
    r"|use_fast_tokenizer|double_quantization|use_kt|kt_\w+|print_param_status|resources_per_worker|placement_strategy"
    r"|(enable_torch_)?profiler?\w*|compute_accuracy",
    methods=r"use_(galore|apollo|badam|adam_mini|muon|llama_pro|dora)|mixture_of_depths|fp8|freeze_language_model",
)
_TASKS = {"pt": "sft", "sft": "sft", "rm": "reward", "ppo": "ppo", "dpo": "dpo", "kto": "kto"}
# Each of these changes the passes, so that the stock model's trace is no longer theirs.
_OTHER_PASSES = (
    "use_unsloth use_unsloth_gc use_liger_kernel use_v1_kernels shift_attn upcast_layernorm upcast_lmhead_output "
    "neat_packing use_dft_loss use_asft_loss use_eaft_loss predict_with_generate compute_accuracy torch_compile "
    "label_smoothing_factor adapter_name_or_path"
)
_ALPACA = {"prompt": "instruction", "query": "input", "response": "output"}
_SPEAKERS = {"user_tag": ("human", "user"), "assistant_tag": ("gpt", "assistant"), "system_tag": ("system", "system")}


def read(job: ToolJob, command: Command | None, gpus: int | None) -> None:
    settings, holding = job.settings, job.holding
    translating.read_model(job)
    if settings.given("model_name_or_path") and not any(map(settings.given, ("dataset", "do_train", "tokenized_path"))):
        job.refuse("it names no dataset to train on, as a file for chat, evaluation or export does not")
        job.no_floor, job.shows_training = "it does not train", False
        return
    stage = settings.text("stage")
    job.task = _TASKS.get(stage or "")
    if not job.task:
        job.refuse(f"snugtune has no task for {settings.said('stage')}")
    if job.task == "dpo" and settings.peek("loss_type") in ("orpo", "simpo"):
        job.task = settings.text("loss_type")
    read_sharding(job, command, gpus)
    _read_other_engines(job, command)
    translating.read_tuning(job, settings.text("finetuning_type"), "finetuning_type")
    method = settings.text("quantization_method")
    kind = settings.text("quantization_type") if method in (None, "bnb", "bitsandbytes") else method
    translating.read_quantisation(job, settings.count("quantization_bit"), "quantization_bit", kind)
    holding.double_quant = settings.is_on("double_quantization")
    if pure := settings.flag("pure_bf16"):
        settings.defaults["bf16"] = True
    holding.trained_fp32 = not (pure or settings.is_on("use_badam"))
    translating.read_precision(job)
    holding.dtype = holding.amp
    holding.amp = None if pure and not settings.given("bf16") else holding.amp
    settings.defaults["packing"] = stage == "pt"
    translating.read_length(job)
    holding.full_rows |= settings.is_on("neat_packing")
    if job.task == "ppo":
        settings.defaults["beta"] = 0.2  # where TRL's adaptive controller starts
        job.changed.append("The KL weight adapted to a target. beta stays at its first value.")
        job.to_fill.append(f"reward: {settings.said('reward_model')} has TRL's value head. Train it with task: reward.")
    translating.read_objective(job)
    if job.task == "ppo" and holding.length:
        job.set(max_prompt_length=job.fields.pop("max_length"))
    _read_prompts(job, stage)
    info = _read_info(job)
    train, held_out = (_data_sets(job, name, info, stage) for name in ("dataset", "eval_dataset"))
    read_data(job, train, held_out, settings.number("val_size"))
    translating.read_training(job)
    holding.checkpointing |= not settings.is_on("disable_gradient_checkpointing")
    if holding.tune == "full":
        job.set(router_aux_loss_coef=settings.number("moe_aux_loss_coef"))
    for name in filter(settings.is_on, _OTHER_PASSES.split()):
        job.not_modelled(f"{settings.said(name)} is not modelled")
    holding.fused_loss |= settings.is_on("use_unsloth")
    _find_faults(job)


def _read_other_engines(job: ToolJob, command: Command | None) -> None:
    settings = job.settings
    if settings.is_on("use_kt"):
        job.no_floor = "KTransformers keeps part of the model on the host"
    megatron = any(re.search("model_parallel_size|use_mca|megatron|hyper_parallel", key) for key in settings.values)
    if megatron or (command and {"USE_MCA", "USE_MEGATRON_BRIDGE"} & command.environment.keys()):
        job.no_floor = "Megatron and HyperParallel lay out a model in their own ways"
        job.sharding.replicas *= settings.count("pipeline_model_parallel_size") or 1


def _read_prompts(job: ToolJob, stage: str | None) -> None:
    settings = job.settings
    if stage == "pt":
        settings.raw("template")
    elif settings.text("template"):
        job.change("template", "Prompts are written by the model's own chat template, with its default system message.")
    if settings.flag("train_on_prompt"):
        job.set(train_on="everything")
    elif settings.flag("mask_history"):
        job.set(train_on="last")
    if settings.given("enable_thinking") and not settings.flag("enable_thinking"):
        job.set(template_options={"enable_thinking": False})
    job.set(add_tokens=settings.names("add_tokens") + settings.names("add_special_tokens") or None)


def _read_info(job: ToolJob) -> dict[str, Any] | None:
    """dataset_info.json. It is None where the data sets are named by their hub ids, and empty if it is not here."""
    if isinstance(given := job.settings.raw("dataset_dir"), dict):
        return given
    if given == "ONLINE":
        return None
    path = find(
        f"{shown(given)}/dataset_info.json" if not isinstance(given, str) else f"{given}/dataset_info.json",
        job.settings.path,
    )
    return (
        {name: (as_mapping(entry) or {}) | {"at": path.parent} for name, entry in read_mapping(path).items()}
        if path
        else {}
    )


def _data_sets(job: ToolJob, field: str, info: dict[str, Any] | None, stage: str | None) -> list[DataSet]:
    settings, found = job.settings, []
    for name in settings.names(field):
        entry = {"hf_hub_url": name} if info is None else as_mapping(info.get(name))
        if entry is None:
            where = "dataset_info.json" if info else f"the dataset_info.json in {shown(settings.peek('dataset_dir'))}"
            why = "has no such entry" if info else "is not here"
            job.to_fill.append(f'data: give the file or hub id of "{shown(name)}", since {where} {why}.')
        elif data_set := _data_set(job, name, entry, stage):
            data_set.rows = min(filter(None, (data_set.rows, settings.count("max_samples"))), default=None)
            found.append(data_set)
    if not found and settings.given("max_samples") and field == "dataset":
        job.change("max_samples", "Take that many rows of each data set, as in NAME::train[:1000].")
    return found


def _data_set(job: ToolJob, name: str, entry: dict[str, Any], stage: str | None) -> DataSet | None:
    if entry.get("hf_hub_url") and not entry.get("folder"):
        data_set = DataSet.of(
            {"path": entry["hf_hub_url"], "name": entry.get("subset"), "split": entry.get("split", "train")}
        )
    elif isinstance(entry.get("file_name"), str) and not any(key.endswith("_url") for key in entry):
        data_set = DataSet(str(entry["at"] / entry["file_name"]) if "at" in entry else entry["file_name"])
    else:
        job.to_fill.append(f'data: snugtune cannot fetch "{shown(name)}" from where it lies. Download it, and list it.')
        return None
    if count := as_number(entry.get("num_samples")):
        data_set.rows = max(int(count), 1)
        job.changed.append(f"{count:,} rows of {shown(name)} were drawn at random, with repeats if it has fewer.")
    given = {part: shown(column) for part, column in (as_mapping(entry.get("columns")) or {}).items() if column}
    emptied = {part for part, column in (as_mapping(entry.get("columns")) or {}).items() if not column}
    if media := [part for part in ("images", "videos", "audios") if part in given]:
        job.refuse(f'the data set "{shown(name)}" has {media[0]}, and jobs are only written for text')
        job.not_modelled(f"{media[0]} are not modelled")
    if entry.get("formatting", "alpaca") == "alpaca":
        columns = {part: column for part, column in (_ALPACA | given).items() if part not in emptied}
        _alpaca(job, data_set, columns, stage)
    else:
        columns = {"messages": "conversations"} | given
        chat_column(job, data_set, columns["messages"])
        tags = as_mapping(entry.get("tags")) or {}
        speakers = {shown(tags.get(tag, usual)): role for tag, (usual, role) in _SPEAKERS.items()}
        check_speakers(job, data_set, tags.get("role_tag", "from"), tags.get("content_tag", "value"), speakers)
    data_set.used = {columns.get("prompt", "")} if stage == "pt" else set(columns.values())
    if job.task == "kto" and "kto_tag" in columns:
        data_set.options["label_column"] = columns["kto_tag"]
    ask_to_rename(
        job, data_set, **{part: columns.get(part) for part in ("system", "tools", "history", "chosen", "rejected")}
    )
    return data_set


def _alpaca(job: ToolJob, data_set: DataSet, columns: dict[str, str], stage: str | None) -> None:
    from snugtune.data.reading.columns import CONTEXTS

    prompt, query = columns.get("prompt", "instruction"), columns.get("query")
    if stage == "pt":
        data_set.options["text_column"] = prompt
        return
    if query and query not in CONTEXTS:
        data_set.options["prompt_template"] = f"{{{prompt}}}\n{{{query}}}"
    elif prompt != "instruction":
        data_set.options["prompt_column"] = prompt
    note = "An Alpaca row's input follows its instruction after an empty line, where it followed on the next line."
    job.changed += [note] * (query in CONTEXTS and note not in job.changed)
    if columns.get("response", "output") != "output" and "chosen" not in columns and job.task != "ppo":
        data_set.options["answer_column"] = columns["response"]


def _find_faults(job: ToolJob) -> None:
    settings, on = job.settings, job.settings.is_on
    if job.holding.bits and settings.peek("finetuning_type") in ("full", "freeze"):
        job.fault(
            "quantization_bit", "Quantised weights can be tuned only through an adapter.", "Set finetuning_type: lora."
        )
    if on("val_size") and on("eval_dataset"):
        job.fault("val_size", "LLaMA-Factory takes val_size or eval_dataset, not both.", "Remove one of them.")
    if on("streaming") and not settings.hidden("max_steps") and "max_steps" not in job.fields:
        job.fault("streaming", "A stream has no length, so LLaMA-Factory needs max_steps.", "Set max_steps.")
    if on("streaming") and on("max_samples"):
        job.fault("max_samples", "LLaMA-Factory does not take max_samples for a stream.", "Remove max_samples.")
    if job.sharding.name == "ZeRO-3":
        for name in filter(on, ("use_unsloth", "pure_bf16", "predict_with_generate")):
            if not is_off(settings.peek(name)) and not settings.hidden(name):
                job.fault(name, f"LLaMA-Factory does not take {name} with ZeRO-3.", "Remove it, or use ZeRO-2.")
