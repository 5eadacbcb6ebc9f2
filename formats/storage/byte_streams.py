"""The bytes of a file, read forwards through a window."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from types import SimpleNamespace
from typing import Any, Protocol

import numpy as np

from feedline.formats.columns.blocks import BLOCK_BYTES
from feedline.formats.errors import DataLossError, UnsupportedFileError
from feedline.formats.storage.files import open_file
from feedline.formats.storage.remote_file import limit_read_ahead

# Small, so that opening many files at once does not delay the first batch.
FIRST_READ_BYTES = 1 << 15
# The first step beyond the bytes that are wanted, to find the end of their last record.
_OVERSHOOT_BYTES = 1 << 12


class StreamDamage(Exception):
    """No more bytes can be had. The reader adds the file and record, and reports a `DataLossError`."""

    reported_as: type[DataLossError] = DataLossError


class UnsupportedData(StreamDamage):
    """No more bytes can be had, though they may be sound."""

    reported_as = UnsupportedFileError


class ByteStream(Protocol):
    def read_into(self, target: memoryview) -> int:
        """Reads some bytes and returns their count, which is 0 only at the end."""

    def skip(self, count: int) -> int:
        """Passes over `count` bytes, or as many as there are, and returns how many."""

    def close(self) -> None: ...


class FileStream:
    """A file's bytes as they are stored."""

    def __init__(self, path: str) -> None:
        self._file: Any = open_file(path)
        try:
            self._size: int = self._file.seek(0, os.SEEK_END)
            self.rewind()
        except BaseException:
            self._file.close()
            raise

    def rewind(self) -> None:
        self._position: int = self._file.seek(0)

    def wanted_until(self, offset: int) -> None:
        limit_read_ahead(self._file, offset + _OVERSHOOT_BYTES)

    def read(self, size: int) -> bytes:
        data: bytes = self._file.read(size)
        self._passed(len(data))
        return data

    def read_into(self, target: memoryview) -> int:
        return self._passed(self._file.readinto(target))

    def cached(self, offset: int, most: int) -> tuple[int, int] | None:
        """The descriptor, and how many of `most` bytes follow `offset`, if the system has the last of them in memory.

        They can then be read out of order, which would defeat the read-ahead of a disk or a mounted bucket.
        """
        count = min(most, self._size - offset)
        try:
            descriptor = self._file.fileno()
            found = count > 0 and os.preadv(descriptor, [bytearray(1)], offset + count - 1, os.RWF_NOWAIT)
        except (OSError, AttributeError):
            return None
        return (descriptor, count) if found else None

    def for_arrow(self) -> Any:
        """The file from its start, for Arrow to read and close. It needs the GIL only to read a remote one."""
        import pyarrow

        self.rewind()
        with suppress(OSError):
            return pyarrow.OSFile(f"/proc/self/fd/{self._file.fileno()}")
        return pyarrow.PythonFile(SimpleNamespace(read=self.read, closed=False, close=lambda: None), "r")

    def skip(self, count: int) -> int:
        count = max(0, min(count, self._size - self._position))
        self._position = self._file.seek(self._position + count)
        return count

    def close(self) -> None:
        self._file.close()

    def _passed(self, count: int) -> int:
        if not count and self._position < self._size:
            raise StreamDamage(f"the file had {self._size:,} bytes when it was opened, and shrank while being read")
        self._position += count
        return count


class _Ended:
    def read_into(self, target: memoryview) -> int:
        return 0

    def skip(self, count: int) -> int:
        return 0

    def close(self) -> None:
        pass


class ByteWindow:
    """The bytes that were read from a stream and not yet used.

    `data` starts at `offset` in the stream, and is overwritten by the next `fill`. `at_end` says that nothing follows.
    """

    def __init__(self, stream: ByteStream) -> None:
        self.data = self._buffer = memoryview(bytearray())
        self.offset = 0
        self.at_end = False
        # Beyond this offset, `fill` goes on in steps that start small.
        self.wanted_until = sys.maxsize
        self._stream = stream
        self._given_away = False
        self._read_bytes = FIRST_READ_BYTES
        self._damage: StreamDamage | None = None

    @staticmethod
    def over(data: memoryview, offset: int = 0) -> ByteWindow:
        """A window on bytes that were read already, after which nothing follows."""
        window = ByteWindow(_Ended())
        window.data, window.offset, window.at_end = data, offset, True
        return window

    def fill(self, wanted: int = 0) -> None:
        """Reads more, working towards `wanted` bytes in all.

        Damage is raised by the call after the one that met it, so that the bytes before it get used.
        """
        if self._damage:
            raise self._damage
        held = len(self.data)
        # `wanted` may come from the file, so memory grows only as the bytes really arrive.
        count = max(self._read_bytes, min(wanted, max(2 * held, len(self._buffer))) - held)
        self._read(min(count, abs(self.wanted_until - self.offset - held) + _OVERSHOOT_BYTES))
        self._read_bytes = min(4 * self._read_bytes, BLOCK_BYTES)

    def peek(self, size: int) -> memoryview:
        """The next `size` bytes, or as many as can be had."""
        if len(self.data) < size and not self.at_end and not self._damage:
            self._read(size - len(self.data))
        return self.data[:size]

    def need(self, size: int, *, read_ahead: bool = True) -> memoryview:
        """The next `size` bytes, or fewer at the end. Unlike `peek`, it raises any damage that lies in the way."""
        if not read_ahead:
            self.peek(size)
        while len(self.data) < size and not self.at_end:
            self.fill(size)
        return self.data[:size]

    def cached(self, most: int) -> tuple[int, int] | None:
        """`FileStream.cached` from `offset` on, if the stream is a plain file."""
        return self._stream.cached(self.offset, most) if isinstance(self._stream, FileStream) else None

    def give_away(self) -> memoryview:
        """`data`, which will not be overwritten: the next read goes to a new buffer."""
        self._given_away = True
        return self.data

    def advance(self, count: int) -> bool:
        """Passes over `count` bytes, which may go beyond `data`. False if the stream ends first."""
        beyond = count - len(self.data)
        self.data = self.data[count:]
        self.offset += count
        if beyond > 0 and self._damage:
            raise self._damage
        return beyond <= 0 or self._stream.skip(beyond) == beyond

    def _read(self, count: int) -> None:
        filled, size = len(self.data), len(self.data) + count
        if self._given_away or size > len(self._buffer):
            self._given_away = False
            # Some room to spare, because what is left over differs from read to read.
            self._buffer = np.empty(size + min(size // 8, BLOCK_BYTES), np.uint8).data
        self._buffer[:filled] = self.data
        try:
            while filled < size and not self.at_end:
                arrived = self._stream.read_into(self._buffer[filled:size])
                filled += arrived
                self.at_end = not arrived
        except StreamDamage as damage:
            self._damage = damage
        self.data = self._buffer[:filled]
