"""Runs on several sources, from the command line to `eval` and `predict`."""

import json
import pickle

import jobs
import pandas as pd
import pytest
import runs
import torch

import snugtune
from snugtune import cli
from snugtune.engine.learner import Learner
from snugtune.engine.remote import Lender
from snugtune.spec.entries import entries


def command(capsys, *words):
    assert cli.run([*words, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_a_folder_and_a_weighted_book_train_resume_and_are_used(tiny_model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runs.write(tmp_path / "answers.jsonl", runs.ROWS["sft"])
    runs.write(tmp_path / "test.jsonl", runs.ROWS["sft"][:3])
    book = " ".join(map(str, range(150)))
    (tmp_path / "book.txt").write_text(book)
    train = ("train", "--model", str(tiny_model()), "--data", ".", "{path: book.txt, weight: 2}", "--out", "runs/a")
    train += ("--max-length", "64", "--eval-fraction", "0.3", "--dtype", "float32", "--eval-every", "0")
    command(capsys, *train, "--max-steps", "1")
    summary = command(capsys, "train", "runs/a/job.yaml", "--max-steps", "2")  # The folder now holds the run too.
    answers, windows = summary["sources"]
    assert (summary["steps"], summary["rows_cut"], answers["rows"], windows["rows"]) == (2, 0, 24, 8)
    assert summary["rows_per_epoch"] == 24 - answers["rows_held_out"] + 2 * (8 - windows["rows_held_out"])
    assert command(capsys, "eval", "runs/a")["loss"] == pytest.approx(summary["eval_loss"], abs=1e-5)
    assert command(capsys, "eval", "--data", ".", "runs/a")["rows"] == 3

    model, tokenizer = runs.with_peft(tmp_path / "runs/a/model")
    tokens = torch.tensor([[*tokenizer.encode(book), tokenizer.eos_token_id]])
    with torch.no_grad():
        whole = model(input_ids=tokens, labels=tokens).loss.item()
    found = command(capsys, "eval", "runs/a", "--data", "book.txt", "--max-length", "512")
    assert found["loss"] == pytest.approx(whole, abs=1e-4)

    (tmp_path / "ask.txt").write_text("one\ntwo\n")
    asked = command(capsys, "predict", "runs/a", "--data", "ask.txt", "--data", "test*", "--max-new-tokens", "1")
    assert [(each["file"], each["row"]) for each in asked][1:3] == [("ask.txt", 2), ("test.jsonl", 1)]
    assert len(command(capsys, "predict", "runs/a", "--text", "a", "--text", "b", "--max-new-tokens", "1")) == 2


def test_dpo_on_every_weight_has_the_reference_of_rows_that_only_a_later_epoch_draws(tiny_model, tmp_path, monkeypatch):
    references, gradient = {}, Learner.gradient

    def noted(learner, examples):
        references.setdefault(weight, {}).update({each.row: each.given["reference"] for each in examples})
        return gradient(learner, examples)

    monkeypatch.setattr(Learner, "gradient", noted)
    for weight in (1, 0.5):
        fields = {"data": {"path": jobs.rows("dpo", 8), "weight": weight}, "batch_size": 4, "max_steps": 3}
        snugtune.train(**jobs.job("dpo", tiny_model(), tmp_path / str(weight), tune="full", eval_fraction=0, **fields))
    assert len(references[0.5]) > 4
    assert all(reference == pytest.approx(references[1][row], abs=1e-3) for row, reference in references[0.5].items())


def test_listed_objects_reach_other_processes_with_their_weights(tmp_path):
    rows = runs.ROWS["sft"]
    job = snugtune.Job(model="m", data=["a.csv", {"path": rows, "weight": 2}, pd.DataFrame(rows)])
    lent = entries(snugtune.Job(**pickle.loads(pickle.dumps(Lender(job, tmp_path).fields))), "data")
    assert [(each.source, each.weight) for each in lent[:2]] == [("a.csv", 1), (rows, 2)]
    assert lent[2].source.to_dict("records") == rows
