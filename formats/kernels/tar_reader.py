"""The Python version of how `tar.c` reads members."""

from __future__ import annotations

import re
from collections.abc import Iterator

_BLOCK = 512
_MOST_EXTENSION_BYTES = 1 << 20
_OCTAL = re.compile(rb"([0-7]+) *(?:\0|\Z)")
_PAX_SIZE = re.compile(rb"([0-9]{1,8}) ")


def usual_members(data: memoryview) -> Iterator[tuple[bytes, bytes, int]]:
    """The name, content and end of each member, up to the first that is not a plain, whole file."""
    end = 0
    while entry := _entry(data, end):
        header, content, end = entry
        name: bytes | None = b""
        if header[156] in b"xL":
            name = content.partition(b"\0")[0] if header[156] == ord("L") else _pax_name(content)
            if len(content) > _MOST_EXTENSION_BYTES or not (entry := _entry(data, end)):
                return
            header, content, end = entry
        if name is None or header[156] not in b"0\0":
            return
        folder = header[345:500].partition(b"\0")[0] if header[257:263] == b"ustar\0" else b""
        yield name or folder + b"/" * bool(folder) + header[:100].partition(b"\0")[0], content, end


def _entry(data: memoryview, start: int) -> tuple[bytes, bytes, int] | None:
    header = bytes(data[start : start + _BLOCK])
    size, checksum = (
        int(m[1], 8) if (m := _OCTAL.match(field)) else -1 for field in (header[124:136], header[148:156])
    )
    end = start + _BLOCK + -(-size // _BLOCK) * _BLOCK
    if size < 0 or end > len(data) or checksum != sum(header[:148] + b" " * 8 + header[156:]):
        return None
    return header, bytes(data[start + _BLOCK : start + _BLOCK + size]), end


def _pax_name(records: bytes) -> bytes | None:
    name = b""
    while records:
        if not (match := _PAX_SIZE.match(records)):
            return None
        size = int(match[1])
        record = records[match.end() : size]
        if size > len(records) or not record.endswith(b"\n"):
            return None
        if record.startswith(b"path="):
            name = record[5:-1]
        elif record.startswith((b"path", b"size", b"GNU.")):
            return None
        records = records[size:]
    return name
