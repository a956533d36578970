"""How each layer runs under a Plan: fused, compiled or stock; kept or recomputed; resident or streamed."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from types import MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from snugtune.fused.layer import Adapters, Call, FusedLayer
from snugtune.ops.attention import Attention
from snugtune.ops.device import Device, Transfer
from snugtune.ops.joined import joined, lay
from snugtune.spec.plan import Plan

# Gives a layer its attention. None leaves the model's own masks and attention in place.
Attentions = Callable[["LayerWrapper"], Attention] | None
MOST_GRAPHS = 64  # a layer compiles anew for each window, for evaluation, and with its adapter off


class Stack:
    """The model's layers, each of whose `forward` it takes over, and the copies in flight between them."""

    def __init__(self, layers: Sequence[nn.Module], windows: Sequence[int | None], device: Device, fused: bool) -> None:
        self.device, self.fused = device, fused
        self.plan = Plan()
        self.ops = device.operations(False)
        self.seeds = np.random.default_rng(0)  # of fused layers' dropout
        self.keys: Tensor | None = None  # on a card, that follows from these of the pack's tokens instead
        self.adapters: Adapters | None = None
        self.attentions: Attentions = None
        self.stages = [LayerWrapper(self, layer, index, windows[index]) for index, layer in enumerate(layers)]
        self.running = len(layers)
        self.watch: Callable[[LayerWrapper, Tensor, bool], None] = lambda stage, hidden, leaving: None
        self._coming: dict[int, Transfer] = {}
        self._parked: _Parked | None = None

    def place(self, plan: Plan) -> None:
        """Move weights to where `plan` wants them."""
        self.settle()
        for stage in self.stages:
            streamed = stage.index < plan.streamed
            if streamed != stage.streamed:
                for block in stage.blocks:
                    lay(block, self.device.moved(joined(block), host=streamed))
                stage.streamed = streamed
            if not stage.fused:
                tile(stage.layer, plan)
        self.plan, self.ops = plan, self.device.operations(plan.kernels)

    @contextmanager
    def first_layer_alone(self) -> Iterator[None]:
        """Have the other fused layers hand their input on."""
        before, self.running = self.running, 1
        try:
            yield
        finally:
            self.running = before

    def settle(self) -> None:
        """Drop the copies that a finished or abandoned pass left in flight."""
        for transfer in self._coming.values():
            transfer.wait()
        self._coming.clear()
        self.park(None)

    def park(self, hidden: Tensor | None) -> "_Parked | None":
        """Send a layer's input to the host, once the previous one has arrived there."""
        earlier = self._parked
        if earlier:
            earlier.leaving.wait()
        self._parked = None if hidden is None else _Parked(self, hidden, earlier)
        return self._parked

    @contextmanager
    def resident(self, stage: "LayerWrapper", direction: int) -> Iterator[None]:
        """Have a layer's weights on the device, and meanwhile fetch those of the layer that runs next."""
        if not stage.streamed:
            yield
            return
        homes = [joined(block) for block in stage.blocks]
        copies = (self._coming.pop(stage.index, None) or self.device.fetch(homes)).wait()
        following = stage.index + direction
        if 0 <= following < self.plan.streamed and following not in self._coming:
            self._coming[following] = self.device.fetch([joined(block) for block in self.stages[following].blocks])
        try:
            for block, copy in zip(stage.blocks, copies, strict=True):
                lay(block, copy)
            yield
        finally:
            for block, home in zip(stage.blocks, homes, strict=True):
                for weight in block:
                    weight.grad = None if weight.grad is None or weight.grad.device != home.device else weight.grad
                lay(block, home)


class LayerWrapper:
    def __init__(self, stack: Stack, layer: nn.Module, index: int, window: int | None) -> None:
        self.stack, self.layer, self.index, self.window = stack, layer, index, window
        self.streamed = False
        # Adapters being trained are small and stay on the device.
        self.weights = [weight for name, weight in layer.named_parameters() if "lora_" not in name]
        fused = FusedLayer(layer) if stack.fused else None
        self.fused = fused if fused and fused.is_supported() else None
        self.blocks = self.fused.weight_groups() if self.fused else []  # of weights that lie end to end
        for block in self.blocks:
            lay(block, joined(block))
        taken = {weight for block in self.blocks for weight in block}
        self.blocks += [[weight] for weight in self.weights if weight not in taken]
        self._forward = type(layer).forward
        self._names = list(inspect.signature(self._forward).parameters)[2:]
        layer.forward = self

    def __call__(self, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
        stack = self.stack
        if self.fused and self.index >= stack.running:
            return hidden.clone()  # FSDP2 warns of an output that is a view of the input
        stack.device.trim_heap()
        run = self._bound(kwargs | dict(zip(self._names, args, strict=False)))
        learning = torch.is_grad_enabled()
        if learning and not hidden.requires_grad:
            hidden = hidden.detach().requires_grad_()
        if learning and not self.index:  # the embedding's gradient comes next, and may be the largest tensor of all
            hidden.register_hook(lambda _: stack.device.trim_heap())
        stack.watch(self, hidden, False)
        if learning and self.index < stack.plan.recomputed:
            rest: list[Any] = []
            output = _Recomputed.apply(hidden, self, run, rest)
            output = (output, *rest[0]) if rest else output
        else:
            stack.park(None)
            with stack.resident(self, +1):
                output = run(hidden)
        if learning:
            _hidden(output).register_hook(lambda _: stack.device.trim_heap())
        stack.watch(self, _hidden(output), True)
        return output

    def _bound(self, options: dict[str, Any]) -> Callable[..., Any]:
        stack, plan = self.stack, self.stack.plan
        if self.fused and stack.attentions:
            fused, recomputed = self.fused, self.index < plan.recomputed
            seed = int(stack.seeds.integers(2**30)) if stack.keys is None else self.index << 16
            call = Call(
                stack.ops,
                stack.attentions(self),
                options["position_embeddings"],
                seed,
                stack.keys,
                plan.tile,
                stack.adapters,
            )
            return lambda hidden: fused(hidden, call, replayed=recomputed and torch.is_grad_enabled())
        if stack.attentions:
            options["attention_mask"] = stack.attentions(self)
        forward = _compiled(self._forward) if plan.compiled and stack.device.torch.type != "meta" else self._forward
        return partial(forward, self.layer, **options)


def _hidden(output: Any) -> Tensor:
    return output if isinstance(output, Tensor) else output[0]


@cache
def _compiled(forward: Callable[..., Any]) -> Callable[..., Any]:
    """The class's own function, compiled once for all its layers."""
    # Past the limit it must fail aloud: uncompiled, a layer keeps more than the Plan allows for.
    limits = torch._dynamo.config.patch(recompile_limit=MOST_GRAPHS, fail_on_recompile_limit_hit=True)
    return limits(torch.compile(forward))


def tile(parent: nn.Module, plan: Plan) -> None:
    """Have its MLP and norms, which treat each token alone, take a tile at a time and keep only their input."""
    for name, module in parent.named_children():
        if name == "mlp" or type(module).__name__.endswith("RMSNorm"):
            vars(module).pop("forward", None)
            if plan.tile:
                # A method, not a closure: the compiler tells closures apart, and would compile each layer anew.
                vars(module).update(
                    forward=MethodType(_tiled, module), tile=plan.tile, tiles=-(-plan.tokens // plan.tile)
                )


def _tiled(module: Any, hidden: Tensor, *others: Any, **options: Any) -> Any:
    forward = partial(type(module).forward, module)
    if others or options or hidden.shape[-2] <= module.tile:
        return forward(hidden, *others, **options)
    # One count of tiles means one graph, however long the pack.
    parts = hidden.tensor_split(module.tiles, -2) if torch.compiler.is_compiling() else hidden.split(module.tile, -2)
    results = [checkpoint(forward, part, use_reentrant=False) for part in parts]
    joined = torch.cat([_hidden(result) for result in results], -2)
    return joined if isinstance(results[0], Tensor) else (joined, *results[0][1:])


class _Parked:
    """A layer's input, waiting in host memory for the backward pass."""

    def __init__(self, stack: Stack, hidden: Tensor, earlier: "_Parked | None") -> None:
        self.device, self.earlier = stack.device, earlier
        self.leaving = self.device.park(hidden.detach(), stack.plan.tokens * hidden.shape[-1])
        self.returning: Transfer | None = None

    def call_back(self) -> Transfer:
        self.returning = self.returning or self.device.fetch(self.leaving.wait())
        return self.returning

    def take(self) -> Tensor:
        (hidden,), self.returning = self.call_back().wait(), None
        self.leaving.copies.clear()
        if self.earlier:
            self.earlier.call_back()
        return hidden


class _Recomputed(torch.autograd.Function):
    """torch's checkpoint, with the chance to bring weights and the input back before the layer runs again."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, stage: LayerWrapper, run: Callable[[Tensor], Any], rest: list[Any]) -> Tensor:
        stack = stage.stack
        ctx.stage, ctx.run, ctx.random = stage, run, stack.device.random_state()
        ctx.parked = stack.park(hidden if stage.index < stack.plan.offloaded else None)
        if not ctx.parked:
            ctx.save_for_backward(hidden)
        # Compiled with and without gradients, dropout would draw differently: so with dropout, both runs have them.
        alike = stack.plan.compiled and stage.layer.training and not stage.fused
        with stack.resident(stage, +1), torch.set_grad_enabled(alike):
            output = run(hidden.detach().requires_grad_(torch.is_grad_enabled()))
        if not isinstance(output, Tensor):
            rest.append(output[1:])
        return _hidden(output).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        stack = ctx.stage.stack
        hidden = (ctx.parked.take() if ctx.parked else ctx.saved_tensors[0]).detach().requires_grad_()
        with stack.resident(ctx.stage, -1):
            with torch.enable_grad(), stack.device.randomness(ctx.random):
                output = _hidden(ctx.run(hidden))
            stack.device.trim_heap()
            torch.autograd.backward(output, grad)
        return hidden.grad, None, None, None
