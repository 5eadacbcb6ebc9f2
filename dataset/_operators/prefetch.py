"""`prefetch`."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

from feedline.iterators.plans.context import Context
from feedline.iterators.plans.nodes import AUTOTUNE, Elementwise, Gather, Node, node
from feedline.iterators.plans.parallelism import count_or_autotune
from feedline.iterators.runtime.cancellation import Scope
from feedline.iterators.runtime.stream import Cursor, Relay, Stream
from feedline.iterators.workers.read_ahead import ReadAhead


@node
class Prefetch(Elementwise):
    buffer_size: int

    transparent = True

    @property
    def name(self) -> str:
        return "prefetch"

    def details(self) -> dict[str, Any]:
        return {"buffer_size": "AUTOTUNE" if self.buffer_size == AUTOTUNE else self.buffer_size}

    def open(self, context: Context, cursor: Cursor) -> Stream:
        if context.shared.serial or not self.buffer_size:
            return Relay(context.scope, context.open(self.input, cursor))
        scope = Scope(context.scope)
        upstream = context._replace(scope=scope, ahead=True).open(self.input, cursor)
        return ReadAhead(context, scope, upstream, self.buffer_size)

    def gatherer(self, context: Context, resources: ExitStack) -> Gather:
        return context.gatherer(self.input, resources)


def make_prefetch(source: Node, buffer_size: Any) -> Node:
    return Prefetch(source, AUTOTUNE if buffer_size is None else count_or_autotune("buffer_size", buffer_size))
