"""The Job: what to learn. Flags, YAML keys and keyword arguments are all its fields."""

import codecs
import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import (
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    JsonValue,
    ValidationError,
    model_validator,
)

from snugtune.spec.entries import code_name, entries, found_beside, is_unsaved, moved_along, path_as_text, recorded
from snugtune.spec.errors import InputError, nearest
from snugtune.spec.run_files import EVERY_CHECKPOINT, JOB, LISTING, MODEL, RECORD, STATE
from snugtune.spec.sizes import MiB
from snugtune.spec.tasks import TASKS, Task, TaskName, task_named
from snugtune.spec.user_cache import user_cache

MAX_JOB_FILE = MiB
FORMAT_VERSION = 5  # of run folders and checkpoints
MIXTURES_FORMAT = 3  # From this one on, experts get adapters, routers do not, and full tuning balances them.
OWN_EXPERTS_FORMAT = 4  # From this one on, so it is with experts that do not follow transformers' interface.
INDEXERS_FORMAT = 4  # From this one on, the indexer of sparse attention gets no adapter.
IMAGES_FORMAT = 5  # From this one on, rows may have images.
LABEL_SETS_FORMAT = 3  # From this one on, a cell may hold several labels.
PLAIN_TEMPLATE = "plain"  # as chat_template, it never names a file
METRICS = ("exact", "contains", "json")  # As the metric, these never name a file.
CODE = ("loss", "objective", "callbacks", "metric")  # fields that hold the user's code, or name the file that does
_INPUTS = ("model", "data", "eval_data", "reward", *CODE)


def _listed(value: Any) -> Any:
    return [part.strip() for part in value.split(",") if part.strip()] if isinstance(value, str) else value


def _encoding(value: Any) -> Any:
    try:
        "a".encode(value)
    except (LookupError, TypeError, ValueError):
        raise ValueError("give the name of a text encoding, such as utf-8, cp1252, utf-16 or shift_jis") from None
    return codecs.lookup(value).name


def _interval(value: Any) -> Any:
    if value == "epoch":
        return value
    try:
        number = float(value)
    except (TypeError, ValueError):
        number = -1.0
    if number >= 0 and number.is_integer():
        return int(number)
    if 0 < number < 1:
        return number
    raise ValueError('give a whole number of updates, a share of the run below 1, or "epoch"')


def _count_or_all(value: Any) -> Any:
    if value != "all" and not (str(value).isdecimal() and int(value) > 0):
        raise ValueError('give a count of 1 or more, or "all"')
    return value


def _options(value: Any) -> Any:
    """On the command line, JSON or NAME=VALUE,NAME=VALUE. Several of those add up."""
    if isinstance(value, list) and all(isinstance(part, str) for part in value):
        merged: dict[str, Any] = {}
        for name, setting in (pair for part in value for pair in _options(part).items()):
            if merged.setdefault(name, setting) != setting:
                raise ValueError(f"{name} is given two values")
        return merged
    if not isinstance(value, str):
        return value
    pairs = [part.partition("=") for part in _listed(value)]
    if not value.lstrip().startswith("{") and not all(equals for _, equals, _ in pairs):
        raise ValueError("write each option as NAME=VALUE")
    try:
        if value.lstrip().startswith("{"):
            return yaml.safe_load(value)
        return {name.strip(): yaml.safe_load(text) for name, _, text in pairs}
    except (yaml.YAMLError, RecursionError):
        raise ValueError("write each option as NAME=VALUE, or all of them as one JSON object") from None


def _code(value: Any) -> Any:
    value = path_as_text(value)
    if callable(value) or is_unsaved(value) or (isinstance(value, str) and re.search(r"\.py(:\w*)?$", value)):
        return value
    raise ValueError("give it as file.py:name, or in Python as itself")


def _objective(value: Any) -> Any:
    """A built-in task's name stands for its own objective."""
    return value if value is None or (isinstance(value, str) and value in TASKS) else _code(value)


def _metric(value: Any) -> Any:
    try:
        return value if value is None or value in METRICS else _code(value)
    except ValueError:
        raise ValueError(f"give {', '.join(METRICS)} or file.py:function") from None


def _inputs_among(fields: Mapping[str, Any]) -> list[str]:
    """The names of the fields that may hold a path."""
    return [name for name in _INPUTS if name in fields and not (name == "metric" and fields[name] in METRICS)]


def _one_or_several(value: Any) -> Any:
    return [value] if callable(value) else _listed(value)


Code = Annotated[Any, BeforeValidator(_code)]
Text = Annotated[str, BeforeValidator(path_as_text), Field(min_length=1)]
Source = Annotated[Any, BeforeValidator(path_as_text)]
Names = Annotated[tuple[str, ...], BeforeValidator(_listed)]
Interval = Annotated[int | float | Literal["epoch"], BeforeValidator(_interval)]


def _field(default: Any, description: str, **limits: Any) -> Any:
    return Field(default=default, description=description, **limits)


class Job(BaseModel):
    """Everything that decides what a run learns, and the memory it may use."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    model: Text = Field(description="hub id, folder, or an earlier run's folder")
    revision: Text | None = _field(None, "branch, tag or commit of a model on the hub; the run records the commit")
    data: Source = _field(None, "files, folders, globs or hub data sets to train on")
    eval_data: Source = _field(None, "rows to evaluate on")
    eval_fraction: float | None = _field(
        None, "share held out when there is no eval_data (default: 5%, at most 200 rows); 0 for none", ge=0, lt=1
    )
    encoding: Annotated[str, BeforeValidator(_encoding)] | None = _field(
        None, "of the data's text files, such as cp1252 (default: UTF-8)"
    )
    line_by_line: bool = _field(False, "sft: each line of a .txt or .md file is a row (default: the file is one text)")
    streaming: bool = _field(False, "read hub data sets as streams, without downloading them first")
    task: TaskName | None = _field(None, "read from the columns where they leave no doubt")
    text_column: str | None = _field(None, "the column of plain text, where its name does not tell")
    prompt_column: str | None = _field(None, "the column of prompts, where its name does not tell")
    answer_column: str | None = _field(None, "the column of answers, where its name does not tell")
    label_column: str | None = _field(None, "the column of labels, where its name does not tell")
    image_column: str | None = _field(None, "the column of images, where its name does not tell")
    multi_label: bool | None = _field(
        None, 'classify: a cell such as "billing,card" is several labels (default: where the cells show it)'
    )
    decimal_mark: Literal["point", "comma"] | None = _field(None, "regress: of the values, where they do not tell")
    pair_columns: Names = _field((), "classify: the two columns of a pair of texts, where their names do not tell")
    prompt_template: str | None = _field(None, 'composes the input from columns, as in "{title}: {body}"')
    ignore_columns: Names = _field((), "columns, and keys of messages, that are meant to be left out")
    train_on: Literal["all", "last", "everything"] = _field(
        "all", "sft: every answer of a chat, only the last, or the prompts too"
    )
    chat_template: Text | None = _field(None, 'a Jinja file, another model, or "plain" (default: the model\'s own)')
    template_options: Annotated[dict[str, JsonValue], BeforeValidator(_options)] = _field(
        {}, "variables for the chat template, as in enable_thinking=false"
    )
    skip_bad_rows: bool = _field(False, "leave out rows that cannot be read, and count them")
    out: Text | None = _field(None, "the run's folder (default: runs/MODEL-TASK)")
    overwrite: bool = _field(False, "discard the run that is in `out` and start afresh")

    tune: Literal["lora", "full"] = _field("lora", "train adapters, or every weight")
    lora_rank: int = _field(16, "rank of each adapter", ge=1, le=4096)
    lora_alpha: float | None = _field(None, "adapters are scaled by alpha / rank (default: twice the rank)", gt=0)
    lora_dropout: float = _field(0.0, "dropout on the adapters' inputs", ge=0, lt=1)
    lora_targets: Names = _field((), "names of the projections to adapt (default: every projection)")
    train_embeddings: bool = _field(False, "train the embedding and output matrices beside the adapters")
    tune_vision: bool = _field(False, "give the vision tower and its projector adapters too (default: frozen)")
    add_tokens: Names = _field((), "new tokens for the vocabulary; the embeddings are then trained")
    router_aux_loss_coef: float | None = _field(
        None, "with tune: full, the weight of a mixture's balance loss (default: its config's); 0 for none", ge=0
    )
    quantize: Literal["none", "nf4", "fp8", "int8"] = _field(
        "none", "store the frozen weights in 4 bits, or store and multiply them in 8; this changes results"
    )
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = _field(
        "auto", "auto is bfloat16 where the hardware has it, else float16 on a card and float32 on a CPU"
    )

    batch_size: int | None = _field(
        None, "rows (pairs, prompts) per update (default: 8; 16 for kto; 32 for classify and regress)", ge=1, le=2**20
    )
    epochs: float | None = _field(None, "passes over the data (default: 1, but more to classify few rows)", gt=0)
    max_steps: int | None = _field(None, "number of updates; it overrides epochs", ge=1)
    learning_rate: float | None = _field(None, "peak rate (default: by task and tune)", ge=0)
    schedule: Literal["cosine", "linear", "constant"] | None = _field(
        None, "how the rate falls after the warm-up (default: linear; constant for ppo and grpo)"
    )
    warmup: Interval = _field(0.05, "updates, or share of the run, over which the rate rises")
    weight_decay: float = _field(0.0, "decoupled decay of matrices", ge=0)
    max_grad_norm: float = _field(1.0, "clip the gradient's global norm to this; 0 for no clipping", ge=0)
    optimizer: Literal["adamw", "adamw_8bit"] = _field("adamw", "adamw_8bit keeps its moments in a byte each")
    seed: int = _field(0, "seeds shuffling, new weights, dropout, sampling and rounding", ge=0, lt=2**63)

    max_length: int | None = _field(None, "most tokens of prompt plus answer (default: the model's context)", ge=2)
    max_prompt_length: int | None = _field(None, "most tokens of a prompt", ge=1)
    max_image_size: int | None = _field(
        None, "most pixels of an image's longer side; this changes results (default: as the model does)",
        ge=16, le=16384,
    )  # fmt: skip
    max_new_tokens: int | None = _field(None, "most tokens of a sampled answer (default: 256)", ge=1)
    temperature: float = _field(1.0, "sampling temperature", gt=0)
    top_p: float = _field(1.0, "sample among the likeliest tokens that hold this share", gt=0, le=1)
    top_k: int = _field(0, "sample among this many likeliest tokens; 0 for all", ge=0)
    group_size: int = _field(8, "grpo: answers sampled for each prompt", ge=2, le=4096)
    ppo_epochs: int | None = _field(None, "optimizer steps on each rollout (default: 4 for ppo, 1 for grpo)", ge=1)
    reward: Source = _field(None, "ppo, grpo: a function, file.py:function, or a reward or classifier run")
    reward_weights: Annotated[tuple[float, ...], BeforeValidator(_listed)] = _field(
        (), "a weight for each of several rewards (default: 1 each)"
    )
    beta: float | None = _field(
        None, "the preference or KL weight (default: 0.1 dpo, kto and orpo, 2 simpo, 0.02 ppo, 0 grpo)", ge=0
    )
    balance_classes: bool | None = _field(
        None, "classify: learn as if every class were equally common (default: where they are very uneven)"
    )
    dpo_loss: Literal["sigmoid", "ipo"] = _field("sigmoid", "dpo: which loss")
    sft_weight: float = _field(0.0, "dpo, simpo: weight of an added SFT loss on the chosen answer", ge=0)
    simpo_gamma: float = _field(0.5, "simpo: the margin by which the chosen answer should lead", ge=0)
    desirable_weight: float | None = _field(None, "kto: of good answers (default: 1, unless very uneven)", gt=0)
    undesirable_weight: float | None = _field(None, "kto: of bad answers (default: 1, unless very uneven)", gt=0)
    loss: Code | None = _field(
        None, "sft: file.py:function, from the trained tokens' log-probabilities to their losses"
    )
    objective: Annotated[Any, BeforeValidator(_objective)] = _field(None, "file.py:Class, a task of your own")

    eval_every: Interval = _field(0.25, 'updates, share of the run, or "epoch"; 0 for only the start and the end')
    save_every: Interval = _field(0, 'updates, share of the run, or "epoch"; a run also saves every ten minutes')
    keep_checkpoints: Annotated[int | Literal["all"], BeforeValidator(_count_or_all)] = _field(2, 'a count, or "all"')
    metric: Annotated[Any, BeforeValidator(_metric)] = _field(
        None, "exact, contains, json or file.py:function: it scores generated answers to the held-out rows"
    )
    keep_best: bool = _field(False, "finish with the best evaluated weights")
    early_stopping: int | None = _field(
        None, "finish after this many evaluations without a gain, with the best weights", ge=1
    )
    report_to: Annotated[tuple[Literal["tensorboard", "wandb"], ...], BeforeValidator(_listed)] = _field(
        (), "also send metrics to tensorboard or wandb"
    )
    callbacks: Annotated[tuple[Code, ...], BeforeValidator(_one_or_several)] = _field(
        (), "file.py:function, each given every line of metrics.jsonl"
    )

    memory: ByteSize | None = _field(None, "budget on the card, such as 12GiB; on a CPU, for the whole process")
    host_memory: ByteSize | None = _field(None, "budget in host memory (default, for both: what is free now)")
    disk: ByteSize | None = _field(
        None, "budget for what is written to the cache; with it, trained weights and their state may wait there too"
    )
    cache: Text | None = _field(None, "folder for quantised weights and state on disk (default: ~/.cache/snugtune)")
    disk_speed: ByteSize | None = _field(
        None, "what the disk reads in a second (default: measured; 3GB with --gpu)", gt=0
    )
    plain: bool = _field(False, "run no kernels, CUDA graphs or compiled layers: only plain PyTorch")
    gpu: str | None = _field(None, "plan: a card by name, such as t4, rtx4090 or a100-40gb; or any")
    prices: Annotated[dict[str, Annotated[float, Field(ge=0)]], BeforeValidator(_options)] = _field(
        {}, "plan --gpu any: what a card costs an hour, as in h100=2.5,l4=0.4"
    )
    gpus: int | None = _field(None, "number of cards", ge=1)
    labels: int | None = _field(None, "plan without data: the number of classes", ge=2)
    images: int | None = _field(None, "plan without data: the images in a row, each of max_image_size", ge=1, le=64)
    run_format: int = _field(
        FORMAT_VERSION, "set by a resumed run, which keeps the rules that it began with", ge=1, le=FORMAT_VERSION
    )

    @model_validator(mode="after")
    def _agrees_with_itself(self) -> "Job":
        for name in _INPUTS:
            entries(self, name)  # which refuses a bad one
        if self.tune == "full" and self.quantize != "none":
            raise ValueError("Quantised weights cannot be trained. Use tune: lora, or quantize: none.")
        if self.tune != "full" and self.router_aux_loss_coef:
            raise ValueError(
                "The routers are frozen beside adapters. Use tune: full, or leave out router_aux_loss_coef."
            )
        if self.tune == "full" and self.tune_vision:
            raise ValueError(
                "The vision tower is only trained with adapters. Use tune: lora, or leave out tune_vision."
            )
        if self.eval_data is not None and self.eval_fraction:
            raise ValueError("Give eval_data or eval_fraction, not both.")
        if self.prompt_template and (self.text_column or self.prompt_column or self.pair_columns):
            raise ValueError("prompt_template is the input, so leave out text_column, prompt_column and pair_columns.")
        if self.pair_columns and len(self.pair_columns) != 2:
            raise ValueError("pair_columns names the two texts of a row to classify, as in premise,hypothesis.")
        if self.loss is not None and (self.objective or self.task_spec.rows != "answers"):
            fault = "an objective has its own" if self.objective else f"the task is {self.task}"
            raise ValueError(f"loss is for sft, and {fault}. Leave out --loss.")
        if self.beta == 0 and (task := self.task_spec).beta and not (task.samples or self.objective):
            raise ValueError(f"With beta 0, {task} learns nothing from preferences. Use a beta such as {task.beta:g}.")
        for name in ("memory", "host_memory", "disk", "disk_speed"):
            size = getattr(self, name)
            if size is not None and size < MiB and (size or name != "disk"):
                raise ValueError(f"{name}: {int(size)} bytes is too little. Give a unit, as in 12GiB.")
        return self

    @classmethod
    def read(cls, path: str | os.PathLike[str] | None = None, /, **fields: Any) -> "Job":
        """The job in the YAML file at `path`, if any, with `fields` laid over it."""
        saved = _read_yaml(Path(path)) if path is not None else {}
        if fields.get("model") not in (None, saved.get("model")):
            saved.pop("revision", None)  # It belongs to the model that is being replaced.
        fields = saved | fields
        for name in fields:
            if name not in cls.model_fields:
                raise InputError(unknown_option(name))
        try:
            return cls(**{name: value for name, value in fields.items() if value is not None})
        except ValidationError as error:
            raise InputError("\n".join(_explain(problem) for problem in error.errors())) from None

    @classmethod
    def of_record(cls, record: Mapping[str, Any], **changes: Any) -> "Job":
        """A saved model's job without its code or cache: the record may be a stranger's, and could name any file."""
        code = {"cache", *set(CODE).intersection(_inputs_among(record["job"]))}
        return cls.read(**record["job"] | dict.fromkeys(code) | changes)

    def but(self, **changes: Any) -> "Job":
        return Job.read(**(dict(self) | changes))

    @property
    def task_spec(self) -> Task:
        """The record of the task that this job names."""
        return task_named(self.task)

    @property
    def cache_folder(self) -> Path:
        return Path(self.cache).expanduser().absolute() if self.cache else user_cache()

    @property
    def metric_name(self) -> str:
        """The name that the metric's mean goes by. A function keeps its own, unless a task's figure has it."""
        name = code_name(self.metric)
        taken = name.endswith("loss") or name in ("rows", "accuracy", "margin", "kl", "base", "cut_fraction")
        return name if name.isidentifier() and not taken else "metric"

    def default_out(self, task: Task | str) -> str:
        return f"runs/{Path(self.model).name}-{task}"

    def filled(self, task: Task | str) -> "Job":
        """This job with every default that depends on its task filled in."""
        task = TASKS[task] if isinstance(task, str) else task
        defaults = {
            "out": self.default_out(task),
            "lora_alpha": 2.0 * self.lora_rank,
            "batch_size": task.batch_size,
            "epochs": None if self.max_steps else 1.0,
            "learning_rate": task.learning_rates[self.tune == "full"],
            "schedule": "constant" if task.samples else "linear",
            "max_new_tokens": 256 if task.samples else None,
            "ppo_epochs": task.ppo_epochs,
            "beta": task.beta,
        }
        missing = {name: value for name, value in defaults.items() if getattr(self, name) is None}
        return self.but(task=task.built_in.name, keep_best=self.keep_best or bool(self.early_stopping), **missing)

    def record(self) -> dict[str, Any]:
        """Plain values for job.yaml: paths are absolute, and Python objects appear by name."""
        plain = self.model_dump(mode="json", exclude={"data", "eval_data", "reward", *CODE})
        sources = {"metric": self.metric} | {n: recorded(getattr(self, n), n) for n in _inputs_among(dict(self))}
        if self.chat_template not in (None, PLAIN_TEMPLATE):
            sources["chat_template"] = recorded(self.chat_template, "chat_template")
        plain |= sources | {"cache": self.cache and str(self.cache_folder)}
        plain |= {"out": self.out and str(Path(self.out).absolute()), "overwrite": False}
        return {name: plain[name] for name in Job.model_fields}


def how_to_resume(job: Job) -> str:
    return f"The same command{', without --overwrite,' * job.overwrite} resumes the run."


_SPLIT = " batch_size is the rows per update; snugtune chooses how to split and fit them."
_NO_SUCH = {
    "gradient_accumulation_steps": _SPLIT,
    "per_device_train_batch_size": _SPLIT,
    "gradient_checkpointing": " snugtune decides for each layer whether to recompute it.",
}
_ELSEWHERE = {"lr": "learning_rate", "output_dir": "out", "dataset": "data", "r": "lora_rank"}


def unknown_option(name: str, as_flag: bool = False) -> str:
    def spelt(name: str) -> str:
        return "--" + name.replace("_", "-") if as_flag else name

    hint = _NO_SUCH.get(name) or nearest(spelt(_ELSEWHERE.get(name, name)), map(spelt, Job.model_fields))
    return f'There is no option "{spelt(name)}".{hint}'


def _explain(problem: Mapping[str, Any]) -> str:
    message = problem["msg"].removeprefix("Value error, ")
    if not problem["loc"]:
        return message
    if problem["type"] == "missing":
        return "No model was given. Name a hub id or a folder with --model."
    given = problem["input"]
    shown = repr(given)[:80] if isinstance(given, str | int | float) else f"a {type(given).__name__}"
    return f"{problem['loc'][0]} cannot be {shown}: {message[0].lower()}{message[1:]}."


def _read_yaml(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_JOB_FILE:
            raise InputError(f"{path} is over 1 MiB, too large for a job file. Data goes after --data.")
        fields = yaml.safe_load(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path}: cannot read the job file ({error.strerror}).") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path} is not a YAML job file. Data goes after --data.\n{error}") from None
    if not isinstance(fields, dict):
        raise InputError(f'{path} should hold lines such as "model: ...". Data goes after --data.')
    fields = {str(name).replace("-", "_"): value for name, value in fields.items()}
    for name in _inputs_among(fields):
        fields[name] = found_beside(path.parent, fields[name], name)
    if isinstance(fields.get("chat_template"), str) and fields["chat_template"] != PLAIN_TEMPLATE:
        fields["chat_template"] = found_beside(path.parent, fields["chat_template"], "chat_template")
    return fields | _moved(path, fields)


def _moved(path: Path, fields: dict[str, Any]) -> dict[str, Any]:
    """A run's job.yaml means the folder that it lies in, unless its `out` has been edited. Its inputs move along."""
    run, out, written = path.parent, fields.get("out"), []
    for file in (run / LISTING, *run.glob(f"{EVERY_CHECKPOINT}/{STATE}"), run / MODEL / RECORD):
        with suppress(OSError, ValueError, LookupError, TypeError):
            written.append(json.loads(file.read_bytes())["job"]["out"])
    if path.name != JOB or not isinstance(out, str) or out not in written:
        return {}
    return {"out": str(run)} | {name: moved_along(out, run, fields[name], name) for name in _inputs_among(fields)}
