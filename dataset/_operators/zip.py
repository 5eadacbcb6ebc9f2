"""`zip`."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import numpy as np

from feedline.formats.columns.blocks import Block, Rows, StructBlock, tree_block
from feedline.formats.columns.trees import describe_path, leaves, with_leaves
from feedline.iterators.plans.context import Context
from feedline.iterators.plans.nodes import INFINITE, UNKNOWN, Combiner, Gather, node
from feedline.iterators.runtime.buffering import Buffered
from feedline.iterators.runtime.gaps import gap_rows
from feedline.iterators.runtime.stream import Chunk, Cursor, Output, Stream
from feedline.iterators.stages.selecting import Selecting


@node
class Zip(Combiner):
    # A tree with a leaf for each member.
    structure: Any

    @property
    def name(self) -> str:
        return "zip"

    def settings(self) -> dict[str, Any]:
        return {"keys": "".join(describe_path(path).removeprefix("element") for path, _ in leaves(self.structure))}

    def spec(self) -> Any:
        return with_leaves(self.structure, [member.spec() for member in self.members])

    def cardinality(self) -> int:
        counts = [count for member in self.members if (count := member.cardinality()) != INFINITE]
        return 0 if 0 in counts else UNKNOWN if UNKNOWN in counts else min(counts, default=INFINITE)

    def endless(self) -> bool:
        return all(member.endless() for member in self.members)

    def open(self, context: Context, cursor: Cursor) -> Stream:
        if not context.tolerances:
            return _Zipping(context, self, cursor)
        return Selecting(context, cursor, lambda at: _Zipping(context.acting("gap"), self, at), _whole_tuples)

    def indexable(self) -> bool:
        return all(member.indexable() for member in self.members)

    def gatherer(self, context: Context, resources: ExitStack) -> Gather:
        gathers = [context.gatherer(member, resources) for member in self.members]
        return lambda positions: tree_block(with_leaves(self.structure, [gather(positions) for gather in gathers]))


def _whole_tuples(chunk: Chunk) -> tuple[Block, Rows]:
    gaps, blocks = [], [chunk.block]
    while blocks:
        block = blocks.pop()
        blocks += block.children if isinstance(block, StructBlock) else []
        gaps += gap_rows(block)
    return chunk.block, np.delete(np.arange(len(chunk.block)), gaps)


class _Zipping(Stream):
    """The cursor holds each member's."""

    def __init__(self, context: Context, stage: Zip, cursor: Cursor) -> None:
        super().__init__(context.scope, 0)
        self._structure = stage.structure
        pairs = zip(stage.members, cursor or [None] * len(stage.members), strict=True)
        self._readers = [self._own(Buffered(context.open(member, at), at)) for member, at in pairs]
        self.position = self._readers[0].position

    def _produce(self, limit: int) -> Output | None:
        # Each member is asked only for what those before it have, so none is read past the end of another.
        for reader in self._readers:
            limit = min(limit, reader.available or reader.read_more(limit))
            if not limit:
                return None
        blocks, marks = zip(*[reader.take(limit) for reader in self._readers], strict=True)
        return tree_block(with_leaves(self._structure, blocks)), lambda position: [mark(position) for mark in marks]
