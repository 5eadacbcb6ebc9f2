"""`unique`. Its checkpoints hold the values seen so far."""

from __future__ import annotations

from typing import Any

import numpy as np

from feedline.formats.columns.blocks import Block, Rows
from feedline.formats.errors import InvalidArgumentError
from feedline.iterators.checkpoints.json_values import decode_value, encode_value, identity_of
from feedline.iterators.plans.context import Context
from feedline.iterators.plans.nodes import Operator, node
from feedline.iterators.runtime.stream import Chunk, Cursor, Output, Stream
from feedline.iterators.runtime.transforms import EachElement
from feedline.iterators.stages.calls import Calls, unpair
from feedline.iterators.stages.selecting import Selecting


@node
class Unique(Operator):
    saves_values = True

    @property
    def name(self) -> str:
        return "unique"

    def open(self, context: Context, cursor: Cursor) -> Stream:
        return _FirstOfEach(context, self, cursor)


class _FirstOfEach(Selecting):
    """The cursor is (position, the input's, the values delivered)."""

    def __init__(self, context: Context, stage: Unique, cursor: Cursor) -> None:
        # Marks read the list while this stream appends to it. Its first n items are the first n elements.
        in_order: list[Any] = [] if cursor is None else decode_value(cursor[2])
        seen = set(in_order)

        def choose(chunk: Chunk) -> tuple[Block, Rows]:
            (elements, identities), rows = unpair(chunk.block), []
            for row, identity in enumerate(identities.elements()):
                if identity not in seen:
                    seen.add(identity)
                    in_order.append(identity)
                    rows.append(row)
            return elements, np.array(rows, np.int64)

        identify = EachElement(_hashable_identity)
        super().__init__(context, cursor, lambda at: Calls(context, stage, at, lambda _: identify, paired=True), choose)
        self._in_order = in_order

    def _produce(self, limit: int) -> Output | None:
        output = super()._produce(limit)
        if output is None:
            return None
        (block, mark), in_order = output, self._in_order
        return block, lambda position: (*mark(position), encode_value(in_order[:position], "An element of unique"))


def _hashable_identity(*parts: Any) -> Any:
    identity = identity_of(parts[0] if len(parts) == 1 else parts)
    try:
        hash(identity)
    except TypeError as error:
        raise InvalidArgumentError(f"unique needs elements that can be compared and hashed ({error})") from None
    return identity
