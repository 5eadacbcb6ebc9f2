"""Numbered cells that each hold one element: the storage of a shuffle buffer.

Each column has cells of its own kind. One that is given a block which does not fit moves to a kind that holds both,
in the end to Python objects, and the other columns stay as they are.
"""

from __future__ import annotations

from typing import Any, Protocol

import numpy as np

from feedline.formats import kernels
from feedline.formats.columns.blocks import (
    BLOCK_BYTES,
    Array,
    ArrayBlock,
    Block,
    ListBlock,
    RaggedBlock,
    Rows,
    Selection,
    StringBlock,
    StructBlock,
    concatenate,
    object_array,
)
from feedline.formats.columns.nullable import NullableBlock, split_gaps
from feedline.formats.columns.origins import NO_ORIGIN
from feedline.formats.columns.packed import LARGEST_PACKED, PackedBlock, PackedCells
from feedline.formats.columns.ragged import Ragged

# Room is made for this many cells at once. Pages that are never written cost nothing.
_FIRST_CELLS = 1 << 15
_FIRST_BYTES = 1 << 28

# Pairs of an array of cells and an array of rows. They are copied in one call, which gives up the GIL only once.
_Copies = list[tuple[Array, Array]]


class RowStore:
    """Rows are copied in, since views would keep whole blocks alive. `expected` cells are not overshot in growing."""

    def __init__(self, expected: int) -> None:
        self._expected, self._capacity = expected, 0
        self._column = _Column()
        self._origins: Rows | None = None

    def put(self, cells: Rows, block: Block, needed: int) -> None:
        """Stores `block` in `cells`, which are all below `needed`."""
        if needed > self._capacity:
            ample = max(4 * needed, min(_FIRST_CELLS, _FIRST_BYTES * len(block) // max(block.nbytes(), 1)))
            self._capacity = max(needed, min(ample, self._expected) if needed <= self._expected else needed * 9 // 8)
        if block.origins is not None or self._origins is not None:
            self._put_origins(cells, block.origins)
        self._column.write(cells, block, self._capacity)

    def get(self, cells: Rows) -> Block:
        return self._column.read(cells).located(None if self._origins is None else self._origins[cells])

    def _put_origins(self, cells: Rows, origins: Rows | None) -> None:
        held = np.arange(0) if self._origins is None else self._origins
        if len(held) < self._capacity:
            held = self._origins = np.pad(held, (0, self._capacity - len(held)), constant_values=NO_ORIGIN)
        held[cells] = NO_ORIGIN if origins is None else origins


class _Cells(Protocol):
    def put(self, cells: Rows, block: Block, capacity: int, copies: _Copies) -> bool:
        """False, with nothing stored, if the block does not fit this kind."""

    def get(self, cells: Rows, copies: _Copies) -> Block:
        """The block is whole once `copies` are made. Cells that were never written give anything at all."""


class _Column:
    """Cells that change their kind when they must."""

    __slots__ = ("_capacity", "_cells")

    def __init__(self) -> None:
        self._cells: _Cells | None = None
        self._capacity = 0

    def put(self, cells: Rows, block: Block, capacity: int, copies: _Copies) -> None:
        if self._cells is None:
            self._cells = _cells_for(block)
        while not self._cells.put(cells, block, capacity, copies):
            self._widen(block.resolve())
        self._capacity = capacity

    def get(self, cells: Rows, copies: _Copies) -> Block:
        assert self._cells is not None
        return self._cells.get(cells, copies)

    def write(self, cells: Rows, block: Block, capacity: int) -> None:
        copies: _Copies = []
        self.put(cells, block, capacity, copies)
        kernels.put_rows(copies, cells)

    def read(self, cells: Rows) -> Block:
        copies: _Copies = []
        block = self.get(cells, copies)
        kernels.take_rows(copies, cells)
        return block

    def _widen(self, misfit: Block) -> None:
        cells = np.arange(self._capacity)
        held = self.read(cells).resolve() if len(cells) else misfit
        both = misfit if isinstance(misfit, NullableBlock) else concatenate([held.slice(0, 1), misfit.slice(0, 1)])
        wider = _cells_for(both)
        if type(wider) is type(self._cells):
            wider = _Strings() if isinstance(wider, _Records) else _Objects()
        self._cells, self._capacity = wider, 0
        if len(cells):
            self.write(cells, held, len(cells))


def _cells_for(block: Block) -> _Cells:
    if isinstance(block, Selection):
        return _RowNumbers(block.source)
    block = block.resolve()
    if isinstance(block, StructBlock):
        return _Fields(block)
    if isinstance(block, NullableBlock):
        return _WithGaps()
    if isinstance(block, ArrayBlock):
        return _Arrays(block.array)
    if isinstance(block, RaggedBlock) and type(block.ragged.values) is np.ndarray:
        return _Lists(block.ragged.values)
    if isinstance(block, StringBlock):
        return _Records(type(block)) if isinstance(block, PackedBlock) else _Strings()
    return _Objects()


def _grown(array: Array, capacity: int) -> Array:
    if len(array) >= capacity:
        return array
    larger = np.zeros((capacity, *array.shape[1:]), array.dtype)
    larger[: len(array)] = array
    return larger


class _Fields:
    def __init__(self, block: StructBlock) -> None:
        self._branch, self._columns = block.branch, [_Column() for _ in block.children]

    def put(self, cells: Rows, block: Block, capacity: int, copies: _Copies) -> bool:
        block = block.resolve()
        if not isinstance(block, StructBlock) or block.branch != self._branch:
            return False
        for column, child in zip(self._columns, block.children, strict=True):
            column.put(cells, child, capacity, copies)
        return True

    def get(self, cells: Rows, copies: _Copies) -> Block:
        return StructBlock(self._branch, [column.get(cells, copies) for column in self._columns])


class _Arrays:
    def __init__(self, like: Array) -> None:
        self._dtype, self._shape = like.dtype, like.shape[1:]
        self._array = np.empty((0, *self._shape), self._dtype)

    def put(self, cells: Rows, block: Block, capacity: int, copies: _Copies) -> bool:
        block = block.resolve()
        if not isinstance(block, ArrayBlock):
            return False
        rows = block.array
        if rows.dtype != self._dtype or rows.shape[1:] != self._shape:
            return False
        self._array = _grown(self._array, capacity)
        if self._dtype.hasobject or not rows.flags.c_contiguous:
            self._array[cells] = rows
        else:
            copies.append((self._array, rows))
        return True

    def get(self, cells: Rows, copies: _Copies) -> Block:
        if self._dtype.hasobject:
            return ArrayBlock(self._array.take(cells, axis=0))
        rows = np.empty((len(cells), *self._shape), self._dtype)
        copies.append((self._array, rows))
        return ArrayBlock(rows)


class _WithGaps:
    def __init__(self) -> None:
        self._values, self._missing = _Column(), np.zeros(0, bool)

    def put(self, cells: Rows, block: Block, capacity: int, copies: _Copies) -> bool:
        values, missing = split_gaps(block.resolve())
        self._values.put(cells, values, capacity, copies)
        self._missing = _grown(self._missing, capacity)
        copies.append((self._missing, np.ascontiguousarray(missing)))
        return True

    def get(self, cells: Rows, copies: _Copies) -> Block:
        return NullableBlock.of(self._values.get(cells, copies), self._missing[cells])


class _Lists:
    """Rows are appended to one array. When that is full, those that cells still name move to the start of another."""

    def __init__(self, like: Array) -> None:
        self._items, self._used = np.empty((0, *like.shape[1:]), like.dtype), 0
        self._starts, self._lengths = np.arange(0), np.arange(0)

    def put(self, cells: Rows, block: Block, capacity: int, copies: _Copies) -> bool:
        block = block.resolve()
        if not isinstance(block, RaggedBlock) or type(items := block.ragged.values) is not np.ndarray:
            return False
        if items.dtype != self._items.dtype or items.shape[1:] != self._items.shape[1:]:
            return False
        self._starts, self._lengths = _grown(self._starts, capacity), _grown(self._lengths, capacity)
        if self._used + len(items) > len(self._items) and not self._make_room(cells, block):
            return False
        self._items[self._used : self._used + len(items)] = items
        copies += (self._starts, block.ragged.offsets[:-1] + self._used), (self._lengths, block.ragged.row_lengths())
        self._used += len(items)
        return True

    def get(self, cells: Rows, copies: _Copies) -> Block:
        return RaggedBlock(Ragged._gathered(self._items, self._starts[cells], self._lengths[cells]))

    def _make_room(self, cells: Rows, block: RaggedBlock) -> bool:
        """False for long rows. An array for each costs little beside them, and needs no spare room."""
        added, kept = len(block.ragged.values), int(self._lengths.sum())
        item_bytes = max(block.nbytes() // added, 1)
        if (kept + added) * item_bytes > LARGEST_PACKED * (np.count_nonzero(self._lengths) + len(cells)):
            return False
        spare = max((kept + added) // 2, min(2 * BLOCK_BYTES // item_bytes, 4 * (kept + added)))
        items = np.empty((kept + added + spare, *self._items.shape[1:]), self._items.dtype)
        self._starts = Ragged._gathered(self._items, self._starts, self._lengths, items[:kept]).offsets[:-1]
        self._items, self._used = items, kept
        return True


class _RowNumbers:
    """For rows of one source that stays in memory."""

    def __init__(self, source: Block) -> None:
        self._source, self._rows = source, np.arange(0)

    def put(self, cells: Rows, block: Block, capacity: int, copies: _Copies) -> bool:
        if not isinstance(block, Selection) or block.source is not self._source:
            return False
        self._rows = _grown(self._rows, capacity)
        self._rows[cells] = block.rows
        return True

    def get(self, cells: Rows, copies: _Copies) -> Block:
        return Selection(self._source, self._rows[cells])


class _Records:
    def __init__(self, kind: type[PackedBlock]) -> None:
        self._packed = PackedCells(kind)

    def put(self, cells: Rows, block: Block, capacity: int, copies: _Copies) -> bool:
        packed = self._packed
        return isinstance(block, PackedBlock) and type(block) is packed.kind and packed.put(cells, block, capacity)

    def get(self, cells: Rows, copies: _Copies) -> Block:
        return self._packed.get(cells)


class _Objects:
    def __init__(self) -> None:
        self._items = np.empty(0, object)

    def put(self, cells: Rows, block: Block, capacity: int, copies: _Copies) -> bool:
        self._hold(cells, object_array(block.elements()), capacity)
        return True

    def get(self, cells: Rows, copies: _Copies) -> Block:
        return ListBlock(self._items.take(cells).tolist())

    def _hold(self, cells: Rows, items: Any, capacity: int) -> None:
        self._items = _grown(self._items, capacity)
        self._items[cells] = items


class _Strings(_Objects):
    def put(self, cells: Rows, block: Block, capacity: int, copies: _Copies) -> bool:
        block = block.resolve()
        if not isinstance(block, StringBlock):
            return False
        self._hold(cells, block.strings, capacity)
        return True

    def get(self, cells: Rows, copies: _Copies) -> Block:
        return StringBlock(self._items.take(cells))
