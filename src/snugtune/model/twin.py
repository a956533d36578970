"""A small random clone of a model, run by transformers alone: what the check at load compares with."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from snugtune.data.cuts import joined
from snugtune.data.example import Example, Placed, Span
from snugtune.data.images.image import Image
from snugtune.families.clone import clone_makers
from snugtune.families.records import layers_of, stand_ins
from snugtune.families.recurrent import keep_to_torch
from snugtune.families.vision import IMAGE_TOKEN, with_small_tower
from snugtune.families.wrappers import towers_of, vision_towers_of
from snugtune.model.blueprint import Blueprint
from snugtune.model.forwards import replace_forward
from snugtune.model.network import Network
from snugtune.model.tower import stock_inputs
from snugtune.private.transformers import init_weights
from snugtune.spec.tasks import REWARD, SFT
from snugtune.storage.source import Source

TOLERANCE = 2e-3
MOST_WEIGHTS = 50_000_000
_SIDE = 96  # pixels, for the images of the check
_MASKED = -1e3  # No random weight gives a logit as low as this.


class TooLarge(Exception):
    """No clone is small enough to check."""


class Twin:
    """The stock model with its outputs and gradients on a few rows. Of layers that are alike, only the first runs."""

    def __init__(self, blueprint: Blueprint, config: Any, skips: bool) -> None:
        task = (REWARD if blueprint.classifier else SFT).name
        job = blueprint.job.but(quantize="none", add_tokens=(), lora_targets=(), lora_dropout=0.0, task=task)
        if load := blueprint.images:
            config = with_small_tower(config)
            processor = replace(load.processor, config=config, max_size=_SIDE)
            blueprint = replace(blueprint, images=replace(load, processor=processor, total=2**20))
        self.blueprint = replace(
            blueprint, job=job, source=Source("clone", config), dtype=torch.float32, labels=(), vocabulary=0
        )
        self.blueprint = replace(self.blueprint, fresh_rows=(), trainable=True)
        with torch.device("meta"):
            self.model = self.blueprint.stock("eager").eval()
        self.layers = layers_of(self.model)
        self.stand_ins = stand_ins(self.layers) if skips else list(range(len(self.layers)))
        self.skipped = {layer.index for layer in self.layers} - set(self.stand_ins)
        self._randomize()
        self._skip_layers()
        keep_to_torch(self.model)
        self._tokens = self._usable_tokens()
        self.examples = [
            Example(self.span(3, False), (self.span(11),)),
            Example(self.span(9, False), (self.span(4), self.span(7))),
        ]
        if blueprint.images:
            text = partial(self.span, 3, False)
            trunk = joined(text(), self._image(_SIDE, 64), text(), self._image(64, _SIDE), text())
            self.examples[1] = replace(self.examples[1], trunk=trunk)
        self.loops = self._loops()
        self.outputs = torch.cat([self.run(each.trunk, branch) for each in self.examples for branch in each.branches])
        backward(self.outputs)
        if not self.outputs.isfinite().all():
            raise ValueError("its outputs are not finite")

    def _randomize(self) -> None:
        """The skipped layers stay on `meta`, apart from what they share with the others."""
        idle = {module for index in self.skipped for module in self.layers[index].module.modules()}
        idle.difference_update(*(self.layers[index].module.modules() for index in set(self.stand_ins)))
        used = vision_towers_of(self.model) if self.blueprint.images else []
        idle.update(*(self.model.get_submodule(name).modules() for name in towers_of(self.model) if name not in used))
        for name in used:
            self.model.get_submodule(name).requires_grad_(self.blueprint.tunes_vision)
        modules = [module for module in self.model.modules() if module not in idle]
        weights = dict.fromkeys(weight for module in modules for weight in module.parameters(recurse=False))
        if sum(weight.numel() for weight in weights) > MOST_WEIGHTS:
            raise TooLarge
        for tensor in (*weights, *(buffer for module in modules for buffer in module.buffers(recurse=False))):
            Network.materialize(tensor, torch.zeros_like(tensor, device="cpu"))
        with torch.no_grad():
            init_weights(self.model, *reversed(modules))
            for weight in weights:  # They must be large enough for attention and caps to have an effect.
                if weight.ndim > 1 and weight.is_floating_point():
                    weight.normal_(std=weight.shape[-1] ** -0.5)
                elif weight.is_floating_point():
                    weight.add_(torch.randn_like(weight), alpha=0.1)
            for module in modules:  # A new recurrent state fades within a token, where a leak between rows would hide.
                if isinstance(getattr(module, "A_log", None), Tensor):
                    module.A_log.normal_(mean=-3, std=0.5)

    def _skip_layers(self) -> None:
        """A skipped layer hands its input on, with whatever else the last layer that ran returned."""
        last: list[Any] = [None]

        def hand_on(module: nn.Module, *args: Any, **options: Any) -> Any:
            hidden = args[0] if args else options["hidden_states"]
            return hidden if isinstance(last[0], Tensor) else (hidden, *last[0][1:])

        for layer in self.layers:
            if layer.index in self.skipped:
                replace_forward(layer.module, hand_on)
            else:
                layer.module.register_forward_hook(lambda _, __, output: last.__setitem__(0, output))

    @torch.no_grad()
    def _usable_tokens(self) -> Tensor:
        """Those that rows are made of: none that the model cuts from its logits or masks, since those have no loss."""
        tokens = torch.arange(self.model.config.get_text_config().vocab_size, dtype=torch.int32)
        if not self.blueprint.classifier:
            logits = self.model(input_ids=tokens[None, 3:6].long(), use_cache=False).logits[0, -1, : len(tokens)]
            tokens = tokens[: len(logits)][~(logits < _MASKED)]
        return tokens[(tokens >= 3) & (tokens != (IMAGE_TOKEN if self.blueprint.images else 0))]

    def _loops(self) -> bool:
        calls: list[nn.Module] = []
        with ExitStack() as hooks, torch.no_grad():
            for layer in self.layers:
                hooks.enter_context(layer.module.register_forward_pre_hook(lambda module, _: calls.append(module)))
            self.run(self.span(2), self.span(1))
        return len(set(calls)) < len(calls)

    @torch.no_grad()
    def generates_as_it_trains(self) -> bool:
        """Whether the model's own loop and cache give the logits of a whole pass. Not all of transformers' do."""
        prompt = torch.from_numpy(self.span(8).tokens).long()[None]
        settings = {"max_new_tokens": 3, "do_sample": False, "use_cache": True, "eos_token_id": None}
        try:
            made = self.model.generate(
                prompt, attention_mask=torch.ones_like(prompt), return_dict_in_generate=True, output_logits=True,
                **settings,
            )  # fmt: skip
            whole = self.model(input_ids=made.sequences, use_cache=False).logits[0, -4:-1]
            return bool((torch.cat(made.logits) - whole).norm() <= TOLERANCE / 10 * whole.norm())
        except Exception:  # However the cache fails, sampling can do without it.
            return False

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        """Those that have values, by name."""
        weights = self.model.named_parameters(remove_duplicate=False)
        buffers = self.model.named_buffers(remove_duplicate=False)
        return {name: tensor for name, tensor in (*weights, *buffers) if not tensor.is_meta}

    def span(self, length: int, trained: bool = True) -> Span:
        tokens = self._tokens[torch.randint(len(self._tokens), (length,))]
        return Span(tokens.numpy(), np.full(length, trained))

    def _image(self, width: int, height: int) -> Span:
        assert self.blueprint.images
        image = Image.blank(width, height, width)
        slots, grid, _ = self.blueprint.images.processor.extent(image)
        return Span(np.full(slots, IMAGE_TOKEN, np.int32), np.zeros(slots, bool), (Placed(0, slots, image, grid),))

    def run(self, trunk: Span, branch: Span) -> Tensor:
        """A classifier's score, or the log-probabilities of the branch's tokens."""
        tokens = torch.from_numpy(np.concatenate([trunk.tokens, branch.tokens])).long()
        inputs: dict[str, Any] = {"input_ids": tokens[None]} | ({} if self.blueprint.encoder else {"use_cache": False})
        if trunk.images and (load := self.blueprint.images):
            inputs |= stock_inputs(load.processor, tokens.numpy(), [each.image for each in trunk.images])
        logits = self.model(**inputs).logits[0]
        if self.blueprint.classifier:
            return logits
        return logits[len(trunk) - 1 : -1].log_softmax(-1).gather(1, tokens[len(trunk) :, None])[:, 0]


def twin_makers(blueprint: Blueprint) -> Iterator[Callable[[], Twin]]:
    """In the order to try them in. Some models cannot do without any of their layers."""
    for make in clone_makers(blueprint.source.config):
        for skips in (True, False):
            yield partial(lambda make, skips: Twin(blueprint, make(), skips), make, skips)


def backward(outputs: Tensor) -> None:
    """Each output has its own weight in the loss, so that errors do not cancel."""
    (outputs * torch.linspace(1, 2, len(outputs))).sum().backward()
