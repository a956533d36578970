"""What a Plan would take on a card, in memory and in time, put together from traced layers."""

from bisect import bisect_left
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from snugtune.model.graph_policy import filled_size
from snugtune.model.loading import READERS
from snugtune.ops.group import ALONE, Group
from snugtune.planner.generation import Generation
from snugtune.planner.holdings import Holdings, holdings, pinned_size, shard_counts
from snugtune.planner.profile import Profile, Profiler
from snugtune.planner.timing import Timing, TracedPass
from snugtune.planner.workload import Workload
from snugtune.rollout.reward_model import reward_plan
from snugtune.spec.cards import Card
from snugtune.spec.kernels import PLAIN
from snugtune.spec.plan import Plan
from snugtune.spec.sizes import GiB, MiB
from snugtune.storage.tensor_files import SLICE

# What a trace cannot see. docs/benchmarks.md says where each figure comes from.
COMPILED_KEEPS = 0.72  # of the activations that an uncompiled layer keeps
CARD_WORKSPACE, CARD_SLACK = 128 * MiB, 0.05  # cuBLAS and kernels; the allocator's gaps, as a share of activations
CPU_WORKSPACE, CPU_SLACK = 40 * MiB, 0.08
CPU_STRAY = 1.06
HOST_PROCESS = 2 * GiB  # Python, torch and CUDA's libraries beside a card
HOST_SHARED = GiB  # of that, the libraries' code, which a machine's processes share
COMPILE_SECONDS = 45
GRAPHS = 256 * MiB  # what the driver keeps for captured passes


@dataclass(frozen=True)
class Estimate:
    """What one Plan would take. Sizes are bytes, on one card unless they are the host's."""

    plan: Plan
    phases: dict[str, int]  # the peak of each: load, train, generate and so on
    parts: dict[str, int]  # at the peak
    host: int  # for all the processes of one machine
    seconds: float  # an update
    on_cpu: bool = False
    gaps: int = 0  # the allowance, within the training phase, for the allocator's gaps
    burst: int = 0  # the most that one layer, the head or the ends take while they run

    @property
    def peak(self) -> int:
        return max(self.phases.values())

    @property
    def needed(self) -> int:
        """A CPU's heap may fragment within one layer, and no error stops it there, so its budget keeps a margin."""
        return self.peak + self.on_cpu * self.parts["working space"] // 2

    def between_layers(self, budget: int) -> int:
        """What a CPU process may hold where little is in flight.

        Memory that is given back must be faulted in again, so a roomy budget lets the heap stray a little.
        """
        burst = max(self.burst, self.parts["working space"])
        return min(int(CPU_STRAY * self.peak) - burst, budget - 2 * burst - CPU_WORKSPACE)


class Estimator:
    """Called with a Plan, it gives the Estimate for one job on one card. Traces are kept between calls."""

    def __init__(
        self,
        profiler: Profiler,
        workload: Workload,
        card: Card,
        reward_models: "tuple[Estimator, ...]" = (),
        group: Group = ALONE,
        correction: int = 0,
    ) -> None:
        """`workload` is one process's. `reward_models` estimate the runs that serve as rewards.

        `correction` is how many bytes more than predicted a training pass was seen to take.
        """
        self.profiler, self.workload, self.card, self.group = profiler, workload, card, group
        self.reward_models, self.correction, self.timing = reward_models, correction, Timing(profiler, workload, card)
        self.generation = Generation(profiler, workload) if workload.new_tokens else None
        self.learning = profiler.network.blueprint.trainable
        self.depth = len(profiler.layers)
        self.holdings = cache(partial(holdings, profiler, card, group))
        self.whole = self.holdings(1)
        self.shard_counts = shard_counts(profiler, group)
        self.embedding = sum(tensor.nbytes for tensor in profiler.network.table_tensors())
        self._slice = min(SLICE, max(tensor.numel() for tensor in profiler.tensors))
        self._slack = CPU_SLACK if card.is_cpu else CARD_SLACK
        # Such a job keeps a copy of the weights that it trains, as its reference model.
        self._remembers = self.learning and profiler.objective.remembers_start(workload.streaming)
        self._layers, self._worst_pass = cache(self._layer_table), cache(workload.worst_pass)

    def _profile(self, plan: Plan, recomputed: bool, learning: bool = True) -> Profile:
        if self.generation and not self.learning:
            return self.generation.prefill(plan.tokens, plan.tile)
        traced = replace(plan, tokens=0, recomputed=self.depth * recomputed)
        return self.profiler.profile(self._worst_pass(plan.tokens), traced, learning and self.learning)

    def _layer_table(self, plan: Plan, recomputed: bool) -> np.ndarray:
        """(5, layers): the arrays of a TracedPass, with every layer recomputed or with none."""
        layers = self._profile(plan, recomputed).layers
        seconds = {key: self.timing.operators(part, plan.compiled) for key, part in {id(p): p for p in layers}.items()}
        share = COMPILED_KEEPS if plan.compiled and not recomputed else 1.0
        return np.array([(share * part.kept, part.peak, part.input, *seconds[id(part)]) for part in layers]).T

    def _traced(self, plan: Plan) -> TracedPass:
        """Each layer's figures come from one of two traces: with activation checkpointing, or without."""
        shape = self._shape(plan)
        modes = {mode: self._layers(shape, mode) for mode in {plan.recomputed > 0, plan.recomputed == self.depth}}
        table = np.where(np.arange(self.depth) < plan.recomputed, modes.get(True, 0), modes.get(False, 0))
        return TracedPass(self._profile(shape, plan.recomputed == self.depth), *table)

    def _shape(self, plan: Plan) -> Plan:
        """Only the settings that change a trace, so that Plans which differ in the others share it."""
        masked = plan.captured and self.profiler.kernels.attention == PLAIN  # Graphs then attend in their own way.
        return Plan(plan.tokens, plan.chunk, tile=plan.tile, kernels=masked, compiled=plan.compiled, captured=masked)

    def __call__(self, plan: Plan, *, every_phase: bool = False) -> Estimate:
        """Without `every_phase`, evaluation is not traced: it is the training pass with nothing kept."""
        own, traced = self.holdings(plan.shards), self._traced(plan)
        rewards = [each(reward_plan(plan, each.profiler.network)) for each in self.reward_models]
        activations, working, burst = self._pass_bytes(plan, own, traced)
        gaps = int(self._slack * (activations + working))
        in_pass = {"activations": activations, "working space": max(0, working + min(0, self.correction))}
        phases, parts = self._card_bytes(plan, own, rewards, in_pass, gaps + max(0, self.correction), every_phase)
        host = max(phases.values()) if self.card.is_cpu else self._host_bytes(plan, own, traced, rewards)
        host += (self.group.per_machine - 1) * (host - HOST_SHARED * (not self.card.is_cpu))
        seconds = self._seconds(plan, own, traced, rewards)
        return Estimate(plan, phases, parts, host, seconds, self.card.is_cpu, gaps, burst)

    def _pass_bytes(self, plan: Plan, own: Holdings, traced: TracedPass) -> tuple[int, int, int]:
        """A pass's activations and working space at its peak, and the most that any one part takes as it runs."""
        profile, index = traced.profile, np.arange(self.depth)
        offloaded, streamed = index < plan.offloaded, index < plan.streamed
        # Only a layer's input leaves the card. Keys and values that it shares with later layers stay.
        kept = np.where(offloaded, np.maximum(0, traced.kept - traced.inputs), traced.kept)
        # A copy in flight holds the next layer's weights or input beside this one's.
        peak = traced.peak + offloaded * traced.inputs + streamed * min(2, plan.streamed) * own.layers + own.in_layer
        before = np.cumsum(kept) - kept
        deepest = int((before + peak).argmax())
        head, ends = profile.head.peak + own.in_head, profile.ends.peak + own.in_ends
        activations, working = max((before[deepest], peak[deepest]), (kept.sum(), head), (0, ends), key=sum)
        if plan.captured:  # The graphs' memory is theirs alone, and is laid out for packs that are filled up.
            filled = filled_size(max(plan.tokens, profile.tokens)) / profile.tokens
            activations = filled * before[deepest]
            working = filled * (peak[deepest] + traced.inputs[0]) + max(head, peak[0])
        return int(activations), int(working), int(max(peak.max(), head, ends))

    def _resident_bytes(self, plan: Plan, own: Holdings, rewards: list[Estimate]) -> dict[str, int]:
        """What stays on the card through every phase."""
        return {
            "weights": own.weights - self._hosted(plan, own) + self.card.is_cpu * self._remembers * own.replaced,
            "gradients": own.gradients * (not plan.host_gradients),
            "optimizer": own.moments * (not plan.host_optimizer),
        } | ({"reward model": sum(each.parts["weights"] for each in rewards)} if rewards else {})

    def _card_bytes(
        self, plan: Plan, own: Holdings, rewards: list[Estimate], in_pass: dict[str, int], spare: int, every_phase: bool
    ) -> tuple[dict[str, int], dict[str, int]]:
        """Each phase's peak, and the parts of the highest. Training needs `spare` bytes beyond those `in_pass`."""
        card, held = self.card, self._resident_bytes(plan, own, rewards)
        base = card.context + (CPU_WORKSPACE if card.is_cpu else CARD_WORKSPACE) + plan.captured * GRAPHS
        resting, parts = base + sum(held.values()), held | in_pass | {"overhead": base + spare}
        in_flight = min(2, plan.streamed) * int(own.layers.max()) + max(own.in_head, own.in_layer)
        phases = {
            "load": base + held["weights"] + (32 if card.is_cpu else 16 * READERS) * self._slice,
            "train" if self.learning else "run": sum(parts.values()),
        }
        if self.learning:
            phases |= {"optimizer step": resting + self.profiler.optimizer_peak, "save": resting + 4 * self._slice}
        if rewards:  # They score one after another.
            phases["score"] = resting + max(each.peak - each.parts["weights"] for each in rewards) - base
        if self.generation:
            kv_cache, working = self._sampling_bytes(plan)
            phases["generate"] = resting + kv_cache + working + in_flight
            if phases["generate"] >= max(phases.values()):
                parts = held | {"activations": 0, "key/value cache": kv_cache, "working space": 0, "overhead": base}
        if self.learning and every_phase:
            forward = self._profile(self._shape(plan), False, learning=False)
            phases["evaluate"] = resting + max(forward.head.peak, in_flight + max(p.peak for p in forward.layers))
        parts["working space"] += max(phases.values()) - sum(parts.values())
        return phases, parts

    def _hosted(self, plan: Plan, own: Holdings) -> int:
        """The bytes of weights that live in host memory."""
        return int(own.layers[: plan.streamed].sum()) + plan.host_embeddings * self.embedding

    def _host_bytes(self, plan: Plan, own: Holdings, traced: TracedPass, rewards: list[Estimate]) -> int:
        """What one process holds in host memory beside a card."""
        inputs = traced.inputs[: plan.offloaded] * max(1, plan.tokens / traced.profile.tokens)
        pinned = sum(map(pinned_size, inputs)) + int(own.pinning[: plan.streamed].sum())
        state = own.gradients * plan.host_gradients + own.moments * plan.host_optimizer
        others = self._remembers * own.replaced + sum(each.host - HOST_PROCESS for each in rewards)
        return HOST_PROCESS + self._hosted(plan, own) + pinned + state + others

    def _seconds(self, plan: Plan, own: Holdings, traced: TracedPass, rewards: list[Estimate]) -> float:
        """An update's training, scoring and sampling."""
        seconds = self.timing.update(plan, own, traced) if self.learning or not self.generation else 0.0
        for each in rewards:
            seconds += each.seconds
        repeats = self.group.size if plan.shards > 1 else 1  # A sharded model samples all prompts in every process.
        return seconds + (repeats * self.timing.sampling(plan, own, self.generation) if self.generation else 0.0)

    def correction_for(self, plan: Plan, needed: int, held: int) -> int:
        """From what the hard pass of `plan` really `needed` and `held` at most. No reward model was loaded by then.

        One pass does not fragment memory as many do, so the allowances are never corrected away.
        """
        estimate = self(plan)
        over = max(held, needed + estimate.gaps) - (estimate.phases["train"] - estimate.parts.get("reward model", 0))
        return self.correction + (over if over > 0 else min(0, over + CARD_WORKSPACE + plan.captured * GRAPHS))

    def _sampling_bytes(self, plan: Plan) -> tuple[int, int]:
        """The KV cache, and what the passes need beside it."""
        assert self.generation
        return self.generation.cache_bytes(plan.sequences), int((1 + self._slack) * self.generation.working(plan))

    def filled(self, plan: Plan, memory: int, most: int) -> Estimate:
        """`plan` with as many sequences in flight as `memory` holds: at least one, and up to `most`."""
        if not self.generation:
            return self(plan)
        one = replace(plan, sequences=1)
        least = self(one)
        room = memory - (least.needed - least.peak) - least.phases["generate"] + sum(self._sampling_bytes(one))
        more = range(2, min(most, self.generation.most) + 1)
        fitting = bisect_left(more, True, key=lambda n: sum(self._sampling_bytes(replace(plan, sequences=n))) > room)
        return self(replace(plan, sequences=1 + fitting))

    def run_seconds(self, estimate: Estimate) -> float:
        """A run of unknown length is taken to be long."""
        return estimate.seconds * (self.workload.updates or 10_000) + COMPILE_SECONDS * estimate.plan.compiled
