"""The quick way through rows whose wanted fields are all plain numbers."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from feedline.formats import kernels
from feedline.formats.columns.blocks import Array
from feedline.formats.csv.columns import Column, all_fit, widened


class NumberFields(NamedTuple):
    """The kernel's letter for each field, and the dtype and the place in its result of each wanted one."""

    kinds: bytes
    dtypes: Sequence[np.dtype[Any]]
    places: Sequence[int]

    def read(self, data: Array, delimiter: str, count: int) -> list[Any] | None:
        """An Arrow column of each dtype, widened. None if some cell needs a closer look."""
        if not (parsed := kernels.parse_number_rows(data.data, delimiter.encode(), self.kinds, count)):
            return None
        cells, gaps = np.frombuffer(parsed[0], np.int64).reshape(-1, count), np.frombuffer(parsed[1], bool)
        present = np.packbits(~gaps.reshape(-1, count), axis=1, bitorder="little") if gaps.any() else None
        columns = []
        for dtype, place in zip(self.dtypes, self.places, strict=True):
            values = cells[place].view(np.float64) if dtype.kind == "f" else cells[place]
            if dtype != values.dtype and not all_fit(values, dtype):
                return None
            values = values.astype(widened(dtype), copy=False)
            buffers = [None if present is None else pa.py_buffer(present[place]), pa.py_buffer(values)]
            columns.append(pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), count, buffers))
        return columns


def number_fields(width: int, wanted: Sequence[int], columns: Iterable[Column]) -> NumberFields | None:
    """None unless each of the `wanted` fields has a column of numbers."""
    dtypes = [column.dtype for column in columns if not column.is_text and column.dtype.kind in "iuf"]
    if len(dtypes) < len(wanted):
        return None
    kinds = bytearray(b"-" * width)
    for position, dtype in zip(wanted, dtypes, strict=True):
        kinds[position] = ord("f" if dtype.kind == "f" else "i")
    return NumberFields(bytes(kinds), dtypes, np.argsort(np.argsort(wanted)).tolist())
