"""A user's own format, given as a function that reads one record from a file."""

from __future__ import annotations

import io
import os
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import islice, pairwise
from typing import Any

import numpy as np

from feedline.formats.columns.blocks import BLOCK_BYTES, Array, Block, ListBlock, Rows, object_array
from feedline.formats.errors import InvalidArgumentError, RemoteFileError, is_system_failure
from feedline.formats.records.format import OnDamage, Place, RecordsIterator, warn_once
from feedline.formats.records.framing import Table
from feedline.formats.records.index_files import IndexFile
from feedline.formats.records.stream_format import Findings, Found, StreamFormat, resume_at
from feedline.formats.storage.byte_streams import ByteWindow, StreamDamage
from feedline.formats.storage.compression import detect_compression, suffix_compression
from feedline.formats.storage.signatures import refuse_unsupported

_MOST_RECORDS = 1024
# An index is known by where these first records end, since a function's name says little about what it does.
_TELLING_RECORDS = 16
_LINE_FEED = re.compile(b"\n")


class RecordFile(io.BufferedIOBase):
    """What the function is given. It can seek, but not to before the record's start, where its window stays."""

    def __init__(self, window: ByteWindow, max_bytes: int) -> None:
        self._window, self._max_bytes = window, max_bytes
        self.used = 0
        # Kept, since the function may catch it.
        self.failure: Exception | None = None
        self.short_read: tuple[int, int] | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._window.offset + self.used

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        used = offset + (self.used if whence == os.SEEK_CUR else -self._window.offset)
        if used < 0 or whence == os.SEEK_END:
            raise self._failed(InvalidArgumentError("read_record can seek only from its record's start onwards"))
        self.used = int(used)
        return self.tell()

    def peek(self, size: int = 0) -> bytes:
        return bytes(self._reaching(self.used + 1)[self.used : self.used + max(size, 1024)])

    def read(self, size: int | None = -1) -> bytes:
        start, data = self.used, self._window.data
        stop = sys.maxsize if size is None or size < 0 else start + int(size)
        if stop > len(data):
            data = self._reaching(stop)
            if len(data) < stop < sys.maxsize:
                self.short_read = stop - start, max(len(data) - start, 0)
        piece = bytes(data[start:stop])
        self.used += len(piece)
        return piece

    read1 = read

    def readline(self, size: int | None = -1) -> bytes:
        stop = sys.maxsize if size is None or size < 0 else self.used + size
        searched, data = self.used, self._window.data
        while not (found := _LINE_FEED.search(data, searched, stop)) and len(data) < stop and not self._window.at_end:
            searched = max(len(data), self.used)
            data = self._reaching(searched + 1)
        return self.read(max((found.end() if found else min(stop, len(data))) - self.used, 0))

    def _reaching(self, stop: int) -> memoryview:
        """The window's data, with at least `stop` bytes if there are so many."""
        try:
            if len(self._window.need(min(stop, self._max_bytes + 2))) > self._max_bytes + 1:
                raise _too_long(self._max_bytes)
        except Exception as error:
            raise self._failed(error) from None
        return self._window.data

    def _failed(self, error: Exception) -> Exception:
        self.failure = error
        return error


def _too_long(limit: int) -> StreamDamage:
    return StreamDamage(f"it is longer than max_record_bytes={limit}; raise that if the file is sound")


@dataclass(frozen=True)
class CustomFormat(StreamFormat):
    read_record: Callable[[Any], Any]
    # The function's, for messages and indexes.
    name: str
    compression_type: str | None = None
    # Of the file that is being read.
    path: str = field(default="", compare=False)

    @property
    def record_type(self) -> None:
        return None

    def settings(self) -> dict[str, Any]:
        return {"format": "read_record"}

    def read(self, path: str, place: Place | None, on_damage: OnDamage) -> RecordsIterator:
        return StreamFormat.read(replace(self, path=path), path, place, on_damage)

    def _detect_compression(self, path: str, head: bytes) -> str:
        # Records may start with any bytes, and zlib has only two of its own, so its name must agree.
        found = detect_compression(head)
        return "" if found == "ZLIB" and suffix_compression(path) != found else found

    def _block(self, records: Array) -> Block:
        return ListBlock(records.tolist())

    def _scan(self, window: ByteWindow, offset: int) -> Findings:
        resume_at(window, offset)
        file, most = RecordFile(window, self.max_record_bytes), 1
        records: list[Any] = []
        ends: list[int] = []
        try:
            while (window.data or window.need(1)) and (record := self.next_record(file, window)) is not None:
                records.append(record)
                ends.append(window.offset)
                if len(records) == most or window.offset - offset >= BLOCK_BYTES:
                    yield Found(object_array(records), np.array(ends, np.int64))
                    records, ends, offset, most = [], [], window.offset, min(4 * most, _MOST_RECORDS)
        except Exception:
            yield Found(object_array(records), np.array(ends, np.int64))
            raise
        yield Found(object_array(records), np.array(ends, np.int64))

    def next_record(self, file: RecordFile, window: ByteWindow) -> Any:
        file.used, file.short_read = 0, None
        try:
            record = self.read_record(file)
        except Exception as error:
            if file.failure is None and not (is_system_failure(error) or isinstance(error, RemoteFileError)):
                if not window.offset:
                    refuse_unsupported(bytes(window.data[:256]))
                cause = ", where the file ends," if file.short_read else ""
                raise StreamDamage(f"at byte {window.offset:,}{cause} {self.name} raised {error!r:.300}") from error
            raise file.failure or error from None
        if file.failure is not None:
            raise file.failure
        if file.short_read and self.path:
            warn_once(
                f"At the end of {self.path}, {self.name} asked for {file.short_read[0]:,} bytes and got "
                f"{file.short_read[1]:,}. If that means that the file is cut short, have the function raise an error."
            )
        if record is None:
            return None
        if not file.used:
            raise InvalidArgumentError(
                f"{self.name} returned a record and read nothing; it must return None at the end"
            )
        if file.used > self.max_record_bytes:
            raise _too_long(self.max_record_bytes)
        if not window.advance(file.used):
            raise StreamDamage(f"{self.name} sought beyond the end of the file, which may be cut short")
        return record


@dataclass(frozen=True)
class CustomFraming:
    format: CustomFormat
    records_before = 0

    def table(self, path: str, folder: str | None) -> Table:
        with closing(self.format.read(path, None, lambda _: None)) as blocks:
            places = (place_after(row) for block, place_after in blocks for row in range(len(block)))
            ends = [place[1] for place in islice(places, _TELLING_RECORDS)]
        return IndexFile(path, [self.format.name, ends], folder, self._find_offsets)

    def _find_offsets(self, path: str) -> Rows:
        return np.concatenate([[0], *replace(self.format, path=path).record_ends(path)])

    def cut(self, data: Array, ends: Rows, paths: Sequence[str], origins: Rows, offsets: Rows) -> Block | None:
        records = []
        for (start, stop), offset in zip(pairwise([0, *ends.tolist()]), offsets.tolist(), strict=True):
            window = ByteWindow.over(data.data[start:stop], offset)
            try:
                record = self.format.next_record(RecordFile(window, self.format.max_record_bytes), window)
            except StreamDamage:
                return None
            if record is None or window.data or stop > len(data):
                return None
            records.append(record)
        return ListBlock(records).located(origins)
