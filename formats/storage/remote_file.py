"""A remote object as a seekable file.

A read after a jump asks for just its own bytes. The longer a run of reads that follow one another, the further
requests go ahead of it, several at a time.
"""

from __future__ import annotations

import io
import os
import threading
import weakref
from collections import deque
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

from feedline.formats.storage.background import in_background
from feedline.formats.storage.store import HEAD_BYTES, Busy, Handle, Interrupted, retrying
from feedline.formats.storage.urls import Url

PIECE_BYTES = 1 << 22
# A file that is read alone needs much under way to hide a distant server's delay. Several files share that.
_AHEAD_IN_ALL_BYTES = 64 << 20
_LEAST_AHEAD_BYTES = 16 << 20
# Requests reach this many times as far ahead as a run of reads has come.
_GROWTH = 16
# A smaller request is not worth a thread.
_SMALLEST_AHEAD = 1 << 18
_SMALLEST_RETRY = 1 << 14

_reading_ahead: weakref.WeakSet[object] = weakref.WeakSet()


class _Piece(NamedTuple):
    start: int
    stop: int
    data: Future[bytes]


class _Fetcher:
    """Whole ranges, whatever happens to connections. Apart from the file, so that requests do not keep that alive."""

    def __init__(self, url: Url, handle: Handle) -> None:
        self.url, self.handle = url, handle
        self.unwanted = threading.Event()
        self._most = PIECE_BYTES

    def fetch(self, start: int, stop: int) -> bytes:
        parts = []
        while start < stop and not self.unwanted.is_set():
            attempt = partial(self._attempt, start, stop - start)
            parts.append(retrying(f"read byte {start:,} of", self.url, attempt, self.unwanted))
            start += len(parts[-1])
        return b"".join(parts)

    def _attempt(self, start: int, count: int) -> bytes:
        count = min(count, self._most)
        try:
            data = self.handle.read_some(start, count)
        except Busy:
            raise
        except Interrupted:
            # Some stores keep nothing of a broken response, so a poor link gets through only with short ones.
            self._most = max(count // 4, _SMALLEST_RETRY)
            raise
        self._most = min(self._most + self._most // 4, PIECE_BYTES)
        return data


class RemoteFile(io.BufferedIOBase):
    mode = "rb"

    def __init__(self, url: Url, handle: Handle) -> None:
        self.name = str(url)
        self._fetcher, self._size = _Fetcher(url, handle), handle.size
        self._lock = threading.Lock()
        self._position = 0
        self._held, self._held_start = b"", 0
        self._ahead: deque[_Piece] = deque()
        # The bytes that were handed out since the last jump.
        self._run = 0
        self.ahead_until = self._size

    @property
    def version(self) -> tuple[int, str | None]:
        """The size and the tag of the object that was opened. No read gives bytes of another."""
        return self._size, self._fetcher.handle.tag

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        with self._lock:
            self._check_open()
            position = int(offset) + (0, self._position, self._size)[whence]
            if position < 0:
                raise OSError(f"cannot seek to before the start of {self.name}")
            self._position = position
            return position

    def read(self, size: int | None = -1, /) -> bytes:
        return b"".join(self._take(self._size if size is None or size < 0 else size))

    def read_at(self, start: int, size: int) -> bytes:
        """Just these bytes, whatever the position is. Several threads may call it at once."""
        self._check_open()
        return self._fetcher.fetch(start, min(start + size, self._size))

    def read1(self, size: int = -1, /) -> bytes:
        return self.read(HEAD_BYTES if size < 0 else size)

    def readinto(self, buffer: Any, /) -> int:
        target, filled = memoryview(buffer).cast("B"), 0
        for part in self._take(len(target)):
            target[filled : filled + len(part)] = part
            filled += len(part)
        return filled

    def peek(self, size: int = 0, /) -> bytes:
        """What `readline` searches."""
        with self._lock:
            self._check_open()
            stop = min(self._position + io.DEFAULT_BUFFER_SIZE, self._size)
            return bytes(self._part(self._position, stop)) if self._position < stop else b""

    def close(self) -> None:
        if not self.closed:
            super().close()
            _reading_ahead.discard(self)
            self._fetcher.unwanted.set()
            self._fetcher.handle.close()
            self._held, self._ahead = b"", deque()

    def _check_open(self) -> None:
        if self.closed:
            raise ValueError(f"{self.name} is closed")

    def _take(self, count: int) -> list[memoryview]:
        """A failure leaves the position where it was."""
        with self._lock:
            self._check_open()
            parts, position, stop = [], self._position, min(self._position + int(count), self._size)
            while position < stop:
                parts.append(self._part(position, stop))
                position += len(parts[-1])
            self._run += position - self._position
            self._position = position
            return parts

    def _part(self, start: int, stop: int) -> memoryview:
        if not self._held_start <= start < self._held_start + len(self._held):
            self._load(start, stop)
            self._check_open()
        return memoryview(self._held)[start - self._held_start : stop - self._held_start]

    def _load(self, start: int, stop: int) -> None:
        ahead, held_stop = self._ahead, self._held_start + len(self._held)
        if not held_stop <= start <= (ahead[-1].stop if ahead else held_stop):
            self._run = 0
            ahead.clear()
        while ahead and ahead[0].stop <= start:
            ahead.popleft()
        reach = max(stop, min(start + _GROWTH * self._run, self.ahead_until), 0 if start else HEAD_BYTES)
        if (reach := min(reach, self._size)) > start + PIECE_BYTES:
            reach = min(reach, start + PIECE_BYTES + allowance_ahead(self))
        first = ahead.popleft() if ahead else None
        first_stop = first.stop if first else min(reach, max(stop, start + _SMALLEST_AHEAD), start + PIECE_BYTES)
        self._request_ahead(ahead[-1].stop if ahead else first_stop, reach)
        try:
            data = first.data.result() if first else self._fetcher.fetch(start, first_stop)
        except BaseException:
            ahead.clear()
            raise
        self._held, self._held_start = data, first.start if first else start

    def _request_ahead(self, start: int, reach: int) -> None:
        end = min(self.ahead_until, self._size)
        while start < reach:
            stop = min(start + PIECE_BYTES, reach)
            # Once requests have their full size, they keep it.
            if stop - start < (PIECE_BYTES if self._run > PIECE_BYTES else _SMALLEST_AHEAD) and stop < end:
                return
            self._ahead.append(_Piece(start, stop, in_background(partial(self._fetcher.fetch, start, stop))))
            start = stop


def allowance_ahead(file: object) -> int:
    """How many bytes `file` may fetch before they are read. From now until it is closed, it counts as reading ahead."""
    _reading_ahead.add(file)
    return max(_AHEAD_IN_ALL_BYTES // max(len(_reading_ahead), 1), _LEAST_AHEAD_BYTES)


def limit_read_ahead(file: Any, offset: int) -> None:
    """Has nothing beyond `offset` fetched before it is asked for."""
    if isinstance(file, RemoteFile):
        file.ahead_until = offset
