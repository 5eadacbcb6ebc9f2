"""Text files, one record a line. Lines are numbered as an editor numbers them, so skipped header lines count."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

from feedline.formats.blocks import object_array
from feedline.formats.lines import TextLayout, check_encoding, pass_line
from feedline.formats.records import DEFAULT_MAX_RECORD_BYTES
from feedline.formats.stream_format import Dropped, Run, Scan, StreamFormat, resume_at
from feedline.formats.streams import Window


@dataclass(frozen=True)
class TextFormat(StreamFormat):
    unit: ClassVar[str] = "line"

    compression_type: str | None = None
    encoding: str | None = "utf-8"
    skip_header_lines: int = 0
    max_record_bytes: int = DEFAULT_MAX_RECORD_BYTES
    # For formats built on lines. Blank ones are counted, as header lines are.
    skip_blank_lines: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "encoding", check_encoding(self.encoding))
        self._check_integer("skip_header_lines", 0)

    def settings(self) -> dict[str, Any]:
        return {"format": "text", "encoding": self.encoding, "skip_header_lines": self.skip_header_lines}

    def _scan(self, window: Window, offset: int) -> Scan:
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
                blank = _blank_rows(lines) - set(rejected) if self.skip_blank_lines else set()
                for row in sorted({*range(headers), *rejected, *blank}):
                    yield Run(records[start:row], ends[start:row])
                    yield self._dropped(lines[row], layout, unwanted=row < headers or row in blank)
                    start = row + 1
                yield Run(records[start:], ends[start:])
                window.advance(int(ends[-1]) - window.offset)
            if window.at_end:
                return
            if len(window.data) < longest_wait:
                window.fill(longest_wait)
            else:
                yield self._too_long()
                headers_left = max(headers_left - 1, 0)
                pass_line(window, layout)

    def _dropped(self, line: Any, layout: TextLayout, unwanted: bool) -> Dropped:
        if isinstance(line, bytes) and len(line) > self.max_record_bytes:
            return self._too_long()
        return Dropped(None if unwanted else _undecodable(line, layout))


def _blank_rows(lines: list[Any]) -> set[int]:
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
