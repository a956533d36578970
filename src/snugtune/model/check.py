"""The check at load: a small random clone through the fast path, against the stock model row by row.

A family that fails it takes a plainer path, and is then slower but never wrong.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from snugtune.data.example import Example, Span
from snugtune.families.clone import clone_config
from snugtune.families.config import model_class
from snugtune.families.records import can_fuse, rotation_switches
from snugtune.model.blueprint import Blueprint
from snugtune.model.network import Network
from snugtune.ops.device import Device
from snugtune.spec.errors import InputError, first_line
from snugtune.spec.plan import Plan
from snugtune.spec.tasks import REWARD, SFT
from snugtune.storage.source import Source

TOLERANCE = 2e-3
_MOST_WEIGHTS = 50_000_000


def checked(blueprint: Blueprint, longest: int) -> tuple[Blueprint, str | None]:
    """The fastest path that gives the stock model's loss and gradients, and a line to show if that is a plain one."""
    config = blueprint.source.config
    model_class(config, blueprint.classifier)
    cpu = Device("cpu")
    reason = f"rows of {longest:,} tokens change its rotations" if rotation_switches(config, longest) else None
    paths = [(True, True, True)] * (not reason and can_fuse(config))
    paths += [(True, True, False)] * (not reason) + [(False, True, False)] * (not blueprint.classifier)
    unfused = None
    for packed, chunked, fused in paths:
        try:
            with cpu.randomness(cpu.generator(0).get_state()), torch.enable_grad():
                _compare(replace(blueprint, packed=packed, chunked=chunked, fused=fused), cpu)
        except InputError:
            raise
        except Exception as error:  # Whatever goes wrong in an unknown family, the answer is the plain path.
            if fused:
                unfused = first_line(error)
            else:
                # An error of any other type comes from a layer that cannot do without its mask.
                worded = isinstance(error, ValueError | NotImplementedError)
                reason = reason or (first_line(error) if worded else "its layers cannot take packed rows")
            continue
        break
    else:
        packed, chunked, fused = False, blueprint.classifier, False
    note = None if packed else f"{config.model_type} takes the plain path, a row at a time: {reason}."
    if packed and unfused:
        note = f"{config.model_type} runs transformers' own layers, which are slower than the fused ones: {unfused}."
    return replace(blueprint, packed=packed, chunked=chunked, fused=fused), note


def _compare(blueprint: Blueprint, cpu: Device) -> None:
    job = blueprint.job.but(
        tune="full", quantize="none", add_tokens=(), task=(REWARD if blueprint.classifier else SFT).name
    )
    source = Source("clone", clone_config(blueprint.source.config, blueprint.classifier))
    small = replace(blueprint, job=job, source=source, dtype=torch.float32, labels=(), vocabulary=0, trainable=True)
    network = Network(small, cpu)
    if sum(weight.numel() for weight in network.model.parameters()) > _MOST_WEIGHTS:
        raise ValueError("no small copy of it could be made to check")
    stock = small.stock("eager").eval()
    with torch.no_grad():
        for weight in stock.parameters():  # They must be large enough for attention and caps to have an effect.
            if weight.ndim > 1:
                weight.normal_(std=weight.shape[-1] ** -0.5)
            else:
                weight.add_(torch.randn_like(weight), alpha=0.1)
    theirs = dict(stock.named_parameters()) | dict(stock.named_buffers())
    for name, tensor in (*network.model.named_parameters(), *network.model.named_buffers()):
        network.materialize(tensor, theirs[name].detach().clone())
    network.place(Plan(chunk=8, recomputed=int(small.packed)))

    def span(length: int, trained: bool = True) -> Span:
        tokens = torch.randint(3, source.config.get_text_config().vocab_size, (length,), dtype=torch.int32).numpy()
        return Span(tokens, np.full(length, trained))

    examples = [Example(span(3, False), (span(11),)), Example(span(9, False), (span(4), span(7)))]
    packed = network.pack(examples)
    ours = network.scores(packed)[:, 0] if small.classifier else network.logprobs(packed)[0]
    expected = torch.cat([_stock(stock, e.trunk, branch, small.classifier) for e in examples for branch in e.branches])
    for outputs in (ours, expected):
        (outputs * torch.linspace(1, 2, len(outputs))).sum().backward()
    gradients = [
        torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.grad is not None])
        for model in (network.model, stock)
    ]
    for found, wanted in ((ours, expected), gradients):
        if not (found - wanted).norm() <= TOLERANCE * (wanted - wanted.mean()).norm():
            raise ValueError("packed rows did not give the stock model's loss and gradients")


def _stock(model: Any, trunk: Span, branch: Span, classifier: bool) -> Tensor:
    tokens = torch.from_numpy(np.concatenate([trunk.tokens, branch.tokens])).long()
    logits = model(input_ids=tokens[None]).logits[0]
    if classifier:
        return logits
    return logits[len(trunk) - 1 : -1].log_softmax(-1).gather(1, tokens[len(trunk) :, None])[:, 0]
