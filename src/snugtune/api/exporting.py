"""`snugtune export`: a run as one model that plain transformers loads, checked against the run."""

import os
import shutil
from collections.abc import Callable
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, logsigmoid

from snugtune.api.destination import check_target, publish
from snugtune.api.trained import Trained
from snugtune.data.columns import known_names
from snugtune.data.cuts import joined
from snugtune.data.example import Example
from snugtune.data.records import Reading
from snugtune.data.sources import open_records
from snugtune.model.blueprint import Blueprint
from snugtune.model.export import Streamed, write_merged
from snugtune.model.saving import write_json
from snugtune.model.source import RECORD, open_source
from snugtune.report.card import model_card, public_name
from snugtune.spec.errors import InputError, SnugtuneError
from snugtune.spec.job import SAMPLING_TASKS
from snugtune.spec.sizes import show_size

DTYPES = ("bfloat16", "float16", "float32")
ROWS, LENGTH, POSITIONS = 4, 128, 192  # of the check: its rows, their tokens, and the tokens whose logits it makes
TOLERANCE, NOISE = 0.01, 0.02  # a share of the loss; and what rounding alone can move a small loss by on so few rows
# Model-written rows for the check, where the run's own cannot be read.
_SPARE = (
    ("Why does bread rise?", "Yeast feeds on sugars in the dough and gives off gas, which the gluten traps."),
    ("My parcel has not arrived yet.", "I am sorry about the wait. Send me the order number and I will trace it."),
    ("What is 12 times 7, less 4?", "12 times 7 is 84, and 84 less 4 is 80. The answer is 80."),
    ("Write a line about the sea.", "The tide came in at dusk and smoothed every footprint from the sand."),
)


def export(
    trained: Trained, out: Path, dtype: str | None, overwrite: bool, check: bool, summary: dict[str, Any]
) -> dict[str, Any]:
    record = trained.source.record
    dtype = dtype or record["dtype"]
    if dtype not in DTYPES:
        raise InputError(f'dtype cannot be "{dtype}". Give one of {", ".join(DTYPES)}.')
    target = out.expanduser().resolve()
    check_target(trained, target, overwrite)
    job = trained.job.but(tune="lora", quantize="none")  # the blueprint knows of a quantised base from the record
    blueprint = Blueprint(job, trained.source, getattr(torch, record["dtype"]), trained.labels, trainable=False)
    with torch.device("meta"):
        size = sum(weight.numel() for weight in blueprint.stock().parameters()) * getattr(torch, dtype).itemsize
    free = shutil.disk_usage(next(folder for folder in target.parents if folder.is_dir())).free
    if size > free:
        raise InputError(f"The export takes {show_size(size)}, and {out} has {show_size(free)} free. Free some.")
    result: dict[str, Any] = {"out": str(out), "dtype": dtype, "bytes": size}
    loss = _loss_on_a_few_rows(trained) if check else None

    def write(folder: Path) -> None:
        shutil.rmtree(folder, ignore_errors=True)  # left by an export that was killed
        folder.mkdir()
        tokenizer = trained.source.tokenizer() if blueprint.classifier else trained.tokenizer  # it may gain a pad token
        write_merged(blueprint, tokenizer, getattr(torch, dtype), folder)
        write_json(folder / RECORD, _public(record) | {"dtype": dtype})
        (folder / "README.md").write_text(model_card(trained.source, dtype, target.name, summary), encoding="utf-8")
        if loss:
            merged = replace(blueprint, source=open_source(str(folder)))
            result.update(run_loss=loss(Streamed(blueprint)), merged_loss=loss(Streamed(merged)))
            _check_losses(result["run_loss"], result["merged_loss"], dtype)

    publish(target, write)
    return result


def _public(record: dict[str, Any]) -> dict[str, Any]:
    """What lets snugtune use the export as it does the run, without a path of this machine."""
    job = record["job"] | dict.fromkeys(("data", "eval_data", "reward", "out"))
    job |= {"model": public_name(job["model"]), "quantize": "none"}
    return record | {"job": job, "quantize": "none", "exported": True}


def _check_losses(run: float, merged: float, dtype: str) -> None:
    if not abs(merged - run) <= max(TOLERANCE * run, NOISE * (dtype != "float32"), 1e-4):
        fix = "Try --dtype float32, which rounds nothing, or pass" if dtype != "float32" else "Pass"
        raise SnugtuneError(
            f"The merged model's loss on {ROWS} rows is {merged:.4f}, but the run's is {run:.4f}, so nothing was "
            f"exported.\n{fix} --no-check to keep it as it is."
        )


def _examples(trained: Trained) -> list[Example]:
    """The first rows of the run's data file, if that is still there."""
    job = trained.job
    own = None if job.task in SAMPLING_TASKS else job.eval_data or job.data
    task = job.task if job.task in ("classify", "reward") else "sft"
    job = job.but(task=task, max_length=LENGTH, eval_data=None, eval_fraction=0, skip_bad_rows=True, reward=None)
    if own and os.path.lexists(own):
        try:
            records = islice(open_records(own, Reading(known_names(job))).read(), ROWS)
            return list(trained.data(job.but(data=[cells for *_, cells in records if isinstance(cells, dict)])).whole)
        except InputError:
            pass  # it has changed since, and the spare rows serve
    rows = [{"prompt": prompt, "chosen": answer, "rejected": "I cannot say."} for prompt, answer in _SPARE]
    if task == "classify":
        rows = [{"text": row["prompt"], "label": trained.label_values[n % 2]} for n, row in enumerate(rows)]
    return list(trained.data(job.but(data=rows)).whole)


def _loss_on_a_few_rows(trained: Trained) -> Callable[[Streamed], float]:
    examples, task = _examples(trained), trained.job.task
    spans = [span for e in examples for span in [joined(e.trunk, branch) for branch in e.branches[-2:]] or [e.trunk]]
    sequences = [torch.from_numpy(span.tokens).long() for span in spans]

    def loss(model: Streamed) -> Tensor:
        if task == "classify":
            return cross_entropy(model.logits(sequences), torch.tensor([example.label for example in examples]))
        if task == "reward":
            chosen, rejected = model.logits(sequences).view(-1, 2).unbind(1)
            return -logsigmoid(chosen - rejected).mean()
        found = [(row, at - 1, s.tokens[at]) for row, s in enumerate(spans) for at in np.flatnonzero(s.trained)]
        rows, positions, targets = torch.tensor(np.array(found[:: -(-len(found) // POSITIONS)])).unbind(1)
        return cross_entropy(model.logits(sequences, (rows, positions)), targets)

    return lambda model: loss(model).item()
