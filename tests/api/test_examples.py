"""The example jobs, on a small model of the same family."""

from pathlib import Path

import pytest

import snugtune

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(
    ("name", "family", "task"),
    [
        ("user-b-dpo", "gemma2", "dpo"),
        ("user-c-classify", "gemma", "classify"),
        ("user-d-falcon", "falcon", "sft"),
        ("user-e-full", "mistral", "sft"),
    ],
)
def test_it_learns(name, family, task, tiny_model, tmp_path):
    small = {"max_steps": 4, "warmup": 0, "learning_rate": 2e-3, "report_to": ()}
    run = snugtune.train(EXAMPLES / f"{name}.yaml", model=tiny_model(family), out=tmp_path, **small)
    losses = [line["loss"] for line in run.metrics if "loss" in line]
    assert snugtune.Job.read(tmp_path / "job.yaml").task == task
    assert losses[-1] < losses[0]
