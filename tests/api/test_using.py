"""eval, predict and the answers before and after, against training's own log and against transformers with PEFT."""

import errno
import gc
import json
import shutil
import weakref
from functools import cache
from unittest.mock import Mock

import pytest
import runs
import torch
from safetensors.torch import load_file

import snugtune
from snugtune import InputError, Run, cli
from snugtune.api import answers, predicting
from snugtune.api.comparison import NEW_TOKENS
from snugtune.data import spool
from snugtune.data.encode import RowEncoder
from snugtune.engine.learner import Learner
from snugtune.report import progress


@pytest.fixture(scope="module")
def trained(tiny_model, tmp_path_factory):
    @cache
    def train(task, family="llama", **fields):
        return runs.train(tiny_model(family), tmp_path_factory.mktemp(task), task, **fields).path

    return lambda task="sft", **fields: Run(train(task, **fields))


def command(capsys, *words):
    capsys.readouterr()
    status = cli.run([str(word) for word in words])
    return status, *capsys.readouterr()


def logged(run, step=None):
    line = [line for line in run.metrics if "eval_loss" in line and step in (None, line["step"])][-1]
    return {name.removeprefix("eval_"): value for name, value in line.items() if isinstance(value, float)}


def comparison(run):
    return json.loads((run.path / "comparison.json").read_text())["rows"]


@pytest.mark.parametrize(
    ("task", "fields"),
    [
        *((task, {}) for task in ("sft", "classify", "reward", "dpo", "ppo", "grpo")),
        ("sft", {"kind": "text"}),
        ("sft", {"family": "gpt2", "quantize": "nf4"}),
        ("classify", {"family": "bert"}),
        ("dpo", {"tune": "full", "learning_rate": 1e-3}),
    ],
)
def test_eval_gives_what_training_logged(trained, capsys, task, fields):
    run = trained(task, **fields)
    status, out, _ = command(capsys, "eval", run.path, "--json")
    found, expected = json.loads(out), logged(run)
    assert status == 0
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-4, abs=1e-5)
    assert expected["loss"] != logged(run, 0)["loss"]


def test_eval_of_a_file_is_the_loss_of_peft(trained, capsys):
    run = trained()
    found = json.loads(command(capsys, "eval", run.path, "--data", run.path.parent / "rows.jsonl", "--json")[1])
    assert found["rows"] == len(runs.ROWS["sft"])
    assert found["loss"] == pytest.approx(runs.sft_loss(*runs.with_peft(run.path / "model"), runs.ROWS["sft"]), 1e-4)


def test_dpo_is_measured_against_the_run_that_it_started_from(trained, tmp_path):
    first = shutil.copytree(trained().path, tmp_path / "first")
    run, row = runs.train(first, tmp_path, "dpo"), runs.ROWS["pairs"][0]

    def margin(folder):
        model = runs.with_peft(folder / "model")
        chosen, rejected = (runs.answer_logprobs(*model, row["prompt"], row[side]) for side in ("chosen", "rejected"))
        return chosen.sum() - rejected.sum()

    expected = -torch.nn.functional.logsigmoid(0.1 * (margin(run.path) - margin(first)))
    assert run.evaluate([row])["loss"] == pytest.approx(expected.item(), 1e-4)
    shutil.rmtree(first)
    shutil.copytree(trained("dpo").path / "model", run.path / "origin", dirs_exist_ok=True)
    with pytest.raises(InputError, match="has changed since"):
        run.evaluate([row])
    shutil.rmtree(run.path / "origin")
    with pytest.raises(InputError, match="cannot be read"):
        run.evaluate([row])
    assert "text" in run.predict("red", max_new_tokens=2)


def test_any_checkpoint_opens(trained):
    run = trained(save_every=1, eval_every=1, keep_checkpoints="all")
    first = Run(min(run.path.glob("checkpoints/step-*")))
    assert first.evaluate()["loss"] == pytest.approx(logged(run, 1)["loss"], 1e-5)


def test_what_python_held_is_asked_for(tiny_model, tmp_path):
    fields = {"max_steps": 1, "max_new_tokens": 3, "batch_size": 2, "group_size": 2, "eval_fraction": 0.1}
    run = snugtune.train(
        model=tiny_model(), data=runs.ROWS["prompts"], task="grpo", reward=runs.vowels, out=tmp_path, **fields
    )
    with pytest.raises(InputError, match="--reward"):
        run.evaluate()
    assert run.evaluate(reward=runs.vowels)["reward"] == pytest.approx(logged(run)["reward"])
    (tmp_path / "held_out.rows.jsonl").unlink()
    with pytest.raises(InputError, match="--data"):
        run.evaluate(reward=runs.vowels)
    assert run.evaluate(["red", "blue"], reward=lambda query, response: len(query))["reward"] == 3.5


def test_greedy_answers_are_those_of_peft(trained, capsys):
    run, prompts = trained(), ["red 1?", "a much longer question about blue?"]
    expected = [runs.greedy(*runs.with_peft(run.path / "model"), prompt, 8) for prompt in prompts]
    assert [row["text"] for row in run.predict(prompts, max_new_tokens=8)] == expected
    pieces = []
    assert run.predict(prompts[0], max_new_tokens=8, on_text=pieces.append)["text"] == "".join(pieces) == expected[0]
    assert len(pieces) > 1
    out = command(capsys, "predict", run.path, "--text", prompts[1], "--max-new-tokens", 8, "--json")[1]
    assert [row["text"] for row in json.loads(out)] == expected[1:]


def test_sampling_follows_the_seed_and_never_reaches_the_terminal_raw(trained, capsys):
    run, options = trained(), {"temperature": 3.0, "max_new_tokens": 60}
    one, again, other = (run.predict("red", seed=seed, **options)["text"] for seed in (1, 1, 2))
    assert one == again != other
    controls = set(one) & set(map(chr, range(32))) - set("\t\n")
    out = command(capsys, "predict", run.path, "--text", "red", "--seed=1", "--temperature=3", "--max-new-tokens=60")[1]
    assert controls
    assert not controls & set(out)


def test_a_temperature_that_would_overflow_is_greedy_in_use_and_refused_in_training(trained, tiny_model, tmp_path):
    run = trained()
    greedy = run.predict("a", max_new_tokens=4)
    assert [run.predict("a", max_new_tokens=4, temperature=each) for each in (1e-30, 1e-40, 5e-324)] == [greedy] * 3
    with pytest.raises(InputError, match="temperature 1e-40 is under 1e-30"):
        runs.train(tiny_model(), tmp_path, "grpo", temperature=1e-40)


def test_a_run_on_a_quantised_run_is_recorded_and_compared_as_quantised(trained, tmp_path):
    first = trained(family="gpt2", quantize="nf4")
    second = runs.train(first.path, tmp_path, max_steps=1)
    assert json.loads((second.path / "model/snugtune.json").read_text())["quantize"] == "nf4"
    compared = snugtune.compare([trained().path, first.path, second.path]).to_json()
    assert [each["differs"]["quantize"] for each in compared] == ["none", "nf4", "nf4"]


def test_a_files_rows_are_tokenised_once_and_a_full_temporary_folder_is_named(trained, tmp_path, monkeypatch):
    run, texts, encode, seen = trained("classify"), [f"text {n}" for n in range(300)], RowEncoder.encode, []
    (path := tmp_path / "a.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    expected = run.predict(texts)
    monkeypatch.setattr(RowEncoder, "encode", lambda *a: seen.append(1) or encode(*a))
    assert run.predict(path) == expected and len(seen) == 300
    monkeypatch.setattr(spool.pickle, "dump", Mock(side_effect=OSError(errno.ENOSPC, "No space left")))
    with pytest.raises(InputError, match=r"No space left\).\nSet TMPDIR"):
        run.predict(path)


def test_a_model_that_gives_way_to_another_is_freed_and_nothing_stays_frozen(trained):
    run, frozen = trained(), gc.get_freeze_count()
    run.predict("a", max_new_tokens=1, dtype="float32")
    first = weakref.ref(run._held[1]._ready[2].network.model)
    run.predict("a", max_new_tokens=1, dtype="bfloat16")
    assert first() is None and gc.get_freeze_count() <= frozen


def test_an_answer_stops_at_the_models_context(tiny_model, tmp_path):
    run = runs.train(tiny_model("gpt2", max_position_embeddings=64), tmp_path, max_steps=1)
    answer = run.predict("red " * 100)
    assert not answer["ended"]
    assert 0 < len(answer["text"]) <= 32


@pytest.mark.parametrize("family", ["llama", "bert"])
def test_a_classifier_answers_in_the_users_labels(trained, family):
    run = trained("classify", **({"family": family} if family != "llama" else {}))
    model, tokenizer = runs.with_peft(run.path / "model")
    for text, found in zip(runs.WORDS, run.predict(runs.WORDS), strict=True):
        chances = model(**tokenizer(text, return_tensors="pt")).logits[0].softmax(0)
        chance, index = chances.max(0)
        assert list(found.pop("probabilities").values()) == pytest.approx(chances.tolist(), 1e-4)
        expected = {
            "row": runs.WORDS.index(text) + 1,
            "label": ("warm", "<b>cool</b>", "dull")[index],
            "value": index + 1,
        }
        assert found == expected | {"probability": pytest.approx(chance.item(), 1e-4)}


def test_a_reward_model_scores_as_it_was_trained(trained):
    run, row = trained("reward"), runs.ROWS["pairs"][0]
    chosen, rejected = run.predict([{"prompt": row["prompt"], "answer": row[side]} for side in ("chosen", "rejected")])
    assert chosen["score"] - rejected["score"] == pytest.approx(run.evaluate([row])["margin"], 1e-4)


def test_the_model_is_loaded_once_and_rows_are_read_as_needed(trained, monkeypatch):
    run, loads, loaded, read = trained("classify"), [], predicting.loaded, []
    monkeypatch.setattr(predicting, "loaded", lambda *arguments: loads.append(1) or loaded(*arguments))
    short = run.predict("red")
    chances = {name: pytest.approx(short[name], 1e-4) for name in ("probability", "probabilities")}
    assert run.predict(["red", "blue " * 80])[0] == short | chances
    assert next(run.predictions(read.append(n) or "red" for n in range(10**6)))["label"] == short["label"]
    assert len(read) < 1000
    assert len(loads) == 1
    assert run.predict([]) == []


def test_a_file_gives_a_row_each_and_a_bad_row_gives_none(trained, capsys, tmp_path):
    run, path = trained("classify"), runs.write(tmp_path / "new.jsonl", [{"text": "red"}] * 300)
    path.write_text(path.read_text().replace("red", "", 1))
    empty, *results = json.loads(command(capsys, "predict", run.path, "--data", path, "--json")[1])
    assert empty == dict.fromkeys(("label", "value", "probability", "probabilities")) | {
        "row": 1,
        "error": 'the "text" cell is empty',
    }
    assert [result["row"] for result in results if result["label"]] == list(range(2, 301))
    path.write_text(path.read_text() + "{broken\n")
    status, out, err = command(capsys, "predict", run.path, "--data", path)
    assert (status, out) == (2, "")
    assert "row 301" in err


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["predict"], 2, "--text --data is required"),
        (["predict", "--text", "a", "--temperature", "-1"], 2, "temperature cannot be"),
        (["predict", "--text", "a", "--top-pp", "1"], 2, 'Did you mean "--top-p"'),
        (["predict", "--text", "a", "--memory", "5MiB"], 1, "Does not fit"),
        (["eval", "--memory", "5MiB"], 1, "Does not fit"),
        (["eval", "--data", "missing.csv"], 2, "no such file"),
    ],
)
def test_bad_input_is_named(trained, capsys, words, status, message):
    found, _, err = command(capsys, words[0], trained().path, *words[1:])
    assert found == status
    assert message in err


def test_only_a_model_opens(trained, tmp_path):
    with pytest.raises(InputError, match="no run at"):
        Run(tmp_path / "nothing")
    with pytest.raises(InputError, match="no model that snugtune trained"):
        Run(tmp_path).predict("red")
    with pytest.raises(InputError, match='Did you mean "temperature"'):
        trained().predict("red", temprature=1)


def test_before_and_after_are_the_starting_and_the_saved_model(trained):
    run = trained()
    model, tokenizer = runs.with_peft(run.path / "model")
    row = comparison(run)[0]
    assert row["after"].removesuffix(" ...") == runs.greedy(model, tokenizer, row["prompt"], NEW_TOKENS)
    with model.disable_adapter():
        assert row["before"].removesuffix(" ...") == runs.greedy(model, tokenizer, row["prompt"], NEW_TOKENS)
    assert row["before"] != row["after"]
    assert {"prompt": row["prompt"], "completion": row["expected"]} in runs.ROWS["sft"]
    assert not (trained(eval_fraction=0, max_steps=1).path / "comparison.json").exists()


def test_a_model_that_cannot_generate_still_trains(tiny_model, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(answers, "sample", lambda *_, **__: 1 / 0)
    assert runs.train(tiny_model(), tmp_path, max_steps=1).summary["steps"] == 1
    assert "no answers to compare" in capsys.readouterr().err


def test_after_is_of_the_best_weights_when_those_are_kept(trained):
    run = trained("classify", keep_best=True, eval_every=1, learning_rate=1.0)
    rows = comparison(run)
    assert run.summary["final_step"] < run.summary["steps"]
    assert f"best weights, from update {run.summary['final_step']}<" in (run.path / "report.html").read_text()
    found = run.predict([row["prompt"] for row in rows])
    assert [row["after"] for row in rows] == [f"{each['label']} ({each['probability']:.0%})" for each in found]


def test_a_resumed_run_ends_with_the_same_weights_and_answers(trained, tiny_model, tmp_path, monkeypatch):
    gradient = Learner.gradient

    def interrupted(learner, examples):
        if learner.optimizer.steps == 2:
            raise KeyboardInterrupt
        return gradient(learner, examples)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Learner, "gradient", interrupted)
        runs.train(tiny_model(), tmp_path)
    assert 'class="status stopped"' in (tmp_path / "run" / "report.html").read_text()
    resumed, whole = runs.train(tiny_model(), tmp_path), trained()
    assert comparison(resumed) == comparison(whole)
    found, expected = (load_file(run.path / "model" / "adapter_model.safetensors") for run in (resumed, whole))
    assert all(torch.equal(found[name], weight) for name, weight in expected.items())


def test_a_long_evaluation_shows_its_progress_and_a_short_one_does_not(trained, monkeypatch, capsys):
    run = trained()
    capsys.readouterr()
    monkeypatch.setattr(progress, "LINE_SECONDS", float("inf"))
    quiet = run.evaluate(runs.ROWS["sft"])
    assert "Evaluated" not in capsys.readouterr().err
    monkeypatch.setattr(progress, "LINE_SECONDS", 0)
    assert run.evaluate(runs.ROWS["sft"]) == quiet
    assert "Evaluated 24/24 rows" in capsys.readouterr().err
