"""Reading a LoRA adapter in PEFT's format."""

import math
from pathlib import Path

from torch import Tensor

from snugtune.model.files import TensorFiles
from snugtune.model.source import ADAPTER_CONFIG, ADAPTER_WEIGHTS, read_json
from snugtune.spec.errors import InputError

PREFIX = "base_model.model."
A, B = ".lora_A.weight", ".lora_B.weight"


class Adapter:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config = read_json(folder / ADAPTER_CONFIG)
        odd = [
            key for key in ("use_dora", "alpha_pattern", "lora_bias", "trainable_token_indices") if self.config.get(key)
        ]
        if self.config.get("peft_type") != "LORA" or odd:
            raise InputError(
                f"{folder} is not a plain LoRA adapter ({', '.join(odd) or self.config.get('peft_type')}). "
                "Merge it into its model with PEFT, and start from that."
            )
        self.files = TensorFiles([folder / ADAPTER_WEIGHTS])

    def ranks(self) -> dict[str, int]:
        """The rank at each projection that it adapts."""
        names = [key.removeprefix(PREFIX).removesuffix(A) for key in self.files.shapes if key.endswith(A)]
        return {name: self.files.shapes[PREFIX + name + A][0] for name in names}

    def adapts(self, name: str) -> bool:
        return PREFIX + name + A in self.files.shapes

    def factors(self, name: str) -> tuple[Tensor, Tensor, float]:
        """A, B and the scale of their product."""
        a, b = (self.files.read(PREFIX + name + part).float() for part in (A, B))
        return a, b, self.config["lora_alpha"] / (math.sqrt(len(a)) if self.config.get("use_rslora") else len(a))

    def whole_key(self, name: str) -> str | None:
        """Its key for a weight that it replaces whole, such as a head's."""
        return PREFIX + name if PREFIX + name in self.files.shapes else None
