"""A branch whose `with_epoch` differs from that of the pipeline around it."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

from feedline.iterators.plans.context import Context
from feedline.iterators.plans.nodes import Gather, Operator, node
from feedline.iterators.runtime.stream import Cursor, Labels, Relay, Stream


@node
class EpochShift(Operator):
    shift: int

    @property
    def name(self) -> str:
        return "with_epoch"

    def settings(self) -> dict[str, Any]:
        return {"shift": self.shift}

    def cardinality(self) -> int:
        return self.input.cardinality()

    def open(self, context: Context, cursor: Cursor) -> Stream:
        return Relay(context.scope, context._replace(epoch=context.epoch + self.shift).open(self.input, cursor))

    def indexable(self) -> bool:
        return self.input.indexable()

    def labels(self) -> Labels:
        return self.input.labels()

    def gatherer(self, context: Context, resources: ExitStack) -> Gather:
        return context._replace(epoch=context.epoch + self.shift).gatherer(self.input, resources)
