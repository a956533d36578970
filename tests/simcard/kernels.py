"""Launching a Triton kernel on the card: its arguments, its grid, and any fault that was planted in it."""

import ctypes
import inspect
import math
import threading
from functools import cache

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import mangle_type

from simcard import interpreter, plants, shortcuts, state
from simcard.interpreter import ARGUMENT_SHIFT, Buffer, Regroup, Value, builder

MOST_PROGRAMS = (2**31 - 1, 65535, 65535)
# These keywords are for the compiler.
OPTIONS = {"num_warps", "num_stages", "num_ctas", "enable_fp_fusion", "launch_cooperative_grid", "debug"}
NVIDIA_OPTIONS, AMD_OPTIONS = {"maxnreg", "launch_pdl"}, {"waves_per_eu", "matrix_instr_nonkdim", "kpack"}
_one_at_a_time = threading.RLock()  # There is one builder, and the backward pass has a thread of its own.


@cache
def _signature(function) -> tuple[inspect.Signature, frozenset[str]]:
    signature = inspect.signature(function)
    constexprs = (name for name, each in signature.parameters.items() if "constexpr" in str(each.annotation))
    return signature, frozenset(constexprs)


@cache
def _triton_type(name: str) -> tl.dtype:
    return tl.str_to_ty(name, None)


def _argument(name: str, value, buffers: list[Buffer]):
    """Returns it as the kernel sees it. A float becomes float32 as on a card, where Triton's interpreter keeps it."""
    if value is None:
        return None
    dtype = _triton_type(mangle_type(value))
    if not dtype.is_ptr():
        return tl.tensor(interpreter.rounded(np.array([value]), dtype), dtype)
    if not value.is_cuda:
        raise ValueError(f"Pointer argument ({name}) cannot be accessed from Triton (cpu tensor?)")
    interpreter.check_type(dtype.element_ty)
    storage = value.untyped_storage()
    size = storage.nbytes() // value.element_size() * value.element_size()
    memory = np.frombuffer((ctypes.c_uint8 * size).from_address(storage.data_ptr()), np.uint8)
    address = (len(buffers) << ARGUMENT_SHIFT) + value.storage_offset()
    buffers.append(Buffer(name, dtype.element_ty, memory))
    return tl.tensor(Value(np.array([address]), dtype), dtype)


def _launch(kernel: InterpretedFunction, *args, grid, warmup, **kwargs) -> None:
    name = f"{kernel.fn.__module__.rpartition('.')[2]}.{kernel.fn.__name__}"
    signature, constexprs = _signature(kernel.fn)
    options = (OPTIONS | (AMD_OPTIONS if state.card.hip else NVIDIA_OPTIONS)) - signature.parameters.keys()
    bound = signature.bind(*args, **{key: value for key, value in kwargs.items() if key not in options})
    bound.apply_defaults()
    given, buffers = bound.arguments, []
    plant = plants.at_launch(name)
    if warmup:
        return
    arguments = {key: x if key in constexprs else _argument(key, x, buffers) for key, x in given.items()}
    grid = (*map(int, grid(given) if callable(grid) else grid), 1, 1)[:3]
    if any(size > most for size, most in zip(grid, MOST_PROGRAMS, strict=True)):
        raise RuntimeError(f"Triton Error [CUDA]: invalid argument (a grid of {grid})")
    state.counts["triton"] += 1
    state.launches.append((name, {key: x for key, x in given.items() if key in constexprs or x is None}))
    tensors = [given[buffer.name] for buffer in buffers]
    if state.capturing:
        state.capturing.add(lambda: _run(kernel, arguments, buffers, grid, plant), tensors)
    else:
        from simcard.copies import touch  # It needs torch, which may be imported after Triton.

        touch(tensors, [given[buffer.name] for buffer in _run(kernel, arguments, buffers, grid, plant)])


def _run(kernel, arguments: dict, buffers: list[Buffer], grid: tuple[int, ...], plant) -> list[Buffer]:
    """Runs the whole grid, and returns the buffers that it wrote to."""
    count = math.prod(grid)
    if plant and plant.fault == plants.LAST_TILE:
        count = _last_writer(kernel, arguments, buffers, grid)
    groups = [np.stack(np.unravel_index(np.arange(count), grid), 1).astype(np.int32)] if count > 0 else []
    written: dict[int, list[np.ndarray]] = {}
    with _one_at_a_time, np.errstate(all="ignore"):
        builder.buffers, builder.grid_dim = buffers, grid
        while groups:
            programs = builder.programs = groups.pop()
            for buffer in buffers:
                buffer.stores.clear()
            try:
                kernel.rewrite()(**arguments)
            except Regroup as regroup:
                _undo(buffers)
                groups += [programs[regroup.labels == label] for label in np.unique(regroup.labels)]
                continue
            for number, buffer in enumerate(buffers):
                if buffer.stores:
                    written.setdefault(number, []).extend(places.ravel() for places, _ in buffer.stores if plant)
                    buffer.stores.clear()
        for output, number in enumerate(sorted(written)):
            if plant and plant.scales(output):
                _scale(buffers[number], np.concatenate(written[number]), plant.fault)
    return [buffers[number] for number in written]


def _last_writer(kernel, arguments: dict, buffers: list[Buffer], grid: tuple[int, ...]) -> int:
    """Returns the number of the last program that writes anything. Some kernels end in programs that are idle."""
    with _one_at_a_time, np.errstate(all="ignore"):
        builder.buffers, builder.grid_dim = buffers, grid
        for number in reversed(range(math.prod(grid))):
            builder.programs = np.array([np.unravel_index(number, grid)], np.int32)
            for buffer in buffers:
                buffer.stores.clear()
            kernel.rewrite()(**arguments)
            wrote = any(places.size for buffer in buffers for places, _ in buffer.stores)
            _undo(buffers)
            if wrote:
                return number
    return 0


def _undo(buffers: list[Buffer]) -> None:
    for buffer in buffers:
        for places, earlier in reversed(buffer.stores):
            buffer.bytes.view(earlier.dtype)[places] = earlier


def _scale(buffer: Buffer, places: np.ndarray, factor: float) -> None:
    elements = buffer.bytes.view(interpreter.stored_as(buffer.dtype))
    values = interpreter.decoded(elements[places], buffer.dtype) * np.float64(factor)
    elements[places] = interpreter.encoded(interpreter.rounded(values, buffer.dtype).data, buffer.dtype)


def install() -> None:
    interpreter.install()
    shortcuts.install()
    InterpretedFunction.run = _launch
    InterpretedFunction.__call__ = lambda helper, *args, **kwargs: helper.rewrite()(*args, **kwargs)
