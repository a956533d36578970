"""A script or a notebook as one text that Python can parse, and the command that starts it."""

import ast
import json
import re
import shlex
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from snugtune.spec.errors import InputError
from snugtune.spec.sizes import KiB, MiB, show_size

MAX_SCRIPT_BYTES = 512 * KiB
MAX_NOTEBOOK_BYTES = 32 * MiB  # most of a notebook is its outputs
MAX_NESTING = 120
_PYTHON_CELLS = ("time", "timeit", "capture", "writefile", "prun")
_SHELL_LINE = re.compile(r"(\s*)(?:(?:\w+\s*=\s*)?[!%]|pip3? install )")


@dataclass
class Source:
    """A script's text and syntax tree. For a notebook, also where each cell begins."""

    path: Path
    text: str  # a notebook's code cells, joined
    tree: ast.Module
    cells: list[tuple[int, int]] = field(default_factory=list)  # (first line, number in the notebook)
    notes: list[str] = field(default_factory=list)
    error: str = ""  # one that a notebook's outputs hold

    def place(self, line: int) -> str:
        cell = max((cell for cell in self.cells if cell[0] <= line), default=None)
        return f"cell {cell[1]}, line {line - cell[0] + 1}" if cell else f"line {line}"


def read_source(path: Path) -> Source:
    notebook = path.suffix == ".ipynb"
    limit = MAX_NOTEBOOK_BYTES if notebook else MAX_SCRIPT_BYTES
    try:
        with path.open("rb") as file:
            raw = file.read(limit + 1)
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: cannot read the script ({getattr(error, 'strerror', error)}).") from None
    if len(raw) > limit:
        raise InputError(f"{path} is over {show_size(limit)}, too large for a training script.")
    text = raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", errors="replace")
    source = Source(path, "", ast.Module([], []))
    cells = _cells(text, source) if notebook else {0: text}
    if sum(map(len, cells.values())) > MAX_SCRIPT_BYTES:
        raise InputError(f"{path} has over {show_size(MAX_SCRIPT_BYTES)} of code, too much for a training script.")
    line = 1
    for number, cell in cells.items():
        cell = re.sub(r"\r\n?", "\n", cell).removesuffix("\n") + "\n"
        try:
            tree = _parse(cell, path)
            source.tree.body += ast.increment_lineno(tree, line - 1).body
        except SyntaxError as error:
            problem = f"line {error.lineno or 1} is not Python ({error.msg})"
            if not notebook:
                raise InputError(f"{path}: {problem}. An error message goes after --error.") from None
            source.notes.append(f"Cell {number} is left out: its {problem}.")
        source.text += cell
        source.cells += [(line, number)] if notebook else []
        line += cell.count("\n")
    return source


def _parse(text: str, path: Path) -> ast.Module:
    too_deep = InputError(f"{path} nests code more than {MAX_NESTING} levels deep, too deep to follow.")
    try:
        with warnings.catch_warnings(action="ignore"):
            try:
                tree = ast.parse(text)
            except SyntaxError:
                tree = ast.parse(_without_magics(text))
    except (RecursionError, MemoryError):
        raise too_deep from None
    except ValueError as error:
        raise SyntaxError(str(error)) from None
    level: list[ast.AST] = [tree]
    for _ in range(MAX_NESTING):
        level = [child for node in level for child in ast.iter_child_nodes(node)]
    if level:
        raise too_deep
    return tree


def _without_magics(text: str) -> str:
    magic = re.match(r"\s*%%(\w+)", text)
    if magic and magic[1] not in _PYTHON_CELLS:
        return ""
    lines, continued = [], False
    for line in text.split("\n"):
        shell = _SHELL_LINE.match(line)
        if timed := re.match(r"(\s*)%time (.*)", line):
            lines.append(timed[1] + timed[2])
        else:
            lines.append("" if continued else f"{shell[1]}pass" if shell else line)
        continued = bool(shell or continued) and line.endswith("\\")
    return "\n".join(lines)


def _joined(value: Any, between: str = "") -> str:
    return value if isinstance(value, str) else between.join(value)


def _cells(text: str, source: Source) -> dict[int, str]:
    try:
        cells = {n: cell for n, cell in enumerate(json.loads(text)["cells"], 1) if cell["cell_type"] == "code"}
        for output in (output for cell in cells.values() for output in cell.get("outputs", ())):
            if output.get("output_type") == "error":
                source.error = f"{output.get('ename')}: {output.get('evalue')}"[:MAX_SCRIPT_BYTES]
        return {number: _joined(cell["source"]).encode(errors="replace").decode() for number, cell in cells.items()}
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise InputError(f"{source.path} is not a Jupyter notebook of format 4.") from None


@dataclass(frozen=True)
class Launch:
    """What the command that starts the script says: its processes, flags and environment."""

    processes: int | None = None  # None when there is no command to go by
    flags: dict[str, list[str]] = field(default_factory=dict)  # the script's own, with "_" for "-"
    positional: tuple[str, ...] = ()
    environment: dict[str, str] = field(default_factory=dict)
    sharded: bool = False
    amp: str | None = None
    arguments: tuple[str, ...] = ()  # all that follows the script's name


def read_launch(command: str | None, gpus: int | None) -> Launch:
    if not command:
        return Launch()
    try:
        words = [word for word in shlex.split(command[: 64 * KiB].replace("\\\n", " ")) if word.strip()]
    except ValueError as error:
        raise InputError(f"--launch is not a shell command: {error}.") from None
    script = next((index for index, word in enumerate(words) if word.endswith((".py", ".ipynb"))), len(words))
    before = words[:script]
    environment = dict(word.split("=", 1) for word in before if re.match(r"[A-Z_]+=", word))
    options, (flags, positional) = _flags(before)[0], _flags(words[script + 1 :])
    several = re.search(r"torchrun|torch\.distributed|accelerate|deepspeed|mpirun|srun", " ".join(before))
    counts = [options[name][0] for name in ("nproc_per_node", "num_processes", "num_gpus") if options.get(name)]
    visible = environment.get("CUDA_VISIBLE_DEVICES")
    every_card = visible.count(",") + 1 if visible else gpus or 1
    processes = int(counts[0]) if counts and re.fullmatch(r"[1-9][0-9]{0,3}", counts[0]) else every_card
    sharded = bool(re.search(r"deepspeed|fsdp|zero", " ".join(before)))
    amp = next(iter(options.get("mixed_precision", ())), None)
    return Launch(processes if several else 1, flags, positional, environment, sharded, amp, tuple(words[script + 1 :]))


def _flags(words: list[str]) -> tuple[dict[str, list[str]], tuple[str, ...]]:
    flags: dict[str, list[str]] = {}
    values = positional = list[str]()
    for word in words:
        if re.match(r"--?[A-Za-z]", word):
            name, equals, value = word.partition("=")
            values = flags[name.lstrip("-").replace("-", "_")] = [value] if equals else []
        else:
            values.append(word)
    return flags, tuple(positional)
