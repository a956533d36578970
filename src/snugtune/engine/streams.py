"""Standard error may close, as when a terminal drops or a pipe's reader leaves. The work goes on without it."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, suppress
from typing import Any, TextIO, cast


class _Lasting:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._try(lambda: self._stream.write(text))
        return len(text)

    def flush(self) -> None:
        self._try(self._stream.flush)

    def _try(self, action: Callable[[], object]) -> None:
        try:
            action()
        except (OSError, ValueError) as error:
            if isinstance(error, UnicodeError):
                raise
            if not isinstance(error, BlockingIOError):
                # Whoever else holds the stream, and Python's own flush at exit, must not fail either.
                with suppress(OSError, ValueError), open(os.devnull, "wb") as nowhere:  # noqa: PTH123
                    os.dup2(nowhere.fileno(), self._stream.fileno())


@contextmanager
def lasting_stderr() -> Iterator[None]:
    needless = sys.stderr is None or isinstance(sys.stderr, _Lasting)
    with redirect_stderr(sys.stderr if needless else cast(TextIO, _Lasting(sys.stderr))):
        yield


def open_standard_streams() -> None:
    """After `2>&-`, the next file to be opened would be taken for standard error, and be written into."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    if sys.stderr is None:
        sys.stderr = open(os.devnull, "w")  # noqa: PTH123, SIM115 (it lasts as long as the process)
