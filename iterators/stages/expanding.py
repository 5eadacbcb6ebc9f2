"""The stream of any stage that turns each element into a run of rows."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from feedline.formats.columns.blocks import Block, join_results
from feedline.formats.columns.failures import until_failure
from feedline.formats.errors import CheckpointError
from feedline.iterators.plans.context import Context
from feedline.iterators.plans.nodes import Operator
from feedline.iterators.runtime.buffering import Buffered
from feedline.iterators.runtime.pacing import Pacer
from feedline.iterators.runtime.stream import Cursor, Output, Stream

# The rows of all the elements of a block, and how many each element gave.
Expansion = tuple[Block, Any]


class ExpandingCursor(NamedTuple):
    position: int = 0
    # Before the element in progress, and how many of its rows were delivered.
    input: Cursor = None
    delivered: int = 0


class Expanding(Stream):
    """Gives the rows that `expand` makes of its input's blocks."""

    def __init__(self, context: Context, stage: Operator, cursor: Cursor, expand: Callable[[Block], Expansion]) -> None:
        position, upstream_cursor, delivered = ExpandingCursor(*cursor or ())
        super().__init__(context.scope, position - delivered)
        self._call, self._expand = stage.name, expand
        self._reader = self._own_input(Buffered(context.open(stage.input, upstream_cursor), upstream_cursor))
        self._pacer, self._rows_each = Pacer(), 1.0
        self._restored = False
        if delivered:
            first = self._reader.position
            self.replay(1)
            self.replay(delivered - 1)
            if self._reader.position != first + 1:
                raise CheckpointError(
                    f"Element {first} before {self._call} is shorter than when the checkpoint was saved. "
                    "The data has changed, or a function does not give the same results on each run."
                )
        self._restored = True

    def _elements_for(self, rows: int) -> int:
        return 1 if self._reader.on_demand else self._reader.worth_reading(math.ceil(rows / self._rows_each))

    def _produce(self, limit: int) -> Output | None:
        reader = self._reader
        while count := reader.fill(self._pacer.start(self._elements_for(limit))):
            # After a slow input, readers ask for a few rows at a time, and expanding so few costs the most.
            if self._restored and (surplus := reader.stream.surplus):
                count += reader.read_more(surplus)
            start, first = self.position, reader.position
            elements, upstream_mark = reader.take(count)
            (rows, lengths), error = expand_until_failure(self._call, self._expand, elements, first)
            if error is not None:
                self._fail_next(error)
            self._pacer.finish(elements)
            self._rows_each = max(len(rows) / count, 0.01)
            if len(rows):
                break
            if self._failure is not None:
                raise self._failure[0]
        else:
            return None
        ends = np.cumsum(lengths)

        def mark(position: int) -> Cursor:
            element = int(np.searchsorted(ends, position - start))
            delivered = position - start - int(ends[element] - lengths[element])
            if delivered == lengths[element]:
                element, delivered = element + 1, 0
            return ExpandingCursor(position, upstream_mark(first + element), delivered)

        return rows, mark


def expand_until_failure(
    call: str, expand: Callable[[Block], Expansion], elements: Block, first: int
) -> tuple[Expansion, Exception | None]:
    """The rows of the elements before the first that fails, and its error. `first` is the position of `elements`."""
    pieces, error = until_failure(lambda start, stop: expand(elements.slice(start, stop)), 0, len(elements))
    lengths = np.concatenate([np.arange(0), *[counts for _, counts in pieces]])
    if error is not None:
        origin = f" ({place})" if (place := elements.origin(len(lengths))) else ""
        error.add_note(f"while running {call}() on element {first + len(lengths)}{origin}")
    return (join_results(rows for rows, _ in pieces), lengths), error
