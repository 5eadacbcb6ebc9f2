"""A block for a table's column in which any value may be missing."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np

from feedline.formats.columns.blocks import Array, Block, Rows
from feedline.formats.columns.unbatching import as_kept


class NullableBlock(Block):
    """Elements are those of `values`, which are leaves, or None where `missing` is true.

    Its layout is the same with gaps and without, so that one gap does not turn a whole shuffle buffer into Python
    objects. Where there are none, `resolve` gives the plain values, and batches are cut from those.
    """

    def __init__(self, values: Block, missing: Array) -> None:
        self.values = values
        self.missing = missing

    def __len__(self) -> int:
        return len(self.missing)

    def _slice(self, start: int, stop: int) -> Block:
        return NullableBlock(self.values.slice(start, stop), self.missing[start:stop])

    def _take(self, rows: Rows) -> Block:
        return NullableBlock(self.values.take(rows), self.missing[rows])

    def elements(self) -> list[Any]:
        return with_gaps(self.values.elements(), self.missing)

    def nbytes(self) -> int:
        return self.values.nbytes()

    def layout(self) -> object:
        return (NullableBlock, self.values.layout())

    def columns(self) -> list[Array]:
        return [*self.values.columns(), self.missing]

    def with_columns(self, columns: Iterator[Array]) -> Block:
        # Ragged values come back as a plain list, which a cache would not know to protect in here.
        return NullableBlock(as_kept(self.values.with_columns(columns)), next(columns))

    def _join(self, blocks: Sequence[Self]) -> Block:
        values = self.values._join([block.values for block in blocks])
        return NullableBlock(values, np.concatenate([block.missing for block in blocks]))

    def resolve(self) -> Block:
        return self if np.count_nonzero(self.missing) else self.values


def with_gaps(items: list[Any], missing: Array) -> list[Any]:
    """`items`, changed in place to hold None where `missing` is true."""
    for row in np.flatnonzero(missing).tolist():
        items[row] = None
    return items
