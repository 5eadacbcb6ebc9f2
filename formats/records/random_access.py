"""Reading records by their numbers, from many files, with few of them open."""

from __future__ import annotations

import io
import os
import random
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import chain, pairwise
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
_FILES_AT_ONCE = 64
# 256 MB of offsets. Beyond that they are looked up in the index files.
_OFFSETS_HELD = 1 << 25


class Catalog:
    """The tables of a source's files. Each is made when first needed, and again when its file has changed."""

    def __init__(self, framing: Framing, folder: str | None) -> None:
        self.framing, self._folder = framing, folder
        self._tables: dict[str, Table] = {}
        self.changes = 0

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
        self.changes += len(self._tables) < len(known)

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
            firsts = range(0, len(requests), _FILES_AT_ONCE)
            whole = all(self._read_overlapped(requests[first : first + _FILES_AT_ONCE]) for first in firsts)
        else:
            whole = all(self._read_local(*request) for request in requests)
        return data if whole else data[:0]

    def _read_overlapped(self, requests: list[tuple[int, Rows, Rows, Array]]) -> bool:
        """Opens the files at once, and then asks for their spans at once."""
        with ExitStack() as opened:
            reads = map_in_parallel(lambda request: self._reads_for(opened, *request), requests)
            return all(map_in_parallel(lambda read: read(), list(chain.from_iterable(reads))))

    def _read_local(self, number: int, starts: Rows, sizes: Rows, out: Array) -> bool:
        try:
            file = self._open.get(number) or io.FileIO(self.paths[number])
        except FileNotFoundError:
            raise missing(self.paths[number]) from None
        try:
            status = os.fstat(file.fileno())
            if (status.st_size, status.st_mtime_ns) != self.tables[number].version[1:]:
                raise self._changed(number)
            # For a few spans, looking for neighbours would cost more than reading.
            spans = _merged(starts, sizes) if len(starts) > 16 else (starts, sizes)
            return kernels.read_spans(file.fileno(), *spans, out) == len(out)
        finally:
            self._keep_or_close(number, file)

    def _reads_for(
        self, opened: ExitStack, number: int, starts: Rows, sizes: Rows, out: Array
    ) -> list[Callable[[], bool]]:
        if not is_remote(self.paths[number]):
            return [partial(self._read_local, number, starts, sizes, out)]
        file = cast(RemoteFile, self._open.get(number) or open_file(self.paths[number]))
        opened.callback(self._keep_or_close, number, file)
        # Some web servers tell no size before the whole file has been sent.
        (known_size, known_tag), (size, tag) = self.tables[number].version[1:], file.version
        if known_size not in (None, size) or known_tag != tag:
            raise self._changed(number)
        starts, sizes = _merged(starts, sizes)
        spans = zip(starts.tolist(), np.split(out, np.cumsum(sizes)[:-1]), strict=True)
        return [partial(_read_span, file, start, part, is_alone=len(starts) == 1) for start, part in spans]

    def _changed(self, number: int) -> DataLossError:
        return DataLossError(f"{self.paths[number]} has changed during this epoch. Start the epoch again.")

    def _keep_or_close(self, number: int, file: Any) -> None:
        if number in self._open or len(self._open) < _FILES_KEPT_OPEN:
            self._open[number] = file
        else:
            file.close()


def _read_span(file: RemoteFile, start: int, out: Array, *, is_alone: bool) -> bool:
    """A file with one span may be being read in order, and then its requests should run ahead."""
    if is_alone:
        file.seek(start)
    piece = np.frombuffer(file.read(len(out)) if is_alone else file.read_at(start, len(out)), np.uint8)
    out[: len(piece)] = piece
    return len(piece) == len(out)


def _merged(starts: Rows, sizes: Rows) -> tuple[Rows, Rows]:
    """The same bytes, with neighbours in one span."""
    firsts = np.flatnonzero(np.concatenate([[True], starts[1:] != (starts + sizes)[:-1]]))
    return starts[firsts], np.add.reduceat(sizes, firsts)
