"""The entry points of cpp/device.cpp. Importing this module loads the library, which must happen before torch."""

import ctypes
from ctypes import c_char_p, c_int64, c_void_p

from simcard import build, state

_library = ctypes.PyDLL(str(build.library()))


def _function(name, *parameters, returns=c_int64):
    function = getattr(_library, f"sim_{name}")
    function.argtypes, function.restype = parameters, returns
    return function


register = _function("register", c_char_p, c_int64)
current_stream = _function("current_stream")
exchange_stream = _function("exchange_stream", c_int64)
new_stream = _function("new_stream")
synchronize = _function("synchronize", c_int64)
awaited = _function("awaited", c_int64, c_int64)
event_size = _function("event_size")
record_event = _function("record_event", c_void_p, c_int64)
wait_for_event = _function("wait_for_event", c_void_p, c_int64, returns=c_char_p)
synchronize_event = _function("synchronize_event", c_void_p)
set_capture = _function("set_capture", c_int64, c_int64)
drop_pool = _function("drop_pool", c_int64)
serial_of = _function("serial_of", c_void_p)
pool_of = _function("pool_of", c_void_p)
note_use = _function("note_use", c_void_p, c_int64)
set_failing = _function("set_failing", c_int64, c_int64)
trim = _function("trim")
pin = _function("pin", c_int64, c_int64, returns=None)
unpin = _function("unpin", c_int64, returns=None)
is_pinned = _function("is_pinned", c_int64)

HOST = EVERY_STREAM = -1


class Memory(ctypes.Structure):
    """The card's bytes. `serial` counts allocations, and `cached` and `pinned` are what else the host holds for it."""

    _fields_ = [(name, c_int64) for name in ("used", "peak", "capacity", "serial", "cached", "pinned")]


memory = Memory.from_address(_function("figures")())


@ctypes.CFUNCTYPE(None, c_int64)
def report_race(rival):
    state.report(f"race: stream {current_stream()} uses memory without waiting for stream {rival} ({state.place()})")


_function("on_race", c_void_p)(report_race)
