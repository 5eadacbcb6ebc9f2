"""JSON Lines: the lines of a text file that are not blank, each decoded into a dict.

A place is `[records before, the place in the text]`.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np

from feedline.formats import kernels
from feedline.formats.columns.blocks import Array, Block, Rows, object_array
from feedline.formats.columns.stacking import types_of
from feedline.formats.errors import BadRowError, DataLossError, InvalidArgumentError
from feedline.formats.json_lines.rows import MAX_DEPTH, row_decoder
from feedline.formats.records.format import (
    LARGE_PIECE_BYTES,
    OnDamage,
    Place,
    Reader,
    RecordFormat,
    Records,
    RecordsIterator,
)
from feedline.formats.records.parts import Part
from feedline.formats.records.stream_format import Dropped, Findings, Found
from feedline.formats.storage.byte_streams import ByteWindow
from feedline.formats.text import LineFraming, TextFormat
from feedline.formats.text_layout import Lines, TextLayout


@dataclass(frozen=True)
class JsonLinesFormat(RecordFormat):
    compression_type: str | None = None
    encoding: str = "utf-8"
    columns: tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        if self.encoding is None:
            raise InvalidArgumentError("JSON is text, so encoding cannot be None; TextLineDataset gives lines as bytes")
        super().__post_init__()

    def lines(self, kind: type[_JsonText]) -> _JsonText:
        shared: dict[str, Any] = {"max_record_bytes": self.max_record_bytes, "parsers": self.parsers}
        return kind(self.compression_type, self.encoding, columns=self.columns, **shared)

    def settings(self) -> dict[str, Any]:
        return self.lines(_JsonText).settings() | ({} if self.columns is None else {"columns": list(self.columns)})

    def read(self, path: str, place: Place | None, on_damage: OnDamage) -> RecordsIterator:
        return self._objects(partial(self.lines(_DecodedLines).read, path), list, place, on_damage)

    def read_part(self, path: str, part: Part, place: Place | None, on_damage: OnDamage) -> RecordsIterator:
        if part.numbered:
            return super().read_part(path, part, place, on_damage)
        # Only the part's own lines are decoded, and only they are counted.
        read_lines = partial(self.lines(_JsonText).read_part, path, part)
        return self._objects(read_lines, row_decoder(self.columns).rows, place, on_damage)

    def entry_gap(self, path: str, numbered: bool) -> int | None:
        return self.lines(_JsonText).entry_gap(path, numbered)

    def _objects(
        self, read_lines: Reader, rows_of: Callable[[list[Any]], list[Any]], place: Place | None, on_damage: OnDamage
    ) -> RecordsIterator:
        passed, *text_place = place or [0]
        decoder = row_decoder(self.columns)

        def drop(error: DataLossError) -> None:
            nonlocal passed
            on_damage(error)
            passed += 1

        with closing(read_lines(text_place or None, drop)) as blocks:
            for lines, place_after in blocks:
                rows, start = rows_of(lines.elements()), 0
                for stop in [*_bad_rows(rows), len(rows)]:
                    if start < stop:
                        block = decoder.block(rows[start:stop]).located(lines.slice(start, stop).origins)
                        yield Records(block, partial(_place_after, passed, place_after, start))
                    start, passed = stop + 1, passed + stop - start
                    if stop < len(rows):
                        drop(BadRowError(f"{lines.origin(stop)}: {rows[stop]}"))


def _place_after(passed: int, text_place_after: Callable[[int], Place], start: int, row: int) -> Place:
    return [passed + int(row) + 1, *text_place_after(start + row)]


def _bad_rows(rows: list[Any]) -> list[int]:
    return (
        [number for number, row in enumerate(rows) if type(row) is ValueError] if ValueError in types_of(rows) else []
    )


@dataclass(frozen=True)
class _JsonText(TextFormat):
    """The lines as `RowDecoder` takes them."""

    skip_blank_lines: bool = True
    columns: tuple[str, ...] | None = None

    def settings(self) -> dict[str, Any]:
        return {"format": "json lines", "encoding": self.encoding}

    def split(self, layout: TextLayout, data: memoryview, final: bool) -> Lines:
        if layout.encoding != "utf-8" or layout.lone_return_ends_line:
            return super().split(layout, data, final)
        lines, ends, rejected = kernels.split_json_lines(data, self.max_record_bytes, final, MAX_DEPTH)
        return Lines(lines, np.frombuffer(ends, np.int64), rejected)


class _DecodedLines(_JsonText):
    """Its records are what `RowDecoder` makes of the lines."""

    def _scan(self, window: ByteWindow, offset: int) -> Findings:
        findings = super()._scan(window, offset)
        # Decoding holds the GIL, so more threads would only keep the one that decompresses waiting for it.
        if "t" not in sys.abiflags:
            return map(self._decoded, findings)
        return self.parsers.map(self._decoded, findings, _is_large)

    def _decoded(self, found: Found | Dropped) -> Found | Dropped:
        if isinstance(found, Dropped) or not isinstance(found.records, np.ndarray):
            return found
        return found._replace(records=object_array(row_decoder(self.columns).rows(found.records.tolist())))


def _is_large(found: Found | Dropped) -> bool:
    return isinstance(found, Found) and len(found.ends) > 1 and found.ends[-1] - found.ends[0] >= LARGE_PIECE_BYTES


class _IndexedLines(_JsonText):
    # An index does not count blank lines, so errors cannot give a line's number.
    unit: ClassVar[str] = "record"

    def _scan(self, window: ByteWindow, offset: int) -> Findings:
        return (found for found in super()._scan(window, offset) if isinstance(found, Found) or found.problem)


class JsonLinesFraming(LineFraming):
    """Random access. Blank lines belong to the span of the record that follows them."""

    def __init__(self, rows: JsonLinesFormat) -> None:
        super().__init__(rows.lines(_IndexedLines))
        self._columns = rows.columns

    def cut(self, data: Array, ends: Rows, paths: Sequence[str], origins: Rows, offsets: Rows) -> Block | None:
        if (lines := super().cut(data, ends, paths, origins, offsets)) is None:
            return None
        decoder = row_decoder(self._columns)
        rows = decoder.rows(lines.elements())
        if bad := _bad_rows(rows):
            raise BadRowError(f"{lines.origin(bad[0])}: {rows[bad[0]]}")
        return decoder.block(rows).located(origins)

    def _lines(self, layout: TextLayout, data: Array, ends: Rows) -> list[Any] | None:
        found = self.format.split(layout, data.data, True)
        filled = [row for row, line in enumerate(found.lines) if line and not line.isspace()]
        sound = not found.rejected and np.array_equal(found.ends[filled], ends)
        return [found.lines[row] for row in filled] if sound else None
