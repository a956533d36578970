"""The pinned copy of llama.cpp's converter, which is fetched into the user's cache when they agree to it."""

import os
import subprocess
import tarfile
import tempfile
from dataclasses import dataclass
from pathlib import Path

from snugtune.spec.errors import InputError, first_line
from snugtune.spec.user_cache import user_cache
from snugtune.storage.listing import is_within

SCRIPT = "convert_hf_to_gguf.py"
PATIENCE = 1800  # seconds
_NEEDED = (SCRIPT, "LICENSE", "conversion/", "gguf-py/gguf/", "models/templates/")


@dataclass(frozen=True)
class Release:
    """One commit of llama.cpp. git checks what arrives against the commit's hash, so a moved tag cannot change it."""

    name: str
    commit: str
    repository: str

    def __str__(self) -> str:
        return f"llama.cpp's converter, release {self.name}, from {self.repository}"

    @property
    def folder(self) -> Path:
        return user_cache().absolute() / "llama.cpp" / self.name

    def fetch(self) -> None:
        """The folder appears whole or not at all."""
        try:
            self.folder.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".partial-", dir=self.folder.parent) as scratch:
                archive, tree = Path(scratch, "archive.tar"), Path(scratch, "tree")
                self._download(Path(scratch, "git"), archive)
                _unpack(archive, tree)
                if not (self.folder / SCRIPT).is_file():  # Another process may have been quicker.
                    tree.rename(self.folder)
        except (OSError, subprocess.SubprocessError) as error:
            cause = (getattr(error, "stderr", None) or b"").decode(errors="replace").strip().partition("\n")[0]
            raise InputError(
                f"llama.cpp's converter could not be fetched with git into {self.folder} "
                f"({cause or first_line(error)}).\nTry again, or give a clone of llama.cpp as --llama-cpp."
            ) from None

    def _download(self, git_folder: Path, archive: Path) -> None:
        environment = os.environ | {"GIT_DIR": str(git_folder), "GIT_TERMINAL_PROMPT": "0"}
        for words in (
            ("init", "--bare"),
            ("fetch", "--quiet", "--depth", "1", self.repository, self.commit),
            ("archive", "--output", str(archive), self.commit),
        ):
            subprocess.run(["git", *words], env=environment, capture_output=True, check=True, timeout=PATIENCE)


def _unpack(archive: Path, tree: Path) -> None:
    """Only the contents of the converter's plain files are taken, so no link or mode comes from the archive."""
    with tarfile.open(archive) as members:
        for member in members:
            wanted = member.isfile() and member.name.startswith(_NEEDED) and is_within(member.name)
            if wanted and (content := members.extractfile(member)):
                (tree / member.name).parent.mkdir(parents=True, exist_ok=True)
                (tree / member.name).write_bytes(content.read())


PINNED = Release("b12651", "f5e6915c28f10330885fcb9243a93ae98d3115ab", "https://github.com/ggml-org/llama.cpp")
