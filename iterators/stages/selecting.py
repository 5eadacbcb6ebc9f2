"""The stream of any stage that keeps some of its input's elements."""

from __future__ import annotations

from collections.abc import Callable

from feedline.formats.columns.blocks import Block, Rows
from feedline.iterators.plans.context import Context
from feedline.iterators.runtime.pacing import MAX_ROWS
from feedline.iterators.runtime.stream import Chunk, Cursor, Output, Stream


class Selecting(Stream):
    """`choose` gives a chunk's elements and the rows to keep. The cursor is (position, the input's)."""

    def __init__(
        self,
        context: Context,
        cursor: Cursor,
        open_input: Callable[[Cursor], Stream],
        choose: Callable[[Chunk], tuple[Block, Rows]],
    ) -> None:
        position, upstream_cursor = (0, None) if cursor is None else cursor[:2]
        super().__init__(context.scope, position)
        self._shared, self._choose = context.shared, choose
        self._upstream = self._own(open_input(upstream_cursor))
        self._least = 1

    def _produce(self, limit: int) -> Output | None:
        # Asking for just what is still missing would end each batch in a series of ever smaller reads.
        while chunk := self._upstream.read(limit if self._shared.on_demand else max(limit, self._least)):
            self._least = min(2 * self._least, MAX_ROWS // 8)
            elements, rows = self._choose(chunk)
            if len(rows):
                break
        else:
            return None
        start, ends, mark = self.position, rows + (chunk.start + 1), chunk.mark
        kept = elements if len(rows) == len(elements) else elements.take(rows)
        return kept, lambda position: (position, mark(int(ends[position - start - 1])))
