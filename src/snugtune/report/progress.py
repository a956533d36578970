"""Progress while a run trains: a live bar in a terminal or a notebook, and plain lines in a log."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from snugtune.report.text import plain
from snugtune.spec.sizes import show_duration, show_size

LINE_SECONDS = 10
SHOWN = ("loss", "accuracy", "macro_f1", "margin", "reward", "kl")


class Display:
    def __init__(self, quiet: bool = False) -> None:
        self.console = Console(stderr=True, soft_wrap=True, quiet=quiet)
        self._on_update: Callable[[dict[str, Any]], None] = lambda line: None

    def say(self, message: str) -> None:
        self.console.print(plain(message))

    def logged(self, line: dict[str, Any]) -> None:
        if "eval_loss" in line:
            self.say(f"Update {line['step']:,}, held out: {_figures(line, 'eval_')}")
        else:
            self._on_update(line)

    @contextmanager
    def training(self, done: int, updates: int, memory: Callable[[], int]) -> Iterator[None]:
        live = self.console.is_terminal or self.console.is_jupyter
        columns = BarColumn(16), TextColumn("{task.description}", markup=False)
        bar = Progress(*columns, console=self.console, disable=not live, redirect_stdout=False, refresh_per_second=2)
        task = bar.add_task("starting", total=updates, completed=done)
        recent: deque[dict[str, Any]] = deque(maxlen=20)
        printed = -float("inf")

        def show(line: dict[str, Any]) -> None:
            nonlocal printed
            recent.append(line)
            tokens, seconds = (sum(each[name] for each in recent) for name in ("tokens", "seconds"))
            left = (updates - line["step"]) * seconds / len(recent)
            text = (
                f"{line['step']:,}/{updates:,}  {_figures(line)}  {tokens / max(seconds, 1e-4):,.0f} tokens/s  "
                f"{show_size(memory())}  {show_duration(left)} left"
            )
            bar.update(task, completed=line["step"], description=text)
            if not live and (time.monotonic() - printed >= LINE_SECONDS or line["step"] == updates):
                printed = time.monotonic()
                self.say(text)

        self._on_update = show
        if live:
            bar.start()
        try:
            yield
        finally:
            if live:
                bar.stop()


def _figures(line: dict[str, Any], prefix: str = "") -> str:
    return ", ".join(f"{name.replace('_', ' ')} {line[prefix + name]:.4f}" for name in SHOWN if prefix + name in line)
