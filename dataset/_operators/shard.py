"""`shard`. Its cursor is one position in the input, the same on every rank, so any rank of any count can resume it."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import numpy as np

from feedline._operators.order_checks import refuse_unseeded_order
from feedline.formats.arguments import integer
from feedline.formats.columns.blocks import Block, concatenate
from feedline.formats.errors import InvalidArgumentError
from feedline.iterators.plans.context import Context
from feedline.iterators.plans.nodes import Gather, Node, Operator, node
from feedline.iterators.runtime.buffering import Trail
from feedline.iterators.runtime.pacing import Pacer
from feedline.iterators.runtime.stream import Cursor, Labels, Output, Stream
from feedline.iterators.stages.indexed import Gathered


@node
class Shard(Operator):
    num_shards: int
    index: int
    drop_remainder: bool

    selects = True

    def __post_init__(self) -> None:
        if self.num_shards > 1:
            refuse_unseeded_order(self.input)

    @property
    def name(self) -> str:
        return "shard"

    def settings(self) -> dict[str, Any]:
        return {"num_shards": self.num_shards, "index": self.index} | self.resharded_settings()

    def resharded_settings(self) -> dict[str, Any]:
        return {"drop_remainder": self.drop_remainder}

    def deals_out(self) -> tuple[int, int]:
        return (self.num_shards, self.index)

    def cardinality(self) -> int:
        available = self.input.cardinality()
        if available < 0:
            return available
        return available // self.num_shards + (not self.drop_remainder and self.index < available % self.num_shards)

    def open(self, context: Context, cursor: Cursor) -> Stream:
        if not context.can_index(self.input):
            return _Sharding(context, self, cursor)
        stream = Gathered(
            context,
            self.input,
            cursor,
            lambda inner, resources: inner.gatherer(self.input, resources),
            first=self.index,
            step=self.num_shards,
            whole_rounds=self.drop_remainder,
        )
        stream.labels = self.labels_from(stream.labels, 0 if cursor is None else cursor[0])
        return stream

    def labels_from(self, upstream: Labels, round_start: int) -> Labels:
        """After an elastic resume, rounds need not begin at multiples of `num_shards`."""
        return upstream.sharded(self.num_shards, round_start % self.num_shards + self.index)

    def indexable(self) -> bool:
        return self.input.indexable()

    def labels(self) -> Labels:
        return self.labels_from(self.input.labels(), 0)

    def gatherer(self, context: Context, resources: ExitStack) -> Gather:
        gather = context.gatherer(self.input, resources)
        return lambda positions: gather(positions * self.num_shards + self.index)


class _Sharding(Stream):
    """The cursor is (the input's where the last round began, that round's length).

    A rank has not read to the end of the round, but it has read past its start.
    """

    def __init__(self, context: Context, stage: Shard, cursor: Cursor) -> None:
        anchor, last_round = (None, 0) if cursor is None else cursor
        if stage.num_shards > 1:
            context = context._replace(guards=(*context.guards, refuse_unseeded_order))
        upstream = context.open(stage.input, anchor)
        self._round = upstream.position + last_round
        super().__init__(context.scope, self._round // stage.num_shards)
        self.labels = stage.labels_from(upstream.labels, self._round)
        self._stage, self._upstream = stage, self._own(upstream)
        self._trail, self._pacer = Trail(upstream.position, anchor), Pacer()
        self._chosen: list[Block] = []

    def _produce(self, limit: int) -> Output | None:
        upstream, step, index = self._upstream, self._stage.num_shards, self._stage.index
        first_ready_at = self._round + (step if self._stage.drop_remainder else index + 1)
        while upstream.position < first_ready_at:
            chunk = upstream.read(self._pacer.start(first_ready_at + (limit - 1) * step - upstream.position))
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
        return chosen.slice(0, ready), lambda position: (trail(origin + position * step), step)


def make_shard(source: Node, num_shards: Any, index: Any, drop_remainder: Any) -> Node:
    num_shards, index = integer("num_shards", num_shards, 1), integer("index", index, 0)
    if index >= num_shards:
        raise InvalidArgumentError(f"index must be below num_shards, which is {num_shards}, and it is {index}")
    return Shard(source, num_shards, index, bool(drop_remainder))
