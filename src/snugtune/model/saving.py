"""Writing a trained model: a PEFT adapter, or a transformers model."""

import json
from collections.abc import Callable
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from snugtune.model.adapter import PREFIX, A, B
from snugtune.model.files import write_tensors
from snugtune.model.layout import Block, Layout, Slices
from snugtune.model.network import VALUE_HEAD, Network
from snugtune.model.projection import Projection
from snugtune.model.published import Published
from snugtune.model.sharding import gathering
from snugtune.model.source import ADAPTER_CONFIG, ADAPTER_WEIGHTS, FORMAT_VERSION, RECORD, WEIGHTS, WEIGHTS_INDEX
from snugtune.spec.sizes import GiB

SHARD = 4 * GiB


def save_model(
    network: Network, tokenizer: Any, record: dict[str, Any], folder: Path, published: Published | None = None
) -> None:
    """`record` says how rows became tokens, and whatever else using the model needs.

    A run that trains every weight passes `published`, so that the base's files are not read at every save.
    """
    blueprint = network.blueprint
    network.device.release()
    tensors = network.model.state_dict(keep_vars=True)
    with gathering(list(tensors.values()), network.device) as whole:
        if whole is None:
            return
        folder.mkdir(parents=True, exist_ok=True)
        if blueprint.full:
            published = published or Published(blueprint, tokenizer)
            write_weights(published.layout, lambda name: [whole(tensors[name]).detach()], folder)
            published.write(tokenizer, record["end_tokens"], folder)
        else:
            base = None if blueprint.earlier else record.get("origin")
            _write_adapter(network, whole, base or blueprint.source.base, folder)
            tokenizer.save_pretrained(folder)
            if blueprint.classifier:
                write_config(network.model, tokenizer, folder)
    if network.value_head is not None:
        values = network.value_head.state_dict()
        write_tensors(folder / VALUE_HEAD, values, values.values())
    facts = {
        "format_version": FORMAT_VERSION,
        "quantize": "none" if blueprint.full or not blueprint.kind else blueprint.kind.replace("fp4", "nf4"),
        "dtype": str(blueprint.dtype).removeprefix("torch."),
        "vocabulary": network.config.get_text_config().vocab_size,
    }
    write_json(folder / RECORD, facts | record)


def write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def write_config(model: Any, tokenizer: Any, folder: Path) -> None:
    """For a classifier's adapter, since PEFT's format has no place for the labels."""
    config = type(model.config).from_dict(model.config.to_dict())
    config.architectures = [type(model).__name__]
    config.get_text_config().pad_token_id = tokenizer.pad_token_id
    config.save_pretrained(folder)


def write_model(model: Any, slices: Slices, folder: Path) -> None:
    """Write the weights of a stock `model` that has no base. It may be on `meta`."""
    write_weights(Layout((), model), slices, folder)


def write_weights(layout: Layout, slices: Slices, folder: Path) -> None:
    """`slices` is asked for one weight at a time."""
    shards: list[list[Block]] = [[]]
    filled = 0
    for block in layout.blocks:
        if filled and filled + block.bytes > SHARD:
            shards.append([])
            filled = 0
        shards[-1].append(block)
        filled += block.bytes
    index: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = WEIGHTS if len(shards) == 1 else f"model-{number:05}-of-{len(shards):05}.safetensors"
        likes = {key: like for block in shard for key, like in block.like.items()}
        write_tensors(folder / file, likes, (part for block in shard for part in block.values(slices)))
        index |= dict.fromkeys(likes, file)
    if len(shards) > 1:
        write_json(folder / WEIGHTS_INDEX, {"metadata": {"total_size": layout.bytes}, "weight_map": index})


def _write_adapter(network: Network, gathered: Callable[[Tensor], Tensor], base: str, folder: Path) -> None:
    blueprint, skeleton = network.blueprint, network.skeleton
    job, earlier = blueprint.job, blueprint.earlier
    adapted = {name: p for name, p in skeleton.projections.items() if p.lora_a is not None or p.earlier_a is not None}
    rank = job.lora_rank + max(0 if p.earlier_a is None else len(p.earlier_a) for p in adapted.values())
    scale = (job.lora_alpha or job.lora_rank) / job.lora_rank
    layout = {}
    for name, projection in adapted.items():
        layout[PREFIX + name + A] = torch.empty(rank, projection.in_features, device="meta")
        layout[PREFIX + name + B] = torch.empty(projection.out_features, rank, device="meta")
    whole = skeleton.whole_modules()
    if earlier and any(earlier.whole_key(f"{name}.weight") for name in skeleton.embeddings):
        whole |= skeleton.embeddings
    weights = {
        f"{PREFIX}{name}.{part}": weight for name, module in whole.items() for part, weight in module.named_parameters()
    }
    factors = (factor for p in adapted.values() for factor in _joined(p, job.lora_rank, rank, scale))
    write_tensors(folder / ADAPTER_WEIGHTS, layout | weights, chain(factors, map(gathered, weights.values())))

    # Short names, as people write them, unless they would also match modules that have no adapter.
    short = {name.rpartition(".")[2] for name in adapted}
    matched = {name for name, _ in network.model.named_modules() if name.rpartition(".")[2] in short}
    config = {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if blueprint.classifier else "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": rank,
        "lora_alpha": scale * rank,
        "lora_dropout": job.lora_dropout,
        "bias": "none",
        "fan_in_fan_out": any(projection.transposed for projection in adapted.values()),
        "inference_mode": True,
        "target_modules": sorted(short) if matched == set(adapted) else list(adapted),
        "modules_to_save": [name.rpartition(".")[2] for name in whole] or None,
    }
    write_json(folder / ADAPTER_CONFIG, config)


def _joined(projection: Projection, trained: int, rank: int, scale: float) -> tuple[Tensor, Tensor]:
    """The trained adapter and the earlier one as a single adapter, side by side along the rank."""
    a, b = torch.zeros(rank, projection.in_features), torch.zeros(projection.out_features, rank)
    if projection.lora_a is not None:
        a[:trained], b[:, :trained] = projection.lora_a.detach(), projection.lora_b.detach()
    if projection.earlier_a is not None:
        end = trained + len(projection.earlier_a)
        a[trained:end], b[:, trained:end] = projection.earlier_a, projection.earlier_b.cpu() / scale
    return a, b
