"""`filter`, and the stream of any stage that keeps some of its input's elements."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline.formats.blocks import Block, Rows
from feedline.iterators.calls import Calls, unpair
from feedline.iterators.context import Context
from feedline.iterators.pacing import MAX_ROWS
from feedline.iterators.plan import Operator, function_name, node
from feedline.iterators.stream import Chunk, Cursor, Output, Stream
from feedline.iterators.transforms import EachElement


@dataclass(eq=False)
class Truth:
    """A predicate whose result is a plain bool."""

    predicate: Callable[..., Any]

    def __call__(self, *arguments: Any) -> bool:
        return bool(self.predicate(*arguments))


@node
class Filter(Operator):
    predicate: Callable[..., Any]

    @property
    def name(self) -> str:
        return "filter"

    def details(self) -> dict[str, Any]:
        return {"function": function_name(self.predicate)}

    def open(self, context: Context, cursor: Cursor) -> Stream:
        return keep_where(context, self, cursor, Truth(self.predicate))


def keep_where(context: Context, stage: Operator, cursor: Cursor, test: Callable[..., bool]) -> Stream:
    def choose(chunk: Chunk) -> tuple[Block, Rows]:
        elements, verdicts = unpair(chunk.block)
        return elements, np.flatnonzero(verdicts.elements())

    return Selecting(
        context, cursor, lambda at: Calls(context, stage, at, lambda _: EachElement(test), paired=True), choose
    )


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
