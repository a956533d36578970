"""Passes through the model under a Plan, and the safety net that redoes them under a smaller one."""

import gc
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch

from snugtune.data.example import Example
from snugtune.data.pack import Pack, split
from snugtune.model.network import Network
from snugtune.objectives.objective import Objective, Term
from snugtune.spec.errors import DoesNotFit
from snugtune.spec.plan import Plan
from snugtune.spec.sizes import show_size

T = TypeVar("T")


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
        return sum(term.weight / max(1, self.counts[term.per]) * term.total for term in terms.values() if term.weight)

    def means(self) -> dict[str, float]:
        means = {name: term.total / max(1, self.counts[term.per]) for name, term in self.terms.items()}
        means["loss"] = self.loss(self.terms)
        return dict(zip(means, torch.stack(list(means.values())).tolist(), strict=True))


class Runner:
    def __init__(
        self,
        network: Network,
        smaller: Callable[[Plan], Plan | None] = lambda plan: None,
        tell: Callable[[str], None] = lambda message: None,
    ) -> None:
        self.network, self.smaller, self.tell = network, smaller, tell
        self.retries = 0
        self.movers: list[Callable[[Plan], None]] = [network.place]  # each puts its tensors where a Plan wants them

    def follow(self, plan: Plan) -> None:
        for move in self.movers:
            move(plan)

    def retrying(self, work: Callable[[], T]) -> T:
        """Do `work`, which must be safe to start again, stepping down the ladder while memory runs out."""
        last_chance = False
        while True:
            plan = self.network.plan
            try:
                return work()
            except (torch.OutOfMemoryError, MemoryError) as error:
                cause, compiler = str(error).partition(". GPU")[0][:200], False
            except RuntimeError as error:
                cause = str(error).strip().partition("\n")[0][:200]
                compiler = plan.compiled and type(error).__module__.startswith(("torch._dynamo", "torch._inductor"))
                if not compiler and not any(sign in cause for sign in _OUT_OF_MEMORY):
                    raise
            # Only here, past the handler, are the failed pass's tensors free.
            self.network.stack.settle()
            gc.collect()
            self.network.device.release()
            if compiler:
                self.uncompile(f"Compiling failed ({cause})")
                continue
            self.retries += 1
            smaller = self.smaller(plan)
            if smaller is None and last_chance:
                raise DoesNotFit(
                    f"Memory ran out on the smallest plan there is ({cause}). This process held at most "
                    f"{show_size(self.network.device.peak())}. Free some memory, or see `snugtune plan` for a "
                    "smaller job."
                )
            last_chance = smaller is None
            self.tell("Memory ran out. Redoing the same work " + ("in smaller pieces." if smaller else "once more."))
            self.follow(smaller or plan)

    def uncompile(self, reason: str) -> None:
        self.tell(f"{reason}, so the layers run uncompiled.")
        self.follow(replace(self.network.plan, compiled=False))

    def packs(self, examples: Sequence[Example]) -> Iterator[tuple[list[int], Pack]]:
        for indices in split([self.network.size(example) for example in examples], self.network.plan.tokens):
            yield indices, self.network.pack([examples[index] for index in indices])

    @torch.no_grad()
    def map(self, examples: Sequence[Example], each: Callable[[Pack], Iterable[T]]) -> list[T]:
        results: dict[int, T] = {}

        def remaining() -> None:
            left = [index for index in range(len(examples)) if index not in results]
            for indices, pack in self.packs([examples[index] for index in left]):
                results.update(list(zip((left[index] for index in indices), each(pack), strict=True)))

        self.retrying(remaining)
        return [results[index] for index in range(len(examples))]

    def backward(self, objective: Objective, examples: Sequence[Example], scale: float, key: Sequence[int]) -> Totals:
        """Add the gradient of the examples' loss, times `scale`. `key` decides dropout's draws; () turns it off."""
        network, totals = self.network, Totals(objective.counts(examples))
        network.set_dropout(bool(key), own=objective.model_dropout)
        try:
            with torch.enable_grad(), network.device.randomness(network.device.generator(*key).get_state()):
                for _, pack in self.packs(objective.pieces(examples)):
                    terms = objective.terms(pack)
                    (totals.loss(terms) * scale).backward()
                    totals.add(terms)
        finally:
            network.set_dropout(False)
        return totals

    def evaluate(self, objective: Objective, batches: Iterable[Sequence[Example]]) -> dict[str, Any]:
        totals = Totals()

        def measure(pack: Pack) -> Sequence[Example]:
            totals.add(objective.evaluation_terms(pack))
            return pack.examples

        for rows in batches:
            examples = objective.prepare(rows, self, None)
            totals.counts += objective.counts(examples)
            self.map(examples, measure)
        return objective.summarise(self.retrying(totals.means))


# Libraries that allocate for themselves raise a plain RuntimeError.
_OUT_OF_MEMORY = ("out of memory", "CUBLAS_STATUS_ALLOC_FAILED", "can't allocate memory")
