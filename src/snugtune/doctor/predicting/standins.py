"""What CUDA, bitsandbytes and PEFT would allocate, acted out on `meta`."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from snugtune.doctor.setup import Net

# From CUDA's autocast lists, the operators that transformers' text models call.
_LOWERED = {"linear", "matmul", "__matmul__", "bmm", "mm", "addmm", "baddbmm", "einsum", "conv1d", "_grouped_mm"}
_RAISED = {"softmax", "log_softmax", "layer_norm", "cross_entropy", "nll_loss", "pow", "__pow__", "rsqrt", "exp", "sum"}
_PEFT_DEFAULT_TARGETS = ("q_proj", "v_proj", "query_key_value", "c_attn", "qkv_proj", "query", "value", "q", "v")
_HEADS = ("lm_head", "score", "classifier", "pre_classifier", "qa_outputs", "embed_out", "cls")


class FusedAttention(torch.autograd.Function):
    """A flash or memory-efficient kernel: it keeps its inputs, its output and one number a query."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        rows, heads, length, _ = query.shape
        out = query.new_empty(rows, length, heads, value.shape[-1]).transpose(1, 2)
        ctx.save_for_backward(query, key, value, mask, out, query.new_empty(rows, heads, length, dtype=torch.float32))
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, *_ = ctx.saved_tensors
        sums = torch.empty_like(query, dtype=torch.float32)
        grads = [torch.empty_like(tensor) for tensor in (query, key, value)]
        del sums
        return *grads, None


class Cuda(TorchFunctionMode):
    """Autocast, fused dropout and the choice of attention kernel, none of which `meta` has."""

    def __init__(self, net: Net, family: str, amp: str | None) -> None:
        super().__init__()
        self.net, self.family = net, family
        self.amp = getattr(torch, amp) if amp else None
        self.casts: dict[int, Tensor] = {}

    def __exit__(self, *error: Any) -> None:
        self.casts.clear()
        super().__exit__(*error)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if func is F.dropout and kwargs.get("training") and kwargs.get("p"):
            return torch.native_dropout(args[0], kwargs["p"], True)[0]
        if func is F.scaled_dot_product_attention:
            return self._attend(*map(self._lower, args), **kwargs)
        if self.amp and name in _LOWERED:
            args, kwargs = list(map(self._lower, args)), {key: self._lower(value) for key, value in kwargs.items()}
        elif self.amp and name in _RAISED and not kwargs.get("dtype"):
            args = [value.float() if _is_float(value) else value for value in args]
        return func(*args, **kwargs)

    def _lower(self, value: Any) -> Any:
        if not self.amp or not _is_float(value):
            return value
        if not (value.is_leaf and value.requires_grad):
            return value.to(self.amp)
        if id(value) not in self.casts:  # autocast keeps its copy of each trained weight until it ends
            self.casts[id(value)] = value.to(self.amp)
        return self.casts[id(value)]

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, *_: Any, **options: Any) -> Any:
        flash = self.net.attention == "flash"
        groups = query.shape[1] // key.shape[1]
        if groups > 1 and not flash and self.net.transformers < (4, 54) and self.family != "falcon":
            key, value, groups = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1), 1
        # No fused kernel takes shared keys in fp32, nor the single key head that Falcon's own attention passed.
        old_falcon = self.family == "falcon" and self.net.transformers < (5, 27)
        if not flash and (old_falcon or (groups > 1 and query.dtype == torch.float32)):
            mask = self._lower(attn_mask)
            causal = mask is None and options.get("is_causal", False)
            return F.scaled_dot_product_attention(query, key, value, mask, is_causal=causal, enable_gqa=groups > 1)
        mask = None if flash or attn_mask is None else attn_mask.to(query.dtype)
        return FusedAttention.apply(query, key, value, mask)


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


class Dequantised(torch.autograd.Function):
    """bitsandbytes' matmul: the whole matrix exists for a moment in each direction, and nothing is kept."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, shape: tuple[int, int]) -> Tensor:
        ctx.shape = shape
        return F.linear(x, x.new_empty(shape))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad @ grad.new_empty(ctx.shape), None


class Quantised(nn.Module):
    """Stands in for a bitsandbytes linear layer, with a weight as large as the packed values and their scales."""

    def __init__(self, shape: tuple[int, int], net: Net) -> None:
        super().__init__()
        self.shape, self.compute = shape, getattr(torch, net.compute)
        count = shape[0] * shape[1]
        scales = 4 * shape[0] if net.bits == 8 else count // 64 + count // 4096 if net.double_quant else count // 16
        packed = torch.empty(count * (net.bits or 4) // 8 + scales, dtype=torch.int8, device="meta")
        self.weight = nn.Parameter(packed, requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        return Dequantised.apply(x.to(self.compute), self.shape).to(x.dtype)


class Adapted(nn.Module):
    """PEFT's LoRA layer, with its casts and temporaries."""

    def __init__(self, base: nn.Module, shape: tuple[int, int], net: Net, amp: bool) -> None:
        super().__init__()
        self.base, self.dropout = base, nn.Dropout(net.dropout)
        self.casts = not (amp and isinstance(base, Quantised))
        like: dict[str, Any] = {"device": "meta", "dtype": getattr(torch, net.adapter_dtype)}
        self.lora_a = nn.Parameter(torch.empty(net.rank or 1, shape[1], **like))
        self.lora_b = nn.Parameter(torch.empty(shape[0], net.rank or 1, **like))

    @property
    def weight(self) -> Any:
        return self.base.weight

    def forward(self, x: Tensor) -> Tensor:
        result = self.base(x)
        x = x.to(self.lora_a.dtype) if self.casts else x
        update = F.linear(F.linear(self.dropout(x), self.lora_a), self.lora_b) * 2.0
        if isinstance(self.base, Quantised):
            update = update.to(result.dtype) if self.casts else update
            return result + update
        dtype, result = result.dtype, result + update
        del update
        return result.to(dtype)


def dress(model: Any, net: Net, amp: bool) -> None:
    """Quantise, upcast, freeze and adapt a stock model as the script would."""
    linears = {
        name: module
        for name, module in model.named_modules()
        if (isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D") and name.split(".")[0] not in _HEADS
    }
    experts = any("experts" in name for name, _ in model.named_parameters())
    if experts and net.bits and net.transformers < (5,):
        raise ValueError("transformers 4 quantised experts one by one, and the installed one has no such layers")
    if net.upcast:
        model.float()
    if not net.full:
        model.requires_grad_(False)
        for name, module in list(model.named_modules()):
            leaf = name.rpartition(".")[2]
            if leaf in net.saved or (name in _HEADS and (net.frozen or not net.writes_text)):
                _train_a_copy(module, not (net.frozen or net.thawed), torch.float32 if net.saved_fp32 and amp else None)
    targets = net.targets or _PEFT_DEFAULT_TARGETS
    chosen = [name for name in linears if f".{name}".endswith(tuple(f".{target}" for target in targets))]
    for name, module in linears.items():
        out, into = module.weight.shape if isinstance(module, nn.Linear) else module.weight.shape[::-1]
        # transformers 5 passes over subclasses of Linear, such as Falcon's.
        if net.bits and not (
            net.transformers >= (5,) and type(module) is not nn.Linear and hasattr(module, "in_features")
        ):
            module = Quantised((out, into), net)
        if net.rank and (name in chosen or not chosen):  # "all-linear" and patterns match no name
            module = Adapted(module, (out, into), net, amp)
        model.set_submodule(name, module)


def _train_a_copy(module: nn.Module, keep_original: bool, dtype: torch.dtype | None) -> None:
    for part in module.modules():
        for name, weight in list(part.named_parameters(recurse=False)):
            setattr(part, name, nn.Parameter(torch.empty_like(weight, dtype=dtype)))
            if keep_original:
                part.register_parameter(f"original_{name}", weight)
