"""The part of the check at load that proves how far back each layer sees, which its short rows cannot.

A token outside a window has a gradient of exactly zero, so even a window that is off by one is found.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from snugtune.data.example import Example
from snugtune.families.config import sliding_window
from snugtune.families.records import FAMILIES, Layer, context_of, family_of
from snugtune.model.forwards import hidden_of
from snugtune.model.network import Network
from snugtune.model.twin import Twin

SEARCHED = 1021  # A window that nobody has stated is looked for in a row this long.
MOST_TOKENS = 4200  # The stock model's attention takes memory by the square of this.
_FELT = 1e-8  # Of the largest gradient. A recurrent layer's fades below this before it underflows.


def compare_windows(network: Network, twin: Twin, longest: int) -> None:
    """Raise a ValueError unless, in rows of up to `longest` tokens, each layer sees what the stock one does."""
    config = twin.model.config
    if config.get_text_config().model_type in FAMILIES and family_of(config).window is sliding_window:
        return  # Its windows are in its config, and the clone has shrunk them.
    stated = max(layer.window or 0 for layer in twin.layers)
    length = min(longest, context_of(config), max(SEARCHED, stated + 2))
    if length > MOST_TOKENS:
        raise ValueError(f"its window of {stated:,} tokens is too long to check")
    if length <= max(map(len, twin.examples)):
        return
    trunk, branch = twin.span(length - 1, False), twin.span(1)
    theirs = _calls(twin.layers, lambda: twin.run(trunk, branch))
    with network.layers.skipping(twin.skipped):
        ours = _calls(network.skeleton.layers, lambda: network.outputs(network.pack([Example(trunk, (branch,))])))
    for index, call in theirs.items():
        if index in twin.skipped:
            agrees = call.has_mask_of(theirs[twin.stand_ins[index]])
        else:
            found, wanted = ours[index].reach(length), call.reach(length)
            agrees = not (((found == 0) != (wanted == 0)) & (found + wanted > _FELT * wanted.max())).any()
        if not agrees:
            raise ValueError(f"its layer {index} has another window than snugtune took it to have")


class _Call:
    """What one layer was given, and what it returned."""

    def __init__(self, args: tuple[Any, ...], options: dict[str, Any], output: Any) -> None:
        self.hidden, self.output = args[0] if args else options["hidden_states"], hidden_of(output)
        self.mask: Any = options.get("attention_mask")

    def reach(self, length: int) -> Tensor:
        """(tokens,): the size of the gradient that the last token's output gives to each token's input."""
        axis = self.hidden.shape.index(length)
        last = self.output.select(axis, -1)
        (grad,) = torch.autograd.grad(last, self.hidden, torch.randn_like(last), retain_graph=True)
        return grad.movedim(axis, 0).flatten(1).abs().amax(1)

    def has_mask_of(self, other: "_Call") -> bool:
        both = isinstance(self.mask, Tensor) and isinstance(other.mask, Tensor)
        return self.mask is other.mask or (both and torch.equal(self.mask, other.mask))


def _calls(layers: list[Layer], run: Callable[[], object]) -> dict[int, _Call]:
    calls: dict[int, _Call] = {}
    with ExitStack() as hooks:
        for layer in layers:

            def note(_: object, args: Any, options: Any, output: Any, index: int = layer.index) -> None:
                calls[index] = _Call(args, options, output)

            hooks.enter_context(layer.module.register_forward_hook(note, with_kwargs=True))
        run()
    return calls
