"""A run's folder, opened from Python."""

import os
from pathlib import Path
from typing import Any

from snugtune.engine.folder import RunFolder
from snugtune.model.source import read_json
from snugtune.spec.errors import InputError


class Run:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        if not self.path.is_dir():
            raise InputError(f"There is no run at {self.path}. Give the folder that was `train`'s --out.")

    @property
    def metrics(self) -> list[dict[str, Any]]:
        return RunFolder(self.path).lines()

    @property
    def summary(self) -> dict[str, Any]:
        return read_json(RunFolder(self.path).summary)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"
