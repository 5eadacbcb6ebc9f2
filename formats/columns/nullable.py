"""A block for a table's column in which some values are missing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from feedline.formats.columns.blocks import Array, Block, ListBlock, Rows, concatenate


class NullableBlock(Block):
    """Elements are those of `values`, or None where `missing` is true. `values` holds anything of its type there.

    It joins blocks that have no gaps, and shares a shuffle buffer with them, without becoming Python objects. Where it
    has none itself, `resolve` gives the plain values, and batches are cut from those.
    """

    def __init__(self, values: Block, missing: Array) -> None:
        self.values = values
        self.missing = missing

    @staticmethod
    def of(values: Block, missing: Array) -> Block:
        """A list of Python values holds its own gaps."""
        if isinstance(values, ListBlock):
            return ListBlock(with_gaps(values.elements(), missing))
        return NullableBlock(values, missing)

    def __len__(self) -> int:
        return len(self.missing)

    def _slice(self, start: int, stop: int) -> Block:
        return NullableBlock(self.values._slice(start, stop), self.missing[start:stop])

    def _take(self, rows: Rows) -> Block:
        return NullableBlock(self.values._take(rows), self.missing[rows])

    def elements(self) -> list[Any]:
        return with_gaps(self.values.elements(), self.missing)

    def nbytes(self) -> int:
        return self.values.nbytes()

    def layout(self) -> object:
        return (NullableBlock, self.values.layout())

    def _join(self, blocks: Sequence[Self]) -> Block:
        return self._join_unlike(blocks)

    def _join_unlike(self, blocks: Sequence[Block]) -> Block:
        values, missing = zip(*map(split_gaps, blocks), strict=True)
        return NullableBlock.of(concatenate(values), np.concatenate(missing))

    def resolve(self) -> Block:
        return self if np.count_nonzero(self.missing) else self.values


def split_gaps(block: Block) -> tuple[Block, Array]:
    """Any block as values, and where they are missing."""
    return (block.values, block.missing) if isinstance(block, NullableBlock) else (block, np.zeros(len(block), bool))


def with_gaps(items: list[Any], missing: Array) -> list[Any]:
    """`items`, changed in place to hold None where `missing` is true."""
    for row in np.flatnonzero(missing).tolist():
        items[row] = None
    return items
