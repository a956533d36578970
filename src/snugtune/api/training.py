"""`snugtune train`: plan, load, train, save."""

import copy
import json
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

from snugtune.api.launch import launch, launched, processes_for
from snugtune.api.loading import loaded, within_budget
from snugtune.api.planning import plan_inputs
from snugtune.api.reporting import Reporter
from snugtune.api.run import Run
from snugtune.api.setup import Inputs, open_inputs
from snugtune.data.format import end_tokens, export_template
from snugtune.engine import hardware
from snugtune.engine.checkpoints import Checkpoints
from snugtune.engine.folder import RESTART, FollowedFolder, RunFolder
from snugtune.engine.learner import Learner
from snugtune.engine.loop import SAVE_SECONDS, Loop
from snugtune.engine.processes import joined
from snugtune.engine.runner import Restart, Runner
from snugtune.model.network import Network
from snugtune.model.saving import save_model
from snugtune.model.source import open_source
from snugtune.objectives import check_job, objective_for
from snugtune.ops.device import Device
from snugtune.ops.group import ALONE, Group
from snugtune.report.plan import PlanReport
from snugtune.report.progress import Display
from snugtune.report.trackers import check_installed, tracking
from snugtune.spec.errors import DoesNotFit, InputError
from snugtune.spec.job import Job
from snugtune.spec.plan import Plan
from snugtune.spec.schedule import Schedule
from snugtune.spec.sizes import show_size


def train(job: Job, plan: Plan | None = None) -> Run:
    """`plan`, for benchmarks and tests, is used in place of the planner's if it fits."""
    job = job.but(gpu=None)  # it names a card to plan for; training uses those that are here
    check_installed(job)
    if launched():
        return train_here(job, joined(), plan)
    count = processes_for(job)
    return Run(launch(job, count)) if count > 1 else train_here(job, ALONE, plan)


def train_here(job: Job, group: Group, plan: Plan | None = None) -> Run:
    """This process's part of the run. Every process of `group` calls it."""
    inputs, display = open_inputs(job), Display(quiet=not group.leads)
    data, job = inputs.data, inputs.data.job
    check_job(job)
    folder = (RunFolder if group.leads else FollowedFolder)(job.out or ".")
    schedule = Schedule(job, data.train.rows)
    updates = schedule.updates
    with ExitStack() as held:
        group.together(lambda: held.enter_context(folder.claimed()))
        state, restart = group.together(lambda: (folder.resume_from(job, data.fingerprint), folder.restart(job)))[0]
        done = state["progress"]["step"] if state else 0
        if done > updates:
            raise InputError(
                f"{folder.path} has already made {done:,} updates, and this job has {updates:,}. "
                "Raise epochs or max_steps to extend it, or give another --out."
            )
        if done == updates and group.gather(folder.summary.exists())[0]:
            display.say(f"The run in {folder.path} is finished. Raise epochs or max_steps to extend it.")
            return Run(folder.path)
        if state and folder.origin.is_dir():
            inputs = replace(inputs, source=open_source(str(folder.origin)))
        report = plan_inputs(inputs, earlier=plan or _earlier_plan(restart or state, job, group), group=group)
        for note in report.notes:
            display.say(note)
        if not group.gather(report.fits)[0]:
            raise DoesNotFit(report.short())
        display.say(report.short())
        group.together(lambda: folder.check_room(_disk_needed(report, schedule)))
        if done:
            display.say(f"Resuming from update {done:,}.")
        device = hardware.device_for(report.planning.card)
        device.group = group
        with within_budget(report, device):
            _Training(inputs, report, folder, display, device).run(state, restart["retries"] if restart else 0)
    return Run(folder.path)


def _earlier_plan(saved: dict[str, Any] | None, job: Job, group: Group) -> Plan | None:
    """A run that is extended, or goes on in another number of processes, is planned afresh."""
    if saved and saved["processes"] == group.size:
        same = all(saved["job"][name] == getattr(job, name) for name in ("epochs", "max_steps"))
        return Plan(**saved["plan"]) if same else None
    return None


def _disk_needed(report: PlanReport, schedule: Schedule) -> int:
    estimator, job = report.planning.search.estimator, schedule.job
    every = schedule.interval(job.save_every)
    due = 1 + (every and schedule.updates // every) + int((report.seconds or 0) / SAVE_SECONDS)
    kept = due if job.keep_checkpoints == "all" else min(due, job.keep_checkpoints + 1)  # one more while it is written
    return (kept + job.keep_best) * (estimator.whole.trained + estimator.whole.moments)


@dataclass
class _Training:
    inputs: Inputs
    report: PlanReport
    folder: RunFolder
    display: Display
    device: Device
    track: Callable[[dict[str, Any]], None] = lambda line: None
    reporter: Reporter = field(init=False)
    began: bool = False

    def say(self, message: str) -> None:
        self.display.say(message)

    def logged(self, line: dict[str, Any]) -> None:
        self.display.logged(line)
        self.track(line)
        self.reporter.logged(line)

    def run(self, state: dict[str, Any] | None, retries: int) -> None:
        runner = loaded(self.report, self.device, self.say)
        runner.retries = retries
        try:
            self._run(runner, state)
        except Restart as restart:
            self.folder.note_restart(self.inputs.data.job, restart.plan, self.device.group.size, runner.retries)
            Display().say(f"{restart} The processes start again from the last checkpoint, on a smaller plan.")
            restart.began = self.began
            raise

    def _run(self, runner: Runner, state: dict[str, Any] | None) -> None:
        data, folder, planning = self.inputs.data, self.folder, self.report.planning
        runner.network.tokenizer = self.inputs.tokenizer
        runner.network.end_tokens = end_tokens(self.inputs.tokenizer, data.format)
        learner = Learner(runner, objective_for(runner.network))
        if self.device.is_card:  # a CPU has no error to catch, so there it would only cost time
            workload = planning.search.estimator.workload
            learner.rehearse(workload.worst_pass)
            if runner.network.plan.compiled and workload.mean_tokens < sum(workload.largest[0]):
                learner.rehearse(workload.cut_to(workload.longest // 2).worst_pass)  # ragged passes get another graph
        checkpoints = Checkpoints(folder, learner, self._saver(runner.network), data.fingerprint)
        loop = Loop(learner, data, checkpoints, self)
        self.reporter = Reporter(data, runner.network, self.report, folder, self.say, resuming=state is not None)
        loop.start(state)
        self.device.group.together(lambda: folder.start(data.job, state))
        self.began = True
        if self.inputs.source.record and not state:  # that run may go on, be pruned or be deleted
            folder.adopt(self.inputs.source.folder, folder.origin)
        done = loop.progress.step
        with (
            self.reporter.watching(loop),
            tracking(
                data.job if self.device.group.leads else data.job.but(report_to=()), done, loop.progress.run
            ) as self.track,
            self.display.training(done, loop.schedule.updates, self.device.peak),
        ):
            loop.run()
        summary = self._summary(loop)
        folder.write("summary.json", json.dumps(summary, indent=2) + "\n")
        folder.discard(folder.path / RESTART)
        self.say(
            f"Done: {summary['steps']:,} updates at {summary['tokens_per_second']:,.0f} tokens/s, with a peak of "
            f"{show_size(summary['measured_peak_bytes'])} ({show_size(self.report.peak_bytes)} predicted). "
            f"The model is in {folder.model}, and its report in {folder.path / 'report.html'}."
        )

    def _saver(self, network: Network) -> Any:
        data, tokenizer = self.inputs.data, copy.copy(self.inputs.tokenizer)
        tokenizer.chat_template = export_template(tokenizer, data.format) or tokenizer.chat_template
        record = {
            "task": data.task,
            "format": asdict(data.format),
            "end_tokens": list(end_tokens(self.inputs.tokenizer, data.format)),
            "labels": list(data.labels),
            "label_values": list(data.label_values),
            "job": data.job.record(),
            "origin": str(self.folder.origin.absolute()) if self.inputs.source.record else None,
        }
        return partial(save_model, network, tokenizer, record)

    def _summary(self, loop: Loop) -> dict[str, Any]:
        data, progress = self.inputs.data, loop.progress
        held_out = data.held_out.rows if data.held_out else 0
        final = loop.final_step
        evaluation = next((line for line in self.folder.lines() if line["step"] == final and "eval_loss" in line), {})
        return {
            "steps": progress.step,
            "tokens_per_second": round(progress.tokens / max(progress.seconds, 1e-9), 1),
            "predicted_peak_bytes": self.report.peak_bytes,
            "measured_peak_bytes": max(self.device.group.gather(self.device.peak())),
            "processes": self.device.group.size,
            "retries": loop.runner.retries,
            "rows": data.train.rows and data.train.rows + ((held_out or 0) if data.job.eval_data is None else 0),
            "rows_held_out": held_out,
            "rows_cut": data.rows_cut,
            "rows_dropped": data.rows_dropped,
            "final_step": final,
            **{name: value for name, value in evaluation.items() if name != "step"},
            "settings": self.report.settings | asdict(loop.runner.network.plan),
        }
