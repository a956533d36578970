"""An export is its base with new weights, and the export's check fails on one that is not."""

import json
import shutil
from copy import deepcopy

import pytest
import runs
import tiny
import torch
import transformers
from model import test_adapters as adapters
from safetensors.torch import load_file, save_file

import snugtune
from snugtune import Run, SnugtuneError
from snugtune.model.export import Merged

SAMPLING = {"do_sample": True, "temperature": 0.6, "top_k": 20, "eos_token_id": [2, 7]}
TOOLS = [{"type": "function", "function": {"name": "f", "description": "é"}}]
CALL = {"type": "function", "function": {"name": "f", "arguments": {"x": 1}}}
CHAT = [
    {"role": "user", "content": "go"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "2"},
    {"role": "assistant", "content": "two"},
]


def read(path):
    return json.loads(path.read_text())


def edit(path, *dropped, **fields):
    path.write_text(json.dumps({name: value for name, value in read(path).items() if name not in dropped} | fields))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def changed(base, export):
    after = contents(export)
    return {name for name, content in contents(base).items() if after.get(name) != content}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """In the form that transformers 4 wrote, which is what most publishers ship."""
    folder = tmp_path_factory.mktemp("published")
    tiny.save("llama", folder, num_hidden_layers=1)
    edit(folder / "config.json", "rope_parameters", "dtype", rope_theta=500000.0, torch_dtype="float32")
    added = {str(token.pop("id")): token for token in read(folder / "tokenizer.json")["added_tokens"]}
    old = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": tiny.CHATML, "added_tokens_decoder": added}
    edit(folder / "tokenizer_config.json", "backend", **old)
    (folder / "chat_template.jinja").unlink()
    (folder / "generation_config.json").write_text(json.dumps(SAMPLING))
    for name in ("preprocessor_config.json", "special_tokens_map.json", "tokenizer.model", "my-rows.json"):
        (folder / name).write_text("{}")
    return folder


@pytest.fixture(scope="module")
def tool_run(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tools")
    data = runs.write(folder / "rows.jsonl", [{"messages": CHAT, "tools": TOOLS}])
    fields = {"max_steps": 50, "learning_rate": 1e-2, "eval_fraction": 0, "batch_size": 1, "dtype": "float32"}
    return snugtune.train(model=str(base), data=data, out=folder / "run", train_embeddings=True, **fields)


@pytest.mark.parametrize("tune", ["lora", "full"])
def test_only_the_weights_and_the_stop_tokens_change(base, tmp_path, tune):
    """transformers 4 reads the base's config and tokenizer, so it reads those that have the same bytes."""
    run = runs.train(base, tmp_path, eval_fraction=0, max_steps=1, tune=tune)
    run.export(tmp_path / "out")
    for folder in [tmp_path / "out"] + [run.path / "model"] * (tune == "full"):
        assert changed(base, folder) == {"model.safetensors", "generation_config.json", "my-rows.json"}
        assert not (folder / "my-rows.json").exists()
        assert not (folder / "chat_template.jinja").exists()
        assert read(folder / "generation_config.json") == SAMPLING | {"eos_token_id": [4, 2, 7]}


def test_new_tokens_and_another_dtype_are_written_in_the_publishers_form(base, tmp_path):
    own = shutil.copytree(base, tmp_path / "base")
    edit(own / "config.json", _name_or_path=str(own))
    new = [f"<new{n}>" for n in range(14)]
    first = runs.train(own, tmp_path / "a", eval_fraction=0, max_steps=1, add_tokens=new[:7])
    runs.train(first.path, tmp_path / "b", eval_fraction=0, max_steps=1, add_tokens=new[7:]).export(
        tmp_path / "out", dtype="bfloat16"
    )
    assert read(tmp_path / "out/config.json") == read(base / "config.json") | {
        "vocab_size": 275,
        "torch_dtype": "bfloat16",
    }
    before, after = (read(folder / "tokenizer_config.json") for folder in (base, tmp_path / "out"))
    assert [token["content"] for token in after.pop("added_tokens_decoder").values()] == tiny.SPECIALS + new
    assert after == {name: value for name, value in before.items() if name != "added_tokens_decoder"}
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").encode("".join(new)) == list(range(261, 275))
    assert not [name for name, content in contents(tmp_path / "out").items() if str(tmp_path).encode() in content]


def wrapped(folder, kind, architecture, text, vision, **more):
    ids = {"vocab_size": tiny.VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 4}
    text = tiny.FAMILIES["qwen3"] | ids | {"num_hidden_layers": 1, "initializer_range": 0.1} | text
    vision |= {"hidden_size": 32, "intermediate_size": 32}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, text_config=text, vision_config=vision, **more)
    getattr(transformers, architecture)(config).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)


_PICTURE = {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28, "patch_size": 14}
_MIXTURE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "layer_types": ["full_attention"]}
WRAPPED = {
    "gemma3": ("Gemma3ForConditionalGeneration", {}, _PICTURE),
    "qwen3_5_moe": ("Qwen3_5MoeForConditionalGeneration", _MIXTURE, {"depth": 1, "num_heads": 2}),
    "llama4": (
        "Llama4ForConditionalGeneration",
        {"intermediate_size_mlp": 64, "num_local_experts": 2},
        _PICTURE | {"projector_input_dim": 32, "projector_output_dim": 32, "vision_output_dim": 32},
    ),
}


@pytest.mark.parametrize(
    ("kind", "tune"),
    [
        ("gemma3", "lora"),
        ("qwen3_5_moe", "full"),
        *(pytest.param(*case, marks=pytest.mark.exhaustive) for case in [("llama4", "lora"), ("gemma3", "full")]),
    ],
)
def test_a_model_with_a_vision_tower_keeps_its_class_and_keys(tmp_path, kind, tune):
    base, out = tmp_path / "base", tmp_path / "out"
    wrapped(base, kind, *WRAPPED[kind])
    run = runs.train(base, tmp_path, eval_fraction=0, max_steps=1, tune=tune)
    result = run.export(out)
    before, after = (load_file(folder / "model.safetensors") for folder in (base, out))
    assert {key: weight.shape for key, weight in after.items()} == {key: weight.shape for key, weight in before.items()}
    tower = [key for key in before if "vis" in key]
    assert tower
    assert all(torch.equal(before[key], after[key]) for key in tower)
    assert changed(base, out) == {"model.safetensors"}
    model = getattr(transformers, WRAPPED[kind][0]).from_pretrained(out)
    assert runs.sft_loss(model, tiny.tokenizer(), runs.ROWS["sft"][:4]) == pytest.approx(result["run_loss"], 1e-4)


@pytest.mark.parametrize("task", ["sft", "classify"])
def test_keys_without_a_prefix_get_one_only_beside_a_new_head(tmp_path, task):
    """GPT-2 is published so. transformers 4 would not find a head among such keys."""
    tiny.save("gpt2", tmp_path / "base", num_hidden_layers=1)
    whole = load_file(tmp_path / "base/model.safetensors")
    bare = {key.removeprefix("transformer."): weight for key, weight in whole.items()}
    save_file(bare, tmp_path / "base/model.safetensors", {"format": "pt"})
    runs.train(tmp_path / "base", tmp_path, task, eval_fraction=0, max_steps=1).export(tmp_path / "out")
    assert set(load_file(tmp_path / "out/model.safetensors")) == (
        set(bare) if task == "sft" else {*whole, "score.weight"}
    )


_SAMPLED = ("patterns", "LoRA on tied, scaled embeddings", "one tied end saved")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=() if kind in _SAMPLED else pytest.mark.exhaustive) for kind in adapters.HONOURED]
)
def test_a_run_from_any_kind_of_adapter_exports_pefts_logits(kind, tiny_model, tmp_path):
    family, fields = deepcopy(adapters.HONOURED[kind])
    base, vocabulary = tiny_model(family), fields.pop("vocabulary", None)
    folder = adapters.written(adapters.base_of(base, vocabulary), tmp_path / "theirs", **fields)
    runs.train(folder, tmp_path, eval_fraction=0, max_steps=1, learning_rate=0).export(tmp_path / "out")
    found = adapters.base_of(tmp_path / "out")(input_ids=adapters.TOKENS).logits[0]
    assert tiny.distance(found, adapters.peft_logits(adapters.base_of(base, vocabulary), folder)) < 1e-5


@pytest.mark.exhaustive
def test_a_base_stored_in_4_bits_is_exported_whole(base, tmp_path):
    bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_use_double_quant=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(base, device_map="cpu", quantization_config=bits)
    model.save_pretrained(tmp_path / "q")
    tiny.tokenizer().save_pretrained(tmp_path / "q")
    runs.train(tmp_path / "q", tmp_path, eval_fraction=0, max_steps=1).export(tmp_path / "out")
    assert load_file(tmp_path / "out/model.safetensors").keys() == load_file(base / "model.safetensors").keys()
    assert "quantization_config" not in read(tmp_path / "out/config.json")


def test_a_tool_calling_model_answers_in_a_pipeline_as_it_predicts(tool_run, tmp_path):
    tool_run.export(tmp_path / "out")
    pipeline = transformers.pipeline("text-generation", str(tmp_path / "out"))
    chats = [CHAT[:1], CHAT[:3]]
    ours = tool_run.predict([{"messages": chat, "tools": TOOLS} for chat in chats], max_new_tokens=80)
    assert [each["text"] for each in ours] == ['<tool_call>\n{"name": "f", "arguments": {"x": 1}}\n</tool_call>', "two"]
    for chat, answer in zip(chats, ours, strict=True):
        (theirs,) = pipeline(chat, tools=TOOLS, max_new_tokens=80, do_sample=False)
        assert theirs["generated_text"][-1]["content"] == answer["text"]


def test_a_run_that_saved_the_stock_template_exports_the_one_that_it_trained(tool_run, tmp_path):
    """Before records had `adapted_chats`, that is what a run saved."""
    old = shutil.copytree(tool_run.path / "model", tmp_path / "old")
    edit(old / "snugtune.json", "adapted_chats")
    (old / "chat_template.jinja").write_text(tiny.CHATML)
    edit(old / "snugtune.json", job=read(old / "snugtune.json")["job"] | {"data": None})
    Run(old).export(tmp_path / "out")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert "You can call these tools:" in tokenizer.apply_chat_template(CHAT[:1], tools=TOOLS, tokenize=False)


def reweighted(change):
    def plant(folder):
        weights = load_file(folder / "model.safetensors")
        change(weights, "model.layers.0.self_attn.v_proj.weight")
        save_file(weights, folder / "model.safetensors", {"format": "pt"})

    return plant


def with_lowercase(folder):
    edit(folder / "tokenizer.json", normalizer={"type": "Lowercase"})


FAULTS = {
    "stock template": (lambda f: edit(f / "tokenizer_config.json", chat_template=tiny.CHATML), "chat template"),
    "no template": (lambda f: edit(f / "tokenizer_config.json", "chat_template"), "cannot use it"),
    "other tokens": (with_lowercase, "tokenizer gives"),
    "lost rope_theta": (lambda f: edit(f / "config.json", "rope_theta"), "its rope_parameters"),
    "lost stop token": (lambda f: edit(f / "generation_config.json", eos_token_id=2), "does not stop on '<|im_end"),
    "wrong weight": (reweighted(lambda weights, key: weights[key].neg_()), "its loss"),
    "renamed weight": (reweighted(lambda weights, key: weights.update(other=weights.pop(key))), "has no weight"),
}


@pytest.mark.parametrize(("fault", "dtype"), [*((fault, "float32") for fault in FAULTS), ("wrong weight", "bfloat16")])
def test_the_check_fails_on_a_planted_fault(tool_run, tmp_path, monkeypatch, fault, dtype):
    (plant, message), write = FAULTS[fault], Merged.write
    monkeypatch.setattr(Merged, "write", lambda merged, folder: (write(merged, folder), plant(folder)))
    with pytest.raises(SnugtuneError, match="nothing was exported") as raised:
        tool_run.export(tmp_path / "out", dtype=dtype)
    assert message in str(raised.value)
    assert not list(tmp_path.iterdir())
