import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from feedline.formats.columns.blocks import ListBlock, concatenate
from feedline.formats.columns.origins import pack_origins
from feedline.formats.columns.packed import PackedBlock, PackedCells, record_block
from feedline.formats.columns.row_store import RowStore

records = st.lists(st.binary(max_size=200) | st.just(b"\0" * 3000), min_size=1, max_size=12)


def packed(items):
    sizes = np.array([len(item) for item in items])
    origins = pack_origins("file", "record", np.arange(len(items)) + 1)
    return record_block(memoryview(b"".join(items)), np.cumsum(sizes) - sizes, sizes, origins)


@given(records, st.data())
def test_a_packed_block_acts_as_a_list_of_bytes(items, data):
    block, rows = packed(items), data.draw(st.lists(st.integers(0, len(items) - 1), min_size=1))
    taken = block.take(np.array(rows))
    assert taken.elements() == pickle.loads(pickle.dumps(taken)).elements() == [items[row] for row in rows]
    assert taken.origin(0) == f"file, record {rows[0] + 1}"
    assert concatenate([block.slice(1, 5), taken]).elements() == items[1:5] + taken.elements()
    matrix, sizes = taken.as_matrix(), set(map(len, taken.elements()))
    assert (matrix is None) == (len(sizes) > 1 or sizes == {0})
    assert matrix is None or [row.tobytes() for row in matrix] == taken.elements()


def test_a_few_rows_do_not_keep_their_block_alive():
    assert packed([b"x" * 100] * 50).take(np.array([3, 7])).data.nbytes == 200
    assert not isinstance(packed([b"x" * 100_000]), PackedBlock)


@given(st.lists(st.tuples(records, st.sampled_from([packed, packed, packed, ListBlock])), min_size=1), st.data())
def test_a_store_keeps_what_it_is_given_through_every_change_of_form(blocks, data):
    store, expected = RowStore(20), {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(PackedCells, "_SMALL_BYTES", 20_000)
        for items, kind in blocks:
            cells = data.draw(st.permutations(range(len(items) + len(expected))))[: len(items)]
            store.put(np.array(cells), kind(items), max(cells) + 1)
            expected.update(zip(cells, items, strict=True))
            assert store.get(np.array(list(expected))).elements() == list(expected.values())
