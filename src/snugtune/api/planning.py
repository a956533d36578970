"""`snugtune plan`, and the same planning for `train`."""

import os
from collections.abc import Callable
from dataclasses import astuple, replace
from importlib import import_module
from typing import Any

import psutil
import torch

from snugtune.api.card import this_card, tuned
from snugtune.api.setup import Inputs, open_to_inspect
from snugtune.data.images.image import Image
from snugtune.data.images.placing import ImageLoad
from snugtune.engine import hardware
from snugtune.engine.launch import processes_for
from snugtune.families.config import is_encoder
from snugtune.families.records import context_of
from snugtune.model.blueprint import Blueprint
from snugtune.model.check import checked
from snugtune.model.transforms import stored_in_words, unadapted_in_words
from snugtune.objectives import check_task_options, with_objective
from snugtune.ops.group import ALONE, Group
from snugtune.ops.quantized import FOUR_BIT
from snugtune.planner.options import COUNTS, options_on
from snugtune.planner.planning import Planning
from snugtune.planner.search import Budget
from snugtune.planner.workload import Workload
from snugtune.report.plan import PlanReport
from snugtune.report.renting import OptionsReport
from snugtune.rollout.rewards import weights_of
from snugtune.spec.cards import CARDS, Card, card_named
from snugtune.spec.errors import InputError
from snugtune.spec.job import Job
from snugtune.spec.kernels import Fallback
from snugtune.spec.plan import Plan
from snugtune.spec.tasks import CLASSIFY, SFT
from snugtune.storage import weight_cache
from snugtune.storage.disk_speed import free_bytes, read_rate
from snugtune.storage.source import Source, open_source

_BY_SIZE = ("rtx4060", "t4", "rtx4090", "a100-40gb", "a6000", "h100", "h200", "b200")


def plan(job: Job) -> PlanReport | OptionsReport:
    if job.gpu and job.gpu.lower() == "any":
        return _options(job)
    if job.prices:
        raise InputError("prices are for comparing cards. Give --gpu any, or leave them out.")
    if job.gpu or not job.memory or torch.cuda.is_available():
        return _plan_on(job, card_named(job.gpu) if job.gpu else None)
    card, note = None, "There is no GPU here, so this plan is for the CPU. To plan for a card, name it with --gpu."
    if job.memory > psutil.virtual_memory().total:  # It cannot be this machine that is meant.
        card = min((CARDS[name] for name in _BY_SIZE), key=lambda each: abs(each.memory - (job.memory or 0)))
        note = f"This machine has no GPU and less memory, so this plan is for a card like the {card.name}; see --gpu."
    report = _plan_on(job, card)
    return replace(report, notes=[*report.notes, note])


def _options(job: Job) -> OptionsReport:
    if job.memory:
        raise InputError("--gpu any gives each card all of its memory. Leave out --memory, or name one card.")
    prices = {card_named(name).name: price for name, price in job.prices.items()}
    first = _plan_on(job.but(gpus=None), CARDS["h100"])  # It reads the data, and checks the model.
    counts = [job.gpus] if job.gpus else [count for count in COUNTS if count <= first.planning.workload.rows]
    found = [option for card in CARDS.values() for option in options_on(first.planning, card, counts)]
    return OptionsReport(found, prices, first.notes)


def _plan_on(job: Job, card: Card | None) -> PlanReport:
    weights_of(job)
    job = with_objective(job)
    group = Group.planned(job.gpus or (1 if card else processes_for(job)))
    source = open_source(job.model, job.revision)
    notes = []
    if job.data is not None:
        try:
            tokenizer = source.tokenizer()
        except InputError:
            if not (job.max_length or job.max_prompt_length):
                raise
            notes.append("The model has no tokenizer here, so the stated lengths stand in for the data.")
        else:
            return plan_inputs(open_to_inspect(job, source, tokenizer), card, group=group)
    job = job.filled(job.task or (CLASSIFY if job.labels or is_encoder(source.config) else SFT))
    if job.task_spec.head == "classes" and not job.labels:
        if job.data is None:
            raise InputError("To plan a classifier without data, give the number of classes with --labels.")
        notes.append("The classes were not counted; two are assumed.")
    workload, context = Workload.stated(job), context_of(source.config)
    if job.images or job.max_image_size or job.tune_vision:
        workload = replace(workload, images=_stated_images(job, source, workload))
    if workload.longest > context:
        notes.append(f"This model's context is {context:,} tokens, so rows would be cut to that.")
        workload = workload.cut_to(context)
    labels = tuple(map(str, range(job.labels or 2))) if job.task_spec.head == "classes" else ()
    vocabulary = source.config.get_text_config().vocab_size + len(job.add_tokens)
    return plan_workload(job, source, workload, card, labels=labels, vocabulary=vocabulary, notes=notes, group=group)


def _stated_images(job: Job, source: Source, workload: Workload) -> ImageLoad:
    """`job.images` squares in each row, within its stated length."""
    if not (job.images and job.max_image_size):
        raise InputError("To plan for images without data, give both --images and --max-image-size.")
    processor = source.processor(job.max_image_size)
    if processor.obstacle or not job.task_spec.generates:
        raise InputError(f"Leave out --images: {processor.obstacle or f'the task {job.task} takes no images'}.")
    if not any(source.files.file(name) for name in ("preprocessor_config.json", "processor_config.json")):
        processor = replace(processor, folder=None)
    image = Image.blank(job.max_image_size, job.max_image_size)
    if (slots := job.images * processor.extent(image).slots) + job.images + 1 >= workload.largest[0][0]:
        raise InputError(f"{job.images} such images take {slots:,} tokens. Give a length with room for more.")
    return ImageLoad.stated(processor, image, slots, 2**40)


def plan_inputs(inputs: Inputs, card: Card | None = None, **options: Any) -> PlanReport:
    data = inputs.data
    return plan_workload(
        data.job,
        inputs.source,
        Workload.of(data),
        card,
        labels=data.labels,
        vocabulary=len(inputs.tokenizer),
        notes=data.notes,
        **options,
    )


def plan_workload(
    job: Job,
    source: Source,
    workload: Workload,
    card: Card | None,
    *,
    labels: tuple[str, ...],
    vocabulary: int,
    notes: list[str],
    earlier: Plan | None = None,
    trainable: bool = True,
    group: Group = ALONE,
    saved: dict[str, Any] | None = None,
    say: Callable[[str], None] | None = None,
) -> PlanReport:
    """With no `card`, for this machine and what is free on it now.

    `say` is given where the job is about to run, and the card then first tries its kernels; see `card.tuned`.
    """
    here = card is None
    source.check_format()
    if trainable:
        check_task_options(job)
    dtype = hardware.dtype_for(job, card or this_card(), source)
    blueprint = Blueprint(job, source, dtype, labels, vocabulary, trainable, images=workload.images)
    blueprint, note = checked(blueprint, workload.longest)
    notes = [*notes, *filter(None, [note]), *unadapted_in_words(blueprint)]
    path = "transformers' own layer, packed" if blueprint.packed else "transformers' own layer, a row at a time"
    fallbacks = (Fallback("layer", "fused" if blueprint.packed else "packed", note, path),) if note else ()
    if job.dtype == "auto" and dtype == torch.float32 and (card.abilities.card if card else torch.cuda.is_available()):
        notes.append(
            "This model overflows float16 and the card has no bfloat16, so it runs in float32, which is slower."
        )
    if blueprint.kind and (job.quantize == "none" or blueprint.stored_quantization) and not blueprint.full:
        notes.append(stored_in_words(blueprint))
    if here and not torch.cuda.is_available() and (blueprint.kind in FOUR_BIT or job.optimizer == "adamw_8bit"):
        import_module("bitsandbytes")
    card = card or this_card(None if job.plain else say)  # again: on a CPU, what the process holds by now counts
    if blueprint.kind == "fp8" and not blueprint.full and (not card.abilities.fp8 or dtype.itemsize != 2):
        chip = "A CPU" if card.is_cpu else f"The {card.name}"
        why = f"{chip} has no FP8 products" if not card.abilities.fp8 else "FP8 products need a 16-bit dtype"
        notes.append(f"{why}, so their rounding is simulated. That saves memory, and takes longer than 16 bits.")
    if blueprint.kind == "int8" and not blueprint.full and not (card.abilities.int8 or card.int8_multiple > 1):
        chip = "This CPU" if card.is_cpu else f"The {card.name}"
        notes.append(f"{chip} has no fast INT8 products, so they are simulated. That saves memory, and takes longer.")
    card = replace(card, context=card.context + group.buffers)
    budget = Budget.stated(job, int(job.memory or card.usable))
    if here:
        memory = min(job.memory or card.memory, hardware.card_memory(card))
        host, disk = min(budget.host, hardware.host_memory()), min(budget.disk, _room_in_the_cache(job, source))
        budget = Budget(int(min(memory, host // group.per_machine) if card.is_cpu else memory), host, disk)
    if group.joined:  # all follow one Plan, so it must fit the one that has least
        budget = Budget(*map(min, zip(*group.gather(astuple(budget)), strict=True)))
    measured = (lambda: read_rate(source.weights_at_hand(), job.cache_folder)) if here else None
    planning = Planning(blueprint, workload, card, budget, group, fallbacks=fallbacks, measured_disk=measured)
    if here and not card.is_cpu and not job.plain:
        if obstacle := hardware.triton_obstacle():
            notes.append(f"snugtune's own kernels cannot run here, since {obstacle}. The job is slower without them.")
        planning = tuned(planning, earlier, saved, say)
    estimate = planning.verdict(earlier)
    return PlanReport(planning, group.gather(estimate)[0] if group.joined else estimate, notes)


def _room_in_the_cache(job: Job, source: Source) -> int:
    """What its disk has free, and what this model's weights already take there."""
    folder = job.cache_folder
    nearest = next(each for each in (folder, *folder.parents) if os.path.lexists(each))
    if not (os.path.isdir(nearest) and os.access(nearest, os.W_OK)):  # noqa: PTH112
        if job.cache:
            raise InputError(f"{nearest} is not a folder that can be written to. Give another as --cache.")
        return 0
    try:
        return free_bytes(folder) + sum(
            each.bytes for each in weight_cache.entries(folder) if each.model == source.base
        )
    except OSError:
        return 0
