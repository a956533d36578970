import json
import shutil
from itertools import repeat
from pathlib import Path

import mock_hub
import pytest
import runs
import tiny
from huggingface_hub import constants, hf_hub_download
from peft import PeftModel
from transformers import AutoModelForCausalLM

import snugtune
from snugtune.spec.errors import InputError
from snugtune.storage.source import open_source

NAME, TEMPLATE, INDEX = "some/model", "chat_template.jinja", "model.safetensors.index.json"
SHARD = "model-00001-of-00002.safetensors"


@pytest.fixture(scope="module")
def sharded(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    AutoModelForCausalLM.from_pretrained(tiny_model()).save_pretrained(folder, max_shard_size=400_000)
    tiny.tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture
def hub(monkeypatch, tmp_path, sharded):
    with mock_hub.serving(monkeypatch, tmp_path / "cache") as server:
        server.first = server.push(NAME, sharded, "v1")
        yield server


def assert_whole(sharded):
    source = open_source(NAME)
    assert source.tokenizer().chat_template == tiny.CHATML
    assert [path.read_bytes() for path in source.weight_files()] == [
        path.read_bytes() for path in sorted(sharded.glob("*.safetensors"))
    ]
    return source


@pytest.mark.parametrize(
    ("file", "fault"),
    [(TEMPLATE, 429), (TEMPLATE, 503), (TEMPLATE, "drop"), (INDEX, 503), (mock_hub.LISTING, 503), (SHARD, "cut")],
)
def test_a_failed_request_is_retried_and_then_an_error(file, fault, hub, sharded):
    hub.faults[file] = repeat(fault)
    with pytest.raises(InputError, match=f"the hub did not supply (its list of files|{file})"):
        assert_whole(sharded)
    hub.faults[file] = repeat(fault, 2)
    assert_whole(sharded)


@pytest.mark.parametrize("how", ["offline", "drop", 503])
def test_a_cached_model_needs_no_hub(how, hub, sharded, monkeypatch):
    assert_whole(sharded)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", how == "offline")
    hub.faults = dict.fromkeys((mock_hub.LISTING, *(path.name for path in sharded.iterdir())), repeat(how))
    source = assert_whole(sharded)
    assert source.files.names() == sorted(path.name for path in sharded.iterdir())
    assert source.files.file("generation_config.json").is_file()
    assert source.files.file("tokenizer.model") is None


def test_a_model_that_another_program_cached_works_offline(hub, sharded, monkeypatch):
    for path in sharded.iterdir():
        cached = Path(hf_hub_download(NAME, path.name))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_whole(sharded)
    cached.with_name(SHARD).unlink()
    with pytest.raises(InputError, match=f"did not supply {SHARD}"):
        assert_whole(sharded)


def test_a_template_that_only_the_processor_has_is_used(hub, sharded, tmp_path):
    folder = shutil.copytree(sharded, tmp_path / "legacy")
    (folder / TEMPLATE).unlink()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": tiny.CHATML}))
    hub.push(NAME, folder)
    assert_whole(sharded)


def test_refusals_name_the_fix(hub):
    hub.gated.add("some/gated")
    for arguments, message in (
        (["some/gated"], "gated.*hf auth login"),
        (["some/other"], "spelling"),
        ([NAME, "v2"], 'no revision "v2"'),
        (["../no/such/folder"], "no folder"),
    ):
        with pytest.raises(InputError, match=message):
            open_source(*arguments)


def test_a_run_and_its_adapter_on_the_hub_outlast_a_push(hub, tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = runs.write(tmp_path / "rows.jsonl", runs.ROWS["sft"])
    job = {
        "model": NAME,
        "data": data,
        "eval_fraction": 0.2,
        "eval_every": 0,
        "dtype": "float32",
        "learning_rate": 0.01,
    }
    run = snugtune.train(**job, max_steps=1)
    assert snugtune.Job.read(run.path / "job.yaml").revision == hub.first
    assert snugtune.Job.read(run.path / "job.yaml", model="some/other").revision is None

    pushed = hub.push(NAME, tiny_model(initializer_range=0.2))
    assert (open_source(NAME).revision, open_source(NAME, "v1").revision) == (pushed, hub.first)
    run = snugtune.train(**job, max_steps=2)
    model, tokenizer = tiny_model(), tiny.tokenizer()
    stock = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(model), run.path / "model")
    assert run.evaluate(data)["loss"] == pytest.approx(runs.sft_loss(stock, tokenizer, runs.ROWS["sft"]), 1e-5)
    with monkeypatch.context() as offline:
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        run.export(tmp_path / "merged")
    assert (tmp_path / "merged/generation_config.json").is_file()

    hub.push("some/adapter", run.path / "model")
    shutil.rmtree(tmp_path / "cache")
    second = snugtune.train(**job | {"model": "some/adapter"}, max_steps=1)
    assert second.metrics[0]["eval_loss"] == pytest.approx(run.summary["eval_loss"], 1e-5)
    assert json.loads((second.path / "model/adapter_config.json").read_text())["revision"] == hub.first


@pytest.fixture
def pickled(tiny_model, tmp_path):
    """An encoder whose weights are only in a .bin file, which is never opened; and the same as safetensors."""
    folder = shutil.copytree(tiny_model("bert"), tmp_path / "pickled")
    converted = {"model.safetensors": (folder / "model.safetensors").read_bytes()}
    (folder / "model.safetensors").unlink()
    (folder / "pytorch_model.bin").write_bytes(b"first")
    return folder, converted


def test_pickled_weights_load_from_the_hubs_conversion_and_then_offline(hub, pickled, tmp_path, monkeypatch):
    folder, converted = pickled
    hub.push("some/encoder", folder)
    hub.propose("some/encoder", {"model.safetensors": b"other weights"}, "stranger")
    hub.propose("some/encoder", converted, "SFconvertbot")
    (folder / "README.md").write_text("A later commit that leaves the weights alone.")
    commit = hub.push("some/encoder", folder)
    assert snugtune.plan(model="some/encoder", labels=2, max_length=16).fits
    assert "model.safetensors" not in hub.requests

    run = snugtune.train(model="some/encoder", data=runs.ROWS["classify"], max_steps=1, out=str(tmp_path / "run"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    run.export(tmp_path / "merged")
    source = open_source("some/encoder")
    assert source.revision == commit and "pytorch_model.bin" not in hub.requests
    assert [path.read_bytes() for path in source.weight_files()] == list(converted.values())


@pytest.mark.parametrize("case", ["a folder", "no request", "a stranger's", "of older weights"])
def test_plan_refuses_pickled_weights_that_have_no_conversion(case, hub, pickled):
    folder, converted = pickled
    hub.push("some/encoder", folder)
    if case in ("a stranger's", "of older weights"):
        hub.propose("some/encoder", converted, "stranger" if case == "a stranger's" else "SFconvertbot")
    if case == "of older weights":
        (folder / "pytorch_model.bin").write_bytes(b"second")
        hub.push("some/encoder", folder)
    with pytest.raises(InputError, match=r"no model\.safetensors.*pickled \.bin file can run code"):
        snugtune.plan(model=str(folder) if case == "a folder" else "some/encoder", labels=2, max_length=16)
