"""A user's own loss, callbacks and objective. The task SimPO is defined wholly in this file."""

import inspect
import json
import shutil
from dataclasses import replace

import jobs
import numpy as np
import pytest
import runs
import tiny
import torch
from torch.nn.functional import logsigmoid

import snugtune
from snugtune import InputError, Objective, Task, Term, cli
from snugtune.engine.remote import Lender
from snugtune.objectives import objective_class, with_objective
from snugtune.objectives.dpo import Dpo
from snugtune.objectives.objective import given, per_sequence
from snugtune.objectives.user_code import loss_fingerprint
from snugtune.spec.job import Job
from snugtune.spec.plan import Plan

SHORT = {"max_steps": 2, "eval_every": 0, "lora_rank": 2}
OWN = """
import json
def doubled(logprobs):
    return -2 * logprobs
def note(line):
    with open(__file__ + ".lines", "a") as file:
        print(json.dumps(line), file=file)
"""


class SimPO(Objective):
    task = Task("simpo", rows="pairs", best_metric="accuracy", beta=2.5, batch_size=3)

    def terms(self, pack):
        logprobs = self.logprobs(pack)
        mean = per_sequence(logprobs, pack) / logprobs.new_tensor(pack.trained)
        chosen, rejected = mean.view(-1, 2).unbind(1)
        losses = -logsigmoid(self.job.beta * (chosen - rejected) - 0.5)
        return {"loss": Term(losses.sum(), "rows", 1.0), "accuracy": Term((chosen > rejected).sum(), "rows")}


def focal(logprobs):
    return -((1 - logprobs.exp()) ** 2) * logprobs


def simpo_job(model, out, **fields):
    return jobs.job("dpo", model, out, **SHORT) | {"task": None, "batch_size": None, "objective": SimPO} | fields


@pytest.fixture(scope="module")
def simpo(tiny_model, tmp_path_factory):
    return snugtune.train(**simpo_job(tiny_model(), tmp_path_factory.mktemp("simpo")))


def test_an_own_task_has_its_defaults_and_plans_without_data(simpo, tiny_model):
    job = Job.read(simpo.path / "job.yaml")
    assert (job.task, job.objective, job.beta, job.batch_size) == ("dpo", "python:SimPO", 2.5, 3)
    assert snugtune.plan(model=tiny_model(), objective=SimPO, max_length=32, gpu="t4", plain=True).fits


def test_an_own_task_resumes_exactly_and_only_as_itself(simpo, tiny_model, tmp_path):
    def stop(line):
        if line["step"] == 1:
            raise ValueError("enough")

    with pytest.raises(snugtune.TrainingStopped, match=r"callback stop raised ValueError: enough \(test_extending"):
        snugtune.train(**simpo_job(tiny_model(), tmp_path, callbacks=stop))
    with pytest.raises(InputError, match="objective was python:SimPO and is now None"):
        snugtune.train(**simpo_job(tiny_model(), tmp_path, objective=None))
    seen = []
    run = snugtune.train(**simpo_job(tiny_model(), tmp_path, callbacks=[seen.append]))
    assert jobs.outcome(tmp_path) == jobs.outcome(simpo.path)
    assert seen == [line for line in run.metrics if line["step"] == 2]


def test_an_own_task_is_evaluated_by_its_formula_and_only_when_given(simpo):
    rows, (model, tokenizer) = runs.ROWS["pairs"][:2], runs.with_peft(simpo.path / "model")

    def mean(row, side):
        return runs.answer_logprobs(model, tokenizer, row["prompt"], row[side]).mean()

    expected = sum(-logsigmoid(2.5 * (mean(row, "chosen") - mean(row, "rejected")) - 0.5) for row in rows) / 2
    assert simpo.evaluate(rows, objective=SimPO)["loss"] == pytest.approx(expected.item(), rel=1e-4)
    with pytest.raises(InputError, match=r"--objective file\.py:SimPO, or --objective dpo"):
        simpo.evaluate(rows)


def test_an_own_task_gives_the_same_update_after_running_out_of_memory(tiny_model):
    class RunsOut(SimPO):
        passes = 0

        def terms(self, pack):
            self.passes += 1
            if self.passes == 2:  # The first pass has already added its gradient.
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return super().terms(pack)

    rows = tiny.rows("dpo", (20, 30, 25))
    _, expected = tiny.gradient(tiny.learner(tiny_model(), "dpo", objective=SimPO), rows)
    learner = tiny.learner(tiny_model(), "dpo", Plan(tokens=16), objective=RunsOut)
    learner.runner.smaller = lambda plan: replace(plan, recomputed=2)
    tiny.assert_same(tiny.gradient(learner, rows)[1], expected)
    assert learner.runner.retries == 1


def test_a_loss_and_callbacks_from_a_file_stay_behind_when_the_run_is_used(tiny_model, tmp_path):
    (own := tmp_path / "own.py").write_text(OWN)
    data, out = jobs.write(tmp_path / "rows.jsonl", jobs.rows("sft", 4)), tmp_path / "run"
    command = f"train --model {tiny_model()} --data {data} --eval-data {data} --out {out} --dtype float32 --max-steps 1"
    command = [*command.split(), "--loss", f"{own}:doubled", "--callbacks", f"{own}:note"]
    assert cli.run(command) == 0
    run = snugtune.Run(out)
    assert [json.loads(line) for line in (tmp_path / "own.py.lines").read_text().splitlines()] == run.metrics
    assert run.metrics[1]["loss"] == pytest.approx(2 * run.metrics[0]["eval_loss"], rel=1e-5)

    own.write_text(OWN.replace("-2 *", "-3 *"))
    with pytest.raises(InputError, match="the loss doubled does not give the values"):
        snugtune.train(out / "job.yaml", max_steps=2)

    own.write_text("raise SystemExit('This file was run.')")
    assert run.evaluate()["loss"] == pytest.approx(run.metrics[-1]["eval_loss"], rel=1e-5)
    run.export(tmp_path / "export", check=False)
    for name in ("snugtune.json", "README.md"):
        text = (tmp_path / "export" / name).read_text()
        assert "doubled" in text
        assert "own.py" not in text


@pytest.mark.parametrize("built_in", [False, True])
def test_an_export_names_its_metric_without_a_path(built_in, tiny_model, tmp_path):
    own = tmp_path / "own.py"
    own.write_text("def longer(answer, expected):\n    return len(answer) > len(expected)\n")
    rows, metric = jobs.rows("sft", 4), "exact" if built_in else f"{own}:longer"
    fields = {"data": rows, "eval_data": rows[:2], "max_steps": 1, "max_new_tokens": 2, "dtype": "float32"}
    run = snugtune.train(model=str(tiny_model()), out=str(tmp_path / "run"), metric=metric, **fields)
    run.export(tmp_path / "export", check=False)
    for name in ("snugtune.json", "README.md"):
        assert str(tmp_path) not in (tmp_path / "export" / name).read_text()
    assert ("exact" if built_in else "longer") in (tmp_path / "export/snugtune.json").read_text()
    assert ("exact" in snugtune.Run(tmp_path / "export").evaluate(rows)) == built_in


def test_a_record_cannot_have_its_objective_run(simpo, tmp_path):
    (tmp_path / "own.py").write_text("raise SystemExit('This file was run.')")
    model = shutil.copytree(simpo.path / "model", tmp_path / "downloaded")
    record = json.loads((model / "snugtune.json").read_text())
    record["job"]["objective"] = f"{tmp_path}/own.py:SimPO"
    (model / "snugtune.json").write_text(json.dumps(record))
    assert "text" in snugtune.Run(model).predict("1 plus 2?", max_new_tokens=2)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda logprobs: -logprobs.mean(), "one loss for each token"),
        (lambda logprobs: -logprobs.detach(), "has no gradient"),
        (lambda logprobs: logprobs / logprobs.mean(), "depends on other tokens"),
        (lambda logprobs: logprobs.log(), "not finite"),
        (lambda logprobs, labels: logprobs, "raised TypeError"),
        ("python:focal", "Pass it again"),
    ],
)
def test_a_loss_that_cannot_be_trained_with_is_refused(loss, message):
    with pytest.raises(InputError, match=message):
        loss_fingerprint(loss)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"loss": focal, "task": "dpo"}, "loss is for sft"),
        ({"loss": "focal"}, "file.py:name"),
        ({"callbacks": [3]}, "file.py:name"),
        ({"objective": focal}, "not a subclass"),
        ({"objective": Objective}, "needs `task"),
        ({"objective": SimPO, "task": "sft"}, "rows and head of dpo"),
        ({"objective": type("Odd", (SimPO,), {"task": Task("odd", "pairs", "classes")})}, "none of snugtune's"),
        (
            {"objective": type("Mine", (Dpo,), {"task": Task("mine", "pairs")})},
            "of Dpo, so its Task needs reference=True",
        ),
        ({"objective": f"{jobs.__file__}:Missing"}, 'has no class "Missing".*jobs.py:class'),
        ({"objective": SimPO, "dpo_loss": "ipo"}, "dpo_loss is ipo, but the objective SimPO does not"),
        ({"objective": SimPO, "sft_weight": 0.5}, "sft_weight is 0.5"),
        ({"objective": SimPO, "group_size": 4}, "group_size is 4"),
        ({"objective": SimPO, "ppo_epochs": 2}, "ppo_epochs is 2"),
        ({"objective": type("Mine", (SimPO,), {"task": Task("mine", "pairs")}), "beta": 0.3}, "beta is 0.3"),
        ({"objective": type("Mine", (Dpo,), {"terms": SimPO.terms}), "sft_weight": 0.5}, "sft_weight is 0.5"),
    ],
)
def test_code_that_does_not_fit_the_job_is_refused(fields, message):
    with pytest.raises(InputError, match=message):
        with_objective(Job.read(model="m", **fields))


@pytest.mark.parametrize(
    ("own", "fields"),
    [
        (SimPO, {"beta": 0.3}),
        (type("Mine", (SimPO,), {"options": ("sft_weight",)}), {"sft_weight": 0.5}),
        (type("Mine", (Dpo,), {"task": Task("mine", "pairs", reference=True)}), {"dpo_loss": "ipo", "beta": 0.3}),
        (type("Mine", (SimPO,), {"task": Task("mine", "pairs")}), {"beta": 0.1}),  # as its job.yaml would have it
    ],
)
def test_an_objective_is_given_the_options_that_it_reads(own, fields):
    assert fields.items() <= dict(with_objective(Job.read(model="m", objective=own, **fields))).items()


def broken(*_):
    raise KeyError("gamma")


BROKEN_AT = rf"KeyError: 'gamma' \(test_extending.py, line {inspect.getsourcelines(broken)[1] + 1}\)"


def in_place(self, pack):
    probabilities = self.logprobs(pack).exp()
    return {"loss": Term(probabilities.add_(1).sum(), "tokens", 1.0)}


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"terms": lambda self, pack: broken()}, f"Mine.terms raised {BROKEN_AT}"),
        ({"prepare": torch.no_grad()(broken)}, f"Mine.prepare raised {BROKEN_AT}"),
        ({"summarise": broken}, f"Mine.summarise raised {BROKEN_AT}"),
        ({"terms": in_place}, "backward pass of Mine.terms raised RuntimeError.*inplace"),
        ({"prepare": lambda *_: None}, r"Mine.prepare \(test_extending.py, line \d+\) returned None. It must return"),
        ({"pieces": lambda *_: []}, r"Mine.pieces .* returned \[\]"),
        ({"counts": lambda *_: 3}, "must return a Counter"),
        ({"evaluation_terms": lambda *_: {"loss": 1.0}}, "must return a dict of Terms"),
        ({"summarise": lambda *_: None}, "must return a dict of metrics"),
        ({"__init__": lambda *_: None}, r"must call super\(\).__init__"),
    ],
)
def test_a_slip_in_an_objective_is_told_with_its_place(methods, message, tiny_model):
    with pytest.raises(InputError, match=message):
        learner = tiny.learner(tiny_model(), "dpo", objective=type("Mine", (SimPO,), methods))
        tiny.gradient(learner, tiny.rows("dpo"))
        learner.runner.evaluate(learner.objective, [tiny.rows("dpo")])


def test_plan_says_that_its_tensors_have_no_values(tiny_model):
    class Reads(SimPO):
        def terms(self, pack):
            return self.logprobs(pack).detach().numpy()

    with pytest.raises(InputError, match=r"(?s)Reads.terms raised .*test_extending.py, line.*no values"):
        snugtune.plan(model=tiny_model(), objective=Reads, max_length=32)


def test_a_run_whose_loss_fails_is_saved_and_resumes(tiny_model, tmp_path):
    lines = []

    def fragile(logprobs):
        return broken() if len(lines) == 2 else -logprobs

    job = jobs.job("sft", tiny_model(), tmp_path, **SHORT, loss=fragile)
    with pytest.raises(InputError, match=f"The loss fragile raised {BROKEN_AT}") as failure:
        snugtune.train(**job, callbacks=lines.append)
    assert isinstance(failure.value.__cause__, KeyError)
    lines.clear()
    later = []
    snugtune.train(**job, callbacks=later.append)
    assert [line["step"] for line in later] == [2, 2]


def test_a_callback_finishes_the_run_with_its_best_weights(tiny_model, tmp_path, capsys):
    def enough(line):
        if line["step"] == 2:
            raise snugtune.FinishEarly("No better.")

    # This loss unlearns, so the best weights are the first.
    job = jobs.job("sft", tiny_model(), tmp_path, **SHORT) | {"max_steps": 5, "loss": torch.positive, "keep_best": True}
    seen = []
    run = snugtune.train(**job, callbacks=[enough, seen.append])
    assert "Finishing early, at update 2. No better." in capsys.readouterr().err
    assert seen == run.metrics and [line["step"] for line in seen] == [0, 1, 2, 2]
    assert [run.summary[name] for name in ("steps", "planned_steps", "final_step")] == [2, 5, 0]
    assert run.evaluate()["loss"] == pytest.approx(seen[0]["eval_loss"], rel=1e-5)

    assert snugtune.train(**job).metrics == seen
    (tmp_path / "summary.json").unlink()  # as if it had been killed after its last checkpoint
    assert snugtune.train(**job).metrics == seen
    copy = shutil.copytree(tmp_path, tmp_path.with_name("pruned"), ignore=shutil.ignore_patterns("checkpoints"))
    assert snugtune.train(**job | {"out": copy}).metrics == seen
    assert snugtune.train(**job | {"max_steps": 3}).summary["steps"] == 3


@pytest.mark.parametrize(
    ("slip", "message"),
    [
        (lambda loss: {"loss": loss._replace(per="row")}, "per one of rows, tokens"),
        (lambda loss: {"loss": loss, "accuracy": Term(loss.total, "pairs")}, 'per "pairs"'),
        (lambda loss: {"loss": loss, "step": Term(loss.total, "rows")}, "logs its own"),
        (lambda loss: {"loss": loss, "each": Term(loss.total[None], "rows")}, "one number"),
        (lambda loss: {"loss": loss._replace(total=loss.total.detach())}, "with a gradient"),
        (lambda loss: loss.total, "something else than Terms"),
    ],
)
def test_terms_that_would_give_wrong_figures_are_refused(slip, message, tiny_model):
    class Slipped(SimPO):
        def terms(self, pack):
            return slip(super().terms(pack)["loss"])

    with pytest.raises(InputError, match=message):
        tiny.gradient(tiny.learner(tiny_model(), "dpo", objective=Slipped), tiny.rows("dpo"))


def test_a_mean_is_refused(tiny_model, tmp_path):
    class Mean(SimPO):
        def terms(self, pack):
            loss = super().terms(pack)["loss"]
            return {"loss": loss._replace(total=loss.total / len(pack.examples))}

    class MeanMetric(SimPO):
        def terms(self, pack):
            terms = super().terms(pack)
            return terms | {"accuracy": terms["accuracy"]._replace(total=terms["accuracy"].total / len(pack.examples))}

    for objective, name in ((Mean, "loss"), (MeanMetric, "accuracy")):
        with pytest.raises(InputError, match=f'"{name}" is not a sum'):
            snugtune.train(**simpo_job(tiny_model(), tmp_path, objective=objective))


class Anchored(Objective):
    task = Task("anchored", "answers", reference=True, best_metric="drift", lower_is_better=True)

    def prepare(self, rows, passes, update):
        def each(pack):
            return [part.cpu().numpy() for part in self.logprobs(pack).split(pack.trained)]

        with self.network.reference():
            found = passes.map(rows, each)
        return [replace(row, given={"reference": values}) for row, values in zip(rows, found, strict=True)]

    def stand_in(self, shape):
        row = super().stand_in(shape)
        return replace(row, given={"reference": np.zeros(row.trained_tokens, "float32")})

    def terms(self, pack):
        logprobs = self.logprobs(pack)
        drift = (logprobs - given(pack, "reference", self.network)).abs()
        return {"loss": Term(-logprobs.sum(), "tokens", 1.0), "drift": Term(drift.sum(), "tokens")}


def test_the_reference_is_the_starting_model_when_every_weight_is_trained(tiny_model, tmp_path):
    job = jobs.job("sft", tiny_model(), tmp_path / "run", **SHORT, tune="full", learning_rate=1e-2)
    run = snugtune.train(**job, objective=Anchored)
    drifts = [line["eval_drift"] for line in run.metrics if "eval_drift" in line]
    assert drifts[0] == pytest.approx(0, abs=1e-5)
    assert run.evaluate(objective=Anchored)["drift"] == pytest.approx(drifts[-1], rel=1e-4)
    assert drifts[-1] > 0.05
    forgetful = type("Forgetful", (Anchored,), {"task": Task("forgetful", "answers")})
    with pytest.raises(InputError, match="reference=True"):
        run.evaluate(objective=forgetful)


def test_a_best_metric_has_a_known_direction():
    assert Anchored.task.score({"drift": 2.0}) == -2.0
    with pytest.raises(InputError, match="lower_is_better"):
        Task("mine", "answers", best_metric="nll")


def test_a_lent_loss_has_the_values_and_grads_of_the_original(tmp_path):
    lender = Lender(Job(model="m", loss=focal), tmp_path)
    lent = lender.fields["loss"]
    lent._borrow = lambda *request: lender.answer(*request)[0]
    assert loss_fingerprint(lent) == pytest.approx(loss_fingerprint(focal), rel=1e-5)


def test_a_lent_callback_can_finish_the_run(tmp_path):
    def enough(line):
        raise snugtune.FinishEarly

    _, raised = Lender(Job(model="m", callbacks=enough), tmp_path).answer("code", 0, {"step": 1})
    assert isinstance(raised, snugtune.FinishEarly) and "enough" in str(raised)


def test_only_a_class_that_can_be_imported_is_sent(tmp_path):
    class Local(SimPO):
        pass

    assert objective_class(Job.read(**Lender(Job(model="m", objective=SimPO), tmp_path).fields)) is SimPO
    with pytest.raises(InputError, match="cannot be sent to other processes"):
        Lender(Job(model="m", objective=Local), tmp_path)


@pytest.mark.exhaustive
@pytest.mark.parametrize("own", ["objective", "loss"])
def test_two_processes_give_the_figures_of_one(own, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    lines = {1: [], 2: []}
    for gpus, seen in lines.items():
        place = tiny_model(), tmp_path / str(gpus)
        job = simpo_job(*place) if own == "objective" else jobs.job("sft", *place, **SHORT, loss=lambda x: focal(x))
        assert snugtune.train(**job, gpus=gpus, callbacks=seen.append).metrics == seen
    names = ("loss", "grad_norm", "eval_loss")
    one, two = ([line[name] for line in seen for name in names if name in line] for seen in lines.values())
    assert two == pytest.approx(one, rel=1e-3)


@pytest.mark.exhaustive
def test_a_callback_finishes_a_run_in_two_processes(tiny_model, tmp_path, monkeypatch):
    def enough(line):
        if line["step"] == 1:
            raise snugtune.FinishEarly("Enough.")

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    summary = snugtune.train(**jobs.job("sft", tiny_model(), tmp_path, **SHORT), gpus=2, callbacks=enough).summary
    assert (summary["processes"], summary["steps"], summary["planned_steps"]) == (2, 1, 2)
