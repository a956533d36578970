"""Makes project.tar.xz again: a project folder whose runs were written by commit df4c366, in format 1.

    git worktree add ../old df4c366
    PYTHONPATH=../old/src:../old/tests:tests .venv/bin/python -m old_runs.make

Most runs are stopped after one update, on inputs that format 2 reads differently or refuses. The archive's
expected.json has each run's command, and the metrics and samples that df4c366 gave when it went on to the end.
"""

import json
import shutil
import subprocess
import tarfile
import tempfile
from contextlib import chdir, suppress
from pathlib import Path
from unittest.mock import patch

import datasets
import openpyxl
import tiny
from safetensors.torch import load_file, save_file

import snugtune
from old_runs import ARCHIVE, PLACEHOLDER
from snugtune.engine.learner import Learner

COMMIT = "df4c366"
WORDS = ["red", "green", "blue", "amber", "grey", "teal", "pink", "black"]
SIZE = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
# Its generation prompt opens a thinking block, which a plain answer does not close.
THINKING = tiny.CHATML.replace("assistant\n{% endif %}", "assistant\n<think>\n{% endif %}")
REWARD = '''def grade(prompts, completions, answer, **others):
    """Its score depends on the form of every argument."""
    return [
        sum(text.encode()) % 17 + len(str(prompt)) / 10 + len(word) / 100 + len(others)
        for prompt, text, word in zip(prompts, completions, answer, strict=True)
    ]
'''

# The three updates that are left after the first cover every row.
COMMON = {"model": "base", "max_steps": 4, "batch_size": 4, "learning_rate": 0.02, "lora_rank": 2, "dtype": "float32"}
COMMON |= {"eval_fraction": 0.25, "eval_every": 0}
SAMPLING = {"task": "grpo", "reward": "reward.py:grade", "max_new_tokens": 4, "group_size": 2, "beta": 0.1}
FINISHED = {
    "lora": {"data": "answers.jsonl", "max_steps": 2, "save_every": 1},
    "full": {"data": "answers.jsonl", "max_steps": 1, "tune": "full"},
}
STOPPED = {
    "documents": {"data": "documents", "max_length": 48, "batch_size": 8},
    "chats": {"data": "chats.jsonl"},
    "columns": {"data": "columns.jsonl"},
    "templated": {"data": "templated.jsonl"},
    "thinking": {"data": "thinking.jsonl", "model": "thinker"},
    "sheet": {"data": "sheet.xlsx"},
    "parquet": {"data": "classes.parquet"},
    "grpo": {"data": "prompts.jsonl", **SAMPLING},
    "dpo": {"data": "pairs.jsonl", "model": "full-run"},
}


def write_models():
    tiny.save("llama", "base", **SIZE, tie_word_embeddings=True, initializer_range=0.3)
    # A base model that ends texts with </s>, and has never trained the tokens of its own chat template.
    shutil.copytree("base", "thinker")
    tokenizer = tiny.tokenizer(chat=False)
    tokenizer.chat_template = THINKING
    tokenizer.save_pretrained("thinker")
    for name in ("config.json", "generation_config.json"):
        path = Path("thinker", name)
        path.write_text(json.dumps(json.loads(path.read_text()) | {"eos_token_id": tokenizer.eos_token_id}))
    weights = {name: tensor.clone() for name, tensor in load_file("base/model.safetensors").items()}
    weights["model.embed_tokens.weight"][[3, 4, *range(len(tokenizer), tiny.VOCABULARY)]] = 1e-4
    save_file(weights, "thinker/model.safetensors", {"format": "pt"})


def write_rows(path, row_of, words=WORDS):
    Path(path).write_text("".join(json.dumps(row_of(word)) + "\n" for word in words))


def user(text, **more):
    return {"role": "user", "content": text, **more}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def chat(word):
    turns = [user(f"{word}?", mood="calm"), assistant("No idea.", loss=False), user("Guess."), assistant(f"{word}!")]
    return {"messages": turns, "context": f"The wall behind the house was painted {word} last spring."}


def columns(word):
    row = {"instruction": "Which colour?", "context": f"The door is {word}.", "response": word}
    return row | {"history": [["Hello.", "Good day."]], "rejected_response": "I cannot see it."}


def thinking(word):
    call = {"type": "function", "function": {"name": "mix", "arguments": {"colour": word}}}
    answers = (
        [assistant(f"{word}!")],
        [assistant(f"{word}!", reasoning_content="It is a colour.")],
        [assistant("", tool_calls=[call]), {"role": "tool", "content": "mixed"}, assistant("Done.")],
    )
    return {"messages": [user(f"{word}?"), *answers[WORDS.index(word) % 3]]}


def write_data():
    write_rows("answers.jsonl", lambda word: {"prompt": f"{word}?", "completion": f"{word}!"})
    write_rows("pairs.jsonl", lambda word: {"prompt": f"{word}?", "chosen": f"{word}!", "rejected": "no"})
    write_rows("chats.jsonl", chat)
    write_rows("columns.jsonl", columns)
    write_rows("thinking.jsonl", thinking)
    turn = "<|im_start|>{}\n{}<|im_end|>\n".format
    write_rows("templated.jsonl", lambda word: {"text": turn("user", f"{word}?") + turn("assistant", f"{word}!")})
    system = {"role": "system", "content": "Be brief."}
    write_rows("prompts.jsonl", lambda word: {"prompt": [system, user(f"{word}?")], "answer": word})
    Path("reward.py").write_text(REWARD)

    Path("documents").mkdir()
    Path("documents/book.txt").write_text("".join(f"The sky was {word}.\n\n" for word in WORDS[:5]))
    Path("documents/README.txt").write_text("These files are about colours.\n")
    Path("documents/notes.md").write_text("# Notes\n\nNothing yet.\n")
    write_rows("documents/long.jsonl", lambda word: {"text": f"{word} and " * 20}, WORDS[:3])
    write_rows("documents/val.jsonl", lambda word: {"text": f"A {word} sea."}, WORDS[:3])

    book = openpyxl.Workbook()
    book.active.append(["prompt", "answer"])
    for number, word in enumerate(WORDS):
        book.active.append([f"How much is {word}?", (number + 12) / 100 if number else "#N/A"])
        book.active.cell(number + 2, 2).number_format = "0%"
    book.save("sheet.xlsx")

    cells = {"text": WORDS, "text_pair": WORDS[::-1], "label": [0, 1, 0, 1, 0, 1, -1, -1]}
    classes = datasets.ClassLabel(names=["warm", "cool"])
    datasets.Dataset.from_dict(cells).cast_column("label", classes).to_parquet("classes.parquet")


def stop_after_one_update(command):
    gradient = Learner.gradient

    def interrupted(learner, examples):
        if learner.optimizer.steps:
            raise KeyboardInterrupt
        return gradient(learner, examples)

    with patch.object(Learner, "gradient", interrupted), suppress(KeyboardInterrupt):
        snugtune.train(**command)


def outcome(command):
    run = snugtune.train(**command)
    samples = run.path / "samples.jsonl"
    return {
        "command": command,
        "metrics": run.metrics,
        "samples": list(map(json.loads, samples.read_text().splitlines())) if samples.exists() else [],
    }


def anonymous(member):
    member.uid = member.gid = member.mtime = 0
    member.uname = member.gname = ""
    return member


def main():
    head = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=Path(snugtune.__file__).parent, text=True)
    if not head.startswith(COMMIT):
        raise SystemExit(f"This must import the snugtune of {COMMIT}.\n\n{__doc__}")
    commands = {name: COMMON | fields | {"out": name + "-run"} for name, fields in (FINISHED | STOPPED).items()}
    with tempfile.TemporaryDirectory() as scratch:
        project, kept = Path(scratch, "project").resolve(), Path(scratch, "kept")
        project.mkdir()
        with chdir(project):
            write_models()
            write_data()
            for name in FINISHED:
                snugtune.train(**commands[name])
            snugtune.Run("lora-run").export("merged")
            for name in STOPPED:
                stop_after_one_update(commands[name])
            shutil.copytree(project, kept)
            expected = {name: outcome(command) for name, command in commands.items()}
        (kept / "expected.json").write_text(json.dumps(expected, indent=2) + "\n")
        for path in filter(Path.is_file, kept.rglob("*")):
            path.write_bytes(path.read_bytes().replace(bytes(project), PLACEHOLDER))
        with tarfile.open(ARCHIVE, "w:xz") as file:
            file.add(kept, ".", filter=anonymous)


if __name__ == "__main__":
    main()
