"""How long an update would take: its traced operators at the card's rates, and its copies over the links."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from snugtune.planner.generation import Generation
from snugtune.planner.holdings import Holdings
from snugtune.planner.profile import ELEMENTWISE, INT8_MATMUL, Part, Profile, Profiler
from snugtune.planner.workload import Workload
from snugtune.spec.cards import Card
from snugtune.spec.kernels import PLAIN
from snugtune.spec.plan import Plan

# What a trace cannot see. docs/benchmarks.md says where each figure comes from.
COMPILED_TOUCHES = 0.3  # of the bytes that an uncompiled layer's element-wise operators move
COMPILED_LAUNCHES = 0.35
LAUNCH_SECONDS, LAUNCH_FLOPS = 22e-6, 3e6  # an operator's fixed cost: for a card, and on a CPU in its own arithmetic
RATES = np.array([1.0, 1.0, 1.85, 0.45, 0.75, 1.0, 0.8])  # of each kind of operator, over the 16-bit or INT8 rate
BANDWIDTH_SHARE = 0.8  # of what the card lists
GRAPH_LAUNCHES = 0.08  # an operator's fixed cost within a CUDA graph, as a share of that outside one
PIECE_LAUNCHES = 20
EXPOSED = 0.1  # of a copy's time, which no arithmetic hides
CPU_READS = 6e9  # bytes a second. On a CPU, reading takes the cores that would compute.
WRITE_SHARE = 0.5  # A disk is taken to write at this share of the rate at which it reads.


class TracedPass(NamedTuple):
    """The worst training pass under a Plan. Each array is (layers,)."""

    profile: Profile
    kept: np.ndarray  # bytes of activations that wait for the backward pass
    peak: np.ndarray  # bytes while the layer runs
    inputs: np.ndarray  # bytes of the hidden state that goes in
    busy: np.ndarray  # seconds for which its operators keep the device busy
    launches: np.ndarray  # seconds that they take to launch
    forward: np.ndarray  # the forward pass's share of its time


class Time(NamedTuple):
    """The seconds of some work, and the parts of them in which the device waits for its link or for the disk."""

    seconds: float = 0.0
    link: float = 0.0
    disk: float = 0.0
    read: float = 0.0  # bytes, from disk
    written: float = 0.0

    def plus(self, other: "Time", times: float = 1.0) -> "Time":
        return Time(*(own + times * more for own, more in zip(self, other, strict=True)))


@dataclass(frozen=True)
class Timing:
    """Seconds for one process's `workload` on `card`. `own` is always what that process holds under the Plan."""

    profiler: Profiler
    workload: Workload
    card: Card
    disk_rate: Callable[[], float]  # bytes a second for one process. It may be measured when it is first asked for.

    def operators(self, part: Part, compiled: bool, first: int | None = None) -> tuple[float, float]:
        """How long its operators, or its `first` few, keep the device busy, and how long they take to launch."""
        card, (kind, flops, touched) = self.card, part.work[:first].T
        rate = card.flops / (1 if card.is_cpu or self.profiler.network.blueprint.dtype.itemsize == 2 else 8)
        touched = np.where((kind == ELEMENTWISE) & compiled, COMPILED_TOUCHES * touched, touched)
        rates = np.where(kind == INT8_MATMUL, card.flops * card.int8_multiple, rate)
        arithmetic = flops / (rates * RATES[kind.astype(int)])
        busy = float(np.maximum(arithmetic, touched / (BANDWIDTH_SHARE * card.bandwidth)).sum())
        each = LAUNCH_FLOPS / rate if card.is_cpu else LAUNCH_SECONDS * (COMPILED_LAUNCHES if compiled else 1.0)
        return busy, len(kind) * each

    def _overlapped(self, busy: Any, launches: Any, captured: bool = False) -> Any:
        """A card's launches run ahead of it, and each still holds it up a little."""
        if self.card.is_cpu:
            return busy + launches
        return np.maximum(busy + GRAPH_LAUNCHES * launches, launches * (not captured))

    def forward_share(self, part: Part, compiled: bool) -> float:
        forward, whole = (self._overlapped(*self.operators(part, compiled, first)) for first in (part.turn, None))
        return float(forward / whole) if whole else 1.0

    def _disk(self, read: float, written: float = 0.0) -> Time:
        """Reading and writing that nothing hides."""
        seconds = (read + written / WRITE_SHARE) / self.disk_rate() if read or written else 0.0
        return Time(seconds, 0.0, seconds, read, written)

    def _link(self, size: float) -> Time:
        """Likewise for copies. On a CPU they are within its own memory."""
        return Time(size / self.card.link, size / self.card.link * (not self.card.is_cpu))

    def update(self, plan: Plan, own: Holdings, traced: TracedPass) -> Time:
        """An update's passes, its optimizer step and the sum of its gradients, without sampling."""
        passes = self.workload.passes(plan.tokens)
        groups, fill = -(-passes // plan.together), min(1.0, self.workload.tokens / passes / traced.profile.tokens)
        one_pass = self.profiler.kernels.adamw != PLAIN
        step = (own.trained + own.moments) * (2 if self.profiler.exact else 5 if one_pass else 16) / self.card.bandwidth
        if plan.host_optimizer or plan.host_gradients:  # They go a tensor at a time, where one call would do for all.
            step += len(self.profiler.trained) * PIECE_LAUNCHES * LAUNCH_SECONDS * (1 + groups * plan.host_gradients)
        time = Time(step + own.each_update)
        time = time.plus(self._link(2 * own.moments * plan.host_optimizer + own.gradients * plan.host_gradients))
        # Every group but the first reads the gradients before it adds to them. So do their norm, and the optimizer.
        weights = own.readable[: plan.on_disk].sum() * self.profiler.network.blueprint.full
        changed, sums = weights + own.moments * plan.disk_optimizer, own.gradients * plan.disk_gradients
        time = time.plus(self._disk(changed + (groups + 1) * sums, changed + groups * sums))
        counted = 4 / 3 if self.profiler.network.balance else 1  # A forward pass first counts the routers' choices.
        each = self._group(plan, own, traced, passes / groups, fill)
        return time.plus(each, self.profiler.objective.passes_per_update * counted * groups)

    def encoding(self, plan: Plan) -> Time:
        """The vision tower's work on an update's images, as if none had been seen before."""
        card, tower = self.card, self.profiler.tower
        rate = card.flops / (1 if card.is_cpu or self.profiler.network.blueprint.dtype.itemsize == 2 else 8)
        fetched = tower.weights * plan.host_tower * self.workload.passes(plan.tokens)
        return Time(self.workload.rows * tower.flops / rate).plus(self._link(fetched))

    def _group(self, plan: Plan, own: Holdings, traced: TracedPass, passes: float, fill: float) -> Time:
        """Typical passes that go through the layers together. Each has `fill` of the traced one's tokens."""
        card, index = self.card, np.arange(len(own.layers))
        travelling = (index < plan.streamed) * own.layers + passes * (index < plan.offloaded) * traced.inputs
        copies, reads = travelling / card.link * (not card.is_cpu), (index < plan.on_disk) * own.readable
        layers = passes * self._overlapped(traced.busy * fill, traced.launches, plan.captured)
        time = Time()
        for share in (traced.forward, 1 - traced.forward) if self.profiler.network.blueprint.trainable else (1.0,):
            time = time.plus(self._fetching(layers * share, copies, reads))
        parts = self.operators(traced.profile.head, False), self.operators(traced.profile.ends, False)
        head, ends = (passes * self._overlapped(busy * fill, launches) for busy, launches in parts)
        sliced = self._head_read(plan)
        time = time.plus(self._fetching(head, sliced / card.link * (not card.is_cpu), sliced)).plus(Time(ends))
        # The traffic between shards hides behind the arithmetic too.
        time = time._replace(seconds=max(time.seconds, own.each_pass) + EXPOSED * own.each_pass)
        time = time.plus(self._link(2 * own.gradients * plan.host_gradients))
        return time.plus(Time(own.weights / card.bandwidth), passes)  # The weights are read however empty a pass is.

    def _head_read(self, plan: Plan) -> int:
        head = self.profiler.network.ends.head
        return head.nbytes if plan.disk_head and head is not None else 0

    def _fetching(self, busy: Any, copies: Any, reads: Any) -> Time:
        """For some layers: the seconds of their arithmetic and of their copies, and the bytes that they read.

        Copies and reads hide behind the arithmetic, but never wholly.
        """
        reading = reads / self.disk_rate() if np.any(reads) else 0.0 * reads
        copied = np.maximum(busy, copies) + EXPOSED * copies
        whole = np.maximum(copied, reading) + (reads / CPU_READS if self.card.is_cpu else EXPOSED * reading)
        return Time(*(float(np.sum(each)) for each in (whole, copied - busy, whole - copied, reads)))

    def sampling(self, plan: Plan, own: Holdings, generation: Generation) -> Time:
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
        copied = (own.layers[: plan.streamed].sum() + self._head_read(plan)) * (not self.card.is_cpu)
        link = max(0.0, float(copied / self.card.link - step * plan.streamed / len(own.layers)))
        read = self._disk(own.readable[: plan.on_disk].sum() + self._head_read(plan))
        disk = max(0.0, read.seconds - (step + link) * plan.on_disk / len(own.layers))
        each = Time(step + link + disk + own.forward, link, disk, read.read)
        return Time(prompts).plus(each, workload.answers / in_flight * workload.new_tokens)
