"""Reading records by their numbers, from many files, with few of them open."""

from __future__ import annotations

import os
import random
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from feedline.formats.blocks import Array, Block, Rows, in_turns
from feedline.formats.errors import DataLossError
from feedline.formats.files import file_versions, is_remote, open_file
from feedline.formats.framings import Framing, Table
from feedline.formats.origins import origin_text, pack_origins

# Other files are opened for each read. That costs microseconds, and keeps far below the usual limit of 256.
_FILES_KEPT_OPEN = 24
# 256 MB of offsets. Beyond that they are looked up in the index files.
_OFFSETS_HELD = 1 << 25
_REMOTE_READS_AT_ONCE = 16


class Catalog:
    """The tables of a source's files. Each is made when first needed, and again when its file has changed."""

    def __init__(self, framing: Framing, folder: str | None) -> None:
        self.framing, self._folder = framing, folder
        self._tables: dict[str, Table] = {}

    def tables(self, paths: Sequence[str]) -> list[Table]:
        known = self._tables
        missing = [path for path in dict.fromkeys(paths) if path not in known]
        # Ranks that start together then build different indexes first, and find the others' finished.
        random.SystemRandom().shuffle(missing)
        for path in missing:
            known[path] = self.framing.table(path, self._folder)
        return [known[path] for path in paths]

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
        self._open: dict[int, Any] = {}

    def fetch(self, files: Rows, rows: Rows) -> Block:
        """Record `rows[i]` of file `files[i]`, for each i. They are read in the order in which they are stored."""
        order = np.lexsort((rows, files))
        files, rows = files[order], rows[order]
        firsts = np.flatnonzero(np.diff(files, prepend=-1)).tolist()
        requests = [
            (number, *self.tables[number].spans(rows[first:last], self._hold[number]))
            for number, first, last in zip(files[firsts].tolist(), firsts, [*firsts[1:], len(rows)], strict=True)
        ]
        sizes, origins = np.concatenate([request[2] for request in requests]), self._first_origins[files] + rows
        paths = [self.paths[number] for number in files.tolist()]
        block = self._framing.cut(self._read(requests, int(sizes.sum())), np.cumsum(sizes), paths, origins)
        if block is None:
            raise DataLossError(
                f"{origin_text(int(origins[0]))}{', or one read with it,' if len(rows) > 1 else ''} is cut short, "
                "damaged or too long, or the file has changed since it was opened. Read the file in order to see which."
            )
        return in_turns([block], order)

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].close()

    def _read(self, requests: list[tuple[int, Rows, Rows]], size: int) -> Array:
        """The spans end to end. It is shorter than `size` if a file is."""
        if len(requests) > 1 and is_remote(self.paths[requests[0][0]]):
            from concurrent.futures import ThreadPoolExecutor

            with ThreadPoolExecutor(_REMOTE_READS_AT_ONCE) as pool:
                parts = list(pool.map(self._read_file, *zip(*requests, strict=True)))
        else:
            parts = [self._read_file(*request) for request in requests]
        return np.frombuffer(b"".join([piece for part in parts for piece in part]), np.uint8)

    def _read_file(self, number: int, starts: Rows, sizes: Rows) -> list[bytes]:
        if len(starts) > 8 and len(breaks := np.flatnonzero(starts[1:] != (starts + sizes)[:-1]) + 1) < len(starts) - 1:
            firsts = np.concatenate([[0], breaks])
            starts, sizes = starts[firsts], np.add.reduceat(sizes, firsts)
        file = self._open.get(number) or open_file(self.paths[number])
        try:
            return _read_spans(file, starts.tolist(), sizes.tolist())
        finally:
            if number in self._open or len(self._open) < _FILES_KEPT_OPEN:
                self._open[number] = file
            else:
                file.close()


def _read_spans(file: Any, starts: list[int], sizes: list[int]) -> list[bytes]:
    descriptor = None
    with suppress(OSError, AttributeError):
        descriptor = file.fileno()
    if descriptor is not None and hasattr(os, "pread"):
        return list(map(os.pread, [descriptor] * len(starts), sizes, starts))
    pieces = []
    for start, size in zip(starts, sizes, strict=True):
        file.seek(start)
        pieces.append(file.read(size))
    return pieces
