"""Running transformers' own model from its files, in float32 and in little memory."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

from snugtune.families.config import is_encoder
from snugtune.families.modules import expert_stacks, is_projection
from snugtune.families.records import family_of
from snugtune.families.recurrent import keep_to_torch
from snugtune.families.wrappers import backbone_of
from snugtune.model.blueprint import Blueprint, stock_model
from snugtune.model.export import quantized_weights
from snugtune.model.forwards import replace_forward
from snugtune.model.network import Network
from snugtune.model.origin import Origin, adding_lora
from snugtune.ops.device import Device
from snugtune.ops.operands import LogitTransform
from snugtune.private.transformers import init_weights
from snugtune.spec.errors import InputError
from snugtune.storage.adapter import Adapter
from snugtune.storage.tensor_files import fill
from snugtune.storage.weights import Weights

# An embedding of this many rows is read in slices, since some families have a second table of tokens.
_LARGE_TABLE = 2**16


def streamed_run(blueprint: Blueprint) -> "Streamed":
    """A run as it was trained: with its adapter kept apart from the weights, and its logits made in the same way."""
    origin, quantized = Origin(blueprint, Device("cpu")), quantized_weights(blueprint)
    with torch.device("meta"):
        model = replace(blueprint, dtype=torch.float32).stock()

    def slices(name: str) -> Iterator[Tensor]:
        return origin.unmerged(name, torch.float32, quantized.get(name))

    return Streamed(model, slices, origin.has, blueprint.earlier, blueprint.source.record.get("chunked", False))


def streamed_folder(folder: Path, classifier: bool) -> "Streamed":
    """What `from_pretrained` would make of a folder, by transformers' config, class and rules for keys."""
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    with torch.device("meta"):
        model = stock_model(config, classifier, torch.float32)
    weights, tensors = Weights(sorted(folder.glob("*.safetensors")), model), model.state_dict(keep_vars=True)
    found = {id(tensor): name for name, tensor in tensors.items() if name in weights}
    stored = {name: name if name in weights else found.get(id(tensor)) for name, tensor in tensors.items()}
    for name, weight in model.named_parameters():
        if not (key := stored[name]) or weights.shape(key) != weight.shape:
            raise InputError(f"it has no weight {name} of shape {tuple(weight.shape)}")
    return Streamed(
        model,
        lambda name: (part.float() for part in weights.slices(stored[name] or name)),
        lambda name: bool(stored[name]),
    )


class Streamed:
    """`model` is on `meta`. Its large weights are read in slices as they are used, with `adapter` beside them.

    With `chunked`, a language model's logits are made as `Network.head` makes them, and not by the model's own code.
    """

    def __init__(
        self,
        model: Any,
        slices: Callable[[str], Iterator[Tensor]],
        has: Callable[[str], bool],
        adapter: Adapter | None = None,
        chunked: bool = False,
    ) -> None:
        self._chunked = chunked
        self.model, self._slices, self.adapter = model.eval().requires_grad_(False), slices, adapter
        keep_to_torch(model)
        names: dict[Any, str] = {module: name for name, module in model.named_modules()}
        for buffer in model.buffers():
            Network.materialize(buffer, torch.zeros_like(buffer, device="cpu"))
        init_weights(model, *(module for module in names if list(module.buffers(recurse=False))))
        large = set()
        self._unread: dict[Tensor, str] = {}
        for module, name in names.items():
            if getattr(module, "weight", None) is None:  # A tower's modules have none.
                continue
            table = isinstance(module, nn.Embedding) and module.num_embeddings >= _LARGE_TABLE
            if table or module is model.get_input_embeddings():
                # Some models send their tokens to this weight's device, so it must not stay on `meta`.
                module.weight = nn.Parameter(torch.zeros(()).expand(module.weight.shape), False)
                large.add(module.weight)
                replace_forward(module, partial(self._look_up, name))
            elif is_projection(name, module):
                large.add(module.weight)
                self._unread[module.weight] = f"{name}.weight"
                replace_forward(module, partial(self._matmul, name))
        for module, part in expert_stacks(model):
            large.add(module.get_parameter(part))
            replace_forward(module, partial(self._holding, part, f"{names[module]}.{part}", module.forward))
        for name, tensor in model.state_dict(keep_vars=True).items():
            if tensor not in large and (tensor.is_meta or has(name)):
                Network.materialize(tensor, self._whole(name, tensor))

    def _whole(self, name: str, like: Tensor) -> Tensor:
        whole = torch.empty_like(like, device="cpu")
        fill(whole, self._slices(name))
        return whole

    def _matmul(self, name: str, module: Any, x: Tensor) -> Tensor:
        if isinstance(module, nn.Linear):
            y, done = x.new_empty(*x.shape[:-1], module.out_features), 0
            for rows in self._slices(f"{name}.weight"):
                y[..., done : done + len(rows)] = x @ rows.T
                done += len(rows)
        else:
            y = x @ self._whole(f"{name}.weight", module.weight)
        if self.adapter and self.adapter.adapts(name):
            a, b, scale = self.adapter.factors(name)
            y += scale * (x @ a.T) @ b.T
        return y if module.bias is None else y.add_(module.bias)

    def _look_up(self, name: str, module: Any, tokens: Tensor) -> Tensor:
        """Through the module's own code, which may scale, on a table of only the tokens in use."""
        used, places = tokens.unique(return_inverse=True)
        found, done = [], 0
        for rows in self._slices(f"{name}.weight"):
            found.append(rows[used[(used >= done) & (used < done + len(rows))] - done])
            done += len(rows)
        module.weight, module.padding_idx = nn.Parameter(torch.cat(found), False), None
        return type(module).forward(module, places)

    def _holding(self, part: str, name: str, forward: Callable[..., Any], module: Any, *args: Any, **more: Any) -> Any:
        like = module.get_parameter(part)
        whole = self._whole(name, like)
        if self.adapter and self.adapter.adapts(name):
            whole = adding_lora(self.adapter, name, self.model)(whole, 0)
        setattr(module, part, nn.Parameter(whole, False))
        del whole
        output = forward(*args, **more)
        setattr(module, part, like)
        return output

    @torch.no_grad()
    def logits(self, sequences: Sequence[Tensor], at: tuple[Tensor, Tensor] | None = None) -> Tensor:
        """A classifier's, a row each; or a language model's, `at` these rows, in rising order, and positions."""
        try:
            return self._logits_together(sequences, at)
        except (AttributeError, LookupError, RuntimeError, TypeError):  # Not every family takes padded rows.
            return self._logits_one_by_one(sequences, at)

    def _logits_one_by_one(self, sequences: Sequence[Tensor], at: tuple[Tensor, Tensor] | None) -> Tensor:
        """By the plain call that the check at load has proved. It reads the weights once for each sequence."""
        found = []
        with _Reading(self._read):
            for row, tokens in enumerate(sequences):
                if at is not None and self._chunked:
                    hidden = backbone_of(self.model)(input_ids=tokens[None], use_cache=False)[0]
                    found.append(self._head(hidden[0, at[1][at[0] == row]]))
                else:
                    logits = self.model(input_ids=tokens[None]).logits
                    found.append(logits if at is None else logits[0, at[1][at[0] == row]])
        return torch.cat(found)

    def _logits_together(self, sequences: Sequence[Tensor], at: tuple[Tensor, Tensor] | None) -> Tensor:
        config, lengths = self.model.config.get_text_config(), torch.tensor(list(map(len, sequences)))
        used = set(torch.cat(list(sequences)).tolist())
        if not is_encoder(config):
            config.use_cache = False
            config.pad_token_id = next(token for token in range(len(used) + 1) if token not in used)
        tokens = nn.utils.rnn.pad_sequence(list(sequences), batch_first=True, padding_value=config.pad_token_id or 0)
        inputs = {"input_ids": tokens, "attention_mask": (torch.arange(tokens.shape[1]) < lengths[:, None]).long()}
        with _Reading(self._read):
            if at is None:
                return self.model(**inputs).logits
            if self._chunked:
                return self._head(backbone_of(self.model)(**inputs)[0][at])
            with self.model.get_output_embeddings().register_forward_pre_hook(lambda _, hidden: hidden[0][at][None]):
                return self.model(**inputs).logits[0]

    def _head(self, hidden: Tensor) -> Tensor:
        """hidden: (tokens, width). Returns (tokens, vocabulary)."""
        config, output = self.model.config, self.model.get_output_embeddings()
        raw = output(hidden) if output.weight in self._unread else linear(hidden, output.weight, output.bias)
        return LogitTransform(*family_of(config).logit_shape(config)).logits(raw)

    def _read(self, value: Any) -> Any:
        unread = isinstance(value, nn.Parameter) and value in self._unread
        return self._whole(self._unread[value], value) if unread else value


class _Reading(TorchFunctionMode):
    """Reads a linear layer's weight where the model computes with it directly, without calling the layer."""

    def __init__(self, read: Callable[[Any], Any]) -> None:
        super().__init__()
        self._read = read

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        needs_values = func.__name__ not in ("__get__", "__hash__", "empty_like")
        return func(*(map(self._read, args) if needs_values else args), **kwargs or {})
