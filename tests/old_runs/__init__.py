"""A project folder with runs that commit df4c366 wrote, in format 1. make.py says what is in it."""

import tarfile
from pathlib import Path

ARCHIVE = Path(__file__).resolve().with_name("project.tar.xz")
PLACEHOLDER = b"@PROJECT@"  # stands for the project's own path in its files


def unpack(project):
    """Put the project in this folder, as if its runs had been made there."""
    with tarfile.open(ARCHIVE) as archive:
        for member in filter(tarfile.TarInfo.isfile, archive):
            path = project / member.name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(archive.extractfile(member).read().replace(PLACEHOLDER, bytes(project)))
    return project
