from dataclasses import replace

import numpy as np
import pytest
import rollouts
import stock
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

from snugtune.objectives.grpo import group_advantages
from snugtune.spec.plan import Plan


@given(st.lists(st.floats(-100, 100), min_size=2, max_size=9), st.floats(-1e6, 1e6))
def test_advantages_are_standard_scores_within_a_group(rewards, constant):
    varied, equal = group_advantages(np.array([rewards, [constant] * len(rewards)]))
    np.testing.assert_allclose(varied, (rewards - np.mean(rewards)) / (np.std(rewards, ddof=1) + 1e-4), atol=1e-8)
    assert not equal.any()


def later_step(learner, model, folder):
    """A rollout, with what a stock model makes of it; and then the weights moved, as if by a first step on it."""
    rollouts.move(learner, 0.02)
    examples = learner.objective.prepare(rollouts.prompts(), learner.runner, 1)
    start = AutoModelForCausalLM.from_pretrained(model, attn_implementation="eager")
    with torch.no_grad():
        old, reference = (
            [logprobs for example in examples for logprobs, _ in rollouts.stock_outputs(each, example)]
            for each in (stock.twin(learner.network, folder / "old"), start)
        )
    rollouts.move(learner, 0.02, seed=3)
    rewards = torch.tensor(rollouts.rewards(learner, examples))
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
    return examples, old, reference, advantages.flatten()


@pytest.mark.parametrize(("family", "tune"), [("gemma2", "lora"), ("llama", "full"), ("olmo_hybrid", "lora")])
def test_the_loss_equals_the_papers_on_a_stock_model(family, tune, tiny_model, tmp_path):
    learner = rollouts.learner(tiny_model(family), "grpo", Plan(tokens=30), tune=tune, beta=0.5, ppo_epochs=2)
    examples, *earlier = later_step(learner, tiny_model(family), tmp_path)
    metrics, gradients = rollouts.gradient(learner, examples)

    model, terms = stock.twin(learner.network, tmp_path / "new"), []
    answers = [logprobs for example in examples for logprobs, _ in rollouts.stock_outputs(model, example)]
    for logprobs, old, reference, advantage in zip(answers, *earlier, strict=True):
        ratio, away = (logprobs - old).exp(), (reference - logprobs).exp()
        kl = ratio * (away - away.log() - 1)
        terms.append(torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage) - 0.5 * kl)
    loss = -torch.cat(terms).mean()
    loss.backward()
    assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-3) and metrics["clip_fraction"] > 0
    tiny.assert_same(gradients, stock.gradients(model), 1e-3)


@pytest.mark.parametrize("beta", [0.0, 0.5])
def test_the_loss_equals_trls(beta, tiny_model, tmp_path):
    trl = pytest.importorskip("trl")
    from datasets import Dataset

    learner = rollouts.learner(tiny_model(), "grpo", beta=beta, ppo_epochs=2)
    examples, old, reference, advantages = later_step(learner, tiny_model(), tmp_path)
    metrics, gradients = rollouts.gradient(learner, examples)

    model = stock.twin(learner.network, tmp_path / "new")
    options = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}
    config = trl.GRPOConfig(str(tmp_path), beta=beta, temperature=0.9, **options)
    rows = Dataset.from_dict({"prompt": ["unused"]})
    trainer = trl.GRPOTrainer(model, lambda **_: [], config, rows, processing_class=tiny.tokenizer())
    trainer.current_gradient_accumulation_steps = 1
    inputs = {
        "advantages": advantages,
        "old_per_token_logps": pad_sequence(old, True),
        "ref_per_token_logps": pad_sequence(reference, True),
        "num_items_in_batch": torch.tensor(sum(map(len, old))),
    }
    spans = [(example.trunk, branch) for example in examples for branch in example.branches]
    for name, side, column in zip(("prompt", "completion"), ("left", "right"), zip(*spans, strict=True), strict=True):
        ids = pad_sequence([torch.from_numpy(span.tokens).long() for span in column], True, -1, side)
        inputs |= {f"{name}_ids": ids.clamp(min=0), f"{name}_mask": (ids >= 0).long()}
    loss = trainer.compute_loss(model, inputs)
    loss.backward()
    assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-3)
    tiny.assert_same(gradients, {n: g for n, g in stock.gradients(model).items() if n in gradients}, 1e-3)


@pytest.fixture(scope="module")
def whole(tiny_model):
    learner = rollouts.learner(tiny_model("mistral"), "grpo", beta=0.1)
    return learner, tiny.gradient(learner, rollouts.prompts())


@settings(max_examples=6)
@given(tokens=st.integers(1, 70), recomputed=st.integers(0, 3), sequences=st.integers(1, 12))
def test_an_update_is_the_same_under_any_split(whole, tokens, recomputed, sequences):
    learner, (expected_metrics, expected) = whole
    learner.runner.follow(Plan(tokens, 8, recomputed, sequences=sequences))
    metrics, gradients = tiny.gradient(learner, rollouts.prompts())
    assert metrics == pytest.approx(expected_metrics, abs=1e-4)
    tiny.assert_same(gradients, expected)


@pytest.mark.parametrize("learning", [False, True])
def test_a_step_down_cuts_groups_into_smaller_trees(whole, learning, tiny_model):
    learner = rollouts.learner(tiny_model("mistral"), "grpo", beta=0.1)
    learner.runner.smaller = lambda plan: replace(plan, tokens=28)

    def watch(layer, hidden, leaving):
        if hidden.shape[1] > 28 and torch.is_grad_enabled() == learning:
            raise torch.OutOfMemoryError("CUDA out of memory")

    learner.network.layers.observe(watch)
    tiny.assert_same(tiny.gradient(learner, rollouts.prompts())[1], whole[1][1])
    assert learner.runner.retries == 1


def test_a_prompt_is_packed_once_and_groups_of_equal_rewards_not_at_all(tiny_model):
    learner = rollouts.learner(tiny_model(), "grpo", reward=lambda query, response: len(query) * len(response))
    examples, sizes = learner.objective.prepare(rollouts.prompts(), learner.runner, 1), set()
    learner.network.layers.observe(lambda layer, hidden, leaving: sizes.add(hidden.shape[1]))
    _, gradients = rollouts.gradient(learner, examples)
    assert sizes == {len(examples[1]) + len(examples[2])}
    learner.objective.pieces = lambda examples: examples
    tiny.assert_same(gradients, rollouts.gradient(learner, examples)[1])


def test_a_reward_that_ignores_the_answer_is_reported(tiny_model):
    learner, said = rollouts.learner(tiny_model(), "grpo", reward=lambda query, response: len(query)), []
    learner.runner.tell = said.append
    assert tiny.gradient(learner, rollouts.prompts())[0]["grad_norm"] == 0
    assert len(said) == 1 and "never varied between answers to the same prompt" in said[0]
