"""Kill training with SIGKILL at random moments, saves included, and check that every run ends as if undisturbed.

    python benchmarks/soak.py --kills 200

Each attempt is a fork of this process, which has done the imports, so that the time goes into training and saving.
"""

import argparse
import hashlib
import json
import os
import random
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

import torch
from workbench import SHAPES, checkpoint

from snugtune import cli
from snugtune.api import training  # noqa: F401

JOBS = ("--lora-dropout 0.1", "--tune full", "--tune full --dtype bfloat16 --keep-best")


def attempt(command, out, delay=None):
    """Whether it finished. The delay counts from the moment that it first touches job.yaml, just before it trains."""
    job = out / "job.yaml"

    def stamp():
        return job.stat().st_mtime_ns if job.exists() else None

    before = stamp()
    child = os.fork()
    if not child:
        status = 1
        try:
            os.dup2(os.open(out.with_suffix(".log"), os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
            status = cli.run([*command, "--out", str(out)])
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(status)
    deadline = None
    while not (ended := os.waitpid(child, 0 if delay is None else os.WNOHANG))[0]:
        if deadline is None and stamp() != before:
            deadline = time.monotonic() + delay
        if deadline and time.monotonic() > deadline:
            os.kill(child, signal.SIGKILL)
        time.sleep(0.002)
    if ended[1] not in (0, signal.SIGKILL):
        sys.exit(f"An attempt failed:\n{out.with_suffix('.log').read_text()}")
    return ended[1] == 0


def outcome(out):
    lines = [json.loads(line) | {"seconds": 0} for line in (out / "metrics.jsonl").read_text().splitlines()]
    return lines, [hashlib.sha256(file.read_bytes()).hexdigest() for file in sorted(out.glob("model/*.safetensors"))]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kills", type=int, default=200)
    wanted, rng = parser.parse_args().kills, random.Random(0)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # neither CUDA nor a pool of threads survives a fork
    torch.set_num_threads(1)
    result = {"kills": 0, "kills_during_a_save": 0, "runs": 0, "identical": 0}
    with tempfile.TemporaryDirectory() as folder:
        SHAPES["soak"] = {**SHAPES["smollm2-135m"], "hidden_size": 72, "intermediate_size": 96, "vocab_size": 258}
        data = Path(folder, "rows.jsonl")
        data.write_text("".join(json.dumps({"prompt": f"{n} + 1", "answer": str(n + 1)}) + "\n" for n in range(44)))
        common = f"train --model {checkpoint('soak', folder, 2)} --data {data} --batch-size 4 --epochs 2 --save-every 2"
        expected = {}
        while result["kills"] < wanted:
            flags = JOBS[result["runs"] % len(JOBS)]
            command, out = f"{common} {flags}".split(), Path(folder, f"run-{result['runs']}")
            if flags not in expected:
                whole = Path(folder, f"whole-{len(expected)}")
                attempt(command, whole)
                expected[flags] = (
                    outcome(whole),
                    (whole / "summary.json").stat().st_mtime - (whole / "job.yaml").stat().st_mtime,
                )
            while not attempt(
                command, out, rng.uniform(0, 0.4 * expected[flags][1]) if result["kills"] < wanted else None
            ):
                result["kills"] += 1
                result["kills_during_a_save"] += any(out.rglob(".partial-*"))
            result["runs"] += 1
            result["identical"] += outcome(out) == expected[flags][0]
    print(json.dumps(result))
    sys.exit(result["identical"] != result["runs"])


if __name__ == "__main__":
    main()
