"""Texts in a row, against the stock tokenizer on each alone."""

import random

import numpy as np
import pytest
from data.samples import merging_tokenizer, tokenizer
from tokenizers import AddedToken

from snugtune.data.tokens import Tokens

PIECES = ["<|im_start|>", "<|im_end|>", "<x>", "<x>", "the cat", "user", " ", "\n", "a", "é"]
ADDED = {
    "plain": [AddedToken("<x>", special=True)],
    "strips": [AddedToken("<x>", lstrip=True, rstrip=True, special=True)],
    "whole word": [AddedToken("<x>", single_word=True, special=True)],
    "begins another": [AddedToken("<x>", special=True), AddedToken("<x>a", normalized=False)],
    "within another": [AddedToken("<x>", special=True), AddedToken("a<x>a", normalized=False)],
}


@pytest.mark.parametrize("make", [tokenizer.__wrapped__, merging_tokenizer.__wrapped__])
@pytest.mark.parametrize("added", ADDED)
def test_a_texts_tokens_do_not_depend_on_the_text_before_it(make, added):
    rng, stock = random.Random(0), make("chatml")
    stock.add_tokens(ADDED[added])
    tokens, pieces = Tokens(stock), []
    for _ in range(1000):
        pieces = pieces[: rng.randint(0, len(pieces))] + rng.choices(PIECES, k=rng.randint(1, 6))
        text = "".join(pieces)
        start = rng.randrange(len(text))
        (found,) = tokens.spans([(text, [(start, len(text))])])
        whole = stock(text, add_special_tokens=False, return_offsets_mapping=True)
        assert found.tokens.tolist() == whole["input_ids"], text
        assert found.trained.tolist() == [end > start for _, end in whole["offset_mapping"]], text


def test_an_opening_that_texts_share_is_tokenised_once(monkeypatch):
    tokens, window, counts = Tokens(tokenizer()), Tokens._window, []
    monkeypatch.setattr(Tokens, "_window", lambda *a: counts.append((found := window(*a)).shape[1]) or found)
    spans = tokens.spans([(f"<|im_start|>{'a' * 500}<|im_end|>{end}", [(520, 523)]) for end in "bc"])
    assert counts == [503, 2] and np.array_equal(spans[0].tokens[:-1], spans[1].tokens[:-1])
