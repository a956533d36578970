import tracemalloc
from itertools import count, islice

import datasets
import pytest
from data.samples import assistant, opened, user
from hypothesis import given, settings
from hypothesis import strategies as st

from snugtune.data.scan import STREAM_HEAD
from snugtune.spec.errors import InputError

STREAM = {"max_steps": 10, "max_length": 32}


def numbers(batches, count=None):
    return [[example.row for example in batch] for batch in islice(batches, count)]


def flat(batches):
    return [number for batch in batches for number in batch]


def texts(rows=None):
    return ({"text": f"row {n}"} for n in islice(count(), rows))


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(st.integers(1, 30), st.integers(1, 12), st.integers(0, 2**63 - 1), st.integers(0, 40))
def test_each_epoch_holds_each_row_once_and_resumes_anywhere(rows, size, seed, start):
    train, per_epoch = opened(list(texts(rows))).train, -(-rows // size)
    batches = numbers(train.batches(size, seed), max(2 * per_epoch, start + 3))
    for epoch in (batches[:per_epoch], batches[per_epoch : 2 * per_epoch]):
        assert sorted(flat(epoch)) == list(range(1, rows + 1))
        assert all(len(batch) == size for batch in epoch[:-1])
    assert numbers(train.batches(size, seed, start), 3) == batches[start : start + 3]


def test_epochs_and_seeds_shuffle_differently():
    train = opened(list(texts(30))).train
    orders = [*numbers(train.batches(30, 0), 2), *numbers(train.batches(30, 1), 1), list(range(1, 31))]
    assert len(set(map(tuple, orders))) == 4
    assert len(next(train.batches(30, 0, start=10**12))) == 30


def test_a_one_shot_stream_gives_each_row_once_and_ends():
    data = opened(texts(1500), eval_fraction=None, **STREAM)
    trained, held = flat(numbers(data.train.batches(64, 0))), [example.row for example in data.held_out]
    assert (data.train.rows, len(held)) == (None, 50)
    assert sorted(trained + held) == list(range(1, 1501))
    assert trained != sorted(trained)


@pytest.mark.parametrize(
    "make", [lambda: lambda: texts(1100), lambda: datasets.Dataset.from_list(list(texts(1100))).to_iterable_dataset()]
)
def test_a_stream_that_can_restart_has_epochs_and_resumes(make):
    data = opened(make(), eval_fraction=0.1, **STREAM)
    batches, held = numbers(data.train.batches(250, 3), 8), {example.row for example in data.held_out}
    assert sorted(flat(batches[:4])) == sorted(flat(batches[4:])) == sorted(set(range(1, 1101)) - held)
    assert batches[:4] != batches[4:]
    again = opened(make(), eval_fraction=0.1, **STREAM)
    assert numbers(again.train.batches(250, 3, start=3), 2) == batches[3:5]
    assert again.fingerprint == data.fingerprint


def test_an_endless_stream_is_read_lazily_in_constant_memory():
    read = count()
    data = opened((f"{n} " + "x" * 1000 for n in read), **STREAM)
    assert next(read) == STREAM_HEAD
    peaks = []
    for start in (100, 1000):
        tracemalloc.start()
        next(data.train.batches(8, 0, start))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


def test_a_stream_is_planned_from_its_stated_limits():
    pairs = iter([{"prompt": "q", "chosen": "a", "rejected": "b"}])
    assert opened(texts(), batch_size=2, **STREAM).sizes.largest == ((32,), (32,))
    assert opened(pairs, batch_size=1, **STREAM).sizes.largest == ((1, 31, 31),)
    assert opened(texts(5), task="ppo", batch_size=1, max_steps=1, max_prompt_length=40).sizes.largest == ((40,),)
    with pytest.raises(InputError, match="Give max_steps and max_length"):
        opened(texts())
    with pytest.raises(InputError, match="Give max_prompt_length"):
        opened(texts(), task="grpo", max_steps=1)


def test_a_rewritten_chat_in_a_stream_stays_within_the_plan():
    data = opened(iter([[user("q"), assistant("a")] * 20]), "qwen", max_steps=1, max_length=600)
    (example,) = data.train
    assert example.cut
    assert 600 < len(example) <= sum(data.sizes.largest[0])


def test_late_rows_of_a_stream_are_checked_and_counted():
    def rows():
        yield from texts(1200)
        yield from ({"text": ""}, {"text": "x" * 99})

    with pytest.raises(InputError, match='row 1201: the "text" cell is empty'):
        list(opened(rows(), **STREAM).train.batches(100, 0))
    data = opened(rows, skip_bad_rows=True, run_format=1, **STREAM)  # which cuts plain text
    assert len(flat(numbers(data.train.batches(1201, 0), 2))) == 2402
    assert (data.rows_dropped, data.rows_cut) == (1, 1)
