"""`skip`."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

from feedline._operators.order_checks import warn_if_skip_leaks
from feedline._operators.take import Take
from feedline.formats.arguments import integer
from feedline.iterators.plans.context import Context
from feedline.iterators.plans.nodes import Gather, Node, Operator, node
from feedline.iterators.run import spec_past_failures
from feedline.iterators.runtime.stream import Cursor, Labels, Output, Stream
from feedline.iterators.stages.indexed import Gathered


@node
class Skip(Operator):
    count: int

    selects = True

    @property
    def name(self) -> str:
        return "skip"

    def settings(self) -> dict[str, Any]:
        return {"count": self.count}

    def spec(self) -> Any:
        return spec_past_failures(self)

    def cardinality(self) -> int:
        available = self.input.cardinality()
        return available if available < 0 else max(0, available - self.count)

    def open(self, context: Context, cursor: Cursor) -> Stream:
        if context.can_index(self.input):
            return Gathered(context, self, cursor, self.gatherer)
        return _Skipping(context, context.open(self.input, cursor), self.count)

    def indexable(self) -> bool:
        return self.input.indexable()

    def labels(self) -> Labels:
        return self.input.labels().skipping(self.count)

    def gatherer(self, context: Context, resources: ExitStack) -> Gather:
        gather = context.gatherer(self.input, resources)
        return lambda positions: gather(positions + self.count)


class _Skipping(Stream):
    """The cursor is the input's."""

    def __init__(self, context: Context, upstream: Stream, count: int) -> None:
        super().__init__(context.scope, max(0, upstream.position - count))
        self.labels = upstream.labels.skipping(count)
        self._upstream, self._count = self._own(upstream), count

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
