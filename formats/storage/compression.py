"""Whole-file compression: telling which kind a file has, reading it in bounded memory, and writing it."""

from __future__ import annotations

import re
import sys
import zlib
from collections.abc import Callable, Generator
from contextlib import suppress
from functools import partial
from importlib import import_module
from itertools import chain, repeat
from typing import Any, Protocol

from feedline.formats.columns.blocks import BLOCK_BYTES
from feedline.formats.errors import InvalidArgumentError, is_system_failure
from feedline.formats.storage.byte_streams import ByteStream, FileStream, StreamDamage, UnsupportedData
from feedline.formats.storage.files import base_name, is_remote
from feedline.formats.storage.signatures import refuse_unsupported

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
# Each call gives up the GIL, and may wait long to get it back.
_LARGE_INPUT_BYTES = 1 << 18
# The most that the two programs write. A window takes memory only as it is filled.
_XZ_MEMORY_BYTES = 1 << 31
_ZSTD_WINDOW_BITS = 31
# The libraries' words for streams that may be sound, and what those need.
_NEEDS = {
    "Dictionary mismatch|^Error 2 while": "the dictionary that it was compressed with",
    "Memory usage limit|too much memory": "a window of over 2 GiB, which is the limit",
    "Allocation error": "more memory for its window than this process may have",
    "unsupported options|Unsupported integrity check": "a filter or checksum that this Python's lzma module lacks",
}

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


def supported_compression(head: bytes) -> str:
    """As `detect_compression`, but a file that is packed in a way that cannot be read is refused."""
    refuse_unsupported(head)
    return detect_compression(head)


def open_stream(
    path: str,
    compression_type: str | None,
    detect: Callable[[bytes], str] = detect_compression,
    ahead: Callable[[Chunks], Chunks] = lambda chunks: chunks,
) -> ByteStream:
    """The decompressed bytes of `path`. If `compression_type` is None, `detect` names it from the first bytes.

    `ahead` may move the decompression of a local file to another thread. A remote one could stall there.
    """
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
    chunks = _file_chunks(file, compression_type)
    return Decompressed(chunks if is_remote(path) else ahead(chunks), file)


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


def _file_chunks(file: FileStream, name: str) -> Chunks:
    try:
        yield from _QUICK_READERS[name](file, name) if name in _QUICK_READERS else decompress(file.read, name)
    except StreamDamage:
        file.rewind()
        if (found := supported_compression(file.read(_HEAD_BYTES))) not in ("", name):
            raise UnsupportedData(
                f"the file is compressed with {found}, not {name}; correct compression_type"
            ) from None
        raise


def _deflate_chunks(file: FileStream, name: str) -> Chunks:
    """By ISA-L, which is twice as fast as zlib but refuses some sound streams. So zlib has the last word."""
    from isal import igzip_lib

    def new_member() -> tuple[Any, Any]:
        flag = igzip_lib.DECOMP_GZIP if name == "GZIP" else igzip_lib.DECOMP_ZLIB
        return igzip_lib.IgzipDecompressor(flag), igzip_lib.IsalError

    delivered = 0
    with suppress(StreamDamage):
        for output in _members(file.read, name, new_member, _LARGE_INPUT_BYTES, BLOCK_BYTES):
            delivered += len(output)
            yield output
        return
    yield from _read_again(file, name, delivered)


def _zstd_chunks(file: FileStream, name: str) -> Chunks:
    """By Arrow, since `compression.zstd` is slow on small frames. Only that can be allowed a long window."""
    import pyarrow

    delivered = 0
    # Arrow drops the good part of a read that fails, so after a failure that part is read again in smaller steps.
    for step in BLOCK_BYTES, _INPUT_BYTES, 1:
        with file.for_arrow() as lent, pyarrow.input_stream(lent, "zstd", _LARGE_INPUT_BYTES) as stream:
            try:
                for _ in range(delivered // _INPUT_BYTES):
                    stream.read(_INPUT_BYTES)
                while output := stream.read(step):
                    delivered += len(output)
                    yield output
            except OSError as error:
                if is_system_failure(error):
                    raise
                if "too much memory" in str(error):
                    break
                if step == 1:
                    raise _failure(name, error) from None
            else:
                if delivered:
                    return
                # Arrow takes a file of no bytes for a whole stream.
                break
    yield from _read_again(file, name, delivered)


_QUICK_READERS = {"GZIP": _deflate_chunks, "ZLIB": _deflate_chunks, "ZSTD": _zstd_chunks}


def _read_again(file: FileStream, name: str, delivered: int) -> Chunks:
    file.rewind()
    for output in decompress(file.read, name):
        yield output[delivered:]
        delivered = max(delivered - len(output), 0)


def _failure(name: str, error: Exception) -> StreamDamage:
    for words, need in _NEEDS.items():
        if re.search(words, str(error)):
            return UnsupportedData(f"the {name} stream needs {need}; decompress it with the program that wrote it")
    return StreamDamage(
        f"the {name} stream is cut short or damaged ({error}); fetch the file again, or correct compression_type"
    )


def decompress(read: Callable[[int], bytes], name: str) -> Chunks:
    """The output of every member in turn. `bz2.open` and `lzma.open` would take a damaged one for the end."""
    return _members(read, name, partial(_decompressor, name), _INPUT_BYTES, _OUTPUT_BYTES)


def _members(
    read: Callable[[int], bytes],
    name: str,
    new_member: Callable[[], tuple[Any, type[Exception]]],
    input_bytes: int,
    output_bytes: int,
) -> Chunks:
    data = b""
    while True:
        member, damage = new_member()
        # What a member leaves of its input is copied, so one that may be small gets little.
        steps = chain([_INPUT_BYTES] * 2, repeat(input_bytes))
        while not member.eof:
            try:
                output = member.decompress(data, output_bytes)
            except damage as error:
                raise _failure(name, error) from None
            yield output
            # zlib hands back the input that it had no room for, and the others keep it.
            data = getattr(member, "unconsumed_tail", b"")
            if not (data or output or member.eof) and not (data := read(next(steps))):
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
    if name == "ZSTD":
        zstd = import_module("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")
        options = {zstd.DecompressionParameter.window_log_max: _ZSTD_WINDOW_BITS}
        return zstd.ZstdDecompressor(options=options), zstd.ZstdError
    if name == "BZ2":
        import bz2

        return bz2.BZ2Decompressor(), OSError
    import lzma

    return lzma.LZMADecompressor(lzma.FORMAT_XZ, _XZ_MEMORY_BYTES), lzma.LZMAError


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
