"""TFRecord files: each record is a length, its checksum, the payload and its checksum."""

from __future__ import annotations

import os
import threading
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from types import TracebackType
from typing import Any, Self

import numpy as np

from feedline.formats import kernels
from feedline.formats.columns.blocks import Array, Block, Rows
from feedline.formats.columns.packed import record_block
from feedline.formats.errors import FETCH_AGAIN, Error, FailedPreconditionError, InvalidArgumentError
from feedline.formats.kernels.codes import Buffer, Stop
from feedline.formats.records.framing import Table
from feedline.formats.records.index_files import IndexFile
from feedline.formats.records.stream_format import Dropped, Findings, Found, Spans, StreamFormat, resume_at
from feedline.formats.storage.byte_streams import ByteWindow, StreamDamage
from feedline.formats.storage.compression import check_compression_type, compressor, detect_compression
from feedline.formats.storage.files import (
    AnyPath,
    add_suffix,
    atomic_write,
    file_size,
    is_remote,
    open_file,
    path_text,
    read_bytes,
)

_HEADER_BYTES = 12
_FRAME_BYTES = 16
# How many entries of a DALI index are compared with the file.
_SPOT_CHECKS = 16


@dataclass(frozen=True)
class TFRecordFormat(StreamFormat):
    compression_type: str | None = None

    def settings(self) -> dict[str, Any]:
        return {"format": "tfrecord"}

    def _detect_compression(self, path: str, head: bytes) -> str:
        # A length can look like a compressed stream's start, but the reverse would need a matching checksum.
        return "" if starts_with_tfrecord(head) else super()._detect_compression(path, head)

    def _scan(self, window: ByteWindow, offset: int) -> Findings:
        resume_at(window, offset)
        while True:
            packed_ends, stop = kernels.split_tfrecords(window.data, self.max_record_bytes)
            if packed_ends:
                ends = np.frombuffer(packed_ends, np.int64)
                yield Found(Spans(window.give_away(), *_payload_spans(ends)), ends + window.offset)
                window.advance(int(ends[-1]))
            if stop == Stop.BAD_LENGTH:
                raise StreamDamage(_bad_length(window))
            length = int.from_bytes(window.data[:8], "little") if len(window.data) >= _HEADER_BYTES else 0
            if stop != Stop.INCOMPLETE:
                damaged = f"its data, at byte {window.offset:,}, fails its checksum; {FETCH_AGAIN}"
                yield Dropped(self._too_long(length) if stop == Stop.TOO_LONG else damaged)
                if not window.advance(length + _FRAME_BYTES):
                    return
            elif not window.at_end:
                window.fill(length + _FRAME_BYTES)
            elif window.data:
                raise StreamDamage(
                    f"the file is cut short, {len(window.data):,} bytes into the record at byte {window.offset:,}; "
                    + FETCH_AGAIN
                )
            else:
                return


def starts_with_tfrecord(head: bytes) -> bool:
    """Whether `head` starts with a length and its checksum."""
    return len(head) >= _HEADER_BYTES and kernels.split_tfrecords(head[:_HEADER_BYTES], 0)[1] != Stop.BAD_LENGTH


def _payload_spans(ends: Rows) -> tuple[Rows, Rows]:
    """The start and size of each payload, in frames that follow one another from 0."""
    starts = np.concatenate([[0], ends[:-1]])
    return starts + _HEADER_BYTES, ends - starts - _FRAME_BYTES


def _bad_length(window: ByteWindow) -> str:
    if window.offset:
        return f"its length, at byte {window.offset:,}, fails its checksum; {FETCH_AGAIN}"
    if compression := detect_compression(bytes(window.data[:4096])):
        return f'its length fails its checksum, and the data looks compressed; try compression_type="{compression}"'
    return "its length fails its checksum; the file is damaged, or is not a TFRecord file"


@dataclass(frozen=True)
class TFRecordFraming:
    format: TFRecordFormat
    records_before = 0

    def table(self, path: str, folder: str | None) -> Table:
        return IndexFile(path, self.format.settings(), folder, self._find_offsets)

    def _find_offsets(self, path: str) -> Rows:
        beside = [] if is_remote(path) else [os.path.splitext(path)[0] + ".idx"]
        for index_path in (add_suffix(path, ".idx"), *beside):
            if (offsets := _dali_offsets(path, index_path)) is not None:
                return offsets
        return np.concatenate([[0], *self.format.record_ends(path)])

    def cut(self, data: Array, ends: Rows, paths: Sequence[str], origins: Rows, offsets: Rows) -> Block | None:
        if kernels.split_tfrecords(data.data, self.format.max_record_bytes)[0] != ends.tobytes():
            return None
        return record_block(data.data, *_payload_spans(ends), origins)


def _dali_offsets(path: str, index_path: str) -> Rows | None:
    """Nothing ties such an index to its file, so it must cover the file exactly, and agree where it is tried."""
    try:
        starts, sizes = np.array(read_bytes(index_path).split()).astype(np.int64).reshape(-1, 2).T
    except (OSError, ValueError, OverflowError, Error):
        return None
    offsets = np.concatenate([[0], np.cumsum(sizes)])
    if (
        not len(sizes)
        or (sizes < _FRAME_BYTES).any()
        or (starts != offsets[:-1]).any()
        or offsets[-1] != file_size(path)
    ):
        return None
    with open_file(path) as file:
        for row in np.linspace(0, len(sizes) - 1, _SPOT_CHECKS).astype(int).tolist():
            file.seek(int(starts[row]))
            if int.from_bytes(file.read(8), "little") != sizes[row] - _FRAME_BYTES:
                return None
    return offsets


class TFRecordWriter:
    """Writes a TFRecord file. The file appears only when it is closed, and not at all if its `with` block raises.

    Args:
        path: The file's path or URL.
        compression_type: `"GZIP"`, `"ZLIB"`, `"ZSTD"`, `"BZ2"` or `"XZ"`; none by default. TensorFlow reads the
            first two.

    Raises:
        OSError: The file cannot be written.

    >>> with fl.TFRecordWriter("data.tfrecord") as writer:
    ...     writer.write(fl.encode_example({"label": 1}))
    """

    def __init__(self, path: AnyPath, compression_type: str | None = None) -> None:
        self._writing: ExitStack | None = None
        self._failure: str | None = None
        self._process = os.getpid()
        self._path = path_text(path)
        compression_type = check_compression_type(compression_type)
        self._compressor = compressor(compression_type) if compression_type else None
        self._lock = threading.Lock()
        writing = ExitStack()
        self._file = writing.enter_context(atomic_write(self._path))
        self._writing = writing

    def write(self, record: Buffer) -> None:
        """Appends one record.

        Args:
            record: Any bytes, such as the result of `fl.encode_example`.
        """
        if not isinstance(record, bytes | bytearray | memoryview):
            raise InvalidArgumentError(
                f"a record must be bytes, not {type(record).__name__}; use encode_example for a dict, or str.encode"
            )
        framed = kernels.frame_tfrecord(bytes(record))
        with self._lock:
            if self._writing is None:
                raise FailedPreconditionError(f"the writer of {self._path} is closed")
            try:
                self._file.write(self._compressor.compress(framed) if self._compressor else framed)
            except BaseException as error:
                # Part of a record may have gone out, so this file must never take its name.
                self._failure = repr(error)
                self._abandon(error)
                raise

    def flush(self) -> None:
        """Hands buffered bytes to the operating system. Readers still see nothing until `close`."""
        with self._lock:
            if self._writing is not None:
                self._file.flush()

    def close(self) -> None:
        """Finishes the file and gives it its name. After a failure to write there is no file, and this raises."""
        with self._lock:
            if self._failure:
                raise FailedPreconditionError(f"{self._path} was not written, because of {self._failure}")
            writing, self._writing = self._writing, None
            if writing is not None:
                try:
                    with writing:
                        self._file.write(self._compressor.flush() if self._compressor else b"")
                except BaseException as error:
                    self._failure = repr(error)
                    raise

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is None:
            self.close()
        else:
            with self._lock:
                self._abandon(error)

    def __del__(self) -> None:
        if getattr(self, "_writing", None) is not None:
            problem = f"{self._path} was not written, because its TFRecordWriter was never closed; use it in `with`"
            self._abandon(FailedPreconditionError(problem))
            if self._process == os.getpid():
                warnings.warn(problem, RuntimeWarning, stacklevel=2)

    def _abandon(self, error: BaseException) -> None:
        writing, self._writing = self._writing, None
        if writing is not None:
            writing.__exit__(type(error), error, error.__traceback__)
