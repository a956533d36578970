"""A diagnosis on a terminal."""

from rich.console import Console
from rich.text import Text

from snugtune.doctor.diagnosis import Diagnosis
from snugtune.report.text import plain
from snugtune.spec.sizes import MiB, show_size

_DIFF_STYLES = {"+": "green", "-": "red", "@": "dim"}


def show(diagnosis: Diagnosis, console: Console) -> None:
    def say(text: str, indent: int = 0, style: str = "") -> None:
        for line in plain(text).wrap(console, max(console.width - indent, 20)):
            line.rstrip()
            console.print(Text(" " * indent) + line, style=style)

    def section(title: str, lines: list[str]) -> None:
        if lines:
            console.print(Text(f"\n{title}", "bold"))
        for line in lines:
            say(line, 2)

    say(_verdict(diagnosis), style="bold")
    if diagnosis.failed_tensor:
        say(f"The tensor that failed: {diagnosis.failed_tensor}.")
    for note in diagnosis.notes:
        say(note)
    for number, finding in enumerate(diagnosis.findings, 1):
        saves = f"worth {show_size(finding.saves_bytes)}" if finding.saves_bytes else None
        console.print()
        say(f"{number}. " + ", ".join(filter(None, (finding.code, diagnosis.place(finding), saves))), style="bold")
        say(finding.message, 3)
        say(f"Fix: {finding.fix}", 3)
    if remedy := diagnosis.remedy:
        result = "trains the same" if remedy.same_result else "changes what is learned"
        section(f"The smallest change that fits: peak {show_size(remedy.peak_bytes)}; it {result}", remedy.steps)
        for line in remedy.diff.splitlines():
            console.print(plain(line), style=_DIFF_STYLES.get(line[:1], ""), soft_wrap=True)
    sizes = {"By phase": diagnosis.phases, "At the peak": diagnosis.parts}
    section("Memory", [f"{title}: {_sizes(parts)}" for title, parts in sizes.items() if parts])
    section("Not the cause", diagnosis.not_the_cause)
    section("Assumed", diagnosis.assumed)
    section("Unknown", diagnosis.unknown)


def _sizes(sizes: dict[str, int]) -> str:
    return ", ".join(f"{name} {show_size(size)}" for name, size in sizes.items() if size >= MiB)


def _verdict(diagnosis: Diagnosis) -> str:
    faults = "" if diagnosis.faulty else f" No fault was found{' in what could be read' * bool(diagnosis.unknown)}."
    if not (diagnosis.source or diagnosis.notes or diagnosis.findings):
        return "The error shows no cause."
    if diagnosis.peak_bytes is None:
        return f"The peak could not be predicted.{faults}" if diagnosis.source else "From the error alone:"
    peak = f"The script would allocate {show_size(diagnosis.peak_bytes)} at its peak"
    if not diagnosis.room_bytes or diagnosis.fits is None:
        return f"{peak}.{faults}"
    too_large = diagnosis.peak_bytes > diagnosis.room_bytes
    verdict = "It fits." if diagnosis.fits else "It does not fit." if too_large else "It ran out."
    return f"{verdict} {peak}, and the card has room for {show_size(max(diagnosis.room_bytes, 0))}.{faults}"
