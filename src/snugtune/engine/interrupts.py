"""Ctrl-C, SIGTERM and SIGHUP stop a run at once, except while weights or files are changing."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


def stopping_signals() -> list[signal.Signals]:
    """SIGHUP is among them, except under nohup, which asks for the run to go on."""
    hangs_up = hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM, *([signal.SIGHUP] if hangs_up else [])]


class Interrupted(KeyboardInterrupt):
    """A signal has stopped the run. `exit_status` is the one that a shell gives for that signal."""

    def __init__(self, number: int) -> None:
        super().__init__(signal.Signals(number).name)
        self.exit_status = 128 + number

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return Interrupted, (self.exit_status - 128,)


class Interrupts:
    """Turns stopping signals into Interrupted, and holds them back while weights or files are changing."""

    def __init__(self, deferred: bool = False) -> None:
        """Several processes must stop at the same point: for them, a signal is `deferred` and only sets `pending`."""
        self._depth = int(deferred)
        self.pending: int | None = None

    @contextmanager
    def caught(self) -> Iterator[None]:
        in_main = threading.current_thread() is threading.main_thread()  # no other thread may set handlers
        before = {number: signal.signal(number, self._receive) for number in stopping_signals() if in_main}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if not self._depth:
            raise Interrupted(number)
        self.pending = number

    @contextmanager
    def held(self) -> Iterator[None]:
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1
        if self.pending and not self._depth:
            number, self.pending = self.pending, None
            raise Interrupted(number)
