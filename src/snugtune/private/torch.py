"""torch's private names. Most are looked up at each call, so that a release without one loses only that path."""
# ruff: noqa: F401

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

COMPILER_MODULES = ("torch._dynamo", "torch._inductor")

# Traces on `meta` call these operators by name, or watch for them.
cudnn_attention = torch.ops.aten._scaled_dot_product_cudnn_attention
copy_to = torch.ops.aten._to_copy.default  # `Tensor.to` and `Tensor.cpu` dispatch to this.
cpu_flash_attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
cpu_flash_attention_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
grouped_mm = torch.ops.aten._grouped_mm.default
read_scalar = torch.ops.aten._local_scalar_dense.default  # `Tensor.item` dispatches to this.
softmax_backward = torch.ops.aten._softmax_backward_data.default
unsafe_view = torch.ops.aten._unsafe_view.default  # Autograd does not know its result as a view.

schema_of = attrgetter("_schema")  # An operator's schema has its `name`, and says whether it `is_mutable`.
parameters_of = attrgetter("_parameters")  # This dict is much faster to read than a module's attributes.
local_shard_of = attrgetter("_local_tensor")  # This is a DTensor's shard itself, outside autograd.


def scaled_mm(a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor, **options: Any) -> Tensor:
    """An FP8 matmul. a: (m, k), row-major. b: (k, n), column-major. a_scales: (m, 1). b_scales: (1, n)."""
    return torch._scaled_mm(a, b, a_scales, b_scales, **options)


def onednn_linear(x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight.T through oneDNN, on a CPU. x: (m, k). weight: (n, k), row-major or column-major."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")


def fused_adamw(*tensors: Sequence[Tensor], **options: Any) -> None:
    """Step in place, given lists of weights, grads, first and second moments, AMSGrad's maxima and step counts."""
    torch._fused_adamw_(*tensors, **options)  # type: ignore[call-overload]


def foreach_zero(tensors: list[Tensor]) -> None:
    torch._foreach_zero_(tensors)


def foreach_norm(tensors: list[Tensor]) -> Sequence[Tensor]:
    return torch._foreach_norm(tensors)


def mark_dynamic(tensor: Tensor, axis: int) -> None:
    """Tell the compiler that this axis varies in length, so that it does not compile again for each."""
    torch._dynamo.maybe_mark_dynamic(tensor, axis)


def with_recompile_limit(compiled: Callable[..., Any], limit: int) -> Callable[..., Any]:
    """Make `compiled` raise after `limit` graphs, where it would otherwise go on uncompiled."""
    return torch._dynamo.config.patch(recompile_limit=limit, fail_on_recompile_limit_hit=True)(compiled)


def cpu_has_bfloat16() -> bool:
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


def allocator_settings() -> str:
    """Return the card allocator's settings. torch 2.11 cannot be asked, and gives an empty string."""
    return getattr(torch._C, "_accelerator_getAllocatorSettings", str)()


def set_allocator_settings(settings: str) -> None:
    torch._C._accelerator_setAllocatorSettings(settings)
