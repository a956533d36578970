"""Recurrent and convolution layers, attention sinks, unequal heads, and the fused layers of the families with them."""

from functools import cache

import numpy as np
import pytest
import stock
import tiny
import torch
from transformers.models.qwen3_5 import modeling_qwen3_5

import snugtune
from snugtune.data.example import Example, Span
from snugtune.engine.runner import Runner
from snugtune.families import recurrent
from snugtune.model.blueprint import Blueprint
from snugtune.model.check import checked
from snugtune.ops import attention
from snugtune.ops.candidates import first_choices
from snugtune.ops.recurrence import Chunked
from snugtune.planner.profile import Profiler
from snugtune.rollout.sampler import Sampling, sample
from snugtune.spec.abilities import CPU, nvidia
from snugtune.spec.job import Job
from snugtune.spec.plan import Plan
from snugtune.storage.source import open_source

GEMMA_MIXTURE = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
GEMMA_MIXTURE |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA_MIXTURE |= {"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0}
STEADY = {"gpt_oss": {"num_experts_per_tok": 4}}  # With every expert in use, rounding cannot change the routing.
RECOMPUTED = Plan(chunk=16, recomputed=3, streamed=1, tile=24)


def check(source):
    return checked(Blueprint(Job(model="m").filled("sft"), source, torch.float32), 100)


def assert_equals_stock(learner, folder):
    stock.assert_same_update(learner, tiny.rows("dpo", (2, 70, 9)), folder)


@pytest.mark.parametrize(
    ("family", "changes", "fused", "tune", "plan"),
    [
        ("qwen3_5_text", {}, True, "lora", Plan()),
        ("qwen3_5_text", {}, False, "full", RECOMPUTED),
        ("qwen3_5_moe_text", {}, True, "lora", RECOMPUTED),
        ("qwen3_next", {}, True, "full", Plan()),
        ("lfm2", {"conv_bias": True}, False, "full", RECOMPUTED),
        ("gemma4_text", {}, True, "full", RECOMPUTED),
        ("gemma4_text", GEMMA_MIXTURE, True, "lora", RECOMPUTED),
        ("gpt_oss", {}, False, "full", Plan()),
        ("ministral3", {}, True, "lora", Plan()),
    ],
)
def test_branches_behind_a_shared_trunk_equal_the_stock_model_row_by_row(
    family, changes, fused, tune, plan, tiny_model, tmp_path, monkeypatch
):
    if not fused:
        monkeypatch.setattr("snugtune.model.check.can_fuse", lambda config: False)
    learner = tiny.learner(tiny_model(family, **changes), plan=plan, tune=tune, router_aux_loss_coef=0)
    network = learner.network
    assert network.shares_prompts and all(bool(layer.fused) == fused for layer in network.layers)
    assert_equals_stock(learner, tmp_path)


@pytest.mark.exhaustive
def test_compiled_layers_with_a_recurrence_compile_once_for_all_packs(tiny_model, tmp_path, monkeypatch):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    compiled = cache(lambda forward: torch.compile(forward, backend=backend, dynamic=True))
    monkeypatch.setattr("snugtune.model.layers._compiled", compiled)
    learner = tiny.learner(tiny_model("lfm2"), plan=Plan(compiled=True))
    try:
        assert_equals_stock(learner, tmp_path)
        first = len(graphs)
        tiny.gradient(learner, tiny.rows("dpo", (11, 5)))
        assert len(graphs) == first > 0
    finally:
        torch.compiler.reset()


@pytest.mark.parametrize(
    "name",
    [
        "Qwen/Qwen3.5-9B",
        "openai/gpt-oss-20b",
        *(
            pytest.param(name, marks=pytest.mark.exhaustive)
            for name in (
                *("Qwen/Qwen3.5-0.8B", "Qwen/Qwen3.5-27B", "Qwen/Qwen3.5-35B-A3B", "Qwen/Qwen3-VL-8B-Instruct"),
                "google/gemma-4-E4B-it",
                *("google/gemma-4-26B-A4B-it", "google/gemma-4-31B-it", "mistralai/Ministral-3-8B-Instruct-2512"),
            )
        ),
    ],
)
def test_the_real_configs_are_fused(name, shared):
    blueprint, note = check(open_source(str(shared / "models" / name)))
    assert (blueprint.packed, blueprint.chunked, blueprint.fused, note) == (True, True, True, None)


def test_an_h100_is_planned_to_take_little_longer_for_qwen_3_5_than_for_qwen_3(shared):
    job = {"gpu": "h100", "max_length": 2048, "batch_size": 4, "host_memory": "128GiB"}
    hybrid, dense = (
        snugtune.plan(model=str(shared / "models/Qwen" / name), **job) for name in ("Qwen3.5-9B", "Qwen3-8B")
    )
    assert hybrid.estimate.seconds < 1.5 * dense.estimate.seconds


@pytest.mark.parametrize("card", [CPU, nvidia(8, 9)], ids=["cpu", "ada"])
@pytest.mark.parametrize(("family", "changes"), [("deepseek_v3", {}), ("gemma4_text", {"global_head_dim": 512})])
def test_unusual_heads_take_memory_in_proportion_to_a_rows_length(family, changes, card, tiny_model):
    source = open_source(tiny_model(family, **changes))
    blueprint = Blueprint(Job(model="m").filled("sft"), source, torch.bfloat16)
    profiler = Profiler(blueprint, card, first_choices(card, torch.bfloat16))
    short, long = (profiler.profile(((length,),), Plan(), True).layers[1].peak for length in (2048, 8192))
    assert long < 4.5 * short


@pytest.mark.parametrize(("family", "method"), [("qwen3_5_text", "delta_rule"), ("lfm2", "convolve")])
def test_the_check_at_load_catches_a_state_that_leaks_between_rows(family, method, tiny_model, monkeypatch):
    right = getattr(Chunked, method)
    monkeypatch.setattr(Chunked, method, lambda self, x, *rest: right(Chunked([[0, len(x)]], self.device), x, *rest))
    blueprint, note = check(open_source(tiny_model(family)))
    assert not blueprint.packed and "packed rows did not give the stock model's loss" in note
    assert blueprint.recurs  # Single rows have nothing to leak into.


def test_a_recurrence_that_is_wrong_on_single_rows_too_gives_way_to_the_models_own(tiny_model, monkeypatch, tmp_path):
    right = Chunked.delta_rule
    monkeypatch.setattr(Chunked, "delta_rule", lambda self, qkv, decay, *rest: right(self, qkv, 2 * decay, *rest))
    learner = tiny.learner(tiny_model("qwen3_5_text"))
    assert not learner.network.blueprint.packed and not learner.network.blueprint.recurs
    assert_equals_stock(learner, tmp_path)


def test_the_check_at_load_catches_sinks_that_are_left_out(tiny_model, monkeypatch):
    monkeypatch.setattr(attention, "_softmax", lambda scores, sinks: scores.softmax(-1))
    assert not check(open_source(tiny_model("gpt_oss")))[0].packed


def test_a_recurrent_module_that_is_not_known_takes_the_plain_path(tiny_model, monkeypatch):
    monkeypatch.setattr(recurrent, "mixer_of", lambda module: None)
    blueprint, note = check(open_source(tiny_model("lfm2")))
    assert not blueprint.packed and note.endswith("a row at a time: its layers cannot take packed rows.")


def test_the_check_at_load_keeps_clear_of_a_library_that_takes_only_a_cards_tensors(tiny_model, monkeypatch):
    def library(*_, **__):
        raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")

    library.__wrapped__ = modeling_qwen3_5.torch_chunk_gated_delta_rule
    monkeypatch.setattr(modeling_qwen3_5, "torch_chunk_gated_delta_rule", library)
    assert check(open_source(tiny_model("qwen3_5_text")))[0].fused


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "captured", "tune"),
    [
        pytest.param("qwen3_5_text", False, "full", marks=pytest.mark.real_card),
        ("qwen3_5_text", True, "lora"),
        ("gemma4_text", True, "lora"),
        ("gpt_oss", False, "full"),
        ("lfm2", False, "lora"),
        ("deepseek_v3", False, "lora"),
    ],
)
def test_a_cards_kernels_give_the_cpus_gradients(family, captured, tune, tiny_model):
    plan, model = Plan(256, kernels=True, captured=captured), tiny_model(family, **STEADY.get(family, {}))
    exact = tiny.learner(model, tune=tune)
    learner = tiny.learner(model, plan=plan, device=tiny.card(), tune=tune, dtype="float16")
    if captured and not learner.network.can_capture():
        pytest.skip("this card lacks a kernel that a graph needs")
    for lengths in ((2, 70), (50, 3, 9)):  # A graph that was recorded for the first pack serves the second.
        examples = tiny.rows("dpo", lengths)
        (found, gradients), (wanted, expected) = (tiny.gradient(each, examples) for each in (learner, exact))
        assert found["loss"] == pytest.approx(wanted["loss"], rel=2e-3)
        tiny.assert_same(gradients, expected, 0.1)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen3_5_text", pytest.param("gpt_oss", marks=pytest.mark.real_card)])
def test_a_card_samples_with_the_logprobs_of_the_cpus_whole_pass(family, tiny_model):
    """Steps are replayed as CUDA graphs, whose trial repeats a step, and copies of a prompt share its state."""
    plan, model = Plan(kernels=True, sequences=3), tiny_model(family, **STEADY.get(family, {}))
    network = tiny.learner(model, plan=plan, device=tiny.card(), dtype="float16").network
    prompts = [tiny.span(np.random.default_rng(length), length, False) for length in (1, 9)]
    answers = sample(network, [prompt.tokens for prompt in prompts], Sampling(6, (), 1.0), Runner(network), copies=2)
    assert not network.device.fallbacks
    spans = [Span(answer.tokens, np.ones(len(answer.tokens), bool)) for answer in answers]
    exact = tiny.learner(model).network
    with torch.no_grad():
        expected, _ = exact.logprobs(exact.pack([Example(prompts[n // 2], (span,)) for n, span in enumerate(spans)]))
    np.testing.assert_allclose(np.concatenate([answer.logprobs for answer in answers]), expected, atol=0.03)
