"""What `snugtune check` found, as plain text that survives being pasted into a bug report, and as JSON."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from snugtune.spec.kernels import IN_WORDS
from snugtune.spec.sizes import show_size


@dataclass(frozen=True, repr=False)
class CheckReport:
    """What `snugtune.check` returns. Print it, or read its attributes."""

    machine: dict[str, str | None]
    card: dict[str, Any] | None
    operations: list[dict[str, Any]]
    memory: dict[str, Any] | None
    rungs: list[dict[str, Any]]

    @property
    def faults(self) -> list[str]:
        named = [
            (f"{each['operation']} ({candidate['name']})", candidate["fault"])
            for each in self.operations
            for candidate in each["candidates"]
        ]
        named += [("the largest pass", self.memory and self.memory["fault"])]
        named += [(rung["rung"], rung["fault"]) for rung in self.rungs]
        return [f"{name}: {fault}" for name, fault in named if fault]

    @property
    def ok(self) -> bool:
        return not self.faults

    def to_json(self) -> dict[str, Any]:
        return {"ok": self.ok, "faults": self.faults} | asdict(self)

    def __repr__(self) -> str:
        sections = (self._machine(), self._operations(), self._memory(), self._rungs(), self._conclusion())
        return "\n\n".join(filter(None, ("\n".join(lines) for lines in sections)))

    def _machine(self) -> Iterator[str]:
        yield from _table([(name, value) for name, value in self.machine.items() if value])
        card = self.card
        if card is None:
            yield "\ntorch sees no card here, so only the CPU's rungs were checked."
            return
        abilities = ", ".join(name for name, has in card["abilities"].items() if has is True and name != "card")
        yield f"\n{card['name']}" + f", the first of {card['count']} cards" * (card["count"] > 1)
        rates = (
            f"{card['flops'] / 1e12:,.0f} TFLOP/s in 16 bits, {card['bandwidth'] / 1e9:,.0f} GB/s within the card, "
            f"{card['link'] / 1e9:,.1f} GB/s from the host"
        )
        yield from _table(
            [
                ("memory", f"{show_size(card['memory'])}, of which a context takes {show_size(card['context'])}"),
                ("rates", rates if card["timed"] else "not measured"),
                ("abilities", abilities or "none"),
            ]
        )
        if card["obstacle"]:
            yield f"snugtune's own kernels cannot run here, since {card['obstacle']}."

    def _operations(self) -> list[str]:
        def fared(candidate: dict[str, Any]) -> str:
            right = f"{candidate['seconds'] * 1e3:.2f} ms" if candidate["seconds"] else "right"
            return f"{candidate['name']} {'FAILED' if candidate['fault'] else right}"

        rows = [
            (IN_WORDS[each["operation"]], each["chosen"], ", ".join(map(fared, each["candidates"])))
            for each in self.operations
        ]
        return _table([("Operation", "Chosen", "Candidates"), *rows]) if rows else []

    def _memory(self) -> list[str]:
        if not self.memory or self.memory["fault"]:
            return []
        predicted, measured = (show_size(self.memory[name]) for name in ("predicted_bytes", "measured_bytes"))
        return [f"The largest pass of a small model took {measured}, and {predicted} was predicted."]

    def _rungs(self) -> list[str]:
        def losses(rung: dict[str, Any], name: str) -> str:
            return f"{rung[name][0]:.4f} to {rung[name][-1]:.4f}" if name in rung else ""

        rows = [
            (rung["rung"], losses(rung, "losses"), losses(rung, "cpu_losses"), "FAILED" if rung["fault"] else "right")
            for rung in self.rungs
        ]
        return _table([("Rung", "Loss", "On the CPU in float32", ""), *rows])

    def _conclusion(self) -> list[str]:
        if self.ok:
            return ["Everything that was checked is right."]
        advice = (
            "A run leaves out each kernel that fails, and --plain leaves out all. Please send this whole report with "
            "a bug report."
        )
        return ["These failed:", *(f"  {fault}" for fault in self.faults), advice]


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
