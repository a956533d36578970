"""Whether a fast path's tensors are its twin's, up to the rounding that their dtype allows."""

from collections.abc import Mapping

import torch
from torch import Tensor

# In units of a dtype's precision. Rounding once gives about 0.2 overall, and 0.5 in the worst place.
OVERALL, WORST = 3, 16
CODED = 2**-6  # the precision that is asked of values in 8 bits
_FINEST = 2**-15  # float32 sums differ by their order, and a card's exp and rsqrt are approximations
_AT_ONCE = 2**22  # elements


def precision(dtype: torch.dtype) -> float:
    return max(torch.finfo(dtype).eps, _FINEST)


def mismatch(found: Mapping[str, Tensor], expected: Mapping[str, Tensor], unit: float) -> str | None:
    """What is wrong with the first tensor that is wrong. `unit` is the `precision` of the work that made them.

    Each tensor is judged alone, both as a whole and element by element, since one wrong tile is lost in a norm.
    """
    for name, wanted in expected.items():
        if name not in found or found[name].shape != wanted.shape:
            return f"{name} has the wrong shape"
        overall, worst = _errors(found[name], wanted)
        if not overall < torch.inf:
            return f"{name} is not finite"
        if overall > OVERALL * unit:
            return f"{name} is off by {overall:.1%}, where rounding explains {OVERALL * unit:.2%}"
        if worst > WORST * unit:
            return f"part of {name} is off by {worst:.1%}, where rounding explains {WORST * unit:.2%}"
    return None


def _errors(found: Tensor, expected: Tensor) -> tuple[float, float]:
    """The error as a share of the whole; and the largest as a share of its element plus what is typical around it."""
    found, expected = (x.detach().reshape(-1, x.shape[-1]) for x in (found, expected))
    size = torch.linalg.vector_norm(expected, dtype=torch.float32).clamp_min(1e-30)
    typical, rows = size / expected.numel() ** 0.5, max(1, _AT_ONCE // expected.shape[1])
    squares, worst = [], []
    for ours, theirs in zip(found.split(rows), expected.split(rows), strict=True):
        error, theirs = (ours.float() - theirs).abs_(), theirs.float()
        around = theirs.square().mean(1, keepdim=True).sqrt_().maximum(typical)
        squares.append(error.square().sum())
        worst.append(error.div_(theirs.abs() + around).max())
    return float(torch.stack(squares).sum().sqrt() / size), float(torch.stack(worst).max())
