"""Reading the rows of Arrow files by their numbers."""

from __future__ import annotations

import logging
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from feedline.formats import kernels
from feedline.formats.arrow.format import ArrowFormat, checked
from feedline.formats.arrow.messages import StoredBatch
from feedline.formats.arrow.problems import Damage, reporting
from feedline.formats.arrow.ranges import RangeReader, Ranges
from feedline.formats.columns.blocks import BLOCK_BYTES, Array, Block, Rows, concatenate
from feedline.formats.columns.from_arrow import picked_rows, table_block
from feedline.formats.columns.origins import pack_origins
from feedline.formats.errors import DataLossError
from feedline.formats.records.format import raised
from feedline.formats.records.random_access import Catalog
from feedline.formats.storage.background import map_in_parallel
from feedline.formats.storage.files import FileVersion, file_version, is_remote, known_version, open_file, opener

# Bytes that nobody wants cost less than another read, up to this many.
_LOCAL_HOLE, _REMOTE_HOLE = 1 << 11, 1 << 17
# Of batches that can only be decoded whole.
_KEPT_BYTES = 256 * BLOCK_BYTES


class ArrowLayout(NamedTuple):
    """`edges` has the number of rows before each batch. `ranges` is None where batches must be decoded whole."""

    version: FileVersion
    count: int  # type: ignore[assignment]
    batches: list[StoredBatch]
    edges: Rows
    ranges: RangeReader | None


class _Layouts(NamedTuple):
    """Takes the place of a `Framing`, since a row's values do not lie together."""

    format: ArrowFormat
    records_before: int = 0

    def table(self, path: str, folder: str | None) -> ArrowLayout:
        version = file_version(path)
        with open_file(path) as file, reporting("Arrow", path, raised):
            arrow = self.format.opened(file, path)
            batches = [batch for batch in arrow.batches() if batch.rows]
            is_plain = RangeReader.can_read(arrow.schema, arrow.names, batches)
            ranges = RangeReader(arrow.schema, arrow.names, batches) if is_plain else None
        edges = np.cumsum([0, *(batch.rows for batch in batches)])
        return ArrowLayout(version, int(edges[-1]), [] if is_plain else batches, edges, ranges)


class ArrowCatalog(Catalog):
    def __init__(self, arrow: ArrowFormat) -> None:
        layouts: Any = _Layouts(arrow)
        super().__init__(layouts, None)
        self._format = arrow

    def fetcher(self, paths: Sequence[str]) -> Any:
        return _RowFetcher(self._format, paths, self.tables(paths))

    def __reduce__(self) -> tuple[Any, ...]:
        return (ArrowCatalog, (self._format,))


class _RowFetcher:
    """As `RecordFetcher`."""

    def __init__(self, arrow: ArrowFormat, paths: Sequence[str], layouts: list[Any]) -> None:
        self._format, self._paths = arrow, paths
        self.tables: list[ArrowLayout] = layouts
        self._openers: dict[int, Callable[[], BinaryIO]] = {}
        self._decoded: OrderedDict[tuple[int, int], Any] = OrderedDict()
        self._decoded_bytes = self._decodings = 0
        self._decodings_expected = 3 * sum(len(layout.batches) for layout in self.tables)

    def fetch(self, files: Rows, rows: Rows) -> Block:
        firsts = np.cumsum([0, *(layout.count for layout in self.tables)])
        wanted, places = np.unique(firsts[files] + rows, return_inverse=True)
        owners = np.searchsorted(firsts, wanted, "right") - 1
        block = concatenate([self._rows(file, wanted[part] - firsts[file]) for file, part in _runs_of(owners)])
        return block if len(wanted) == len(rows) and (np.diff(places) == 1).all() else block.take(places)

    def close(self) -> None:
        self._openers.clear()
        self._decoded.clear()

    def _rows(self, file: int, rows: Rows) -> Block:
        """`rows` rise."""
        path, layout = self._paths[file], self.tables[file]
        batches = np.searchsorted(layout.edges, rows, "right") - 1
        within = rows - layout.edges[batches]
        with reporting("Arrow", f"{path}, record {rows[0] + 1}", raised), self._open(file) as opened:
            if layout.ranges is None:
                parts = [(self._whole(file, batch, opened), within[part]) for batch, part in _runs_of(batches)]
                block = concatenate([picked_rows(*part) for part in parts])
            else:
                firsts = np.flatnonzero(np.concatenate([[True], (np.diff(within) != 1) | (np.diff(batches) != 0)]))
                ranges = Ranges(batches[firsts], within[firsts], np.diff(firsts, append=len(rows)))
                block = table_block(checked(layout.ranges.read(ranges, partial(self._read_spans, file, opened))))
            # Several rows that fail together are asked for again, by halves.
            if block.nbytes() > self._format.max_record_bytes:
                raise Damage(self._format._too_long(block.nbytes()))
        return block.located(pack_origins(path, self._format.unit, rows + 1))

    def _open(self, file: int) -> BinaryIO:
        path = self._paths[file]
        if file not in self._openers:
            self._openers[file] = opener(path)
        opened, (_, size, stamp) = self._openers[file](), self.tables[file].version
        now = known_version(path)
        if size not in (None, now.size) or stamp != now.stamp:
            opened.close()
            raise DataLossError(f"{path} has changed during this epoch. Start the epoch again.")
        return opened

    def _whole(self, file: int, batch: int, opened: BinaryIO) -> Any:
        if (file, batch) in self._decoded:
            self._decoded.move_to_end((file, batch))
            return self._decoded[file, batch]
        decoded = self._format.opened(opened, self._paths[file]).decode(self.tables[file].batches[batch])
        self._decoded_bytes += decoded.get_total_buffer_size()
        while self._decoded and self._decoded_bytes > _KEPT_BYTES:
            self._decoded_bytes -= self._decoded.popitem(last=False)[1].get_total_buffer_size()
        self._decoded[file, batch], self._decodings = decoded, self._decodings + 1
        if self._decodings == self._decodings_expected + 1:
            logging.getLogger("feedline").warning(
                "%s is compressed, or has dictionaries or views, so each row that is read by position costs a whole "
                "batch. Give shuffle a buffer_size, or write the files without those.",
                self._paths[file],
            )
        return decoded

    def _read_spans(self, file: int, opened: BinaryIO, starts: Rows, sizes: Rows) -> Array:
        """Spans that lie close together are read as one."""
        starts, sizes = starts[sizes > 0], sizes[sizes > 0]
        if not len(starts):
            return np.empty(0, np.uint8)
        remote, stops = is_remote(self._paths[file]), starts + sizes
        holes = starts[1:] - stops[:-1]
        is_first = np.concatenate([[True], (holes > (_REMOTE_HOLE if remote else _LOCAL_HOLE)) | (np.diff(starts) < 0)])
        firsts = np.flatnonzero(is_first)
        run_starts = starts[firsts]
        run_sizes = np.maximum.reduceat(stops, firsts) - run_starts
        if remote:
            spans = list(zip(run_starts.tolist(), run_sizes.tolist(), strict=True))
            data = np.frombuffer(b"".join(map_in_parallel(partial(_fetch, self._openers[file]), spans)), np.uint8)
        else:
            data = np.empty(run_sizes.sum(), np.uint8)
            data = data[: kernels.read_spans(opened.fileno(), run_starts, run_sizes, data)]
        if len(data) < run_sizes.sum():
            raise Damage("it was cut short while it was being read")
        if len(firsts) == len(starts):
            return data
        places = starts + (np.cumsum(run_sizes) - run_sizes - run_starts)[np.cumsum(is_first) - 1]
        joined = np.empty(sizes.sum(), np.uint8)
        kernels.copy_spans(data, places, sizes, joined, np.cumsum(sizes) - sizes)
        return joined


def _fetch(open_again: Callable[[], BinaryIO], span: tuple[int, int]) -> bytes:
    with open_again() as file:
        file.seek(span[0])
        return file.read(span[1])


def _runs_of(numbers: Rows) -> list[tuple[int, slice]]:
    """Each of the sorted `numbers` once, with where it stands."""
    edges = [*np.flatnonzero(np.diff(numbers, prepend=-1)).tolist(), len(numbers)]
    return [(int(numbers[start]), slice(start, stop)) for start, stop in pairwise(edges)]
