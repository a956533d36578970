from itertools import pairwise

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

from snugtune.data.pack import pack
from snugtune.ops.attention import FLEX_BLOCK, Blocks, Flex, Forest
from snugtune.ops.device import Device

CPU = Device("cpu")
forests = st.tuples(
    st.lists(st.integers(2, 300), min_size=1, max_size=4),
    st.sampled_from(["sft", "dpo", "encoder"]),
    st.sampled_from([None, 5, 150]),
)


def forest_of(lengths, kind, window, multiple=1):
    packed = pack(tiny.rows(kind, lengths), multiple=multiple)
    return Forest(packed.positions, packed.ends, packed.trees, kind != "encoder", window)


def visible(forest):
    """Written out a path at a time, from the spans alone."""
    seen = torch.zeros(len(forest.ends), len(forest.ends), dtype=torch.bool)
    for tree in forest.trees:
        trunk = list(range(tree[0], tree[1]))
        for path in [trunk + list(range(a, b)) for a, b in pairwise(tree[1:])] or [trunk]:
            places = torch.from_numpy(forest.positions[path]) if len(set(forest.positions[path])) == 1 else None
            order = torch.arange(len(path))
            apart = order[:, None] - order
            near = (apart * (places is None)).abs() < (forest.window or 10**9)
            seen[np.ix_(path, path)] = near & (apart >= 0 if forest.causal else True)
    return seen


def plainly(q, k, v, seen, cap):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * 0.3
    scores = cap * torch.tanh(scores / cap) if cap else scores
    return (scores.masked_fill(~seen, -torch.inf).softmax(-1) @ v).transpose(1, 2)


def inputs(size, heads=4, **options):
    torch.manual_seed(0)
    return [torch.randn(1, count, size, 16, **options) for count in (heads, 2, 2)]


@given(forests, st.sampled_from([None, 0.7]))
def test_blocks_equal_the_formula_forward_and_backward(shape, cap):
    forest = forest_of(*shape)
    tensors = inputs(len(forest.ends), requires_grad=True)
    found = Blocks(forest, CPU, torch.float32, bool(cap))(*tensors, 0.3, cap, 0.0)
    expected = plainly(*tensors, visible(forest), cap)
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)
    weights = torch.randn_like(found)
    for ours, theirs in zip(*(torch.autograd.grad(x, tensors, weights) for x in (found, expected)), strict=True):
        torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


@given(forests)
def test_flex_visits_every_visible_block_and_skips_the_mask_only_where_all_is_visible(shape):
    forest = forest_of(*shape, FLEX_BLOCK)
    count = len(forest.ends) // FLEX_BLOCK
    tiles = visible(forest).view(count, FLEX_BLOCK, count, FLEX_BLOCK).transpose(1, 2).flatten(2)
    mask = Flex(forest, CPU).mask
    for row in range(count):
        partial = mask.kv_indices[0, 0, row, : mask.kv_num_blocks[0, 0, row]].tolist()
        full = mask.full_kv_indices[0, 0, row, : mask.full_kv_num_blocks[0, 0, row]].tolist()
        assert set(tiles[row].any(-1).nonzero().flatten().tolist()) <= {*partial, *full}
        assert tiles[row, full].all() and not set(partial) & set(full)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize(("kind", "window", "cap", "heads"), [("dpo", 40, 0.7, 4), ("encoder", 9, None, 6)])
def test_flex_equals_the_formula(kind, window, cap, heads):
    forest = forest_of([90, 33], kind, window, FLEX_BLOCK)
    tensors = inputs(len(forest.ends), heads)
    with torch.no_grad():
        found = Flex(forest, CPU)(*tensors, 0.3, cap, 0.0)
    torch.testing.assert_close(found, plainly(*tensors, visible(forest), cap), atol=1e-5, rtol=1e-4)
