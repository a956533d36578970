"""Every row that is given to `predict` comes back, with its number; and a long one is tokenised in windows."""

import random

import numpy as np
import openpyxl
import pytest
from data.samples import merging_tokenizer, tokenizer

from snugtune import InputError, Job
from snugtune.data import tokens
from snugtune.data.format import PromptFormat
from snugtune.data.queries import Unanswerable, open_queries


def asked(path, **options):
    job, coder = Job.read(model="m").filled("classify"), tokenizer("chatml")
    found = open_queries(path, job, coder, context=99, encoder=False, format=PromptFormat("text"), **options)
    return {each.row: None if isinstance(each, Unanswerable) else coder.decode(each.trunk.tokens) for each in found}


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.csv", 'text\none\n\n""\ntext\nfive\n\n', {2: "one", 3: None, 4: None, 5: "text", 6: "five"}),
        ("a.csv", "id,text\n1,one\n2,\n,\n\n4,four\n", {2: "one", 3: None, 4: None, 6: "four"}),
        ("a.csv", "id,review\n1,one\n2,question\n3,three\n", {2: "one", 3: "question", 4: "three"}),
        ("a.csv", "My tickets\n\nid,text\n1,one\n2,two\n", {4: "one", 5: "two"}),
        ("a.csv", "Where is it?\nquestion\nIt came.\n", {1: "Where is it?", 2: "question", 3: "It came."}),
        ("a.csv", "Hi, you.\nIt came.\nIt went.\n", {1: "Hi, you.", 2: "It came.", 3: "It went."}),
        ("a.csv", "ticket\none\nlabel\n", {2: "one", 3: "label"}),
        ("a.jsonl", '"one"\nnull\n"three"\n', {1: "one", 2: None, 3: "three"}),
        ("a.tsv", 'text\tid\n"one\t1\ntwo\t2\n27"\t3\n', {2: '"one', 3: "two", 4: '27"'}),
        ("a.tsv", 'text\tid\n"one\ntwo"\t1\nthree\t2\n', {2: "one\ntwo", 4: "three"}),
        ("a.txt", "one\n\nthree\n\n", {1: "one", 2: None, 3: "three"}),
        ("a.jsonl", '{"text": ""}\n{"text": null}\n{"text": "three"}\n', {1: None, 2: None, 3: "three"}),
    ],
)
def test_no_row_is_dropped(tmp_path, name, text, expected):
    (tmp_path / name).write_text(text)
    assert asked(tmp_path / name, trained_on=["ticket"]) == expected


def test_every_file_of_a_folder_is_answered_under_its_name(tmp_path):
    for name in ("billing.txt", "staff-training.txt"):
        (tmp_path / name).write_text("one\n\nthree\n")
    job, form = Job.read(model="m").filled("classify"), PromptFormat("text")
    for given, files in ((tmp_path, sorted(map(str, tmp_path.iterdir()))), (f"{tmp_path}/./billing.txt", [""])):
        found = open_queries(given, job, tokenizer("chatml"), context=99, encoder=False, format=form)
        assert [(each.file, each.row) for each in found] == [(file, row) for file in files for row in (1, 2, 3)]


def test_a_sheets_empty_rows_count(tmp_path):
    book = openpyxl.Workbook()
    for cell in ("text", "one", None, "text"):
        book.active.append([cell])
    book.save(tmp_path / "a.xlsx")
    assert asked(tmp_path / "a.xlsx") == {2: "one", 3: None, 4: "text"}


def test_a_first_row_that_may_be_a_name_is_not_guessed_at(tmp_path):
    (tmp_path / "a.csv").write_text("thanks\nIt came.\n")
    with pytest.raises(InputError, match=r'row 1: "thanks" could be'):
        asked(tmp_path / "a.csv")


@pytest.mark.parametrize("make", [tokenizer, merging_tokenizer])
def test_windows_give_the_tokens_of_the_whole_text(make, monkeypatch):
    rng, stock = random.Random(0), make("chatml")
    text = "".join(rng.choices(["the ", "cat", " ", "\n\n", "é", "猫", "🙂", "a" * 30, ", "], k=3000))
    monkeypatch.setattr(tokens, "WINDOW", 700)
    monkeypatch.setattr(tokens, "_OVERLAP", 400)
    (found,) = tokens.Tokens(stock).spans([(text, [(5000, 9000)])])
    whole = stock(text, add_special_tokens=False, return_offsets_mapping=True)
    starts, ends = np.array(whole["offset_mapping"]).T
    assert found.tokens.tolist() == whole["input_ids"]
    assert found.trained.tolist() == ((ends > 5000) & (starts < 9000)).tolist()
