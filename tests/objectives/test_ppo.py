import copy

import numpy as np
import pytest
import rollouts
import stock
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

from snugtune.objectives.ppo import gae
from snugtune.spec.plan import Plan

NUMBERS = st.floats(-5, 5)


def plain_gae(rewards, values):
    """Equation 16 of Schulman et al., 2016, with gamma 1 and lambda 0.95."""
    values = [*values, 0.0]
    deltas = [reward + values[t + 1] - values[t] for t, reward in enumerate(rewards)]
    return [sum(0.95**lag * delta for lag, delta in enumerate(deltas[t:])) for t in range(len(deltas))]


@given(st.lists(st.tuples(NUMBERS, NUMBERS), min_size=1, max_size=40))
def test_gae_equals_the_papers_sum(steps):
    rewards, values = np.array(steps).T
    np.testing.assert_allclose(gae(rewards, values), plain_gae(rewards, values), atol=1e-9)


@pytest.mark.parametrize("tune", ["lora", "full"])
def test_a_later_step_on_a_rollout_equals_the_formulas_on_a_stock_model(tune, tiny_model, tmp_path):
    learner = rollouts.learner(tiny_model(), "ppo", Plan(tokens=30), tune=tune, beta=0.3)
    network, start = learner.network, AutoModelForCausalLM.from_pretrained(tiny_model())

    def outputs(folder):
        model, head = stock.twin(network, tmp_path / folder), copy.deepcopy(network.value_head)
        head.zero_grad()
        pairs = [next(rollouts.stock_outputs(model, example)) for example in examples]
        return model, head, [pair[0] for pair in pairs], [head(pair[1])[:, 0] for pair in pairs]

    rollouts.move(learner, 0.02)
    examples = learner.objective.prepare(rollouts.prompts((5, 17, 2, 8, 3)), learner.runner, 1)
    scores, advantages, gaps = np.array(rollouts.rewards(learner, examples))[:, 0], [], []
    with torch.no_grad():
        *_, old, old_values = outputs("old")
        for example, score, logprobs, values in zip(examples, scores - scores.mean(), old, old_values, strict=True):
            gaps.append(next(rollouts.stock_outputs(start, example))[0] - logprobs)
            rewards = (0.3 * gaps[-1]).tolist()
            advantages += plain_gae([*rewards[:-1], rewards[-1] + score], values.tolist())
    old, old_values, advantages, gap = torch.cat(old), torch.cat(old_values), torch.tensor(advantages), torch.cat(gaps)
    returns, advantages = advantages + old_values, (advantages - advantages.mean()) / advantages.std(correction=0)

    rollouts.move(learner, 0.02, seed=3)
    metrics, gradients = rollouts.gradient(learner, examples)
    model, head, logprobs, values = outputs("new")
    ratio, values = (torch.cat(logprobs) - old).exp(), torch.cat(values)
    policy = torch.max(-advantages * ratio, -advantages * ratio.clamp(0.8, 1.2)).mean()
    held = values.clamp(old_values - 0.2, old_values + 0.2)
    value = 0.5 * torch.max((values - returns) ** 2, (held - returns) ** 2).mean()
    (policy + 0.1 * value).backward()

    clipped = ((ratio > 1.2) & (advantages > 0)) | ((ratio < 0.8) & (advantages < 0))
    assert clipped.any() and (held != values).any()
    assert metrics["clip_fraction"] == pytest.approx(clipped.float().mean().item())
    assert [metrics["policy_loss"], metrics["value_loss"]] == pytest.approx([policy.item(), value.item()], rel=1e-3)
    assert learner.objective.figures["kl"] == pytest.approx((gap.exp() - gap - 1).mean().item(), rel=1e-3)
    heads = {f"value_head.{name}": weight.grad for name, weight in head.named_parameters()}
    tiny.assert_same(gradients, stock.gradients(model) | heads, 1e-3)


@pytest.fixture(scope="module")
def whole(tiny_model):
    learner = rollouts.learner(tiny_model("mistral"), "ppo")
    rollouts.move(learner, 0.02)
    return learner, tiny.gradient(learner, rollouts.prompts())


@settings(max_examples=6)
@given(tokens=st.integers(1, 50), recomputed=st.integers(0, 3), sequences=st.integers(1, 3))
def test_an_update_is_the_same_under_any_split(whole, tokens, recomputed, sequences):
    learner, (expected_metrics, expected) = whole
    learner.runner.follow(Plan(tokens, 4, recomputed, sequences=sequences))
    metrics, gradients = tiny.gradient(learner, rollouts.prompts())
    assert metrics == pytest.approx(expected_metrics, abs=1e-4)
    tiny.assert_same(gradients, expected)


def test_a_constant_reward_moves_nothing_and_is_reported(tiny_model):
    learner, said = rollouts.learner(tiny_model(), "ppo", reward=lambda query, response: 5, nudged=False), []
    learner.runner.tell = said.append
    assert [tiny.gradient(learner, rollouts.prompts())[0]["grad_norm"] for _ in range(2)] == [0, 0]
    assert len(said) == 1 and "never varied from 5" in said[0]
