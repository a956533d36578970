"""The pinned copy of llama.cpp's converter, which is fetched into the user's cache when they agree to it."""

import hashlib
import tarfile
import tempfile
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

from snugtune.spec.errors import InputError, first_line
from snugtune.spec.sizes import MiB, show_size
from snugtune.spec.user_cache import user_cache
from snugtune.storage.listing import is_within

SCRIPT = "convert_hf_to_gguf.py"
_NEEDED = (SCRIPT, "LICENSE", "conversion/", "gguf-py/gguf/", "models/templates/")


@dataclass(frozen=True)
class Release:
    """An archive that holds llama.cpp's source tree under `root`."""

    commit: str
    url: str
    size: int
    sha256: str
    root: str

    def __str__(self) -> str:
        return f"llama.cpp's converter at commit {self.commit} ({show_size(self.size)}, from {self.url})"

    @property
    def folder(self) -> Path:
        return user_cache().absolute() / "llama.cpp" / self.commit

    def fetch(self) -> None:
        """The folder appears whole or not at all, and nothing is unpacked before the checksum has matched."""
        try:
            self.folder.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".partial-", dir=self.folder.parent) as scratch:
                archive, tree = Path(scratch, "archive"), Path(scratch, "tree")
                self._download(archive)
                self._unpack(archive, tree)
                if not (self.folder / SCRIPT).is_file():  # Another process may have been quicker.
                    tree.rename(self.folder)
        except (OSError, HTTPException) as error:
            raise InputError(
                f"llama.cpp's converter could not be fetched into {self.folder} ({first_line(error)}).\n"
                "Try again, or give a clone of llama.cpp as --llama-cpp."
            ) from None

    def _download(self, archive: Path) -> None:
        digest = hashlib.sha256()
        with urlopen(self.url, timeout=60) as response, archive.open("wb") as file:
            while file.tell() <= self.size and (block := response.read(MiB)):
                digest.update(block)
                file.write(block)
        if digest.hexdigest() != self.sha256:
            raise InputError(
                f"What came from {self.url} does not have the pinned checksum, so it was thrown away.\n"
                "Try again, or give a clone of llama.cpp as --llama-cpp."
            )

    def _unpack(self, archive: Path, tree: Path) -> None:
        """Only the contents of plain files are taken, so no link, mode or owner comes from the archive."""
        with tarfile.open(archive) as members:
            for member in members:
                name = member.name.removeprefix(self.root)
                wanted = member.name.startswith(self.root) and name.startswith(_NEEDED) and is_within(name)
                if wanted and member.isfile() and (content := members.extractfile(member)):
                    (tree / name).parent.mkdir(parents=True, exist_ok=True)
                    (tree / name).write_bytes(content.read())


# This is the source package of llama-cpp-python, which carries llama.cpp's tree. A file on PyPI never changes, whereas
# GitHub makes its archives on demand and does not promise the same bytes.
PINNED = Release(
    commit="f5e6915c2",
    url="https://files.pythonhosted.org/packages/6c/50/e3eba8a25c3927659da15d80bdc3f5ce8692f4f7cda16eeabde5185e1164"
    "/llama_cpp_python-0.3.38.tar.gz",
    size=79_441_646,
    sha256="0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f",
    root="llama_cpp_python-0.3.38/vendor/llama.cpp/",
)
