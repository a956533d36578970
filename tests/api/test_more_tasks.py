"""Several labels, regression, KTO, ORPO and SimPO, from a file to an export."""

import csv
import json

import jobs
import pytest
import runs
import torch
import transformers

import snugtune
from snugtune import cli
from snugtune.data.example import Example
from snugtune.ops.device import Device
from snugtune.rollout.reward_model import RewardModel, RewardRun
from snugtune.spec.errors import InputError
from snugtune.spec.plan import Plan

EXHAUSTIVE = pytest.mark.exhaustive
SHORT = {"max_steps": 3, "eval_every": 0, "lora_rank": 4}
TEXT = "12 plus 3?"


def job_of(task, model, folder, **fields):
    data = jobs.write(folder / "rows.jsonl", jobs.rows(task))
    return jobs.job(task, model, folder / "run", **SHORT | fields, data=data)


def gone_all_the_way(job, folder):
    """The run, once every command has been seen to work on it."""
    run = snugtune.train(**job)
    held = {name[5:]: value for name, value in run.summary.items() if name[:5] == "eval_" and isinstance(value, float)}
    evaluation = run.evaluate()
    assert {name: evaluation[name] for name in held} == pytest.approx(held, rel=1e-3, abs=1e-5)
    exported = run.export(folder / "export")
    assert exported["merged_loss"] == pytest.approx(exported["run_loss"], abs=1e-3)
    assert snugtune.compare(run.path).to_json()[0]["eval_loss"] == held["loss"]
    assert cli.run(["data", str(run.path / "job.yaml")]) == 0
    return run


def reward(name):
    model = RewardModel(RewardRun.open(name, torch.float32), Device("cpu"), Plan())
    return model.scores([Example(None, query="unread")], [TEXT])[0]


@pytest.mark.parametrize("family", ["bert", pytest.param("llama", marks=EXHAUSTIVE)])
def test_several_labels(family, tiny_model, tmp_path, capsys):
    run = gone_all_the_way(job_of("labels", tiny_model(family), tmp_path), tmp_path)
    result = run.predict(TEXT)
    chances = result["probabilities"]
    assert set(result["labels"]) == {label for label in ("big", "odd") if chances[label] > 0.5}
    theirs = transformers.pipeline("text-classification", str(tmp_path / "export"), device="cpu")(TEXT, top_k=None)
    assert {each["label"]: each["score"] for each in theirs} == pytest.approx(chances, abs=1e-4)
    assert reward(f"{run.path}:odd") == pytest.approx(chances["odd"], abs=1e-5)
    run.write_predictions([TEXT], tmp_path / "out.csv")
    (row,) = csv.DictReader((tmp_path / "out.csv").read_text("utf-8-sig").splitlines())
    assert json.loads(row["predicted_labels"]) == result["labels"]
    assert "Micro F1" in (run.path / "report.html").read_text() and "commonest set" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("family", "tune"),
    [
        ("llama", "lora"),
        *(pytest.param(*each, marks=EXHAUSTIVE) for each in (("distilbert", "full"), ("bert", "lora"))),
    ],
)
def test_regression(family, tune, tiny_model, tmp_path, capsys):
    run = gone_all_the_way(job_of("regress", tiny_model(family), tmp_path, tune=tune, learning_rate=1e-4), tmp_path)
    value = run.predict(TEXT)["value"]
    assert 10_000 < value < 60_000, "three small updates leave it near the mean price"
    for folder in [tmp_path / "export", *[run.path / "model"] * (tune == "full")]:
        pipeline = transformers.pipeline("text-classification", str(folder), device="cpu")
        assert pipeline(TEXT)[0]["score"] == pytest.approx(value, rel=1e-4)
    assert snugtune.Run(tmp_path / "export").predict(TEXT)["value"] == pytest.approx(value, rel=1e-4)
    assert reward(str(run.path)) == pytest.approx(value, rel=1e-5)
    assert "RMSE" in (run.path / "report.html").read_text() and "giving the mean" in capsys.readouterr().err


@EXHAUSTIVE
def test_a_regression_goes_on_from_an_earlier_one_only_in_like_units(tiny_model, tmp_path):
    job = job_of("regress", tiny_model("bert"), tmp_path)
    first = snugtune.train(**job)
    again = snugtune.train(**job | {"model": str(first.path), "out": tmp_path / "again"})
    assert again.metrics[0]["eval_mae"] == pytest.approx(first.summary["eval_mae"], rel=1e-4)
    stars = [row | {"price": row["price"] / 12_000} for row in jobs.rows("regress")]
    other = snugtune.train(**job | {"model": str(first.path), "data": stars, "out": tmp_path / "other"})
    assert other.metrics[0]["eval_mae"] < 3


@pytest.mark.parametrize(
    ("task", "fields"),
    [
        ("kto", {}),
        pytest.param("kto", {"tune": "full", "metric": "exact", "max_new_tokens": 4}, marks=EXHAUSTIVE),
        pytest.param("orpo", {}, marks=EXHAUSTIVE),
        pytest.param("simpo", {"simpo_gamma": 1}, marks=EXHAUSTIVE),
    ],
)
def test_preferences(task, fields, tiny_model, tmp_path):
    run = gone_all_the_way(job_of(task, tiny_model(), tmp_path, **fields), tmp_path)
    assert run.summary["eval_loss"] < run.metrics[0]["eval_loss"]
    expected = runs.greedy(*runs.with_peft(run.path / "model"), TEXT, 4)
    assert run.predict(TEXT, max_new_tokens=4)["text"] == expected


@pytest.mark.parametrize("task", ["regress", *(pytest.param(t, marks=EXHAUSTIVE) for t in ("labels", "kto", "orpo"))])
def test_a_stopped_run_resumes_bit_for_bit(task, tiny_model, tmp_path, monkeypatch):
    job = job_of(task, tiny_model(), tmp_path)
    snugtune.train(**job | {"out": tmp_path / "whole"})
    runs.stopped(monkeypatch, 2, **job)
    snugtune.train(tmp_path / "run" / "job.yaml")
    assert jobs.outcome(tmp_path / "run") == jobs.outcome(tmp_path / "whole")


@EXHAUSTIVE
@pytest.mark.parametrize("task", ["regress", "kto", "orpo", "simpo"])
def test_it_is_planned_without_data(task, tiny_model):
    assert snugtune.plan(model=tiny_model(), task=task, max_length=64, gpu="t4").fits


@pytest.mark.parametrize(
    ("task", "fields", "message"),
    [
        ("orpo", {"dpo_loss": "ipo"}, "dpo_loss means nothing to the task orpo"),
        ("dpo", {"simpo_gamma": 1}, "simpo_gamma means nothing"),
        ("regress", {"multi_label": True}, "multi_label means nothing"),
        ("labels", {"balance_classes": True}, "several labels"),
        ("kto", {"batch_size": 1}, "batch_size of 2"),
        ("simpo", {"beta": 0}, "learns nothing"),
    ],
)
def test_plan_refuses_what_the_task_cannot_use(task, fields, message, tiny_model, tmp_path):
    with pytest.raises(InputError, match=message):
        snugtune.plan(**job_of(task, tiny_model(), tmp_path, **fields))
