"""A transformers model as objectives see it: packs in, log-probabilities or scores out."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from itertools import chain
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import embedding

from snugtune import families
from snugtune.data.example import Example
from snugtune.data.pack import Pack, pack
from snugtune.fused.layer import normed
from snugtune.model.blueprint import Blueprint
from snugtune.model.captured import Captured
from snugtune.model.sharding import Sharding
from snugtune.model.stages import Attentions, Stack, tile
from snugtune.ops import choice
from snugtune.ops.attention import Attention, Blocks, Forest
from snugtune.ops.device import Device
from snugtune.ops.joined import parts_of
from snugtune.ops.logprobs import Head, token_logprobs
from snugtune.ops.masks import token_keys
from snugtune.ops.plain import LogitTransform, Plain
from snugtune.ops.shards import local
from snugtune.spec.errors import InputError
from snugtune.spec.job import SAMPLING_TASKS
from snugtune.spec.kernels import ALL_PLAIN, PLAIN, Kernels
from snugtune.spec.plan import Plan

VALUE_HEAD = "value_head.safetensors"
T = TypeVar("T")


class Network:
    """Built on `meta`; `loading.load` gives it weights."""

    def __init__(self, blueprint: Blueprint, device: Device) -> None:
        self.blueprint, self.device = blueprint, device
        self.skeleton = blueprint.skeleton()
        self.model = self.skeleton.model
        self.config = self.model.config
        if blueprint.packed:
            families.use_own_attention(self.model)
        families.keep_experts_grouped(self.model)
        # A pack has no padding, and looking for some would make the card wait.
        self.model.base_model.warn_if_padding_and_no_attention_mask = lambda *_: None
        layers = list(self.skeleton.layers)
        windows = [families.window_of(self.config, index) for index in range(len(layers))]
        self.stack = Stack(layers, windows, device, blueprint.fused)
        self.dropouts = families.dropouts(self.config)
        self.has_experts = families.has_experts(self.model)
        self.embedding = self.model.get_input_embeddings()
        self.value_head = None
        if blueprint.job.task == "ppo" and blueprint.trainable:
            self.value_head = nn.Linear(self.model.get_output_embeddings().in_features, 1, device="meta")
        self.tokenizer: Any = None  # for objectives that turn answers into text
        self.end_tokens: tuple[int, ...] = ()
        self.sharding: Sharding | None = None
        self.uninterrupted: Callable[[], AbstractContextManager[None]] = nullcontext  # the loop holds signals back
        self.swapped: list[tuple[Tensor, Tensor]] = []  # weights that hold the reference's values, and their own
        self._host_embeddings = False
        self._dropout_seed: int | None = None
        self._captured: Captured | None = None
        self._starting: list[Tensor] | None = None

    @property
    def plan(self) -> Plan:
        return self.stack.plan

    @property
    def kernels(self) -> Kernels:
        return self.device.kernels if self.plan.kernels else ALL_PLAIN

    @property
    def shares_prompts(self) -> bool:
        return self.blueprint.packed and not self.blueprint.encoder

    def trained(self) -> dict[str, nn.Parameter]:
        extra = self.value_head.named_parameters("value_head") if self.value_head else ()
        return {name: weight for name, weight in chain(self.model.named_parameters(), extra) if weight.requires_grad}

    def tensors(self) -> list[Tensor]:
        extra = self.value_head.parameters() if self.value_head else ()
        return [*self.model.parameters(), *self.model.buffers(), *extra]

    # Placement

    def can_host_embeddings(self) -> bool:
        output = self.model.get_output_embeddings()
        tied = output is not None and output.weight is self.embedding.weight
        return not tied and not self.embedding.weight.requires_grad

    def hosted(self, plan: Plan) -> set[Tensor]:
        """The model's tensors that `plan` keeps in host memory."""
        streamed = {weight for stage in self.stack.stages[: plan.streamed] for weight in stage.weights}
        return streamed | ({*self.embedding.parameters(), *self.embedding.buffers()} if plan.host_embeddings else set())

    @staticmethod
    def materialize(tensor: Tensor, value: Tensor) -> None:
        """Give a `meta` tensor real storage. It stays the same object, so tied weights stay tied."""
        if tensor.is_meta:
            parameter = isinstance(tensor, nn.Parameter)
            torch.utils.swap_tensors(tensor, nn.Parameter(value, tensor.requires_grad) if parameter else value)
        else:
            tensor.data = value

    def unshardable(self) -> set[nn.Parameter]:
        """The small weights that every process keeps whole."""
        adapters = (w for name, w in self.model.named_parameters() if ".lora_" in name or ".earlier_" in name)
        heads = (head.parameters() for head in (*self.skeleton.heads.values(), self.value_head) if head is not None)
        return {*adapters, *chain(*heads)}

    def allocating(self, plan: Plan) -> Iterator[set[Tensor]]:
        """Make room for the tensors where `plan` wants them, keeping the values of those that have any.

        It yields them a layer at a time, to be filled before they are sharded, so that no process holds them all.
        """
        if plan.shards > 1:
            self.sharding = Sharding(self.model, self.unshardable(), self.device, plan.shards)
        hosted = set() if self.sharding else self.hosted(plan)
        layers = [{*stage.layer.parameters(), *stage.layer.buffers()} for stage in self.stack.stages]
        for stage, tensors in zip(
            [*self.stack.stages, None], [*layers, set(self.tensors()).difference(*layers)], strict=True
        ):
            blocks: list[Any] = [block for block in (stage.blocks if stage else ()) if len(block) > 1]
            for block in blocks + [[tensor] for tensor in tensors.difference(*blocks)]:
                first = block[0]
                shape = (sum(map(len, block)), *first.shape[1:]) if len(block) > 1 else first.shape
                whole = self.device.empty(shape, first.dtype, host=first in hosted)
                for tensor, room in zip(block, parts_of(whole, block), strict=True):
                    self.materialize(tensor, room if tensor.is_meta else room.copy_(tensor.detach()))
            yield tensors
            if stage:
                stage.streamed = stage.index < plan.streamed
            if self.sharding and stage:
                stage.weights, stage.blocks = [], []  # FSDP2 brings them, from the host too
                self.sharding.shard(stage.layer, stage.streamed)
            elif self.sharding:
                self.sharding.shard(self.sharding.root)
        self._host_embeddings = plan.host_embeddings
        self.place(plan)

    def place(self, plan: Plan) -> None:
        self._captured = None  # its graphs know where the tensors were
        if plan.host_embeddings != self._host_embeddings:
            for tensor in (*self.embedding.parameters(), *self.embedding.buffers()):
                tensor.data = self.device.moved(tensor.data, host=plan.host_embeddings)
            self._host_embeddings = plan.host_embeddings
        vars(self.embedding).pop("forward", None)
        if plan.host_embeddings:
            self.embedding.forward = self._look_up_on_host
        self.stack.place(plan)
        tile(self.model.base_model, plan)
        if self.blueprint.fused:
            last = self.model.get_submodule(self.skeleton.prefix.rpartition(".")[0]).norm
            last.forward = partial(normed, last, self.stack.ops)
        ops = self.stack.ops
        for projection in self.skeleton.projections.values():  # the compiler fuses plain operations by itself
            projection.ops = Plain(ops.on_card, ops.multiplies_fp8, ops.upcasts) if plan.compiled else ops

    def _look_up_on_host(self, tokens: Tensor) -> Tensor:
        table = self.embedding
        return type(table).forward(table, tokens.to(table.weight.device)).to(self.device.torch)

    # Modes

    def set_dropout(self, key: Sequence[int], *, own: bool = True) -> None:
        """`key` decides fused layers' draws, and () turns dropout off. `own` is the model's, beside the adapters'."""
        on, own = bool(key), own and bool(self.dropouts)
        self.stack.seeds = np.random.default_rng([len(key), *key])
        drops = on and self.blueprint.fused and self.blueprint.job.lora_dropout and self.device.is_card
        self._dropout_seed = int(np.random.default_rng(key).integers(2**30)) if drops else None
        if own or self.blueprint.job.lora_dropout:
            self.model.train(on and own)
            for module in chain(self.skeleton.layers, self.skeleton.projections.values()):
                module.training = on

    def token_keys(self, packed: Pack) -> NDArray[np.int32] | None:
        """What the masks of fused layers' dropout follow from, while it is on and this is a card."""
        seed = self._dropout_seed
        return None if seed is None else token_keys(packed.tokens, packed.positions, packed.trees, seed)

    def remember_start(self) -> None:
        """Keep a copy of the trained weights in host memory, for `reference`."""
        self._starting = [self.device.moved(local(weight), host=True) for weight in self.replaced_weights()]

    def replaced_weights(self) -> list[nn.Parameter]:
        """The trained weights that switching the adapter off does not undo."""
        return [
            weight for name, weight in self.model.named_parameters() if weight.requires_grad and "lora_" not in name
        ]

    @contextmanager
    def reference(self) -> Iterator[None]:
        """Be the model that the run started from: the trained adapter off, and remembered weights swapped in."""
        adapted = [projection for projection in self.skeleton.projections.values() if projection.enabled]
        try:
            for projection in adapted:
                projection.enabled = False
            with self.uninterrupted():
                for weight, waiting in zip(self.replaced_weights(), self._starting or (), strict=False):
                    _exchange(weight, waiting)
                    self.swapped.append((weight, waiting))
            yield
        finally:
            with self.uninterrupted():
                self.stack.settle()
                while self.swapped:
                    _exchange(*self.swapped[-1])
                    self.swapped.pop()
                for projection in adapted:
                    projection.enabled = True

    # Passes

    def in_step(self, work: Callable[[], T]) -> T:
        """Do work that runs the model. Where it is sharded, all processes must run it equally often."""
        return self.sharding.root(work) if self.sharding else work()

    def size(self, example: Example) -> int:
        """The tokens that it takes up in a pack."""
        repeats = 0 if self.shares_prompts else max(0, len(example.branches) - 1)
        return len(example) + repeats * len(example.trunk)

    def pack(self, examples: Sequence[Example]) -> Pack:
        for example in examples:  # on a card, the lookup would end in an assert that names nothing
            highest = max(int(span.tokens.max()) for span in (example.trunk, *example.branches))
            if highest >= len(self.embedding.weight):
                raise InputError(
                    f"Row {example.row}{' of ' * bool(example.file)}{example.file} has the token id {highest:,}, but "
                    f"this model has {len(self.embedding.weight):,} tokens. Tokenise with the model's own tokenizer."
                )
        return pack(examples, share=self.shares_prompts)

    def attentions(self, packed: Pack) -> Attentions:
        longest = int(packed.positions.max()) + 1

        @cache
        def within(window: int | None) -> Attention:
            return self.attention_over(
                Forest(packed.positions, packed.ends, packed.trees, not self.blueprint.encoder, window)
            )

        return lambda stage: within(stage.window if stage.window and stage.window < longest else None)

    def attention_over(self, forest: Forest, captured: bool = False) -> Attention:
        """The fastest that serves. Only `Blocks` has dropout."""
        size, capped = families.head_size(self.config), bool(families.attention_cap(self.config))
        drops = self.model.training and any("att" in name for name in self.dropouts)
        if drops or not self.plan.kernels:
            return Blocks(forest, self.device, self.blueprint.dtype, capped)
        if captured:
            return choice.captured_attention(forest, self.device, self.blueprint.dtype, size, capped)
        return choice.attention_over(forest, self.device, self.blueprint.dtype, size, capped, traced=self.plan.compiled)

    def run(
        self,
        module: nn.Module,
        tokens: Tensor,
        positions: Tensor | None,
        attentions: Attentions,
        keys: Tensor | None = None,
        types: Tensor | None = None,
    ) -> Any:
        """Call the model or its backbone on (rows, tokens), each layer attending as `attentions` says."""
        options: dict[str, Any] = {} if self.blueprint.encoder else {"use_cache": False}
        if positions is not None:
            options["position_ids"] = positions + families.first_position(self.config)
        if types is not None:
            options["token_type_ids"] = types
        self.stack.attentions, self.stack.keys = attentions, keys
        try:
            return module(input_ids=tokens, **options)
        finally:
            self.stack.attentions = self.stack.keys = None
            self.stack.settle()

    def can_capture(self) -> bool:
        """Whether training passes can be CUDA graphs. Their memory stays taken, which would leave none to sample in."""
        blueprint, size = self.blueprint, families.head_size(self.config)
        adapters_alone = blueprint.trainable and not self.embedding.weight.requires_grad
        attends = choice.can_be_captured(self.device, size, bool(families.attention_cap(self.config)))
        fused = all(stage.fused for stage in self.stack.stages) and attends and self.device.kernels.graphs != PLAIN
        steady = not families.rotation_switches(self.config, 2**62)  # else it reads the longest position back
        return adapters_alone and fused and steady and blueprint.job.task not in SAMPLING_TASKS

    def _outputs(self, module: nn.Module, packed: Pack) -> list[Tensor]:
        if self.plan.captured and len(packed) <= self.plan.tokens and not self.embedding.weight.is_meta:
            self._captured = self._captured or Captured(self)
            return [self._captured(packed)[None]]
        tokens = self.device.put(packed.tokens)[None]
        marks = packed.token_types() if getattr(self.config, "type_vocab_size", 0) > 1 else None
        types = None if marks is None else self.device.put(marks)[None]
        if self.blueprint.packed:
            positions, keys = self.device.put(packed.positions)[None], self.token_keys(packed)
            on_device = None if keys is None else self.device.put(keys)
            return [self.run(module, tokens, positions, self.attentions(packed), on_device, types)[0]]
        rows = [slice(tree[0], tree[-1]) for tree in packed.trees]
        return [
            self.run(module, tokens[:, r], None, None, types=None if types is None else types[:, r])[0] for r in rows
        ]

    def _rows(self, packed: Pack, indices: np.ndarray) -> Tensor:
        outputs = self._outputs(self.model.base_model if self.blueprint.chunked else self.model, packed)
        hidden = outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)
        return embedding(self.device.put(indices), hidden.squeeze(0))  # unlike indexing, its gradient is deterministic

    def hidden(self, packed: Pack) -> Tensor:
        """For each trained token, the hidden state that predicts it."""
        return self._rows(packed, packed.readers)

    def outputs(self, packed: Pack) -> Tensor:
        """A classifier's scores, or the hidden state of every token."""
        return self.scores(packed) if self.blueprint.classifier else self._rows(packed, np.arange(len(packed)))

    def head(self, temperature: float = 1.0) -> Head:
        if not self.blueprint.chunked:
            return Head(None, None, LogitTransform(temperature=temperature), self.stack.ops)
        output = self.model.get_output_embeddings()
        shape = LogitTransform(*families.logit_shape(self.config), temperature)
        return Head(output.weight, output.bias, shape, self.stack.ops)

    def logprobs(
        self, packed: Pack, hidden: Tensor | None = None, *, temperature: float = 1.0, entropy: bool = False
    ) -> tuple[Tensor, Tensor]:
        """For each trained token, its log-probability and (if asked) the entropy where it was chosen."""
        return token_logprobs(
            self.hidden(packed) if hidden is None else hidden,
            self.device.put(packed.targets),
            self.head(temperature),
            self.plan.chunk,
            entropy=entropy,
            between=self.device.trim_heap,
        )

    def scores(self, packed: Pack) -> Tensor:
        """A classifier's logits, (sequences, labels), in float32."""
        if not self.blueprint.encoder:
            return self.model.score(self._rows(packed, packed.lasts).float())
        base = self.model.base_model

        def one_token_each(module: nn.Module, inputs: Any, output: Any) -> None:
            # The model's own head then takes the pack for a batch of one-token rows.
            hidden = output.last_hidden_state
            if self.blueprint.packed:
                lengths = (packed.lasts - packed.firsts + 1).tolist()
                hidden = families.pooled(self.config, hidden[0], self.device.put(packed.firsts), lengths)[:, None]
            if getattr(base, "pooler", None) is not None:
                output.pooler_output = base.pooler(hidden).float()
            output.last_hidden_state = hidden.float()

        with base.register_forward_hook(one_token_each):
            return torch.cat(self._outputs(self.model, packed))


@torch.no_grad()
def _exchange(weight: Tensor, waiting: Tensor) -> None:
    weight = local(weight)
    current = weight.to(waiting.device, copy=True)
    weight.copy_(waiting)
    waiting.copy_(current)
