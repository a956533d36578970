"""Run by test_processes.py: trains each job in a JSON file, on the Plan given with it.

Under torchrun it is given only the file. Given processes and machines too, it forks them itself with torchrun's
variables set, which saves each the seconds of importing torch and transformers.
"""

import gc
import json
import multiprocessing
import os
import sys
from multiprocessing.connection import wait
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import jobs

from snugtune.api.importing import imported
from snugtune.spec.job import Job
from snugtune.spec.plan import Plan

train = imported("snugtune.api.training").train


def train_all(file, **variables):
    os.environ.update({name: str(value) for name, value in variables.items()})
    for task, model, out, fields, plan in json.loads(Path(file).read_text()):
        gc.freeze()  # The collection that ends each run then skips the libraries.
        train(Job.read(**jobs.job(task, model, out, **fields)), Plan(**plan))


def fork(file, processes, machines):
    for later in ("transformers.models.llama.modeling_llama", "bitsandbytes"):  # which a job would import on its way
        imported(later)
    sizes, running = {"WORLD_SIZE": processes * machines, "LOCAL_WORLD_SIZE": processes}, {}
    for rank in range(processes * machines):
        variables = sizes | {"RANK": rank, "LOCAL_RANK": rank % processes}
        child = multiprocessing.get_context("fork").Process(
            target=train_all, args=[file], kwargs=variables, daemon=True
        )
        child.start()
        running[child.sentinel] = child
    while running:
        child = running.pop(wait(running)[0])
        child.join()
        if child.exitcode:
            sys.exit(f"{child.name} ended with status {child.exitcode}.")


if len(sys.argv) > 2:
    fork(sys.argv[1], *map(int, sys.argv[2:]))
else:
    train_all(sys.argv[1])
