"""Uploading an export to the hub, under the same rules as writing it to a folder."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import validate_repo_id

from snugtune.shipping.modelfile import MODELFILE
from snugtune.spec.errors import InputError, SnugtuneError, first_line
from snugtune.spec.run_files import LISTING
from snugtune.storage import listing
from snugtune.storage.source import ADAPTER_CONFIG, CONFIG, WEIGHTS, WEIGHTS_INDEX

_EDITABLE = ("README.md", MODELFILE)
_OF_A_MODEL = {*_EDITABLE, CONFIG, ADAPTER_CONFIG, WEIGHTS, WEIGHTS_INDEX}
_LOG_IN = "Run `hf auth login` with a token that may write, or set HF_TOKEN."
_FAILURES = (hub_errors.HTTPError, OSError, RuntimeError, ValueError)  # Xet's uploads raise RuntimeError.


class Upload:
    """A repository that an export may go to. Making one checks the name, the token and what the repository holds."""

    def __init__(self, name: str, public: bool, overwrite: bool) -> None:
        try:
            validate_repo_id(name)
        except hub_errors.HFValidationError:
            raise InputError(f'"{name}" is not a name for the hub. Give --push one like "you/your-model".') from None
        self.name, self._public, self._overwrite = name, public, overwrite
        with self._asking():
            if not (token := get_token()):
                raise InputError(f"--push needs a token for the hub. {_LOG_IN}")
            self._api = HfApi(token=token)
            account = self._api.whoami()
            self.name = name if "/" in name else f"{account['name']}/{name}"
            role = account.get("auth", {}).get("accessToken", {}).get("role")
            if role == "read":
                raise InputError(f"Your token for the hub may only read. {_LOG_IN}")
            self._exists = self._contents()[0] is not None
            owner, own = self.name.partition("/")[0], [account, *account.get("orgs", ())]
            if self._exists and (role == "fineGrained" or owner != account["name"]):
                self._api.auth_check(self.name, write=True)
            elif role != "fineGrained" and owner.lower() not in (each["name"].lower() for each in own):
                raise InputError(f'You are logged in as {account["name"]}, who cannot make a model under "{owner}".')

    def create(self) -> None:
        """Only making a repository shows that the token may, so this comes before the long work."""
        if not self._exists:
            with self._asking():
                self._api.create_repo(self.name, private=not self._public, exist_ok=True)

    def send(self, folder: Path) -> str:
        """Upload the export's own files in one commit, and none that a user has added. Returns the model's address."""
        names = {*listing.listed(folder), LISTING}
        try:
            with self._asking():
                commit, earlier, others = self._contents()  # It may have changed, or become public, since the check.
                self._refuse_to_replace(others & names)
                added = [CommitOperationAdd(name, folder / name) for name in sorted(names)]
                stale = [CommitOperationDelete(name) for name in sorted(earlier - names)]
                message = "Upload an export from snugtune"
                self._api.create_commit(self.name, [*added, *stale], commit_message=message, parent_commit=commit)
        except InputError as error:
            raise SnugtuneError(
                f"{error}\nThe export is in {folder}, but was not uploaded. To try again, add --overwrite."
            ) from None
        return f"{self._api.endpoint}/{self.name}"

    def _contents(self) -> tuple[str | None, set[str], set[str]]:
        """Its commit, the files of an earlier export, and all others. It raises if the export may not go there."""
        try:
            info = self._api.model_info(self.name, timeout=30)
        except hub_errors.RepositoryNotFoundError:
            return None, set(), set()
        if not info.private and not self._public:
            raise InputError(f"{self.name} is public. Pass --public to upload there, or give --push another name.")
        if info.private and self._public:
            raise InputError(f"{self.name} is private. Leave out --public, or make it public in its settings first.")
        names = {file.rfilename for file in info.siblings or ()}
        earlier = self._earlier_export(names, info.sha) if LISTING in names else set()
        self._refuse_to_replace((names - earlier) & _OF_A_MODEL)
        return info.sha, earlier, names - earlier

    def _earlier_export(self, names: set[str], commit: str | None) -> set[str]:
        if not self._overwrite:
            raise InputError(f"{self.name} already holds a model. Give --push another name, or pass --overwrite.")
        with tempfile.TemporaryDirectory() as copy:
            for name in names & {LISTING, *_EDITABLE}:
                self._api.hf_hub_download(self.name, name, revision=commit, local_dir=copy)
            if edited := listing.changed(Path(copy)):
                raise InputError(
                    f"{edited[0].name} in {self.name} has changed since it was uploaded, so --overwrite will not "
                    "replace it. Delete it there, or give --push another name."
                )
            return names & {LISTING, *listing.listed(Path(copy))}

    def _refuse_to_replace(self, names: set[str]) -> None:
        if names:
            raise InputError(
                f"{min(names)} in {self.name} is in the way, and snugtune did not write it. Delete it there, or give "
                "--push another name."
            )

    @contextmanager
    def _asking(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except _FAILURES as error:
            status = error.response.status_code if isinstance(error, hub_errors.HfHubHTTPError) else None
            if status in (401, 403):
                said = getattr(error, "server_message", None) or f"status {status}"
                raise InputError(f"The hub refuses your token for {self.name} ({said}). {_LOG_IN}") from None
            raise InputError(
                f"The hub did not take a request for {self.name} ({first_line(error)}). Check the connection."
            ) from None
