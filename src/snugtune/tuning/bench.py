"""The work that touches the card: measuring its rates, and checking and timing one candidate."""

import gc
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace

import torch

from snugtune.ops.agreement import mismatch
from snugtune.ops.device import Cuda
from snugtune.ops.failures import cause_of, is_out_of_memory
from snugtune.spec.cards import Card
from snugtune.spec.kernels import ALL_PLAIN, KernelFailed, Kernels
from snugtune.spec.sizes import GiB, MiB
from snugtune.tuning.cases import Case, Noise

SIDE, COPIED = 4096, 128 * MiB  # These are the sizes of the matmul and the copies that measure the card.
SUSTAINED_SECONDS = 1.0  # This is long enough for a card to reach its power limit.
ROUNDS, ROUND_SECONDS = 3, 0.01  # A case is timed in rounds, and the fastest counts.
PLAUSIBLE_CONTEXT = range(64 * MiB, 2 * GiB)


@dataclass(frozen=True)
class Trial:
    """How a candidate fared on an operation's cases."""

    fault: str | None = None
    seconds: float | None = None  # This is the sum over the large cases, if they were timed.
    lasting: bool = True  # It is false for a fault that may pass, which is then not cached.


@dataclass(frozen=True)
class Bench:
    """Runs measurements and trials on one card. It is pickled to a `child.Child`, which calls its methods."""

    card: Card
    index: int  # among the visible cards
    budget: int  # bytes that it may take on the card, its own context included

    def start(self) -> None:
        torch.cuda.set_device(self.index)
        ones = torch.ones(64, 64, dtype=torch.float16, device=self._device().torch)
        (ones @ ones).sum().item()  # cuBLAS's handle is part of the context

    def wait(self) -> None:
        """Wait for the card. This raises if a kernel has corrupted the context, which this process cannot mend."""
        torch.cuda.synchronize()

    def _device(self, kernels: Kernels = ALL_PLAIN) -> Cuda:
        return Cuda(self.card.abilities, self.card.context, kernels)

    def measured(self, used_before: int, timed: bool) -> Card | None:
        """The card with its own figures, or None if it is too full to be measured now.

        `used_before` is what all processes held on it before this one began.
        """
        device, card = self._device(), self.card
        held = device.held_by_others()
        context = next((size for size in (held - used_before, held) if size in PLAUSIBLE_CONTEXT), card.context)
        if not timed:
            return replace(card, context=context)
        try:
            matrix = torch.randn(SIDE, SIDE, device=device.torch, dtype=torch.float16)
            here, there, host = (device.empty((COPIED,), torch.uint8, host=host) for host in (False, False, True))
            _seconds(lambda: matrix @ matrix, 1, SUSTAINED_SECONDS)
            flops = 2 * SIDE**3 / _seconds(lambda: matrix @ matrix, 1, SUSTAINED_SECONDS / 4)
        except torch.OutOfMemoryError:
            return None
        link = COPIED / _seconds(lambda: here.copy_(host, non_blocking=True))
        # The planner expects a card's listed bandwidth, which is about a tenth above a copy's.
        bandwidth = 1.1 * 2 * COPIED / _seconds(lambda: there.copy_(here))
        return replace(card, context=context, flops=flops, link=link, bandwidth=bandwidth)

    def trial(self, kernels: Kernels, dtype: torch.dtype, cases: Sequence[Case], timed: bool) -> Trial:
        """Check a candidate against its twin on each case, and time the large ones if `timed`.

        `kernels` has the candidate, and those of the operations that its twin calls.
        """
        times = []
        for case in cases:
            device = self._device(kernels)
            try:
                with device.limited(self.budget, 0) if case.large else nullcontext():
                    if failed := self._failure(case, device, dtype):
                        return failed
                    if timed and case.large:
                        times.append(_seconds(case.prepare(_noise(device, dtype, False)).run))
            except KernelFailed as failure:
                return Trial(failure.reason)
            except Exception as error:
                if not is_out_of_memory(error):
                    return Trial(f"it failed ({cause_of(error)})")
                if not case.large:
                    return Trial("there was no room on the card to check it", lasting=False)
                timed = False  # The small cases have checked it, but a time without this case would be too low.
                gc.collect()
        return Trial(seconds=sum(times) if timed and times else None)

    def _failure(self, case: Case, device: Cuda, dtype: torch.dtype) -> Trial | None:
        # The twin rounds to FP8 wherever the candidate does. In float32 its FP8 matmul is the simulated one.
        twins = self._device(Kernels(fp8_matmul=device.kernels.fp8_matmul))
        try:
            prepared = case.prepare(_noise(twins, dtype, True))
            expected = prepared.outputs(prepared.run())
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return Trial(f"its twin failed, so it could not be checked ({cause_of(error)})", lasting=False)
        prepared = case.prepare(_noise(device, dtype, False))
        found = prepared.outputs(prepared.run())
        if found.keys() != expected.keys():
            return Trial("it gave other tensors than its twin")
        faults = (mismatch(name, x, expected[name].values, *allowed) for name, (x, *allowed) in found.items())
        return next((Trial(f"it gave wrong results ({fault})") for fault in faults if fault), None)


def _noise(device: Cuda, dtype: torch.dtype, exact: bool) -> Noise:
    return Noise(device, dtype, exact, device.generator(0))


def _seconds(work: Callable[[], object], rounds: int = ROUNDS, each: float = ROUND_SECONDS) -> float:
    """Time one call of `work` by the host's clock, so that launching counts wherever it is the slower part."""

    def timed(calls: int) -> float:
        torch.cuda.synchronize()
        started = time.perf_counter()
        for _ in range(calls):
            work()
        torch.cuda.synchronize()
        return (time.perf_counter() - started) / calls

    timed(1)
    calls = max(1, int(each / timed(1)))
    return min(timed(calls) for _ in range(rounds))
