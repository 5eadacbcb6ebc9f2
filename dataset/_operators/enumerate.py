"""`enumerate`."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import numpy as np

from feedline.formats.arguments import integer
from feedline.formats.columns.blocks import ArrayBlock, Block, Rows, StructBlock
from feedline.iterators.plans.context import Context
from feedline.iterators.plans.nodes import Gather, Node, Operator, node
from feedline.iterators.plans.specs import TensorSpec
from feedline.iterators.runtime.stream import Cursor, Labels, Output, Relay, Stream
from feedline.iterators.stages.calls import PAIR


@node
class Enumerate(Operator):
    start: int

    @property
    def name(self) -> str:
        return "enumerate"

    def settings(self) -> dict[str, Any]:
        return {"start": self.start}

    def spec(self) -> Any:
        return (TensorSpec((), np.int64), self.input.spec())

    def cardinality(self) -> int:
        return self.input.cardinality()

    def open(self, context: Context, cursor: Cursor) -> Stream:
        return _Enumerating(context, self, cursor)

    def indexable(self) -> bool:
        return self.input.indexable()

    def labels(self) -> Labels:
        return self.input.labels()

    def gatherer(self, context: Context, resources: ExitStack) -> Gather:
        gather = context.gatherer(self.input, resources)
        return lambda positions: self.numbered(positions, gather(positions))

    def numbered(self, positions: Rows, block: Block) -> Block:
        return StructBlock(PAIR, [ArrayBlock(positions + self.start), block])


class _Enumerating(Relay):
    def __init__(self, context: Context, stage: Enumerate, cursor: Cursor) -> None:
        super().__init__(context.scope, context.open(stage.input, cursor))
        self._stage = stage

    def _produce(self, limit: int) -> Output | None:
        chunk = self._upstream.read(limit)
        return chunk and (self._stage.numbered(np.arange(chunk.start, chunk.stop), chunk.block), chunk.mark)


def make_enumerate(source: Node, start: Any) -> Node:
    return Enumerate(source, integer("start", start))
