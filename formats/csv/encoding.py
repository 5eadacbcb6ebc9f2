"""The lines of a CSV file as UTF-8, whatever it was saved in."""

from __future__ import annotations

import codecs
import re

import numpy as np

from feedline.formats.columns.blocks import Rows
from feedline.formats.csv.syntax import Text
from feedline.formats.storage.byte_streams import ByteWindow
from feedline.formats.storage.signatures import refuse_unsupported
from feedline.formats.text_layout import TextLayout, byte_order_mark, unmarked_utf16

# The encoding, the way numbers are written and the columns' types are all judged from this much.
SAMPLE_BYTES = 1 << 20

# What text in another code page looks like in Windows-1252: rare signs, signs inside words, runs of accents.
# charset_normalizer and chardet misread short files, and accept other code pages that must be refused.
_NOT_WESTERN = re.compile(
    rb"[\x81-\x83\x86-\x89\x8d\x8f\x90\x98\x9d\xa4\xa6\xa8\xac\xaf\xb6\xb8]"
    rb"|[A-Za-z][\xa1-\xa3\xa5\xa9\xb1\xb3\xb9\xbc-\xbf][a-z]"
    rb"|[\xc0-\xff]{3}|(?<![A-Za-z])[\xb0-\xff][\xa1-\xff](?![A-Za-z\x80-\xff])|[\xc2-\xdf][\x80-\x9f]{2}|\xc3[\x80-\xbf]"
)


def detect_layout(window: ByteWindow, encoding: str | None) -> TextLayout:
    """The layout of the file that `window` is at the start of. With no `encoding`, that is detected too."""
    head = bytes(window.peek(256))
    refuse_unsupported(head)
    encoding = encoding or byte_order_mark(head) or unmarked_utf16(head) or _byte_encoding(window.peek(SAMPLE_BYTES))
    return TextLayout.detect(window, encoding)


def _byte_encoding(sample: memoryview) -> str:
    """Windows-1252 if the text reads well in that and has nothing of UTF-8. A wrong UTF-8 fails at the first line."""
    try:
        codecs.utf_8_decode(sample, "strict", False)
    except UnicodeDecodeError:
        accents = np.count_nonzero(np.frombuffer(sample, np.uint8) > 127)
        if str(sample, "utf-8", "ignore").isascii() and 50 * len(_NOT_WESTERN.findall(sample)) <= accents:
            return "cp1252"
    return "utf-8"


def whole_lines(data: memoryview, layout: TextLayout, final: bool) -> tuple[Text, Rows]:
    """The whole lines of `data`, and the offset in `data` after each. Undecodable lines become invalid UTF-8."""
    ends = layout.line_ends(data, final)
    data = data[: int(ends[-1:].sum())]
    if layout.encoding == "utf-8":
        return Text(np.frombuffer(data, np.uint8), ends), ends
    encoding = str(layout.encoding)
    try:
        recoded = str(data, encoding).encode()
    except UnicodeError:
        pass
    else:
        stops = layout._replace(line_feed=b"\n", carriage_return=b"\r").line_ends(memoryview(recoded), True)
        if len(stops) == len(ends):
            return Text(np.frombuffer(recoded, np.uint8), stops), ends
    lines = [_recoded(data[start:stop], encoding) for start, stop in zip([0, *ends], ends, strict=False)]
    return Text(np.frombuffer(b"".join(lines), np.uint8), np.cumsum([len(line) for line in lines])), ends


def _recoded(line: memoryview, encoding: str) -> bytes:
    try:
        return str(line, encoding).encode() or b"\n"
    except UnicodeError:
        return (
            str(line, encoding, "replace").encode("utf-8", "replace").rstrip(b"\r\n").replace(b"\xef\xbf\xbd", b"\xff")
            + b"\n"
        )


def after_lines(text: Text, count: int) -> Text:
    start = text.stops[:count][-1:].sum()
    return Text(text.data[start:], text.stops[count:] - start)


def first_lines(text: Text, count: int) -> Text:
    stops = text.stops[:count]
    return Text(text.data[: stops[-1:].sum()], stops)
