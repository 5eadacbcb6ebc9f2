"""`DataFeeder`, `data_type` and `Sparse`."""

import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import feedline as fl
from feedline import data_type as T

DIM = 3
index, value = st.integers(0, DIM - 1), st.integers(-4, 4).map(float)
# For each type: its items, and an item as a dense value.
KINDS = {
    "dense_vector": (st.lists(value, min_size=DIM, max_size=DIM), lambda item: item),
    "integer_value": (index, lambda item: item),
    "sparse_binary_vector": (st.lists(index, max_size=3), lambda item: [item.count(n) for n in range(DIM)]),
    "sparse_float_vector": (
        st.lists(st.tuples(index, value), max_size=3),
        lambda item: [sum(v for i, v in item if i == n) for n in range(DIM)],
    ),
}


def feed(kind, *values):
    return fl.DataFeeder([("x", kind)])([(value,) for value in values])["x"]


def nested(function, values, depth):
    return [nested(function, value, depth - 1) if depth else function(value) for value in values]


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize(("depth", "suffix"), list(enumerate(["", "_sequence", "_sub_sequence"])))
@given(st.data())
def test_every_type_at_every_depth(name, depth, suffix, data):
    values, dense = KINDS[name]
    for _ in range(depth + 1):
        values = st.lists(values, max_size=3)
    values, kind = data.draw(values), getattr(T, name + suffix)(DIM)
    assert kind == getattr(T, name)(DIM, depth)
    fed = feed(kind, *values)
    assert (fed.to_list() if depth else fed.tolist()) == nested(dense, values, depth)
    assert fed.dtype == (np.int64 if name == "integer_value" else np.float32)


def test_outer_offsets_count_sub_sequences():
    fed = feed(T.integer_value_sub_sequence(9), [[1, 2], [3]], [[4, 5, 6]])
    assert (fed.offsets.tolist(), fed.values.offsets.tolist()) == ([0, 2, 3], [0, 2, 3, 6])


def test_arrays_keep_their_shape_and_are_copied():
    image = np.ones((3, 4, 5), np.float32)
    fed = feed(T.dense_array(7), image)
    assert fed.shape == (1, 3, 4, 5) and not np.shares_memory(fed, image)


@pytest.mark.parametrize("feeding", [{"x": 2, "y": 0}, ["y", "unused", "x"]])
def test_feeding(feeding):
    feeder = fl.DataFeeder([("x", T.dense_vector(1)), ("y", T.integer_value(5))], feeding)
    fed = pickle.loads(pickle.dumps(feeder)).convert([(4, "ignored", [0.5])])
    assert [(name, batch.tolist()) for name, batch in fed.items()] == [("x", [[0.5]]), ("y", [4])]


@pytest.mark.parametrize(
    ("kind", "good", "bad", "message"),
    [
        (T.dense_vector(2), [1, 2], [1, 2, 3], r"width 3, but its type says 2"),
        (T.dense_vector(1), [1], 1.0, "rank 1 to 3"),
        (T.dense_vector(2), [1, 2], [1, None], "None"),
        (T.dense_vector(2), [1, 2], ["1", "2"], "where numbers"),
        (T.dense_array(4), np.ones((2, 2)), np.ones((2, 3)), r"\(2, 2\) and \(2, 3\)"),
        (T.dense_vector_sequence(2), [], [[1, 2], [3]], r"\(2,\) and \(1,\)"),
        (T.integer_value(5), 4, 5, "index 5, out of the range 0 to 4"),
        (T.integer_value(5), 4, -1, "index -1"),
        (T.integer_value(5), 4.0, 1.5, "1.5, which is not an integer"),
        (T.integer_value(5), 4, float("nan"), "nan"),
        (T.integer_value(5), 4, [1, 2], "seq_type"),
        (T.integer_value_sequence(5), [4], 3, "3 where a list"),
        (T.integer_value_sub_sequence(5), [[4]], [[], [1, 7]], "index 7"),
        (T.sparse_binary_vector(5), [], [0, 5], "index 5"),
        (T.sparse_float_vector(5), [(4, 9.0)], [(5, 1.0)], "index 5"),
        (T.sparse_float_vector(5), [(4, 9.0)], [1, 2], r"\(index, value\) pairs"),
    ],
)
def test_errors_name_the_field_and_the_sample(kind, good, bad, message):
    with pytest.raises(fl.InvalidArgumentError, match=f"Field 'x' of sample 2 .*{message}"):
        feed(kind, good, good, bad, good, bad)


def test_bad_declarations():
    kind = T.integer_value(2)
    with pytest.raises(fl.InvalidArgumentError, match="'y' of sample 1 is missing"):
        fl.DataFeeder([("x", kind), ("y", kind)])([(0, 1), (0,)])
    with pytest.raises(TypeError, match="feeding"):
        fl.DataFeeder([("x", kind)], "x")
    for arguments in [([kind],), ([("x", kind)] * 2,), ([("x", kind)], {"y": 0})]:
        with pytest.raises(fl.InvalidArgumentError):
            fl.DataFeeder(*arguments)
    for arguments in [(0, 0, 0), (1, 3, 0), (1, 0, 4)]:
        with pytest.raises(fl.InvalidArgumentError):
            T.InputType(*arguments)


def test_sparse():
    fed = feed(T.sparse_value_slot(4), [(3, 0.5), (0, 2)], [], [(1, 1), (1, 2)])
    assert (fed.shape, fed.indptr.tolist(), fed.indices.tolist()) == ((3, 4), [0, 2, 2, 4], [3, 0, 1, 1])
    assert fed[-1].tolist() == [0, 3, 0, 0]
    assert fed[1:] == fed[[1, 2]].copy() != fed
    with pytest.raises(fl.InvalidArgumentError, match="0 to 3"):
        fl.Sparse([1.0], [4], [0, 1], 4)
    steps = feed(T.sparse_non_value_slot(2, 1), [[0], [1]], [[0, 1]])
    assert steps.to_dense().tolist() == [[[1, 0], [0, 1]], [[1, 1], [0, 0]]]
    pytest.importorskip("scipy")
    assert fed.to_scipy().toarray().tolist() == fed.to_dense().tolist()


def test_a_feeder_is_a_map_over_batches():
    feeder = fl.DataFeeder([("ids", T.sparse_binary_vector(9)), ("steps", T.sparse_binary_vector_sequence(9))])
    batches = fl.reader.batch(lambda: (([n], [[n]] * n) for n in range(5)), 2)
    ds = fl.Dataset.from_reader(batches).map(feeder)
    assert ds.element_spec["ids"].dtype == np.float32
    assert [len(fed["ids"]) for fed in ds.cache().prefetch()] == [2, 2, 1]
    fl.testing.assert_resumable(ds)
