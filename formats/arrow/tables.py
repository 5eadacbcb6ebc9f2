"""What the formats that store Arrow's columns share: choosing columns, the limit on a row, and telling them apart."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyarrow as pa

from feedline.formats.arrow.problems import Damage, NotSupported
from feedline.formats.columns.blocks import Block
from feedline.formats.columns.from_arrow import named
from feedline.formats.errors import DataLossError, InvalidArgumentError
from feedline.formats.records.format import OnDamage, Place, RecordFormat, Records
from feedline.formats.storage.byte_streams import UnsupportedData
from feedline.formats.storage.signatures import refuse_unsupported

_SOURCES = {
    **dict.fromkeys([b"PAR1", b"PARE"], ("Parquet", "ParquetDataset")),
    **dict.fromkeys([b"ARROW1", b"FEA1", b"\xff\xff\xff\xff"], ("Arrow", "ArrowDataset")),
}
_COMPRESSED = {b"\x1f\x8b\x08": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"BZh": "bzip2", b"\xfd7zXZ": "xz"}


@dataclass(frozen=True)
class ColumnarFormat(RecordFormat):
    columns: tuple[str, ...] | None = None

    @abstractmethod
    def schema(self, path: str, on_damage: OnDamage) -> Any:
        """The Arrow schema of all the file's columns, or None if it is damaged."""

    def fields(self, schema: Any, path: str) -> list[Any]:
        """Those of the columns that are read, in their order."""
        names = schema.names
        by_name = dict(zip(names, schema, strict=True))
        wanted = dict.fromkeys(self.columns or names)
        if absent := [name for name in wanted if name not in by_name]:
            advice = self._where_else(path, schema)
            raise InvalidArgumentError(f"{path} has no column {absent[0]!r}; its columns are {names}{advice}")
        try:
            named([name for name in names if name in wanted])
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"{path}: {error}") from None
        return [by_name[name] for name in wanted]

    def _where_else(self, path: str, schema: Any) -> str:
        """Advice on columns that the file itself does not hold."""
        return ""

    def within_limit(self, path: str, first: int, batch: Any, on_damage: OnDamage) -> Iterator[tuple[int, Any]]:
        """The batch without its rows beyond `max_record_bytes`, in parts, each with the number of rows before it."""
        if batch.get_total_buffer_size() <= self.max_record_bytes or batch.nbytes <= self.max_record_bytes:
            yield first, batch
        elif batch.num_rows == 1:
            on_damage(DataLossError(f"{path}, record {first + 1}: {self._too_long(batch.nbytes)}"))
        else:
            half = batch.num_rows // 2
            yield from self.within_limit(path, first, batch.slice(0, half), on_damage)
            yield from self.within_limit(path, first + half, batch.slice(half), on_damage)


def consecutive(block: Block, first: int) -> Records:
    """Rows that follow `first` others in their file."""
    return Records(block, partial(_place_after, first))


def _place_after(first: int, row: int) -> Place:
    return [first + int(row) + 1]


@contextmanager
def refuse_other_formats(file: Any, source: str) -> Iterator[None]:
    """Where opening `file` fails, says what it is instead, if its first bytes tell."""
    try:
        yield
    except (pa.ArrowInvalid, Damage):
        file.seek(0)
        head = file.read(256)
        for magic, (kind, other) in _SOURCES.items():
            if head.startswith(magic) and other != source:
                raise NotSupported(f"the file is {kind}; read it with {other}") from None
        try:
            # Such a file's own first bytes are among those that are refused.
            refuse_unsupported(b"" if head.startswith(tuple(_SOURCES)) else head)
        except UnsupportedData as reason:
            raise NotSupported(str(reason)) from None
        for magic, codec in _COMPRESSED.items():
            if head.startswith(magic):
                raise NotSupported(
                    f"the whole file is compressed with {codec}, so it cannot be entered; decompress it"
                ) from None
        raise
