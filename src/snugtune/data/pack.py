"""Examples laid end to end, with no padding, for one pass through the model."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from snugtune.data.cuts import joined
from snugtune.data.example import Example, Placed, Span

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Pack:
    """A forest: each tree is a trunk followed by its branches, which see the trunk but not each other."""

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
    images: Sequence[Placed] = ()  # in order, at their indices in the pack

    def __len__(self) -> int:
        return len(self.tokens)

    def token_types(self) -> Indices | None:
        """1 within the second text of a pair to classify, and 0 elsewhere. None if it holds no such pair."""
        if not any(example.second for example in self.examples):
            return None
        types = np.zeros(len(self), np.int64)
        for example, tree in zip(self.examples, self.trees, strict=True):
            types[tree[0] + example.second : tree[-1]] = example.second > 0
        return types


def pack(examples: Sequence[Example], *, share: bool = True) -> Pack:
    """With `share` off, every sequence gets its own copy of its trunk."""
    forest = [tree for example in examples for tree in _trees(example, share)]
    size = sum(len(span) for tree in forest for span in tree)
    tokens, positions, ends = np.zeros((3, size), dtype=np.int64)
    trees, readers, targets, firsts, lasts = [], [], [], [], []
    root, images = 0, list[Placed]()
    for tree in forest:
        bounds = [root, *(root + np.cumsum([len(span) for span in tree])).tolist()]
        trunk = tree[0]
        for span, start, end in zip(tree, bounds, bounds[1:], strict=False):
            is_trunk = start == root
            tokens[start:end] = span.tokens
            images += [each.moved(start) for each in span.images]
            positions[start:end] = np.arange(len(span)) + (0 if is_trunk else len(trunk))
            ends[start:end] = bounds[-1] if is_trunk else end
            if is_trunk and len(tree) > 1:
                continue
            trained = start + np.flatnonzero(span.trained)
            targets.append(trained)
            readers.append(np.where(trained == start, root + len(trunk), trained) - 1)
            firsts.append(root)
            lasts.append(end - 1)
        trees.append(bounds)
        root = bounds[-1]
    return Pack(
        examples,
        tokens,
        positions,
        ends,
        trees,
        np.concatenate(readers),
        tokens[np.concatenate(targets)],
        [len(indices) for indices in targets],
        np.array(firsts),
        np.array(lasts),
        images,
    )


def _trees(example: Example, share: bool) -> list[tuple[Span, ...]]:
    trunk = example.trunk
    if share or not example.branches:
        return [(trunk, *example.branches)]
    return [(joined(trunk, branch),) for branch in example.branches]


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
