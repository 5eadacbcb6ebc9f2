"""Records as spans of one buffer. From a file through a shuffle into a decoder, none becomes a Python object."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from feedline.formats import kernels
from feedline.formats.columns.blocks import Array, Block, Rows, StringBlock, object_array

# Larger records become `bytes` at once: an object costs little beside them, and is never copied again.
LARGEST_PACKED = 1 << 14


class PackedBlock(StringBlock):
    """Element i is the `bytes` of `data[starts[i] : starts[i] + sizes[i]]`."""

    def __init__(self, data: Array, starts: Rows, sizes: Rows) -> None:
        self.data, self.starts, self.sizes = data, starts, sizes

    @property
    def strings(self) -> Array:  # type: ignore[override]
        return object_array(self.elements())

    def __len__(self) -> int:
        return len(self.starts)

    def _slice(self, start: int, stop: int) -> Block:
        return type(self)(self.data, self.starts[start:stop], self.sizes[start:stop])

    def _take(self, rows: Rows) -> PackedBlock:
        taken = type(self)(self.data, self.starts[rows], self.sizes[rows])
        # A few rows must not keep the whole buffer alive.
        return taken if 2 * len(rows) > len(self) else taken._join([taken])

    def elements(self) -> list[Any]:
        return kernels.cut_spans(self.data, self.starts, self.sizes)

    def nbytes(self) -> int:
        return int(self.sizes.sum())

    def layout(self) -> object:
        return type(self)

    def _join(self, blocks: Sequence[Self]) -> PackedBlock:
        """A block whose records lie end to end in a new buffer."""
        sizes = np.concatenate([block.sizes for block in blocks])
        ends = np.cumsum(sizes)
        data, starts, first = np.empty(ends[-1] if len(ends) else 0, np.uint8), ends - sizes, 0
        for block in blocks:
            kernels.copy_spans(block.data, block.starts, block.sizes, data, starts[first : first + len(block)])
            first += len(block)
        return type(self)(data, starts, sizes)

    def as_matrix(self) -> Array | None:
        """One row of bytes for each record, if all are equally long. If it is writable, it is the caller's to keep."""
        if not len(self) or not (size := int(self.sizes[0])) or (self.sizes != size).any():
            return None
        block = self if (np.diff(self.starts) == size).all() else self._join([self])
        return block.data[block.starts[0] : block.starts[0] + len(self) * size].reshape(len(self), size)

    def kept(self) -> PackedBlock:
        """The same records, to be handed out any number of times."""
        data = self.data.view()
        data.flags.writeable = False
        return type(self)(data, self.starts, self.sizes).located(self.origins)

    def __reduce__(self) -> tuple[Any, ...]:
        return (StringBlock, (self.strings,))


class PackedText(PackedBlock):
    """Spans of valid UTF-8, whose elements are `str`."""

    def elements(self) -> list[Any]:
        return kernels.decode_spans(self.data, self.starts, self.sizes)


def record_block(
    data: memoryview, starts: Rows, sizes: Rows, origins: Rows, kind: type[PackedBlock] = PackedBlock
) -> Block:
    """The records that lie in order in `data`."""
    used = int(starts[-1] + sizes[-1])
    block = kind(np.frombuffer(data, np.uint8, used), starts, sizes)
    return StringBlock(block.strings, origins) if used > LARGEST_PACKED * len(starts) else block.located(origins)


class PackedCells:
    """A `RowStore`'s cells while they hold packed records: equal stretches of one buffer."""

    _SMALL_BYTES = 1 << 24

    def __init__(self, kind: type[PackedBlock]) -> None:
        self.kind = kind
        self._stride = self._bytes_seen = self._rows_seen = 0
        self._data = np.empty(0, np.uint8)
        self._sizes = np.zeros(0, np.int64)

    def __len__(self) -> int:
        return len(self._sizes)

    def put(self, cells: Rows, block: PackedBlock, capacity: int) -> bool:
        """False, with nothing stored, if lengths vary so much that most of a large buffer would be wasted."""
        self._bytes_seen += block.nbytes()
        self._rows_seen += len(block)
        longest = int(block.sizes.max())
        if longest > self._stride or capacity > len(self):
            stride = self._stride if longest <= self._stride else -(-max(longest, self._stride * 9 // 8) // 64) * 64
            if stride * capacity > self._SMALL_BYTES and stride * self._rows_seen > 1.5 * self._bytes_seen:
                return False
            self._reshape(max(capacity, len(self)), stride)
        kernels.copy_spans(block.data, block.starts, block.sizes, self._data, cells * self._stride)
        self._sizes[cells] = block.sizes
        return True

    def get(self, cells: Rows) -> PackedBlock:
        held = self.kind(self._data, cells * self._stride, self._sizes[cells])
        return held._join([held])

    def _reshape(self, capacity: int, stride: int) -> None:
        data, cells = np.empty(capacity * stride, np.uint8), np.arange(len(self))
        kernels.copy_spans(self._data, cells * self._stride, self._sizes, data, cells * stride)
        self._data, self._stride = data, stride
        self._sizes = np.pad(self._sizes, (0, capacity - len(cells)))
