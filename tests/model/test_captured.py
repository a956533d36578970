"""Passes replayed as CUDA graphs."""

from dataclasses import replace

import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

from snugtune.model import captured
from snugtune.model.graph_policy import filled_size
from snugtune.ops.graphs import CaptureFailed
from snugtune.spec.plan import Plan

CAPTURED = Plan(128, kernels=True, captured=True)


@pytest.fixture
def learner(triton, tiny_model):
    device, dtype = triton

    def make(family, task, plan, **fields):
        model = tiny_model(
            family,
            num_hidden_layers=1 + (family == "gemma2"),
            num_attention_heads=2,
            num_key_value_heads=1,
            head_dim=32,
        )
        made = tiny.learner(model, task, plan, device, dtype=str(dtype).removeprefix("torch."), **fields)
        made.runner.tell = pytest.fail
        return made

    return make


@given(st.integers(1, 10**6))
def test_filling_adds_little(tokens):
    assert tokens <= filled_size(tokens) <= max(tokens + 63, 1.125 * tokens)


@pytest.mark.parametrize(("family", "task"), [("mistral", "dpo"), pytest.param("gemma2", "sft", marks=pytest.mark.gpu)])
def test_other_packs_through_the_same_graphs_give_their_own_gradients(family, task, learner):
    ours, plain = (learner(family, task, plan) for plan in (CAPTURED, Plan()))
    for seed, lengths in enumerate([(6, 9), (21,), *[(9, 7, 70)] * torch.cuda.is_available()]):
        found, expected = (tiny.gradient(each, tiny.rows(task, lengths, seed))[1] for each in (ours, plain))
        tiny.assert_same(found, expected, 0.15 if ours.network.blueprint.dtype == torch.bfloat16 else 0.02)
    assert len(ours.network._captured.graphs) == (1 + torch.cuda.is_available()) * (1 + (task == "dpo"))


def test_replays_follow_the_weights_and_draw_new_masks(learner):
    ours, rows = learner("llama", "sft", CAPTURED, lora_dropout=0.3), tiny.rows("sft", (30,))
    first = ours.gradient(rows)
    ours.apply(first["grad_norm"], 0.0)
    redrawn = ours.gradient(rows)
    ours.apply(redrawn["grad_norm"], 3e-3)
    assert first != redrawn and ours.gradient(rows)["loss"] < first["loss"] - 0.1


def test_a_capture_that_fails_is_reported_and_training_goes_on(learner, monkeypatch):
    def fail(*_):
        raise CaptureFailed("it waits for the host")

    ours, said = learner("llama", "sft", CAPTURED), []
    monkeypatch.setattr(captured.Recorder, "record", fail)
    ours.runner.tell = said.append
    tiny.rehearse(ours, [(20,)])
    assert ours.network.plan == replace(CAPTURED, captured=False)
    assert len(said) == 1 and "CUDA graphs" in said[0] and "it waits for the host" in said[0]


@pytest.mark.gpu
def test_even_rows_and_four_bit_weights_pass_the_rehearsal_as_graphs(learner):
    plan = replace(CAPTURED, tokens=1024)
    ours = learner("qwen3", "sft", plan, quantize="nf4")
    tiny.rehearse(ours, [(512,), (512,)])
    assert ours.network.plan == plan
