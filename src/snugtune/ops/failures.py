"""Telling an error that asks for a smaller Plan from one that asks for another kernel."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from snugtune.private.torch import COMPILER_MODULES
from snugtune.spec.errors import first_line
from snugtune.spec.kernels import KernelFailed

# Compilers, and libraries that allocate for themselves, raise a plain RuntimeError. When cuBLAS finds no memory
# for its handle, it says only that it is not initialised.
_OUT_OF_MEMORY = (
    "out of memory",
    "can't allocate memory",
    "STATUS_ALLOC_FAILED",
    "ALLOCATION_FAILED",
    "BLAS_STATUS_NOT_INITIALIZED",
    "miopenStatusAllocFailed",
)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError) and any(sign in str(error) for sign in _OUT_OF_MEMORY)
    )


def is_from_a_compiler(error: BaseException) -> bool:
    """Triton's errors come in many types, so they are also known by where they were raised."""
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
    raised = (type(error).__module__, *(module for module in modules if module.startswith("triton")))
    return any(module.startswith((*COMPILER_MODULES, "triton")) for module in raised)


def cause_of(error: BaseException) -> str:
    """One line. Triton's errors quote the kernel's source first, and say what is wrong at the end of the chain."""
    while type(error).__module__.startswith("triton") and error.__cause__:
        error = error.__cause__
    message = str(getattr(error, "error_message", None) or "").strip().partition("\n")[0][:200]
    return f"{type(error).__name__}: {message or first_line(error)}"


@contextmanager
def blaming(operation: str) -> Iterator[None]:
    """Any error within, other than running out of memory, is the fault of this operation's kernel."""
    try:
        yield
    except Exception as error:
        if isinstance(error, KernelFailed) or is_out_of_memory(error):
            raise
        raise KernelFailed(operation, f"it failed ({cause_of(error)})") from error
