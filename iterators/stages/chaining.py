"""The stream of any stage that reads one stream after another."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from feedline.iterators.plans.context import Context
from feedline.iterators.runtime.stream import Cursor, InBulk, Output, Stream


class ChainingCursor(NamedTuple):
    position: int = 0
    part: int = 0
    input: Cursor = None


class Chaining(Stream):
    """One stream after another. `open_part(number, cursor, last_was_empty)` gives None when there are no more.

    Any read may be the one that reaches the next part, so before part `last_impure` it is `on_demand`.
    """

    def __init__(
        self,
        context: Context,
        cursor: Cursor,
        open_part: Callable[[int, Cursor, bool], Stream | None],
        last_impure: int,
    ) -> None:
        saved = ChainingCursor(*cursor or ())
        super().__init__(context.scope, saved.position)
        self._open_part, self._last_impure = open_part, last_impure
        self._begin(saved.part, saved.input, False)

    def _begin(self, number: int, cursor: Cursor, last_was_empty: bool) -> None:
        part, wary = self._open_part(number, cursor, last_was_empty), number < self._last_impure
        self._number, self._part = number, InBulk(self._scope, part) if part and wary and not part.on_demand else part
        self.on_demand = wary or (part is not None and part.on_demand)

    def close(self) -> None:
        if self._part is not None:
            self._part.close()

    def at_hand(self) -> int:
        return 0 if self._part is None else self._part.at_hand()

    def _produce(self, limit: int) -> Output | None:
        while self._part is not None:
            if chunk := self._part.read(limit):
                break
            self._begin(self._number + 1, None, not self._part.position)
        else:
            return None
        self.on_demand |= self._part.on_demand
        number, shift, mark = self._number, chunk.start - self.position, chunk.mark
        return chunk.block, lambda position: ChainingCursor(position, number, mark(position + shift))
