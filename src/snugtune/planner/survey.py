"""The calls that a job will make of its fast operations, found by running its own passes on `meta`.

The card is then tried on exactly these. An operation that no pass calls gets no case, and so never gets a kernel.
"""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle
from typing import Any

from torch import Tensor

from snugtune.data.lengths import Shape
from snugtune.engine.gradients import PIECE
from snugtune.engine.optimizer import SMALLEST_8BIT, is_exact
from snugtune.engine.runner import Runner
from snugtune.families.records import context_of
from snugtune.ops import choice, scans
from snugtune.ops.attention import EVEN_LENGTH, MOST_FLASH_SIZE
from snugtune.ops.kernels import padded
from snugtune.ops.tilings import head_sizes
from snugtune.planner.profile import Profiler
from snugtune.planner.workload import Workload
from snugtune.spec.kernels import PLAIN
from snugtune.spec.plan import Plan
from snugtune.tuning.cases import AdamWCase, AttentionCase, Case, Heads, MethodCase
from snugtune.tuning.decoding_cases import DecodeCase, FewRowsCase
from snugtune.tuning.expert_case import ExpertCase
from snugtune.tuning.recurrent_cases import ConvolutionCase, DeltaCase, StepCase

# The small cases run a little past one tile of any kernel, so that each has a last tile that is partly empty.
SMALL_TOKENS, SMALL_WINDOW = 70, 32
SMALL_ROWS, SMALL_TREES = ((137,), (5,), (23,)), ((70,), (5,), (33, 40, 17))
PREFIXED = ((128, *[41] * 16), (5,))  # so many rows behind one prefix that its keys' gradient is shared out
LEAST_LARGE, MOST_LARGE, LONGEST_ROW = 256, 4096, 16384  # tokens of the large cases


@dataclass(frozen=True)
class Survey:
    """Lists the cases on which a card's kernels must be checked for one job.

    Sizes are rounded to powers of two, so that jobs which are alike share a verdict.
    """

    profiler: Profiler
    workload: Workload

    def cases(self, large: bool) -> list[Case]:
        """Without `large`, only those that are quick to check."""
        kernels = self.profiler.kernels
        found = dict.fromkeys([*self._overheard(large), *self._recurrent_cases(), *self._optimizer_cases()])
        return [case for case in found if kernels[case.operation] != PLAIN and (large or not case.large)]

    @property
    def _learning(self) -> bool:
        return self.profiler.network.blueprint.trainable

    @property
    def _tokens(self) -> int:
        return min(MOST_LARGE, padded(int(self.workload.tokens), LEAST_LARGE))

    @property
    def _typical_row(self) -> tuple[int, bool]:
        """Its tokens, and whether it has branches."""
        workload = self.workload
        branched = len(workload.worst_pass(self._tokens)[0]) > 1 and self.profiler.network.shares_prompts
        branched |= any(trees.shares for trees in workload.trees)
        return min(LONGEST_ROW, padded(int(workload.tokens / workload.answers), 16)), branched

    def _shape(self, tokens: int) -> Shape:
        task = self.profiler.network.blueprint.job.task_spec
        branches = 2 if task.rows == "pairs" else int(task.samples)
        return (tokens - branches * (tokens // 4), *[tokens // 4] * branches)

    def _overheard(self, large: bool) -> Iterator[Case]:
        profiler, network = self.profiler, self.profiler.network
        calls: list[Case] = []
        heads: dict[Heads, None] = {}

        def hear(large: bool, operation: str, *call: Any) -> None:
            if operation == "few_rows":
                sequences = min(64, padded(self.workload.answers)) * bool(self.workload.new_tokens)
                calls.extend(FewRowsCase.around(call[1], network.device.abilities, sequences))
                return
            calls.append(
                ExpertCase.of(large, *call[:2]) if operation == "experts" else MethodCase.of(operation, large, *call)
            )

        def hear_attention(q: Tensor, k: Tensor, cap: float | None, sinks: Tensor | None) -> None:
            layers = [each.layer for each in profiler.layers]
            for layer in [layer for layer in layers if layer.head_size == q.shape[3]] or layers:
                shape = q.shape[1], k.shape[1], q.shape[3]
                heads[Heads(*shape, bool(cap), layer.window, not network.blueprint.encoder, sinks is not None)] = None

        # Where an operation that fuses others is given up, those others take its place, so they are checked too.
        unfused = replace(profiler.kernels, lora_down=PLAIN, lora_gate=PLAIN, lora_grads=PLAIN, few_rows=PLAIN)
        sizes = [(False, SMALL_TOKENS), *[(True, self._tokens - 1)] * large]
        if unfused.int8_matmul != PLAIN:  # Only the library's matmul has its sums scaled by another operation.
            unfused = replace(unfused, int8_matmul="int_mm")
        for kernels in dict.fromkeys([profiler.kernels, unfused]):
            for is_large, tokens in sizes:
                with profiler.overheard(kernels, partial(hear, is_large), hear_attention):
                    self._passes(tokens, is_large)
        yield from calls
        for each in heads:
            yield from self._attention_cases(each)

    def _passes(self, tokens: int, large: bool) -> None:
        profiler, network = self.profiler, self.profiler.network
        context = context_of(network.config)
        examples = profiler.stand_ins([self._shape(min(tokens, context))] * max(1, tokens // context))

        def forward(examples: Any, reference: bool = False) -> object:
            with network.reference() if reference else nullcontext():
                packed = network.pack(examples)
                return network.scores(packed) if network.blueprint.classifier else network.logprobs(packed)

        passes: list[Callable[[], object]] = [partial(forward, examples)] * (not (large and self._learning))
        if self._learning:
            passes.append(partial(Runner(network).backward, profiler.objective, examples, 1.0, (0,)))
        if not large and not network.blueprint.classifier:  # as few tokens as a step of decoding has
            passes.append(partial(forward, profiler.stand_ins([(2,)])))
        if not large and network.blueprint.earlier and self._learning:  # without the new adapter, ranks differ
            passes.append(partial(forward, examples, reference=True))
        for each in passes:
            profiler.traced(Plan(), each, tokens)
        if not large and network.blueprint.fused:  # The last layer takes its queries apart from its keys and values.
            with profiler.half_read():
                for each in passes:
                    profiler.traced(Plan(), each, tokens)

    def _attention_cases(self, heads: Heads) -> Iterator[Case]:
        network, workload, learning = self.profiler.network, self.workload, self._learning
        small = replace(heads, window=heads.window and SMALL_WINDOW)
        if not network.blueprint.classifier:
            sequences, places = min(64, padded(workload.answers)), min(MOST_LARGE, padded(workload.longest, 64))
            selects = any(layer.selection for layer in network.skeleton.layers) and not heads.window
            yield DecodeCase("decode_graphs", False, small, 3, 45, 2)
            for rows, held, copies in (2, 45, 1), (3, 150, 2):  # The second is split among programs.
                yield DecodeCase("decode_attention", False, small, rows, held, copies, selects)
            if workload.new_tokens:
                yield DecodeCase("decode_attention", True, heads, sequences, places, min(sequences, workload.copies))
        if heads.size not in head_sizes(network.device.abilities):
            return
        row, branched = self._typical_row
        trees = SMALL_TREES if heads.causal else SMALL_ROWS
        yield AttentionCase("attention", False, small, trees, learning)
        if learning and heads.causal:
            yield AttentionCase("attention", False, small, PREFIXED, True)
        yield AttentionCase("attention", True, heads, _ragged(row, self._tokens, branched), learning)
        if network.can_capture():  # whose packs are filled up to a multiple of 64
            yield AttentionCase("graphs", False, small, (*SMALL_TREES, (27,)), True)
        if heads.altered or heads.size > MOST_FLASH_SIZE:
            return
        yield AttentionCase("row_attention", False, small, SMALL_ROWS, learning)
        yield AttentionCase("row_attention", True, heads, _ragged(row, self._tokens, False), learning)
        if workload.longest % EVEN_LENGTH == 0 and heads.size <= choice.MOST_CUDNN_SIZE:
            whole, length = replace(heads, window=None), min(LONGEST_ROW, workload.longest)
            yield AttentionCase("even_attention", False, whole, ((EVEN_LENGTH,),) * 2, learning)
            yield AttentionCase("even_attention", True, whole, ((length,),) * max(1, self._tokens // length), learning)

    def _recurrent_cases(self) -> Iterator[Case]:
        network, learning, (row, branched) = self.profiler.network, self._learning, self._typical_row
        mixers = [mixer for layer in network.skeleton.layers for mixer in layer.mixers] * network.blueprint.recurs
        for large, trees in (False, (*SMALL_TREES, (65, 1, 2))), (True, _ragged(row, self._tokens, branched)):
            for mixer in mixers:
                (width, _, taps), biased = mixer.conv.weight.shape, mixer.conv.bias is not None
                options = biased, mixer.heads is not None, mixer.conv.weight.requires_grad
                yield ConvolutionCase("convolution", large, trees, learning, width, taps, *options)
                if mixer.heads and scans.takes(mixer.heads):
                    yield DeltaCase("delta_rule", large, trees, learning, mixer.heads)
                    yield from [StepCase("delta_step", False, mixer.heads)] * (not network.blueprint.classifier)

    def _optimizer_cases(self) -> Iterator[Case]:
        job = self.profiler.network.blueprint.job
        for weight in self.profiler.trained.values():
            if not is_exact(weight, job):
                tiny = weight.numel() < SMALLEST_8BIT  # whose moments are float32
                yield AdamWCase("adamw", False, 1200 if tiny else SMALLEST_8BIT + 1200, weight.dtype, job.optimizer)
                yield from [AdamWCase("adamw", True, PIECE, weight.dtype, job.optimizer)] * (not tiny)


def _ragged(row: int, tokens: int, branched: bool) -> tuple[Shape, ...]:
    """Rows on both sides of `row` tokens, until there are `tokens`."""
    lengths: list[int] = []
    for length in cycle((row - 3, row // 2 + 1)):
        if sum(lengths) >= tokens - 3:
            break
        lengths.append(length)
    return tuple((n - 2 * (n // 4), n // 4, n // 4) if branched else (n,) for n in lengths)
