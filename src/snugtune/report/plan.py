"""A plan as people read it, and as JSON."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from snugtune.planner.estimate import Estimate
from snugtune.planner.options import Option, roomier
from snugtune.planner.planning import Change, Planning
from snugtune.planner.search import ANY_HOST
from snugtune.report.bounds import Bounds
from snugtune.report.text import as_printed, plain
from snugtune.spec.cards import CARDS
from snugtune.spec.plan import Plan
from snugtune.spec.sizes import GiB, MiB, show_duration, show_size

OTHER_CARDS = ("t4", "rtx4090", "a100-40gb", "h100")
BAR = 40
PROCESS_VARIES = 16 * MiB  # On a CPU the process itself counts, and the next will not be quite as large as this one.
_BY_LENGTH = ("activations", "key/value cache", "working space")
COLOURS = ("blue", "magenta", "red", "green", "yellow", "white", "cyan", "bright_black")


@dataclass(frozen=True, repr=False)
class PlanReport:
    """What `snugtune.plan` returns. Print it, or read its attributes."""

    planning: Planning
    estimate: Estimate
    notes: Sequence[str] = ()

    @property
    def fits(self) -> bool:
        return self.planning.budget.allows(self.estimate)

    @property
    def peak_bytes(self) -> int:
        return self.estimate.peak

    @property
    def budget_bytes(self) -> int:
        return self.planning.budget.card

    @property
    def least_bytes(self) -> int:
        """The smallest `memory` that the job would run in."""
        return self._least.needed + PROCESS_VARIES * self.planning.card.is_cpu

    @cached_property
    def _least(self) -> Estimate:
        search = self.planning.search
        least = search.estimator(search.smallest(self.planning.budget.host).plan, every_phase=True)
        return min(least, self.estimate, key=lambda estimate: estimate.needed) if self.fits else self.estimate

    @property
    def host_bytes(self) -> int:
        return self.estimate.host

    @property
    def least_host_bytes(self) -> int:
        """Host memory that would do on the same card, with the weights read from disk."""
        return self._bounds.least_host.host

    @property
    def disk_bytes(self) -> int:
        """What the job writes to the cache. The model's own files and the run's checkpoints come on top."""
        return self.estimate.disk

    @property
    def disk_read_bytes(self) -> int:
        """In an update."""
        return int(self.estimate.time.read)

    @property
    def bound(self) -> str:
        return self._bounds.bound

    @cached_property
    def _bounds(self) -> Bounds:
        return Bounds(self.planning, self.estimate)

    @property
    def phases(self) -> dict[str, int]:
        return self.estimate.phases

    @property
    def parts(self) -> dict[str, int]:
        return self.estimate.parts

    @property
    def path(self) -> str:
        """How rows go through the layers: "fused", "packed", or "rows" for one at a time."""
        blueprint = self.planning.blueprint
        return "fused" if blueprint.fused else "packed" if blueprint.packed else "rows"

    @property
    def settings(self) -> dict[str, Any]:
        return asdict(self.estimate.plan) | {"dtype": str(self.planning.blueprint.dtype).removeprefix("torch.")}

    @property
    def tokens_per_second(self) -> float:
        return self._speed(self.estimate)

    @property
    def seconds(self) -> float | None:
        return self.planning.search.estimator.run_seconds(self.estimate) if self.planning.workload.updates else None

    def _speed(self, estimate: Estimate) -> float:
        return round(self.planning.workload.tokens / estimate.seconds, 1)

    @cached_property
    def changes(self) -> list[Change]:
        return [] if self.fits else self.planning.changes()

    @cached_property
    def roomier(self) -> list[Option]:
        """More or larger cards, for a job that does not fit, or fits only by streaming its weights."""
        return roomier(self.planning) if not self.fits or self.estimate.plan.streamed else []

    def _roomier_in_words(self) -> list[str]:
        if not self.roomier:
            return []
        offers = " or on ".join(f"{each} (about {each.tokens_per_second:,.0f} tokens/s)" for each in self.roomier)
        return [f"There is room for all its weights on {offers}." if self.fits else f"As it is, it fits on {offers}."]

    def _least_in_words(self) -> list[str]:
        host = "" if self.planning.card.is_cpu else f", beside {show_size(self._least.host)} on the host"
        return [f"The least memory that would do is {show_size(self.least_bytes)}{host}."] * self.fits

    @cached_property
    def other_cards(self) -> dict[str, Estimate | None]:
        others = {name: self.planning.on(CARDS[name]) for name in OTHER_CARDS if name != self.planning.card.name}
        return {name: planning.best for name, planning in others.items() if planning}

    @cached_property
    def fp8(self) -> Estimate | None:
        """What `quantize: fp8` would give on this card."""
        return self._in_8_bits("fp8")

    @cached_property
    def int8(self) -> Estimate | None:
        """What `quantize: int8` would give on this card, if that is faster."""
        found = self._in_8_bits("int8")
        return found if found and found.seconds < self.estimate.seconds else None

    def _in_8_bits(self, kind: str) -> Estimate | None:
        planning = self.planning.in_8_bits(kind) if self.fits else None
        return planning.best if planning else None

    def _8_bits_in_words(self) -> list[str]:
        return [
            f"With --quantize {kind}, which changes the results a little, the prediction is {show_size(found.peak)} "
            f"and {self._speed(found):,.0f} tokens/s, {self._speed(found) / self.tokens_per_second:.2f} times this."
            for kind, found in (("fp8", self.fp8), ("int8", self.int8))
            if found
        ]

    def to_json(self) -> dict[str, Any]:
        names = ("fits", "peak_bytes", "budget_bytes", "host_bytes", "phases", "parts", "settings", "tokens_per_second")
        more = ("seconds", "least_bytes", "least_host_bytes", "disk_bytes", "disk_read_bytes", "bound", "path")
        return {name: getattr(self, name) for name in (*names, *more)} | {
            "card": self.planning.card.name,
            "gpus": self.planning.group.size,
            "host_budget_bytes": None if self.planning.budget.host == ANY_HOST else self.planning.budget.host,
            "disk_budget_bytes": None if self.planning.budget.disk == ANY_HOST else self.planning.budget.disk,
            "helps": self._bounds.helps if self.fits else [],
            "obstacle": None if self.fits else self._obstacle(),
            "changes": [
                {"option": change.option, "peak_bytes": change.estimate.peak, "host_bytes": change.estimate.host}
                for change in self.changes
            ],
            "roomier": [option.to_json() for option in self.roomier],
            "other_cards": {
                name: {"fits": True, "peak_bytes": found.peak, "tokens_per_second": self._speed(found)}
                if found
                else {"fits": False}
                for name, found in self.other_cards.items()
            },
            "fp8": self.fp8 and {"peak_bytes": self.fp8.peak, "tokens_per_second": self._speed(self.fp8)},
            "int8": self.int8 and {"peak_bytes": self.int8.peak, "tokens_per_second": self._speed(self.int8)},
            "notes": list(self.notes),
        }

    def short(self) -> str:
        card, budget = self.planning.card, self.planning.budget
        count = self.planning.group.size
        where = "in memory" if card.is_cpu else f"on the {card.name}"
        if count > 1:
            where = f"in each of {count} processes" if card.is_cpu else f"on each of {count} {card.name} cards"
        within = f" of {show_size(budget.host)}" * (budget.host != ANY_HOST)
        host = "" if card.is_cpu else f", and {show_size(self.host_bytes)}{within} on the host"
        size = self.peak_bytes if self.fits else self.estimate.needed
        use = f"{show_size(size)} of {show_size(budget.card)} {where}{host}"
        if not self.fits:
            advice = *self._advice(), *self._roomier_in_words()
            return "\n".join([f"Does not fit: at the very least it needs {use}.", self._obstacle(), *advice])
        duration = f", {show_duration(self.seconds)} in all" if self.seconds else ""
        how = in_words(self.estimate.plan, self.planning.search.estimator.depth)
        if self.planning.workload.new_tokens:
            how += f" Answers are sampled up to {self.estimate.plan.sequences:,} at a time."
            duration += " if answers run to their limit"
        speed = f"About {self.tokens_per_second:,.0f} tokens/s{duration}."
        return "\n".join([f"Fits: {use}.", how, " ".join([speed, *self._bounds.in_words()])])

    @cached_property
    def _with_any_disk(self) -> Estimate | None:
        return self.planning.with_any_disk()

    def _obstacle(self) -> str:
        estimator, budget = self.planning.search.estimator, self.planning.budget
        if found := self._with_any_disk:
            job, needed = self.planning.blueprint.job, -(-found.disk // GiB)
            what = "trained weights or their state" if found.time.written else "quantised weights"
            waits = f"It would fit, with the same results, if {show_size(found.disk)} of {what} could wait on disk"
            if found.time.written:
                waits += f", which writes {show_size(found.time.written)} an update"
            if (job.disk is None and found.time.written) or (job.disk is not None and job.disk < found.disk):
                return f"{waits}. Give --disk {needed}GiB to allow that."
            return f"{waits}. {job.cache_folder} has room for {show_size(budget.disk)}; give another folder as --cache."
        if not self.planning.card.is_cpu:
            roomy = self.planning.search.smallest(ANY_HOST)
            if roomy.peak <= budget.card:
                weights, state = estimator.whole.weights, estimator.whole.gradients + estimator.whole.moments
                return (
                    f"Host memory is in the way: the weights take {show_size(weights)}, gradients and "
                    f"optimizer state {show_size(state)}. What the card cannot hold of them, and of the "
                    "layers' inputs, must wait there or on disk. "
                    f"{show_size(self.least_host_bytes)} of it would be enough."
                )
        name, size = max(self.parts.items(), key=lambda part: part[1])
        length = f" for a row of {self.planning.workload.longest:,} tokens" * (name in _BY_LENGTH)
        return f"The largest part is the {name}{length}: {show_size(size)}."

    def _advice(self) -> list[str]:
        if not self.changes:
            hopeless = "No change of precision, tuning or length is enough. It needs more memory or a smaller model."
            return [] if self._with_any_disk else [hopeless]
        lines = [f"  {change.option}  ({show_size(change.estimate.peak)})" for change in self.changes]
        return ["Each of these would fit, but changes the results:", *lines]

    def __rich__(self) -> RenderableType:
        verdict, *rest = self.short().split("\n")
        heading = plain(verdict)
        heading.stylize("bold green" if self.fits else "bold red")
        scale = BAR / max(self.peak_bytes, self.budget_bytes)
        bar, parts = Text("  "), Table.grid(padding=(0, 2))
        for justify in ("left", "left", "right"):
            parts.add_column(justify=justify)
        for (name, size), colour in zip(self.parts.items(), COLOURS * 2, strict=False):
            bar.append("█" * round(size * scale), colour)
            if size:
                parts.add_row(Text("  █", colour), name, show_size(size))
        bar.append("·" * max(0, BAR + 2 - len(bar)), "dim")
        cards = Table("Other cards", "Peak", "Host", "Tokens/s", box=None, pad_edge=False)
        for name, found in self.other_cards.items():
            figures = [show_size(found.peak), show_size(found.host), f"{self._speed(found):,.0f}"] if found else []
            cards.add_row(f"  {name}", *(figures or ["does not fit"]))
        rest += [*self._bounds.helps_in_words(), *self._bounds.least_host_in_words()] if self.fits else []
        rest += [*self._least_in_words(), *self._roomier_in_words() * self.fits, *self._8_bits_in_words(), *self.notes]
        return Group(heading, "", bar, parts, "", *map(plain, rest), "", cards)

    def __repr__(self) -> str:
        return as_printed(self)


def in_words(plan: Plan, depth: int) -> str:
    def layers(count: int) -> str:
        return "every layer" if count == depth else f"{count} of {depth} layers"

    hosted = {
        f"the weights of {layers(plan.streamed - plan.on_disk)}": plan.streamed - plan.on_disk,
        f"the inputs of {layers(plan.offloaded)}": plan.offloaded,
        "the embeddings": plan.host_embeddings > plan.disk_embeddings,
        "the vision tower": plan.host_tower,
        "the reward model": plan.host_reward,
        "the gradients": plan.host_gradients > plan.disk_gradients,
        "the optimizer's state": plan.host_optimizer > plan.disk_optimizer,
    }
    on_disk = {
        f"the weights of {layers(plan.on_disk)}": plan.on_disk,
        "the embeddings": plan.disk_embeddings,
        "the head": plan.disk_head,
        "the gradients": plan.disk_gradients,
        "the optimizer's state": plan.disk_optimizer,
    }
    words = {
        f"Up to {plan.tokens:,} tokens a pass": True,
        f"{plan.together:,} passes through each layer together": plan.together > 1,
        f"{layers(plan.recomputed)} recomputed": plan.recomputed,
        "all activations kept": not plan.recomputed,
        f"MLPs in tiles of {plan.tile:,} tokens": plan.tile,
        "layers compiled": plan.compiled,
        "replayed as CUDA graphs": plan.captured,
        f"weights and state sharded {plan.shards} ways": plan.shards > 1,
        "in host memory " + ", ".join(what for what, on in hosted.items() if on): any(hosted.values()),
        "on disk " + ", ".join(what for what, on in on_disk.items() if on): plan.uses_disk,
    }
    return "; ".join(what for what, on in words.items() if on) + "."
