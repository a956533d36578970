"""Processes that share a model each sample their own prompts, but FSDP2 needs them all to run it equally often."""

from collections.abc import Callable
from typing import Self

import numpy as np

from snugtune.data.example import Example, Span
from snugtune.model.network import Network
from snugtune.spec.errors import SnugtuneError


class Lockstep:
    """Before each pass, the processes tell each other whether they still have work. Those with none run one token.

    A layer's weights are gathered in the same way whatever goes through it, so one process may prefill while another
    decodes. Where the model is not sharded, this only does the work.
    """

    def __init__(self, network: Network) -> None:
        self.network, self._all_stopped = network, False

    def run(self, work: Callable[[Self], None]) -> None:
        """`work` must call `before_pass` before each of its passes."""
        self.network.in_step(lambda: self._to_the_end(work) if self.network.sharding else work(self))

    def before_pass(self) -> None:
        if self.network.sharding:
            self._anyone(lambda: True)

    def _to_the_end(self, work: Callable[[Self], None]) -> None:
        try:
            work(self)
        except SnugtuneError as error:  # Such as logits that are not finite, which the others need not have met.
            if not self._all_stopped:
                self._anyone(_raising(error))
            raise
        idle = self.network.pack([Example(Span(np.zeros(1, np.int32), np.zeros(1, bool)))])
        while self._anyone(lambda: False):
            self.network.outputs(idle)

    def _anyone(self, working: Callable[[], bool]) -> bool:
        """Whether any process is `working`. If that raises in one, it does in all."""
        self._all_stopped = True
        found = any(self.network.device.group.together(working))
        self._all_stopped = False
        return found


def _raising(error: Exception) -> Callable[[], bool]:
    def work() -> bool:
        raise error

    return work
