"""Small runs on a card, beside the same runs on the CPU."""

import json
from pathlib import Path

import jobs
import simcard
import tiny
import torch
from safetensors.torch import load_file

import snugtune
from snugtune.api import training

SMALL = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}


def train(task, model, out, plan=None, **fields):
    """Two updates of three short rows, on this machine's card if it has one."""
    rows = jobs.rows(task, 8)
    defaults = {"data": rows, "max_steps": 2, "batch_size": 3, "eval_fraction": 0, "dtype": "auto", "warmup": 0}
    return training.train(snugtune.Job.read(**jobs.job(task, model, out, **defaults | fields)), plan)


def train_on_the_cpu(task, model, out, **fields):
    with simcard.absent():
        return train(task, model, out, **fields | {"dtype": "float32"})


def losses(run):
    return [line.get("loss", line.get("eval_loss")) for line in run.metrics]


def weights(folder):
    """The saved weights, end to end. Of adapters only the second factors, which start at zero."""
    tensors = {name: x for file in sorted(Path(folder).glob("*.safetensors")) for name, x in load_file(file).items()}
    return torch.cat([tensors[name].float().flatten() for name in sorted(tensors) if "lora_A" not in name])


def apart(run, other, start=0):
    """How far the two runs' weights differ, as a share of how far the other's have moved from `start`."""
    return tiny.distance(*(weights(each.path / "model") - start for each in (run, other)))


def given_up(run):
    return {each["operation"] for each in run.summary["fallbacks"]}


def saved_state(run):
    return json.loads(max(run.path.glob("checkpoints/step-*/state.json")).read_text())
