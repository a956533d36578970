"""Whatever a job names as its data, as sources of records: one for each file, sheet, hub data set or Python object."""

import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from snugtune.data.files import sources_format_1
from snugtune.data.files.arrow import read_parquet
from snugtune.data.files.documents import read_document
from snugtune.data.files.folders import files_in, is_about_the_data, is_saved_dataset
from snugtune.data.files.hub import HUB_NAME, open_hub
from snugtune.data.files.lines import read_json, read_text, readable
from snugtune.data.files.objects import open_object
from snugtune.data.files.sheets import open_sheets
from snugtune.data.files.split_names import EVALUATION, splits_of
from snugtune.data.files.tables import read_csv
from snugtune.data.records import Reading, Records, Source, listed
from snugtune.spec.entries import DOCUMENT_SUFFIXES, PYTHON_OBJECT, SUFFIXES, Entry, is_glob, path_as_text, suffix_of
from snugtune.spec.errors import InputError, nearest

_READERS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), read_json),
    **dict.fromkeys((".csv", ".tsv"), read_csv),
    **dict.fromkeys(DOCUMENT_SUFFIXES, read_text),
    ".parquet": read_parquet,
}
_WORKBOOKS = (".xlsx", ".xlsm")


def open_sources(entries: Sequence[Entry], reading: Reading, evaluated: Collection[Path] = ()) -> list[Source]:
    """Each once, in order. A folder or a glob passes over the files in `evaluated`."""
    if not entries:
        raise InputError("No data was given. Name a file, a folder or a hub data set with --data.")
    sources: dict[Any, Source] = {}
    twice = []
    for index, entry in enumerate(entries):
        if entry.weight != 1 and not reading.trains:
            raise InputError("Only data to train on can have a weight.\nLeave it out.")
        name = f"{reading.option}[{index}]" if len(entries) > 1 else reading.option
        for source in _sources(path_as_text(entry.source), name, reading, evaluated):
            source = replace(source, weight=entry.weight, entry=index)
            key = source.identity or (entry.source if isinstance(entry.source, str) else id(entry.source))
            if key in sources:
                twice.append(source.name)
                source = _one_of(sources[key], source)
            sources[key] = source
    if twice:
        reading.notes.append(f"Reached more than once, and read once: {listed(twice, 6)}.")
    if len(entries) > 1 and reading.trains:
        _note_doubtful([Path(each.name) for each in sources.values() if each.identity and not each.found], reading)
    return list(sources.values())


def open_records(given: Any, reading: Reading) -> Source:
    """One thing's records as one source, for a caller that needs no columns."""
    first, *others = sources = open_sources([Entry(given)], reading)
    return Source(str(given), lambda: chain.from_iterable(each.read() for each in sources)) if others else first


def _one_of(first: Source, again: Source) -> Source:
    """A file that is named outright keeps its own weight, whatever folder it also lies in."""
    if first.found != again.found:
        return again if first.found else first
    if first.weight != again.weight:
        raise InputError(f"{again.name} is given the weights {first.weight:g} and {again.weight:g}.\nKeep one.")
    return first


def _note_doubtful(files: list[Path], reading: Reading) -> None:
    """The shell's globs name files outright, with no thought for what they are."""
    named = zip(files, splits_of([Path(path.name) for path in files]), strict=True)
    if doubtful := [path.name for path, split in named if split in EVALUATION or is_about_the_data(path)]:
        reading.notes.append(
            f"Training on {listed(doubtful, 6)}, as named outright. A folder or a quoted glob passes over such files."
        )


def _sources(given: Any, name: str, reading: Reading, evaluated: Collection[Path]) -> list[Source]:
    if not isinstance(given, str):
        return [open_object(given, name, reading)]
    if given.startswith(PYTHON_OBJECT):
        raise InputError(
            f'This job\'s {name} was the Python object "{given.removeprefix(PYTHON_OBJECT)}", which a job file cannot '
            f"hold.\nPass it again from Python, as in snugtune.train(..., {reading.option}=...)."
        )
    path = Path(given)
    folder = os.path.isdir(given) and not is_saved_dataset(path)  # noqa: PTH112 (Path's raises on a very long name)
    if folder and reading.format_1:
        return [sources_format_1.open_folder(path, reading, open_records)]
    if folder or is_glob(given):
        files = files_in(given, reading, evaluated)
        return [replace(source, found=True) for file in files for source in _file(file, reading)]
    if os.path.lexists(given):
        return _file(path, reading)
    book, _, sheet = given.rpartition(":")
    if suffix_of(book) in _WORKBOOKS and os.path.lexists(book):
        return _file(Path(book), reading, sheet)
    hub = HUB_NAME.fullmatch(given)
    if hub and not _meant_as_a_path(hub["repository"]):
        return [open_hub(hub, reading)]
    parent = path.parent
    beside = [entry.name for entry in parent.iterdir()] if os.access(parent, os.R_OK) and parent.is_dir() else []
    raise InputError(f"{given}: there is no such file or folder.{nearest(path.name, beside) or ' Check the path.'}")


def _meant_as_a_path(name: str) -> bool:
    """`datasets` also loads a folder's subsets and splits, as in FOLDER::train[:100]."""
    in_a_folder = "/" in name and os.path.isdir(name.partition("/")[0]) and not os.path.isdir(name)  # noqa: PTH112
    with_an_ending = "/" not in name and suffix_of(name)[1:].isalpha()
    return in_a_folder or with_an_ending or name.startswith(".") or suffix_of(name) in SUFFIXES


def _file(path: Path, reading: Reading, sheet: str | None = None) -> list[Source]:
    suffix = suffix_of(path)
    if not path.is_dir() and suffix not in SUFFIXES:
        raise InputError(f"{path}: its name does not end in a known format.\nSave it as one of {', '.join(SUFFIXES)}.")
    with readable(path, reading):
        status = path.stat()
        if path.is_dir():
            import datasets

            sources = [open_object(datasets.load_from_disk(str(path)), str(path), reading)]
        elif suffix in _WORKBOOKS:
            sources = open_sheets(path, reading, sheet)
        else:
            document = suffix in DOCUMENT_SUFFIXES and reading.documents
            read = read_document if document else _READERS[suffix]
            sources = [Source(str(path), lambda: _records(path, read, reading), document=document)]
    # Links and other spellings of the path lead to the same file.
    file = (status.st_dev, status.st_ino) if status.st_ino else path.resolve()
    return [replace(source, identity=(file, source.identity)) for source in sources]


def files_of(entries: Sequence[Entry], reading: Reading) -> set[Path]:
    """The files on this machine that these entries would read, resolved."""
    quiet, files = replace(reading, notes=[]), list[Path]()
    for name in (entry.source for entry in entries if isinstance(entry.source, str)):
        several = is_glob(name) or (os.path.isdir(name) and not is_saved_dataset(Path(name)))  # noqa: PTH112
        files += files_in(name, quiet) if several else [Path(name)] * os.path.lexists(name)
    return {path.resolve() for path in files}


def _records(path: Path, read: Callable[[Path, Reading], Records], reading: Reading) -> Records:
    with readable(path, reading):
        yield from read(path, reading)
