"""Choosing the fastest Plan within the budgets."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from snugtune.planner.estimate import COMPILE_SECONDS, Estimate, Estimator
from snugtune.planner.generation import MOST_SEQUENCES
from snugtune.spec.kernels import PLAIN
from snugtune.spec.plan import Plan
from snugtune.spec.sizes import MiB

LEAST_TOKENS, MOST_TOKENS, MOST_CPU_TOKENS = 256, 32768, 2048
ANY_HOST = 2**62  # This is the host's budget on a machine of which nothing is known.
WORTH = 0.98  # more memory must buy at least 2% of the time
# A rung is one more layer with activation checkpointing ("recomputed"), with its input offloaded to the host, or with
# its weights streamed from there. Each ladder takes its first group of these through all layers, and then the next.
_LADDERS = (
    (("recomputed",), ("offloaded",), ("streamed",)),
    (("recomputed", "offloaded"), ("streamed",)),
    (("recomputed", "streamed"), ("offloaded",)),
    (("recomputed", "offloaded", "streamed"),),
)


@dataclass(frozen=True)
class Budget:
    """The bytes that a job may use on each card, and in one machine's host memory."""

    card: int
    host: int

    def allows(self, estimate: Estimate) -> bool:
        return estimate.needed <= self.card and estimate.host <= self.host


def _cost(estimate: Estimate) -> float:
    """Pinned host memory is taken from everything else on the machine, so using it must buy 3%.

    So must graphs, which take time to record and make packs longer.
    """
    plan = estimate.plan
    return estimate.seconds * (1.03 if plan.streamed or plan.offloaded or plan.host_optimizer or plan.captured else 1.0)


@dataclass(frozen=True)
class Search:
    """Tries Plans against the Estimator: each pass size, each placement, and the first rung that fits there."""

    estimator: Estimator
    may_compile: bool
    floor: Plan | None = None  # what this Plan keeps in host memory stays there
    rough: bool = False  # trace less, for a figure that is only shown
    sequences: int = MOST_SEQUENCES  # the most that may be in flight

    def fastest(self, budget: Budget) -> Estimate | None:
        estimator = self.estimator
        best = self._fastest(budget, self.may_compile)
        # Uncompiled layers take at least as long, so they can only win where compiling is much of the run.
        if self.may_compile and (best is None or estimator.run_seconds(best) < 10 * COMPILE_SECONDS):
            found = filter(None, (best, self._fastest(budget, False)))
            return min(found, key=estimator.run_seconds, default=None)
        return best

    def _fastest(self, budget: Budget, compiled: bool) -> Estimate | None:
        best = None
        for tokens in self.pass_sizes():
            found = self.fastest_at(tokens, budget, compiled)
            if found is None:
                break
            if best is None or _cost(found) < WORTH * _cost(best):
                best = found
            elif _cost(found) > _cost(best) / WORTH and not found.plan.streamed:
                break
        return best

    def fastest_at(self, tokens: int, budget: Budget, compiled: bool) -> Estimate | None:
        found: list[Estimate] = []
        for number, shape in enumerate(self.shapes(tokens, compiled)):
            found += filter(budget.allows, self._climbs(shape, budget))
            if not number and self._may_capture(shape):
                found += filter(budget.allows, [self.estimator(replace(shape, captured=True))])
            # Smaller chunks and tiles only repay their cost where they save recomputing, or copies from the host.
            plans = [estimate.plan for estimate in found]
            if any(not (plan.offloaded + plan.streamed if number else plan.recomputed) for plan in plans):
                break
            if found and self.rough:
                break
        return min(found, key=lambda estimate: (_cost(estimate), estimate.host), default=None)

    @property
    def _recomputes(self) -> bool:
        return self.estimator.profiler.network.blueprint.recomputes

    def _may_capture(self, plan: Plan) -> bool:
        """Not once memory has run out, since graphs hold on to theirs."""
        return plan.kernels and not self.floor and self.estimator.profiler.network.can_capture()

    def pass_sizes(self) -> list[int]:
        workload, network = self.estimator.workload, self.estimator.profiler.network
        workload = workload if self.estimator.learning else replace(workload, new_tokens=0)  # then only prompts pass
        least, update = workload.least, sum(map(sum, workload.worst_pass(MOST_TOKENS)))
        if not network.blueprint.packed:  # rows go one at a time anyway
            return [least]
        most = max(least, min(update, MOST_CPU_TOKENS if self.estimator.card.is_cpu else MOST_TOKENS))
        sizes = {least, most, *(size for size in (LEAST_TOKENS << n for n in range(8)) if 1.2 * least < size < most)}
        return sorted({least, max(size for size in sizes if size <= max(least, 8192))} if self.rough else sizes)

    def shapes(self, tokens: int, compiled: bool) -> Iterator[Plan]:
        """Chunks and tiles, from the fastest to the smallest."""
        chunk, small, tile = (256, 64, 256) if self.estimator.card.is_cpu else (1024, 256, 1024)
        kernels = bool(self.estimator.profiler.kernels.fast())
        logprobs = self.estimator.profiler.kernels.logprobs != PLAIN
        plan = Plan(tokens, chunk, kernels=kernels, compiled=compiled)
        if not self.estimator.profiler.network.blueprint.classifier:
            yield from [replace(plan, chunk=4 * chunk)] * (logprobs and tokens > chunk)
            yield plan
            plan = replace(plan, chunk=small)
        yield plan
        if tokens > tile and self.estimator.profiler.network.blueprint.tiles:
            yield replace(plan, tile=max(tile, -(-tokens // 16)))

    def _placements(self, shape: Plan) -> Iterator[Plan]:
        for shards in [self.floor.shards] if self.floor else self.estimator.shard_counts:
            yield from self._on_the_host(replace(shape, shards=shards))

    def _on_the_host(self, shape: Plan) -> Iterator[Plan]:
        estimator, floor = self.estimator, self.floor or Plan()
        if estimator.card.is_cpu:  # its host memory is the same memory
            yield shape
            return
        states = [(False, False), (True, False), (True, True)] if estimator.learning else [(False, False)]
        tables = [False, True] if estimator.profiler.network.can_host_embeddings() and shape.shards == 1 else [False]
        rewards = [False, True][floor.host_reward :] if estimator.reward_models else [False]
        for (optimizer, gradients), table, reward in product(states, tables, rewards):
            if (
                optimizer >= floor.host_optimizer
                and gradients >= floor.host_gradients
                and table >= floor.host_embeddings
            ):
                layers: dict[str, Any] = {"recomputed": floor.streamed, "streamed": floor.streamed}
                yield replace(
                    shape,
                    host_optimizer=optimizer,
                    host_gradients=gradients,
                    host_embeddings=table,
                    host_reward=reward,
                    **layers,
                )

    def _climbs(self, shape: Plan, budget: Budget) -> Iterator[Estimate]:
        """For each placement and ladder, the first rung that fits the card."""
        ladders = [(("recomputed",),)] if self.estimator.card.is_cpu else _LADDERS
        for start in self._placements(shape):
            first = self.estimator.filled(start, budget.card, self.sequences)
            if first.needed <= budget.card:
                yield first
                if start == shape:
                    return
                continue
            for ladder in ladders if self._recomputes else ():
                rungs = range(len(ladder) * self.estimator.depth + 1)

                def estimate(rung: int, ladder: tuple[tuple[str, ...], ...] = ladder, start: Plan = start) -> Estimate:
                    return self.estimator.filled(self._rung(start, ladder, rung), budget.card, self.sequences)

                if estimate(rungs[-1]).needed <= budget.card:
                    yield estimate(bisect_left(rungs[:-1], True, key=lambda rung: estimate(rung).needed <= budget.card))

    def _rung(self, start: Plan, ladder: tuple[tuple[str, ...], ...], rung: int) -> Plan:
        depth = self.estimator.depth
        counts: dict[str, Any] = {
            name: max(getattr(start, name), min(depth, rung - number * depth))
            for number, names in enumerate(ladder)
            for name in names
        }
        return replace(start, **counts)

    def smallest(self, host: int) -> Estimate:
        """The Plan that needs least of the card within `host` bytes; or, if none is within them, least of the host."""
        depth, estimator = self.estimator.depth * self._recomputes, self.estimator
        found = []
        for shape in list(self.shapes(self.pass_sizes()[0], self.may_compile))[-2:]:
            for start in self._placements(replace(shape, sequences=1) if estimator.generation else shape):
                counts = [0] if estimator.card.is_cpu else range(start.streamed, depth + 1)
                for offloaded in {0, counts[-1]}:
                    plans = [replace(start, recomputed=depth, offloaded=offloaded, streamed=n) for n in counts]
                    most = bisect_left(plans, True, key=lambda plan: estimator(plan).host > host)
                    found += [estimator(plans[0]), estimator(plans[max(0, most - 1)])]
        return min(found, key=lambda estimate: (max(host, estimate.host), estimate.peak))

    def below(self, plan: Plan, budget: Budget) -> Estimate | None:
        """After `plan` has run out of memory: a Plan that is clearly smaller, or None at the foot of the ladder."""
        # Which phase ran out is not known, so the sequences in flight fall too, whether or not theirs is the peak.
        flying = min(plan.sequences, self.estimator.workload.answers)
        search = replace(self, floor=plan, may_compile=plan.compiled, sequences=flying * 3 // 4)
        failed, smallest = self.estimator(plan), search.smallest(budget.host)
        room = failed.needed - smallest.needed
        if room <= 0 and self.estimator.generation and plan.sequences > 1:
            return self.estimator(replace(plan, sequences=max(1, flying // 2)))
        if room <= 0:  # another phase sets the peak, but the passes may still shrink
            return (
                smallest if smallest.phases != failed.phases and smallest.plan.recomputed >= plan.recomputed else None
            )
        target = min(budget.card, failed.needed - max(room // 4, min(room // 2, 256 * MiB), 1))
        return search._fastest(replace(budget, card=target), plan.compiled) or smallest
