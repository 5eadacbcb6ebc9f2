"""Whole-file compression: telling which kind a file has, reading it in bounded memory, and writing it."""

from __future__ import annotations

import re
import zlib
from collections.abc import Callable, Generator
from typing import Any, Protocol

from feedline.formats.errors import InvalidArgumentError, is_system_failure
from feedline.formats.storage.byte_streams import ByteStream, FileStream, StreamDamage
from feedline.formats.storage.files import base_name, open_file

_SUFFIXES = {
    "GZIP": (".gz", ".gzip", ".tgz"),
    "ZLIB": (".zz", ".zlib", ".z", ".deflate"),
    "ZSTD": (".zst", ".zstd"),
    "BZ2": (".bz2", ".bzip2"),
    "XZ": (".xz", ".txz"),
}
_WINDOW_BITS = {"GZIP": 31, "ZLIB": 15}
_HEAD_BYTES = 4096
# Fixed steps, so that what comes out before damage does not depend on the reader's sizes.
_INPUT_BYTES = 1 << 16
_OUTPUT_BYTES = 1 << 18
# An XZ header may ask for 4 GiB. The strongest preset needs 65 MiB.
_XZ_MEMORY_BYTES = 1 << 28

Chunks = Generator[bytes, None, None]


def check_compression_type(value: Any) -> str | None:
    """`value` in capitals. None means detect, and "" means no compression."""
    if value is None:
        return None
    name = value.decode("latin-1") if isinstance(value, bytes) else value
    if not isinstance(name, str) or name.upper() not in ("", *_SUFFIXES):
        raise InvalidArgumentError(
            f'compression_type must be None (detect), "" (none), "GZIP", "ZLIB", "ZSTD", "BZ2" or "XZ", not {value!r}'
        )
    return name.upper()


def detect_compression(head: bytes) -> str:
    """The compression of a file that starts with `head`, or ""."""
    if re.match(rb"\x1f\x8b(\x08[\x00-\x1f]|\x08?\Z)", head):
        return "GZIP"
    if re.match(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", head):
        return "ZSTD"
    if re.match(rb"BZh[1-9](1AY&SY|\x17\x72\x45\x38\x50\x90)", head):
        return "BZ2"
    if head.startswith(b"\xfd7zXZ\0"):
        return "XZ"
    return "ZLIB" if _is_zlib(head) else ""


def _is_zlib(head: bytes) -> bool:
    """Its two-byte header also starts ordinary text, such as "x^2" and "HK", so more evidence is needed."""
    if len(head) < 2 or head[0] & 0x8F != 8 or int.from_bytes(head[:2], "big") % 31:
        return False
    trial = zlib.decompressobj()
    try:
        trial.decompress(head[:64])
    except zlib.error:
        return False
    return trial.eof or re.search(rb"[\x00-\x08\x0e-\x1a\x1c-\x1f]|\Ax\x9c", head) is not None


def suffix_compression(path: str) -> str:
    """The compression that the name of a file suggests, or ""."""
    return next((name for name, suffixes in _SUFFIXES.items() if base_name(path).lower().endswith(suffixes)), "")


def usual_suffix(compression_type: str | None) -> str:
    return _SUFFIXES[compression_type][0] if compression_type else ""


def open_stream(
    path: str, compression_type: str | None, detect: Callable[[bytes], str] = detect_compression
) -> ByteStream:
    """The decompressed bytes of `path`. If `compression_type` is None, `detect` names it from the first bytes."""
    file = FileStream(path)
    try:
        if compression_type is None:
            compression_type = detect(file.read(_HEAD_BYTES))
            file.rewind()
    except BaseException:
        file.close()
        raise
    if not compression_type:
        return file
    chunks = _zstd_chunks(path) if compression_type == "ZSTD" else decompress(file.read, compression_type)
    return Decompressed(chunks, file)


class Decompressed:
    """A stream of what `chunks` yields."""

    def __init__(self, chunks: Chunks, file: FileStream | None = None) -> None:
        self._file = file
        self._chunks = chunks
        self._pending = memoryview(b"")

    def read_into(self, target: memoryview) -> int:
        piece = self._take(len(target))
        target[: len(piece)] = piece
        return len(piece)

    def skip(self, count: int) -> int:
        skipped = 0
        while skipped < count and (piece := self._take(count - skipped)):
            skipped += len(piece)
        return skipped

    def close(self) -> None:
        self._chunks.close()
        if self._file:
            self._file.close()

    def _take(self, most: int) -> memoryview:
        pending = self._pending or memoryview(next(filter(None, self._chunks), b""))
        self._pending = pending[most:]
        return pending[:most]


def _damage(name: str, error: Exception) -> StreamDamage:
    return StreamDamage(
        f"the {name} stream is cut short or damaged ({error}); fetch the file again, or correct compression_type"
    )


def decompress(read: Callable[[int], bytes], name: str) -> Chunks:
    """The output of every member in turn. `bz2.open` and `lzma.open` would take a damaged one for the end."""
    data = b""
    while True:
        member, damage = _decompressor(name)
        while not member.eof:
            try:
                output = member.decompress(data, _OUTPUT_BYTES)
            except damage as error:
                raise _damage(name, error) from None
            yield output
            # zlib hands back the input that it had no room for, and the others keep it.
            data = getattr(member, "unconsumed_tail", b"")
            if not (data or output or member.eof) and not (data := read(_INPUT_BYTES)):
                raise StreamDamage(f"the {name} stream is cut short; fetch the file again")
        # Tape and block devices pad a file with zeros.
        data = member.unused_data.lstrip(b"\0")
        while not data:
            if not (data := read(_INPUT_BYTES)):
                return
            data = data.lstrip(b"\0")


def _decompressor(name: str) -> tuple[Any, type[Exception]]:
    """A decompressor, and what it raises on damage. Python can be built without the last two modules."""
    if name in _WINDOW_BITS:
        return zlib.decompressobj(_WINDOW_BITS[name]), zlib.error
    if name == "BZ2":
        import bz2

        return bz2.BZ2Decompressor(), OSError
    import lzma

    return lzma.LZMADecompressor(lzma.FORMAT_XZ, _XZ_MEMORY_BYTES), lzma.LZMAError


def _zstd_chunks(path: str) -> Chunks:
    """By Arrow, since `compression.zstd` is slow on small frames, and `zstandard` takes a cut for the end."""
    import pyarrow

    delivered = 0
    # Arrow drops the good part of a read that fails, so after a failure that part is read again byte by byte.
    for step in _INPUT_BYTES, 1:
        with open_file(path) as file, pyarrow.CompressedInputStream(file, "zstd") as stream:
            size = file.seek(0, 2)
            file.seek(0)
            try:
                for _ in range(delivered // _INPUT_BYTES):
                    stream.read(_INPUT_BYTES)
                while output := stream.read(step):
                    delivered += len(output)
                    yield output
            except OSError as error:
                if is_system_failure(error):
                    raise
                if step == 1:
                    raise _damage("ZSTD", error) from None
            else:
                if step == 1 or not size or file.tell() < size:
                    raise StreamDamage("the ZSTD stream is cut short; fetch the file again")
                return


class Compressor(Protocol):
    def compress(self, data: bytes, /) -> bytes: ...

    def flush(self) -> bytes:
        """Ends the stream."""


def compressor(name: str) -> Compressor:
    if name == "ZSTD":
        return _ZstdFrames()
    if name in _WINDOW_BITS:
        return zlib.compressobj(wbits=_WINDOW_BITS[name])
    if name == "BZ2":
        import bz2

        return bz2.BZ2Compressor()
    import lzma

    return lzma.LZMACompressor()


class _ZstdFrames:
    """Makes a frame of every few megabytes."""

    def __init__(self) -> None:
        self._pending = bytearray()

    def compress(self, data: bytes, /) -> bytes:
        self._pending += data
        return self.flush() if len(self._pending) >= 1 << 22 else b""

    def flush(self) -> bytes:
        import pyarrow

        pending, self._pending = self._pending, bytearray()
        frame: bytes = pyarrow.compress(pending, "zstd", asbytes=True)
        return frame
