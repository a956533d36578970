"""From a Plan to a model in memory, for training or for use."""

import gc
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from snugtune.engine import hardware
from snugtune.engine.rehearsal import Rehearsal
from snugtune.engine.runner import Runner
from snugtune.model.blueprint import Blueprint
from snugtune.model.network import Network
from snugtune.ops.device import Device
from snugtune.ops.group import ALONE, Group
from snugtune.planner.planning import Planning
from snugtune.planner.workload import Workload
from snugtune.report.plan import PlanReport
from snugtune.spec.job import Job
from snugtune.spec.plan import Plan


@contextmanager
def within_budget(report: PlanReport, device: Device) -> Iterator[None]:
    """Hold the process to the budget, and afterwards free any model that is no longer referred to."""
    with device.limited(report.budget_bytes, report.estimate.between_layers(report.budget_bytes)), only_new_objects():
        try:
            yield
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # a notebook keeps the traceback, and with it the model
            raise
        finally:
            gc.collect()


@contextmanager
def only_new_objects() -> Iterator[None]:
    """Spare the collector the libraries' million objects. A model that is loaded within is made of new ones."""
    ours = not gc.get_freeze_count()  # What the program itself has frozen stays so.
    if ours:
        gc.freeze()
    try:
        yield
    finally:
        if ours:
            gc.unfreeze()


def device_for(planning: Planning, group: Group = ALONE) -> Device:
    """With the kernels that the Plan counts on."""
    device = hardware.device_for(planning.card, planning.kernels, group)
    device.fallbacks += planning.fallbacks
    return device


class Ladder:
    """Plans for a model that is already running, from what is known by now: the kernels that remain, the memory that
    is free, and what the hard pass took."""

    def __init__(self, planning: Planning, device: Device) -> None:
        self._planning, self.device = planning, device

    @property
    def planning(self) -> Planning:
        if self._planning.kernels != self.device.kernels:
            self._planning = replace(self._planning, chosen=self.device.kernels)
        return self._planning

    def runner(self, network: Network, say: Callable[[str], None], retries: int = 0) -> Runner:
        return Runner(network, self.smaller, say, lambda plan: self.planning.refitted(plan), retries)

    def smaller(self, plan: Plan) -> Plan | None:
        planning = self.planning
        free = min(planning.budget.card, hardware.card_memory(planning.card))
        found = planning.search.below(plan, replace(planning.budget, card=free))
        return found.plan if found else None

    def corrected(self, plan: Plan, may_speed_up: bool) -> Plan:
        """Once the hard pass of `plan` has run. All processes take the correction of the one that needed most."""
        own = self.planning.search.estimator.correction_for(plan, *self.device.measured())
        correction = max(self.device.group.gather(own))
        if correction != self.planning.correction:
            self._planning = replace(self.planning, correction=correction)
        better = self.planning.refitted(plan, may_speed_up and correction < 0)
        return self.device.group.gather(better)[0] if plan.shards > 1 else better  # those with shards keep in step

    def replanned(self, workload: Workload) -> Planning:
        """For other work by the same model."""
        self._planning = self.planning.of(workload)
        return self._planning


def loaded(
    ladder: Ladder, plan: Plan, say: Callable[[str], None], blueprint: Blueprint | None = None, retries: int = 0
) -> Runner:
    """The planned model, or another `blueprint` of the same size, with its weights and under the safety net."""
    blueprint = blueprint or ladder.planning.blueprint
    if blueprint.stored_quantization:
        blueprint.source.weight_files()  # Only the files can say for sure which weights are quantised.
    runner = ladder.runner(Network(blueprint, ladder.device), say, retries)
    runner.load(plan)
    return runner


def rehearse_for_use(runner: Runner, workload: Workload) -> None:
    """Check the fast paths of a model that is only evaluated or asked."""
    if runner.network.device.is_card:
        prompts = replace(workload, new_tokens=0)
        Rehearsal(runner).check(prompts.worst_pass)


def goes_on_in_float32(job: Job, say: Callable[[str], None]) -> bool:
    """After an `Overflowed`. A dtype that the user chose is never changed."""
    if job.dtype == "auto":
        say("A value was not finite, so the model is loaded again.")
    return job.dtype == "auto"
