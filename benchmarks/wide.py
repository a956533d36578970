"""Every command and task beside its TRL, transformers or PEFT equivalent, on a CPU. A JSON line each, then a table.

    OMP_NUM_THREADS=1 python benchmarks/wide.py --data DATA [CASE ...]

DATA holds gsm8k, banking77, oasst, qa_feedback, self-instruct and taskmaster4. A CASE may be a pattern, as in 'eval*'.
A `cli` or `script` case starts a new interpreter; a `python` case is a call in a process that has imported both sides'
libraries, as a notebook has. The exit status is 1 if a case failed, did not learn, or disagreed with its peer.
"""

import argparse
import compileall
import fnmatch
import json
import math
import multiprocessing
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import psutil
import wide_ours
import wide_peer
from wide_cases import CASES
from wide_inputs import Inputs
from workbench import report

import snugtune

SIDES = {"snugtune": wide_ours, "peer": wide_peer}
LIBRARIES = [
    *("snugtune.api.training", "snugtune.doctor", "datasets", "peft", "bitsandbytes"),
    *(f"trl.trainer.{name}_trainer" for name in ("sft", "dpo", "kto", "reward", "grpo")),
    *("trl.experimental.orpo", "trl.experimental.cpo", "transformers.pipelines", "pandas", "openpyxl"),
]


def _lines(out):
    path = Path(out, "metrics.jsonl")
    lines = map(json.loads, path.read_bytes().split(b"\n")[:-1]) if path.exists() else ()
    return [line for line in lines if "loss" in line]


def _timed_call(function, *arguments):
    started, used = time.perf_counter(), time.process_time()
    with redirect_stdout(sys.stderr):
        result = function(*arguments)
    if isinstance(result, dict) and "cpu_seconds" in result:  # it has timed only a part of its work
        used = time.process_time() - result["cpu_seconds"]
    return {
        "cpu_seconds": time.process_time() - used,
        "seconds": time.perf_counter() - started,
        "peak_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
        "result": result,
    }


def warm(function, *arguments):
    """In a copy of a process that has only imported, so that no case is helped by the one before it."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(_timed_call, function, *arguments).result()


def cold(command, out=None, typed=""):
    """A new interpreter. With `out`, the times are those at which it logged an update there."""
    done, started, first = len(_lines(out)) if out else 0, time.perf_counter(), {}
    with tempfile.TemporaryFile() as printed:
        child = subprocess.Popen([sys.executable, *command], stdin=subprocess.PIPE, stdout=printed)
        child.stdin.write(typed.encode())
        child.stdin.close()
        watched = psutil.Process(child.pid)
        while out and not first and watched.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.02)
            if len(_lines(out)) > done:
                first = {"cpu_seconds": sum(watched.cpu_times()[:2]), "seconds": time.perf_counter() - started}
        _, status, used = os.wait4(child.pid, 0)
        child.returncode = os.waitstatus_to_exitcode(status)
        printed.seek(0)
        text = printed.read()
    if child.returncode not in (0, 1) or not text:  # 1 is also how `plan` and `doctor` tell of a finding
        raise RuntimeError(f"exit status {child.returncode}")
    whole = {"cpu_seconds": used.ru_utime + used.ru_stime, "seconds": time.perf_counter() - started}
    to_the_end = {"cpu_seconds_to_the_end": whole["cpu_seconds"]} if out else {}
    return whole | first | to_the_end | {"peak_mib": used.ru_maxrss // 1024, "result": json.loads(text)}


def _learning(lines, job):
    """The first half of the updates against the second. Sampling tasks are judged by their reward."""
    name = "reward" if "reward" in job else "loss"
    values = [line[name] for line in lines]
    count = max(1, len(values) // 2)
    first, last = statistics.mean(values[:count]), statistics.mean(values[-count:])
    return {
        name: [round(first, 4), round(last, 4)],
        "learned": last > first if name == "reward" else last < first,
        "update_seconds": sum(line["seconds"] for line in lines),
    }


def _outcome(command, job, result):
    """A figure that both sides must share, or else they have not done the same work."""
    if command == "eval":
        return [result[job.get("metric", "loss")], result.get("cut_fraction", 0)]
    if command in ("predict", "write") and "out" in job:
        return [result["rows"]]
    if command in ("predict", "chat"):
        return [sum(row["score"] if "score" in row else len(row.get("label") or row["text"]) for row in result)]
    return [run["eval_loss"] for run in result] if command == "compare" else []


def measure(case, name, job, out):
    side, command = SIDES[name], case.command
    if command == "train":
        job = job | {"out": out}
    elif "out" in job:
        job = job | {"out": f"{out}-{job['out']}"}
    if case.resumes:
        warm(side.run, command, job | {"epochs": 1})
    watched = out if case.to_first_update else None
    if case.by == "python":
        found = warm(side.run, command, job)
    elif case.by == "cli" and side is wide_ours:
        found = cold(["-m", "snugtune", *wide_ours.flags(command, job)], watched, "\n".join(job.get("turns", ())))
    else:
        found = cold([side.__file__, command, json.dumps(job)], watched)
    result = found.pop("result")
    if command == "train":
        found |= _learning(_lines(out), job)
        if "eval_accuracy" in result:
            found["accuracy_percent"] = 100 * result["eval_accuracy"]
        if "memory" in job and side is wide_ours and not result["settings"]["on_disk"]:
            raise RuntimeError("no layer was on disk")
    else:
        found["outcome"] = _outcome(command, job, result)
    return {key: round(value, 2) if isinstance(value, float) else value for key, value in found.items()}


def compare(name, inputs, repeats, llama_cpp):
    """The sides take turns, and each keeps its median round."""
    case = CASES[name]
    job = inputs.resolved(case.job) | ({"llama_cpp": llama_cpp} if "format" in case.job else {})
    rounds = {side: [] for side in (SIDES if case.peer else ["snugtune"])}
    for side in list(rounds) * repeats:
        with tempfile.TemporaryDirectory() as folder:
            try:
                rounds[side].append(measure(case, side, job, f"{folder}/out"))
            except Exception as error:  # the other cases are still worth their time
                rounds[side].append({"fault": "failed", "error": f"{type(error).__name__}: {error}"[:300]})
    line = {"case": name, "by": case.by}
    for side, found in rounds.items():
        faulty = [{"fault": "did not learn"} | each for each in found if "fault" in each or not each.get("learned", 1)]
        line[side] = faulty[0] if faulty else sorted(found, key=lambda each: each["cpu_seconds"])[repeats // 2]
    ours, peer = (line.get(side, {}).get("outcome", ()) for side in ("snugtune", "peer"))
    if not all(map(partial(math.isclose, rel_tol=0.01), ours, peer)):
        line["peer"]["fault"] = "another result"
    return report(line)


def table(lines):
    def counts(found):
        return found and "fault" not in found

    def cell(found):
        return f"{found['cpu_seconds']:.1f}" if counts(found) else found.get("fault", "")

    yield "| Case | Work | By | snugtune, CPU s | Peer | Peer, CPU s | Share |"
    yield "|---|---|---|---:|---|---:|---:|"
    for line in lines:
        case, ours, peer = CASES[line["case"]], line["snugtune"], line.get("peer", {})
        share = f"{ours['cpu_seconds'] / peer['cpu_seconds']:.2f}" if counts(ours) and counts(peer) else ""
        yield f"| `{line['case']}` | {case.work} | {case.by} | {cell(ours)} | {case.peer} | {cell(peer)} | {share} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"default: all of {', '.join(CASES)}")
    parser.add_argument("--data", required=True, type=Path, metavar="FOLDER")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the models and rows here for the next time")
    parser.add_argument("--no-peer", action="store_true", help="time snugtune alone")
    parser.add_argument("--repeats", type=int, default=1, help="rounds of each case, of which the median counts")
    parser.add_argument("--llama-cpp", metavar="DIR", help="a clone of llama.cpp, without which `gguf` is left out")
    arguments = parser.parse_args()
    if unknown := [pattern for pattern in arguments.cases if not fnmatch.filter(CASES, pattern)]:
        parser.error(f"there is no case {', '.join(unknown)}")
    names = dict.fromkeys(name for pattern in arguments.cases or ["*"] for name in fnmatch.filter(CASES, pattern))
    if "gguf" in names and not arguments.llama_cpp:
        print("`gguf` is left out, since it needs --llama-cpp.", file=sys.stderr)
        del names["gguf"]
    compileall.compile_dir(snugtune.__path__[0], quiet=2)  # as pip has done for the peers
    if arguments.no_peer:
        del SIDES["peer"]
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    multiprocessing.set_forkserver_preload(LIBRARIES)
    with tempfile.TemporaryDirectory() as scratch:
        inputs = Inputs(arguments.data.absolute(), (arguments.keep or Path(scratch)).absolute(), warm)
        lines = [compare(name, inputs, arguments.repeats, arguments.llama_cpp) for name in names]
    print("", *table(lines), sep="\n")
    sys.exit(any("fault" in line.get(side, ()) for line in lines for side in SIDES))


if __name__ == "__main__":
    main()
