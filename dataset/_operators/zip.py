"""`zip`."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from feedline.formats.columns.blocks import Block, Rows, tree_block
from feedline.formats.columns.failures import failures_of, good_rows, side_by_side
from feedline.formats.columns.trees import describe_path, leaves, with_leaves
from feedline.iterators.plans.context import Context
from feedline.iterators.plans.nodes import INFINITE, UNKNOWN, Combiner, Gather, RandomAccess, node
from feedline.iterators.runtime.stream import Chunk, Cursor, Output, Stream
from feedline.iterators.stages.selecting import Selecting


@node
class Zip(Combiner):
    # A tree with a leaf for each member.
    structure: Any

    name = "zip"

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
        return Selecting(context, cursor, lambda at: _Zipping(context.acting("keep"), self, at), _whole_tuples)

    def random_access(self) -> RandomAccess | None:
        return RandomAccess(self._gatherer) if all(member.random_access() for member in self.members) else None

    def _gatherer(self, context: Context, resources: ExitStack) -> Gather:
        gathers = [context.gatherer(member, resources) for member in self.members]
        return lambda positions: self.zipped([gather(positions) for gather in gathers])

    def zipped(self, blocks: Sequence[Block]) -> Block:
        return side_by_side(blocks, lambda good: tree_block(with_leaves(self.structure, good)))


def _whole_tuples(chunk: Chunk) -> tuple[Block, Rows]:
    return chunk.block, good_rows(failures_of(chunk.block))


class _Zipping(Stream):
    """The cursor holds each member's."""

    def __init__(self, context: Context, stage: Zip, cursor: Cursor) -> None:
        super().__init__(context.scope, 0)
        members = context.open_together(stage.members, cursor or [None] * len(stage.members))
        self._stage, self._readers = stage, list(map(self._own_input, members))
        self.position = self._readers[0].position

    def _produce(self, limit: int) -> Output | None:
        # Each member is asked only for what those before it have, so none is read past the end of another.
        for reader in self._readers:
            limit = min(limit, reader.available or reader.read_more(limit))
            if not limit:
                return None
        blocks, marks = zip(*[reader.take(limit) for reader in self._readers], strict=True)
        return self._stage.zipped(blocks), lambda position: [mark(position) for mark in marks]
