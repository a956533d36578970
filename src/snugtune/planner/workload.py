"""How much work a job is: its largest examples, its typical update, and how many updates."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, islice
from math import ceil

from snugtune.data.dataset import Data
from snugtune.data.images.placing import ImageLoad
from snugtune.data.lengths import Shape, shape_of
from snugtune.data.prefixes import Prefixes, Sharing, Trees
from snugtune.ops.group import Group
from snugtune.spec.errors import InputError
from snugtune.spec.job import Job
from snugtune.spec.schedule import Schedule

FEW_ROWS = 2000  # a run that sees no more than this is planned on the very rows it will see


@dataclass(frozen=True)
class Workload:
    """The rows that a job will put through the model, as lengths in tokens. Plans are sized and timed on it."""

    largest: tuple[Shape, ...]  # largest first; together, no smaller than any update
    mean_tokens: float  # in a row
    rows: int  # in an update
    updates: int | None
    streaming: bool = False
    batches: tuple[tuple[Shape, ...], ...] = ()  # every update of a short run
    prefixes: tuple[Prefixes, ...] = ()  # what the rows of each have in common
    sharing: Sharing = "none"  # how much of that the model lets them share
    # Where answers are sampled, `largest` and `mean_tokens` are the prompts', and every answer is taken to be whole.
    new_tokens: int = 0  # sampled after each prompt
    copies: int = 1  # answers to each prompt
    held_out: int = 0  # prompts that an evaluation answers
    images: ImageLoad | None = None

    @property
    def answers(self) -> int:
        return self.rows * self.copies

    @property
    def tokens(self) -> float:
        """In a typical update."""
        return self.rows * self.mean_tokens + self.answers * self.new_tokens

    @property
    def least(self) -> int:
        """The tokens of the largest piece that cannot be split."""
        return sum(self.largest[0]) + self.new_tokens

    @property
    def longest(self) -> int:
        """The longest sequence."""
        return max(shape[0] + max(shape[1:], default=0) for shape in self.largest) + self.new_tokens

    @cached_property
    def trees(self) -> list[Trees]:
        """Those of each of the `batches`."""
        return [common.trees(batch, self.sharing) for batch, common in zip(self.batches, self.prefixes, strict=False)]

    def passes(self, tokens: int) -> int:
        """How many a typical update takes, at up to this many `tokens` each."""
        return min(self.answers, ceil(self.tokens / max(tokens, 1) - 1e-9))

    @classmethod
    def of(cls, data: Data) -> "Workload":
        job, sizes = data.job, data.sizes
        batch, updates = job.batch_size or 1, Schedule(job, data.train.rows).updates
        rows = data.train.rows
        workload = cls(sizes.largest, sizes.mean_tokens, min(batch, rows or batch), updates, rows is None)
        workload = replace(workload, images=data.images)
        held_out = (data.held_out and data.held_out.rows) or 0
        if rows is None or job.task_spec.samples or data.images or batch * updates + held_out > FEW_ROWS:
            return workload._answering(job, held_out)
        seen = list(islice(data.train.batches(batch, job.seed), updates))
        seen += [[max(data.held_out, key=len)]] if data.held_out else []
        batches, prefixes = tuple(tuple(map(shape_of, rows)) for rows in seen), tuple(map(Prefixes.of, seen))
        largest = sorted(chain(*batches), key=sum, reverse=True)[:batch]
        return replace(workload, largest=tuple(largest), batches=batches, prefixes=prefixes)

    @classmethod
    def stated(cls, job: Job) -> "Workload":
        """From the job's lengths alone, when there is no data."""
        prompt, new, whole = job.max_prompt_length, job.max_new_tokens, job.max_length
        shape: Shape
        if job.task_spec.samples and (prompt or whole):
            shape = (prompt or max(1, (whole or 0) - (new or 0)),)
        elif job.task_spec.rows in ("pairs", "rated") and (whole or (prompt and new)):
            # A short prompt shares least, so it is the worst case, unless the answers have a limit of their own.
            whole = whole or (prompt or 0) + (new or 0)
            answer = min(new or whole, whole - 1)
            shape = (min(prompt or whole, whole - answer), answer, answer)
        elif whole or (prompt and new):
            shape = (whole or (prompt or 0) + (new or 0),)
        else:
            raise InputError("To plan, give --data, or --max-length, or --max-prompt-length and --max-new-tokens.")
        rows = job.batch_size or 1
        return cls((shape,) * rows, sum(shape), rows, job.max_steps)._answering(job, 0)

    def _answering(self, job: Job, held_out: int) -> "Workload":
        if not job.task_spec.samples:
            return self
        copies = job.group_size if job.task_spec.grouped else 1
        return replace(self, new_tokens=job.max_new_tokens or 1, copies=copies, held_out=held_out)

    def dealt(self, processes: int) -> "Workload":
        """What falls to the busiest of this many processes."""
        if processes == 1:
            return self
        groups, rows = [Group(rank, processes) for rank in range(processes)], -(-self.rows // processes)
        batches, prefixes = [], []
        for batch, common in zip(self.batches, self.prefixes, strict=False):
            for own in filter(None, (group.share([*map(sum, batch)]) for group in groups)):
                batches.append(tuple(batch[index] for index in own))
                prefixes.append(common.among(own))
        return replace(self, largest=self.largest[:rows], rows=rows, batches=tuple(batches), prefixes=tuple(prefixes))

    def cut_to(self, length: int) -> "Workload":
        """Roughly, the same rows under a max_length."""

        def cut(shape: Shape) -> Shape:
            share = min(1.0, length / (shape[0] + max(shape[1:], default=0) + self.new_tokens))
            return tuple(max(1, int(span * share)) for span in shape)

        largest = tuple(map(cut, self.largest))
        new, mean = min(self.new_tokens, max(1, length - sum(largest[0]))), min(self.mean_tokens, sum(largest[0]))
        return replace(self, batches=(), largest=largest, mean_tokens=mean, new_tokens=new)

    def with_image_size(self, side: int) -> "Workload":
        """Roughly, the same rows under a max_image_size. The largest are taken to have the most images."""
        assert self.images
        images = self.images.capped(side)
        saved = self.images.most - images.most
        largest = tuple((max(first - saved, min(first, images.most + 2)), *rest) for first, *rest in self.largest)
        return replace(
            self, largest=largest, images=images, mean_tokens=self.mean_tokens - self.images.mean + images.mean
        )

    def worst_pass(self, tokens: int) -> tuple[Shape, ...]:
        """The lengths of its rows, each without the tokens that it shares with another."""
        tokens = max(tokens, self.least)
        if self.new_tokens:  # a group that the pass cannot hold is cut into trees of whole answers
            copies = min(self.copies, (tokens - sum(self.largest[0])) // self.new_tokens)
            trees = ((sum(shape), *(self.new_tokens,) * copies) for shape in self.largest)
            return _within([tree for tree in trees for _ in range(0, self.copies, copies)], tokens)
        passes = [
            [(batch[row][0] - shared, *batch[row][1:]) for row, shared in zip(*each, strict=True)]
            for batch, trees in zip(self.batches, self.trees, strict=True)
            for each in trees.passes(tokens)
        ]
        return tuple(max(passes, key=lambda shapes: sum(map(sum, shapes)))) if passes else _within(self.largest, tokens)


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
