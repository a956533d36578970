"""The cards that can be simulated, as their drivers describe them."""

import re
from dataclasses import dataclass, replace

KiB, MiB, GiB = 2**10, 2**20, 2**30


@dataclass(frozen=True)
class Card:
    """It serves as the result of `torch.cuda.get_device_properties`, so most fields have torch's names."""

    name: str
    total_memory: int
    major: int
    minor: int
    multi_processor_count: int
    shared_memory_per_block_optin: int
    memory_clock_rate: int  # in kHz
    memory_bus_width: int  # in bits
    context: int  # A process holds this many bytes before its first tensor.
    gcnArchName: str  # NVIDIA's cards repeat their name here.
    hip: str | None = None
    warp_size: int = 32
    count: int = 1  # The machine has this many of them.

    @property
    def capability(self) -> tuple[int, int]:
        return self.major, self.minor


def _card(name, gib, capability, processors, shared_kib, mhz, bits, context_mib):
    sizes = shared_kib * KiB, mhz * 1000, bits, context_mib * MiB
    return Card(name, int(gib * GiB), *capability, processors, *sizes, gcnArchName=name)


CARDS = {
    "v100": _card("Tesla V100-SXM2-16GB", 15.77, (7, 0), 80, 96, 877, 4096, 310),
    "t4": _card("Tesla T4", 14.56, (7, 5), 40, 64, 5001, 256, 200),
    "a100": _card("NVIDIA A100-SXM4-40GB", 39.39, (8, 0), 108, 163, 1215, 5120, 420),
    "rtx3090": _card("NVIDIA GeForce RTX 3090", 23.56, (8, 6), 82, 99, 9751, 384, 300),
    "rtx4090": _card("NVIDIA GeForce RTX 4090", 23.52, (8, 9), 128, 99, 10501, 384, 390),
    "h100": _card("NVIDIA H100 80GB HBM3", 79.18, (9, 0), 132, 227, 2619, 5120, 520),
    "rtx5090": _card("NVIDIA GeForce RTX 5090", 31.36, (12, 0), 170, 99, 14001, 512, 500),
    "mi300x": replace(
        _card("AMD Instinct MI300X", 191.98, (9, 4), 304, 64, 1300, 8192, 600),
        gcnArchName="gfx942:sramecc+:xnack-",
        hip="7.0.0",
        warp_size=64,
    ),
    "unknown": _card("NVIDIA Z900", 47.5, (13, 0), 160, 227, 3000, 4096, 560),
}


def card_named(name: str, memory: int | None = None) -> Card:
    """A name such as "h100x2" means two of them."""
    kind, count = re.fullmatch(r"(.*?)(?:x([1-8]))?", name, re.DOTALL).groups()
    if kind not in CARDS:
        raise ValueError(
            f'There is no simulated card named "{name}".\nChoose from {", ".join(CARDS)}; or h100x2 for two of a kind.'
        )
    return replace(CARDS[kind], total_memory=memory or CARDS[kind].total_memory, count=int(count or 1))
