"""The `.idx` file that Megatron keeps beside a `.bin` of tokens. Numbers are little-endian.

magic | version (u64) | dtype code (u8) | sequences (u64) | document marks (u64)
tokens in each sequence (i32) | byte offset of each (i64) | the marks (i64) | if multimodal, a mode for each (i8)
"""

from __future__ import annotations

import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

import numpy as np

from feedline.formats.columns.blocks import Rows
from feedline.formats.errors import FETCH_AGAIN, DataLossError
from feedline.formats.storage.files import file_version, open_file

_MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")
_DTYPES = dict(enumerate(["u1", "i1", "<i2", "<i4", "<i8", "<f8", "<f4", "<u2"], 1))
_ENTRIES_AT_ONCE = 1 << 20


class MegatronIndex:
    """Making one checks every entry: the sequences must lie end to end, and fill the `data_bytes` of the `.bin`."""

    def __init__(self, path: str, data_bytes: int) -> None:
        self._path, self._version, self._data_bytes = path, file_version(path), data_bytes
        self._offsets: Rows | None = None
        self.longest = 0
        with open_file(path) as file:
            self._read_header(file)
            self._check_entries(file)

    def spans(self, rows: Rows, hold: bool) -> tuple[Rows, Rows]:
        if self._offsets is None and hold:
            with self._reopened() as file:
                self._offsets = self._edges(file, 0, self.count)
        if self._offsets is None:
            with self._reopened() as file:
                starts, ends = np.array([self._edges(file, row, row + 1) for row in rows.tolist()]).T
        else:
            starts, ends = self._offsets[rows], self._offsets[rows + 1]
        return starts, ends - starts

    def _read_header(self, file: BinaryIO) -> None:
        header = file.read(_HEADER.size)
        if len(header) < _HEADER.size or not header.startswith(_MAGIC):
            raise self._damage(f"it does not start with the header of Megatron's mmap format, but {header[:9]!r}")
        _, version, code, count, marks = _HEADER.unpack(header)
        if version != 1:
            raise self._damage(f"it has version {version}, and only 1 is known")
        if code not in _DTYPES:
            raise self._damage(f"its dtype code is {code}, and only 1 to 8 are known")
        self.dtype = np.dtype(_DTYPES[code])
        self.count: int = count
        needed, size = _HEADER.size + 12 * count + 8 * marks, file.seek(0, os.SEEK_END)
        if size not in (needed, needed + count):
            raise self._damage(f"it has {size:,} bytes, and its {count:,} sequences need {needed:,}")

    def _check_entries(self, file: BinaryIO) -> None:
        end = 0
        for first in range(0, self.count, _ENTRIES_AT_ONCE):
            last = min(first + _ENTRIES_AT_ONCE, self.count)
            file.seek(_HEADER.size + 4 * first)
            sizes = np.frombuffer(file.read(4 * (last - first)), "<i4").astype(np.int64) * self.dtype.itemsize
            ends = end + np.cumsum(sizes)
            if (wrong := (sizes < 0) | (self._edges(file, first, last)[:-1] != ends - sizes)).any():
                raise self._damage(f"the lengths and offsets disagree at sequence {first + wrong.argmax() + 1:,}")
            end, self.longest = int(ends[-1]), max(self.longest, int(sizes.max()))
        if end != self._data_bytes:
            raise DataLossError(
                f"{self._path} describes {end:,} bytes of tokens, and the .bin has {self._data_bytes:,}. One is cut "
                "short or damaged, or they are not a pair; fetch or write both again"
            )

    def _edges(self, file: BinaryIO, first: int, last: int) -> Rows:
        """Where each of these sequences starts, and then where the last ends."""
        file.seek(_HEADER.size + 4 * self.count + 8 * first)
        edges = np.frombuffer(file.read(8 * (min(last + 1, self.count) - first)), "<i8")
        return edges if last < self.count else np.append(edges, self._data_bytes)

    @contextmanager
    def _reopened(self) -> Iterator[BinaryIO]:
        if file_version(self._path) != self._version:
            raise DataLossError(f"{self._path} has changed since it was opened. Make the dataset again.")
        with open_file(self._path) as file:
            yield file

    def _damage(self, problem: str) -> DataLossError:
        return DataLossError(f"{self._path} is not a sound Megatron index: {problem}; {FETCH_AGAIN}")
