"""A simulated CUDA card for the CPU build of torch.

Its tensors are real `cuda:0` tensors whose bytes lie in host memory, and its kernels are the CPU's or Triton's
interpreter's. It raises what a card would raise: mixed devices or generators, waits inside a graph capture, arguments
that a library kernel refuses, a Triton kernel that leaves its tensors' memory, and running out of memory. What a card
would get wrong silently it notes in `faults`: races between streams, pinned memory touched while a copy is in flight,
and graphs that outlive their memory. Unwritten memory reads as NaN.

It says nothing of speed, fragmentation, cuBLAS's or cuDNN's own arithmetic, NCCL, Inductor or Triton's compiler.

    faults              a Counter of messages, from this process and its children
    counts              a Counter of matmuls by name, "sdpa: cudnn" and its like, "flash_varlen", "triton", "syncs",
                        "captures", "replays", "empty_cache" and "compile"
    launches            each Triton launch, as ("module.function", its constexprs and the arguments that were None)
    memory              `used` and `peak` in bytes, and `serial`, the number of allocations so far
    allocator_settings  every text given to torch's allocator

To read it, start with imports.py, which puts the parts in place:

    cpp/, build, native   the device type: streams, memory, and the usual path of an operator
    operators             operators with rules of their own, and all operators during a capture
    matmuls, attention    the library kernels
    streams, copies       streams, events and pinned memory
    graphs, collectives   CUDA graphs, and gloo in NCCL's place
    kernels, interpreter  Triton's launches, and its language in NumPy
    floats, shortcuts     the narrow number formats, and caches for Triton's front end
    facade                the functions of `torch.cuda`
    plants                faults that a test plants in a kernel
    samples               small kernels for the simulator's own tests
"""

import os
import sys
from contextlib import contextmanager
from pathlib import Path

from simcard import build, imports, state
from simcard.cards import card_named
from simcard.plants import planted
from simcard.state import allocator_settings, counts, launches

__all__ = ["absent", "allocator_settings", "counts", "failing", "launches", "planted", "running", "start", "use"]


def __getattr__(name):
    if name == "faults":
        return state.all_faults()
    if name == "memory":
        from simcard.native import memory

        return memory
    raise AttributeError(f"module 'simcard' has no attribute '{name}'")


def why_unavailable() -> str | None:
    """Builds the card if need be. Returns the reason if this machine cannot simulate one."""
    try:
        build.library()
    except build.Unavailable as reason:
        return str(reason)
    return None


def running() -> bool:
    return state.card is not None


def start() -> None:
    """Gives this process and its children the card that SIMULATED_CARD names, from the moment they import torch."""
    if running():
        return
    if "torch" in sys.modules:
        raise RuntimeError("The simulated card must start before torch is imported.")
    state.card = card_named(os.environ[state.CARD], int(os.environ.get(state.MEMORY) or 0))
    startup, paths = str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH", "").split(os.pathsep)
    os.environ["PYTHONPATH"] = os.pathsep.join([startup, *(path for path in paths if path and path != startup)])
    os.environ["TRITON_INTERPRET"] = "1"
    imports.watch()


def use(name: str, memory: int | None = None) -> None:
    """Switches to this card, with `memory` bytes if given, and forgets all that has been seen so far."""
    if not running():
        raise RuntimeError("No card is being simulated. Set SIMULATED_CARD=h100 before Python starts.")
    import torch

    from simcard import facade

    state.card = card_named(name, memory)
    os.environ.update({state.CARD: name, state.MEMORY: str(memory or "")})
    torch.cuda.synchronize()
    facade.reset()
    for seen in (state.all_faults(), counts, launches, allocator_settings):
        seen.clear()


@contextmanager
def failing(*numbers: int):
    """Makes these allocations, counted from now and from 1, raise torch.OutOfMemoryError."""
    from simcard import native

    serials = [native.memory.serial + number for number in numbers]
    for serial in serials:
        native.set_failing(serial, True)
    try:
        yield
    finally:
        for serial in serials:
            native.set_failing(serial, False)


@contextmanager
def absent():
    """Hides the card from torch, here and in the children that start meanwhile."""
    import torch  # noqa: F401  (Importing it puts the facade in place.)

    from simcard import facade

    with facade.hidden(), state.variable(state.CARD, ""):
        yield
