"""Sending a run's metrics to TensorBoard and to Weights & Biases."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from snugtune.spec.errors import InputError
from snugtune.spec.job import Job


def check_installed(job: Job) -> None:
    for name in job.report_to:
        if find_spec(name) is None:
            raise InputError(f"report_to {name} needs that package: pip install {name}")


@contextmanager
def tracking(
    job: Job, done: int, run_id: str, made: Callable[[str], object]
) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Gives a function to call with each line of the metrics. A resumed run goes on in the same charts.

    `made` is told of each of TensorBoard's files, by its path within the run.
    """
    out = Path(job.out or ".")
    with ExitStack() as opened:
        board = run = None
        if "tensorboard" in job.report_to:
            from torch.utils.tensorboard import SummaryWriter

            options: dict[str, Any] = {"purge_step": done + 1 if done else None, "filename_suffix": f".{run_id}"}
            board = opened.enter_context(SummaryWriter(str(out / "tensorboard"), **options))
            for file in out.glob(f"tensorboard/*.{run_id}"):
                made(f"tensorboard/{file.name}")
        if "wandb" in job.report_to:
            import wandb

            try:
                run = wandb.init(name=out.name, id=run_id, resume="allow", dir=out, config=job.record())
            except wandb.errors.Error as error:
                raise InputError(f"Weights & Biases did not start: {error}\nRun `wandb login`.") from None
            opened.enter_context(run).define_metric("*", step_metric="step")

        def send(line: dict[str, Any]) -> None:
            numbers = {name: value for name, value in line.items() if isinstance(value, int | float)}
            if run:
                run.log(numbers)
            for name in numbers.keys() - {"step"} if board else ():
                board.add_scalar(name, numbers[name], line["step"])  # type: ignore[union-attr]

        yield send
