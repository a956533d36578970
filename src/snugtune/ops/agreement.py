"""Whether a fast path's tensors are its twin's, up to the rounding that their dtype allows."""

from collections.abc import Mapping
from math import isfinite
from statistics import median

import torch
from torch import Tensor

Tensors = Mapping[str, Tensor]
# In units of a dtype's precision. Rounding once gives about 0.2 overall, and 0.5 in the worst place.
OVERALL, WORST = 3, 16
SCATTER = 12  # This many units are allowed to a whole pass through one layer, where rounding gives 1 to 3.
MAGNIFIED = 4  # A pass is rounded in many places, so it may move this many times as far as one perturbation does.
PRECISION_8BIT = 2**-6  # This stands in for `precision` where values pass through 8 bits.
_FINEST = 2**-15  # Sums in float32 differ by their order, and a card's exp and rsqrt are approximations.
_NEGLIGIBLE, _LEAST_SCATTER = 0.1, 0.01
_AT_ONCE = 2**22  # elements


def precision(dtype: torch.dtype) -> float:
    """Return the relative error of rounding to `dtype`, which is the unit of the tolerances above."""
    return max(torch.finfo(dtype).eps, _FINEST)


def mismatch(name: str, found: Tensor, expected: Tensor, unit: float, floor: float = 0.0) -> str | None:
    """Say what is wrong with an operation's result, if anything. `unit` is the `precision` of the work that made it.

    It is judged both as a whole and element by element, since one wrong tile is lost in a norm. No element is asked
    to be more precise than one of the size `floor`.
    """
    if found.shape != expected.shape:
        return f"{name} has the wrong shape"
    overall, worst = _errors(found, expected, floor)
    if not overall < torch.inf:
        return f"{name} is not finite"
    if overall > OVERALL * unit:
        return f"{name} is off by {overall:.1%}, where rounding explains {OVERALL * unit:.2%}"
    if worst > WORST * unit:
        return f"part of {name} is off by {worst:.1%}, where rounding explains {WORST * unit:.2%}"
    return None


def drift(found: Tensors, expected: Tensors, unit: float, perturbed: Tensors | None = None) -> str | None:
    """Say what is wrong with the tensors of a whole pass, if anything. Both sides were rounded many times over.

    That noise points every way, so a tensor may scatter much further from its twin than it may be scaled along it.
    `perturbed` is the plain pass again after a change as small as rounding, for models that magnify such changes.
    """
    sizes = {name: float(x.double().square().mean().sqrt()) for name, x in expected.items() if x.numel()}
    if not (
        any(sizes.values()) and isfinite(sum(sizes.values()))
    ):  # Then the plain pass gives nothing to compare with.
        return None
    # What is zero but for rounding, such as the gradient of the keys' bias, is all noise.
    floor = _NEGLIGIBLE * median(filter(None, sizes.values()))

    def apart(name: str, other: Tensors) -> tuple[float, float]:
        wanted, squares = expected[name].double(), max(sizes[name], floor) ** 2
        error = other[name].double() - wanted
        return float((error.square().mean() / squares).sqrt()), abs(float((error * wanted).mean() / squares))

    for name in sizes:
        scatter, scaling = apart(name, found)
        if not isfinite(scatter):
            return f"{name} is not finite"
        base, noise = max(SCATTER * unit, _LEAST_SCATTER), apart(name, perturbed)[0] if perturbed else 0.0
        if scatter > max(base, MAGNIFIED * noise) or scaling > max(base / 4, MAGNIFIED / 2 * noise):
            return f"{name} is off by {scatter:.1%}"
    return None


def _errors(found: Tensor, expected: Tensor, floor: float) -> tuple[float, float]:
    """Return the error's norm as a share of the tensor's, and the worst error in one element. Both are (..., width).

    An element's error is a share of its own size plus the typical size in its row.
    """
    found, expected = (x.detach().reshape(-1, x.shape[-1]) for x in (found, expected))
    size = torch.linalg.vector_norm(expected, dtype=torch.float32).clamp_min(1e-30)
    typical, rows = (size / expected.numel() ** 0.5).clamp_min(floor), max(1, _AT_ONCE // expected.shape[1])
    squares, worst = [], []
    for ours, theirs in zip(found.split(rows), expected.split(rows), strict=True):
        error, theirs = (ours.float() - theirs).abs_(), theirs.float()
        around = theirs.square().mean(1, keepdim=True).sqrt_().maximum(typical)
        squares.append(error.square().sum())
        worst.append(error.div_(theirs.abs() + around).max())
    return float(torch.stack(squares).sum().sqrt() / size), float(torch.stack(worst).max())
