"""The user's `loss` and `callbacks`: finding them, checking them before any weights load, and calling them."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor

from snugtune.rollout.functions import described
from snugtune.rollout.rewards import function_of
from snugtune.spec.entries import code_name, is_unsaved
from snugtune.spec.errors import CodeFailed, FinishEarly, InputError, SnugtuneError, TrainingStopped
from snugtune.spec.job import Job

Loss = Callable[[Tensor], Tensor]
Callback = Callable[[dict[str, Any]], object]
_CONTRACT = "It is given the tokens' log-probabilities, and returns a tensor of their losses, as -logprobs does."


def loaded(given: Any, field: str) -> Any:
    """The object that one of a Job's fields of code holds or names."""
    return function_of(given, field)


@contextmanager
def blamed(name: str, advice: str = "") -> Iterator[None]:
    """Around a call of the user's code, so that its error is told with its name, its file and its line."""
    try:
        yield
    except SnugtuneError:
        raise
    except Exception as error:
        raise CodeFailed(f"{name} raised {described(error)}{advice}") from error


def loss_fingerprint(given: Any) -> list[float]:
    """A loss's values and grads on fixed log-probabilities, by which a resumed run knows it again.

    It refuses a function that cannot be trained with, or that would make an update depend on the Plan.
    """
    loss, name = loaded(given, "loss"), code_name(given)

    def tried(logprobs: Tensor) -> Tensor:
        """(2, tokens): the losses, and their grads."""
        with blamed(f"The loss {name}", f"\n{_CONTRACT}"), torch.enable_grad():
            losses = loss(logprobs.requires_grad_().clone())
            fits = isinstance(losses, Tensor) and losses.shape == logprobs.shape
            if fits and losses.requires_grad:
                return torch.stack([losses.detach(), *torch.autograd.grad(losses.sum(), logprobs)])
        fault = "has no gradient" if fits else "does not return one loss for each token"
        raise InputError(f"The loss {name} {fault}.\n{_CONTRACT}")

    logprobs = -torch.logspace(-3, 1.3, 16, dtype=torch.float32)
    whole, split = tried(logprobs.clone()), torch.cat([tried(part.clone()) for part in logprobs.split(5)], 1)
    if not whole.isfinite().all():
        raise InputError(f"The loss {name} or its gradient is not finite on log-probabilities from -20 to -0.001.")
    if not torch.allclose(whole, split, rtol=1e-4, atol=1e-6):
        raise InputError(
            f"The loss {name} gives a token a loss that depends on other tokens, or on chance. An update is split into "
            "passes to fit memory, so its result would depend on the split.\nUse each token's log-probability alone, "
            "or write an objective."
        )
    return whole.flatten().tolist()


def callbacks_of(job: Job) -> list[Callback]:
    """Without those that job.yaml knows only by name. They decide nothing, so a run can go on without them."""
    return [loaded(given, "callback") for given in job.callbacks if not is_unsaved(given)]


def call_back(callbacks: Iterable[Callback], line: dict[str, Any]) -> str | None:
    """Give each a copy of one line of the metrics. Returns the reason, if one finishes the run. An error stops it."""
    reason = None
    for callback in callbacks:
        try:
            callback(deepcopy(line))
        except FinishEarly as finish:
            reason = reason or str(finish) or f"The callback {code_name(callback)} asked for it."
        except TrainingStopped:
            raise
        except Exception as error:
            raise TrainingStopped(f"The callback {code_name(callback)} raised {described(error)}") from error
    return reason
