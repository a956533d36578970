"""The same answers go through snugtune and through TRL's GRPOTrainer, with the same reward functions."""

import copy
from dataclasses import replace
from functools import partial
from importlib.util import find_spec

import numpy as np
import pytest
import rollouts
import tiny
from transformers import AddedToken, AutoModelForCausalLM

from snugtune.data.example import Example, Span
from snugtune.objectives import policy
from snugtune.rollout.sampler import Answer
from snugtune.spec.schedule import Position

trl = pytest.importorskip("trl")
END = "<|im_end|>"
ANSWERS = [
    f"<think>\nso so so so\n</think>\n\n\\boxed{{4}}{END}",
    "<think>cut short",
    f'<tool_call>\n{{"name": "add"}}\n</tool_call>{END}',
    f"<tool_call>{{broken</tool_call> <s>\\boxed{{5}}{END}",
]


def tokenizer_for(kind):
    tokenizer = tiny.tokenizer()
    tags = ("<think>", "</think>", "<tool_call>", "</tool_call>")
    tokenizer.add_tokens([AddedToken(tag, special=kind == "special tags") for tag in tags])
    if kind == "response template":
        tokenizer.response_template = trl.chat_template_utils.qwen3_template
    return tokenizer


def rewards(seen):
    from trl import rewards as shipped

    def spy(prompts, completions, completion_ids, solution, trainer_state, log_metric, **kwargs):
        seen.append(copy.deepcopy((prompts, completions, completion_ids, solution, trainer_state.global_step)))
        log_metric("calls", 1.5)
        return [None if gold == "" and index % 2 else index**2 for index, gold in enumerate(solution)]

    def where_solved(function, solution, **kwargs):
        scores = function(solution=solution, **kwargs)
        return [score if gold else None for score, gold in zip(scores, solution, strict=True)]

    async def later(completion_ids, solution, **kwargs):
        return [ids[-1] / 7 if gold else None for ids, gold in zip(completion_ids, solution, strict=True)]

    return [spy, later, partial(where_solved, shipped.get_repetition_penalty_reward(2))]


def through_both(functions, weights, rows, tokenizer, model, folder, monkeypatch):
    """Our figures and advantages, and TRL's."""
    from datasets import Dataset

    ids = [tokenizer(text).input_ids for text in ANSWERS]

    def sample(network, prompts, sampling, passes, *, on_answer, **options):
        for index, tokens in enumerate(ids * len(prompts)):
            ended = tokens[-1] == tokenizer.eos_token_id
            on_answer(index, Answer(np.array(tokens, np.int32), np.zeros(len(tokens), np.float32), ended, 0.0))

    def example(row):
        chat = row["prompt"] if isinstance(row["prompt"], list) else None
        text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False) if chat else "2 + 2"
        tokens = np.array(tokenizer(text).input_ids, np.int32)
        columns = {"solution": row["solution"]}
        return Example(Span(tokens, np.zeros(len(tokens), bool)), query="2 + 2", messages=chat, columns=columns)

    monkeypatch.setattr(policy, "sample", sample)
    learner = rollouts.learner(model, "grpo", reward=functions, reward_weights=weights)
    learner.network.use_tokenizer(tokenizer, (tokenizer.eos_token_id,))
    learner.objective.position = Position(done=5, updates=9)
    groups = learner.objective.prepare([example(row) for row in rows], learner.runner, 6)
    starts = np.cumsum([0, *map(len, ids[:-1])])
    advantages = np.concatenate([group.given["advantages"][starts] for group in groups])

    options = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}
    config = trl.GRPOConfig(str(folder), num_generations=4, reward_weights=weights, **options)
    stock = AutoModelForCausalLM.from_pretrained(model).train()
    trainer = trl.GRPOTrainer(stock, list(functions), config, Dataset.from_list(rows), processing_class=tokenizer)
    trainer.state.global_step = 5
    trainer._generate_single_turn = lambda *arguments: (ids * len(rows), None, None)
    theirs = trainer._generate_and_score_completions([dict(row) for row in rows for _ in ids])["advantages"]
    return learner.objective.figures, advantages, trainer._metrics["train"], theirs.numpy()


@pytest.mark.parametrize("kind", ["text", "chat", "special tags", "response template"])
def test_arguments_rewards_and_advantages_equal_trls(kind, tiny_model, tmp_path, monkeypatch):
    chat = [{"role": "system", "content": "Add."}, {"role": "user", "content": "2 + 2"}]
    rows = [{"prompt": "2 + 2" if kind == "text" else chat, "solution": gold} for gold in ("4", "")]
    seen = []
    ours, advantages, theirs, expected = through_both(
        rewards(seen), [0.5, -2.0, 3.0], rows, tokenizer_for(kind), tiny_model(), tmp_path, monkeypatch
    )
    assert len(seen) == 2 and seen[0] == seen[1]
    assert ("<think>" in str(seen[0][1])) == (kind in ("text", "chat"))
    assert ("reasoning_content" in str(seen[0][1])) == (kind == "response template")
    np.testing.assert_allclose(advantages, expected, atol=1e-5)
    assert np.flatnonzero(advantages == 0).tolist() == [5, 7] and ours["unscored_fraction"] == 2 / 8
    assert ours["reward"] == pytest.approx(theirs["reward"][0]) and ours["logged/calls"] == theirs["calls"][0]
    for name in ("spy", "later", "where_solved"):
        assert ours[f"rewards/{name}"] == pytest.approx(theirs[f"rewards/{name}/mean"][0])


def test_the_functions_that_trl_ships_run_unchanged(tiny_model, tmp_path, monkeypatch):
    from trl import rewards as shipped

    functions = [shipped.think_format_reward, shipped.get_repetition_penalty_reward(2)]
    functions.append(shipped.get_soft_overlong_punishment(24, 12))
    if find_spec("math_verify"):
        functions += [shipped.accuracy_reward, shipped.reasoning_accuracy_reward, shipped.get_cosine_scaled_reward(30)]
    rows = [{"prompt": [{"role": "user", "content": "2 + 2"}], "solution": gold} for gold in ("$4$", "")]
    ours, advantages, theirs, expected = through_both(
        functions, [1.0] * len(functions), rows, tokenizer_for("chat"), tiny_model(), tmp_path, monkeypatch
    )
    np.testing.assert_allclose(advantages, expected, atol=1e-5)
    for function in functions:
        assert ours[f"rewards/{function.__name__}"] == pytest.approx(theirs[f"rewards/{function.__name__}/mean"][0])
        assert ours[f"rewards/{function.__name__}"] != 0


@pytest.mark.parametrize("task", ["ppo", "grpo"])
def test_unscored_answers_teach_nothing(task, tiny_model):
    def grade(query, response):
        return rollouts.grade(query, response) if query != "skipped" else None

    learner, rows = rollouts.learner(tiny_model(), task, reward=grade, beta=0.0), rollouts.prompts()
    learner.objective.position = Position(updates=9)
    skipped = replace(rows[0], query="skipped")
    _, expected = tiny.gradient(learner, rows)
    _, found = tiny.gradient(learner, [*rows, skipped])
    # GRPO's mean is over every sampled token, as TRL's is, so only the direction is the same.
    scale = sum(g.norm() for g in expected.values()) / sum(g.norm() for g in found.values())
    tiny.assert_same({name: scale * gradient for name, gradient in found.items()}, expected)
    assert task == "grpo" or scale == pytest.approx(1, abs=1e-4)
    assert tiny.gradient(learner, [skipped])[0]["grad_norm"] == pytest.approx(0, abs=1e-6)
    assert "reward" not in learner.objective.figures and learner.objective.samples[-1]["reward"] is None
