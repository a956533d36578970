"""Learning this machine's card before a job runs on it: its rates, and the kernel that wins each operation."""

from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

import torch

from snugtune.engine import hardware
from snugtune.ops.device import Cuda, Device
from snugtune.ops.group import ALONE, Group
from snugtune.planner.planning import Planning
from snugtune.planner.survey import Survey
from snugtune.spec.cards import Card
from snugtune.spec.kernels import Fallback, Kernels, in_words
from snugtune.spec.plan import Plan
from snugtune.tuning.bench import Bench
from snugtune.tuning.cache import CardCache, is_interpreted
from snugtune.tuning.cases import Case
from snugtune.tuning.child import Child, Died
from snugtune.tuning.verdict import Verdict, agreed, judge

COLD_SECONDS = 45  # after which no further rival is timed; finding a right candidate has no limit
REPAYS_TIMING = 900  # seconds of a job from which a gain of a twentieth is worth the time to find it


def this_card(say: Callable[[str], None] | None = None) -> Card:
    """With its own figures in place of the table's. Only with `say` is it measured, if it has not been before."""
    card = hardware.this_card()
    if card.is_cpu:
        return card
    cache = CardCache(card)
    if say and cache.measured(card) is None:
        used = Cuda(card.abilities, card.context).held_by_others() + torch.cuda.memory_reserved()
        bench = Bench(card, torch.cuda.current_device(), card.memory)
        with cache.locked(), closing(Child(bench, say)) as child, suppress(Died):  # the estimates then stay
            # Another process may have measured it while this one waited.
            if cache.measured(card) is None and (measured := child.ask("measured", used, not is_interpreted())):
                cache.keep_measured(measured)
    return cache.measured(card) or card


@dataclass(frozen=True)
class Tryout:
    """A job's cases on this machine's card."""

    card: Card
    dtype: torch.dtype
    cases: Sequence[Case]
    budget: int

    @classmethod
    def of(cls, planning: Planning) -> "Tryout":
        """`planning` must still have every operation's first candidate."""
        surveys = [Survey(planning.profiler, planning.search.estimator.workload)]
        surveys += [Survey(each.profiler, each.workload) for each in planning.reward_models]
        cases = dict.fromkeys(case for survey in surveys for case in survey.cases(large=not is_interpreted()))
        return cls(planning.card, planning.blueprint.dtype, list(cases), planning.budget.card)

    @cached_property
    def cache(self) -> CardCache:
        return CardCache(self.card)

    def remembered(self) -> Verdict | None:
        return self.cache.verdict(self.dtype, self.cases)

    def verdict(self, timed: bool, say: Callable[[str], None], seconds: float = COLD_SECONDS) -> Verdict:
        """The remembered one if it serves."""
        card, cache, timed = self.card, self.cache, timed and not is_interpreted()
        # This process's context stays on the card beside the child's.
        bench = Bench(card, torch.cuda.current_device(), self.budget - card.context)
        with cache.locked(), closing(Child(bench, say)) as child:
            verdict = self.remembered()
            if verdict is None or (timed and not (verdict.timed and verdict.finished)):
                say(f"Checking {'and timing ' * timed}the fast paths on the {card.name}. The result is remembered.")
                verdict = judge(child, self.dtype, self.cases, timed, seconds, verdict)
                cache.keep_verdict(self.dtype, self.cases, verdict)
        return verdict


def tuned(
    planning: Planning, earlier: Plan | None, saved: dict[str, Any] | None, say: Callable[[str], None] | None
) -> Planning:
    """The same job with the kernels that this machine's card has passed. Every process of the run calls it.

    `saved` is a checkpoint's `card_record`. Without `say` nothing is run, and only what is remembered is used.
    """
    group = planning.group if planning.group.joined else ALONE
    if saved and saved["identity"] == identity_of(planning, group):
        fallbacks = tuple(Fallback(**each) for each in saved["fallbacks"])
        return replace(
            planning, chosen=Kernels(**saved["kernels"]), fallbacks=fallbacks, correction=saved["correction"]
        )
    tryout = Tryout.of(planning)
    remembered = tryout.remembered()
    expected = replace(planning, chosen=remembered.kernels()) if remembered else planning
    if say is None:
        return expected
    estimate = expected.verdict(earlier)
    fits, seconds = group.gather((expected.budget.allows(estimate), expected.search.estimator.run_seconds(estimate)))[0]
    if not fits:  # it is about to be refused, which should not take a minute
        return expected
    verdicts = group.together(lambda: tryout.verdict(float(seconds) > REPAYS_TIMING, say))
    # A faster kernel that needs more memory than the job has is no use.
    for choices in (verdicts, [verdict.untimed() for verdict in verdicts]):
        kernels = agreed(choices)
        chosen = expected if kernels == expected.chosen else replace(expected, chosen=kernels)
        if group.gather(chosen.budget.allows(chosen.verdict(earlier)))[0]:
            break
    failed = tuple(dict.fromkeys(each for verdict in verdicts for each in verdict.fallbacks(kernels)))
    if not failed:
        return chosen
    say(in_words(failed))
    return replace(chosen, fallbacks=(*planning.fallbacks, *failed))


def card_record(identity: list[str] | None, planning: Planning, device: Device) -> dict[str, Any] | None:
    """What a checkpoint keeps, so that on the same card the run goes on with the very same kernels and Plan."""
    fallbacks = [asdict(each) for each in device.fallbacks]
    record = {"kernels": asdict(device.kernels), "fallbacks": fallbacks, "correction": planning.correction}
    return {"identity": identity} | record if identity else None


def identity_of(planning: Planning, group: Group) -> list[str] | None:
    """What a run's kernels were chosen for: its dtype, and each kind of card with its versions."""
    if planning.card.is_cpu or planning.blueprint.job.plain:
        return None
    return [str(planning.blueprint.dtype), *sorted(set(group.gather(CardCache(planning.card).identity)))]
