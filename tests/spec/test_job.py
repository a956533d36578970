import math

import pytest
import yaml

from snugtune.spec.cards import card_named
from snugtune.spec.errors import InputError
from snugtune.spec.job import Job
from snugtune.spec.schedule import Schedule


def test_flags_override_the_file_and_inputs_are_found_beside_it(tmp_path):
    (tmp_path / "rows.csv").touch()
    (tmp_path / "job.yaml").write_text("model: a/b\ndata: rows.csv\nlearning-rate: 1e-4\nseed: 3\nmemory: 1.5GiB\n")
    job = Job.read(tmp_path / "job.yaml", seed="4", lora_targets="q_proj, v_proj")
    assert (job.model, job.data, job.learning_rate, job.seed) == ("a/b", str(tmp_path / "rows.csv"), 1e-4, 4)
    assert (job.memory, job.lora_targets) == (3 * 2**29, ("q_proj", "v_proj"))


@pytest.mark.parametrize("task", ["sft", "classify", "reward", "dpo", "ppo", "grpo"])
def test_a_filled_job_survives_job_yaml(task, tmp_path):
    job = Job.read(model="a/b", out=tmp_path, memory="2GiB", warmup=3, eval_every="epoch").filled(task)
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(job.record()))
    assert Job.read(tmp_path / "job.yaml") == job


@pytest.mark.parametrize(
    "text", ["- a list", "a: [", "model: a\nwarmup: 1.5", "model: a\nlearning_rate: .nan", "seed: 1", "[" * 5000]
)
def test_a_bad_job_file_is_an_input_error(text, tmp_path):
    (tmp_path / "job.yaml").write_text(text)
    with pytest.raises(InputError):
        Job.read(tmp_path / "job.yaml")


def test_the_schedule_reads_counts_shares_and_epochs():
    schedule = Schedule(
        Job.read(model="m", batch_size=8, epochs=2.5, warmup=0.2, learning_rate=1, schedule="cosine"), 25
    )
    assert (schedule.updates, schedule.interval("epoch"), schedule.interval(0.25), schedule.interval(3)) == (
        10,
        4,
        3,
        3,
    )
    expected = [0.5, 1] + [(1 + math.cos(math.pi * n / 8)) / 2 for n in range(8)]
    assert [schedule.rate(update) for update in range(1, 11)] == pytest.approx(expected)


def test_cards_go_by_the_names_people_use():
    assert card_named("NVIDIA GeForce RTX 4090") == card_named("4090") == card_named("rtx4090")
    with pytest.raises(InputError, match='Did you mean "a100-80gb"'):
        card_named("a100-80g")
