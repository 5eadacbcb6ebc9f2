"""Sources whose elements follow from their positions alone: numbers, and what is in memory."""

from __future__ import annotations

from typing import Any

import numpy as np

from feedline.formats.columns.blocks import Block, Rows, Selection
from feedline.iterators.plans.context import Context
from feedline.iterators.plans.kinds import Source
from feedline.iterators.plans.nodes import INFINITE, Node, RandomAccess, node
from feedline.iterators.plans.specs import spec_of
from feedline.iterators.runtime.stream import ENDLESS, Cursor, PositionCursor, Stream
from feedline.iterators.stages.indexed import Counted


class DirectSource(Source):
    """A subclass gives `cardinality` and `rows_at`."""

    def rows_at(self, positions: Rows) -> Block:
        raise NotImplementedError

    def whole(self) -> Block | None:
        """Every element at once, if that costs little."""
        return None

    def open(self, context: Context, cursor: Cursor) -> Stream:
        length = ENDLESS if (count := self.cardinality()) == INFINITE else count
        position = PositionCursor(*cursor or ()).position
        return Counted(context, position, length, lambda start, stop: self.rows_at(np.arange(start, stop)))

    def random_access(self) -> RandomAccess:
        return RandomAccess(lambda context, resources: self.rows_at)


@node
class InMemory(DirectSource):
    """Elements in a block that may be handed out any number of times."""

    block: Block

    name = "elements"

    def settings(self) -> dict[str, Any]:
        return {"count": len(self.block)}

    def spec(self) -> Any:
        return spec_of(self.block.slice(0, 1).elements()[0], sizes_hold=False)

    def cardinality(self) -> int:
        return len(self.block)

    def rows_at(self, positions: Rows) -> Block:
        return Selection(self.block, positions)

    def whole(self) -> Block | None:
        return self.block


def whole_of(plan: Node) -> Block | None:
    """For plans that need no stream. Their cursor is a `PositionCursor`."""
    return plan.whole() if isinstance(plan, DirectSource) else None
