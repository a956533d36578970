"""How long an update would take: its traced operators at the card's rates, and its copies over the links."""

from dataclasses import dataclass
from math import ceil
from typing import Any, NamedTuple

import numpy as np

from snugtune.planner.generation import Generation
from snugtune.planner.holdings import Holdings
from snugtune.planner.profile import ELEMENTWISE, Part, Profile, Profiler
from snugtune.planner.workload import Workload
from snugtune.spec.cards import Card
from snugtune.spec.kernels import PLAIN
from snugtune.spec.plan import Plan

# What a trace cannot see. docs/benchmarks.md says where each figure comes from.
COMPILED_TOUCHES = 0.3  # of the bytes that an uncompiled layer's element-wise operators move
COMPILED_LAUNCHES = 0.35
LAUNCH_SECONDS, LAUNCH_FLOPS = 22e-6, 3e6  # an operator's fixed cost: for a card, and on a CPU in its own arithmetic
RATES = np.array([1.0, 1.0, 1.85, 0.45, 0.75, 1.0])  # of each kind of operator, over the card's 16-bit matmul rate
BANDWIDTH_SHARE = 0.8  # of what the card lists
GRAPH_LAUNCHES = 0.08  # an operator's fixed cost within a CUDA graph, as a share of that outside one
PIECE_LAUNCHES = 20


class TracedPass(NamedTuple):
    """The worst training pass under a Plan. Each array is (layers,)."""

    profile: Profile
    kept: np.ndarray  # bytes of activations that wait for the backward pass
    peak: np.ndarray  # bytes while the layer runs
    inputs: np.ndarray  # bytes of the hidden state that goes in
    busy: np.ndarray  # seconds for which its operators keep the device busy
    launches: np.ndarray  # seconds that they take to launch


@dataclass(frozen=True)
class Timing:
    """Seconds for one process's `workload` on `card`. `own` is always what that process holds under the Plan."""

    profiler: Profiler
    workload: Workload
    card: Card

    def operators(self, part: Part, compiled: bool) -> tuple[float, float]:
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

    def update(self, plan: Plan, own: Holdings, traced: TracedPass) -> float:
        """An update's passes, its optimizer step and the sum of its gradients, without sampling."""
        passes = min(self.workload.answers, ceil(self.workload.tokens / max(plan.tokens, 1) - 1e-9))
        each = self._pass(plan, own, traced, fill=min(1.0, self.workload.tokens / passes / traced.profile.tokens))
        one_pass = self.profiler.kernels.adamw != PLAIN
        step = (own.trained + own.moments) * (2 if self.profiler.exact else 5 if one_pass else 16) / self.card.bandwidth
        if plan.host_optimizer or plan.host_gradients:  # They go a tensor at a time, where one call would do for all.
            step += len(self.profiler.trained) * PIECE_LAUNCHES * LAUNCH_SECONDS * (1 + passes * plan.host_gradients)
        copies = (2 * own.moments * plan.host_optimizer + own.gradients * plan.host_gradients) / self.card.link
        counted = 4 / 3 if self.profiler.network.balance else 1  # A forward pass first counts the routers' choices.
        return self.profiler.objective.passes_per_update * counted * passes * each + step + copies + own.each_update

    def _pass(self, plan: Plan, own: Holdings, traced: TracedPass, fill: float) -> float:
        """A typical pass, which has `fill` of the tokens of the one that was traced."""
        card, index = self.card, np.arange(len(own.layers))
        travelling = (index < plan.streamed) * own.layers + (index < plan.offloaded) * traced.inputs
        copies = travelling * (1 + self.profiler.network.blueprint.trainable) / card.link
        layers = self._overlapped(traced.busy * fill, traced.launches, plan.captured)
        ends = self.operators(traced.profile.head, False), self.operators(traced.profile.ends, False)
        # A layer's copies hide behind its arithmetic, but never wholly, and so does the traffic between shards.
        seconds = float(np.maximum(layers, copies).sum() + 0.1 * copies.sum())
        seconds += float(sum(self._overlapped(busy * fill, launches) for busy, launches in ends))
        seconds = max(seconds, own.each_pass) + 0.1 * own.each_pass
        seconds += 2 * own.gradients * plan.host_gradients / card.link
        return seconds + own.weights / card.bandwidth  # The weights are read however empty the pass is.

    def sampling(self, plan: Plan, own: Holdings, generation: Generation) -> float:
        """Prefilling an update's prompts, and decoding every answer to its full length."""
        workload, prefill = self.workload, generation.prefill(plan.tokens, plan.tile)
        distinct = {id(part): part for part in prefill.layers}
        seconds = {key: self._overlapped(*self.operators(part, plan.compiled)) for key, part in distinct.items()}
        layers = sum(seconds[id(part)] for part in prefill.layers)
        prompts = layers * workload.rows * workload.mean_tokens / prefill.tokens
        in_flight = min(plan.sequences, generation.most, workload.answers)
        graph = generation.packed and self.profiler.network.graph_policy.allows_decoding(plan)
        busy, launches = self.operators(generation.work(in_flight), plan.compiled)
        step = busy + launches * (GRAPH_LAUNCHES if graph else 1.0)
        # Copies hide only behind the streamed layers' own arithmetic.
        waiting = own.layers[: plan.streamed].sum() / self.card.link - step * plan.streamed / len(own.layers)
        step += max(0.0, float(waiting)) + own.forward
        return prompts + workload.answers / in_flight * workload.new_tokens * step
