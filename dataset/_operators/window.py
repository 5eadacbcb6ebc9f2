"""`window`, and the stream that it shares with `sliding_window`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from feedline.formats.arguments import integer
from feedline.formats.columns.batching import split_keys
from feedline.formats.columns.blocks import Block, ListBlock, concatenate, join_results
from feedline.formats.columns.failures import until_failure
from feedline.formats.columns.trees import map_leaves
from feedline.formats.columns.unbatching import as_kept
from feedline.iterators.plans.context import Context
from feedline.iterators.plans.nodes import Node, Operator, node
from feedline.iterators.plans.specs import TensorSpec
from feedline.iterators.runtime.buffering import Buffered, Trail
from feedline.iterators.runtime.pacing import Pacer
from feedline.iterators.runtime.stream import Cursor, Output, Stream
from feedline.iterators.stages.in_memory import InMemory


@node
class Windows(Operator):
    """What `window` and `sliding_window` share."""

    size: int
    shift: int
    stride: int
    drop_remainder: bool

    @property
    def span(self) -> int:
        return (self.size - 1) * self.stride + 1

    def cardinality(self) -> int:
        count = self.input.cardinality()
        return count if count < 0 else self.windows_in(count, ended=True)

    def windows_in(self, count: int, *, ended: bool) -> int:
        least = 1 if ended and not self.drop_remainder else self.span
        return max(0, (count - least) // self.shift + 1)

    def open(self, context: Context, cursor: Cursor) -> Stream:
        return _Windowing(context, self, cursor)

    def cut(self, rows: Block, count: int) -> Block:
        """The first `count` windows of `rows`."""
        raise NotImplementedError


@node
class Window(Windows):
    as_dataset: Callable[[Node], Any]

    name = "window"

    def settings(self) -> dict[str, Any]:
        return {"size": self.size, "shift": self.shift, "stride": self.stride, "drop_remainder": self.drop_remainder}

    def spec(self) -> Any:
        return map_leaves(lambda _: TensorSpec((), object), self.input.spec())

    def cut(self, rows: Block, count: int) -> Block:
        starts = range(0, count * self.shift, self.shift)
        windows = (rows.take(np.arange(start, min(start + self.span, len(rows)), self.stride)) for start in starts)
        return ListBlock(list(map(self._datasets_of, windows)))

    def _datasets_of(self, window: Block) -> Any:
        """A dataset for each leaf of the elements."""
        parts = split_keys(window)
        if parts is None:
            return self.as_dataset(InMemory(as_kept(window)))
        return parts[0].build(map(self._datasets_of, parts[1]))


class WindowCursor(NamedTuple):
    # The input's cursor at the start of the last window.
    anchor: Cursor = None


class _Windowing(Stream):
    def __init__(self, context: Context, stage: Windows, cursor: Cursor) -> None:
        anchor = WindowCursor(*cursor or ()).anchor
        upstream = context.revised(refill=None).open(stage.input, anchor)
        if cursor is not None:
            context.revising.revisions.catch_up(stage, context.path, upstream, upstream.position + stage.span)
        super().__init__(context.scope, upstream.position // stage.shift + (cursor is not None))
        self._stage, self._reader = stage, self._own_input(Buffered(upstream, anchor))
        self._trail, self._pacer = Trail(upstream.position, anchor), Pacer()
        # The rows read so far from the start of the next window on.
        self._held: list[Block] = []

    def _produce(self, limit: int) -> Output | None:
        stage, reader = self._stage, self._reader
        first = self.position * stage.shift
        needed = first + stage.span - reader.position
        available = reader.fill(needed + (self._pacer.start(limit) - 1) * stage.shift, needed)
        if available:
            gap = max(0, first - reader.position)
            rows, mark = reader.take(available)
            self._trail.add(reader.position, mark)
            self._held += [rows.slice(gap, available)] if gap < available else []
        count = min(limit, stage.windows_in(reader.position - first, ended=available < needed))
        if not count:
            return None
        held = (joined := concatenate(self._held)).resolve()

        def cut(start: int, stop: int) -> Block:
            return stage.cut(held.slice(start * stage.shift, (stop - 1) * stage.shift + stage.span), stop - start)

        pieces, error = until_failure(cut, 0, count)
        block = join_results(pieces)
        if error is not None:
            origin = f", which starts at {place}" if (place := joined.origin(len(block) * stage.shift)) else ""
            error.add_note(f"while running {stage.name}() on window {self.position + len(block)}{origin}")
            if not pieces:
                raise error
            self._fail_next(error)
        self._held = [held.slice(count * stage.shift, len(held))] if count * stage.shift < len(held) else []
        trail = self._trail.since(first)
        self._pacer.finish(block, count * stage.size * held.nbytes() // len(held))
        return block, lambda position: WindowCursor(trail((position - 1) * stage.shift))


def make_window(source: Node, size: Any, shift: Any, stride: Any, drop: Any, as_dataset: Callable[[Node], Any]) -> Node:
    size = integer("size", size, 1)
    shift = size if shift is None else integer("shift", shift, 1)
    return Window(source, size, shift, integer("stride", stride, 1), bool(drop), as_dataset)
