"""The pass without gradients that counts a mixture's routing over a whole update, before its gradient is taken."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from snugtune.data.example import Example
from snugtune.engine.runner import Runner
from snugtune.objectives.objective import Objective


@contextmanager
def balancing(runner: Runner, objective: Objective, examples: Sequence[Example]) -> Iterator[dict[str, float]]:
    """Within it, backward passes over `examples` add the gradient of any balance loss. It gives that loss's metric."""
    network, balance = runner.network, runner.network.balance
    if balance is None or not examples:
        yield {}
        return

    @torch.no_grad()
    def count() -> list[Tensor]:
        rows = [examples[index] for index in runner.share(examples)]
        pieces = objective.pieces(rows) if rows else ()
        passes = runner.over(pieces, lambda pack: balance.tally(partial(network.outputs, pack)))
        return [tally.cpu() for indices, tally in passes if indices]

    tallies = [tally for share in runner.jointly(count) for tally in share]
    try:
        yield {"balance_loss": balance.aim(torch.stack(tallies).sum(0).to(network.device.torch))} if tallies else {}
    finally:
        balance.slopes = None
