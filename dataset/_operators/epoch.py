"""A branch whose `with_epoch` differs from that of the pipeline around it."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

from feedline.iterators.plans.context import Context
from feedline.iterators.plans.kinds import OneToOne
from feedline.iterators.plans.nodes import Gather, RandomAccess, node
from feedline.iterators.runtime.stream import Cursor, Relay, Stream


@node
class EpochShift(OneToOne):
    shift: int

    name = "with_epoch"

    def settings(self) -> dict[str, Any]:
        return {"shift": self.shift}

    def open(self, context: Context, cursor: Cursor) -> Stream:
        return Relay(context.scope, context._replace(epoch=context.epoch + self.shift).open(self.input, cursor))

    def random_access(self) -> RandomAccess | None:
        return (access := self.input.random_access()) and RandomAccess(self._gatherer, access.labels)

    def _gatherer(self, context: Context, resources: ExitStack) -> Gather:
        return context._replace(epoch=context.epoch + self.shift).gatherer(self.input, resources)
