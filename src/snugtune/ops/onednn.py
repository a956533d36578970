"""Float32 matmuls on AMD's CPUs. torch gives them to MKL, which leaves AVX-512 unused there, and oneDNN uses it."""

from functools import cache

import torch
from torch import Tensor

from snugtune.private.torch import onednn_linear

# oneDNN compiles a kernel for each shape, in about a millisecond. These many multiplications repay that: where every
# layer has the same shape, and where the shape will hardly come again.
LEAST_WORK, LEAST_RARE_WORK = 2**22, 2**27
LEAST_WEIGHT = 2**18  # A weight of these many elements repays it for any rows, such as the one of a decoding step.
SPARE = 2**21  # A copy of `a`, or a product that is to be added, has about this many elements at a time.
LEAST_ROWS = 256  # Each call arranges `b` anew, which fewer rows or columns than this would not repay.


@cache
def beats_mkl() -> bool:
    """The CPU's name decides and no timing does, so that a resumed run rounds as it did before."""
    cpu = torch.cpu.get_capabilities()
    return torch.backends.mkldnn.is_available() and cpu.get("avx512_f", False) and "AMD" in cpu.get("cpu_name", "")


def pays(a: Tensor, b: Tensor, rare: bool = False) -> bool:
    """Whether `matmul` should take a @ b, where a is (m, k) and b is (k, n). It has no backward pass."""
    if a.dtype != torch.float32 or not (a.is_cpu or a.is_meta):
        return False
    much_work = len(a) > 1 and len(a) * b.numel() >= (LEAST_RARE_WORK if rare else LEAST_WORK)
    large_weight = len(a) > 0 and not rare and b.numel() >= LEAST_WEIGHT and b.T.is_contiguous()
    if not (much_work or large_weight):
        return False
    dense = (b.is_contiguous() or b.T.is_contiguous()) and (a.is_contiguous() or b.shape[1] >= LEAST_ROWS)
    return dense and not (torch.is_grad_enabled() and (a.requires_grad or b.requires_grad)) and beats_mkl()


def matmul(a: Tensor, b: Tensor, onto: Tensor | None) -> Tensor:
    """Return a @ b, (m, n), added in place `onto` a tensor if one is given."""
    if onto is None and a.is_contiguous():
        return _product(a, b)
    out, rows = a.new_zeros(len(a), b.shape[1]) if onto is None else onto, max(LEAST_ROWS, SPARE // max(b.shape))
    for part, room in zip(a.split(rows), out.split(rows), strict=True):
        room.add_(_product(part.contiguous(), b))
    return out


def _product(a: Tensor, b: Tensor) -> Tensor:
    return a @ b if a.is_meta else onednn_linear(a.detach(), b.detach().T)
