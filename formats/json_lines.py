"""JSON Lines: the lines of a text file that are not blank, each decoded into a dict."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from feedline.formats.blocks import Block, ListBlock
from feedline.formats.errors import DataLossError
from feedline.formats.records import Place, RecordFormat, Records, RecordsIterator
from feedline.formats.table_errors import BadRowError
from feedline.formats.text import TextFormat

# Well within Python's recursion limit, so that whether a line is read never depends on who is reading.
MAX_DEPTH = 100

_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_DEPTH_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_ONE_A_LINE = "JSON Lines has one whole object on each line, so convert a JSON array or indented JSON first"
_decode_start = json.JSONDecoder().raw_decode


class JsonDecoder:
    """Decodes blocks of lines."""

    def settings(self) -> dict[str, Any]:
        return {}

    def decode(self, block: Block) -> tuple[Block, BadRowError | None]:
        """The rows before the first bad one, and that row's error."""
        rows: list[Any] = []
        try:
            for line in block.elements():
                rows.append(_decode(line))
        except ValueError as error:
            return ListBlock(rows), BadRowError(f"{block.origin(len(rows)) or 'a line'}: {error}")
        return ListBlock(rows), None


@dataclass(frozen=True)
class JsonLinesFormat(RecordFormat):
    lines: TextFormat

    def settings(self) -> dict[str, Any]:
        return {"format": "json lines", "encoding": self.lines.encoding}

    def read(self, path: str, place: Place | None, on_damage: Callable[[DataLossError], None]) -> RecordsIterator:
        decoder = JsonDecoder()
        with closing(self.lines.read(path, place, on_damage)) as blocks:
            for lines, place_after in blocks:
                start = 0
                while start < len(lines):
                    # Decoded rows are many times the size of their text, and the collector slows as they pile up.
                    rows, error = decoder.decode(lines.slice(start, start + 512))
                    if len(rows):
                        yield Records(rows, partial(_shifted, place_after, start))
                    start += len(rows)
                    if error is not None:
                        on_damage(error)
                        start += 1


def _shifted(place_after: Callable[[int], Place], start: int, row: int) -> Place:
    return place_after(start + row)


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
