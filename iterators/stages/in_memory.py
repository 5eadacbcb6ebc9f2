"""The node for elements that are all in memory, on which arrays, lists of files and windows are built."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import numpy as np

from feedline.formats.columns.blocks import Block, Selection
from feedline.iterators.plans.context import Context
from feedline.iterators.plans.nodes import Gather, Node, node
from feedline.iterators.plans.specs import spec_of
from feedline.iterators.runtime.stream import Cursor, Stream
from feedline.iterators.stages.indexed import Counted


@node
class InMemory(Node):
    """Elements that are all at hand, in a block that may be handed out any number of times."""

    block: Block

    @property
    def name(self) -> str:
        return "elements"

    def settings(self) -> dict[str, Any]:
        return {"count": len(self.block)}

    def spec(self) -> Any:
        return spec_of(self.block.slice(0, 1).elements()[0], sizes_hold=False)

    def cardinality(self) -> int:
        return len(self.block)

    def open(self, context: Context, cursor: Cursor) -> Stream:
        return Counted(context, cursor, len(self.block), lambda a, b: Selection(self.block, np.arange(a, b)))

    def indexable(self) -> bool:
        return True

    def gatherer(self, context: Context, resources: ExitStack) -> Gather:
        return lambda positions: Selection(self.block, positions)

    def whole(self) -> Block | None:
        return self.block
