"""Tokens a second on the workloads that TRL and Unsloth are compared on. One line of JSON each.

    python benchmarks/speed.py                      # all of them; needs an 80 GB card
    python benchmarks/speed.py qwen3 --sweep        # also try other Plans within the same budget
    python benchmarks/speed.py small                # fits a CPU

Each takes the Plan that a long run would get, since nine updates would not repay compiling.
The first three updates are not timed.
"""

import argparse
import sys
import tempfile
from dataclasses import asdict, replace
from pathlib import Path

from workbench import apart, checkpoint, measure, report, rows

# name: (shape, task, rows an update, tokens of a row or prompt, other fields)
WORKLOADS = {
    "llama": ("llama3-8b", "sft", 4, 2048, {}),
    "llama-streamed": ("llama3-8b", "sft", 4, 2048, {"memory": "4.6GiB"}),
    "llama-nf4": ("llama3-8b", "sft", 4, 2048, {"quantize": "nf4"}),
    "llama-nf4-8.5gib": ("llama3-8b", "sft", 4, 2048, {"quantize": "nf4", "memory": "8.5GiB"}),
    "llama-full": ("llama3-8b", "sft", 4, 2048, {"tune": "full", "optimizer": "adamw_8bit"}),
    "qwen3": ("qwen3-0.6b", "sft", 4, 2048, {}),
    "qwen3-16": ("qwen3-0.6b", "sft", 16, 2048, {}),
    "gemma2-dpo": ("gemma2-2b", "dpo", 8, 1380, {"memory": "16.6GiB"}),
    "small": ("smollm2-135m", "sft", 4, 192, {"memory": "1.75GiB"}),
}


def rivals(fields):
    """The Plan that a long run of this job would get, and then the fastest that fits at each other pass size."""
    import snugtune

    planned = snugtune.plan(**fields | {"max_steps": 100_000, "eval_fraction": 0})
    search, chosen = planned.planning.search, planned.estimate.plan
    found = (search.fastest_at(tokens, planned.planning.budget, chosen.compiled) for tokens in search.pass_sizes())
    others = [estimate.plan for estimate in found if estimate] + [replace(chosen, recomputed=search.estimator.depth)]
    return [asdict(plan) for plan in dict.fromkeys([chosen, *others])]


def timed(name, arguments):
    shape, task, count, length, more = WORKLOADS[name]
    fields = {"model": apart(checkpoint, shape, arguments.models), "data": rows(task, count, length), "task": task}
    fields |= {"batch_size": count, "max_steps": arguments.steps, "lora_alpha": 16} | more
    chosen, *others = apart(rivals, fields)
    result = measure(fields, chosen)
    if arguments.sweep:
        swept = [measure(fields, plan) for plan in others]
        best = max(each["tokens_per_second"] for each in (result, *swept))
        result |= {"share_of_best": round(result["tokens_per_second"] / best, 3), "swept": swept}
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--steps", type=int, default=9)
    parser.add_argument("--sweep", action="store_true")
    parser.add_argument("--models", default=Path(tempfile.gettempdir(), "snugtune-models"), help="where to write them")
    arguments = parser.parse_args()
    learned = True
    for name in arguments.names or [name for name in WORKLOADS if name != "small"]:
        try:
            result = timed(name, arguments)
        except Exception as error:  # the other workloads are still worth having
            result = {"learned": False, "error": repr(error)}
        learned &= report({"workload": name} | result)["learned"]
    sys.exit(0 if learned else "A run failed or did not learn, so its timing does not count.")


if __name__ == "__main__":
    main()
