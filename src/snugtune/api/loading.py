"""From a Plan to a model in memory, for training or for use."""

import gc
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from snugtune.engine import hardware
from snugtune.engine.runner import Runner
from snugtune.model.blueprint import Blueprint
from snugtune.model.loading import load
from snugtune.model.network import Network
from snugtune.ops.device import Device
from snugtune.planner.planning import Planning
from snugtune.report.plan import PlanReport
from snugtune.spec.plan import Plan


@contextmanager
def within_budget(report: PlanReport, device: Device) -> Iterator[None]:
    """Hold the process to the budget, and afterwards free any model that is no longer referred to."""
    with device.limited(report.budget_bytes, report.estimate.between_layers(report.budget_bytes)):
        try:
            yield
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # a notebook keeps the traceback, and with it the model
            raise
        finally:
            gc.collect()


def loaded(
    report: PlanReport, device: Device, say: Callable[[str], None], blueprint: Blueprint | None = None
) -> Runner:
    """The planned model, or another `blueprint` of the same size, with its weights and under the safety net."""
    network = Network(blueprint or report.planning.blueprint, device)
    load(network, report.estimate.plan)
    return Runner(network, partial(smaller, report.planning), say)


def smaller(planning: Planning, plan: Plan) -> Plan | None:
    free = min(planning.budget.card, hardware.card_memory(planning.card))
    found = planning.search.below(plan, replace(planning.budget, card=free))
    return found.plan if found else None
