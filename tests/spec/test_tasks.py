import ast
from pathlib import Path
from typing import get_args

import pytest

import snugtune
from snugtune.objectives import OBJECTIVES
from snugtune.spec.tasks import TASKS, TaskName

SOURCE = Path(snugtune.__file__).parent
# "reward" also names a Job's field and a metric, so alone it counts only beside the word "task".
NAMES = {*TASKS, *(name.upper() for name in TASKS)}


def named(*nodes):
    parts = [part for node in nodes for part in getattr(node, "elts", [node])]
    parts = [part.value if isinstance(part, ast.Attribute) and part.attr == "name" else part for part in parts]
    return {part.value if isinstance(part, ast.Constant) else getattr(part, "id", None) for part in parts} & NAMES


def branches(text):
    """The lines that compare something with a task's name, or hold a table of several tasks."""
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Compare):
            found = named(node.left, *node.comparators)
            if found - {"reward"} or (found and "task" in ast.unparse(node)):
                yield node.lineno
        elif isinstance(node, ast.MatchValue) and named(node.value):
            yield node.lineno
        elif isinstance(node, ast.Dict | ast.Tuple | ast.List | ast.Set):
            yield from [node.lineno] * (len(named(*getattr(node, "keys", [node]))) > 1)


def test_nothing_branches_on_the_name_of_a_task():
    files = [path for path in SOURCE.rglob("*.py") if "doctor" not in path.relative_to(SOURCE).parts]
    files.remove(SOURCE / "spec" / "tasks.py")
    assert len(files) > 100
    assert [f"{path}:{line}" for path in files for line in branches(path.read_text())] == []


@pytest.mark.parametrize(
    "text",
    ['job.task == "reward"', 'kind in ("sft",)', "task is DPO", "x != PPO.name", '{"ppo": 4, "grpo": 1}[task]'],
)
def test_the_scan_finds_a_branch(text):
    assert list(branches(text))


def test_each_task_can_be_named_and_has_an_objective():
    assert list(get_args(TaskName)) == list(TASKS) == list(OBJECTIVES)
