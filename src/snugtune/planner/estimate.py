"""What a Plan would take on a card, in memory and in time, put together from traced layers."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial

import numpy as np

from snugtune.engine.gradients import PIECE
from snugtune.model.graph_policy import filled_size
from snugtune.model.loading import READERS
from snugtune.model.streaming import BUFFERS
from snugtune.model.tower import PREPARED_AT_ONCE
from snugtune.ops import onednn
from snugtune.ops.group import ALONE, Group
from snugtune.planner.generation import Generation
from snugtune.planner.holdings import Holdings, holdings, shard_counts
from snugtune.planner.profile import Profile, Profiler
from snugtune.planner.timing import Time, Timing, TracedPass
from snugtune.planner.workload import Workload
from snugtune.rollout.reward_model import reward_plan
from snugtune.spec.cards import Card
from snugtune.spec.kernels import PLAIN
from snugtune.spec.plan import Plan
from snugtune.spec.sizes import GiB, MiB
from snugtune.storage.disk_speed import NVME
from snugtune.storage.tensor_files import SLICE

# What a trace cannot see. docs/benchmarks.md says where each figure comes from.
COMPILED_KEEPS = 0.72  # of the activations that an uncompiled layer keeps
CARD_WORKSPACE, CARD_SLACK = 128 * MiB, 0.05  # cuBLAS and kernels; the allocator's gaps, as a share of activations
CPU_WORKSPACE, CPU_SLACK = 40 * MiB, 0.08
CPU_STRAY = 1.06
CPU_8BIT = 4.5  # float32 copies of a piece that bitsandbytes' step makes on a CPU
CPU_MARGIN, CPU_KERNELS = 16 * MiB, 64 * MiB  # The second also has room for oneDNN's kernels of ragged passes.
HOST_PROCESS = 2 * GiB  # Python, torch and CUDA's libraries beside a card
HOST_SHARED = GiB  # of that, the libraries' code, which a machine's processes share
COMPILE_SECONDS = 45
PAGE_CACHE = 4 * GiB  # So much of a model is taken to stay in the system's cache from one read to the next.
MOST_EVALUATED = 64  # passes that go together in an evaluation
GRAPHS = 256 * MiB  # what the driver keeps for captured passes


@dataclass(frozen=True)
class Estimate:
    """What one Plan would take. Sizes are bytes, on one card unless they are the host's."""

    plan: Plan
    phases: dict[str, int]  # the peak of each: load, train, generate and so on
    parts: dict[str, int]  # at the peak
    host: int  # for all the processes of one machine
    time: Time  # of an update
    least_margin: int = 0  # that a budget must leave; only a CPU has one
    gaps: int = 0  # the allowance, within the training phase, for the allocator's gaps
    burst: int = 0  # the most that one layer, the head or the ends take while they run
    disk: int = 0  # what one machine writes to the cache: quantised weights, and trained ones with their state
    sweeps: int = 1  # groups of passes in an update, if each reads from disk more than the page cache would keep

    @property
    def seconds(self) -> float:
        return self.time.seconds

    @property
    def peak(self) -> int:
        return max(self.phases.values())

    @property
    def needed(self) -> int:
        """A CPU's heap may fragment within one layer, and no error stops it there, so its budget keeps a margin."""
        return self.peak + (self.least_margin and max(self.least_margin, self.parts["working space"] // 2))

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
        disk_rate: Callable[[], float] = lambda: NVME,
    ) -> None:
        """`workload` is one process's. `reward_models` estimate the runs that serve as rewards.

        `correction` is how many bytes more than predicted a training pass was seen to take.
        """
        self.profiler, self.workload, self.card, self.group = profiler, workload, card, group
        self.reward_models, self.correction = reward_models, correction
        self.timing = Timing(profiler, workload, card, lambda: disk_rate() / group.per_machine)
        self.generation = Generation(profiler, workload) if workload.new_tokens else None
        self.learning = profiler.network.blueprint.trainable
        self.depth = len(profiler.layers)
        self.holdings = cache(partial(holdings, profiler, card, group))
        self.whole = self.holdings(1)
        self.shard_counts = shard_counts(profiler, group)
        self._ends = cache(self._ends_away)
        self._slice = min(SLICE, max(tensor.numel() for tensor in profiler.tensors))
        self._piece = 4 * min(PIECE, max((weight.numel() for weight in profiler.trained.values()), default=0))
        uses_onednn = profiler.network.blueprint.dtype.itemsize == 2 or onednn.beats_mkl()
        self._margin = card.is_cpu * (CPU_KERNELS if uses_onednn else CPU_MARGIN)
        self._slack = CPU_SLACK if card.is_cpu else CARD_SLACK
        # Such a job keeps a copy of the weights that it trains, as its reference model.
        self._remembers = self.learning and profiler.objective.remembers_start(workload.streaming)
        self._traced, self.sized = cache(self._mixed), cache(self._sized)
        self._layers, self._worst_pass = cache(self._layer_table), cache(workload.worst_pass)

    def _profile(self, plan: Plan, recomputed: bool, learning: bool = True) -> Profile:
        if self.generation and not self.learning:
            return self.generation.prefill(plan.tokens, plan.tile)
        traced = replace(plan, tokens=0, recomputed=self.depth * recomputed)
        return self.profiler.profile(self._worst_pass(plan.tokens), traced, learning and self.learning)

    def _layer_table(self, plan: Plan, recomputed: bool) -> np.ndarray:
        """(6, layers): the arrays of a TracedPass, with every layer recomputed or with none."""
        layers = self._profile(plan, recomputed).layers
        seconds = {
            key: (*self.timing.operators(part, plan.compiled), self.timing.forward_share(part, plan.compiled))
            for key, part in {id(part): part for part in layers}.items()
        }
        share = COMPILED_KEEPS if plan.compiled and not recomputed else 1.0
        return np.array([(share * part.kept, part.peak, part.input, *seconds[id(part)]) for part in layers]).T

    def _mixed(self, shape: Plan, recomputed: int) -> TracedPass:
        """Each layer's figures come from one of two traces: with activation checkpointing, or without."""
        modes = {mode: self._layers(shape, mode) for mode in {recomputed > 0, recomputed == self.depth}}
        table = np.where(np.arange(self.depth) < recomputed, modes.get(True, 0), modes.get(False, 0))
        return TracedPass(self._profile(shape, recomputed == self.depth), *table)

    def _shape(self, plan: Plan) -> Plan:
        """Only the settings that change a trace, so that Plans which differ in the others share it."""
        masked = plan.captured and self.profiler.kernels.attention == PLAIN  # Graphs then attend in their own way.
        return Plan(plan.tokens, plan.chunk, tile=plan.tile, kernels=masked, compiled=plan.compiled, captured=masked)

    def __call__(self, plan: Plan, *, every_phase: bool = False) -> Estimate:
        """Without `every_phase`, evaluation is not traced: it is the training pass with nothing kept."""
        estimate = self._sized(plan, every_phase) if every_phase else self.sized(plan)
        own, traced = self.holdings(plan.shards), self._traced(self._shape(plan), plan.recomputed)
        groups = -(-self.workload.passes(plan.tokens) // plan.together)
        sweeps = groups if self.learning and own.readable[: plan.on_disk].sum() > PAGE_CACHE else 1
        return replace(estimate, time=self._time(plan, own, traced), sweeps=sweeps)

    def _sized(self, plan: Plan, every_phase: bool = False) -> Estimate:
        """Its memory alone, which is all that a search needs of most Plans."""
        own, traced = self.holdings(plan.shards), self._traced(self._shape(plan), plan.recomputed)
        rewards = [each.sized(reward_plan(plan, each.profiler.network)) for each in self.reward_models]
        activations, working, burst = self._pass_bytes(plan, own, traced)
        gaps = int(self._slack * (activations + working))
        in_pass = {"activations": activations, "working space": max(0, working + min(0, self.correction))}
        phases, parts = self._card_bytes(plan, own, rewards, in_pass, gaps + max(0, self.correction), every_phase)
        host = max(phases.values()) if self.card.is_cpu else self._host_bytes(plan, own, traced, rewards)
        host += (self.group.per_machine - 1) * (host - HOST_SHARED * (not self.card.is_cpu))
        return Estimate(plan, phases, parts, host, Time(), self._margin, gaps, burst, self._disk_bytes(plan, own))

    def _pass_bytes(self, plan: Plan, own: Holdings, traced: TracedPass) -> tuple[int, int, int]:
        """A pass's activations and working space at its peak, and the most that any one part takes as it runs."""
        profile, index = traced.profile, np.arange(self.depth)
        offloaded, streamed = index < plan.offloaded, index < plan.streamed
        # Only a layer's input leaves the card. Keys and values that it shares with later layers stay.
        kept = np.where(offloaded, np.maximum(0, traced.kept - traced.inputs), traced.kept)
        # A copy in flight holds the next layer's weights or input beside this one's.
        in_flight = streamed * min(2, plan.streamed) * own.layers * (not self.card.is_cpu)
        peak = traced.peak + offloaded * traced.inputs + in_flight + own.in_layer
        head, ends = self._head_bytes(plan, profile) + own.in_head, profile.ends.peak + own.in_ends
        burst = max(peak.max(), head, ends)
        # Joined adapters are traced among a layer's activations, but outlast its backward pass.
        joined = self.profiler.joined_adapters * (index >= plan.recomputed) * self.learning
        peak, ends = peak + joined.sum() - joined.cumsum(), ends + joined.sum()
        before, at_head = plan.together * np.cumsum(kept) - kept, plan.together * kept.sum()
        if plan.together > 1:
            in_layers, in_head = self._waiting(plan, profile)
            before, at_head = before + (plan.together - 1) * in_layers, at_head + (plan.together - 1) * in_head
            # A layer's gradients are summed before they leave, and autograd sums those of the head and the embedding.
            peak = peak + own.layer_sums * plan.host_gradients + self._trained_ends
            head, ends = head + self._trained_ends, ends + self._trained_ends
        if plan.disk_gradients and self.card.is_cpu:  # A piece of the sum is read, beside one of the gradient.
            peak, head, ends = (each + 2 * self._piece for each in (peak, head, ends))
        deepest = int((before + peak).argmax())
        activations, working = max((before[deepest], peak[deepest]), (at_head, head), (0, ends), key=sum)
        if plan.captured:  # The graphs' memory is theirs alone, and is laid out for packs that are filled up.
            filled = filled_size(max(plan.tokens, profile.tokens)) / profile.tokens
            activations = filled * before[deepest]
            working = filled * (peak[deepest] + traced.inputs[0]) + max(head, peak[0])
        return int(activations), int(working), int(burst)

    def _waiting(self, plan: Plan, profile: Profile) -> tuple[int, int]:
        """What a pass holds beside its layers' activations while others take their turn: in the layers, and the head.

        In the layers that is the embedding's output, and a hidden state or its gradient. In the head it is also the
        last norm's input and the hidden state's gradient, which a head in slices sums in float32.
        """
        blueprint, hidden = self.profiler.network.blueprint, profile.layers[-1].input
        sums = (1 + 4 // blueprint.dtype.itemsize) * plan.disk_head
        in_head = (2 + sums) * hidden if blueprint.chunked else profile.head.peak
        return profile.ends.kept + 2 * hidden, profile.ends.kept + in_head

    @cached_property
    def _trained_ends(self) -> int:
        weights = (
            weight for each in self.profiler.network.skeleton.embeddings.values() for weight in each.parameters()
        )
        return max((weight.nbytes for weight in weights if weight.requires_grad), default=0)

    def _head_bytes(self, plan: Plan, profile: Profile, learning: bool = True) -> int:
        """In slices it is traced apart, and comes on top of the last layer's output and the last norm's."""
        if not (plan.disk_head and self._head_slice(plan)):
            return profile.head.peak
        sliced = self.profiler.sliced_head(profile.tokens, plan.chunk, learning and self.learning)
        return profile.ends.kept + 2 * profile.layers[-1].input + sliced + self._slices_in_flight(plan)

    def _slices_in_flight(self, plan: Plan) -> int:
        return 2 * self._head_slice(plan) * (not self.card.is_cpu)

    def _head_slice(self, plan: Plan) -> int:
        ends = self.profiler.network.ends
        return ends.slice_rows() * ends.head[0].nbytes if plan.disk_head and ends.head is not None else 0

    def _buffers(self, plan: Plan, own: Holdings) -> int:
        """The host memory that weights are read into."""
        return BUFFERS * max(int(own.readable[: plan.on_disk].max(initial=0)), self._head_slice(plan))

    def _resident_bytes(self, plan: Plan, own: Holdings, rewards: list[Estimate]) -> dict[str, int]:
        """What stays on the card through every phase."""
        on_host, on_disk = self._away(plan, own)
        held = {
            "weights": own.weights - on_disk - on_host + self.card.is_cpu * (on_host + self._copy_in_memory(plan, own)),
            "gradients": own.gradients * (not plan.host_gradients),
            "optimizer": own.moments * (not plan.host_optimizer),
        }
        if self.card.is_cpu and self.profiler.tower.kept:
            held["image features"] = self.profiler.tower.kept
        if self.card.is_cpu and (buffers := self._buffers(plan, own)):
            held["read buffers"] = buffers
        return held | ({"reward model": sum(each.parts["weights"] for each in rewards)} if rewards else {})

    def _card_bytes(
        self, plan: Plan, own: Holdings, rewards: list[Estimate], in_pass: dict[str, int], spare: int, every_phase: bool
    ) -> tuple[dict[str, int], dict[str, int]]:
        """Each phase's peak, and the parts of the highest. Training needs `spare` bytes beyond those `in_pass`."""
        card, held = self.card, self._resident_bytes(plan, own, rewards)
        base = card.context + (CPU_WORKSPACE if card.is_cpu else CARD_WORKSPACE) + plan.captured * GRAPHS
        resting, parts = base + sum(held.values()), held | in_pass | {"overhead": base + spare}
        in_flight = self._in_flight(plan, own)
        phases = {
            "load": base + held["weights"] + (32 if card.is_cpu else 16 * READERS) * self._slice,
            "train" if self.learning else "run": sum(parts.values()),
        }
        if self.learning:
            # From disk, a piece each of the weight, its gradient and its two moments is read first.
            from_disk = plan.disk_optimizer or (plan.on_disk and self.profiler.network.blueprint.full)
            read = 4 * self._piece if from_disk and card.is_cpu else 0
            in_8_bits = card.is_cpu and self.profiler.network.blueprint.job.optimizer == "adamw_8bit"
            untraced = read + in_8_bits * int(CPU_8BIT * self._piece)
            phases["optimizer step"] = resting + self.profiler.optimizer_peak + untraced
            phases["save"] = resting + 4 * self._slice
        if (tower := self.profiler.tower).weights:
            # Passes that go together encode their images in turn, while the features of the others wait.
            tokens = plan.together * max(plan.tokens, self.workload.least)
            waiting = int(tokens * (3 * tower.slot_bytes + tower.held))
            if tower.in_model:  # The rows before it in the pass hold their activations.
                waiting += in_pass["activations"]
            working = max(int((1 + self._slack) * tower.working), tower.preparing * card.is_cpu)
            phases["encode images"] = resting + tower.weights * plan.host_tower + working + waiting
        if rewards:  # They score one after another.
            phases["score"] = resting + max(each.peak - each.parts["weights"] for each in rewards) - base
        if self.generation:
            kv_cache, working = self._sampling_bytes(plan)
            phases["generate"] = resting + kv_cache + working + in_flight
            if phases["generate"] >= max(phases.values()):
                parts = held | {"activations": 0, "key/value cache": kv_cache, "working space": 0, "overhead": base}
        if self.learning and every_phase:
            phases["evaluate"] = resting + self._evaluation_bytes(plan, max(plan.together, plan.together_evaluating))
        parts["working space"] += max(phases.values()) - sum(parts.values())
        return phases, parts

    def _in_flight(self, plan: Plan, own: Holdings) -> int:
        """The weights on their way through the card, in a pass without gradients."""
        layers = min(2, plan.streamed) * int(own.layers.max()) * (not self.card.is_cpu)
        return max(layers, self._slices_in_flight(plan)) + max(own.in_head, own.in_layer)

    def _evaluation_bytes(self, plan: Plan, together: int) -> int:
        forward = self._profile(self._shape(plan), False, learning=False)
        in_layers, in_head = ((together - 1) * each for each in self._waiting(plan, forward))
        layers = self._in_flight(plan, self.holdings(plan.shards)) + max(part.peak for part in forward.layers)
        return max(self._head_bytes(plan, forward, learning=False) + in_head, layers + in_layers)

    def evaluating_together(self, plan: Plan) -> Plan:
        """`plan` with as many passes together in evaluation as fit in the memory that training takes."""
        if not (self.learning and (plan.streamed or plan.disk_head) and plan.shards == 1):
            return plan
        estimate = self(plan, every_phase=True)
        room = estimate.peak - estimate.phases["evaluate"] + self._evaluation_bytes(plan, plan.together)
        more = range(plan.together + 1, MOST_EVALUATED + 1)
        fitting = bisect_left(more, True, key=lambda n: (1 + self._slack) * self._evaluation_bytes(plan, n) > room)
        return replace(plan, together_evaluating=plan.together + fitting)

    def _away(self, plan: Plan, own: Holdings) -> tuple[int, int]:
        """The bytes of weights that wait in host memory, and those that wait on disk."""
        on_host, on_disk = self._ends(plan.host_embeddings, plan.disk_embeddings, plan.disk_head)
        read = int(own.readable[: plan.on_disk].sum())
        on_host += self.profiler.tower.weights * plan.host_tower
        return on_host + int(own.layers[: plan.streamed].sum()) - read, on_disk + read

    def _ends_away(self, host_embeddings: bool, disk_embeddings: bool, disk_head: bool) -> tuple[int, ...]:
        plan = Plan(host_embeddings=host_embeddings, disk_embeddings=disk_embeddings, disk_head=disk_head)
        places = self.profiler.network.ends.places(plan).items()
        return tuple(sum(tensor.nbytes for tensor, at in places if at == place) for place in ("host", "disk"))

    def weights_on_disk(self, plan: Plan) -> int:
        return self._away(plan, self.holdings(plan.shards))[1]

    def _copy_in_memory(self, plan: Plan, own: Holdings) -> int:
        """Of the trained weights, as the reference. It goes to disk if any of them do."""
        return self._remembers * own.replaced * (not (plan.on_disk and self.profiler.network.blueprint.full))

    def _host_bytes(self, plan: Plan, own: Holdings, traced: TracedPass, rewards: list[Estimate]) -> int:
        """What one process holds in host memory beside a card."""
        inputs = plan.together * traced.inputs[: plan.offloaded].sum() * max(1, plan.tokens / traced.profile.tokens)
        pinned = int(inputs + own.pinning[: plan.streamed].sum()) + self._buffers(plan, own)
        gradients = own.gradients * (plan.host_gradients - plan.disk_gradients)
        state = gradients + own.moments * (plan.host_optimizer - plan.disk_optimizer)
        others = self._copy_in_memory(plan, own) + sum(each.host - HOST_PROCESS for each in rewards)
        tower = self.profiler.tower
        others += tower.kept + tower.preparing * (1 if tower.in_model or self.card.is_cpu else PREPARED_AT_ONCE)
        return HOST_PROCESS + self._away(plan, own)[0] + pinned + state + others

    def _disk_bytes(self, plan: Plan, own: Holdings) -> int:
        """The processes of a machine share cached weights, but each has its own of what changes."""
        written, full = int(own.written[: plan.on_disk].sum()), self.profiler.network.blueprint.full
        state = own.gradients * plan.disk_gradients + own.moments * plan.disk_optimizer
        state += self._remembers * own.replaced - self._copy_in_memory(plan, own)
        return self.group.per_machine * (state + written * full) + written * (not full)

    def _time(self, plan: Plan, own: Holdings, traced: TracedPass) -> Time:
        """An update's training, scoring and sampling."""
        time = self.timing.update(plan, own, traced) if self.learning or not self.generation else Time()
        time = time.plus(self.timing.encoding(plan))
        for each in self.reward_models:
            time = time.plus(each(reward_plan(plan, each.profiler.network)).time)
        return time.plus(self.timing.sampling(plan, own, self.generation)) if self.generation else time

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
        """`plan`, untimed, with as many sequences in flight as `memory` holds: at least one, and up to `most`."""
        if not self.generation:
            return self.sized(plan)
        one = replace(plan, sequences=1)
        least = self.sized(one)
        room = memory - (least.needed - least.peak) - least.phases["generate"] + sum(self._sampling_bytes(one))
        more = range(2, min(most, self.generation.most) + 1)
        fitting = bisect_left(more, True, key=lambda n: sum(self._sampling_bytes(replace(plan, sequences=n))) > room)
        return self.sized(replace(plan, sequences=1 + fitting))

    def run_seconds(self, estimate: Estimate) -> float:
        """A run of unknown length is taken to be long."""
        return estimate.seconds * (self.workload.updates or 10_000) + COMPILE_SECONDS * estimate.plan.compiled
