"""All that needs a card, most valuable first, in parts of under nine minutes. It needs no network and no install.

    python benchmarks/card.py --unsloth VENV/bin/python     # one part; the same command again goes on with the rest
    python benchmarks/card.py --all                         # part after part, until all is done
    python benchmarks/card.py --from speed                  # on a fresh machine, begin at this stage or step
    python benchmarks/card.py --only check llama-fp8        # these stages or steps alone
    python benchmarks/card.py --list                        # the steps, and the seconds that each is expected to take

The stages are check, tests, speed, memory and grpo. --out gets results.jsonl, summary.md and log.txt.
The summary says whether a GRPO update meets its target of five times the speed of TRL's.
It exits 1 if a step of this call went wrong, and 2 if it cannot begin.
"""

import argparse
import json
import os
import re
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import grpo
import memory
import speed
from parts import Journal, Step, bounded, last_json, run_part
from summary import summary
from workbench import SHAPES, WARM_UP, apart

ROOT = Path(__file__).resolve().parents[1]
PART_SECONDS = 520
# What each step is expected to take. These are guesses, until a card has been timed.
CHECK, TESTS, OURS, PEER, MEMORY, GRPO = 300, 150, 120, 90, 90, 120
LARGEST_MODEL = 20 * 2**30
TEST_WORKERS = 8
# name: pytest's arguments. The tests of memory and speed must have the card to themselves.
TEST_RUNS = {
    "tests-ops": ["-m", "gpu and not real_card", "tests/ops"],
    "tests-others": ["-m", "gpu and not real_card", "tests", "--ignore", "tests/ops"],
    "tests-alone": ["-m", "real_card", "tests"],
}
TRL = ("trl", "datasets", "peft")
NEEDS = dict.fromkeys(TEST_RUNS, ("pytest", "hypothesis")) | {
    "trl_update": TRL,
    "trl_update_keeping_activations": TRL,
    "continuous_batching": ("peft",),
}


def machine():
    import torch

    if not torch.cuda.is_available():
        return {"obstacle": f"There is no card here: torch {torch.__version__} sees none."}
    try:
        import snugtune.api.training  # noqa: F401
        from snugtune.tuning.cache import is_interpreted
    except ImportError as error:
        return {"obstacle": f"snugtune cannot be imported: {error}. pyproject.toml lists what it needs."}
    return {"card": torch.cuda.get_device_name(), "torch": torch.__version__, "simulated": is_interpreted()}


def check():
    import snugtune

    report = snugtune.check()
    return report.to_json() | {"text": str(report)}


def ours(name, arguments):
    make_room(arguments.models, speed.WORKLOADS[name][0][0])
    result = speed.ours(name, arguments)
    return {"ok": result["learned"]} | result


def theirs(peer, arguments):
    result = speed.theirs(peer, speed.started(peer, arguments.unsloth), arguments)
    return {"ok": result["learned"]} | result


def peak(job, arguments):
    make_room(arguments.models, job["shape"])
    result = memory.compared(job, arguments.models, card=True, small=arguments.small)
    return {"ok": result["within_budget"]} | result


def grpo_side(name, arguments):
    """Its model has a tokenizer of its own, and so a folder of its own. A side with no gradient raises."""
    if name in NEEDS:  # a peer: transformers would fetch kernels from the hub for it
        os.environ["USE_HUB_KERNELS"] = "NO"
    work = grpo.with_model(grpo.SMALL if arguments.small else grpo.ON_A_CARD, Path(arguments.models, "grpo"))
    return {"ok": True} | apart(grpo.SIDES[name], work)


def make_room(folder, shape):
    """The models take 135 GB in all, so on a small disk others give way. They are written again when next needed."""
    written = [path for name in SHAPES if (path := Path(folder, f"{name}-all")).is_dir()]
    if not Path(folder, f"{shape}-all", "config.json").exists():
        for path in sorted(written, key=os.path.getmtime):
            if shutil.disk_usage(folder).free < LARGEST_MODEL:
                shutil.rmtree(path)


def pytest_command(name):
    options = ["-v", "-rfE", "--tb=short", "--color=no", "--continue-on-collection-errors", "-p", "no:cacheprovider"]
    workers = min(TEST_WORKERS, (os.cpu_count() or 1) // 2)
    if find_spec("xdist") and workers > 1 and name != "tests-alone":
        options += ["-n", str(workers)]
    return [sys.executable, "-m", "pytest", *options, *TEST_RUNS[name]]


def read_pytest(printed, status):
    """It reads the line for each test, so a run that was stopped still tells how far it got."""
    word = "(PASSED|FAILED|ERROR|SKIPPED|XFAIL|XPASS)"
    ended = dict(re.findall(rf"^(tests/\S+::.*?) {word}\b", printed, re.M))
    ended |= {test: how for how, test in re.findall(rf"^\[gw\d+\].*? {word} (tests/\S+::.*?) *$", printed, re.M)}
    failed = [test for test, how in ended.items() if how in ("FAILED", "ERROR")]
    unread = sorted(set(re.findall(r"^ERROR (tests/\S+\.py)(?: |$)", printed, re.M)))
    missing = re.findall(r"^E +ModuleNotFoundError: No module named '(\w+)", printed, re.M)
    if status not in (0, 1, 5, None):  # 5: none was selected
        return None
    counts = Counter(how.lower() for how in ended.values())
    result = {"counts": counts, "failed": failed, "not_collected": unread, "missing": sorted(set(missing))}
    # A file that cannot be read for want of a package says nothing against the card.
    return {"ok": not failed and len(unread) <= len(missing) and (status != 1 or bool(unread))} | result


def speed_groups():
    """Lists of workloads, in order. Those that share a peer are in one list."""
    groups = []
    for name, (_, _, peers) in speed.WORKLOADS.items():
        shared = [group for group in groups if any(peers.keys() & speed.WORKLOADS[each][2] for each in group)]
        if shared:
            shared[0].append(name)
        elif name != "small":
            groups.append([name])
    return groups


def planned(arguments, argv):
    """The groups of steps in order, and by name the function that a step's process is to call."""
    calls = {"machine": machine}

    def step(name, stage, seconds, function, *given):
        calls[name] = partial(function, *given)
        return Step(name, stage, seconds, [sys.executable, __file__, *argv, "--call", name])

    groups = [[step("check", "check", CHECK, check)]]
    groups += [[Step(name, "tests", TESTS, pytest_command(name), read_pytest, ROOT)] for name in TEST_RUNS]
    for names in speed_groups():
        group = {}
        for name in names:
            group[name] = step(name, "speed", OURS, ours, name, arguments)
            for peer in speed.WORKLOADS[name][2] if arguments.unsloth else ():
                group[peer] = step(f"unsloth {peer}", "speed", PEER, theirs, peer, arguments)
        groups += [list(group.values())] if arguments.unsloth else [[each] for each in group.values()]
    for number, job in enumerate(memory.drawn(card=True, count=arguments.jobs), 1):
        groups.append([step(f"memory-{number}", "memory", MEMORY, peak, job, arguments)])
    for kind in (True, False):  # the updates side by side, and then the samplers
        names = [name for name in grpo.SIDES if ("update" in name) == kind]
        groups.append([step(name, "grpo", GRPO, grpo_side, name, arguments) for name in names])
    return groups, calls


def chosen(groups, start, only):
    """A step brings its whole group with it."""
    names = [{name for step in group for name in (step.name, step.stage)} for group in groups]
    for name in filter(None, (start, *only)):
        if not any(name in each for each in names):
            refuse(f'There is no stage or step "{name}". --list shows them.')
    first = next(index for index, each in enumerate(names) if not start or start in each)
    return [group for group, each in zip(groups[first:], names[first:], strict=True) if not only or each & set(only)]


def runnable(groups):
    """The groups without the steps that lack a package here, and what each of those lacks."""
    lacks = {step.name: [n for n in NEEDS.get(step.name, ()) if not find_spec(n)] for group in groups for step in group}
    kept = [[step for step in group if not lacks[step.name]] for group in groups]
    return list(filter(None, kept)), {name: packages for name, packages in lacks.items() if packages}


def refuse(message):
    print(message, file=sys.stderr)
    sys.exit(2)


def label_of(arguments, journal):
    """What every line says of where it was measured."""
    status, printed, errors = bounded([sys.executable, __file__, "--call", "machine"], min(120, arguments.seconds))
    found = last_json(printed, status) or {"obstacle": f"{errors[-2000:]}torch failed or hung in looking for a card."}
    if "obstacle" in found:
        refuse(found["obstacle"])
    reasons = ["the card is simulated"] * found["simulated"] + ["the shapes are shrunk"] * arguments.small
    label = {"card": found["card"], "torch": found["torch"], "meaningless": " and ".join(reasons) or None}
    if any(line[name] != value for line in journal.lines() for name, value in label.items()):
        refuse(f"{arguments.out} has results from another card, torch or size of model. Give another --out.")
    return label


def parse(argv):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, default=ROOT / "runs" / "card")
    parser.add_argument("--unsloth", metavar="PYTHON", help="an interpreter that has Unsloth")
    parser.add_argument("--all", action="store_true")
    parser.add_argument("--from", dest="start", metavar="NAME")
    parser.add_argument("--only", nargs="+", default=[], metavar="NAME")
    parser.add_argument("--list", action="store_true")
    parser.add_argument("--seconds", type=float, default=PART_SECONDS, help="of one part")
    parser.add_argument("--steps", type=int, default=8, help="updates of each speed workload")
    parser.add_argument("--jobs", type=int, help="of the memory stage (default: 36)")
    parser.add_argument("--small", action="store_true", help="tiny models and rows, to try this script")
    parser.add_argument("--models", type=Path, default=Path(tempfile.gettempdir(), "snugtune-models"))
    parser.add_argument("--call", help=argparse.SUPPRESS)
    parser.set_defaults(sweep=False, profile=False)
    arguments = parser.parse_args(argv)
    if arguments.steps <= WARM_UP:
        parser.error(f"--steps must be more than the {WARM_UP} that warm up")
    if arguments.unsloth and not shutil.which(arguments.unsloth):
        parser.error(f"--unsloth: {arguments.unsloth} is not a program")
    arguments.unsloth = arguments.unsloth and shutil.which(arguments.unsloth)
    return arguments


def run(groups, arguments, started):
    """One part, or with --all every part. Returns whether each step went well."""
    journal, (groups, lacking), well = Journal(arguments.out), runnable(groups), True
    label = label_of(arguments, journal)
    notes = [f"`{name}` is left out, since it needs {', '.join(packages)}." for name, packages in lacking.items()]
    notes += ["No --unsloth was given, so snugtune is timed alone."] * (not arguments.unsloth)
    print(*notes, sep="\n", flush=True)
    arguments.out.mkdir(parents=True, exist_ok=True)

    def written():
        text = summary(label, journal.latest(), [group[0].name for group in journal.left(groups)], notes)
        (arguments.out / "summary.md").write_text(text)
        return text

    while journal.left(groups):
        for line in run_part(groups, journal, started + arguments.seconds, {"part": journal.next_part()} | label):
            print(f"{line['step']}: {line['outcome']}, {line['seconds']:.0f} s", flush=True)
            well &= line["outcome"] in ("ok", "postponed")
            written()
        if not arguments.all:
            break
        started = time.monotonic()
    print("\n" + written())
    return well


def main(argv):
    started, arguments = time.monotonic(), parse(argv)
    groups, calls = planned(arguments, argv)
    if arguments.call:
        print("\n" + json.dumps(calls[arguments.call]()), flush=True)
        return
    groups = chosen(groups, arguments.start, arguments.only)
    if arguments.list:
        for group in groups:
            print(f"{group[0].stage:7}", ", ".join(f"{step.name} ({step.seconds} s)" for step in group))
        return
    paths = os.pathsep.join(filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")]))
    os.environ.update(PYTHONPATH=paths, PYTHONUNBUFFERED="1", HF_HUB_OFFLINE="1")
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that the running step is ended too
    sys.exit(0 if run(groups, arguments, started) else 1)


if __name__ == "__main__":
    main(sys.argv[1:])
