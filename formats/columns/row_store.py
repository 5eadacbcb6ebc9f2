"""Numbered cells that each hold one element: the storage of a shuffle buffer."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from feedline.formats.columns.blocks import Array, Block, ListBlock, Rows
from feedline.formats.columns.origins import NO_ORIGIN
from feedline.formats.columns.packed import PackedBlock, PackedCells

# Ever more general forms. The store moves to the next when a block does not fit what it holds.
_FORMS: tuple[Callable[[Block], Block], ...] = (
    lambda block: block.with_columns(iter(block.columns())) if isinstance(block, PackedBlock) else block,
    lambda block: block.resolve(),
    lambda block: ListBlock(block.elements()),
)
# Room is made for this many cells at once. Pages that are never written cost nothing.
_FIRST_CELLS = 1 << 15
_FIRST_BYTES = 1 << 28


class RowStore:
    """Rows are copied in, since views would keep whole blocks alive. `expected` cells are not overshot in growing."""

    def __init__(self, expected: int) -> None:
        self._expected, self._capacity = expected, 0
        self._packed: PackedCells | None = PackedCells()
        self._form = 0
        self._template: Block | None = None
        self._layout: object = None
        self._columns: list[Array] = []
        self._origins: Rows | None = None

    def put(self, cells: Rows, block: Block, needed: int) -> None:
        """Stores `block` in `cells`, which are all below `needed`."""
        if needed > self._capacity:
            ample = max(4 * needed, min(_FIRST_CELLS, _FIRST_BYTES * len(block) // max(block.nbytes(), 1)))
            self._capacity = max(needed, min(ample, self._expected) if needed <= self._expected else needed * 9 // 8)
        if block.origins is not None or self._origins is not None:
            self._put_origins(cells, block.origins)
        if (packed := self._packed) is not None:
            if isinstance(block, PackedBlock) and packed.put(cells, block, self._capacity):
                return
            self._packed = None
            if len(packed):
                self._hold(_FORMS[0](packed.get(np.arange(len(packed)))))
        block = _FORMS[0](block)
        block = _FORMS[self._form](block)
        if self._template is None:
            self._hold(block.take(np.arange(0)))
        while self._template is not None and block.layout() != self._layout:
            self._form += 1
            block = _FORMS[self._form](block)
            self._hold(_FORMS[self._form](self._template.with_columns(iter(self._columns))))
        for number, values in enumerate(block.columns()):
            if len(column := self._columns[number]) < self._capacity:
                self._columns[number] = np.zeros((self._capacity, *column.shape[1:]), column.dtype)
                self._columns[number][: len(column)] = column
            self._columns[number][cells] = values

    def get(self, cells: Rows) -> Block:
        origins = None if self._origins is None else self._origins[cells]
        if self._packed is not None:
            return self._packed.get(cells).located(origins)
        assert self._template is not None
        columns = [column.take(cells, axis=0) for column in self._columns]
        return self._template.with_columns(iter(columns)).located(origins)

    def _put_origins(self, cells: Rows, origins: Rows | None) -> None:
        held = np.arange(0) if self._origins is None else self._origins
        if len(held) < self._capacity:
            held = self._origins = np.pad(held, (0, self._capacity - len(held)), constant_values=NO_ORIGIN)
        held[cells] = NO_ORIGIN if origins is None else origins

    def _hold(self, block: Block) -> None:
        self._template, self._layout, self._columns = block.take(np.arange(0)), block.layout(), block.columns()
