"""Parquet files, a part of a row group at a time. A place is `[rows before]`."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar, NamedTuple

import pyarrow as pa

from feedline.formats.arrow.problems import Damage, reporting
from feedline.formats.arrow.tables import ColumnarFormat, consecutive, refuse_other_formats
from feedline.formats.columns.blocks import Rows
from feedline.formats.columns.from_arrow import named, picked_rows, table_block
from feedline.formats.columns.origins import pack_origins
from feedline.formats.errors import DataLossError, InvalidArgumentError
from feedline.formats.parquet import int96
from feedline.formats.parquet.decoding import Footer, GroupDecoder, source_of
from feedline.formats.parquet.groups import WHOLE, RowGroup, groups_of
from feedline.formats.parquet.partitions import partition_values, partitioning_advice
from feedline.formats.records.format import OnDamage, Place, Reader, Records, RecordsIterator, raised, unreported
from feedline.formats.records.parts import Part

_reporting = partial(reporting, "Parquet")


@dataclass(frozen=True)
class ParquetFormat(ColumnarFormat):
    # More than one of its batches, so that the next stages have work while another is decoded.
    blocks_ahead: ClassVar[int] = 16

    # A `RowFilter`, whose module is slow to import.
    filters: Any = None
    partitioning: str | None = None
    int96_unit: str = "ns"
    skips_damage: bool = False
    # With partitioning, Arrow schemas that are learned before any reading: of the folders, and of the first file.
    partitions: Any = field(default=None, compare=False)
    first_schema: Any = field(default=None, compare=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.partitioning not in (None, "hive"):
            raise InvalidArgumentError(f'partitioning must be None or "hive", not {self.partitioning!r:.80}')
        if self.int96_unit not in int96.UNITS:
            raise InvalidArgumentError(f"int96_unit must be one of {int96.UNITS}, not {self.int96_unit!r}")

    def settings(self) -> dict[str, Any]:
        unit = None if self.int96_unit == "ns" else self.int96_unit
        newer = {"filters": self.filters and self.filters.text, "partitioning": self.partitioning, "int96_unit": unit}
        given = {name: value for name, value in newer.items() if value is not None}
        return {"format": "parquet", "columns": self.columns and list(self.columns)} | given

    def schema(self, path: str, on_damage: OnDamage) -> Any:
        with source_of(path)() as file:
            decoder = self._decoder(file, path, on_damage)
            return decoder and self._with_partitions(decoder.schema)

    def count(self, path: str) -> int:
        """The rows of a file, from its footer."""
        footer = self._survey(path, raised).footer
        return sum(len(group.rows) for group in groups_of(footer.metadata, WHOLE)) if footer else 0

    def read(self, path: str, place: Place | None, on_damage: OnDamage) -> RecordsIterator:
        return self.read_part(path, WHOLE, place, on_damage)

    def read_part(self, path: str, part: Part, place: Place | None, on_damage: OnDamage) -> RecordsIterator:
        if not self._may_match(path):
            return
        with (open_again := source_of(path))() as file:
            on_bad_footer = unreported if part.skips_damage and part.start else on_damage
            if decoder := self._decoder(file, path, on_bad_footer):
                surveyed = self._surveyed(path, open_again, decoder, on_bad_footer)
                groups = groups_of(decoder.footer.metadata, part)
                yield from self._read_groups(surveyed, decoder, part, groups, place, on_damage)

    def entry_gap(self, path: str, numbered: bool) -> int | None:
        footer = self._survey(path).footer
        return footer and footer.file_size // max(int(footer.metadata.num_row_groups), 1)

    def sections(self, path: str, part: Part | None) -> list[Reader]:
        # What is wrong with a file is reported when its turn comes.
        if self._may_match(path) and (footer := (file := self._survey(path)).footer):
            groups = groups_of(footer.metadata, part or WHOLE)
            if groups and (part is None or part.size == footer.file_size):
                return [partial(self._read_section, file, part or WHOLE, group) for group in groups]
        return super().sections(path, part)

    def _read_section(
        self, surveyed: _Surveyed, part: Part, group: RowGroup, place: Place | None, on_damage: OnDamage
    ) -> RecordsIterator:
        path, open_again, footer, _ = surveyed
        if not surveyed.may_match(group):
            return
        with open_again() as file:
            if footer is None or file.seek(0, os.SEEK_END) != footer.file_size:
                raise DataLossError(f"{path} was written again while its row groups were being read; start a new pass")
            if decoder := self._decoder(file, path, on_damage, footer):
                yield from self._read_groups(surveyed, decoder, part, [group], place, on_damage)

    def _read_groups(
        self,
        file: _Surveyed,
        decoder: GroupDecoder,
        part: Part,
        groups: list[RowGroup],
        place: Place | None,
        on_damage: OnDamage,
    ) -> RecordsIterator:
        rows = _Rows(self, file.path, decoder.schema, on_damage)
        left = [group.after(place[0] if place else 0) for group in groups]
        groups = [group for group in left if group.wanted and file.may_match(group)]
        decoder.select(rows.stored, groups)
        int96_columns = decoder.int96_columns() if self.int96_unit in int96.REACH else []
        for group in groups:
            where = f"{file.path}, in records {group.rows.start + 1} to {group.rows.stop} (row group {group.number})"
            # The part that has the group's last rows meets all its damage.
            leaves_some = group.wanted.stop < group.rows.stop
            with _reporting(where, unreported if part.skips_damage and leaves_some else on_damage):
                if (row_bytes := decoder.stored_row_bytes(group)) > self.max_record_bytes:
                    raise Damage(self._too_long(row_bytes, "its rows average"))
                if int96_columns:
                    self._check_int96(file, group, int96_columns)
                for first, batch in decoder.batches(group, row_bytes, small=self.skips_damage):
                    yield from rows.records(first, batch)

    def _check_int96(self, file: _Surveyed, group: RowGroup, names: list[str]) -> None:
        # Damage is left to the main reading, which gives the rows before it.
        with file.open_again() as again, _reporting(file.path, unreported):
            decoder = GroupDecoder(again, file.footer, int96.SAFE_UNIT)
            decoder.select(names, [group])
            for first, batch in decoder.batches(group, decoder.stored_row_bytes(group), small=True):
                int96.check_range(batch, self.int96_unit, file.path, first)

    def _decoder(self, file: Any, path: str, on_damage: OnDamage, footer: Footer | None = None) -> GroupDecoder | None:
        with _reporting(path, on_damage), refuse_other_formats(file, "ParquetDataset"):
            return GroupDecoder(file, footer, self.int96_unit)
        return None

    def _survey(self, path: str, on_damage: OnDamage = unreported) -> _Surveyed:
        with (open_again := source_of(path))() as file:
            decoder = self._decoder(file, path, on_damage)
        return self._surveyed(path, open_again, decoder, on_damage) if decoder else _Surveyed(path, open_again)

    def _surveyed(
        self, path: str, open_again: Callable[[], Any], decoder: GroupDecoder, on_damage: OnDamage
    ) -> _Surveyed:
        matching = None
        if self.filters is not None and not decoder.footer.has_encrypted_columns:
            schema, values = self._with_partitions(decoder.schema), self._folder_values(path, decoder.schema)
            self.filters.columns_of(schema, path)
            # Statistics that cannot be read rule nothing out.
            with open_again() as file, _reporting(path, unreported):
                matching = self.filters.groups_that_may_match(file, values, schema, self.int96_unit)
        return _Surveyed(path, open_again, decoder.footer, matching)

    def _may_match(self, path: str) -> bool:
        if self.filters is None or self.first_schema is None:
            return True
        schema, values = self.first_schema, partition_values(path, self.partitions)
        known = {key: value for key, value in values.items() if schema.field(key).type == value.type}
        return bool(self.filters.may_match_folder(known, schema, path))

    def _where_else(self, path: str, schema: Any) -> str:
        return partitioning_advice(path, schema)

    def _with_partitions(self, stored: Any) -> Any:
        """A file's own column wins over a folder's of that name."""
        if self.partitions is None:
            return stored
        own = set(stored.names)
        return pa.schema([*stored, *(column for column in self.partitions if column.name not in own)])

    def _folder_values(self, path: str, stored: Any) -> dict[str, Any]:
        if self.partitions is None:
            return {}
        own = set(stored.names)
        return {key: value for key, value in partition_values(path, self.partitions).items() if key not in own}


class _Surveyed(NamedTuple):
    path: str
    open_again: Callable[[], Any]
    # None if it is damaged.
    footer: Footer | None = None
    # The groups that the filters do not rule out. None for all.
    matching: set[int] | None = None

    def may_match(self, group: RowGroup) -> bool:
        return self.matching is None or group.number in self.matching


class _Rows:
    """Makes the records of one file from its batches: adds the folders' columns, filters, and selects."""

    def __init__(self, options: ParquetFormat, path: str, stored: Any, on_damage: OnDamage) -> None:
        self._format, self._path, self._on_damage = options, path, on_damage
        schema = options._with_partitions(stored)
        self._names = [column.name for column in options.fields(schema, path)]
        self._branch = named(self._names)
        self._filtered_by = options.filters.columns_of(schema, path) if options.filters else []
        needed, values = dict.fromkeys([*self._names, *self._filtered_by]), options._folder_values(path, stored)
        self._constants = {key: value for key, value in values.items() if key in needed}
        # The columns to decode. None for all.
        self.stored = options.columns and [name for name in needed if name not in values]

    def records(self, first: int, batch: Any) -> RecordsIterator:
        for start, part in self._format.within_limit(self._path, first, batch, self._on_damage):
            if self._constants:
                added = [pa.repeat(value, len(part)) for value in self._constants.values()]
                part = pa.RecordBatch.from_arrays([*part.columns, *added], [*part.schema.names, *self._constants])
            rows = self._format.filters and self._format.filters.rows_of(part, self._filtered_by, self._path)
            if self.stored is not None:
                part = part.select(self._names)
            if rows is None or len(rows) == len(part):
                yield consecutive(table_block(part, self._branch), start)
            elif len(rows):
                yield self._kept(part, rows, start)

    def _kept(self, batch: Any, rows: Rows, first: int) -> Records:
        block = picked_rows(batch, rows)
        numbers = rows + (first + 1)
        return Records(
            block.located(pack_origins(self._path, self._format.unit, numbers)), lambda row: [int(numbers[row])]
        )
