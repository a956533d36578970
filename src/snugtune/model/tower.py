"""The vision tower: it encodes an image at a time. While it is frozen, its latest features wait in host memory."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from snugtune.data.example import Example, Placed, Span
from snugtune.data.images.image import Image
from snugtune.model.forwards import replace_forward
from snugtune.model.skeleton import Skeleton
from snugtune.model.streaming import Place, move
from snugtune.spec.errors import InputError
from snugtune.spec.plan import Plan
from snugtune.spec.sizes import GiB, MiB

LEAST_KEPT, MOST_KEPT = 128 * MiB, 2 * GiB  # of features; between the two, an update's worth


class Tower:
    """An image's features are (layers, slots, width): first its embeddings, then what deepstack adds to each layer."""

    def __init__(self, skeleton: Skeleton) -> None:
        blueprint, model = skeleton.blueprint, skeleton.model
        assert blueprint.images
        self.load, self.processor, self.dtype = blueprint.images, blueprint.images.processor, blueprint.dtype
        self.backbone, self.layers, self.device = skeleton.backbone, skeleton.wrapped, skeleton.wrapped.device
        self.modules = [model.get_submodule(name) for name in skeleton.towers]
        frozen = [w for w in chain(*(module.parameters() for module in self.modules)) if not w.requires_grad]
        self.weights = frozen[1:]  # These may leave the device. transformers reads the model's device off the first.
        self.learns, self._adapters = blueprint.tunes_vision, skeleton.adapters
        self.in_block: Callable[[], AbstractContextManager[Any]] = nullcontext  # A trace changes how a block attends.
        lists = [each for each in skeleton.tower_modules().values() if isinstance(each, nn.ModuleList)]
        for block in max(lists, key=len) if self.learns else ():
            replace_forward(block, self._recomputed)
        self.token: int = model.config.image_token_id
        taps = getattr(model.config.vision_config, "deepstack_visual_indexes", ())
        self.depth = 1 + len(taps) * model.config.model_type.startswith("qwen3_vl")
        self.width: int = model.config.get_text_config().hidden_size
        self.slot_bytes = self.depth * self.width * self.dtype.itemsize
        update = (blueprint.job.batch_size or 1) * self.load.most * self.slot_bytes
        self.room = min(self.load.total * self.slot_bytes, max(LEAST_KEPT, min(update, MOST_KEPT)))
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

    def encode(self, inputs: dict[str, Any]) -> Tensor:
        """One image's features, from the processor's `inputs`."""
        for module in self.modules:
            module.eval()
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
            for image, own in sums.items():
                self._encoded(image).backward(own)

    @torch.no_grad()
    def values(self, images: Sequence[Image]) -> Tensor:
        if self.weights[0].is_meta:
            slots = sum(self.processor.extent(image).slots for image in images)
            return torch.empty(self.depth, slots, self.width, dtype=self.dtype, device="meta")
        kept = OrderedDict[str, Tensor]() if self.learns and self._adapters.mode[0] else self._kept
        found = {image.key: kept[image.key] for image in images if image.key in kept}
        if new := {image.key: image for image in images if image.key not in found}:
            with self._on_the_device():
                found |= {key: self._encoded(image).cpu() for key, image in new.items()}
        for key, each in found.items():
            kept[key] = each
            kept.move_to_end(key)
        held = sum(each.nbytes for each in kept.values())
        while held > self.room:
            held -= kept.popitem(last=False)[1].nbytes
        return torch.cat([found[image.key] for image in images], 1).to(self.device.torch)

    def _encoded(self, image: Image) -> Tensor:
        inputs = {name: torch.as_tensor(x).to(self.device.torch) for name, x in self.processor.inputs([image]).items()}
        features = self.encode(inputs | {"pixel_values": inputs["pixel_values"].to(self.dtype)})
        self.device.trim_heap()
        if features.shape[:2] != (self.depth, slots := self.processor.extent(image).slots):
            raise InputError(
                f"The tower gave {features.shape[1]:,} features for an image of {image.width} x {image.height}, which "
                f"has {slots:,} tokens.\nCheck that the image processor's file belongs to this model."
            )
        return features

    def with_stand_ins(self, example: Example) -> Example:
        """With as many of the largest image in its trunk as a row can have."""
        trunk, largest = example.trunk, self.load.largest
        slots, grid = self.processor.extent(largest)
        tokens, images = np.where(trunk.tokens == self.token, 0, trunk.tokens).astype(np.int32), []
        for start in range(1, len(trunk) - slots, slots + 1)[: -(-self.load.most // slots)]:
            tokens[start : start + slots] = self.token
            images.append(Placed(start, start + slots, Image.blank(largest.width, largest.height, len(trunk)), grid))
        return replace(example, trunk=Span(tokens, trunk.trained & (tokens != self.token), tuple(images)))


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
