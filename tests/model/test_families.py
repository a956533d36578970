from dataclasses import replace

import jobs
import pytest
import stock
import tiny
import torch
from transformers import AutoConfig

import snugtune
from snugtune.families.records import FAMILIES, Family
from snugtune.fused.layer import FusedLayer
from snugtune.model.blueprint import Blueprint
from snugtune.model.check import checked
from snugtune.model.network import Network
from snugtune.spec.job import Job
from snugtune.spec.plan import Plan
from snugtune.storage.source import Source, open_source

DECODERS = [family for family in tiny.FAMILIES if family not in tiny.ENCODERS]
ON_THE_FAST_PATH = [
    "Qwen/Qwen2.5-0.5B",
    "Qwen/Qwen2.5-7B",
    "Qwen/Qwen3-0.6B",
    "Qwen/Qwen3-8B",
    "Qwen/Qwen3-30B-A3B",
    "dicta-il/dictalm2.0",
    "google/gemma-2b",
    "google/gemma-7b",
    "google/gemma-2-2b",
    "google/gemma-2-9b",
    "google/gemma-3-1b-it",
    "google/gemma-3-4b-it",
    "meta-llama/Llama-2-7b-hf",
    "meta-llama/Llama-2-13b-hf",
    "meta-llama/Meta-Llama-3-8B",
    "meta-llama/Llama-3.1-8B",
    "meta-llama/Llama-3.1-70B",
    "meta-llama/Llama-3.2-1B",
    "meta-llama/Llama-3.2-3B",
    "microsoft/Phi-3-mini-4k-instruct",
    "mistralai/Mistral-7B-v0.1",
    "tiiuae/falcon-7b-instruct",
]


def check(source, longest=100):
    return checked(Blueprint(Job(model="m").filled("sft"), source, torch.float32), longest)


@pytest.mark.parametrize("tune", ["lora", "full"])
@pytest.mark.parametrize("family", [*DECODERS, "olmo_hybrid"])
def test_loss_and_gradients_equal_the_stock_model_row_by_row(family, tune, tiny_model, tmp_path):
    learner = tiny.learner(tiny_model(family), plan=Plan(chunk=16, recomputed=1), tune=tune, router_aux_loss_coef=0)
    assert learner.network.blueprint.packed == (family != "olmo_hybrid")
    assert learner.network.blueprint.chunked
    stock.assert_same_update(learner, tiny.rows("sft"), tmp_path)


@pytest.mark.parametrize("name", ON_THE_FAST_PATH)
def test_the_real_configs_take_the_fast_path(name, shared):
    blueprint, note = check(open_source(str(shared / "models" / name)))
    assert (blueprint.packed, blueprint.chunked, note) == (True, True, None)


def test_a_window_that_attention_misses_sends_the_family_down_the_plain_path(tiny_model, monkeypatch, tmp_path):
    monkeypatch.setitem(FAMILIES, "mistral", replace(FAMILIES["mistral"], window=lambda config, index: None))
    blueprint, note = check(open_source(tiny_model("mistral", sliding_window=4096)))
    assert (blueprint.packed, blueprint.chunked) == (False, True)
    assert "plain path" in note and "\n" not in note


def test_an_unknown_step_after_the_head_falls_back_to_the_models_own_logits(tiny_model, monkeypatch, tmp_path):
    monkeypatch.setitem(FAMILIES, "granite", Family(logit_shape=lambda config: (1.0, None)))
    learner = tiny.learner(tiny_model("granite"))
    assert not learner.network.blueprint.chunked
    metrics, gradients = tiny.gradient(learner, tiny.rows("sft"))
    model = stock.twin(learner.network, tmp_path)
    loss = stock.sft_loss(model, tiny.rows("sft"))
    loss.backward()
    assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-5)
    tiny.assert_same(gradients, stock.gradients(model))


def test_longrope_packs_only_rows_that_leave_its_rotations_alone():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "rope_theta": 1e4}
    fields = tiny.FAMILIES["phi3"] | {"original_max_position_embeddings": 64, "rope_parameters": rope}
    source = Source("phi", AutoConfig.for_model("phi3", **fields))
    assert check(source, 64)[0].packed
    assert not check(source, 65)[0].packed


@pytest.mark.parametrize("family", ["falcon_mamba", "recurrent_gemma"])
def test_unknown_recurrent_layers_are_caught(family):
    assert not check(Source(family, AutoConfig.for_model(family)))[0].packed


def test_attention_goes_as_the_mask_only_where_the_record_says_that_keywords_are_dropped(monkeypatch):
    source = Source("stablelm", AutoConfig.for_model("stablelm"))
    assert check(source)[0].packed
    monkeypatch.delitem(FAMILIES, "stablelm")
    assert "cannot take packed rows" in check(source)[1]


def test_a_fused_layer_that_fails_is_reported(tiny_model, monkeypatch, tmp_path):
    def broken(*_, **__):
        raise RuntimeError("a new argument")

    monkeypatch.setattr(FusedLayer, "__call__", broken)
    blueprint, note = check(open_source(tiny_model()))
    assert blueprint.packed and not blueprint.fused and "a new argument" in note
    (fallback,) = snugtune.train(**jobs.job("sft", tiny_model(), tmp_path, max_steps=1)).summary["fallbacks"]
    assert fallback["operation"] == "layer" and fallback["reason"] == note


@pytest.mark.parametrize("task", ["sft", "reward"])
def test_gemma_3_is_checked_in_the_wrapper_that_the_run_uses(task, monkeypatch):
    text = tiny.FAMILIES["gemma3_text"] | {"vocab_size": 300, "pad_token_id": 0}
    source, built, start = Source("gemma", AutoConfig.for_model("gemma3", text_config=text)), set(), Network.__init__
    monkeypatch.setattr(Network, "__init__", lambda self, *rest: start(self, *rest) or built.add(type(self.model)))
    blueprint, note = checked(Blueprint(Job(model="gemma").filled(task), source, torch.float32), 100)
    assert blueprint.fused and note is None and built == {type(blueprint.stock())}
