"""torch's attention kernels: which one a card chooses, what each refuses, and their results in plain arithmetic."""

import itertools

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from simcard import plants, state
from simcard.matmuls import HALVES, refuse_unless

aten = torch.ops.aten
_library = torch.library.Library("aten", "IMPL")
_KERNELS = {
    int(SDPBackend.FLASH_ATTENTION): "flash",
    int(SDPBackend.EFFICIENT_ATTENTION): "efficient",
    int(SDPBackend.MATH): "math",
    int(SDPBackend.CUDNN_ATTENTION): "cudnn",
}
_DEFAULT_ORDER = torch._C._get_sdp_priority_order()


def _choose(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, is_causal: bool) -> str:
    """Follows torch's sdp_utils.cpp."""
    card, enabled = state.card, torch.backends.cuda
    ampere, half, size = card.capability >= (8, 0), q.dtype in HALVES, q.shape[-1]
    dense = q.ndim == 4 and all(x.stride(-1) == 1 for x in (q, k, v))
    has_cudnn = ampere and not card.hip and size % 8 == 0 and size <= (256 if card.major == 9 else 128)
    fits_flash = ampere and mask is None and size <= 256 and not (is_causal and q.shape[-2] != k.shape[-2])
    fits_efficient = (ampere or q.dtype != torch.bfloat16) and size % (8 if half else 4) == 0
    usable = {
        "cudnn": enabled.cudnn_sdp_enabled() and dense and half and has_cudnn and k.shape[-2] > 1,
        "flash": enabled.flash_sdp_enabled() and dense and half and fits_flash and size == v.shape[-1],
        "efficient": enabled.mem_efficient_sdp_enabled() and dense and fits_efficient and q.shape[1] == k.shape[1],
        "math": enabled.math_sdp_enabled(),
    }
    order = torch._C._get_sdp_priority_order()
    if order == _DEFAULT_ORDER and card.major in (9, 10):
        order = [int(SDPBackend.CUDNN_ATTENTION), *order]
    for kernel in map(_KERNELS.get, order):
        if usable.get(kernel):
            return kernel
    raise RuntimeError("No available kernel. Aborting execution.")


class _Spoiled(torch.autograd.Function):
    """Applies a planted fault to attention's result (output 0), or to the gradient of one of its inputs."""

    @staticmethod
    def forward(ctx, tensor, plant, output):
        ctx.plant, ctx.output = plant, output
        return (tensor if output else plant.spoiled(tensor, 0, token_axis=2)).clone()

    @staticmethod
    def backward(ctx, grad):
        return ctx.plant.spoiled(grad, ctx.output, token_axis=2) if ctx.output else grad, None, None


def _sdpa(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    if q.ndim == 4 and not enable_gqa and k.shape[1] not in (1, q.shape[1]):
        raise RuntimeError(f"The queries have {q.shape[1]} heads and the keys {k.shape[1]}, without enable_gqa")
    kernel, mask = _choose(q, k, v, attn_mask, is_causal), attn_mask
    state.counts[f"sdpa: {kernel}"] += 1
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=q.dtype).masked_fill_(~mask, -torch.inf)
    if kernel == "efficient" and mask is not None and any(stride % 8 for stride in mask.stride()[:-1]):
        state.counts["sdpa: mask copied to align it"] += 1
        mask = torch.nn.functional.pad(mask, (0, 8 - mask.shape[-1] % 8))[..., : mask.shape[-1]]
    plant = plants.at_launch("cudnn_attention") if kernel == "cudnn" else None
    if plant:
        q, k, v = (_Spoiled.apply(x, plant, output) for output, x in enumerate((q, k, v), 1))
    if kernel == "math" or dropout_p or v.shape[-1] != q.shape[-1]:
        options = {"scale": scale, "enable_gqa": enable_gqa}
        out = aten._scaled_dot_product_attention_math(q, k, v, mask, dropout_p, is_causal, **options)[0]
    else:  # Like a card's fused kernels, this one keeps no scores for the backward pass.
        out = aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, is_causal, attn_mask=mask, scale=scale)[0]
    return _Spoiled.apply(out, plant, 0) if plant else out


def _fused_in_float32(op, *args, **kwargs):
    def widened(value):
        return value.float() if isinstance(value, Tensor) else value

    results = op(*map(widened, args), **{name: widened(value) for name, value in kwargs.items()})
    if len(results) == 2:  # The forward pass keeps its log-sum-exp in float32.
        return results[0].to(args[0].dtype), results[1]
    return tuple(result.to(args[0].dtype) for result in results)


def _check_varlen(q, k, v, starts_q, starts_k, dropout_p, options) -> None:
    """Follows torch's flash_api.cpp."""
    unsupported = [name for name in ("seqused_k", "alibi_slopes", "block_table") if options.get(name) is not None]
    if starts_q is None or starts_k is None or dropout_p or unsupported:
        raise NotImplementedError("The simulated flash attention takes only packed rows, without dropout or a cache.")
    rules = {
        "only supports Ampere GPUs or newer": state.card.capability >= (8, 0),
        "only supports fp16 and bf16, the same for all": q.dtype in HALVES and q.dtype == k.dtype == v.dtype,
        "cu_seqlens must have dtype int32": starts_q.dtype == starts_k.dtype == torch.int32,
        "cu_seqlens must be contiguous": starts_q.is_contiguous() and starts_k.is_contiguous(),
        "tensors must be (tokens, heads, size)": q.ndim == 3 and k.shape == v.shape and q.shape[2:] == k.shape[2:],
        "the last dimension must be contiguous": all(x.stride(-1) == 1 for x in (q, k, v)),
        "the head size must be a multiple of 8, up to 256": q.shape[-1] % 8 == 0 and q.shape[-1] <= 256,
        "the number of key heads must divide that of query heads": q.shape[1] % k.shape[1] == 0,
    }
    refuse_unless("FlashAttention", rules)


def _rows(starts_q: Tensor, starts_k: Tensor, max_q: int, max_k: int):
    """Yields each row's queries and keys, as slices. During a capture the bounds are not yet written."""
    if state.capturing:
        return
    for queries, keys in zip(*(itertools.pairwise(x.tolist()) for x in (starts_q, starts_k)), strict=True):
        if queries[1] - queries[0] > max_q or keys[1] - keys[0] > max_k:
            state.report("flash attention was given a row longer than its max_q or max_k")
        if queries[1] > queries[0] and keys[1] > keys[0]:
            yield slice(*queries), slice(*keys)


def _heads_first(x: Tensor, heads: int) -> Tensor:
    return x.float().transpose(0, 1).repeat_interleave(heads // x.shape[1], 0)


def _scores(q, k, is_causal, scale=None, window_size_left=None, window_size_right=None, **_):
    """q and k: (heads, tokens, size). Returns the masked scores and the scale. The last query faces the last key."""
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    ahead = torch.arange(k.shape[1]) - torch.arange(q.shape[1])[:, None] - (k.shape[1] - q.shape[1])
    left, right = window_size_left, 0 if is_causal else window_size_right
    left, right = (torch.inf if side is None or side < 0 else side for side in (left, right))
    return (q @ k.mT * scale).masked_fill_((ahead < -left) | (ahead > right), -torch.inf), scale


def _launch_varlen(name, q, k, v, starts_q, starts_k, max_q, max_k, dropout_p, is_causal, debug, **options):
    _check_varlen(q, k, v, starts_q, starts_k, dropout_p, options)
    plant = plants.at_launch("flash_varlen")
    state.counts["flash_varlen"] += 1

    def body(op, q, k, v, starts_q, starts_k, *_, **__):
        # Tokens after the last row are never written.
        tokens, heads = q.shape[:2]
        out, lse = torch.full_like(q, torch.nan), torch.full((heads, tokens), torch.nan)
        for queries, keys in _rows(starts_q, starts_k, max_q, max_k):
            query, key, value = (_heads_first(x, heads) for x in (q[queries], k[keys], v[keys]))
            scores, _ = _scores(query, key, is_causal, **options)
            lse[:, queries] = scores.logsumexp(-1)
            weights = scores.softmax(-1).masked_fill_(scores == -torch.inf, 0)
            out[queries] = (weights.to(q.dtype).float() @ value).transpose(0, 1)
        unused = torch.zeros(2, dtype=torch.uint64), torch.zeros((), dtype=torch.uint64), q.new_empty(0)
        return plant.spoiled(out, 0) if plant else out, lse, *unused

    return body


def _launch_varlen_backward(name, grad, q, k, v, out, lse, starts_q, starts_k, *rest, **options):
    max_q, max_k, dropout_p, is_causal = rest[:4]
    _check_varlen(q, k, v, starts_q, starts_k, dropout_p, options)
    plant = plants.at_launch("flash_varlen")
    state.counts["flash_varlen backward"] += 1

    def body(op, grad, q, k, v, out, lse, starts_q, starts_k, *_, **__):
        dq, dk, dv = (torch.full_like(x, torch.nan) for x in (q, k, v))
        for queries, keys in _rows(starts_q, starts_k, max_q, max_k):
            parts = q[queries], k[keys], v[keys], out[queries], grad[queries]
            query, key, value, result, d_result = (_heads_first(x, q.shape[1]) for x in parts)
            scores, scale = _scores(query, key, is_causal, **options)
            weights = (scores - lse[:, queries, None]).exp().masked_fill_(scores == -torch.inf, 0)
            d_scores = weights * (d_result @ value.mT - (d_result * result).sum(-1, keepdim=True)) * scale
            dq[queries] = (d_scores @ key).transpose(0, 1)
            for target, by_head in ((dk, d_scores.mT @ query), (dv, weights.mT @ d_result)):
                target[keys] = by_head.unflatten(0, (k.shape[1], -1)).sum(1).transpose(0, 1)
        return tuple(plant.spoiled(x, output) if plant else x for output, x in enumerate((dq, dk, dv), 1))

    return body


BODIES = {
    "_scaled_dot_product_flash_attention_for_cpu": _fused_in_float32,
    "_scaled_dot_product_flash_attention_for_cpu_backward": _fused_in_float32,
}
LAUNCHES = {"_flash_attention_forward": _launch_varlen, "_flash_attention_backward": _launch_varlen_backward}


def install() -> None:
    for key in ("AutogradCUDA", "CUDA"):
        _library.impl("scaled_dot_product_attention", _sdpa, key)
