"""What the training loop needs of a task."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from snugtune.data.example import Example, Span
from snugtune.data.pack import Pack
from snugtune.model.network import Network
from snugtune.spec.errors import InputError
from snugtune.spec.plan import Plan
from snugtune.spec.schedule import Position
from snugtune.spec.tasks import Task

T = TypeVar("T")


class Term(NamedTuple):
    """A sum over one pass. It is divided once, by the whole update's count, which makes every split equal."""

    total: Tensor
    per: str  # which of `Objective.counts` divides it; "" for none
    weight: float = 0.0  # its share of the loss; 0 for a term that is only reported


class Passes(Protocol):
    """Work without gradients, split to fit the Plan and redone if memory runs out."""

    def map(self, examples: Sequence[Example], each: Callable[[Pack], Iterable[T]]) -> list[T]:
        """`each` gives one result for each example of a pack. They come back in the order of `examples`."""
        ...

    def retrying(self, work: Callable[[], T]) -> T: ...

    # The parts of `map`, for work that it does not fit; see `engine.runner.Runner`.
    def share(self, examples: Sequence[Example]) -> list[int]: ...

    def over(self, examples: Sequence[Example], each: Callable[[Pack], T]) -> Iterator[tuple[list[int], T]]: ...

    def jointly(self, work: Callable[[], T]) -> list[T]: ...

    @property
    def tell(self) -> Callable[[str], None]:
        """Shows the user a line."""
        ...


class Objective:
    """What a task learns. A subclass sets `task` and writes `terms`; the other methods have defaults.

    An update calls `prepare` on its rows, then `counts` and `pieces` on the result, and `terms` on each pass.
    """

    task: ClassVar[Task]
    # A reference or a sampled log-probability means nothing beside one that dropout has changed.
    model_dropout: ClassVar[bool] = True
    # The job's fields that `terms` reads, besides those for which `task` has a default.
    options: ClassVar[tuple[str, ...]] = ()

    def __init__(self, network: Network) -> None:
        self.network, self.job = network, network.blueprint.job
        self.steps = 1  # optimizer steps on each prepared batch
        self.samples: list[dict[str, Any]] = []  # the loop moves these to samples.jsonl after each update
        self.figures: dict[str, float] = {}  # what the latest `prepare` measured; the loop adds it to the metrics
        self.passes_per_update = 1.0  # the work of an update, in forward and backward passes over its rows
        self.position = Position()  # the loop keeps it current

    def remembers_start(self, streaming: bool) -> bool:
        """Whether the starting weights must wait in host memory, to serve as the reference."""
        return self.task.reference and bool(self.network.start.replaced_weights())

    def begin(self, batches: Iterable[Sequence[Example]], passes: Passes) -> None:
        """Called on the starting weights, with every batch to come (none, for a stream)."""

    def prepare(self, rows: Sequence[Example], passes: Passes, update: int | None) -> Sequence[Example]:
        """Whatever needs the whole batch and no gradients. `update` is None when evaluating."""
        return rows

    def pieces(self, examples: Sequence[Example]) -> Sequence[Example]:
        """What must go through the model for the examples' gradient, cut to the Plan where they can be."""
        return examples

    def place(self, plan: Plan) -> None:
        """Put any tensors of its own where `plan` wants them."""

    def counts(self, examples: Sequence[Example]) -> Counter[str]:
        """What the terms are divided by, over a whole update."""
        return Counter(rows=len(examples), tokens=sum(example.trained_tokens for example in examples))

    def logprobs(self, pack: Pack) -> Tensor:
        """(trained tokens,) in float32: the log-probability of each, sequence after sequence."""
        return self.network.logprobs(pack)[0]

    def terms(self, pack: Pack) -> dict[str, Term]:
        """The sums over one pass, by the names of their metrics. The weighted ones make up the loss.

        It is called again if memory runs out, and by the planner on `meta` tensors, so it must change no state.
        """
        raise NotImplementedError

    def evaluation_terms(self, pack: Pack) -> dict[str, Term]:
        """The sums over one pass of held-out rows."""
        return self.terms(pack)

    def summarise(self, means: dict[str, Any]) -> dict[str, Any]:
        """An evaluation's metrics, from the means of its terms."""
        return means

    def stand_in(self, shape: Sequence[int]) -> Example:
        """A prepared example with spans of these lengths, for planning and for trying the worst pass first."""
        rng, words = np.random.default_rng(shape), min(64, len(self.network.embedding.weight))
        trunk, *branches = (Span(rng.integers(0, words, length, np.int32), np.ones(length, bool)) for length in shape)
        trunk.trained[: len(trunk) if branches else 1] = False
        example = Example(trunk, tuple(branches), label=(0,) if self.job.multi_label else 0, made_up=True)
        return self.network.tower.with_stand_ins(example) if self.network.tower else example


def per_sequence(values: Tensor, pack: Pack) -> Tensor:
    """Sum (trained tokens,) into (sequences,). A pair is two sequences: the chosen one, then the rejected one."""
    return torch.stack([part.sum() for part in values.split(pack.trained)])


def given(pack: Pack, name: str, network: Network) -> Tensor:
    """One of the arrays that `prepare` gave each example, joined over the pack and put on the device."""
    if name not in pack.examples[0].given:
        raise InputError(f'The examples are given no "{name}". Add it in both `prepare` and `stand_in`.')
    return network.device.put(np.concatenate([example.given[name] for example in pack.examples]))
