"""Put a script's job together, and list the settings that it leaves behind."""

import re
from pathlib import Path
from typing import Any

from snugtune.doctor.job.draft import SIZING, Draft
from snugtune.doctor.job.inputs import input_fields
from snugtune.doctor.job.training import length_fields, training_fields
from snugtune.doctor.job.tuning import tuning_fields
from snugtune.doctor.masking import masked
from snugtune.doctor.reading.models import is_trainer, trained_by
from snugtune.doctor.reading.settings import feeds_images
from snugtune.doctor.reading.values import SCALARS, Term, is_call
from snugtune.doctor.rules.case import Case
from snugtune.doctor.rules.changes import model_of

_HEADS = {"CausalLM": "sft", "SequenceClassification": "classify"}
_TASKS = {f"{name}Trainer": name.lower() for name in ("SFT", "DPO", "ORPO", "KTO", "Reward", "PPO", "GRPO")}
# Settings that change nothing that is learned: memory, which snugtune plans itself, and logging.
_NO_BEARING = re.compile(
    r"(logging|log|dataloader|ddp|hub|trackio|vllm|disable|fsdp)_.*|.*_checkpointing(_kwargs)?|per_device_eval_batch_size"
    r"|do_(train|eval|predict)|output_dir|overwrite_output_dir|run_name|bf16|fp16|tf32|use_liger.*|use_vllm|deepspeed|fsdp"
    r"|remove_unused_columns|eval_accumulation_steps|model_init_kwargs|dataset_num_proc|label_names|use_cache|use_cpu"
    r"|task_type|inference_mode|model|args|config|ref_model|tokenizer|processing_class|(train_|eval_)?dataset|peft_config"
    r"|model_name|model_max_length|(push_to_hub_|use_auth_)?token"
    r"|quantization_config|mini_batch_size|precompute_ref_log_probs|auto_find_batch_size|preprocess_logits_for_metrics"
)
# Arguments of from_pretrained that are carried over, or that say only where and how the weights are held.
_OF_LOADING = re.compile(
    r"(pretrained_)?model_name(_or_path)?|config|revision|(torch_)?dtype|device_map|max_memory|low_cpu_mem_usage|\*\*"
    r"|(offload|bnb|llm_int8|output|return)_.*|load_in_[48]bit|quantization_config|_?attn_implementation|peft_config"
    r"|use_(cache|flash_attention_2|safetensors|kernels)|(use_auth_)?token|trust_remote_code|cache_dir|local_files_only"
    r"|(force|resume)_download|num_labels|id2label|label2id|pad_token_id|ignore_mismatched_sizes|finetuning_task|from_tf"
)
_AS_IN_SNUGTUNE = {"bias": "none", "adam_beta1": 0.9, "adam_epsilon": 1e-8, "max_steps": -1}


def draft_job(cases: list[Case], model: str | None, name: str | None) -> Draft:
    """The job that all the cases agree on. `model` is the doctor's option, and `name` the script's own for it."""
    draft, *others = (_draft_one(case, model, name) for case in cases)
    for key in dict.fromkeys(key for each in (draft, *others) for key in each.fields) if draft.fields else ():
        values = list(dict.fromkeys(str(each.fields.get(key, "not set")) for each in (draft, *others) if each.fields))
        if len(values) > 1:
            draft.fields.pop(key, None)
            why = "it depends on the libraries' versions, or on a choice that the script makes as it runs"
            draft.comments.append(f"Fill in {key}: {' or '.join(values)}; {why}.")
            draft.plannable &= key not in SIZING
    return draft


def _draft_one(case: Case, model: str | None, name: str | None) -> Draft:
    draft, script, trained = Draft(case), case.script, model_of(case)
    trainer = script.trainer.name if script.trainer else "Trainer"
    stock = trainer in ("Trainer", "Seq2SeqTrainer")
    task = _HEADS.get(draft.setup.net.head) if stock else _TASKS.get(trainer)
    why = None
    if not trained.is_text(case.config) or (_may_see(case) and feeds_images(script)):
        why = "jobs are only written for text"
    elif not task or trained.other_method:
        why = f"snugtune has no like of {trained.other_method or (trained.cls if stock else trainer)}"
    elif trained.from_scratch:
        why = "the model starts from random weights, and snugtune starts from a checkpoint"
    elif not (model or name):
        why = "name the model with --model"
    if why or not task:
        draft.say(f"No job was written: {why}.")
        return draft
    if model and name and name != model:
        draft.say(f"The script's model is {name}. Name it below to train, if that folder has no weights.")
    fields = draft.fields
    fields["model"] = str(Path(model).resolve()) if model and Path(model).is_dir() else model or name
    if task == "classify" and draft.setup.net.labels == 1:
        task = "regress"
    machine = case.machine
    wanted = {
        "revision": None if model else trained.original.get("revision"),
        "task": task,
        **input_fields(draft, task),
        **tuning_fields(draft),
        **training_fields(draft, task),
        **length_fields(draft),
    }
    wanted |= {"labels": draft.setup.net.labels if task == "classify" and trained.original.get("num_labels") else None}
    wanted |= {"gpus": script.cards if script.cards > 1 else None}
    wanted |= {"gpu": machine.card and machine.card.name, "memory": None if machine.card else machine.capacity}
    for key, value in wanted.items():
        draft.put(key, value)
    _list_the_rest(draft)
    return draft


def _may_see(case: Case) -> bool:
    """Whether the model can take images: by its config, or without one by its class."""
    return hasattr(case.config, "vision_config") if case.config else "CausalLM" not in model_of(case).cls


def _list_the_rest(draft: Draft) -> None:
    script, lora = draft.script, model_of(draft.case).lora
    left = {}
    for holder in filter(None, (script.settings, script.trainer, lora if is_call(lora, "LoraConfig") else None)):
        for key, value in {**holder.kwargs, **holder.members}.items():
            idle = (
                value is None
                or value is False
                or (isinstance(value, list | dict) and not value)
                or (isinstance(value, SCALARS) and value in (0, _AS_IN_SNUGTUNE.get(key)))
            )
            stock = key == "data_collator" and isinstance(value, Term) and not value.cls and "ollator" in value.name
            if key == "**":
                draft.say("Fill in the rest: some settings cannot be seen, and snugtune's defaults would apply.")
            elif key not in draft.taken and not idle and not stock and not _NO_BEARING.fullmatch(str(key)):
                left[key] = _setting(key, value)
    left |= _of_the_model(draft)
    if script.start and script.start.name == "train" and script.start.get("resume_from_checkpoint", at=0):
        left["resume"] = "resuming from the Trainer's checkpoint"
    if script.trainer and script.trainer.cls:
        left["class"] = f"the methods of {script.trainer.cls.name}"
    if script.named("add_tokens", "add_special_tokens", "resize_token_embeddings", "setup_chat_format"):
        left["tokens"] = "changes to the vocabulary (see add_tokens)"
    if script.stored("chat_template"):
        left["template"] = "the script's chat template (see chat_template)"
    if later := [call.name for call in script.calls if is_trainer(call) and call is not script.trainer]:
        left["later"] = f"the script's other trainers ({', '.join(dict.fromkeys(later))})"
    if left:
        draft.say(f"Left out: {', '.join(left.values())}.")
    draft.comments += script.reading.gaps + script.source.gaps
    draft.comments = list(dict.fromkeys(draft.comments))


def _setting(key: Any, value: Any) -> str:
    return f"{key}={str(masked(value))[:40]}" if isinstance(value, SCALARS) else str(key)


def _of_the_model(draft: Draft) -> dict[str, str]:
    """What makes the trained model another than the checkpoint that the job names."""
    script, model = draft.script, model_of(draft.case)
    left = {
        key: f"the model's {_setting(key, value)}"
        for key, value in model.overrides.items()
        if value is not None and not _OF_LOADING.fullmatch(str(key))
    }
    for call in filter(script.before_training, model.calls):
        if call.name == "load_state_dict":
            left["weights"] = "the weights that load_state_dict puts in"
        elif call.name == "load_adapter" or call.owner.startswith("PeftModel"):
            name = call.get("model_id", "peft_model_id", at=0 if call.name == "load_adapter" else 1)
            left["adapter"] = f"the adapter that training starts from ({name if isinstance(name, str) else 'unseen'})"
    around = trained_by(script.trainer) if script.trainer else script.forward and script.forward.base
    if own := getattr(around, "cls", None):
        left["model class"] = f"the layers and loss of the script's own class {own.name}"
    return left
