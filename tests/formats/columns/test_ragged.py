import numpy as np
import pytest

import feedline as fl
from feedline.formats.columns.blocks import RaggedBlock
from feedline.formats.columns.ragged import Ragged
from feedline.formats.columns.sizes import size_of
from feedline.formats.errors import InvalidArgumentError

OFFSETS = [0, 2, 2, 5, 6]
VALUES = {
    "numbers": np.arange(6, dtype=np.int16),
    "matrix": np.arange(12.0).reshape(6, 2),
    "strided": np.arange(12)[::2],
    "objects": np.array([b"a\0", b"", b"b", b"c", b"d", b"e"], object),
    "hollow": np.empty((6, 0)),
}
each_kind = pytest.mark.parametrize("values", VALUES.values(), ids=VALUES)


@each_kind
@pytest.mark.parametrize("index", [[3, 0, 0, -2], [], [1], slice(None, None, -1), np.array([True, False, True, False])])
def test_gather(values, index):
    ragged = Ragged(values, OFFSETS)
    assert ragged[index].to_list() == [ragged.to_list()[row] for row in np.arange(4)[index]]
    assert ragged[index].dtype == values.dtype


@each_kind
def test_pad(values):
    ragged = Ragged(values, OFFSETS)
    dense = ragged.to_dense(4, 9)
    assert dense.shape == (4, 4, *values.shape[1:])
    for padded, row in zip(dense, ragged, strict=True):
        assert padded[: len(row)].tolist() == row.tolist()
        assert (padded[len(row) :] == 9).all()
    assert ragged[:0].to_dense().shape[:2] == (0, 0)


def test_nested():
    nested = Ragged(Ragged([1, 2, 3, 4, 5, 6], OFFSETS), [0, 1, 4])
    assert nested[[1, 0]].to_list() == [[[], [3, 4, 5], [6]], [[1, 2]]]
    assert nested.to_dense()[0].tolist() == [[1, 2, 0], [0, 0, 0], [0, 0, 0]]


def test_a_row_too_long_for_its_padding():
    with pytest.raises(InvalidArgumentError, match="row 2 has 3 values"):
        Ragged(VALUES["numbers"], OFFSETS).to_dense(2)


@pytest.mark.parametrize(
    ("dtype", "pad"), [("u1", -1), ("u1", np.int64(256)), ("i4", 0.5), ("?", 2), ("f2", -1e9), ("f4", 1j), ("i8", "1")]
)
def test_a_pad_value_that_does_not_fit(dtype, pad):
    rows = Ragged(np.ones(6, dtype), OFFSETS)
    for ragged in rows, Ragged(rows, [0, 1, 4]):
        with pytest.raises(InvalidArgumentError, match="does not fit"):
            ragged.to_dense(pad_value=pad)


@pytest.mark.parametrize(("values", "pad"), [([1.5], -np.inf), (["a"], ""), (["a"], None), ([True], 0), ([1], -1.0)])
def test_a_pad_value_that_fits(values, pad):
    assert Ragged(values, [0, 1]).to_dense(2, pad).tolist() == [[*values, pad]]


def test_the_size_of_rows_of_strings_counts_the_strings():
    rows = Ragged([bytes(10_000)] * 6, OFFSETS)
    for ragged in rows, Ragged(rows, [0, 1, 4]):
        assert 60_000 < RaggedBlock(ragged).nbytes() == size_of(ragged) < 61_000


@pytest.mark.parametrize(("small", "dtype"), [(1, np.uint64), (-1, object)])
def test_padding_does_not_round_large_integers(small, dtype):
    large = 2**63 + 1
    [batch] = fl.Dataset.from_sequence([[[large]], [[small], [2]], []]).padded_batch(3)
    assert (batch.tolist(), batch.dtype) == ([[[large], [0]], [[small], [2]], [[0], [0]]], dtype)


def test_a_mask_is_not_dropped():
    masked = np.ma.array([1, 2], mask=[False, True])
    with pytest.raises(InvalidArgumentError, match="masked"):
        Ragged(masked, [0, 2])
    with pytest.raises(InvalidArgumentError, match="masked"):
        list(fl.Dataset.range(2).map(lambda _: [masked, masked]).batch(2))
