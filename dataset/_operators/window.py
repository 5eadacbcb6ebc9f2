"""`window`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from feedline.formats.arguments import integer
from feedline.formats.columns.batching import split_keys
from feedline.formats.columns.blocks import Block, ListBlock, concatenate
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
class Window(Operator):
    size: int
    shift: int
    stride: int
    drop_remainder: bool
    as_dataset: Callable[[Node], Any]

    name = "window"

    @property
    def span(self) -> int:
        return (self.size - 1) * self.stride + 1

    def settings(self) -> dict[str, Any]:
        return {"size": self.size, "shift": self.shift, "stride": self.stride, "drop_remainder": self.drop_remainder}

    def spec(self) -> Any:
        return map_leaves(lambda _: TensorSpec((), object), self.input.spec())

    def cardinality(self) -> int:
        count = self.input.cardinality()
        return count if count < 0 else self.windows_in(count, ended=True)

    def windows_in(self, count: int, *, ended: bool) -> int:
        least = 1 if ended and not self.drop_remainder else self.span
        return max(0, (count - least) // self.shift + 1)

    def open(self, context: Context, cursor: Cursor) -> Stream:
        return _Windowing(context, self, cursor)

    def datasets_of(self, window: Block) -> Any:
        """A dataset for each leaf of the elements."""
        parts = split_keys(window)
        if parts is None:
            return self.as_dataset(InMemory(as_kept(window)))
        return parts[0].build(map(self.datasets_of, parts[1]))


class WindowCursor(NamedTuple):
    # The input's cursor at the start of the last window.
    anchor: Cursor = None


class _Windowing(Stream):
    def __init__(self, context: Context, stage: Window, cursor: Cursor) -> None:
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
        held, windows = concatenate(self._held).resolve(), []
        for start in range(0, count * stage.shift, stage.shift):
            window = held.take(np.arange(start, min(start + stage.span, len(held)), stage.stride))
            try:
                windows.append(stage.datasets_of(window))
            except Exception as error:
                if not windows:
                    raise
                self._fail_next(error)
                break
        self._held = [held.slice(count * stage.shift, len(held))] if count * stage.shift < len(held) else []
        block, trail = ListBlock(windows), self._trail.since(first)
        self._pacer.finish(block, count * stage.size * held.nbytes() // len(held))
        return block, lambda position: WindowCursor(trail((position - 1) * stage.shift))


def make_window(source: Node, size: Any, shift: Any, stride: Any, drop: Any, as_dataset: Callable[[Node], Any]) -> Node:
    size = integer("size", size, 1)
    shift = size if shift is None else integer("shift", shift, 1)
    return Window(source, size, shift, integer("stride", stride, 1), bool(drop), as_dataset)
