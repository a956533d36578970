"""Joining the group of processes that torchrun, or snugtune's own launcher, has started."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist

from snugtune.ops.group import Group

# One process may wait this long for another that is downloading, compiling or saving. A death is noticed at once.
PATIENCE = timedelta(hours=2)


def joined(rendezvous: str | None = None) -> Group:
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    if not dist.is_initialized():
        backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
        dist.init_process_group(backend, rendezvous, PATIENCE, size, rank)
    buffers = 0
    if torch.cuda.is_available():  # NCCL allocates on first use: make that now, while there is room, and count it
        one, free = torch.ones(1, device="cuda"), torch.cuda.mem_get_info()[0]
        dist.all_reduce(one)
        torch.cuda.synchronize()
        buffers = max(0, free - torch.cuda.mem_get_info()[0])
    return Group(rank, size, int(os.environ.get("LOCAL_WORLD_SIZE", size)), joined=True, buffers=buffers)
