"""Copies between the card and the host.

A copy to or from pinned memory stays in flight until the host has waited for it. Until then its target on the host
holds NaN, so that reading too early shows, and a change to the host's end is a fault.
"""

import ctypes
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from simcard import native, state, streams

host_view = torch.ops.simcard.host_view.default._op
touch = torch.ops.simcard.touch.default._op
UNWRITTEN = 0xFF


@dataclass
class Flight:
    """A copy that the host has not waited for."""

    stream: int
    tick: int
    to_host: bool
    tensor: Tensor  # Holding the host's end keeps its memory, as torch's pinned allocator would.
    host: np.ndarray  # These are its bytes.
    values: np.ndarray | None  # These are the bytes that will arrive, or that must stay as they are.
    place: str

    def __post_init__(self):
        self.start = self.tensor.data_ptr()
        self.end = self.start + len(self.host)

    def awaited_by(self, waiter: int) -> bool:
        return native.awaited(waiter, self.stream) >= self.tick


_flights: list[Flight] = []


def bytes_at(address: int, size: int) -> np.ndarray:
    return np.frombuffer((ctypes.c_uint8 * size).from_address(address), np.uint8)


def _bytes_of(tensor: Tensor) -> np.ndarray:
    extent = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return bytes_at(tensor.data_ptr(), extent * tensor.element_size())


def _land() -> None:
    landed, flying = [], []
    for flight in _flights:
        (landed if flight.awaited_by(native.HOST) else flying).append(flight)
    if not landed:
        return
    _flights[:] = flying
    for flight in landed:
        if flight.to_host and flight.host.min() != UNWRITTEN:
            state.report(f"the host wrote to pinned memory while a copy to it was in flight ({flight.place})")
    for flight in landed:
        if flight.to_host:
            flight.host[:] = flight.values
        elif flight.values is not None and not np.array_equal(flight.host, flight.values):
            state.report(f"the host changed pinned memory while a copy from it was in flight ({flight.place})")
    for flight in flying:
        if flight.to_host:
            flight.host[:] = UNWRITTEN


streams.after_waiting.append(_land)


def copy_across(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    if not target.numel():
        return target
    to_host = source.is_cuda
    host_end = target if to_host else source
    pinned = bool(native.is_pinned(host_end.data_ptr()))
    # On the way to the card torch converts on the host, through pageable memory. On the way back the card converts.
    direct = pinned and non_blocking and host_end.is_contiguous() and (to_host or source.dtype == target.dtype)
    if state.capturing:
        if not direct:
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing (a copy with the host)")
        state.report(f"a graph holds the address of host memory ({state.place()})")
    stream, tick = native.current_stream(), touch([source], []) if to_host else touch([], [target])
    if not non_blocking or (to_host and not direct):
        streams.wait(stream, flagged=not non_blocking)
    host = _bytes_of(host_end) if pinned else None
    earlier = _overlapping(host_end.data_ptr(), len(host), stream, to_host) if pinned else []
    if not direct:
        host_view(target).copy_(host_view(source))
        return target

    # This copy is queued behind the earlier ones, so it sees what they bring.
    arriving = [flight for flight in earlier if flight.to_host]
    for flight in arriving:
        flight.host[:] = flight.values
    host_view(target).copy_(host_view(source))
    values = host.copy() if to_host or not arriving else None
    _flights.append(Flight(stream, tick, to_host, host_end, host, values, state.place()))
    for flight in (*earlier, _flights[-1]):
        if flight.to_host:
            flight.host[:] = UNWRITTEN
        elif to_host:  # It has read its bytes before this copy overwrites them.
            flight.values = None
    return target


def _overlapping(start: int, size: int, stream: int, writing: bool) -> list[Flight]:
    """Returns the copies in flight that share these bytes, and reports those that a new copy would race with."""
    found = [flight for flight in _flights if flight.start < start + size and start < flight.end]
    for flight in found:
        if (writing or flight.to_host) and not flight.awaited_by(stream):
            state.report(f"race on pinned memory: {state.place()} does not wait for {flight.place}")
    return found
