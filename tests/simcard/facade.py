"""The functions of `torch.cuda`, and the few other places where the CPU build of torch must be taught about a card."""

import os
from contextlib import contextmanager
from types import SimpleNamespace

import torch

from simcard import graphs, native, state, streams
from simcard.native import memory

_fraction = 1.0
_resize_storage = torch.UntypedStorage.resize_


def reset() -> None:
    """Starts afresh on `state.card`."""
    _set_memory_fraction(1.0)
    _reset_peak()
    streams.set_sync_debug_mode(0)
    _show_build()


def _show_build() -> None:
    torch.version.hip = None if state.hidden else state.card.hip


@contextmanager
def hidden():
    before, state.hidden = state.hidden, True
    _show_build()
    try:
        yield
    finally:
        state.hidden = before
        _show_build()


def _device_count() -> int:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if state.hidden or visible in ("", "-1"):
        return 0
    return state.card.count if visible is None else min(state.card.count, len(visible.split(",")))


def _arch_list() -> list[str]:
    return ["gfx90a", "gfx942"] if state.card.hip else ["sm_70", "sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"]


def _set_memory_fraction(fraction: float, device=None) -> None:
    global _fraction
    if not 0 <= fraction <= 1:
        raise ValueError(f"Invalid fraction value: {fraction}. Allowed range: 0~1")
    total = state.card.total_memory
    _fraction, memory.capacity = fraction, min(int(fraction * total), total - state.card.context)


def _mem_get_info(device=None) -> tuple[int, int]:
    return max(0, state.card.total_memory - state.card.context - memory.used), state.card.total_memory


def _reset_peak(device=None) -> None:
    memory.peak = memory.used


def _empty_cache() -> None:
    state.counts["empty_cache"] += 1
    native.trim()


def _resize(storage, size: int):
    """FSDP resizes a storage only from nothing and to nothing, so no values are kept."""
    if storage.device.type != "cuda":
        return _resize_storage(storage, size)
    storage._swap_data_ptr_(torch.empty(size, dtype=torch.uint8, device="cuda").untyped_storage())
    return storage


def _compile(function=None, **options):
    """Inductor needs a real card, so compiled code runs as it is written."""
    state.counts["compile"] += 1
    return _compile if function is None else function


def _nothing():
    """Returns a new function each time, because dynamo refuses one that stands under two of torch's names."""
    return lambda *args, **kwargs: None


def install() -> None:
    torch.cuda._lazy_init = _nothing()
    generator = torch.Generator("cuda")
    runtime = SimpleNamespace(
        cudaHostRegister=lambda address, size, flags: native.pin(address, size),
        cudaHostUnregister=lambda address: native.unpin(address),
    )
    vars(torch.cuda).update(
        # These describe the card.
        is_available=lambda: _device_count() > 0,
        is_initialized=lambda: _device_count() > 0,
        init=_nothing(),
        device_count=_device_count,
        current_device=lambda: 0,
        set_device=_nothing(),
        _exchange_device=lambda device: 0,
        _maybe_exchange_device=lambda device: 0,
        get_device_properties=lambda device=None: state.card,
        get_device_capability=lambda device=None: state.card.capability,
        get_device_name=lambda device=None: state.card.name,
        get_arch_list=_arch_list,
        is_bf16_supported=lambda including_emulation=True: including_emulation or state.card.major >= 8,
        # These order its work.
        Stream=streams.Stream,
        Event=streams.Event,
        stream=streams.on_stream,
        current_stream=streams.current_stream,
        default_stream=lambda device=None: streams.Stream(stream_id=0),
        synchronize=lambda device=None: streams.wait(flagged=False),
        get_sync_debug_mode=lambda: streams.sync_debug_mode,
        set_sync_debug_mode=streams.set_sync_debug_mode,
        CUDAGraph=graphs.CUDAGraph,
        graph_pool_handle=graphs.graph_pool_handle,
        is_current_stream_capturing=lambda: state.capturing is not None,
        # Its allocator reserves exactly what is allocated.
        mem_get_info=_mem_get_info,
        memory_allocated=lambda device=None: memory.used,
        memory_reserved=lambda device=None: memory.used,
        max_memory_allocated=lambda device=None: memory.peak,
        max_memory_reserved=lambda device=None: memory.peak,
        reset_peak_memory_stats=_reset_peak,
        get_per_process_memory_fraction=lambda device=None: _fraction,
        set_per_process_memory_fraction=_set_memory_fraction,
        empty_cache=_empty_cache,
        cudart=lambda: runtime,
        check_error=_nothing(),
        # These reach its default generator.
        default_generators=(generator,),
        get_rng_state=lambda device=None: generator.get_state(),
        set_rng_state=lambda new_state, device=None: generator.set_state(new_state),
        manual_seed=lambda seed: generator.manual_seed(seed),
        manual_seed_all=lambda seed: generator.manual_seed(seed),
    )
    torch._C._accelerator_setAllocatorSettings = state.allocator_settings.append
    torch.UntypedStorage.resize_ = _resize
    torch.compile = _compile
    reset()
