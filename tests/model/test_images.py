"""Rows with images against stock transformers and PEFT, a row at a time."""

import io
import json
import re
from types import SimpleNamespace

import peft
import PIL.Image
import pytest
import seeing
import stock
import tiny
import torch
import transformers

import snugtune
from snugtune import cli
from snugtune.api.setup import open_inputs
from snugtune.data.cuts import joined
from snugtune.data.images.image import Image
from snugtune.engine.learner import Learner
from snugtune.engine.runner import Runner
from snugtune.model.blueprint import Blueprint
from snugtune.model.check import checked
from snugtune.model.loading import load
from snugtune.model.network import Network
from snugtune.objectives import objective_for
from snugtune.ops.device import Device
from snugtune.report.talking import talk
from snugtune.spec.job import Job
from snugtune.spec.plan import Plan
from snugtune.storage.source import open_source

SAMPLE = [("qwen3_vl", "dpo"), ("gemma3", "sft"), ("smolvlm", "sft")]
CASES = [
    pytest.param(kind, task, marks=() if (kind, task) in SAMPLE else pytest.mark.exhaustive)
    for kind in seeing.PROCESSORS
    for task in ("sft", "dpo")
]


def logprob(model, processor, span):
    tokens = torch.from_numpy(span.tokens).long()[None]
    inputs = processor.inputs([each.image for each in span.images]) if span.images else {}
    if inputs and (kind := model.config.model_type).startswith(("qwen", "gemma")):
        inputs["token_type_ids" if kind == "gemma3" else "mm_token_type_ids"] = (tokens == seeing.IMAGE).long()
    logps = model(input_ids=tokens, use_cache=False, **inputs).logits[0, :-1].log_softmax(-1)
    return logps.gather(1, tokens[0, 1:, None])[:, 0][span.trained[1:]].sum()


def check_rungs(kind, task, folder, device, packed=True, **fields):
    base = seeing.save(kind, folder / "base")
    inputs = open_inputs(Job(model=str(base), data=seeing.rows(task), eval_fraction=0, dtype="float32", **fields))
    data, examples = inputs.data, list(inputs.data.whole)
    learner, processor = seeing.learner(inputs, device), data.images.processor
    network = learner.network
    assert network.blueprint.packed == packed
    model = transformers.AutoModelForMultimodalLM.from_pretrained(base, attn_implementation="eager")
    model = peft.PeftModel.from_pretrained(model, stock.saved(network, folder / "adapter"), is_trainable=True).eval()

    def margins():
        pairs = [[logprob(model, processor, joined(x.trunk, branch)) for branch in x.branches] for x in examples]
        return torch.stack([chosen - rejected for chosen, rejected in pairs])

    if task == "sft":
        loss = -sum(logprob(model, processor, x.trunk) for x in examples) / sum(x.trained_tokens for x in examples)
    else:
        with model.disable_adapter(), torch.no_grad():
            reference = margins()
        loss = -torch.nn.functional.logsigmoid(0.1 * (margins() - reference)).mean()
    loss.backward()
    depth = len(network.layers)
    smallest = {"host_tower": packed, "together": 2, "on_disk": depth, "tile": 16, "host_embeddings": True}
    for plan in (Plan(kernels=device.is_card), Plan(64, 16, depth, depth, depth, **smallest)):
        learner.runner.follow(plan)
        network.tower._kept.clear()
        metrics, gradients = tiny.gradient(learner, examples)
        assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-4)
        tiny.assert_same(gradients, stock.gradients(model))


@pytest.mark.parametrize(("kind", "task"), CASES)
def test_loss_and_gradients_are_the_stock_models(kind, task, tmp_path):
    check_rungs(kind, task, tmp_path, Device("cpu"))


def sampled(*kinds):
    return [pytest.param(kind, marks=() if kind in kinds else pytest.mark.exhaustive) for kind in seeing.PROCESSORS]


@pytest.mark.parametrize("kind", sampled("qwen3_vl"))
def test_the_same_with_adapters_on_the_tower(kind, tmp_path):
    check_rungs(kind, "dpo", tmp_path, Device("cpu"), tune_vision=True)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", sampled("gemma3"))
def test_the_same_on_a_card(kind, tmp_path):
    check_rungs(kind, "dpo", tmp_path, tiny.card(torch.float32), tune_vision=kind != "qwen3_5")


@pytest.mark.parametrize("kind", sampled("qwen3_vl"))
def test_grpo_samples_as_the_stock_model_would_and_encodes_each_image_once(kind, tmp_path, monkeypatch):
    base, rows = seeing.save(kind, tmp_path), [row | {"completion": None} for row in seeing.rows()]
    job = Job(model=str(base), data=rows, task="grpo", reward=lambda query, response: len(response), eval_fraction=0)
    inputs = open_inputs(job.but(max_new_tokens=4, group_size=2, beta=0.1))
    data = inputs.data
    network = Network(
        checked(Blueprint(data.job, inputs.source, torch.float32, images=data.images), 200)[0], Device("cpu")
    )
    load(network, Plan())
    network.use_tokenizer(inputs.tokenizer, (4,))
    learner, encode, calls = Learner(Runner(network), objective_for(network)), network.tower.encode, []
    monkeypatch.setattr(network.tower, "encode", lambda inputs: calls.append(1) or encode(inputs))
    groups = learner.objective.prepare(list(data.whole), learner.runner, 1)
    learner.gradient(groups)
    assert len(calls) == 5
    model = transformers.AutoModelForMultimodalLM.from_pretrained(base, attn_implementation="eager")
    for group in (group for group in groups if not any(seeing.IMAGE in each.tokens for each in group.branches)):
        expected = sum(logprob(model, data.images.processor, joined(group.trunk, each)) for each in group.branches)
        assert group.given["sampled"].sum() == pytest.approx(expected.item(), rel=1e-5)


def test_a_family_whose_record_is_wrong_goes_a_row_at_a_time_and_is_right(tmp_path, monkeypatch):
    monkeypatch.setattr("snugtune.model.network.sees_both_ways", lambda *_: False)
    check_rungs("gemma3", "dpo", tmp_path, Device("cpu"), packed=False, tune_vision=True)


@pytest.mark.parametrize("kind", sampled("qwen3_5"))
def test_a_run_and_its_export_agree(kind, tmp_path):
    base, rows = seeing.save(kind, tmp_path / "base"), seeing.rows()
    job = {
        "model": str(base),
        "tune_vision": True,
        "data": rows,
        "eval_data": rows,
        "max_new_tokens": 3,
        "dtype": "float32",
    }
    run = snugtune.train(**job, max_steps=1, warmup=0, learning_rate=3e-3, max_image_size=28, out=str(tmp_path / "run"))
    run.export(tmp_path / "merged")
    data = open_inputs(Job(**job | {"model": str(tmp_path / "merged")}, max_image_size=28)).data
    exported, square = open_source(str(tmp_path / "merged")).processor(None), Image.blank(90, 90)
    assert exported.extent(square) == data.images.processor.extent(square)  # Its processor has the run's size.
    model, examples = transformers.AutoModelForMultimodalLM.from_pretrained(tmp_path / "merged"), list(data.whole)
    total = sum(logprob(model, data.images.processor, each.trunk) for each in examples).item()
    after = [line["eval_loss"] for line in run.metrics if "eval_loss" in line][-1]
    assert -total / sum(each.trained_tokens for each in examples) == pytest.approx(after, rel=1e-4)
    assert run.evaluate()["loss"] == pytest.approx(after, rel=1e-4)
    asked = [{"prompt": "What?"}, *({"prompt": "What?", "image": seeing.picture(30, side)} for side in (16, 30))]
    one_by_one = [run.predict(row)["text"] for row in asked]  # Each needs more than the one before.
    assert one_by_one == [result["text"] for result in snugtune.Run(tmp_path / "run").predict(asked)]
    assert "pipeline_tag: image-text-to-text" in (tmp_path / "merged" / "README.md").read_text()


@pytest.mark.exhaustive
def test_a_run_with_an_adapted_tower_resumes_chats_and_is_built_on(tmp_path):
    job = {"model": str(seeing.save("qwen3_vl", tmp_path / "base")), "data": seeing.rows(), "eval_data": seeing.rows()}
    job |= {"max_new_tokens": 3, "schedule": "constant", "warmup": 0, "learning_rate": 1e-2, "batch_size": 2}
    job["dtype"] = "float32"

    def held_out(run):
        return [line["eval_loss"] for line in run.metrics if "eval_loss" in line]

    whole = snugtune.train(**job, tune_vision=True, max_steps=2, out=str(tmp_path / "whole"))
    for steps in (1, 2):
        resumed = snugtune.train(**job, tune_vision=True, max_steps=steps, out=str(tmp_path / "resumed"))
    assert held_out(resumed)[-1] == pytest.approx(held_out(whole)[-1], rel=1e-5)
    assert "data:image/jpeg" in (tmp_path / "whole" / "report.html").read_text()
    picture = seeing.picture(30, 30)
    said = whole.chat(temperature=0).say("What?", images=[picture])
    assert said["text"] == whole.predict([{"prompt": "What?", "image": picture}])[0]["text"]
    later = snugtune.train(**job | {"model": str(tmp_path / "whole")}, max_steps=1, out=str(tmp_path / "later"))
    assert held_out(later)[0] == pytest.approx(held_out(whole)[-1], rel=1e-4)
    assert later.evaluate()["loss"] == pytest.approx(held_out(later)[-1], rel=1e-4)


@pytest.mark.exhaustive
@pytest.mark.skipif(not tiny.SHARED.is_dir(), reason="it needs the model's config")
def test_four_megapixels_a_row_plan_onto_a_t4():
    job = {"model": str(tiny.SHARED / "models/Qwen/Qwen3.5-9B"), "gpu": "t4", "host_memory": "12GiB"}
    report = snugtune.plan(**job, images=4, max_image_size=1024, max_length=4608)
    assert report.fits and "encode images" in report.phases


def test_plan_offers_a_size_with_its_figure_and_never_sets_it(tmp_path):
    base = seeing.save("qwen3_vl", tmp_path)
    sizes = {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 2**21}}
    (base / "preprocessor_config.json").write_text(json.dumps(sizes))
    config = json.loads((base / "config.json").read_text())
    config["text_config"]["max_position_embeddings"] = 2**16
    (base / "config.json").write_text(json.dumps(config))
    row = {"prompt": "What?", "completion": "A cat.", "image": PIL.Image.new("RGB", (1400, 1400))}
    job = {"model": str(base), "data": [row], "gpu": "t4", "max_length": 2**16}
    roomy = snugtune.plan(**job)
    report = snugtune.plan(**job, memory=roomy.least_bytes - 2**20)
    assert roomy.fits and not report.fits and report.planning.blueprint.job.max_image_size is None
    side, mebibytes = map(int, re.search(r"--max-image-size (\d+) +\((\d+) MiB", str(report)).groups())
    smaller = snugtune.plan(**job, memory=report.budget_bytes, max_image_size=side)
    assert smaller.fits and smaller.peak_bytes == pytest.approx(mebibytes * 2**20, rel=0.05)


def test_an_image_on_the_command_line_takes_its_place_in_the_runs_template(tmp_path, monkeypatch):
    seeing.picture(40, 24).save(tmp_path / "a.png")
    rows = [{"photo": str(tmp_path / "a.png"), "q": "What?", "answer": "A cat."}]
    job = {"prompt_template": "See {photo} Q: {q}", "max_steps": 1, "eval_fraction": 0, "out": str(tmp_path / "run")}
    run, asked = snugtune.train(model=str(seeing.save("gemma3", tmp_path / "base")), data=rows, **job), []
    monkeypatch.setattr(
        "snugtune.api.answers.generate", lambda _, __, prompts, *rest: asked.extend(prompts) or [{"text": ""}]
    )
    run.predict(rows)
    assert cli.run(["predict", job["out"], "--text", "What?", "--image", rows[0]["photo"], "--json"]) == 0
    assert asked[0].images and asked[0].identity().tolist() == asked[1].identity().tolist()


def test_a_chat_shows_an_image_with_the_next_turn_only(tmp_path, monkeypatch):
    said = []
    chat = SimpleNamespace(waiting=[], say=lambda text, on_text, images: said.append((text, images)) or {"ended": True})
    monkeypatch.setattr("sys.stdin", io.StringIO("/image a\\ b.png\n/image 'c.png'\nWhat?\nAnd now?\n"))
    list(talk(chat, None))
    assert said == [("What?", ["a b.png", "c.png"]), ("And now?", [])]
