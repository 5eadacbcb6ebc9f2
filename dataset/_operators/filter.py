"""`filter`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline.formats.columns.blocks import Block, Rows
from feedline.iterators.plans.context import Context
from feedline.iterators.plans.nodes import Operator, node
from feedline.iterators.plans.prose import function_name
from feedline.iterators.runtime.stream import Chunk, Cursor, Stream
from feedline.iterators.stages.calls import paired_calls, unpair
from feedline.iterators.stages.selecting import Selecting


@dataclass(eq=False)
class Truth:
    """A predicate whose result is a plain bool."""

    predicate: Callable[..., Any]

    def __call__(self, *arguments: Any) -> bool:
        return bool(self.predicate(*arguments))


@node
class Filter(Operator):
    predicate: Callable[..., Any]

    name = "filter"

    def details(self) -> dict[str, Any]:
        return {"function": function_name(self.predicate)}

    def open(self, context: Context, cursor: Cursor) -> Stream:
        return keep_where(context, self, cursor, Truth(self.predicate))


def keep_where(context: Context, stage: Operator, cursor: Cursor, test: Callable[..., bool]) -> Stream:
    def choose(chunk: Chunk) -> tuple[Block, Rows]:
        elements, verdicts = unpair(chunk.block)
        return elements, np.flatnonzero(verdicts.elements())

    return Selecting(context, cursor, lambda at: paired_calls(context, stage, at, test), choose)
