"""The Python version of how `numbers.c` reads a cell."""

from __future__ import annotations

import re
import struct

_INTEGER = re.compile(rb"-?(?:0|[1-9][0-9]{0,17})")
_FLOAT = re.compile(rb"-?(0|[1-9][0-9]*)(?:\.([0-9]+))?(?:[eE]([+-]?[0-9]{1,3}))?")


def plain_number(cell: bytes, kind: int) -> bytes | None:
    """An int64 or a float64, or None unless the cell is written plainly and can be rounded without long arithmetic."""
    if kind == ord("i"):
        return struct.pack("<q", int(cell)) if _INTEGER.fullmatch(cell) else None
    if not (match := _FLOAT.fullmatch(cell)):
        return None
    whole, fraction, power = match.groups(b"")
    digits, exponent = (whole + fraction).lstrip(b"0"), int(power or 0) - len(fraction)
    if len(digits) > 19 or not -27 <= exponent <= (22 if int(digits or 0) <= 1 << 53 else 0):
        return None
    return struct.pack("<d", float(cell))
