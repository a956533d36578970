"""Tokens that end a turn but were never trained, and the rows of the output matrix that make them learnable.

Pre-training leaves every unused token with nearly the same row. No hidden state can then favour one over the others,
so adapters cannot teach the model to write it. A row of its own, even a random one, is enough.
"""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from snugtune.ops.device import Device

_ALIKE = 0.05  # of the mean row's norm. SmolLM2's <|im_end|> is 0.02 from a twin; sampled others, 0.1 or more.


def untrained_among(tokens: Sequence[int], stops: Sequence[int], rows: Callable[[], Iterator[Tensor]]) -> list[int]:
    """Those that have a twin which is not one of the `stops`. `rows` gives the matrix in slices, and is read twice."""
    own: dict[int, Tensor] = {}
    done, norms = 0, 0.0
    for part in rows():
        own |= {token: part[token - done].float().clone() for token in tokens if 0 <= token - done < len(part)}
        done, norms = done + len(part), norms + part.float().norm(dim=1).sum().item()
    wanted, mean_norm = torch.stack([own[token] for token in tokens]), norms / done
    nearest, done = torch.full((len(tokens),), torch.inf), 0
    for part in rows():
        distances = torch.cdist(wanted, part.float())
        distances[:, [token - done for token in (*tokens, *stops) if 0 <= token - done < len(part)]] = torch.inf
        nearest, done = torch.minimum(nearest, distances.amin(1)), done + len(part)
    return [token for token, distance in zip(tokens, nearest.tolist(), strict=True) if distance <= _ALIKE * mean_norm]


def fresh_rows(tokens: Sequence[int], rows: Iterator[Tensor], seed: int) -> Tensor:
    """(tokens, hidden): the mean row, plus a random direction as long as rows are on average."""
    total, norms, count = torch.zeros(()), 0.0, 0
    for part in rows:
        total, count = total + part.sum(0, dtype=torch.float32), count + len(part)
        norms += part.float().norm(dim=1).sum().item()
    directions = torch.stack([torch.randn(total.shape, generator=Device("cpu").generator(seed, t)) for t in tokens])
    return (total + norms * directions / directions.norm(dim=1, keepdim=True)) / count


def with_rows(slices: Iterator[Tensor], tokens: Sequence[int], rows: Tensor) -> Iterator[Tensor]:
    """A matrix's slices, with these tokens' rows replaced."""
    ids, done = torch.tensor(list(tokens)), 0
    for part in slices:
        here = (ids >= done) & (ids < done + len(part))
        yield part.float().index_copy(0, ids[here] - done, rows[here].float()) if here.any() else part
        done += len(part)
