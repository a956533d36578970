"""The vision tower as a phase of its own: what encoding the largest image takes, traced with weights on `meta`."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from snugtune.model.tower import Tower
from snugtune.planner.tracer import Tracer
from snugtune.private.torch import copy_to, cpu_flash_attention
from snugtune.spec.errors import InputError, SnugtuneError, first_line

aten = torch.ops.aten
_DECODING = 12  # bytes for a pixel of a file: it is decoded, turned and handed to the processor
_PROCESSING = 4  # copies of its result that the processor holds at once


@dataclass(frozen=True)
class TowerCost:
    """Sizes are bytes. All are zero for a job without images."""

    weights: int = 0
    working: int = 0  # on the device, for the largest image
    preparing: int = 0  # in host memory, for the same
    kept: int = 0  # features in host memory
    slot_bytes: int = 0
    flops: float = 0.0  # for a typical row's images

    @classmethod
    def of(cls, tower: Tower | None) -> "TowerCost":
        if tower is None:
            return cls()
        load = tower.load
        inputs = {name: torch.as_tensor(x) for name, x in tower.processor.inputs([load.largest]).items()}
        given = sum(x.nbytes for x in inputs.values())
        inputs["pixel_values"] = inputs["pixel_values"].to(tower.dtype)
        try:
            tower.in_block = _FusedAttention
            with _TowerTracer() as tracer, torch.set_grad_enabled(tower.learns):
                with _FusedAttention():
                    features = tower.encode(inputs)
                if tower.learns:
                    trained = [w for module in tower.modules for w in module.parameters() if w.requires_grad]
                    torch.autograd.grad(features, trained, features, allow_unused=True)
        except SnugtuneError:
            raise
        except Exception as error:  # It has passed the check at load, so only `meta` can be in the way.
            raise InputError(
                f"snugtune cannot plan for this model's vision tower ({first_line(error)}).\nChoose another model."
            ) from error
        weights, preparing = sum(each.nbytes for each in tower.weights), _DECODING * load.pixels + _PROCESSING * given
        flops = tracer.flops * load.mean / load.slots * (1.3 if tower.learns else 1)  # It runs once more, beforehand.
        return cls(weights, tracer.peak + 2 * given, preparing, tower.room, tower.slot_bytes, flops)


class _TowerTracer(Tracer):
    """A tower reads the values of its inputs, so those are real. Whatever meets a weight goes to `meta`."""

    flops = 0.0

    def run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op is copy_to and not args[0].is_meta and not (kwargs.get("dtype") or args[0].dtype).is_floating_point:
            kwargs = kwargs | {"device": args[0].device}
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
