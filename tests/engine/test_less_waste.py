"""Work that is left out changes nothing: shared prefixes, unread tokens in the last layer, and the first's gradient."""

from dataclasses import replace

import numpy as np
import pytest
import stock
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from snugtune.data.cuts import joined
from snugtune.data.example import Example
from snugtune.data.lengths import shape_of
from snugtune.data.pack import pack
from snugtune.data.prefixes import Prefixes
from snugtune.planner.workload import Workload
from snugtune.spec.plan import Plan


def behind_prefixes(task, trained=False):
    """Two system prompts. Behind the first are two documents; one row has neither, and one comes twice."""
    rng = np.random.default_rng(2)
    first, second, one, other = (tiny.span(rng, length, trained) for length in (24, 30, 40, 25))
    first.trained[0] = second.trained[0] = False
    openings = [(first, one), (second,), (first, other), (), (first, one), (first, other), (second,), (first,)]
    rows = tiny.rows(task, (12, 9, 5, 20, 18, 7, 11, 6))
    rows = [replace(row, trunk=joined(*opening, row.trunk)) for row, opening in zip(rows, openings, strict=True)]
    return [*rows, rows[0]]


def flops(learner, rows):
    in_place = {torch.ops.aten.addmm_: lambda _, a, b, **__: 2 * a[0] * a[1] * b[1]}
    onednn = {torch.ops.mkldnn._linear_pointwise: lambda x, weight, *_, **__: 2 * x[0] * x[1] * weight[0]}
    with FlopCounterMode(display=False, custom_mapping=in_place | onednn) as counter:
        tiny.gradient(learner, rows)
    return counter.get_total_flops()


def distinct_tokens(rows):
    """The nodes of the rows' trie."""
    return len({tuple(row.trunk.tokens[: end + 1]) for row in rows for end in range(len(row.trunk))})


@pytest.mark.parametrize("trained", [False, True])
@pytest.mark.parametrize("family", ["llama", "gemma4_text", "gpt_oss", "qwen3_5_text", "lfm2", "phi3", "falcon"])
def test_rows_behind_nested_prefixes_give_the_stock_models_update(family, trained, tiny_model, tmp_path):
    learner, rows = tiny.learner(tiny_model(family), plan=Plan(tokens=150, chunk=16)), behind_prefixes("sft", trained)
    assert sum(sum(each.shared) for each in learner.network.passes(rows)) > 180
    stock.assert_same_update(learner, rows, tmp_path)


@pytest.mark.parametrize("task", ["dpo", "reward", "classify", "orpo"])
def test_every_task_shares_prefixes_and_learns_what_it_does_row_by_row(task, tiny_model):
    rows = behind_prefixes("dpo" if task == "orpo" else task)
    learner = tiny.learner(tiny_model(), task, Plan(tokens=1))
    (metrics, expected), apart = tiny.gradient(learner, rows), flops(learner, rows)
    learner.runner.follow(Plan())
    found = tiny.gradient(learner, rows)
    assert found[0] == pytest.approx(metrics, rel=1e-4, abs=1e-5)
    tiny.assert_same(found[1], expected)
    assert flops(learner, rows) < 0.75 * apart


def test_a_pass_holds_each_prefix_once(tiny_model):
    network, rows = tiny.network(tiny_model()), behind_prefixes("sft")
    (only,) = network.passes(rows)
    packed = network.pack([rows[row] for row in only.rows], only.shared)
    assert len(packed) == distinct_tokens(rows) + 1  # The repeated row keeps a last token of its own.


@given(
    st.lists(st.lists(st.sampled_from([(1, 9), (2, 30), (3, 2)]), min_size=1, max_size=5), min_size=1, max_size=12),
    st.integers(1, 200),
    st.sampled_from(["flat", "nested"]),
)
def test_any_rows_are_dealt_within_the_limit_and_each_sees_exactly_its_own_tokens(words, limit, sharing):
    tokens = [np.concatenate([np.full(length, word, np.int32) for word, length in row]) for row in words]
    rows = [Example(replace(tiny.span(np.random.default_rng(0), len(row), False), tokens=row)) for row in tokens]
    shapes, prefixes = tuple(map(shape_of, rows)), Prefixes.of(rows)
    passes, sizes = prefixes.trees(shapes, sharing).passes(limit), []
    assert sorted(row for each in passes for row in each.rows) == list(range(len(rows)))
    for each in passes:
        packed = pack([rows[row] for row in each.rows], each.shared)
        sizes.append(len(packed))
        assert len(packed) <= limit or len(each.rows) == 1
        for row, last in zip(each.rows, packed.lasts, strict=True):
            seen = np.flatnonzero(packed.ends[: last + 1] > last)
            assert packed.tokens[seen].tolist() == tokens[row].tolist()
            assert packed.positions[seen].tolist() == list(range(len(seen)))
        for tree in packed.trees if sharing == "flat" else ():
            assert (packed.positions[tree[1:-1]] == tree[1] - tree[0]).all()
    largest = (max(shapes),)
    workload = Workload(largest, 1, len(rows), 1, batches=(shapes,), prefixes=(prefixes,), sharing=sharing)
    assert limit < sum(largest[0]) or sum(map(sum, workload.worst_pass(limit))) == max(sizes)


def test_a_share_of_the_rows_has_the_prefixes_that_it_would_have_alone():
    rows, chosen = behind_prefixes("sft"), [0, 2, 3, 6, 7]
    assert Prefixes.of(rows).among(chosen) == Prefixes.of([rows[row] for row in chosen])


def test_made_up_rows_never_share(tiny_model):
    learner = tiny.learner(tiny_model())
    assert not any(learner.network.passes([learner.objective.stand_in((50,))] * 4)[0].shared)


@pytest.mark.parametrize("plan", [Plan(), Plan(recomputed=3, offloaded=3, streamed=3, tile=8)])
@pytest.mark.parametrize(
    "fields", [{"tune": "full"}, {"lora_targets": ["q_proj", "v_proj"]}, {"lora_targets": ["down_proj"]}]
)
@pytest.mark.parametrize("family", ["qwen3", "gemma4_text", "qwen3_5_text"])
def test_short_answers_give_the_stock_models_update(family, fields, plan, tiny_model, tmp_path):
    rng = np.random.default_rng(0)
    rows = [Example(tiny.span(rng, length, np.arange(length) >= length - 3)) for length in (130, 9, 40)]
    stock.assert_same_update(tiny.learner(tiny_model(family), plan=plan, **fields), rows, tmp_path)


@pytest.mark.parametrize("read", [10, 200])
def test_one_layer_does_only_the_matmuls_that_its_gradient_needs(read, tiny_model):
    """Of 201 tokens, all need keys and values. Nothing goes back through q, k or v."""
    model = tiny_model(num_hidden_layers=1, hidden_size=256, intermediate_size=512)
    learner = tiny.learner(model, lora_rank=1)
    row = Example(tiny.span(np.random.default_rng(0), 201, np.arange(201) > 200 - read))
    queries, keys_and_values, rest = 256 * 256, 2 * 128 * 256, 256 * 256 + 3 * 512 * 256 + tiny.VOCABULARY * 256
    needed = 2 * (201 * keys_and_values + read * queries + 2 * read * rest)
    assert needed < flops(learner, [row]) < 1.06 * needed
