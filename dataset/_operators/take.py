"""`take` and `take_while`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from feedline._operators.filter import Truth
from feedline._operators.order_checks import warn_of_only_none
from feedline.formats.arguments import integer
from feedline.iterators.plans.context import Context
from feedline.iterators.plans.kinds import Limit
from feedline.iterators.plans.nodes import INFINITE, Node, Operator, RandomAccess, node
from feedline.iterators.plans.prose import function_name
from feedline.iterators.runtime.stream import ENDLESS, Cursor, Mark, Output, Relay, Stream
from feedline.iterators.stages.calls import paired_calls, unpair


@node
class Take(Limit):
    count: int

    name = "take"

    def settings(self) -> dict[str, Any]:
        return {"count": self.count}

    def check_length(self) -> None:
        # Taking fewer is how to leave out a partial last record.
        if self.cardinality() == self.input.cardinality():
            super().check_length()

    def cardinality(self) -> int:
        available = self.input.cardinality() if self.count else 0
        return available if self.count < 0 else self.count if available == INFINITE else min(self.count, available)

    def endless(self) -> bool:
        return self.count < 0 and self.input.endless()

    def open(self, context: Context, cursor: Cursor) -> Stream:
        return _Taking(context, context.open(self.input, cursor), ENDLESS if self.count < 0 else self.count)

    def random_access(self) -> RandomAccess | None:
        return (access := self.input.random_access()) and RandomAccess(self.gathering(), access.labels)


class _Taking(Relay):
    def __init__(self, context: Context, upstream: Stream, count: int) -> None:
        super().__init__(context.scope, upstream)
        self._count = count

    def discard(self, count: int) -> Mark | None:
        mark = self._upstream.discard(min(count, self._count - self.position))
        self.position = self._upstream.position
        return mark

    def _produce(self, limit: int) -> Output | None:
        return super()._produce(min(limit, self._count - self.position)) if self.position < self._count else None


@node
class TakeWhile(Operator):
    predicate: Callable[..., Any]

    name = "take_while"

    def details(self) -> dict[str, Any]:
        return {"function": function_name(self.predicate)}

    def open(self, context: Context, cursor: Cursor) -> Stream:
        return _TakingWhile(context, self, cursor)


class _TakingWhile(Relay):
    def __init__(self, context: Context, stage: TakeWhile, cursor: Cursor) -> None:
        super().__init__(context.scope, paired_calls(context, stage, cursor, Truth(stage.predicate)))
        self._stage, self._refused = stage, False

    def _produce(self, limit: int) -> Output | None:
        if self._refused or (chunk := self._upstream.read(limit)) is None:
            return None
        elements, verdicts = unpair(chunk.block)
        if not chunk.start and verdicts.elements()[0] is None:
            warn_of_only_none(self._stage)
        count = [*map(bool, verdicts.elements()), False].index(False)
        self._refused = count < len(elements)
        return (elements.slice(0, count), chunk.mark) if count else None


def make_take(source: Node, count: Any) -> Node:
    return Take(source, integer("count", count, -1))
