import errno
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import jobs
import pytest

import snugtune
from snugtune.engine import checkpoints
from snugtune.engine.folder import RunFolder
from snugtune.engine.learner import Learner
from snugtune.engine.runner import Runner
from snugtune.model.start import Start


def during(monkeypatch, owner, method, call, action):
    """Do `action` at the start of the given call of a method."""
    real, calls = getattr(owner, method), []

    def counted(*arguments, **options):
        calls.append(1)
        if len(calls) == call:
            action()
        return real(*arguments, **options)

    monkeypatch.setattr(owner, method, counted)


def signalled(number):
    return lambda: os.kill(os.getpid(), number)


def raises(error):
    def action():
        raise error

    return action


def saved_steps(out):
    return [int(path.name.removeprefix("step-")) for path in RunFolder(out).checkpoints()]


@pytest.mark.parametrize(
    ("task", "family", "fields"),
    [
        ("sft", "llama", {"lora_dropout": 0.2, "quantize": "nf4"}),
        ("dpo", "qwen3", {"quantize": "fp8"}),
        ("sft", "qwen2", {"quantize": "int8"}),
        ("sft", "qwen3_moe", {"tune": "full", "optimizer": "adamw_8bit"}),
        ("sft", "qwen2", {"tune": "full", "dtype": "bfloat16"}),
        ("sft", "llama", {"dtype": "float16", "train_embeddings": True}),
        ("classify", "bert", {}),
        ("reward", "llama", {}),
        ("dpo", "llama", {"tune": "full", "batch_size": 3, "max_steps": 9}),
        ("ppo", "llama", {}),
        ("grpo", "llama", {"tune": "full", "beta": 0.1}),
    ],
)
def test_a_stopped_run_saves_and_resumes_bit_for_bit(task, family, fields, tiny_model, tmp_path, monkeypatch):
    snugtune.train(**jobs.job(task, tiny_model(family), tmp_path / "whole", **fields))
    job = jobs.job(task, tiny_model(family), tmp_path / "parts", **fields)
    during(monkeypatch, Learner, "apply", 3, signalled(signal.SIGTERM))  # it waits for the update to end
    with pytest.raises(KeyboardInterrupt):
        snugtune.train(**job)
    assert saved_steps(tmp_path / "parts") == [2 if task in ("ppo", "grpo") else 3]
    snugtune.train(**job)
    assert jobs.outcome(tmp_path / "parts") == jobs.outcome(tmp_path / "whole")


@pytest.fixture
def _terminal():
    """SIGHUP as a terminal leaves it, even if the tests were started under nohup."""
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGHUP, before)


@pytest.mark.usefixtures("_terminal")
def test_under_nohup_a_dropped_terminal_does_not_stop_the_run(tiny_model, tmp_path, monkeypatch):
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    during(monkeypatch, Learner, "gradient", 3, signalled(signal.SIGHUP))
    assert snugtune.train(**jobs.job("sft", tiny_model(), tmp_path / "run")).summary["steps"] == 6


@pytest.mark.usefixtures("_terminal")
@pytest.mark.parametrize(
    ("owner", "method", "action", "error"),
    [
        (Learner, "gradient", signalled(signal.SIGINT), KeyboardInterrupt),
        (Learner, "gradient", signalled(signal.SIGHUP), KeyboardInterrupt),
        (Learner, "gradient", raises(ZeroDivisionError()), ZeroDivisionError),
        (Runner, "evaluate", signalled(signal.SIGINT), KeyboardInterrupt),
    ],
)
def test_ctrl_c_and_exceptions_save_first(owner, method, action, error, tiny_model, tmp_path, monkeypatch):
    stream = {"data": lambda: iter(jobs.rows("sft", 90)), "max_length": 99}
    snugtune.train(**jobs.job("sft", tiny_model(), tmp_path / "whole", **stream))
    during(monkeypatch, owner, method, 3, action)
    with pytest.raises(error):
        snugtune.train(**jobs.job("sft", tiny_model(), tmp_path / "parts", **stream))
    assert saved_steps(tmp_path / "parts") == [2 if method == "gradient" else 4]
    snugtune.train(**jobs.job("sft", tiny_model(), tmp_path / "parts", **stream))
    assert jobs.outcome(tmp_path / "parts") == jobs.outcome(tmp_path / "whole")


def test_a_run_extends_is_never_overwritten_unasked_and_refuses_another_job(tiny_model, tmp_path):
    job = jobs.job("sft", tiny_model(), tmp_path / "run", schedule="constant", warmup=0, eval_every=3, save_every=1)
    snugtune.train(**job | {"max_steps": 3})
    assert snugtune.train(**job | {"memory": "8GiB"}).summary["steps"] == 6
    snugtune.train(**job | {"out": tmp_path / "whole", "keep_checkpoints": "all"})
    finished = jobs.outcome(tmp_path / "run")
    assert finished == jobs.outcome(tmp_path / "whole")
    assert (saved_steps(tmp_path / "run"), saved_steps(tmp_path / "whole")) == ([5, 6], [1, 2, 3, 4, 5, 6])

    snugtune.train(**job)
    refusals = {
        "learning_rate was 0.003 and is now 0.001": {"learning_rate": 1e-3},
        "rows of the data": {"data": jobs.rows("sft", 23)},
        "already made 6 updates": {"max_steps": 4},
        "is an input of this run": {"model": tmp_path / "run", "overwrite": True},
    }
    for message, change in refusals.items():
        with pytest.raises(snugtune.InputError, match=message):
            snugtune.train(**job | change)
    with RunFolder(tmp_path / "run").claimed(), pytest.raises(snugtune.InputError, match="Another process"):
        snugtune.train(**job)
    assert jobs.outcome(tmp_path / "run") == finished
    assert snugtune.train(**job | {"max_steps": 2, "overwrite": True}).summary["steps"] == 2
    assert saved_steps(tmp_path / "run") == [1, 2]


def test_a_folder_with_other_peoples_files_is_left_alone(tiny_model, tmp_path):
    (tmp_path / "model").mkdir()
    with pytest.raises(snugtune.InputError, match="not a snugtune run"):
        snugtune.train(**jobs.job("sft", tiny_model(), tmp_path, overwrite=True))
    assert (tmp_path / "model").is_dir()


def test_keep_best_finishes_with_the_best_evaluated_weights(tiny_model, tmp_path, monkeypatch):
    losses = iter([5.0, 4.0, 2.0, 3.0, 3.5, 3.6, 3.7])
    monkeypatch.setattr(Runner, "evaluate", lambda *_: {"loss": next(losses)})
    run = snugtune.train(**jobs.job("sft", tiny_model(), tmp_path, keep_best=True, eval_every=1, save_every=1))
    assert (run.summary["final_step"], run.summary["eval_loss"], saved_steps(tmp_path)) == (2, 2.0, [2, 5, 6])
    final, best = (
        path / "model/adapter_model.safetensors" for path in (tmp_path, RunFolder(tmp_path).checkpoints()[0])
    )
    assert final.read_bytes() == best.read_bytes()


def test_a_full_disk_is_foreseen_and_never_damages_the_last_checkpoint(tiny_model, tmp_path, monkeypatch):
    job = jobs.job("sft", tiny_model(), tmp_path / "run", save_every=2, keep_checkpoints=1)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda path: shutil._ntuple_diskusage(0, 0, 1000))
        with pytest.raises(snugtune.InputError, match="on disk"):
            snugtune.train(**job)
    with monkeypatch.context() as patch:
        real, full = checkpoints.write_json, OSError(errno.ENOSPC, "No space left on device")
        patch.setattr(checkpoints, "write_json", lambda *a: raises(full)() if saved_steps(job["out"]) else real(*a))
        with pytest.raises(snugtune.TrainingStopped, match="No space left"):
            snugtune.train(**job)
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["step-00000002"]
    snugtune.train(**job)
    snugtune.train(**job | {"out": tmp_path / "whole"})
    assert jobs.outcome(tmp_path / "run") == jobs.outcome(tmp_path / "whole")


def test_a_disk_that_fills_under_the_metrics_is_told_of(tiny_model, tmp_path, monkeypatch):
    during(monkeypatch, RunFolder, "log", 2, raises(OSError(errno.ENOSPC, "No space left on device")))
    with pytest.raises(snugtune.TrainingStopped, match=r"No space left.*resumes the run"):
        snugtune.train(**jobs.job("classify", tiny_model(), tmp_path, eval_fraction=0))


def test_a_run_goes_on_when_standard_error_is_closed(tiny_model, tmp_path, monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", pipe)
        run = snugtune.train(**jobs.job("classify", tiny_model(), tmp_path, eval_fraction=0, max_steps=1))
    assert run.summary["steps"] == 1


def test_a_few_kills_at_random_moments_lose_nothing():
    soak = Path(__file__).parents[2] / "benchmarks" / "soak.py"
    done = subprocess.run([sys.executable, soak, "--kills", "5"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert result["kills"] >= 5 and result["runs"] == result["identical"] > 0


def test_a_run_keeps_the_model_it_started_from_when_the_earlier_run_is_gone(tiny_model, tmp_path):
    first = jobs.job("sft", tiny_model(), tmp_path / "a", tune="full", max_steps=2)
    second = jobs.job("dpo", tmp_path / "a", tmp_path / "b", schedule="constant", warmup=0, eval_every=3)
    snugtune.train(**first)
    snugtune.train(**second | {"out": tmp_path / "whole"})
    snugtune.train(**second | {"max_steps": 3})
    snugtune.train(**first | {"max_steps": 6})
    run = snugtune.train(**second)
    assert jobs.outcome(tmp_path / "b") == jobs.outcome(tmp_path / "whole")
    shutil.rmtree(tmp_path / "a")
    rows = jobs.rows("dpo", 4)
    assert run.evaluate(rows) == snugtune.Run(tmp_path / "whole").evaluate(rows)


@pytest.mark.parametrize("call", [70, 100])
def test_a_signal_while_the_reference_is_swapped_in_or_out_saves_the_trained_weights(
    call, tiny_model, tmp_path, monkeypatch
):
    job = jobs.job("grpo", tiny_model(), tmp_path / "parts", tune="full", beta=0.1, max_steps=3)
    snugtune.train(**job | {"out": tmp_path / "whole"})
    during(monkeypatch, Start, "_exchange", call, signalled(signal.SIGINT))  # 30 tensors, in and out, each update
    with pytest.raises(KeyboardInterrupt):
        snugtune.train(**job)
    assert saved_steps(tmp_path / "parts") == [1]
    snugtune.train(**job)
    assert jobs.outcome(tmp_path / "parts") == jobs.outcome(tmp_path / "whole")
