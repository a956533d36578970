"""`snugtune eval`: the metrics that training logs, on any rows."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from math import ceil
from typing import Any

import torch

from snugtune.api.judging import Judge
from snugtune.api.lineage import check_reward, started_from
from snugtune.api.loading import Ladder, device_for, goes_on_in_float32, loaded, rehearse_for_use, within_budget
from snugtune.api.trained import Trained
from snugtune.data.dataset import Data
from snugtune.data.example import Example
from snugtune.data.split import Split
from snugtune.engine.loop import EVALUATION_ROWS, in_batches
from snugtune.engine.runner import Runner
from snugtune.model.blueprint import Blueprint
from snugtune.model.loading import restore
from snugtune.objectives import check_job, objective_class, objective_for, with_objective
from snugtune.ops.device import Device
from snugtune.planner.workload import Workload
from snugtune.report.plan import PlanReport
from snugtune.report.progress import Display
from snugtune.rollout.rewards import rewards_of
from snugtune.spec.entries import code_name, entries, entries_of, is_unsaved
from snugtune.spec.errors import DoesNotFit, InputError, Overflowed, first_line
from snugtune.spec.job import Job
from snugtune.spec.run_files import HELD_OUT, STATE, SUMMARY
from snugtune.spec.schedule import Position, Schedule
from snugtune.spec.tasks import GRPO
from snugtune.storage import runs
from snugtune.storage.adapter import Adapter
from snugtune.storage.listing import read_object
from snugtune.storage.source import Source

_ENDLESS = 10**9  # updates: a stream must state a number, and no row is to be left out of the plan


def evaluate(trained: Trained, rows: Any, job: Job, with_base: bool) -> dict[str, Any]:
    """With no `rows`, on those that the run held out. `with_base` adds the figures of its starting model."""
    # Sampled answers are judged by their reward, whatever objective learned from it.
    own = trained.record["job"].get("objective")
    if own and not job.objective and not job.task_spec.samples:
        raise InputError(
            f"This run's metrics come from its objective {code_name(own)}, which is run only when you give it.\n"
            f"Pass --objective file.py:{code_name(own)}, or --objective {job.task} for the metrics of {job.task}."
        )
    job = with_objective(job.but(objective=None) if job.task_spec.value_head else job, evaluating=True)
    start = _start_of(trained, job) if objective_class(job).task.reference else None
    for reward in rewards_of(job):
        _needs(reward, "reward function", "--reward file.py:function, or reward=")
    if trained.record["job"].get("metric") and job.metric is None:
        name = code_name(trained.record["job"]["metric"])
        Display().say(f"The run's metric {name} is run only when you give it, as --metric file.py:{name}.")
    check_job(job)
    check_reward(job, trained.record)
    data, split = _open(trained, rows, job)
    rows_in_all = split.rows or 1
    batch = min(rows_in_all, EVALUATION_ROWS)
    updates = ceil(rows_in_all / batch / 3)  # with no backward pass, three batches are an update's work
    workload = replace(Workload.of(data), batches=(), rows=batch, updates=updates, copies=1, held_out=rows_in_all)
    display = Display()
    judge = None if job.metric is None else Judge(job, split, trained.tokenizer, data.format, trained.end_tokens)
    for note in data.notes if rows is not None else ():
        display.say(note)
    base = _base_of(trained, job, display) if with_base else None
    metrics = _evaluated(trained, job, start, split, workload, judge, display) | {"rows": split.rows}
    if base is None:
        return metrics
    try:
        if start:  # Such a loss is measured against the base itself, so only generated answers tell the two apart.
            return metrics | {"base": _evaluated(base, job, None, None, workload, judge, Display(quiet=True))}
        return metrics | {"base": _evaluated(base, job, None, split, workload, judge, display)}
    except DoesNotFit as error:  # On a CPU the process has grown meanwhile. The run's own figures still stand.
        display.say(f"The base model is not shown. {first_line(error)}")
        return metrics


def _base_of(trained: Trained, job: Job, display: Display) -> Trained | None:
    """None where its figures would mean nothing, as those of a head that has not been trained."""
    task = objective_class(job).task
    if not trained.source.record or not task.generates or (task.reference and job.metric is None):
        return None
    try:
        start = started_from(trained.folder, trained.record)
        return trained.but(weights=replace(start, overflowed=start.overflowed or trained.source.overflowed))
    except InputError as error:
        why = "An export does not keep it; evaluate the run." if trained.record.get("exported") else first_line(error)
        display.say(f"The base model is not shown. {why}")
        return None


def _evaluated(
    trained: Trained, job: Job, start: Source | None, split: Split | None, workload: Workload, judge: Judge | None,
    display: Display,
) -> dict[str, Any]:  # fmt: skip
    """The objective's metrics on `split`, and the judge's."""
    # PPO is evaluated as GRPO is, by the reward of one answer a prompt, and so needs no value head.
    task = GRPO.name if job.task_spec.value_head else job.task
    while True:
        report = trained.plan(job.but(tune="lora", task=task), workload, display.say)
        for note in report.notes:
            display.say(note)
        device = device_for(report.planning)
        try:
            with within_budget(report, device):
                metrics = _measure(trained, job, start, split, report, device, display, judge)
            if not metrics:
                raise InputError("Every reward returned None for every answer. Give rows that a reward applies to.")
            return {name: metrics[name] for name in ("loss", *metrics) if name in metrics}
        except Overflowed:
            if not goes_on_in_float32(job, display.say):
                raise
        trained = trained.overflowed()


def _measure(
    trained: Trained, job: Job, start: Source | None, split: Split | None, report: PlanReport, device: Device,
    display: Display, judge: Judge | None,
) -> dict[str, Any]:  # fmt: skip
    # DPO's loss has a reference, so it retraces the run: the starting weights first, then the trained ones over them.
    retraced = replace(report.planning.blueprint, job=job, source=start, trainable=True) if start else None
    if retraced:
        retraced = replace(retraced, fresh_rows=tuple(trained.record.get("fresh_rows", ())))
    runner = loaded(Ladder(report.planning, device), report.estimate.plan, display.say, retraced)
    rehearse_for_use(runner, report.planning.workload)
    network = runner.network
    network.use_tokenizer(trained.tokenizer, trained.end_tokens)
    metrics = {} if split is None else _objectives_metrics(trained, runner, split, bool(retraced), display)
    return metrics | (judge.scores(network, report, display.say) if judge else {})


def _objectives_metrics(
    trained: Trained, runner: Runner, split: Split, retraced: bool, display: Display
) -> dict[str, Any]:
    network = runner.network
    objective = objective_for(network)
    runner.also_move(objective.place)
    objective.position = _position(trained)
    if retraced:
        if objective.remembers_start(streaming=False):
            network.start.remember()
        with display.counting("The starting model:", split.rows or 1) as count:
            objective.begin(_counted(in_batches(split), count), runner)
        network.start.leave()
        runner.retrying(lambda: restore(network, trained.folder))
    else:
        network.start.leave(never_held=True)
        objective.begin(in_batches(split), runner)
    with display.counting("Evaluated", split.rows or 1) as count:
        return runner.evaluate(objective, in_batches(split), count)


def _position(trained: Trained) -> Position:
    """Where the run stood when it saved these weights, for a reward that asks. Without a checkpoint, at its end."""
    run = runs.run_of(trained.folder)
    summary = read_object(run / SUMMARY) if run else {}
    progress = read_object(trained.folder.parent / STATE).get("progress", {}) if run else {}
    rows = summary.get("rows")
    if rows and trained.job.eval_data is None:
        rows -= summary.get("rows_held_out") or 0
    schedule = Schedule(trained.job, summary.get("rows_per_epoch", rows))
    done = progress.get("step", summary.get("final_step", schedule.updates))
    return Position(done, max(done, schedule.updates), schedule.per_epoch, progress.get("tokens", 0))


def _counted(batches: Iterable[list[Example]], count: Callable[[int], None]) -> Iterator[list[Example]]:
    for rows in batches:
        yield rows
        count(len(rows))


def _open(trained: Trained, rows: Any, job: Job) -> tuple[Data, Split]:
    if rows is None:
        data = _held_out(trained, job)
        if data.held_out is None:
            raise InputError("This run had too few rows to hold any out. Name the rows to evaluate on with --data.")
        return data, data.held_out
    job = job.but(data=entries_of(rows, "data"), eval_data=None, eval_fraction=0, max_steps=_ENDLESS)
    data = trained.data(job, evaluating=True)
    if data.train.rows is None:
        data.notes.append(f"The data is a stream, so only its first {data.whole.rows:,} rows are evaluated.")
    return data, data.whole


def _held_out(trained: Trained, job: Job) -> Data:
    """From the run's own copy of them; or else from its data, if that is still what it was."""
    advice = "Name the rows to evaluate on with --data."
    if job.data is None or (job.eval_data is None and job.eval_fraction == 0):
        raise InputError(f"{trained.folder} has no held-out rows. {advice}")
    run = runs.run_of(trained.folder)
    states = (read_object(path / STATE) for path in (runs.checkpoints(run) if run else ()))
    recorded = [trained.record.get("data_fingerprint"), *(state.get("fingerprint") for state in states)]
    fingerprint = next(filter(None, recorded), "")
    if run and (kept := trained.held_out(run / HELD_OUT, job, fingerprint)):
        return kept
    sources = [entry.source for name in ("data", "eval_data") for entry in entries(job, name)]
    for source in sources:
        _needs(source, "data", "--data FILE, or data=")
    if not fingerprint:
        raise InputError(f"{trained.folder} has no record left of which rows were held out. {advice}")
    data = trained.data(job)
    if data.fingerprint != fingerprint:
        names = " or ".join(sources)
        raise InputError(f"{names} has changed since training, so the held-out rows cannot be found again. {advice}")
    return data


def _needs(recorded: Any, what: str, how: str) -> None:
    if is_unsaved(recorded):
        raise InputError(f"This run's {what} was a Python object, which it could not save. Give it with {how}.")


def _start_of(trained: Trained, job: Job) -> Source:
    why = f"{job.task_spec.name.upper()}'s loss is measured against the model that the run started from"
    if trained.record.get("exported"):
        raise InputError(f"{why}, which an export does not keep. Evaluate the run itself.")
    if job.tune != trained.job.tune:
        raise InputError(f"{why}, whose weights cannot be retraced once quantised. Leave out --quantize.")
    try:
        start = started_from(trained.folder, trained.record)
    except InputError as error:
        raise InputError(f"{why}. {error}") from None
    if start.adapter and trained.source.adapter and "models" not in trained.record:
        # The saved adapter ends with a copy of the one that the run started from.
        names = Blueprint(job, start, torch.float32).text_names
        earlier, saved = Adapter(start.adapter, names), Adapter(trained.source.adapter, names)
        name, rank = next(iter(earlier.ranks().items()))
        kept = saved.factors(name)[0][job.lora_rank :][:rank] if saved.adapts(name) else torch.empty(0)
        if not torch.equal(kept, earlier.factors(name)[0]):
            raise InputError(f"{why}, {start.adapter}, which has changed since. Put back the model that was there.")
    return start
