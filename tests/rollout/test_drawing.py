import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import TopKLogitsWarper, TopPLogitsWarper

from snugtune.rollout.drawing import draw, likeliest


def noise(rows, size, seed=0):
    return torch.from_numpy(np.random.default_rng(seed).random((rows, 2 * int(np.ceil(size**0.5))), np.float32))


@given(
    size=st.sampled_from([5, 300, 2000]),
    top_k=st.sampled_from([0, 1, 7, 5000]),
    top_p=st.sampled_from([0.01, 0.5, 0.9, 1.0]),
    spread=st.sampled_from([0.3, 4.0]),
    seed=st.integers(0, 99),
)
def test_top_k_and_top_p_keep_the_tokens_that_transformers_keeps(size, top_k, top_p, spread, seed):
    logits = spread * torch.randn(3, size, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    expected = TopKLogitsWarper(top_k)(None, logits) if top_k else logits
    expected = TopPLogitsWarper(top_p)(None, expected) if top_p < 1 else expected
    assert torch.equal(likeliest(logits.softmax(-1), top_k, top_p) > 0, expected.isfinite())


@given(weights=st.lists(st.sampled_from([0.0, 0.1, 1.0, 5.0]), min_size=1, max_size=30).filter(any))
def test_draws_follow_the_weights(weights):
    rows, chances = 5000, np.array(weights) / sum(weights)
    drawn = draw(torch.tensor(weights).expand(rows, -1), noise(rows, len(weights)))
    counts = np.bincount(drawn[:, 0], minlength=len(weights))
    assert (abs(counts - rows * chances) <= 5 * np.sqrt(rows * chances * (1 - chances))).all()


def test_rounding_in_the_weights_seldom_changes_a_draw():
    weights = torch.randn(400, 5000, generator=torch.Generator().manual_seed(0)).softmax(-1)
    exact, rounded = (draw(each, noise(400, 5000)) for each in (weights, weights.bfloat16().float()))
    assert (exact == rounded).float().mean() > 0.98
