import asyncio
import copy
import json
import math
import pickle
import random
import re
import signal
import threading
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

from snugtune.data.example import Example
from snugtune.objectives import check_job
from snugtune.objectives.grpo import group_advantages
from snugtune.ops.device import Device
from snugtune.rollout.completions import Completion
from snugtune.rollout.rewards import distinct, function_of
from snugtune.rollout.scoring import Rewards, weighted_sum
from snugtune.spec.errors import InputError, TrainingStopped
from snugtune.spec.job import Job
from snugtune.spec.plan import Plan
from snugtune.spec.schedule import Position

TRUNK = tiny.span(np.random.default_rng(0), 2, False)
ROWS = [Example(TRUNK, row=row, query=f"q{row}", columns={"answer": 10 * row, "a b": 1}) for row in (3, 8)]
CHATS = [replace(row, messages=[{"role": "user", "content": row.query}]) for row in ROWS]


def rewards_for(reward, **fields):
    return Rewards(Job(model="m", reward=reward, **fields), torch.float32, Device("cpu"), Plan())


def scored(rewards, rows=ROWS):
    answers = [Completion(row, text, list(text.encode())) for row, text in zip(rows, ("yes", "no"), strict=True)]
    rewards.open(rows, Position(done=3, updates=8))
    try:
        for index, answer in enumerate(answers):
            rewards.offer(index, answer)
        return rewards.score(answers, lambda work: work())
    finally:
        rewards.close()


def graded(function, rows=ROWS, **fields):
    scores = scored(rewards_for(function, **fields), rows).scores[:, 0]
    return [None if math.isnan(score) else score for score in scores]


async def slow_length(query, response):
    await asyncio.sleep(0)
    return len(response)


class Lengths:
    async def __call__(self, completions, scale=1, **kwargs):
        return [scale * len(text) for text in completions]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda q, r: len(q + r), [5, 4]),
        (lambda query, response, answer: answer, [30, 80]),
        (lambda query, answer: len(answer), [3, 2]),
        (lambda q, r, weight=2, **columns: weight * len(columns), [4, 4]),
        (lambda q, r: r == "yes", [1, 0]),
        (lambda q, r: torch.tensor([len(r)]), [3, 2]),
        (lambda queries, responses: np.array([len(q + r) for q, r in zip(queries, responses, strict=True)]), [5, 4]),
        (lambda responses, answer: answer, [30, 80]),
        (lambda completions, **others: [torch.tensor(len(p)) for p in others["prompts"]], [2, 2]),
        (lambda completion_ids, **others: map(len, completion_ids), [3, 2]),
        (lambda **others: [others["trainer_state"].global_step, others["trainer_state"].max_steps], [3, 8]),
        (lambda prompts, **others: [None, 1], [None, 1]),
        (lambda responses, **columns: [len(columns.keys() & {"trainer_state", "answer"})] * 2, [1, 1]),
        (
            lambda query, response, completion_ids, trainer_state: completion_ids[0] + trainer_state.global_step,
            [124, 113],
        ),
        (lambda q, r: None if r == "no" else 1, [1, None]),
        (slow_length, [3, 2]),
        (lambda q, r: slow_length(q, r), [3, 2]),
        (Lengths(), [3, 2]),
        (partial(Lengths(), scale=2), [6, 4]),
    ],
)
def test_the_forms_of_a_reward_function(function, expected):
    assert graded(function) == expected


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, 1e300, "1", [1, 2], {}, 10**400], ids=type)
@pytest.mark.parametrize("batched", [False, True])
def test_a_value_that_is_not_a_number_names_its_row(value, batched):
    function = (lambda queries, responses: [1, value]) if batched else (lambda q, r: value if r == "no" else 1)
    with pytest.raises(TrainingStopped, match=r"row 8: it returned .* for the answer 'no'"):
        graded(function)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda q, r: 1 / (r != "no"), r"row 8: it raised ZeroDivisionError.*test_rewards.py, line \d+.*'no'"),
        (lambda responses: responses[5], "rows 3, 8: it raised IndexError"),
        (lambda responses: [1], "rows 3, 8: it returned 1 values for 2 answers"),
        (lambda responses: None, "rows 3, 8: it returned None for 2 answers"),
        (lambda q, r, solution: 1, 'row 3: it takes "solution", which is not a column.*answer'),
        (partial(Lengths(), scale=None), r"Lengths, rows 3, 8: it raised TypeError.*test_rewards.py, line"),
        (lambda completions: [c[0]["content"] for c in completions], "For messages, give the prompts as chats"),
    ],
)
def test_a_function_that_fails_names_its_rows(function, message):
    with pytest.raises(TrainingStopped, match=message):
        graded(function)


def test_an_answer_is_scored_while_the_sampler_goes_on():
    called = threading.Event()
    rewards, answer = rewards_for(lambda query, response: called.set() or 7), Completion(ROWS[0], "yes", [1])
    rewards.open(ROWS, Position())
    rewards.offer(0, answer)
    assert called.wait(60)
    assert rewards.score([answer], lambda work: work()).scores == [[7]]
    rewards.close()


def test_a_function_that_needs_the_main_thread_gets_it():
    def with_a_timeout(query, response):
        signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGTERM))
        return len(response)

    assert graded(with_a_timeout) == [3, 2]


def test_a_file_runs_once_and_may_import_its_neighbours(tmp_path):
    (tmp_path / "reward_neighbour.py").write_text("BONUS = 4")
    (tmp_path / "mine.py").write_text("from reward_neighbour import BONUS\ndef grade(q, r): return BONUS")
    function = function_of(f"{tmp_path}/mine.py:grade")
    (tmp_path / "other.py").write_text("def grade(q, r): return 0")
    assert function is not function_of(f"{tmp_path}/other.py:grade")
    assert function is function_of(f"{tmp_path}/mine.py:grade")
    assert graded(function) == [4, 4]


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (None, "No reward was given"),
        (3, "cannot be a int"),
        (lambda response: 1, "cannot take a query and a response"),
        ("python:grade", r"Pass it again: snugtune.train\(..., reward=grade\)"),
        ("missing.py:grade", "There is no file"),
        ("good.py", "Name the reward function.*defines grade"),
        ("good.py:grader", 'Did you mean "grade"'),
        ("broken.py:grade", r"could not be imported: NameError.*broken.py, line 2"),
        (["good.py:grade", "good.py:grader"], 'Did you mean "grade"'),
        ("nowhere", "neither file.py:function nor the folder"),
    ],
)
def test_a_reward_that_cannot_serve_is_refused_before_any_weights_load(reward, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "good.py").write_text("def grade(q, r): return 1")
    (tmp_path / "broken.py").write_text("\nunknown")
    with pytest.raises(InputError, match=message):
        check_job(Job(model="m", reward=reward).filled("ppo"))


@pytest.mark.parametrize(
    ("task", "count", "weights", "message"),
    [
        ("grpo", 2, [1], "has 1 weight, but the job has 2 rewards"),
        ("ppo", 1, [1, 2], "has 2 weights, but the job has 1 reward"),
        ("sft", 0, [1], "has no reward"),
        ("grpo", 2, [0, 0], "cannot all be 0"),
    ],
)
def test_weights_must_match_the_rewards(task, count, weights, message):
    with pytest.raises(InputError, match=message):
        check_job(Job(model="m", reward=[slow_length] * count or None, reward_weights=weights).filled(task))


# Async functions


def test_async_functions_run_at_once_in_one_lasting_loop_even_under_a_running_one():
    barrier = asyncio.Barrier(4)  # It opens only when two answers and two batches all wait at it.

    async def one(query, response):
        await asyncio.wait_for(barrier.wait(), 60)
        return len(response)

    async def batch(completions, **kwargs):
        await asyncio.wait_for(barrier.wait(), 60)
        return [1, None]

    async def notebook_cell():
        return [scored(rewards_for([batch, one, batch])).scores for _ in range(2)]

    for scores in asyncio.run(notebook_cell()):
        np.testing.assert_array_equal(scores, [[1, 3, 1], [np.nan, 2, np.nan]])


def test_an_async_function_that_exits_stops_the_run_and_the_others_are_cancelled():
    cancelled = threading.Event()

    async def waits(completions):
        try:
            await asyncio.sleep(60)
        finally:
            cancelled.set()

    async def exits(query, response):
        while not rewards.graders[1].function._running:
            await asyncio.sleep(0)
        await asyncio.sleep(0.01)
        raise SystemExit(3)

    rewards = rewards_for([exits, waits])
    with pytest.raises(TrainingStopped, match=r"exits, row 3: it raised .*SystemExit"):
        scored(rewards)
    assert cancelled.wait(30) and graded(slow_length) == [3, 2]


# Functions that were written for strings


def forgiving(parse):
    def reward(completions):
        def score(text):
            try:
                return float(bool(parse(text)))
            except Exception:
                return 0.0

        return [score(text) for text in completions]

    return reward


FOR_STRINGS = [
    lambda completions: [len(c) for c in completions],
    lambda completions, **columns: ["y" in c for c in completions],
    lambda completions, answer: [c == str(right) for c, right in zip(completions, answer, strict=True)],
    lambda completions: json.dumps(completions) and ["y" in c for c in completions],
    lambda completions: [c != "no" for c in completions],
    lambda completions: [c.count("e") for c in completions],
    lambda completions: [c[:1] == "y" for c in completions],
    lambda completions: [c[-1] == "s" for c in completions],
    lambda completions: [sum(letter == "e" for letter in c) for c in completions],
    lambda completions: [len(f"Judge this: {c}") for c in completions],
    lambda completions: [len(c.split()) for c in completions],
    lambda completions: [bool(re.match("y", c)) for c in completions],
    lambda prompts, responses: [len(r) / len(p) for p, r in zip(prompts, responses, strict=True)],
    lambda responses, **others: [len(p) for p in others["prompts"]],
    forgiving(json.loads),
    forgiving(float),
    forgiving(partial(re.match, "y")),
    forgiving(lambda text: len("[" + text)),
    forgiving(lambda text: text.strip()),
]


@pytest.mark.parametrize("function", FOR_STRINGS)
def test_a_function_for_strings_is_stopped_on_chats_unless_the_run_is_of_format_1(function):
    with pytest.raises(TrainingStopped, match="rename those parameters to `queries` and `responses`"):
        graded(function, CHATS)
    assert graded(function, CHATS, run_format=1) == graded(function, ROWS)


def test_a_function_that_hides_every_sign_is_reported():
    (note,) = scored(rewards_for(lambda completions: [len(json.dumps(c)) for c in completions]), CHATS).notes
    assert "has read no message's field" in note and "`responses`" in note


def each(score):
    return lambda prompts, completions, **kwargs: [score(p, c) for p, c in zip(prompts, completions, strict=True)]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (each(lambda p, c: len(c[0]["content"])), [3, 2]),
        (each(lambda p, c: len(c if isinstance(c, str) else c[-1].get("content"))), [3, 2]),
        (each(lambda p, c: len(c[0]["content"] if type(c) is list else c)), [3, 2]),
        (each(lambda p, c: len(c[0]["content"] if type(c) is list else c.strip())), [3, 2]),
        (each(lambda p, c: len(c) + any("tool_calls" in message for message in c)), [1, 1]),
        (each(lambda p, c: len(c) + ("yes" in json.dumps(c))), [2, 1]),
        (each(lambda p, c: len(c) + len({**c[0]}["content"])), [4, 3]),
        (each(lambda p, c: len(c) + len(copy.deepcopy(c)[0]["content"])), [4, 3]),
        (each(lambda p, c: len(c) + len(pickle.loads(pickle.dumps(c))[0]["content"])), [4, 3]),
        (each(lambda p, c: len(c) + (p == [{"role": "user", "content": "q3"}])), [2, 1]),
        (each(lambda p, c: tiny.tokenizer().apply_chat_template(p + c, tokenize=False).count("yes")), [1, 0]),
        (each(lambda p, c: None if len(c) else 0), [None, None]),
        (each(lambda p, c: random.Random(0).randrange(1) if c else 5), [0, 0]),
        (lambda completions, **kwargs: [len(ids) for ids in kwargs["completion_ids"]], [3, 2]),
        (lambda completions, completion_ids: [len(c) for c in completions], [1, 1]),
        (lambda queries, responses: [len(q + r) for q, r in zip(queries, responses, strict=True)], [5, 4]),
    ],
)
def test_a_function_for_messages_is_not_stopped(function, expected):
    assert graded(function, CHATS) == expected


def test_a_function_is_called_once_and_cannot_change_what_another_gets():
    seen = []

    def meddles(prompts, completions):
        seen.append(copy.deepcopy((prompts, completions)))
        prompts[0][0]["content"] = completions[0].pop()["content"]
        return [0, 0]

    rewards = rewards_for([meddles, meddles])
    assert not scored(rewards, CHATS).notes and not scored(rewards, CHATS).notes
    chats = [[{"role": "user", "content": query}] for query in ("q3", "q8")]
    assert seen == [(chats, [[{"role": "assistant", "content": text}] for text in ("yes", "no")])] * 4


def test_format_1_passes_what_it_always_did():
    seen = {}
    graded(lambda completions, **others: seen.update(others, completions=completions) or [0, 0], CHATS, run_format=1)
    strings = {"queries": ["q3", "q8"], "responses": ["yes", "no"]}
    trls = {"prompts": ["q3", "q8"], "completions": ["yes", "no"]}
    assert seen == {"answer": [30, 80], "a b": [1, 1]} | strings | trls
    with pytest.raises(TrainingStopped, match="row 8: it returned None"):
        graded(lambda completions: [1, None], run_format=1)


# None, and several rewards


def test_a_forgotten_return_stops_the_run_and_a_stated_none_does_not():
    def forgets(query, response):  # noqa: RET503
        if response == "yes":
            return 1

    def skips(query, response):  # noqa: RET503
        if response == "no":
            return None
        if response == "yes":
            return 1

    with pytest.raises(TrainingStopped, match="forgets, row 8: it ended without returning a reward"):
        graded(forgets)
    assert graded(skips) == [1, None]


def test_a_column_that_only_other_rows_have_is_none():
    rewards = rewards_for([lambda completions, gold: gold, lambda query, response, gold: gold])
    rewards.note_columns([replace(ROWS[0], columns={"gold": 1})])
    assert np.isnan(scored(rewards).scores).all()


@given(st.lists(st.tuples(*[st.none() | st.integers(-5, 5)] * 3), min_size=2, max_size=6), st.integers(0, 6))
def test_an_answer_that_no_weighted_reward_scores_changes_nothing_for_the_others(scores, place):
    def advantages(scores):
        return group_advantages(weighted_sum(np.array(scores, float), (2, -0.5, 0))[None])[0].tolist()

    expected, place = advantages(scores), min(place, len(scores))
    found = advantages([*scores[:place], (None, None, 4), *scores[place:]])
    assert found.pop(place) == 0 and found == expected


@given(st.lists(st.sampled_from(["a", "a_2", "a_3", "b"]), max_size=8))
def test_names_stay_apart(names):
    found = distinct(names)
    assert len(set(found)) == len(names) and all(found[names.index(name)] == name for name in names)
