"""`snugtune train`: plan, load, train, save."""

import errno
import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import torch

from snugtune.api.card import card_record, identity_of
from snugtune.api.chat_template import RECORDED_AS, check_same_template
from snugtune.api.judging import Judge
from snugtune.api.lineage import lineage
from snugtune.api.loading import Ladder, device_for, goes_on_in_float32, loaded, within_budget
from snugtune.api.planning import plan_inputs
from snugtune.api.reporting import Reporter
from snugtune.api.run import Run
from snugtune.api.setup import Inputs, open_to_train
from snugtune.data.format import end_tokens, standalone
from snugtune.data.held_out import saved_rows
from snugtune.data.padding import choose_pad_token
from snugtune.engine.checkpoints import Checkpoints
from snugtune.engine.folder import FollowedFolder, RunFolder, another_job
from snugtune.engine.launch import launch, launched, processes_for
from snugtune.engine.learner import Learner
from snugtune.engine.loop import SAVE_SECONDS, Loop
from snugtune.engine.processes import joined
from snugtune.engine.rehearsal import Rehearsal
from snugtune.engine.runner import Restart, Runner
from snugtune.engine.saved_job import SavedJob
from snugtune.engine.streams import lasting_stderr
from snugtune.model.blueprint import Blueprint, Spread
from snugtune.model.network import Network
from snugtune.model.origin import untrained_tokens
from snugtune.model.published import Published
from snugtune.model.saving import save_model
from snugtune.objectives import check_job, objective_for
from snugtune.objectives.objective import Objective
from snugtune.objectives.user_code import loss_fingerprint
from snugtune.ops.device import Device
from snugtune.ops.group import ALONE, Group
from snugtune.report.plan import PlanReport, in_words
from snugtune.report.progress import Display
from snugtune.report.trackers import check_installed, tracking
from snugtune.spec.entries import code_name, entries, is_unsaved
from snugtune.spec.errors import DoesNotFit, InputError, Overflowed, TrainingStopped
from snugtune.spec.job import Job, how_to_resume
from snugtune.spec.plan import Plan
from snugtune.spec.run_files import HELD_OUT, ORIGIN, ORIGIN_BASE, SUMMARY
from snugtune.spec.schedule import Schedule
from snugtune.spec.sizes import show_size
from snugtune.storage.disk_speed import nearest_folder

PROBED_ROWS = 16  # the shortest two of these show whether a model overflows float16


@lasting_stderr()
def train(job: Job, plan: Plan | None = None) -> Run:
    """`plan`, for benchmarks and tests, is used in place of the planner's if it fits."""
    job = job.but(gpu=None)  # it names a card to plan for; training uses those that are here
    check_installed(job)
    if launched():
        return Run(train_here(job, joined(), plan))
    count = processes_for(job)
    return Run(launch(train_here, job, count) if count > 1 else train_here(job, ALONE, plan))


def train_here(job: Job, group: Group, plan: Plan | None = None) -> Path:
    """This process's part of the run. Every process of `group` calls it, and gets the run's folder."""
    inputs, display = open_to_train(job), Display(quiet=not group.leads)
    job = inputs.data.job
    display.metric = job.metric_name
    check_job(job)
    check_same_template(job, inputs.borrowed)
    _check_same_loss(job)
    judge = _judge_for(inputs)
    inputs.data.notes.extend(_seen_before(inputs))
    for callback in filter(is_unsaved, job.callbacks):
        display.say(f"The callback {code_name(callback)} was a Python function, so the run goes on without it.")
    folder = (RunFolder if group.leads else FollowedFolder)(job.out or ".")
    group.together(lambda: folder.check_place(job, inputs.source))
    with _disk_errors_told(job), ExitStack() as held:
        group.together(lambda: held.enter_context(folder.claimed()))
        while training := _prepared(job, inputs, folder, display, group, plan):
            training.judge = judge
            try:
                with within_budget(training.report, training.device):
                    training.run()
                break
            except Overflowed:
                once = any(isinstance(entry.source, Iterator) for entry in entries(job, "data"))
                spent = training.began and once  # its rows cannot be read again
                if spent or not goes_on_in_float32(job, display.say):
                    raise
            inputs, plan = replace(inputs, source=replace(inputs.source, overflowed=True)), None
            job = job.but(overwrite=job.overwrite and not training.began)  # The old run is discarded only once.
    return folder.path


def _seen_before(inputs: Inputs) -> Iterator[str]:
    """A note, if the run that this one starts from has trained on rows that this one holds out."""
    data, record = inputs.data, inputs.source.record
    if data.held_out and data.job.eval_data is None and record.get("data_fingerprint") == data.fingerprint:
        before = {name: record["job"].get(name) for name in ("seed", "eval_fraction")}
        if any(getattr(data.job, name) != value for name, value in before.items()):
            yield (
                f"{data.job.model} was trained on the same data, with another seed or eval_fraction. It has seen "
                "rows that are held out now, so their figures flatter. Give the same two, or new rows as eval_data."
            )


def _judge_for(inputs: Inputs) -> Judge | None:
    data, job = inputs.data, inputs.data.job
    if data.held_out is None:
        if asked := [name for name in ("metric", "early_stopping") if getattr(job, name) is not None]:
            raise InputError(
                f"{asked[0]} needs held-out rows, and there are none. Give --eval-fraction or --eval-data."
            )
        return None
    ends = end_tokens(inputs.tokenizer, data.format)
    return None if job.metric is None else Judge(job, data.held_out, inputs.tokenizer, data.format, ends)


def _check_same_loss(job: Job) -> None:
    """Two functions may have one name, and a file may be edited, so a resumed run knows its loss by its values."""
    if job.loss is None:
        return
    now, saved = loss_fingerprint(job.loss), SavedJob.resumed_by(job)
    before = (saved and saved.record.get("loss_fingerprint")) or now
    if not torch.allclose(torch.tensor(now), torch.tensor(before), rtol=1e-4, atol=1e-6):
        raise another_job(job.out, f"the loss {code_name(job.loss)} does not give the values that it was trained with")


@contextmanager
def _disk_errors_told(job: Job) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS):
            raise
        raise TrainingStopped(
            f"The run could not write in {job.out} ({error.strerror}). Its checkpoints are untouched. "
            f"{how_to_resume(job)}"
        ) from error


def _prepared(
    job: Job, inputs: Inputs, folder: RunFolder, display: Display, group: Group, plan: Plan | None
) -> "_Training | None":
    """The run, planned from where its folder stands; or None if it is finished."""
    data = inputs.data
    schedule = Schedule(job, data.train.rows)
    if group.together(lambda: folder.finished_for_good(job, data.fingerprint, schedule.updates))[0]:
        display.say(f"The run in {folder.path} is finished. Its checkpoints are gone, so it cannot be extended.")
        return None
    resumed = partial(folder.resume_from, job, data.fingerprint, display.say)
    state, restart = group.together(lambda: (resumed(), folder.restart(job)))[0]
    done = state["progress"]["step"] if state else 0
    if done > schedule.updates:
        raise InputError(
            f"{folder.path} has already made {done:,} updates, and this job has {schedule.updates:,}. "
            "Raise epochs or max_steps to extend it, or give another --out."
        )
    cut_short = state and state["progress"].get("cut_short")
    if schedule.updates in (done, cut_short) and group.gather(folder.finished())[0]:
        how = (
            "Raise epochs or max_steps to extend it."
            if done == schedule.updates
            else "Change epochs or max_steps to go on."
        )
        display.say(
            f"The run in {folder.path} is finished{f', early, at update {done:,}' * (done < schedule.updates)}. {how}"
        )
        return None
    overflowed = inputs.source.overflowed or bool(state and state["progress"].get("overflowed"))
    inputs = replace(inputs, source=replace(inputs.source, overflowed=overflowed))
    saved = restart or state
    earlier = plan or _earlier_plan(saved, job, group)
    report = plan_inputs(inputs, earlier=earlier, group=group, saved=saved and saved.get("card"), say=display.say)
    for note in report.notes:
        display.say(note)
    if not group.gather(report.fits)[0]:
        raise DoesNotFit(report.short())
    display.say(report.short())
    group.together(lambda: folder.check_room(_disk_needed(report, schedule)))
    if done:
        display.say(f"Resuming from update {done:,}.")
    device = device_for(report.planning, group)
    retries, settled = restart["retries"] if restart else 0, report.estimate.plan == earlier
    return _Training(inputs, report, folder, display, device, state, retries, settled)


def _earlier_plan(saved: dict[str, Any] | None, job: Job, group: Group) -> Plan | None:
    """A run that is extended, or goes on in another number of processes, is planned afresh.

    So is one that used the disk and has been given other budgets, since more memory is what helps it.
    """
    if saved and saved["processes"] == group.size:
        plan = Plan(**saved["plan"])
        names = ("epochs", "max_steps", *("memory", "host_memory", "disk") * plan.uses_disk)
        return plan if all(saved["job"][name] == getattr(job, name) for name in names) else None
    return None


def _disk_needed(report: PlanReport, schedule: Schedule) -> int:
    estimator, job = report.planning.search.estimator, schedule.job
    every = schedule.interval(job.save_every)
    due = 1 + (every and schedule.updates // every) + int((report.seconds or 0) / SAVE_SECONDS)
    kept = due if job.keep_checkpoints == "all" else min(due, job.keep_checkpoints + 1)  # one more while it is written
    disks = {nearest_folder(path).stat().st_dev for path in (job.cache_folder, Path(job.out or ".").absolute())}
    scratch = report.disk_bytes if report.estimate.time.written and len(disks) == 1 else 0
    return (kept + job.keep_best) * (estimator.whole.trained + estimator.whole.moments) + scratch


@dataclass
class _Training:
    inputs: Inputs
    report: PlanReport
    folder: RunFolder
    display: Display
    device: Device
    state: dict[str, Any] | None  # of the checkpoint to go on from
    retries: int  # before the processes were started again
    settled: bool  # whether the Plan is an earlier one, which must be kept for the run to go on exactly
    track: Callable[[dict[str, Any]], None] = lambda line: None
    judge: Judge | None = None
    reporter: Reporter = field(init=False)
    began: bool = False

    def __post_init__(self) -> None:
        self.ladder = Ladder(self.report.planning, self.device)
        self.identity = identity_of(self.report.planning, self.device.group)

    def say(self, message: str) -> None:
        self.display.say(message)

    def logged(self, line: dict[str, Any]) -> None:
        self.display.logged(line)
        self.track(line)
        self.reporter.logged(line)

    def judged(self) -> dict[str, float]:
        return self.judge.scores(self.reporter.network, self.report, self.say) if self.judge else {}

    def card_record(self) -> dict[str, Any] | None:
        return card_record(self.identity, self.ladder.planning, self.device)

    def run(self) -> None:
        try:
            runner = loaded(self.ladder, self.report.estimate.plan, self.say, self._blueprint(), self.retries)
            self._run(runner, self.state)
        except Restart as restart:
            job, processes = self.inputs.data.job, self.device.group.size
            self.folder.note_restart(job, restart.plan, processes, restart.retries, self.card_record())
            Display().say(f"{restart} The processes start again from the last checkpoint, on a new plan.")
            restart.began = self.began
            raise
        finally:
            vars(self).pop("reporter", None)  # it holds the model, and this object outlives the run

    def _blueprint(self) -> Blueprint:
        """The planned model, with a fresh row for each token that ends a turn and that its base could never write."""
        data = self.inputs.data
        rows, shares, spread = data.tally
        blueprint = replace(self.ladder.planning.blueprint, label_rows=rows, label_shares=shares)
        blueprint = replace(blueprint, own_spread=spread and Spread(*spread))
        if blueprint.classifier or data.format.kind != "chat" or data.format.run_format == 1 or not data.template:
            return blueprint
        added = self.inputs.tokenizer.get_added_vocab()
        ends = {added[end]: end for end in (data.template.end, data.template.call_end) if end and end in added}
        if fresh := untrained_tokens(blueprint, list(ends), end_tokens(self.inputs.tokenizer, data.format)):
            names = " and ".join(ends[token] for token in fresh)
            self.say(f"The model was never trained to write {names}, so that gets a new row in the output matrix.")
        return replace(blueprint, fresh_rows=fresh)

    def _check_on_the_card(self, rehearsal: Rehearsal) -> None:
        runner, workload = rehearsal.runner, self.report.planning.search.estimator.workload
        rehearsal.check(workload.worst_pass)
        if runner.network.plan.compiled and workload.mean_tokens < sum(workload.largest[0]):
            rehearsal.check_compiled(workload.cut_to(workload.longest // 2).worst_pass)  # ragged passes compile anew
        if runner.network.blueprint.dtype == torch.float16:
            runner.check_range(sorted(islice(self.inputs.data.whole, PROBED_ROWS), key=len)[:2])

    def _lay_out_memory(self, rehearsal: Rehearsal, objective: Objective) -> None:
        """Run the hard pass, and replan on the difference between its peak and the prediction."""
        runner, passes = rehearsal.runner, self.report.planning.search.estimator.workload.worst_pass
        rehearsal.hard_pass(objective, passes)
        plan = runner.network.plan
        better = self.ladder.corrected(plan, may_speed_up=not runner.retries)
        if better != plan and not self.settled:
            planning = self.ladder.planning
            difference = f"{show_size(abs(planning.correction))} {'more' if planning.correction > 0 else 'less'}"
            how = in_words(better, planning.search.estimator.depth)
            self.say(f"The largest pass took {difference} than predicted, so the plan changes. {how}")
            runner.change_to(better)
            rehearsal.hard_pass(objective, passes)
            estimate = planning.search.estimator(runner.network.plan, every_phase=True)
            self.report = self.reporter.page.report = PlanReport(planning, estimate, self.report.notes)

    def _run(self, runner: Runner, state: dict[str, Any] | None) -> None:
        data, folder = self.inputs.data, self.folder
        runner.network.use_tokenizer(self.inputs.tokenizer, end_tokens(self.inputs.tokenizer, data.format))
        learner = Learner(runner, objective_for(runner.network))
        # A CPU has no fast path to check and no error to catch, so there a rehearsal would only cost time.
        rehearsal = Rehearsal(runner, learner.gradients) if self.device.is_card else None
        if rehearsal:
            self._check_on_the_card(rehearsal)
        self.reporter = Reporter(data, runner.network, self.report, folder, self.say, resuming=state is not None)
        if rehearsal:  # last, so that the run keeps the graphs that the hard pass has laid memory out with
            self._lay_out_memory(rehearsal, learner.objective)
        checkpoints = Checkpoints(folder, learner, self._saver(runner.network), data.fingerprint, self.card_record)
        loop = Loop(learner, data, checkpoints, self)
        loop.start(state)
        loop.progress.overflowed |= self.inputs.source.overflowed
        self.device.group.together(lambda: folder.start(data.job, state))
        self.began = True
        if self.inputs.source.may_change and not state:
            folder.adopt(self.inputs.source.folder, ORIGIN)
            if self.inputs.source.base_may_change:
                folder.adopt(Path(self.inputs.source.base), ORIGIN_BASE)
        if data.held_out and (rows := saved_rows(data)):
            folder.publish(HELD_OUT, rows)
        done, tracked = loop.progress.step, data.job if self.device.group.leads else data.job.but(report_to=())
        with (
            self.reporter.watching(loop),
            tracking(tracked, done, loop.progress.run, partial(folder.claim, made=True)) as self.track,
            self.display.training(done, loop.schedule.updates, self.device.peak),
        ):
            loop.run()
        summary = self._summary(loop)
        folder.write(SUMMARY, json.dumps(summary, indent=2) + "\n")
        folder.forget_restart()
        self.say(
            f"Done: {summary['steps']:,} updates at {summary['tokens_per_second']:,.0f} tokens/s, with a peak of "
            f"{show_size(summary['measured_peak_bytes'])} ({show_size(self.report.peak_bytes)} predicted). "
            f"The model is in {folder.model}, and its report in {folder.path / 'report.html'}."
        )

    def _saver(self, network: Network) -> Any:
        data, tokenizer = self.inputs.data, self.inputs.tokenizer
        if network.blueprint.classifier and not network.blueprint.encoder:
            choose_pad_token(tokenizer, data.format, data.job.task_spec)
        published = Published(network.blueprint, tokenizer) if network.blueprint.full else None
        record = {
            "task": data.task,
            "format": asdict(data.format),
            "end_tokens": list(end_tokens(self.inputs.tokenizer, data.format)),
            "labels": list(data.labels),
            "label_values": list(data.label_values),
            **({"spread": list(data.tally.spread)} if data.tally.spread else {}),
            "job": data.job.record(),
            "data_fingerprint": data.fingerprint,
            "columns": list(data.columns),
            "overflowed": self.inputs.source.overflowed,
            "images": bool(network.blueprint.images),
            "fresh_rows": list(network.blueprint.fresh_rows),
            RECORDED_AS: self.inputs.borrowed,
            **lineage(data.job, self.inputs.source),
            **({} if data.job.loss is None else {"loss_fingerprint": loss_fingerprint(data.job.loss)}),
        }

        def save(folder: Path) -> None:
            # A stream may bring its first tool call at any update.
            facts = record | {"adapted_chats": bool(data.template and data.template.adapts)}
            save_model(network, standalone(tokenizer, data.template), facts, folder, self.folder.origin, published)

        return save

    def _summary(self, loop: Loop) -> dict[str, Any]:
        data, progress, network = self.inputs.data, loop.progress, loop.runner.network
        held_out = data.held_out.rows if data.held_out else 0
        final = loop.final_step
        evaluation = next((line for line in self.folder.lines() if line["step"] == final and "eval_loss" in line), {})
        return {
            "steps": progress.step,
            "planned_steps": loop.schedule.updates,
            "tokens_per_second": round(progress.tokens / max(progress.seconds, 1e-9), 1),
            "predicted_peak_bytes": self.report.peak_bytes,
            "measured_peak_bytes": max(self.device.group.gather(self.device.peak())),
            "processes": self.device.group.size,
            "retries": loop.runner.retries,
            "fallbacks": [
                asdict(each) for each in dict.fromkeys(chain(*self.device.group.gather(self.device.fallbacks)))
            ],
            "kernels": {name: network.kernels[name] for name in network.kernels.fast()},
            "rows": data.train.rows and data.whole.rows,
            "rows_per_epoch": data.train.rows,
            "rows_held_out": held_out,
            "rows_cut": data.rows_cut,
            "rows_dropped": data.rows_dropped,
            "sources": [count._asdict() for count in data.sources],
            "final_step": final,
            **{name: value for name, value in evaluation.items() if name != "step"},
            "settings": self.report.settings | asdict(network.plan),
        }
