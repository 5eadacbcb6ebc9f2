"""`unbatch`."""

from __future__ import annotations

from typing import Any

from feedline._operators.batch import Batch
from feedline.formats.columns.blocks import Block, join_results
from feedline.formats.columns.unbatching import rows_of
from feedline.iterators.plans.context import Context
from feedline.iterators.plans.nodes import INFINITE, UNKNOWN, Operator, node
from feedline.iterators.plans.specs import without_first_axis
from feedline.iterators.runtime.stream import Cursor, Stream
from feedline.iterators.stages.expanding import Expanding, Expansion


@node
class Unbatch(Operator):
    name = "unbatch"

    def spec(self) -> Any:
        return without_first_axis(self.input.spec())

    def cardinality(self) -> int:
        count = self.input.cardinality()
        if isinstance(self.input, Batch) and count > 0:
            return count * self.input.size if self.input.drop_remainder else self.input.input.cardinality()
        return count if count in (0, INFINITE) else UNKNOWN

    def open(self, context: Context, cursor: Cursor) -> Stream:
        return Expanding(context, self, cursor, unbatched)


def unbatched(batches: Block, call: str = "unbatch") -> Expansion:
    blocks = [rows_of(batch, call) for batch in batches.elements()]
    return join_results(blocks), list(map(len, blocks))
