"""What a Plan would take on a card, in memory and in time, put together from traced layers."""

from bisect import bisect_left
from dataclasses import dataclass, replace
from functools import cache, partial
from math import ceil
from typing import Any

import numpy as np

from snugtune.model.graph_policy import filled_size
from snugtune.model.loading import READERS
from snugtune.ops.group import ALONE, Group
from snugtune.planner.generation import Generation
from snugtune.planner.holdings import holdings, pinned_size, shard_counts
from snugtune.planner.profile import ELEMENTWISE, Part, Profile, Profiler
from snugtune.planner.workload import Workload
from snugtune.rollout.reward_model import judge_plan
from snugtune.spec.cards import Card
from snugtune.spec.kernels import PLAIN
from snugtune.spec.plan import Plan
from snugtune.spec.sizes import GiB, MiB
from snugtune.storage.tensor_files import SLICE

# What a trace cannot see. docs/memory.md says where each figure comes from.
COMPILED_KEEPS = 0.72  # of the activations that an uncompiled layer keeps
COMPILED_TOUCHES = 0.3  # of the bytes that its element-wise operators move
COMPILED_LAUNCHES = 0.35
CARD_WORKSPACE, CARD_SLACK = 128 * MiB, 0.05  # cuBLAS and kernels; the allocator's gaps, as a share of activations
CPU_WORKSPACE, CPU_SLACK = 40 * MiB, 0.08
CPU_STRAY = 1.06
HOST_PROCESS = 2 * GiB  # Python, torch and CUDA's libraries beside a card
HOST_SHARED = GiB  # of that, the libraries' code, which a machine's processes share
LAUNCH_SECONDS, LAUNCH_FLOPS = 22e-6, 3e6  # an operator's fixed cost: for a card, and on a CPU in its own arithmetic
RATES = np.array([1.0, 1.0, 1.85, 0.45, 0.75, 1.0])  # of each kind of operator, over the card's 16-bit matrix rate
BANDWIDTH_SHARE = 0.8  # of what the card lists
COMPILE_SECONDS = 45
GRAPHS = 256 * MiB  # what the driver keeps for captured passes
GRAPH_LAUNCHES = 0.08  # an operator's fixed cost within a CUDA graph, as a share of that outside one
PIECE_LAUNCHES = 20


@dataclass(frozen=True)
class Estimate:
    plan: Plan
    phases: dict[str, int]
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
    def __init__(
        self,
        profiler: Profiler,
        workload: Workload,
        card: Card,
        judges: "tuple[Estimator, ...]" = (),
        group: Group = ALONE,
        correction: int = 0,
    ) -> None:
        """`workload` is one process's. `judges` estimate the runs that serve as rewards.

        `correction` is how many bytes more than predicted a training pass was seen to take.
        """
        self.correction = correction
        self.profiler, self.workload, self.card, self.judges, self.group = profiler, workload, card, judges, group
        self.generation = Generation(profiler, workload) if workload.new_tokens else None
        self.learning = profiler.network.blueprint.trainable
        self.depth = len(profiler.layers)
        self.holdings = cache(partial(holdings, profiler, card, group))
        self.whole = self.holdings(1)
        self.shard_counts = shard_counts(profiler, group)
        self.embedding = sum(weight.nbytes for weight in profiler.network.embedding.parameters())
        self._slice = min(SLICE, max(tensor.numel() for tensor in profiler.tensors))
        self._remembers = self.learning and profiler.objective.remembers_start(workload.streaming)
        self._layers, self._worst_pass = cache(self._layer_table), cache(workload.worst_pass)

    def _profile(self, plan: Plan, recomputed: bool, learning: bool = True) -> Profile:
        if self.generation and not self.learning:
            return self.generation.prefill(plan.tokens, plan.tile)
        traced = replace(plan, tokens=0, recomputed=self.depth * recomputed)
        return self.profiler.profile(self._worst_pass(plan.tokens), traced, learning and self.learning)

    def _layer_table(self, plan: Plan, recomputed: bool) -> np.ndarray:
        """Rows of kept bytes, peak bytes, input bytes, and the two of `_seconds`; a column a layer."""
        layers = self._profile(plan, recomputed).layers
        seconds = {id(part): self._seconds(part, plan.compiled) for part in {id(p): p for p in layers}.values()}
        share = COMPILED_KEEPS if plan.compiled and not recomputed else 1.0
        return np.array([(share * part.kept, part.peak, part.input, *seconds[id(part)]) for part in layers]).T

    def _seconds(self, part: Part, compiled: bool) -> tuple[float, float]:
        """How long its operators keep the device busy, and how long they take to launch."""
        card, (kind, flops, touched) = self.card, part.work.T
        rate = card.flops / (1 if card.is_cpu or self.profiler.network.blueprint.dtype.itemsize == 2 else 8)
        touched = np.where((kind == ELEMENTWISE) & compiled, COMPILED_TOUCHES * touched, touched)
        arithmetic = flops / (rate * RATES[kind.astype(int)])
        busy = float(np.maximum(arithmetic, touched / (BANDWIDTH_SHARE * card.bandwidth)).sum())
        each = LAUNCH_FLOPS / rate if card.is_cpu else LAUNCH_SECONDS * (COMPILED_LAUNCHES if compiled else 1.0)
        return busy, len(kind) * each

    def _overlapped(self, busy: Any, launches: Any, captured: bool = False) -> Any:
        """A card's launches run ahead of it, and each still holds it up a little."""
        if self.card.is_cpu:
            return busy + launches
        return np.maximum(busy + GRAPH_LAUNCHES * launches, launches * (not captured))

    def __call__(self, plan: Plan, *, every_phase: bool = False) -> Estimate:
        """Without `every_phase`, evaluation is not traced: it is the training pass with nothing kept."""
        card, index, own = self.card, np.arange(self.depth), self.holdings(plan.shards)
        reference = self._remembers * own.replaced
        masked = plan.captured and self.profiler.kernels.attention == PLAIN  # then graphs attend in a way of their own
        shape = Plan(plan.tokens, plan.chunk, tile=plan.tile, kernels=masked, compiled=plan.compiled, captured=masked)
        modes = {mode: self._layers(shape, mode) for mode in {plan.recomputed > 0, plan.recomputed == self.depth}}
        kept, peak, inputs, *seconds = np.where(index < plan.recomputed, modes.get(True, 0), modes.get(False, 0))
        profile = self._profile(shape, plan.recomputed == self.depth)
        offloaded, streamed = index < plan.offloaded, index < plan.streamed
        kept = np.where(offloaded, 0, kept)
        # A copy in flight holds the next layer's weights or input beside this one's.
        peak = peak + offloaded * inputs + streamed * min(2, plan.streamed) * own.layers + own.in_layer
        before = np.cumsum(kept) - kept
        deepest = int((before + peak).argmax())
        head, ends = profile.head.peak + own.in_head, profile.ends.peak + own.in_ends
        candidates = (before[deepest], peak[deepest]), (kept.sum(), head), (0, ends)
        activations, working = map(int, max(candidates, key=sum))
        if plan.captured:  # the graphs' memory is theirs alone, and is laid out for packs that are filled up
            filled = filled_size(max(plan.tokens, profile.tokens)) / profile.tokens
            activations, working = (
                int(filled * before[deepest]),
                int(filled * (peak[deepest] + inputs[0]) + max(head, peak[0])),
            )

        hosted = int(own.layers[streamed].sum()) + plan.host_embeddings * self.embedding
        workspace, slack = (CPU_WORKSPACE, CPU_SLACK) if card.is_cpu else (CARD_WORKSPACE, CARD_SLACK)
        base = card.context + workspace + plan.captured * GRAPHS
        held = {
            "weights": own.weights - hosted + card.is_cpu * reference,
            "gradients": own.gradients * (not plan.host_gradients),
            "optimizer": own.moments * (not plan.host_optimizer),
        }
        judged = [judge(judge_plan(plan, judge.profiler.network)) for judge in self.judges]
        if judged:
            held["reward model"] = sum(each.parts["weights"] for each in judged)
        resting = base + sum(held.values())
        gaps = int(slack * (activations + working))
        overhead = base + gaps + max(0, self.correction)
        working = max(0, working + min(0, self.correction))
        parts = held | {"activations": activations, "working space": working, "overhead": overhead}
        phases = {
            "load": base + held["weights"] + (32 if card.is_cpu else 16 * READERS) * self._slice,
            "train" if self.learning else "run": sum(parts.values()),
        }
        if self.learning:
            phases |= {"optimizer step": resting + self.profiler.optimizer_peak, "save": resting + 4 * self._slice}
        in_flight = min(2, plan.streamed) * int(own.layers.max()) + max(own.in_head, own.in_layer)
        if judged:  # They score one after another.
            phases["score"] = resting + max(each.peak - each.parts["weights"] for each in judged) - base
        if self.generation:
            cached, working = self._sampling_bytes(plan)
            phases["generate"] = resting + cached + working + in_flight
            if phases["generate"] >= max(phases.values()):
                parts = held | {"activations": 0, "key/value cache": cached, "working space": 0, "overhead": base}
        if self.learning and every_phase:
            forward = self._profile(shape, False, learning=False)
            phases["evaluate"] = resting + max(forward.head.peak, in_flight + max(p.peak for p in forward.layers))
        parts["working space"] += max(phases.values()) - sum(parts.values())

        parked = sum(map(pinned_size, inputs[offloaded] * max(1, plan.tokens / profile.tokens)))
        parked += int(own.pinning[streamed].sum())
        state = own.gradients * plan.host_gradients + own.moments * plan.host_optimizer
        host = max(phases.values()) if card.is_cpu else HOST_PROCESS + hosted + parked + state + reference
        copies = (streamed * own.layers + offloaded * inputs) * (1 + self.learning) / card.link
        total = self._update_seconds(plan, profile, seconds, copies) if self.learning or not self.generation else 0.0
        for each in judged:
            host, total = host + (not card.is_cpu) * (each.host - HOST_PROCESS), total + each.seconds
        host += (self.group.per_machine - 1) * (host - HOST_SHARED * (not card.is_cpu))
        return Estimate(
            plan,
            phases,
            parts,
            host,
            total + self._sampling_seconds(plan),
            card.is_cpu,
            gaps,
            int(max(peak.max(), head, ends)),
        )

    def correction_for(self, plan: Plan, needed: int, held: int) -> int:
        """From what the hard pass of `plan` really `needed` and `held` at most. No reward model was loaded by then.

        One pass does not fragment memory as many do, so the allowances are never corrected away.
        """
        estimate = self(plan)
        over = max(held, needed + estimate.gaps) - (estimate.phases["train"] - estimate.parts.get("reward model", 0))
        return self.correction + (over if over > 0 else min(0, over + CARD_WORKSPACE + plan.captured * GRAPHS))

    def _sampling_bytes(self, plan: Plan) -> tuple[int, int]:
        """The cache, and what the passes need beside it."""
        assert self.generation
        slack = CPU_SLACK if self.card.is_cpu else CARD_SLACK
        return self.generation.cache_bytes(plan.sequences), int((1 + slack) * self.generation.working(plan))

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

    def _sampling_seconds(self, plan: Plan) -> float:
        generation, workload = self.generation, self.workload
        if not generation:
            return 0.0
        flying = min(plan.sequences, generation.most, workload.answers)
        graph = generation.packed and self.profiler.network.graph_policy.allows_decoding(plan)
        busy, launches = self._seconds(generation.work(flying), plan.compiled)
        step = busy + launches * (GRAPH_LAUNCHES if graph else 1.0)
        prefill = generation.prefill(plan.tokens, plan.tile)
        distinct = {id(part): part for part in prefill.layers}
        seconds = {key: self._overlapped(*self._seconds(part, plan.compiled)) for key, part in distinct.items()}
        prompts = (
            sum(seconds[id(part)] for part in prefill.layers) * workload.rows * workload.mean_tokens / prefill.tokens
        )
        # Copies hide only behind the streamed layers' own arithmetic.
        own = self.holdings(plan.shards)
        waiting = own.layers[: plan.streamed].sum() / self.card.link - step * plan.streamed / self.depth
        step += max(0.0, float(waiting)) + own.forward
        everyones = self.group.size if plan.shards > 1 else 1  # a sharded model samples all prompts in every process
        return everyones * (prompts + workload.answers / flying * workload.new_tokens * step)

    def _update_seconds(self, plan: Plan, profile: Profile, seconds: list[np.ndarray], copies: np.ndarray) -> float:
        card, workload, own = self.card, self.workload, self.holdings(plan.shards)
        tokens = workload.tokens
        passes = min(workload.answers, ceil(tokens / max(plan.tokens, 1) - 1e-9))
        fill = min(1.0, tokens / passes / profile.tokens)  # of the worst pass, in a typical one
        ends = self._seconds(profile.head, False), self._seconds(profile.ends, False)
        layers = self._overlapped(seconds[0] * fill, seconds[1], plan.captured)
        # A layer's copies hide behind its arithmetic, but never wholly.
        each = float(np.maximum(layers, copies).sum() + 0.1 * copies.sum())
        each += float(sum(self._overlapped(busy * fill, launches) for busy, launches in ends))
        each = max(each, own.each_pass) + 0.1 * own.each_pass  # and so does the traffic between shards
        each += 2 * own.gradients * plan.host_gradients / card.link
        each += own.weights / card.bandwidth  # read however empty the pass is
        one_pass = self.profiler.kernels.adamw != PLAIN
        step = (own.trained + own.moments) * (2 if self.profiler.exact else 5 if one_pass else 16) / card.bandwidth
        travelling = 2 * own.moments * plan.host_optimizer + own.gradients * plan.host_gradients
        if plan.host_optimizer or plan.host_gradients:  # a tensor at a time, where one call would do for all
            step += len(self.profiler.trained) * PIECE_LAUNCHES * LAUNCH_SECONDS * (1 + passes * plan.host_gradients)
        return (
            self.profiler.objective.passes_per_update * passes * each + step + travelling / card.link + own.each_update
        )

    def run_seconds(self, estimate: Estimate) -> float:
        """A run of unknown length is taken to be long."""
        return estimate.seconds * (self.workload.updates or 10_000) + COMPILE_SECONDS * estimate.plan.compiled
