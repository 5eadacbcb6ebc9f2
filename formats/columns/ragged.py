"""Rows of varying length, stored end to end."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.formats import kernels
from feedline.formats.arguments import checked_fill, has_masked_values, integer, lost_mask
from feedline.formats.errors import InvalidArgumentError


class Ragged:
    """A batch of rows that differ in length, without padding. Row i is `values[offsets[i]:offsets[i + 1]]`.

    Args:
        values: All the rows' values in one array. It may be a `Ragged` itself, whose rows the offsets then count.
        offsets: Where each row starts, and last where the last one ends.

    >>> rows = fl.Ragged([1, 2, 3], [0, 2, 3])
    >>> rows.to_list()
    [[1, 2], [3]]
    """

    # Stored pickles, and the keys of caches, hold this path.
    __module__ = "feedline.formats.ragged"
    __slots__ = ("offsets", "values")
    values: Any
    offsets: NDArray[np.int64]

    def __init__(self, values: Any, offsets: Any) -> None:
        if not isinstance(values, Ragged):
            if has_masked_values(values):
                raise lost_mask("the array of a Ragged")
            array = np.asarray(values)
            # S and U arrays drop trailing zeros.
            values = np.array(values, object) if array.dtype.kind in "SU" else array
            if values.ndim == 0:
                raise InvalidArgumentError("Ragged values must have at least one axis")
        offsets = np.asarray(offsets)
        if offsets.ndim != 1 or not len(offsets) or offsets.dtype.kind not in "iu":
            raise InvalidArgumentError("Ragged offsets must be a 1-D sequence of integers, one more than the rows")
        offsets = offsets.astype(np.int64)
        if offsets[0] < 0 or offsets[-1] > len(values) or (np.diff(offsets) < 0).any():
            raise InvalidArgumentError(f"Ragged offsets must not fall, and must lie in 0..{len(values)}: {offsets}")
        self.values = values[offsets[0] : offsets[-1]]
        self.offsets = offsets - offsets[0]

    @staticmethod
    def _of(values: Any, offsets: NDArray[np.int64]) -> Ragged:
        """Without checks, for offsets known to rise from 0 to `len(values)`."""
        ragged = object.__new__(Ragged)
        ragged.values, ragged.offsets = values, offsets
        return ragged

    @staticmethod
    def _from_lengths(values: Any, lengths: Any) -> Ragged:
        offsets = np.zeros(len(lengths) + 1, np.int64)
        np.cumsum(lengths, out=offsets[1:])
        return Ragged._of(values, offsets)

    @staticmethod
    def _gathered(values: Any, starts: NDArray[np.int64], lengths: NDArray[np.int64], out: Any = None) -> Ragged:
        """The rows that begin at `starts` in `values`. They are written to the array `out`, if there is one."""
        taken = Ragged._from_lengths(out, lengths)
        if item_bytes := _plain_item_bytes(values):
            if out is None:
                taken.values = np.empty((taken.offsets[-1], *values.shape[1:]), values.dtype)
            kernels.gather_rows(values, item_bytes, starts, taken.offsets, taken.values)
        else:
            places = np.repeat(starts - taken.offsets[:-1], lengths) + np.arange(taken.offsets[-1])
            taken.values = values[places] if out is None else values.take(places, axis=0, out=out)
        return taken

    @staticmethod
    def _join(parts: Sequence[Ragged]) -> Ragged:
        values = [part.values for part in parts]
        joined = Ragged._join(values) if isinstance(values[0], Ragged) else np.concatenate(values)
        return Ragged._from_lengths(joined, np.concatenate([part.row_lengths() for part in parts]))

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of the innermost values."""
        dtype: np.dtype[Any] = self.values.dtype
        return dtype

    @property
    def shape(self) -> tuple[int | None, ...]:
        """The sizes of the axes, with None for those that vary."""
        return (len(self), None, *self.values.shape[1:])

    @property
    def nbytes(self) -> int:
        """The size of the values and the offsets together."""
        return int(self.values.nbytes + self.offsets.nbytes)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __iter__(self) -> Iterator[Any]:
        values = self.values
        return (values[start:stop] for start, stop in pairwise(self.offsets.tolist()))

    def __getitem__(self, index: Any) -> Any:
        """A row for an integer; a `Ragged` for a slice, an array of row numbers or a mask."""
        if isinstance(index, slice) and index.step in (None, 1):
            start, stop, _ = index.indices(len(self))
            offsets = self.offsets[start : max(start, stop) + 1]
            return Ragged._of(self.values[offsets[0] : offsets[-1]], offsets - offsets[0])
        if isinstance(index, slice | list) or np.ndim(index):
            return self._gather(index)
        row = operator.index(index)
        if not -len(self) <= row < len(self):
            raise IndexError(f"row {row} is outside a Ragged of {len(self)} rows")
        row %= len(self)
        return self.values[self.offsets[row] : self.offsets[row + 1]]

    def _gather(self, index: Any) -> Ragged:
        starts = np.ascontiguousarray(self.offsets[:-1][index])
        if starts.ndim != 1:
            raise IndexError(f"a Ragged is indexed by one row number or a 1-D array of them, not shape {starts.shape}")
        return Ragged._gathered(self.values, starts, self.offsets[1:][index] - starts)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Ragged) and self.to_list() == other.to_list()

    def __repr__(self) -> str:
        rows = str(self[:6].to_list())
        return f"Ragged({rows if len(self) <= 6 else rows[:-1] + ', ...]'}, dtype={self.dtype})"

    def copy(self) -> Ragged:
        """The same rows in arrays of their own."""
        return Ragged._of(self.values.copy(), self.offsets.copy())

    def row_lengths(self) -> NDArray[np.int64]:
        """How many values each row has."""
        return self.offsets[1:] - self.offsets[:-1]

    def to_list(self) -> list[Any]:
        """The rows as nested Python lists."""
        flat = self.values.to_list() if isinstance(self.values, Ragged) else self.values.tolist()
        return [flat[start:stop] for start, stop in pairwise(self.offsets.tolist())]

    def to_dense(self, length: int | None = None, pad_value: Any = 0) -> NDArray[Any]:
        """Pads the rows to one length.

        Args:
            length: The length to pad to; that of the longest row by default.
            pad_value: What to pad with.

        Returns:
            An array with a row for each row.

        Raises:
            InvalidArgumentError: A row is longer than `length`, or the dtype cannot hold `pad_value`.

        >>> fl.Ragged([1, 2, 3], [0, 2, 3]).to_dense().tolist()
        [[1, 2], [3, 0]]
        """
        if self.dtype.kind not in "OSUT":
            pad_value = checked_fill(pad_value, self.dtype, "this Ragged")
        return self._padded(length, pad_value)

    def _padded(self, length: int | None, pad_value: Any) -> NDArray[Any]:
        """`to_dense`, for a `pad_value` that is known to fit."""
        values = self.values._padded(None, pad_value) if isinstance(self.values, Ragged) else self.values
        lengths = self.row_lengths()
        longest = int(lengths.max(initial=0))
        length = longest if length is None else integer("length", length, 0)
        if longest > length:
            raise InvalidArgumentError(
                f"row {lengths.argmax()} has {longest} values, more than length={length}; raise it or cut the rows"
            )
        dense = np.empty((len(self), length, *values.shape[1:]), values.dtype)
        dense.fill(pad_value)
        if item_bytes := _plain_item_bytes(values):
            kernels.pad_rows(values, item_bytes, np.ascontiguousarray(self.offsets, np.int64), dense)
        else:
            dense[np.arange(length) < lengths[:, None]] = values
        return dense


def _plain_item_bytes(values: Any) -> int:
    """The size of `values[0]` if the kernels can move it as bytes, else 0."""
    if type(values) is not np.ndarray or values.dtype.kind not in "biufc" or not values.flags.c_contiguous:
        return 0
    return int(values.itemsize * math.prod(values.shape[1:]))
