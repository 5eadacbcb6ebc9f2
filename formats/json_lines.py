"""JSON Lines: the lines of a text file that are not blank, each decoded into a dict.

A place is `[records before, the place in the text]`.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np

from feedline.formats.columns.blocks import Array, Block, ListBlock, Rows
from feedline.formats.errors import BadRowError, DataLossError, InvalidArgumentError
from feedline.formats.records.format import OnDamage, Place, Reader, RecordFormat, Records, RecordsIterator
from feedline.formats.records.parts import Part
from feedline.formats.records.stream_format import Findings, Found
from feedline.formats.storage.byte_streams import ByteWindow
from feedline.formats.text import LineFraming, TextFormat
from feedline.formats.text_layout import TextLayout

# Well within Python's recursion limit, so that whether a line is read never depends on who is reading.
MAX_DEPTH = 100
# Decoded rows are many times the size of their text.
_ROWS_AT_ONCE = 512

_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_DEPTH_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_ONE_A_LINE = "JSON Lines has one whole object on each line, so convert a JSON array or indented JSON first"
_decode_start = json.JSONDecoder().raw_decode


@dataclass(frozen=True)
class JsonLinesFormat(RecordFormat):
    compression_type: str | None = None
    encoding: str = "utf-8"

    def __post_init__(self) -> None:
        if self.encoding is None:
            raise InvalidArgumentError("JSON is text, so encoding cannot be None; TextLineDataset gives lines as bytes")
        super().__post_init__()

    @property
    def lines(self) -> TextFormat:
        limit = self.max_record_bytes
        return TextFormat(self.compression_type, self.encoding, skip_blank_lines=True, max_record_bytes=limit)

    def settings(self) -> dict[str, Any]:
        return {"format": "json lines", "encoding": self.lines.encoding}

    def read(self, path: str, place: Place | None, on_damage: OnDamage) -> RecordsIterator:
        return self._decoded(partial(self.lines.read, path), place, on_damage)

    def read_part(self, path: str, part: Part, place: Place | None, on_damage: OnDamage) -> RecordsIterator:
        if part.numbered:
            return super().read_part(path, part, place, on_damage)
        # Only the part's own lines are decoded, and only they are counted.
        return self._decoded(partial(self.lines.read_part, path, part), place, on_damage)

    def entry_gap(self, path: str, numbered: bool) -> int | None:
        return self.lines.entry_gap(path, numbered)

    def _decoded(self, read_lines: Reader, place: Place | None, on_damage: OnDamage) -> RecordsIterator:
        passed, *text_place = place or [0]

        def drop(error: DataLossError) -> None:
            nonlocal passed
            on_damage(error)
            passed += 1

        with closing(read_lines(text_place or None, drop)) as blocks:
            for lines, place_after in blocks:
                start = 0
                while start < len(lines):
                    rows, error = _decode_lines(lines.slice(start, start + _ROWS_AT_ONCE))
                    if len(rows):
                        origins = lines.slice(start, start + len(rows)).origins
                        yield Records(rows.located(origins), partial(_place_after, passed, place_after, start))
                    start, passed = start + len(rows), passed + len(rows)
                    if error is not None:
                        drop(error)
                        start += 1


def _place_after(passed: int, text_place_after: Callable[[int], Place], start: int, row: int) -> Place:
    return [passed + int(row) + 1, *text_place_after(start + row)]


class _IndexedLines(TextFormat):
    # An index does not count blank lines, so errors cannot give a line's number.
    unit: ClassVar[str] = "record"

    def settings(self) -> dict[str, Any]:
        return JsonLinesFormat(encoding=str(self.encoding)).settings()

    def _scan(self, window: ByteWindow, offset: int) -> Findings:
        return (found for found in super()._scan(window, offset) if isinstance(found, Found) or found.problem)


class JsonLinesFraming(LineFraming):
    """Random access. Blank lines belong to the span of the record that follows them."""

    def __init__(self, lines: TextFormat) -> None:
        super().__init__(_IndexedLines(**asdict(lines)))

    def cut(self, data: Array, ends: Rows, paths: Sequence[str], origins: Rows) -> Block | None:
        lines = super().cut(data, ends, paths, origins)
        rows, error = (None, None) if lines is None else _decode_lines(lines)
        if error is not None:
            raise error
        return rows and rows.located(origins)

    def _lines(self, layout: TextLayout, data: Array, ends: Rows) -> list[Any] | None:
        found = layout.split(data.data, self.format.max_record_bytes, True)
        filled = [row for row, line in enumerate(found.lines) if line and not line.isspace()]
        sound = not found.rejected and np.array_equal(found.ends[filled], ends)
        return [found.lines[row] for row in filled] if sound else None


def _decode_lines(block: Block) -> tuple[Block, BadRowError | None]:
    """The rows before the first bad one, and that row's error."""
    rows: list[Any] = []
    try:
        for line in block.elements():
            rows.append(_decode(line))
    except ValueError as error:
        return ListBlock(rows), BadRowError(f"{block.origin(len(rows)) or 'a line'}: {error}")
    return ListBlock(rows), None


def _decode(line: str) -> dict[str, Any]:
    if len(line) > MAX_DEPTH and line.count("[") + line.count("{") > MAX_DEPTH and _is_too_deep(line):
        raise ValueError(f"it is nested more than {MAX_DEPTH} levels deep, which is the limit")
    try:
        value, end = _decode_start(line)
    except ValueError:
        end = -1
    if end != len(line):
        value = _decode_padded(line)
    if type(value) is not dict:
        raise ValueError(f"it holds {line.strip()[:40]!r}, which is not an object; {_ONE_A_LINE}")
    return value


def _decode_padded(line: str) -> Any:
    try:
        # Files that were joined end to end have a byte order mark at each seam.
        return json.loads(" " + line[1:] if line.startswith("\ufeff") else line)
    except json.JSONDecodeError as error:
        near = line[max(error.pos - 20, 0) : error.pos + 20]
        whole = line.strip() in ("[", "{") or line.rstrip().endswith("},") or error.msg == "Extra data"
        remedy = _ONE_A_LINE if whole else 'mend the line, or pass on_corrupt="skip"'
        raise ValueError(f"it is not JSON ({error.msg}: column {error.pos + 1}, near {near!r}); {remedy}") from None


def _is_too_deep(line: str) -> bool:
    steps = np.frombuffer(_STRING.sub("", line).encode("ascii", "ignore").translate(_DEPTH_STEPS, _NOT_BRACKETS), "i1")
    depth = 0
    for start in range(0, len(steps), 1 << 16):
        depths = depth + np.cumsum(steps[start : start + (1 << 16)], dtype=np.int64)
        if depths.max() > MAX_DEPTH:
            return True
        depth = int(depths[-1])
    return False
