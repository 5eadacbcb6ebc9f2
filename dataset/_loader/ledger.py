"""What workers send beside batches, or in their place, and how it goes into a loader's cursor."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from feedline._loader.fetch import BadBatch
from feedline._loader.own_state import Noted, Notes, noted_cursor
from feedline.formats.columns.blocks import ListBlock
from feedline.iterators.runtime.stream import Cursor, Mark, Output

_UNUSUAL = frozenset((Noted, BadBatch))


class Ledger:
    """Keeps the latest note of each copy of the dataset. Batch n comes from copy n mod `copies`.

    The cursor after a bad batch is that of the last good one, so that a program which saves and stops tries it again.
    """

    def __init__(self, copies: int, notes: Notes) -> None:
        self._copies, self.notes = copies, notes
        self._last_good: Callable[[], Cursor] = lambda: None

    def go_to(self, cursor: Cursor, notes: Notes) -> None:
        self._last_good, self.notes = lambda: cursor, notes or self.notes

    def record(self, items: list[Any], start: int, mark: Mark) -> Output:
        if not self.notes and _UNUSUAL.isdisjoint(map(type, items)):
            self._last_good = partial(mark, start + len(items))
            return ListBlock(items), mark
        batches, cursors = [], []
        for position, item in enumerate(items, start):
            if type(item) is Noted:
                notes = list(self.notes or [None] * self._copies)
                item, notes[position % self._copies] = item.batch, item.note
                self.notes = tuple(notes)
            if type(item) is not BadBatch:
                self._last_good = partial(_cursor, mark, position + 1, self.notes)
            batches.append(item)
            cursors.append(self._last_good)
        return ListBlock(batches), lambda position: cursors[position - start - 1]()


def _cursor(mark: Mark, position: int, notes: Notes) -> Cursor:
    return noted_cursor(mark(position), notes)
