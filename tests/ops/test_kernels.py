import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from hypothesis import given
from hypothesis import strategies as st

from snugtune.adapters.projection import Projection
from snugtune.ops import fp8, quantized
from snugtune.ops.logprobs import Head, token_logprobs
from snugtune.ops.operands import LinearWeight, LogitTransform
from snugtune.ops.plain import Plain
from snugtune.ops.rounding import round_stochastically
from snugtune.planner.tracer import Tracer


@given(
    st.integers(1, 30),
    st.booleans(),
    st.sampled_from([None, 2.0]),
    st.sampled_from([1.0, 0.3]),
    st.sampled_from([1.0, 0.7]),
)
def test_chunked_logprobs_equal_whole_logits(chunk, trained, cap, scale, temperature):
    torch.manual_seed(0)
    hidden, targets = torch.randn(23, 8, requires_grad=True), torch.randint(50, (23,))
    weight, bias = torch.randn(50, 8, requires_grad=trained), torch.randn(50, requires_grad=trained)
    head = Head(weight, bias, LogitTransform(scale, cap, temperature), Plain())
    found, entropy = token_logprobs(hidden, targets, head, chunk, entropy=True)

    logits = (hidden @ weight.T + bias) * scale
    spread = torch.distributions.Categorical(logits=(cap * torch.tanh(logits / cap) if cap else logits) / temperature)
    torch.testing.assert_close(found, spread.log_prob(targets))
    torch.testing.assert_close(entropy, spread.entropy())
    leaves, weights = [hidden, weight, bias] if trained else [hidden], torch.randn(23)
    gradients = (torch.autograd.grad(x, leaves, weights) for x in (found, spread.log_prob(targets)))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_logits_never_exist_whole():
    hidden, weight = torch.randn(2048, 8, requires_grad=True), torch.randn(4096, 8)
    with Tracer("cpu") as tracer:
        token_logprobs(hidden, torch.zeros(2048, dtype=torch.long), Head(weight, None, LogitTransform(), Plain()), 32)[
            0
        ].sum().backward()
    assert 0 < tracer.peak < 2048 * 4096 * 4 / 16


def test_the_nf4_product_equals_bitsandbytes_and_keeps_no_dense_weight():
    torch.manual_seed(0)
    weight, x = torch.randn(256, 128), torch.randn(3, 128, requires_grad=True)
    dense = dequantize_4bit(*quantize_4bit(weight, blocksize=64, quant_type="nf4"))
    projection = Projection(torch.nn.Linear(128, 256, bias=False), "nf4")
    projection.weight, projection.scales = (torch.nn.Parameter(x, False) for x in quantized.quantize(weight, "nf4"))
    with Tracer("cpu") as tracer:
        found = projection(x)
    assert tracer.live < weight.nbytes / 8
    torch.testing.assert_close(found, x @ dense.T)
    torch.testing.assert_close(torch.autograd.grad(found.sum(), x)[0], dense.sum(0).expand(3, -1))


@given(st.integers(2, 9), st.booleans())
def test_an_upcast_product_is_the_exact_one_rounded_once(rows, onto):
    torch.manual_seed(rows)
    a, b, start = (torch.randn(shape).bfloat16() for shape in ((rows, 2**15), (2**15, 150), (rows, 150)))
    found = Plain(upcasts=(torch.bfloat16,)).matmul(a, b, start.clone() if onto else None)
    torch.testing.assert_close(found, (a.double() @ b.double() + onto * start).bfloat16(), atol=1e-2, rtol=2**-7)


def test_every_fp8_code_has_torchs_own_value():
    codes = torch.tensor([code for code in range(256) if code & 127 != 127], dtype=torch.uint8)
    assert torch.equal(fp8.values(codes), codes.view(torch.float8_e4m3fn).float())


@given(st.integers(0, 1000), st.booleans())
def test_an_fp8_product_is_within_its_rounding_whatever_the_size_of_each_row(seed, backward):
    torch.manual_seed(seed)
    weight = torch.randn(64, 64) * 10 ** torch.empty(64, 1).uniform_(-3, -1)
    x = torch.randn(9, 64) * 10 ** torch.empty(9, 1).uniform_(-12, 6)
    found = Plain().linear(x, LinearWeight(*quantized.quantize(weight, "fp8"), (64, 64), "fp8"), x.dtype, backward)
    exact = x @ (weight if backward else weight.T)
    errors = (found - exact).double().norm(dim=1) / exact.double().norm(dim=1)
    assert errors.min() > 0.005 and errors.max() < 0.1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("value", [1.0001, -0.0203, 3.1e-6, 0.0, 0.5])
def test_rounding_picks_a_neighbour_and_is_right_on_average(dtype, value):
    rounded = round_stochastically(torch.full((200_000,), value), dtype, torch.Generator().manual_seed(0))
    low, high = rounded.min(), rounded.max()
    assert high in (low, low.nextafter(high))
    assert abs(rounded.double().mean() - value) <= 0.005 * (high.double() - low.double())
