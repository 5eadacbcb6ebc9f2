"""A remote Parquet file whose column chunks are fetched before Arrow asks, in large requests that overlap.

Arrow reads a little of each column in turn, which looks like random jumps to a plain remote file.
"""

from __future__ import annotations

import io
import os
from bisect import bisect_right, insort
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import pairwise
from operator import attrgetter
from typing import BinaryIO, NamedTuple

from feedline.formats.storage.background import in_background
from feedline.formats.storage.remote_file import allowance_ahead

_LARGEST_REQUEST = 1 << 22
# Bytes that nobody wants cost less than another request, up to this many.
_LARGEST_HOLE = 1 << 17
# A larger row group is fetched in stripes, each with the next slice of every column. A slice is about a page or more.
_STRIPE_BYTES = 1 << 25
_SMALLEST_SLICE = 1 << 20
# What is fetched ahead starts small, for those who want only a few rows, and grows with what was read.
_FIRST_AHEAD = 1 << 24
_MOST_REQUESTS = 24
_START = attrgetter("start")


class Chunks(NamedTuple):
    """Where the wanted columns of a row group lie, and the share of its rows, from the first on, that is read."""

    group: int
    spans: list[tuple[int, int]]
    share: float


@dataclass(eq=False)
class _Request:
    start: int
    stop: int
    # The first group that needs it, and how far into that group.
    due: tuple[int, float]
    last_group: int
    unread: int
    data: Future[bytes] | None = None


class PlannedFile(io.RawIOBase):
    """Reads that are not in the plan go to the store one by one."""

    def __init__(self, open_again: Callable[[], BinaryIO]) -> None:
        self._open_again, self._plain = open_again, open_again()
        self._size, self._position = self._plain.seek(0, os.SEEK_END), 0
        self._plan: Iterator[list[_Request]] = iter(())
        self._group = self._planned_to = -1
        # By where they start, and those that are not yet made by when they are due.
        self._requests: list[_Request] = []
        self._waiting: deque[_Request] = deque()
        self._under_way: set[BinaryIO] = set()
        self._held = self._served = 0

    def expect(self, groups: Iterable[Chunks]) -> None:
        """Says what will be read, in its order."""
        self._plan = map(_requests_for, _in_bundles(groups))

    def reach(self, group: int) -> None:
        """Says that this group is next."""
        self._group = group
        for request in [request for request in self._requests if request.last_group < group]:
            self._drop(request)
        while self._planned_to < group and self._plan_more():
            pass

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read(self, size: int = -1, /) -> bytes:
        parts, stop = [], self._size if size < 0 else min(self._position + size, self._size)
        while self._position < stop and (part := self._part(self._position, stop)):
            parts.append(part)
            self._position += len(part)
        return b"".join(parts)

    def close(self) -> None:
        super().close()
        self._requests, self._waiting, self._plan = [], deque(), iter(())
        for file in [self._plain, *self._under_way.copy()]:
            file.close()

    def _part(self, start: int, stop: int) -> bytes | memoryview:
        place = bisect_right(self._requests, start, key=_START)
        if not place or (request := self._requests[place - 1]).stop <= start:
            self._plain.seek(start)
            return self._plain.read(stop - start)
        data = request.data or self._make(request)
        self._fetch_ahead()
        part = memoryview(data.result())[start - request.start : stop - request.start]
        self._served += len(part)
        request.unread -= len(part)
        if request.unread <= 0:
            self._drop(request)
        return part

    def _fetch_ahead(self) -> None:
        # The stripe that is being decoded is held too, and is not ahead.
        allowed = min(_FIRST_AHEAD + 2 * self._served, _STRIPE_BYTES + allowance_ahead(self._plain))
        while len(self._under_way) < _MOST_REQUESTS and (self._waiting or (self._held < allowed and self._plan_more())):
            request = self._waiting[0]
            if request.data is None and request.unread > 0:
                # No row can be decoded without the first stripe, however large that is.
                if self._held >= allowed and request.due > (self._group, 0):
                    return
                self._make(request)
            self._waiting.popleft()

    def _plan_more(self) -> bool:
        requests = next(filter(None, self._plan), [])
        for request in requests:
            insort(self._requests, request, key=_START)
            self._planned_to = max(self._planned_to, request.last_group)
        self._waiting += sorted(requests, key=attrgetter("due"))
        return bool(requests)

    def _make(self, request: _Request) -> Future[bytes]:
        file, under_way, start, stop = self._open_again(), self._under_way, request.start, request.stop

        def fetch() -> bytes:
            try:
                with file:
                    file.seek(start)
                    return file.read(stop - start)
            finally:
                under_way.discard(file)

        under_way.add(file)
        self._held += stop - start
        request.data = in_background(fetch)
        return request.data

    def _drop(self, request: _Request) -> None:
        self._requests.remove(request)
        self._held -= request.stop - request.start if request.data else 0
        request.data, request.unread = None, 0


def _in_bundles(groups: Iterable[Chunks]) -> Iterator[list[Chunks]]:
    """Small groups are planned together, so that they can share a request."""
    bundle, size = [], 0
    for chunks in groups:
        bundle.append(chunks)
        if (size := size + sum(stop - start for start, stop in chunks.spans)) >= _FIRST_AHEAD:
            yield bundle
            bundle, size = [], 0
    yield bundle


def _requests_for(groups: list[Chunks]) -> list[_Request]:
    merged: list[_Request] = []
    for piece in sorted((piece for chunks in groups for piece in _pieces_of(chunks)), key=_START):
        last = merged[-1] if merged else None
        is_near = last and 0 <= piece.start - last.stop <= _LARGEST_HOLE and piece.stop - last.start <= _LARGEST_REQUEST
        if last and is_near and piece.due[1] == last.due[1]:
            last.stop, last.unread = piece.stop, last.unread + piece.unread
            last.due, last.last_group = min(last.due, piece.due), max(last.last_group, piece.last_group)
        else:
            merged.append(piece)
    return merged


def _pieces_of(chunks: Chunks) -> Iterator[_Request]:
    stripes = -(-sum(stop - start for start, stop in chunks.spans) // _STRIPE_BYTES)
    for start, stop in chunks.spans:
        size = stop - start
        # Where only the first rows are read, the slices are as fine as they may be.
        count = size // _SMALLEST_SLICE if chunks.share < 1 else min(stripes, size // _SMALLEST_SLICE)
        count = max(count, -(-size // _LARGEST_REQUEST), 1)
        for number, (first, last) in enumerate(pairwise(start + size * edge // count for edge in range(count + 1))):
            if number / count < chunks.share and first < last:
                due = (chunks.group, number * stripes // count / stripes)
                yield _Request(first, last, due, chunks.group, last - first)
