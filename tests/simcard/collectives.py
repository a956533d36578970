"""Several cards. Each process calls its own card cuda:0, and gloo carries what NCCL would, on host views."""

from functools import wraps

import torch.distributed as dist
from torch import Tensor

from simcard.copies import host_view, touch

_COLLECTIVES = (
    "allreduce", "broadcast", "reduce", "allgather", "gather", "scatter", "reduce_scatter", "alltoall_base",
    "_allgather_base", "_reduce_scatter_base", "all_gather_single", "reduce_scatter_single", "send", "recv",
)  # fmt: skip


def _to_host(value, on_card: list):
    """It is not nested in `run`, where calling itself would make a cycle that keeps the card's tensors alive."""
    if isinstance(value, list):
        return [_to_host(each, on_card) for each in value]
    if isinstance(value, Tensor) and value.is_cuda:
        on_card.append(value)
        return host_view(value.detach())
    return value


def _through_host(collective):
    def run(group, *args, **kwargs):
        on_card = []
        work = collective(group, *(_to_host(each, on_card) for each in args), **kwargs)
        if on_card:
            touch(on_card, [])
            if work is not None:  # The views do not keep the card's memory, so the work must end here.
                work.wait()
        return work

    return run


def install() -> None:
    for name in _COLLECTIVES:
        if hasattr(dist.ProcessGroup, name):
            setattr(dist.ProcessGroup, name, _through_host(getattr(dist.ProcessGroup, name)))
    init = dist.init_process_group

    @wraps(init)
    def init_with_gloo(backend=None, *args, device_id=None, **kwargs):
        return init("gloo" if backend is None or "nccl" in backend else backend, *args, **kwargs)

    dist.init_process_group = init_with_gloo
