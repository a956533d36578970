"""The experts' kernels and their twins, against the formulas written out; and whole mixtures on a card."""

import warnings

import mixtures
import pytest
import simcard
import tiny
import torch

from snugtune.engine.rehearsal import Rehearsal
from snugtune.ops import quantized, tilings
from snugtune.ops.device import Device
from snugtune.ops.fast import Fast
from snugtune.ops.operands import ExpertGate, LinearWeight
from snugtune.ops.routing import Routing, Stack
from snugtune.spec.kernels import Kernels
from snugtune.spec.plan import Plan

EXPERTS, ACTIVE = 6, 3
ON_A_CARD = pytest.param("card", marks=pytest.mark.gpu)


def device_and_dtype(where):
    if where == "cpu":
        return Device("cpu"), torch.float32
    card = tiny.card()
    return card, torch.bfloat16 if card.abilities.bfloat16 else torch.float16


def every_tiling(device):
    """The operations, once for each candidate of the grouped matmul."""
    if device.kernels.experts == "plain":
        yield device.operations(device.is_card)
        return
    for name in tilings.experts(device.abilities):
        device.kernels = device.kernels.using("experts", name)
        yield device.operations(True)


@pytest.mark.parametrize("where", ["cpu", ON_A_CARD])
@pytest.mark.parametrize(
    ("tokens", "inputs", "outputs", "rank"), [(140, 128, 272, 2), (3, 200, 72, 20), (70, 3, 130, 0), (70, 64, 5, 0)]
)
def test_grouped_matmuls(tokens, inputs, outputs, rank, where):
    (device, dtype), generator = device_and_dtype(where), torch.Generator().manual_seed(0)

    def normal(*shape):
        return torch.randn(shape, generator=generator).to(dtype).float()

    def there(x):
        return x.to(device.torch, dtype)

    # One expert gets no rows, and one gets every token.
    chosen = torch.tensor([0, 2, 3, 5])[torch.rand(tokens, 4, generator=generator).argsort()[:, :ACTIVE]]
    chosen[:, 1] = 4
    routing = Routing(chosen.to(device.torch), EXPERTS)
    slots = chosen.flatten().argsort(stable=True)
    experts, owners = chosen.flatten()[slots], slots // ACTIVE
    matrices, up = normal(EXPERTS, inputs, outputs), normal(EXPERTS, rank, outputs)
    by_token, by_row, low = normal(tokens, inputs), normal(len(slots), inputs), normal(len(slots), rank)
    lora, term = (there(low), there(up)) if rank else None, torch.einsum("nr,nro->no", low, up[experts])
    gathered, rows = (torch.einsum("ni,nio->no", x, matrices[experts]) + term for x in (by_token[owners], by_row))
    summed = torch.zeros(tokens, outputs).index_add_(0, owners, rows)
    outer = torch.stack([by_token[owners][experts == each].T @ rows[experts == each] for each in range(EXPERTS)])
    tolerance = 1e-5 if where == "cpu" else 1e-2
    for ops in every_tiling(device):
        found = ops.grouped_matmul(there(by_token), Stack.of(there(matrices)), routing, True, False, lora)
        assert tiny.distance(found, gathered) < tolerance
        found = ops.grouped_matmul(
            there(by_row), Stack.of(there(matrices.mT.contiguous())).T, routing, False, True, lora
        )
        assert tiny.distance(found, summed) < tolerance
    assert tiny.distance(ops.grouped_outer(there(by_token), there(rows), routing, (True, False)), outer) < tolerance
    assert tiny.distance(ops.grouped_outer(there(rows), there(by_token), routing, (False, True)), outer.mT) < tolerance


@pytest.mark.parametrize("where", ["cpu", ON_A_CARD])
@pytest.mark.parametrize("gate", [ExpertGate("silu"), ExpertGate("clamped", 1.702, 1.0)], ids=["silu", "clamped"])
def test_the_weighted_gate(gate, where):
    device, dtype = device_and_dtype(where)
    torch.manual_seed(0)
    gate_up, weights, grad = (torch.randn(9, width).to(dtype).float() for width in (2 * 1100, 1, 1100))
    inputs = gate_up.requires_grad_(), weights.requires_grad_()
    if gate.kind == "silu":
        expected = torch.nn.functional.silu(gate_up[:, :1100]) * gate_up[:, 1100:] * weights
    else:
        capped = gate_up[:, ::2].clamp(max=1)
        expected = capped * torch.sigmoid(1.702 * capped) * (gate_up[:, 1::2].clamp(-1, 1) + 1) * weights
    ops = device.operations(device.is_card)
    grad_there, *there = (x.detach().to(device.torch, dtype, copy=True) for x in (grad, *inputs))
    found = ops.expert_gate(*there, gate), *ops.expert_gate_backward(grad_there, *there, gate)
    for ours, theirs in zip(found, (expected, *torch.autograd.grad(expected, inputs, grad)), strict=True):
        assert tiny.distance(ours, theirs) < (1e-5 if where == "cpu" else 1e-2)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["mxfp4", "fp8", "fp8-128x128", "fp8-8x48", "int8-unrotated"])
def test_the_card_unpacks_published_weights_to_the_cpus_bits(kind):
    (card, dtype), shape = device_and_dtype("card"), (200, 288)
    size, count = quantized.sizes(shape, kind)
    codes = torch.randint(256, (size,), dtype=torch.uint8)
    codes[(codes & 127 == 127) & (kind != "mxfp4")] = 0  # These are not numbers in FP8.
    scales = torch.randint(118, 130, (count,), dtype=torch.uint8) if kind == "mxfp4" else torch.rand(count) + 0.1
    expected = quantized.dequantize(codes, scales, shape, kind, torch.empty(0)).to(dtype)
    weight = LinearWeight(codes.to(card.torch), scales.to(card.torch), shape, kind)
    user = torch.empty(0, dtype=dtype, device=card.torch)
    assert card.operations(True).dequantize(weight, user).cpu().equal(expected)
    assert tiny.distance(card.operations(False).dequantize(weight, user), expected) < 1e-2


# Every token goes to every expert, in its own order. Otherwise rounding could change a choice, and with it a tenth of
# so small a model's gradient. The clamp's slope jumps too, so gpt-oss gets its usual limit, which is seldom reached.
_QWEN = {"num_experts": 3, "num_experts_per_tok": 3}
_OSS = {"num_local_experts": 3, "num_experts_per_tok": 3, "swiglu_limit": 7.0}
MODELS = {
    "lora": (lambda folder: mixtures.save("qwen3_moe", folder, **_QWEN), {}),
    "nf4": (lambda folder: mixtures.save("qwen3_moe", folder, **_QWEN), {"quantize": "nf4"}),
    "full": (lambda folder: mixtures.save("qwen3_moe", folder, **_QWEN), {"tune": "full"}),
    "mxfp4": (lambda folder: mixtures.in_mxfp4(folder, **_OSS), {}),
    "fp8": (lambda folder: mixtures.in_fp8("qwen3_moe", folder, [32, 32], **_QWEN), {}),
}
UNFUSED = {
    # Without RoPE, since the simulated card gives a wrong gradient for a product of complex numbers.
    "llama4": (
        lambda folder: mixtures.save("llama4_text", folder, num_hidden_layers=1, no_rope_layers=[0]),
        {"quantize": "nf4"},
    ),
    "jetmoe": (lambda folder: mixtures.save("jetmoe", folder, num_hidden_layers=1), {}),
    "unfused": (lambda folder: mixtures.save("qwen2_moe", folder, **_QWEN), {}),
    "unfused, full": (lambda folder: mixtures.save("qwen2_moe", folder, **_QWEN), {"tune": "full"}),
}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "how"),
    [
        *((name, {"recomputed": 1, "streamed": 1}) for name in (*MODELS, "llama4", "jetmoe")),
        pytest.param("mxfp4", {"captured": True}, marks=pytest.mark.real_card),
        *(pytest.param(name, {"compiled": True}, marks=pytest.mark.real_card) for name in ("unfused", "unfused, full")),
    ],
)
def test_a_mixture_on_the_card_gives_the_cpus_gradient(name, how, tmp_path, monkeypatch):
    (make, fields), rows, card = (MODELS | UNFUSED)[name], tiny.rows("sft", (30, 21)), tiny.card()
    if "streamed" not in how and not card.abilities.triton_matmul:
        pytest.skip("before Ampere, a mixture is neither compiled nor captured")
    monkeypatch.setattr("snugtune.ops.plain.UNPACKED", 2 * 64 * 64)
    model, plan = make(tmp_path), Plan(128, kernels=True, **how)
    learners = tiny.learner(model, "sft", plan, card, dtype="float16", **fields), tiny.learner(model, **fields)
    found, expected = (torch.cat([*map(torch.flatten, tiny.gradient(each, rows)[1].values())]) for each in learners)
    assert tiny.distance(found, expected) < 0.02
    assert learners[0].network.plan == plan and not card.fallbacks
    torch.compiler.reset()


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["h100", "rtx4090", "t4"])
def test_experts_wait_for_the_card_only_before_ampere_and_then_once(name, tmp_path):
    if simcard.running():
        simcard.use(name)
    elif name != "h100":
        pytest.skip("a real card is tried once, as what it is")
    card = tiny.card()
    network = tiny.network(mixtures.in_mxfp4(tmp_path), "sft", Plan(kernels=True), card, dtype="float16")
    assert network.can_capture() == card.abilities.triton_matmul
    assert not tiny.network(tmp_path, "sft", Plan(kernels=True), card, dtype="float16", lora_dropout=0.1).can_capture()
    experts = next(iter(network.skeleton.experts.values()))
    hidden = torch.randn(40, 64, dtype=torch.float16, device=card.torch, requires_grad=True)
    weights, chosen = torch.rand(40, 4, device=card.torch).topk(2)
    experts(hidden, chosen, weights).sum().backward()  # This compiles the kernels.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            experts(hidden, chosen, weights).sum().backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits = sum("called a synchronizing" in str(each.message) for each in caught)
    assert waits == (not card.abilities.triton_matmul)


@pytest.mark.gpu
@pytest.mark.parametrize("scale", [1, 2])
def test_the_rehearsal_allows_for_changed_choices_but_not_for_wrong_experts(scale, tmp_path, monkeypatch):
    """With so many experts, some token's choice may be a close race."""
    card, matmul = tiny.card(), Fast.grouped_matmul
    if card.kernels.experts == "plain":
        pytest.skip("needs Ampere or newer")

    def scaled(ops, x, *rest):
        return matmul(ops, x if ops.kernels.experts == "plain" else scale * x, *rest)

    monkeypatch.setattr(Fast, "grouped_matmul", scaled)
    card.kernels = Kernels(norm="triton", experts="triton")
    model = mixtures.save("qwen3_moe", tmp_path, num_experts=12, num_hidden_layers=1)
    learner = tiny.learner(model, "sft", Plan(kernels=True), card, nudged=False, dtype="bfloat16")
    Rehearsal(learner.runner, learner.gradients).check(lambda tokens: [(100,)])
    assert [each.operation for each in card.fallbacks] == ["experts"] * (scale != 1)
