import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import feedline as fl
from feedline.formats.columns.batching import dense_batches, make_batches, ragged_batches
from feedline.formats.columns.blocks import (
    ArrayBlock,
    ListBlock,
    RaggedBlock,
    Selection,
    StringBlock,
    StructBlock,
    concatenate,
    tree_block,
)
from feedline.formats.columns.from_arrow import column_block, table_block
from feedline.formats.columns.nullable import NullableBlock
from feedline.formats.columns.packed import PackedBlock
from feedline.formats.columns.padding import Padding
from feedline.formats.columns.row_store import RowStore

assert_same = fl.testing.assert_same
SOURCE = ArrayBlock(np.arange(10, dtype=np.int32))


def arrow(kind, value):
    return lambda numbers: column_block(pa.array([value(n) if n else None for n in numbers], kind))


# Each makes a column from numbers below 10. In Arrow's, 0 is a gap.
COLUMNS = [
    arrow(pa.int32(), int),
    arrow(pa.float64(), float),
    arrow(pa.timestamp("s"), int),
    arrow(pa.string(), lambda n: "é" * n),
    arrow(pa.list_(pa.int8()), lambda n: [n] * (n % 4)),
    arrow(pa.list_(pa.int8()), lambda n: [n, n] if n > 1 else [None]),
    arrow(pa.list_(pa.string()), lambda n: ["a"] * (n % 3)),
    arrow(pa.list_(pa.int64()), lambda n: [n] * 3000),
    arrow(pa.struct({"x": pa.int8(), "s": pa.string()}), lambda n: {"x": n if n > 1 else None, "s": "a"}),
    lambda numbers: ArrayBlock(np.outer(numbers, np.arange(6))[:, ::2]),
    lambda numbers: Selection(SOURCE, np.array(numbers)),
    lambda numbers: PackedBlock(np.arange(20, dtype=np.uint8), np.array(numbers), np.array(numbers)),
    ListBlock,
]
numbers = st.lists(st.integers(0, 9), min_size=1, max_size=6)


@st.composite
def tables(draw):
    """Blocks of two columns, each of which mostly keeps its kind."""
    usual = [draw(st.sampled_from(COLUMNS)) for _ in "ab"]
    blocks = []
    for rows in draw(st.lists(numbers, min_size=1, max_size=6)):
        kinds = [draw(st.sampled_from(COLUMNS)) if not draw(st.integers(0, 4)) else kind for kind in usual]
        block = tree_block({name: kind(rows) for name, kind in zip("ab", kinds, strict=True)})
        blocks.append(block if draw(st.integers(0, 15)) else ListBlock(block.elements()))
    return blocks


@settings(max_examples=150)
@given(tables(), st.randoms())
def test_elements_survive_a_store_and_a_join(blocks, random):
    store, expected = RowStore(8), {}
    for block in blocks:
        cells = random.sample(range(len(block) + len(expected)), len(block))
        store.put(np.array(cells), block, max(cells) + 1)
        expected.update(zip(cells, block.elements(), strict=True))
        assert_same(store.get(np.array(list(expected))).elements(), list(expected.values()))
    assert_same(concatenate(blocks).elements(), [row for block in blocks for row in block.elements()])


def outcome(block, size, batcher):
    try:
        return make_batches(block, size, batcher)
    except fl.InvalidArgumentError:
        return "refused"


@settings(max_examples=150)
@given(
    st.sampled_from(COLUMNS), numbers, st.integers(1, 3), st.sampled_from([dense_batches, ragged_batches, Padding()])
)
def test_columns_give_the_batches_of_their_elements(kind, rows, size, batcher):
    block = kind(rows)
    singly = [outcome(ListBlock(block.elements()[at : at + size]), size, batcher) for at in range(0, len(rows), size)]
    assert_same(outcome(block, size, batcher), "refused" if "refused" in singly else [one[0] for one in singly])


@pytest.mark.parametrize("through_a_store", [False, True])
def test_gaps_and_odd_columns_leave_the_others_as_columns(through_a_store):
    whole = {"n": [1, 2], "ids": [[1], [2, 3]], "text": ["a", "b"], "point": [{"x": 1}] * 2, "odd": [[1], [2]]}
    gaps = {name: [values[0], None] for name, values in whole.items()} | {"odd": [[1], [None]]}
    blocks = [table_block(pa.table(columns)) for columns in (whole, gaps, whole)]
    joined = concatenate(blocks)
    if through_a_store:
        store = RowStore(6)
        for number, block in enumerate(blocks):
            store.put(np.arange(2) + 2 * number, block, 6)
        joined = store.get(np.arange(6))
    *columns, odd = joined.children
    assert [type(column) for column in columns] == [NullableBlock] * 4
    assert [type(column.values) for column in columns] == [ArrayBlock, RaggedBlock, StringBlock, StructBlock]
    assert type(odd) is ListBlock
