"""Where the record batches of an Arrow file or stream lie, from their headers alone.

pyarrow tells a batch's length and buffers only by reading all of it, so the few fields of the FlatBuffers metadata that
say so are read here. Their numbers are those of Message.fbs and File.fbs in Arrow's format specification.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

import numpy as np

from feedline.formats.arrow.problems import Damage, NotSupported
from feedline.formats.columns.blocks import Rows

FILE_MAGIC = b"ARROW1"
_SCHEMA, _DICTIONARY, _RECORD_BATCH = 1, 2, 3
_CONTINUATION = b"\xff" * 4


class _Table:
    """A FlatBuffers table. `pointer` is the place of the offset that leads to it."""

    def __init__(self, data: bytes, pointer: int = 0) -> None:
        self._data = data
        self._start = pointer + self._read("<I", pointer)
        self._fields = self._start - self._read("<i", self._start)

    def number(self, field: int, code: str) -> int:
        return self._read(code, place) if (place := self._place(field)) else 0

    def table(self, field: int) -> _Table | None:
        return _Table(self._data, place) if (place := self._place(field)) else None

    def structs(self, field: int, words: int) -> Rows:
        """A vector of structs, as rows of so many 64-bit integers."""
        if not (place := self._place(field)):
            return np.empty((0, words), np.int64)
        start = place + self._read("<I", place)
        count = self._read("<I", start)
        if start + 4 + 8 * words * count > len(self._data):
            raise _damaged()
        return np.frombuffer(self._data, "<i8", words * count, start + 4).reshape(count, words).copy()

    def _place(self, field: int) -> int:
        if 4 + 2 * field >= self._read("<H", self._fields):
            return 0
        offset = self._read("<H", self._fields + 4 + 2 * field)
        return offset and self._start + offset

    def _read(self, code: str, place: int) -> int:
        if not 0 <= place <= len(self._data) - struct.calcsize(code):
            raise _damaged()
        value: int = struct.unpack_from(code, self._data, place)[0]
        return value


class _Message(NamedTuple):
    kind: int
    header: _Table
    start: int
    body: int
    stop: int


class StoredBatch(NamedTuple):
    number: int
    rows: int
    start: int
    stop: int
    # The offset in the file and the size of each buffer. None if they are compressed or big-endian.
    buffers: Rows | None
    # The number of nulls in each array, depth first.
    null_counts: Rows
    # In a stream, the spans of the messages that must come before it: the schema, and the dictionaries in force.
    preamble: tuple[tuple[int, int], ...]


def stored_batches(file: BinaryIO, size: int) -> Iterator[StoredBatch]:
    """The caller may move the file between batches."""
    file.seek(0)
    return _of_file(file, size) if file.read(len(FILE_MAGIC)) == FILE_MAGIC else _of_stream(file, size)


def schema_message(file: BinaryIO, size: int) -> bytes:
    """Of a stream. pyarrow would take the first bytes of any file for the length of one, and make room for it."""
    message = _message_at(file, 0, size)
    if message is None:
        raise _damaged()
    return _read(file, 0, message.stop, size)


def _of_file(file: BinaryIO, size: int) -> Iterator[StoredBatch]:
    length = int.from_bytes(_read(file, size - 10, 4, size), "little")
    footer = _Table(_read(file, size - 10 - length, length, size))
    is_native = _is_little_endian(footer.table(1))
    for number, start in enumerate(footer.structs(3, 3)[:, 0].tolist()):
        message = _message_at(file, start, size)
        if message is None or message.kind != _RECORD_BATCH:
            raise _damaged()
        yield _batch(number, message, is_native, ())


def _of_stream(file: BinaryIO, size: int) -> Iterator[StoredBatch]:
    schema = message = _message_at(file, 0, size)
    if schema is None or schema.kind != _SCHEMA:
        raise _damaged()
    dictionaries: dict[int, list[tuple[int, int]]] = {}
    preamble: tuple[tuple[int, int], ...] = ((0, schema.stop),)
    number = 0
    while message is not None and message.stop < size and (message := _message_at(file, message.stop, size)):
        if message.kind == _RECORD_BATCH:
            yield _batch(number, message, _is_little_endian(schema.header), preamble)
            number += 1
        elif message.kind == _DICTIONARY:
            identity, is_delta = message.header.number(0, "<q"), message.header.number(2, "<B")
            dictionaries[identity] = [
                *(dictionaries.get(identity, []) if is_delta else []),
                (message.start, message.stop),
            ]
            preamble = ((0, schema.stop), *sorted(span for spans in dictionaries.values() for span in spans))
        else:
            raise _damaged()


def _batch(number: int, message: _Message, is_native: bool, preamble: tuple[tuple[int, int], ...]) -> StoredBatch:
    header = message.header
    rows, buffers = header.number(0, "<q"), header.structs(2, 2)
    if rows < 0 or (buffers < 0).any() or (buffers[:, 1] > message.stop - message.body - buffers[:, 0]).any():
        raise _damaged()
    lengths, null_counts = header.structs(1, 2).T
    if len(lengths) and lengths[0] != rows:
        raise _damaged()
    buffers[:, 0] += message.body
    is_plain = is_native and header.table(3) is None
    return StoredBatch(number, rows, message.start, message.stop, buffers if is_plain else None, null_counts, preamble)


def _message_at(file: BinaryIO, start: int, size: int) -> _Message | None:
    """None at the mark that ends a stream. Before Arrow 0.15, nothing came before a message's length."""
    word, at = _read(file, start, 4, size), start + 4
    if word == _CONTINUATION:
        word, at = _read(file, at, 4, size), at + 4
    if not (length := int.from_bytes(word, "little")):
        if file.read(4) == _CONTINUATION:
            raise NotSupported("it has several Arrow streams end to end; put each in a file of its own")
        return None
    message = _Table(_read(file, at, length, size))
    header, body = message.table(2), at + length
    stop = body + message.number(3, "<q")
    if header is None or not body <= stop <= size:
        raise _damaged()
    return _Message(message.number(1, "<B"), header, start, body, stop)


def _is_little_endian(schema: _Table | None) -> bool:
    return schema is not None and not schema.number(0, "<h")


def _read(file: BinaryIO, start: int, count: int, size: int) -> bytes:
    if not 0 <= start <= size - count:
        raise _damaged()
    file.seek(start)
    return file.read(count)


def _damaged() -> Damage:
    return Damage("it is cut short, damaged or not Arrow; fetch the file again")
