"""Progress while a run trains or is evaluated: a live bar in a terminal or a notebook, and plain lines in a log."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from snugtune.report.scores import figure
from snugtune.report.text import plain
from snugtune.spec.sizes import show_duration, show_size

LINE_SECONDS, CELL_SECONDS = 10, 0.5
SHOWN = ("loss", "accuracy", "micro_f1", "macro_f1", "mae", "rmse", "correlation", "margin", "reward", "kl")


class Display:
    """Shows a run's notes and metrics on standard error. All processes but the leading one are `quiet`."""

    def __init__(self, quiet: bool = False) -> None:
        self.console = Console(stderr=True, soft_wrap=True, quiet=quiet)
        self.metric = ""  # It is the name of the job's own metric, which is shown too.
        self._on_update: Callable[[dict[str, Any]], None] = lambda line: None

    def say(self, message: str) -> None:
        self.console.print(plain(message))

    def logged(self, line: dict[str, Any]) -> None:
        if "eval_loss" in line:
            self.say(f"Update {line['step']:,}, held out: {_figures(line, 'eval_', self.metric)}{_rewards(line)}")
        else:
            self._on_update(line)

    @contextmanager
    def training(self, done: int, updates: int, memory: Callable[[], int]) -> Iterator[None]:
        recent: deque[dict[str, Any]] = deque(maxlen=20)

        def show(line: dict[str, Any]) -> None:
            recent.append(line)
            tokens, seconds = (sum(each[name] for each in recent) for name in ("tokens", "seconds"))
            left = (updates - line["step"]) * seconds / len(recent)
            text = (
                f"{line['step']:,}/{updates:,}  {_figures(line)}  {tokens / max(seconds, 1e-4):,.0f} tokens/s  "
                f"{show_size(memory())}  {show_duration(left)} left"
            )
            status(line["step"], text)

        with self._status(done, updates) as status:
            self._on_update = show
            yield

    @contextmanager
    def counting(self, what: str, rows: int) -> Iterator[Callable[[int], None]]:
        """Gives a function to call with each number of rows done. Work that is soon over leaves nothing in a log."""
        done, started = 0, time.monotonic()

        def add(more: int) -> None:
            nonlocal done
            done = min(rows, done + more)
            left = (rows - done) * (time.monotonic() - started) / max(1, done)
            status(done, f"{what} {done:,}/{rows:,} rows  {show_duration(left)} left")

        with self._status(0, rows, passing=True) as status:
            yield add

    @contextmanager
    def _status(self, done: int, updates: int, passing: bool = False) -> Iterator[Callable[[int, str], None]]:
        """Gives a function that shows the latest update in the way that suits where the output goes."""
        console, shown = self.console, time.monotonic() if passing else -float("inf")
        if console.is_terminal and not console.is_jupyter:
            columns = BarColumn(12), TextColumn("{task.description}", markup=False)
            options: dict[str, Any] = {"redirect_stdout": False, "refresh_per_second": 2, "transient": passing}
            with Progress(*columns, console=console, **options) as bar:
                task = bar.add_task("starting", total=updates, completed=done)
                yield lambda step, text: bar.update(task, completed=step, description=text)
            return
        cell = None
        if console.is_jupyter and not console.quiet:  # rich's own bar would need ipywidgets
            from IPython.display import display

            cell = display({"text/plain": "starting"}, raw=True, display_id=True)

        def status(step: int, text: str) -> None:
            nonlocal shown
            ends = step >= updates and (cell or not passing)
            if time.monotonic() - shown < (CELL_SECONDS if cell else LINE_SECONDS) and not ends:
                return
            shown = time.monotonic()
            if cell:
                html = f'<progress value="{step}" max="{updates}"></progress> <code>{text}</code>'
                cell.update({"text/plain": text, "text/html": html}, raw=True)
            else:
                self.say(text)

        yield status


def _rewards(line: dict[str, Any]) -> str:
    """Each of several rewards, in an evaluation."""
    own = [f"{key.partition('/')[2]} {value:.4f}" for key, value in line.items() if key.startswith("eval_rewards/")]
    return f" ({', '.join(own)})" if own else ""


def _figures(line: dict[str, Any], prefix: str = "", metric: str = "") -> str:
    names = [name for name in dict.fromkeys((*SHOWN, metric)) if prefix + name in line]
    return ", ".join(f"{name.replace('_', ' ')} {figure(line[prefix + name])}" for name in names)
