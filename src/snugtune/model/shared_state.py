"""What layers hand to each other beside the hidden states, such as shared keys and values.

A layer that runs again must see that state as it was, and gradients must flow through it to the layer that made it.
"""

import copy
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

from torch import Tensor

from snugtune.model.forwards import hidden_of

Options = dict[str, Any]  # A layer's arguments after the hidden states, by name.


class Replay:
    """One call of a layer as a function of tensors alone, which can be made any number of times."""

    def __init__(self, run: Callable[[Tensor, Options], Any], options: Options) -> None:
        self._run, self._options = run, _swapped(options, {})
        self.inputs = [tensor for tensor in _tensors(options).values() if tensor.requires_grad]

    def __call__(self, hidden: Tensor, inputs: Sequence[Tensor]) -> "Outcome":
        """`inputs` stand in for `self.inputs`. The layer writes into copies of the dicts and lists that it is given."""
        options = _swapped(self._options, dict(zip(map(id, self.inputs), inputs, strict=True)))
        given = _tensors(options)
        output = self._run(hidden, dict(options))
        return Outcome(output, options, given, dict(zip(map(id, inputs), self.inputs, strict=True)))


class Outcome:
    """What one `Replay` returned and wrote. `tensors` are its hidden states, then the other floats that it made."""

    def __init__(self, output: Any, options: Options, given: dict[int, Tensor], originals: dict[int, Tensor]) -> None:
        self._output, self._options, self._given, self._originals = output, options, given, originals
        hidden = hidden_of(output)
        made = (tensor for key, tensor in _tensors((output, options)).items() if key not in given)
        self.tensors = [hidden, *(tensor for tensor in made if tensor is not hidden and tensor.is_floating_point())]

    def handed_on(self, tensors: Sequence[Tensor], options: Options) -> Any:
        """The layer's output, with `tensors` in place of its own. What it wrote goes into the model's `options`."""
        swaps = self._originals | dict(zip(map(id, self.tensors), tensors, strict=True))
        for name, shared in options.items():
            if isinstance(shared, list):
                shared[:] = _swapped(self._options[name], swaps)
            elif isinstance(shared, MutableMapping):
                shared.clear()
                shared.update(_swapped(self._options[name], swaps))
        return _swapped(self._output, swaps)


def _tensors(value: Any) -> dict[int, Tensor]:
    """Those in `value`, by id, in an order that depends only on its structure."""
    return {id(tensor): tensor for tensor in _walk(value)}


def _walk(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _walk(item)


def _swapped(value: Any, swaps: Mapping[int, Tensor]) -> Any:
    """A copy of the containers in `value`, in which the tensors with these ids are replaced."""
    if isinstance(value, MutableMapping):
        copied = copy.copy(value)
        for key, item in value.items():
            copied[key] = _swapped(item, swaps)
        return copied
    if isinstance(value, list | tuple):
        items = [_swapped(item, swaps) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return swaps.get(id(value), value)
