"""Any two Plans give the same update, and running out of memory changes nothing that is learned."""

import random
from dataclasses import replace

import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from plans import PLAINEST, RunsOut, two_updates

from snugtune.spec.errors import DoesNotFit
from snugtune.spec.plan import Plan

RUNGS = {
    "small passes": Plan(tokens=40, chunk=7),
    "some recomputed": Plan(recomputed=2),
    "inputs on the host": Plan(recomputed=3, offloaded=2),
    "tiles": Plan(tile=16),
    "streamed": Plan(recomputed=3, streamed=2),
    "state on the host": Plan(tokens=40, host_gradients=True, host_optimizer=True),
    "all at once": Plan(40, 7, 3, 3, 3, 16, host_gradients=True, host_optimizer=True),
}
JOBS = {
    "lora": {},
    "nf4": {"quantize": "nf4"},
    "full": {"tune": "full"},
    "8-bit": {"tune": "full", "optimizer": "adamw_8bit"},
    "dpo": {"task": "dpo"},
    "classify": {"task": "classify", "tune": "full"},
}


@pytest.mark.parametrize("job", JOBS)
def test_every_rung_gives_the_update_of_the_plainest_plan(job, tiny_model):
    fields = JOBS[job] | {"max_grad_norm": 0.05}
    expected = two_updates(tiny.learner(tiny_model(), plan=PLAINEST, **fields))
    for plan in RUNGS.values():
        plan = replace(plan, host_embeddings="tune" not in fields)
        # A byte of 8-bit state may round the other way on a difference in the last digit.
        tiny.assert_same(
            two_updates(tiny.learner(tiny_model(), plan=plan, **fields)), expected, 0.02 if job == "8-bit" else 2e-3
        )


@pytest.fixture(scope="module")
def learners(tiny_model):
    return {task: tiny.learner(tiny_model("gemma2"), task) for task in ("sft", "dpo", "reward", "classify")}


@given(
    st.sampled_from(["sft", "dpo", "reward", "classify"]),
    st.lists(st.integers(2, 60), min_size=2, max_size=6),
    st.integers(1, 150),
    st.integers(1, 40),
    st.integers(0, 3),
)
def test_any_split_of_an_update_gives_the_same_gradient(learners, task, lengths, tokens, chunk, recomputed):
    learner, examples = learners[task], tiny.rows(task, lengths)
    learner.runner.follow(PLAINEST)
    whole, expected = tiny.gradient(learner, examples)
    learner.runner.follow(Plan(tokens, chunk, recomputed))
    parts, found = tiny.gradient(learner, examples)
    assert parts == pytest.approx(whole, rel=1e-4, abs=1e-5)
    tiny.assert_same(found, expected)


def test_recomputed_layers_draw_the_same_dropout(tiny_model):
    def gradients(plan, rate):
        return tiny.gradient(tiny.learner(tiny_model(), plan=plan, lora_dropout=rate), tiny.rows("sft"))[1]

    kept = gradients(Plan(), 0.5)
    tiny.assert_same(gradients(Plan(recomputed=3, offloaded=1, streamed=2), 0.5), kept)
    with pytest.raises(AssertionError):
        tiny.assert_same(gradients(Plan(), 0.0), kept, 0.1)


@pytest.mark.parametrize("job", ["lora", "full", "dpo", "classify"])
@pytest.mark.parametrize("seed", range(2))
def test_running_out_of_memory_anywhere_leaves_the_same_weights_and_evaluation(job, seed, tiny_model):
    def run(moments):
        learner, fault = tiny.learner(tiny_model(), plan=Plan(tokens=130), **JOBS[job]), RunsOut(moments)
        runner, ladder = learner.runner, iter(RUNGS.values())
        runner.smaller = lambda plan: replace(next(ladder), tokens=40, chunk=7)
        # Moving to a smaller Plan only frees memory on a card, and summing up holds none.
        runner.movers = [
            lambda plan: setattr(fault, "armed", False),
            *runner.movers,
            lambda plan: setattr(fault, "armed", True),
        ]
        with fault:
            moved = two_updates(learner)
            evaluation = runner.evaluate(learner.objective, [tiny.rows(learner.job.task, seed=9)])
        return moved, evaluation["loss"], runner.retries, fault.count

    expected, loss, _, count = run([])
    found, found_loss, retries, _ = run(random.Random(seed).sample(range(1, count), 5))
    assert retries == 5
    assert found_loss == pytest.approx(loss, rel=1e-4)
    tiny.assert_same(found, expected, 2e-3)


def test_the_last_rung_is_tried_thrice_and_then_explained(tiny_model):
    learner = tiny.learner(tiny_model())
    with pytest.raises(DoesNotFit, match="smallest plan"), RunsOut(range(10**4)):
        learner.gradient(tiny.rows("sft"))
    assert learner.runner.retries == 3
