"""Do PPO and GRPO raise a reward? Twenty updates on each of three, with default settings but for the rate.

    python benchmarks/rewards.py                      all six runs
    python benchmarks/rewards.py --task ppo --reward short

Prints one JSON object a run. Prompts and answers are kept short, so that one CPU core is enough.
"""

import argparse
import json
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import snugtune

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
UPDATES, NEW_TOKENS, HELD_OUT = 20, 6, 48
RATES = {"ppo": 3e-4, "grpo": 5e-4}
PLACES = "hotel cafe museum airport gym library bakery cinema beach garage market school park clinic zoo pub"
TRAITS = "old new cheap busy tiny noisy local empty huge dark late remote crowded"


def short(query, response):
    return -len(response) / 25


def capitals(query, response):
    """The share of words that start with a capital."""
    words = response.split()
    return sum(word[0].isupper() for word in words) / max(1, len(words))


REWARDS = {
    "positive": f"{Path(__file__).parents[1] / 'examples' / 'sentiment.py'}:grade",
    "short": short,
    "capitals": capitals,
}


def prompts():
    """Openings to continue as plain text: the chat template alone would be most of the work."""
    openings = [f"Our {trait} {place} is" for trait in TRAITS.split() for place in PLACES.split()]
    random.Random(0).shuffle(openings)
    return [{"text": opening} for opening in openings]


def run(task, reward, rate, seed):
    rows, started = prompts(), time.process_time()
    with tempfile.TemporaryDirectory() as out:
        done = snugtune.train(
            model=MODEL, task=task, reward=REWARDS[reward], data=rows[HELD_OUT:], eval_data=rows[:HELD_OUT],
            learning_rate=rate, max_steps=UPDATES, max_new_tokens=NEW_TOKENS, eval_every=0, seed=seed, out=out,
            text_column="text",
        )  # fmt: skip
        metrics, summary = done.metrics, done.summary
        last = json.loads(Path(out, "samples.jsonl").read_text().splitlines()[-1])
    updates = [line for line in metrics if "reward" in line]
    rewards = [line["reward"] for line in updates]
    return {
        "task": task,
        "reward": reward,
        "learning_rate": rate,
        "held_out": [round(line["eval_reward"], 3) for line in metrics if "eval_reward" in line],
        "first_and_last_five": [round(statistics.mean(part), 3) for part in (rewards[:5], rewards[-5:])],
        "rewards": [round(reward, 2) for reward in rewards],
        "kl": round(updates[-1]["kl"], 3),
        "answer": last["response"],
        "cpu_seconds": round(time.process_time() - started),
        **{name: summary[name] for name in ("predicted_peak_bytes", "measured_peak_bytes")},
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--task", nargs="+", choices=RATES, default=list(RATES))
    parser.add_argument("--reward", nargs="+", choices=REWARDS, default=list(REWARDS))
    parser.add_argument("--rate", type=float)
    parser.add_argument("--seed", type=int, default=0)
    arguments, rose = parser.parse_args(), True
    for task in arguments.task:
        for reward in arguments.reward:
            result = run(task, reward, arguments.rate or RATES[task], arguments.seed)
            print(json.dumps(result), flush=True)
            rose &= result["held_out"][-1] > result["held_out"][0]
    sys.exit(0 if rose else "A held-out reward did not rise.")


if __name__ == "__main__":
    main()
