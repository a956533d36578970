"""Many sequences sampled at once from a Network as it stands, finished ones giving way to waiting ones."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from snugtune.data.example import Example, Placed, Span
from snugtune.data.pack import split
from snugtune.model.context import PassContext
from snugtune.model.network import Network
from snugtune.rollout.decoder import Decoder
from snugtune.rollout.drawing import Answer, Draft, Sampling, TokenSampler

__all__ = ["Answer", "Sampling", "sample"]

T = TypeVar("T")


class Retries(Protocol):
    """Whoever can repeat a piece of work under a smaller Plan when it runs out of memory."""

    def retrying(self, work: Callable[[], T]) -> T: ...


@torch.no_grad()
def sample(
    network: Network,
    prompts: Sequence[np.ndarray],
    sampling: Sampling,
    passes: Retries,
    *,
    copies: int = 1,
    key: tuple[int, ...] = (),
    places: Sequence[int] | None = None,
    images: Sequence[tuple[Placed, ...]] = (),
    on_token: Callable[[int, int], None] | None = None,
    on_answer: Callable[[int, Answer], None] | None = None,
) -> list[Answer]:
    """`copies` answers to each prompt, prompt after prompt. The callbacks get an index into that list.

    An answer's randomness depends on the seed, `key`, its prompt's place (in `places`, if given) and its copy alone.
    If memory runs out, sampling goes on under a smaller Plan from the tokens written so far.
    """
    drafts = [
        # The length comes first because numpy's seeding ignores zeros at the end.
        Draft(
            row * copies + copy,
            np.asarray(prompt, np.int32),
            (len(key), sampling.seed, *key, places[row] if places else row, copy),
        )
        for row, prompt in enumerate(prompts)
        for copy in range(copies)
    ]
    sampler = TokenSampler(network, sampling, on_token, on_answer)

    def finish() -> None:
        alike: dict[tuple[bytes, int], list[Draft]] = {}
        for index, draft in enumerate(drafts):
            if images and images[index // copies]:  # The KV cache knows nothing of images.
                _recompute(sampler, [draft], images[index // copies])
            if draft.answer is None:
                alike.setdefault((draft.context().tobytes(), len(draft.tokens)), []).append(draft)
        if not network.blueprint.caches:
            _recompute(sampler, [draft for group in alike.values() for draft in group])
        elif not network.blueprint.packed:
            for group in alike.values():
                for start in range(0, len(group), network.plan.sequences):
                    _generate(sampler, group[start : start + network.plan.sequences])
        elif alike:
            _Flight(sampler, list(alike.values())).run()

    passes.retrying(lambda: network.in_step(finish))
    return [draft.answer for draft in drafts if draft.answer]


class _Flight:
    """Continuous batching. The drafts in flight fill the first slots of the KV cache, with no gaps."""

    def __init__(self, sampler: TokenSampler, groups: list[list[Draft]]) -> None:
        """The drafts of a group have the same tokens so far."""
        self.sampler, self.network, self.waiting = sampler, sampler.network, deque(groups)
        count = sum(map(len, groups))
        self.slots = min(count, self.network.plan.sequences)
        length = max(len(group[0].prompt) for group in groups) + sampler.sampling.max_new_tokens
        self.decoder = Decoder(self.network, self.slots, length, count > max(self.slots, len(groups)))
        self.flying: list[Draft] = []
        # When only part of a group finds room, its prompt waits in the spare slot, and its hidden state here.
        self.spare: Tensor | None = None

    def run(self) -> None:
        head, chunk = self.network.head(self.sampler.temperature), self.network.plan.chunk
        while self.flying or self.waiting:
            states = []
            if self.flying:
                tokens, positions = [d.tokens[-1] for d in self.flying], [len(d) - 1 for d in self.flying]
                states.append(self.decoder.step(tokens, positions))
            hidden = torch.cat(states + self._admit())
            chosen = [
                self.sampler.choose(self.flying[start : start + chunk], head.logits(hidden[start : start + chunk]))
                for start in range(0, len(hidden), chunk)
            ]
            self.sampler.extend(self.flying, torch.cat(chosen))
            self._retire()

    def _admit(self) -> list[Tensor]:
        """Prefill waiting prompts into the free slots. Returns their last hidden states, (copies, hidden) each."""
        decoder, states = self.decoder, []
        if self.spare is not None and len(self.flying) < self.slots:
            slots, length, rest = self._seat()
            decoder.copy(self.slots, slots, length)
            states.append(self.spare.expand(slots.stop - slots.start, -1))
            self.spare = self.spare if rest else None
        seated = []
        while self.waiting and len(self.flying) < self.slots:
            seated.append(self._seat())
        hidden: dict[int, Tensor] = {}
        for indices in split([length for _, length, _ in seated], self.network.plan.tokens):
            firsts = [seated[index][0].start for index in indices]
            prompts = [self.flying[slot].context() for slot in firsts]
            hidden.update(zip(indices, self.decoder.prefill(prompts, firsts), strict=True))
        for index, (slots, length, rest) in enumerate(seated):
            if slots.stop - slots.start > 1:
                decoder.copy(slots.start, slice(slots.start + 1, slots.stop), length)
            if rest:
                decoder.copy(slots.start, slice(self.slots, None), length)
                self.spare = hidden[index]
            states.append(hidden[index].expand(slots.stop - slots.start, -1))
        return states

    def _seat(self) -> tuple[slice, int, bool]:
        """Give slots to the next group. Returns them, the group's length, and whether some of it still waits."""
        group, first = self.waiting.popleft(), len(self.flying)
        self.flying += group[: self.slots - first]
        if rest := group[self.slots - first :]:
            self.waiting.appendleft(rest)
        return slice(first, len(self.flying)), len(group[0]), bool(rest)

    def _retire(self) -> None:
        for slot in reversed(range(len(self.flying))):
            if self.flying[slot].answer:
                last = self.flying.pop()
                if slot < len(self.flying):
                    self.decoder.copy(len(self.flying), slice(slot, slot + 1), len(last))
                    self.flying[slot] = last


def _recompute(sampler: TokenSampler, drafts: list[Draft], images: tuple[Placed, ...] = ()) -> None:
    """For a model that no cache serves: each new token takes a pass over its whole sequence, as in training."""
    network = sampler.network
    head = network.head(sampler.temperature)
    for draft in drafts:
        while draft.answer is None:
            tokens = draft.context()
            hidden = network.outputs(network.pack([Example(Span(tokens, np.zeros(len(tokens), bool), images))]))
            sampler.extend([draft], sampler.choose([draft], head.logits(hidden[-1:])))


def _generate(sampler: TokenSampler, drafts: list[Draft]) -> None:
    """The plain path: the model's own loop and KV cache, on drafts with the same tokens, so that none is padded."""
    network, device = sampler.network, sampler.network.device

    def impose(_: Tensor, logits: Tensor) -> Tensor:
        rows = [row for row, draft in enumerate(drafts) if draft.answer is None]
        open_drafts = [drafts[row] for row in rows]
        sampler.extend(open_drafts, sampler.choose(open_drafts, logits[rows] / sampler.temperature))
        tokens = device.put(np.array([[draft.tokens[-1]] for draft in drafts]))
        return torch.zeros_like(logits).scatter_(1, tokens, 1.0)

    def finished(*_: Any, **__: Any) -> Tensor:
        return device.put(np.full(len(drafts), all(draft.answer for draft in drafts)))

    tokens = device.put(np.stack([draft.context() for draft in drafts])).long()
    # With the model's own KV cache, each layer would compile anew.
    with network.layers.running(PassContext(may_compile=False)):
        network.model.generate(
            tokens,
            attention_mask=torch.ones_like(tokens),
            max_new_tokens=sampler.sampling.max_new_tokens - len(drafts[0].tokens),
            do_sample=False,
            use_cache=True,
            eos_token_id=None,
            logits_processor=[impose],
            stopping_criteria=[finished],
        )
