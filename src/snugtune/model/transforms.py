"""How transformers' own model becomes the one that trains: an ordered list of transforms, applied on `meta`."""

from collections import Counter
from collections.abc import Callable

from torch import nn

from snugtune.adapters.experts import grouped, llama4_mixture
from snugtune.adapters.projection import Projection
from snugtune.families.attention import use_packed_attention
from snugtune.families.experts import LLAMA4, active_among, follows_interface, routers, stack_names, unknown_experts
from snugtune.families.modules import expert_stacks, is_projection, pin_defaults
from snugtune.families.recurrent import keep_to_torch, mixer_forward
from snugtune.families.sparse import in_indexers
from snugtune.families.wrappers import in_tower
from snugtune.fused.variants import fused_layer
from snugtune.model.blueprint import Blueprint
from snugtune.model.forwards import dequantize_for_each_call, hold_quantized, replace_forward, run_grouped
from snugtune.model.kinds import Kinds
from snugtune.model.sharding import Sharding
from snugtune.model.skeleton import Skeleton
from snugtune.model.unloadable import unloadable
from snugtune.ops.device import Device
from snugtune.ops.joined import joined, lay
from snugtune.private.transformers import set_attention
from snugtune.spec.errors import InputError, nearest
from snugtune.spec.job import INDEXERS_FORMAT, MIXTURES_FORMAT, OWN_EXPERTS_FORMAT

_NO_EXPERT_ADAPTER = "since snugtune cannot give them an adapter that PEFT would load"


def group_experts(skeleton: Skeleton) -> None:
    """Run a mixture's experts as grouped matmuls, where their kind is known."""
    modules = skeleton.layer_modules()
    for name, module in modules.items():
        if type(module).__name__ == LLAMA4:
            replace_forward(modules[name.rpartition(".")[0]], llama4_mixture)
        if stack_names(module):
            skeleton.experts[name] = experts = grouped(module)
            skeleton.stacks |= {f"{name}.{stack.part}": stack for stack in experts.stacks}
            run_grouped(module, experts)


def quantize(skeleton: Skeleton) -> None:
    """Make each frozen linear layer a `Projection`. Quantize those and an MoE's experts as `Kinds` says."""
    if skeleton.blueprint.full:
        return
    modules, kinds = skeleton.layer_modules(), Kinds(skeleton)
    for name, module in modules.items():
        if is_projection(name, module):
            skeleton.projections[name] = projection = Projection(module, kinds.of_linear(name, module)).eval()
            skeleton.model.set_submodule(name, projection)
            if projection.quantized:
                skeleton.quantized[f"{name}.weight"] = projection.quantized
    earlier = skeleton.blueprint.earlier.ranks() if skeleton.towers and skeleton.blueprint.earlier else {}
    for name, module in skeleton.tower_modules().items():
        if type(module) is nn.Linear and (skeleton.blueprint.tunes_vision or name in earlier):
            skeleton.projections[name] = Projection(module, None).eval()
            skeleton.model.set_submodule(name, skeleton.projections[name])
    paths = {module: name for name, module in modules.items()}
    for experts, part in expert_stacks(skeleton.model):
        if experts in paths and (held := kinds.of_experts(name := f"{paths[experts]}.{part}")):
            skeleton.quantized[name] = held
            hold_quantized(experts, part, held)
            if name in skeleton.stacks:
                skeleton.stacks[name].quantized = held
            else:
                dequantize_for_each_call(experts, part, held)


def adapt(skeleton: Skeleton) -> None:
    """Add an earlier run's adapters and the job's own, and unfreeze the modules that are trained whole."""
    blueprint, job, adaptable = skeleton.blueprint, skeleton.blueprint.job, skeleton.adaptable()
    if blueprint.earlier and not blueprint.full:
        for name, rank in blueprint.earlier.ranks().items():
            skeleton.adapters.add_earlier(name, adaptable[name], rank)
    if blueprint.full or not blueprint.trainable:
        return
    for module in skeleton.whole_modules().values():
        module.requires_grad_()
    scale = (job.lora_alpha or job.lora_rank) / job.lora_rank
    config = skeleton.model.config.get_text_config()
    for name in _targeted(skeleton):
        # A token passes through several experts, whose adapters together then have the job's rank.
        share = active_among(skeleton.stacks[name].owner, config) if name in skeleton.stacks else 1
        rank = max(1, job.lora_rank // share)
        skeleton.adapters.add(name, adaptable[name], rank, scale, job.lora_dropout)


def _gets_adapters(experts: nn.Module, run_format: int) -> bool:
    return run_format >= (MIXTURES_FORMAT if follows_interface(experts) else OWN_EXPERTS_FORMAT)


def _targeted(skeleton: Skeleton) -> list[str]:
    """The projections and the experts' stacks that `lora_targets` names. By default that is all that should learn."""
    job = skeleton.blueprint.job
    adapts_experts = job.run_format >= MIXTURES_FORMAT
    holders = [name for name, each in skeleton.experts.items() if _gets_adapters(each.module, job.run_format)]
    names = [*skeleton.projections, *(name for name in skeleton.stacks if name.rpartition(".")[0] in holders)]
    refused = unloadable(skeleton) if adapts_experts else set()  # Older runs have adapters on these.
    idle = in_indexers(skeleton.layer_modules()) if job.run_format >= INDEXERS_FORMAT else set()
    names = [name for name in names if name not in refused and name not in idle]
    towers = [name for name in names if in_tower(name, skeleton.towers) and skeleton.blueprint.tunes_vision]
    names = [name for name in names if not in_tower(name, skeleton.towers)]  # lora_targets is about these alone.
    targets = [target for target in job.lora_targets if target != "all-linear"]
    for target in targets:
        if {name in refused for name in skeleton.projections if name.endswith(f".{target}")} == {True}:
            raise InputError(f'lora_targets: PEFT could not load an adapter on this model\'s "{target}". Leave it out.')
        if {name in idle for name in skeleton.projections if name.endswith(f".{target}")} == {True}:
            raise InputError(
                f'lora_targets: "{target}" is in the indexer of sparse attention, which no gradient reaches, so an '
                "adapter there could never learn. Leave it out."
            )
    if not names:
        raise InputError(f"The layers of {job.model} have nothing that PEFT could load LoRA on. Use --tune full.")
    if not targets:
        frozen = routers(skeleton.layer_modules(), holders) if adapts_experts else set()
        return [name for name in names if name not in frozen] + towers

    def matches(name: str, target: str) -> bool:
        if name.endswith(f".{target}") or name not in skeleton.stacks:
            return name.endswith(f".{target}")
        if target == "experts" and "experts" not in name.rsplit(".", 2)[1]:  # JetMoE has other names for them.
            return True
        # One stack holds the experts' gate_proj and up_proj, which can only be adapted together.
        halves = [name.replace("gate_up_proj", half) for half in ("gate_proj", "up_proj")]
        both = all(any(half.endswith(f".{each}") for each in targets) for half in halves)
        return any(each.endswith(f".{target}") for each in (name.rpartition(".")[0], *(halves if both else ())))

    known = sorted({name.removesuffix(".weight").rpartition(".")[2] for name in names})
    for target in targets:
        if not any(matches(name, target) for name in names):
            if any(f".{target}." in f"{name}." for name in _unadaptable_experts(skeleton)):
                raise InputError(
                    f"lora_targets: the experts of {skeleton.model.config.model_type} cannot be adapted, "
                    f'{_NO_EXPERT_ADAPTER}. Leave out "{target}", or train them with --tune full.'
                )
            raise InputError(
                f'lora_targets: this model has no projection "{target}".{nearest(target, known)} '
                f"It has {', '.join(known)}."
            )
    return [name for name in names if any(matches(name, target) for target in targets)] + towers


def _unadaptable_experts(skeleton: Skeleton) -> list[str]:
    """The names of the experts' weights that are of an unknown kind, or on which PEFT could not load an adapter."""
    unknown = unknown_experts(skeleton.layer_modules())
    names = [name for name in unknown if name.rpartition(".")[0] not in skeleton.projections]
    return names + sorted(unloadable(skeleton) & skeleton.stacks.keys() if skeleton.stacks else ())


def pack_attention(skeleton: Skeleton) -> None:
    """Have every layer use the attention of the pass, which keeps packed rows apart."""
    if skeleton.blueprint.packed:
        use_packed_attention(skeleton.model)
        if skeleton.blueprint.images:
            set_attention(skeleton.model.config.vision_config, "sdpa")
        for module in skeleton.model.modules():
            if forward := skeleton.family.attention_forward(module):
                replace_forward(module, forward)


def recur(skeleton: Skeleton) -> None:
    """Have the recurrent and convolution modules that are known use the recurrence of the pass, where it has one."""
    keep_to_torch(skeleton.model)
    for mixer in dict.fromkeys(mixer for layer in skeleton.layers for mixer in layer.mixers):
        replace_forward(mixer.module, mixer_forward, mixer=mixer, own_forward=mixer.module.forward)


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
    # A weight that several layers share could not be on the host for one of them and on the card for another.
    users = Counter(weight for layer in skeleton.layers for weight in layer.module.parameters())
    resident = skeleton.adapters.trained_weights() | {weight for weight, count in users.items() if count > 1}
    # A pass needs a few rows of a table, so `Ends` places that, and it is never streamed whole.
    resident.update(*(table.parameters() for table in skeleton.frozen_tables()))
    for layer in skeleton.layers:
        weights = [weight for weight in layer.module.parameters() if weight not in resident]
        skeleton.wrapped.add(layer, weights, skeleton.fused.get(layer.index))


def shard(skeleton: Skeleton, sharding: Sharding, index: int) -> None:
    """Spread one layer's weights over the processes. FSDP2 then brings them when they are needed, from the host too."""
    layer = skeleton.wrapped[index]
    layer.disown_weights()
    sharding.shard(layer.module, layer.streamed)


# `shard` comes last. It needs values, so `Network.allocating` applies it to each layer as soon as that is loaded.
TRANSFORMS = (group_experts, quantize, adapt, pack_attention, recur, fuse, wrap)


def build(blueprint: Blueprint, device: Device | None = None, until: Callable[[Skeleton], None] = wrap) -> Skeleton:
    """The model on `meta`, to run on `device`. `until=adapt` is enough for its weights' names and shapes."""
    skeleton = Skeleton(blueprint, device or Device("meta"))
    for transform in TRANSFORMS[: TRANSFORMS.index(until) + 1]:
        transform(skeleton)
    return skeleton


def unadapted_in_words(blueprint: Blueprint) -> list[str]:
    """A line for a mixture whose experts cannot have adapters, in a job that would give them some."""
    if blueprint.full or not blueprint.trainable or set(blueprint.job.lora_targets) - {"all-linear"}:
        return []
    skeleton = Skeleton(blueprint, Device("meta"))
    group_experts(skeleton)
    if not (names := _unadaptable_experts(skeleton)):
        return []
    weights = dict(skeleton.model.named_parameters())
    share = sum(weights[name].numel() for name in names) / sum(weight.numel() for weight in weights.values())
    return [
        f"The experts of {blueprint.source.config.model_type} are not adapted, {_NO_EXPERT_ADAPTER}. "
        f"They hold {share:.0%} of the weights, and only --tune full trains them."
    ]


def stored_in_words(blueprint: Blueprint) -> str:
    """Which frozen weights are quantised, for a model that is stored so or that an earlier run was trained on so."""
    skeleton, model = build(blueprint, until=quantize), blueprint.job.model
    dense = sum(projection.kind is None for projection in skeleton.projections.values())
    if dense == len(skeleton.projections) and skeleton.quantized:
        return f"The experts stay in {blueprint.kind}, as {model} has them."
    left = [f"{dense} of the {len(skeleton.projections)} linear layers"] * bool(dense)
    left += ["the experts"] * bool(expert_stacks(skeleton.model))
    exception = f", except for {' and '.join(left)}, which are not quantised" if left else ""
    return f"The frozen weights stay in {blueprint.kind}, as {model} has them{exception}."
