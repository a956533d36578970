"""Documents, and the windows of long plain text, against the stock tokenizer's tokens of the whole text."""

import gzip
import random
from itertools import islice

import pytest
from data.samples import contents, merging_tokenizer, opened, tokenizer
from hypothesis import given
from hypothesis import strategies as st

from snugtune.data import windows
from snugtune.data.dataset import open_data
from snugtune.data.files import documents
from snugtune.data.held_out import open_saved_rows, saved_rows
from snugtune.spec.errors import InputError
from snugtune.spec.job import Job

MARKDOWN = "# Kiln\n\n    indented code\n\n- one  \n  two\n\n\nThe end.\n"
WORDS = ["the ", "cat ", "sat", " on", " ", "\n\n", "mat\n", ", ", "é", "a" * 9]


def prose(words, seed=0):
    return "the " + "".join(random.Random(seed).choices(WORDS, k=words)) + "mat"


def read(data, stock, context=4096, **fields):
    return open_data(Job.read(**{"model": "m", "data": data, "eval_fraction": 0} | fields), stock, context=context)


def assert_each_token_once(examples, texts, stock, size):
    wholes = [[*stock(text)["input_ids"], stock.eos_token_id] for text in texts]
    spans = [example.trunk for example in examples]
    assert [token for span in spans for token in span.tokens[span.trained]] == [t for ids in wholes for t in ids[1:]]
    assert max(map(len, spans)) <= size
    assert not any(example.cut for example in examples)
    # The token before a window's first trained one is the one that the text has there.
    before = [token for span in spans for token in span.tokens[:-1][span.trained[1:]]]
    assert before == [token for ids in wholes for token in ids[:-1]]


@pytest.mark.parametrize("name", ["a.md", "a.txt", "a.txt.gz"])
def test_a_text_file_is_one_document_unless_asked(tmp_path, name):
    (tmp_path / name).write_bytes((gzip.compress if name.endswith("gz") else bytes)(MARKDOWN.encode()))
    data = opened(tmp_path / name)
    assert contents(data) == [(MARKDOWN + "</s>", ())]
    assert "--line-by-line" in data.notes[0]
    for fields in ({"line_by_line": True}, {"run_format": 1}, {"task": "grpo"}):
        assert opened(tmp_path / name, **fields).train.rows == 5


@pytest.mark.parametrize("budget", [windows.BUDGET, -1])
@pytest.mark.parametrize("make", [tokenizer, merging_tokenizer])
@given(lengths=st.lists(st.integers(0, 60), min_size=1, max_size=3), size=st.integers(3, 40))
def test_every_token_is_trained_once(make, budget, lengths, size):
    stock, texts = make("chatml"), [prose(words, words) for words in lengths]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(windows, "BUDGET", budget)
        data = read([{"text": text} for text in texts], stock, max_length=size)
    examples = list(data.train)
    assert_each_token_once(examples, texts, stock, size)
    assert (data.rows_cut, data.train.rows) == (0, len(examples))
    assert data.sizes.largest[0] == (max(map(len, examples)),)


@pytest.mark.parametrize("make", [tokenizer, merging_tokenizer])
def test_a_long_document_is_read_in_pieces_with_the_tokens_of_the_whole(make, tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "PIECE", 3000)
    stock, text = make("chatml"), prose(5000)
    (tmp_path / "book.txt").write_text(text)
    assert_each_token_once(list(read(tmp_path / "book.txt", stock, context=2**17).train), [text], stock, 2048)


def test_a_long_documents_faults_are_named(tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "PIECE", 100)
    (tmp_path / "a.txt").write_bytes(b"line\n" * 70 + b"caf\xe9\n")
    with pytest.raises(InputError, match=r"a.txt, row 71: it is not UTF-8"):
        opened(tmp_path / "a.txt")
    monkeypatch.setattr(documents, "MAX_DOCUMENT", 200)
    with pytest.raises(InputError, match=r"over the limit of .* a document"):
        opened(tmp_path / "a.txt")


def test_a_special_tokens_text_stays_text_in_a_window():
    tokens = [token for each in opened(["a</s>b " * 20], max_length=16).train for token in each.trunk.tokens]
    assert tokens.count(tokenizer().eos_token_id) == 1


def test_a_row_that_fits_the_context_stays_whole_and_format_1_cuts():
    assert opened(["x" * 3000]).train.rows == 1
    old = opened(["x" * 99], max_length=10, run_format=1)
    assert (contents(old), old.rows_cut) == ([("x" * 10, ())], 1)


@pytest.mark.parametrize("budget", [windows.BUDGET, -1])
@pytest.mark.parametrize("stream", [False, True])
def test_held_out_windows_are_never_trained_and_are_kept_with_the_run(stream, budget, tmp_path, monkeypatch):
    monkeypatch.setattr(windows, "BUDGET", budget)
    rows = [" ".join(map(str, range(100, 300)))]
    data = opened((lambda: iter(rows)) if stream else rows, max_length=20, max_steps=9, eval_fraction=0.2)
    every, held = ([each.trunk.tokens.tobytes() for each in split] for split in (data.whole, data.held_out))
    assert len(held) == round(len(every) / 5) > 1
    for batch in islice(data.train.batches(999, 0), 2):
        assert sorted([each.trunk.tokens.tobytes() for each in batch] + held) == sorted(every)
    saved_rows(data)(tmp_path / "held")
    reading = {"context": 4096, "encoder": False, "format": data.format}
    kept = open_saved_rows(tmp_path / "held", data.fingerprint, data.job, tokenizer(), None, **reading)
    assert [each.trunk.tokens.tobytes() for each in kept.held_out] == held
