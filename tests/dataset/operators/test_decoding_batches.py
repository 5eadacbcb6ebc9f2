import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import feedline as fl

FEATURES = {"n": fl.FixedLenFeature((), np.int64), "name": fl.FixedLenFeature((), str), "ids": fl.VarLenFeature(int)}


def examples(count):
    rows = [{"n": n, "name": str(n), "ids": list(range(n % 4))} for n in range(count)]
    return fl.Dataset.from_tensor_slices([fl.encode_example(row) for row in rows])


@settings(max_examples=25)
@given(st.integers(1, 12), st.integers(1, 5), st.booleans())
def test_parsing_batches_gives_what_batching_parsed_records_does(count, size, drop):
    first = examples(count).batch(size, drop).parse_example(FEATURES)
    second = examples(count).parse_example(FEATURES).ragged_batch(size, drop)
    fl.testing.assert_same(list(first), list(second))
    assert first.element_spec == second.element_spec


@pytest.mark.parametrize("shape", [None, (2, -1)])
def test_raw_batches(shape):
    records = fl.Dataset.from_tensor_slices([bytes(range(n, n + 8)) for n in range(7)])
    first, second = records.batch(3).decode_raw(">u2", shape), records.decode_raw(">u2", shape).batch(3)
    fl.testing.assert_same(list(first), list(second))
    assert first.element_spec == second.element_spec


def test_steps_are_padded_within_each_batch():
    ds = examples(4).batch(2).parse_example({"ids": fl.FixedLenSequenceFeature((), int, allow_missing=True)})
    assert [batch["ids"].tolist() for batch in ds] == [[[0], [0]], [[0, 1, 0], [0, 1, 2]]]


def test_resume():
    fl.testing.assert_resumable(examples(11).shuffle(4, seed=0).batch(3).parse_example(FEATURES))


def test_a_bad_record_fails_its_own_batch():
    ds = (examples(3) + fl.Dataset.from_tensors(b"\xff") + examples(2)).batch(2).parse_example(FEATURES)
    iterator = iter(ds)
    assert next(iterator)["n"].tolist() == [0, 1]
    with pytest.raises(fl.DataLossError, match=r"records\[1\]"):
        next(iterator)
    assert len(list(ds.ignore_errors())) == 2
