"""One of the processes that `launch` starts."""

import gc
import os
import signal
import sys
import threading
import traceback
from contextlib import redirect_stdout
from multiprocessing.connection import Connection
from pkgutil import resolve_name
from typing import Any

from snugtune.engine.launch import RESTART
from snugtune.engine.remote import Borrower
from snugtune.engine.streams import lasting_stderr
from snugtune.spec.errors import SnugtuneError, TrainingStopped
from snugtune.spec.job import Job


def _end_with_parent() -> None:
    os.read(0, 1)
    os._exit(1)


def _outcome(work: str, job: Job, store: str) -> tuple[str, Any]:
    from snugtune.engine.processes import joined
    from snugtune.engine.runner import Restart

    run = resolve_name(work)
    try:
        return "done", run(job, joined(f"file://{store}"))
    except Restart as restart:
        return RESTART, restart.began
    except (SnugtuneError, KeyboardInterrupt) as error:
        return "refused", error
    except Exception:
        return "crashed", TrainingStopped(f"Process {os.environ['RANK']} failed:\n{traceback.format_exc()}")


def main(work: str, descriptor: str, store: str) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    gc.set_threshold(200_000)
    connection = Borrower.connection = Connection(int(descriptor))
    with lasting_stderr(), redirect_stdout(sys.stderr):
        outcome = _outcome(work, Job.read(**connection.recv()), store)
        sys.stderr.flush()
    with Borrower.lock:
        connection.send(outcome)
    os._exit(outcome[0] != "done")  # a process group's own shutdown would wait for the others


if __name__ == "__main__":
    main(*sys.argv[1:])
