"""The vision tower as a phase of its own: what encoding the largest image takes, traced with weights on `meta`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from snugtune.families.wrappers import decoder_of
from snugtune.model.tower import Tower, stock_inputs
from snugtune.planner.tracer import Tracer
from snugtune.private.torch import copy_to, cpu_flash_attention, tree_leaves
from snugtune.spec.errors import InputError, SnugtuneError, first_line

aten = torch.ops.aten
_DECODING = 12  # bytes for a pixel of a file: it is decoded, turned and handed to the processor
_PROCESSING = 4  # copies of its result that the processor holds at once


@dataclass(frozen=True)
class TowerCost:
    """Sizes are bytes. All are zero for a job without images."""

    weights: int = 0
    working: int = 0  # on the device, for the largest image, or `in_model` for a row of them
    preparing: int = 0  # in host memory, for the same
    kept: int = 0  # features in host memory
    slot_bytes: int = 0
    flops: float = 0.0  # for a typical row's images
    in_model: bool = False  # It then runs amid a pass, on all of a row's images at once, and stays on the device.
    held: float = 0.0  # what it then keeps for the backward pass, for each of an image's tokens

    @classmethod
    def of(cls, tower: Tower | None) -> "TowerCost":
        if tower is None:
            return cls()
        load = tower.load
        row = tower.stand_in([load.largest] * (-(-load.most // load.slots) if tower.in_model else 1))
        images, slots = [each.image for each in row.images], int((row.tokens == tower.token).sum())
        made = stock_inputs(tower.processor, row.tokens, images) if tower.in_model else tower.processor.inputs(images)
        given, inputs = sum(x.nbytes for x in tree_leaves(made) if isinstance(x, Tensor)), tower.prepared(made, "cpu")
        try:
            tower.in_block = _FusedAttention
            with _TowerTracer(tower.weights) as tracer, torch.set_grad_enabled(tower.learns):
                with _FusedAttention():
                    features = _embeddings(tower, inputs) if tower.in_model else tower.encode(inputs)
                held = tracer.live * tower.learns / slots
                if tower.learns:
                    trained = [w for module in tower.modules for w in module.parameters() if w.requires_grad]
                    torch.autograd.grad(features, trained, features, allow_unused=True)
            if not tracer.met_weights:
                raise ValueError("its forward pass does not call it")
        except SnugtuneError:
            raise
        except Exception as error:  # A tower may need the values of what it computes, which `meta` lacks.
            raise InputError(
                f"snugtune cannot plan for this model's vision tower ({first_line(error)}).\nChoose another model."
            ) from error
        weights, preparing = sum(each.nbytes for each in tower.weights), _DECODING * load.pixels + _PROCESSING * given
        flops = tracer.flops * load.mean / slots * (1.3 if tower.learns else 1)  # It runs once more, beforehand.
        working = tracer.peak + 2 * given
        return cls(weights, working, preparing, tower.room, tower.slot_bytes, flops, tower.in_model, held)


class _Reached(Exception):
    """A pass has come to the language model, with these embeddings."""


def _embeddings(tower: Tower, inputs: dict[str, Any]) -> Tensor:
    """The model's own forward pass, as far as its first layer."""

    def stop(module: Any, args: Any, options: dict[str, Any]) -> None:
        raise _Reached(options["inputs_embeds"])

    try:
        with decoder_of(tower.model)[1].register_forward_pre_hook(stop, with_kwargs=True):
            tower.model(**inputs, use_cache=False)
    except _Reached as reached:
        return reached.args[0]
    raise ValueError("its forward pass does not call its language model")


class _TowerTracer(Tracer):
    """A tower reads the values of its inputs, so those are real. Whatever meets a weight goes to `meta`."""

    def __init__(self, weights: Sequence[Tensor]) -> None:
        super().__init__()
        self._weights, self.met_weights, self.flops = set(map(id, weights)), False, 0.0

    def run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.met_weights |= not self._weights.isdisjoint(map(id, args))
        if op is copy_to and (args[0].is_meta or not (kwargs.get("dtype") or args[0].dtype).is_floating_point):
            kwargs = kwargs | {"device": args[0].device}
        elif op.overloadpacket is aten.arange and not (kwargs.get("dtype") or torch.long).is_floating_point:
            kwargs = kwargs | {"device": torch.device("cpu")}  # Masks and indices are made from these.
        if any(isinstance(arg, Tensor) and arg.is_meta for arg in args):
            args = tuple(arg.to("meta") if isinstance(arg, Tensor) else arg for arg in args)
        if op in (aten.mm.default, aten.addmm.default):
            self.flops += 2.0 * args[-2].numel() * args[-1].shape[-1]
        elif "flash_attention" in op.name():
            self.flops += 8.0 * args[0].numel() * args[1].shape[2]  # It runs at about half the rate of a matmul.
        return op(*args, **kwargs)


class _FusedAttention(TorchFunctionMode):
    """On `meta`, SDPA would form every score. Sizes that are made into a tensor keep their values."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.scaled_dot_product_attention:
            return cpu_flash_attention(*args[:3])[0]
        if func in (torch.as_tensor, torch.tensor):
            return func(*args, **(kwargs or {}) | {"device": "cpu"})
        return func(*args, **kwargs or {})
