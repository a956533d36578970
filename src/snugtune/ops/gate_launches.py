"""How `fast.Fast` launches the kernels of an MLP's gate, alone or with the adapters around it."""

from typing import Any

import torch
from torch import Tensor

from snugtune.ops import fp8, tilings
from snugtune.ops.kernels import blocks, launch, padded
from snugtune.ops.operands import Activation, GateAdapters, GateGrads, RoundedRows


def gate(tiling: tilings.Tiling, gate_up: Tensor, kind: Activation) -> Tensor:
    out = gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2)
    grid, arguments, constants = _gate_tiles(gate_up, kind, None, tiling)
    launch("gates.gate", grid, gate_up, None, None, None, out, None, None, *arguments, **constants)
    return out


def gate_backward(tiling: tilings.Tiling, grad: Tensor, gate_up: Tensor, kind: Activation) -> Tensor:
    grid, arguments, constants = _gate_tiles(gate_up, kind, None, tiling)
    inputs, outputs = (gate_up, grad, *[None] * 5), (gate_up, None, grad, None, None)
    launch("gates.gate_backward", grid, *inputs, *outputs, *arguments, **constants)
    return grad


def lora_gate(
    tiling: tilings.Tiling, gate_up: Tensor, adapters: GateAdapters, kind: Activation, as_fp8: bool
) -> tuple[Tensor | RoundedRows, Tensor]:
    grid, arguments, constants = _gate_tiles(gate_up, kind, adapters, tiling)
    out, tile_scales = _gate_outputs(gate_up, 1, grid[0], as_fp8)
    by_row = gate_up.new_empty(grid[0], len(gate_up), len(adapters.a))
    launch("gates.gate", grid, gate_up, *adapters, out, tile_scales, by_row, *arguments, **constants)
    return _merged(out, tile_scales, by_row, 1, constants)


def lora_gate_backward(
    tiling: tilings.Tiling, grad: Tensor, d_low: Tensor, gate_up: Tensor, adapters: GateAdapters, kind: Activation,
    scales: Tensor | None,
) -> GateGrads:  # fmt: skip
    grid, arguments, constants = _gate_tiles(gate_up, kind, adapters, tiling)
    out, tile_scales = _gate_outputs(gate_up, 2, grid[0], scales is not None)
    rank, width = adapters.a.shape
    by_row = gate_up.new_empty(grid[0], len(gate_up), 3 * rank)
    by_column = gate_up.new_empty(grid[1], 3, width, rank, dtype=torch.float32)
    inputs = gate_up, grad, *adapters, d_low, scales
    launch("gates.gate_backward", grid, *inputs, out, tile_scales, None, by_row, by_column, *arguments, **constants)
    d_gate_up, rows = _merged(out, tile_scales, by_row, 2, constants)
    d_low = rows[:, : 2 * rank] if constants["UP"] else rows[:, :rank] + rows[:, rank : 2 * rank]
    return GateGrads(d_gate_up, d_low, by_column, rows[:, 2 * rank :])


def _gate_outputs(gate_up: Tensor, halves: int, tiles: int, as_fp8: bool) -> tuple[Tensor, Tensor | None]:
    """Allocate (tokens, halves * mlp_width) for a gate kernel, and for FP8 its scales, (tokens, halves * tiles).

    Outside FP8, the backward pass (`halves` is 2) writes over `gate_up`.
    """
    shape = len(gate_up), halves * gate_up.shape[1] // 2
    if as_fp8:
        out = gate_up.new_empty(shape, dtype=fp8.DTYPE)
        return out, gate_up.new_empty(len(gate_up), halves * tiles, dtype=torch.float32)
    return gate_up if halves == 2 else gate_up.new_empty(shape), None


def _gate_tiles(
    gate_up: Tensor, kind: Activation, adapters: GateAdapters | None, tile: tilings.Tiling
) -> tuple[tuple[int, int], tuple[int, int], dict[str, Any]]:
    """Return a gate kernel's grid, its arguments (tokens, rows for each program), and its constants."""
    (rows, columns, warps, stages), width, rank = tile, gate_up.shape[1] // 2, len(adapters.a) if adapters else 0
    span = tilings.span(len(gate_up), rows, blocks(width, columns)) if adapters else rows
    constants = {"KIND": kind, "WIDTH": width, "RANK": rank, "UP": adapters.b.shape[1] - rank if adapters else 0}
    sizes = {"ROWS": rows, "COLUMNS": columns, "RANKS": padded(rank, 16), "num_warps": warps, "num_stages": stages}
    return (blocks(width, columns), blocks(len(gate_up), span)), (len(gate_up), span), constants | sizes


def _merged(
    out: Tensor, tile_scales: Tensor | None, by_row: Tensor, halves: int, constants: dict[str, Any]
) -> tuple[Tensor | RoundedRows, Tensor]:
    """Merge what a gate kernel's tiles left. Returns `out`, and the sum of `by_row`, (tiles, tokens, ranks).

    With `tile_scales`, `out` is in FP8, and becomes `RoundedRows`.
    """
    if tile_scales is None:
        return out, by_row.sum(0)
    scales, sums = tile_scales.new_empty(len(out)), by_row.new_empty(by_row.shape[1:])
    tiles = 8192 // constants["COLUMNS"]
    launch(
        "quantize.merge_scales", (len(out), blocks(tile_scales.shape[1], tiles)), out, tile_scales, scales, by_row,
        sums, WIDTH=constants["WIDTH"], HALVES=halves, COLUMNS=constants["COLUMNS"], TILES=tiles, RANKS=sums.shape[1],
    )  # fmt: skip
    return (out, scales), sums
