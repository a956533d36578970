"""Streams, events, and the host's waits for them. cpp/streams.h keeps the order between them."""

import ctypes
import time
import warnings
from collections.abc import Callable
from contextlib import contextmanager

import torch

from simcard import native, state

after_waiting: list[Callable[[], None]] = []  # These run whenever the host has waited.
sync_debug_mode = 0


def wait(stream: int = native.EVERY_STREAM, flagged: bool = True) -> None:
    """Lets the host wait for a stream. torch's sync debug mode knows only of the waits that are `flagged`."""
    _begin_waiting(flagged)
    native.synchronize(stream)
    _end_waiting()


def _begin_waiting(flagged: bool) -> None:
    if state.capturing:
        raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
    state.counts["syncs"] += 1
    if flagged and sync_debug_mode == 2:
        raise RuntimeError("called a synchronizing CUDA operation")
    if flagged and sync_debug_mode == 1:
        warnings.warn("called a synchronizing CUDA operation", stacklevel=2)


def _end_waiting() -> None:
    for work in after_waiting:
        work()


def set_sync_debug_mode(mode: int | str) -> None:
    global sync_debug_mode
    sync_debug_mode = ("default", "warn", "error").index(mode) if isinstance(mode, str) else mode


def _number(stream) -> int:
    return native.current_stream() if stream is None else stream.stream_id


class Event:
    """Its times are the host's, so they say nothing of a card."""

    def __init__(self, enable_timing=False, blocking=False, interprocess=False, external=False):
        self._timed, self._time = enable_timing, None
        self._clock = ctypes.create_string_buffer(native.event_size())

    def record(self, stream=None):
        self._stream, self._time = _number(stream), time.perf_counter()
        self._tick = native.awaited(self._stream, self._stream)
        native.record_event(self._clock, self._stream)

    def wait(self, stream=None):
        if self._time is not None and (refusal := native.wait_for_event(self._clock, _number(stream))):
            raise RuntimeError(refusal.decode())

    def synchronize(self):
        _begin_waiting(flagged=False)
        native.synchronize_event(self._clock)
        _end_waiting()

    def query(self):
        """The work is always done by now, and the host then knows as much as if it had waited."""
        native.synchronize_event(self._clock)
        _end_waiting()
        return True

    def elapsed_time(self, end):
        if not (self._timed and end._timed):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if self._time is None or end._time is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        if any(native.awaited(native.HOST, event._stream) < event._tick for event in (self, end)):
            raise RuntimeError("Both events must be completed before calculating elapsed time.")
        return 1000 * (end._time - self._time)


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0, stream_id=None, **_):
        number = native.new_stream() if stream_id is None else stream_id
        return super().__new__(cls, stream_id=number, device_index=0, device_type=1)  # Type 1 is CUDA.

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        event.wait(self)

    def wait_stream(self, other):
        other.record_event().wait(self)

    def synchronize(self):
        wait(self.stream_id)


def current_stream(device=None) -> Stream:
    return Stream(stream_id=native.current_stream())


@contextmanager
def on_stream(stream: Stream | None):
    before = native.exchange_stream(_number(stream))
    try:
        yield
    finally:
        native.exchange_stream(before)
