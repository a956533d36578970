"""A run's folder, one of its checkpoints or an export, opened from Python."""

import os
from collections.abc import Callable, Iterator, Sized
from pathlib import Path
from typing import Any, overload

from snugtune.api import evaluation, exporting
from snugtune.api.predicting import Predictor
from snugtune.api.trained import Trained
from snugtune.engine.folder import RunFolder
from snugtune.rollout.rewards import rewards_of
from snugtune.spec.errors import InputError, nearest
from snugtune.spec.job import Job
from snugtune.spec.run_files import EVERY_CHECKPOINT, MODEL, RECORD
from snugtune.spec.using import EVALUATING, HOLDING, OF_THE_FILES, PREDICTING
from snugtune.storage.source import read_json

Result = dict[str, Any]


class Run:
    """`memory`, `host_memory`, `dtype`, `quantize` and `plain` may be given here for every call, or to one call."""

    def __init__(self, path: str | os.PathLike[str], **options: Any) -> None:
        self.path, self._options = Path(path).expanduser(), _known(options, HOLDING, "Run")
        if not self.path.is_dir():
            raise InputError(f"There is no run at {self.path}. Give the folder that was `train`'s --out.")
        self._folder = RunFolder(self.path.absolute())
        self._held: tuple[list[Any], Predictor] | None = None
        self._opened: tuple[list[Any], Trained] | None = None

    @property
    def metrics(self) -> list[Result]:
        return self._folder.lines()

    @property
    def summary(self) -> Result:
        return read_json(self._folder.summary)

    @property
    def _trained(self) -> Trained:
        """Opened anew once the run has gone on, or another has taken its place."""
        path = self._folder.path
        marks = [path / RECORD, path / MODEL / RECORD, self._folder.summary, *path.glob(EVERY_CHECKPOINT)]
        stamp: list[Any] = [(mark, mark.stat().st_ctime_ns) for mark in sorted(marks) if mark.exists()]
        if self._opened is None or self._opened[0] != stamp:
            self.close()
            self._opened = stamp, Trained.at(path)
        return self._opened[1]

    def _job(self, options: dict[str, Any], own_data: bool = False) -> Job:
        options = {name: value for name, value in (self._options | options).items() if value is not None}
        options = options if own_data else OF_THE_FILES | options
        return self._trained.job.but(
            **({"tune": "lora"} if options.get("quantize") in ("nf4", "fp8") else {}) | options
        )

    def evaluate(self, data: Any = None, **options: Any) -> Result:
        """`loss` and the task's other metrics, on `data` or else on the rows that the run held out."""
        job = self._job(_known(options, EVALUATING, "evaluate"), own_data=data is None)
        if options.get("reward_weights") is None and len(rewards_of(job)) != len(job.reward_weights):
            job = job.but(reward_weights=())  # The run's own weights belong to its own rewards.
        self.close()
        return evaluation.evaluate(self._trained, data, job)

    @overload
    def predict(self, inputs: str, **options: Any) -> Result: ...
    @overload
    def predict(self, inputs: Any, **options: Any) -> list[Result]: ...
    def predict(self, inputs: Any, **options: Any) -> Result | list[Result]:
        """For a text, its `text`, `label` or `score`; for a list, a frame or a file's Path, a list of those."""
        results = list(self.predictions([inputs] if isinstance(inputs, str) else inputs, **options))
        return results[0] if isinstance(inputs, str) else results

    def predictions(
        self, rows: Any, *, on_text: Callable[[str], None] | None = None, **options: Any
    ) -> Iterator[Result]:
        """The same, as they come, for more rows than memory holds. A string here names a file or a hub data set."""
        options = _known(options, PREDICTING, "predict")
        narrowed = any(options.get(name) is not None for name in ("top_p", "top_k"))
        greedy = options.get("temperature") == 0 or (options.get("temperature") is None and not narrowed)
        asked = {name: value for name, value in options.items() if value is not None}
        job = self._job(
            {"temperature": 1.0, "top_p": 1.0, "top_k": 0} | asked | ({"temperature": 1.0} if greedy else {})
        )
        if isinstance(rows, Sized) and not isinstance(rows, str) and not len(rows):
            return iter(())
        holding = [getattr(job, name) for name in HOLDING]
        if self._held is None or self._held[0] != holding:
            self.close()
            self._held = holding, Predictor(self._trained, job)
        return self._held[1].predict(rows, job, 0.0 if greedy else job.temperature, on_text)

    def export(
        self, out: str | os.PathLike[str], *, dtype: str | None = None, overwrite: bool = False, check: bool = True
    ) -> Result:
        """Write one merged model that plain transformers loads. `dtype` is by default the one it was trained in."""
        finished = self._trained.folder == self._folder.model and self._folder.summary.is_file()
        return exporting.export(self._trained, Path(out), dtype, overwrite, check, self.summary if finished else {})

    def close(self) -> None:
        """Free the model that `predict` keeps loaded."""
        if self._held:
            self._held[1].unload()
        self._held = None

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"


def _known(options: dict[str, Any], names: tuple[str, ...], taker: str) -> dict[str, Any]:
    for name in options.keys() - set(names):
        raise InputError(f'{taker} does not take "{name}".{nearest(name, names)} It takes {", ".join(names)}.')
    return options
