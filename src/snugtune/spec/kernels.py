"""Which kernel serves each fast operation, and the record of those that had to be given up."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

PLAIN = "plain"


@dataclass(frozen=True)
class Kernels:
    """The candidate that serves each operation. PLAIN is its twin in plain PyTorch.

    They are judged in this order, since a later operation's twin may call an earlier operation.
    """

    fp8_matmul: str = PLAIN
    fp8_codes: str = PLAIN
    int8_codes: str = PLAIN
    int8_sums: str = PLAIN
    dropout: str = PLAIN
    lora_up: str = PLAIN
    int8_matmul: str = PLAIN
    unpack: str = PLAIN
    norm: str = PLAIN
    rotary: str = PLAIN
    per_head: str = PLAIN
    gate: str = PLAIN
    adapters: str = PLAIN
    lora_down: str = PLAIN
    lora_gate: str = PLAIN
    lora_grads: str = PLAIN
    experts: str = PLAIN
    expert_gate: str = PLAIN
    few_rows: str = PLAIN  # PLAIN unpacks quantized weights first, however few the rows
    logprobs: str = PLAIN
    adamw: str = PLAIN
    attention: str = PLAIN
    row_attention: str = PLAIN  # PLAIN leaves such packs to `attention`
    even_attention: str = PLAIN  # and this one leaves them to `row_attention`
    decode_attention: str = PLAIN
    convolution: str = PLAIN
    delta_rule: str = PLAIN
    delta_step: str = PLAIN
    graphs: str = PLAIN
    decode_graphs: str = PLAIN

    def __getitem__(self, operation: str) -> str:
        return getattr(self, operation)

    def using(self, operation: str, candidate: str) -> "Kernels":
        return replace(self, **{operation: candidate})

    def fast(self) -> list[str]:
        """The operations that are not left to their twins."""
        return [operation for operation in OPERATIONS if self[operation] != PLAIN]


OPERATIONS = tuple(field.name for field in fields(Kernels))
ALL_PLAIN = Kernels()
# The last two are not kernels, and are checked on the model itself.
IN_WORDS = {
    "fp8_matmul": "FP8 matmuls",
    "fp8_codes": "rounding to FP8",
    "int8_codes": "rounding to INT8",
    "int8_sums": "scaling the sums of INT8 matmuls",
    "int8_matmul": "INT8 matmuls",
    "unpack": "unpacking quantised weights",
    "norm": "RMS norms",
    "rotary": "rotary embeddings",
    "per_head": "the heads' norms and gates",
    "gate": "the MLP's gate",
    "dropout": "dropout masks",
    "adapters": "joining adapters and summing their gradients",
    "lora_down": "LoRA's first matmul with dropout",
    "lora_up": "LoRA's second matmul",
    "lora_gate": "the MLP's gate with its adapters",
    "lora_grads": "the adapters' gradients",
    "experts": "the experts' grouped matmuls",
    "expert_gate": "the experts' gate",
    "few_rows": "multiplying a few rows by quantised weights",
    "logprobs": "log-probabilities",
    "adamw": "AdamW",
    "attention": "attention",
    "row_attention": "attention over ragged rows",
    "even_attention": "attention over rows of one length",
    "decode_attention": "attention while sampling",
    "convolution": "short convolutions",
    "delta_rule": "the gated delta rule",
    "delta_step": "the gated delta rule while sampling",
    "graphs": "CUDA graphs of training passes",
    "decode_graphs": "CUDA graphs while sampling",
    "compile": "compiled layers",
    "layer": "the model's layers",
}


@dataclass(frozen=True)
class Fallback:
    """A fast path that did not hold. `summary.json` lists these."""

    operation: str
    candidate: str
    reason: str
    instead: str = PLAIN


def in_words(fallbacks: Sequence[Fallback]) -> str:
    """A line for each cause, and then what to do."""
    causes: dict[tuple[str, str], dict[str, None]] = {}
    for each in fallbacks:
        causes.setdefault((each.reason, each.instead), {})[f"{IN_WORDS[each.operation]} ({each.candidate})"] = None
    lines = [
        f"Not using the fast path for {', '.join(what)}: {reason}. "
        f"{'Plain PyTorch' if instead == PLAIN else f'The kernel {instead}'} takes its place."
        for (reason, instead), what in causes.items()
    ]
    advice = (
        "The results stay right, but the work may be slower. `snugtune check` tries every fast path again, and prints "
        "a report to send with a bug report."
    )
    return "\n".join([*lines, advice])


class KernelFailed(Exception):
    """An error in one operation's kernel, which its twin would not have."""

    def __init__(self, operation: str, reason: str) -> None:
        super().__init__(f"{operation}: {reason}")
        self.operation, self.reason = operation, reason
