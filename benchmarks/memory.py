"""Predicted against measured peak memory, over jobs that vary family, length, quantisation and rung.

    python benchmarks/memory.py             # on a card, 36 jobs; on a CPU, 12 with fewer layers
    python benchmarks/memory.py --seed 1    # other jobs, to check a calibration on

Each job's budget is drawn between the least that it could run in and what its fastest Plan takes.
"""

import argparse
import random
import statistics
import tempfile
from pathlib import Path

from workbench import apart, checkpoint, measure, report, rows, sized

# (shape, layers or None for all)
ON_A_CARD = [(shape, None) for shape in ("llama3-8b", "mistral-7b", "qwen3-0.6b", "gemma2-2b", "falcon-7b", "gpt2")]
ON_A_CPU = [("smollm2-135m", 6), ("gpt2", 3), ("distilbert", 3), ("qwen3-0.6b", 2)]


def on_a_card():
    import torch

    return torch.cuda.is_available()


def budget(fields, share):
    import snugtune

    planned = snugtune.plan(**fields, eval_fraction=0)
    least = planned.planning.search.smallest(planned.planning.budget.host).needed
    return int(1.01 * (least + share * (planned.estimate.needed - least)))


def drawn(card, seed=0, count=None):
    """The jobs. `share` places a job's budget between its least and its most."""
    rng, models = random.Random(seed), ON_A_CARD if card else ON_A_CPU
    for number in range(count or (36 if card else 12)):
        shape, layers = models[number % len(models)]
        task = "classify" if shape == "distilbert" else rng.choice(["sft", "sft", "dpo", "classify"])
        longest = {"gpt2": 700, "distilbert": 500, "falcon-7b": 1700}.get(shape, 7000 if card else 500)
        length, how = rng.randint(longest // 4, longest), rng.choice([{}, {}, {"quantize": "nf4"}, {"tune": "full"}])
        share = rng.choice([0.0, 0.1, 0.5, 1.0])
        yield {"shape": shape, "layers": layers, "task": task, "length": length, "how": how, "share": share}


def compared(job, models, card, small=False):
    shape, data = sized(job["shape"], job["task"], 2, job["length"], job["length"] // 4, small)
    fields = {"model": apart(checkpoint, shape, models, job["layers"], imported=card), "data": rows(**data)}
    fields |= {"task": job["task"], "batch_size": 2, "max_steps": 2, "learning_rate": 2e-5} | job["how"]
    memory = apart(budget, fields, job["share"], imported=card)
    result = measure(fields | {"memory": memory}, steps=2, imported=card)
    error = round(result["predicted_peak_bytes"] / result["measured_peak_bytes"] - 1, 4)
    described = {"shape": shape, "task": job["task"], "length": data["length"]} | job["how"]
    return described | {"error": error, "within_budget": result["measured_peak_bytes"] <= memory} | result


def overall(results):
    sizes = [abs(result["error"]) for result in results]
    return {"jobs": len(sizes), "mean_error": round(statistics.mean(sizes), 4), "worst_error": max(sizes)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--jobs", type=int)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--models", default=Path(tempfile.gettempdir(), "snugtune-models"), help="where to write them")
    arguments = parser.parse_args()
    card = apart(on_a_card)
    jobs = drawn(card, arguments.seed, arguments.jobs)
    report(overall([report(compared(job, arguments.models, card)) for job in jobs]))


if __name__ == "__main__":
    main()
