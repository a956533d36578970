"""Many sequences sampled at once from a Network as it stands, finished ones giving way to waiting ones."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from snugtune.data.example import Example, Placed
from snugtune.model.context import PassContext
from snugtune.model.network import Network
from snugtune.rollout.drawing import Answer, Draft, Sampling, TokenSampler
from snugtune.rollout.flight import Flight
from snugtune.rollout.lockstep import Lockstep
from snugtune.rollout.room import Room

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
    planned: tuple[int, int] | None = None,
    on_token: Callable[[int, int], None] | None = None,
    on_answer: Callable[[int, Answer], None] | None = None,
) -> list[Answer]:
    """`copies` answers to each prompt, prompt after prompt. The callbacks get an index into that list.

    `images` has those of each prompt, where any has some.

    An answer's randomness depends on the seed, `key`, its prompt's place (in `places`, if given) and its copy alone.
    If memory runs out, sampling goes on under a smaller Plan from the tokens written so far.

    The KV cache stays within what the Plan's sequences take for the `planned` numbers of prompts and copies, which by
    default are these. Processes that share a model must all call this, each with any prompts of its own.
    """
    drafts = [
        # The length comes first because numpy's seeding ignores zeros at the end.
        Draft(
            row * copies + copy,
            np.asarray(prompt, np.int32),
            (len(key), sampling.seed, *key, places[row] if places else row, copy),
            images[row] if images else (),
        )
        for row, prompt in enumerate(prompts)
        for copy in range(copies)
    ]
    sampler = TokenSampler(network, sampling, on_token, on_answer)

    def finish(lockstep: Lockstep) -> None:
        alike: dict[tuple[bytes, int], list[Draft]] = {}
        for draft in drafts:
            if draft.answer is None:
                alike.setdefault((draft.span().identity().tobytes(), len(draft.tokens)), []).append(draft)
        if not network.blueprint.caches:
            _recompute(sampler, [draft for group in alike.values() for draft in group], lockstep)
        elif not network.blueprint.packed:
            for group in alike.values():
                at_once = 1 if group[0].images else network.plan.sequences  # It would encode them for each sequence.
                for start in range(0, len(group), at_once):
                    _generate(sampler, group[start : start + at_once], lockstep)
        elif alike:
            lengths = max(map(len, prompts)), sampling.max_new_tokens
            allowed = Room.of(network.plan.sequences, *(planned or (len(prompts), copies)), *lengths)
            Flight(sampler, list(alike.values()), allowed, lockstep).run()

    passes.retrying(lambda: Lockstep(network).run(finish))
    return [draft.answer for draft in drafts if draft.answer]


def _recompute(sampler: TokenSampler, drafts: list[Draft], lockstep: Lockstep) -> None:
    """For a model that no cache serves: each new token takes a pass over its whole sequence, as in training."""
    network = sampler.network
    head = network.head(sampler.temperature)
    for draft in drafts:
        while draft.answer is None:
            lockstep.before_pass()
            hidden = network.outputs(network.pack([Example(draft.span())]))
            sampler.add_from([draft], head.logits(hidden[-1:]))


def _generate(sampler: TokenSampler, drafts: list[Draft], lockstep: Lockstep) -> None:
    """The plain path: the model's own loop and KV cache, on drafts with the same tokens, so that none is padded."""
    network, device = sampler.network, sampler.network.device

    def impose(_: Tensor, logits: Tensor) -> Tensor:
        rows = [row for row, draft in enumerate(drafts) if draft.answer is None]
        sampler.add_from([drafts[row] for row in rows], logits[rows] / sampler.temperature)
        tokens = device.put(np.array([[draft.tokens[-1]] for draft in drafts]))
        return torch.zeros_like(logits).scatter_(1, tokens, 1.0)

    def finished(*_: Any, **__: Any) -> Tensor:
        return device.put(np.full(len(drafts), all(draft.answer for draft in drafts)))

    tokens = device.put(np.stack([draft.context() for draft in drafts])).long()
    images = network.tower.inputs_of(drafts[0].context(), drafts[0].images) if network.tower else {}
    # With the model's own KV cache, each layer would compile anew.
    with (
        network.layers.running(PassContext(may_compile=False)),
        network.model.register_forward_pre_hook(lambda *_: lockstep.before_pass()),
    ):
        network.model.generate(
            **{"input_ids": tokens} | images,
            attention_mask=torch.ones_like(tokens),
            max_new_tokens=sampler.sampling.max_new_tokens - len(drafts[0].tokens),
            do_sample=False,
            use_cache=True,
            synced_gpus=False,
            eos_token_id=None,
            logits_processor=[impose],
            stopping_criteria=[finished],
        )
