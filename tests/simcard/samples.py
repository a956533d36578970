"""Small Triton kernels for tests/test_simcard.py and the child processes that it starts."""

import torch
import triton
import triton.language as tl


@triton.jit
def convert(x, out, size, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, at < size).to(out.dtype.element_ty), at < size)


@triton.jit
def arithmetic(a, b, out, size, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    x, y = tl.load(a + at, at < size, 1.7), tl.load(b + at)
    tl.store(out + at, tl.where(x > y, x * y + x, x - y))


@triton.jit
def matmul(a, b, out, SIDE: tl.constexpr):
    at = tl.arange(0, SIDE)[:, None] * SIDE + tl.arange(0, SIDE)
    tl.store(out + at, tl.dot(tl.load(a + at), tl.load(b + at).T))


@triton.jit
def count_up(totals, limits):
    """Each program adds 1 in place, and then loops a different number of times."""
    at = totals + tl.program_id(0)
    tl.store(at, tl.load(at) + 1)
    for step in range(tl.load(limits + tl.program_id(0))):
        tl.store(at, tl.load(at) + step)


@triton.jit
def multiples(x, twice, unused, thrice, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(thrice + at, 3 * tl.load(x + at))
    tl.store(twice + at, 2 * tl.load(x + at))


def multiples_of_one() -> list[list[float]]:
    """Two programs each write one 2 and one 3 over zeros."""
    twice, thrice = torch.zeros(2, 2, device="cuda")
    multiples[(2,)](torch.ones(2, device="cuda"), twice, None, thrice, BLOCK=1, num_warps=1)
    return [twice.tolist(), thrice.tolist()]
