"""Run under torchrun by test_processes.py: trains each job in a JSON file, on the Plan given with it."""

import json
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import jobs

from snugtune.api.training import train
from snugtune.spec.job import Job
from snugtune.spec.plan import Plan

for task, model, out, fields, plan in json.loads(Path(sys.argv[1]).read_text()):
    train(Job.read(**jobs.job(task, model, out, **fields)), Plan(**plan))
