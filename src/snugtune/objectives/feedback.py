"""What a rollout's rewards come to: the figures to report, and word of a reward that teaches nothing."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import isfinite
from typing import Any

import numpy as np
from numpy.typing import NDArray

from snugtune.data.example import Example
from snugtune.rollout.scoring import Rewards, Scored, weighted_sum
from snugtune.spec.errors import TrainingStopped, rows_in_words

PATIENCE = 256  # answers that may go by before any has a reward


@dataclass(frozen=True)
class Feedback:
    """Every process's scores, in the order of the rows and of each row's answers."""

    rewards: NDArray[np.float64]  # (prompts, answers), with NaN for an answer that no reward scored
    parts: dict[str, NDArray[np.float64]]  # each of several rewards' own scores, unweighted
    extras: list[dict[str, Any]]
    logged: dict[str, list[float]]
    notes: list[str]

    @classmethod
    def of(cls, rewards: Rewards, shares: Sequence[Scored], order: NDArray[np.intp], copies: int) -> "Feedback":
        """`order` sorts the answers of all the shares, laid end to end."""
        scores = np.concatenate([share.scores for share in shares])[order]
        extras, logged = [extra for share in shares for extra in share.extras], defaultdict(list)
        for name, value in (metric for share in shares for metric in share.metrics):
            logged[name].append(value)
        return cls(
            weighted_sum(scores, rewards.weights).reshape(-1, copies),
            dict(zip(rewards.names, scores.T, strict=True)) if len(rewards.names) > 1 else {},
            [extras[index] for index in order],
            logged,
            [note for share in shares for note in share.notes],
        )

    def measured(self) -> dict[str, NDArray[np.float64]]:
        """The values that each metric is the mean of. A metric with none is left out."""
        series: dict[str, Any] = {"reward": self.rewards}
        series |= {f"rewards/{name}": scores for name, scores in self.parts.items()}
        series |= {f"logged/{name}": np.array(values) for name, values in self.logged.items()}
        if np.isnan(self.rewards).any():
            series["unscored_fraction"] = np.isnan(self.rewards).astype(np.float64)
        return {name: values[np.isfinite(values)] for name, values in series.items() if np.isfinite(values).any()}

    def groups(self, grouped: bool) -> list[NDArray[np.float64]]:
        """The rewards that are compared with each other: those of each prompt's answers, or else all of them."""
        groups = self.rewards if grouped else self.rewards.reshape(1, -1)
        return [group[~np.isnan(group)] for group in groups if not np.isnan(group).all()]

    def of_answer(self, index: int) -> dict[str, Any]:
        """For samples.jsonl."""
        shown: dict[str, Any] = {"reward": _or_none(self.rewards.flat[index])}
        if self.parts:
            shown["rewards"] = {name: _or_none(scores[index]) for name, scores in self.parts.items()}
        return shown | ({"logged": self.extras[index]} if self.extras[index] else {})


def _or_none(score: float) -> float | None:
    return float(score) if isfinite(score) else None


class Monitor:
    """Watches the updates' rewards for signs that nothing can be learned from them."""

    def __init__(self, grouped: bool) -> None:
        self._grouped = grouped
        self._told: set[str] = set()
        self._updates = self._answers = 0
        self._scoring: set[str] = set()  # those of several rewards that have given a score
        self._constant: float | None = None  # the one reward there has been
        self._alike, self._warn_at = 0, 2.0  # answers that got it, and the count at which to say so

    def once(self, messages: Sequence[str], tell: Callable[[str], None]) -> None:
        for message in messages:
            if message not in self._told:
                self._told.add(message)
                tell(message)

    def watch(self, feedback: Feedback, rows: Sequence[Example], updates: int, tell: Callable[[str], None]) -> None:
        """`updates` is how many the whole run makes."""
        self._updates, self._answers = self._updates + 1, self._answers + feedback.rewards.size
        if groups := feedback.groups(self._grouped):
            self._watch_variety(groups, tell)
        self._watch_gaps(feedback, rows, self._answers >= PATIENCE or self._updates == updates, tell)

    def _watch_gaps(self, feedback: Feedback, rows: Sequence[Example], due: bool, tell: Callable[[str], None]) -> None:
        """`due` is whether enough answers have gone by for every reward to have had its chance."""
        gaps = [np.isnan(group).any() for group in feedback.rewards]
        unscored = rows_in_words(row.row for row, gap in zip(rows, gaps, strict=True) if gap)
        if due and self._constant is None:
            raise TrainingStopped(
                f"Every reward has returned None for every answer so far, the latest to {unscored}.\n"
                "Make a reward return a number for the answers that it applies to."
            )
        if any(gaps) and "unscored" not in self._told:
            self._told.add("unscored")
            tell(
                f"Every reward returned None for an answer to {unscored}. Such an answer is left out of the "
                "comparison, and not scored as 0: return 0 if it is wrong. See `unscored_fraction` in metrics.jsonl."
            )
        self._scoring |= {name for name, scores in feedback.parts.items() if not np.isnan(scores).all()}
        silent = [name for name in feedback.parts if due and name not in self._scoring]
        self.once([f"The reward {name} has returned None for every answer so far." for name in silent], tell)

    def _watch_variety(self, groups: list[NDArray[np.float64]], tell: Callable[[str], None]) -> None:
        """Say so, ever more rarely, for as long as the reward has given nothing to learn from."""
        rewards = np.concatenate(groups)
        self._constant = rewards[0] if self._constant is None else self._constant
        if any(map(np.ptp, groups)) if self._grouped else (rewards != self._constant).any():
            self._warn_at = np.inf
        self._alike += rewards.size
        if self._alike >= self._warn_at:
            self._warn_at = 10 * self._alike
            how = "between answers to the same prompt" if np.ptp(rewards) else f"from {rewards[0]:g}"
            tell(
                f"The reward has never varied {how} in {self._alike:,} answers, so nothing can be learned from it "
                "yet. See samples.jsonl: easier prompts, partial credit or more max_new_tokens may help."
            )
