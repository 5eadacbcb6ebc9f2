"""Helpers for stages whose outputs do not line up with their input's chunks."""

from __future__ import annotations

from bisect import bisect_left
from collections import deque
from collections.abc import Callable

from feedline.formats.columns.blocks import Block, concatenate
from feedline.iterators.runtime.cancellation import Scope
from feedline.iterators.runtime.pacing import MOST_BYTES_AT_ONCE
from feedline.iterators.runtime.stream import Chunk, Cursor, Mark, Stream

# Reading ahead by a guess stays this small a part of what was read, so that a short run wastes little.
READ_FOR_EACH_AHEAD = 24


class Trail:
    """The marks of a stream's recent chunks: enough to tell its cursor at each multiple of `spacing`."""

    __slots__ = ("_marks", "_spacing", "_stops")

    def __init__(self, position: int, cursor: Cursor, spacing: int = 1) -> None:
        self._stops = [position]
        self._marks: list[Mark] = [lambda _: cursor]
        self._spacing = spacing

    def add(self, stop: int, mark: Mark) -> None:
        if stop // self._spacing > self._stops[-1] // self._spacing:
            self._stops.append(stop)
            self._marks.append(mark)

    def since(self, position: int) -> Mark:
        """One mark for everything from `position` on. What lies before is forgotten."""
        first = bisect_left(self._stops, position)
        del self._stops[:first], self._marks[:first]
        if len(self._marks) == 1:
            return self._marks[0]
        return joined_mark(self._stops.copy(), self._marks.copy())


def joined_mark(stops: list[int], marks: list[Mark]) -> Mark:
    """One mark for consecutive chunks."""
    return lambda position: marks[bisect_left(stops, position)](position)


class Buffered:
    """A stream with a buffer in front: `fill` it, then `take` as many rows as can be used."""

    __slots__ = ("_chunks", "_largest", "_trail", "available", "position", "stream")

    def __init__(self, stream: Stream, cursor: Cursor) -> None:
        self.stream = stream
        self.position = stream.position
        self.available = self._largest = 0
        self._chunks: deque[Chunk] = deque()
        self._trail = Trail(stream.position, cursor)

    @property
    def on_demand(self) -> bool:
        return self.stream.on_demand

    @property
    def newest(self) -> Block:
        """What the last `read_more` added."""
        return self._chunks[-1].block

    def read_more(self, limit: int) -> int:
        """Reads once, and returns how many rows that added. 0 is the end."""
        chunk = self.stream.read(limit)
        if chunk is None:
            return 0
        self._chunks.append(chunk)
        self._trail.add(chunk.stop, chunk.mark)
        self.available += chunk.stop - chunk.start
        return chunk.stop - chunk.start

    def worth_reading(self, count: int) -> int:
        """For a reader that can only guess how many rows it needs, and would end each block in ever smaller reads."""
        self._largest = max(self._largest, count)
        return count if self.on_demand else max(count, min(self._largest, self.position // READ_FOR_EACH_AHEAD))

    def fill(self, wanted: int, needed: int = 1, least: int = 0, goes_on: Callable[[], bool] | None = None) -> int:
        """Reads until `wanted` rows are available or the stream ends, and returns how many are.

        With `needed` and `least` at hand, it also stops if they take too much memory, or unless it `goes_on`. An error
        is raised only if it leaves fewer than `needed`; otherwise it comes again when they are used up.
        """
        nbytes = 0
        try:
            while self.available < wanted and self.read_more(wanted - self.available):
                if self.available < wanted and (
                    (nbytes := nbytes + self.newest.nbytes()) > MOST_BYTES_AT_ONCE or (goes_on and not goes_on())
                ):
                    wanted = max(needed, least)
        except Exception:
            if self.available < needed:
                raise
        return self.available

    def take(self, count: int) -> tuple[Block, Mark]:
        """The next `count` available rows, and a mark that holds from just before them to just after."""
        blocks, mark = self.take_pieces(count)
        return concatenate(blocks), mark

    def take_pieces(self, count: int) -> tuple[list[Block], Mark]:
        mark = self._trail.since(self.position)
        blocks, target = [], self.position + count
        while self.position < target:
            block, start, stop, _ = self._chunks[0]
            end = min(stop, target)
            whole = self.position == start and end == stop
            blocks.append(block if whole else block.slice(self.position - start, end - start))
            self.position = end
            if end == stop:
                self._chunks.popleft()
        self.available -= count
        return blocks, mark

    def compact(self) -> None:
        """For a stream that has ended: drops it, and copies the rows at hand out of any larger source."""
        self.stream = Stream(Scope(), self.stream.position)
        self._chunks = deque(chunk._replace(block=chunk.block.detached()) for chunk in self._chunks)

    def close(self) -> None:
        self._chunks.clear()
        self.stream.close()
