"""The data files in a folder or under a glob, and why each of the others is passed over."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cache
from glob import iglob
from itertools import chain, takewhile
from pathlib import Path

from snugtune.data.files.split_names import reasons_to_pass_over, splits_of, words_of
from snugtune.data.records import Reading, counted, listed
from snugtune.spec import run_files
from snugtune.spec.entries import SUFFIXES, suffix_of
from snugtune.spec.errors import InputError

MAX_FILES = 1_000_000
_WILD = re.compile(r"[*?\[]")
# Names that could as well be a topic's, such as Security.md, count only in capitals.
_ABOUT_THE_DATA = re.compile(
    r"""(?x)
    (?i: (read_?me([._ -].*)? | (un)?licen[cs]es?([._-](mit|apache|bsd|cc|l?gpl|data|code).*)? | copying | changelog
          | contributing | code[_-]of[_-]conduct | (data|dataset|model)[_-]?card | datasheet) \.(txt|md|markdown)
      | (requirements([._-](dev|test|lock|docs|gpu|cpu|train)\w*)? | (dev|test)[_-]requirements | cmakelists | robots
          | vocab | merges | (md5|sha\d*)sums? | checksums?) \.txt
      | (dataset[_-](infos?|dict|metadata) | (\w+[_.-])?(config|schema) | state | metadata | croissant | vocab
          | package(-lock)? | tsconfig | tokenizer | special_tokens_map | added_tokens | snugtune(-files)?) \.json
      | sample_?submission\.csv )
    | (LICEN[CS]E.* | NOTICES? | AUTHORS | CONTRIBUTORS | CITATION | SECURITY | CHANGES | HISTORY | NOTES | TODO
        | INSTALL | VERSION) \.(txt|md)
    """
)
_TOOLS = ("__pycache__", "__MACOSX", "node_modules", "site-packages", "wandb")
_MODEL_FILES = (run_files.RECORD, "adapter_config.json", "trainer_state.json", "tokenizer_config.json")
_RUN_FILES = (*run_files.LIKE_DATA, run_files.CHECKPOINTS)


def is_saved_dataset(folder: Path) -> bool:
    """Whether `save_to_disk` wrote it."""
    return (folder / "dataset_dict.json").exists() or ((folder / "state.json").exists() and any(folder.glob("*.arrow")))


def is_about_the_data(path: Path) -> bool:
    return _ABOUT_THE_DATA.fullmatch(path.name.removesuffix(".gz")) is not None


def files_in(name: str, reading: Reading, evaluated: Collection[Path] = ()) -> list[Path]:
    """What a folder or a glob gives, in name order. `evaluated` holds the resolved paths of eval_data's files."""
    pattern = not os.path.isdir(name)  # noqa: PTH112 (Path's own test raises on a name that is too long)
    root = Path(*takewhile(lambda part: not _WILD.search(part), Path(name).parts)) if pattern else Path(name)
    reasons: dict[Path, str] = {}
    for path, reason in _Walk(root).matches(name) if pattern else _Walk(root).inside(root):
        reasons[path] = reason
        if len(reasons) > MAX_FILES:
            raise InputError(f"{name} holds over the limit of {MAX_FILES:,} files.\nName fewer, or join them.")
    files = sorted(path for path, reason in reasons.items() if not reason)
    asked = words_of(str(Path(name).relative_to(root))) if pattern else []
    splits = splits_of([path.relative_to(root) for path in files], asked)
    reasons |= zip(files, reasons_to_pass_over(splits, reading, keep_unsplit=pattern), strict=True)
    files = [path for path in files if not reasons[path]]
    if evaluated and (others := [path for path in files if path.resolve() not in evaluated]):
        reasons |= dict.fromkeys(set(files).difference(others), "for evaluation")
        files = others

    passed = defaultdict(list)
    for path, reason in sorted(reasons.items()):
        passed[reason].append(path.relative_to(root))
    read = passed.pop("", [])
    why = "; ".join(f"{listed(paths, 6)} ({reason})" for reason, paths in passed.items())
    why = f" Passed over {why}." if why else ""
    if not files:
        fix = "To read one of those, name it outright" if why else f"A file's name should end in {', '.join(SUFFIXES)}"
        raise InputError(f"{name} {'matches' if pattern else 'holds'} no data file to read.{why}\n{fix}.")
    fix = " A file that is named outright is read." * bool(why)
    reading.notes.append(f"{name}: read {counted(len(read), 'file')}, {listed(read, 6)}.{why}{fix}")
    return files


class _Walk:
    """Gives each path below `root` with the reason to pass over it, which is empty for data. Hidden ones go unsaid."""

    def __init__(self, root: Path) -> None:
        self._root, self._root_is_run = root, _is_run(root)
        self._seen: set[Path] = set()
        self._reason = cache(self._reason_for)

    def inside(self, folder: Path) -> Iterator[tuple[Path, str]]:
        if (real := folder.resolve()) in self._seen:  # Links can lead in a circle.
            return
        self._seen.add(real)
        try:
            paths = sorted(folder.iterdir())
        except OSError as error:
            raise InputError(f"{folder}: cannot read it ({error.strerror}).") from None
        for path in paths:
            yield from self._found(path)

    def matches(self, pattern: str) -> Iterator[tuple[Path, str]]:
        outright = not _WILD.search(Path(pattern).name)  # as in */README.md
        for path in map(Path, iglob(pattern, recursive=True)):  # noqa: PTH207 (Path's own takes no absolute pattern)
            above = [self._root / part for part in reversed(path.relative_to(self._root).parents[:-1])]
            if stop := next((each for each in above if self._reason(each) or is_saved_dataset(each)), None):
                yield stop, self._reason(stop)
            elif outright and path.is_file():
                yield path, ""
            else:
                yield from self._found(path)

    def _found(self, path: Path) -> Iterator[tuple[Path, str]]:
        if path != self._root and path.name.startswith((".", "~$")):
            return
        if (reason := self._reason(path)) or not path.is_dir() or is_saved_dataset(path):
            yield path, reason
        else:
            yield from self.inside(path)

    def _reason_for(self, path: Path) -> str:
        if path == self._root:
            return ""
        if self._root_is_run and path.parent == self._root and path.name in _RUN_FILES:
            return "of a run"
        if not os.path.isdir(path):  # noqa: PTH112 (Path's own test raises where a folder may not be entered)
            return "of another format" if suffix_of(path) not in SUFFIXES else "not data" * is_about_the_data(path)
        if _is_run(path):
            return "a run"
        weights = os.path.lexists(path / "config.json") and any(chain(path.glob("*.safetensors"), path.glob("*.bin")))
        if weights or any(os.path.lexists(path / name) for name in _MODEL_FILES):
            return "a model"
        return "not data" * (path.name in _TOOLS or path.suffix == ".egg-info" or os.path.lexists(path / "pyvenv.cfg"))


def _is_run(folder: Path) -> bool:
    with suppress(OSError), (folder / run_files.JOB).open("rb") as file:
        if file.read(len(run_files.RUN_HEADING)) == run_files.RUN_HEADING.encode():
            return True
    return os.path.lexists(folder / run_files.LISTING)
