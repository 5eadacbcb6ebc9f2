"""`group_by_window`, and the stream that collects elements into windows by key."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from feedline._operators.interleave import Interleave
from feedline._operators.order_checks import warn_if_shards_go_uneven
from feedline.formats.arguments import function, integer
from feedline.formats.columns.blocks import KeptBlock, ListBlock
from feedline.formats.errors import CheckpointError, InvalidArgumentError
from feedline.iterators.plans.context import Context
from feedline.iterators.plans.nodes import Node, Operator, node
from feedline.iterators.plans.prose import function_name
from feedline.iterators.runtime.pacing import MAX_ROWS
from feedline.iterators.runtime.stream import ENDLESS, Chunk, Cursor, Mark, Output, Stream, ended_early
from feedline.iterators.runtime.transforms import not_the_end
from feedline.iterators.stages.calls import paired_calls, unpair
from feedline.iterators.stages.in_memory import InMemory


@node
class Grouping(Operator):
    """Gives `finish(key, elements)` for each window when it is full, and for the rest at the end, in key order."""

    def key_function(self) -> Callable[..., Any]:
        raise NotImplementedError

    def size_for(self, key: Any) -> int:
        raise NotImplementedError

    def finisher(self) -> Callable[[Any, list[Any]], Any]:
        raise NotImplementedError

    def keeps_remainder(self) -> bool:
        return True

    def longest_wait(self) -> int | None:
        """A window is given as it is once this many elements have followed its first."""
        return None

    def open(self, context: Context, cursor: Cursor) -> Stream:
        return _Collecting(context, self, cursor)


class _Group:
    __slots__ = ("before", "elements", "emitted_as", "size", "start")

    def __init__(self, start: int, before: Mark, size: int) -> None:
        self.start, self.before, self.size = start, before, size
        self.elements: list[Any] = []
        self.emitted_as = ENDLESS


class GroupingCursor(NamedTuple):
    position: int = 0
    read: int = 0
    # The input's cursor where the oldest open window began, and the position at which each did.
    anchor: Cursor = None
    starts: Sequence[int] = ()


class _Collecting(Stream):
    def __init__(self, context: Context, stage: Grouping, cursor: Cursor) -> None:
        position, read, anchor, starts = GroupingCursor(*cursor or ())
        super().__init__(context.scope, position)
        self._stage, self._finish, self._longest_wait = stage, stage.finisher(), stage.longest_wait()
        self._upstream = self._own_input(paired_calls(context, stage, anchor, stage.key_function()))
        self._last_mark: Mark = lambda _: anchor
        self._open: dict[Any, _Group] = {}
        self._reopen(read, set(starts))

    def _reopen(self, read: int, starts: set[int]) -> None:
        while self._upstream.position < read:
            chunk = self._upstream.read(min(read - self._upstream.position, MAX_ROWS))
            if chunk is None:
                raise ended_early(self._upstream.position, read)
            elements, keys = unpair(chunk.block)
            for at, (element, key) in enumerate(zip(elements.elements(), keys.elements(), strict=True), chunk.start):
                if at in starts:
                    self._begin(key, at, chunk)
                if key in self._open:
                    self._open[key].elements.append(element)
            self._last_mark = chunk.mark
        if len(self._open) != len(starts) or any(len(open.elements) >= open.size for open in self._open.values()):
            raise CheckpointError(
                f"The windows of {self._stage.name} differ from those saved. The data has changed, or a function does "
                "not give the same results on each run."
            )

    def _begin(self, key: Any, start: int, chunk: Chunk) -> _Group:
        before = self._last_mark if start == chunk.start else chunk.mark
        window = self._open[key] = _Group(start, before, self._stage.size_for(key))
        return window

    def _produce(self, limit: int) -> Output | None:
        outputs: list[Any] = []
        read_at: list[int] = []
        windows: list[_Group] = []
        try:
            # One element can fill a window and make another overdue, and a checkpoint may lie between the two.
            self._emit_overdue(self._upstream.position, outputs, read_at, windows)
            while not outputs and (chunk := self._upstream.read(1 if self._upstream.on_demand else MAX_ROWS)):
                windows.clear()
                self._collect(chunk, outputs, read_at, windows)
            if not outputs and self._stage.keeps_remainder():
                for key in _in_order(list(self._open)):
                    self._emit(key, self._upstream.position, outputs, read_at, windows)
        except Exception as error:
            if not outputs:
                raise not_the_end(error) from error.__cause__
            self._fail_next(not_the_end(error))
        if not outputs:
            return None
        start, last_mark = self.position, self._last_mark
        windows += self._open.values()

        def mark(position: int) -> Cursor:
            read = read_at[position - start - 1]
            standing = [window for window in windows if window.start < read and window.emitted_as >= position]
            oldest = min(standing, key=lambda window: window.start, default=None)
            anchor = last_mark(read) if oldest is None else oldest.before(oldest.start)
            return GroupingCursor(position, read, anchor, sorted(window.start for window in standing))

        return ListBlock(outputs), mark

    def _collect(self, chunk: Chunk, outputs: list[Any], read_at: list[int], emitted: list[_Group]) -> None:
        (elements, keys), find = unpair(chunk.block), self._open.get
        try:
            for at, (element, key) in enumerate(zip(elements.elements(), keys.elements(), strict=True), chunk.start):
                window = find(key) or self._begin(key, at, chunk)
                window.elements.append(element)
                if len(window.elements) == window.size:
                    self._emit(key, at + 1, outputs, read_at, emitted)
                if self._longest_wait is not None:
                    self._emit_overdue(at + 1, outputs, read_at, emitted)
        finally:
            self._last_mark = chunk.mark

    def _emit_overdue(self, read: int, outputs: list[Any], read_at: list[int], emitted: list[_Group]) -> None:
        if self._longest_wait is not None and self._open:
            key, oldest = next(iter(self._open.items()))
            if read - oldest.start > self._longest_wait:
                self._emit(key, read, outputs, read_at, emitted)

    def _emit(self, key: Any, read: int, outputs: list[Any], read_at: list[int], emitted: list[_Group]) -> None:
        window = self._open[key]
        outputs.append(self._finish(key, window.elements))
        del self._open[key], window.elements
        window.emitted_as = self.position + len(outputs) - 1
        read_at.append(read)
        emitted.append(window)


def _in_order(keys: list[Any]) -> list[Any]:
    try:
        return sorted(keys)
    except TypeError:
        return sorted(keys, key=repr)


@dataclass(eq=False)
class _HashableKey:
    key_func: Callable[..., Any]

    def __call__(self, *arguments: Any) -> Any:
        key = self.key_func(*arguments)
        # A tensor hashes by identity, so each would be a key of its own.
        key = np.asarray(key)[()] if hasattr(key, "__array__") else key
        try:
            hash(key)
        except TypeError:
            raise InvalidArgumentError(
                f"key_func must return a number, a string or a tuple of them, not {key!r:.80}"
            ) from None
        if key != key:
            raise InvalidArgumentError("key_func returned NaN, which equals no other key")
        return key


@node
class GroupByWindow(Grouping):
    key_func: Callable[..., Any]
    window_size: int | Callable[[Any], int]
    as_dataset: Callable[[Node], Any]

    name = "group_by_window"

    def settings(self) -> dict[str, Any]:
        return {"window_size": "by key" if callable(self.window_size) else self.window_size}

    def details(self) -> dict[str, Any]:
        return {"function": function_name(self.key_func)}

    def key_function(self) -> Callable[..., Any]:
        return _HashableKey(self.key_func)

    def size_for(self, key: Any) -> int:
        return integer("The window size", self.window_size(key), 1) if callable(self.window_size) else self.window_size

    def finisher(self) -> Callable[[Any, list[Any]], Any]:
        return lambda key, elements: (key, self.as_dataset(InMemory(KeptBlock(elements))))


def make_group_by_window(
    source: Node, key_func: Any, reduce_func: Any, window_size: Any, size_func: Any, as_dataset: Callable[[Node], Any]
) -> Node:
    if (window_size is None) == (size_func is None):
        raise InvalidArgumentError("Give either window_size or window_size_func")
    size = integer("window_size", window_size, 1) if size_func is None else function("window_size_func", size_func)
    warn_if_shards_go_uneven(source, "group_by_window")
    windows = GroupByWindow(source, function("key_func", key_func), size, as_dataset)
    return Interleave(windows, function("reduce_func", reduce_func), name="reduce_func")
