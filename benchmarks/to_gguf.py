"""CPU seconds from a LoRA run to a GGUF file: `snugtune export`, and PEFT's merge followed by the same converter.

    OMP_NUM_THREADS=1 python benchmarks/to_gguf.py RUN --llama-cpp DIR

Both sides merge in float32, and start from a new interpreter. It prints a line of JSON for each case.
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path


def commands(case: str, run: str, llama_cpp: str, kind: str, out: Path) -> list[list[str | Path]]:
    if case == "peer":
        job = json.dumps({"run": run, "out": str(out)})
        convert = [Path(llama_cpp, "convert_hf_to_gguf.py"), out, "--outfile", out / "model.gguf", "--outtype", kind]
        return [[Path(__file__).with_name("wide_peer.py"), "export", job], convert]
    options = ["--format", "gguf", "--llama-cpp", llama_cpp, "--dtype", "float32"]
    options += ["--quantize", kind] * (kind != "f32") + ["--no-check"] * (case == "unchecked")
    return [["-m", "snugtune", "export", run, "--out", out, *options]]


def measure(case: str, run: str, llama_cpp: str, kind: str) -> tuple[float, int]:
    """The CPU seconds of all its processes, and the size of the file."""
    with tempfile.TemporaryDirectory() as scratch:
        before, out = resource.getrusage(resource.RUSAGE_CHILDREN), Path(scratch, "out")
        for command in commands(case, run, llama_cpp, kind, out):
            subprocess.run([sys.executable, *command], check=True, capture_output=True)
        after, (file,) = resource.getrusage(resource.RUSAGE_CHILDREN), out.glob("*.gguf")
        return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, file.stat().st_size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("--llama-cpp", required=True)
    parser.add_argument("--type", default="q8_0", choices=("f32", "q8_0"))
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    cases = ("snugtune", "unchecked", "peer")
    rounds = [[measure(case, given.run, given.llama_cpp, given.type) for case in cases] for _ in range(given.repeats)]
    for case, results in zip(cases, zip(*rounds, strict=True), strict=True):
        seconds = [round(each, 1) for each, _ in results]
        print(json.dumps({"case": case, "median": statistics.median(seconds), "all": seconds, "bytes": results[0][1]}))


if __name__ == "__main__":
    main()
