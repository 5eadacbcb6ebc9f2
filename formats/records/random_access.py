"""Reading records by their numbers, from many files, with few of them open."""

from __future__ import annotations

import io
import os
import random
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, cast

import numpy as np

from feedline.formats import kernels
from feedline.formats.columns.blocks import Array, Block, Rows, in_turns, object_array
from feedline.formats.columns.origins import origin_text, pack_origins
from feedline.formats.errors import DataLossError
from feedline.formats.records.framing import Framing, Table
from feedline.formats.storage.background import map_in_parallel
from feedline.formats.storage.files import file_versions, is_remote, open_file
from feedline.formats.storage.remote_file import RemoteFile
from feedline.formats.storage.store import missing

# Other files are opened for each read. That costs microseconds, and keeps far below the usual limit of 256.
_FILES_KEPT_OPEN = 24
# 256 MB of offsets. Beyond that they are looked up in the index files.
_OFFSETS_HELD = 1 << 25


class Catalog:
    """The tables of a source's files. Each is made when first needed, and again when its file has changed."""

    def __init__(self, framing: Framing, folder: str | None) -> None:
        self.framing, self._folder = framing, folder
        self._tables: dict[str, Table] = {}

    def tables(self, paths: Sequence[str]) -> list[Table]:
        known = self._tables
        unknown = [path for path in dict.fromkeys(paths) if path not in known]
        # Ranks that start together then build different indexes first, and find the others' finished.
        random.SystemRandom().shuffle(unknown)
        for path in unknown:
            known[path] = self.framing.table(path, self._folder)
        return [known[path] for path in paths]

    def fetcher(self, paths: Sequence[str]) -> RecordFetcher:
        return RecordFetcher(self, paths)

    def forget_changed(self) -> None:
        known = list(self._tables.items())
        versions = file_versions([path for path, _ in known])
        self._tables = {path: table for (path, table), now in zip(known, versions, strict=True) if now == table.version}

    def __reduce__(self) -> tuple[Any, ...]:
        return (Catalog, (self.framing, self._folder))


class RecordFetcher:
    def __init__(self, catalog: Catalog, paths: Sequence[str]) -> None:
        self._framing, self.paths, self.tables = catalog.framing, paths, catalog.tables(paths)
        self._hold = (np.cumsum([table.count for table in self.tables]) <= _OFFSETS_HELD).tolist()
        first = np.array(self._framing.records_before + 1)
        self._first_origins = np.array([pack_origins(path, self._framing.format.unit, first) for path in paths])
        self._path_array, self._remote = object_array(paths), any(map(is_remote, paths))
        self._open: dict[int, Any] = {}

    def fetch(self, files: Rows, rows: Rows) -> Block:
        """Record `rows[i]` of file `files[i]`, for each i. They are read in the order in which they are stored."""
        order = np.lexsort((rows, files))
        files, rows = files[order], rows[order]
        firsts = np.flatnonzero(np.diff(files, prepend=-1)).tolist()
        numbers, bounds = files[firsts].tolist(), [*firsts, len(rows)]
        spans = [
            self.tables[number].spans(rows[first:last], self._hold[number])
            for number, (first, last) in zip(numbers, pairwise(bounds), strict=True)
        ]
        starts, sizes = map(np.concatenate, zip(*spans, strict=True))
        data, origins = self._read(numbers, bounds, starts, sizes), self._first_origins[files] + rows
        block = self._framing.cut(data, np.cumsum(sizes), self._path_array[files].tolist(), origins, starts)
        if block is None:
            raise DataLossError(
                f"{origin_text(int(origins[0]))}{', or one read with it,' if len(rows) > 1 else ''} is cut short, "
                "damaged or too long, or the file has changed since it was opened. Read the file in order to see which."
            )
        return in_turns([block], order)

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].close()

    def _read(self, numbers: list[int], bounds: list[int], starts: Rows, sizes: Rows) -> Array:
        """The spans end to end, or nothing if a file is too short. File `numbers[i]` has those from `bounds[i]` on."""
        places = np.concatenate([[0], np.cumsum(sizes)])[bounds].tolist()
        data = np.empty(places[-1], np.uint8)
        requests = [
            (number, starts[first:last], sizes[first:last], data[start:stop])
            for number, (first, last), (start, stop) in zip(numbers, pairwise(bounds), pairwise(places), strict=True)
        ]
        if self._remote:
            whole = all(map_in_parallel(lambda request: self._read_anywhere(*request), requests))
        else:
            whole = all(self._read_local(*request) for request in requests)
        return data if whole else data[:0]

    def _read_anywhere(self, number: int, starts: Rows, sizes: Rows, out: Array) -> bool:
        return (self._read_remote if is_remote(self.paths[number]) else self._read_local)(number, starts, sizes, out)

    def _read_local(self, number: int, starts: Rows, sizes: Rows, out: Array) -> bool:
        try:
            file = self._open.get(number) or io.FileIO(self.paths[number])
        except FileNotFoundError:
            raise missing(self.paths[number]) from None
        try:
            status = os.fstat(file.fileno())
            if (status.st_size, status.st_mtime_ns) != self.tables[number].version[1:]:
                raise self._changed(number)
            return kernels.read_spans(file.fileno(), *_merged(starts, sizes), out) == len(out)
        finally:
            self._keep_or_close(number, file)

    def _read_remote(self, number: int, starts: Rows, sizes: Rows, out: Array) -> bool:
        file, filled = self._open.get(number) or open_file(self.paths[number]), 0
        try:
            # Some web servers tell no size before the whole file has been sent.
            known_size, known_tag = self.tables[number].version[1:]
            size, tag = cast(RemoteFile, file).version
            if known_size not in (None, size) or known_tag != tag:
                raise self._changed(number)
            for start, size in zip(*[column.tolist() for column in _merged(starts, sizes)], strict=True):
                file.seek(start)
                piece = np.frombuffer(file.read(size), np.uint8)
                out[filled : filled + len(piece)] = piece
                filled += len(piece)
        finally:
            self._keep_or_close(number, file)
        return filled == len(out)

    def _changed(self, number: int) -> DataLossError:
        return DataLossError(f"{self.paths[number]} has changed during this epoch. Start the epoch again.")

    def _keep_or_close(self, number: int, file: Any) -> None:
        if number in self._open or len(self._open) < _FILES_KEPT_OPEN:
            self._open[number] = file
        else:
            file.close()


def _merged(starts: Rows, sizes: Rows) -> tuple[Rows, Rows]:
    """The same bytes, with neighbours in one span. For a few spans, looking would cost more than reading."""
    if len(starts) <= 16:
        return starts, sizes
    firsts = np.flatnonzero(np.concatenate([[True], starts[1:] != (starts + sizes)[:-1]]))
    return starts[firsts], np.add.reduceat(sizes, firsts)
