"""The kernels that may serve each operation on a card, in the order in which they are tried."""

import torch

from snugtune.ops import fla, tilings
from snugtune.spec.abilities import Abilities
from snugtune.spec.kernels import OPERATIONS, PLAIN, Kernels


def candidates(abilities: Abilities, dtype: torch.dtype) -> dict[str, list[str]]:
    """A library's kernel comes first, then ours in each tiling, and last the plain twin."""
    half = dtype.itemsize == 2
    elementwise, matmul = abilities.triton, abilities.triton and abilities.triton_matmul and half
    own_int8 = tilings.int8_matmul(abilities) if abilities.triton_matmul else ()
    offers = {
        "fp8_matmul": (abilities.fp8 and half, ["scaled_mm"]),
        "fp8_codes": (abilities.fp8 and half and elementwise, ["triton"]),
        "int8_codes": (elementwise, ["triton"]),
        "int8_sums": (abilities.int8 and elementwise, ["triton"]),
        # Ours comes first here, since the library's writes its sums in 32 bits for another kernel to scale.
        "int8_matmul": (abilities.int8, [*own_int8, "int_mm"]),
        "unpack": (elementwise, ["triton"]),
        "norm": (elementwise, ["triton"]),
        "rotary": (elementwise, ["triton"]),
        "per_head": (elementwise, ["triton"]),
        "gate": (elementwise, tilings.gate(abilities)),
        "dropout": (elementwise, ["triton"]),
        "adapters": (elementwise, ["triton"]),
        "lora_down": (matmul, ["triton"]),
        "lora_up": (matmul, tilings.lora_up(abilities)),
        "lora_gate": (matmul, tilings.lora_gate(abilities, 16)),
        "lora_grads": (matmul, tilings.lora_grads(abilities)),
        "experts": (matmul, tilings.experts(abilities)),
        "expert_gate": (elementwise, ["triton"]),
        "few_rows": (elementwise, tilings.few_rows(abilities, 1, 2)),
        "logprobs": (elementwise, ["triton"]),
        "adamw": (elementwise, ["triton"]),
        "attention": (matmul, tilings.attention(abilities, 128)),
        "row_attention": (abilities.flash_attention and half, ["varlen_attn"]),
        "even_attention": (abilities.cudnn_attention and half, ["cudnn"]),
        "decode_attention": (elementwise, tilings.decode_attention(abilities, 128, 2)),
        "convolution": (elementwise, ["triton"]),
        # The library's kernel comes last here, since it tunes itself on first use and no CUDA graph can hold it.
        "delta_rule": (matmul, [*tilings.delta_rule(abilities), *[fla.NAME] * fla.is_offered(abilities)]),
        "delta_step": (elementwise, ["triton"]),
        "graphs": (abilities.card, ["graph"]),
        "decode_graphs": (abilities.card, ["graph"]),
    }
    return {name: [*(offers[name][1] if offers[name][0] else ()), PLAIN] for name in OPERATIONS}


def first_choices(abilities: Abilities, dtype: torch.dtype) -> Kernels:
    """What a plan expects of a card that has not been tried."""
    return Kernels(**{operation: names[0] for operation, names in candidates(abilities, dtype).items()})
