"""A Llama-like decoder layer, run as four fused steps over the stock layer's own weights."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from snugtune.families.config import attention_cap
from snugtune.families.llama import LlamaParts, norm_numbers, query_scaling
from snugtune.fused.linear import FusedAdapter, FusedLinear, LinearCall
from snugtune.fused.steps import AfterAttention, Mlp, Normed, Projected, Rotated
from snugtune.ops.attention import Attention
from snugtune.ops.operands import Norm, Rotation
from snugtune.ops.plain import Plain
from snugtune.ops.recurrence import Recurrence
from snugtune.private.torch import unsafe_view

# A copy serves only the `mode` in which it was joined, so switching an adapter or its dropout cannot leave it stale.
Adapters = dict[tuple[FusedLinear, tuple[bool, bool]], FusedAdapter]


@dataclass(frozen=True)
class Call:
    """What one call of a layer needs beside its input."""

    ops: Plain
    attention: Attention
    recurrence: Recurrence | None
    options: Mapping[str, Any]  # the stock layer's other arguments
    seed: int  # of dropout's masks
    keys: Tensor | None  # (tokens,); on a card, each token's mask also depends on its key
    tile: int
    adapters: Adapters | None  # joined adapters that last from call to call, while the weights stand still
    read: Tensor | None = None  # (read tokens,) indices, if no other token's output is used

    def picked(self, x: Tensor) -> Tensor:
        """From (tokens, ...) to (read tokens, ...)."""
        return x if self.read is None else x.index_select(0, self.read)

    def spread(self, x: Tensor, tokens: int) -> Tensor:
        """From (read tokens, width) back to (tokens, width), with zeros between."""
        return x if self.read is None else x.new_zeros(tokens, x.shape[1]).index_copy_(0, self.read, x)

    def narrowed(self) -> "Call":
        """For the steps that take only the read tokens."""
        return self if self.read is None or self.keys is None else replace(self, keys=self.picked(self.keys))

    def angles(self) -> tuple[Tensor, Tensor]:
        """RoPE's cos and sin, each (tokens, turned elements of a head)."""
        cos, sin = (angles.flatten(0, -2).contiguous() for angles in self.options["position_embeddings"])
        return cos, sin


class FusedLayer:
    """Runs a stock decoder layer's weights through the fused steps. It owns no weights itself.

    q, k, v = rope(qkv_proj(attn_norm(hidden)))               Projected, and then Rotated
    hidden += o_proj(attention(q, k, v))                      AfterAttention
    hidden += down_proj(act(gate) * up)                       Mlp, with gate, up = gate_up_proj(mlp_norm(hidden))

    A mixture of experts takes the last step's place, and runs as it is.

    The last layer needs keys and values for every token, but all else only for the tokens that are read.
    """

    def __init__(self, parts: LlamaParts) -> None:
        self.attention, self.activation, self.mixture = parts.attention, parts.activation, parts.mixture
        self.linears = [FusedLinear(modules) for modules in parts.linears]
        self.qkv_proj, self.o_proj, *self.mlp = self.linears
        self._following = dict(zip(self.linears[::2], self.linears[1::2], strict=True))  # Each pair is joined at once.
        self.norms, self.qk_norms = parts.norms, parts.qk_norms

    def is_supported(self) -> bool:
        """Whether each group of its projections can be fused."""
        return all(each.can_fuse() for each in self.linears)

    def weight_groups(self) -> list[list[nn.Parameter]]:
        """Return the groups of weights that should lie end to end in memory, so that fusing them copies nothing."""
        return [each.tensors(part) for each in self.linears for part in each.parts]

    def adapter_numel(self) -> int:
        """Count the elements of this layer's `FusedAdapter`s."""
        return sum(len(each.modules) * (each.rank + each.earlier_rank) * sum(each.shape) for each in self.linears)

    def __call__(self, hidden: Tensor, call: Call, replayed: bool = False) -> Tensor:
        """hidden: (..., width). Returns the same shape.

        With `replayed`, as under activation checkpointing, the result serves only to start the backward pass from.
        """
        shape, hidden = hidden.shape, hidden.flatten(0, -2).contiguous()
        call = replace(call, adapters={}) if call.adapters is None else call
        hidden, attn_out = self._mix(hidden, call)
        tokens, attn_out, call = len(attn_out), call.picked(attn_out), call.narrowed()
        after = AfterAttention(call.ops, self._bind(self.o_proj, hidden, call), self._norm(1))
        hidden = after(hidden, attn_out.flatten(1).contiguous())
        del after, attn_out
        # FSDP2 warns of any output that autograd knows as a view.
        return unsafe_view(call.spread(self._feed_forward(hidden, call, replayed), tokens), shape)

    def _project(self, hidden: Tensor, call: Call) -> tuple[Tensor, Tensor]:
        """Return the read tokens' `hidden`, and the output of `qkv_proj`, (tokens, out). Unread queries may be zero."""
        norm, tokens = norm_of(self.norms[0]), len(hidden)
        if call.read is None or not self._queries_apart:
            hidden, qkv = Projected(call.ops, norm, self._bind(self.qkv_proj, hidden, call))(hidden)
            return call.picked(hidden), qkv
        q_proj, *kv_proj = self._queries_apart
        kv = []
        if kv_proj:  # Its dropout draws the masks that follow the queries' one.
            hidden, *kv = Projected(call.ops, norm, self._seeded(kv_proj[0], hidden, call, call.seed + 1))(hidden)
        hidden, q = Projected(call.ops, norm, self._seeded(q_proj, hidden, call.narrowed(), call.seed))(
            call.picked(hidden)
        )
        return hidden, torch.cat([call.spread(q, tokens), *kv], 1)

    @cached_property
    def _queries_apart(self) -> list[FusedLinear]:
        """`qkv_proj` as the queries' projection and then any others. Empty where the queries have none of their own."""
        first, *others = self.qkv_proj.modules
        has_own = first is getattr(self.attention, "q_proj", None)
        return [FusedLinear(modules) for modules in ([first], others) if modules and has_own]

    def _mix(self, hidden: Tensor, call: Call) -> tuple[Tensor, Tensor]:
        """Return `hidden`, (read tokens, width), and the attention's output, (tokens, heads, head_dim)."""
        (cos, sin), config = call.angles(), self.attention.config
        if 2 * cos.shape[1] == self.attention.head_dim:  # gpt-oss gives each angle once, where others repeat it.
            cos, sin = cos.repeat(1, 2), sin.repeat(1, 2)
        qk_norms = (norm_of(self.qk_norms[0]), norm_of(self.qk_norms[1])) if self.qk_norms else None
        rotation = Rotation(cos, sin, config.num_attention_heads, config.num_key_value_heads, qk_norms)
        hidden, qkv = self._project(hidden, call)
        q, k, v = Rotated(call.ops, rotation)(qkv)
        del qkv
        if scaling := query_scaling(config):
            lengths = torch.floor(call.options["position_ids"].view(-1, 1, 1) / scaling[1])
            q = q * (1 + scaling[0] * lengths.log1p()).to(q.dtype)
        return hidden, self._attend(q, k, v, call)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, call: Call) -> Tensor:
        """Each is (tokens, its heads, head_dim). Returns the shape of q."""
        q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
        cap, sinks = self._softcap, getattr(self.attention, "sinks", None)
        return call.attention(q, k, v, self.attention.scaling, cap, 0.0, sinks).squeeze(0)

    @cached_property
    def _softcap(self) -> float | None:
        return attention_cap(self.attention.config)

    def _feed_forward(self, hidden: Tensor, call: Call, replayed: bool) -> Tensor:
        """Return `hidden`, (tokens, width), plus the output of the MLP or the mixture."""
        if self.mixture:
            output = self.mixture(normed(self.norms[2], call.ops, hidden[None]))
            return hidden + (output if isinstance(output, Tensor) else output[0]).view(hidden.shape)
        gate_up_proj, down_proj = (self._bind(linear, hidden, call) for linear in self.mlp)
        norm, post_norm = norm_of(self.norms[2]), self._norm(3)
        return Mlp(call.ops, norm, gate_up_proj, self.activation, down_proj, post_norm, call.tile, replayed)(hidden)

    def _norm(self, index: int) -> Norm | None:
        return self.norms[index] and norm_of(self.norms[index])

    def _bind(self, linear: FusedLinear, like: Tensor, call: Call) -> LinearCall:
        """Pair a fused linear with its adapters for this call, in the dtype of `like`."""
        return self._seeded(linear, like, call, call.seed + 4 * self.linears.index(linear))

    def _seeded(self, linear: FusedLinear, like: Tensor, call: Call, seed: int) -> LinearCall:
        """The same, where each of its projections draws a dropout mask from the next seed."""
        held, key = call.adapters, (linear, linear.mode)
        assert held is not None
        if (linear.adapted or linear.earlier) and key not in held:
            adapter, following = FusedAdapter(linear, call.ops), self._following.get(linear)
            other = FusedAdapter(following, call.ops) if following else None
            if adapter.join(like.dtype, other) and following and other:
                held[following, following.mode] = other
            held[key] = adapter
        return LinearCall(linear, held.get(key), call.ops, like.dtype, seed, call.keys)


def norm_of(module: Any) -> Norm:
    """Describe a stock RMS norm module in the form that the operations take."""
    return Norm(module.weight, *norm_numbers(module))


def normed(module: nn.Module, ops: Plain, hidden: Tensor) -> Tensor:
    """Apply the RMS norm that follows the last layer. hidden: (..., width). Returns the same shape."""
    return Normed(ops, norm_of(module))(hidden.flatten(0, -2).contiguous()).view(hidden.shape)
