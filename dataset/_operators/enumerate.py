"""`enumerate`."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import numpy as np

from feedline.formats.arguments import integer
from feedline.formats.columns.blocks import ArrayBlock, Block, Rows, tree_block
from feedline.formats.columns.failures import side_by_side
from feedline.iterators.plans.context import Context
from feedline.iterators.plans.kinds import OneToOne
from feedline.iterators.plans.nodes import Gather, Node, RandomAccess, node
from feedline.iterators.plans.specs import TensorSpec
from feedline.iterators.runtime.stream import Cursor, Output, Relay, Stream


@node
class Enumerate(OneToOne):
    start: int

    name = "enumerate"

    def settings(self) -> dict[str, Any]:
        return {"start": self.start}

    def spec(self) -> Any:
        return (TensorSpec((), np.int64), self.input.spec())

    def open(self, context: Context, cursor: Cursor) -> Stream:
        return _Enumerating(context, self, cursor)

    def random_access(self) -> RandomAccess | None:
        return (access := self.input.random_access()) and RandomAccess(self._gatherer, access.labels)

    def _gatherer(self, context: Context, resources: ExitStack) -> Gather:
        gather = context.gatherer(self.input, resources)
        return lambda positions: self.numbered(positions, gather(positions))

    def numbered(self, positions: Rows, block: Block) -> Block:
        return side_by_side([ArrayBlock(positions + self.start), block], lambda pair: tree_block(tuple(pair)))


class _Enumerating(Relay):
    def __init__(self, context: Context, stage: Enumerate, cursor: Cursor) -> None:
        super().__init__(context.scope, context.open(stage.input, cursor))
        self._stage = stage

    def _produce(self, limit: int) -> Output | None:
        chunk = self._upstream.read(limit)
        return chunk and (self._stage.numbered(np.arange(chunk.start, chunk.stop), chunk.block), chunk.mark)


def make_enumerate(source: Node, start: Any) -> Node:
    return Enumerate(source, integer("start", start))
