"""A model's weights spread over processes by FSDP2. Adapters and heads are small, so every process keeps them whole."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from snugtune.ops.device import Device
from snugtune.ops.shards import is_sharded

T = TypeVar("T")


class _Root(nn.Module):
    """Objectives use the backbone and the output matrix apart, so to FSDP2 a whole pass is one module's forward."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], T]) -> T:
        return work()


class Sharding:
    """The mesh of processes over which FSDP2 spreads a model, all but its `whole` weights."""

    def __init__(self, model: nn.Module, whole: set[nn.Parameter], device: Device, shards: int) -> None:
        """With fewer `shards` than processes, each run of that many neighbouring processes holds one copy."""
        from torch.distributed.device_mesh import init_device_mesh

        self.root, self.whole, self.device = _Root(model), whole, device
        copies = device.group.size // shards
        shape, names = ((copies, shards), ("copy", "shard")) if copies > 1 else ((shards,), ("shard",))
        self.mesh = init_device_mesh(device.torch.type, shape, mesh_dim_names=names)

    def shard(self, module: nn.Module, on_host: bool = False) -> None:
        """Keep only this process's rows of the module's weights. The layers come first, and `root` last."""
        from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard

        before = [weight for weight in module.parameters() if not is_sharded(weight) and weight not in self.whole]
        # Gradients are read as soon as they reach the host, which only a copy to unpinned memory waits for.
        pinned = self.device.is_card and not any(weight.requires_grad for weight in before)
        for codes in (weight for weight in before if weight.dtype == torch.uint8):  # torch 2.11 shards only floats
            codes.data = codes.data.view(torch.bfloat16)
        fully_shard(
            module,
            mesh=self.mesh,
            reshard_after_forward=True,
            mp_policy=MixedPrecisionPolicy(reduce_dtype=torch.float32, cast_forward_inputs=False),
            offload_policy=CPUOffloadPolicy(pinned) if on_host else OffloadPolicy(),
            ignored_params=self.whole,
        )
        for weight in before:  # Others still refer to these.
            weight.data = weight.new_empty(0)


@contextmanager
def gathering(tensors: Sequence[Tensor], device: Device) -> Iterator[Callable[[Tensor], Tensor] | None]:
    """Gives the leading process a function that makes any one of `tensors` whole.

    The other processes get None, once they have sent their rows of all that the leader asked for.
    """
    group, spread = device.group, [tensor for tensor in tensors if is_sharded(tensor)]
    places = {id(tensor): place for place, tensor in enumerate(spread)}

    def gathered(place: int) -> Any:
        return spread[place].detach().to(device.torch).full_tensor()  # type: ignore[attr-defined]

    def whole(tensor: Tensor) -> Tensor:
        return gathered(group.gather(places[id(tensor)])[0]) if is_sharded(tensor) else tensor

    if not group.leads:
        while spread and (place := group.gather(-1)[0]) >= 0:
            gathered(place)
        yield None
        return
    try:
        yield whole
    finally:
        if spread:
            group.gather(-1)
