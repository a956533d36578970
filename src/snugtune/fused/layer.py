"""A Llama-like decoder layer, run as three fused steps over the stock layer's own weights."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from snugtune.families.config import attention_cap
from snugtune.families.llama import LlamaParts, norm_numbers
from snugtune.fused.linear import FusedAdapter, FusedLinear, LinearCall
from snugtune.fused.steps import AfterAttention, BeforeAttention, Mlp, Normed
from snugtune.ops.attention import Attention
from snugtune.ops.plain import Norm, Plain, Rotation
from snugtune.private.torch import unsafe_view

Adapters = dict[FusedLinear, FusedAdapter]


@dataclass(frozen=True)
class Call:
    """What one call of a layer needs beside its input."""

    ops: Plain
    attention: Attention
    angles: tuple[Tensor, Tensor]
    seed: int  # of dropout's masks
    keys: Tensor | None  # (tokens,); on a card, each token's mask also depends on its key
    tile: int
    adapters: Adapters | None  # joined adapters that last from call to call, while the weights stand still


class FusedLayer:
    """Runs a stock decoder layer's weights through the fused steps. It owns no weights itself.

    q, k, v = rope(qkv_proj(attn_norm(hidden)))               BeforeAttention
    hidden += o_proj(attention(q, k, v))                      AfterAttention
    hidden += down_proj(act(gate) * up)                       Mlp, with gate, up = gate_up_proj(mlp_norm(hidden))
    """

    def __init__(self, parts: LlamaParts) -> None:
        self.attention, self.activation = parts.attention, parts.activation
        self.linears = [FusedLinear(modules) for modules in parts.linears]
        self.qkv_proj, self.o_proj, self.gate_up_proj, self.down_proj = self.linears
        self.norms, self.qk_norms = parts.norms, parts.qk_norms
        config = self.attention.config
        self.heads, self.kv_heads = config.num_attention_heads, config.num_key_value_heads
        self.softcap = attention_cap(config)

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
        ops, shape, hidden = call.ops, hidden.shape, hidden.flatten(0, -2).contiguous()
        qkv_proj, o_proj = self._bind(self.qkv_proj, hidden, call), self._bind(self.o_proj, hidden, call)
        gate_up_proj, down_proj = self._bind(self.gate_up_proj, hidden, call), self._bind(self.down_proj, hidden, call)
        attn_norm, post_attn_norm, mlp_norm, post_mlp_norm = (module and norm_of(module) for module in self.norms)
        cos, sin = (angles.flatten(0, -2).contiguous() for angles in call.angles)
        qk_norms = (norm_of(self.qk_norms[0]), norm_of(self.qk_norms[1])) if self.qk_norms else None
        rotation = Rotation(cos, sin, self.heads, self.kv_heads, qk_norms)

        hidden, *qkv = BeforeAttention(ops, attn_norm, qkv_proj, rotation)(hidden)
        q, k, v = (x.transpose(0, 1)[None] for x in qkv)  # Each is (1, heads, tokens, head_dim).
        attn_out = call.attention(q, k, v, self.attention.scaling, self.softcap, 0.0).reshape(len(hidden), -1)
        del qkv, q, k, v
        hidden = AfterAttention(ops, o_proj, post_attn_norm)(hidden, attn_out.contiguous())
        del attn_out
        mlp = Mlp(ops, mlp_norm, gate_up_proj, self.activation, down_proj, post_mlp_norm, call.tile, replayed)
        hidden = mlp(hidden)
        return unsafe_view(hidden, shape)  # FSDP2 warns of any output that autograd knows as a view

    def _bind(self, linear: FusedLinear, like: Tensor, call: Call) -> LinearCall:
        """Pair a fused linear with its adapters for this call, in the dtype of `like`."""
        held = {} if call.adapters is None else call.adapters
        seed = call.seed + 4 * self.linears.index(linear)  # Each of its projections draws a mask from the next seed.
        if (linear.adapted or linear.earlier) and linear not in held:
            held[linear] = FusedAdapter(linear, call.ops, like.dtype)
        return LinearCall(linear, held.get(linear), call.ops, like.dtype, seed, call.keys)


def norm_of(module: Any) -> Norm:
    """Describe a stock RMS norm module in the form that the operations take."""
    return Norm(module.weight, *norm_numbers(module))


def normed(module: nn.Module, ops: Plain, hidden: Tensor) -> Tensor:
    """Apply the RMS norm that follows the last layer. hidden: (..., width). Returns the same shape."""
    return Normed(ops, norm_of(module))(hidden.flatten(0, -2).contiguous()).view(hidden.shape)
