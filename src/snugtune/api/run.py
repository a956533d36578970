"""A run's folder, one of its checkpoints, an export or any other model, opened from Python."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sized
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import starmap
from pathlib import Path
from typing import Any, overload

from snugtune.api import evaluation, shipping
from snugtune.api.chatting import Chat
from snugtune.api.loading import only_new_objects
from snugtune.api.predicting import Predictor, is_among
from snugtune.api.trained import Trained
from snugtune.data.reading.messages import is_message, role_of
from snugtune.engine.folder import RunFolder
from snugtune.report import tables
from snugtune.rollout.drawing import LEAST_TEMPERATURE
from snugtune.rollout.rewards import rewards_of
from snugtune.spec.entries import is_source
from snugtune.spec.errors import InputError, nearest
from snugtune.spec.job import Job
from snugtune.spec.run_files import EVERY_CHECKPOINT, MODEL, RECORD
from snugtune.spec.using import EVALUATING, HOLDING, OF_THE_FILES, PREDICTING
from snugtune.storage.source import ADAPTER_CONFIG, CONFIG, read_json

Result = dict[str, Any]


class Run:
    """The budgets, `cache`, `dtype`, `quantize` and `plain` may be given here for every call, or to one call."""

    def __init__(self, path: str | os.PathLike[str], **options: Any) -> None:
        self.path, self._options = Path(path).expanduser(), _known(options, HOLDING, "Run")
        self._name = str(self.path.absolute()) if self.path.is_dir() else str(path)
        if not self.path.is_dir() and not (isinstance(path, str) and _is_hub_id(path)):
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
            is_other = not stamp and (
                not path.is_dir() or any((path / name).is_file() for name in (CONFIG, ADAPTER_CONFIG))
            )
            self._opened = stamp, self._other_model() if is_other else Trained.at(path)
        return self._opened[1]

    def _other_model(self) -> Trained:
        try:
            return Trained.untrained(self._name)
        except InputError as error:
            if self.path.is_dir():
                raise
            raise InputError(f"There is no run at {self.path}, and no such model could be opened.\n{error}") from None

    def _job(self, options: dict[str, Any], own_data: bool = False) -> Job:
        options = {name: value for name, value in (self._options | options).items() if value is not None}
        options = options if own_data else OF_THE_FILES | options
        return self._trained.job.but(
            **({"tune": "lora"} if options.get("quantize") in ("nf4", "fp8", "int8") else {}) | options
        )

    def evaluate(self, data: Any = None, *, base: bool = True, **options: Any) -> Result:
        """`loss` and the task's other metrics, on `data` or else on the rows that the run held out.

        Under `base` are the same figures for the model that the run started from, where they mean something.
        """
        job = self._job(_known(options, EVALUATING, "evaluate"), own_data=data is None)
        if options.get("reward_weights") is None and len(rewards_of(job)) != len(job.reward_weights):
            job = job.but(reward_weights=())  # The run's own weights belong to its own rewards.
        self.close()
        return evaluation.evaluate(self._trained, data, job, base)

    @overload
    def predict(self, inputs: str | dict[str, Any], **options: Any) -> Result: ...
    @overload
    def predict(self, inputs: Any, **options: Any) -> list[Result]: ...
    def predict(self, inputs: Any, **options: Any) -> Result | list[Result]:
        """For a text, a row or a chat's messages, its result; for a list, a frame or a file's Path, a list of them."""
        inputs = _as_row(inputs)
        with self._sparing_the_collector():
            results = list(self.predictions([inputs] if _is_one(inputs) else inputs, **options))
        return results[0] if _is_one(inputs) else results

    def predictions(
        self, rows: Any, *, on_text: Callable[[str], None] | None = None, **options: Any
    ) -> Iterator[Result]:
        """The same, as they come, for more rows than memory holds. A string here names a file or a hub data set."""
        return (result for _, result in self._answered(rows, on_text, options))

    def write_predictions(
        self, rows: Any, out: str | os.PathLike[str], *, overwrite: bool = False, **options: Any
    ) -> int:
        """Write each row's cells and its result to a .csv, .tsv, .xlsx or .jsonl file. Returns the count of rows."""
        path = Path(out).expanduser()
        tables.check_place(path, overwrite)
        if path.exists() and is_among(path, rows):
            raise InputError(f"{path} is among the files to predict on. Give another --out.")
        with self._sparing_the_collector():
            return tables.write_table(path, starmap(tables.with_result, self._answered(rows, None, options)))

    def _sparing_the_collector(self) -> AbstractContextManager[None]:
        """Only in the call that loads the model. In a later one the model is old, and could not be freed."""
        return nullcontext() if self._held else only_new_objects()

    def chat(self, system: str | None = None, tools: Any = None, **options: Any) -> Chat:
        """A conversation. `tools` is a list or a JSON file of them, and `options` are those of `predict`."""
        if not self._job(_known(options, PREDICTING, "chat") | {"temperature": None}).task_spec.generates:
            raise InputError(f"{self.path} gives scores and writes no text, so it cannot chat. Use `snugtune predict`.")
        return Chat(partial(self.predict, **options), system, tools, plain=self._trained.format.kind != "chat")

    def _answered(
        self, rows: Any, on_text: Callable[[str], None] | None, options: dict[str, Any]
    ) -> Iterator[tuple[Mapping[str, Any], Result]]:
        options = _known(options, PREDICTING, "predict")
        if isinstance(rows, list | tuple):
            rows = list(map(_as_row, rows))
            if any(isinstance(row, tuple) for row in rows[:100]) and self._trained.job.task_spec.generates:
                raise InputError('A pair of texts is for a classifier. Give one prompt, or messages with a "role".')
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
        greedy |= job.temperature < LEAST_TEMPERATURE  # Only the likeliest token has any chance long before that.
        return self._held[1].predict(rows, job, 0.0 if greedy else job.temperature, on_text)

    def export(
        self,
        out: str | os.PathLike[str],
        *,
        format: str = "safetensors",
        dtype: str | None = None,
        quantize: str | None = None,
        llama_cpp: str | os.PathLike[str] | None = None,
        fetch_converter: bool = False,
        push: str | None = None,
        public: bool = False,
        overwrite: bool = False,
        check: bool = True,
    ) -> Result:
        """Write one merged model that plain transformers loads. `dtype` is by default the one it was trained in.

        With `format="gguf"` the folder gets a GGUF file, of the type `quantize`, and an Ollama Modelfile. The converter
        is the one in `llama_cpp`, or a pinned one that `fetch_converter` allows it to fetch. `push` names a repository
        on the hub to upload to, which is private unless `public`.
        """
        asked = shipping.Shipment(
            out=Path(out),
            format=format,
            dtype=dtype,
            quantize=None if quantize in (None, "none") else str(quantize).lower(),
            llama_cpp=None if llama_cpp is None else Path(llama_cpp),
            fetch_converter=fetch_converter,
            push=push,
            public=public,
            overwrite=overwrite,
            check=check,
        )
        if not self._trained.source.record:
            raise InputError(f"{self.path} holds no model that snugtune trained, so there is nothing to export.")
        finished = self._trained.folder == self._folder.model and self._folder.summary.is_file()
        return shipping.ship(self._trained, asked, self.summary if finished else {})

    def close(self) -> None:
        """Free the model that `predict` keeps loaded."""
        if self._held:
            self._held[1].unload()
        self._held = None

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"


def _is_hub_id(name: str) -> bool:
    """A name under a folder that is there is a slip, such as runs/tpyo, and is not sent to the hub."""
    owner, slash, _ = name.partition("/")
    return bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name)) and not (slash and Path(owner).exists())


def _as_row(given: Any) -> Any:
    """A chat becomes a row of "messages". It may also be one message, or (role, text) pairs as LangChain has them."""
    turns = [given] if isinstance(given, dict) and given.keys() == {"role", "content"} else given
    if isinstance(turns, list | tuple) and all(isinstance(each, tuple | list) and len(each) == 2 for each in turns):
        turns = [{"role": "assistant" if role == "ai" else role, "content": text} for role, text in turns]
        turns = turns if all(isinstance(turn["role"], str) and role_of(turn) for turn in turns) else None
    return {"messages": list(turns)} if _is_chat(turns) else given


def _is_chat(given: Any) -> bool:
    """Whether it is a list of messages. Rows with a column named "role" have other speakers than these."""
    are_dicts = isinstance(given, list | tuple) and bool(given) and all(isinstance(each, dict) for each in given)
    return are_dicts and all(map(is_message, given)) and not {"user", "system"}.isdisjoint(map(role_of, given))


def _is_one(given: Any) -> bool:
    """A dict of lists is a table, unless a list is the messages of one chat."""
    if not isinstance(given, dict) or is_source(given):
        return isinstance(given, str)
    return any(isinstance(cell, str) or _is_chat(cell) for cell in given.values())


def _known(options: dict[str, Any], names: tuple[str, ...], taker: str) -> dict[str, Any]:
    for name in options.keys() - set(names):
        raise InputError(f'{taker} does not take "{name}".{nearest(name, names)} It takes {", ".join(names)}.')
    return options
