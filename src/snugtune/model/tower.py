"""The vision tower. For packs it encodes an image at a time, and while it is frozen its latest features are kept.

Where rows go one at a time, the model's own forward pass calls it.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from snugtune.data.cuts import joined, part, span
from snugtune.data.example import Example, Placed, Span
from snugtune.data.images.image import Image
from snugtune.data.images.processor import Processor
from snugtune.families.vision import deepstack_layers
from snugtune.model.forwards import replace_forward
from snugtune.model.skeleton import Skeleton
from snugtune.model.streaming import Place, move
from snugtune.ops import onednn
from snugtune.spec.errors import InputError
from snugtune.spec.plan import Plan
from snugtune.spec.sizes import GiB, MiB

LEAST_KEPT, MOST_KEPT = 128 * MiB, 2 * GiB  # of features; between the two, an update's worth
PREPARED_AT_ONCE = 4  # images


class Tower:
    """An image's features are (layers, slots, width): first its embeddings, then what deepstack adds to each layer."""

    def __init__(self, skeleton: Skeleton) -> None:
        blueprint, model = skeleton.blueprint, skeleton.model
        assert blueprint.images
        self.load, self.processor, self.dtype = blueprint.images, blueprint.images.processor, blueprint.dtype
        self.model, self.backbone = model, skeleton.backbone
        self.layers, self.device = skeleton.wrapped, skeleton.wrapped.device
        self.modules = [model.get_submodule(name) for name in skeleton.towers]
        frozen = [w for w in chain(*(module.parameters() for module in self.modules)) if not w.requires_grad]
        if not frozen:
            raise InputError(f"This {model.config.model_type} has no vision tower.\nChoose another model.")
        self.in_model = not blueprint.packed  # whether the model's own forward pass calls it
        self.weights = frozen[1:]  # These may leave the device. transformers reads the model's device off the first.
        self.learns, self._adapters = blueprint.tunes_vision, skeleton.adapters
        self.in_block: Callable[[], AbstractContextManager[Any]] = nullcontext  # A trace changes how a block attends.
        lists = [each for each in skeleton.tower_modules().values() if isinstance(each, nn.ModuleList)]
        for block in max(lists, key=len, default=()) if self.learns else ():
            replace_forward(block, self._recomputed)
        for module in skeleton.tower_modules().values():
            if type(module) is nn.Linear and self.dtype == torch.float32 and not self.device.is_card:
                replace_forward(module, _linear)
        self.token = self.processor.token
        self.depth = 1 + deepstack_layers(model.config)
        self.width: int = model.config.get_text_config().hidden_size
        self.slot_bytes = self.depth * self.width * self.dtype.itemsize
        update = (blueprint.job.batch_size or 1) * self.load.most * self.slot_bytes
        room = min(self.load.total * self.slot_bytes, max(LEAST_KEPT, min(update, MOST_KEPT)))
        self.room = 0 if self.in_model else room
        self._kept: OrderedDict[str, Tensor] = OrderedDict()
        self._on_host = False

    def places(self, plan: Plan) -> dict[Tensor, Place]:
        return dict.fromkeys(self.weights, "host") if plan.host_tower else {}

    def place(self, plan: Plan, *, allocated: bool = False) -> None:
        if plan.host_tower != self._on_host and not allocated and not self.weights[0].is_meta:
            blocks = [[weight] for weight in self.weights]
            move(blocks, "host" if plan.host_tower else "device", self.device, self.layers.find_homes)
        self._on_host = plan.host_tower

    @contextmanager
    def _on_the_device(self) -> Iterator[None]:
        waiting = [(weight, weight.data) for weight in self.weights if self._on_host]
        try:
            for weight, values in waiting:
                weight.data = values.to(self.device.torch)
            yield
        finally:
            for weight, values in waiting:
                weight.data = values

    def _recomputed(self, block: nn.Module, *args: Any, **options: Any) -> Any:
        def run(*args: Any) -> Any:
            with self.in_block():
                return type(block).forward(block, *args, **options)

        return checkpoint(run, *args, use_reentrant=False) if torch.is_grad_enabled() else run(*args)

    def inputs_of(self, tokens: NDArray[np.integer], images: Sequence[Placed]) -> dict[str, Any]:
        """What the model's own forward pass takes for one sequence with images. A trace needs none of it."""
        if not images or self.weights[0].is_meta:
            return {}
        plain = np.where(tokens == self.token, 0, tokens)  # It would refuse an image token that was merely sampled.
        for start, stop, *_ in images:
            plain[start:stop] = tokens[start:stop]
        inputs = stock_inputs(self.processor, plain, [each.image for each in images])
        return self.prepared(inputs, self.device.torch)

    def prepared(self, inputs: dict[str, Any], device: torch.device | str) -> dict[str, Any]:
        """A processor's results as the tower takes them. The tower itself is made ready: it never has dropout."""
        for module in self.modules:
            module.eval()

        def moved(x: Any) -> Any:
            if isinstance(x, list) and x and isinstance(x[0], Tensor):
                return [*map(moved, x)]
            return x.to(device, self.dtype if x.is_floating_point() else None) if isinstance(x, Tensor) else x

        return {name: moved(x) for name, x in inputs.items()}

    def encode(self, inputs: dict[str, Any]) -> Tensor:
        """One image's features, from its `prepared` inputs."""
        pieces = [*map(self._encode_piece, self.processor.layout.pieces(inputs))]
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces, 1)

    def _encode_piece(self, inputs: dict[str, Any]) -> Tensor:
        output = self.backbone.get_image_features(**inputs, return_dict=True)
        layers = (output.pooler_output, *(getattr(output, "deepstack_features", None) or ()))
        whole = (each if isinstance(each, Tensor) else torch.cat(list(each)) for each in layers)
        return torch.stack([each.reshape(-1, self.width) for each in whole]).to(self.dtype)

    def features(self, images: Sequence[Image]) -> Tensor:
        """Those of all the images, end to end on the device."""
        if self.learns and self._adapters.mode[0] and torch.is_grad_enabled():
            return _Learned.apply(self, images, torch.empty(0, requires_grad=True))
        return self.values(images)

    def backward(self, images: Sequence[Image], grad: Tensor) -> None:
        """Add to the adapters' gradients, given that of `features`. Each image is encoded again, once."""
        sums: dict[Image, Any] = {}
        for image, own in zip(images, grad.split([self.processor.extent(x).slots for x in images], 1), strict=True):
            sums[image] = sums.get(image, 0) + own
        with self._on_the_device(), torch.enable_grad():
            for features, own in zip(self._encoded([*sums]), sums.values(), strict=True):
                features.backward(own)

    @torch.no_grad()
    def values(self, images: Sequence[Image]) -> Tensor:
        if self.weights[0].is_meta:
            slots = sum(self.processor.extent(image).slots for image in images)
            return torch.empty(self.depth, slots, self.width, dtype=self.dtype, device="meta")
        kept = OrderedDict[str, Tensor]() if self.learns and self._adapters.mode[0] else self._kept
        found = {image.key: kept[image.key] for image in images if image.key in kept}
        if new := {image.key: image for image in images if image.key not in found}:
            with self._on_the_device():
                found |= zip(new, map(Tensor.cpu, self._encoded([*new.values()])), strict=True)
        for key, each in found.items():
            kept[key] = each
            kept.move_to_end(key)
        held = sum(each.nbytes for each in kept.values())
        while held > self.room:
            held -= kept.popitem(last=False)[1].nbytes
        return torch.cat([found[image.key] for image in images], 1).to(self.device.torch)

    def _encoded(self, images: Sequence[Image]) -> Iterator[Tensor]:
        """A card would wait while an image is decoded and scaled, so there that is done for several at once."""
        ahead = PREPARED_AT_ONCE if self.device.is_card else 1
        self._release_heap()
        with ThreadPoolExecutor(ahead) as pool:
            for start in range(0, len(images), ahead):
                some = images[start : start + ahead]
                inputs = (pool.map if len(some) > 1 else map)(self.processor.inputs, [[image] for image in some])
                yield from map(self._checked_features, some, inputs)

    def _release_heap(self) -> None:
        """The processor, the tower and the layers take blocks of unlike sizes, so none can use what another freed."""
        if not self.device.is_card:
            self.device.release()

    def _checked_features(self, image: Image, inputs: dict[str, Any]) -> Tensor:
        self._release_heap()
        features = self.encode(self.prepared(inputs, self.device.torch))
        self._release_heap()
        if features.shape[:2] != (self.depth, slots := self.processor.extent(image).slots):
            raise InputError(
                f"The tower gave {features.shape[1]:,} features for an image of {image.width} x {image.height}, which "
                f"has {slots:,} tokens.\nCheck that the image processor's file belongs to this model."
            )
        return features

    def with_stand_ins(self, example: Example) -> Example:
        """With as many of the largest image in its trunk as a row can have."""
        trunk, largest = example.trunk, self.load.largest
        image = Image.blank(largest.width, largest.height, len(trunk))
        for count in range(-(-self.load.most // self.load.slots), 0, -1):
            own = self.stand_in([image] * count)
            if len(own) < len(trunk):
                rest = Span(np.where(trunk.tokens == self.token, 0, trunk.tokens), trunk.trained)
                return replace(example, trunk=joined(own, part(rest, len(own))))
        return example

    def stand_in(self, images: Sequence[Image]) -> Span:
        """A sequence of only these images, with a token of text before each and after the last."""
        parts = [span([0])]
        for image, (slots, grid, written) in zip(images, self.processor.extents(images), strict=True):
            tokens = np.frombuffer(written, np.int64) if written else np.full(slots, self.token)
            first, last = np.flatnonzero(tokens == self.token)[[0, -1]].tolist()
            parts += [replace(span(tokens.tolist()), images=(Placed(first, last + 1, image, grid),)), span([0])]
        return joined(*parts)


def stock_inputs(processor: Processor, tokens: NDArray[np.integer], images: Sequence[Image]) -> dict[str, Any]:
    """What the stock model takes for a sequence with these images. tokens: (tokens,)."""
    each_token = {"input_ids": tokens[None].astype(np.int64), **processor.token_types(tokens[None])}
    return processor.inputs(images) | {name: torch.from_numpy(x) for name, x in each_token.items()}


def _linear(module: nn.Linear, x: Tensor) -> Tensor:
    rows = x.reshape(-1, module.in_features)
    if not onednn.pays(rows, module.weight.T):
        return nn.Linear.forward(module, x)
    y = onednn.matmul(rows, module.weight.T, None)
    return (y if module.bias is None else y.add_(module.bias)).view(*x.shape[:-1], -1)


class _Learned(torch.autograd.Function):
    """The tower keeps nothing. The backward pass reaches it once the language model's activations are gone."""

    @staticmethod
    def forward(ctx: Any, tower: Tower, images: Sequence[Image], anchor: Tensor) -> Tensor:
        """`anchor` stands for the tower's adapters, which autograd does not see yet."""
        ctx.tower, ctx.images = tower, images
        return tower.values(images)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, None]:
        if not grad.is_meta:  # The planner traces the tower apart.
            ctx.tower.backward(ctx.images, grad)
        return None, None, None
