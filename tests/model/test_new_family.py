"""A family that snugtune has never seen reaches the fast path through its record alone."""

from dataclasses import replace

import pytest
import stock
import tiny
import torch
import transformers
from transformers.masking_utils import create_causal_mask
from transformers.modeling_outputs import BaseModelOutputWithPast
from transformers.models.auto import CONFIG_MAPPING, modeling_auto

import snugtune
from snugtune.families.llama import parts_of
from snugtune.families.records import FAMILIES, Family
from snugtune.planner.profile import Profiler
from snugtune.spec.abilities import CPU
from snugtune.spec.plan import Plan

NEAR = 5


class ToyConfig(transformers.LlamaConfig):
    model_type = "toy"


class ToyModel(transformers.LlamaModel):
    """Its layers are in two lists, and those of the second see only `NEAR` tokens, which its config does not say."""

    def __init__(self, config):
        super().__init__(config)
        self.far, self.near = (torch.nn.ModuleList(part) for part in (self.layers[:1], self.layers[1:]))
        del self.layers

    def forward(self, input_ids, position_ids=None, **_):
        hidden, places = self.embed_tokens(input_ids), torch.arange(input_ids.shape[1], device=input_ids.device)
        angles = self.rotary_emb(hidden, places[None] if position_ids is None else position_ids)
        mask = create_causal_mask(self.config, hidden, None, None)
        for layer in self.far:
            hidden = layer(hidden, attention_mask=mask, position_embeddings=angles)
        back = places[:, None] - places
        mask = torch.where((back >= 0) & (back < NEAR), 0.0, -torch.inf)[None, None]
        for layer in self.near:
            hidden = layer(hidden, attention_mask=mask, position_embeddings=angles)
        return BaseModelOutputWithPast(self.norm(hidden))


class ToyForCausalLM(transformers.LlamaForCausalLM):
    config_class = ToyConfig

    def __init__(self, config):
        super().__init__(config)
        self.model = ToyModel(config)


TOY = Family(
    layer_names=lambda model: ["model.far.0", *(f"model.near.{index}" for index in range(len(model.model.near)))],
    window=lambda config, index: NEAR if index else None,
    llama_parts=parts_of,
)


@pytest.fixture
def toy(monkeypatch, tmp_path):
    """A saved model, with transformers' tables as they would be if it shipped this family."""
    monkeypatch.setitem(CONFIG_MAPPING._extra_content, "toy", ToyConfig)
    monkeypatch.setitem(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING._extra_content, ToyConfig, ToyForCausalLM)
    monkeypatch.setitem(tiny.FAMILIES, "toy", tiny.FAMILIES["llama"])
    return tiny.save("toy", tmp_path / "toy")


@pytest.mark.parametrize("recorded", [False, True])
def test_it_is_right_without_a_record_and_fused_with_one(recorded, toy, monkeypatch, tmp_path):
    if recorded:
        monkeypatch.setitem(FAMILIES, "toy", TOY)
    learner, examples = tiny.learner(toy, plan=Plan(recomputed=2, offloaded=2, streamed=2)), tiny.rows("sft")
    assert learner.network.blueprint.packed == recorded
    assert [bool(layer.fused) for layer in learner.network.layers] == ([True] * 3 if recorded else [False] * 2)
    metrics, gradients = tiny.gradient(learner, examples)

    model = stock.twin(learner.network, tmp_path / "run")
    loss = stock.sft_loss(model, examples)
    loss.backward()
    assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-5)
    tiny.assert_same(gradients, stock.gradients(model))


def test_the_planner_traces_one_layer_of_each_kind_where_it_stands(toy, monkeypatch):
    monkeypatch.setitem(FAMILIES, "toy", TOY)
    profiler = Profiler(tiny.network(toy).blueprint, CPU)
    far, near, last = profiler.profile(((40,),), Plan(), True).layers
    assert far.kept and near.kept and far is not near and near is last
    assert list(profiler.network.model.model.near) == [layer.module for layer in profiler.layers[1:]]


@pytest.mark.parametrize(
    ("stated", "path"),
    [((100, 100), "fused"), ((99, 99), "rows"), ((101, 101), "rows"), ((None, None), "rows"), ((100, 50), "rows")],
)
def test_a_long_window_must_be_stated_exactly(stated, path, toy, monkeypatch):
    monkeypatch.setitem(globals(), "NEAR", 100)
    monkeypatch.setitem(FAMILIES, "toy", replace(TOY, window=lambda config, index: (None, *stated)[index]))
    report = snugtune.plan(model=toy, max_length=128)
    assert report.planning.blueprint.fused == report.planning.blueprint.packed == (path == "fused")
    assert any("another window" in note for note in report.notes) == (path == "rows")


@pytest.mark.parametrize(
    ("names", "fault"),
    [
        (["model.far.0", "model.near.0"], "leaves out the layer model.near.1"),
        (["model.near.0", "model.near.1"], "leaves out the layer model.far.0"),
        (["model.far.0", "model.near.0", "model.near.1", "model.near.2"], "model.near.2, which the model does not"),
    ],
)
def test_a_record_that_misnames_the_layers_is_refused(names, fault, toy, monkeypatch):
    monkeypatch.setitem(FAMILIES, "toy", replace(TOY, layer_names=lambda model: names))
    with pytest.raises(snugtune.InputError, match=fault):
        snugtune.plan(model=toy, max_length=128)
