"""A transformers model as objectives see it: packs in, log-probabilities or scores out."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import cache, partial
from itertools import chain
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import embedding

from snugtune.data.example import Example
from snugtune.data.lengths import shape_of as example_shape
from snugtune.data.pack import Pack, pack
from snugtune.data.prefixes import Pass, Prefixes, Sharing, Trees
from snugtune.families.config import dropouts, has_token_types, output_vocabulary
from snugtune.families.llama import final_norm
from snugtune.families.modules import pooled
from snugtune.families.records import Layer, first_position
from snugtune.families.vision import has_grid_positions, sees_both_ways
from snugtune.families.wrappers import decoder_of
from snugtune.fused.layer import Adapters, normed
from snugtune.model.balance import Balance
from snugtune.model.blueprint import Blueprint
from snugtune.model.captured import Captured
from snugtune.model.context import AttentionByLayer, PassContext, Read
from snugtune.model.ends import Ends
from snugtune.model.forwards import replace_forward, tile
from snugtune.model.graph_policy import GraphPolicy
from snugtune.model.pictured import Pictured, grid_positions
from snugtune.model.sharding import Sharding
from snugtune.model.start import Start
from snugtune.model.streaming import Place
from snugtune.model.tower import Tower
from snugtune.model.transforms import build, shard
from snugtune.model.turns import in_turns
from snugtune.ops import choice
from snugtune.ops.attention import Attention, Blocks, Forest
from snugtune.ops.both_ways import BothWays
from snugtune.ops.device import Device
from snugtune.ops.joined import parts_of, shape_of
from snugtune.ops.logprobs import Head, token_logprobs
from snugtune.ops.masks import token_keys
from snugtune.ops.operands import LogitTransform
from snugtune.ops.recurrence import Chunked
from snugtune.ops.scans import Scans
from snugtune.ops.sparse import Sparse
from snugtune.spec.errors import InputError
from snugtune.spec.kernels import ALL_PLAIN, Kernels
from snugtune.spec.plan import Plan
from snugtune.storage.on_disk import hollow, settle

VALUE_HEAD = "value_head.safetensors"
MOST_READ = 0.8  # Where more of a pack's tokens are read, picking them out for the last layer costs what it saves.
T = TypeVar("T")


class Network:
    """The model that objectives and the sampler call. It is built on `meta`, and `loading.load` gives it weights."""

    def __init__(self, blueprint: Blueprint, device: Device) -> None:
        self.blueprint, self.device = blueprint, device
        self.skeleton = skeleton = build(blueprint, device)
        self.model, self.layers, self.adapters = skeleton.model, skeleton.wrapped, skeleton.adapters
        self.config = self.model.config
        self.balance = Balance.of(blueprint, self.model)
        self.graph_policy = GraphPolicy(skeleton)
        self.dropouts = dropouts(self.config)
        self.embedding = self.model.get_input_embeddings()
        self._writes = 0 if blueprint.classifier else output_vocabulary(self.config) or 0
        self.ends = Ends(skeleton)
        self.tower = Tower(skeleton) if blueprint.images else None
        readable = skeleton.readable() if blueprint.takes_turns else set()
        for layer in self.layers:
            layer.allow_on_disk(readable)
        self.value_head = None
        if blueprint.job.task_spec.value_head and blueprint.trainable:
            self.value_head = nn.Linear(self.model.get_output_embeddings().in_features, 1, device="meta")
        self.bias_to_fit: np.ndarray | None = None  # (outputs,): where a new head that has no bias should start
        self.tokenizer: Any = None
        self.end_tokens: tuple[int, ...] = ()
        self.sharding: Sharding | None = None
        self.start = Start(skeleton)
        self._layer_seeds = np.random.default_rng(0)
        self._dropout_seed: int | None = None
        self._captured: Captured | None = None
        self._joined_adapters: Adapters | None = None

    def use_tokenizer(self, tokenizer: Any, end_tokens: tuple[int, ...] = ()) -> None:
        """For whatever turns answers into text. A network that is only traced has none."""
        self.tokenizer, self.end_tokens = tokenizer, end_tokens

    @property
    def plan(self) -> Plan:
        return self.layers.plan

    @property
    def kernels(self) -> Kernels:
        return self.device.kernels if self.plan.kernels else ALL_PLAIN

    @property
    def shares_prompts(self) -> bool:
        """The balance loss counts each token once, so under it no token may stand for several rows."""
        return self.blueprint.packed and not self.blueprint.encoder and not self.balance

    @property
    def sharing(self) -> Sharing:
        """How rows may share their prefixes. A user's objective is promised a pack with every row's tokens."""
        if not self.shares_prompts or self.blueprint.job.objective:
            return "none"
        return "flat" if any(layer.mixers or layer.selection for layer in self.skeleton.layers) else "nested"

    def trained(self) -> dict[str, nn.Parameter]:
        extra = self.value_head.named_parameters("value_head") if self.value_head else ()
        return {name: weight for name, weight in chain(self.model.named_parameters(), extra) if weight.requires_grad}

    def tensors(self) -> list[Tensor]:
        extra = self.value_head.parameters() if self.value_head else ()
        return [*self.model.parameters(), *self.model.buffers(), *extra]

    # Placement

    def can_host_embeddings(self) -> bool:
        return bool(self.ends.tables)

    def places(self, plan: Plan) -> dict[Tensor, Place]:
        """Where `plan` wants the model's tensors. Any other is on the device."""
        parts: list[Any] = [*self.layers, self.ends, *filter(None, [self.tower])]
        return {weight: at for part in parts for weight, at in part.places(plan).items()}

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
        heads = (head.parameters() for head in (*self.skeleton.heads.values(), self.value_head) if head is not None)
        tower = self.tower.weights if self.tower else ()
        return {*self.adapters.trained_weights(), *self.adapters.earlier_weights(), *chain(*heads), *tower}

    def allocating(self, plan: Plan) -> Iterator[set[Tensor]]:
        """Make room for the tensors where `plan` wants them, keeping the values of those that have any.

        It yields them a layer at a time, to be filled before they are sharded, so that no process holds them all.
        """
        if plan.shards > 1:
            self.sharding = Sharding(self.model, self.unshardable(), self.device, plan.shards)
        places = {} if self.sharding else self.places(plan)
        owned = [{*layer.module.parameters(), *layer.module.buffers()} for layer in self.layers]
        for layer, tensors in zip([*self.layers, None], [*owned, set(self.tensors()).difference(*owned)], strict=True):
            self._allocate(tensors, layer.blocks if layer else (), places)
            yield tensors
            if layer:
                layer.place(plan, allocated=True)
            if self.sharding and layer:
                shard(self.skeleton, self.sharding, layer.index)
            elif self.sharding:
                self.sharding.shard(self.sharding.root)
        self.ends.place(plan, allocated=True)
        if self.tower:
            self.tower.place(plan, allocated=True)
        self.place(plan)

    def _allocate(self, tensors: set[Tensor], blocks: Sequence[Any], places: dict[Tensor, Place]) -> None:
        on_disk = [tensor for tensor in tensors if places.get(tensor) == "disk"]
        for tensor, home in zip(on_disk, self.layers.find_homes(on_disk) if on_disk else (), strict=True):
            self.materialize(tensor, hollow(tensor.shape, tensor.dtype))
            settle(tensor, home)
        for block in (*blocks, *([tensor] for tensor in tensors.difference(*blocks))):
            if (place := places.get(block[0])) != "disk":
                whole = self.device.empty(shape_of(block), block[0].dtype, host=place == "host")
                for tensor, room in zip(block, parts_of(whole, block), strict=True):
                    self.materialize(tensor, room if tensor.is_meta else room.copy_(tensor.detach()))
                    settle(tensor, None)

    def place(self, plan: Plan) -> None:
        self._captured = None  # Its graphs know where the tensors were.
        self.layers.finish_transfers()
        self.ends.place(plan)
        if self.tower:
            self.tower.place(plan)
        self.layers.place(plan)
        self.layers.stream.expect([*(layer.parcel for layer in self.layers), *self.ends.parcels])
        tile(self.skeleton.backbone, plan)
        ops = self.layers.ops
        if self.blueprint.fused:
            norm = final_norm(self.model, self.layers[-1].layer.name)
            replace_forward(norm, lambda module, hidden: normed(module, ops, hidden))
        for projection in self.skeleton.projections.values():  # The compiler fuses plain operations by itself.
            projection.ops = ops.without_kernels() if plan.compiled else ops
        for experts in self.skeleton.experts.values():
            experts.ops = ops

    # Modes

    def set_dropout(self, key: Sequence[int], *, own: bool = True) -> None:
        """`key` decides fused layers' draws, and () turns dropout off. `own` is the model's, beside the adapters'."""
        on, own = bool(key), own and bool(self.dropouts)
        self._layer_seeds = np.random.default_rng([len(key), *key])
        drops = on and self.blueprint.fused and self.blueprint.job.lora_dropout and self.device.is_card
        self._dropout_seed = int(np.random.default_rng(key).integers(2**30)) if drops else None
        if own or self.blueprint.job.lora_dropout:
            self.model.train(on and own)
            for module in chain((layer.module for layer in self.layers), self.skeleton.adaptable().values()):
                module.training = on

    @contextmanager
    def weights_unchanged(self) -> Iterator[None]:
        """Around passes between which no weight changes. The first joins each layer's adapters for all of them.

        The copies end with the block, so nothing that writes a weight need know of them. A CUDA graph outlives the
        block, and a user's objective might write a weight within it, so under those every pass joins its own.
        """
        self._joined_adapters = None if self.blueprint.job.objective else {}
        try:
            yield
        finally:
            self._joined_adapters = None

    def reference(self) -> AbstractContextManager[None]:
        """Be the model that the run started from."""
        return self.start.swapped_in()

    # Passes

    def together(self, works: Sequence[Callable[[], T]]) -> list[T]:
        """Run these passes layer by layer, where that saves fetching weights again for each."""
        fetches = self.plan.streamed or self.plan.disk_head
        return (
            in_turns(works) if fetches and self.can_take_turns() and not self.sharding else [work() for work in works]
        )

    def can_take_turns(self) -> bool:
        """A user's objective, and an encoder's head, may hang hooks on the model, which every pass would then meet."""
        return self.blueprint.takes_turns and not (self.blueprint.job.objective or self.blueprint.encoder)

    def in_step(self, work: Callable[[], T]) -> T:
        """Do work that runs the model. Where it is sharded, all processes must run it equally often."""
        return self.sharding.root(work) if self.sharding else work()

    def size(self, example: Example) -> int:
        """The tokens that it takes up in a pack."""
        repeats = 0 if self.shares_prompts else max(0, len(example.branches) - 1)
        return len(example) + repeats * len(example.trunk)

    def passes(self, examples: Sequence[Example]) -> list[Pass]:
        """How the examples are dealt into passes under the Plan."""
        if self.sharing == "none":
            return Trees.apart([*map(self.size, examples)]).passes(self.plan.tokens)
        return Prefixes.of(examples).trees([*map(example_shape, examples)], self.sharing).passes(self.plan.tokens)

    def pack(self, examples: Sequence[Example], shared: Sequence[int] = ()) -> Pack:
        for example in examples:  # On a card, the lookup would end in an assert that names nothing.
            self._refuse_unwritable(example)
            if not self.tower and any(span.images for span in (example.trunk, *example.branches)):
                raise InputError(
                    f"Row {example.row} has an image, but the stream's first rows had none, so the vision tower was "
                    "not loaded. Put a row with an image among the first."
                )
            highest = max(int(span.tokens.max()) for span in (example.trunk, *example.branches))
            if highest >= len(self.embedding.weight):
                raise InputError(
                    f"Row {example.row}{' of ' * bool(example.file)}{example.file} has the token id {highest:,}, but "
                    f"this model has {len(self.embedding.weight):,} tokens. Tokenise with the model's own tokenizer."
                )
        return pack(examples, shared, share=self.shares_prompts)

    def _refuse_unwritable(self, example: Example) -> None:
        for part in (example.trunk, *example.branches) if self._writes else ():
            if (highest := int(part.tokens[part.trained].max(initial=0))) >= self._writes:
                raise InputError(
                    f"Row {example.row}{' of ' * bool(example.file)}{example.file} trains on the token id "
                    f"{highest:,}, but this model has logits for only its first {self._writes:,} tokens. Take that "
                    "token out of the answer."
                )

    def attention_of(self, packed: Pack) -> AttentionByLayer:
        """Each kind of attention is made when a layer first asks for it."""
        longest = int(packed.positions.max()) + 1

        @cache
        def within(window: int | None, size: int | None, altered: bool) -> Attention:
            forest = Forest(packed.positions, packed.ends, packed.trees, not self.blueprint.encoder, window)
            return self.attention_over(forest, size, altered)

        @cache
        def both_ways(window: int | None, size: int | None, altered: bool) -> Attention:
            causal, images = within(window, size, altered), [each[:2] for each in packed.images]
            return BothWays(causal, packed.positions, packed.ends, images, window, self.device, self.blueprint.dtype)

        def of(layer: Layer) -> Attention | Sparse:
            if layer.selection and longest > layer.selection.whole:
                return Sparse(packed.trees, layer.selection, self.device)
            window, size, altered = layer.attention_key
            made = both_ways if packed.images and sees_both_ways(self.config, window) else within
            return made(window if window and window < longest else None, size, altered)

        return of

    def attention_over(self, forest: Forest, size: int | None, altered: bool, captured: bool = False) -> Attention:
        """The fastest for heads of this `size`, whose softmax may be `altered`. Only `Blocks` has dropout."""
        device, dtype = self.device, self.blueprint.dtype
        drops = self.model.training and any("att" in name for name in self.dropouts)
        if drops or not self.plan.kernels:
            return Blocks(forest, device, dtype, altered)
        if captured:
            return choice.captured_attention(forest, device, dtype, size, altered)
        return choice.attention_over(forest, device, dtype, size, altered, traced=self.plan.compiled)

    def recurrence_of(self, trees: Sequence[Sequence[int]]) -> Callable[[Layer], Chunked]:
        """One recurrence serves every layer. It is made when the first asks for it."""
        made = cache(lambda: (Scans if self.kernels.fast() else Chunked)(trees, self.device))
        return lambda layer: made()

    def run(self, module: nn.Module, tokens: Tensor, positions: Tensor | None, context: PassContext) -> Any:
        """One pass through the model or its backbone. tokens and positions: (1, tokens)."""
        options: dict[str, Any] = {} if self.blueprint.encoder else {"use_cache": False}
        if positions is not None:
            options["position_ids"] = positions + first_position(self.config)
        embedded = context.images.embedded(decoder_of(self.model)[1]) if context.images else nullcontext()
        with self.layers.running(context), embedded:
            return module(**{"input_ids": tokens, **options, **context.inputs})

    def can_capture(self) -> bool:
        """Whether training passes can be CUDA graphs."""
        return self.graph_policy.allows_training()

    def read_in(self, packed: Pack, indices: np.ndarray) -> np.ndarray | None:
        """Which tokens the last layer must serve, (tokens,), if only these outputs are used. None stands for all."""
        read = np.zeros(len(packed), bool)
        read[indices] = True
        # The balance loss reads every token's routing.
        spares = all(layer.fused for layer in self.layers) and not (self.balance or self.blueprint.loops)
        return read if spares and 0 < read.mean() <= MOST_READ else None

    def positions_of(self, packed: Pack) -> Tensor:
        """(1, tokens); or (4, 1, tokens) where images give their tokens a row and a column."""
        if packed.images and has_grid_positions(self.config):
            return self.device.put(grid_positions(packed.positions, packed.ends, packed.images))[:, None]
        return self.device.put(packed.positions)[None]

    def context_of(self, packed: Pack, indices: np.ndarray | None = None) -> PassContext:
        """For a pass over a pack, without dropout. If `indices` are given, no other token's output is used."""
        attention_of = self.attention_of(packed)
        images = Pictured.of(self.tower, packed.tokens, packed.images) if self.tower and packed.images else None
        context = PassContext(packed.trees, attention_of, recurrence=self.recurrence_of(packed.trees), images=images)
        if indices is None or (read := self.read_in(packed, indices)) is None:
            return context

        def narrowed(layer: Layer) -> Attention:
            return choice.narrowed(attention_of(layer), read, self.device, layer.head_size)

        return replace(context, read=Read(self.device.put(np.flatnonzero(read)), cache(narrowed)))

    def _outputs(self, module: nn.Module, packed: Pack, indices: np.ndarray | None = None) -> list[Tensor]:
        """The module's first output, (1, tokens, width): one for the pack, or on the plain path one for each row."""
        put, seed = self.device.put, self._dropout_seed
        keys = None if seed is None else token_keys(packed.tokens, packed.positions, packed.ends, seed)
        if self.plan.captured and len(packed) <= self.plan.tokens and not self.embedding.weight.is_meta:
            self._captured = self._captured or Captured(self.skeleton, self.run, self.attention_over)
            return [self._captured(packed, keys)[None]]
        tokens = put(packed.tokens)[None]
        types = packed.token_types() if has_token_types(self.config) else None
        inputs = {} if types is None else {"token_type_ids": put(types)[None]}
        if not self.blueprint.packed:
            rows = [slice(tree[0], tree[-1]) for tree in packed.trees]
            return self.together([partial(self._alone, module, packed, row, tokens, inputs) for row in rows])
        positions = self.positions_of(packed)
        seeds = {index: int(self._layer_seeds.integers(2**30)) for index in self.skeleton.fused if keys is None}
        context = replace(
            self.context_of(packed, indices),
            dropout_seeds=seeds,
            joined_adapters=self._joined_adapters,
            dropout_keys=None if keys is None else put(keys),
            inputs=inputs,
        )
        return [self.run(module, tokens, positions, context)[0]]

    def _alone(self, module: nn.Module, packed: Pack, row: slice, tokens: Tensor, inputs: dict[str, Tensor]) -> Tensor:
        """The plain path: one row of the pack, with the model's own attention, positions and use of images."""
        inputs = {name: x[:, row] for name, x in inputs.items()}
        if self.tower:
            images = [each.moved(-row.start) for each in packed.images if row.start <= each.start < row.stop]
            inputs |= self.tower.inputs_of(packed.tokens[row], images)
        recurrence = self.recurrence_of([[0, row.stop - row.start]]) if self.blueprint.recurs else None
        return self.run(module, tokens[:, row], None, PassContext(recurrence=recurrence, inputs=inputs))[0]

    def _rows(self, packed: Pack, indices: np.ndarray) -> Tensor:
        outputs = self._outputs(self.skeleton.backbone if self.blueprint.chunked else self.model, packed, indices)
        hidden = outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)
        return embedding(self.device.put(indices), hidden.squeeze(0))  # Unlike indexing, its gradient is deterministic.

    def hidden(self, packed: Pack) -> Tensor:
        """For each trained token, the hidden state that predicts it: (trained tokens, width)."""
        return self._rows(packed, packed.readers)

    def outputs(self, packed: Pack) -> Tensor:
        """A classifier's scores, or the hidden state of every token."""
        return self.scores(packed) if self.blueprint.classifier else self._rows(packed, np.arange(len(packed)))

    def head(self, temperature: float = 1.0) -> Head:
        if not self.blueprint.chunked:
            return Head(None, None, LogitTransform(temperature=temperature), self.layers.ops)
        output = self.model.get_output_embeddings()
        shape = LogitTransform(*self.skeleton.family.logit_shape(self.config), temperature)
        return Head(output.weight, output.bias, shape, self.layers.ops, self.ends.slices)

    def logprobs(
        self, packed: Pack, hidden: Tensor | None = None, *, temperature: float = 1.0, entropy: bool = False
    ) -> tuple[Tensor, Tensor]:
        """For each trained token, its log-probability and (if asked) the entropy where it was chosen."""
        targets, back = packed.targets, None
        if hidden is None:
            readers, targets, back = packed.distinct_predictions()
            hidden = self._rows(packed, readers)
        logps, entropies = token_logprobs(
            hidden,
            self.device.put(targets),
            self.head(temperature),
            self.plan.chunk,
            entropy=entropy,
            between=self.device.trim_heap,
        )
        if back is None:
            return logps, entropies
        places = self.device.put(back)
        return embedding(places, logps[:, None])[:, 0], entropies[places]

    def last_hidden(self, packed: Pack) -> Tensor:
        """What a decoder's head reads, (sequences, width), in float32."""
        return self._rows(packed, packed.lasts).float()

    def scores(self, packed: Pack) -> Tensor:
        """A classifier's logits, (sequences, labels), in float32."""
        if not self.blueprint.encoder:
            return self.model.score(self.last_hidden(packed))
        base = self.model.base_model

        def one_token_each(module: nn.Module, inputs: Any, output: Any) -> None:
            # The model's own head then takes the pack for a batch of one-token rows.
            hidden = output.last_hidden_state
            if self.blueprint.packed:
                lengths = (packed.lasts - packed.firsts + 1).tolist()
                hidden = pooled(self.config, hidden[0], self.device.put(packed.firsts), lengths)[:, None]
            if getattr(base, "pooler", None) is not None:
                output.pooler_output = base.pooler(hidden).float()
            output.last_hidden_state = hidden.float()

        with base.register_forward_hook(one_token_each):
            return torch.cat(self._outputs(self.model, packed))
