"""Parquet files, a part of a row group at a time. A place is `[rows before]`."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from feedline.formats.columns.blocks import BLOCK_BYTES
from feedline.formats.columns.from_arrow import dtype_of_type, named, table_block
from feedline.formats.errors import DataLossError, InvalidArgumentError, is_system_failure
from feedline.formats.records.format import OnDamage, Place, Reader, RecordFormat, Records, RecordsIterator, unreported
from feedline.formats.records.parts import Part, snapped
from feedline.formats.storage.files import open_file, opener
from feedline.formats.storage.remote_file import limit_read_ahead

_MOST_ROWS = 1 << 14
# Stored sizes say little about a column of repeated values, so this many rows are decoded to find out.
_TRIAL_ROWS = 16
_READ_BYTES = 1 << 18
_ALL = Part(size=1, start=0, stop=1)


@dataclass(frozen=True)
class ParquetFormat(RecordFormat):
    columns: tuple[str, ...] | None = None

    def settings(self) -> dict[str, Any]:
        return {"format": "parquet", "columns": self.columns and list(self.columns)}

    def fields(self, path: str, on_damage: OnDamage) -> list[Any] | None:
        """The Arrow fields of the columns that would be read."""
        with open_file(path) as file:
            parquet = _open(file, path, on_damage)
            return None if parquet is None else self._fields(parquet, path)

    def read(self, path: str, place: Place | None, on_damage: OnDamage) -> RecordsIterator:
        return self.read_part(path, _ALL, place, on_damage)

    def read_part(self, path: str, part: Part, place: Place | None, on_damage: OnDamage) -> RecordsIterator:
        with open_file(path) as file:
            parquet = _open(file, path, unreported if part.skips_damage and part.start else on_damage)
            if parquet is not None:
                fields = self._fields(parquet, path)
                for group in _groups_of(parquet.metadata, part):
                    if part is not _ALL:
                        limit_read_ahead(file, _end_of(parquet.metadata, group))
                    yield from self._read_group(path, parquet, fields, part, group, place, on_damage)

    def entry_gap(self, path: str, numbered: bool) -> int | None:
        file = _survey(path)
        return None if file.footer is None else file.size // max(int(file.footer.num_row_groups), 1)

    def sections(self, path: str, part: Part | None) -> list[Reader]:
        file = _survey(path)
        groups = [] if file.footer is None else _groups_of(file.footer, part or _ALL)
        # What is wrong with a file is reported when its turn comes.
        if not groups or (part is not None and part.size != file.size):
            return super().sections(path, part)
        return [partial(self._read_section, file, part or _ALL, group) for group in groups]

    def _read_section(
        self, surveyed: _Surveyed, part: Part, group: _Group, place: Place | None, on_damage: OnDamage
    ) -> RecordsIterator:
        path, open_again, size, footer = surveyed
        with open_again() as file:
            if file.seek(0, os.SEEK_END) != size:
                raise DataLossError(f"{path} was written again while its row groups were being read; start a new pass")
            limit_read_ahead(file, _end_of(footer, group))
            if (parquet := _open(file, path, on_damage, footer)) is not None:
                yield from self._read_group(path, parquet, self._fields(parquet, path), part, group, place, on_damage)

    def _read_group(
        self,
        path: str,
        parquet: Any,
        fields: list[Any],
        part: Part,
        group: _Group,
        place: Place | None,
        on_damage: OnDamage,
    ) -> RecordsIterator:
        number, rows, wanted = group
        resume, leaves_some = max(place[0] if place else 0, wanted.start), wanted.stop < rows.stop
        if resume >= wanted.stop:
            return
        where = f"{path}, in records {rows.start + 1} to {rows.stop} (row group {number})"
        # The part that has the group's last rows meets all its damage.
        with _reporting(where, unreported if part.skips_damage and leaves_some else on_damage):
            for first, batch in self._batches(parquet, number, fields, rows.start, resume):
                if leaves_some and first + batch.num_rows >= wanted.stop:
                    yield from self._records(path, first, batch.slice(0, wanted.stop - first), on_damage)
                    return
                yield from self._records(path, first, batch, on_damage)

    def _fields(self, parquet: Any, path: str) -> list[Any]:
        schema = parquet.schema_arrow
        wanted = self.columns or schema.names
        if absent := [name for name in wanted if name not in schema.names]:
            raise InvalidArgumentError(f"{path} has no column {absent[0]!r}; its columns are {schema.names}")
        try:
            named([name for name in schema.names if name in wanted])
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"{path}: {error}") from None
        return [schema.field(name) for name in wanted]

    def _batches(
        self, parquet: Any, group: int, fields: list[Any], position: int, resume: int
    ) -> Iterator[tuple[int, Any]]:
        """Record batches of a row group from row `resume` of the file, each with the number of rows before it.

        Their sizes depend on the group alone, so a restored run gets the same rows out of a damaged group.
        """
        names, metadata = [field.name for field in fields], parquet.metadata.row_group(group)
        stop, row_bytes = position + metadata.num_rows, self._stored_row_bytes(metadata, names)
        if row_bytes > self.max_record_bytes:
            raise _Damage(self._too_long(row_bytes, "its rows average"))
        fixed = all(getattr(dtype_of_type(field.type), "kind", None) for field in fields)
        rows = _rows_for(8 * len(fields)) if fixed else min(_TRIAL_ROWS, _rows_for(row_bytes))
        for batch in parquet.iter_batches(rows, [group], self.columns and names, use_threads=False):
            first, position = position, position + batch.num_rows
            if not fixed and batch.num_rows:
                measured = batch.get_total_buffer_size() // batch.num_rows
                parquet.reader.set_batch_size(min(_rows_for(max(row_bytes, measured)), 64 * batch.num_rows))
            if position > max(first, resume):
                batch = batch if batch.schema.names == names else batch.select(names)
                yield max(first, resume), batch.slice(resume - first) if resume > first else batch
        if position != stop:
            raise _Damage(f"it ends after record {position}; fetch the file again")

    def _stored_row_bytes(self, metadata: Any, names: list[str]) -> int:
        total: int = metadata.total_byte_size
        if self.columns is not None:
            chunks, wanted = map(metadata.column, range(metadata.num_columns)), tuple(f"{name}." for name in names)
            total = sum(c.total_uncompressed_size for c in chunks if f"{c.path_in_schema}.".startswith(wanted))
        # Page headers and statistics count too, and would outweigh the rows of a tiny group.
        return max(total - BLOCK_BYTES, total // 1024) // int(metadata.num_rows)

    def _records(self, path: str, first: int, batch: Any, on_damage: OnDamage) -> RecordsIterator:
        if batch.get_total_buffer_size() <= self.max_record_bytes or batch.nbytes <= self.max_record_bytes:
            yield Records(table_block(batch), partial(_place_after, first))
        elif batch.num_rows == 1:
            on_damage(DataLossError(f"{path}, record {first + 1}: {self._too_long(batch.nbytes)}"))
        else:
            half = batch.num_rows // 2
            yield from self._records(path, first, batch.slice(0, half), on_damage)
            yield from self._records(path, first + half, batch.slice(half), on_damage)


class _Group(NamedTuple):
    """A row group, its rows in the file, and those of them that are to be read."""

    number: int
    rows: range
    wanted: range


def _groups_of(footer: Any, part: Part) -> list[_Group]:
    """The file's bytes stand for its row groups in proportion to their sizes, and a group's for its rows evenly."""
    groups = [footer.row_group(number) for number in range(footer.num_row_groups)]
    counts = [0, *accumulate(group.num_rows for group in groups)]
    edges = np.cumsum([0, *(min(max(group.total_byte_size, 1), 1 << 40) for group in groups)])
    total = int(edges[-1])

    def row_at(offset: int) -> int:
        if offset in (0, part.size):
            return counts[-1] if offset else 0
        cut = snapped(offset * total // part.size, edges, part.slack * total // part.size)
        return round(float(np.interp(cut, edges, counts)))

    first, stop = row_at(part.start), row_at(part.stop)
    found = [
        _Group(number, range(start, end), range(max(start, first), min(end, stop)))
        for number, (start, end) in enumerate(pairwise(counts))
    ]
    return [group for group in found if group.wanted]


def _end_of(footer: Any, group: _Group) -> int:
    """About where the group's bytes end."""
    columns = footer.row_group(group.number)
    last = columns.column(columns.num_columns - 1)
    return int((last.dictionary_page_offset or last.data_page_offset) + last.total_compressed_size)


class _Surveyed(NamedTuple):
    path: str
    open_again: Callable[[], BinaryIO]
    size: int
    # None if it is damaged.
    footer: Any


def _survey(path: str) -> _Surveyed:
    with (open_again := opener(path))() as file:
        parquet = _open(file, path, unreported)
        return _Surveyed(path, open_again, file.seek(0, os.SEEK_END), parquet and parquet.metadata)


class _Damage(Exception):
    """A row group cannot be read."""


@contextmanager
def _reporting(where: str, on_damage: OnDamage) -> Iterator[None]:
    try:
        yield
    except _Damage as damage:
        problem = str(damage)
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        if is_system_failure(error):
            raise
        problem = f"it is cut short, damaged or not Parquet ({str(error).strip()}); fetch the file again"
    else:
        return
    on_damage(DataLossError(f"{where}: {problem}"))


def _open(file: Any, path: str, on_damage: OnDamage, footer: Any = None) -> Any:
    with _reporting(path, on_damage):
        # Without a buffer size Arrow reads a whole column chunk at once, and with pre_buffer it keeps them all.
        parquet = pq.ParquetFile(
            file, metadata=footer, buffer_size=_READ_BYTES, pre_buffer=False, page_checksum_verification=True
        )
        _ = parquet.schema_arrow
        return parquet
    return None


def check_columns(columns: Any) -> tuple[str, ...] | None:
    if columns is None:
        return None
    names = (columns,) if isinstance(columns, str) or not hasattr(columns, "__iter__") else tuple(columns)
    if not names or not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
        raise InvalidArgumentError(f"columns must be None or a list of different names, not {columns!r}")
    return tuple(map(str, names))


def _rows_for(row_bytes: int) -> int:
    return max(1, min(_MOST_ROWS, 2 * BLOCK_BYTES // max(row_bytes, 1)))


def _place_after(first: int, row: int) -> Place:
    return [first + int(row) + 1]
