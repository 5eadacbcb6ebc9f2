"""Protobuf's wire format in plain Python: as much as Examples need."""

from __future__ import annotations

from collections.abc import Iterator

VARINT, FIXED64, DELIMITED, GROUP_START, GROUP_END, FIXED32 = range(6)

_MASK = (1 << 64) - 1
_MAX_GROUP_DEPTH = 100


class MalformedError(ValueError):
    """The bytes are not a protobuf message of the expected type."""


def fields(message: bytes) -> Iterator[tuple[int, int, bytes]]:
    """Each field's number, wire type and body. The body of a delimited field comes without its length."""
    position = 0
    while position < len(message):
        tag, position = _read_tag(message, position)
        start, position = _find_body(message, position, tag, 0)
        yield tag >> 3, tag & 7, message[start:position]


def int64s(packed: bytes) -> Iterator[int]:
    position = 0
    while position < len(packed):
        value, position = _read_varint(packed, position)
        yield value - (value >> 63 << 64)


def varint(value: int) -> bytes:
    value &= _MASK
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)


def delimited(number: int, body: bytes) -> bytes:
    """A field that holds `body`. Its number is below 16."""
    tag, size = number << 3 | DELIMITED, len(body)
    return b"%c%c%b" % (tag, size, body) if size < 0x80 else b"%c%b%b" % (tag, varint(size), body)


def _read_varint(message: bytes, start: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(message[start : start + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value & _MASK, start + index + 1
    raise MalformedError("a number has no end")


def _read_tag(message: bytes, start: int) -> tuple[int, int]:
    tag, end = _read_varint(message, start)
    if end - start > 5 or not 8 <= tag < 1 << 32:
        raise MalformedError("a field has an impossible number")
    return tag, end


def _find_body(message: bytes, start: int, tag: int, depth: int) -> tuple[int, int]:
    wire_type = tag & 7
    if wire_type == VARINT:
        return start, _read_varint(message, start)[1]
    if wire_type == GROUP_START:
        return start, _find_group_end(message, start, tag, depth)
    if wire_type == DELIMITED:
        size, start = _read_varint(message, start)
    elif wire_type in (FIXED32, FIXED64):
        size = 4 if wire_type == FIXED32 else 8
    else:
        raise MalformedError("a field has an impossible wire type")
    if start + size > len(message):
        raise MalformedError("a field runs past the end of its message")
    return start, start + size


def _find_group_end(message: bytes, position: int, start_tag: int, depth: int) -> int:
    if depth == _MAX_GROUP_DEPTH:
        raise MalformedError("groups are nested too deeply")
    while True:
        tag, position = _read_tag(message, position)
        if tag == start_tag - GROUP_START + GROUP_END:
            return position
        position = _find_body(message, position, tag, depth + 1)[1]
