"""One line of JSON to one row, with exactly the values of `json.loads`.

msgspec decodes nearly all lines. Whatever it refuses, such as NaN or a lone surrogate, goes to `json`, which has the
last word and explains the errors.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from operator import attrgetter
from typing import Any

import numpy as np

from feedline.formats.columns.blocks import Block, ListBlock, StructBlock
from feedline.formats.columns.stacking import types_of
from feedline.formats.columns.trees import Branch

# Well within Python's recursion limit, so that whether a line is read never depends on who is reading.
MAX_DEPTH = 100

_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_DEPTH_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
# msgspec cannot be asked for a key that JSON must escape.
_ESCAPED = re.compile(r'["\\\x00-\x1f\ud800-\udfff]')
_ONE_A_LINE = "JSON Lines has one whole object on each line, so convert a JSON array or indented JSON first"
_decode_start = json.JSONDecoder().raw_decode


class RowDecoder:
    """A row is a dict or, with `columns`, an object that holds their values."""

    def __init__(self, columns: tuple[str, ...] | None) -> None:
        import msgspec

        self._columns = columns
        self._decode_plain: Callable[[bytes], Any] = msgspec.json.Decoder().decode
        if columns is not None:
            self._fields = {f"f{number}": name for number, name in enumerate(columns)}
            askable = not any(map(_ESCAPED.search, columns))
            fields = [(field, Any, None) for field in self._fields]
            self._row_type = msgspec.defstruct("Row", fields, rename=self._fields if askable else None, gc=False)
            whole = self._decode_plain
            chosen = msgspec.json.Decoder(self._row_type).decode
            self._decode_plain = chosen if askable else lambda line: self._row_of(whole(line))

    def rows(self, lines: list[Any]) -> list[Any]:
        """A row or a `ValueError` for each line. Lines that are `bytes` have passed `split_json_lines`."""
        rows, decode = [], self._decode_plain
        if types_of(lines) == {bytes}:
            with suppress(ValueError):
                return list(map(decode, lines))
        for line in lines:
            try:
                rows.append(decode(line) if type(line) is bytes else self._careful_row(line))
            except ValueError:
                rows.append(self._careful_row(line.decode()))
        return rows

    def block(self, rows: list[Any]) -> Block:
        if self._columns is None:
            return ListBlock(rows)
        columns = [ListBlock(list(map(attrgetter(field), rows))) for field in self._fields]
        return StructBlock(Branch(dict, self._columns), columns)

    def _careful_row(self, line: str) -> Any:
        try:
            return self._row_of(_decode(line))
        except ValueError as error:
            return ValueError(str(error))

    def _row_of(self, whole: dict[str, Any]) -> Any:
        return whole if self._columns is None else self._row_type(*map(whole.get, self._columns))


row_decoder = lru_cache(maxsize=64)(RowDecoder)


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
