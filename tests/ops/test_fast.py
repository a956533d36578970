"""Each Triton kernel beside its plain twin, which works in float32 on the CPU."""

from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from snugtune.engine import hardware
from snugtune.ops import fp8, quantized
from snugtune.ops.candidates import candidates
from snugtune.ops.logprobs import Head, token_logprobs
from snugtune.ops.masks import token_keys
from snugtune.ops.operands import Dropout, Factors, GateAdapters, GradSums, LinearWeight, LogitTransform, Norm, Rotation
from snugtune.ops.plain import Plain
from snugtune.spec.kernels import Kernels
from snugtune.tuning.bench import Bench, Trial
from snugtune.tuning.cases import MethodCase

TOKENS = 70
FP8_ERROR = 0.03  # e4m3 has three bits of mantissa


def fast(*plain):
    """Every operation's first candidate, except for the `plain` ones."""
    device = tiny.card()
    device.kernels = replace(device.kernels, **dict.fromkeys(plain, "plain"))
    return device.operations(True)


def keys(like):
    """Of one row that repeats a token, where keys are likeliest to be alike."""
    found = token_keys(np.full(TOKENS, 5), np.arange(TOKENS), np.full(TOKENS, TOKENS), 3)
    return torch.from_numpy(found).to(like.device)


@pytest.fixture
def noise(triton):
    torch.manual_seed(0)
    return lambda *shape, size=1.0: (size * torch.randn(shape)).to(triton[0].torch, triton[1])


@pytest.fixture
def with_fp8(triton):
    if not triton[0].abilities.fp8:
        pytest.skip("needs Ada or newer")
    return fast()


def exact(value):
    def copy(x):
        return (
            x.detach()
            .to("cpu", torch.float32 if x.is_floating_point() else x.dtype, copy=True)
            .requires_grad_(x.requires_grad)
        )

    return tree_map_only(torch.Tensor, copy, value)


@torch.no_grad()
def assert_twins(name, *arguments):
    copies = exact(arguments)
    expected, found = getattr(Plain(), name)(*copies), getattr(fast(), name)(*arguments)
    for ours, theirs in zip(tree_leaves(found), tree_leaves(expected), strict=True):
        assert ours is theirs is None or tiny.distance(ours, theirs) < torch.finfo(arguments[0].dtype).eps
    return arguments, copies


def decoded(rows):
    assert 200 < fp8.values(rows[0]).abs().amax(1).min() <= 448
    return fp8.values(rows[0]) * rows[1][:, None]


@pytest.mark.parametrize(("width", "offset", "trained"), [(64, 0.0, False), (576, 1.0, True)])
def test_norms(width, offset, trained, noise):
    norm = Norm(noise(width).requires_grad_(trained), 0.01, offset)
    x, grad, add = (noise(TOKENS, width) for _ in range(3))
    assert_twins("norm", x, norm, add if trained else None)
    assert_twins("norm_backward", grad, x, norm, None if trained else add, True)


@pytest.mark.parametrize(("heads", "keys", "size", "normed"), [(4, 2, 16, False), (3, 1, 96, True)])
def test_rotation(heads, keys, size, normed, noise):
    angles = noise(TOKENS, size // 2).repeat(1, 2)
    norms = (Norm(noise(size).requires_grad_(), 0.01, 1.0), Norm(noise(size).requires_grad_(), 0.01, 1.0))
    rotation = Rotation(angles.cos(), angles.sin(), heads, keys, norms if normed else None)
    qkv, grads = noise(TOKENS, (heads + 2 * keys) * size), tuple(noise(TOKENS, n, size) for n in (heads, keys, keys))
    assert_twins("rotate", qkv, rotation)
    with torch.no_grad():
        found, expected = (
            fast().rotate_backward(grads, qkv, rotation),
            Plain().rotate_backward(*exact((grads, qkv, rotation))),
        )
    for ours, theirs in zip((found[0], *found[1]), (expected[0], *expected[1]), strict=normed):
        assert tiny.distance(ours, theirs) < torch.finfo(qkv.dtype).eps


@pytest.mark.parametrize("kind", ["silu", "gelu", "gelu_tanh"])
def test_gates(kind, noise):
    gu = noise(TOKENS, 2 * 80)
    assert_twins("gate", gu, kind)
    _, copies = assert_twins("gate_backward", noise(TOKENS, 80), gu, kind)
    assert tiny.distance(gu, copies[1]) < torch.finfo(gu.dtype).eps


@pytest.mark.parametrize("plain", [(), ("adapters",)], ids=["kernel", "twin"])
@pytest.mark.parametrize(("outputs", "rank"), [((90,), 16), ((300, 40), 5), ((64, 17, 17), 24), ((8,) * 4, 2)])
def test_joined_adapters_and_their_gradients_equal_autograds(outputs, rank, plain, noise, triton):
    ops, dtype = fast(*plain), triton[1]
    own = tuple(Factors(noise(rank, 72).float(), noise(size, rank).float()) for size in outputs)
    leaves = [x.requires_grad_() for x in tree_leaves(exact(own))]
    expected = 0.5 * torch.cat(leaves[::2]), torch.block_diag(*leaves[1::2])
    for ours, theirs in zip(ops.join_adapters(own, 0.5, dtype), expected, strict=True):
        assert ours.dtype == dtype and torch.equal(ours.cpu().float(), theirs)
    following = Factors(noise(rank, 1100).float(), noise(33, rank).float())
    both = tree_leaves(ops.join_with_next(own, following, 0.5, dtype))
    for ours, theirs in zip(both, (*expected, 0.5 * following.a.cpu(), following.b.cpu()), strict=True):
        assert ours.dtype == dtype and torch.equal(ours.cpu().float(), theirs)

    d_a, d_b = noise(72, len(outputs) * rank).T, noise(*expected[1].shape)
    grads = torch.autograd.grad(expected, leaves, exact([d_a, d_b]))
    diagonal = torch.cat([part[:, i * rank : (i + 1) * rank] for i, part in enumerate(d_b.split(outputs))])
    for layout in (d_b, diagonal):
        ops.add_adapter_grads(own, Factors(d_a, layout), 0.5)
    for total, start, grad in zip(tree_leaves(own), leaves, grads, strict=True):
        torch.testing.assert_close(total.cpu(), start + 2 * grad)


def each_lora_grads(triton):
    device = tiny.card()
    for name in candidates(device.abilities, triton[1])["lora_grads"]:
        device.kernels = replace(device.kernels, lora_grads=name)
        yield device.operations(True)


def assert_added(sums, before, expected, dtype):
    for total, start, grad in zip(tree_leaves(sums), tree_leaves(before), expected, strict=True):
        assert not total.numel() or tiny.distance(total.cpu() - start, grad) < torch.finfo(dtype).eps


@pytest.mark.parametrize(
    ("outputs", "rank", "trained"), [((90,), 16, 16), ((100, 40), 5, 3), ((64, 17, 17), 24, 24), ((8,) * 4, 2, 2)]
)
def test_loras_gradients_are_added_to_each_adapters_own_sums(outputs, rank, trained, noise, triton):
    """Ranks past the `trained` ones are an earlier run's. `d_low` is a part of a wider tensor."""
    tokens, ranks = 140, len(outputs) * rank
    x, grad, low = noise(tokens, 72), noise(tokens, sum(outputs)), noise(tokens, ranks)
    d_low, expected = noise(tokens, ranks + 8)[:, :ranks], []
    for parts in zip(
        exact(d_low).split(rank, 1), exact(grad).split(outputs, 1), exact(low).split(rank, 1), strict=True
    ):
        expected += [0.5 * parts[0][:, :trained].T @ exact(x), parts[1].T @ parts[2][:, :trained]]
    for ops in each_lora_grads(triton):
        sums = tuple(Factors(noise(trained, 72).float(), noise(size, trained).float()) for size in outputs)
        before = exact(sums)
        ops.add_lora_grads(GradSums(sums, 0.5), x, d_low, grad, low)
        assert_added(sums, before, expected, x.dtype)


@pytest.mark.parametrize(("linears", "rank", "trained", "of_down"), [(2, 16, 16, 16), (1, 5, 5, 2), (2, 6, 4, 0)])
def test_an_mlps_six_gradients_are_added_to_their_sums(linears, rank, trained, of_down, noise, triton):
    width, hidden = 100, 72
    x, grad, by_column = noise(TOKENS, hidden), noise(TOKENS, hidden), noise(11, 3, width, rank).float()
    d_low, down_low = noise(TOKENS, (linears + 1) * rank).split([linears * rank, rank], 1)
    columns, expected = exact(by_column).sum(0), []
    for part, d_b in zip(exact(d_low).chunk(linears, 1), columns[:2].flatten(0, 1).chunk(linears), strict=True):
        expected += [0.5 * part[:, :trained].T @ exact(x), d_b[:, :trained]]
    expected += [3 * columns[2, :, :of_down].T, exact(grad).T @ exact(down_low)[:, :of_down]]
    for ops in each_lora_grads(triton):
        shapes = [((trained, hidden), (2 * width // linears, trained))] * linears
        sums = [
            Factors(noise(*a).float(), noise(*b).float()) for a, b in (*shapes, ((of_down, width), (hidden, of_down)))
        ]
        before, gate_up, down = exact(sums), GradSums(tuple(sums[:-1]), 0.5), GradSums((sums[-1],), 3.0)
        ops.add_mlp_lora_grads(gate_up, down, x, d_low, grad, down_low, by_column)
        assert_added(sums, before, expected, x.dtype)


@pytest.mark.parametrize(("rank", "linears", "as_fp8"), [(16, 2, False), (5, 1, False), (24, 2, True)])
def test_the_adapted_gate_equals_autograd(rank, linears, as_fp8, noise, request):
    ops, width = request.getfixturevalue("with_fp8") if as_fp8 else fast(), 208
    halves = [noise(width, rank, size=0.2) for _ in range(2)]
    b = torch.block_diag(*halves) if linears == 2 else torch.cat(halves)
    adapters = GateAdapters(noise(TOKENS, linears * rank), b, noise(rank, width, size=0.2))
    gu, grad, d_low = noise(TOKENS, 2 * width), noise(TOKENS, width), noise(TOKENS, rank)
    scales = noise(2 * width).float().abs() if as_fp8 else None
    leaves = [x.requires_grad_() for x in exact([gu, *adapters])]
    gate, up = (leaves[0] + leaves[1] @ leaves[2].T).chunk(2, 1)
    gated = torch.nn.functional.silu(gate) * up
    down_low = gated @ leaves[3].T
    d_gu, d_first_low, d_b, d_a = torch.autograd.grad([gated, down_low], leaves, exact([grad, d_low]))
    d_b = d_b if linears == 1 else torch.cat([d_b[:width, :rank], d_b[width:, rank:]])

    found, low = ops.lora_gate(gu, adapters, "silu", as_fp8)
    back = ops.lora_gate_backward(grad, d_low, gu, adapters, "silu", scales)
    close = 2 * torch.finfo(gu.dtype).eps
    assert tiny.distance(decoded(found) if as_fp8 else found, gated) < (FP8_ERROR if as_fp8 else close)
    assert tiny.distance(decoded(back.d_gate_up) / scales if as_fp8 else back.d_gate_up, d_gu) < (
        FP8_ERROR if as_fp8 else close
    )
    by_column = torch.stack([*d_b.chunk(2), d_a.T])
    found = low, back.d_low, back.by_column.sum(0), back.down_low
    for ours, theirs in zip(found, (down_low, d_first_low, by_column, down_low), strict=True):
        assert tiny.distance(ours, theirs) < close


@pytest.mark.parametrize("rank", [5, 48, 80])
def test_widening(rank, noise):
    low = noise(TOKENS, rank)
    assert_twins("lora_up", noise(TOKENS, 200), low, noise(200, rank).T, noise(TOKENS, 200), None)
    assert_twins("lora_up", noise(TOKENS, 200), low, noise(rank, 200), noise(200), None)


@pytest.mark.parametrize("plain", [(), ("lora_up",), ("lora_down",), ("lora_down", "dropout"), None])
def test_dropout_has_one_mask_a_sibling_in_all_three_products_whichever_are_kernels(plain, noise):
    ops, dropout, width, rank = (
        Plain(on_card=True) if plain is None else fast(*plain),
        Dropout(0.25, 7, 2, keys(noise(1))),
        200,
        8,
    )
    x, a, grad = noise(TOKENS, width), noise(2 * rank, width), noise(TOKENS, 2 * rank)
    picks = torch.eye(2).to(x)
    masks = [
        ops.lora_up(torch.zeros_like(x), pick.repeat(TOKENS, 1), x.new_ones(2, width), None, dropout) for pick in picks
    ]
    for first, second in [masks, (masks[0][1:], masks[0][:-1]), (masks[0][:, 1:], masks[0][:, :-1])]:
        assert first.float().mean().item() == pytest.approx(0.75, abs=0.015)
        assert (first * second).float().mean().item() == pytest.approx(0.75**2, abs=0.02)
    leaves = [tensor.requires_grad_() for tensor in exact([x, a])]
    low = torch.cat(
        [(leaves[0] * exact(mask)) @ part.T for mask, part in zip(masks, leaves[1].chunk(2), strict=True)], 1
    )
    found = (
        ops.lora_down(x, a, dropout),
        ops.lora_up(torch.zeros_like(x), grad, a, None, dropout),
        ops.dropout_lora_down_backward(grad, x, dropout),
    )
    for ours, theirs in zip(found, (low, *torch.autograd.grad(low, leaves, exact(grad))), strict=True):
        assert tiny.distance(ours, theirs) < 2 * torch.finfo(x.dtype).eps


def test_fp8_codes(noise, with_fp8):
    x, weights = noise(TOKENS, 2100), noise(2100).float()
    ours, theirs = with_fp8.to_8bit(x, "fp8", weights), Plain().to_8bit(x, "fp8", weights)
    assert torch.equal(ours[1], theirs[1]) and tiny.distance(decoded(ours), x * weights) < FP8_ERROR
    normed, rows = with_fp8.norm(x, Norm(weights, 0.01, 0.0), round_to="fp8")
    assert tiny.distance(decoded(rows), normed) < FP8_ERROR
    codes = ours[0].view(torch.uint8)
    transposed, ones = with_fp8.transpose(codes, "fp8")
    assert torch.equal(transposed, codes.T) and ones.tolist() == [1] * 2100


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("backward", [False, True])
def test_the_cards_fp8_product_is_the_simulated_one(backward, dtype):
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs Ada or newer")
    torch.manual_seed(0)
    weight, x = torch.randn(2048, 2048, device="cuda") / 50, torch.randn(TOKENS, 2048, device="cuda").to(dtype)
    frozen = LinearWeight(*quantized.quantize(weight, "fp8"), (2048, 2048), "fp8")
    assert tiny.distance(*(ops.linear(x, frozen, dtype, backward) for ops in (fast(), Plain()))) < 0.01


@pytest.mark.parametrize("kind", ["nf4", "fp4"])
def test_four_bit_weights(kind, noise):
    weight = noise(72, 200)
    frozen = LinearWeight(*quantized.quantize(weight, kind), (72, 200), kind)
    assert (
        tiny.distance(fast().dequantize(frozen, weight), Plain().dequantize(frozen, weight))
        < torch.finfo(weight.dtype).eps
    )


@pytest.mark.parametrize(("width", "shape"), [(301, LogitTransform()), (20000, LogitTransform(0.5, 3.0, 0.7))])
def test_logprobs(width, shape, noise):
    product = noise(5, width, size=3)
    assert_twins("logprobs", product, torch.randint(width, (5,), device=product.device), shape, True, True)


def test_logits_with_room_after_them_and_an_unaligned_vocabulary_give_autograds_gradients(noise):
    hidden, weight = noise(9, 32).requires_grad_(), noise(259, 32, size=0.3).requires_grad_()
    targets = torch.tensor([0, 258, 257, 255, 256, 3, 4, 5, 6])
    for trained in (True, False):
        head = Head(weight.requires_grad_(trained), None, LogitTransform(), fast())
        assert head._raw_logits(hidden).stride(0) == 272
        logps = token_logprobs(hidden, targets.to(hidden.device), head, 4)[0]
        leaves = exact([hidden, weight])
        expected = (leaves[0] @ leaves[1].T).log_softmax(-1).gather(1, targets[:, None])[:, 0]
        grads = (
            torch.autograd.grad(y.sum(), xs[: 1 + trained]) for y, xs in ((logps, [hidden, weight]), (expected, leaves))
        )
        for ours, theirs in ((logps, expected), *zip(*grads, strict=True)):
            assert tiny.distance(ours, theirs) < 2 * torch.finfo(hidden.dtype).eps


def test_only_the_forward_fp8_matmul_accumulates_fast(noise, with_fp8, monkeypatch):
    asked, scaled_mm = [], torch._scaled_mm
    monkeypatch.setattr(torch, "_scaled_mm", lambda *a, **k: asked.append(k["use_fast_accum"]) or scaled_mm(*a, **k))
    frozen, x = LinearWeight(*quantized.quantize(noise(64, 64), "fp8"), (64, 64), "fp8"), noise(TOKENS, 64)
    for backward in (False, True):
        with_fp8.linear(x, frozen, x.dtype, backward)
    assert asked == [True, False]


def test_the_twin_draws_the_kernels_very_masks(noise):
    x = noise(TOKENS, 2100).abs() + 1
    ours, twin = (ops.apply_dropout(x, Dropout(0.3, 2**30 + 5, 2, keys(x)), 1) for ops in (fast(), Plain(on_card=True)))
    assert torch.equal(ours, twin) and (ours == 0).float().mean().item() == pytest.approx(0.3, abs=0.01)


def test_every_other_tiling_of_the_gate_and_of_lora_is_right_too(triton, noise):
    offered = candidates(triton[0].abilities, triton[1])
    calls = {
        "gate": ("gate", (noise(TOKENS, 600), "silu")),
        "lora_up": (
            "lora_up",
            (noise(TOKENS, 200), noise(TOKENS, 16), noise(16, 200), None, Dropout(0.2, 1, 2, keys(noise(1)))),
        ),
        "lora_gate": (
            "lora_gate_backward",
            (
                noise(140, 80),
                noise(140, 8),
                noise(140, 160),
                GateAdapters(noise(140, 16), noise(160, 16), noise(8, 80)),
                "silu",
                None,
            ),
        ),
    }
    for operation, (method, arguments) in calls.items():
        assert len(offered[operation]) > 2
        for name in offered[operation][1:]:
            case, card = MethodCase.of(operation, False, method, arguments, {}), hardware.this_card()
            assert (
                Bench(card, 0, card.memory).trial(Kernels().using(operation, name), triton[1], [case], False) == Trial()
            )
