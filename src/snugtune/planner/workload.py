"""How much work a job is: its largest examples, its typical update, and how many updates."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice

from snugtune.data.dataset import Data
from snugtune.data.example import Example
from snugtune.data.pack import split
from snugtune.spec.errors import InputError
from snugtune.spec.job import PAIR_TASKS, SAMPLING_TASKS, Job
from snugtune.spec.schedule import Schedule

Shape = tuple[int, ...]  # the lengths of an example's trunk and branches
FEW_ROWS = 2000  # a run that sees no more than this is planned on the very rows it will see


@dataclass(frozen=True)
class Workload:
    largest: tuple[Shape, ...]  # largest first; together, no smaller than any update
    mean_tokens: float  # in a row
    rows: int  # in an update
    updates: int | None
    streaming: bool = False
    batches: tuple[tuple[Shape, ...], ...] = ()  # every update of a short run
    new_tokens: int = 0  # sampled after each prompt

    @property
    def longest(self) -> int:
        """The longest sequence."""
        return max(shape[0] + max(shape[1:], default=0) for shape in self.largest)

    @classmethod
    def of(cls, data: Data) -> "Workload":
        job, sizes = data.job, data.sizes
        batch, updates = job.batch_size or 1, Schedule(job, data.train.rows).updates
        rows = data.train.rows
        workload = cls(sizes.largest, sizes.mean_tokens, min(batch, rows or batch), updates, rows is None)
        if rows is None or batch * updates + ((data.held_out and data.held_out.rows) or 0) > FEW_ROWS:
            return workload
        batches = [[*map(_shape, rows)] for rows in islice(data.train.batches(batch, job.seed), updates)]
        batches += [[max(map(_shape, data.held_out), key=sum)]] if data.held_out else []
        largest = sorted(chain(*batches), key=sum, reverse=True)[:batch]
        return replace(workload, largest=tuple(largest), batches=tuple(map(tuple, batches)))

    @classmethod
    def stated(cls, job: Job) -> "Workload":
        """From the job's lengths alone, when there is no data."""
        prompt, new, whole = job.max_prompt_length, job.max_new_tokens, job.max_length
        shape: Shape
        if job.task in SAMPLING_TASKS and (prompt or whole):
            shape = (prompt or max(1, (whole or 0) - (new or 0)),)
        elif job.task in PAIR_TASKS and (whole or (prompt and new)):
            # A short prompt shares least, so it is the worst case, unless the answers have a limit of their own.
            whole = whole or (prompt or 0) + (new or 0)
            answer = min(new or whole, whole - 1)
            shape = (min(prompt or whole, whole - answer), answer, answer)
        elif whole or (prompt and new):
            shape = (whole or (prompt or 0) + (new or 0),)
        else:
            raise InputError("To plan, give --data, or --max-length, or --max-prompt-length and --max-new-tokens.")
        rows = job.batch_size or 1
        return cls((shape,) * rows, sum(shape), rows, job.max_steps)

    def cut_to(self, length: int) -> "Workload":
        """Roughly, the same rows under a max_length."""

        def cut(shape: Shape) -> Shape:
            share = min(1.0, length / (shape[0] + max(shape[1:], default=0)))
            return tuple(max(1, int(span * share)) for span in shape)

        largest = tuple(map(cut, self.largest))
        return replace(self, batches=(), largest=largest, mean_tokens=min(self.mean_tokens, sum(largest[0])))

    def worst_pass(self, tokens: int) -> tuple[Shape, ...]:
        tokens = max(tokens, sum(self.largest[0]))
        passes = [[batch[i] for i in chosen] for batch in self.batches for chosen in split([*map(sum, batch)], tokens)]
        return tuple(max(passes, key=lambda shapes: sum(map(sum, shapes)))) if passes else _within(self.largest, tokens)


def _shape(example: Example) -> Shape:
    return (len(example.trunk), *map(len, example.branches))


def _within(shapes: Sequence[Shape], tokens: int) -> tuple[Shape, ...]:
    """The first shapes, the last of them scaled down so that together they fill `tokens`."""
    chosen = []
    for shape in shapes:
        if sum(shape) > tokens:
            shape = tuple(length * tokens // sum(shape) for length in shape)
        if min(shape) < 1 or sum(shape) < 2:
            break
        chosen.append(shape)
        tokens -= sum(shape)
    return tuple(chosen)
