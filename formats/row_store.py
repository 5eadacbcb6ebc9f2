"""Numbered cells that each hold one element: the storage of a shuffle buffer."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from feedline.formats.blocks import Array, Block, ListBlock, Rows

# Ever more general forms. The store moves to the next when a block does not fit what it holds.
_FORMS: tuple[Callable[[Block], Block], ...] = (
    lambda block: block,
    lambda block: block.resolve(),
    lambda block: ListBlock(block.elements()),
)


class RowStore:
    """Rows are copied in, since views would keep whole blocks alive. `expected` cells are not overshot in growing."""

    def __init__(self, expected: int) -> None:
        self._expected = expected
        self._form = 0
        self._template: Block | None = None
        self._layout: object = None
        self._columns: list[Array] = []

    def put(self, cells: Rows, block: Block, capacity: int) -> None:
        """Stores `block` in `cells`, which are all below `capacity`."""
        block = _FORMS[self._form](block)
        if self._template is None:
            self._hold(block.take(np.arange(0)))
        while self._template is not None and block.layout() != self._layout:
            self._form += 1
            block = _FORMS[self._form](block)
            self._hold(_FORMS[self._form](self._template.with_columns(iter(self._columns))))
        if capacity > len(self._columns[0]):
            self._grow(capacity)
        for column, values in zip(self._columns, block.columns(), strict=True):
            column[cells] = values

    def get(self, cells: Rows) -> Block:
        assert self._template is not None
        return self._template.with_columns(iter([column.take(cells, axis=0) for column in self._columns]))

    def _hold(self, block: Block) -> None:
        self._template, self._layout, self._columns = block.take(np.arange(0)), block.layout(), block.columns()

    def _grow(self, capacity: int) -> None:
        size = max(capacity, min(4 * capacity, self._expected))
        for number, column in enumerate(self._columns):
            self._columns[number] = np.zeros((size, *column.shape[1:]), column.dtype)
            self._columns[number][: len(column)] = column
