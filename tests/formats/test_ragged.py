import numpy as np
import pytest

from feedline.formats.errors import InvalidArgumentError
from feedline.formats.ragged import Ragged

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
