from collections import Counter

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from snugtune.data.holding_out import hold_out, hold_out_before_format_3


def held(labels, texts=None, fraction=None, seed=0):
    texts = np.arange(len(labels)) if texts is None else texts
    return hold_out(np.array(labels, np.int32), np.array(texts, np.uint64), fraction, seed)


def test_each_class_gives_its_share_and_a_rare_one_is_not_missed():
    labels = np.repeat(range(5), (150, 150, 40, 12, 8))
    for seed in range(20):
        assert np.bincount(labels[held(labels, fraction=0.25, seed=seed)]).tolist()[2:] == [10, 3, 2]
        assert np.bincount(labels[held(labels, seed=seed)], minlength=5).min() == 1
    assert any(len(set(labels[hold_out_before_format_3(labels, None, seed)])) < 5 for seed in range(20))


@given(
    st.lists(st.tuples(st.integers(0, 3), st.integers(0, 40)), min_size=1, max_size=150),
    st.sampled_from([None, 0.1, 0.5, 0.9]),
    st.integers(0, 5),
)
def test_no_text_is_on_both_sides_and_every_class_keeps_a_row(rows, fraction, seed):
    seen = {}
    labels, texts = np.array([seen.setdefault(label, len(seen)) for label, _ in rows]), np.array(rows)[:, 1]
    mask = held(labels, texts, fraction, seed)
    assert not set(texts[mask]) & set(texts[~mask])
    assert set(labels[~mask]) == set(labels)


def test_rows_that_all_come_three_times_are_still_held_out():
    texts = np.tile(np.arange(12), 3)
    assert list(Counter(texts[held([0] * 36, texts)]).values()) == [3]


def test_distinct_rows_without_classes_are_drawn_as_earlier_formats_drew_them():
    labels = np.zeros(333, np.int32)
    for fraction in (None, 0, 0.001, 0.3):
        assert (held(labels, fraction=fraction, seed=4) == hold_out_before_format_3(labels, fraction, 4)).all()
