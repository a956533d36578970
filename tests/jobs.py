"""Small jobs for every task, as a user would write them."""

import json
import random

from safetensors.torch import load_file


def rows(task, count=22):
    rng, made = random.Random(0), []
    for _ in range(count):
        a, b = rng.randint(1, 400), rng.randint(1, 9)
        question = f"{'so ' * rng.randint(0, 6)}{a} plus {b}?"
        if task == "sft":
            made.append({"question": question, "answer": f"It is {a + b}."})
        elif task == "classify":
            made.append({"text": question + "!" * (b % 3) * 4, "label": 1 + b % 3 * 3})
        elif task == "labels":
            made.append({"text": question + "!" * (b % 3) * 4, "label": ("odd", "big,odd", "big", [])[b % 4]})
        elif task == "regress":
            made.append({"text": question, "price": 150.5 * (a + b)})
        elif task == "kto":
            made.append({"prompt": question, "completion": f"It is {a + b}." if b % 2 else "No.", "label": b % 2 == 1})
        elif task in ("dpo", "reward", "orpo", "simpo"):
            made.append({"prompt": question, "chosen": f"It is {a + b}.", "rejected": "No."})
        else:
            made.append({"prompt": question})
    return made


def vowels(query, response):
    return sum(letter in "aeiou" for letter in response) + len(response) / 100


def job(task, model, out, /, **fields):
    """The task "labels" is `classify` with several labels a row."""
    sampling = (
        {"reward": vowels, "max_new_tokens": 5, "group_size": 3, "ppo_epochs": 2} if task in ("ppo", "grpo") else {}
    )
    common = {"batch_size": 5, "eval_fraction": 0.15, "max_steps": 6, "learning_rate": 3e-3, "dtype": "float32"}
    named = {"task": "classify" if task == "labels" else task, "model": model, "data": rows(task), "out": str(out)}
    return named | common | sampling | fields


def write(path, made):
    path.write_text("".join(json.dumps(row) + "\n" for row in made))
    return str(path)


def outcome(out):
    """What a run learned and logged, apart from how long it took."""
    lines = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    files = sorted((out / "model").glob("*.safetensors"))
    assert files
    weights = {name: tensor.float().tolist() for file in files for name, tensor in load_file(file).items()}
    return [{name: value for name, value in line.items() if name != "seconds"} for line in lines], weights
