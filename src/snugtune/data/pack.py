"""Examples laid end to end, with no padding, for one pass through the model."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from snugtune.data.cuts import joined
from snugtune.data.example import Example, Placed, Span

Indices = NDArray[np.int64]
_NONE = np.zeros(0, np.int64)


@dataclass(frozen=True)
class Pack:
    """A forest, laid out depth first. A span of tokens is seen by those that branch from it, which follow it.

    A tree is a row with its answers, or several rows behind the prefixes that they share.
    """

    examples: Sequence[Example]
    # One entry a token:
    tokens: Indices
    positions: Indices
    ends: Indices  # a token is seen by those from itself up to, but not including, this index
    trees: list[list[int]]  # for each tree, where its spans start and where the last one ends
    # One entry a trained token, sequence after sequence:
    readers: Indices  # the index whose output predicts it
    targets: Indices
    # One entry a sequence:
    trained: list[int]  # how many trained tokens it has
    firsts: Indices  # the index of its first token
    lasts: Indices  # and of its last, which a classifier reads
    # One entry an example:
    trunks: list[Indices]  # the indices of its trunk's tokens
    images: Sequence[Placed] = ()  # in order, at their indices in the pack

    def __len__(self) -> int:
        return len(self.tokens)

    def distinct_predictions(self) -> tuple[Indices, Indices, Indices | None]:
        """The readers and targets, without the repeats of rows that train on a prefix that they share.

        Then comes each trained token's place among them, or None if there were no repeats.
        """
        _, kept, back = np.unique(self.targets * len(self) + self.readers, return_index=True, return_inverse=True)
        if len(kept) == len(back):
            return self.readers, self.targets, None
        return self.readers[kept], self.targets[kept], back

    def token_types(self) -> Indices | None:
        """1 within the second text of a pair to classify, and 0 elsewhere. None if it holds no such pair."""
        if not any(example.second for example in self.examples):
            return None
        types = np.zeros(len(self), np.int64)
        for example, tree in zip(self.examples, self.trees, strict=True):
            types[tree[0] + example.second : tree[-1]] = example.second > 0
        return types


def pack(examples: Sequence[Example], shared: Sequence[int] = (), *, share: bool = True) -> Pack:
    """`shared` is how many tokens of each example's trunk are those of the one before it; see `prefixes`.

    With `share` off, every sequence gets its own copy of its trunk.
    """
    layout, trunks = _Layout(), list[Indices]()
    for example, count in zip(examples, shared or [0] * len(examples), strict=True):
        if share or not example.branches:
            trunks.append(layout.add(example.trunk, example.branches, trunks[-1][:count] if count else _NONE))
        else:
            copies = [layout.add(joined(example.trunk, branch), (), _NONE) for branch in example.branches]
            trunks.append(copies[0][: len(example.trunk)])
    tokens, ends = np.concatenate(layout.tokens, dtype=np.int64), np.zeros(layout.size, np.int64)
    for places, end in layout.seen_until:
        ends[places] = end
    trained = [np.flatnonzero(mask) for _, mask in layout.sequences]
    paths = [path for path, _ in layout.sequences]
    return Pack(
        examples,
        tokens,
        np.concatenate(layout.positions),
        ends,
        [sorted(bounds) for bounds in layout.trees],
        np.concatenate([path[at - 1] for path, at in zip(paths, trained, strict=True)]),
        tokens[np.concatenate([path[at] for path, at in zip(paths, trained, strict=True)])],
        [len(at) for at in trained],
        np.array([path[0] for path in paths]),
        np.array([path[-1] for path in paths]),
        trunks,
        layout.images,
    )


class _Layout:
    """A pack as it grows."""

    def __init__(self) -> None:
        self.size = 0
        self.tokens: list[NDArray[np.int32]] = []
        self.positions: list[Indices] = []
        self.images: list[Placed] = []
        self.trees: list[set[int]] = []
        self.seen_until: list[tuple[Indices, int]] = []  # Where a token comes twice, the later end holds.
        self.sequences: list[tuple[Indices, NDArray[np.bool_]]] = []  # each one's indices, and which are trained

    def add(self, trunk: Span, branches: Sequence[Span], shared: Indices) -> Indices:
        """`shared` are the indices of the trunk's first tokens, which are there already. Returns those of them all."""
        if len(shared):
            self.trees[-1].add(int(shared[-1]) + 1)
        else:
            self.trees.append({self.size})
        self.images += [each.moved(self.size - len(shared)) for each in trunk.images if each.start >= len(shared)]
        path = np.concatenate([shared, self._append(trunk.tokens[len(shared) :], len(shared))])
        for branch in branches:
            self.images += [each.moved(self.size) for each in branch.images]
            own = self._append(branch.tokens, len(trunk))
            self.seen_until.append((own, self.size))
            # Of its trunk, a branch needs only the first token and the one that predicts its own first.
            self.sequences.append((np.append(path[[0, -1]], own), np.append([False, False], branch.trained)))
        if not branches:
            self.sequences.append((path, trunk.trained))
        self.seen_until.append((path, self.size))
        return path

    def _append(self, tokens: NDArray[np.int32], position: int) -> Indices:
        self.tokens.append(tokens)
        self.positions.append(np.arange(position, position + len(tokens)))
        self.size += len(tokens)
        self.trees[-1].add(self.size)
        return np.arange(self.size - len(tokens), self.size)


def split(sizes: Sequence[int], limit: int) -> list[list[int]]:
    """Deal the indices of `sizes` into few passes of at most `limit` tokens, largest first."""
    passes: list[list[int]] = []
    room = np.full(len(sizes), limit)
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        fitting = np.flatnonzero(room[: len(passes)] >= sizes[index])
        chosen = int(fitting[0]) if len(fitting) else len(passes)
        if chosen == len(passes):
            passes.append([])
        passes[chosen].append(index)
        room[chosen] -= sizes[index]
    return passes
