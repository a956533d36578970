"""card.py's results as Markdown."""

import json

import grpo
import memory
import speed


def summary(label, latest, left, notes):
    """`latest` has each step's last line, and `left` the first step of each group that is still to run."""
    blocks = [f"# {label['card']}, torch {label['torch']}"]
    if label["meaningless"]:
        blocks.append(f"**Every figure here is meaningless, since {label['meaningless']}.**")
    blocks += notes
    for stage, section in SECTIONS.items():
        found = {name: line["result"] for name, line in latest.items() if line["stage"] == stage and line["result"]}
        if found:
            blocks += [f"## Stage `{stage}`", *section(found, latest)]
    wrong = [_fault(line) for line in latest.values() if line["outcome"] != "ok"]
    if wrong:
        blocks += ["## Steps that went wrong", "\n".join(wrong)]
    again = "The same command goes on; on a fresh machine, add `--from {}`."
    blocks.append(f"Groups of steps left: {len(left)}. {again.format(left[0])}" if left else "Nothing is left.")
    return "\n\n".join(blocks) + "\n"


def _fault(line):
    result = line["result"] or {}
    why = line.get("last_words") or "see above"
    if line["stage"] == "speed" and result:
        why = "its loss went from {} to {}, so its timing does not count".format(*result["loss"])
    return f"- `{line['step']}` {line['outcome']} after {line['seconds']:.0f} s: {why}"


def _table(heads, rows):
    lines = [heads, ["---"] * len(heads), *rows]
    return "\n".join("| " + " | ".join("" if cell is None else str(cell) for cell in line) + " |" for line in lines)


def _check(found, _):
    yield f"```\n{found['check']['text']}\n```"


def _tests(found, _):
    for name, result in found.items():
        counts = ", ".join(f"{count} {how}" for how, count in result["counts"].items()) or "none ran"
        yield "\n".join([f"`{name}`: {counts}.", *(f"- `{test}`" for test in result["failed"])])
        if result["not_collected"]:
            yield f"Not collected: {', '.join(result['not_collected'])}. Missing: {', '.join(result['missing'])}."


def _speed(found, latest):
    ours = {name: result for name, result in found.items() if name in speed.WORKLOADS}

    def peer_of(step):
        """A peer counts only beside runs of its own part."""
        peer = step.removeprefix("unsloth ")
        parts = {latest[name]["part"] for name in ours if peer in speed.WORKLOADS[name][2]}
        return peer if parts == {latest[step]["part"]} else None

    yield "\n".join(speed.table(ours, {peer_of(step): found[step] for step in found if step not in ours}))
    heads = ["Work", "Kernel check, cold s", "Warm s", "To the first update, s", "Peak over predicted", "Kernels"]
    rows = [
        [
            name,
            result["kernel_check"].get("cold_seconds"),
            result["kernel_check"].get("warm_seconds"),
            result["first_update_seconds"],
            f"{result['measured_peak_bytes'] / result['predicted_peak_bytes']:.3f}",
            ", ".join(f"{operation}: {kernel}" for operation, kernel in result["kernels"].items()),
            "; ".join(f"{each['operation']}: {each['reason']}" for each in result["fallbacks"]) or "none",
        ]
        for name, result in ours.items()
    ]
    yield _table([*heads, "Fallbacks"], rows)


def _memory(found, _):
    rows = [
        [
            name,
            " ".join(
                str(result[field]) for field in ("shape", "task", "length", "quantize", "tune") if field in result
            ),
            *(f"{result[f'{kind}_peak_bytes'] / 2**30:.2f}" for kind in ("predicted", "measured")),
            f"{result['error']:+.1%}",
            "yes" if result["within_budget"] else "NO",
        ]
        for name, result in found.items()
    ]
    yield _table(["Step", "Job", "Predicted GiB", "Measured GiB", "Error", "Within its budget"], rows)
    overall = memory.overall(found.values())
    yield "Jobs: {jobs}. The prediction is off by {mean_error:.1%} on average, {worst_error:.1%} at worst.".format(
        **overall
    )


def _grpo(found, _):
    updates = {name: result["update_seconds"] for name, result in found.items() if "update_seconds" in result}
    ours = updates.get("snugtune_update")
    rows = [[name, seconds, ours and f"{seconds / ours:.2f}"] for name, seconds in updates.items()]
    if rows:
        yield _table(["Side", "Seconds an update", "Multiple of snugtune's"], rows)
    if verdict := grpo.beside_target(found, grpo.CARD_TARGET):
        yield verdict
    yield from (f"`{name}`: {json.dumps(result)}" for name, result in found.items() if name not in updates)


SECTIONS = {"check": _check, "tests": _tests, "speed": _speed, "memory": _memory, "grpo": _grpo}
