import pytest

from snugtune import InputError
from snugtune.objectives.metrics import Metric
from snugtune.report.scores import cautions, interval


@pytest.mark.parametrize(
    ("metric", "answer", "expected", "score"),
    [
        ("exact", " Paris\n", "Paris", 1),
        ("exact", "paris", "Paris", 0),
        ("exact", "<think>Lyon?</think>\n\nParis", "<think>The capital.</think>Paris", 1),
        ("contains", "It is\n PARIS, France.", "is Paris", 1),
        ("contains", "Parisian", "Paris", 0),
        ("contains", "So 42.", "42", 1),
        ("contains", "首都是北京。", "北京", 1),
        *(("contains", answer, "42", 0) for answer in ("420", "42.5", "1.42", "1,42", "-42", "<think>42</think>7")),
        ("json", '```json\n{"b": [1.0, null], "a": "é"}\n```', '{"a":"\\u00e9","b":[1,null]}', 1),
        ("json", '{"a": true}', '{"a": 1}', 0),
        ("json", '{"a": "1"}', '{"a": 1}', 0),
        ("json", '{"id": 12345678901234567891}', '{"id": 12345678901234567890}', 0),
        ("json", '{"a": 1} and more', '{"a": 1}', 0),
        ("json", "[" * 100_000, "[]", 0),
    ],
    ids=lambda value: str(value)[:20],
)
def test_the_built_in_metrics(metric, answer, expected, score):
    assert Metric(metric)(answer, expected, "a prompt") == score


def test_a_function_gets_the_prompt_only_if_it_asks():
    assert Metric(lambda answer, expected: len(answer) - len(expected))("abc", "a", "?") == 2
    assert Metric(lambda answer, expected, prompt: len(prompt))("abc", "a", "four") == 4
    assert Metric(lambda expected, answer: expected in answer)("It is Paris.", "Paris", "?") == 1


@pytest.mark.parametrize(
    ("function", "said"),
    [
        (lambda answer: 1, "cannot take an answer and the expected one"),
        (lambda query, response: 1, "takes the prompt first"),
        (lambda answer, expected: None, "returned None"),
        (lambda answer, expected: "1", "returned '1'"),
        (lambda answer, expected: float("nan"), "returned nan"),
        (lambda answer, expected: 1 / 0, "raised ZeroDivisionError"),
    ],
)
def test_a_function_that_cannot_score_is_named(function, said):
    with pytest.raises(InputError, match=said):
        Metric(function)("a", "b", "c")


def test_wilsons_interval_has_the_published_ends():
    """Newcombe (1998), table II: 81 of 263, and 0 of 20."""
    assert interval(81 / 263, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert interval(0, 20) == pytest.approx((0, 0.1611), abs=1e-4)


def test_figures_from_few_rows_come_with_a_caution_and_those_from_many_do_not():
    classes = {"a": {"rows": 15}, "b": {"rows": 3}, "c": {"rows": 0}}
    said = " ".join(cautions({"accuracy": 1.0, "majority_accuracy": 15 / 18, "per_class": classes}, 18))
    assert "83.3% accurate" in said and "from 82% to 100%" in said and 'label "c"' in said and 'judge "b"' in said
    assert not cautions({"accuracy": 0.9, "per_class": {"a": {"rows": 500}}}, 500)
