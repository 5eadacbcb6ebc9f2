"""The stream of any stage that keeps some of its input's elements."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from feedline.formats.columns.blocks import Block, Rows
from feedline.iterators.plans.context import Context
from feedline.iterators.runtime.pacing import MAX_ROWS
from feedline.iterators.runtime.stream import Chunk, Cursor, Output, Stream


class SelectingCursor(NamedTuple):
    position: int = 0
    input: Cursor = None


class Selecting(Stream):
    """`choose` gives a chunk's elements and the rows to keep."""

    def __init__(
        self,
        context: Context,
        cursor: Cursor,
        open_input: Callable[[Cursor], Stream],
        choose: Callable[[Chunk], tuple[Block, Rows]],
    ) -> None:
        saved = SelectingCursor(*cursor or ())
        super().__init__(context.scope, saved.position)
        self._upstream, self._choose = self._own_input(open_input(saved.input)), choose
        self._least, self._serial = 1, context.serial

    def _worth_reading(self) -> int:
        if not self._upstream.on_demand:
            return self._least
        return 0 if self._serial else min(self._least, self._upstream.at_hand())

    def _produce(self, limit: int) -> Output | None:
        # Asking for just what is still missing would end each batch in a series of ever smaller reads.
        while chunk := self._upstream.read(max(limit, self._worth_reading())):
            self._least = min(2 * self._least, MAX_ROWS // 8)
            elements, rows = self._choose(chunk)
            if len(rows):
                break
        else:
            return None
        start, ends, mark = self.position, rows + (chunk.start + 1), chunk.mark
        kept = elements if len(rows) == len(elements) else elements.take(rows)
        return kept, lambda position: SelectingCursor(position, mark(int(ends[position - start - 1])))
