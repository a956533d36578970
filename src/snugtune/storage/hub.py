"""A model's files, in a folder or at one commit on the hub. A file is absent only if the hub has said so."""

import json
import re
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from huggingface_hub import (
    cached_assets_path,
    constants,
    get_repo_discussions,
    hf_hub_download,
    model_info,
    try_to_load_from_cache,
)
from huggingface_hub import errors as hub_errors
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import validate_repo_id

from snugtune.spec.errors import InputError, first_line

WAITS = (1, 4)  # seconds before each new attempt, on top of the hub client's own retries
# The config, tokenizer, templates, processor and licence. They are fetched together, so that an export works offline.
_SMALL = re.compile(
    r"(additional_chat_templates/)?(tokenizer[^/]*|[^/.]+|[^/]+\.(json|jinja|txt|md|py|model|tiktoken|spm|codes))"
)
PICKLES = re.compile(r"pytorch_model[^/]*\.bin")
_CONVERTER = "SFconvertbot"  # The hub's own account. A pull request by anyone else could hold any weights.
T = TypeVar("T")


class NoAnswer(InputError):
    """The hub could not be reached at all."""


@dataclass(frozen=True)
class Folder:
    """A model's files in a local folder. It is read in the same way as a `Repo`."""

    name: str

    def names(self) -> list[str]:
        """Paths within the folder, except those in hidden folders."""
        paths = (path.relative_to(self.name) for path in Path(self.name).rglob("*") if path.is_file())
        return sorted(path.as_posix() for path in paths if not any(part[0] == "." for part in path.parent.parts))

    def file(self, name: str) -> Path | None:
        return Path(self.name, name) if Path(self.name, name).is_file() else None

    fetch = file

    def on_disk(self) -> Path:
        return Path(self.name)


@dataclass(frozen=True)
class Repo:
    """A model's files on the hub, pinned to one commit."""

    name: str
    commit: str

    @classmethod
    def at(cls, name: str, revision: str | None, marks: tuple[str, ...]) -> "Repo":
        """Pin a branch or tag by fetching the first of `marks` that exists, which the cache can also do offline."""
        try:
            validate_repo_id(name)
        except hub_errors.HFValidationError:
            raise InputError(
                f'There is no folder "{name}", and it is not a hub id such as "Qwen/Qwen3-0.6B".'
            ) from None
        if revision and re.fullmatch("[0-9a-f]{40}", revision):
            return cls(name, revision)
        cached = [mark for mark in marks if any(_snapshots(name).glob(f"*/{mark}"))]
        for mark in dict.fromkeys((*cached, *marks)):
            if path := _download(name, mark, revision):
                return cls(name, path.parent.name)
        raise InputError(f"{name} has no {marks[0]}, so it is not a transformers model or an adapter.")

    def names(self) -> list[str]:
        return self._names

    def file(self, name: str) -> Path | None:
        return self.cached(name) or (self.fetch(name) if name in self._names else None)

    def cached(self, name: str) -> Path | None:
        return Folder(str(self._snapshot)).file(name)

    def fetch(self, name: str) -> Path | None:
        """A file that must be there. Offline, its absence from the cache is an error that says so."""
        return _download(self.name, name, self.commit)

    def on_disk(self) -> Path:
        """The folder in the cache, with every small file in it."""
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(self.file, filter(_SMALL.fullmatch, self._names)))
        if self._remembered is None and self._listed is not None:
            with suppress(OSError):  # The cache may be read-only.
                self._listing().write_text(json.dumps(self._listed), encoding="utf-8")
        return self._snapshot

    def conversion(self) -> "Repo | None":
        """The pull request in which the hub has converted this commit's pickled weights to safetensors, if any."""
        note = self._listing().with_suffix(".converted")
        with suppress(OSError):
            if re.fullmatch("[0-9a-f]{40}", commit := note.read_text(encoding="utf-8")):
                return Repo(self.name, commit)
        found = _ask(self.name, self.commit, self._find_conversion, "its conversion to safetensors")
        if found:
            with suppress(OSError):  # The cache may be read-only.
                note.write_text(found.commit, encoding="utf-8")
        return found

    def _find_conversion(self) -> "Repo | None":
        """A request may be older or newer than this commit, so it must hold the very same pickles."""

        def pickles(revision: str | None) -> tuple[str, dict[str, str | None]]:
            info = model_info(self.name, revision=revision, files_metadata=True, timeout=30)
            blobs = {file.rfilename: file.blob_id for file in info.siblings or () if PICKLES.fullmatch(file.rfilename)}
            return str(info.sha), blobs

        try:
            requests = list(get_repo_discussions(self.name, author=_CONVERTER, discussion_type="pull_request"))
        except hub_errors.HfHubHTTPError as error:
            if error.response.status_code in (403, 404):  # Discussions are turned off, or a mirror has none.
                return None
            raise
        _, own = pickles(self.commit)
        for request in requests:
            if request.author == _CONVERTER and request.status == "open" and all(own.values()):
                commit, theirs = pickles(request.git_reference)
                if theirs == own:
                    return Repo(self.name, commit)
        return None

    @property
    def _snapshot(self) -> Path:
        return _snapshots(self.name) / self.commit

    def _listing(self) -> Path:
        return cached_assets_path("snugtune", self.name, "files") / f"{self.commit}.json"

    @cached_property
    def _remembered(self) -> list[str] | None:
        try:
            return list(json.loads(self._listing().read_bytes()))
        except (OSError, ValueError):
            return None

    @cached_property
    def _listed(self) -> list[str] | None:
        """What the hub says that the commit holds. None means that a model which another program cached must do."""
        try:
            info = _ask(self.name, self.commit, lambda: model_info(self.name, revision=self.commit, timeout=30))
        except NoAnswer:
            if any(self._snapshot.glob("*.safetensors")) or (constants.HF_HUB_OFFLINE and self._snapshot.is_dir()):
                return None
            raise
        return sorted(file.rfilename for file in info.siblings or ())

    @cached_property
    def _names(self) -> list[str]:
        return self._remembered or self._listed or Folder(str(self._snapshot)).names()


def _snapshots(name: str) -> Path:
    return Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=name, repo_type="model"), "snapshots")


def _download(name: str, file: str, revision: str | None) -> Path | None:
    def fetch() -> Path | None:
        try:
            return Path(hf_hub_download(name, file, revision=revision))
        except hub_errors.RemoteEntryNotFoundError:
            return None
        except hub_errors.HTTPError as error:
            # Before its version 2, the client does not turn to its cache when a connection is dropped.
            cached = try_to_load_from_cache(name, file, revision=revision)
            if isinstance(error, hub_errors.HfHubHTTPError) or not isinstance(cached, str):
                raise
            return Path(cached)

    return _ask(name, revision, fetch, file)


def _ask(name: str, revision: str | None, request: Callable[[], T], what: str = "its list of files") -> T:
    waits = iter(() if constants.HF_HUB_OFFLINE else WAITS)
    while True:
        try:
            return request()
        except hub_errors.GatedRepoError:
            raise InputError(
                f"{name} is a gated model. Accept its terms at https://huggingface.co/{name}, then run `hf auth login`."
            ) from None
        except hub_errors.RepositoryNotFoundError:
            raise InputError(
                f'There is no model "{name}" on the hub, and no such folder. Check the spelling; if it is private, '
                "run `hf auth login`."
            ) from None
        except hub_errors.RevisionNotFoundError:
            raise InputError(f'{name} has no revision "{revision}" on the hub.') from None
        except (hub_errors.HTTPError, OSError, RuntimeError) as error:  # Xet's downloads raise RuntimeError.
            cause = error.__cause__ or error
            status = cause.response.status_code if isinstance(cause, hub_errors.HfHubHTTPError) else None
            retried = isinstance(error, hub_errors.LocalEntryNotFoundError) and status is None  # by the client
            refused = status is not None and status < 500 and status not in (408, 429)
            if retried or refused or (wait := next(waits, None)) is None:
                raise (InputError if status else NoAnswer)(
                    f'The model "{name}" is not a folder, and the hub did not supply {what} ({first_line(cause)}).\n'
                    "Check the spelling and the connection, and try again. If it is gated or private, run "
                    "`hf auth login`; if it is in the cache, set HF_HUB_OFFLINE=1."
                ) from None
            time.sleep(wait)
