"""What sampling takes: the sampler's own passes traced on `meta`, and the KV cache that they fill."""

from dataclasses import replace
from functools import cache

import numpy as np

from snugtune.data.example import Example, Span
from snugtune.planner.profile import Part, Profile, Profiler
from snugtune.planner.workload import Workload
from snugtune.rollout.decoder import Decoder
from snugtune.rollout.drawing import Draft, Sampling, TokenSampler
from snugtune.spec.plan import Plan

MOST_SEQUENCES, MOST_CPU_SEQUENCES = 256, 64  # Past these, matmuls are compute-bound and gain nothing.


class Generation:
    """The memory and the operators of sampling: the KV cache, a prefill, and a decoding step."""

    def __init__(self, profiler: Profiler, workload: Workload) -> None:
        self.profiler, self.network, self.workload = profiler, profiler.network, workload
        self.packed = self.network.blueprint.packed
        most = MOST_SEQUENCES if self.network.device.is_card else MOST_CPU_SEQUENCES
        # On the plain path, only the copies of one prompt are sampled together.
        self.most = min(most, max(workload.answers, workload.held_out) if self.packed else workload.copies)
        self.prefill, self._step, self._work = cache(self._prefill), cache(self._trace_step), cache(self._step_work)
        self._decoder = Decoder(self.network, self.most, workload.longest, False)
        self._decoder.graphs = False
        if self.packed:
            profiler.traced(Plan(), lambda: self._decoder.step([0], [0]), 1)  # it makes the cache
            self.slot = sum(self._decoder.bytes_of(layer.index) for layer in profiler.alike) // self.most
        else:  # The model's own KV cache is taken to be that of multi-head attention, with no grouped queries.
            self.slot = 2 * len(profiler.layers) * workload.longest * self.network.embedding.weight[0].nbytes

    def cache_bytes(self, sequences: int) -> int:
        """The KV cache: `slot` bytes a sequence, and one more slot in which a prompt waits for its other copies."""
        return self.slot * (
            sequences + (self.packed and sequences < max(self.workload.answers, self.workload.held_out))
        )

    def working(self, plan: Plan) -> int:
        """A graph keeps a step's memory for itself, so that adds to what a prompt needs."""
        sequences = min(plan.sequences, self.most)
        one, most = (_peak(self._step(count, self.workload.longest - 1)) for count in (1, self.most))
        step = one + (most - one) * (sequences - 1) // max(1, self.most - 1)
        return (
            step
            + self.profiler.joined_adapters
            + _peak(self.prefill(plan.tokens, plan.tile)) * (1 if self.packed else sequences)
        )

    def _prefill(self, tokens: int, tile: int) -> Profile:
        lengths = [sum(shape) for shape in replace(self.workload, new_tokens=0).worst_pass(tokens)[: self.most]] or [1]
        prompts = [np.zeros(length, np.int32) for length in lengths]
        return self.profiler.traced(Plan(tile=tile), lambda: self._read(prompts), sum(lengths))

    def _read(self, prompts: list[np.ndarray]) -> object:
        if self.packed:
            return self._decoder.prefill(prompts, range(len(prompts)))
        return self.network.hidden(self.network.pack([Example(Span(p, np.zeros(len(p), bool))) for p in prompts]))

    def _trace_step(self, sequences: int, position: int) -> Profile:
        job, network = self.network.blueprint.job, self.network
        sampler = TokenSampler(network, Sampling(1, (), job.temperature, job.top_p, job.top_k))
        draft = Draft(0, np.zeros(1, np.int32), (0,))

        def step() -> None:
            if self.packed:
                hidden = self._decoder.step([0] * sequences, [position] * sequences)
            else:  # A row of that many tokens does the same matmuls.
                hidden = network.hidden(network.pack([Example(Span(*np.ones((2, sequences), np.int32)))]))
            sampler.choose([draft] * sequences, network.head(job.temperature).logits(hidden))

        return self.profiler.traced(Plan(), step, sequences)

    def work(self, sequences: int) -> Part:
        """Every operator of a step half way through the answers, for the next power of two, as a graph has it."""
        return self._work(min(self.most, 1 << (sequences - 1).bit_length()))

    def _step_work(self, sequences: int) -> Part:
        workload = self.workload
        profile = self._step(sequences, min(workload.longest - 1, int(workload.mean_tokens) + workload.new_tokens // 2))
        return Part(operators=[operator for part in _parts(profile) for operator in part.operators])


def _parts(profile: Profile) -> tuple[Part, ...]:
    return *profile.layers, profile.head, profile.ends


def _peak(profile: Profile) -> int:
    return max(part.peak for part in _parts(profile))
