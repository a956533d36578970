"""The check at load: a small random clone through each path and rung, against the stock model row by row.

A family that fails it takes a plainer path, or fewer rungs, and is then slower or larger but never wrong.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from snugtune.data.example import Example
from snugtune.families.config import model_class, outgrows_own_cache
from snugtune.families.records import can_fuse, rotation_switches
from snugtune.families.wrappers import backbone_sees
from snugtune.model.blueprint import Blueprint
from snugtune.model.network import Network
from snugtune.model.reach import compare_windows
from snugtune.model.twin import TOLERANCE, TooLarge, Twin, backward, twin_makers
from snugtune.ops.device import Device
from snugtune.private.transformers_loading import revert_weight_conversion
from snugtune.spec.errors import InputError, first_line
from snugtune.spec.plan import Plan
from snugtune.storage.adapter import by_expert
from snugtune.storage.weights import Names

_KEPT = Plan(tokens=16, chunk=8)


def checked(blueprint: Blueprint, longest: int) -> tuple[Blueprint, str | None]:
    """The fastest path that gives the stock model's loss and gradients, and a line to show if that is a plain one."""
    model_class(blueprint.source.config, blueprint.classifier)
    cpu = Device("cpu")
    with cpu.randomness(cpu.generator(0).get_state()), torch.enable_grad():
        passed, notes = _fastest(blueprint, longest)
    return passed, " ".join(notes) or None


def _fastest(blueprint: Blueprint, longest: int) -> tuple[Blueprint, list[str]]:
    config, name = blueprint.source.config, blueprint.source.config.model_type
    twin = _twin_of(blueprint)
    if twin is None:
        plainest = replace(blueprint, packed=False, chunked=blueprint.classifier, recomputes=False, tiles=False)
        plainest = replace(plainest, recurs=False, takes_turns=False, reads_ends=False)
        why = "no small copy of it could be made to check"
        return plainest, [f"{name} takes the plain path, a row at a time and with no recomputation: {why}."]
    _refuse_unreadable(blueprint, twin.model)
    reason = f"rows of {longest:,} tokens change its rotations" if rotation_switches(config, longest) else None
    if blueprint.images and not twin.blueprint.images:
        reason = "its images go through its own processor and its own forward pass"
    unfused = None
    for path in _paths(blueprint, packs=not reason, recurs=any(layer.mixers for layer in twin.layers)):
        if blueprint.images and not path.packed and path.chunked and not backbone_sees(twin.model):
            continue
        small = replace(twin.blueprint, packed=path.packed, recurs=path.recurs, chunked=path.chunked, fused=path.fused)
        try:
            network = _network_like(twin, small)
            _compare(network, twin, _KEPT)
            if path.packed:
                compare_windows(network, twin, longest)
            path, lost = _with_proven_rungs(path, network, twin)
        except InputError:
            raise
        except Exception as error:  # Whatever goes wrong in an unknown family, the answer is a plainer path.
            failure = first_line(error)
            if path.fused:
                unfused = failure
            elif path.packed:
                reason = failure if _is_worded(error) else "its layers cannot take packed rows"
            continue
        notes = [] if path.packed else [f"{name} takes the plain path, a row at a time: {reason}."]
        if path.packed and unfused:
            notes = [f"{name} runs transformers' own layers, which are slower than the fused ones: {unfused}."]
        if path.packed:
            caches = not twin.loops  # The cache of packed rows has room for one call of each layer.
        else:
            caches = path.classifier or (not outgrows_own_cache(config) and twin.generates_as_it_trains())
        if not caches and blueprint.job.task_spec.samples:
            notes.append(f"{name} is sampled from without a KV cache, which is slow.")
        return replace(path, caches=caches, loops=twin.loops), notes + lost
    raise InputError(
        f"snugtune cannot train {name}: on a small copy, no path gave what transformers gives ({failure}).\n"
        "Choose another model."
    )


def _twin_of(blueprint: Blueprint) -> Twin | None:
    """None if only its size is in the way. A model that transformers itself cannot run on text is refused.

    It is given images where rows with images could be packed. Otherwise the stock model's own pass takes them.
    """
    failure: Exception = TooLarge()
    with_images = twin_makers(blueprint) if blueprint.images and blueprint.images.processor.packs else ()
    for make in chain(with_images, twin_makers(replace(blueprint, images=None))):
        try:
            return make()
        except Exception as error:  # Each family refuses a clone's proportions in its own way.
            failure = error
    if isinstance(failure, TooLarge):
        return None
    if isinstance(failure, InputError):
        raise failure from None
    raise InputError(
        f"transformers cannot train {blueprint.source.config.model_type} on text alone ({first_line(failure)}).\n"
        "Choose another model."
    )


def _refuse_unreadable(blueprint: Blueprint, model: Any) -> None:
    """Refuse a class whose rules for a checkpoint's keys do not even find the embedding under the key that it saves."""
    weights, embedding = model.state_dict(keep_vars=True), model.get_input_embeddings().weight
    tied = {name: weight.detach() for name, weight in weights.items() if weight is embedding}
    names, first = Names(model), next(iter(tied))
    if tied.keys() & names.among(revert_weight_conversion(model, {first: tied[first]})):
        return
    if not tied.keys() & names.among(blueprint.source.stored_keys() or ()):
        raise InputError(
            f"transformers cannot load the weights of {blueprint.source.config.model_type} into a language model: "
            f"{type(model).__name__} does not find {first} among their keys.\nChoose another model."
        )


def _paths(blueprint: Blueprint, packs: bool, recurs: bool) -> Iterator[Blueprint]:
    """From the fastest to the plainest."""
    if packs and can_fuse(blueprint.source.config):
        yield replace(blueprint, packed=True, chunked=True, fused=True)
    if packs:
        yield replace(blueprint, packed=True, chunked=True, fused=False)
    if recurs:
        yield replace(blueprint, packed=False, chunked=True, fused=False)
        blueprint = replace(blueprint, recurs=False)
    yield replace(blueprint, packed=False, chunked=True, fused=False)
    if not blueprint.classifier:
        yield replace(blueprint, packed=False, chunked=False, fused=False)


def _is_worded(error: Exception) -> bool:
    """Whether snugtune raised it to say why. Any other comes from a layer that cannot do without its mask."""
    trace = error.__traceback__
    while trace and trace.tb_next:
        trace = trace.tb_next
    ours = trace is not None and trace.tb_frame.f_globals["__name__"].startswith("snugtune.")
    return ours and isinstance(error, ValueError | NotImplementedError)


def _with_proven_rungs(path: Blueprint, network: Network, twin: Twin) -> tuple[Blueprint, list[str]]:
    """`path` without the rungs that change the result, and a line for each. A fused layer must pass its own."""
    name, depth = path.source.config.model_type, len(twin.layers)
    recomputed = replace(_KEPT, recomputed=depth, offloaded=depth, streamed=depth)
    path = replace(path, reads_ends=_reads_ends(network, twin))
    if _passes(network, twin, replace(recomputed, tile=8, together=2, on_disk=depth)):
        return replace(path, recomputes=True, tiles=True, takes_turns=True), []
    path = replace(path, takes_turns=False)
    network = _network_like(twin, replace(network.blueprint, takes_turns=False))
    if path.fused:
        _compare(network, twin, replace(recomputed, tile=8))
    if path.fused or _passes(network, twin, replace(recomputed, tile=8)):
        return replace(path, recomputes=True, tiles=True), []
    recomputes, tiles = _passes(network, twin, recomputed), _passes(network, twin, replace(_KEPT, tile=8))
    tiles &= not recomputes  # They have failed together.
    lost = f"{name} needs more memory, since its layers give other gradients when they are recomputed."
    return replace(path, recomputes=recomputes, tiles=tiles), [] if recomputes else [lost]


@torch.no_grad()
def _reads_ends(network: Network, twin: Twin) -> bool:
    """Whether the outputs hold with the embeddings and the head on disk, where the model cannot read them itself."""
    try:
        network.place(replace(_KEPT, disk_embeddings=True, disk_head=True))
        return not network.ends.can_be_read or _agree(_outputs(network, twin), twin.outputs)
    except Exception:  # A rung that fails in any way is not used.
        return False


def _passes(network: Network, twin: Twin, plan: Plan) -> bool:
    try:
        _compare(network, twin, plan)
    except Exception:  # A rung that fails in any way is not used.
        return False
    return True


def _network_like(twin: Twin, blueprint: Blueprint) -> Network:
    """With the twin's weights. Adapters start as in a run, where they change nothing."""
    network = Network(blueprint, Device("cpu"))
    network.embedding.requires_grad_()  # Its gradient has been through every layer.
    with torch.no_grad():
        for name, tensor in (*network.model.named_parameters(), *network.model.named_buffers()):
            theirs = twin.tensors.get(name)
            network.materialize(tensor, torch.zeros_like(tensor, device="cpu") if theirs is None else theirs.clone())
        network.adapters.initialize(0, None)
    return network


def _compare(network: Network, twin: Twin, plan: Plan) -> None:
    network.place(plan)
    network.model.zero_grad()
    ours = _outputs(network, twin)
    backward(ours)
    network.layers.finish_transfers()
    if not all(_agree(*pair) for pair in ((ours, twin.outputs), *_gradients(network, twin))):
        rows = "packed rows" if network.blueprint.packed else "single rows"
        raise ValueError(f"{rows} did not give the stock model's loss and gradients")


def _outputs(network: Network, twin: Twin) -> Tensor:
    """Of the twin's examples: in one pass, or each in its own where the Plan has passes go together."""

    def of(examples: Sequence[Example]) -> Tensor:
        packed = network.pack(examples)
        return network.scores(packed)[:, 0] if network.blueprint.classifier else network.logprobs(packed)[0]

    passes = [[each] for each in twin.examples] if network.plan.together > 1 else [twin.examples]
    with network.layers.skipping(twin.skipped):
        return torch.cat(network.together([partial(of, examples) for examples in passes]))


def _agree(found: Tensor, wanted: Tensor) -> bool:
    return bool((found - wanted).norm() <= TOLERANCE * (wanted - wanted.mean()).norm())


def _gradients(network: Network, twin: Twin) -> Iterator[tuple[Tensor, Tensor]]:
    """Ours and the twin's: first of the weights that are trained whole, then of the adapters' second factors."""

    def grad(weight: Tensor) -> Tensor:
        return torch.zeros_like(weight) if weight.grad is None else weight.grad

    whole = [(grad(w), grad(twin.tensors[name])) for name, w in network.trained().items() if name in twin.tensors]
    factors = []
    for name, projection in network.skeleton.projections.items():
        # One whose weight the model reads without calling it learns nothing, as in PEFT.
        if projection.lora_b is not None and projection.lora_b.grad is not None:
            theirs = grad(twin.tensors[f"{name}.weight"])
            theirs = theirs.T if projection.transposed else theirs
            factors.append((projection.lora_b.grad, projection.scale * theirs @ projection.lora_a.T))
    for name, stack in network.skeleton.stacks.items():
        if (each := stack.adapter).lora_b is not None and each.lora_b.grad is not None:
            if each.swapped:
                d_up, down = by_expert(each.lora_a.grad, each.lora_b, each.experts)
            else:
                down, d_up = by_expert(each.lora_a, each.lora_b.grad, each.experts)
            theirs = grad(twin.tensors[name])
            factors.append((d_up, each.scale * down @ (theirs if stack.in_by_out else theirs.mT)))
    for pairs in filter(None, (whole, factors)):
        found, wanted = (torch.cat([tensor.flatten() for tensor in side]) for side in zip(*pairs, strict=True))
        yield found, wanted
