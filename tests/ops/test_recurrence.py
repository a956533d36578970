from itertools import accumulate, pairwise

import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import conv1d, silu

from snugtune.ops import fla, scans, tilings
from snugtune.ops.device import Device
from snugtune.ops.operands import Norm, PerHead
from snugtune.ops.plain import Plain
from snugtune.ops.recurrence import Chunked, DeltaHeads
from snugtune.ops.scans import Scans

CPU = Device("cpu")
# Among these are a trunk and branches shorter than a convolution, and spans that end on and just past a chunk.
FOREST = [[130], [1, 2, 5], [65, 1, 70], [64]]
forests = st.lists(st.lists(st.integers(1, 70), min_size=1, max_size=3), min_size=1, max_size=3)


def bounds_of(lengths):
    roots = accumulate(map(sum, lengths), initial=0)
    return [[*accumulate(tree, initial=root)] for tree, root in zip(lengths, roots, strict=False)]


def by_sequence(trees, work, *inputs):
    """Each token's output, from running every sequence alone with its own copy of its trunk."""
    outputs = []
    for tree in trees:
        for start, end in pairwise(tree):
            path = [*range(tree[0], min(start, tree[1])), *range(start, end)]
            outputs.append(work(*(x[path] for x in inputs))[start - end :])
    return torch.cat(outputs)


def token_by_token(qkv, decay, beta, heads, state=0.0):
    """The rule as its paper gives it. Returns the outputs, and the last state."""
    q, k, v = heads.split(qkv)
    q, k = (x / (x.square().sum(-1, True) + 1e-6).sqrt() for x in (q, k))
    q, k = (x.repeat_interleave(heads.values // heads.keys, 1) for x in (q, k))
    state, outputs = torch.zeros(heads[1:]) + state, []
    for query, key, value, fading, rate in zip(q, k, v, decay.exp(), beta, strict=True):
        state = state * fading[:, None, None]
        state = state + key[..., None] * (rate[:, None] * (value - (key[..., None] * state).sum(1)))[:, None]
        outputs.append((query[..., None] * state).sum(1) / heads.key_size**0.5)
    return torch.stack(outputs), state


def assert_alike(ours, theirs, inputs, device, dtypes, tolerance):
    """In the output, and in each input's gradient."""
    exact = [x.to(dtype).float().requires_grad_() for x, dtype in zip(inputs, dtypes, strict=True)]
    given = [x.detach().to(device.torch, dtype).requires_grad_() for x, dtype in zip(exact, dtypes, strict=True)]
    found, expected = ours(*given), theirs(*exact)
    weights = torch.randn_like(expected)
    grads = torch.autograd.grad(found, given, weights.to(found)), torch.autograd.grad(expected, exact, weights)
    for number, (x, wanted) in enumerate([(found, expected), *zip(*grads, strict=True)]):
        assert (x.cpu() - wanted).norm() <= tolerance * wanted.norm() + 1e-5, number


def assert_follows_the_rule(recurrence, trees, heads, dtype, tolerance, fading=0.02):
    torch.manual_seed(0)
    tokens = trees[-1][-1]
    # Keys that lean one way make each write depend strongly on those before it.
    inputs = torch.randn(tokens, heads.width) + 0.5, -fading * torch.rand(tokens, heads.values)
    inputs = *inputs, torch.rand(tokens, heads.values)
    dtypes = dtype, torch.float32, torch.float32

    def theirs(*inputs):
        return by_sequence(trees, lambda *row: token_by_token(*row, heads)[0], *inputs)

    assert_alike(lambda *x: recurrence.delta_rule(*x, heads), theirs, inputs, recurrence.device, dtypes, tolerance)
    given = [x.to(recurrence.device.torch, dtype) for x, dtype in zip(inputs, dtypes, strict=True)]
    lasts = [token_by_token(*(x[tree[0] : tree[1]] for x in inputs), heads)[1] for tree in trees]
    assert tiny.distance(recurrence.scan(*given, heads, True)[1][: len(trees)], torch.stack(lasts)) < tolerance


def assert_convolves(recurrence, trees, width, taps, swish, dtype, tolerance):
    torch.manual_seed(0)

    def theirs(x, weight, bias):
        def alone(row):
            return conv1d(row.T[None], weight[:, None], bias, padding=taps - 1, groups=width)[0, :, : len(row)].T

        out = by_sequence(trees, alone, x[:, :width])
        return silu(out) if swish else out

    def ours(x, weight, bias):
        return recurrence.convolve(x[:, :width], weight, bias, swish)

    inputs = torch.randn(trees[-1][-1], width + 16), torch.randn(width, taps), torch.randn(width)
    assert_alike(ours, theirs, inputs, recurrence.device, [dtype] * 3, tolerance)


@settings(max_examples=10)
@given(forests, st.sampled_from([0.02, 30.0]))
def test_the_chunked_rule_equals_the_formula(lengths, fading):
    trees = bounds_of(lengths)
    assert_follows_the_rule(Chunked(trees, CPU), trees, DeltaHeads(2, 4, 8, 12), torch.float32, 2e-4, fading)


@settings(max_examples=20)
@given(forests, st.integers(2, 4), st.booleans())
def test_the_plain_convolution_equals_conv1d_on_each_sequence(lengths, taps, swish):
    trees = bounds_of(lengths)
    assert_convolves(Chunked(trees, CPU), trees, 6, taps, swish, torch.float32, 1e-5)


@pytest.mark.parametrize(
    ("name", "heads", "steady", "fading"),
    [
        ("triton", DeltaHeads(1, 2, 128, 128), False, 0.02),
        ("triton", DeltaHeads(2, 2, 16, 32), True, 3.0),
        ("triton-2", DeltaHeads(1, 1, 128, 128), False, 0.02),
        ("triton-3", DeltaHeads(1, 3, 32, 64), False, 0.02),
        (fla.NAME, DeltaHeads(1, 2, 128, 128), False, 0.02),
    ],
)
def test_the_rules_kernels_equal_the_formula(name, heads, steady, fading, triton):
    device, dtype = triton
    if name not in tilings.delta_rule(device.abilities) and not (name == fla.NAME and fla.is_offered(device.abilities)):
        pytest.skip("this card is not offered that candidate")
    device.kernels, trees = device.kernels.using("delta_rule", name), bounds_of(FOREST)
    assert_follows_the_rule(Scans(trees, device, steady), trees, heads, dtype, 3 * torch.finfo(dtype).eps, fading)


@pytest.mark.parametrize(("width", "taps", "swish", "steady"), [(144, 4, True, False), (32, 3, False, True)])
def test_the_convolutions_kernels_equal_conv1d(width, taps, swish, steady, triton):
    (device, dtype), trees = triton, bounds_of(FOREST)
    assert_convolves(Scans(trees, device, steady), trees, width, taps, swish, dtype, torch.finfo(dtype).eps)


def test_the_library_is_handed_trunks_and_then_branches_with_their_trunks_states(monkeypatch):
    heads, trees = DeltaHeads(1, 2, 16, 16), bounds_of([[9], [4, 2, 5], [3], [6, 1]])

    def library(q, k, v, g, beta, *, cu_seqlens, use_qk_l2norm_in_kernel, initial_state=None, **_):
        qkv, rows = torch.cat([x[0].flatten(1) for x in (q, k, v)], 1), list(pairwise(cu_seqlens.tolist()))
        starts = [0.0] * len(rows) if initial_state is None else initial_state
        pairs = zip(rows, starts, strict=True)
        outs, lasts = zip(
            *(token_by_token(qkv[a:b], g[0, a:b], beta[0, a:b], heads, s) for (a, b), s in pairs), strict=True
        )
        return torch.cat(outs)[None], torch.stack(lasts)

    monkeypatch.setattr(fla, "_kernel", lambda: library)
    device = Device("cpu", kernels=CPU.kernels.using("delta_rule", fla.NAME))
    assert_follows_the_rule(Scans(trees, device), trees, heads, torch.float32, 1e-5)


def test_steady_packs_of_one_length_differ_only_in_their_tables(monkeypatch):
    """So a CUDA graph that was recorded for one serves the other."""
    launches, heads = [], DeltaHeads(1, 1, 16, 16)
    device = Device("cpu", kernels=CPU.kernels.using("delta_rule", "triton").using("convolution", "triton"))

    def launch(name, grid, *arguments, **constants):
        places = [(x.shape, x.storage_offset()) if isinstance(x, torch.Tensor) else x for x in arguments]
        launches[-1].append((name, grid, places, constants))

    monkeypatch.setattr(scans, "launch", launch)
    for lengths in ([[256]], [[1, 1, 1], [65], [33, 155]]):
        launches.append([])
        recurrence, gates = Scans(bounds_of(lengths), device, steady=True), torch.zeros(2, 256, 1)
        qkv = recurrence.convolve(torch.zeros(256, 48, requires_grad=True), torch.zeros(48, 4), None, True)
        recurrence.delta_rule(qkv, *gates, heads).sum().backward()
        assert len(recurrence.table) <= recurrence.longest_table(256)
    assert launches[0] == launches[1] and len(launches[0]) == 10


def each_head(x, weight, gate, angles, normed, swish):
    """As transformers' layers write it."""
    if normed:
        x = x * (x.square().mean(-1, True) + 1e-6).rsqrt() * (1 + weight)
    if angles is not None:
        turned, rest = x.split([angles.shape[1], x.shape[2] - angles.shape[1]], -1)
        left, right = turned.chunk(2, -1)
        turned = turned * angles.cos()[:, None] + torch.cat([-right, left], -1) * angles.sin()[:, None]
        return torch.cat([turned, rest], -1)
    return x if swish is None else x * (silu(gate) if swish else gate.sigmoid())


@pytest.mark.parametrize(
    ("size", "normed", "turned", "swish"),
    [(256, True, 64, None), (512, True, 512, None), (24, True, 0, None), (128, True, 0, True), (256, False, 0, False)],
)
@pytest.mark.parametrize("kernel", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_the_work_on_each_head_equals_the_formula(size, normed, turned, swish, kernel):
    torch.manual_seed(0)
    device = tiny.card() if kernel else CPU
    ops = device.operations(True) if kernel else Plain()
    both, weight = torch.randn(7, 3, 2, size, requires_grad=True), torch.randn(size, requires_grad=True)
    angles, grad = torch.randn(7, turned // 2).repeat(1, 2) if turned else None, torch.randn(7, 3, size)
    expected = each_head(both[:, :, 0], weight, both[:, :, 1], angles, normed, swish)
    expected.backward(grad)

    x, gate = both.detach().to(device.torch).unbind(2)
    norm = Norm(weight.detach().to(device.torch).requires_grad_(), 1e-6, 1.0) if normed else None
    turning = None if angles is None else (angles.cos().to(device.torch), angles.sin().to(device.torch))
    how = PerHead(norm, turning, None if swish is None else gate, bool(swish))
    with torch.no_grad():
        found = ops.per_head(x, how), *ops.per_head_backward(grad.to(device.torch), x, how)
    wanted = expected, both.grad[:, :, 0], weight.grad, None if swish is None else both.grad[:, :, 1]
    for ours, theirs in zip(found, wanted, strict=True):
        assert ours is None if theirs is None else tiny.distance(ours, theirs) < 1e-5
