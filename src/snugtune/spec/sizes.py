"""Sizes are integers of bytes, and become text only for display."""

KiB, MiB, GiB = 2**10, 2**20, 2**30


def show_size(size: float) -> str:
    if abs(size) >= 10 * GiB:
        return f"{size / GiB:,.1f} GiB"
    if abs(size) >= GiB:
        return f"{size / GiB:.2f} GiB"
    return f"{size / MiB:.0f} MiB" if abs(size) >= MiB else f"{size / KiB:.0f} KiB"


def show_duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:,.1f} h"
