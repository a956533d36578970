"""A model's stored weights under the names that its class uses, a slice at a time."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from snugtune.private import transformers_loading as loading
from snugtune.storage.tensor_files import TensorFiles, row_slices

_QUANTIZED = ".quant_state.bitsandbytes__"


class Weights:
    """A checkpoint's weights, under the names that `model`, the stock model on `meta`, gives them.

    Old names, and MoE experts that are stored one by one, are converted by transformers' own rules.
    """

    def __init__(self, paths: Sequence[Path], model: Any) -> None:
        self.files = TensorFiles(paths)
        self._model, prefix = model, model.base_model_prefix
        self.expected: dict[str, Tensor] = model.state_dict()
        self.tied: dict[int, list[str]] = {}  # all the names of each tensor, by its id
        for name, tensor in model.state_dict(keep_vars=True).items():
            self.tied.setdefault(id(tensor), []).append(name)
        rules = loading.get_model_conversion_mapping(model)
        self._renamings = renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
        self._converters = {pattern: rule for rule in converters for pattern in rule.source_patterns}
        self._keys: dict[str, str] = {}
        self._parts: dict[str, list[tuple[str, str]]] = defaultdict(list)
        self._made_with: dict[str, str] = {}
        self._four_bit = {key.partition(_QUANTIZED)[0] for key in self.files.shapes if _QUANTIZED in key}
        for key in sorted(self.files.shapes, key=loading.dot_natural_key):
            name, pattern = loading.rename_source_key(key, renamings, converters, prefix, self.expected)
            if name not in self.expected and key in self.expected:
                name, pattern = key, None
            if name in self.expected and pattern is None:
                self._keys[name] = key
            elif name in self.expected:
                self._parts[name].append((key, pattern))
                first, *others = self._converters[pattern].target_patterns
                self._made_with |= {name: name} | {name.replace(first, other): name for other in others}

    def __contains__(self, name: str) -> bool:
        return name in self._keys or name in self._made_with

    def shape(self, name: str) -> tuple[int, ...]:
        as_stored = name in self._keys and not self.is_quantized(name)
        return self.files.shapes[self._keys[name]] if as_stored else tuple(self.expected[name].shape)

    def is_quantized(self, name: str) -> bool:
        return self._keys.get(name) in self._four_bit

    def slices(self, name: str) -> Iterator[Tensor]:
        if name in self._keys and not self.is_quantized(name):
            yield from self.files.slices(self._keys[name])
        else:
            whole = self._converted(name) if name in self._made_with else self._dequantized(name)
            yield from (whole[rows] for rows in row_slices(whole.shape))

    def codes_and_scales(self, name: str) -> tuple[Tensor, Tensor]:
        from bitsandbytes.functional import dequantize_blockwise

        codes, state = self._stored(self._keys[name])
        scales = dequantize_blockwise(state.absmax, state.state2) + state.offset if state.nested else state.absmax
        return codes.view(-1).view(torch.uint8), scales.float()

    def _stored(self, key: str) -> tuple[Tensor, Any]:
        from bitsandbytes.functional import QuantState

        parts = {part: self.files.read(part) for part in self.files.shapes if part.startswith(f"{key}.")}
        return self.files.read(key), QuantState.from_dict(parts, torch.device("cpu"))

    def _dequantized(self, name: str) -> Tensor:
        whole = self._read(self._keys[name])
        owner = self._model.get_submodule(name.rpartition(".")[0])
        return whole if isinstance(owner, torch.nn.Linear) else whole.T.contiguous()

    def _read(self, key: str) -> Tensor:
        if key not in self._four_bit:
            return self.files.read(key)
        from bitsandbytes.functional import dequantize_4bit

        return dequantize_4bit(*self._stored(key))

    def _converted(self, name: str) -> Tensor:
        first = self._made_with[name]
        parts = self._parts[first]
        converter = deepcopy(self._converters[parts[0][1]])
        for key, pattern in parts:
            converter.add_tensor(first, key, pattern, partial(self._read, key))
        made = converter.convert(first, model=self._model, config=self._model.config)[name]
        return made[0] if isinstance(made, list) else made
