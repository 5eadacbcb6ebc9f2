"""The stream of any stage that turns each element into a run of rows."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from feedline.formats.columns.blocks import Block
from feedline.formats.errors import CheckpointError
from feedline.iterators.plans.context import Context
from feedline.iterators.plans.nodes import Operator
from feedline.iterators.runtime.buffering import Buffered
from feedline.iterators.runtime.pacing import Pacer
from feedline.iterators.runtime.stream import Cursor, Output, Stream
from feedline.iterators.runtime.transforms import join_results

# The rows of all the elements of a block, and how many each element gave.
Expansion = tuple[Block, Any]


class Expanding(Stream):
    """The cursor is (position, the input's before the element in progress, that element's rows delivered)."""

    def __init__(self, context: Context, stage: Operator, cursor: Cursor, expand: Callable[[Block], Expansion]) -> None:
        position, upstream_cursor, delivered = (0, None, 0) if cursor is None else cursor
        super().__init__(context.scope, position - delivered)
        self._shared, self._call, self._expand = context.shared, stage.name, expand
        self._reader = self._own(Buffered(context.open(stage.input, upstream_cursor), upstream_cursor))
        self._pacer, self._rows_each = Pacer(), 1.0
        if delivered:
            first = self._reader.position
            self.replay(1)
            self.replay(delivered - 1)
            if self._reader.position != first + 1:
                raise CheckpointError(
                    f"Element {first} before {self._call} is shorter than when the checkpoint was saved. "
                    "The data has changed, or a function does not give the same results on each run."
                )

    def _produce(self, limit: int) -> Output | None:
        reader = self._reader
        while count := reader.fill(
            self._pacer.start(1 if self._shared.on_demand else math.ceil(limit / self._rows_each))
        ):
            start, first = self.position, reader.position
            elements, upstream_mark = reader.take(count)
            rows, lengths = self._expanded(elements, first)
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
            return (position, upstream_mark(first + element), position - start - int(ends[element] - lengths[element]))

        return rows, mark

    def _expanded(self, elements: Block, first: int) -> Expansion:
        try:
            return self._expand(elements)
        except Exception:
            blocks = []
        for number in range(len(elements)):
            try:
                blocks.append(self._expand(elements.slice(number, number + 1))[0])
            except Exception as error:
                error.add_note(f"while running {self._call}() on element {first + number}")
                self._fail_next(error)
                break
        return join_results(blocks), list(map(len, blocks))
