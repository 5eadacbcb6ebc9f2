"""Text files, one record a line. Lines are numbered as an editor numbers them, so skipped header lines count."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np

from feedline.formats import kernels
from feedline.formats.columns.blocks import Array, Block, Rows, StringBlock, object_array
from feedline.formats.columns.packed import PackedBlock, PackedText
from feedline.formats.records.framing import Table
from feedline.formats.records.index_files import IndexFile
from feedline.formats.records.parts import Part
from feedline.formats.records.stream_format import Dropped, EnterableFormat, Findings, Found, Spans, resume_at
from feedline.formats.storage.byte_streams import ByteWindow, FileStream, StreamDamage
from feedline.formats.text_layout import Lines, TextLayout, check_encoding, pass_line


@dataclass(frozen=True)
class TextFormat(EnterableFormat):
    unit: ClassVar[str] = "line"
    knows_numbers: ClassVar[bool] = False

    compression_type: str | None = None
    encoding: str | None = "utf-8"
    skip_header_lines: int = 0
    # For formats built on lines. Blank ones are counted, as header lines are.
    skip_blank_lines: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "encoding", check_encoding(self.encoding))
        self._check_integer("skip_header_lines", 0)

    @property
    def record_type(self) -> type:
        return bytes if self.encoding is None else str

    def settings(self) -> dict[str, Any]:
        return {"format": "text", "encoding": self.encoding, "skip_header_lines": self.skip_header_lines}

    def split(self, layout: TextLayout, data: memoryview, final: bool) -> Lines:
        return layout.split(data, self.max_record_bytes, final)

    def _scan(self, window: ByteWindow, offset: int) -> Findings:
        layout = TextLayout.detect(window, self.encoding)
        resume_at(window, offset or layout.mark_bytes)
        yield from self._lines_from(window, layout, 0 if offset else self.skip_header_lines)

    def _scan_part(self, window: ByteWindow, part: Part, offset: int) -> Findings:
        try:
            window.wanted_until = 0
            layout = TextLayout.detect(window, self.encoding)
            resume_at(window, offset or layout.mark_bytes)
            if part.start and not offset:
                self._enter(window, layout, part)
            window.wanted_until = part.stop
            headers = 0 if offset or part.start else self.skip_header_lines
            yield from self._lines_from(window, layout, headers, part.stop, numbered=not part.start)
        except StreamDamage as damage:
            yield Dropped(str(damage), start=window.offset if part.start else None, damage=damage)

    def _enter(self, window: ByteWindow, layout: TextLayout, part: Part) -> None:
        """Moves to the first line that starts in `part`, or beyond it. Header lines are the first part's."""
        for _ in range(self.skip_header_lines):
            if window.offset >= part.stop or (window.at_end and not window.data):
                return
            pass_line(window, layout, part.stop)
        if window.offset < part.start:
            # From the code unit before, which may be the end of a line.
            width = len(layout.line_feed)
            resume_at(window, (part.start - 1) // width * width - window.offset)
            window.wanted_until = part.stop
            pass_line(window, layout, part.stop)

    def _lines_from(
        self, window: ByteWindow, layout: TextLayout, headers_left: int, stop: int = sys.maxsize, numbered: bool = True
    ) -> Findings:
        """The header lines, and the others that start before `stop`."""
        # A line with no end in this many bytes is too long, even if a CR and part of an LF are among them.
        longest_wait = self.max_record_bytes + 2 * len(layout.line_feed)
        while window.offset < stop or headers_left:
            if not headers_left and not self.skip_blank_lines:
                yield from self._sound_lines(window, layout, stop, numbered)
                if window.offset >= stop:
                    return
            lines, ends, rejected = self.split(layout, window.data, window.at_end)
            if lines:
                ends, headers = ends + window.offset, min(headers_left, len(lines))
                if (count := max(headers, int(np.searchsorted(ends, stop)) + (window.offset < stop))) < len(lines):
                    lines, ends, rejected = lines[:count], ends[:count], [row for row in rejected if row < count]
                records = object_array(lines)
                start_of = partial(_start_of, None if numbered else window.offset, ends)
                headers_left -= headers
                start = 0
                blank = _blank_line_rows(lines) - set(rejected) if self.skip_blank_lines else set()
                for row in sorted({*range(headers), *rejected, *blank}):
                    yield Found(records[start:row], ends[start:row], start=start_of(start))
                    problem = self._problem(lines[row], layout, unwanted=row < headers or row in blank)
                    yield Dropped(problem, start=start_of(row))
                    start = row + 1
                yield Found(records[start:], ends[start:], start=start_of(start))
                window.advance(int(ends[-1]) - window.offset)
            if window.at_end or (window.offset >= stop and not headers_left):
                return
            if len(window.data) < longest_wait:
                window.fill(longest_wait)
            else:
                yield Dropped(self._too_long(), start=None if numbered else window.offset)
                headers_left = max(headers_left - 1, 0)
                pass_line(window, layout)

    def _sound_lines(self, window: ByteWindow, layout: TextLayout, stop: int, numbered: bool) -> Findings:
        """The whole lines in the window up to the first bad one, left as spans until they are delivered."""
        if layout.encoding not in ("utf-8", None) or layout.lone_return_ends_line:
            return
        packed = kernels.find_sound_lines(window.data, self.max_record_bytes, layout.encoding is not None)
        ends, sizes = (np.frombuffer(numbers, np.int64) for numbers in packed)
        if count := min(len(ends), int(np.searchsorted(ends, stop - window.offset)) + 1):
            kind = PackedBlock if layout.encoding is None else PackedText
            spans = Spans(window.give_away(), np.append(0, ends[: count - 1]), sizes[:count], kind)
            yield Found(spans, ends[:count] + window.offset, start=None if numbered else window.offset)
            window.advance(int(ends[count - 1]))

    def _problem(self, line: Any, layout: TextLayout, unwanted: bool) -> str | None:
        if isinstance(line, bytes) and len(line) > self.max_record_bytes:
            return self._too_long()
        return None if unwanted else _undecodable(line, layout)


def _start_of(first: int | None, ends: Rows, row: int) -> int | None:
    return int(ends[row - 1]) if row and first is not None else first


def _blank_line_rows(lines: list[Any]) -> set[int]:
    return {row for row, line in enumerate(lines) if not line or line.isspace()}


def _undecodable(line: bytes, layout: TextLayout) -> str:
    detail = ""
    try:
        line.decode(layout.encoding or "utf-8")
    except UnicodeDecodeError as error:
        detail = f" ({error.reason}: {line[error.start : error.end]!r} at byte {error.start + 1} of the line)"
    if layout.mark_bytes:
        remedy = "the file's byte order mark names that encoding, so mend the line"
    else:
        remedy = 'pass the encoding that the file was saved in, such as encoding="cp1252"'
    return f"it is not valid {layout.encoding}{detail}; {remedy}. TextLineDataset gives bytes with encoding=None"


@dataclass(frozen=True)
class LineFraming:
    format: TextFormat
    _layouts: dict[str, TextLayout] = field(default_factory=dict)

    @property
    def records_before(self) -> int:
        return self.format.skip_header_lines

    def table(self, path: str, folder: str | None) -> Table:
        # The file may have changed, and another process may have indexed it already.
        self._layouts.pop(path, None)
        return IndexFile(path, self.format.settings(), folder, self._find_offsets)

    def _find_offsets(self, path: str) -> Rows:
        ends = replace(self.format, skip_header_lines=0).record_ends(path)
        offsets = np.concatenate([[self._layout(path).mark_bytes], *ends])
        return offsets[min(self.records_before, len(offsets) - 1) :]

    def cut(self, data: Array, ends: Rows, paths: Sequence[str], origins: Rows, offsets: Rows) -> Block | None:
        layouts = {self._layout(path)._replace(mark_bytes=0) for path in set(paths)}
        if len(layouts) == 1 and (lines := self._lines(layouts.pop(), data, ends)) is not None:
            return StringBlock(object_array(lines), origins)
        # Files differ in encoding, or a line without an end ran into the next.
        lines = []
        for path, line in zip(paths, np.split(data, ends[:-1]), strict=True):
            if (one := self._lines(self._layout(path), line, np.array([len(line)]))) is None:
                return None
            lines += one
        return StringBlock(object_array(lines), origins)

    def _lines(self, layout: TextLayout, data: Array, ends: Rows) -> list[Any] | None:
        found = self.format.split(layout, data.data, True)
        return found.lines if not found.rejected and np.array_equal(found.ends, ends) else None

    def _layout(self, path: str) -> TextLayout:
        if path not in self._layouts:
            with closing(FileStream(path)) as stream:
                self._layouts[path] = TextLayout.detect(ByteWindow(stream), self.format.encoding)
        return self._layouts[path]
