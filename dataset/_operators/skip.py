"""`skip`."""

from __future__ import annotations

from typing import Any

from feedline._operators.order_checks import warn_if_skip_leaks
from feedline._operators.take import Take
from feedline.formats.arguments import integer
from feedline.iterators.plans.context import Context
from feedline.iterators.plans.kinds import Selector
from feedline.iterators.plans.nodes import Node, RandomAccess, node
from feedline.iterators.probing import spec_past_failures
from feedline.iterators.runtime.stream import Cursor, Output, Stream
from feedline.iterators.stages.indexed import Gathered
from feedline.iterators.stages.members import selecting_first


@node
class Skip(Selector):
    count: int

    name = "skip"

    def settings(self) -> dict[str, Any]:
        return {"count": self.count}

    def spec(self) -> Any:
        return spec_past_failures(self)

    def cardinality(self) -> int:
        available = self.input.cardinality()
        return available if available < 0 else max(0, available - self.count)

    def open(self, context: Context, cursor: Cursor) -> Stream:
        if context.can_index(self.input):
            return Gathered(context, self, cursor)
        return selecting_first(
            context, self, lambda inner: _Skipping(inner, inner.open(self.input, cursor), self.count)
        )

    def random_access(self) -> RandomAccess | None:
        gatherer = self.gathering(lambda positions: positions + self.count)
        return (access := self.input.random_access()) and RandomAccess(gatherer, access.labels.skipping(self.count))


class _Skipping(Stream):
    """The cursor is the input's."""

    def __init__(self, context: Context, upstream: Stream, count: int) -> None:
        super().__init__(context.scope, max(0, upstream.position - count))
        self.labels = upstream.labels.skipping(count)
        self._upstream, self._count = self._own_input(upstream), count

    def _produce(self, limit: int) -> Output | None:
        upstream, count = self._upstream, self._count
        if upstream.position < count:
            upstream.discard(count - upstream.position)
        chunk = upstream.read(limit)
        if chunk is None:
            return None
        mark = chunk.mark
        return chunk.block, lambda position: mark(position + count)


def make_skip(source: Node, count: Any) -> Node:
    """A count of -1 skips everything, as in tf.data."""
    count = integer("count", count, -1)
    if count > 0:
        warn_if_skip_leaks(source)
    return Take(source, 0) if count < 0 else Skip(source, count)
