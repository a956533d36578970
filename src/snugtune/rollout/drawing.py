"""From logits to tokens, with randomness that belongs to the sequence and not to its place in a batch."""

from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import isfinite, isqrt

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from snugtune.data.example import Placed, Span
from snugtune.families.config import output_vocabulary
from snugtune.model.network import Network

NUCLEUS = 512  # On a CPU, top_p looks among this many tokens before it sorts them all.
LEAST_TEMPERATURE = 1e-30  # Logits that are divided by less may overflow float32.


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
    images: tuple[Placed, ...] = ()  # in its prompt
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    entropy: float = 0.0
    answer: Answer | None = None
    _random: np.random.Generator | None = None
    _noise: deque[NDArray[np.float32]] = field(default_factory=deque)  # for the tokens that come next

    def __len__(self) -> int:
        return len(self.prompt) + len(self.tokens)

    def context(self) -> NDArray[np.int32]:
        return np.concatenate([self.prompt, np.array(self.tokens, np.int32)])

    def span(self) -> Span:
        return Span(self.context(), np.zeros(len(self), bool), self.images)

    def noise(self, size: int, ahead: int = 0) -> NDArray[np.float32]:
        """For the next token, or for the one `ahead` places after it: the same until that token has been added."""
        while len(self._noise) <= ahead:
            self._random = self._random or np.random.default_rng(self.key)
            self._noise.append(self._random.random(size, np.float32))
        return self._noise[ahead]

    def add(self, token: int, logprob: float, entropy: float) -> None:
        self.tokens.append(token)
        self.logprobs.append(logprob)
        self.entropy += entropy
        self._noise.popleft()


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

    @cached_property
    def _known(self) -> int:
        """How many tokens may be drawn. Output matrices are often padded past the last id that the tokenizer has."""
        network = self.network
        logits = output_vocabulary(network.config) or network.model.get_output_embeddings().weight.shape[0]
        return min(logits, network.blueprint.vocabulary or logits)

    @property
    def noise_size(self) -> int:
        """The random numbers that one token takes."""
        return 2 * (isqrt(self._known - 1) + 1) if self.sampling.temperature else 0

    def noise(self, drafts: Sequence[Draft], ahead: Collection[Draft] = ()) -> NDArray[np.float32]:
        """(drafts, `noise_size`), for each one's next token; or for the one after, if the device is `ahead`."""
        return np.stack([draft.noise(self.noise_size, draft in ahead) for draft in drafts])

    def choose(self, logits: Tensor, noise: Tensor) -> Tensor:
        """logits: (rows, vocabulary), at the temperature. Returns (rows, 3): token, log-probability, entropy.

        On a card it never waits for a value, so a CUDA graph can hold it.
        """
        logps = logits.log_softmax(-1)
        del logits
        chances = logps.exp()
        if self.sampling.temperature:
            tokens = draw(likeliest(chances[:, : self._known], self.sampling.top_k, self.sampling.top_p), noise)
        else:
            tokens = logps[:, : self._known].argmax(-1, keepdim=True)
        return torch.cat([tokens.float(), logps.gather(1, tokens), -chances.mul_(logps).nansum(-1, keepdim=True)], 1)

    def choose_after(self, hidden: Tensor, noise: Tensor) -> Tensor:
        """The same from hidden states, (rows, width), whose logits exist a chunk at a time."""
        head, chunk = self.network.head(self.temperature), self.network.plan.chunk
        chunks = zip(hidden.split(chunk), noise.split(chunk), strict=True)
        return torch.cat([self.choose(head.logits(rows), own) for rows, own in chunks])

    def add_from(self, drafts: Sequence[Draft], logits: Tensor) -> None:
        """Draw a token for each from its row of `logits`, and wait for it."""
        self.extend(drafts, self.choose(logits, self.network.device.put(self.noise(drafts))))

    def extend(self, drafts: Sequence[Draft], chosen: Tensor) -> None:
        """Append what `choose` gave, (drafts, 3), and tell the callbacks. A draft that has ended takes no more."""
        for draft, (token, logprob, entropy) in zip(drafts, chosen.tolist(), strict=True):
            if draft.answer:
                continue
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

    weights: (rows, vocabulary) probabilities, which are left as they are.
    """
    size = weights.shape[1]
    if not top_k and top_p == 1:
        return weights
    # Only a CPU can look whether the first few are enough. A card would have to be waited for.
    top = weights.topk(min(size, top_k or NUCLEUS)).values if top_k or weights.is_cpu else None
    wanted = top_p * (top if top_k and top is not None else weights).sum(-1, keepdim=True)
    if top is None or (not top_k and bool((top.sum(-1, keepdim=True) < wanted).any())):
        top = weights.sort(descending=True).values
    if top_p < 1:
        top = top.masked_fill(top.cumsum(-1) - top >= wanted, torch.inf)
    return weights.masked_fill(weights < top.amin(-1, keepdim=True), 0)


def draw(weights: Tensor, noise: Tensor) -> Tensor:
    """Draw (rows, 1) indices in proportion to weights: (rows, size). noise: (rows, 2 * ceil(sqrt(size))), uniform.

    Two exponential races: between blocks, then within the winner. A walk along the cumulative sum would need one
    number, but any rounding in the earlier weights would then change the token.
    """
    size, side = weights.shape[1], noise.shape[1] // 2
    clocks = -noise.clamp_min(2**-30).log()
    whole = size // side  # The weights are not padded to a square, which would copy them all.
    sums = [weights[:, : whole * side].unflatten(1, (whole, side)).sum(-1), weights[:, whole * side :].sum(-1, True)]
    block = (pad(torch.cat(sums, 1), (0, side - whole - 1)) / clocks[:, :side]).argmax(-1, keepdim=True)
    places = block * side + torch.arange(side, device=weights.device)
    within = weights.gather(1, places.clamp_max(size - 1)).masked_fill_(places >= size, 0)
    return (block * side + (within / clocks[:, side:]).argmax(-1, keepdim=True)).clamp_max(size - 1)
