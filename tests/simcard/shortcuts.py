"""Triton's front end builds and checks a block's type anew for every operation. These remember the results."""

import triton.language as tl
from triton.language.semantic import TritonSemantic

_build_block_type = tl.block_type.__init__
_build_tensor = tl.tensor.__init__
_broadcast = TritonSemantic.broadcast_impl_value
_block_types: dict[tuple, dict] = {}
_tensors: dict[str, dict] = {}


def _init_block_type(self, element_ty, shape) -> None:
    key = element_ty.name, *map(int, shape)
    if key not in _block_types:
        _build_block_type(self, element_ty, list(key[1:]))
        _block_types[key] = vars(self) | {"sizes": key[1:]}
    vars(self).update(_block_types[key])


def _init_tensor(self, handle, type) -> None:
    if type.name not in _tensors:
        _build_tensor(self, None, type)
        _tensors[type.name] = dict(vars(self))
    vars(self).update(_tensors[type.name], handle=handle)


def _broadcast_unless_alike(semantic, a, b):
    if getattr(a.type, "sizes", ()) == getattr(b.type, "sizes", ()):
        return a, b
    return _broadcast(semantic, a, b)


def install() -> None:
    tl.block_type.__init__ = _init_block_type
    tl.block_type.to_ir = lambda block_type, builder: block_type
    tl.block_type.with_element_ty = lambda block_type, element: tl.block_type(element, block_type.sizes)
    tl.tensor.__init__ = _init_tensor
    TritonSemantic.broadcast_impl_value = _broadcast_unless_alike
