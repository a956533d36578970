"""Runs that df4c366 wrote go on exactly as it would have gone on with them, and no new run takes their rules."""

import json
import os
import random
import shutil
import time
from pathlib import Path

import old_runs
import pytest
import runs
import yaml

import snugtune
from snugtune import InputError, Job, Run, cli
from snugtune.api import setup
from snugtune.data.dataset import open_data

STOPPED = ("documents", "chats", "columns", "templated", "thinking", "sheet", "parquet", "grpo", "dpo")
NOTE = "keeps reading its rows and rewards as it did"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.setattr("snugtune.api.comparison.ROWS", 0)
    monkeypatch.chdir(old_runs.unpack(tmp_path))
    return tmp_path


@pytest.fixture
def strict(monkeypatch):
    """Today's rules refuse all data, as they may refuse an old run's."""

    def only_format_1(job, *arguments, **options):
        if job.run_format != 1:
            raise InputError("Today's rules refuse these rows.")
        return open_data(job, *arguments, **options)

    monkeypatch.setattr(setup, "open_data", only_format_1)


def expected(name):
    return json.loads(Path("expected.json").read_text())[name]


def command(name, **changes):
    return expected(name)["command"] | changes


def in_default_folder(name):
    """Move the run to where a command with no `out` looks for it, and return that command."""
    fields = command(name)
    task = Job.read(Path(fields["out"], "job.yaml")).task
    shutil.move(fields.pop("out"), Path("runs", f"{fields['model']}-{task}"))
    return fields


def assert_as_df4c366(run, name):
    lines = expected(name)["metrics"]
    assert len(run.metrics) == len(lines)
    for found, line in zip(run.metrics, lines, strict=True):
        line.pop("seconds", None)
        line.pop("eval_macro_f1", None)  # df4c366 left absent classes out of it.
        assert found.get("eval_confusion") == line.pop("eval_confusion", None)
        assert {key: found[key] for key in line} == pytest.approx(line, rel=1e-3, abs=1e-4)
    if samples := expected(name)["samples"]:
        found = map(json.loads, (run.path / "samples.jsonl").read_text().splitlines())
        assert [{key: each[key] for key in sample} for each, sample in zip(found, samples, strict=True)] == samples


def saved_format(run):
    return json.loads((run.path / "model/snugtune.json").read_text())["job"]["run_format"]


@pytest.mark.parametrize("name", STOPPED)
def test_a_stopped_run_goes_on_with_the_rows_and_rewards_that_it_had(name, capsys):
    run = snugtune.train(**command(name))
    assert_as_df4c366(run, name)
    assert " ".join(capsys.readouterr().err.split()).count(NOTE) == 1
    assert run.evaluate()["loss"] == pytest.approx(expected(name)["metrics"][-1]["eval_loss"], rel=1e-3)


def test_the_comparison_notices_a_reward_that_is_given_other_arguments():
    reward = Path("reward.py")
    reward.write_text(reward.read_text().replace("len(others)", "len(others) + 1"))
    with pytest.raises(AssertionError):
        assert_as_df4c366(snugtune.train(**command("grpo")), "grpo")


@pytest.mark.usefixtures("strict")
@pytest.mark.parametrize(("name", "through"), [("columns", "default folder"), ("chats", "job.yaml")])
def test_a_run_keeps_its_format_once_it_has_saved_in_the_new_one(name, through, monkeypatch):
    job = Job.read(f"{name}-run/job.yaml") if through == "job.yaml" else Job.read(**in_default_folder(name))
    runs.stopped(monkeypatch, 2, job)
    newest = Path(job.out or "runs/base-sft", "checkpoints/step-00000002/state.json")
    assert json.loads(newest.read_text())["format_version"] == 5
    assert_as_df4c366(snugtune.train(f"{name}-run/job.yaml" if through == "job.yaml" else job), name)


@pytest.mark.exhaustive
def test_a_run_in_its_default_folder_goes_on_in_two_processes():
    run = snugtune.train(**in_default_folder("columns"), gpus=2)
    assert run.summary["processes"] == 2
    assert_as_df4c366(run, "columns")


@pytest.mark.usefixtures("strict")
def test_plan_and_data_read_a_runs_own_job_as_it_does_and_any_other_by_todays_rules(capsys):
    assert cli.run(["data", "documents-run/job.yaml", "--json"]) == 0
    shown = json.loads(capsys.readouterr().out)
    assert (shown["rows"], shown["rows_cut"]) == (12, 3)
    own = in_default_folder("columns")
    assert NOTE in snugtune.plan(**own, gpu="t4").notes[0]
    for change in ({"seed": 1}, {"data": "answers.jsonl"}, {"overwrite": True}, {"out": "new", "run_format": 1}):
        with pytest.raises(InputError, match=r"^Today's rules refuse"):
            snugtune.plan(**own | change)


@pytest.mark.usefixtures("strict")
def test_changed_rows_are_named_as_the_cause_although_todays_rules_refuse_them_too():
    fields = in_default_folder("columns")
    Path("columns.jsonl").write_text(Path("columns.jsonl").read_text().replace("teal", "cyan"))
    with pytest.raises(InputError, match="does not resume the run in runs/base-sft: the rows of the data are not"):
        snugtune.train(**fields)
    with pytest.raises(InputError, match="holds another job: the rows of the data are not"):
        snugtune.train(**fields, out="runs/base-sft")


@pytest.mark.parametrize(
    "option",
    [
        {"train_on": "last"},
        {"chat_template": "plain"},
        {"ignore_columns": "context"},
        {"prompt_template": "{prompt}"},
    ],
)
def test_an_option_that_format_1_lacked_is_a_changed_job(option):
    shutil.copytree("lora-run", "runs/base-sft")
    for out in ("lora-run", None):
        with pytest.raises(InputError, match=f"holds another job: {next(iter(option))} was"):
            snugtune.train(**command("lora", max_steps=3, out=out, **option))


def test_a_new_run_is_never_of_format_1(capsys):
    assert saved_format(snugtune.train("lora-run/job.yaml", max_steps=3)) == 1
    assert yaml.safe_load(Path("lora-run/job.yaml").read_text())["run_format"] == 1
    capsys.readouterr()
    for change in ({"out": "again"}, {"model": "lora-run", "out": "child"}, {"overwrite": True}):
        assert saved_format(snugtune.train("lora-run/job.yaml", max_steps=1, **change)) == 5
        said = " ".join(capsys.readouterr().err.split())
        assert "uses today's rules" in said and NOTE not in said


def test_a_generator_loses_no_row_to_an_old_run_that_it_does_not_resume():
    def rows():
        yield from runs.ROWS["classify"]

    # Every option is that of the old run, so only reading the stream tells that its task is another.
    fields = in_default_folder("documents") | {"data": rows()}
    data = setup.open_to_train(Job.read(**fields)).data
    assert (data.job.out, data.job.run_format, data.whole.rows) == ("runs/base-classify", 5, 24)
    assert data.job.record()["data"] == "python:rows"


def test_only_the_runs_own_job_is_read_in_format_1_whatever_else_is_set():
    rng = random.Random(0)
    shutil.copytree("lora-run", "runs/base-sft")
    shutil.copy("answers.jsonl", "moved.jsonl")
    runs.write(Path("other.jsonl"), runs.ROWS["sft"])
    free = {"max_steps": 9, "data": "moved.jsonl", "out": None, "task": "sft", "run_format": 1, "keep_best": True}
    other = [{"seed": 5}, {"out": "new"}, {"overwrite": True}, {"data": "other.jsonl"}, {"train_on": "last"}]
    for _ in range(24):
        change = rng.choice(other) if rng.random() < 0.5 else {}
        fields = command("lora") | dict(rng.sample(sorted(free.items()), 3)) | change
        assert setup.open_to_inspect(Job.read(**fields)).data.job.run_format == (5 if change else 1), fields


def test_help_does_not_offer_run_format(capsys):
    with pytest.raises(SystemExit):
        cli.run(["train", "--help"])
    shown = capsys.readouterr().out
    assert "--max-steps" in shown and "--run-format" not in shown


@pytest.mark.parametrize("name", ["lora", "full"])
def test_a_finished_run_opens_exports_is_extended_and_is_overwritten(name):
    run, loss = Path(f"{name}-run"), pytest.approx(expected(name)["metrics"][-1]["eval_loss"], rel=1e-4)
    theirs = ["samples.jsonl", "tensorboard/events", "model/model.gguf", "checkpoints/step-00000001/notes.txt"]
    runs.put(run, *theirs)
    runs.put(Path("merged"), "LICENSE")
    assert Run(run).evaluate()["loss"] == loss
    Run(run).export("merged", overwrite=True)
    rows = runs.ROWS["sft"][:2]
    assert Run(run).evaluate(rows)["loss"] == pytest.approx(runs.sft_loss(*runs.with_peft("merged"), rows), rel=1e-4)
    copy = shutil.copytree(run, Path("copy"))
    updates = [line["step"] for line in snugtune.train(run / "job.yaml", max_steps=3).metrics if "loss" in line]
    assert updates == [1, 2, 3]
    assert snugtune.train(copy / "job.yaml", max_steps=1, overwrite=True).summary["steps"] == 1
    assert not (copy / "checkpoints/step-00000002").exists()
    kept = [folder / each for folder in (run, copy) for each in theirs]
    assert {path.read_text() for path in (*kept, Path("merged/LICENSE"))} == {"mine"}


def test_an_adapter_does_not_claim_a_whole_models_files():
    names = ("model/config.json", "model/model.safetensors", "checkpoints/step-00000001/model/generation_config.json")
    runs.put(Path("lora-run"), *names)
    snugtune.train("lora-run/job.yaml", max_steps=1, overwrite=True)
    assert [Path("lora-run", name).read_text() for name in names] == ["mine"] * 3


def test_an_old_export_opens():
    rows = runs.ROWS["sft"][:2]
    stock = runs.sft_loss(*runs.with_peft("lora-run/model"), rows)
    assert Run("merged").evaluate(rows)["loss"] == pytest.approx(stock, rel=1e-4)


def test_held_out_rows_are_not_looked_for_in_a_file_that_has_changed():
    runs.write(Path("answers.jsonl"), runs.ROWS["sft"])
    with pytest.raises(InputError, match=r"answers\.jsonl has changed"):
        Run("lora-run").evaluate()


def test_a_cut_checkpoint_is_passed_over():
    moments = Path("lora-run/checkpoints/step-00000002/optimizer/shard-00000.safetensors")
    moments.write_bytes(moments.read_bytes()[:-9])
    Path("lora-run/summary.json").unlink()
    assert_as_df4c366(snugtune.train("lora-run/job.yaml"), "lora")


def test_a_renamed_run_goes_on_from_its_own_origin():
    shutil.rmtree("full-run")
    Path("dpo-run").rename("renamed")
    assert_as_df4c366(snugtune.train("renamed/job.yaml"), "dpo")


@pytest.mark.usefixtures("strict")
def test_a_finished_run_without_checkpoints_knows_its_own_command(capsys):
    shutil.rmtree("lora-run/checkpoints")
    assert snugtune.train(**in_default_folder("lora")).summary["steps"] == 2
    assert "is finished" in capsys.readouterr().err


def test_a_users_adapter_and_edits_in_an_old_model_are_kept():
    Path("full-run/model/adapter_config.json").write_text('{"mine": 1}')
    Path("full-run/model/chat_template.jinja").write_text("edited")
    snugtune.train(**command("full", overwrite=True))
    assert Path("full-run/model/adapter_config.json").read_text() == '{"mine": 1}'
    assert [path.read_text() for path in Path("full-run/model").glob("*.changed-*")] == ["edited"]


def test_an_old_adapter_does_not_attach_to_a_base_that_was_saved_after_it(capsys):
    base = Path(command("lora")["model"])
    os.utime(base / "model.safetensors", (time.time() + 3600,) * 2)
    Run("lora-run").predict("red", max_new_tokens=1)
    assert "has newer weights" in capsys.readouterr().err
    newer = snugtune.train(**command("full", out="newer")).path / "model"
    shutil.rmtree(base)
    newer.rename(base)
    with pytest.raises(InputError, match="has been saved again since"):
        Run("lora-run").evaluate()
