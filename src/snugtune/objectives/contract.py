"""Checks that an objective keeps to what the loop expects. Each slip would otherwise give wrong figures silently."""

import inspect
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from snugtune.data.example import Example
from snugtune.objectives.objective import Objective, Passes, Term
from snugtune.objectives.user_code import blamed
from snugtune.spec.errors import InputError
from snugtune.spec.job import Job

_LOOPS_OWN = ("step", "tokens", "seconds", "grad_norm", "learning_rate")  # names in a line of the metrics
# Only an objective reads these.
_LOSS_OPTIONS = (
    *("beta", "dpo_loss", "sft_weight", "ppo_epochs", "group_size", "balance_classes"),
    *("simpo_gamma", "desirable_weight", "undesirable_weight"),
)
_ON_META = "\nThis was while planning, when tensors are on `meta`: they have shapes, but no values."


def _are_examples(result: Any) -> bool:
    return isinstance(result, Sequence) and bool(result) and all(isinstance(each, Example) for each in result)


def _are_terms(result: Any) -> bool:
    return isinstance(result, dict) and all(isinstance(each, Term) for each in result.values())


# The methods that snugtune calls, with what each must return.
_ANYTHING, _EXAMPLES = ("anything", lambda result: True), ("a list of one or more examples", _are_examples)
_METHODS: dict[str, tuple[str, Callable[[Any], bool]]] = {
    **dict.fromkeys(("__init__", "remembers_start", "begin", "place", "terms"), _ANYTHING),
    **dict.fromkeys(("prepare", "pieces", "with_advantages"), _EXAMPLES),
    "stand_in": ("an example", lambda result: isinstance(result, Example)),
    "counts": ("a Counter", lambda result: isinstance(result, Mapping)),
    "evaluation_terms": ("a dict of Terms", _are_terms),
    "summarise": ("a dict of metrics", lambda result: isinstance(result, dict)),
}


class _Guarded:
    """Marks an objective as the user's own."""


def guarded(own: type[Objective]) -> type[Objective]:
    """A subclass in which an error or a wrong result of the user's methods is told with its file and line."""

    def guard(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        title, (wanted, fits) = f"{own.__name__}.{name}", _METHODS[name]

        def call(self: Objective, *arguments: Any, **keywords: Any) -> Any:
            planning = name == "terms" and self.network.device.torch.type == "meta"
            with blamed(title, _ON_META if planning else ""):
                result = method(self, *arguments, **keywords)
            if not hasattr(self, "network"):
                raise InputError(f"{title} must call super().__init__(network).")
            if not fits(result):
                code = inspect.unwrap(method).__code__
                raise InputError(
                    f"{title} ({Path(code.co_filename).name}, line {code.co_firstlineno}) returned "
                    f"{repr(result)[:80]}. It must return {wanted}."
                )
            return result

        return call

    methods = {name: inspect.getattr_static(own, name, None) for name in _METHODS}
    guards = {name: guard(name, method) for name, method in methods.items() if inspect.isfunction(method)}
    return type(own.__name__, (own, _Guarded), guards)


def blamed_backward(objective: Objective) -> AbstractContextManager[None]:
    """Some slips, such as changing a tensor in place, show only in the backward pass."""
    is_own = isinstance(objective, _Guarded)
    return blamed(f"The backward pass of {type(objective).__name__}.terms") if is_own else nullcontext()


def check_options(own: type[Objective], job: Job) -> None:
    """Refuse a field of the job that is set, but that only another task's objective would read."""
    task, read = own.task, set[str]()
    for each in own.__mro__:  # New `terms` need not read what those of a parent did.
        read.update(vars(each).get("options", ()))
        if "terms" in vars(each):
            break
    read.update(name for name in ("beta", "ppo_epochs") if task.samples or getattr(task, name) is not None)
    read.update(["group_size"] if task.grouped else [])
    defaults = Job(model=job.model).filled(task.built_in)
    for name in _LOSS_OPTIONS:
        if name not in read and getattr(job, name) not in (None, getattr(defaults, name)):
            raise InputError(
                f"{name} is {getattr(job, name)}, but the objective {own.__name__} does not say that it reads it.\n"
                f'Leave it out. Or use self.job.{name} in the class, and give the class options = ("{name}",).'
            )


def check_terms(objective: Objective, terms: Any, counts: Counter[str]) -> None:
    if fault := _fault_in(terms, counts):
        raise InputError(
            f"{type(objective).__name__}.terms {fault}. It gives a dict of Terms. Each is a sum over the pass, per one "
            f'of {", ".join(counts)}, as in {{"loss": Term(losses.sum(), per="rows", weight=1.0)}}.'
        )


def _fault_in(terms: Any, counts: Counter[str]) -> str | None:
    if not _are_terms(terms):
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
    pairs = objective.task.rows in ("pairs", "rated")

    weighted: set[str] = set()

    def totals(example: Example, copies: int) -> Counter[str]:
        found: Counter[str] = Counter()
        for _, terms in passes.over([example] * copies, objective.terms):
            found.update({name: term.total.item() for name, term in terms.items() if term.per or term.weight})
            weighted.update(name for name, term in terms.items() if term.weight)
        return found

    # There are several rows because a term that counts, such as accuracy, may be zero on one.
    for first, second in ((3, 5), (5, 3), (2, 6), (6, 2), (4, 3), (3, 4)):
        example = objective.stand_in((4, first, second) if pairs else (first + second + first // 4,))
        once, twice = passes.jointly(lambda example=example: (totals(example, 1), totals(example, 2)))[0]  # type: ignore[misc]
        for name, total in once.items():
            # Rounding may tip a count over, so a term that is only reported is refused only if it stays as it was.
            stays = name in weighted or abs(twice[name] - total) < 0.25 * abs(total)
            if stays and abs(twice[name] - 2 * total) > 0.25 * abs(total) + 1e-2:
                raise InputError(
                    f'{type(objective).__name__}.terms: "{name}" is not a sum over the rows of a pass, so the result '
                    "would depend on the memory at hand. Use .sum() in place of .mean(); snugtune divides by the "
                    "whole update."
                )
