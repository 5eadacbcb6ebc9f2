"""`filter`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline._operators.order_checks import warn_of_only_none
from feedline.formats.columns.blocks import Block, Rows
from feedline.iterators.plans.context import Context
from feedline.iterators.plans.nodes import Operator, node
from feedline.iterators.plans.prose import function_name
from feedline.iterators.runtime.stream import Chunk, Cursor, Output, Relay, Stream
from feedline.iterators.stages.calls import paired_calls, unpair
from feedline.iterators.stages.selecting import Selecting

# An input may be endless, so the warning does not wait for its end beyond this many elements.
_MOST_NONES = 100_000


@dataclass(eq=False)
class Truth:
    """A predicate whose result is a plain bool, or None."""

    predicate: Callable[..., Any]

    def __call__(self, *arguments: Any) -> bool | None:
        verdict = self.predicate(*arguments)
        return None if verdict is None else bool(verdict)


@node
class Filter(Operator):
    predicate: Callable[..., Any]

    name = "filter"

    def details(self) -> dict[str, Any]:
        return {"function": function_name(self.predicate)}

    def open(self, context: Context, cursor: Cursor) -> Stream:
        return keep_where(context, self, cursor, Truth(self.predicate))


def keep_where(context: Context, stage: Operator, cursor: Cursor, test: Callable[..., bool | None]) -> Stream:
    def choose(chunk: Chunk) -> tuple[Block, Rows]:
        elements, verdicts = unpair(chunk.block)
        return elements, np.flatnonzero(verdicts.elements())

    return Selecting(context, cursor, lambda at: _Verdicts(context, stage, at, test), choose)


class _Verdicts(Relay):
    """Each element beside its verdict. It warns if there is none but None."""

    def __init__(self, context: Context, stage: Operator, cursor: Cursor, test: Callable[..., bool | None]) -> None:
        super().__init__(context.scope, paired_calls(context, stage, cursor, test))
        self._stage, self._only_none = stage, not self.position

    def _produce(self, limit: int) -> Output | None:
        chunk = self._upstream.read(limit)
        if self._only_none and chunk is not None:
            self._only_none = set(unpair(chunk.block)[1].elements()) == {None}
        if self._only_none and self.position and (chunk is None or chunk.stop >= _MOST_NONES):
            self._only_none = False
            warn_of_only_none(self._stage)
        return chunk and (chunk.block, chunk.mark)
