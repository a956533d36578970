"""INT8 matmuls beside their formula, written out in float64 with a Hadamard matrix built by doubling."""

from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch

from snugtune.ops import int8, quantized
from snugtune.ops.candidates import candidates
from snugtune.ops.operands import LinearWeight, LoraTerm, Norm
from snugtune.ops.plain import Plain


def rotation(width):
    block = np.ones((1, 1))
    while len(block) < (16 if width % 64 else 64):
        block = np.block([[block, block], [block, -block]]) / np.sqrt(2)
    return torch.from_numpy(np.kron(np.eye(width // len(block)), block))


def rounded(x):
    scales = x.abs().amax(1, keepdim=True) / 127
    return (x / scales).round(), scales


def formula(x, weight, backward):
    x, h = x.cpu().double(), rotation(weight.shape[1])
    codes, scales = rounded(weight.cpu().double() @ h)
    rows, row_scales = rounded(x * scales.T if backward else x @ h)
    return (rows @ codes * row_scales) @ h if backward else rows @ codes.T * row_scales * scales.T


def drawn(seed, tokens, shape, backward):
    """Rows of very different sizes, in both the input and the weight."""
    torch.manual_seed(seed)
    x, weight = torch.randn(tokens, shape[not backward]), torch.randn(shape) / 20
    return x * torch.randn(tokens, 1).exp(), weight * torch.randn(shape[0], 1).exp()


def frozen(weight, device="cpu"):
    codes, scales = quantized.quantize(weight, "int8")
    return LinearWeight(codes.to(device), scales.to(device), tuple(weight.shape), "int8")


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("seed", range(6))
def test_a_product_is_its_formula_whether_simulated_or_not(seed, backward):
    rng = np.random.default_rng(seed)
    x, weight = drawn(seed, int(rng.integers(1, 40)), (16 * rng.integers(1, 13, 2)).tolist(), backward)
    expected, exact = formula(x, weight, backward), x @ (weight if backward else weight.T)
    for ops in (Plain(), Plain(multiplies_int8=int8.cpu_multiplies())):
        assert tiny.distance(ops.linear(x, frozen(weight), x.dtype, backward), expected) < 1e-3
    assert 3e-3 < tiny.distance(expected, exact) < 0.03  # So the bound above tells rounding from none.


def test_the_rotation_spreads_an_outlier():
    torch.manual_seed(0)
    x, weight = torch.randn(30, 256), torch.randn(64, 256)
    x[:, 7], weight[:, 7] = 100, 0
    unrotated = torch.mul(*rounded(x)) @ torch.mul(*rounded(weight)).T
    found = Plain().linear(x, frozen(weight), x.dtype, False)
    assert tiny.distance(found, x @ weight.T) < 0.5 * tiny.distance(unrotated, x @ weight.T)


@pytest.mark.parametrize("width", [128, 48])
def test_a_dequantised_weight_is_rotated_back(width):
    weight, h = drawn(0, 1, (32, width), False)[1], rotation(width)
    found = Plain().dequantize(frozen(weight), weight)
    assert tiny.distance(found, torch.mul(*rounded(weight.double() @ h)) @ h) < 1e-4


def test_only_weights_that_can_be_multiplied_exactly_are_held_in_int8():
    assert 127**2 * 133_136 < 2**31 < 127**2 * 133_152
    shapes = (133_136, 16), (133_152, 16), (16, 133_152), (64, 72)
    assert [quantized.can_hold(shape, "int8") for shape in shapes] == [True, False, False, False]


def test_a_cpu_whose_sums_saturate_is_not_trusted(monkeypatch):
    monkeypatch.setattr(int8, "cpu_has_vnni", lambda: True)
    for most, trusted in ((2**31 - 1, True), (2**15 - 1, False)):
        monkeypatch.setattr(int8, "int_mm", lambda a, b, most=most: (a.long() @ b.long()).clamp(-most, most).int())
        assert int8.cpu_multiplies.__wrapped__() == trusted


def on_the_card():
    """Yield the dtype, and the operations with each candidate for the matmul."""
    device = tiny.card()
    dtype = torch.bfloat16 if device.abilities.bfloat16 else torch.float16
    for name in candidates(device.abilities, dtype)["int8_matmul"]:
        device.kernels = replace(device.kernels, int8_matmul=name)
        yield dtype, device.operations(True)


@pytest.mark.gpu
@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(("tokens", "shape"), [(3, (80, 192)), (140, (320, 48)), (1100, (144, 320))])
def test_each_candidate_on_the_card_gives_the_formula(tokens, shape, backward):
    x, weight = drawn(0, tokens, shape, backward)
    for dtype, ops in on_the_card():
        found = ops.linear(x.to("cuda", dtype), frozen(weight, "cuda"), dtype, backward)
        assert tiny.distance(found, formula(x.to(dtype), weight, backward)) < max(torch.finfo(dtype).eps / 2, 2e-3)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tokens", "rank", "added", "backward"), [(3, 5, (80,), False), (140, 48, (140, 80), False), (140, 24, None, True)]
)
def test_each_candidate_adds_the_lora_term_and_a_bias_or_a_residual(tokens, rank, added, backward):
    x, weight = drawn(1, tokens, (80, 192), backward)
    low, up = torch.randn(tokens, rank + 8), torch.randn(weight.shape[backward], rank).T / 4
    add = torch.randn(added) if added else None
    for dtype, ops in on_the_card():
        wider, *others = (each if each is None else each.to("cuda", dtype) for each in (low, up, add))
        term = LoraTerm(wider[:, :rank], *others)
        found = ops.adapted_linear(x.to("cuda", dtype), frozen(weight, "cuda"), dtype, backward, term)
        expected = formula(x.to(dtype), weight, backward) + term.low.cpu().double() @ term.up.cpu().double()
        assert tiny.distance(found, expected + (add.to(dtype) if added else 0)) < max(torch.finfo(dtype).eps, 2e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("width", [576, 80])
def test_the_norm_also_gives_its_result_rotated_and_rounded(width):
    (dtype, ops), (x, gain) = next(on_the_card()), torch.randn(2, 9, width, generator=torch.manual_seed(0)).bfloat16()
    _, (codes, scales) = ops.norm(x.to("cuda", dtype), Norm(gain[0].to("cuda", dtype), 0.01, 0.0), round_to="int8")
    normed = x.double() / (x.double().square().mean(1, keepdim=True) + 0.01).sqrt() * gain[0].double()
    expected = rounded(normed @ rotation(width))
    assert (codes.cpu() != expected[0]).float().mean() < 0.002 and tiny.distance(scales, expected[1][:, 0]) < 1e-5


@pytest.mark.gpu
@pytest.mark.parametrize("backward", [False, True])
def test_an_overflow_stays_in_its_row_and_is_not_lost(backward):
    """Loss scaling depends on it, and INT8 has no such values of its own."""
    x, weight = drawn(0, 4, (64, 64), backward)
    x[0, 5], x[1, 9], x[2] = torch.nan, torch.inf, 0
    for dtype, ops in (*on_the_card(), (torch.float32, Plain(on_card=True))):
        found = ops.linear(x.to("cuda", dtype), frozen(weight, "cuda"), dtype, backward).cpu()
        assert found.isfinite().all(1).tolist() == [False, False, True, True] and not found[2].any()


@pytest.mark.gpu
def test_decoding_never_copies_the_weight():
    x, weight = drawn(0, 2, (1024, 1024), False)
    for dtype, ops in on_the_card():
        rows, held = x.to("cuda", dtype), frozen(weight, "cuda")
        ops.linear(rows, held, dtype, False)  # A library's first call makes its workspace.
        torch.cuda.reset_peak_memory_stats()
        ops.linear(rows, held, dtype, False)
        taken = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
        assert (taken < weight.numel() / 4) == ops.multiplies_int8
