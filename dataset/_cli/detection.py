"""Telling a file's format and compression: by its content where that decides, and otherwise by its name."""

from __future__ import annotations

import csv
import json
import re
from contextlib import closing

from feedline._cli.formats import FORMATS
from feedline.formats.storage.byte_streams import ByteWindow
from feedline.formats.storage.compression import detect_compression, open_stream
from feedline.formats.storage.files import base_name
from feedline.formats.tar import HEADER_BYTES, is_header
from feedline.formats.text_layout import byte_order_mark, unmarked_utf16
from feedline.formats.tfrecord import starts_with_tfrecord

_HEAD_BYTES = 1 << 16
_LONGEST_COLUMN_NAME = 40
_NAMED = {
    "tfrecord": r"[._-]tfrec(ords?)?(\b|_)",
    "parquet": r"\.(parquet|pq)$",
    "arrow": r"\.(arrows?|feather|ipc)$",
    "tar": r"\.(tar(\.\w+)?|tgz|txz)$",
    "recordio": r"\.recordio\b",
    "csv": r"\.[ctp]sv(\.\w+)?$",
    "jsonl": r"\.(jsonl|ndjson)(\.\w+)?$",
    "text": r"\.(txt|log|md)(\.\w+)?$",
}
# Any other format is known by its own name as a suffix.
_NAMED |= {kind: rf"\.{kind}$" for kind in FORMATS if kind not in (*_NAMED, "fixed")}


def detect(path: str) -> tuple[str | None, str]:
    """The format, or None if it is none that can be told, and the compression, or ""."""
    head = _head(path, "")
    if found := _by_signature(head):
        return found, ""
    if compression := detect_compression(head):
        head = _head(path, compression)
    return _by_signature(head) or _by_name_or_text(base_name(path).lower(), head), compression


def _head(path: str, compression: str) -> bytes:
    with closing(open_stream(path, compression)) as stream:
        return bytes(ByteWindow(stream).peek(_HEAD_BYTES))


def _by_signature(head: bytes) -> str | None:
    if starts_with_tfrecord(head):
        return "tfrecord"
    if is_header(head[:HEADER_BYTES]):
        return "tar"
    if head.startswith(b"PAR1\x15"):
        return "parquet"
    if head.startswith(b"ARROW1\0\0"):
        return "arrow"
    return "recordio" if head.startswith(b"\x04\x03\x02\x01") else None


def _by_name_or_text(name: str, head: bytes) -> str | None:
    """A name counts even against the content, so that a file whose first bytes are damaged is reported as that."""
    named = next((kind for kind, pattern in reversed(_NAMED.items()) if re.search(pattern, name)), None)
    text = head.decode(byte_order_mark(head) or unmarked_utf16(head) or "utf-8", "replace").lstrip("\ufeff")
    if named in (None, "text") and 50 * len(re.findall(r"[\x00-\x08\x0e-\x1a\x1c-\x1f]", text)) > len(text):
        return None
    if named is not None:
        return named
    lines = [line for line in text.split("\n") if line.strip()]
    cut = len(head) == _HEAD_BYTES
    if lines and (_is_object(lines[0]) or (cut and len(lines) == 1 and lines[0].startswith('{"'))):
        return "jsonl"
    return "csv" if any(_is_table(lines, delimiter, cut) for delimiter in ",\t;|") else "text"


def _is_object(line: str) -> bool:
    try:
        return isinstance(json.loads(line), dict)
    except (ValueError, RecursionError):
        return False


def _is_table(lines: list[str], delimiter: str, cut: bool) -> bool:
    """Rows of one width, below a row that could be their names."""
    try:
        rows = list(csv.reader(lines, delimiter=delimiter))
    except csv.Error:
        return False
    rows = rows[:-1] if cut else rows
    if len(rows) < 2 or len(rows[0]) < 2 or max(map(len, rows[0])) > _LONGEST_COLUMN_NAME:
        return False
    return sum(len(row) == len(rows[0]) for row in rows) >= 0.95 * len(rows)
