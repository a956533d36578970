"""Starting a run's processes on this machine, and seeing that none outlives the others."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil

from snugtune.engine.interrupts import stopping_signals
from snugtune.engine.remote import Lender
from snugtune.spec.errors import InputError, TrainingStopped
from snugtune.spec.job import Job, how_to_resume

if TYPE_CHECKING:
    from snugtune.ops.group import Group

GRACE_SECONDS = 30  # for the leading process to save, once another has died
RESTART = "restart"


def launched() -> bool:
    """Whether torchrun, or `launch`, started this process."""
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def processes_for(job: Job) -> int:
    """By default every visible card, as far as an update has rows for them."""
    import torch

    cards = torch.cuda.device_count()
    if job.gpus and job.gpus > cards > 0:
        raise InputError(f"gpus is {job.gpus}, but only {cards} can be seen. Check CUDA_VISIBLE_DEVICES.")
    return job.gpus or max(1, min(cards, job.batch_size or 8))


def launch(work: Callable[[Job, "Group"], Path], job: Job, count: int) -> Path:
    """Call `work` in `count` new processes, and return the folder that it gives.

    They import `work` by its name. What cannot be sent to them of the job is lent from here.
    """
    name = f"{work.__module__}:{work.__qualname__}"
    with tempfile.TemporaryDirectory() as scratch:
        lender = Lender(job, Path(scratch))
        fields = lender.fields
        while True:
            outcomes = _attempt(name, fields, count, lender, Path(tempfile.mkdtemp(dir=scratch)) / "store")
            restarts = [value for kind, value in outcomes if kind == RESTART]
            if not restarts:
                break
            fields = fields | {"overwrite": fields["overwrite"] and not restarts[0]}  # once the old run is gone
    # The others' errors only follow from the first of these.
    for wanted in ("refused", "died", "crashed", "done"):
        for kind, value in outcomes:
            if kind == wanted == "done":
                return value
            if kind == wanted:
                raise value
    raise AssertionError("every process has an outcome")


def _attempt(work: str, fields: dict[str, Any], count: int, lender: Lender, store: Path) -> list[tuple[str, Any]]:
    outcomes: dict[int, tuple[str, Any]] = {}
    workers: list[subprocess.Popen[bytes]] = []
    with ExitStack() as cleanup:
        servers = []
        for rank in range(count):
            ours, theirs = socket.socketpair()
            with theirs:
                # Its standard input is never written to: it ends when this process does, and the worker with it.
                command = [sys.executable, "-m", "snugtune.engine.worker", work, str(theirs.fileno()), str(store)]
                options: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": 2, "start_new_session": True}
                workers.append(
                    subprocess.Popen(command, env=_environment(rank, count), pass_fds=[theirs.fileno()], **options)
                )
            cleanup.enter_context(workers[-1])
            cleanup.callback(workers[-1].kill)
            connection = Connection(ours.detach())
            servers.append(
                threading.Thread(target=_serve, args=(connection, fields, lender, outcomes, rank), daemon=True)
            )
            servers[-1].start()

        def pass_on(number: int, frame: object) -> None:
            for worker in workers:
                worker.send_signal(number)

        if threading.current_thread() is threading.main_thread():
            for number in stopping_signals():
                before = signal.signal(number, pass_on)
                cleanup.callback(signal.signal, number, before)
        _wait(workers, outcomes)
        ended = [worker.poll() for worker in workers]
    for server in servers:
        server.join(GRACE_SECONDS)
    for rank, status in enumerate(ended):
        if status is not None and rank not in outcomes:
            how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"ended with status {status}"
            message = f"Process {rank} {how}, so the others were stopped. {how_to_resume(lender.job)}"
            outcomes[rank] = "died", TrainingStopped(message)
    return list(outcomes.values())


def _environment(rank: int, count: int) -> dict[str, str]:
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    threads = max(1, len(psutil.Process().cpu_affinity() if psutil.LINUX else range(os.cpu_count() or 1)) // count)
    defaults = {"OMP_NUM_THREADS": str(threads), "GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    ranks = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
    return defaults | dict(os.environ) | {name: str(value) for name, value in ranks.items()}


def _serve(connection: Connection, fields: dict[str, Any], lender: Lender, outcomes: dict[int, Any], rank: int) -> None:
    with connection, suppress(EOFError, OSError):  # it has died, which `_wait` sees
        connection.send(fields)
        while (request := connection.recv())[0] == "borrow":
            connection.send(lender.answer(*request[1:]))
        outcomes[rank] = request


def _wait(workers: list[subprocess.Popen[bytes]], outcomes: dict[int, tuple[str, Any]]) -> None:
    """Until all have ended; or until one has failed, and the leader has had its chance to save."""
    deadline = float("inf")
    while time.monotonic() < deadline and None in (statuses := [worker.poll() for worker in workers]):
        if any(statuses):
            if statuses[0] is not None or any(kind == RESTART for kind, _ in list(outcomes.values())):
                return
            deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
        time.sleep(0.05)
