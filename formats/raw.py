"""Reading records as arrays of numbers, with no change to their bytes."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from feedline.formats.arguments import integer
from feedline.formats.columns.blocks import Array, ArrayBlock, Block, ListBlock, RaggedBlock, SpareBlock
from feedline.formats.columns.packed import PackedBlock
from feedline.formats.columns.ragged import Ragged
from feedline.formats.errors import InvalidArgumentError


def decode_raw(data: Any, dtype: Any) -> Array:
    r"""Reads bytes as an array of numbers. In a pipeline, use `Dataset.decode_raw`.

    Args:
        data: The bytes, or a list or object array of equally long records.
        dtype: The numbers' NumPy dtype, with its byte order.

    Returns:
        A new 1-D array, or a 2-D one with a row for each record.

    Raises:
        InvalidArgumentError: The bytes are not a whole number of values, or the records differ in length.

    >>> fl.decode_raw(b"\x01\x00\x02\x00", "<u2").tolist()
    [1, 2]
    """
    if isinstance(data, bytes | bytearray | memoryview):
        dtype, copy = _check_numeric_dtype(dtype), bytearray(data)
        if len(copy) % dtype.itemsize:
            raise InvalidArgumentError(_uneven(len(copy), dtype))
        return _view(copy, dtype)
    if isinstance(data, np.ndarray) and data.dtype.kind == "O" and data.ndim == 1:
        data = data.tolist()
    if not isinstance(data, list | tuple):
        raise InvalidArgumentError(
            f"decode_raw takes bytes, or a list or 1-D object array of bytes, not {type(data).__name__}"
        )
    return RawDecoder(dtype).decode_batch(data)


class RawDecoder:
    """Decodes blocks of records. One size in `shape` may be -1 or None, and is kept as -1."""

    def __init__(self, dtype: Any, shape: Any = None) -> None:
        self._stored = _check_numeric_dtype(dtype)
        self.dtype = self._stored.newbyteorder("=")
        self.shape = None if shape is None else _check_record_shape(shape)

    def settings(self) -> dict[str, Any]:
        """What decides the output, as JSON values, for a checkpoint's fingerprint."""
        dtype = str(self._stored) if self._stored.names else self._stored.str
        return {"dtype": dtype, "shape": None if self.shape is None else list(self.shape)}

    def decode(self, block: Block) -> tuple[Block, Exception | None]:
        """The rows that decoded before the first bad one, and that row's error."""
        block = block.resolve()
        matrix = block.as_matrix() if type(block) is PackedBlock else None
        if matrix is not None and not self._size_problem(matrix.shape[1]):
            values = matrix.view(self._stored).astype(self.dtype, copy=False)
            kind = SpareBlock if values.flags.writeable and values.flags.aligned else ArrayBlock
            return kind(values.reshape(len(values), *self._shape_of(values.shape[1]))), None
        decoded, problem = self._decode(block.elements())
        if isinstance(decoded, Ragged):
            result = self._uneven_block(decoded)
        else:
            result = ArrayBlock(decoded.reshape(len(decoded), *self._shape_of(decoded.shape[1])))
        if problem is None:
            return result, None
        origin = block.origin(len(decoded))
        return result, InvalidArgumentError(f"{origin}: {problem}" if origin else problem)

    def decode_batch(self, records: Any) -> Array:
        """Equally long records, as one array."""
        decoded, problem = self._decode(list(records))
        if problem:
            raise InvalidArgumentError(f"data[{len(decoded)}]: {problem}")
        if isinstance(decoded, Ragged):
            row = int(np.flatnonzero(np.diff(decoded.row_lengths()))[0]) + 1
            raise InvalidArgumentError(
                f"data[{row}] has {len(records[row])} bytes and data[0] has {len(records[0])}; decode records of "
                "unequal length one at a time, and then pad them"
            )
        return decoded.reshape(len(decoded), *self._shape_of(decoded.shape[1]))

    def _decode(self, records: list[Any]) -> tuple[Array | Ragged, str | None]:
        """A flat row for each record before the first bad one, and what is wrong with that one."""
        problem = None
        if not {bytes}.issuperset(map(type, records)):
            records, problem = _leading_bytes(records)
        sizes = set(map(len, records))
        if problems := {size: text for size in sizes if (text := self._size_problem(size))}:
            row = next(row for row, record in enumerate(records) if len(record) in problems)
            records, problem = records[:row], problems[len(records[row])]
            sizes = set(map(len, records))
        values = _view(bytearray().join(records), self._stored)
        if len(sizes) > 1:
            lengths = np.fromiter(map(len, records), np.int64, len(records)) // self.dtype.itemsize
            return Ragged._from_lengths(values, lengths), problem
        return values.reshape(len(records), len(values) // max(len(records), 1)), problem

    def _size_problem(self, size: int) -> str | None:
        count, spare = divmod(size, self.dtype.itemsize)
        if spare:
            return _uneven(size, self.dtype)
        if math.prod(self._shape_of(count)) != count:
            return f"{size} bytes make {count} {self.dtype} values, which do not fit shape={self.shape}; correct either"
        return None

    def _shape_of(self, count: int) -> tuple[int, ...]:
        shape = (-1,) if self.shape is None else self.shape
        return tuple(count // -math.prod(shape) if size == -1 else size for size in shape)

    def _uneven_block(self, rows: Ragged) -> Block:
        if self.shape is None:
            return RaggedBlock(rows)
        if self.shape[0] != -1:
            return ListBlock([row.reshape(self.shape) for row in rows])
        return RaggedBlock(Ragged._of(rows.values.reshape(self.shape), rows.offsets // -math.prod(self.shape)))


def _leading_bytes(records: list[Any]) -> tuple[list[Any], str | None]:
    usable: list[bytes] = []
    for record in records:
        if not isinstance(record, bytes | bytearray | memoryview):
            advice = "read text with encoding=None" if isinstance(record, str) else "give it one record an element"
            return usable, f"decode_raw needs bytes, not {type(record).__name__}; {advice}"
        usable.append(bytes(record))
    return usable, None


def _view(data: bytearray, dtype: np.dtype[Any]) -> Array:
    """Frameworks refuse arrays that are not in the machine's byte order."""
    array = np.frombuffer(data, dtype)
    return array if dtype.isnative else array.astype(dtype.newbyteorder("="))


def _uneven(size: int, dtype: np.dtype[Any]) -> str:
    return f"{size} bytes are not a whole number of {dtype} values of {dtype.itemsize} bytes; correct dtype"


def _check_numeric_dtype(dtype: Any) -> np.dtype[Any]:
    try:
        checked: np.dtype[Any] | None = None if dtype is None else np.dtype(dtype)
    except (TypeError, ValueError):
        checked = None
    if checked is None or checked.hasobject or checked.kind in "SUT" or checked.shape or not checked.itemsize:
        raise InvalidArgumentError(f"dtype must be a NumPy dtype of numbers, such as np.uint8, not {dtype!r}")
    return checked


def _check_record_shape(shape: Any) -> tuple[int, ...]:
    try:
        sizes = tuple(shape)
    except TypeError:
        sizes = (shape,)
    checked = tuple(-1 if size is None else integer("each size in shape", size, -1) for size in sizes)
    if checked.count(-1) > 1 or (-1 in checked and 0 in checked):
        raise InvalidArgumentError(f"shape may leave one size open, and then no other may be 0, not {shape!r}")
    return checked
