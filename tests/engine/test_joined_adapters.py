"""An update's passes share one joined copy of the adapters, and no pass ever reads a copy of other weights."""

from collections import Counter

import pytest
import stock
import tiny
import torch

from snugtune.fused.linear import FusedAdapter
from snugtune.model.loading import restore
from snugtune.objectives.sft import Sft
from snugtune.spec.plan import Plan

PASSES, LENGTHS = Plan(tokens=40), (30, 31, 32)  # Each row takes a pass.


@pytest.fixture
def joins(monkeypatch):
    """How often each fused linear's adapters have been joined."""
    counts, join = Counter(), FusedAdapter.join
    monkeypatch.setattr(FusedAdapter, "join", lambda self, *rest: counts.update([self.linear]) or join(self, *rest))
    return counts


def step(learner, rows):
    learner.apply(tiny.gradient(learner, rows)[0]["grad_norm"], 0.02)


def test_a_kept_layer_joins_once_for_an_update_and_a_recomputed_one_keeps_nothing(tiny_model, joins):
    learner, rows = tiny.learner(tiny_model(), plan=Plan(tokens=40, recomputed=1)), tiny.rows("sft", LENGTHS)
    joins.clear()
    step(learner, rows)
    recomputed, kept = (layer.fused.mlp[0] for layer in learner.network.layers[:2])
    assert (joins[recomputed], joins[kept]) == (2 * len(rows), 1)


def test_updates_follow_a_step_a_restore_and_a_write_that_torch_does_not_see(tiny_model, tmp_path):
    learner, rows = tiny.learner(tiny_model(), plan=PASSES), tiny.rows("sft", LENGTHS)
    network, start = learner.network, stock.saved(learner.network, tmp_path / "start")
    first = tiny.gradient(learner, rows)[1]
    step(learner, rows)
    stock.assert_same_update(learner, rows, tmp_path / "stepped")
    for weight in network.trained().values():
        weight.detach().numpy()[:] *= 1.5
    stock.assert_same_update(learner, rows, tmp_path / "written")
    restore(network, start)  # as resuming does, and going back to the best checkpoint
    tiny.assert_same(tiny.gradient(learner, rows)[1], first)


def test_an_update_that_is_abandoned_leaves_no_copy_for_the_next(tiny_model, tmp_path, monkeypatch):
    learner, rows = tiny.learner(tiny_model(), plan=PASSES), tiny.rows("sft", LENGTHS)
    terms, calls = learner.objective.terms, []

    def failing_once(packed):
        calls.append(packed)
        if len(calls) == 2:
            raise torch.OutOfMemoryError("planted")
        return terms(packed)

    def loss():
        packed = learner.network.pack(rows[:1])
        return -learner.network.logprobs(packed)[0].mean().item()

    monkeypatch.setattr(learner.objective, "terms", failing_once)
    with pytest.raises(torch.OutOfMemoryError):
        learner.runner.backward(learner.objective, rows, 1.0, (0,))
    for weight in learner.network.trained().values():
        weight.data.mul_(2)
    assert loss() == pytest.approx(stock.sft_loss(stock.twin(learner.network, tmp_path / "a"), rows[:1]).item())
    calls.clear()
    stock.assert_same_update(learner, rows, tmp_path / "b")
    assert learner.runner.retries == 1


@pytest.mark.parametrize("reference_first", [False, True])
def test_a_copy_serves_neither_the_reference_nor_dropout_unless_it_was_joined_for_them(reference_first, tiny_model):
    network = tiny.learner(tiny_model(), lora_dropout=0.5).network
    packed = network.pack(tiny.rows("sft", LENGTHS))

    @torch.no_grad()
    def under(mode):
        network.set_dropout((1,) * (mode == "dropout"))
        network.adapters.enable(mode != "reference")
        return network.logprobs(packed)[0]

    modes = ["policy", "dropout", "reference"][:: -1 if reference_first else 1]
    alone = {mode: under(mode) for mode in modes}
    assert len({each.sum().item() for each in alone.values()}) == 3
    with network.weights_unchanged():
        assert all(torch.equal(under(mode), alone[mode]) for mode in modes * 2)


def test_a_users_objective_may_write_weights_between_its_passes(tiny_model):
    unchanged = []

    class Halving(Sft):
        def terms(self, packed):
            with torch.no_grad():
                before = self.network.logprobs(packed)[0]
                for weight in self.network.trained().values():
                    weight.mul_(0.5)
                unchanged.append(torch.equal(before, self.network.logprobs(packed)[0]))
            return super().terms(packed)

    tiny.gradient(tiny.learner(tiny_model(), plan=PASSES, objective=Halving), tiny.rows("sft", LENGTHS))
    assert unchanged == [False] * len(LENGTHS)
