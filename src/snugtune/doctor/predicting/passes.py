"""Run the stock model on `meta` as the script's trainer would: one training, evaluation or sampling pass."""

import copy
import warnings
from contextlib import nullcontext
from dataclasses import dataclass
from math import prod
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.initialization import no_init_weights

from snugtune.doctor.predicting.standins import Cuda, dress
from snugtune.doctor.predicting.timeline import DEPTH, Allocation, Replay, Timeline
from snugtune.doctor.setup import Net, Setup
from snugtune.private.transformers import has_fused_attention, set_attention

_LOGIT_CHUNK = 4096 * 32768  # tokens x words that a chunked loss holds at once, as TRL's does
_DEPTH_FIELDS = ("num_hidden_layers", "num_decoder_layers", "decoder_layers")
MAX_LAYERS = 1024


@dataclass(frozen=True)
class Weight:
    """A parameter of the traced model: `width` bytes an element, and `copies` like it in the whole model."""

    shape: tuple[int, ...]  # a quantised matrix is one row of bytes
    width: int
    copies: int
    trained: bool
    embedding: bool

    @property
    def size(self) -> int:
        return prod(self.shape) * self.width


class Subject:
    """A stock model cut down to three layers, and dressed as `net` says."""

    def __init__(self, config: Any, net: Net, amp: bool) -> None:
        self.net, self.config = (
            net,
            copy.deepcopy(config.get_text_config() if hasattr(config, "text_config") else config),
        )
        config = self.config
        depths = [depth for name in _DEPTH_FIELDS if (depth := getattr(config, name, None))]
        if max(depths) > MAX_LAYERS:
            raise ValueError(f"it has over {MAX_LAYERS} layers")
        for name in _DEPTH_FIELDS:
            if getattr(config, name, None):
                setattr(config, name, min(getattr(config, name), DEPTH))
        for name in ("layer_types", "mlp_layer_types"):
            if isinstance(vars(config).get(name), list):
                setattr(config, name, getattr(config, name)[:DEPTH])
        config.num_labels, config.pad_token_id = net.labels, 0
        vars(config).pop("quantization_config", None)
        auto = getattr(transformers, f"AutoModelFor{net.head}" if net.head else "AutoModel")
        if net.attention != "eager" and hasattr(config, "attn_logit_softcapping"):
            config.attn_logit_softcapping = None  # fused kernels apply it in place or skip it
        with torch.device("meta"), no_init_weights():
            self.model = auto.from_config(
                config, dtype=getattr(torch, net.dtype), attn_implementation="eager", trust_remote_code=False
            )
        self.model.tie_weights()
        if net.attention != "eager" and has_fused_attention(self.model):
            for module in self.model.modules():
                if hasattr(module, "config"):
                    set_attention(module.config, "sdpa")
        dress(self.model, net, amp)
        stacks = [
            module
            for module in self.model.modules()
            if isinstance(module, nn.ModuleList)
            and len(module) == DEPTH
            and all(isinstance(layer, transformers.GradientCheckpointingLayer) for layer in module)
        ]
        if not stacks and depths[0] > DEPTH:
            stacks = [m for m in self.model.modules() if isinstance(m, nn.ModuleList) and len(m) == DEPTH][:1]
        self.stacks = [(stack, depths[min(index, len(depths) - 1)]) for index, stack in enumerate(stacks)]
        copies = {id(weight): depth - DEPTH + 1 for stack, depth in self.stacks for weight in stack[1].parameters()}
        embeddings = {id(module.weight) for module in self.model.modules() if isinstance(module, nn.Embedding)}
        self.weights = [
            Weight(tuple(p.shape), p.element_size(), copies.get(id(p), 1), p.requires_grad, id(p) in embeddings)
            for p in self.model.parameters()
        ]

    def trace(self, kind: str, setup: Setup) -> Replay:
        """`kind` is the method to run: train, evaluate or generate."""
        self.setup, self.timeline = setup, Timeline("forward" if kind == "train" else kind)
        self.model.train(kind == "train")
        handles = [handle for stack, depth in self.stacks for handle in self.timeline.watch(stack, depth)]
        verbosity = transformers.logging.get_verbosity()
        transformers.logging.set_verbosity_error()
        try:
            with warnings.catch_warnings(action="ignore"):
                self._set_checkpointing(setup.checkpointing and kind == "train")
                for weight in self.model.parameters():
                    resident = kind == "train" and weight.requires_grad and setup.accumulate > 1
                    weight.grad = torch.empty_like(weight) if resident else None
                with self.timeline:
                    outputs = getattr(self, kind)()
        finally:
            transformers.logging.set_verbosity(verbosity)
            for handle in handles:
                handle.remove()
        for stretch in self.timeline.stretches:
            for block, _ in stretch.events:
                block.part = block.part or self._part_of(block)
        replay = self.timeline.replay()
        del outputs
        return replay

    def train(self) -> None:
        setup = self.setup
        loss, outputs = self._loss(setup.rows)
        if not setup.own_loop:
            del outputs
        self.timeline.begin("backward")
        loss.backward()
        for weight in self.model.parameters():
            if weight.grad is not None:
                self.timeline.rename(weight.grad, "gradients")

    def evaluate(self) -> Any:
        setup = self.setup
        with torch.set_grad_enabled(setup.eval_graphs > 0):
            return [self._loss(setup.rows) for _ in range(setup.eval_graphs or 1)]

    def generate(self) -> Any:
        with torch.no_grad():
            return self._forward(self.setup.batch, self.model.base_model, use_cache=True).past_key_values

    def _forward(self, rows: int, model: Any, **inputs: Any) -> Any:
        ids = torch.empty(rows, self.setup.length, dtype=torch.long, device="meta")
        if self.config.is_encoder_decoder and "labels" not in inputs:
            inputs["decoder_input_ids"] = ids
        with self._cuda():
            return model(input_ids=ids, **inputs)

    def _loss(self, rows: int) -> tuple[Tensor, Any]:
        setup, net = self.setup, self.net
        tokens = torch.empty(rows, setup.length, dtype=torch.long, device="meta")
        cache = {"use_cache": setup.cache} if net.writes_text else {}
        if not net.head or (setup.chunked_loss and net.head == "CausalLM"):
            hidden = self._forward(rows, self.model.base_model, **cache)[0]
            if net.head:
                chunk = min(_LOGIT_CHUNK // self.config.vocab_size, tokens.numel())
                hidden.new_empty(2, chunk, self.config.vocab_size, dtype=torch.float32)
            return hidden.float().sum(), None
        if setup.objective in ("plain", "reward"):
            labels = {"labels": tokens[:, 0] if net.head == "SequenceClassification" else tokens}
            if net.head == "QuestionAnswering":
                labels = {"start_positions": tokens[:, 0], "end_positions": tokens[:, 0]}
            out = self._forward(rows, self.model, **labels, **cache)
            return out.loss, [self._as_returned(value) for name, value in out.items() if name != "loss"]
        scored = {"logits_to_keep": setup.new_tokens + 1} if setup.objective == "grpo" else {}
        logits = self._as_returned(self._forward(rows, self.model, **scored, **cache).logits)
        loss = logits[:, :-1].log_softmax(-1).gather(2, tokens[:, : logits.shape[1] - 1, None]).sum()
        if setup.objective == "ppo":  # its entropy figure is taken with autograd on
            return loss, (logits, logits.logsumexp(-1) - (logits.softmax(-1) * logits).sum(-1))
        if setup.objective == "dpo":
            with torch.no_grad():
                self._as_returned(self._forward(rows, self.model, **cache).logits)[:, :-1].log_softmax(-1)
        return loss, logits

    def _as_returned(self, value: Any) -> Any:
        return value.float() if isinstance(value, Tensor) and returns_fp32(self.setup) else value

    def _cuda(self) -> Cuda:
        return Cuda(self.net, self.config.model_type, self.setup.amp)

    def _set_checkpointing(self, on: bool) -> None:
        if not self.model.supports_gradient_checkpointing:
            return
        name = "activation" if hasattr(self.model, "activation_checkpointing_enable") else "gradient"
        if on:
            options = {"use_reentrant": False, "preserve_rng_state": False}
            getattr(self.model, f"{name}_checkpointing_enable")(
                options | {"context_fn": lambda: (nullcontext(), self._cuda())}
            )
        else:
            getattr(self.model, f"{name}_checkpointing_disable")()

    def _part_of(self, block: Allocation) -> str:
        shape, length = block.shape, self.setup.length
        if (
            len(shape) > 2
            and shape[-2:] == (length, length)
            and prod(shape[:-2]) % self.config.num_attention_heads == 0
        ):
            return "attention scores"
        if len(shape) > 1 and shape[-1] == self.config.vocab_size and shape[0] != self.config.hidden_size:
            return "logits"
        if len(shape) == 2 and shape[-1] == self.config.vocab_size and shape[0] % length == 0:
            return "logits"
        return "activations"


def returns_fp32(setup: Setup) -> bool:
    """Accelerate turns outputs into fp32 under mixed precision, and before 4.46 decoders did so themselves."""
    return bool(setup.amp and not setup.own_loop) or (setup.net.transformers < (4, 46) and setup.net.writes_text)
