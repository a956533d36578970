"""Where a model comes from: the hub, a folder, or an earlier run. Nothing here reads weights or runs remote code."""

import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import errors as hub_errors
from huggingface_hub import hf_hub_download, list_repo_files

from snugtune.model.listing import RECORD as RECORD
from snugtune.model.runs import saved_model as saved_model
from snugtune.spec.errors import InputError, first_line

FORMAT_VERSION = 1
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
WEIGHTS, WEIGHTS_INDEX = "model.safetensors", "model.safetensors.index.json"


@dataclass(frozen=True)
class Source:
    base: str  # the hub id or folder that has the config and the weights
    config: Any
    adapter: Path | None = None  # a LoRA adapter that lies on top of them
    record: dict[str, Any] = field(default_factory=dict)
    overflowed: bool = False  # whether it has been seen to overflow float16

    @property
    def folder(self) -> Path:
        """Of a model that snugtune saved."""
        return self.adapter or Path(self.base)

    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        name = self.adapter if self.adapter and (self.adapter / "tokenizer_config.json").exists() else self.base
        try:
            tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        except (OSError, ValueError, TypeError) as error:
            raise InputError(f"{name}: its tokenizer cannot be loaded. {first_line(error)}") from None
        # Given only a config, transformers makes up a tokenizer that knows nothing but its special tokens.
        if len(tokenizer) <= len(tokenizer.all_special_ids) + 2:
            raise InputError(f"{name} has no tokenizer files. Put tokenizer.json beside its config.json.")
        return tokenizer

    def file(self, name: str) -> Path | None:
        """One of the base's files, downloaded if need be, or None if it has no such file."""
        return _file(self.base, name)

    def file_names(self) -> list[str]:
        """All of the base's files, by their paths within it, but for those in hidden folders."""
        if Path(self.base).exists():
            root = Path(self.base)
            names = [path.relative_to(root).as_posix() for path in root.rglob("*") if path.is_file()]
        else:
            with _hub(self.base):
                names = list_repo_files(self.base)
        return sorted(name for name in names if not any(part.startswith(".") for part in name.split("/")[:-1]))

    def weight_files(self) -> list[Path]:
        """Downloads them if need be."""
        index = _file(self.base, WEIGHTS_INDEX)
        names = sorted(set(read_json(index)["weight_map"].values())) if index else [WEIGHTS]
        with ThreadPoolExecutor(4) as pool:
            paths = list(pool.map(partial(_file, self.base), names))
        if None in paths:
            raise InputError(
                f"{self.base} has no {names[paths.index(None)]}. Only safetensors weights are read, since a pickled "
                ".bin file can run code; transformers' save_pretrained converts one that you trust."
            )
        return [path for path in paths if path]


def open_source(name: str) -> Source:
    folder = saved_model(Path(name))
    record = read_record(folder)
    if not (folder / ADAPTER_CONFIG).is_file():
        base = str(folder.absolute()) if folder.is_dir() else name
        return Source(base, read_config(base), None, record, record.get("overflowed", False))
    base = read_json(folder / ADAPTER_CONFIG).get("base_model_name_or_path", "")
    if not base:
        raise InputError(f"{folder / ADAPTER_CONFIG} does not name its base model. Set base_model_name_or_path.")
    try:
        return Source(base, read_config(base), folder, record, record.get("overflowed", False))
    except InputError as error:
        raise InputError(f"{folder} is an adapter for {base}, which cannot be read.\n{error}") from None


def read_record(folder: Path) -> dict[str, Any]:
    record = read_json(folder / RECORD) if (folder / RECORD).is_file() else {}
    if record.get("format_version", 0) > FORMAT_VERSION:
        raise InputError(f"{folder} was saved by a newer snugtune. Upgrade to open it.")
    return record


def read_config(name: str) -> Any:
    from transformers import CONFIG_MAPPING

    path = _file(name, "config.json")
    if path is None:
        raise InputError(f"{name} has no config.json, so it is not a transformers model or a snugtune run.")
    fields = read_json(path)
    if fields.get("model_type") not in CONFIG_MAPPING:
        raise InputError(
            f'{name}: transformers does not know the model type "{fields.get("model_type")}", and snugtune never '
            "runs a model's own code. Upgrade transformers, or choose another model."
        )
    try:
        return CONFIG_MAPPING[fields["model_type"]].from_dict(fields)
    except Exception as error:  # each family validates in its own way
        raise InputError(f"{path} is not a valid config: {' '.join(str(error).split())}") from None


def read_json(path: Path) -> dict[str, Any]:
    try:
        fields = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{path} cannot be read: {error}") from None
    if not isinstance(fields, dict):
        raise InputError(f"{path} should hold a JSON object.")
    return fields


def _file(name: str, filename: str) -> Path | None:
    if Path(name).exists():
        return Path(name, filename) if Path(name, filename).is_file() else None
    with _hub(name):
        try:
            return Path(hf_hub_download(name, filename))
        except hub_errors.LocalEntryNotFoundError:
            if filename != WEIGHTS_INDEX:  # offline, a model without one looks the same
                raise
        except hub_errors.EntryNotFoundError:
            pass
    return None


@contextmanager
def _hub(name: str) -> Iterator[None]:
    try:
        yield
    except hub_errors.GatedRepoError:
        raise InputError(
            f"{name} is a gated model. Accept its terms at https://huggingface.co/{name}, then run `hf auth login`."
        ) from None
    except hub_errors.HFValidationError:
        raise InputError(f'There is no folder "{name}", and it is not a hub id such as "Qwen/Qwen3-0.6B".') from None
    except hub_errors.RepositoryNotFoundError:
        raise InputError(
            f'There is no model "{name}" on the hub, and no such folder. Check the spelling; if it is private, '
            "run `hf auth login`."
        ) from None
    except (hub_errors.LocalEntryNotFoundError, hub_errors.HfHubHTTPError) as error:
        cause = first_line(error.__cause__ or error)
        raise InputError(
            f'The model "{name}" is not a folder, and the hub did not supply it ({cause}).\n'
            "Check the spelling and the connection; if it is gated or private, run `hf auth login`."
        ) from None
