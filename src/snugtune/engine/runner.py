"""Passes through the model under a Plan, and the safety net that redoes them under a smaller one."""

import gc
from collections import ChainMap, Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from math import isfinite
from typing import Any, TypeVar

import torch

from snugtune.data.example import Example
from snugtune.data.pack import Pack
from snugtune.model.loading import load
from snugtune.model.network import Network
from snugtune.objectives.contract import blamed_backward, check_terms
from snugtune.objectives.objective import Objective, Term
from snugtune.ops.failures import cause_of, is_from_a_compiler, is_out_of_memory
from snugtune.ops.graphs import CaptureFailed
from snugtune.spec.errors import CodeFailed, DoesNotFit, TrainingStopped, first_line
from snugtune.spec.kernels import PLAIN, Fallback, KernelFailed, in_words
from snugtune.spec.plan import Plan
from snugtune.spec.sizes import show_size

T = TypeVar("T")
LAST_CHANCES = 2  # further tries on the smallest Plan, since whoever took the memory may give it back


@dataclass
class Totals:
    """Terms summed over passes. They stay on the device until `means`, so that passes never wait."""

    counts: Counter[str] = field(default_factory=Counter)
    terms: dict[str, Term] = field(default_factory=dict)

    def add(self, terms: dict[str, Term]) -> None:
        """All or none, so that a pass which runs out of memory here can be redone."""
        earlier = {name: term.total for name, term in self.terms.items()}
        self.terms = self.terms | {
            name: term._replace(total=earlier.get(name, 0) + term.total.detach().double())
            for name, term in terms.items()
        }

    def loss(self, terms: dict[str, Term]) -> Any:
        """A scalar tensor: these terms' share of the whole update's loss."""
        return sum(term.weight / max(1, self.counts[term.per]) * term.total for term in terms.values() if term.weight)

    def means(self) -> dict[str, float]:
        """This process's share of each mean."""
        if not self.terms:
            return {}
        means = {name: term.total / max(1, self.counts[term.per]) for name, term in self.terms.items()}
        means["loss"] = self.loss(self.terms)
        return dict(zip(means, torch.stack(list(means.values())).tolist(), strict=True))


def added(shares: Sequence[dict[str, float]]) -> dict[str, float]:
    """The whole means, from each process's share of them."""
    return {name: sum(share.get(name, 0.0) for share in shares) for name in ChainMap(*shares)}


def _original(error: BaseException) -> BaseException:
    """Memory may run out, or a kernel fail, while the user's own objective is running the model."""
    return error.__cause__ if isinstance(error, CodeFailed) and error.__cause__ else error


class Restart(TrainingStopped):
    """A sharded pass cannot be abandoned, since the other processes wait in it. The run must start again on `plan`."""

    def __init__(self, message: str, plan: Plan, retries: int) -> None:
        super().__init__(message)
        self.plan, self.retries = plan, retries
        self.began = False  # whether the run had taken over its folder


class Runner:
    """Runs a Network's passes, and redoes them under a smaller Plan if memory runs out.

    `smaller` gives the Plan below one that has run out of memory, and `refit` one that still fits after a fast path has
    been given up. `retries` counts the times that memory has run out, from those before this Runner was made.
    """

    def __init__(
        self,
        network: Network,
        smaller: Callable[[Plan], Plan | None] = lambda plan: None,
        tell: Callable[[str], None] = lambda message: None,
        refit: Callable[[Plan], Plan] = lambda plan: plan,
        retries: int = 0,
    ) -> None:
        self.network, self.smaller, self.tell, self.refit = network, smaller, tell, refit
        self.retries = retries
        self.movers: list[Callable[[Plan], None]] = [network.place]  # each puts its tensors where a Plan wants them

    def load(self, plan: Plan) -> None:
        """Read the weights. Until they are in, following a Plan means loading them where it wants them."""
        movers, self.movers = self.movers, [partial(load, self.network)]
        self.change_to(plan)
        self.movers = movers

    def also_move(self, mover: Callable[[Plan], None]) -> None:
        """Call `mover` whenever the Plan changes from now on."""
        self.movers.append(mover)

    def count_retries(self, elsewhere: int) -> None:
        """Take over a higher count, from a checkpoint or from another process."""
        self.retries = max(self.retries, elsewhere)

    def follow(self, plan: Plan) -> None:
        """Move every tensor to where `plan` wants it."""
        for move in self.movers:
            move(plan)

    def retrying(self, work: Callable[[], T], plan: Plan | None = None) -> T:
        """Do `work`, which must be safe to start again, after moving to `plan` if one is given.

        It steps down the ladder while memory runs out, and gives up any fast path that fails.
        """
        chances = LAST_CHANCES
        while True:
            tried = plan or self.network.plan
            try:
                if plan:
                    self.follow(plan)
                    plan = None
                return work()
            except Exception as error:
                ran_out = is_out_of_memory(_original(error))
                failure = None if ran_out else self._failed_path(_original(error))
                if not (failure or ran_out):
                    raise
                cause = first_line(_original(error)).partition(". GPU")[0]
            # Only here, past the handler, are the failed pass's tensors free.
            self.network.layers.finish_transfers()
            gc.collect()
            self.network.device.release()
            if failure:
                plan = self._without(tried, *failure)
                if self.network.sharding:
                    raise Restart("A fast path failed.", plan, self.retries)
                continue
            self.retries += 1
            smaller = self.smaller(tried)
            if smaller and self.network.sharding:
                raise Restart("Memory ran out.", smaller, self.retries)
            if smaller is None and (not chances or self.network.sharding):
                raise DoesNotFit(
                    f"Memory ran out on the smallest plan there is ({cause}). This process held at most "
                    f"{show_size(self.network.device.peak())}. Free some memory, or see `snugtune plan` for a "
                    "smaller job."
                )
            chances -= smaller is None
            self.tell("Memory ran out. Redoing the same work " + ("in smaller pieces." if smaller else "once more."))
            plan = smaller or tried

    def _failed_path(self, error: BaseException) -> tuple[str, str] | None:
        """The operation whose fast path is to blame for `error`, and the reason in words."""
        if isinstance(error, KernelFailed):
            operation, reason = error.operation, error.reason
        elif isinstance(error, CaptureFailed):
            operation, reason = "graphs", f"this model cannot be captured ({error})"
        elif is_from_a_compiler(error):
            return ("compile", f"it failed ({cause_of(error)})") if self.network.plan.compiled else None
        elif isinstance(error, RuntimeError) and "cudnn" in str(error).lower():  # autograd runs its backward pass
            operation, reason = "even_attention", f"it failed ({cause_of(error)})"
        else:
            return None
        return (operation, reason) if self.network.kernels[operation] != PLAIN else None

    def give_up(self, operation: str, reason: str) -> None:
        """Go on without one fast path. Processes that share a model must all do so at the same point."""
        plan = self._without(self.network.plan, operation, reason)
        self.change_to(self.network.device.group.gather(plan)[0] if self.network.sharding else plan)

    def change_to(self, plan: Plan) -> None:
        """`follow`, under the safety net."""
        if self.network.sharding and plan.streamed != self.network.plan.streamed:  # FSDP2 cannot move its shards
            raise Restart("The plan has changed.", plan, self.retries)
        self.retrying(lambda: None, plan)

    def _without(self, plan: Plan, operation: str, reason: str) -> Plan:
        """Note and tell that the operation is plain from now on. Returns a Plan with room for what that takes."""
        device = self.network.device
        if operation == "compile":
            fallback, plan = Fallback(operation, "torch.compile", reason), replace(plan, compiled=False)
        else:
            fallback = Fallback(operation, device.kernels[operation], reason)
            device.kernels = device.kernels.using(operation, PLAIN)
        device.fallbacks.append(fallback)
        self.tell(in_words([fallback]))
        return self.refit(replace(plan, captured=plan.captured and self.network.can_capture()))

    def check_range(self, examples: Sequence[Example]) -> None:
        """Find out from a few rows, before any is trained on, whether the model overflows its dtype."""
        network = self.network

        def finite(pack: Pack) -> list[bool]:
            return [bool(network.outputs(pack).isfinite().all())] * len(pack.examples)

        if not all(self.map(examples, finite)):
            raise network.blueprint.not_finite("The model's output is not finite.")

    def jointly(self, work: Callable[[], T]) -> list[T]:
        """Do work that runs the model, under the safety net, in every process; and give each one's result."""
        group = self.network.device.group
        return (
            group.gather(self.retrying(work)) if self.network.sharding else group.together(lambda: self.retrying(work))
        )

    def share(self, examples: Sequence[Example]) -> list[int]:
        """The indices of the examples that fall to this process."""
        return self.network.device.group.share([self.network.size(example) for example in examples])

    def over(self, examples: Sequence[Example], each: Callable[[Pack], T]) -> Iterator[tuple[list[int], T]]:
        """`each` of this process's passes over `examples`, with the indices of the examples in it."""
        plan = self.network.plan
        together = 1 if torch.is_grad_enabled() else max(plan.together, plan.together_evaluating)
        return chain.from_iterable(self._groups(examples, each, together))

    def _groups(
        self, examples: Sequence[Example], each: Callable[[Pack], T], together: int
    ) -> Iterator[list[tuple[list[int], T]]]:
        """The same, in the fewest groups of at most `together` passes, which go through the layers side by side."""
        network = self.network
        dealt = network.passes(examples)
        passes = [each.rows for each in dealt]
        packs = [([examples[index] for index in each.rows], each.shared) for each in dealt]
        if network.sharding:  # a process that has run out of rows goes on with a borrowed one, to no effect
            others = network.device.group.gather((len(passes), min(examples, key=len, default=None)))
            for _ in range(max(count for count, _ in others) - len(passes)):
                passes.append([])
                packs.append(([min((example for _, example in others if example), key=len)], [0]))
        count = -(-len(passes) // together)
        for number in range(count):
            group = slice(number * len(passes) // count, (number + 1) * len(passes) // count)
            works = [partial(network.in_step, partial(each, network.pack(*rows))) for rows in packs[group]]
            yield list(zip(passes[group], network.together(works), strict=True))

    @torch.no_grad()
    def map(self, examples: Sequence[Example], each: Callable[[Pack], Iterable[T]]) -> list[T]:
        """One result for each example, in order and in every process. `each` gives those of one pack."""
        own = self.share(examples)
        results: dict[int, T] = {}

        def remaining() -> dict[int, T]:
            left = [index for index in own if index not in results]
            for indices, found in self.over([examples[index] for index in left], lambda pack: list(each(pack))):
                results.update(zip((left[index] for index in indices), found, strict=False))
            return results

        everyone = dict(ChainMap(*self.jointly(remaining)))
        return [everyone[index] for index in range(len(examples))]

    def backward(
        self,
        objective: Objective,
        examples: Sequence[Example],
        scale: float,
        key: Sequence[int],
        *,
        dealt: bool = False,
    ) -> Totals:
        """Add the gradient of the examples' loss, times `scale`; if `dealt`, only of this process's share of them.

        `key` decides dropout's draws, and () turns it off.
        """
        network, totals = self.network, Totals(objective.counts(examples))
        rows = [examples[index] for index in self.share(examples)] if dealt else examples
        network.set_dropout(key, own=objective.model_dropout)
        try:
            draws = network.device.randomness(network.device.generator(*key).get_state())
            with torch.enable_grad(), draws, network.weights_unchanged():
                pieces = objective.pieces(rows) if rows else ()
                for group in self._groups(pieces, objective.terms, network.plan.together):
                    self._backward(objective, group, totals, scale)
                    group.clear()  # This frees autograd's nodes, which a capture on another stream cannot reuse.
        finally:
            network.layers.finish_transfers()
            network.set_dropout(())
        return totals

    def _backward(
        self, objective: Objective, group: list[tuple[list[int], dict[str, Term]]], totals: Totals, scale: float
    ) -> None:
        for _, terms in group:
            check_terms(objective, terms, totals.counts)
        # A pass with no indices is a borrowed one, which only keeps sharded processes in step.
        factor = scale if group[0][0] else 0.0
        if self.network.balance:
            self.network.balance.scale = factor
        with blamed_backward(objective):
            (torch.stack([totals.loss(terms) for _, terms in group]).sum() * factor).backward()
        for indices, terms in group:
            totals.add(terms if indices else {})

    @torch.no_grad()
    def evaluate(
        self,
        objective: Objective,
        batches: Iterable[Sequence[Example]],
        count: Callable[[int], None] = lambda rows: None,
    ) -> dict[str, Any]:
        """The objective's held-out metrics over all the batches. `count` is told the rows of each pass as it ends."""
        totals = Totals()

        def remaining(left: dict[int, Example]) -> None:
            keys = list(left)
            for indices, terms in self.over(list(left.values()), objective.evaluation_terms):
                totals.add(terms if indices else {})
                for index in indices:
                    del left[keys[index]]
                count(len(indices))

        for rows in batches:
            examples = objective.prepare(rows, self, None)
            totals.counts += objective.counts(examples)
            self.jointly(partial(remaining, {index: examples[index] for index in self.share(examples)}))
        metrics = objective.summarise(added(self.jointly(totals.means)))
        if self.network.blueprint.dtype == torch.float16 and not isfinite(metrics.get("loss", 0.0)):
            raise self.network.blueprint.not_finite("The held-out loss is not finite.")
        return metrics
