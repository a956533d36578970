import json

import pytest
import yaml

from snugtune import cli
from snugtune.spec.entries import entries, names_sources
from snugtune.spec.errors import InputError
from snugtune.spec.job import Job
from snugtune.spec.run_files import LISTING


def listed(job, name="data"):
    return [(entry.source, entry.weight) for entry in entries(job, name)]


def flags(*words):
    return cli._job(cli._parse(["train", *words]))


@pytest.mark.parametrize(
    "items",
    [
        ["a.jsonl", "b.jsonl"],
        ["a.jsnol"],
        ["my data.csv", "more data.csv", "b.csv"],
        ["my data.csv", "more data.csv"],
        ["data/*.jsonl", "extra"],
        ["openai/gsm8k:main", "imdb"],
        ["imdb::train[:5]"],
        [{"path": "a", "weight": 2}, "b"],
        [[{"text": "a"}], [{"text": "b"}]],
        [iter(()), "b"],
    ],
)
def test_these_lists_name_sources(items):
    assert names_sources(items)


@pytest.mark.parametrize(
    "items",
    [
        [],
        ["one", "two", "a"],
        ["Open notes.txt", "Then close it."],
        ["setup.txt", "It was a fine day.", "So it was."],
        ["1/2", "2*3", "3.14", "Done."],
        [{"path": "a.py", "text": "print()"}],
        [{"path": "a.py", "label": 1}],
        [[{"role": "user", "content": "a.jsonl"}]],
    ],
)
def test_these_lists_are_rows(items):
    assert not names_sources(items)


def test_lists_are_found_beside_the_job_file_and_survive_job_yaml(tmp_path):
    for name in ("a.csv", "b1.jsonl", "f.py"):
        (tmp_path / name).touch()
    lines = "model: a/b\ndata: [a.csv, {path: b*.jsonl, weight: 0.5}, c/d]\nreward: [f.py:one, f.py:two]\n"
    (tmp_path / "job.yaml").write_text(lines)
    job = Job.read(tmp_path / "job.yaml")
    assert listed(job) == [(f"{tmp_path}/a.csv", 1), (f"{tmp_path}/b*.jsonl", 0.5), ("c/d", 1)]
    assert job.reward == [f"{tmp_path}/f.py:one", f"{tmp_path}/f.py:two"]
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(job.record()))
    assert Job.read(tmp_path / "job.yaml") == job


def test_listed_data_moves_with_its_run(tmp_path):
    (tmp_path / "a.csv").touch()
    (tmp_path / LISTING).write_text(json.dumps({"job": {"out": "/old"}}))
    (tmp_path / "job.yaml").write_text("model: a/b\nout: /old\ndata: [{path: /old/a.csv, weight: 2}, /else/b.csv]\n")
    assert listed(Job.read(tmp_path / "job.yaml")) == [(f"{tmp_path}/a.csv", 2), ("/else/b.csv", 1)]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"data": [{"path": "a.csv", "wieght": 2}]}, 'Did you mean "weight"'),
        ({"data": [{"path": "a.csv", "weight": 0}]}, "above 0"),
        ({"data": [{"path": "a.csv"}, {"text": "a row"}]}, 'the key "text"'),
        ({"data": [["a.csv", "b.csv"]]}, "within its list"),
        ({"encoding": "rot13"}, "name of a text encoding"),
        ({"eval_data": {"path": "a.csv", "weight": 2}}, "cannot have a weight"),
    ],
)
def test_a_bad_entry_is_refused(fields, cause):
    with pytest.raises(InputError, match=cause):
        Job.read(model="a/b", **fields)


def test_flags_of_lists_add_up_and_leave_the_job_file_alone(tmp_path):
    (tmp_path / "job.yaml").write_text("model: a/b\n")
    job = flags(
        *("--data", "imdb", "squad", str(tmp_path / "job.yaml"), "--data={path: c.csv, weight: 3}"),
        *("--reward", "f.py:a", "--reward", "f.py:b", "--seed", "1", "--seed", "1"),
        *("--template-options", "a=1", "--template-options", "b=false"),
    )
    assert listed(job) == listed(Job.read(**job.record())) == [("imdb", 1), ("squad", 1), ("c.csv", 3)]
    assert (job.model, job.reward, job.template_options) == ("a/b", ["f.py:a", "f.py:b"], {"a": 1, "b": False})
    arguments = cli._parse(["predict", "--data", "a.csv", "b.csv", str(tmp_path)])
    assert (arguments.data, arguments.folder) == (["a.csv", "b.csv"], str(tmp_path))


@pytest.mark.parametrize(
    "words",
    [
        "train --model a --seed 1 --seed 2",
        "plan --model a --plain --no-plain",
        "data --model a --template-options a=1 --template-options a=2",
        "predict run --text a --temperature 1 --temperature 2",
        "export run --out a --out b",
        "doctor --gpu t4 --gpu a100",
    ],
)
def test_no_flag_keeps_only_its_last_value(words, capsys):
    assert cli.run(words.split()) == 2
    said = capsys.readouterr().err
    assert "Keep one" in said or "two values" in said
