"""How long a run is, and what falls due at each update."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from snugtune.spec.job import Job


class Position(NamedTuple):
    """How far a run has come."""

    done: int = 0  # updates
    updates: int = 1
    per_epoch: int | None = None
    tokens: int = 0


@dataclass(frozen=True)
class Schedule:
    """A job's number of updates, its learning rate at each, and when it evaluates and saves."""

    job: Job
    rows: int | None  # None for a stream

    @property
    def per_epoch(self) -> int | None:
        return self.rows and math.ceil(self.rows / (self.job.batch_size or 1))

    @property
    def updates(self) -> int:
        return self.job.max_steps or math.ceil((self.job.epochs or 1) * (self.per_epoch or 1) - 1e-9)

    def interval(self, setting: int | float | str) -> int:
        """A count of updates, a share of the run or "epoch", as a count of updates."""
        if isinstance(setting, str):
            return self.per_epoch or self.updates
        return math.ceil(setting * self.updates - 1e-9) if isinstance(setting, float) else setting

    def due(self, setting: int | float | str, update: int) -> bool:
        every = self.interval(setting)
        return every > 0 and update % every == 0

    def rate(self, update: int) -> float:
        """For the update counted from 1. No update has a rate of zero, since it would be wasted."""
        peak, warmup = self.job.learning_rate or 0.0, self.interval(self.job.warmup)
        if update <= warmup:
            return peak * update / warmup
        done = (update - warmup - 1) / (self.updates - warmup)
        shapes = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
        return peak * shapes[self.job.schedule or "constant"]
