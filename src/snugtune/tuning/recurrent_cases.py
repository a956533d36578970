"""The calls that recurrent and convolution layers make of their kernels, as `cases` describes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from snugtune.ops.agreement import precision
from snugtune.ops.recurrence import DeltaHeads
from snugtune.ops.scans import Scans, step
from snugtune.tuning.cases import Case, Noise, Output, Prepared


@dataclass(frozen=True)
class _RecurrentCase(Case):
    trees: tuple[tuple[int, ...], ...]  # the lengths of each one's trunk and branches
    backward: bool

    @property
    def tokens(self) -> int:
        return sum(map(sum, self.trees))

    def scans(self, noise: Noise) -> Scans:
        roots = accumulate(map(sum, self.trees), initial=0)
        return Scans(
            [[*accumulate(tree, initial=root)] for tree, root in zip(self.trees, roots, strict=False)], noise.device
        )

    def prepared(
        self, work: Callable[..., Sequence[Tensor]], inputs: dict[str, Tensor], grad: Tensor, unit: float
    ) -> Prepared:
        """`work` takes the `inputs`, and returns the output and perhaps the last states."""

        @torch.set_grad_enabled(self.backward)
        def run() -> dict[str, Tensor]:
            leaves = [x.detach().requires_grad_(self.backward) for x in inputs.values()]
            results = work(*leaves)
            grads = torch.autograd.grad(results[0], leaves, grad) if self.backward else ()
            found = dict(zip(("the output", "the last state"), results, strict=False))
            return found | {f"the gradient of {name}": x for name, x in zip(inputs, grads, strict=False)}

        return Prepared(run, lambda found: {name: Output(x.detach(), unit) for name, x in found.items()})


@dataclass(frozen=True)
class ConvolutionCase(_RecurrentCase):
    """A short convolution over a pack."""

    width: int
    taps: int
    biased: bool
    swish: bool
    trained: bool

    def prepare(self, noise: Noise) -> Prepared:
        scans, x, grad = self.scans(noise), noise.normal(self.tokens, self.width), noise.normal(self.tokens, self.width)
        weight, bias = noise.normal(self.width, self.taps, size=0.5), noise.normal(self.width) if self.biased else None

        def work(x: Tensor, weight: Tensor = weight) -> list[Tensor]:
            return [scans.convolve(x, weight, bias, self.swish)]

        inputs = {"the input": x} | ({"the weight": weight} if self.trained else {})
        return self.prepared(work, inputs, grad, precision(noise.dtype))


@dataclass(frozen=True)
class DeltaCase(_RecurrentCase):
    """The gated delta rule over a pack."""

    heads: DeltaHeads

    def prepare(self, noise: Noise) -> Prepared:
        scans, heads = self.scans(noise), self.heads
        decay, beta = (noise.normal(self.tokens, heads.values, dtype=torch.float32) for _ in range(2))
        # The state must last through several chunks, or a fault in carrying it would not show.
        inputs = {"q, k and v": noise.normal(self.tokens, heads.width), "the decay": -0.01 * decay.abs()}
        grad = noise.normal(self.tokens, heads.values, heads.value_size)

        def work(qkv: Tensor, decay: Tensor, beta: Tensor) -> Sequence[Tensor]:
            return scans.scan(qkv, decay, beta, heads, not self.large)[: 1 if self.large else 2]

        return self.prepared(work, inputs | {"beta": beta.sigmoid()}, grad, precision(noise.dtype))


@dataclass(frozen=True)
class StepCase(Case):
    """One token of each of a few sequences through the gated delta rule."""

    heads: DeltaHeads
    rows: int = 3

    def prepare(self, noise: Noise) -> Prepared:
        heads, qkv = self.heads, noise.normal(self.rows, self.heads.width)
        decay, beta = (noise.normal(self.rows, heads.values, dtype=torch.float32) for _ in range(2))
        states = noise.normal(self.rows, *heads[1:], size=0.2, dtype=torch.float32)

        def outputs(out: Tensor) -> dict[str, Output]:
            exact = precision(torch.float32)
            return {"the output": Output(out, precision(noise.dtype)), "the state": Output(states, exact)}

        return Prepared(lambda: step(noise.device.kernels, states, qkv, -decay.abs(), beta.sigmoid(), heads), outputs)
