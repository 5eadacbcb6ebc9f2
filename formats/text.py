"""Text files, one record a line. Lines are numbered as an editor numbers them, so skipped header lines count."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np

from feedline.formats.columns.blocks import Array, Block, Rows, StringBlock, object_array
from feedline.formats.records.framing import Table
from feedline.formats.records.index_files import IndexFile
from feedline.formats.records.stream_format import Dropped, Findings, Found, StreamFormat, resume_at
from feedline.formats.storage.byte_streams import ByteWindow, FileStream
from feedline.formats.text_layout import TextLayout, check_encoding, pass_line


@dataclass(frozen=True)
class TextFormat(StreamFormat):
    unit: ClassVar[str] = "line"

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

    def _scan(self, window: ByteWindow, offset: int) -> Findings:
        layout = TextLayout.detect(window, self.encoding)
        resume_at(window, offset or layout.mark_bytes)
        headers_left = 0 if offset else self.skip_header_lines
        # A line with no end in this many bytes is too long, even if a CR and part of an LF are among them.
        longest_wait = self.max_record_bytes + 2 * len(layout.line_feed)
        while True:
            lines, ends, rejected = layout.split(window.data, self.max_record_bytes, window.at_end)
            if lines:
                records, ends = object_array(lines), ends + window.offset
                headers = min(headers_left, len(lines))
                headers_left -= headers
                start = 0
                blank = _blank_line_rows(lines) - set(rejected) if self.skip_blank_lines else set()
                for row in sorted({*range(headers), *rejected, *blank}):
                    yield Found(records[start:row], ends[start:row])
                    yield self._dropped(lines[row], layout, unwanted=row < headers or row in blank)
                    start = row + 1
                yield Found(records[start:], ends[start:])
                window.advance(int(ends[-1]) - window.offset)
            if window.at_end:
                return
            if len(window.data) < longest_wait:
                window.fill(longest_wait)
            else:
                yield Dropped(self._too_long())
                headers_left = max(headers_left - 1, 0)
                pass_line(window, layout)

    def _dropped(self, line: Any, layout: TextLayout, unwanted: bool) -> Dropped:
        if isinstance(line, bytes) and len(line) > self.max_record_bytes:
            return Dropped(self._too_long())
        return Dropped(None if unwanted else _undecodable(line, layout))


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

    def cut(self, data: Array, ends: Rows, paths: Sequence[str], origins: Rows) -> Block | None:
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
        found = layout.split(data.data, self.format.max_record_bytes, True)
        return found.lines if not found.rejected and np.array_equal(found.ends, ends) else None

    def _layout(self, path: str) -> TextLayout:
        if path not in self._layouts:
            with closing(FileStream(path)) as stream:
                self._layouts[path] = TextLayout.detect(ByteWindow(stream), self.format.encoding)
        return self._layouts[path]
