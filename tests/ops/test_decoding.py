"""A decoding step's attention and few-row matmuls, against the formulas written out."""

from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from snugtune.ops import quantized
from snugtune.ops.decoding import CacheAttention, Seating, Softmax
from snugtune.ops.device import Cpu
from snugtune.ops.operands import LinearWeight
from snugtune.ops.plain import Plain
from snugtune.ops.routing import Routing, Stack
from snugtune.spec.kernels import Kernels

HEADS, KV_HEADS, SIZE = 6, 2, 24
STEPS = st.fixed_dictionaries(
    {
        "starts": st.lists(st.integers(1, 150), min_size=1, max_size=3),
        "written": st.lists(st.integers(0, 150), min_size=1, max_size=5),
        "hidden_by": st.sampled_from([None, 7, 140, "indexer"]),
        "cap": st.sampled_from([None, 2.0]),
        "sinks": st.booleans(),
        "shares": st.booleans(),
    }
)


def assert_attends(device, kernel, dead, starts, written, hidden_by, cap, sinks, shares):
    """Every place that a row must not read holds `dead`."""
    generator, rows, reach = torch.Generator().manual_seed(sum(written)), len(written), 301
    window, prompts = hidden_by if isinstance(hidden_by, int) else None, [row % len(starts) for row in range(rows)]
    positions = [starts[prompt] + count for prompt, count in zip(prompts, written, strict=True)]
    q, sink = torch.randn(rows, HEADS, SIZE, generator=generator), torch.randn(HEADS, generator=generator)
    history, opening = (torch.randn(2, count, KV_HEADS, reach, SIZE, generator=generator) for count in (rows, 3))
    chosen = torch.rand(rows, reach, generator=generator) < (0.5 if hidden_by == "indexer" else 2)
    chosen[:, 0] = True
    places = min(reach, window or reach)
    own, shared = (torch.full((2, count, KV_HEADS, places, SIZE), dead) for count in (rows, len(starts)))
    expected = []
    for row, (prompt, position) in enumerate(zip(prompts, positions, strict=True)):
        first = starts[prompt] * shares
        history[:, row, :, : starts[prompt]] = opening[:, prompt, :, : starts[prompt]]
        seen = [token for token in range(position + 1) if chosen[row, token] and position - token < (window or reach)]
        for token in seen:
            if token < first:
                shared[:, prompt, :, token % places] = history[:, row, :, token]
            elif token < position:
                own[:, row, :, (token - first) % places] = history[:, row, :, token]
        keys, values = history[:, row, :, seen].repeat_interleave(HEADS // KV_HEADS, 1)
        scores = 0.3 * torch.einsum("hd,htd->ht", q[row], keys)
        scores = cap * torch.tanh(scores / cap) if cap else scores
        weights = torch.cat([scores, sink[:, None]], 1).softmax(1)[:, :-1] if sinks else scores.softmax(1)
        expected.append(torch.einsum("ht,htd->hd", weights, values))
    new = torch.stack([history[:, row, :, position] for row, position in enumerate(positions)], 1)
    on_host = Seating.of(positions, [starts[prompt] for prompt in prompts], prompts, (len(starts), rows))
    q, sink, chosen, new, own, shared = (x.to(device.torch) for x in (q, sink, chosen, new, own, shared))
    attention = CacheAttention(device, kernel, Seating(*map(device.put, on_host)), on_host, reach, 151)
    how = Softmax(0.3, cap, window, sink if sinks else None, chosen if hidden_by == "indexer" else None)
    found = attention(q, *new, list(own), list(shared) if shares else None, how)
    torch.testing.assert_close(found.cpu(), torch.stack(expected), atol=2e-4, rtol=2e-4)
    kept = (on_host.positions - on_host.starts * shares) % places
    assert all(torch.equal(own[:, row, :, place], new[:, row]) for row, place in enumerate(kept.tolist()))


@settings(max_examples=40)
@given(step=STEPS)
def test_the_twin_attends_to_a_shared_prompt_and_its_own_tokens(step):
    assert_attends(Cpu(), "plain", 50.0, **step)


@pytest.mark.gpu
@settings(max_examples=8, phases=[Phase.generate])
@given(step=STEPS)
def test_the_kernel_reads_only_live_tokens(step):
    assert_attends(tiny.card(torch.float32), "triton", torch.nan, **step)
    assert_attends(tiny.card(torch.float32), "plain", 50.0, **step)


def stored(kind, shape):
    """A quantized weight's bytes and scales, and its values."""
    generator = torch.Generator().manual_seed(0)
    if kind in ("nf4", "fp4", "fp8"):
        codes, scales = quantized.quantize(torch.randn(shape, generator=generator), kind)
    else:
        size, count = quantized.sizes(shape, kind)
        codes = torch.randint(256, (size,), generator=generator, dtype=torch.uint8)
        scales = torch.randint(124, 128, (count,), generator=generator, dtype=torch.uint8)
        codes, scales = (codes, scales) if kind == "mxfp4" else (codes & 0xF7, (scales - 123) / 256)
    flat = int(np.prod(shape[:-1])), shape[-1]
    return codes, scales, quantized.dequantize(codes, scales, flat, kind, torch.ones(())).view(shape)


def operations(card, simulate):
    simulate(card)
    device = tiny.card()
    device.abilities = replace(device.abilities, fp8=False)  # as on an A100
    device.kernels = Kernels(few_rows="triton")
    return device.operations(True), torch.float16 if card == "t4" else torch.bfloat16


def assert_near(found, expected, dtype):
    assert (found.cpu().float() - expected).norm() < torch.finfo(dtype).eps * expected.norm()


KINDS = ["nf4", "fp4", "fp8", "fp8-32x128", "mxfp4"]


@pytest.mark.parametrize("card", ["t4", "h100"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_few_rows_are_multiplied_without_unpacking(kind, card, simulate, monkeypatch):
    (ops, dtype), shape = operations(card, simulate), (70, 576)
    codes, scales, dense = stored(kind, shape)
    for unpacks in ("dequantize", "fp8_matmul"):
        monkeypatch.setattr(Plain, unpacks, None)
    for rows in (1, 3, 16):
        x, onto = torch.randn(rows, 576).to(dtype), torch.randn(rows, 70).to(dtype) * (kind != "fp8")
        exact = x.float()
        if kind == "fp8":  # A training pass rounds each row, under a scale that is a power of two.
            scale = 2 ** (exact.abs().amax(1, True) / 448).log2().ceil()
            exact = (exact / scale).to(torch.float8_e4m3fn).float() * scale
        weight = LinearWeight(codes.cuda(), scales.cuda(), shape, kind)
        found = ops.linear(x.cuda(), weight, dtype, False, None if kind == "fp8" else onto.cuda())
        assert_near(found, exact @ dense.T + onto, dtype)


@pytest.mark.parametrize(("card", "tokens", "transposed"), [("t4", 1, True), ("t4", 9, False), ("h100", 20, True)])
@pytest.mark.parametrize("kind", KINDS)
def test_only_the_chosen_experts_are_read(kind, card, tokens, transposed, simulate, monkeypatch):
    (ops, dtype), shape = operations(card, simulate), (4, 96, 192)
    codes, scales, dense = stored(kind, shape)
    monkeypatch.setattr(Plain, "unpacked", None)
    scales.view(4, -1)[1] = 255 if kind == "mxfp4" else torch.nan
    matrices, chosen = dense.mT if transposed else dense, torch.tensor([[0, 2], [3, 0], [2, 0]] * 7)[:tokens]
    x = torch.randn(tokens, matrices.shape[1]).to(dtype)
    stack = Stack(codes.cuda(), scales.cuda(), shape, kind, transposed)
    found = ops.grouped_matmul(x.cuda(), stack, Routing(chosen.cuda(), 4), True, True)
    assert_near(found, torch.einsum("ti,teio->to", x.float(), matrices[chosen]), dtype)
