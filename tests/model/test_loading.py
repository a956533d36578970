import json

import pytest
import stock
import tiny
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from snugtune.model import saving
from snugtune.spec.errors import InputError
from snugtune.storage import tensor_files as files

ROWS = tiny.rows("sft")


@pytest.fixture(autouse=True)
def small_slices(monkeypatch):
    monkeypatch.setattr(files, "SLICE", 1000)


def loss(learner):
    return learner.runner.evaluate(learner.objective, [ROWS])["loss"]


def four_bit(folder, **options):
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=torch.float32, **options)
    return AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, dtype=torch.float32, device_map="cpu"
    )


@pytest.mark.parametrize("family", ["llama", "falcon", "gpt2", "qwen3_moe"])
def test_nf4_equals_a_stock_model_with_the_same_rounded_weights(family, tiny_model, tmp_path):
    learner = tiny.learner(tiny_model(family), quantize="nf4")
    metrics, gradients = tiny.gradient(learner, ROWS)
    model, rounded = stock.twin(learner.network, tmp_path), 0
    for name, weight in model.named_parameters():
        if "base_layer.weight" in name or ("experts" in name and "lora" not in name):
            stored = weight.data.T if family == "gpt2" else weight.data
            stored.copy_(dequantize_4bit(*quantize_4bit(stored.contiguous(), blocksize=64, quant_type="nf4")))
            rounded += 1
    expected = stock.sft_loss(model, ROWS)
    expected.backward()
    assert rounded == len(learner.network.skeleton.quantized) > 0
    assert metrics["loss"] == pytest.approx(expected.item(), rel=1e-5)
    tiny.assert_same(gradients, stock.gradients(model))


@pytest.mark.parametrize(
    "options",
    [
        {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
        {"bnb_4bit_quant_type": "fp4", "llm_int8_skip_modules": ["lm_head", "model.layers.1.mlp"]},
    ],
)
@pytest.mark.parametrize("tune", ["lora", "full"])
def test_a_checkpoint_stored_in_4_bits_loads(options, tune, tiny_model, tmp_path):
    model = four_bit(tiny_model(), **options).train()  # bitsandbytes repacks its weights for evaluation on a CPU
    model.save_pretrained(tmp_path)
    assert loss(tiny.learner(tmp_path, nudged=False, tune=tune)) == pytest.approx(
        stock.sft_loss(model, ROWS).item(), rel=1e-4
    )


@pytest.mark.parametrize("quantize", ["none", "nf4"])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_run_starts_where_an_earlier_one_ended(family, quantize, tiny_model, tmp_path):
    first = tiny.learner(tiny_model(family), quantize=quantize, lora_rank=4, train_embeddings=True)
    first.network.embedding.weight.data.mul_(1.1)
    folder = stock.saved(first.network, tmp_path)
    for tune in ("lora", "full"):
        assert loss(tiny.learner(folder, nudged=False, tune=tune)) == pytest.approx(loss(first), rel=1e-5)


def test_two_adapters_are_saved_as_one_that_peft_reads(tiny_model, tmp_path):
    first = tiny.learner(tiny_model(), lora_rank=4, lora_alpha=3, lora_targets="q_proj,up_proj")
    second = tiny.learner(stock.saved(first.network, tmp_path / "a"), lora_rank=8, lora_targets="q_proj,o_proj")
    model = stock.twin(second.network, tmp_path / "b")
    assert model.peft_config["default"].r == 12
    assert stock.sft_loss(model, ROWS).item() == pytest.approx(loss(second), rel=1e-5)
    assert loss(second) != pytest.approx(loss(first), rel=1e-4)


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_trained_embeddings_reach_peft(family, tiny_model, tmp_path):
    learner = tiny.learner(tiny_model(family), train_embeddings=True)
    before = learner.network.embedding.weight.detach().clone()
    learner.apply(learner.gradient(ROWS)["grad_norm"], 0.01)
    assert not learner.network.embedding.weight.equal(before)
    assert stock.sft_loss(stock.twin(learner.network, tmp_path), ROWS).item() == pytest.approx(loss(learner), rel=1e-5)


def test_a_model_in_shards_loads_in_transformers_and_back(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "SHARD", 100_000)
    learner = tiny.learner(tiny_model("qwen3_moe"), tune="full")
    model = stock.twin(learner.network, tmp_path)
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    assert len(set(index.values())) > 2
    assert index.keys() == load_file(f"{tiny_model('qwen3_moe')}/model.safetensors").keys()
    assert loss(tiny.learner(tmp_path, nudged=False)) == pytest.approx(stock.sft_loss(model, ROWS).item(), rel=1e-5)


def test_a_missing_weight_is_named_and_never_made_up(tmp_path):
    tiny.save("llama", tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    del tensors["model.layers.1.mlp.up_proj.weight"]
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, tmp_path / "model.safetensors")
    with pytest.raises(InputError, match=r"no weight model\.layers\.1\.mlp\.up_proj"):
        tiny.network(tmp_path)


def test_pickled_weights_are_not_read(tmp_path):
    tiny.save("llama", tmp_path)
    (tmp_path / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(InputError, match="Only safetensors"):
        tiny.network(tmp_path)
