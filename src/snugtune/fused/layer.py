"""Llama's kind of layer, run as a few fused steps over the stock layer's own weights."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from snugtune import families
from snugtune.families.llama import LlamaParts, norm_numbers
from snugtune.fused.linear import FusedLinear, JoinedAdapter, Product
from snugtune.fused.steps import AfterAttention, BeforeAttention, Mlp, Normed
from snugtune.ops.attention import Attention
from snugtune.ops.plain import Norm, Plain, Rotation

Adapters = dict[FusedLinear, JoinedAdapter]


@dataclass(frozen=True)
class Call:
    """What one call of a layer needs beside its input."""

    ops: Plain
    attention: Attention
    angles: tuple[Tensor, Tensor]
    seed: int  # of dropout's masks
    keys: Tensor | None  # on a card, what else they follow from: one for each token
    tile: int
    adapters: Adapters | None  # joined adapters that last from call to call, while the weights stand still


class FusedLayer:
    def __init__(self, parts: LlamaParts) -> None:
        self.attention, self.kind = parts.attention, parts.activation
        self.siblings = [FusedLinear(modules) for modules in parts.linears]
        self.norms, self.head_norms = parts.norms, parts.head_norms
        config = self.attention.config
        self.heads, self.keys, self.cap = (
            config.num_attention_heads,
            config.num_key_value_heads,
            families.attention_cap(config),
        )

    def serves(self) -> bool:
        return all(each.can_join() for each in self.siblings)

    def blocks(self) -> list[list[nn.Parameter]]:
        """The weights that should lie end to end."""
        return [each.tensors(part) for each in self.siblings for part in each.parts]

    def joined_size(self) -> int:
        """The elements of its joined adapters."""
        return sum(len(each.modules) * (each.rank + each.earlier_rank) * sum(each.shape) for each in self.siblings)

    def __call__(self, hidden: Tensor, call: Call, replayed: bool = False) -> Tensor:
        """If `replayed`, the result is good only for running the backward pass from."""
        ops, shape, hidden = call.ops, hidden.shape, hidden.flatten(0, -2).contiguous()
        qkv, out, first, second = (self._product(number, hidden, call) for number in range(4))
        before, after, before_mlp, after_mlp = (module and norm_of(module) for module in self.norms)
        cos, sin = (angles.flatten(0, -2).contiguous() for angles in call.angles)
        head_norms = (norm_of(self.head_norms[0]), norm_of(self.head_norms[1])) if self.head_norms else None
        hidden, *heads = BeforeAttention(ops, before, qkv, Rotation(cos, sin, self.heads, self.keys, head_norms))(
            hidden
        )
        q, k, v = (x.transpose(0, 1)[None] for x in heads)
        mixed = call.attention(q, k, v, self.attention.scaling, self.cap, 0.0).reshape(len(hidden), -1)
        del heads, q, k, v
        hidden = AfterAttention(ops, out, after)(hidden, mixed.contiguous())
        del mixed
        hidden = Mlp(ops, before_mlp, first, self.kind, second, after_mlp, call.tile, replayed)(hidden)
        return torch.ops.aten._unsafe_view(hidden, shape)  # FSDP2 warns of any output that autograd knows as a view

    def _product(self, number: int, like: Tensor, call: Call) -> Product:
        siblings, held = self.siblings[number], {} if call.adapters is None else call.adapters
        if (siblings.adapted or siblings.earlier) and siblings not in held:
            held[siblings] = JoinedAdapter(siblings, like)
        return Product(siblings, held.get(siblings), call.ops, like.dtype, call.seed + 4 * number, call.keys)


def norm_of(module: Any) -> Norm:
    return Norm(module.weight, *norm_numbers(module))


def normed(module: nn.Module, ops: Plain, hidden: Tensor) -> Tensor:
    """For the norm that follows the last layer."""
    return Normed(ops, norm_of(module))(hidden.flatten(0, -2).contiguous()).view(hidden.shape)
