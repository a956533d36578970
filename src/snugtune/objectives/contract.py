"""Checks that an objective keeps to what the loop expects. Each slip would otherwise give wrong figures silently."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor

from snugtune.objectives.objective import Objective, Passes, Term
from snugtune.spec.errors import InputError

_LOOPS_OWN = ("step", "tokens", "seconds", "grad_norm", "learning_rate")  # names in a line of the metrics


def check_terms(objective: Objective, terms: Any, counts: Counter[str]) -> None:
    if fault := _fault_in(terms, counts):
        raise InputError(
            f"{type(objective).__name__}.terms {fault}. It gives a dict of Terms. Each is a sum over the pass, per one "
            f'of {", ".join(counts)}, as in {{"loss": Term(losses.sum(), per="rows", weight=1.0)}}.'
        )


def _fault_in(terms: Any, counts: Counter[str]) -> str | None:
    if not isinstance(terms, dict) or not all(isinstance(term, Term) for term in terms.values()):
        return "gave something else than Terms"
    for name, term in terms.items():
        if not isinstance(term.total, Tensor) or (term.per and term.total.ndim):
            return f'gave "{name}" a total that is not a tensor of one number'
        if term.per and term.per not in counts:
            return f'has "{name}" per "{term.per}", which is not counted'
        if name in _LOOPS_OWN or (name == "loss" and not term.weight):
            return f'has "{name}" as a plain metric, and the loop logs its own under that name'
    if not any(term.weight and term.total.requires_grad for term in terms.values()):
        return "has no weighted Term with a gradient"
    return None


@torch.no_grad()
def check_sums(objective: Objective, passes: Passes) -> None:
    """A row that comes twice must count twice. A mean would make the update depend on how it is split into passes."""
    example = objective.stand_in((4, 3, 5) if objective.task.rows == "pairs" else (8,))

    def totals(copies: int) -> Counter[str]:
        found: Counter[str] = Counter()
        for _, terms in passes.over([example] * copies, objective.terms):
            found.update({name: term.total.item() for name, term in terms.items() if term.weight})
        return found

    once, twice = passes.jointly(lambda: (totals(1), totals(2)))[0]
    for name, total in once.items():
        if abs(twice[name] - 2 * total) > 0.25 * abs(total) + 1e-2:
            raise InputError(
                f'{type(objective).__name__}.terms: "{name}" is not a sum over the rows of a pass, so the result would '
                "depend on the memory at hand. Use .sum() in place of .mean(); snugtune divides by the whole update."
            )
