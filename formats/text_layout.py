"""How one text file is laid out, found from its first bytes, and cutting it into lines accordingly."""

from __future__ import annotations

import codecs
import sys
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from feedline.formats import kernels
from feedline.formats.columns.blocks import BLOCK_BYTES, Array, Rows
from feedline.formats.errors import InvalidArgumentError
from feedline.formats.storage.byte_streams import ByteWindow, StreamDamage

# CR alone ends a line only if this many bytes at the start hold no LF.
LINE_FEED_SEARCH_BYTES = 1 << 20

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = {
    "utf-8": codecs.BOM_UTF8,
    "utf-32-le": codecs.BOM_UTF32_LE,
    "utf-32-be": codecs.BOM_UTF32_BE,
    "utf-16-le": codecs.BOM_UTF16_LE,
    "utf-16-be": codecs.BOM_UTF16_BE,
}
_WITHOUT_MARK = {"utf-8-sig": "utf-8", "utf-16": "utf-16-le", "utf-32": "utf-32-le"}
# In these a line cannot be decoded without the lines before it, or they are not encodings of files.
_UNSUPPORTED = ("iso2022_kr", "idna", "punycode", "unicode-escape", "raw-unicode-escape")


def check_encoding(encoding: Any) -> str | None:
    """Python's own name for `encoding`."""
    if encoding is None:
        return None
    try:
        "\n".encode(encoding)
    except (LookupError, TypeError, ValueError):
        raise InvalidArgumentError(
            f'encoding must name a text encoding, such as "utf-8" or "cp1252", or be None for bytes, not {encoding!r}'
        ) from None
    name = codecs.lookup(encoding).name
    if name in _UNSUPPORTED:
        raise InvalidArgumentError(f"encoding={encoding!r} cannot be read line by line; convert the file to UTF-8")
    return name


class Lines(NamedTuple):
    """Lines without their ends, and the offset after each. Rejected rows are too long or undecodable, and are bytes."""

    lines: list[Any]
    ends: Rows
    rejected: list[int]


class TextLayout(NamedTuple):
    encoding: str | None
    mark_bytes: int
    line_feed: bytes
    carriage_return: bytes
    lone_return_ends_line: bool

    @staticmethod
    def detect(window: ByteWindow, encoding: str | None) -> TextLayout:
        """The layout of the file that `window` is at the start of. A byte order mark overrules `encoding`."""
        head = bytes(window.peek(256))
        marked = byte_order_mark(head)
        if encoding is None:
            mark_bytes = len(codecs.BOM_UTF8) if marked == "utf-8" else 0
        else:
            mark_bytes = len(_MARKS[marked]) if marked else 0
            encoding = marked or _WITHOUT_MARK.get(encoding, encoding)
        if encoding == "utf-8" and not marked and (wide := unmarked_utf16(head)):
            raise StreamDamage(f'the text looks like UTF-16 with no byte order mark; pass encoding="{wide}"')
        line_feed, carriage_return = (end.encode(encoding or "ascii") for end in "\n\r")
        layout = TextLayout(encoding, mark_bytes, line_feed, carriage_return, lone_return_ends_line=False)
        size = len(head)
        while not layout._find(window.peek(size), layout.line_feed).any():
            if size >= LINE_FEED_SEARCH_BYTES or len(window.data) < max(size, 1):
                return layout._replace(lone_return_ends_line=True)
            size = min(4 * size, LINE_FEED_SEARCH_BYTES)
        return layout

    def split(self, data: memoryview, max_bytes: int, final: bool) -> Lines:
        """The whole lines in `data`. With `final`, the last needs no end."""
        if self.line_feed == b"\n" and not self.lone_return_ends_line:
            lines, packed_ends, rejected = kernels.split_lines(data, max_bytes, final, self.encoding == "utf-8")
            ends = np.frombuffer(packed_ends, np.int64)
            if self.encoding in ("utf-8", None):
                return Lines(lines, ends, rejected)
        else:
            lines, ends = self._split_units(data, final)
        return Lines(lines, ends, self._decode_in_place(lines, max_bytes))

    def _find(self, data: memoryview, unit: bytes) -> Array:
        """Which of the code units in `data` are `unit`."""
        dtype = f"u{len(unit)}"
        found: Array = np.frombuffer(data, dtype, len(data) // len(unit)) == np.frombuffer(unit, dtype)[0]
        return found

    def line_ends(self, data: memoryview, final: bool) -> Rows:
        """The offset after each whole line in `data`. With `final`, the last needs no end."""
        width = len(self.line_feed)
        pieces = [np.arange(0)]
        # In pieces, so that a very long line needs no masks of its own size.
        for start in range(0, len(data), BLOCK_BYTES * width):
            stop = start + BLOCK_BYTES * width
            piece = data[start : stop + width]
            enders = self._find(piece, self.line_feed)
            if self.lone_return_ends_line:
                returns = self._find(piece, self.carriage_return)
                returns[:-1] &= ~enders[1:]
                # Until more is read, a CR at the very end may be half of a CRLF.
                returns[-1:] &= final
                enders |= returns
            pieces.append((np.flatnonzero(enders[:BLOCK_BYTES]) + 1) * width + start)
        ends: Rows = np.concatenate(pieces)
        return np.append(ends, len(data)) if final and len(data) > ends[-1:].sum() else ends

    def _split_units(self, data: memoryview, final: bool) -> tuple[list[Any], Rows]:
        ends = self.line_ends(data, final)
        feed, lone = self.line_feed, self.carriage_return if self.lone_return_ends_line else b""
        lines = [bytes(data[start:stop]) for start, stop in pairwise([0, *ends.tolist()])]
        if len(data) % len(feed) and final:
            # A file cut inside a code unit: its last bytes are no line end, whatever they look like.
            return [*self._split_units(data[: ends[-2:-1].sum()], final)[0], lines[-1]], ends
        return [
            line[: -len(feed)].removesuffix(self.carriage_return) if line.endswith(feed) else line.removesuffix(lone)
            for line in lines
        ], ends

    def _decode_in_place(self, lines: list[Any], max_bytes: int) -> list[int]:
        decode = codecs.getdecoder(self.encoding) if self.encoding else None
        rejected = []
        for row, line in enumerate(lines):
            if len(line) > max_bytes:
                rejected.append(row)
            elif decode:
                try:
                    lines[row] = decode(line)[0]
                except UnicodeDecodeError:
                    rejected.append(row)
        return rejected


def unmarked_utf16(head: bytes) -> str | None:
    """Latin text in UTF-16 is valid UTF-8 too, with a zero beside nearly every letter."""
    for order, letters, zeros in ("le", head[::2], head[1::2]), ("be", head[1::2], head[::2]):
        if len(head) >= 16 and all(letters) and zeros.count(0) >= 0.75 * len(zeros):
            return f"utf-16-{order}"
    return None


def byte_order_mark(head: bytes) -> str | None:
    """The encoding that a mark at the start of `head` names."""
    return next((name for name, mark in _MARKS.items() if head.startswith(mark)), None)


def pass_line(window: ByteWindow, layout: TextLayout, give_up_at: int = sys.maxsize) -> None:
    """Moves past the current line without holding it, or to somewhere in it beyond `give_up_at`."""
    width = len(layout.line_feed)
    while not len(ends := layout.line_ends(window.data, window.at_end)):
        if window.at_end or window.offset >= give_up_at:
            return
        # The last code unit stays, since it may be a CR that ends the line.
        window.advance(max(len(window.data) // width - 1, 0) * width)
        window.fill()
    window.advance(int(ends[0]))
