"""Where a model comes from: the hub, a folder, or an earlier run. Nothing here reads weights or runs remote code."""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from snugtune.data.images.layouts import LAYOUTS
from snugtune.data.images.own_processor import OwnProcessor
from snugtune.data.images.processor import Processor
from snugtune.spec.errors import InputError, first_line
from snugtune.spec.job import FORMAT_VERSION
from snugtune.spec.run_files import ORIGIN, ORIGIN_BASE, RECORD
from snugtune.storage import fingerprint
from snugtune.storage.hub import PICKLES, Folder, NoAnswer, Repo
from snugtune.storage.runs import run_of, saved_model, with_format
from snugtune.storage.tensor_files import TensorFiles

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
WEIGHTS, WEIGHTS_INDEX = "model.safetensors", "model.safetensors.index.json"
CONFIG = "config.json"
_COPYING_SECONDS = 60
_PICKLED = (
    "Only safetensors weights are read, since a pickled .bin file can run code; save_pretrained converts one that you "
    "trust."
)

Identity = dict[str, str]  # fingerprints by what they are of, and the hub's commit as "revision"; never a path


@dataclass(frozen=True)
class Source:
    """Where a model comes from: its base, any adapter on top of it, and what a run has recorded about them."""

    base: str  # the hub id or folder that has the config and the weights
    config: Any
    adapter: Path | None = None  # a LoRA adapter that lies on top of them
    record: dict[str, Any] = field(default_factory=dict)
    overflowed: bool = False  # whether it has been seen to overflow float16
    repo: Repo | None = None  # the base, if it is on the hub
    revision: str | None = None  # the commit of what was named, base or adapter, if that is on the hub
    trained_on: Identity = field(default_factory=dict)  # the base that the adapter needs, where that is known

    @property
    def folder(self) -> Path:
        """Of a model that snugtune saved."""
        return self.adapter or Path(self.base)

    @property
    def may_change(self) -> bool:
        """Whether it is another run's model, which that run may extend, prune or delete."""
        return bool(self.record) and not self.revision

    @property
    def base_may_change(self) -> bool:
        """Whether it is a run's adapter whose base is a run's model too."""
        return self.may_change and bool(self.adapter) and not self.repo and Path(self.base, RECORD).is_file()

    @property
    def files(self) -> Folder | Repo:
        """The base's files. Those on the hub are downloaded as they are asked for."""
        return self.repo or Folder(self.base)

    def tokenizer_folder(self) -> Path:
        own = self.adapter and (self.adapter / "tokenizer_config.json").exists()
        return self.folder if own else self.files.on_disk()

    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        folder = self.tokenizer_folder()
        name = folder if folder == self.adapter else self.base
        try:
            tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except (OSError, ValueError, TypeError) as error:
            raise InputError(f"{name}: its tokenizer cannot be loaded. {first_line(error)}") from None
        # Given only a config, transformers makes up a tokenizer that knows nothing but its special tokens.
        if len(tokenizer) <= len(tokenizer.all_special_ids) + 2:
            raise InputError(f"{name} has no tokenizer files. Put tokenizer.json beside its config.json.")
        if not tokenizer.chat_template and (folder / "chat_template.json").is_file():  # only processors read this file
            tokenizer.chat_template = read_json(folder / "chat_template.json").get("chat_template")
        return tokenizer

    def processor(self, max_image_size: int | None) -> Processor:
        """The base's, for images."""
        kind = Processor if self.config.model_type in LAYOUTS else OwnProcessor
        return kind(self.config, self.files.on_disk, max_image_size)

    def weight_files(self) -> list[Path]:
        """Downloads them if need be. Every load comes through here, so none reads a base that has changed."""
        self.check_base()
        return self._weight_files()

    def weights_at_hand(self) -> list[Path]:
        """Those of the base's weight files that are already on this machine."""
        config = self.repo.cached(CONFIG) if self.repo else Path(self.base, CONFIG)
        return sorted(config.parent.glob("*.safetensors")) if config else []

    def check_format(self) -> None:
        """Refuse weights that could not be read, without fetching any. A model may be planned with none at all."""
        with suppress(NoAnswer):
            self._with_weights()

    def _with_weights(self) -> Folder | Repo:
        """The base's own files; or, if its weights are pickled, the hub's conversion of them."""
        names = self.repo.names() if self.repo else [path.name for path in Path(self.base).glob("*")]
        if WEIGHTS in names or WEIGHTS_INDEX in names or not any(map(PICKLES.fullmatch, names)):
            return self.files
        if self.repo and (converted := self.repo.conversion()):
            return converted
        unconverted = ", and the hub has no conversion of its .bin weights" * bool(self.repo)
        raise InputError(f"{self.base} has no {WEIGHTS}{unconverted}. {_PICKLED}")

    def _weight_files(self) -> list[Path]:
        self.files.on_disk()
        files = self._with_weights()
        files.on_disk()
        index = None if files.file(WEIGHTS) else files.file(WEIGHTS_INDEX)  # transformers prefers the single file too
        names = sorted(set(read_json(index).get("weight_map", {}).values())) if index else [WEIGHTS]
        with ThreadPoolExecutor(4) as pool:
            paths = list(pool.map(files.fetch, names))
        if None in paths:
            advice = "Its index names that file, so download or copy the model again." if index else _PICKLED
            raise InputError(f"{self.base} has no {names[paths.index(None)]}. {advice}")
        return [path for path in paths if path]

    def stored_keys(self) -> set[str] | None:
        """The keys of the base's weights, or None if only a download of the weights could tell."""
        whole = self.repo.cached(WEIGHTS) if self.repo else self.files.file(WEIGHTS)
        if whole:
            return set(TensorFiles([whole]).shapes)
        index = self.files.file(WEIGHTS_INDEX)
        return set(read_json(index).get("weight_map", {})) if index else None

    def base_identity(self) -> Identity:
        return ({"revision": self.repo.commit} if self.repo else {}) | {
            "weights": fingerprint.of_weights(self._weight_files()),
            CONFIG: fingerprint.of_config(read_json(self.files.on_disk() / CONFIG)),
        }

    def identity(self) -> Identity:
        """Of the base together with the adapter."""
        if not self.adapter:
            return self.base_identity()
        return self.base_identity() | {
            "adapter weights": fingerprint.of_weights([self.adapter / ADAPTER_WEIGHTS]),
            ADAPTER_CONFIG: fingerprint.of_config(read_json(self.adapter / ADAPTER_CONFIG)),
        }

    def check_base(self) -> None:
        if self.trained_on and (changed := differences(self.trained_on, self.base_identity())):
            raise InputError(
                f"{self.adapter} was trained on {self.base}, which has changed since ({changed}).\n"
                f"Put that model back. If it has moved, give its new place as base_model_name_or_path in "
                f"{self.folder / ADAPTER_CONFIG}."
            )


def differences(before: Identity, now: Identity, ignored: tuple[str, ...] = ()) -> str:
    """What is no longer as it was, in words, or nothing. The same files are the same model, wherever they came from."""
    parts = sorted(part for part in {*before, *now} - {"revision", *ignored} if before.get(part) != now.get(part))
    return ", ".join(f"other {part}" for part in parts)


def open_source(
    name: str, revision: str | None = None, base: str | None = None, base_revision: str | None = None
) -> Source:
    """`revision` is that of `name` on the hub. The others override what an adapter says of its base."""
    if Path(name).exists():
        if revision:
            raise InputError(f"{name} is a folder, and only a model on the hub has revisions. Leave out --revision.")
        return open_folder(saved_model(Path(name)), base, base_revision)
    repo = Repo.at(name, revision, (CONFIG, ADAPTER_CONFIG))
    if not repo.file(ADAPTER_CONFIG):
        return Source(name, read_config(name, repo), repo=repo, revision=repo.commit)
    repo.fetch(ADAPTER_WEIGHTS)
    return _open_adapter(repo.on_disk(), repo, base, base_revision)


def open_folder(folder: Path, base: str | None = None, base_revision: str | None = None) -> Source:
    """`folder` is what `saved_model` has found and checked, so its weights are not checksummed again."""
    if (folder / ADAPTER_CONFIG).is_file():
        return _open_adapter(folder, None, base, base_revision)
    record, path = read_record(folder), str(folder.absolute())
    return Source(path, read_config(path), None, record, record.get("overflowed", False))


def _open_adapter(folder: Path, repo: Repo | None, base: str | None, base_revision: str | None) -> Source:
    record, fields = read_record(folder), read_json(folder / ADAPTER_CONFIG)
    shown, named = repo.name if repo else folder, base or fields.get("base_model_name_or_path")
    if not named or not isinstance(named, str):
        raise InputError(f"{folder / ADAPTER_CONFIG} does not name its base model. Set base_model_name_or_path.")
    if not (folder / ADAPTER_WEIGHTS).is_file():
        raise InputError(f"{shown} has no {ADAPTER_WEIGHTS}. {_PICKLED}")
    trained_on = record.get("models", {}).get("base", {})
    revision = base_revision or fields.get("revision") or trained_on.get("revision")

    def on(base: str) -> Source:
        try:
            files = _files_at(base, revision)
            on_hub = files if isinstance(files, Repo) else None
            if files.file(ADAPTER_CONFIG):
                raise InputError("That is an adapter too. Merge it into its own base first.")
            config = read_config(files.name, on_hub)
        except InputError as error:
            raise InputError(f"{shown} is an adapter for {base}, which cannot be read.\n{error}") from None
        overflowed, commit = record.get("overflowed", False), repo.commit if repo else None
        source = Source(files.name, config, folder, record, overflowed, on_hub, commit, trained_on)
        if not on_hub:  # A hub model is checked once its weights are fetched.
            source.check_base()
            _check_age(folder, record, Path(files.name))
        return source

    if folder.name == ORIGIN and folder.with_name(ORIGIN_BASE).is_dir():
        return on(str(folder.with_name(ORIGIN_BASE)))
    if moved := _moved_along(folder, record, named):
        try:
            return on(str(moved))
        except InputError:
            if not Path(named).exists():
                raise
    return on(named)


def _check_age(adapter: Path, record: dict[str, Any], base: Path) -> None:
    """Format 1 kept no fingerprint of the base. One that was saved after the adapter cannot be the model it had."""
    if not record or "models" in record:
        return
    if "models" in read_record(base):
        raise InputError(
            f"{adapter} was trained on {base}, which has been saved again since. Put back the model that was there."
        )
    trained = (adapter / ADAPTER_WEIGHTS).stat().st_mtime
    # Copying changes dates too, so this is only a sign.
    if any(path.stat().st_mtime > trained + _COPYING_SECONDS for path in base.glob("*.safetensors")):
        print(
            f"{base} has newer weights than {adapter}, which is too old to hold their fingerprint. If they have "
            "changed, this is another model than was trained.",
            file=sys.stderr,
        )


def _files_at(name: str, revision: str | None) -> Folder | Repo:
    return Folder(str(Path(name).absolute())) if Path(name).exists() else Repo.at(name, revision, (CONFIG,))


def _moved_along(folder: Path, record: dict[str, Any], base: str) -> Path | None:
    """Where the base lies if it was copied or moved with the run, as `origin/` always is."""
    run, before = run_of(folder), record.get("job", {}).get("out")
    if not (run and before and Path(base).is_absolute()):
        return None
    within = os.path.relpath(base, before)
    place = Path(os.path.normpath(run / within))
    # Without a fingerprint, only the run's own copy can be trusted to be the same model.
    return place if place.is_dir() and (within == ORIGIN or "models" in record) else None


def read_record(folder: Path) -> dict[str, Any]:
    record = read_json(folder / RECORD) if (folder / RECORD).is_file() else {}
    if record.get("format_version", 0) > FORMAT_VERSION:
        raise InputError(f"{folder} was saved by a newer snugtune. Upgrade to open it.")
    return with_format(record)


def read_config(name: str, repo: Repo | None = None) -> Any:
    from transformers import CONFIG_MAPPING

    path = (repo or _files_at(name, None)).fetch(CONFIG)
    if path is None:
        raise InputError(f"{name} has no config.json, so it is not a transformers model or a snugtune run.")
    fields = read_json(path)
    if fields.get("model_type") not in CONFIG_MAPPING:
        raise InputError(
            f'{name}: transformers does not know the model type "{fields.get("model_type")}", and snugtune never '
            "runs a model's own code. Upgrade transformers, or choose another model."
        )
    try:
        config = CONFIG_MAPPING[fields["model_type"]].from_dict(_with_floats(fields))
    except Exception as error:  # each family validates in its own way
        raise InputError(f"{path} is not a valid config: {' '.join(str(error).split())}") from None
    with suppress(ValueError, AttributeError):  # It has several text models, or none.
        if config.get_text_config().vocab_size:
            return config
    raise InputError(f"{name} is a {config.model_type}, which is not a language model. Choose another model.")


def _with_floats(value: Any) -> Any:
    """transformers writes a number that JSON lacks as {"__float__": "Infinity"}."""
    if isinstance(value, dict):
        tagged = value.keys() == {"__float__"}
        return float(value["__float__"]) if tagged else {name: _with_floats(item) for name, item in value.items()}
    return [_with_floats(item) for item in value] if isinstance(value, list) else value


def read_json(path: Path) -> dict[str, Any]:
    try:
        fields = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{path} cannot be read: {error}") from None
    if not isinstance(fields, dict):
        raise InputError(f"{path} should hold a JSON object.")
    return fields
