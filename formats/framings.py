"""For each format with random access: how to find the records of a file, and how to read those that were cut out."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Sequence
from contextlib import closing
from typing import Any, Protocol

import numpy as np

from feedline.formats import kernels
from feedline.formats.blocks import Array, Block, Rows, StringBlock, object_array
from feedline.formats.compression import suffix_compression
from feedline.formats.errors import DataLossError, Error, InvalidArgumentError
from feedline.formats.files import add_suffix, file_size, file_version, is_remote, open_file, read_bytes
from feedline.formats.fixed_length import FixedLengthFormat
from feedline.formats.index_files import IndexFile
from feedline.formats.lines import TextLayout
from feedline.formats.packed import record_block
from feedline.formats.stream_format import Run, StreamFormat
from feedline.formats.streams import FileStream, Window
from feedline.formats.text import TextFormat
from feedline.formats.tfrecord import TFRecordFormat, payload_spans

_SNIFFED_BYTES = 4096
_SPOT_CHECKS = 16


class Table(Protocol):
    """Where the records of one file lie. `version` is the `file_version` that it describes."""

    version: list[Any]
    count: int

    def spans(self, rows: Rows, hold: bool) -> tuple[Rows, Rows]:
        """The offset and size of each of `rows`. With `hold`, it may keep all the offsets in memory."""


class Framing(Protocol):
    @property
    def format(self) -> StreamFormat: ...

    @property
    def records_before(self) -> int:
        """How many records at the start of each file are numbered and not delivered."""

    def table(self, path: str, folder: str | None) -> Table: ...

    def cut(self, data: Array, ends: Rows, paths: Sequence[str], origins: Rows) -> Block | None:
        """The records in `data`, which end at `ends` and come from `paths`. None if it does not hold just those."""


def _record_ends(record_format: StreamFormat, path: str) -> list[Rows]:
    with closing(FileStream(path)) as stream:
        compression = record_format.compression_type or record_format._detect_compression(
            path, stream.read(_SNIFFED_BYTES)
        )
    if compression and record_format.compression_type != "":
        raise InvalidArgumentError(
            f"{path} is compressed with {compression}, so it can be read only from its start. Decompress it, or leave "
            "out index=True and shuffle with a buffer_size."
        )
    ends, passed = [], 0
    with closing(record_format._scan_file(path, 0)) as scan:
        for found in scan:
            if not isinstance(found, Run):
                raise DataLossError(f"{path}, {record_format.unit} {passed + 1}: {found.problem}")
            ends.append(found.ends)
            passed += len(found.ends)
    return ends


@dataclasses.dataclass(frozen=True)
class TFRecordFraming:
    format: TFRecordFormat
    records_before = 0

    def table(self, path: str, folder: str | None) -> Table:
        return IndexFile(path, self.format.settings(), folder, self._scan)

    def _scan(self, path: str) -> Rows:
        beside = [] if is_remote(path) else [os.path.splitext(path)[0] + ".idx"]
        for index_path in (add_suffix(path, ".idx"), *beside):
            if (offsets := _dali_offsets(path, index_path)) is not None:
                return offsets
        return np.concatenate([[0], *_record_ends(self.format, path)])

    def cut(self, data: Array, ends: Rows, paths: Sequence[str], origins: Rows) -> Block | None:
        if kernels.split_tfrecords(data.data, self.format.max_record_bytes)[0] != ends.tobytes():
            return None
        return record_block(data.data, *payload_spans(ends), origins)


def _dali_offsets(path: str, index_path: str) -> Rows | None:
    """Nothing ties such an index to its file, so it must cover the file exactly, and agree where it is tried."""
    try:
        starts, sizes = np.array(read_bytes(index_path).split()).astype(np.int64).reshape(-1, 2).T
    except (OSError, ValueError, OverflowError, Error):
        return None
    offsets = np.concatenate([[0], np.cumsum(sizes)])
    if not len(sizes) or (sizes < 16).any() or (starts != offsets[:-1]).any() or offsets[-1] != file_size(path):
        return None
    with open_file(path) as file:
        for row in np.linspace(0, len(sizes) - 1, _SPOT_CHECKS).astype(int).tolist():
            file.seek(int(starts[row]))
            if int.from_bytes(file.read(8), "little") != sizes[row] - 16:
                return None
    return offsets


@dataclasses.dataclass(frozen=True)
class LineFraming:
    format: TextFormat
    _layouts: dict[str, TextLayout] = dataclasses.field(default_factory=dict)

    @property
    def records_before(self) -> int:
        return self.format.skip_header_lines

    def table(self, path: str, folder: str | None) -> Table:
        # The file may have changed, and another process may have indexed it already.
        self._layouts.pop(path, None)
        return IndexFile(path, self.format.settings(), folder, self._scan)

    def _scan(self, path: str) -> Rows:
        ends = _record_ends(dataclasses.replace(self.format, skip_header_lines=0), path)
        offsets = np.concatenate([[self._layout(path).mark_bytes], *ends])
        return offsets[min(self.records_before, len(offsets) - 1) :]

    def cut(self, data: Array, ends: Rows, paths: Sequence[str], origins: Rows) -> Block | None:
        layouts = {self._layout(path)._replace(mark_bytes=0) for path in set(paths)}
        if len(layouts) == 1 and (lines := self._lines(layouts.pop(), data, ends)) is not None:
            return StringBlock(object_array(lines), origins)
        # Files differ in encoding, or a line without an end ran into the next.
        lines = []
        for path, line in zip(paths, np.split(data, ends[:-1]), strict=True):
            if (one := self._lines(self._layout(path), line, np.array([len(line)]))) is None:
                return None
            lines += one
        return StringBlock(object_array(lines), origins)

    def _lines(self, layout: TextLayout, data: Array, ends: Rows) -> list[Any] | None:
        found = layout.split(data.data, self.format.max_record_bytes, True)
        return found.lines if not found.rejected and np.array_equal(found.ends, ends) else None

    def _layout(self, path: str) -> TextLayout:
        if path not in self._layouts:
            with closing(FileStream(path)) as stream:
                self._layouts[path] = TextLayout.detect(Window(stream), self.format.encoding)
        return self._layouts[path]


@dataclasses.dataclass(frozen=True)
class FixedFraming:
    format: FixedLengthFormat
    records_before = 0

    def is_plain(self, path: str) -> bool:
        """Whether the file is certainly not compressed, by its name alone."""
        return not (suffix_compression(path) if self.format.compression_type is None else self.format.compression_type)

    def table(self, path: str, folder: str | None) -> Table:
        return _FixedTable(self.format, path)

    def cut(self, data: Array, ends: Rows, paths: Sequence[str], origins: Rows) -> Block | None:
        size = self.format.record_bytes
        if len(data) != size * len(ends):
            return None
        return record_block(data.data, ends - size, np.full(len(ends), size), origins)


class _FixedTable:
    """A partial last record counts, so that reaching it is an error and not a silent end."""

    def __init__(self, record_format: FixedLengthFormat, path: str) -> None:
        self.version, self._format = file_version(path), record_format
        self._body = file_size(path) - record_format.header_bytes - record_format.footer_bytes
        self.count = -(-self._body // record_format.record_bytes) if self._body >= 0 else 1

    def spans(self, rows: Rows, hold: bool) -> tuple[Rows, Rows]:
        size = self._format.record_bytes
        return rows * size + self._format.header_bytes, np.clip(self._body - rows * size, 0, size)
