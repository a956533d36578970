"""The geometry of the page's charts. A curve holds a bounded number of points however long the run is."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import ceil, floor, isfinite, log10
from typing import Any

POINTS = 240
WIDTH, HEIGHT = 360, 180
LEFT, RIGHT, TOP, BOTTOM = 52, WIDTH - 20, 8, HEIGHT - 22


@dataclass
class Curve:
    """Neighbouring updates share a point: their mean, with their least and their most."""

    updates: int
    _points: dict[int, list[float]] = field(default_factory=dict)  # count, sum of steps, sum, least, most

    def add(self, step: int, value: float) -> None:
        if isfinite(value):
            point = self._points.setdefault(-(-step * POINTS // self.updates), [0, 0, 0, value, value])
            point[:] = point[0] + 1, point[1] + step, point[2] + value, min(point[3], value), max(point[4], value)

    def points(self) -> list[tuple[float, ...]]:
        return [(steps / count, total / count, *ends) for count, steps, total, *ends in self._points.values()]


def ticks(low: float, high: float, least_step: float = 0.0) -> list[float]:
    """About five round numbers that span the range."""
    if high - low <= 1e-6 * abs(high):
        low, high = low - (abs(low) / 10 or 1), high + (abs(high) / 10 or 1)
    rough = max((high - low) / 5, least_step)
    unit = 10.0 ** floor(log10(rough))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
    return [step * count for count in range(floor(low / step), ceil(high / step - 1e-9) + 1)]


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def line_chart(updates: int, curves: dict[str, Curve]) -> dict[str, Any] | None:
    found = {kind: points for kind, curve in curves.items() if (points := curve.points())}
    if not found:
        return None
    values = [value for points in found.values() for point in points for value in point[1:]]
    levels = ticks(min(values), max(values))

    def x(step: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * step / updates, 1)

    def y(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (value - levels[0]) / (levels[-1] - levels[0]), 1)

    def path(points: Sequence[tuple[float, ...]], which: int) -> str:
        return " ".join(f"{x(point[0])},{y(point[which])}" for point in points)

    def line(kind: str, points: list[tuple[float, ...]]) -> dict[str, Any]:
        dotted = len(points) == 1 or (kind.endswith(("held", "dotted")) and len(points) <= 40)
        return {
            "kind": kind,
            "path": path(points, 1),
            "band": f"{path(points, 2)} {path(points[::-1], 3)}" if updates > POINTS else "",
            "dots": [(x(p[0]), y(p[1]), f"update {p[0]:,.0f}: {number(p[1])}") for p in points] if dotted else [],
        }

    return {
        "levels": [(y(level), number(level)) for level in levels],
        "steps": [(x(step), number(step)) for step in ticks(0, updates, 1) if step <= updates],
        "lines": [line(kind, points) for kind, points in found.items()],
    }
