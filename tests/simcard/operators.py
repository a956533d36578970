"""Operators with rules of their own, and every operator during a capture. cpp/operators.h runs all the others."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import Tensor

from simcard import attention, matmuls, native, state, streams
from simcard.copies import copy_across, host_view, touch

aten = torch.ops.aten
# The host needs these operators' results, if only to know their size.
WAITING = {
    "_local_scalar_dense", "nonzero", "masked_select", "_unique2", "unique_dim", "unique_consecutive", "equal",
    "bincount",
}  # fmt: skip
INDEXING = {"index", "_index_put_impl_", "index_put_", "index_put"}
TAKE_HOST_SCALARS = INDEXING | {"where", "masked_fill_", "fill_", "index_fill_"}
_libraries = []  # A library's kernels last only as long as it does.


def _softmax(op, x, dim, half_to_float):
    return op(x.float() if half_to_float else x, dim, False)


def _softmax_backward(op, grad, output, dim, input_dtype):
    return op(grad, output, dim, grad.dtype).to(input_dtype)


def _histc(op, x, *args, **kwargs):
    return op(x.float(), *args, **kwargs).to(x.dtype)


# Where a card's kernel differs from the CPU's, one of these runs in its place, on host views.
BODIES: dict[str, Callable] = {
    "_softmax": _softmax,
    "_log_softmax": _softmax,
    "_softmax_backward_data": _softmax_backward,
    "_log_softmax_backward_data": _softmax_backward,
    "histc": _histc,
    **matmuls.BODIES,
    **attention.BODIES,
}
# These run once, on the card's tensors, when the kernel is launched. They may return a body for that launch.
LAUNCHES: dict[str, Callable] = matmuls.LAUNCHES | attention.LAUNCHES


@dataclass(frozen=True)
class Facts:
    """What an operator's schema and tags say."""

    name: str
    full_name: str  # It has the overload too, as in "mm.out".
    written: tuple[tuple[int, str], ...]  # These are the positions and names of the arguments that it writes to.
    tensor_positions: tuple[int, ...]
    takes_host_scalars: bool
    random: bool


@cache
def _facts(op) -> Facts:
    arguments, full_name = op._schema.arguments, op.name().partition("::")[2]
    name = full_name.partition(".")[0]
    return Facts(
        name,
        full_name,
        tuple((i, each.name) for i, each in enumerate(arguments) if each.alias_info and each.alias_info.is_write),
        tuple(i for i, each in enumerate(arguments) if str(each.type) == "Tensor"),
        torch.Tag.pointwise in op.tags or name in TAKE_HOST_SCALARS,
        torch.Tag.nondeterministic_seeded in op.tags and "attention" not in name,
    )


def _mapped(function, value):
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(_mapped(function, each) for each in value)
    return function(value)


def _tensors(values) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += _tensors(value)
    return found


def _among(tensor: Tensor, others: list[Tensor]) -> bool:
    return any(tensor is other for other in others)


def _check_devices(op, facts: Facts, args, tensors: list[Tensor], writes: list[Tensor]) -> None:
    indices = _tensors(args[1]) if facts.name in INDEXING and args[0].is_cuda else []
    for tensor in tensors:
        if tensor.is_cuda or _among(tensor, indices):
            continue
        if tensor.ndim or not facts.takes_host_scalars or _among(tensor, writes):
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but found at least two devices, cuda:0 and cpu! ({op})"
            )


def _waits(facts: Facts, args, kwargs) -> bool:
    if facts.name in INDEXING:
        indices = _tensors(args[1])
        is_masked_fill = facts.name != "index" and args[2].numel() == 1 and not args[2].is_cuda
        return any(not index.is_cuda or (index.dtype == torch.bool and not is_masked_fill) for index in indices)
    return facts.name in WAITING or (facts.name == "repeat_interleave" and kwargs.get("output_size") is None)


def _seeded(body: Callable, generator: torch.Generator | None) -> Callable:
    """Lets the CPU's kernel draw from a seed that follows from the card's generator, and advances that generator."""
    if generator is not None and generator.device.type != "cuda":
        raise RuntimeError(f"Expected a 'cuda' device type for generator but found '{generator.device.type}'")
    if generator is not None and state.capturing:
        raise RuntimeError("Attempt to increase offset for a CUDA generator not in capture mode.")
    generator = generator or torch.cuda.default_generators[0]

    def draw(*args, **kwargs):
        generator.set_offset(generator.get_offset() + 4)
        before = torch.get_rng_state()
        torch.default_generator.manual_seed(hash((generator.initial_seed(), generator.get_offset())) & 0xFFFFFFFF)
        try:
            return body(*args, **kwargs)
        finally:
            torch.set_rng_state(before)

    return draw


def _body(op, facts: Facts, args, kwargs) -> Callable:
    """Returns the function that does the operator's work on host views."""
    special = LAUNCHES[facts.full_name](facts.name, *args, **kwargs) if facts.full_name in LAUNCHES else None
    special = special or BODIES.get(facts.full_name)
    # A number that torch had wrapped in a tensor reaches Python as a number, which this overload would refuse.
    unwrapped = any(i < len(args) and isinstance(args[i], int | float) for i in facts.tensor_positions)
    body = partial(special, op) if special else op.overloadpacket if unwrapped else op
    if facts.random:
        return _seeded(body, next((x for x in (*args, *kwargs.values()) if isinstance(x, torch.Generator)), None))
    return body


def run(op, *args, **kwargs):
    facts = _facts(op)
    if facts.name == "copy_" and args[0].is_cuda != args[1].is_cuda:
        return copy_across(*args, **kwargs)
    tensors = _tensors((*args, *kwargs.values()))
    writes = _tensors(args[i] if i < len(args) else kwargs.get(name) for i, name in facts.written)
    _check_devices(op, facts, args, tensors, writes)
    body = _body(op, facts, args, kwargs)
    reads = [tensor for tensor in tensors if tensor.is_cuda]
    if not state.capturing:
        touch(reads, writes)
    if _waits(facts, args, kwargs):
        streams.wait(native.current_stream())

    originals = {}

    def to_host(value):
        if isinstance(value, Tensor) and value.is_cuda:
            view = host_view(value)
            originals[id(view)] = value
            return view
        if isinstance(value, torch.device):
            return torch.device("cpu")
        return None if isinstance(value, torch.Generator) else value

    host_args = _mapped(to_host, args)
    host_kwargs = {name: _mapped(to_host, value) for name, value in kwargs.items()}
    kernel = partial(body, *host_args, **host_kwargs)
    result = _dry_run(kernel, writes) if state.capturing else kernel()
    made, targets = [], []  # For each result, `targets` has where it must be copied, or None if it is there already.

    def to_card(value):
        if not isinstance(value, Tensor):
            return value
        tensor = originals.get(id(value))
        if tensor is not None and tensor.shape == value.shape:
            targets.append(None)
            return tensor
        if tensor is None:
            tensor = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="cuda")
        made.append(tensor.resize_(value.shape))
        targets.append(host_view(tensor))
        return tensor

    on_card = _mapped(to_card, result)
    if state.capturing:
        state.capturing.add(lambda: _deliver(kernel(), targets), reads + made)
    elif made:
        _deliver(result, targets)
        touch([], made)
    return on_card


def _deliver(result, targets: list[Tensor | None]) -> None:
    for value, target in zip(_tensors([result]), targets, strict=True):
        if target is not None:
            target.copy_(value)


def _dry_run(kernel: partial, writes: list[Tensor]):
    """A capture needs the results' shapes and must change nothing."""
    kept = [(view, view.clone()) for view in map(host_view, writes) if view.numel()]
    try:
        return kernel()
    except (IndexError, RuntimeError):
        # The inputs are not yet written, so indices among them may be out of range.
        def harmless(value):
            is_index = isinstance(value, Tensor) and not value.is_floating_point()
            is_index = is_index and not any(value.data_ptr() == view.data_ptr() for view, _ in kept)
            return torch.zeros_like(value) if is_index else value

        return kernel.func(*_mapped(harmless, kernel.args), **kernel.keywords)
    finally:
        for view, values in kept:
            view.copy_(values)


def _operator(space: str, full_name: str):
    name, _, overload = full_name.partition(".")
    return getattr(getattr(getattr(torch.ops, space), name), overload or "default")


def _lacks_card_kernel(name: str) -> bool:
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    return not has(name, "CUDA") and not has(name, "CompositeImplicitAutograd")


def install() -> None:
    fallback, library = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    _libraries.extend([fallback, library])
    fallback.fallback(run, "TESTING_ONLY_GenericMode")  # This is kPythonKey in cpp/operators.h.
    library.impl("record_stream", lambda tensor, stream: None, "CUDA")
    with_rules = WAITING | INDEXING | {"repeat_interleave"}
    names = {name for name in torch._C._dispatch_get_registrations_for_dispatch_key("CPU") if name.startswith("aten::")}
    names |= {f"aten::{name}" for name in ("copy_", "convolution", "convolution_backward", *BODIES, *LAUNCHES)}
    for name in filter(_lacks_card_kernel, names):
        full_name = name.removeprefix("aten::")
        in_python = full_name in BODIES or full_name in LAUNCHES or full_name.partition(".")[0] in with_rules
        native.register(full_name.encode(), in_python)


def install_library(space: str) -> None:
    """Gives the card another library's operators, as the CPU has them."""
    library = torch.library.Library(space, "IMPL")
    _libraries.append(library)
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith(f"{space}::") and _lacks_card_kernel(name):
            full_name = name.partition("::")[2]
            library.impl(full_name, partial(run, _operator(space, full_name)), "CUDA")
