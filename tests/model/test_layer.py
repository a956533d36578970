"""The fused layer against the stock one, and its kernels against its plain operations."""

from dataclasses import replace

import pytest
import stock
import tiny
import torch

from snugtune.families.records import FAMILIES
from snugtune.ops.joined import joined
from snugtune.spec.plan import Plan

FUSED = ("llama", "mistral", "qwen2", "qwen3", "phi3", "gemma", "gemma2", "gemma3_text")


def gradient(model, plan=None, device=None, task="sft", lengths=(12, 70, 5), **fields):
    learner = tiny.learner(model, task, plan, device, **fields)
    learner.runner.tell = pytest.fail  # it speaks only when it leaves the Plan
    return tiny.gradient(learner, tiny.rows(task, lengths))[1]


def flat(gradients):
    return torch.cat([tensor.flatten() for tensor in gradients.values()])


@pytest.mark.parametrize("family", FUSED)
def test_these_families_are_fused_and_their_siblings_share_memory(family, tiny_model):
    network = tiny.network(tiny_model(family), quantize="nf4")
    for plan in (Plan(), Plan(recomputed=2, streamed=2)):
        network.place(plan)
        for layer in network.layers:
            assert all(joined(block).data_ptr() == block[0].data_ptr() for block in layer.fused.weight_groups())


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("llama", {"lora_targets": "q_proj,v_proj,up_proj"}),
        ("qwen2", {"tune": "full"}),
        ("phi3", {"quantize": "nf4"}),
        ("gemma3_text", {"tune": "full"}),
    ],
)
@pytest.mark.parametrize("plan", [Plan(), Plan(recomputed=2, tile=32)], ids=["kept", "tiled"])
def test_the_fused_layer_gives_the_stock_layers_gradient(family, fields, plan, tiny_model, monkeypatch):
    found = gradient(tiny_model(family), plan, **fields)
    monkeypatch.delitem(FAMILIES, family)
    tiny.assert_same(found, gradient(tiny_model(family), **fields))


@pytest.mark.parametrize("plan", [Plan(), Plan(recomputed=2, tile=32)], ids=["kept", "tiled"])
def test_with_dropout_the_gradient_is_the_slope_of_the_loss(plan, tiny_model):
    learner, rows = tiny.learner(tiny_model(), "sft", plan, lora_dropout=0.3), tiny.rows("sft", (12, 70))
    metrics, gradients = tiny.gradient(learner, rows)
    assert abs(metrics["loss"] - learner.runner.evaluate(learner.objective, [rows])["loss"]) > 1e-4
    losses = []
    for step in (0.01, -0.02):
        for name, weight in learner.network.trained().items():
            weight.data.add_(gradients[name], alpha=step / metrics["grad_norm"])
        losses.append(learner.gradient(rows)["loss"])
    assert (losses[0] - losses[1]) / 0.02 == pytest.approx(metrics["grad_norm"], rel=0.01)


@pytest.mark.parametrize(
    ("family", "task", "fields", "plan"),
    [
        ("llama", "sft", {"quantize": "nf4"}, Plan()),
        ("phi3", "sft", {"lora_rank": 8}, Plan(recomputed=1, tile=24)),
        ("gemma2", "dpo", {}, Plan(recomputed=1)),
        ("qwen2", "sft", {"lora_rank": 80}, Plan()),
        ("qwen3", "sft", {"tune": "full"}, Plan()),
        ("falcon", "sft", {}, Plan()),
        ("llama", "sft", {"quantize": "fp8"}, Plan(recomputed=1)),
        ("falcon", "sft", {"quantize": "fp8"}, Plan()),
        ("llama", "sft", {"quantize": "int8"}, Plan(recomputed=1)),
        ("falcon", "sft", {"quantize": "int8"}, Plan()),
    ],
)
def test_kernels_give_the_float32_gradient(family, task, fields, plan, triton, tiny_model):
    (device, dtype), model = triton, tiny_model(family, num_hidden_layers=1 + torch.cuda.is_available())
    sixteen = fields | {"dtype": str(dtype).removeprefix("torch.")}
    found = gradient(model, replace(plan, kernels=True), device, task, (9, 25), **sixteen)
    plain, exact = (gradient(model, None, None, task, (9, 25), **each) for each in (sixteen, fields))
    assert tiny.distance(flat(found), flat(exact)) < 1.5 * tiny.distance(flat(plain), flat(exact))


@pytest.mark.parametrize(("earlier", "trained"), [("k_proj,down_proj", "v_proj,up_proj"), ("all-linear", "all-linear")])
def test_kernels_give_the_float32_gradient_on_top_of_an_earlier_adapter(earlier, trained, triton, tiny_model, tmp_path):
    (device, dtype), fields = triton, {"lengths": (9, 25), "lora_targets": trained}
    model = stock.saved(tiny.learner(tiny_model(num_hidden_layers=1), lora_targets=earlier).network, tmp_path)
    found = gradient(model, Plan(25, kernels=True), device, dtype=str(dtype).removeprefix("torch."), **fields)
    tiny.assert_same(found, gradient(model, **fields), 8 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("family", ["llama", "falcon", "gpt2", "qwen3_moe"])
def test_int8_is_nearer_to_the_exact_gradient_than_fp8_and_fp8_than_nf4(family, tiny_model):
    exact, eight, four = (flat(gradient(tiny_model(family), quantize=kind)) for kind in ("none", "fp8", "nf4"))
    assert 0.01 < tiny.distance(eight, exact) < 0.75 * tiny.distance(four, exact)
    in_int8 = flat(gradient(tiny_model(family), quantize="int8"))
    assert 0.001 < tiny.distance(in_int8, exact) < 0.75 * tiny.distance(eight, exact)
