"""`shard`. Its cursor is one position in the input, the same on every rank, so any rank of any count can resume it."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from feedline._operators.lane_checks import refuse_draws
from feedline._operators.order_checks import refuse_unseeded_order, warn_if_lanes_are_run_twice
from feedline.formats.arguments import integer
from feedline.formats.columns.blocks import Block, concatenate
from feedline.formats.errors import InvalidArgumentError
from feedline.iterators.plans.context import Context
from feedline.iterators.plans.kinds import Partition, Selector
from feedline.iterators.plans.nodes import Node, RandomAccess, node
from feedline.iterators.runtime.buffering import Trail
from feedline.iterators.runtime.pacing import Pacer
from feedline.iterators.runtime.stream import Cursor, Labels, Output, Stream
from feedline.iterators.stages.indexed import Gathered, GatheredCursor
from feedline.iterators.stages.members import selecting_first


@node
class Shard(Partition, Selector):
    drop_remainder: bool

    name = "shard"
    resizable = ("num_shards", "index")

    def __post_init__(self) -> None:
        if self.num_shards > 1:
            refuse_unseeded_order(self.input)

    def check_child(self, child: Node) -> None:
        refuse_unseeded_order(child)

    def settings(self) -> dict[str, Any]:
        return {"num_shards": self.num_shards, "index": self.index, "drop_remainder": self.drop_remainder}

    def cardinality(self) -> int:
        available = self.input.cardinality()
        if available < 0:
            return available
        return available // self.num_shards + (not self.drop_remainder and self.index < available % self.num_shards)

    def open(self, context: Context, cursor: Cursor) -> Stream:
        if not context.can_index(self.input):
            return selecting_first(context, self, lambda inner: _Sharding(inner, self, cursor))
        step, whole = self.num_shards, self.drop_remainder
        stream = Gathered(context, self, cursor, of_input=True, first=self.index, step=step, whole_rounds=whole)
        stream.labels = self.labels_from(stream.labels, GatheredCursor(*cursor or ()).round)
        return stream

    def labels_from(self, upstream: Labels, round_start: int) -> Labels:
        """After an elastic resume, rounds need not begin at multiples of `num_shards`."""
        return upstream.sharded(self.num_shards, round_start % self.num_shards + self.index)

    def random_access(self) -> RandomAccess | None:
        gatherer = self.gathering(lambda positions: positions * self.num_shards + self.index)
        return (access := self.input.random_access()) and RandomAccess(gatherer, self.labels_from(access.labels, 0))


class ShardingCursor(NamedTuple):
    """A rank has not read to the end of the last round, but it has read past its start."""

    # The input's cursor where the last round began, and that round's length.
    anchor: Cursor = None
    last_round: int = 0
    # Where the next round begins, for those who have no pipeline to ask. Version 1 lacks it.
    round: int = 0


class _Sharding(Stream):
    def __init__(self, context: Context, stage: Shard, cursor: Cursor) -> None:
        anchor, last_round, _ = ShardingCursor(*cursor or ())
        if stage.num_shards > 1:
            check = stage.check_child if context.lane is None else refuse_draws
            context = context._replace(guards=(*context.guards, check))
            context = context.revised(shards=(*context.revising.shards, stage))
        upstream = context.open(stage.input, anchor)
        self._round = upstream.position + last_round
        super().__init__(context.scope, self._round // stage.num_shards)
        self.labels = stage.labels_from(upstream.labels, self._round)
        self._stage, self._upstream = stage, self._own_input(upstream)
        self._trail, self._pacer = Trail(upstream.position, anchor), Pacer()
        self._chosen: list[Block] = []
        context.revising.revisions.catch_up(stage, context.path, upstream, self._round)

    def _produce(self, limit: int) -> Output | None:
        upstream, step, index = self._upstream, self._stage.num_shards, self._stage.index
        first_ready_at = self._round + (step if self._stage.drop_remainder else index + 1)
        while upstream.position < first_ready_at:
            wanted = self._pacer.start(first_ready_at + (limit - 1) * step - upstream.position)
            chunk = upstream.read(wanted if upstream.on_demand else max(wanted, upstream.surplus))
            if chunk is None:
                return None
            self._pacer.finish(chunk.block)
            self._trail.add(chunk.stop, chunk.mark)
            offset = self._round + index - chunk.start
            if len(rows := np.arange(offset if offset >= 0 else offset % step, len(chunk.block), step)):
                self._chosen.append(chunk.block.take(rows))
        ready, chosen = (upstream.position - first_ready_at) // step + 1, concatenate(self._chosen)
        self._chosen = [chosen.slice(ready, len(chosen))] if ready < len(chosen) else []
        trail, origin = self._trail.since(self._round), self._round - (self.position + 1) * step
        self._round += ready * step

        def mark(position: int) -> Cursor:
            return ShardingCursor(trail(start := origin + position * step), step, start + step)

        return chosen.slice(0, ready), mark


def make_shard(source: Node, num_shards: Any, index: Any, drop_remainder: Any) -> Node:
    num_shards, index = integer("num_shards", num_shards, 1), integer("index", index, 0)
    if index >= num_shards:
        raise InvalidArgumentError(f"index must be below num_shards, which is {num_shards}, and it is {index}")
    shard = Shard(source, num_shards, index, bool(drop_remainder))
    warn_if_lanes_are_run_twice(shard)
    return shard
