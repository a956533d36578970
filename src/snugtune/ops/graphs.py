"""CUDA graphs: kernels recorded once and replayed with a single launch."""

import gc
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from typing import TypeVar

import torch

from snugtune.ops.failures import is_out_of_memory
from snugtune.spec.errors import first_line

T = TypeVar("T")


class CaptureFailed(Exception):
    """A step could not be recorded as a CUDA graph, so it has to run without one."""


@cache  # One stream is reused, since cuBLAS keeps a workspace for each that it has seen.
def _stream(device: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def refuse_waiting(step: Callable[[], object]) -> None:
    """Run `step`, and raise CaptureFailed if it waits for the card, which no CUDA graph can hold.

    This is checked beforehand because a capture that breaks off leaves CUDA's allocator in a bad state.
    """
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode(before)
    if any("called a synchronizing" in str(warning.message) for warning in caught):
        raise CaptureFailed("a layer reads a value back from the card")


class Recorder:
    """Records CUDA graphs. They share one memory pool, so replaying one overwrites what another has left there."""

    def __init__(self) -> None:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # A graph cannot use the allocator's ordinary cache.
        self.pool = torch.cuda.graph_pool_handle()

    def record(self, step: Callable[[], T]) -> Callable[[], T]:
        """Capture `step` without running it. Returns its replay, which gives the same object with new values."""
        graph = torch.cuda.CUDAGraph()
        try:
            with torch.cuda.stream(_stream(torch.cuda.current_device())), ExitStack() as ending:
                if gc.isenabled():  # Collecting an earlier model's pinned weights would wait for the card.
                    gc.disable()
                    ending.callback(gc.enable)
                # Relaxed, since a kernel may have to be loaded, and other threads stay free to use the card.
                graph.capture_begin(self.pool, capture_error_mode="relaxed")
                ending.callback(graph.capture_end)
                output = step()
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            raise CaptureFailed(first_line(error)) from error

        def replay() -> T:
            graph.replay()
            return output

        return replay
