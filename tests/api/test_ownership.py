"""snugtune removes and replaces only what it wrote, and a run gives its own loss wherever it lies."""

import json
import os
import random
import shutil
from contextlib import suppress
from pathlib import Path

import pytest
import runs
from runs import put, stopped

import snugtune
from snugtune import InputError, Run
from snugtune.storage import listing

FIELDS = {"learning_rate": 2e-2, "lora_rank": 2, "eval_fraction": 0.1, "eval_every": 1, "dtype": "float32"}
# Names that a user's files may have, among them every one that a run or an export also uses.
THEIRS = (
    *("LICENSE", ".git/HEAD", "model.gguf", "restart.json", "samples.jsonl", ".lock", ".partial-notes"),
    *("model/model.gguf", "checkpoints/mine.pt", "checkpoints/step-00000001/notes.txt", "checkpoints/step-best/x"),
    *("tensorboard/events.out.tfevents.1", "origin/notes.txt", "README.md", "summary.json", "job.yaml"),
)


@pytest.fixture(autouse=True)
def _no_comparison(monkeypatch):
    monkeypatch.setattr("snugtune.api.comparison.ROWS", 0)


@pytest.fixture(scope="module")
def finished(tiny_model, tmp_path_factory):
    return runs.train(tiny_model(), tmp_path_factory.mktemp("finished"), max_steps=2, save_every=1, **FIELDS).path


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def logged_loss(folder, step=None):
    lines = [line for line in Run(folder).metrics if "eval_loss" in line and step in (None, line["step"])]
    return pytest.approx(lines[-1]["eval_loss"], rel=1e-4)


class World:
    """Runs, exports and a user's files, with what each run and export should score."""

    def __init__(self, root, base, rng, monkeypatch):
        self.root, self.rng, self.monkeypatch = root, rng, monkeypatch
        self.base, self.data = shutil.copytree(base, root / "base"), runs.write(root / "rows.jsonl", runs.ROWS["sft"])
        self.theirs = {root / path: content for path, content in contents(root).items()}
        self.losses, self.exports, self.done = {}, {}, []

    def place(self, new=False):
        places = [self.root / name for name in "abcdef"]
        return self.rng.choice([p for p in places if not p.exists()] or places if new else places[:3])

    def some_run(self):
        return self.rng.choice(sorted(self.losses))

    def trained(self, out):
        """What the run's newest weights score, by stock transformers and PEFT."""
        newest = max(out.glob("checkpoints/step-0*/model/snugtune.json")).parent
        self.losses[out] = runs.sft_loss(*runs.with_peft(newest), runs.ROWS["sft"][:2])

    def train(self, overwrite=False):
        out = self.some_run() if overwrite else self.place(new=True)
        model = self.rng.choice([self.base, *sorted(self.losses)])
        fields = {"tune": self.rng.choice(["lora", "full"]), "seed": self.rng.randrange(99), "max_steps": 1}
        fields |= {"eval_fraction": 0, "overwrite": overwrite}
        snugtune.train(model=model, data=self.data, out=out, **FIELDS | fields)
        self.trained(out)

    def overwrite(self):
        self.train(overwrite=True)

    def extend(self):
        out = self.some_run()
        snugtune.train(out / "job.yaml", max_steps=Run(out).metrics[-1]["step"] + 1)
        self.trained(out)

    def stop(self):
        out = self.some_run()
        step = Run(out).metrics[-1]["step"]
        stopped(self.monkeypatch, step + 1, out / "job.yaml", max_steps=step + 2)
        self.trained(out)

    def copy(self, move=False):
        source, target = self.some_run(), self.place(new=True)
        if target.exists():
            return
        shutil.move(source, target) if move else shutil.copytree(source, target)
        self.losses[target] = self.losses.pop(source) if move else self.losses[source]
        for path in [path for path in self.theirs if path.is_relative_to(source)]:
            self.theirs[target / path.relative_to(source)] = self.theirs.pop(path) if move else self.theirs[path]

    def move(self):
        self.copy(move=True)

    def export(self):
        source = self.some_run()
        out = self.rng.choice([self.root / "merged"] * 4 + [self.root, self.base, self.place(), source / "model"])
        Run(source).export(out, overwrite=True, check=False)
        self.exports[out] = self.losses[source]

    def scatter(self):
        for folder in (*self.losses, *self.exports):
            for name in self.rng.sample(THEIRS, 3):
                if not (folder / name).exists():
                    put(folder, name)
                    self.theirs[folder / name] = b"mine"

    def step(self, action):
        try:
            getattr(self, action)()
            self.done.append(action)
        except InputError:
            self.done.append(f"{action} refused")
        self.scatter()
        assert {path: path.read_bytes() for path in self.theirs} == self.theirs, self.done

    def score(self):
        """How many runs and exports gave their own loss. Every other was refused."""
        scored = 0
        for folder, loss in (self.losses | self.exports).items():
            with suppress(InputError):
                found = Run(folder).evaluate(runs.ROWS["sft"][:2])["loss"]
                assert found == pytest.approx(loss, rel=1e-4), (folder, self.done)
                scored += 1
        return scored


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in range(1, 13))])
def test_no_sequence_of_commands_changes_a_users_file_or_a_runs_loss(seed, tiny_model, tmp_path, monkeypatch):
    rng = random.Random(seed)
    world = World(tmp_path, tiny_model(), rng, monkeypatch)
    actions = ["train", "extend", "stop", "copy", "move", "overwrite", "export"] * (3 if seed else 1)
    for action in ("train", *rng.sample(actions, len(actions))):
        world.step(action)
        if seed and rng.random() < 0.3:
            world.score()
    assert world.score() == len(world.losses) + len(world.exports), world.done
    assert sum("refused" in action for action in world.done) < len(actions) / 2, world.done


def test_an_export_replaces_its_own_files_and_no_others(run, tmp_path):
    out, names = tmp_path / "out", ("LICENSE", ".git/HEAD", "model.gguf", "data/rows.jsonl", "runs/a/job.yaml")
    Run(run).export(out, check=False)
    put(out, *names)
    Run(run).export(out, overwrite=True, check=False, dtype="float16")
    assert [(out / name).read_text() for name in names] == ["mine"] * len(names)
    put(out, "README.md")
    before = contents(out)
    with pytest.raises(InputError, match=r"README\.md has changed"):
        Run(run).export(out, overwrite=True, check=False)
    assert contents(out) == before


def test_nothing_is_written_into_a_model_that_is_read(run, tiny_model, tmp_path):
    Run(run).export(tmp_path / "base", check=False)
    before = contents(tmp_path / "base")
    full = runs.train(tmp_path / "base", tmp_path / "full", tune="full", max_steps=1, eval_fraction=0)
    for out in (tmp_path / "base", tmp_path / "base" / "inside", run / "model"):
        with pytest.raises(InputError, match="--out"):
            full.export(out, overwrite=True)
        with pytest.raises(InputError, match="--out"):
            snugtune.train(full.path / "job.yaml", out=out, overwrite=True)
    assert contents(tmp_path / "base") == before


def test_a_copy_of_a_job_file_does_not_make_a_folder_a_run(run, tmp_path):
    project = tmp_path / "project"
    put(project, "checkpoints/epoch-1.pt", "tensorboard/events", "samples.jsonl")
    shutil.copy(run / "job.yaml", project)
    before = contents(project)
    with pytest.raises(InputError, match="not a snugtune run"):
        snugtune.train(project / "job.yaml", out=project, overwrite=True)
    assert contents(project) == before


def test_a_copy_made_of_hard_links_is_a_run_of_its_own(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "copy", copy_function=os.link)
    before = contents(run)
    assert snugtune.train(copy / "job.yaml", max_steps=3).path == copy
    assert contents(run) == before
    assert Run(copy).summary["steps"] == 3


def test_held_out_rows_stay_held_out_whatever_happens_to_the_file(tiny_model, tmp_path):
    run = runs.train(tiny_model(), tmp_path, "classify", max_steps=1, **FIELDS)
    runs.write(tmp_path / "rows.jsonl", runs.ROWS["classify"][1:])
    assert run.evaluate()["loss"] == logged_loss(run.path)


def test_a_run_stands_for_its_newest_whole_checkpoint(run, monkeypatch, capsys):
    opened = Run(run)
    assert opened.evaluate()["loss"] == logged_loss(run, 2)
    stopped(monkeypatch, 4, run / "job.yaml", max_steps=5)
    assert opened.evaluate()["loss"] == logged_loss(run, 4) != logged_loss(run, 2).expected
    weights = run / "checkpoints/step-00000004/model/adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    assert Run(run).evaluate()["loss"] == logged_loss(run, 3)
    assert f"{weights} is damaged" in capsys.readouterr().err
    with pytest.raises(InputError, match="is damaged"):
        Run(weights.parents[1]).evaluate()


@pytest.mark.parametrize("name", ["state.json", "../../metrics.jsonl"])
def test_a_cut_file_does_not_block_resuming(run, finished, name):
    path = Path(os.path.normpath(run / "checkpoints/step-00000002" / name))
    path.write_bytes(path.read_bytes()[:-9])
    (run / "summary.json").unlink()
    (run / "restart.json").write_text("[]")
    assert snugtune.train(run / "job.yaml").summary["steps"] == 2
    assert (
        contents(run / "model")[Path("adapter_model.safetensors")]
        == contents(finished / "model")[Path("adapter_model.safetensors")]
    )
    assert all(map(json.loads, (run / "metrics.jsonl").read_text().splitlines()))
    assert (run / "restart.json").read_text() == "[]"


@pytest.mark.parametrize("overwrite", [False, True])
def test_an_edit_to_the_final_model_is_kept(run, overwrite, capsys):
    (run / "model/chat_template.jinja").write_text("mine")
    snugtune.train(run / "job.yaml", max_steps=3, overwrite=overwrite)
    assert (run / "model/chat_template.jinja.changed-1").read_text() == "mine"
    assert (run / "model/chat_template.jinja").read_text() != "mine"
    assert "is kept as chat_template.jinja.changed-1" in capsys.readouterr().err


def test_a_copy_does_not_prune_through_a_link_to_the_first_runs_checkpoints(run, tmp_path):
    snugtune.train(run / "job.yaml", max_steps=3)
    large = (run / "checkpoints").rename(tmp_path / "large")
    (run / "checkpoints").symlink_to(large)
    copy, before = shutil.copytree(run, tmp_path / "copy", symlinks=True), contents(large)
    for overwrite in (False, True):
        with pytest.raises(InputError, match="is a link to the checkpoints of the run in"):
            snugtune.train(copy / "job.yaml", max_steps=6, overwrite=overwrite)
    assert contents(large) == before
    assert snugtune.train(run / "job.yaml", max_steps=4).metrics[-1]["step"] == 4
    assert Run(copy).evaluate()["loss"] == logged_loss(copy)
    (copy / "summary.json").unlink()  # It would now stand for its newest checkpoint.
    with pytest.raises(InputError, match="is a link to the checkpoints of the run in"):
        Run(copy).evaluate()


def test_checkpoints_may_be_linked_beforehand(run, tmp_path):
    (large := tmp_path / "large").mkdir()
    (out := tmp_path / "new").mkdir()
    (out / "checkpoints").symlink_to(large)
    snugtune.train(run / "job.yaml", out=out, max_steps=1)
    assert [path.name for path in large.iterdir()] == ["step-00000001"]


def test_a_name_that_the_new_model_needs_is_refused_before_the_old_run_goes(run):
    (run / "model/config.json").write_text("mine")
    before = contents(run)
    with pytest.raises(InputError, match=r"config\.json is in the way"):
        snugtune.train(run / "job.yaml", tune="full", overwrite=True)
    assert contents(run) == before


def test_a_linked_model_is_refused_before_training(run, tmp_path):
    (run / "model").symlink_to((run / "model").rename(tmp_path / "elsewhere"))
    before = contents(run)
    with pytest.raises(InputError, match="model is a link"):
        snugtune.train(run / "job.yaml", max_steps=3)
    assert contents(run) == before


def test_damage_is_noticed_however_a_model_is_named_and_spares_the_checkpoint(tiny_model, tmp_path):
    run = runs.train(tiny_model(), tmp_path, max_steps=1, **FIELDS).path
    Run(run).export(tmp_path / "merged", check=False)
    for weights in (run / "model/adapter_model.safetensors", tmp_path / "merged/model.safetensors"):
        weights.write_bytes(weights.read_bytes()[:-4] + b"\1\2\3\4")  # in place, as `cp` writes
        with pytest.raises(InputError, match="safetensors is damaged"):
            Run(weights.parent).predict("red")
    assert Run(run).evaluate()["loss"] == logged_loss(run)


def test_a_finished_run_without_checkpoints_says_so_and_refuses_only_to_go_on(run, capsys):
    shutil.rmtree(run / "checkpoints")
    before = contents(run / "model")
    assert snugtune.train(run / "job.yaml").summary["steps"] == 2
    assert "is finished" in capsys.readouterr().err
    refusals = {
        "cannot be extended": {"max_steps": 3},
        "seed was 0 and is now 1": {"seed": 1},
        "rows of the data": {"data": runs.ROWS["sft"][1:]},
    }
    for message, change in refusals.items():
        with pytest.raises(InputError, match=message):
            snugtune.train(run / "job.yaml", **change)
    assert contents(run / "model") == before


def test_opening_a_run_checksums_its_weights_once(run, monkeypatch):
    checksum, read = listing.checksum, []
    monkeypatch.setattr(listing, "checksum", lambda path: read.append(path) or checksum(path))
    Run(run).evaluate()
    assert [path for path in read if path.suffix == ".safetensors"] == [run / "model/adapter_model.safetensors"]
