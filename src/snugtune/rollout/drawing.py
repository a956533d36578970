"""From logits to tokens, with randomness that belongs to the sequence and not to its place in a batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import isfinite, isqrt

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from snugtune.model.network import Network

NUCLEUS = 512  # top_p looks among this many tokens before it sorts them all


@dataclass(frozen=True)
class Sampling:
    """How tokens are drawn, and when an answer stops."""

    max_new_tokens: int
    end_tokens: tuple[int, ...]
    temperature: float  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0
    seed: int = 0


@dataclass(frozen=True)
class Answer:
    """A finished sample. `tokens` and `logprobs` are (new tokens,), without the prompt."""

    tokens: NDArray[np.int32]  # with the end token, if it ended
    logprobs: NDArray[np.float32]  # at the temperature (1 when greedy), before top_k and top_p
    ended: bool
    entropy: float = 0.0  # of the same distributions, summed over the tokens


@dataclass(eq=False)
class Draft:
    """An answer being written. It outlives the KV cache, so running out of memory loses none of it."""

    index: int
    prompt: NDArray[np.int32]
    key: tuple[int, ...]
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    entropy: float = 0.0
    answer: Answer | None = None
    _random: np.random.Generator | None = None
    _noise: NDArray[np.float32] | None = None

    def __len__(self) -> int:
        return len(self.prompt) + len(self.tokens)

    def context(self) -> NDArray[np.int32]:
        return np.concatenate([self.prompt, np.array(self.tokens, np.int32)])

    def noise(self, size: int) -> NDArray[np.float32]:
        """For the next token: the same until that token has been added."""
        if self._noise is None:
            self._random = self._random or np.random.default_rng(self.key)
            self._noise = self._random.random(size, np.float32)
        return self._noise

    def add(self, token: int, logprob: float, entropy: float) -> None:
        self.tokens.append(token)
        self.logprobs.append(logprob)
        self.entropy += entropy
        self._noise = None


@dataclass(frozen=True)
class TokenSampler:
    """Draws each draft's next token from its logits, and finishes the drafts that have ended."""

    network: Network
    sampling: Sampling
    on_token: Callable[[int, int], None] | None = None
    on_answer: Callable[[int, Answer], None] | None = None

    @property
    def temperature(self) -> float:
        return self.sampling.temperature or 1.0

    def choose(self, drafts: Sequence[Draft], logits: Tensor) -> Tensor:
        """logits: (drafts, vocabulary), at the temperature. Returns (drafts, 3): token, log-probability, entropy."""
        logps = logits.log_softmax(-1)
        del logits
        chances = logps.exp()
        entropy = -(chances * logps).nansum(-1, keepdim=True)
        # Output matrices are often padded past the last id that the tokenizer can decode.
        known = chances[:, : self.network.blueprint.vocabulary or None]
        if self.sampling.temperature:
            side = isqrt(known.shape[1] - 1) + 1
            noise = self.network.device.put(np.stack([draft.noise(2 * side) for draft in drafts]))
            tokens = draw(likeliest(known, self.sampling.top_k, self.sampling.top_p), noise)
        else:
            tokens = logps[:, : known.shape[1]].argmax(-1, keepdim=True)
        return torch.cat([tokens.float(), logps.gather(1, tokens), entropy], 1)

    def extend(self, drafts: Sequence[Draft], chosen: Tensor) -> None:
        """Append what `choose` gave, (drafts, 3), and tell the callbacks."""
        for draft, (token, logprob, entropy) in zip(drafts, chosen.tolist(), strict=True):
            if not isfinite(logprob):
                raise self.network.blueprint.not_finite(
                    "The model's logits are not finite, so nothing can be sampled.",
                    "If training led here, lower learning_rate.",
                )
            draft.add(int(token), logprob, entropy)
            if self.on_token:
                self.on_token(draft.index, int(token))
            ended = token in self.sampling.end_tokens
            if ended or len(draft.tokens) >= self.sampling.max_new_tokens:
                tokens, logprobs = np.array(draft.tokens, np.int32), np.array(draft.logprobs, np.float32)
                draft.answer = Answer(tokens, logprobs, ended, draft.entropy)
                if self.on_answer:
                    self.on_answer(draft.index, draft.answer)


def likeliest(weights: Tensor, top_k: int, top_p: float) -> Tensor:
    """Zero all but the `top_k` largest, and of those all but the fewest that hold `top_p` of their sum.

    weights: (rows, vocabulary) probabilities, which are changed in place.
    """
    size = weights.shape[1]
    if not top_k and top_p == 1:
        return weights
    top = weights.topk(min(size, top_k or NUCLEUS)).values
    wanted = top_p * (top if top_k else weights).sum(-1, keepdim=True)
    if not top_k and (weights.is_meta or bool((top.sum(-1, keepdim=True) < wanted).any())):
        top = weights.sort(descending=True).values
    if top_p < 1:
        top = top.masked_fill(top.cumsum(-1) - top >= wanted, torch.inf)
    return weights.masked_fill_(weights < top.amin(-1, keepdim=True), 0)


def draw(weights: Tensor, noise: Tensor) -> Tensor:
    """Draw (rows, 1) indices in proportion to weights: (rows, size). noise: (rows, 2 * ceil(sqrt(size))), uniform.

    Two exponential races: between blocks, then within the winner. A walk along the cumulative sum would need one
    number, but any rounding in the earlier weights would then change the token.
    """
    rows, size = weights.shape
    side = noise.shape[1] // 2
    clocks = -noise.clamp_min(2**-30).log()
    blocks = pad(weights, (0, side * side - size)).view(rows, side, side)
    block = (blocks.sum(-1) / clocks[:, :side]).argmax(-1, keepdim=True)
    within = blocks.gather(1, block[..., None].expand(rows, 1, side))[:, 0]
    return (block * side + (within / clocks[:, side:]).argmax(-1, keepdim=True)).clamp_max(size - 1)
