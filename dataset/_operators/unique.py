"""`unique`. Its checkpoints hold the values seen so far."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from feedline.formats.columns.blocks import Block, Rows
from feedline.formats.errors import InvalidArgumentError
from feedline.iterators.checkpoints.json_values import decode_value, encode_value, identity_of
from feedline.iterators.plans.context import Context
from feedline.iterators.plans.kinds import SavesValues
from feedline.iterators.plans.nodes import node
from feedline.iterators.runtime.stream import Chunk, Cursor, Output, Stream
from feedline.iterators.stages.calls import paired_calls, unpair
from feedline.iterators.stages.selecting import Selecting, SelectingCursor


@node
class Unique(SavesValues):
    name = "unique"

    def open(self, context: Context, cursor: Cursor) -> Stream:
        return _FirstOfEach(context, self, cursor)


class UniqueCursor(NamedTuple):
    position: int = 0
    input: Cursor = None
    delivered: Any = ("list",)


class _FirstOfEach(Selecting):
    def __init__(self, context: Context, stage: Unique, cursor: Cursor) -> None:
        # Marks read the list while this stream appends to it. Its first n items are the first n elements.
        saved = UniqueCursor(*cursor or ())
        in_order: list[Any] = decode_value(saved.delivered)
        seen = set(in_order)

        def choose(chunk: Chunk) -> tuple[Block, Rows]:
            (elements, identities), rows = unpair(chunk.block), []
            for row, identity in enumerate(identities.elements()):
                if identity not in seen:
                    seen.add(identity)
                    in_order.append(identity)
                    rows.append(row)
            return elements, np.array(rows, np.int64)

        identified = partial(paired_calls, context, stage, function=_hashable_identity)
        super().__init__(context, SelectingCursor(saved.position, saved.input), identified, choose)
        self._in_order = in_order

    def _produce(self, limit: int) -> Output | None:
        output = super()._produce(limit)
        if output is None:
            return None
        (block, mark), in_order = output, self._in_order
        return block, lambda at: UniqueCursor(at, mark(at).input, encode_value(in_order[:at], "An element of unique"))


def _hashable_identity(*parts: Any) -> Any:
    identity = identity_of(parts[0] if len(parts) == 1 else parts)
    try:
        hash(identity)
    except TypeError as error:
        raise InvalidArgumentError(f"unique needs elements that can be compared and hashed ({error})") from None
    return identity
