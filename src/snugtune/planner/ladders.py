"""The Plans that are open to a job: where its tensors could wait, and the ladders that lead to smaller ones."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

from snugtune.planner.estimate import Estimator
from snugtune.spec.plan import Plan

# A rung is one more layer with activation checkpointing ("recomputed"), with its input offloaded to the host, or with
# its weights streamed. Each ladder takes its first group of these through all layers, and then the next.
Ladder = tuple[tuple[str, ...], ...]
_ON_A_CARD: list[Ladder] = [
    (("recomputed",), ("offloaded",), ("streamed",)),
    (("recomputed", "offloaded"), ("streamed",)),
    (("recomputed", "streamed"), ("offloaded",)),
    (("recomputed", "offloaded", "streamed"),),
]
_KEEPING: Ladder = (("streamed",), ("recomputed", "offloaded"))  # Streamed layers keep their activations.
_FROM_DISK = "streamed", "on_disk"  # A CPU has no other place to stream from.
_GROUPS = (32, 16, 8, 6, 4, 3, 2, 1)  # that an update's passes may be made in
_STATES = (False, False), (True, False), (True, True)  # whether the optimizer's state leaves, and the gradients too


@dataclass(frozen=True)
class Ladders:
    """Every Plan that it gives keeps off the device, and on disk, at least what `floor` does."""

    estimator: Estimator
    reads_disk: bool  # whether frozen weights may wait on disk
    writes_state: bool  # whether trained weights and their state may too
    floor: Plan | None = field(default=None)

    @property
    def _floor(self) -> Plan:
        return self.floor or Plan()

    def _reads(self, plan: Plan) -> bool:
        return self.reads_disk and plan.shards == 1

    def reads_layers(self, plan: Plan) -> bool:
        blueprint = self.estimator.profiler.network.blueprint
        return self._reads(plan) and blueprint.takes_turns and (self.writes_state or not blueprint.full)

    def _keeps(self, plan: Plan) -> bool:
        """Whether a streamed layer need not be recomputed."""
        blueprint = self.estimator.profiler.network.blueprint
        return blueprint.fused and not blueprint.full and self.estimator.learning and plan.shards == 1

    def placements(self, shape: Plan) -> Iterator[Plan]:
        """`shape` with each choice of where all but the layers waits, starting with the fastest."""
        floor, ends = self._floor, self.estimator.profiler.network.ends
        for shards in [floor.shards] if self.floor else self.estimator.shard_counts:
            start = replace(shape, shards=shards, streamed=floor.streamed, on_disk=floor.on_disk)
            start = replace(start, recomputed=0 if self._keeps(start) else floor.streamed)
            heads = [False, True][floor.disk_head :] if self._reads(start) and ends.head is not None else [False]
            for head in heads:
                yield from (self._on_a_cpu if self.estimator.card.is_cpu else self._beside_a_card)(
                    replace(start, disk_head=head)
                )

    def _on_a_cpu(self, start: Plan) -> Iterator[Plan]:
        """Its host memory is the same memory, so whatever leaves goes to disk."""
        everything = replace(start, host_optimizer=True, host_gradients=True, host_embeddings=True)
        for plan in self.spills(everything) if self._reads(start) else [start]:
            hosted: dict[str, Any] = {"host_optimizer": plan.disk_optimizer, "host_gradients": plan.disk_gradients}
            yield replace(plan, host_embeddings=False, **hosted)

    def _beside_a_card(self, start: Plan) -> Iterator[Plan]:
        estimator, floor = self.estimator, self._floor
        tables = [False, True] if estimator.profiler.network.can_host_embeddings() and start.shards == 1 else [False]
        rewards = [False, True][floor.host_reward :] if estimator.reward_models else [False]
        stays: dict[str, Any] = {name: getattr(floor, name) for name in vars(floor) if name.startswith("disk_")}
        movable = estimator.profiler.tower.weights and not estimator.profiler.tower.in_model and start.shards == 1
        towers = [False, True][floor.host_tower :] if movable else [False]
        states = _STATES[: 1 + 2 * estimator.learning]
        for (optimizer, gradients), table, reward, tower in product(states, tables, rewards, towers):
            if (
                optimizer >= floor.host_optimizer
                and gradients >= floor.host_gradients
                and table >= floor.host_embeddings
            ):
                hosted = {"host_optimizer": optimizer, "host_gradients": gradients, "host_embeddings": table}
                hosted["host_tower"] = tower
                yield replace(start, host_reward=reward, **stays | hosted | {"disk_head": start.disk_head})

    def spills(self, plan: Plan) -> Iterator[Plan]:
        """`plan` with more and more of what it keeps in host memory on disk, apart from the layers."""
        if not self._reads(plan):
            return
        estimator, floor = self.estimator, self._floor
        plan = replace(
            plan, disk_embeddings=plan.host_embeddings and bool(estimator.profiler.network.ends.readable_tables)
        )
        # Several processes sum their gradients in memory.
        states = _STATES[: 1 + (self.writes_state and estimator.learning) * (1 + (estimator.group.size == 1))]
        for optimizer, gradients in states:
            fits_floor = optimizer >= floor.disk_optimizer and gradients >= floor.disk_gradients
            if fits_floor and optimizer <= plan.host_optimizer and gradients <= plan.host_gradients:
                yield replace(plan, disk_optimizer=optimizer, disk_gradients=gradients)

    def ladders(self, start: Plan) -> list[Ladder]:
        if not self.estimator.profiler.network.blueprint.recomputes:
            return []
        if not self.estimator.card.is_cpu:
            return _ON_A_CARD + [_KEEPING] * self._keeps(start)
        if not self.reads_layers(start):
            return [(("recomputed",),)]
        both: list[Ladder] = [(("recomputed",), _FROM_DISK), (_FROM_DISK, ("recomputed",))]
        return both[: 1 + self._keeps(start)]

    def rung(self, start: Plan, ladder: Ladder, rung: int) -> Plan:
        depth = self.estimator.depth
        counts: dict[str, Any] = {
            name: max(getattr(start, name), min(depth, rung - number * depth))
            for number, names in enumerate(ladder)
            for name in names
        }
        return replace(start, **counts)

    def groups(self, start: Plan) -> list[int]:
        """How many passes could go together, from one up to all those of an update."""
        estimator = self.estimator
        only_samples = estimator.generation and not estimator.learning
        if start.shards > 1 or only_samples or not estimator.profiler.network.can_take_turns():
            return [1]
        passes = estimator.workload.passes(start.tokens)
        return sorted({1, *(-(-passes // count) for count in _GROUPS)})
