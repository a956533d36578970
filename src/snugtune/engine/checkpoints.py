"""Checkpoints: a usable model, the optimizer's moments, and where the run stands. safetensors and JSON only.

Every random draw is keyed by the seed and the step, and so is the position in the data: the step is all their state.
"""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any
from uuid import uuid4

from snugtune.engine.folder import RunFolder
from snugtune.engine.learner import Learner
from snugtune.families.wrappers import in_tower, towers_of
from snugtune.model.loading import restore
from snugtune.model.saving import write_json
from snugtune.spec.job import FORMAT_VERSION
from snugtune.spec.run_files import MODEL, MOMENTS, STATE
from snugtune.storage import listing, runs
from snugtune.storage.tensor_files import TensorFiles, fill, write_tensors

OFFSETS = "DCP_SHARDING_INFO"  # where torch's distributed checkpoint looks for each part's place in the whole


@dataclass
class Progress:
    """Where a run stands. Each checkpoint holds it, and a resumed run goes on from it."""

    run: str = field(default_factory=lambda: uuid4().hex)  # names it to trackers across resumes
    step: int = 0
    evaluated: int = -1  # the step of the latest evaluation
    best_step: int | None = None
    best_score: float | None = None
    best_loss: float | None = None  # It decides between evaluations with the same score.
    without_gain: int = 0  # evaluations since the best
    tokens: int = 0
    seconds: float = 0.0
    retries: int = 0
    overflowed: bool = False  # float16, so that with dtype auto the run goes on in float32
    cut_short: int | None = None  # the updates that its job asked for, if the run is to finish here instead


@dataclass
class Checkpoints:
    """Saves a Learner into its run's folder, restores it from there, and prunes old checkpoints."""

    folder: RunFolder
    learner: Learner
    save_model: Callable[[Path], None]
    fingerprint: str
    card: Callable[[], dict[str, Any] | None] = lambda: None  # the kernels in use, and what they were chosen for
    saved: Progress | None = field(default=None, init=False)

    def path(self, step: int) -> Path:
        return runs.checkpoint_of(self.folder.path, step)

    def is_whole(self, step: int) -> bool:
        return not runs.model_damage(self.path(step) / MODEL)

    def save(self, progress: Progress) -> None:
        if progress == self.saved:
            return
        learner, target = self.learner, self.path(progress.step)
        group, sharded = learner.network.device.group, learner.network.sharding
        state = {
            "format_version": FORMAT_VERSION,
            "progress": asdict(progress),
            "optimizer_steps": learner.optimizer.steps,
            "loss_scale": learner.loss_scale if learner.scaled else None,
            "plan": asdict(learner.network.plan),
            "card": self.card(),
            "processes": group.size,
            "job": learner.job.record(),
            "fingerprint": self.fingerprint,
            "logs": self.folder.log_sizes(),
        }

        def write(path: Path) -> None:
            if sharded:
                group.together(partial(self._write_moments, path))
            else:
                self._write_moments(path)
            self.save_model(path / MODEL)
            if group.leads:
                write_json(path / STATE, state)

        name = target.relative_to(self.folder.path)
        if self.saved and self.saved.step == progress.step:  # the same weights, evaluated since
            self.folder.publish(name / STATE, lambda path: write_json(path, state))
        elif group.leads:
            self.folder.publish(name, write)
        elif sharded:
            write(listing.partial(target))
        self.saved = Progress(**asdict(progress))
        keep = learner.job.keep_checkpoints
        best = self.path(progress.best_step) if learner.job.keep_best and progress.best_step is not None else None
        for old in [] if keep == "all" else self.folder.checkpoints()[:-keep]:
            if old != best:
                self.folder.prune(old)

    def _write_moments(self, path: Path) -> None:
        optimizer, network = self.learner.optimizer, self.learner.network
        rank, offsets = network.device.group.rank, optimizer.offsets()
        if rank < network.plan.shards:  # the others hold copies
            moments = {
                name: part for name, part in optimizer.state().items() if len(part) and (offsets[name] or not rank)
            }
            places = json.dumps({name: {"saved_offsets": [offsets[name]]} for name in moments})
            (path / MOMENTS).mkdir(parents=True, exist_ok=True)
            network.device.release()  # which also waits for copies to the host
            file = path / MOMENTS / f"shard-{rank:05}.safetensors"
            write_tensors(file, moments, moments.values(), {OFFSETS: places}, cached=False)

    def load(self, state: dict[str, Any]) -> Progress:
        progress, learner = Progress(**state["progress"]), self.learner
        path = self.path(progress.step)
        restore(learner.network, path / MODEL)
        moments, offsets = learner.optimizer.state(), learner.optimizer.offsets()
        names, towers = learner.network.blueprint.text_names, towers_of(learner.network.model)
        for shard in range(state["plan"]["shards"]):
            files = TensorFiles([path / MOMENTS / f"shard-{shard:05}.safetensors"])
            for key, place in json.loads(files.metadata[OFFSETS]).items():
                # An older checkpoint may have the text class's names, or moments for towers, which did not learn.
                if in_tower(name := names.inside(key), towers) and name not in offsets:
                    continue
                start = place["saved_offsets"][0] - offsets[name]
                if -files.shapes[key][0] < start < len(moments[name]):
                    fill(moments[name], files.slices(key), start)
                    learner.network.device.trim_heap()
        learner.optimizer.steps = state["optimizer_steps"]
        if learner.scaled and state["loss_scale"]:  # with dtype auto, another card may bring another dtype
            learner.loss_scale = state["loss_scale"]
        self.saved = Progress(**state["progress"])
        return progress

    def finish_with(self, step: int) -> None:
        self.folder.adopt(self.path(step) / MODEL, MODEL)
