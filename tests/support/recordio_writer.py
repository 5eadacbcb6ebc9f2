"""Writes RecordIO as PaddlePaddle's Go and C++ libraries do, with none of Feedline's code."""

import gzip
import struct
import zlib
from pathlib import Path

import pyarrow

LAYOUTS = ("go", "cpp")
COMPRESSORS = ("none", "snappy", "gzip")


def write_recordio(path, records, *, records_per_chunk=1000, compressor="snappy", layout="go") -> str:
    records = list(records)
    groups = (records[start : start + records_per_chunk] for start in range(0, len(records), records_per_chunk))
    Path(path).write_bytes(b"".join(chunk(group, compressor, layout) for group in groups))
    return str(path)


def chunk(records, compressor="snappy", layout="go", *, block_bytes=32768) -> bytes:
    body = b"".join(struct.pack("<I", len(record)) + record for record in records)
    if compressor == "gzip":
        body = gzip.compress(body, 1, mtime=0)
    elif compressor == "snappy":
        blocks = [body[start : start + block_bytes] for start in range(0, len(body), block_bytes)]
        body = _framed(blocks) if layout == "go" else _snappystream(blocks)
    return with_header(body, len(records), compressor, layout)


def with_header(body, count, compressor, layout="go") -> bytes:
    fields = [zlib.crc32(body), COMPRESSORS.index(compressor), len(body)]
    return struct.pack("<5I", 0x01020304, *([*fields, count] if layout == "go" else [count, *fields])) + body


def _framed(blocks):
    frames = [b"\xff\x06\x00\x00sNaPpY"]
    for block in blocks:
        compressed, data = _smaller(block)
        frames.append(struct.pack("<II", (len(data) + 4) << 8 | (not compressed), _masked_crc(block)) + data)
    return b"".join(frames)


def _snappystream(blocks):
    frames = [b"snappy\0"]
    for block in blocks:
        compressed, data = _smaller(block)
        frames.append(struct.pack(">BHI", compressed, len(data), _masked_crc(block)) + data)
    return b"".join(frames)


def _smaller(block):
    packed = pyarrow.compress(block, "snappy", asbytes=True)
    return (True, packed) if len(packed) < len(block) - len(block) // 8 else (False, block)


def _remainder(value):
    for _ in range(8):
        value = value >> 1 ^ 0x82F63B78 * (value & 1)
    return value


_TABLE = [_remainder(byte) for byte in range(256)]


def _masked_crc(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc = _TABLE[(crc ^ byte) & 255] ^ crc >> 8
    crc ^= 0xFFFFFFFF
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32
