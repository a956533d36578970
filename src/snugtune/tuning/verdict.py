"""Trying each operation's candidates in turn, and choosing among those that were right."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import torch

from snugtune.ops.candidates import candidates
from snugtune.spec.kernels import OPERATIONS, PLAIN, Fallback, Kernels
from snugtune.tuning.bench import Trial
from snugtune.tuning.cases import Case
from snugtune.tuning.child import Child, Died

WORTH = 0.97  # A later candidate must take less than this share of the time, or noise would choose.
# Rivals are timed first where they differ most.
_TIMED_FIRST = ("attention", "row_attention", "even_attention", "delta_rule", "lora_gate", "lora_up", "lora_grads")


@dataclass
class Verdict:
    """The trials of each operation's candidates, in the order of trying. An operation with no case stays plain."""

    timed: bool
    trials: dict[str, dict[str, Trial]] = field(default_factory=dict)
    finished: bool = True  # It is false if time ran out before every rival was tried.

    @property
    def lasting(self) -> bool:
        return all(trial.lasting for trials in self.trials.values() for trial in trials.values())

    def ranking(self, operation: str) -> list[str]:
        """The right candidates, the winner first. The twin is always among them."""
        right = {name: trial.seconds for name, trial in self.trials.get(operation, {}).items() if not trial.fault}
        best = next(iter(right), PLAIN)
        for name, seconds in right.items():
            if seconds and seconds < WORTH * (right[best] or 0):
                best = name
        return list(dict.fromkeys([best, *right, PLAIN]))

    def kernels(self) -> Kernels:
        return agreed([self])

    def untimed(self) -> "Verdict":
        """The same, with the first right candidates as the winners."""
        trials = {op: {name: Trial(trial.fault) for name, trial in each.items()} for op, each in self.trials.items()}
        return Verdict(False, trials)

    def fallbacks(self, kernels: Kernels) -> list[Fallback]:
        """The candidates that failed before one was right. A rival that fails later takes nothing from the job."""
        found = []
        for operation, trials in self.trials.items():
            for name, trial in trials.items():
                if not trial.fault:
                    break
                found.append(Fallback(operation, name, trial.fault, kernels[operation]))
        return found


def agreed(verdicts: Sequence[Verdict]) -> Kernels:
    """For each operation, the first process's best among the candidates that were right in every process."""
    chosen = {}
    for operation in OPERATIONS:
        first, *others = (verdict.ranking(operation) for verdict in verdicts)
        chosen[operation] = next(name for name in first if all(name in ranking for ranking in others))
    return Kernels(**chosen)


def judge(
    child: Child, dtype: torch.dtype, cases: Sequence[Case], timed: bool, seconds: float, earlier: Verdict | None = None
) -> Verdict:
    """First find a right candidate for every operation. Then, if `timed`, try its rivals until `seconds` are up.

    The trials of an `earlier` verdict that was timed too are not made again.
    """
    offered, deadline = candidates(child.bench.card.abilities, dtype), time.monotonic() + seconds
    operations = [name for name in OPERATIONS if any(case.operation == name for case in cases)]
    known = earlier.trials if earlier and earlier.timed else {}
    verdict = Verdict(timed, {operation: dict(known.get(operation, {})) for operation in operations})

    def attempt(operation: str, candidate: str) -> Trial:
        if candidate in verdict.trials[operation]:
            return verdict.trials[operation][candidate]
        so_far, before = verdict.kernels(), OPERATIONS[: OPERATIONS.index(operation)]
        kernels = Kernels(**{name: so_far[name] for name in before}).using(operation, candidate)
        own = [case for case in cases if case.operation == operation]
        try:
            trial = child.ask("trial", kernels, dtype, own, timed)
        except Died as died:
            trial = Trial(str(died), lasting=died.lasting)
        else:
            with suppress(Died):  # A child with a corrupted context dies here, and not on the next candidate.
                child.ask("wait")
        verdict.trials[operation][candidate] = trial
        return trial

    for operation in operations:
        for candidate in offered[operation][:-1]:
            if not attempt(operation, candidate).fault:
                break
    for operation in dict.fromkeys([*_TIMED_FIRST, *operations]):
        trials = verdict.trials.get(operation, {})
        if any(trial.seconds for trial in trials.values()):
            for candidate in offered[operation]:
                if candidate in trials or time.monotonic() < deadline:
                    attempt(operation, candidate)
                else:
                    verdict.finished = False
    return verdict
