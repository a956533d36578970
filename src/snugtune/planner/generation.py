"""What sampling takes: the sampler's own passes traced on `meta`, and the KV cache that they fill."""

from dataclasses import replace
from functools import cache

import numpy as np

from snugtune.data.cuts import span
from snugtune.data.example import Example, Span
from snugtune.planner.profile import Part, Profile, Profiler
from snugtune.planner.workload import Workload
from snugtune.rollout.decoder import Decoder, Seat
from snugtune.rollout.drawing import Sampling, TokenSampler
from snugtune.rollout.room import Room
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
        job = self.network.blueprint.job
        self._sampler = TokenSampler(self.network, Sampling(1, (), job.temperature, job.top_p, job.top_k))
        self._decoders: dict[int, Decoder] = {}
        self._bytes = cache(self._bytes_in)
        # This is what one sequence takes if it shares nothing.
        self.slot = self._bytes(Room.of(1, 1, 1, self._longest_prompt, workload.new_tokens))

    @property
    def _longest_prompt(self) -> int:
        return self.workload.longest - self.workload.new_tokens

    def _room(self, sequences: int) -> Room:
        workload = self.workload
        return Room.of(sequences, workload.rows, workload.copies, self._longest_prompt, workload.new_tokens)

    def _decoder(self, sequences: int) -> Decoder:
        """Its cache has been made, so that no later trace counts it."""
        if sequences not in self._decoders:
            self._decoders[sequences] = decoder = Decoder(self._sampler, self._room(sequences))
            decoder.graphs = False
            self.profiler.traced(Plan(), lambda: decoder.step([Seat(0, 1)], [1], self._noise(1)), 1)
        return self._decoders[sequences]

    def _noise(self, rows: int) -> np.ndarray:
        return np.zeros((rows, self._sampler.noise_size), np.float32)

    def _bytes_in(self, room: Room) -> int:
        if self.packed:
            return sum(self._decoder(self.most).bytes_in(room, layer.layer) for layer in self.profiler.alike)
        # The model's own KV cache is taken to be that of multi-head attention, with no grouped queries.
        return 2 * len(self.profiler.layers) * room.sequences * room.length * self.network.embedding.weight[0].nbytes

    def cache_bytes(self, sequences: int) -> int:
        """The KV cache and the recurrent states: each sequence's own tokens, and the prompts that groups share."""
        return self._bytes(self._room(sequences))

    def working(self, plan: Plan) -> int:
        """On a card, a graph keeps a step's memory for itself, so that adds to what a prompt needs."""
        sequences, longest = min(plan.sequences, self.most), (self._longest_prompt, self.workload.new_tokens - 1)
        one, most = (_peak(self._step(count, *longest)) for count in (1, self.most))
        step = one + (most - one) * (sequences - 1) // max(1, self.most - 1)
        prefill = _peak(self.prefill(plan.tokens, plan.tile)) * (1 if self.packed else sequences)
        adapters = int(self.profiler.joined_adapters.sum())
        if self.packed and sequences >= self.workload.answers and not self.workload.held_out:
            return max(prefill, adapters + step)  # Every prompt is read before the first step.
        return adapters + (step + prefill if self.network.device.is_card else max(step, prefill))

    def _prefill(self, tokens: int, tile: int) -> Profile:
        shapes = replace(self.workload, new_tokens=0).worst_pass(tokens)[: self._room(self.most).prompts]
        lengths = [sum(shape) for shape in shapes] or [1]
        prompts = [span([0] * length) for length in lengths]
        if tower := self.network.tower:
            prompts = [tower.with_stand_ins(Example(prompt)).trunk for prompt in prompts]
        return self.profiler.traced(Plan(tile=tile), lambda: self._read(prompts), sum(lengths))

    def _read(self, prompts: list[Span]) -> object:
        if self.packed:
            return self._decoder(self.most).prefill(prompts, *[range(len(prompts))] * 2)
        return self.network.hidden(self.network.pack([*map(Example, prompts)]))

    def _trace_step(self, sequences: int, prompt: int, written: int) -> Profile:
        network, room, noise = self.network, self._room(sequences), self._noise(sequences)
        decoder = self._decoder(sequences) if self.packed else None

        def step() -> object:
            if decoder:
                seats = [Seat(row // room.width, prompt) for row in range(sequences)]
                return decoder.step(seats, [prompt + written] * sequences, noise)
            # A row of that many tokens does the same matmuls.
            hidden = network.outputs(network.pack([Example(Span(*np.ones((2, sequences), np.int32)))]))
            return self._sampler.choose_after(hidden, network.device.put(noise))

        return self.profiler.traced(Plan(), step, sequences)

    def work(self, sequences: int) -> Part:
        """Every operator of a step half way through the answers, for the next power of two, as a graph has it."""
        return self._work(min(self.most, 1 << (sequences - 1).bit_length()))

    def _step_work(self, sequences: int) -> Part:
        workload = self.workload
        prompt = max(1, min(self._longest_prompt, int(workload.mean_tokens)))
        profile = self._step(sequences, prompt, workload.new_tokens // 2)
        return Part(operators=[operator for part in _parts(profile) for operator in part.operators])


def _parts(profile: Profile) -> tuple[Part, ...]:
    return *profile.layers, profile.head, profile.ends


def _peak(profile: Profile) -> int:
    return max(part.peak for part in _parts(profile))
