"""A job on a card: does it fit, how, and if not, what would."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from snugtune.engine.hardware import dtype_for
from snugtune.model.blueprint import Blueprint
from snugtune.ops.candidates import first_choices
from snugtune.ops.group import ALONE, Group
from snugtune.ops.quantized import EIGHT_BIT
from snugtune.planner.estimate import Estimate, Estimator
from snugtune.planner.profile import Profiler
from snugtune.planner.search import ANY_HOST, WORTH, Budget, Search
from snugtune.planner.workload import Workload
from snugtune.rollout.reward_model import RewardRun
from snugtune.rollout.rewards import names_a_run, rewards_of
from snugtune.spec.cards import Card
from snugtune.spec.errors import InputError
from snugtune.spec.kernels import ALL_PLAIN, OPERATIONS, PLAIN, Fallback, Kernels
from snugtune.spec.plan import Plan
from snugtune.spec.tasks import CLASSIFY
from snugtune.storage.disk_speed import NVME

SHORTEST = 128


@dataclass(frozen=True)
class Change:
    """A change to the Job that would fit. It is offered, never made."""

    option: str
    estimate: Estimate


@dataclass(frozen=True)
class Planning:
    """One job on one card within one budget. It traces and searches on first use, and keeps the results."""

    blueprint: Blueprint
    workload: Workload
    card: Card
    budget: Budget
    group: Group = ALONE
    rough: bool = False
    chosen: Kernels | None = None  # by this machine's card, once it has tried them
    fallbacks: tuple[Fallback, ...] = ()  # the fast paths that were given up on the way there
    correction: int = 0  # bytes that the hard pass took beyond its prediction
    measured_disk: Callable[[], float] | None = None  # It gives the rate of this machine's, if the plan is for that.
    _profilers: dict[object, Profiler] = field(default_factory=dict, repr=False, compare=False)

    def of(self, workload: Workload) -> "Planning":
        """For other work by the same model. Its traces still hold, unless the images differ."""
        if workload.images == self.workload.images:
            return replace(self, workload=workload)
        blueprint = replace(self.blueprint, images=workload.images)
        return replace(self, workload=workload, blueprint=blueprint, _profilers={})

    @cached_property
    def kernels(self) -> Kernels:
        if self.blueprint.job.plain:
            return ALL_PLAIN
        return self.chosen or first_choices(self.card.abilities, self.blueprint.dtype)

    @cached_property
    def profiler(self) -> Profiler:
        """Tracing depends on a card only through the kernels that it runs, so cards that are alike share traces."""
        abilities, kernels = self.card.abilities, self.kernels
        others = tuple(kind for kind in EIGHT_BIT if kind != self.blueprint.kind)
        kernels = replace(kernels, **{name: PLAIN for name in OPERATIONS if name.startswith(others)})
        key = kernels, abilities.card, abilities.flash_attention, self.blueprint.dtype
        if key not in self._profilers:
            self._profilers[key] = Profiler(self.blueprint, abilities, kernels)
        return self._profilers[key]

    @cached_property
    def search(self) -> Search:
        blueprint = self.blueprint
        own = replace(self.workload.dealt(self.group.size), sharing=self.profiler.network.sharing)
        estimator = Estimator(
            self.profiler, own, self.card, self.reward_models, self.group, self.correction, lambda: self.disk_rate
        )
        compiles = self.card.abilities.triton_matmul and not blueprint.job.plain
        compiles &= blueprint.packed and not blueprint.fused
        return Search(
            estimator, compiles, rough=self.rough, writes_state=bool(blueprint.job.disk), disk=self.budget.disk
        )

    @cached_property
    def disk_rate(self) -> float:
        """Bytes a second."""
        return float(self.blueprint.job.disk_speed or (self.measured_disk() if self.measured_disk else NVME))

    @cached_property
    def reward_models(self) -> tuple[Estimator, ...]:
        """One for each run that serves as a reward."""
        runs = filter(names_a_run, rewards_of(self.blueprint.job)) if self.workload.new_tokens else ()
        return tuple(self._reward_estimator(RewardRun.open(reward, self.blueprint.dtype)) for reward in runs)

    def _reward_estimator(self, run: RewardRun) -> Estimator:
        workload = self.workload
        # Either kind scores single rows, as a classifier does.
        job, length = run.blueprint.job.but(task=CLASSIFY.name), min(run.length, workload.longest)
        scoring = replace(run.checked().blueprint, job=job, labels=run.blueprint.labels or ("score",))
        answers = Workload(((length,),) * workload.answers, length, workload.answers, workload.updates)
        return Estimator(Profiler(scoring, self.card.abilities, self.kernels), answers, self.card)

    @cached_property
    def best(self) -> Estimate | None:
        return self.search.fastest(self.budget)

    def verdict(self, earlier: Plan | None = None) -> Estimate:
        """The fastest Plan that fits, or else the smallest. An `earlier` Plan of this run is kept while it fits."""
        estimator = self.search.estimator
        if (
            earlier
            and earlier.kernels == bool(self.kernels.fast())
            and (not earlier.captured or estimator.profiler.network.can_capture())
            and (self.search.may_compile or not earlier.compiled)
            and (self.blueprint.recomputes or not earlier.recomputed)
            and (self.blueprint.tiles or not earlier.tile)
            and (self.blueprint.takes_turns or not (earlier.on_disk or earlier.together > 1))
            and (self.blueprint.reads_ends or not (earlier.disk_embeddings or earlier.disk_head))
            and (self.blueprint.fused or earlier.streamed <= earlier.recomputed)
            and (self.blueprint.job.disk or not (earlier.disk_optimizer or (earlier.on_disk and self.blueprint.full)))
            and self.budget.allows(estimator(earlier))
        ):
            return estimator(earlier, every_phase=True)
        plan = (self.best or self.search.smallest(self.budget.host)).plan
        return estimator(estimator.evaluating_together(plan), every_phase=True)

    def refitted(self, plan: Plan, or_faster: bool = False) -> Plan:
        """`plan` if it still fits, now that more is known. What it keeps in host memory stays there in any case."""
        current = self.search.estimator(plan)
        if self.budget.allows(current) and not or_faster:
            return plan
        search = replace(self.search, floor=plan, may_compile=plan.compiled)
        best = search.fastest(self.budget)
        if self.budget.allows(current) and not (best and best.seconds < WORTH * current.seconds):
            return plan
        return search.estimator.evaluating_together((best or search.smallest(self.budget.host)).plan)

    def on(self, card: Card, count: int | None = None) -> "Planning | None":
        """The same job on the whole of another card, or of `count` of them, if it has the job's dtype."""
        try:
            blueprint = replace(self.blueprint, dtype=dtype_for(self.blueprint.job, card, self.blueprint.source))
        except InputError:
            return None
        group = Group.planned(count or self.group.size)
        budget = self.budget if card is self.card else Budget.stated(self.blueprint.job, card.usable)
        afresh: dict[str, Any] = {"rough": True, "chosen": None, "correction": 0}
        afresh |= {} if card is self.card else {"measured_disk": None}
        return replace(self, blueprint=blueprint, card=card, budget=budget, group=group, **afresh)

    def changes(self) -> list[Change]:
        """Single changes that fit; failing those, the same ones piled up."""
        single = [Change(option, other.best) for option, other in replace(self, rough=True)._changed() if other.best]
        if single:
            return single
        options, planning = [], replace(self, rough=True)
        while (step := next(planning._changed(), None)) is not None:
            options.append(step[0])
            planning = step[1]
            if planning.best:
                return [Change(" ".join(options), planning.best)]
        return []

    def with_any_disk(self) -> Estimate | None:
        """The fastest Plan if anything could be written to the cache, and there were room for it."""
        search = replace(self.search, rough=True, writes_state=True, disk=ANY_HOST)
        return search.fastest(replace(self.budget, disk=ANY_HOST))

    def in_8_bits(self, kind: str) -> "Planning | None":
        """The same job with `quantize: fp8` or `int8`, where that is open to it and the card multiplies so."""
        blueprint, abilities = self.blueprint, self.card.abilities
        multiplies = abilities.int8 if kind == "int8" else abilities.fp8 and blueprint.dtype.itemsize == 2
        if not multiplies or blueprint.job.plain or blueprint.kind or blueprint.full:
            return None
        return self._but(quantize=kind)

    def _but(self, **changes: object) -> "Planning":
        blueprint = replace(self.blueprint, job=self.blueprint.job.but(**changes))
        blueprint = replace(blueprint, dtype=dtype_for(blueprint.job, self.card, blueprint.source))
        return replace(self, blueprint=blueprint, chosen=None, _profilers={})

    def _changed(self) -> Iterator[tuple[str, "Planning"]]:
        job, longest = self.blueprint.job, self.workload.longest
        if self.blueprint.dtype.itemsize == 4 and (job.dtype == "float32" or self.card.is_cpu):
            option = "bfloat16" if self.card.is_cpu else "auto"
            yield f"--dtype {option}", self._but(dtype=option)
        if self.blueprint.full:
            yield "--tune lora", self._but(tune="lora")
            if job.optimizer == "adamw":
                yield "--optimizer adamw_8bit", self._but(optimizer="adamw_8bit")
        elif not self.blueprint.kind:
            yield "--quantize nf4", self._but(quantize="nf4")
        for kind in EIGHT_BIT:
            if in_8_bits := self.in_8_bits(kind):
                yield f"--quantize {kind}", in_8_bits
        if self.workload.images:  # A cut leaves images whole, so a shorter length is not offered.
            sides = list(self.workload.images.smaller_sides())
            for side in sides:
                smaller = self.of(self.workload.with_image_size(side))
                if smaller.best or side == sides[-1]:
                    yield f"--max-image-size {side}", smaller
                    return
        elif longest > SHORTEST:
            shortest = replace(self, workload=self.workload.cut_to(SHORTEST))
            length = 1 << (longest - 1).bit_length() - 1
            while length > SHORTEST and shortest.best:
                shorter = replace(self, workload=self.workload.cut_to(length))
                if self.budget.allows(shorter.search.smallest(self.budget.host)):
                    yield _lengths(shorter.workload, length), shorter
                    return
                length //= 2
            yield _lengths(shortest.workload, SHORTEST), shortest


def _lengths(workload: Workload, length: int) -> str:
    if workload.new_tokens:
        return f"--max-prompt-length {length - workload.new_tokens} --max-new-tokens {workload.new_tokens}"
    return f"--max-length {length}"
