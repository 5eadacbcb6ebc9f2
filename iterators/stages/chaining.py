"""The stream of any stage that reads one stream after another."""

from __future__ import annotations

from collections.abc import Callable

from feedline.iterators.plans.context import Context
from feedline.iterators.runtime.stream import Cursor, Output, Stream


class Chaining(Stream):
    """One stream after another. The cursor is (position, which stream, that stream's).

    `open_part(number, cursor, last_was_empty)` gives None when there are no more.
    """

    def __init__(
        self, context: Context, cursor: Cursor, open_part: Callable[[int, Cursor, bool], Stream | None]
    ) -> None:
        position, number, part_cursor = (0, 0, None) if cursor is None else cursor
        self._number: int = number
        super().__init__(context.scope, position)
        self._open_part = open_part
        self._part = open_part(self._number, part_cursor, False)

    def close(self) -> None:
        if self._part is not None:
            self._part.close()

    def _produce(self, limit: int) -> Output | None:
        while self._part is not None:
            if chunk := self._part.read(limit):
                break
            self._number += 1
            self._part = self._open_part(self._number, None, not self._part.position)
        else:
            return None
        number, shift, mark = self._number, chunk.start - self.position, chunk.mark
        return chunk.block, lambda position: (position, number, mark(position + shift))
