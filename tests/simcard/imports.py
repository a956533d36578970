"""Puts each part of the simulator in place as its library is imported, so a process pays only for what it uses."""

import sys
from contextlib import contextmanager
from importlib import import_module
from importlib.machinery import PathFinder

from simcard import build


@contextmanager
def _around_torch():
    import_module("simcard.native")
    yield
    for part in ("facade", "operators", "attention", "collectives"):
        import_module(f"simcard.{part}").install()


@contextmanager
def _around_triton():
    yield
    import_module("simcard.kernels").install()


@contextmanager
def _around_bitsandbytes():
    with _without_card():
        yield
    import_module("simcard.operators").install_library("bitsandbytes")


def _without_card():
    """These libraries would otherwise load CUDA's own libraries, or call parts of torch that this build lacks."""
    import_module("torch")
    return import_module("simcard.facade").hidden()


_AROUND = {
    "torch": _around_torch,
    "triton": _around_triton,
    "bitsandbytes": _around_bitsandbytes,
    "torch._dynamo": _without_card,
}


class _Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        spec = PathFinder.find_spec(name, path, target) if name in _AROUND else None
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_within(module):
                with _AROUND[name]():
                    execute(module)

            spec.loader.exec_module = execute_within
        return spec


def watch() -> None:
    build.library()  # Once torch is half imported, it is too late to say that the card cannot be built.
    sys.meta_path.insert(0, _Finder)
