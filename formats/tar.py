"""The members of a tar stream: ustar, GNU and pax.

Python's tarfile takes a cut or damaged header for the end of the archive, and cannot start in the middle.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from feedline.formats.errors import FETCH_AGAIN
from feedline.formats.storage.byte_streams import ByteWindow, StreamDamage, UnsupportedData

HEADER_BYTES = 512

_MAX_EXTENSION_BYTES = 1 << 20
_ADLER_MODULUS = 65521
_ZEROS = bytes(HEADER_BYTES)
_FILES, _WITHOUT_DATA, _SPARSE = b"0\x007", b"123456", ord("S")
_LONG_NAME, _PAX, _OTHER_EXTENSIONS = ord("L"), b"xX", b"gK"
_CONTINUED = ord("M")


class TarMember(NamedTuple):
    """A regular file. `end` is the offset after its data and padding."""

    name: str
    size: int
    end: int
    sparse: bool


def tar_members(window: ByteWindow) -> Iterator[TarMember | None]:
    """Each file, with `window` at its data, and None at an archive's end. Archives may follow one another.

    The caller may move `window` on to the end of this member or of a later one.
    """
    extended: dict[bytes, bytes] = {}
    while True:
        offset, header = window.offset, bytes(window.need(HEADER_BYTES))
        if len(header) < HEADER_BYTES and offset:
            raise cut_short(offset + len(header))
        if header == _ZEROS and not extended:
            if window.need(2 * HEADER_BYTES)[HEADER_BYTES:].tobytes().strip(b"\0"):
                raise _bad_header(offset)
            yield None
            if not _pass_end_marker(window):
                return
            continue
        kind, size = _kind_and_size(header, extended, offset)
        window.advance(HEADER_BYTES)
        end = window.offset + -(-size // HEADER_BYTES) * HEADER_BYTES
        if kind == _LONG_NAME or kind in _PAX:
            extended |= _extension(window, kind, size, offset)
        elif kind == _CONTINUED:
            raise UnsupportedData("the file is one volume of a multi-volume archive; extract them all and pack anew")
        elif kind not in _OTHER_EXTENSIONS:
            if kind in _FILES or kind == _SPARSE:
                name = extended.get(b"path") or _member_name(header)
                sparse = kind == _SPARSE or b"sparse" in extended
                yield TarMember(name.decode("utf-8", "surrogateescape"), size, end, sparse)
            extended = {}
        if not window.advance(max(end - window.offset, 0)):
            raise StreamDamage(f"the file is cut short inside the member at byte {offset:,}; {FETCH_AGAIN}")


def is_header(block: bytes) -> bool:
    try:
        stored = int(block[148:156].partition(b"\0")[0], 8)
    except ValueError:
        return False
    # The checksum adds up the bytes, its own as spaces. Adler's lower half is 1 plus their sum, far sooner than sum().
    difference = (zlib.adler32(block) & 0xFFFF) - 1 - sum(block[148:156]) + 8 * ord(" ") - stored
    if difference % _ADLER_MODULUS:
        # Some old programs add signed bytes.
        difference -= 256 * sum(byte > 127 for byte in block)
    return len(block) == HEADER_BYTES and not difference % _ADLER_MODULUS


def cut_short(size: int) -> StreamDamage:
    return StreamDamage(f"the archive is cut short after {size:,} bytes; {FETCH_AGAIN}")


def _bad_header(offset: int) -> StreamDamage:
    if offset:
        return StreamDamage(f"the tar header at byte {offset:,} is damaged; {FETCH_AGAIN}")
    return StreamDamage("the file does not start with a tar header; it is damaged, or is not a tar archive")


def _kind_and_size(header: bytes, extended: dict[bytes, bytes], offset: int) -> tuple[int, int]:
    if not is_header(header):
        raise _bad_header(offset)
    kind, field = header[156], header[124:136]
    try:
        if kind in _WITHOUT_DATA:
            size = 0
        elif b"size" in extended and kind in _FILES:
            size = int(extended[b"size"])
        elif field[0] == 0x80:
            size = int.from_bytes(field[1:], "big")
        else:
            size = int(field.partition(b"\0")[0].strip() or b"0", 8)
    except ValueError:
        size = -1
    if not 0 <= size < 1 << 62:
        raise _bad_header(offset)
    return kind, size


def _member_name(header: bytes) -> bytes:
    name = header[:100].partition(b"\0")[0]
    # GNU's headers keep times where ustar has the folder.
    if header[345] and header[257:263] == b"ustar\0":
        return header[345:500].partition(b"\0")[0] + b"/" + name
    return name


def _extension(window: ByteWindow, kind: int, size: int, offset: int) -> dict[bytes, bytes]:
    """What a long-name or pax member says of the member after it: its path, its size, and whether it is sparse."""
    if size > _MAX_EXTENSION_BYTES:
        raise UnsupportedData(
            f"the extended header at byte {offset:,} claims {size:,} bytes, and the limit is {_MAX_EXTENSION_BYTES:,}"
        )
    data = bytes(window.need(size))
    if len(data) < size:
        raise cut_short(window.offset + len(data))
    if kind == _LONG_NAME:
        return {b"path": data.partition(b"\0")[0]}
    found, start = {}, 0
    while start < size and data[start]:
        digits = data[start : start + 20].partition(b" ")[0]
        end = start + int(digits) if digits.isdigit() else start
        if end <= start or data[end - 1 : end] != b"\n":
            raise _bad_header(offset)
        key, _, value = data[start + len(digits) + 1 : end - 1].partition(b"=")
        if key.startswith(b"GNU.sparse."):
            found[b"sparse"] = b""
        elif key in (b"path", b"size"):
            found[key] = value
        start = end
    return found


def _pass_end_marker(window: ByteWindow) -> bool:
    """Passes over two or more blocks of zeros, and says whether anything follows.

    Reading to the very end also has a compressed stream's checksum verified.
    """
    if len(window.need(2 * HEADER_BYTES)) < 2 * HEADER_BYTES:
        raise cut_short(window.offset + len(window.data))
    while window.need(HEADER_BYTES):
        size = len(window.data) // HEADER_BYTES * HEADER_BYTES or len(window.data)
        used = np.frombuffer(window.data, np.uint8, size) != 0
        if used.any():
            return window.advance(int(used.argmax()) // HEADER_BYTES * HEADER_BYTES)
        window.advance(size)
    return False
