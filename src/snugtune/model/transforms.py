"""How transformers' own model becomes the one that trains: an ordered list of transforms, applied on `meta`."""

from collections.abc import Callable

from snugtune.adapters.projection import Projection, Quantized
from snugtune.families.attention import use_packed_attention
from snugtune.families.modules import expert_stacks, is_projection, pin_defaults
from snugtune.families.recurrent import packed_forward
from snugtune.fused.variants import fused_layer
from snugtune.model.blueprint import Blueprint
from snugtune.model.forwards import hold_quantized, replace_forward
from snugtune.model.sharding import Sharding
from snugtune.model.skeleton import Skeleton
from snugtune.ops import fp8
from snugtune.ops.device import Device
from snugtune.ops.joined import joined, lay
from snugtune.spec.errors import InputError, nearest


def quantize(skeleton: Skeleton) -> None:
    """Make each frozen linear layer a `Projection`. If the job asks, quantize those and an MoE's experts."""
    blueprint, modules = skeleton.blueprint, skeleton.layer_modules()
    if blueprint.full:
        return
    kind, left_dense = blueprint.kind, blueprint.stored_quantization.get("llm_int8_skip_modules") or ()
    for name, module in modules.items():
        if is_projection(name, module):
            dense = any(f".{part}." in f".{name}." for part in left_dense)
            dense |= f"{name}.weight" in skeleton.inherited
            dense |= kind == "fp8" and any(side % fp8.MULTIPLE for side in module.weight.shape)
            skeleton.projections[name] = projection = Projection(module, None if dense else kind).eval()
            skeleton.model.set_submodule(name, projection)
            if projection.quantized:
                skeleton.quantized[f"{name}.weight"] = projection.quantized
    if kind and not blueprint.stored_quantization:
        paths = {module: name for name, module in modules.items()}
        for experts, part in expert_stacks(skeleton.model):
            if experts in paths and (name := f"{paths[experts]}.{part}") not in skeleton.inherited:
                skeleton.quantized[name] = Quantized.on_meta(tuple(experts.get_parameter(part).shape), kind)
                hold_quantized(experts, part, skeleton.quantized[name])


def adapt(skeleton: Skeleton) -> None:
    """Add an earlier run's adapters and the job's own, and unfreeze the modules that are trained whole."""
    blueprint, job, projections = skeleton.blueprint, skeleton.blueprint.job, skeleton.projections
    if blueprint.earlier and not blueprint.full:
        for name, rank in blueprint.earlier.ranks().items():
            skeleton.adapters.add_earlier(name, projections[name], rank)
    if blueprint.full or not blueprint.trainable:
        return
    for module in skeleton.whole_modules().values():
        module.requires_grad_()
    targets = [target for target in job.lora_targets if target != "all-linear"]
    known = sorted({name.rpartition(".")[2] for name in projections})
    for target in targets:
        if not any(name.endswith(f".{target}") for name in projections):
            raise InputError(
                f'lora_targets: this model has no projection "{target}".{nearest(target, known)} '
                f"It has {', '.join(known)}."
            )
    for name, projection in projections.items():
        if not targets or name.endswith(tuple(f".{target}" for target in targets)):
            skeleton.adapters.add(name, projection, job.lora_rank, job.lora_alpha or job.lora_rank, job.lora_dropout)


def pack_attention(skeleton: Skeleton) -> None:
    """Have every layer use the attention or recurrence of the pass, which keeps packed rows apart."""
    if skeleton.blueprint.packed:
        use_packed_attention(skeleton.model)
        for module in skeleton.model.modules():
            if forward := skeleton.family.attention_forward(module):
                replace_forward(module, forward)
        for mixer in (mixer for layer in skeleton.layers for mixer in layer.mixers):
            replace_forward(mixer.module, packed_forward, mixer=mixer)


def fuse(skeleton: Skeleton) -> None:
    """Give each layer like Llama's a `FusedLayer`, with the weights of each fused linear laid end to end."""
    parts_of = skeleton.family.llama_parts if skeleton.blueprint.fused else None
    for layer in skeleton.layers:
        if parts_of and (parts := parts_of(layer.module)) and (fused := fused_layer(parts)).is_supported():
            skeleton.fused[layer.index] = fused
            for block in fused.weight_groups():
                lay(block, joined(block))


def wrap(skeleton: Skeleton) -> None:
    """Run each layer through a `LayerWrapper`. Adapters being trained are small, so they are never streamed."""
    pin_defaults(skeleton.model)
    resident = skeleton.adapters.trained_weights()
    for layer in skeleton.layers:
        weights = [weight for weight in layer.module.parameters() if weight not in resident]
        skeleton.wrapped.add(layer, weights, skeleton.fused.get(layer.index))


def shard(skeleton: Skeleton, sharding: Sharding, index: int) -> None:
    """Spread one layer's weights over the processes. FSDP2 then brings them when they are needed, from the host too."""
    layer = skeleton.wrapped[index]
    layer.disown_weights()
    sharding.shard(layer.module, layer.streamed)


# `shard` comes last. It needs values, so `Network.allocating` applies it to each layer as soon as that is loaded.
TRANSFORMS = (quantize, adapt, pack_attention, fuse, wrap)


def build(blueprint: Blueprint, device: Device | None = None, until: Callable[[Skeleton], None] = wrap) -> Skeleton:
    """The model on `meta`, to run on `device`. `until=adapt` is enough for its weights' names and shapes."""
    skeleton = Skeleton(blueprint, device or Device("meta"))
    for transform in TRANSFORMS[: TRANSFORMS.index(until) + 1]:
        transform(skeleton)
    return skeleton
