"""A queue of file names, and the share of it that each of several joined readers gets."""

from __future__ import annotations

import math
from contextlib import ExitStack
from typing import Any

from feedline.iterators.plans.context import Context
from feedline.iterators.plans.nodes import Elementwise, Gather, Operator, node, stages
from feedline.iterators.runtime.stream import Cursor, Relay, Stream
from feedline.iterators.stages.indexed import Gathered


@node
class Producer(Elementwise):
    """Marks the paths that a join divides. Readers of one producer hold the very same node."""

    transparent = True

    @property
    def name(self) -> str:
        return "string_input_producer"

    def open(self, context: Context, cursor: Cursor) -> Stream:
        return Relay(context.scope, context.open(self.input, cursor))

    def gatherer(self, context: Context, resources: ExitStack) -> Gather:
        return context.gatherer(self.input, resources)


@node
class Share(Operator):
    """One path from each round of `readers`.

    Unlike `shard`, it needs no seed, since all the readers run in one iterator. And it moves on by one seat whenever
    the deal would repeat: a reader that only ever got the small files would supply them more often than the rest.
    """

    readers: int
    index: int

    @property
    def name(self) -> str:
        return "share"

    def settings(self) -> dict[str, Any]:
        return {"readers": self.readers, "index": self.index}

    def deals_out(self) -> tuple[int, int]:
        return (self.readers, self.index)

    def cardinality(self) -> int:
        if (count := self.input.cardinality()) < 0:
            return count
        rounds, left = divmod(count, self.readers)
        return rounds + int(self._seat(rounds) < left)

    def open(self, context: Context, cursor: Cursor) -> Stream:
        return Gathered(context, self, cursor, self.gatherer)

    def indexable(self) -> bool:
        return self.input.indexable()

    def gatherer(self, context: Context, resources: ExitStack) -> Gather:
        gather = context.gatherer(self.input, resources)
        return lambda rounds: gather(rounds * self.readers + self._seat(rounds))

    def _seat(self, rounds: Any) -> Any:
        files = stages(self)[0].cardinality()
        return (self.index + rounds // (files // math.gcd(files, self.readers))) % self.readers
