import math
import signal
import threading

import numpy as np
import pytest
import tiny
import torch

from snugtune.data.example import Example
from snugtune.objectives import check_job
from snugtune.rollout.rewards import Grader, function_of
from snugtune.spec.errors import InputError, TrainingStopped
from snugtune.spec.job import Job

TRUNK = tiny.span(np.random.default_rng(0), 2, False)
ROWS = [Example(TRUNK, row=row, query=f"q{row}", columns={"answer": 10 * row, "a b": 1}) for row in (3, 8)]


def graded(function, responses=("yes", "no")):
    grader = Grader(function)
    try:
        for index, pair in enumerate(zip(ROWS, responses, strict=True)):
            grader.offer(index, *pair)
        return grader.scores(ROWS, responses)
    finally:
        grader.close()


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
    ],
)
def test_the_forms_of_a_reward_function(function, expected):
    assert graded(function) == expected


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, 1e300, None, "1", [1, 2], {}, 10**400], ids=type)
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
    ],
)
def test_a_function_that_fails_names_its_rows(function, message):
    with pytest.raises(TrainingStopped, match=message):
        graded(function)


def test_an_answer_is_scored_while_the_sampler_goes_on():
    scored = threading.Event()
    grader = Grader(lambda query, response: scored.set() or 7)
    grader.offer(0, ROWS[0], "yes")
    assert scored.wait(60)
    assert grader.scores(ROWS[:1], ["yes"]) == [7]
    grader.close()


def test_a_function_that_needs_the_main_thread_gets_it():
    def with_a_timeout(query, response):
        signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGTERM))
        return len(response)

    assert graded(with_a_timeout) == [3, 2]


def test_a_file_runs_once_and_may_import_its_neighbours(tmp_path):
    (tmp_path / "reward_neighbour.py").write_text("BONUS = 4")
    (tmp_path / "mine.py").write_text("from reward_neighbour import BONUS\ndef grade(q, r): return BONUS")
    function = function_of(f"{tmp_path}/mine.py:grade")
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
        ("nowhere", "neither file.py:function nor the folder"),
    ],
)
def test_a_reward_that_cannot_serve_is_refused_before_any_weights_load(reward, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "good.py").write_text("def grade(q, r): return 1")
    (tmp_path / "broken.py").write_text("\nunknown")
    with pytest.raises(InputError, match=message):
        check_job(Job(model="m", reward=reward).filled("ppo"))
