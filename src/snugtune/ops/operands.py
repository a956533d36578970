"""What the operations of `plain.Plain` and `fast.Fast` take and return, beside single tensors."""

from typing import Literal, NamedTuple

from torch import Tensor

Activation = Literal["silu", "gelu", "gelu_tanh"]
RoundedRows = tuple[Tensor, Tensor]  # FP8 or INT8 values (tokens, width), and float32 scales (tokens,)


class Norm(NamedTuple):
    """An RMS norm: x / rms(x) * (weight + offset), with a weight of (width,)."""

    weight: Tensor
    eps: float
    offset: float


class Rotation(NamedTuple):
    """What rotary embeddings (RoPE) need: each token's angles, the numbers of heads, and any QK-norm."""

    cos: Tensor  # (tokens, head_dim), like `sin`
    sin: Tensor
    heads: int
    kv_heads: int
    norms: tuple[Norm, Norm] | None  # QK-norm, applied to each head of the queries and of the keys


class PerHead(NamedTuple):
    """What is done to each head alone: a norm, and then RoPE or a gate. Any of them may be None."""

    norm: Norm | None = None
    angles: tuple[Tensor, Tensor] | None = None  # cos and sin, (tokens, turned), for a head's first `turned` elements
    gate: Tensor | None = None  # (tokens, heads, head_dim), whose sigmoid multiplies the result
    swish: bool = False  # The gate's SiLU does so instead.


class Dropout(NamedTuple):
    """LoRA dropout whose masks follow from a seed, so that they are never stored. What survives is not rescaled.

    A fused linear has one of the `masks` for each of its projections, which share its ranks equally.
    """

    rate: float
    seed: int
    masks: int
    keys: Tensor | None = None  # (tokens,) hashes that the masks follow from on a card; see `masks.token_keys`

    def of_tile(self, start: int) -> "Dropout":
        """Return the dropout for the tokens from `start` on."""
        return (
            self._replace(seed=self.seed + 16 * start) if self.keys is None else self._replace(keys=self.keys[start:])
        )


class Factors(NamedTuple):
    """The two matrices of a LoRA adapter, or their gradients."""

    a: Tensor  # (rank, in)
    b: Tensor  # (out, rank)


class LoraTerm(NamedTuple):
    """What an adapted linear adds to the product of its base weight: low @ up, and any residual or bias."""

    low: Tensor  # (tokens, ranks)
    up: Tensor  # (ranks, width)
    add: Tensor | None  # (tokens, width) or (width,)


class GateAdapters(NamedTuple):
    """The LoRA tensors on both sides of an MLP's gate: `low` and `b` of `gate_up_proj`, and `a` of `down_proj`."""

    low: Tensor  # (tokens, ranks), where ranks is 2 * rank if gate and up each have an adapter, and otherwise rank
    b: Tensor  # (2 * mlp_width, ranks)
    a: Tensor  # (rank, mlp_width)


class GradSums(NamedTuple):
    """The float32 sums to which a fused linear's adapters add their gradients, and the scale in its joined `a`."""

    modules: tuple[Factors, ...]
    scale: float


class GateGrads(NamedTuple):
    """What `lora_gate_backward` returns: the gradients of `gate_up` and of the three `GateAdapters`."""

    d_gate_up: Tensor | RoundedRows  # (tokens, 2 * mlp_width)
    d_low: Tensor  # (tokens, ranks)
    by_column: Tensor  # (spans, 3, mlp_width, rank): partial sums for the B of gate, the B of up and down's A.T
    down_low: Tensor  # (tokens, rank): `down_proj`'s `low`, recomputed. It is not a gradient.


class ExpertGate(NamedTuple):
    """What comes between the two matmuls of a mixture's experts. An `Activation` stands for act(gate) * up.

    "clamped" is gpt-oss's: gate * sigmoid(alpha * gate) * (up + 1), with both within `limit`, from alternate columns.
    """

    kind: Activation | Literal["clamped"]
    alpha: float = 1.0
    limit: float = 0.0


class LinearWeight(NamedTuple):
    """A linear layer's weight of `shape` (out, in), dense or quantized.

    If `kind` names a quantization, `values` holds the flat bytes and `scales` their float32 scales. Otherwise `values`
    is the weight itself, and `scales` is not read.
    """

    values: Tensor
    scales: Tensor
    shape: tuple[int, int]
    kind: str | None


class LogitTransform(NamedTuple):
    """What follows the output matrix: logits = cap * tanh(scale * raw_logits / cap) / temperature."""

    scale: float = 1.0
    cap: float | None = None
    temperature: float = 1.0

    def logits(self, raw_logits: Tensor) -> Tensor:
        """Return float32 logits of the same shape. Float32 `raw_logits` are overwritten."""
        logits, (scale, cap, temperature) = raw_logits.float(), self
        if cap:
            return logits.mul_(scale / cap).tanh_().mul_(cap / temperature)
        return logits if scale == temperature else logits.mul_(scale / temperature)
