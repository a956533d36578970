"""How each layer runs under a Plan: fused, compiled or stock; kept or recomputed; resident or streamed."""

import inspect
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from snugtune.families.attention import carrying
from snugtune.families.records import Layer
from snugtune.fused.layer import Call, FusedLayer
from snugtune.model.context import PassContext
from snugtune.model.forwards import hidden_of, replace_forward, tile
from snugtune.model.shared_state import Outcome, Replay
from snugtune.model.streaming import FindHomes, Parcel, Place, WeightStream, move
from snugtune.model.turns import give_way
from snugtune.ops.device import Device, Transfer
from snugtune.private.torch import with_recompile_limit
from snugtune.spec.plan import Plan
from snugtune.storage.on_disk import written_out

MOST_COMPILATIONS = 64  # A layer compiles anew for each window, for evaluation, and with its adapter off.
# It is given a layer, the hidden states, and whether they are leaving that layer or entering it.
Observer = Callable[["LayerWrapper", Tensor, bool], None]


class WrappedLayers(list["LayerWrapper"]):
    """A model's layers in order, with what they share: the Plan, the pass under way, and the copies in flight."""

    def __init__(self, device: Device, drops_keywords: bool) -> None:
        self.device, self.drops_keywords = device, drops_keywords
        self.plan, self.ops = Plan(), device.operations(False)
        self._context = PassContext()
        self._observer: Observer = lambda layer, hidden, leaving: None
        self._skipped: Collection[int] = ()
        self._extra_outputs: tuple[Any, ...] | None = None  # A skipped layer repeats those of the last that ran.
        self.stream = WeightStream(device)
        # Loading replaces this by one that knows the model's files.
        self.find_homes: FindHomes = partial(written_out, folder=None)
        self._offloaded: _OffloadedInput | None = None

    def add(self, layer: Layer, weights: list[nn.Parameter], fused: FusedLayer | None) -> None:
        """Take over this layer's forward. `weights` are those that move when it is streamed."""
        self.append(LayerWrapper(self, layer, weights, fused))
        replace_forward(layer.module, self[-1].forward)

    def place(self, plan: Plan) -> None:
        """Move weights to where `plan` wants them."""
        self.finish_transfers()
        for layer in self:
            layer.place(plan)
        if any(getattr(plan, name) != getattr(self.plan, name) for name in ("tokens", "offloaded", "together")):
            self.device.forget_parking()
        self.plan, self.ops = plan, self.device.operations(plan.kernels)

    def observe(self, observer: Observer) -> None:
        self._observer = observer

    @contextmanager
    def running(self, context: PassContext) -> Iterator[None]:
        """Hand `context` to each layer that the model calls meanwhile. Not every model would pass a keyword on."""
        self._context = context
        try:
            yield
            self._give_way()  # Other passes may still need the last layer.
        finally:
            self._context, self._extra_outputs = PassContext(), None
            self.finish_transfers()

    def _give_way(self) -> None:
        own = self._context, self._extra_outputs
        give_way()
        self._context, self._extra_outputs = own

    @contextmanager
    def skipping(self, indices: Collection[int]) -> Iterator[None]:
        """Have these layers hand their input on. The first layer must not be among them."""
        before, self._skipped = self._skipped, indices
        try:
            yield
        finally:
            self._skipped = before

    def first_layer_alone(self) -> AbstractContextManager[None]:
        """Skip the other fused layers, so that a check is short and is not drowned in rounding noise."""
        return self.skipping({layer.index for layer in self[1:] if layer.fused})

    def finish_transfers(self) -> None:
        """Wait for and drop the copies that a finished or abandoned pass left in flight."""
        self.stream.finish()
        self._offload(None)

    def _offload(self, hidden: Tensor | None) -> "_OffloadedInput | None":
        """Send a layer's input to the host, once the previous one has arrived there."""
        earlier = self._offloaded
        if earlier:
            earlier.leaving.wait()
        self._offloaded = None if hidden is None else _OffloadedInput(self, hidden, earlier)
        return self._offloaded

    def _bring(self, layer: "LayerWrapper", direction: int) -> None:
        """Have a layer's weights on the device until another's are brought, and start fetching those that follow."""
        if layer.place_now == "device":
            self.stream.put_back()
            return
        following = (layer.index + direction * step for step in (1, 2))
        self.stream.bring(layer.parcel, [self[index].parcel for index in following if 0 <= index < self.plan.streamed])


class LayerWrapper:
    """One layer's forward. It does activation checkpointing, offloads the input and streams the weights."""

    def __init__(
        self, layers: WrappedLayers, layer: Layer, weights: list[nn.Parameter], fused: FusedLayer | None
    ) -> None:
        self.layers, self.layer, self.weights, self.fused = layers, layer, weights, fused
        self.index, self.module, self.window = layer.index, layer.module, layer.window
        self.place_now: Place = "device"
        self.blocks = fused.weight_groups() if fused else []  # The weights of a block lie end to end, and move as one.
        taken = {weight for block in self.blocks for weight in block}
        self.blocks += [[weight] for weight in weights if weight not in taken]
        self.parcel = Parcel(self.blocks)
        self.readable: set[Tensor] = set()  # These can wait on disk. Its other weights then wait in host memory.
        self._stock_forward = type(self.module).forward
        _, self._hidden_name, *self._argument_names = inspect.signature(self._stock_forward).parameters

    @property
    def streamed(self) -> bool:
        return self.place_now != "device"

    def allow_on_disk(self, weights: set[Tensor]) -> None:
        self.readable = {weight for block in self.blocks if weights.issuperset(block) for weight in block}

    def _place_in(self, plan: Plan) -> Place:
        return "disk" if self.index < plan.on_disk else "host" if self.index < plan.streamed else "device"

    def places(self, plan: Plan) -> dict[Tensor, Place]:
        """Where `plan` wants each of its weights."""
        place = self._place_in(plan)
        return {each: "host" if place == "disk" and each not in self.readable else place for each in self.weights}

    def place(self, plan: Plan, *, allocated: bool = False) -> None:
        """If its weights have just been `allocated` for `plan`, they need not move."""
        if self._place_in(plan) != self.place_now and not allocated:
            places = self.places(plan)
            for place in dict.fromkeys(places.values()):
                blocks = [block for block in self.blocks if places[block[0]] == place]
                move(blocks, place, self.layers.device, self.layers.find_homes)
        self.place_now = self._place_in(plan)
        if not self.fused or self.fused.mixture:
            tile(self.module, plan)

    def disown_weights(self) -> None:
        """Leave moving them to another."""
        self.weights, self.blocks, self.parcel = [], [], Parcel([])

    def forward(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        """The stock layer's arguments. The first is hidden: (rows, tokens, width), where a pack is one row."""
        layers, device, context = self.layers, self.layers.device, self.layers._context
        options = kwargs | dict(zip((self._hidden_name, *self._argument_names), args, strict=False))
        hidden = options.pop(self._hidden_name)
        hidden = context.images.entering(self.index, hidden) if context.images else hidden
        if self.index in layers._skipped:
            # FSDP2 warns of an output that is a view of the input, but in a trace a copy would be counted.
            hidden = hidden if hidden.is_meta else hidden.clone()
            return hidden if layers._extra_outputs is None else (hidden, *layers._extra_outputs)
        layers._give_way()
        if not (context.decoding and self.index):  # A decoding step's layers leave little, and are quick.
            device.trim_heap()
        if context.read:
            is_last = all(later.index in layers._skipped for later in layers[self.index + 1 :])
            context = replace(context, attention=context.read.attention) if is_last else replace(context, read=None)
        # This comes before the observer, since the masks that it makes are the pass's and not this layer's.
        run = self._bound(context, dict(options))
        learning = torch.is_grad_enabled()
        # Behind frozen embeddings the input needs no gradient. But the layer would be compiled a second time for that,
        # and in a trace it stands in for those that follow.
        if learning and not hidden.requires_grad and (layers.plan.compiled or hidden.is_meta):
            hidden = hidden.detach().requires_grad_()
        if hidden.requires_grad and not self.index:  # The embedding's gradient comes next, and may be the largest.
            hidden.register_hook(lambda _: device.trim_heap())
        layers._observer(self, hidden, False)
        if learning and self.index < layers.plan.recomputed:
            replay, outcomes = Replay(lambda x, own: self._bound(context, own)(x), options), list[Outcome]()
            anchor = torch.empty(0, requires_grad=True)  # It stands for the weights, which autograd does not see yet.
            tensors = _Checkpointed.apply(self, replay, outcomes, anchor, hidden, *replay.inputs)
            output = outcomes.pop().handed_on(tensors, options)
        else:
            layers._offload(None)
            output = self._kept(run, hidden)
        if hidden_of(output).requires_grad:
            hidden_of(output).register_hook(lambda _: device.trim_heap())
        layers._observer(self, hidden_of(output), True)
        if layers._skipped:
            layers._extra_outputs = None if isinstance(output, Tensor) else tuple(output[1:])
        return output

    def _kept(self, run: Callable[..., Any], hidden: Tensor) -> Any:
        """Run it and keep its activations. Streamed weights are not kept, but brought again for the backward pass."""
        layers = self.layers
        layers._bring(self, +1)
        if not (self.streamed and self.weights and torch.is_grad_enabled()):
            return run(hidden)
        with layers.stream.not_kept(partial(layers._bring, self, -1)):
            output = run(hidden)
        if hidden_of(output).requires_grad:
            hidden_of(output).register_hook(lambda _: layers._bring(self, -1))
        return output

    def _bound(self, context: PassContext, options: dict[str, Any]) -> Callable[..., Any]:
        """The layer as a function of its input alone, which can run again after the pass has ended."""
        layers, plan = self.layers, self.layers.plan
        attention = context.attention_of(self.layer)
        recurrence = context.recurrence_of(self.layer)
        if self.fused and attention:
            fused, recomputed = self.fused, self.index < plan.recomputed
            seed, keys = context.seed_of(self.layer), context.dropout_keys
            # A layer that is recomputed is short of memory, so in training it does not keep its adapters joined.
            adapters = None if recomputed and not context.decoding else context.joined_adapters
            read = context.read.tokens if context.read else None
            call = Call(layers.ops, attention, recurrence, options, seed, keys, plan.tile, adapters, read)
            return lambda hidden: fused(hidden, call, replayed=recomputed and torch.is_grad_enabled())
        options |= carrying(attention, recurrence, layers.drops_keywords)
        compiles = plan.compiled and context.may_compile and layers.device.torch.type != "meta"
        return partial(_compiled(self._stock_forward) if compiles else self._stock_forward, self.module, **options)


@cache
def _compiled(forward: Callable[..., Any]) -> Callable[..., Any]:
    """The class's own function, compiled once for all its layers."""
    # Past the limit it must fail aloud: uncompiled, a layer keeps more than the Plan allows for.
    return with_recompile_limit(torch.compile(forward), MOST_COMPILATIONS)


class _OffloadedInput:
    """A layer's input, waiting in host memory for the backward pass."""

    def __init__(self, layers: WrappedLayers, hidden: Tensor, earlier: "_OffloadedInput | None") -> None:
        self.device, self.earlier = layers.device, earlier
        self.leaving = self.device.park(hidden.detach(), layers.plan.tokens * hidden.shape[-1])
        self.returning: Transfer | None = None

    def prefetch(self) -> Transfer:
        self.returning = self.returning or self.device.fetch(self.leaving.wait())
        return self.returning

    def take(self) -> Tensor:
        (hidden,), self.returning = self.prefetch().wait(), None
        self.leaving.copies.clear()
        if self.earlier:
            self.earlier.prefetch()
        return hidden


class _Checkpointed(torch.autograd.Function):
    """Activation checkpointing, with the chance to bring weights and the input back before the layer runs again."""

    @staticmethod
    def forward(
        ctx: Any, layer: LayerWrapper, replay: Replay, outcomes: list[Outcome], anchor: Tensor, hidden: Tensor,
        *inputs: Tensor,
    ) -> tuple[Tensor, ...]:  # fmt: skip
        """Only tensors can be returned, so the rest of what the layer gave is left in `outcomes`."""
        layers = layer.layers
        ctx.set_materialize_grads(False)
        ctx.layer, ctx.replay, ctx.random = layer, replay, layers.device.random_state()
        ctx.offloaded = layers._offload(hidden if layer.index < layers.plan.offloaded else None)
        if not ctx.offloaded:
            ctx.save_for_backward(hidden)
        # Compiled with and without gradients, dropout would draw differently: so with dropout, both runs have them.
        alike = layers.plan.compiled and layer.module.training and not layer.fused
        hidden, *others = (tensor.detach().requires_grad_(alike) for tensor in (hidden, *inputs))
        layers._bring(layer, +1)
        with torch.set_grad_enabled(alike):
            outcomes.append(replay(hidden, others))
        return tuple(tensor.detach() for tensor in outcomes[0].tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        layers = ctx.layer.layers
        hidden = ctx.offloaded.take() if ctx.offloaded else ctx.saved_tensors[0]
        needs = zip((hidden, *ctx.replay.inputs), ctx.needs_input_grad[4:], strict=True)
        inputs = [tensor.detach().requires_grad_(needed) for tensor, needed in needs]
        layers._bring(ctx.layer, -1)
        with torch.enable_grad(), layers.device.randomness(ctx.random):
            outputs = ctx.replay(inputs[0], inputs[1:]).tensors
        used = {out: grad for out, grad in zip(outputs, grads, strict=True) if grad is not None and out.requires_grad}
        layers.device.trim_heap()
        torch.autograd.backward(list(used), list(used.values()))
        return None, None, None, None, *(tensor.grad for tensor in inputs)
