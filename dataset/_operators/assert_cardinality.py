"""`assert_cardinality`."""

from __future__ import annotations

from typing import Any

from feedline.formats.arguments import integer
from feedline.formats.errors import FailedPreconditionError
from feedline.iterators.plans.context import Context
from feedline.iterators.plans.nodes import INFINITE, UNKNOWN, Node, Operator, RandomAccess, node
from feedline.iterators.runtime.stream import ENDLESS, Cursor, Output, Relay, Stream


@node
class AssertCardinality(Operator):
    count: int

    name = "assert_cardinality"

    def details(self) -> dict[str, Any]:
        return {"count": self.count}

    def cardinality(self) -> int:
        if (known := self.input.cardinality()) not in (UNKNOWN, self.count):
            raise self.mismatch("is endless" if known == INFINITE else f"has {known} elements")
        return self.count

    def endless(self) -> bool:
        return self.count == INFINITE

    def open(self, context: Context, cursor: Cursor) -> Stream:
        return _Counting(context, self, cursor)

    def random_access(self) -> RandomAccess | None:
        return (access := self.input.random_access()) and RandomAccess(self.gathering(), access.labels)

    def mismatch(self, found: str) -> Exception:
        expected = "fl.INFINITE" if self.count == INFINITE else self.count
        return FailedPreconditionError(
            f"The dataset before assert_cardinality({expected}) {found}. Correct the count, or check the data."
        )


class _Counting(Relay):
    def __init__(self, context: Context, stage: AssertCardinality, cursor: Cursor) -> None:
        super().__init__(context.scope, context.open(stage.input, cursor))
        self._stage, self._count = stage, ENDLESS if stage.count == INFINITE else stage.count

    def _produce(self, limit: int) -> Output | None:
        due = self._count - self.position
        output = super()._produce(max(1, min(limit, due)))
        if output is None and due:
            raise self._stage.mismatch(f"ended after {self.position} elements")
        if output is not None and due <= 0:
            raise self._stage.mismatch("has more elements")
        return output


def make_assert_cardinality(source: Node, n: Any) -> Node:
    return AssertCardinality(source, integer("n", n, INFINITE))
