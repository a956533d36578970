"""What a loaded model says to examples: text, a label or a score."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from snugtune.data.example import Example, Span
from snugtune.data.format import PromptFormat
from snugtune.data.pack import Pack
from snugtune.engine.runner import Runner
from snugtune.rollout.completions import answer_text
from snugtune.rollout.sampler import Sampling, sample


def scores(runner: Runner, examples: Sequence[Example]) -> list[Tensor]:
    """For each example, a classifier's logits: (its sequences, labels)."""

    def each(pack: Pack) -> Sequence[Tensor]:
        logits = runner.network.scores(pack).cpu()
        if runner.network.blueprint.dtype == torch.float16 and not logits.isfinite().all():
            raise runner.network.blueprint.not_finite("The model's scores are not finite.")
        return logits.split([len(example.branches) or 1 for example in pack.examples])

    return runner.map(examples, each)


def chances(logits: Tensor, several: bool | None) -> list[float]:
    """Each label's probability, from one row's (labels,) logits. With `several` labels a row, each stands alone."""
    return (logits.sigmoid() if several else logits.softmax(0)).tolist()


def labels_among(chances: Sequence[float]) -> list[int]:
    """The labels that a row more likely has than not, the likeliest first."""
    return sorted((index for index, chance in enumerate(chances) if chance > 0.5), key=lambda index: -chances[index])


def text_of(
    tokenizer: Any, format: PromptFormat, tokens: Sequence[int], end_tokens: Collection[int], prompt: NDArray[np.int32]
) -> str:
    """An answer as people read it."""
    whole = answer_text(tokenizer, tokens, end_tokens, after=prompt)
    return whole if format.kind == "text" else whole.removeprefix(" ")  # The form owns the space in "Assistant: ".


def generate(
    runner: Runner,
    format: PromptFormat,
    prompts: Sequence[Span],
    sampling: Sampling,
    key: tuple[int, ...] = (),
    on_text: Callable[[str], None] | None = None,
) -> list[dict[str, Any]]:
    """`on_text` is handed the first prompt's answer piece by piece."""
    written: list[int] = []
    shown = 0

    def text(index: int, tokens: Sequence[int]) -> str:
        return text_of(runner.network.tokenizer, format, tokens, sampling.end_tokens, prompts[index].tokens)

    def show(so_far: str) -> None:
        nonlocal shown
        if on_text and len(so_far) > shown:
            on_text(so_far[shown:])
            shown = len(so_far)

    def on_token(index: int, token: int) -> None:
        if index == 0:
            written.append(token)
            show(text(0, written).rstrip("\ufffd"))  # a character may have bytes still to come

    tokens, images = [prompt.tokens for prompt in prompts], [prompt.images for prompt in prompts]
    told = on_token if on_text else None
    answers = sample(runner.network, tokens, sampling, runner, key=key, images=images, on_token=told)
    results = [{"text": text(n, answer.tokens.tolist()), "ended": answer.ended} for n, answer in enumerate(answers)]
    show(str(results[0]["text"]) if results else "")
    return results
