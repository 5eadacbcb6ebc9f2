"""Files of equally long records, between an optional header and footer."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from feedline.formats.columns.blocks import Array, Block, Rows
from feedline.formats.columns.packed import record_block
from feedline.formats.errors import DataLossError, InvalidArgumentError
from feedline.formats.records.framing import Table
from feedline.formats.records.parts import Part
from feedline.formats.records.stream_format import Dropped, EnterableFormat, Findings, Found, Spans, resume_at
from feedline.formats.storage.byte_streams import ByteWindow, StreamDamage
from feedline.formats.storage.compression import detect_compression, suffix_compression
from feedline.formats.storage.files import file_size, file_version


@dataclass(frozen=True)
class FixedLengthFormat(EnterableFormat):
    knows_numbers: ClassVar[bool] = True

    record_bytes: int
    header_bytes: int = 0
    footer_bytes: int = 0
    compression_type: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_integer("record_bytes", 1)
        self._check_integer("header_bytes", 0)
        self._check_integer("footer_bytes", 0)
        if self.record_bytes > self.max_record_bytes:
            raise InvalidArgumentError(
                f"record_bytes={self.record_bytes} is more than max_record_bytes={self.max_record_bytes}; raise that"
            )

    def settings(self) -> dict[str, Any]:
        return {
            "format": "fixed_length",
            "record_bytes": self.record_bytes,
            "header_bytes": self.header_bytes,
            "footer_bytes": self.footer_bytes,
        }

    def _detect_compression(self, path: str, head: bytes) -> str:
        # Records may start with any bytes, so the name must agree.
        named = suffix_compression(path)
        return named if named and named == detect_compression(head) else ""

    def _scan_part(self, window: ByteWindow, part: Part, offset: int) -> Findings:
        size, header = self.record_bytes, self.header_bytes
        whole = max((part.size - header - self.footer_bytes) // size, 0)
        first, last = (min(max(-((header - cut) // size), 0), whole) for cut in (part.start, part.stop))
        if first and not offset:
            yield Dropped(None, first)
            offset = header + first * size
        # The last part goes on to the end, and reports what is left over.
        if part.stop == part.size:
            yield from self._scan(window, offset)
        elif first < last:
            window.wanted_until = header + last * size + self.footer_bytes
            yield from self._scan(window, offset, header + last * size)

    def _scan(self, window: ByteWindow, offset: int, stop: int = sys.maxsize) -> Findings:
        size = self.record_bytes
        if offset:
            resume_at(window, offset)
        elif not window.advance(self.header_bytes):
            raise StreamDamage(f"the file is shorter than header_bytes={self.header_bytes}")
        while not window.at_end and window.offset < stop:
            window.fill(size + self.footer_bytes)
            # The last bytes seen are held back, since they may turn out to be the footer.
            count = min(len(window.data) - self.footer_bytes, stop - window.offset) // size
            if count > 0:
                starts = size * np.arange(count)
                yield Found(Spans(window.give_away(), starts, np.full(count, size)), starts + (window.offset + size))
                window.advance(count * size)
        if window.offset >= stop:
            return
        spare = len(window.data) - self.footer_bytes
        if spare < 0:
            raise StreamDamage(f"the file is too short for footer_bytes={self.footer_bytes}")
        if spare:
            raise StreamDamage(_partial_record(spare, size))


def _partial_record(spare: int, size: int) -> str:
    return (
        f"only {spare:,} of its {size:,} bytes are there; the file is cut short, or record_bytes, header_bytes, "
        "footer_bytes or compression_type is wrong"
    )


class PartialRecordError(DataLossError, TypeError):
    """`list(ds)` asks for the length first, and goes on to read only after a `TypeError`."""


@dataclass(frozen=True)
class FixedFraming:
    format: FixedLengthFormat
    records_before = 0

    def table(self, path: str, folder: str | None) -> Table:
        return _FixedTable(self.format, path)

    def check_whole(self, path: str, table: Table) -> None:
        size = self.format.record_bytes
        if table.count and (last := int(table.spans(np.array([table.count - 1]), False)[1][0])) < size:
            raise PartialRecordError(f"{path}, record {table.count}: {_partial_record(last, size)}")

    def cut(self, data: Array, ends: Rows, paths: Sequence[str], origins: Rows, offsets: Rows) -> Block | None:
        size = self.format.record_bytes
        if len(data) != size * len(ends):
            return None
        return record_block(data.data, ends - size, np.full(len(ends), size), origins)


class _FixedTable:
    """A partial last record counts, so that reaching it is an error and not a silent end."""

    def __init__(self, record_format: FixedLengthFormat, path: str) -> None:
        self.version, self._format = file_version(path), record_format
        self._body = file_size(path) - record_format.header_bytes - record_format.footer_bytes
        self.count = -(-self._body // record_format.record_bytes) if self._body >= 0 else 1

    def spans(self, rows: Rows, hold: bool) -> tuple[Rows, Rows]:
        size = self._format.record_bytes
        return rows * size + self._format.header_bytes, np.clip(self._body - rows * size, 0, size)
