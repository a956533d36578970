"""The engine's real step, traced on `meta`: what each layer keeps, needs at its peak, and costs."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from snugtune.data.example import Example
from snugtune.data.lengths import Shape
from snugtune.data.pack import Pack
from snugtune.engine.gradients import PIECE, Gradients
from snugtune.engine.optimizer import Optimizer
from snugtune.engine.runner import Runner
from snugtune.families.records import stand_ins
from snugtune.model.blueprint import Blueprint
from snugtune.model.layers import LayerWrapper
from snugtune.model.network import Network
from snugtune.objectives import objective_for
from snugtune.ops.attention import Attention, Forest
from snugtune.ops.device import Device
from snugtune.ops.fast import Fast
from snugtune.ops.logprobs import token_logprobs
from snugtune.ops.plain import Plain
from snugtune.planner.tower import TowerCost
from snugtune.planner.tracer import Tracer
from snugtune.private.torch import copy_to, read_scalar, schema_of, tree_leaves, unsafe_view
from snugtune.spec.abilities import Abilities
from snugtune.spec.errors import InputError, SnugtuneError, first_line
from snugtune.spec.kernels import ALL_PLAIN, PLAIN, Kernels
from snugtune.spec.plan import Plan

aten = torch.ops.aten
# ENDS is what comes before the first layer, in either direction, and HEAD what comes after the last.
ENDS, HEAD = "ends", "head"
ELEMENTWISE, MATMUL, FP8_MATMUL, ATTENTION, EVEN_ATTENTION, OPAQUE, INT8_MATMUL = range(7)
# The backward passes of cuDNN and `varlen_attn` take this many bytes for each element of the queries.
ATTENTION_WORKSPACE = 8


@dataclass
class Part:
    """One stretch of a pass: a layer, the head, or the ends."""

    kept: int = 0  # These bytes are held from its forward pass until its backward pass.
    peak: int = 0  # It is the most bytes alive while it runs, beyond what earlier layers keep.
    input: int = 0
    turn: int | None = None  # This many of its operators come before its backward pass.
    # Each operator has a kind, its FLOPs, and the bytes that it touches.
    operators: list[tuple[int, float, int]] = field(default_factory=list)

    @cached_property
    def work(self) -> np.ndarray:
        return np.array(self.operators, dtype=float).reshape(-1, 3)


@dataclass(frozen=True)
class Profile:
    """One traced pass of this many tokens."""

    tokens: int
    layers: list[Part]  # There is one for each layer of the whole model.
    head: Part
    ends: Part


class _StepTracer(Tracer):
    def __init__(self, outputs: dict[Any, Any]) -> None:
        super().__init__(remembered=outputs)
        self.parts: dict[str, Part] = defaultdict(Part)
        self.layers: list[str] = []
        self._queries = 0
        self.pairs = 0.0  # This many pairs of tokens attend, where one kernel takes the whole pack.
        self.tied: torch.Size | None = None  # It is the shape of the embedding, if that is trained.
        self._enter(ENDS)

    def _enter(self, part: str) -> None:
        self.part = self.owner = part
        self._earlier = self.layers[: self.layers.index(part)] if part in self.layers else self.layers * (part == HEAD)

    def watch(self, layer: LayerWrapper, hidden: Tensor, leaving: bool) -> None:
        name = str(layer.index)
        if leaving:
            self.charge([hidden], HEAD)
            self._enter(HEAD)
            if hidden.requires_grad:
                hidden.register_hook(lambda _: self._turn_back(name))
            return
        if name not in self.layers:
            self.layers.append(name)
        if name == self.layers[0] and hidden.requires_grad:
            hidden.register_hook(lambda _: self._enter(ENDS))
        self.charge([hidden], name)
        self.parts[name].input = hidden.nbytes
        self.parts[ENDS].kept = max(self.parts[ENDS].kept, self.held[ENDS] + self.held[HEAD])
        self._enter(name)

    def _turn_back(self, name: str) -> None:
        self.parts[name].kept = max(self.parts[name].kept, self.held[name])
        self.parts[name].turn = self.parts[name].turn or len(self.parts[name].operators)
        self._enter(name)
        self.owner = "gradients"

    def allocated(self, op: Any, tensor: Tensor) -> None:
        part = self.parts[self.part]
        unseen = ATTENTION_WORKSPACE * self._queries * op.name().endswith(("cudnn_attention_backward", "attn_backward"))
        part.peak = max(part.peak, self.live + unseen - sum(self.held[name] for name in self._earlier))

    def run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op is read_scalar and args[0].is_meta:  # Where the code branches on a value, take the usual branch.
            return False if args[0].dtype == torch.bool else 0
        if op is aten.add.Tensor and self.tied and all(getattr(arg, "shape", None) == self.tied for arg in args[:2]):
            return args[0]  # Autograd sums a tied weight's two gradients in place, except under a tracer.
        if op is aten.nonzero.default and args[0].is_meta:  # The most that it could find.
            return args[0].new_empty(args[0].numel(), args[0].ndim, dtype=torch.long)
        if op is copy_to and args[0].is_meta and kwargs.get("device") == torch.device("cpu"):
            return torch.zeros(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)  # As `tolist` reads them.
        if op is aten.split_with_sizes.default and not any(args[1]):  # Such zeros counted each expert's tokens.
            total, parts = args[0].shape[args[2] if args[2:] else 0], len(args[1])
            args = (args[0], [(total + part) // parts for part in range(parts)], *args[2:])
        result = super().run(op, args, kwargs)
        if not op.is_view and op not in _FREE:
            outputs = (result,) if isinstance(result, Tensor) else tree_leaves(result)
            touched = sum(x.nbytes for x in (*args, *outputs) if isinstance(x, Tensor))
            if op is aten.embedding.default:
                touched = 2 * result.nbytes
            elif op is torch.ops.snugtune.launched.default:
                touched = args[1]
            elif op is aten.index_put_.default:
                touched = 2 * args[2].nbytes
            self.parts[self.part].operators.append((*self._arithmetic(op, args), touched))
        return result

    def _arithmetic(self, op: Any, args: tuple[Any, ...]) -> tuple[int, float]:
        name = schema_of(op).name.partition("::")[2].rstrip("_")
        if name in ("mm", "addmm", "bmm", "baddbmm"):
            a, b = args[1:3] if "add" in name else args[:2]
            return MATMUL, 2.0 * a.numel() * b.shape[-1]
        if name == "launched" and args[2]:
            return INT8_MATMUL if args[0].dtype == torch.int8 else MATMUL, args[2]
        if name in ("_scaled_mm", "_int_mm"):
            return FP8_MATMUL if name == "_scaled_mm" else INT8_MATMUL, 2.0 * args[0].numel() * args[1].shape[1]
        backward = name.endswith("backward")
        each = 10.0 if backward else 4.0  # These are the FLOPs for a pair of tokens and an element of a query.
        if name.startswith(("attend", "_varlen_attn")):
            self._queries = args[0].numel()
            return ATTENTION, each * args[0][0].numel() * self.pairs
        if name.startswith("_scaled_dot_product"):
            q, k = args[backward : backward + 2]
            if "cudnn" in name:
                self._queries = q.numel()
                return EVEN_ATTENTION, each * q.shape[1] * q.shape[3] * self.pairs
            return ATTENTION, each * q.numel() * k.shape[2] * (0.5 if any(arg is True for arg in args) else 1.0)
        return (OPAQUE if op.namespace == "snugtune" else ELEMENTWISE), 0.0


_FREE = {unsafe_view, aten.empty.memory_format, aten.empty_like.default, aten.new_empty.default}


@dataclass(frozen=True)
class _OverheardOps(Fast):
    hear: Callable[..., None] = print

    def calling(self, operation: str, method: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        self.hear(operation, method, arguments, options)


class _TracedDevice(Device):
    hear: Callable[..., None] | None = None  # It is told of each call of a kernel.

    def operations(self, kernels: bool) -> Plain:
        ops = super().operations(kernels)
        return _OverheardOps(**vars(ops), hear=self.hear) if kernels and self.hear else ops


class _TracedNetwork(Network):
    def __init__(self, blueprint: Blueprint, device: Device, attending: Callable[..., None]) -> None:
        """`attending` is told of each attention: its queries, keys, soft cap, sinks, and the pairs that attend."""
        super().__init__(blueprint, device)
        self._attending = attending
        self.half_read = False

    def read_in(self, packed: Pack, indices: np.ndarray) -> np.ndarray | None:
        """One layer stands in for all that are like it, so it may not spare what only the last can."""
        return super().read_in(packed, np.arange(0, len(packed), 2)) if self.half_read else None

    def attention_over(self, forest: Forest, size: int | None, altered: bool, captured: bool = False) -> Attention:
        attention = super().attention_over(forest, size, altered, captured or self.plan.captured)
        seen = np.minimum(forest.positions + 1, forest.window or len(forest.ends)) * (2 - forest.causal)
        pairs = float(seen.sum())

        def counted(
            q: Tensor, k: Tensor, v: Tensor, scale: float, cap: float | None, dropout: float,
            sinks: Tensor | None = None,
        ) -> Tensor:  # fmt: skip
            self._attending(q, k, cap, sinks, pairs)
            return attention(q, k, v, scale, cap, dropout, sinks)

        return counted


class Profiler:
    """Holds the whole model on `meta`, but runs only the first layer of each kind. The others are skipped."""

    def __init__(self, blueprint: Blueprint, abilities: Abilities, kernels: Kernels = ALL_PLAIN) -> None:
        self.kernels = kernels
        self._device = _TracedDevice("meta", abilities, kernels)
        self.network = network = _TracedNetwork(blueprint, self._device, self._attending)
        self._hear_attention: Callable[..., None] | None = None
        self.objective = objective_for(network)
        self.tower = TowerCost.of(network.tower)
        self.trained = network.trained()
        self.tensors, self.unshardable = network.tensors(), network.unshardable()
        # float32 weights are stepped with no stochastic rounding.
        self.exact = all(weight.dtype == torch.float32 for weight in self.trained.values())
        self.parameters = set(network.model.parameters())
        self.layers = network.layers
        self.alike = [self.layers[index] for index in stand_ins(network.skeleton.layers)]  # Each layer's stand-in.
        if blueprint.loops:  # Layers that are alike may still run different numbers of times.
            self.alike = list(self.layers)
        self._skipped = {layer.index for layer in self.layers if layer not in self.alike}
        self._outputs: dict[Any, Any] = {}
        numels = [layer.fused.adapter_numel() if layer.fused else 0 for layer in self.layers]
        self.joined_adapters = np.array(numels) * blueprint.dtype.itemsize  # (layers,) bytes
        idle = {weight for index in self._skipped for weight in self.layers[index].module.parameters()}
        idle.difference_update(*(layer.module.parameters() for layer in set(self.alike)))
        running = [weight for weight in self.trained.values() if weight not in idle]
        self._gradients = Gradients(running, network.device, False, network.adapters.trained_weights())
        self.profile, self.sliced_head = cache(self._profile), cache(self._sliced_head)

    def _attending(self, q: Tensor, k: Tensor, cap: float | None, sinks: Tensor | None, pairs: float) -> None:
        self._tracer.pairs = pairs
        if self._hear_attention:
            self._hear_attention(q, k, cap, sinks)

    def stand_ins(self, shapes: Sequence[Shape]) -> list[Example]:
        return [self.objective.stand_in(shape) for shape in shapes]

    @contextmanager
    def overheard(
        self, kernels: Kernels, hear: Callable[..., None], hear_attention: Callable[..., None]
    ) -> Iterator[None]:
        """Trace with `kernels`, telling of each call of one and of each attention."""
        self._device.kernels, self._device.hear, self._hear_attention = kernels, hear, hear_attention
        try:
            yield
        finally:
            self._device.kernels, self._device.hear, self._hear_attention = self.kernels, None, None

    @contextmanager
    def half_read(self) -> Iterator[None]:
        """Trace the last layer as it runs when some tokens' outputs are not read."""
        self.network.half_read = True
        try:
            yield
        finally:
            self.network.half_read = False

    def _profile(self, shapes: tuple[Shape, ...], plan: Plan, learning: bool) -> Profile:
        """One pass over `shapes`. `plan` recomputes all layers or none."""
        network, examples = self.network, self.stand_ins(shapes)

        def work() -> object:
            if learning:
                return Runner(network).backward(self.objective, examples, 1.0, (0,))
            return self.objective.terms(network.pack(examples))

        return self.traced(plan, work, sum(map(network.size, examples)))

    def traced(self, plan: Plan, work: Callable[[], object], tokens: int) -> Profile:
        """`work` makes one pass through the network."""
        network = self.network
        network.place(replace(plan, tokens=2**40, kernels=bool(self.kernels.fast())))
        self._tracer = tracer = _StepTracer(self._outputs)
        network.layers.observe(tracer.watch)
        tracer.tied = network.embedding.weight.shape if network.embedding.weight.requires_grad else None
        self._gradients.clear()
        try:
            with network.layers.skipping(self._skipped), tracer, torch.no_grad():
                work()
        except SnugtuneError:
            raise
        except Exception as error:  # It has passed the check at load, so only `meta` can be in the way.
            raise InputError(
                f"snugtune cannot plan for {network.config.model_type}, since a pass cannot be traced without the "
                f"weights' values ({first_line(error)}).\nChoose another model."
            ) from error
        layers = [tracer.parts[str(layer.index)] for layer in self.alike]
        return Profile(tokens, layers, tracer.parts[HEAD], tracer.parts[ENDS])

    def _sliced_head(self, tokens: int, chunk: int, learning: bool) -> int:
        """The most bytes that a head on disk needs beside its slices. The second of those takes as much as any."""
        ends, head = self.network.ends, self.network.head()
        assert ends.head is not None
        rows = ends.head[: ends.slice_rows()]
        with Tracer(remembered=self._outputs) as tracer, torch.set_grad_enabled(learning):
            hidden = rows.new_empty(tokens, rows.shape[1], requires_grad=learning)
            targets = rows.new_empty(tokens, dtype=torch.long)
            token_logprobs(hidden, targets, replace(head, slices=lambda: iter([(0, rows)] * 2)), chunk)
        return tracer.peak

    @cached_property
    def optimizer_peak(self) -> int:
        """The temporaries of the optimizer's largest piece."""
        if not self.trained:
            return 0
        largest = max(self.trained.values(), key=Tensor.numel)
        weight = nn.Parameter(largest.new_empty(min(PIECE, largest.numel())))
        device, job = self.network.device, self.network.blueprint.job
        optimizer, gradients = Optimizer({"": weight}, job, device, True), Gradients([weight], device, False)
        with Tracer() as tracer:
            optimizer.finish(optimizer.begin(gradients, 0.0, 1.0))
        kernel = self.kernels.adamw != PLAIN and not self.exact
        return tracer.peak // (1 + kernel)  # The kernel needs only copies of what waits in host memory.
