"""What a checkpoint's config says of the quantised form that its weights are stored in."""

import re
from dataclasses import dataclass
from math import gcd
from typing import Any

from snugtune.ops.quantized import MXFP4, block_fp8
from snugtune.spec.errors import InputError

_WRAPPERS = re.compile(r"^((model|language_model)\.)+")  # Publishers and versions differ in these parts of a name.
BLOCK_FP8 = "block-scaled fp8"


@dataclass(frozen=True)
class StoredQuantization:
    """A published quantised form that can be trained on as it is: bitsandbytes' 4 bits, MXFP4, or scaled FP8."""

    kind: str  # "nf4", "fp4", MXFP4 or BLOCK_FP8
    skipped: tuple[str, ...]  # the names or patterns of modules that were left in 16 bits
    has_experts: bool  # whether a mixture's experts are quantised too
    block: tuple[int, int] | None = None  # FP8's rows and columns for each scale; None is one scale for a whole weight

    @classmethod
    def of(cls, config: Any, name: str) -> "StoredQuantization | None":
        """None if the model `name` is not quantised. Any other form is refused."""
        fields = getattr(config, "quantization_config", None)
        if not (fields := fields or getattr(config.get_text_config(), "quantization_config", None)):
            return None
        method = fields.get("quant_method", "unknown")
        lists = ("llm_int8_skip_modules", "modules_to_not_convert", "ignored_layers")
        skipped = tuple(module for each in lists for module in fields.get(each) or ())
        if fields.get("load_in_4bit"):
            # bitsandbytes takes only linear layers, which experts were until transformers 5.
            linear = str(getattr(config, "transformers_version", "")).startswith("4.")
            return cls(fields.get("bnb_4bit_quant_type", "fp4"), skipped, linear)
        if method == MXFP4:
            return cls(MXFP4, skipped, True)
        if method == "fp8" and fields.get("fmt", "e4m3") == "e4m3" and getattr(config, "expert_dtype", "fp8") == "fp8":
            return cls(BLOCK_FP8, skipped, True, fp8_block_of(fields))
        raise InputError(
            f"{name} is stored in a quantised form ({method}) that cannot be trained on. Use its 16-bit version, or "
            "one in MXFP4, block-scaled FP8 or bitsandbytes' 4 bits."
        )

    def covers(self, module: str, experts: bool) -> bool:
        """Whether the config has this linear layer, or these `experts`, quantised. Only the files can be sure."""
        if not (self.has_experts if experts else self.kind != MXFP4):
            return False
        return not any(_names(pattern, module) for pattern in self.skipped)

    def kind_for(self, height: int, width: int) -> str:
        """The kind in which to hold a weight that was stored in pieces of this shape.

        FP8's blocks are cut so that each piece ends with one, which lets pieces be laid end to end.
        """
        if self.kind != BLOCK_FP8:
            return self.kind
        rows, columns = self.block or (1, width)
        return block_fp8(gcd(rows, height), columns)


def fp8_block_of(fields: dict[str, Any]) -> tuple[int, int] | None:
    """From a `quantization_config`."""
    block = fields.get("weight_block_size")
    if block and not (isinstance(block, list | tuple) and [type(n) is int and n > 0 for n in block] == [True, True]):
        raise InputError(f"The model's config has weight_block_size={block}, where two sizes are expected.")
    return (block[0], block[1]) if block else None


def _names(pattern: str, module: str) -> bool:
    """Whether a pattern, in which * stands for anything, names this module or one that it lies within."""
    parts = re.split(r"\.?\*", _WRAPPERS.sub("", pattern).replace("\\.", "."))
    return bool(re.search(rf"\.{'.*'.join(map(re.escape, parts))}\.", f".{module}."))
