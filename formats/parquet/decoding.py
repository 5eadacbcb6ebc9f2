"""One open Parquet file, decoded by Arrow a part of a row group at a time."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from feedline.formats.arrow.problems import Damage
from feedline.formats.columns.blocks import BLOCK_BYTES
from feedline.formats.columns.from_arrow import dtype_of_type
from feedline.formats.errors import is_system_failure
from feedline.formats.parquet.fetching import Chunks, PlannedFile
from feedline.formats.parquet.groups import RowGroup
from feedline.formats.storage.files import is_remote, opener
from feedline.formats.storage.store import missing

_MOST_ROWS = 1 << 14
# Stored sizes say little about a column of repeated values, so this many rows are decoded to find out.
_TRIAL_ROWS = 16
_READ_BYTES = 1 << 18
# Each column of a batch has a fixed cost, so batches grow with the table's width: quickly at first, and then slowly.
_BATCH_BYTES = np.array([2, 6, 6, 32]) * BLOCK_BYTES
_AT_WIDTHS = [12, 36, 768, 4096]
# Arrow's own limits on a footer's strings and lists. Neither can be longer than the footer itself.
_THRIFT_STRING, _THRIFT_LIST = 100_000_000, 1_000_000
# What follows the footer of a file in which only some columns are encrypted.
_SIGNATURE_BYTES = 28


class Footer(NamedTuple):
    metadata: Any
    length: int
    file_size: int

    @property
    def has_encrypted_columns(self) -> bool:
        """pyarrow aborts the process if it is asked about the chunks of such a column."""
        return bool(self.length == self.metadata.serialized_size + _SIGNATURE_BYTES)


def source_of(path: str) -> Callable[[], Any]:
    """Opens the file for Arrow, any number of times. It reads a local one without the GIL."""
    return partial(PlannedFile, opener(path)) if is_remote(path) else partial(_local_file, path)


def _local_file(path: str) -> Any:
    try:
        return pa.OSFile(os.fsencode(path))
    except FileNotFoundError:
        raise missing(path) from None


class GroupDecoder:
    """Reads `file`, which its caller closes. Call `select` before `batches`."""

    def __init__(self, file: Any, footer: Footer | None, int96_unit: str) -> None:
        self._file = file
        size = file.seek(0, os.SEEK_END)
        length = _footer_length(file, size) if footer is None else footer.length
        # Without a buffer size Arrow reads a whole column chunk at once, and with pre_buffer it keeps them all.
        self._parquet = pq.ParquetFile(
            file,
            metadata=footer and footer.metadata,
            buffer_size=_READ_BYTES,
            pre_buffer=False,
            page_checksum_verification=True,
            coerce_int96_timestamp_unit=int96_unit,
            thrift_string_size_limit=max(length, _THRIFT_STRING),
            thrift_container_size_limit=max(length, _THRIFT_LIST),
        )
        self.schema = self._parquet.schema_arrow
        self.footer = footer or Footer(self._parquet.metadata, length, size)

    def select(self, names: Sequence[str] | None, groups: Sequence[RowGroup]) -> None:
        """Says which columns will be read, or None for all, and which groups."""
        self._names = None if names is None else list(names)
        paths = self._parquet.reader.column_paths
        wanted = set(self.schema.names if names is None else names)
        self._leaves = [number for number, path in enumerate(paths) if path[0] in wanted]
        self._owners = [paths[number][0] for number in self._leaves]
        kinds = [kind for name, kind in zip(self.schema.names, self.schema.types, strict=True) if name in wanted]
        self._width, self._is_fixed = len(kinds), all(isinstance(dtype_of_type(kind), np.dtype) for kind in kinds)
        if isinstance(self._file, PlannedFile):
            self._file.expect(map(self._chunks_to_fetch, groups))

    def int96_columns(self) -> list[str]:
        """Those of the selected that hold Spark's and Impala's timestamps, at any depth."""
        schema, owned = self._parquet.schema, zip(self._owners, self._leaves, strict=True)
        return list(dict.fromkeys(name for name, leaf in owned if schema.column(leaf).physical_type == "INT96"))

    def stored_row_bytes(self, group: RowGroup) -> int:
        total: int = self.footer.metadata.row_group(group.number).total_byte_size
        if self._names is not None and not self.footer.has_encrypted_columns:
            total = sum(chunk.total_uncompressed_size for chunk in self._chunks(group))
        # Page headers and statistics count too, and would outweigh the rows of a tiny group.
        return max(total - BLOCK_BYTES, total // 1024) // len(group.rows)

    def batches(self, group: RowGroup, row_bytes: int, *, small: bool) -> Iterator[tuple[int, Any]]:
        """Record batches of the group's wanted rows, each with the number of rows before it in the file.

        Their sizes depend on the group alone, so a restored run gets the same rows out of a damaged group. Where
        damage is skipped, checkpoints count on which those are, and batches stay `small`. Otherwise small batches only
        go on from where a large one failed, to give the rows before the damage.
        """
        smallest, budget = int(_BATCH_BYTES[0]), int(np.interp(self._width, _AT_WIDTHS, _BATCH_BYTES))
        if not small and budget > smallest:
            try:
                for first, batch in self._batches(group, row_bytes, budget):
                    yield first, batch
                    group = group.after(first + batch.num_rows)
                return
            except (pa.ArrowException, OSError) as error:
                if is_system_failure(error):
                    raise
        yield from self._batches(group, row_bytes, smallest)

    def _batches(self, group: RowGroup, row_bytes: int, budget: int) -> Iterator[tuple[int, Any]]:
        rows_for = partial(_rows_for, budget)
        rows = rows_for(8 * self._width) if self._is_fixed else min(_TRIAL_ROWS, rows_for(row_bytes))
        # Arrow's threads would have to take turns at the GIL for a remote file, and cost more than a tiny group does.
        threaded = self._width > 1 and row_bytes * len(group.rows) >= BLOCK_BYTES // 4
        if isinstance(self._file, PlannedFile):
            self._file.reach(group.number)
            threaded = False
        position, wanted = group.rows.start, group.wanted
        for batch in self._parquet.iter_batches(rows, [group.number], self._names, use_threads=threaded):
            first, position = position, position + batch.num_rows
            if not self._is_fixed and batch.num_rows:
                measured = batch.get_total_buffer_size() // batch.num_rows
                self._parquet.reader.set_batch_size(min(rows_for(max(row_bytes, measured)), 64 * batch.num_rows))
            is_last = position >= wanted.stop and wanted.stop < group.rows.stop
            start, stop = max(first, wanted.start), wanted.stop if is_last else position
            if start < stop:
                yield start, batch if stop - start == batch.num_rows else batch.slice(start - first, stop - start)
            if is_last:
                return
        if position != group.rows.stop:
            raise Damage(f"it ends after record {position}; fetch the file again")

    def _chunks(self, group: RowGroup) -> list[Any]:
        stored = self.footer.metadata.row_group(group.number)
        count = 0 if self.footer.has_encrypted_columns else stored.num_columns
        return [stored.column(leaf) for leaf in self._leaves if leaf < count]

    def _chunks_to_fetch(self, group: RowGroup) -> Chunks:
        spans = []
        for chunk in self._chunks(group):
            start = min(chunk.dictionary_page_offset or chunk.data_page_offset, chunk.data_page_offset)
            if 0 <= start < (stop := start + chunk.total_compressed_size) <= self.footer.file_size:
                spans.append((start, stop))
        return Chunks(group.number, spans, (group.wanted.stop - group.rows.start) / len(group.rows))


def _footer_length(file: Any, size: int) -> int:
    """0 where the file is too short to say. This reads as much as Arrow is about to, which saves a request."""
    file.seek(max(size - (1 << 16), 0))
    length = int.from_bytes(file.read(1 << 16)[-8:-4], "little")
    return length if length < min(size, 1 << 31) else 0


def _rows_for(budget: int, row_bytes: int) -> int:
    return max(1, min(_MOST_ROWS, budget // max(row_bytes, 1)))
