"""`prefetch`."""

from __future__ import annotations

from typing import Any

from feedline.iterators.plans.context import Context
from feedline.iterators.plans.kinds import Transparent
from feedline.iterators.plans.nodes import AUTOTUNE, Node, node
from feedline.iterators.plans.parallelism import count_or_autotune
from feedline.iterators.runtime.cancellation import Scope
from feedline.iterators.runtime.stream import Cursor, Stream
from feedline.iterators.workers.read_ahead import ReadAhead


@node
class Prefetch(Transparent):
    buffer_size: int

    name = "prefetch"

    def details(self) -> dict[str, Any]:
        return {"buffer_size": "AUTOTUNE" if self.buffer_size == AUTOTUNE else self.buffer_size}

    def open(self, context: Context, cursor: Cursor) -> Stream:
        if context.serial or not self.buffer_size:
            return super().open(context, cursor)
        scope = Scope(context.scope)
        upstream = context._replace(scope=scope, ahead=True).open(self.input, cursor)
        return ReadAhead(context, scope, upstream, self.buffer_size)


def make_prefetch(source: Node, buffer_size: Any) -> Node:
    return Prefetch(source, AUTOTUNE if buffer_size is None else count_or_autotune("buffer_size", buffer_size))
