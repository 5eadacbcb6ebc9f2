"""Arrow IPC files and streams, and Feather, read in order. A place is `[rows before]`."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa

from feedline.formats.arrow.messages import FILE_MAGIC, StoredBatch, schema_message, stored_batches
from feedline.formats.arrow.problems import Damage, NotSupported, reporting
from feedline.formats.arrow.ranges import RangeReader, Ranges
from feedline.formats.arrow.tables import ColumnarFormat, consecutive, refuse_other_formats
from feedline.formats.columns.blocks import BLOCK_BYTES, Array, Rows
from feedline.formats.columns.from_arrow import named, table_block
from feedline.formats.records.format import OnDamage, Place, RecordsIterator
from feedline.formats.storage.files import open_file

_MOST_ROWS = 1 << 14
# A larger batch is read in parts, if it is stored so that it can be.
_LARGEST_WHOLE = 32 * BLOCK_BYTES


class ArrowFile:
    """An open file, which its caller closes. Call `select` before `decode`."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._size = file, file.seek(0, os.SEEK_END)
        file.seek(0)
        head = file.read(len(FILE_MAGIC))
        if head.startswith(b"FEA1"):
            raise NotSupported("it is in version 1 of Feather; write it again with pyarrow.feather.write_feather")
        with refuse_other_formats(file, "ArrowDataset"):
            if head == FILE_MAGIC:
                self.schema = pa.ipc.open_file(file).schema
            else:
                self.schema = pa.ipc.open_stream(schema_message(file, self._size)).schema

    def select(self, names: Sequence[str]) -> None:
        self.names, wanted = list(names), set(names)
        included = [number for number, name in enumerate(self.schema.names) if name in wanted]
        self._options = pa.ipc.IpcReadOptions(included_fields=included if len(included) < len(self.schema) else [])
        self._reader: Any = None

    def batches(self) -> Iterator[StoredBatch]:
        return stored_batches(self._file, self._size)

    def decode(self, batch: StoredBatch) -> Any:
        """The selected columns of a whole batch."""
        if batch.preamble:
            starts, stops = np.array([*batch.preamble, (batch.start, batch.stop)]).T
            messages = pa.py_buffer(self.read_spans(starts, stops - starts))
            decoded = pa.ipc.open_stream(messages, options=self._options).read_next_batch()
        else:
            self._reader = self._reader or pa.ipc.open_file(self._file, options=self._options)
            decoded = self._reader.get_batch(batch.number)
        return checked(decoded.select(self.names))

    def read_spans(self, starts: Rows, sizes: Rows) -> Array:
        data, filled = np.empty(sizes.sum(), np.uint8), 0
        for start, size in zip(starts.tolist(), sizes.tolist(), strict=True):
            self._file.seek(start)
            if self._file.readinto(data[filled : filled + size]) < size:  # type: ignore[attr-defined]
                raise Damage("it was cut short while it was being read")
            filled += size
        return data


def checked(batch: Any) -> Any:
    """Arrow has no checksums, and trusts offsets that it was not asked to check."""
    batch.validate(full=True)
    return batch


@dataclass(frozen=True)
class ArrowFormat(ColumnarFormat):
    def settings(self) -> dict[str, Any]:
        return {"format": "arrow", "columns": self.columns and list(self.columns)}

    def schema(self, path: str, on_damage: OnDamage) -> Any:
        with open_file(path) as file, reporting("Arrow", path, on_damage):
            return ArrowFile(file).schema
        return None

    def opened(self, file: BinaryIO, path: str) -> ArrowFile:
        arrow = ArrowFile(file)
        arrow.select([field.name for field in self.fields(arrow.schema, path)])
        return arrow

    def read(self, path: str, place: Place | None, on_damage: OnDamage) -> RecordsIterator:
        resume, first = place[0] if place else 0, 0
        with open_file(path) as file, reporting("Arrow", path, on_damage):
            arrow = self.opened(file, path)
            for batch in arrow.batches():
                start, first = first, first + batch.rows
                if first > max(start, resume):
                    with reporting("Arrow", f"{path}, in records {start + 1} to {first}", on_damage):
                        yield from self._records(path, arrow, batch, start, resume, on_damage)

    def _records(
        self, path: str, arrow: ArrowFile, batch: StoredBatch, first: int, resume: int, on_damage: OnDamage
    ) -> RecordsIterator:
        size, names = batch.stop - batch.start, named(arrow.names)
        if size > _LARGEST_WHOLE and RangeReader.can_read(arrow.schema, arrow.names, [batch]):
            part_of = partial(_read_part, RangeReader(arrow.schema, arrow.names, [batch]), arrow)
        else:
            whole = arrow.decode(batch)
            part_of, size = whole.slice, whole.get_total_buffer_size()
        # Parts begin at the same rows in a restored run, which then gets the same rows out of a damaged batch.
        step, skipped = max(1, min(_MOST_ROWS, 2 * BLOCK_BYTES * batch.rows // max(size, 1))), max(resume - first, 0)
        for start in range(skipped - skipped % step, batch.rows, step):
            part = part_of(start, min(step, batch.rows - start)).slice(max(skipped - start, 0))
            for before, rows in self.within_limit(path, first + max(start, skipped), part, on_damage):
                yield consecutive(table_block(rows, names), before)


def _read_part(reader: RangeReader, arrow: ArrowFile, start: int, count: int) -> Any:
    return checked(reader.read(Ranges(*np.array([[0], [start], [count]])), arrow.read_spans))
