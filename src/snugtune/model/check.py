"""The check at load: a small random clone through the fast path, against the stock model row by row.

A family that fails it takes a plainer path, and is then slower but never wrong.
"""

import copy
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from snugtune import families
from snugtune.data.example import Example, Span
from snugtune.model.blueprint import Blueprint
from snugtune.model.network import Network
from snugtune.ops.device import Device
from snugtune.spec.errors import InputError, first_line
from snugtune.spec.plan import Plan
from snugtune.spec.tasks import REWARD, SFT
from snugtune.storage.source import Source

VOCABULARY = 96
TOLERANCE = 2e-3
# The most that each setting may be in the clone. Windows and caps shrink so that short rows feel them.
_SMALL = {
    "vocab_size": VOCABULARY,
    **dict.fromkeys(("intermediate_size", "ffn_hidden_size", "ffn_dim", "hidden_dim", "n_inner"), 32),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size", "shared_intermediate_size"), 16),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 8),
    **dict.fromkeys(("num_experts_per_tok", "pad_token_id", "bos_token_id", "cls_token_id", "sep_token_id"), 2),
    **dict.fromkeys(("sliding_window", "local_attention", "attention_chunk_size", "window_size"), 6),
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping"), 1.0),
}
_TOWER = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
_MOST_WEIGHTS = 50_000_000


def checked(blueprint: Blueprint, longest: int) -> tuple[Blueprint, str | None]:
    """The fastest path that gives the stock model's loss and gradients, and a line to show if that is a plain one."""
    config = blueprint.source.config
    families.model_class(config, blueprint.classifier)
    cpu = Device("cpu")
    reason = f"rows of {longest:,} tokens change its rotations" if families.rotation_switches(config, longest) else None
    paths = [(True, True, True)] * (not reason and families.has_llama_layers(config))
    paths += [(True, True, False)] * (not reason) + [(False, True, False)] * (not blueprint.classifier)
    unfused = None
    for packed, chunked, fused in paths:
        try:
            with cpu.randomness(cpu.generator(0).get_state()), torch.enable_grad():
                _compare(replace(blueprint, packed=packed, chunked=chunked, fused=fused), cpu)
        except InputError:
            raise
        except Exception as error:  # whatever goes wrong in an unknown family, the answer is the plain path
            if fused:
                unfused = first_line(error)
            else:
                # An error of any other type comes from a layer that wanted a mask, and got an attention.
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


def _clone_config(config: Any, classifier: bool) -> Any:
    """A wrapper that the run would build is built here too, since it has a forward pass of its own."""
    text = config.get_text_config()
    if not families.is_wrapped(config, classifier):
        return _shrunk(config)
    clone = copy.deepcopy(config)
    vars(clone).pop("quantization_config", None)
    for name in clone.sub_configs:
        if getattr(config, name) is text:
            setattr(clone, name, _shrunk(config))
        elif tower := getattr(clone, name):  # it never runs, and must not be taken for the model's layers
            tower.update({field: value for field, value in _TOWER.items() if hasattr(tower, field)})
    return clone


def _shrunk(config: Any) -> Any:
    fields = config.get_text_config().to_dict()
    text = config.get_text_config()
    fields.pop("quantization_config", None)

    def put(name: str, value: Any) -> None:
        name = text.attribute_map.get(name, name)
        if fields.get(name) is not None:
            fields[name] = value

    for name, most in _SMALL.items():
        value = fields.get(text.attribute_map.get(name, name))
        if isinstance(value, int | float):
            put(name, min(value, most))
    put("eos_token_id", 2)
    for name in families.dropouts(config):
        put(name, 0.0)
    heads = getattr(text, "num_attention_heads", None)
    if heads:
        shared = getattr(text, "num_key_value_heads", None) or getattr(text, "num_kv_heads", None) or heads
        put("hidden_size", 2 * (text.hidden_size // heads))
        put("num_attention_heads", 2)
        for name in ("num_key_value_heads", "num_kv_heads"):
            put(name, 2 if shared == heads else 1)
    # One layer of each kind, and at least two.
    kinds = fields.get("layer_types") or [None]
    chosen = sorted({kinds.index(kind) for kind in kinds} | {0, min(1, text.num_hidden_layers - 1)})
    for name, value in fields.items():
        if isinstance(value, list) and len(value) == text.num_hidden_layers and not name.endswith("architectures"):
            fields[name] = [value[index] for index in chosen]
    put("num_hidden_layers", len(chosen))
    return type(text).from_dict(fields)


def _compare(blueprint: Blueprint, cpu: Device) -> None:
    job = blueprint.job.but(
        tune="full", quantize="none", add_tokens=(), task=(REWARD if blueprint.classifier else SFT).name
    )
    source = Source("clone", _clone_config(blueprint.source.config, blueprint.classifier))
    small = replace(blueprint, job=job, source=source, dtype=torch.float32, labels=(), vocabulary=0, trainable=True)
    network = Network(small, cpu)
    if sum(weight.numel() for weight in network.model.parameters()) > _MOST_WEIGHTS:
        raise ValueError("no small copy of it could be made to check")
    stock = small.stock("eager").eval()
    with torch.no_grad():
        for weight in stock.parameters():  # large enough that attention and caps have an effect
            if weight.ndim > 1:
                weight.normal_(std=weight.shape[-1] ** -0.5)
            else:
                weight.add_(torch.randn_like(weight), alpha=0.1)
    theirs = dict(stock.named_parameters()) | dict(stock.named_buffers())
    for name, tensor in (*network.model.named_parameters(), *network.model.named_buffers()):
        network.materialize(tensor, theirs[name].detach().clone())
    network.place(Plan(chunk=8, recomputed=int(small.packed)))

    def span(length: int, trained: bool = True) -> Span:
        tokens = torch.randint(
            3, min(VOCABULARY, source.config.get_text_config().vocab_size), (length,), dtype=torch.int32
        ).numpy()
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
