from itertools import pairwise

import numpy as np
import pytest
import simcard
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

from snugtune.data.example import Example
from snugtune.data.pack import pack
from snugtune.ops import choice, tiles, tilings
from snugtune.ops.attention import Blocks, Even, Forest, Masked, Ragged, additive, fused
from snugtune.ops.candidates import first_choices
from snugtune.ops.device import Cpu, Device
from snugtune.ops.tiles import Tiles
from snugtune.planner.tracer import Tracer
from snugtune.spec.abilities import amd, nvidia

CPU = Device("cpu")
CARDS = {"ada": nvidia(8, 9), "hopper": nvidia(9, 0), "rocm": amd("gfx942")}  # one for each set of tilings
TILINGS = [(card, name) for card, abilities in CARDS.items() for name in tilings.attention(abilities, 128)]
forests = st.tuples(
    st.lists(st.integers(2, 300), min_size=1, max_size=4),
    st.sampled_from(["sft", "dpo", "encoder"]),
    st.sampled_from([None, 5, 150]),
)


def forest_of(lengths, kind, window):
    packed = pack(tiny.rows(kind, lengths))
    return Forest(packed.positions, packed.ends, packed.trees, kind != "encoder", window)


def shared_prefix(trunk, branches, window=None):
    rng = np.random.default_rng(0)
    packed = pack([Example(tiny.span(rng, trunk, False), tuple(tiny.span(rng, n, True) for n in branches))])
    return Forest(packed.positions, packed.ends, packed.trees, True, window)


def tiled_for(card, name="triton", place="cpu"):
    return Device(place, CARDS[card], first_choices(CARDS[card], torch.float16).using("attention", name))


def nested(window=None):
    """Four rows behind a system prompt, two of which go on with the same document, and one row apart."""
    rng, lengths = np.random.default_rng(0), [260, 200, 90, 75, 140]
    rows = [Example(tiny.span(rng, length, False)) for length in lengths]
    packed = pack(rows, [0, 170, 40, 40, 0])
    return Forest(packed.positions, packed.ends, packed.trees, True, window)


def visible(forest):
    """Written out a path at a time, from the spans and their positions alone."""
    seen = torch.zeros(len(forest.ends), len(forest.ends), dtype=torch.bool)
    for tree in forest.trees:
        path = []
        for start, end in pairwise(tree):
            path = path[: forest.positions[start]] + list(range(start, end))
            order = torch.arange(len(path))
            apart = order[:, None] - order
            near = apart.abs() < (forest.window or 10**9)
            seen[np.ix_(path, path)] = near & (apart >= 0 if forest.causal else True)
    return seen


def plainly(q, k, v, seen, cap, sinks=None):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * 0.3
    scores = cap * torch.tanh(scores / cap) if cap else scores
    scores = scores.masked_fill(~seen, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[None, :, None, None].expand(*scores.shape[:3], 1)], -1)
    return (scores.softmax(-1)[..., : len(seen)] @ v).transpose(1, 2)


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


def assert_attends(attention, forest, device, dtype, heads, keys, size, cap=None, read=slice(None)):
    torch.manual_seed(0)
    counts = [heads, keys, keys]
    exact = torch.randn(1, len(forest.ends), sum(counts), size).to(dtype).float().requires_grad_()
    given = exact.detach().to(device.torch, dtype).requires_grad_()
    found = attention(*given.transpose(1, 2).split(counts, 1), 0.3, cap, 0.0)
    expected = plainly(*exact.transpose(1, 2).split(counts, 1), visible(forest), cap)
    assert found.isfinite().all()
    found, expected = found[:, read], expected[:, read]
    weights = torch.randn_like(expected)
    found.backward(weights.to(found))
    expected.backward(weights)
    pairs = [(found, expected), *zip(given.grad.split(counts, 2), exact.grad.split(counts, 2), strict=True)]
    for ours, theirs in pairs:
        assert tiny.distance(ours, theirs) < 4 * torch.finfo(dtype).eps


@pytest.mark.parametrize(
    ("lengths", "kind", "window", "cap", "heads", "keys", "size"),
    [
        ([300, 5, 70], "sft", None, None, 2, 1, 128),
        ([150, 33], "dpo", 140, 2.0, 2, 2, 256),
        ([256], "sft", 9, None, 3, 1, 96),
        ([270, 33], "encoder", None, None, 1, 1, 64),
        ([140, 3], "encoder", 20, None, 4, 2, 16),
    ],
)
@pytest.mark.parametrize("busy", [1, 10**6])
def test_tiles_equal_the_formula(lengths, kind, window, cap, heads, keys, size, busy, triton, monkeypatch):
    monkeypatch.setattr("snugtune.ops.tiles.BUSY", busy)
    forest = forest_of(lengths, kind, window)
    assert_attends(Tiles(forest, triton[0], size), forest, *triton, heads, keys, size, cap)


READ = {"all": slice(None), "answers": np.r_[240:260, 280:290, 370:375, 500:515], "one": np.array([289])}


def narrowed(forest, attention, read, device):
    wanted = np.zeros(len(forest.ends), bool)
    wanted[read] = True
    return choice.narrowed(attention, wanted, device, 64)


@pytest.mark.parametrize("read", READ)
@pytest.mark.parametrize(("window", "cap"), [(None, None), (50, 2.0)])
def test_blocks_serve_nested_prefixes_and_the_read_queries_alone(read, window, cap):
    forest = nested(window)
    attention = narrowed(forest, Blocks(forest, CPU, torch.bfloat16, bool(cap)), READ[read], CPU)
    assert (sum(attention.unread) > 300) == (read != "all")
    assert_attends(attention, forest, CPU, torch.bfloat16, 2, 1, 64, cap, READ[read])


@pytest.mark.parametrize("cap", [None, 2.0])
def test_blocks_keep_neither_copies_of_a_prefix_nor_large_masks(cap, monkeypatch):
    monkeypatch.setattr("snugtune.ops.attention.KEPT_MASKS", 10_000)
    forest = shared_prefix(400, [100] * 8)
    tensors = inputs(len(forest.ends), requires_grad=True)
    with Tracer() as tracer:
        attention = Blocks(forest, CPU, torch.float32, bool(cap))
        out = attention(*tensors, 0.3, cap, 0.0)
    assert tracer.live < 2.5 * out.nbytes  # The copies would take 3.3 times the output's bytes, and the masks 5.2.
    assert_attends(Blocks(forest, CPU, torch.bfloat16, bool(cap)), forest, CPU, torch.bfloat16, 2, 1, 16, cap)


@pytest.mark.parametrize("read", READ)
def test_tiles_serve_nested_prefixes_and_the_read_queries_alone(read, triton):
    forest, device = nested(), triton[0]
    whole = Tiles(forest, device, 64)
    attention = narrowed(forest, whole, READ[read], device)
    assert_attends(attention, forest, *triton, 2, 1, 64, None, READ[read])
    assert read != "one" or len(attention.table) < len(whole.table)


@pytest.mark.parametrize(("card", "name"), TILINGS)
@pytest.mark.parametrize(("size", "window", "cap"), [(64, None, None), (96, 200, None), (256, None, 2.0)])
def test_every_tiling_equals_the_formula(card, name, size, window, cap, triton):
    device, dtype = triton
    if device.torch.type == "cuda" and tilings.attention(device.abilities, size) != tilings.attention(
        CARDS[card], size
    ):
        pytest.skip("these tilings are for another card")
    forest = shared_prefix(130, [140, 21], window)
    attention = Tiles(forest, tiled_for(card, name, str(device.torch)), size)
    assert_attends(attention, forest, device, dtype, 1, 1, size, cap)


@pytest.mark.parametrize("name", ["triton", "triton-2", "triton-3", "plain"])
def test_heads_of_512_equal_the_formula(name, triton):
    (device, dtype), forest = triton, shared_prefix(70, [40, 21])
    device.kernels = device.kernels.using("attention", name)
    attention = choice.attention_over(forest, device, dtype, 512, False)
    assert isinstance(attention, Tiles) == (name != "plain" and 512 in tilings.head_sizes(device.abilities))
    assert_attends(attention, forest, device, dtype, 2, 1, 512)


@pytest.mark.parametrize("tiled", [True, False])
def test_sinks_equal_the_formula(tiled, triton):
    (device, dtype), forest = triton, shared_prefix(70, [90, 21], 30)
    attention = Tiles(forest, device, 16) if tiled else Blocks(forest, device, dtype, True)
    exact = [x.to(dtype).float().requires_grad_() for x in (*inputs(len(forest.ends)), 2 + torch.randn(4))]
    given = [x.detach().to(device.torch, dtype).requires_grad_() for x in exact]
    found = attention(*given[:3], 0.3, None, 0.0, given[3])
    expected = plainly(*exact[:3], visible(forest), None, exact[3])
    weights = torch.randn_like(expected)
    grads = torch.autograd.grad(found, given, weights.to(found)), torch.autograd.grad(expected, exact, weights)
    for ours, theirs in [(found, expected), *zip(*grads, strict=True)]:
        assert tiny.distance(ours, theirs) < 4 * torch.finfo(dtype).eps


def key_programs(attention, tokens):
    """Each program of `backward_keys` as (its block, the tiles that it visits), read as the kernel reads them."""
    table, own = attention.table.tolist(), attention.tiling.keys.rows
    lists = tiles._lists(tiles.KEYS, tokens, attention._numbers)
    for program in range(tiles._programs(tiles.KEYS, tokens, own)):
        runs = table[table[lists + 2 * program] : table[lists + 2 * program + 2]]
        yield table[2 * tokens + program], [n for run in zip(runs[::2], runs[1::2], strict=True) for n in range(*run)]


@pytest.mark.parametrize(("window", "busy"), [(None, 1), (30, 10**6)])
def test_a_prefix_whose_visits_are_shared_out_equals_the_formula(window, busy, triton, monkeypatch):
    monkeypatch.setattr("snugtune.ops.tiles.BUSY", busy)
    forest = shared_prefix(70, [37] * 17, window)
    attention = Tiles(forest, triton[0], 16)
    assert [block for block, _ in key_programs(attention, len(forest.ends))].count(0) > 1
    assert_attends(attention, forest, *triton, 4, 2, 16)


@pytest.mark.parametrize(("card", "name"), TILINGS)
def test_no_program_visits_much_more_than_twice_the_mean_under_a_shared_prefix(card, name):
    forest = shared_prefix(100, [128] * 64)
    attention, tokens = Tiles(forest, tiled_for(card, name), 128), len(forest.ends)
    programs = list(key_programs(attention, tokens))
    owners, visits = np.array([(block, len(visited)) for block, visited in programs if block >= 0]).T
    by_block = np.bincount(owners, visits)
    assert by_block.max() > 10 * by_block.mean()
    assert visits.max() < 2 * by_block.mean() + 1
    assert len(programs) <= 1.5 * len(by_block)  # each has rows for its partial sums


@given(forests, st.sampled_from(TILINGS))
def test_the_programs_of_a_block_of_keys_share_its_visits_with_none_lost_or_repeated(shape, tiling):
    forest = forest_of(*shape)
    attention, tokens = Tiles(forest, tiled_for(*tiling), 128), len(forest.ends)
    own, other, *_ = attention.tiling.keys
    some, _ = forest.relations(*([*range(0, tokens, side), tokens] for side in (other, own)))
    found = sorted([block, tile] for block, visited in key_programs(attention, tokens) for tile in visited)
    assert found == np.argwhere(some.T).tolist()
    assert len(attention.table) <= attention.longest_table(tokens) <= attention.longest_table(tokens + 1)


def test_packs_of_one_length_differ_only_in_their_tables(monkeypatch):
    """So a CUDA graph that was recorded for one serves the other."""
    launches = []

    def launch(name, grid, *arguments, **constants):
        launches[-1].append((name, grid, [getattr(each, "shape", each) for each in arguments], constants))

    monkeypatch.setattr(tiles, "launch", launch)
    for forest in (shared_prefix(24, [50] * 20), forest_of([1000, 24], "sft", None)):
        attention = Tiles(forest, tiled_for("ada"), 16)
        attention.table = attention.table.new_zeros(attention.longest_table(1024))
        launches.append([])
        attention(*inputs(1024, requires_grad=True), 0.3, None, 0.0).sum().backward()
    assert launches[0] == launches[1] and len(launches[0]) == 4


@given(forests, st.sampled_from([(128, 32), (32, 64)]))
def test_every_visible_tile_is_visited_and_the_mask_is_skipped_only_where_all_is_visible(shape, sides):
    forest = forest_of(*shape)
    bounds, seen = [[*range(0, len(forest.ends), side), len(forest.ends)] for side in sides], visible(forest)
    some, every = forest.relations(*bounds)
    for row, rows in enumerate(seen.split(sides[0])):
        for column, tile in enumerate(rows.split(sides[1], 1)):
            assert some[row, column] >= bool(tile.any()) and every[row, column] <= bool(tile.all())


@pytest.mark.parametrize("kind", ["sft", "encoder"])
def test_even_rows_equal_the_formula(kind, triton):
    forest = forest_of([512, 512], kind, None)
    assert forest_of([512, 511], kind, None).even_length() is forest_of([512], kind, 9).even_length() is None
    assert_attends(Even(forest.even_length(), forest.causal), forest, *triton, 4, 2, 64)


@pytest.mark.parametrize(("kind", "window"), [("sft", None), ("sft", 9), ("encoder", None), ("encoder", 20)])
def test_ragged_rows_equal_the_formula(kind, window, triton):
    forest = forest_of([140, 5, 33], kind, window)
    assert_attends(Ragged(forest, triton[0]), forest, *triton, 4, 2, 64)


@pytest.mark.parametrize("window", [None, 9])
def test_one_masked_call_equals_the_formula(window, triton):
    forest = forest_of([40, 13], "dpo", window)
    assert_attends(Masked(forest, *triton), forest, *triton, 4, 2, 64)


def test_no_mask_is_copied_to_align_it(simulate):
    simulate("t4")
    forest, device = forest_of([101, 37], "dpo", None), tiny.card()
    assert_attends(Blocks(forest, device, torch.float16, False), forest, device, torch.float16, 4, 2, 64)
    assert simcard.counts["sdpa: efficient"] and not [name for name in simcard.counts if "copied" in name]
    q = torch.ones(1, 2, 7, 64, dtype=torch.float16, device=device.torch)
    torch.nn.functional.scaled_dot_product_attention(q, q, q, q[0, 0, :, :7].contiguous())
    assert [name for name in simcard.counts if "copied" in name]


@pytest.mark.parametrize("masked", [False, True])
def test_a_short_block_in_16_bits_has_the_formulas_gradients(masked):
    generator, seen = torch.Generator().manual_seed(0), torch.ones(20, 20, dtype=torch.bool).tril()
    q, k, v, grad = (torch.randn(1, 20, n, 16, generator=generator).bfloat16().transpose(1, 2) for n in (4, 2, 2, 4))
    inputs = [x.requires_grad_() for x in (q, k, v)]
    out = fused(q, k, v, additive(seen, q.dtype) if masked else None, not masked, 0.3, 0.0, Cpu())
    keys, values = (x.float().repeat_interleave(2, 1) for x in (k, v))
    exact = (0.3 * q.float() @ keys.mT).masked_fill(~seen, -torch.inf).softmax(-1) @ values
    found, expected = ([y, *torch.autograd.grad(y, inputs, grad.to(y.dtype))] for y in (out, exact))
    assert "Short" in out.grad_fn.name()
    assert all((a.float() - b).norm() < 0.01 * b.norm() for a, b in zip(found, expected, strict=True))
