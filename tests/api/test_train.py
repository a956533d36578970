import json
import subprocess
import sys

import jobs
import pandas as pd
import pytest
import stock
import tiny
import yaml
from peft import AutoPeftModelForCausalLM
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoTokenizer, pipeline

import snugtune
from snugtune import cli
from snugtune.api import training
from snugtune.api.setup import open_inputs
from snugtune.engine.runner import Runner


def evaluations(run):
    return {line["step"]: line["eval_loss"] for line in run.metrics if "eval_loss" in line}


def test_the_command_line_trains_and_peft_measures_the_same_held_out_loss(tiny_model, tmp_path, capsys):
    data, out = jobs.write(tmp_path / "sums.jsonl", jobs.rows("sft", 40)), tmp_path / "run"
    flags = f"--model {tiny_model()} --data {data} --out {out} --learning-rate 3e-3 --epochs 2 --eval_every epoch"
    assert cli.run(["train", *flags.split(), "--dtype", "float32", "--add-tokens", " plus", "--json"]) == 0
    summary, run = json.loads(capsys.readouterr().out), snugtune.Run(out)
    assert (summary["steps"], summary["rows"], summary["retries"], summary["rows_cut"]) == (10, 40, 0, 0)
    assert summary["tokens_per_second"] > 0 and summary["predicted_peak_bytes"] > 0 < summary["measured_peak_bytes"]
    updates = [line for line in run.metrics if "loss" in line]
    assert [line["step"] for line in updates] == list(range(1, 11))
    assert {"grad_norm", "tokens", "seconds"} <= updates[0].keys()
    losses = evaluations(run)
    assert list(losses) == [0, 5, 10] and losses[10] < losses[5] < losses[0]

    held_out = list(open_inputs(snugtune.Job.read(out / "job.yaml")).data.held_out)
    assert len(AutoTokenizer.from_pretrained(out / "model")) == len(tiny.tokenizer()) + 1
    model = AutoPeftModelForCausalLM.from_pretrained(out / "model")
    assert stock.sft_loss(model, held_out).item() == pytest.approx(losses[10], rel=1e-4)

    assert cli.run(["train", str(out / "job.yaml"), "--out", str(tmp_path / "again")]) == 0
    assert jobs.outcome(tmp_path / "again") == jobs.outcome(out)


def test_tokens_added_past_the_models_vocabulary_grow_it(tiny_model, tmp_path):
    added = [f"<{number}>" for number in range(20)]
    data = [{"prompt": "go", "answer": f"<{number}>"} for number in range(20)]
    run = snugtune.train(**jobs.job("sft", tiny_model(), tmp_path, data=data, add_tokens=added))
    model = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "model")
    assert model.get_input_embeddings().weight.shape[0] == len(tiny.tokenizer()) + 20 > tiny.VOCABULARY
    assert evaluations(run)[6] < evaluations(run)[0]


@pytest.mark.parametrize("task", ["dpo", "reward"])
def test_pairs_are_learned_on_top_of_an_sft_run(task, tiny_model, tmp_path):
    snugtune.train(**jobs.job("sft", tiny_model(), tmp_path / "sft", max_steps=2))
    run = snugtune.train(**jobs.job(task, tmp_path / "sft", tmp_path / task))
    assert run.summary["eval_accuracy"] == 1 and run.summary["eval_margin"] > 0
    assert evaluations(run)[6] < evaluations(run)[0]


@pytest.mark.parametrize("family", ["distilbert", "gemma"])
def test_a_classifier_loads_in_a_plain_pipeline_and_answers_in_label_names(family, tiny_model, tmp_path):
    frame = pd.DataFrame(jobs.rows("classify", 60))
    frame["label_text"] = frame.label.map({1: "calm", 4: "keen", 7: "wild"})
    fields = jobs.job("classify", tiny_model(family), tmp_path, data=frame, tune="full", max_steps=40, task=None)
    run = snugtune.train(**fields | {"learning_rate": 1e-3})
    assert run.summary["eval_accuracy"] > 0.7
    answers = pipeline("text-classification", str(tmp_path / "model"), device="cpu")(list(frame.text))
    assert (frame.label_text == [answer["label"] for answer in answers]).mean() > 0.7


def test_running_out_of_memory_in_a_run_steps_down_and_is_counted(tiny_model, tmp_path, monkeypatch):
    plain = snugtune.train(**jobs.job("sft", tiny_model(), tmp_path / "a"))
    backward, calls = Runner.backward, []

    def short_of_memory(runner, *arguments, **options):
        totals = backward(runner, *arguments, **options)
        if runner.network.device.torch.type != "meta":
            calls.append(runner.network.plan)
            if len(calls) in (2, 5):
                raise MemoryError
        return totals

    monkeypatch.setattr(Runner, "backward", short_of_memory)
    squeezed = snugtune.train(**jobs.job("sft", tiny_model(), tmp_path / "b"))
    assert squeezed.summary["retries"] == 2 and len(set(calls)) == 3
    assert evaluations(squeezed) == pytest.approx(evaluations(plain), rel=1e-4)


def test_metrics_reach_tensorboard_and_wandb(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    run = snugtune.train(**jobs.job("sft", tiny_model(), tmp_path, report_to=["tensorboard", "wandb"]))
    board = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert {event.step: event.value for event in board.Scalars("eval_loss")} == pytest.approx(evaluations(run))
    assert b"eval_loss" in next(tmp_path.glob("wandb/offline-*/*.wandb")).read_bytes()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data missing.jsonl", "missing.jsonl"),
        ("--text-column nope", "nope"),
        ("--data broken.jsonl", "broken.jsonl, row 2"),
        ("--data empty.jsonl", "no rows"),
        ("--model ./no/such/folder", "no folder"),
        ("--learning-rat 1e-4", 'Did you mean "--learning-rate"'),
        ("--gradient-accumulation-steps 4", "rows per update"),
        ("--batch-size 0", "batch_size cannot be"),
        ("--lora-targets q_prj", 'Did you mean "q_proj"'),
        ("--tune full --quantize nf4", "Quantised weights cannot be trained"),
        ("--memory 12", "Give a unit"),
        ("--out good.jsonl", "cannot be the run's folder"),
        ("job.yaml", 'Did you mean "epochs"'),
    ],
)
def test_bad_input_is_named_before_weights_load(flags, message, tiny_model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(training._Training, "run", lambda *_: pytest.fail("weights were loaded"))
    jobs.write(tmp_path / "good.jsonl", jobs.rows("sft"))
    (tmp_path / "broken.jsonl").write_text('{"text": "fine"}\n{"text": \n')
    (tmp_path / "empty.jsonl").touch()
    (tmp_path / "job.yaml").write_text(yaml.safe_dump({"epoch": 2}))
    model = tiny_model()
    capsys.readouterr()
    usual = {"--model": model, "--data": "good.jsonl", "--out": "run"}
    others = [word for flag in usual if flag not in flags.split() for word in (flag, usual[flag])]
    assert cli.run(["train", *others, *flags.split()]) == 2
    said = capsys.readouterr()
    assert message in said.err and not said.out and said.err.count("\n") <= 3
    assert not (tmp_path / "run").exists()


def test_a_job_that_cannot_fit_is_refused_before_its_weights_are_looked_for(tmp_path):
    tiny.save("llama", tmp_path / "model")
    (tmp_path / "model" / "model.safetensors").unlink()
    with pytest.raises(snugtune.DoesNotFit, match="Does not fit"):
        snugtune.train(**jobs.job("sft", tmp_path / "model", tmp_path / "run", memory="20MiB"))


def test_help_does_not_import_torch():
    code = "import sys, snugtune.cli; snugtune.cli.run([]); sys.exit('torch' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0 and "train" in done.stdout


def test_a_command_that_goes_well_leaves_standard_error_empty(tiny_model):
    flags = f"plan --model {tiny_model()} --max-length 64 --gpu h100 --json"
    done = subprocess.run([sys.executable, "-m", "snugtune", *flags.split()], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
