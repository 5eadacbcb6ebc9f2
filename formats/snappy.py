"""The two containers of snappy blocks that RecordIO chunks use. Arrow decodes the blocks themselves."""

from __future__ import annotations

from feedline.formats import kernels
from feedline.formats.compression import Chunks
from feedline.formats.streams import StreamDamage

FRAMED_MAGIC = b"\xff\x06\x00\x00sNaPpY"
SNAPPYSTREAM_MAGIC = b"snappy\0"

_MAX_BLOCK_BYTES = 1 << 16
_COMPRESSED, _STORED, _FIRST_SKIPPABLE = 0, 1, 0x80


def decompress_snappy(data: memoryview) -> Chunks:
    """The blocks of a stream in the standard framing, or in that of the C++ library snappystream."""
    if data[: len(FRAMED_MAGIC)] == FRAMED_MAGIC:
        return _framed_blocks(data)
    if data[: len(SNAPPYSTREAM_MAGIC)] == SNAPPYSTREAM_MAGIC:
        return _snappystream_blocks(data)
    raise StreamDamage("it does not start as snappy data does")


def _framed_blocks(data: memoryview) -> Chunks:
    while data:
        kind, end = data[0], 4 + int.from_bytes(data[1:4], "little")
        if end > len(data) or _STORED < kind < _FIRST_SKIPPABLE or (kind <= _STORED and end < 8):
            raise StreamDamage("a snappy frame is malformed")
        if kind <= _STORED:
            yield _block(data[8:end], kind == _COMPRESSED, int.from_bytes(data[4:8], "little"))
        data = data[end:]


def _snappystream_blocks(data: memoryview) -> Chunks:
    while data:
        if data[: len(SNAPPYSTREAM_MAGIC)] == SNAPPYSTREAM_MAGIC:
            data = data[len(SNAPPYSTREAM_MAGIC) :]
            continue
        flag, end = data[0], 7 + int.from_bytes(data[1:3], "big")
        if end > len(data) or flag > 1:
            raise StreamDamage("a snappy frame is malformed")
        # The flag means the reverse of the standard's.
        yield _block(data[7:end], flag == 1, int.from_bytes(data[3:7], "big"))
        data = data[end:]


def _block(stored: memoryview, compressed: bool, checksum: int) -> bytes:
    block = _expand(stored) if compressed else bytes(stored)
    crc = kernels.crc32c(block)
    if ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF != checksum:
        raise StreamDamage("a snappy block fails its checksum")
    return block


def _expand(stored: memoryview) -> bytes:
    import pyarrow

    size = 0
    for index, byte in enumerate(stored[:5]):
        size |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            break
    if size > _MAX_BLOCK_BYTES:
        raise StreamDamage(f"a snappy block claims {size:,} bytes, and the format allows {_MAX_BLOCK_BYTES:,}")
    try:
        block: bytes = pyarrow.decompress(stored, size, "snappy", asbytes=True)
    except (OSError, ValueError):
        raise StreamDamage("a snappy block is malformed") from None
    return block
