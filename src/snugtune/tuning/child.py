"""A Bench in a process of its own, so that a kernel that crashes or hangs costs a candidate and not the run.

Requests and answers are pickled, and pass only through the pipes between this process and its own child.
"""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from snugtune.spec.errors import first_line
from snugtune.tuning.bench import Bench

PATIENCE = 600  # A request may take this many seconds, far more than a slow host needs to compile a kernel.
# Answers keep standard output to themselves, from before any library is imported and prints.
_START = (
    "import importlib, os, sys; answers = os.dup(1); os.dup2(2, 1); importlib.import_module(sys.argv[1]).serve(answers)"
)


class Died(Exception):
    """The child ended before it answered."""

    def __init__(self, how: str, lasting: bool) -> None:
        super().__init__(how)
        self.lasting = lasting  # It is true if the same request would end it again.


class Child:
    """A process that runs a `Bench`. It starts on the first request, and again after it has died."""

    def __init__(self, bench: Bench, say: Callable[[str], None] = print) -> None:
        self.bench, self.say = bench, say
        self._process: subprocess.Popen[bytes] | None = None
        self._cleanup = ExitStack()
        self._here = False

    def ask(self, method: str, *arguments: Any) -> Any:
        """Call one of the Bench's methods."""
        if self._process is None and not self._here:
            try:
                self._start()
            except (OSError, Died) as error:  # A card in exclusive mode, for one, admits no second process.
                self.say(f"No second process can use the card, so this one checks it: {first_line(error)}")
                self._here = True
                self.bench.start()
        return getattr(self.bench, method)(*arguments) if self._here else self._exchange(method, arguments)

    def _start(self) -> None:
        self._errors = self._cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        # It imports from where this process does, which a notebook may have added to.
        paths = [*filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)), *map(os.path.abspath, sys.path)]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._errors}
        self._process = subprocess.Popen([sys.executable, "-P", "-c", _START, __name__], env=environment, **pipes)
        self._exchange("start", ())

    def _exchange(self, method: str, arguments: tuple[Any, ...]) -> Any:
        process = self._process
        assert process and process.stdin and process.stdout
        alarm = threading.Timer(PATIENCE, process.kill)
        alarm.start()
        try:
            pickle.dump((self.bench, method, arguments), process.stdin)
            process.stdin.flush()
            return pickle.load(process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            with suppress(subprocess.TimeoutExpired):  # It may be alive, and have answered with something else.
                process.wait(10)
            process.kill()
            died = self._died(process.wait())
            self.close()
            raise died from None
        finally:
            alarm.cancel()

    def _died(self, status: int) -> Died:
        if status < 0:
            name = signal.Signals(-status).name
            if name in ("SIGKILL", "SIGTERM", "SIGINT", "SIGHUP"):
                return Died(f"it hung, or the process that checked it was stopped ({name})", False)
            return Died(f"it crashed the process that checked it ({name})", True)
        self._errors.seek(0)
        lines = self._errors.read().decode(errors="replace").strip().splitlines() or [f"status {status}"]
        return Died(f"it crashed the process that checked it ({lines[-1][:200]})", True)

    def close(self) -> None:
        """End the process, which gives back all that it held on the card."""
        if self._process:
            self._process.kill()
            self._process.communicate()
        self._process = None
        self._cleanup.close()


def serve(descriptor: int) -> None:
    """The child's side. It ends with its parent, whose end closes standard input."""
    answers = os.fdopen(descriptor, "wb")
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        bench, method, arguments = pickle.load(sys.stdin.buffer)
        pickle.dump(getattr(bench, method)(*arguments), answers)
        answers.flush()
