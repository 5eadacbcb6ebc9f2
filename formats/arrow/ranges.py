"""Reading some rows of uncompressed record batches, and none of their other bytes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from feedline.formats.arrow.messages import StoredBatch
from feedline.formats.arrow.problems import Damage
from feedline.formats.columns.blocks import Array, Rows

# Gives the bytes of spans, which are a file's offsets and sizes, end to end.
ReadSpans = Callable[[Rows, Rows], Array]

_types = pa.types


class Ranges(NamedTuple):
    """Runs of items: `lengths[i]` of them from `starts[i]` on, in the batch `batches[i]`."""

    batches: Rows
    starts: Rows
    lengths: Rows


class _Slot(NamedTuple):
    """The number of an array among a batch's arrays, and that of its first buffer."""

    array: int
    buffer: int

    def past(self, kind: Any) -> _Slot:
        kind = getattr(kind, "storage_type", kind)
        slot = _Slot(self.array + 1, self.buffer + (0 if _types.is_null(kind) else kind.num_buffers))
        for number in range(kind.num_fields):
            slot = slot.past(kind.field(number).type)
        return slot


class RangeReader:
    """For batches that `can_read` allows."""

    def __init__(self, schema: Any, names: Sequence[str], batches: Sequence[StoredBatch]) -> None:
        self._names, slots, end = list(names), {}, _Slot(0, 0)
        for field in schema:
            slots[field.name], end = (field.type, end), end.past(field.type)
        self._columns = [slots[name] for name in names]
        buffers = [batch.buffers for batch in batches if batch.buffers is not None and len(batch.buffers) == end.buffer]
        if len(buffers) < len(batches) or any(len(batch.null_counts) != end.array for batch in batches):
            raise Damage("a batch does not fit its schema; fetch the file again")
        self._buffers = np.array(buffers, np.int64).reshape(len(batches), end.buffer, 2)
        self._has_nulls = np.array([batch.null_counts != 0 for batch in batches]).reshape(len(batches), end.array)

    @staticmethod
    def can_read(schema: Any, names: Sequence[str], batches: Sequence[StoredBatch]) -> bool:
        """Dictionaries lie elsewhere, and may only be passed over. Views and the rarer layouts cannot even be that."""
        wanted = set(names)
        are_plain = all(batch.buffers is not None for batch in batches)
        return are_plain and all(_is_known(field.type, field.name in wanted) for field in schema)

    def read(self, ranges: Ranges, read_spans: ReadSpans) -> Any:
        """A record batch. The ranges are in the order in which they are stored, and do not overlap."""
        arrays = [self._array(kind, slot, ranges, read_spans) for kind, slot in self._columns]
        return pa.RecordBatch.from_arrays(arrays, self._names)

    def _array(self, kind: Any, slot: _Slot, ranges: Ranges, read: ReadSpans) -> Any:
        count = int(ranges.lengths.sum())
        if isinstance(kind, pa.BaseExtensionType):
            return pa.ExtensionArray.from_storage(kind, self._array(kind.storage_type, slot, ranges, read))
        if _types.is_null(kind):
            return pa.nulls(count)
        buffers, inner = [self._validity(slot, ranges, read)], ranges
        if _types.is_boolean(kind):
            buffers.append(np.packbits(self._bits(slot.buffer + 1, ranges, read), bitorder="little"))
        elif _types.is_fixed_size_list(kind):
            inner = Ranges(ranges.batches, ranges.starts * kind.list_size, ranges.lengths * kind.list_size)
        elif width := _offset_width(kind):
            offsets, inner = self._offsets(slot.buffer + 1, width, ranges, read)
            buffers += [offsets] if kind.num_fields else [offsets, self._bytes(slot.buffer + 2, 1, inner, read)]
        elif not _types.is_struct(kind):
            buffers.append(self._bytes(slot.buffer + 1, kind.bit_width // 8, ranges, read))
        children, child = [], _Slot(slot.array + 1, slot.buffer + kind.num_buffers)
        for field in map(kind.field, range(kind.num_fields)):
            children.append(self._array(field.type, child, inner, read))
            child = child.past(field.type)
        wrapped = [None if buffer is None else pa.py_buffer(buffer) for buffer in buffers]
        return pa.Array.from_buffers(kind, count, wrapped, children=children)

    def _validity(self, slot: _Slot, ranges: Ranges, read: ReadSpans) -> Array | None:
        """A batch without nulls may leave its bitmap out."""
        if not (marked := self._has_nulls[ranges.batches, slot.array]).any():
            return None
        valid = np.ones(ranges.lengths.sum(), np.uint8)
        some = Ranges(*(column[marked] for column in ranges))
        valid[np.repeat(marked, ranges.lengths)] = self._bits(slot.buffer, some, read)
        return np.packbits(valid, bitorder="little")

    def _bits(self, buffer: int, ranges: Ranges, read: ReadSpans) -> Array:
        batches, starts, lengths = ranges
        sizes = np.where(lengths > 0, (starts + lengths + 7) // 8 - starts // 8, 0)
        bits = np.unpackbits(self._bytes(buffer, 1, Ranges(batches, starts // 8, sizes), read), bitorder="little")
        return bits[_runs(8 * (np.cumsum(sizes) - sizes) + starts % 8, lengths)]

    def _offsets(self, buffer: int, width: int, ranges: Ranges, read: ReadSpans) -> tuple[Array, Ranges]:
        """The offsets of a new array, and the ranges of the items that they count."""
        batches, starts, lengths = (column[ranges.lengths > 0] for column in ranges)
        stored = (
            self._bytes(buffer, width, Ranges(batches, starts, lengths + 1), read).view(f"i{width}").astype(np.int64)
        )
        firsts = np.cumsum(lengths + 1) - lengths - 1
        offsets = np.concatenate([[0], np.cumsum(np.diff(stored)[_runs(firsts, lengths)])])
        if offsets[-1] >= 1 << (8 * width - 1):
            raise pa.ArrowCapacityError("the rows that are read together hold over 2 GiB in one column")
        return offsets.astype(f"i{width}"), Ranges(batches, stored[firsts], stored[firsts + lengths] - stored[firsts])

    def _bytes(self, buffer: int, width: int, ranges: Ranges, read: ReadSpans) -> Array:
        places, (_, starts, lengths) = self._buffers[ranges.batches, buffer], ranges
        if width and ((starts < 0) | (lengths < 0) | (lengths > places[:, 1] // width - starts)).any():
            raise Damage("a batch points outside its own data; fetch the file again")
        return read(places[:, 0] + starts * width, lengths * width)


def _runs(starts: Rows, lengths: Rows) -> Rows:
    """The numbers from each start on, end to end."""
    runs: Rows = np.repeat(starts - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum())
    return runs


def _offset_width(kind: Any) -> int:
    if _types.is_large_list(kind) or _types.is_large_string(kind) or _types.is_large_binary(kind):
        return 8
    return 4 if _types.is_list(kind) or _types.is_map(kind) or _types.is_string(kind) or _types.is_binary(kind) else 0


def _is_known(kind: Any, is_read: bool) -> bool:
    kind = getattr(kind, "storage_type", kind)
    if _types.is_dictionary(kind):
        return not is_read
    if _types.is_struct(kind) or _types.is_fixed_size_list(kind) or _offset_width(kind):
        return all(_is_known(kind.field(number).type, is_read) for number in range(kind.num_fields))
    tests = _types.is_null, _types.is_primitive, _types.is_decimal, _types.is_fixed_size_binary
    return any(test(kind) for test in tests)
