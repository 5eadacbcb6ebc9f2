"""PaddlePaddle's RecordIO: chunks, each a header and a checksummed body of length-prefixed records.

A place is `[records before, the chunk's offset, records of that chunk before]`.
"""

from __future__ import annotations

import struct
import zlib
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from feedline.formats import kernels
from feedline.formats.columns.blocks import BLOCK_BYTES, object_array
from feedline.formats.errors import FETCH_AGAIN, DataLossError
from feedline.formats.kernels.codes import mask_crc
from feedline.formats.records.format import DEFAULT_MAX_RECORD_BYTES, Place
from feedline.formats.records.stream_format import Dropped, Findings, Found, StreamFormat, resume_at
from feedline.formats.storage.byte_streams import ByteWindow, StreamDamage
from feedline.formats.storage.compression import Chunks, Decompressed, decompress, detect_compression, open_stream

_HEADER = struct.Struct("<5I")
_MAGIC = 0x01020304
_NONE, _SNAPPY, _GZIP = range(3)
_PREFIX_BYTES = 4

_FRAMED_MAGIC = b"\xff\x06\x00\x00sNaPpY"
_SNAPPYSTREAM_MAGIC = b"snappy\0"
_MAX_SNAPPY_BLOCK_BYTES = 1 << 16
# The kinds of frame in snappy's standard framing.
_COMPRESSED, _STORED, _FIRST_SKIPPABLE = 0, 1, 0x80


class _ChunkHeader(NamedTuple):
    offset: int
    checksum: int
    compressor: int
    stored_bytes: int
    records: int


@dataclass(frozen=True)
class RecordIOFormat(StreamFormat):
    """`compression_type` is that of the whole file. Each chunk names its own."""

    compression_type: str | None = None

    def settings(self) -> dict[str, Any]:
        return {"format": "recordio"}

    def _scan(self, window: ByteWindow, offset: int, done: int = 0) -> Findings:
        resume_at(window, offset)
        while chunk := _next_chunk(window):
            yield from self._scan_chunk(window, chunk, done)
            if not window.advance(chunk.stored_bytes):
                return
            done = 0

    def _scan_chunk(self, window: ByteWindow, chunk: _ChunkHeader, done: int) -> Findings:
        # The whole body is held, because its checksum must pass before any of its records goes out.
        most = max(self.max_record_bytes, DEFAULT_MAX_RECORD_BYTES)
        if chunk.stored_bytes > most:
            problem = (
                f"has {chunk.stored_bytes:,} bytes, more than {most:,}; raise max_record_bytes if the file is sound"
            )
            yield Dropped(f"its chunk, at byte {chunk.offset:,}, {problem}", chunk.records)
            return
        body = window.need(chunk.stored_bytes)
        if len(body) < chunk.stored_bytes:
            raise _chunk_cut_short(chunk.offset)
        try:
            if zlib.crc32(body) != chunk.checksum:
                raise StreamDamage("it fails its checksum")
            if chunk.compressor == _NONE and bytes(body[:4]) in (_FRAMED_MAGIC[:4], b"\x1f\x8b\x08\x00"):
                # No checksum covers the header, so this may be compressed data after all. Only its end can tell.
                for _ in self._records(body, chunk, chunk.records):
                    pass
            for found in self._records(body, chunk, done):
                yield found
                done += len(found.records) if isinstance(found, Found) else 1
        except StreamDamage as damage:
            yield Dropped(
                f"its chunk, at byte {chunk.offset:,}, is damaged ({damage}); {FETCH_AGAIN}", chunk.records - done
            )

    def _records(self, body: memoryview, chunk: _ChunkHeader, unwanted: int) -> Findings:
        window, seen = ByteWindow(Decompressed(_decompress_body(body, chunk.compressor))), 0
        while seen < chunk.records:
            records, used = kernels.split_prefixed(window.data, self.max_record_bytes)
            first, last = max(seen, unwanted), min(seen + len(records), chunk.records)
            if first < last:
                numbers = np.arange(first + 1, last + 1, dtype=np.int64)
                yield Found(object_array(records[first - seen : last - seen]), numbers, (chunk.offset,))
            seen += len(records)
            window.advance(used)
            if seen >= chunk.records:
                break
            length = int.from_bytes(window.data[:_PREFIX_BYTES], "little") if len(window.data) >= _PREFIX_BYTES else 0
            if length > self.max_record_bytes:
                if seen >= unwanted:
                    yield Dropped(self._too_long(length))
                seen += 1
                if not window.advance(_PREFIX_BYTES + length):
                    raise StreamDamage("it ends inside a record")
            elif window.at_end:
                raise StreamDamage(f"it holds {seen:,} whole records, and its header says {chunk.records:,}")
            else:
                window.fill(_PREFIX_BYTES + length)
        if seen > chunk.records or window.need(1):
            raise StreamDamage(f"it holds more than the {chunk.records:,} records that its header says")


def chunk_places(path: str) -> list[tuple[Place, int]]:
    """For each chunk, the place from which `RecordIOFormat.read` starts at it, and its count of records.

    Only headers are read. A damaged header, or a file that is cut short, raises `DataLossError`.
    """
    places: list[tuple[Place, int]] = []
    passed = 0
    with closing(open_stream(path, None, detect_compression)) as stream:
        window = ByteWindow(stream)
        try:
            while chunk := _next_chunk(window):
                if not window.advance(chunk.stored_bytes):
                    raise _chunk_cut_short(chunk.offset)
                places.append(([passed, chunk.offset, 0], chunk.records))
                passed += chunk.records
        except StreamDamage as damage:
            raise DataLossError(f"{path}, record {passed + 1}: {damage}") from None
    return places


def _next_chunk(window: ByteWindow) -> _ChunkHeader | None:
    """Reads a header and leaves `window` at the body. None at the end of the file."""
    offset, header = window.offset, window.need(_HEADER.size, read_ahead=False)
    if not header:
        return None
    if len(header) < _HEADER.size:
        raise _chunk_cut_short(offset)
    magic, *fields = _HEADER.unpack(header)
    # The Go and C++ libraries order the fields differently. Where C++ has its compressor, Go has the body's size,
    # and that is at least 4 unless there is no body, whose checksum, Go's first field, is 0.
    if fields[2] <= _GZIP and (fields[0] or fields[2]):
        fields.append(fields.pop(0))
    chunk = _ChunkHeader(offset, *fields)
    if magic != _MAGIC and not offset:
        raise StreamDamage("the file does not start as PaddlePaddle's RecordIO does (MXNet's is another format)")
    if magic != _MAGIC or chunk.compressor > _GZIP:
        raise StreamDamage(f"the chunk header at byte {offset:,} is damaged; {FETCH_AGAIN}")
    window.advance(_HEADER.size)
    return chunk


def _chunk_cut_short(offset: int) -> StreamDamage:
    return StreamDamage(f"the file is cut short inside the chunk at byte {offset:,}; {FETCH_AGAIN}")


def _decompress_body(body: memoryview, compressor: int) -> Chunks:
    def read(size: int) -> bytes:
        nonlocal body
        piece, body = body[:size], body[size:]
        return bytes(piece)

    if compressor == _SNAPPY and body:
        yield from _decompress_snappy(body)
    elif compressor == _GZIP and body:
        yield from decompress(read, "GZIP")
    else:
        while body:
            yield read(BLOCK_BYTES)


def _decompress_snappy(data: memoryview) -> Chunks:
    """The blocks of a stream in the standard framing, or in that of the C++ library snappystream."""
    if data[: len(_FRAMED_MAGIC)] == _FRAMED_MAGIC:
        return _framed_blocks(data)
    if data[: len(_SNAPPYSTREAM_MAGIC)] == _SNAPPYSTREAM_MAGIC:
        return _snappystream_blocks(data)
    raise StreamDamage("it does not start as snappy data does")


def _framed_blocks(data: memoryview) -> Chunks:
    while data:
        kind, end = data[0], 4 + int.from_bytes(data[1:4], "little")
        if end > len(data) or _STORED < kind < _FIRST_SKIPPABLE or (kind <= _STORED and end < 8):
            raise StreamDamage("a snappy frame is malformed")
        if kind <= _STORED:
            yield _checked_snappy_block(data[8:end], kind == _COMPRESSED, int.from_bytes(data[4:8], "little"))
        data = data[end:]


def _snappystream_blocks(data: memoryview) -> Chunks:
    while data:
        if data[: len(_SNAPPYSTREAM_MAGIC)] == _SNAPPYSTREAM_MAGIC:
            data = data[len(_SNAPPYSTREAM_MAGIC) :]
            continue
        flag, end = data[0], 7 + int.from_bytes(data[1:3], "big")
        if end > len(data) or flag > 1:
            raise StreamDamage("a snappy frame is malformed")
        # The flag means the reverse of the standard's.
        yield _checked_snappy_block(data[7:end], flag == 1, int.from_bytes(data[3:7], "big"))
        data = data[end:]


def _checked_snappy_block(stored: memoryview, compressed: bool, checksum: int) -> bytes:
    block = _decompress_snappy_block(stored) if compressed else bytes(stored)
    if mask_crc(kernels.crc32c(block)) != checksum:
        raise StreamDamage("a snappy block fails its checksum")
    return block


def _decompress_snappy_block(stored: memoryview) -> bytes:
    import pyarrow

    size = 0
    for index, byte in enumerate(stored[:5]):
        size |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            break
    if size > _MAX_SNAPPY_BLOCK_BYTES:
        raise StreamDamage(f"a snappy block claims {size:,} bytes, and the format allows {_MAX_SNAPPY_BLOCK_BYTES:,}")
    try:
        block: bytes = pyarrow.decompress(stored, size, "snappy", asbytes=True)
    except (OSError, ValueError):
        raise StreamDamage("a snappy block is malformed") from None
    return block
