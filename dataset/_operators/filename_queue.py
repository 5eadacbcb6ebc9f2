"""A queue of file names, and the share of it that each of several joined readers gets."""

from __future__ import annotations

import math
from typing import Any

from feedline.iterators.plans.context import Context
from feedline.iterators.plans.kinds import Partition, Transparent
from feedline.iterators.plans.nodes import RandomAccess, node, stages
from feedline.iterators.runtime.stream import Cursor, Stream
from feedline.iterators.stages.indexed import Gathered


@node
class Producer(Transparent):
    """Marks the paths that a join divides. Readers of one producer hold the very same node."""

    name = "string_input_producer"


@node
class Share(Partition):
    """One path from each round of the readers.

    Unlike `shard`, it needs no seed, since all the readers run in one iterator. And it moves on by one seat whenever
    the deal would repeat: a reader that only ever got the small files would supply them more often than the rest.
    """

    name = "share"

    def settings(self) -> dict[str, Any]:
        return {"readers": self.num_shards, "index": self.index}

    def cardinality(self) -> int:
        if (count := self.input.cardinality()) < 0:
            return count
        rounds, left = divmod(count, self.num_shards)
        return rounds + int(self._seat(rounds) < left)

    def open(self, context: Context, cursor: Cursor) -> Stream:
        return Gathered(context, self, cursor)

    def random_access(self) -> RandomAccess | None:
        gatherer = self.gathering(lambda rounds: rounds * self.num_shards + self._seat(rounds))
        return self.input.random_access() and RandomAccess(gatherer)

    def _seat(self, rounds: Any) -> Any:
        files = stages(self)[0].cardinality()
        return (self.index + rounds // (files // math.gcd(files, self.num_shards))) % self.num_shards
