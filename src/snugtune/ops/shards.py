"""Tensors whose rows FSDP2 has spread over processes. Any other tensor is its own only shard."""

from torch import Tensor

from snugtune.private.torch import local_shard_of


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")  # Importing DTensor itself would slow every start.


def local(tensor: Tensor) -> Tensor:
    """Return this process's rows, (its rows, ...), with no gradient."""
    return (local_shard_of(tensor) if is_sharded(tensor) else tensor).detach()


def offset(tensor: Tensor) -> int:
    """Count the elements that come before this process's rows."""
    if not is_sharded(tensor):
        return 0
    mesh, rows = tensor.device_mesh, len(tensor)  # type: ignore[attr-defined]
    return min(rows, mesh.get_local_rank(mesh.ndim - 1) * -(-rows // mesh.shape[-1])) * (tensor.numel() // rows)
