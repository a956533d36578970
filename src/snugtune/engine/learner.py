"""One optimizer step: the gradient over all its passes, checked, clipped and applied."""

from collections.abc import Callable, Sequence
from math import isfinite, sqrt

import torch

from snugtune.data.example import Example
from snugtune.engine.gradients import Gradients
from snugtune.engine.optimizer import Optimizer
from snugtune.engine.rehearsal import Rehearsal, Shapes
from snugtune.engine.runner import Runner, added
from snugtune.objectives.objective import Objective
from snugtune.spec.errors import TrainingStopped, rows_in_words
from snugtune.spec.kernels import PLAIN
from snugtune.spec.plan import Plan

# float16 gradients underflow unless the loss is scaled up first.
FIRST_SCALE, LEAST_SCALE, MOST_SCALE, GROW_EVERY = 2.0**12, 2.0**-6, 2.0**20, 200


class Learner:
    """All state is allocated here, before the first update."""

    def __init__(self, runner: Runner, objective: Objective) -> None:
        self.runner, self.objective, self.network = runner, objective, runner.network
        self.job, plan, weights = objective.job, self.network.plan, self.network.trained()
        self.gradients = Gradients(list(weights.values()), self.network.device, plan.host_gradients)
        self.optimizer = Optimizer(weights, self.job, self.network.device, plan.host_optimizer)
        self.scaled = self.network.blueprint.dtype == torch.float16
        self.loss_scale = FIRST_SCALE if self.scaled else 1.0
        runner.movers.append(self._place)

    def _place(self, plan: Plan) -> None:
        self.gradients.place(plan.host_gradients)
        self.optimizer.place(plan.host_optimizer)
        self.objective.place(plan)

    def gradient(self, examples: Sequence[Example]) -> dict[str, float]:
        """Leave the gradient in `gradients`, and return the step's metrics. The weights do not change."""

        gradients, group = self.gradients, self.network.device.group

        def attempt() -> dict[str, float]:
            gradients.clear(self.network.plan.captured)
            key = (self.job.seed, self.optimizer.steps, group.rank)
            means = self.runner.backward(self.objective, examples, self.loss_scale, key, dealt=True).means()
            gradients.finish()
            return means

        def squares() -> float:
            return gradients.squares(sharded=False) / group.size + gradients.squares(sharded=True) / copies

        copies = group.size // self.network.plan.shards
        while True:
            metrics = added(self.runner.jointly(attempt))
            gradients.combine()
            metrics["grad_norm"] = sqrt(sum(self.runner.jointly(squares))) / self.loss_scale
            if isfinite(metrics["loss"] + metrics["grad_norm"]):
                return metrics
            if not (self.scaled and isfinite(metrics["loss"]) and self.loss_scale > LEAST_SCALE):
                raise TrainingStopped(self._not_finite(metrics, examples))
            self.loss_scale /= 2  # and redo it: a skipped update would be rows never learned

    def _not_finite(self, metrics: dict[str, float], examples: Sequence[Example]) -> str:
        what = "gradient" if isfinite(metrics["loss"]) else "loss"
        rows = rows_in_words(example.row for example in examples)
        fix = "This model may overflow float16: try dtype: float32, or a" if self.scaled else "Try a"
        return f"The {what} is not finite on {rows}; it has not reached the weights. {fix} lower learning_rate."

    def apply(self, norm: float, rate: float) -> None:
        clip = max(1.0, (norm + 1e-6) / self.job.max_grad_norm) if self.job.max_grad_norm else 1.0
        step = self.optimizer.begin(self.gradients, rate, self.loss_scale * clip)
        self.runner.retrying(lambda: self.optimizer.finish(step, self.network.kernels.adamw != PLAIN))
        if self.scaled and self.optimizer.steps % GROW_EVERY == 0:
            self.loss_scale = min(2 * self.loss_scale, MOST_SCALE)

    def rehearse(self, passes: Callable[[int], Shapes]) -> None:
        Rehearsal(self.runner, self.objective, self.gradients).run(passes)
