"""Axolotl's fields and defaults, and its types of data set."""

import re
from typing import Any

from snugtune.doctor.tools import translating
from snugtune.doctor.tools.commands import Command
from snugtune.doctor.tools.data_sets import DataSet, ask_to_rename, chat_column, check_speakers, read_data
from snugtune.doctor.tools.files import find
from snugtune.doctor.tools.settings import Tool, as_list, as_mapping, is_off, shown
from snugtune.doctor.tools.sharding import read_sharding
from snugtune.doctor.tools.tool_job import ToolJob

_UNDER_TRL = "max_completion_length num_generations temperature top_p top_k num_iterations reward_weights"
TOOL = Tool(
    "Axolotl",
    defaults=translating.TRAINER_DEFAULTS
    | {"per_device_train_batch_size": 1, "num_train_epochs": 1, "lr_scheduler_type": "cosine", "learning_rate": None}
    | {"max_length": 512, "save_strategy": "epoch", "save_steps": None, "save_total_limit": 4, "bf16": "auto"}
    | {"beta": 0.1, "desirable_weight": 1, "undesirable_weight": 1, "simpo_gamma": 0.5, "lora_alpha": 8}
    | {"num_generations": 8, "max_completion_length": 512, "shuffle_merged_datasets": True},
    spellings={name: f"trl.{name}" for name in (*_UNDER_TRL.split(), *translating.GRPO_AS_IN_SNUGTUNE)}
    | {
        "model_name_or_path": "base_model",
        "model_revision": "revision_of_model model_revision",
        "adapter_name_or_path": "lora_model_dir",
        "per_device_train_batch_size": "micro_batch_size",
        "per_device_eval_batch_size": "eval_batch_size micro_batch_size",
        "num_train_epochs": "num_epochs",
        "lr_scheduler_type": "lr_scheduler",
        "optim": "optimizer",
        "max_length": "sequence_len",
        "max_prompt_length": "max_prompt_len",
        "eval_strategy": "eval_strategy evaluation_strategy",
        "use_rslora": "peft_use_rslora",
        "beta": "trl.beta rl_beta orpo_alpha dpo_beta",
        "loss_type": "dpo_loss_type trl.loss_type",
        "sft_weight": "cpo_alpha rpo_alpha",
        "desirable_weight": "kto_desirable_weight",
        "undesirable_weight": "kto_undesirable_weight",
        "context_parallel_size": "context_parallel_size sequence_parallel_degree",
    },
    idle=r"dataset_(prepared_path|processes|keep_in_memory)|(flash|xformers|sdp|flex|sage|eager)_att\w+|liger_(?!use_token)\w+"
    r"|lora_\w+_kernel|cut_cross_entropy|chunked_cross_entropy\w*|tiled_mlp\w*|strict|pad_to_sequence_len|debug"
    r"|eval_(sample_packing|batch_size|table_size|max_new_tokens)|loss_watchdog_\w+|(model|tokenizer|processor)_type"
    r"|tokenizer_(use_fast|legacy)|is_\w+_derived_model|auto_resume_from_checkpoints|save_first_step|gc_\w*steps"
    r"|experts_implementation|use_(\w*kernels|scattermoe|sonicmoe|otel_metrics)|otel_\w+|dp_\w+_size|profiler_\w+"
    r"|expert_parallel_\w+|experimental_skip_move_to_device|skip_prepare_dataset|\w+_offloading|fused_attn_kernel"
    r"|sample_packing_\w+|streaming_multipack_buffer_size|gpu_memory_limit|lora_on_cpu|qlora_sharded_model_loading"
    r"|trl\.(use_vllm|vllm_\w+|log_completions|num_completions_to_print)|heads_k_stride|ring_attn_func|vllm",
    methods=r"unfrozen_parameters|lisa_n_layers|spectrum_\w+|peft_layers_to_transform|lora_rank_pattern|use_onebitllms",
    nested=("trl",),
)
_TASKS = {"dpo": "dpo", "ipo": "dpo", "orpo": "orpo", "simpo": "simpo", "kto": "kto", "grpo": "grpo", "gdpo": "grpo"}
_METHOD_DEFAULTS: dict[str, dict[str, Any]] = {
    "ipo": {"loss_type": "ipo"},
    "simpo": {"sft_weight": 1},
    "grpo": {"beta": 0},
    "gdpo": {"beta": 0},
}
_IDLE_PLUGINS = re.compile(r".*\.(Liger|CutCrossEntropy|Kernels|ExpertParallel|SwanLab|LMEval)Plugin")
_OTHER_OBJECTIVES = ("process_reward_model", "kd_trainer", "diffusion")
# The types that put a prompt's and an answer's columns into a fixed wording.
_INSTRUCTIONS = {
    "alpaca": ("instruction", "output"),
    "alpaca_chat": ("instruction", "output"),
    "alpaca_instruct": ("instruction", "output"),
    "alpaca_w_system": ("instruction", "output"),
    "alpaca_chat.load_qa": ("question", "answer"),
    "alpaca_chat.load_camel_ai": ("message_1", "message_2"),
    "alpaca_w_system.load_open_orca": ("question", "response"),
    "gpteacher": ("instruction", "response"),
    "oasst": ("INSTRUCTION", "RESPONSE"),
    "summarizetldr": ("article", "summary"),
}
# After "chatml." or "llama3.": the prompt's column, and those of the chosen and the rejected answer.
_PAIRS = {
    "intel": ("question", "chosen", "rejected"),
    "icr": ("input", "chosen", "rejected"),
    **dict.fromkeys(("default", "argilla", "argilla_chat", "prompt_pairs", "ultra"), (None, "chosen", "rejected")),
}


def read(job: ToolJob, command: Command | None, gpus: int | None) -> None:
    settings, holding = job.settings, job.holding
    translating.read_model(job)
    job.not_modelled("its patches to the model's layers and loss are not modelled")
    _read_task(job)
    read_sharding(job, command, gpus)
    if settings.is_on("layer_offloading"):
        job.no_floor = "layer_offloading keeps layers on the host"
    adapter = settings.text("adapter") if settings.is_on("adapter") else "full"
    translating.read_tuning(job, "lora" if adapter == "qlora" else adapter, "adapter")
    four, eight = settings.flag("load_in_4bit"), settings.flag("load_in_8bit")
    translating.read_quantisation(job, 4 if four else 8 if eight else None, "load_in_4bit" if four else "load_in_8bit")
    if settings.is_on("gptq") or settings.is_on("quantize_moe_experts"):
        holding.bits = holding.bits or 4
        settings.used.add("quantize_moe_experts")
    _read_precision(job)
    translating.read_length(job, "sample_packing")
    holding.full_rows |= settings.is_on("pad_to_sequence_len")
    if settings.text("excess_length_strategy") != "truncate" and not settings.given("pretraining_dataset"):
        job.changed.append("Rows longer than sequence_len were dropped. snugtune cuts them.")
    translating.read_objective(job)
    if job.task == "grpo":
        translating.ask_for_rewards(job, settings.names("trl.reward_funcs"))
    _read_prompts(job)
    train = _data_sets(job, "datasets") + _data_sets(job, "pretraining_dataset")
    settings.defaults["streaming"] = settings.given("pretraining_dataset")
    read_data(job, train, _data_sets(job, "test_datasets"), settings.number("val_set_size"))
    _derive_defaults(job)
    translating.read_training(job)
    plugins = settings.names("plugins")
    if others := [name for name in plugins if not _IDLE_PLUGINS.fullmatch(name)]:
        job.left_out.append(f"plugins: {shown(others)}")
        holding.tune = "other"
    losses = ("liger_fused_linear_cross_entropy", "cut_cross_entropy", "chunked_cross_entropy")
    holding.fused_loss = any(map(settings.is_on, losses)) or any("CutCrossEntropy" in name for name in plugins)
    if adapter == "qlora" and not four and not settings.hidden("load_in_4bit") and not settings.is_on("merge_lora"):
        job.fault("adapter", "Axolotl's qlora needs weights that are loaded in 4 bits.", "Set load_in_4bit: true.")


def _read_task(job: ToolJob) -> None:
    settings = job.settings
    method = settings.text("rl") if settings.is_on("rl") else None
    job.task = "reward" if settings.flag("reward_model") else _TASKS.get(method) if method else "sft"
    if job.task == "reward":
        settings.raw("num_labels")
    if method == "gdpo":
        job.change("rl", "snugtune's GRPO adds up the rewards first, and then normalises their sum.")
    settings.defaults |= _METHOD_DEFAULTS.get(method or "", {})
    if other := next(
        filter(settings.is_on, _OTHER_OBJECTIVES), None if job.task and not settings.hidden("rl") else "rl"
    ):
        job.refuse(f"snugtune has no task for {settings.said(other)}")
    if settings.is_on("processor_type") and settings.is_on("skip_prepare_dataset"):
        job.refuse(
            "a processor prepares its rows as they are read, as for images or audio, and jobs are only written for text"
        )


def _read_precision(job: ToolJob) -> None:
    settings = job.settings
    automatic = settings.raw("bf16") == "auto"
    bfloat16 = settings.flag("bfloat16") or (not automatic and settings.flag("bf16"))
    float16 = settings.flag("fp16") | settings.flag("float16")
    dtype = (
        "bfloat16" if bfloat16 else "float16" if float16 else None if automatic or job.holding.bits == 8 else "float32"
    )
    job.holding.dtype = job.holding.amp = None if settings.hidden("bf16") else dtype
    job.set(dtype=job.holding.dtype)


def _derive_defaults(job: ToolJob) -> None:
    """Axolotl works several of the Trainer's arguments out from fields of its own."""
    settings, defaults = job.settings, job.settings.defaults
    batch, rows = settings.count("per_device_train_batch_size"), settings.count("batch_size")
    if batch and rows:
        defaults["gradient_accumulation_steps"] = max(rows // batch, 1)
    if not (settings.given("warmup_steps") or settings.given("warmup_ratio")):
        defaults["warmup_ratio"] = 0.03
        job.changed.append("No warm-up is set. Axolotl's is 3% of the run up to 100 updates, and this one is 3%.")
    epochs = settings.number("num_train_epochs") or 1
    for what, field in (("eval", "evals_per_epoch"), ("save", "saves_per_epoch")):
        times = (settings.number(field) or 0) * epochs
        if times > 1:
            defaults[f"{what}_steps"] = round(1 / times, 6)
        if settings.is_on(f"{what}_steps"):
            defaults[f"{what}_strategy"] = "steps"
    defaults["report_to"] = [name for name in ("wandb", "tensorboard") if settings.flag(f"use_{name}")]
    if settings.is_on("wandb_project") and "wandb" not in defaults["report_to"]:
        defaults["report_to"].append("wandb")


def _read_prompts(job: ToolJob) -> None:
    settings = job.settings
    jinja = settings.peek("chat_template_jinja")
    if isinstance(jinja, str) and (path := find(jinja, settings.path)):
        job.set(chat_template=str(path))
        settings.used |= {"chat_template", "chat_template_jinja"}
    elif settings.given("chat_template_jinja"):
        job.to_fill.append("chat_template: save the text of chat_template_jinja as a file, and name it.")
        settings.used |= {"chat_template", "chat_template_jinja"}
    elif not (settings.text("chat_template") or "tokenizer_default").startswith("tokenizer_default"):
        job.change("chat_template", "Prompts are written by the model's own chat template.")
    job.set(template_options=settings.mapping("chat_template_kwargs") or None)
    if settings.flag("train_on_inputs") and job.task == "sft":
        job.set(train_on="everything")
    if isinstance(settings.peek("tokens"), list):
        job.set(add_tokens=settings.names("tokens", commas=False) or None)
    if set(as_mapping(settings.peek("special_tokens")) or ()) == {"pad_token"}:  # snugtune never pads
        settings.used.add("special_tokens")


def _data_sets(job: ToolJob, field: str) -> list[DataSet]:
    found = []
    for given in job.settings.records(field):
        data_set = DataSet.of(given)
        kind = given.pop("type", None)
        if field == "pretraining_dataset" or kind in ("completion", "pretrain"):
            data_set.options["text_column"] = shown(given.pop("field", None) or given.pop("text_column", "text"))
        elif isinstance(kind, dict):
            _own_format(job, data_set, {str(name): value for name, value in kind.items()})
        elif kind and not _known_type(job, data_set, shown(kind), given):
            job.to_fill.append(
                f"data: snugtune does not know the type {shown(kind)} of {shown(data_set.path)}. Save the rows "
                "as chats, or name their columns."
            )
        if given.get("chat_template") == "tokenizer_default":
            del given["chat_template"]
        rest = {name: value for name, value in given.items() if name not in ("ds_type", "trust_remote_code")}
        job.left_out += [
            f"{name}: {shown(value)}, of {shown(data_set.path)}" for name, value in rest.items() if not is_off(value)
        ]
        found.append(data_set)
    return found


def _known_type(job: ToolJob, data_set: DataSet, kind: str, given: dict[str, Any]) -> bool:
    family, _, variant = kind.removeprefix("bradley_terry.").partition(".")
    columns = _INSTRUCTIONS.get(kind.partition(":")[0]) or (_INSTRUCTIONS.get(family) if "load_" in variant else None)
    if family in ("chat_template", "sharegpt"):
        _chat(job, data_set, given)
        return True
    if columns and job.task == "sft":
        named = {"prompt_column": columns[0], "answer_column": columns[1]}
        data_set.options |= {} if columns == _INSTRUCTIONS["alpaca"] else named
    elif family in ("chatml", "llama3", "zephyr") and variant in _PAIRS and job.task != "sft":
        data_set.options |= {"prompt_column": _PAIRS[variant][0]} if _PAIRS[variant][0] else {}
    else:
        return kind == "passthrough.default"
    note = f"type: {kind}. Its fixed wording gives way to the model's chat template, or to snugtune's plain one."
    job.changed += [note] * (note not in job.changed)
    return True


def _chat(job: ToolJob, data_set: DataSet, given: dict[str, Any]) -> None:
    chat_column(job, data_set, shown(given.pop("field_messages", "messages")))
    keys = as_mapping(given.pop("message_property_mappings", None)) or {}
    role = given.pop("message_field_role", None) or keys.get("role", "role")
    content = given.pop("message_field_content", None) or keys.get("content", "content")
    roles = as_mapping(given.pop("roles", None)) or {}
    speakers = {shown(name): meant for meant, names in roles.items() for name in as_list(names)}
    check_speakers(job, data_set, role, content, speakers)
    ask_to_rename(job, data_set, **{part: given.pop(f"field_{part}", None) for part in ("chosen", "rejected", "tools")})
    usual = {"roles_to_train": (["assistant"], ["gpt"], ["gpt", "assistant"]), "train_on_eos": ("turn",)}
    usual |= {"field_thinking": ("reasoning_content", "thinking", "reasoning"), "train_on_eot": ("turn",)}
    for name, values in usual.items():
        if given.get(name) in values:
            del given[name]


def _own_format(job: ToolJob, data_set: DataSet, kind: dict[str, Any]) -> None:
    """A type that is a mapping names the columns, and gives the wording around them."""
    prompt = shown(
        kind.get("field_instruction") or kind.get("field_prompt") or ("instruction" if job.task == "sft" else "prompt")
    )
    extra = kind.get("field_input")
    data_set.options |= (
        {"prompt_template": f"{{{prompt}}}\n\n{{{shown(extra)}}}"} if extra else {"prompt_column": prompt}
    )
    if job.task in ("sft", "kto"):
        usual = "output" if job.task == "sft" else "completion"
        data_set.options["answer_column"] = shown(kind.get("field_output") or kind.get("field_completion") or usual)
    if job.task == "kto":
        data_set.options["label_column"] = shown(kind.get("field_label", "label"))
    ask_to_rename(job, data_set, **{part: kind.get(f"field_{part}") for part in ("chosen", "rejected", "system")})
    if wording := [name for name, value in kind.items() if name.endswith(("format", "system_prompt")) and value]:
        job.changed.append(
            f"{', '.join(wording)}, of {shown(data_set.path)}. The model's chat template words the rows."
        )
