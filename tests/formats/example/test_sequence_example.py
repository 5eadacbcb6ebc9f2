import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import feedline as fl
from feedline.formats.example.encoding import encode_feature
from feedline.formats.kernels.protobuf import delimited

Steps = fl.FixedLenSequenceFeature
parse = fl.parse_single_sequence_example


def sequence_example(context, **lists):
    steps = {name: b"".join(delimited(1, encode_feature(step)) for step in found) for name, found in lists.items()}
    entries = [delimited(1, delimited(1, name.encode()) + delimited(2, found)) for name, found in steps.items()]
    return fl.encode_example(context) + delimited(2, b"".join(entries))


def test_a_record_written_by_protobuf():
    record = bytes.fromhex("0a0c0a0a0a016312051a030a0107 12100a0e0a017312090a051a030a01010a00")
    context, lists = parse(record, {"c": fl.FixedLenFeature((), np.int64)}, {"s": fl.VarLenFeature(np.int64)})
    assert (context, lists["s"].to_list()) == ({"c": 7}, [[1], []])
    assert parse(record, None, {"s": Steps((), np.int64, default_value=-1)})[1]["s"].tolist() == [1, -1]
    with pytest.raises(fl.InvalidArgumentError, match="step 1: feature 's' has no value"):
        parse(record, None, {"s": Steps((), np.int64)})


@given(
    st.lists(st.lists(st.integers(-(2**63), 2**63 - 1), min_size=2, max_size=2), max_size=5),
    st.lists(st.lists(st.binary(max_size=3), max_size=3), max_size=5),
)
def test_steps_come_back(pairs, words):
    wanted = {"pairs": Steps((2,), np.int64), "words": fl.VarLenFeature(bytes)}
    context, lists = parse(sequence_example({"id": 1}, pairs=pairs, words=words, other=[1.5]), {}, wanted)
    assert (context, lists["pairs"].shape) == ({}, (len(pairs), 2))
    assert (lists["pairs"].tolist(), lists["words"].to_list()) == (pairs, words)


def test_a_missing_list():
    record = sequence_example({}, a=[1])
    lists = parse(record, None, {"b": Steps((3,), np.float32, allow_missing=True), "c": fl.VarLenFeature(str)})[1]
    assert (lists["b"].shape, lists["b"].dtype, len(lists["c"])) == ((0, 3), np.float32, 0)
    with pytest.raises(fl.InvalidArgumentError, match=r"'b' is missing.*allow_missing=True.*has 'a'"):
        parse(record, None, {"b": Steps((), np.int64)})


def test_the_last_entry_for_a_name_wins():
    record = sequence_example({}, a=[1, 2]) + sequence_example({}, a=[3])
    assert parse(record, None, {"a": Steps((), np.int64)})[1]["a"].tolist() == [3]


def test_a_cut_record_is_refused():
    record = sequence_example({}, a=[1, 2])
    for size in range(3, len(record)):
        with pytest.raises(fl.DataLossError, match="SequenceExample"):
            parse(record[:size], None, {"a": Steps((), np.int64)})


@given(st.lists(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9)), max_size=3), min_size=1, max_size=5))
def test_steps_of_an_example_are_padded_only_when_parsed_together(rows):
    records = [fl.encode_example({"xy": row} if row else {}) for row in rows]
    features = {"xy": Steps((2,), np.int64, allow_missing=True, default_value=-1)}
    singles = [{"xy": np.array(row, np.int64).reshape(-1, 2)} for row in rows]
    fl.testing.assert_same([fl.parse_single_example(record, features) for record in records], singles)
    ds = pickle.loads(pickle.dumps(fl.Dataset.from_tensor_slices(records).parse_example(features)))
    fl.testing.assert_same(list(ds), singles)
    assert ds.element_spec == {"xy": fl.TensorSpec((None, 2), np.int64)}
    padded = np.full((len(rows), max(map(len, rows)), 2), -1)
    for target, single in zip(padded, singles, strict=True):
        target[: len(single["xy"])] = single["xy"]
    fl.testing.assert_same(fl.parse_example(records, features), {"xy": padded})


@pytest.mark.parametrize(
    ("dtype", "default", "row"), [(bytes, None, [b"c", b""]), (bytes, "-", [b"c", b"-"]), (str, None, ["c", ""])]
)
def test_strings_are_padded_with_strings(dtype, default, row):
    records = [fl.encode_example({"w": words}) for words in (["a", "b"], ["c"])]
    assert fl.parse_example(records, {"w": Steps((), dtype, True, default)})["w"][1].tolist() == row


@pytest.mark.parametrize("good", [0, 2])
def test_values_that_make_no_whole_steps_fail_after_the_good_records(good):
    records = [fl.encode_example({"xy": [1] * count, "n": 1}) for count in [2] * good + [3, 1]]
    features = {"n": fl.FixedLenFeature((), np.int64), "xy": Steps((2,), np.int64, allow_missing=True)}
    iterator = iter(fl.Dataset.from_tensor_slices(records).parse_example(features))
    assert [next(iterator)["xy"].shape for _ in range(good)] == [(1, 2)] * good
    for call in lambda: next(iterator), lambda: fl.parse_single_example(records[good], features):
        with pytest.raises(fl.InvalidArgumentError, match="'xy' has 3 values"):
            call()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: parse(b""), "context_features"),
        (lambda: parse("text", None, {"a": Steps((), int)}), "not from str"),
        (lambda: parse(b"", None, {"a": fl.FixedLenFeature((), int)}), "FixedLenSequenceFeature"),
        (lambda: parse(sequence_example({}, a=[1.5]), None, {"a": Steps((), int)}), "dtype=np.float32"),
        (lambda: fl.parse_example([], {"a": Steps((), int)}), "allow_missing=True"),
        (lambda: Steps((0,), int), "at least one value"),
        (lambda: Steps((), int, default_value="a"), "default_value"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(fl.InvalidArgumentError, match=message):
        call()
