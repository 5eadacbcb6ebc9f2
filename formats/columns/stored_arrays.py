"""Arrays that stay in their file or store, as those of HDF5 and Zarr do, and are read a few rows at a time."""

from __future__ import annotations

import importlib
import math
import os
from typing import Any

import numpy as np

from feedline.formats.columns.blocks import Array, ArrayBlock, Block, Rows
from feedline.formats.columns.stacking import as_array
from feedline.formats.columns.trees import library_of

# Reading rows that are not wanted costs less than picking, up to this many for each that is.
_MOST_SPARE_ROWS = 4


class StoredArray:
    """What Feedline needs of such an array. Slices of it are NumPy arrays."""

    def __init__(self, array: Any) -> None:
        self._array = array
        self.shape: tuple[int, ...] = tuple(array.shape)
        self.dtype = np.dtype(array.dtype)
        self.nbytes: int = math.prod(self.shape) * self.dtype.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice | Rows) -> Array:
        return as_array(np.asarray(self._opened()[rows]))

    def _opened(self) -> Any:
        return self._array


class _Hdf5Array(StoredArray):
    """Opens its file again once that has been closed, and in another process."""

    def __init__(self, array: Any) -> None:
        super().__init__(array)
        self._path, self._name = os.path.abspath(array.file.filename), array.name

    def _opened(self) -> Any:
        # A dataset of h5py's is false once its file is closed.
        if not self._array:
            self._array = importlib.import_module("h5py").File(self._path, "r")[self._name]
        return self._array

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_array": None}


def stored_array(value: Any) -> StoredArray | None:
    """None for other values, and for an HDF5 array that could not be opened again."""
    library = library_of(type(value))
    if library not in ("h5py", "zarr") or not hasattr(value, "chunks") or not value.shape:
        return None
    if library == "zarr":
        return StoredArray(value)
    return _Hdf5Array(value) if value.name and value.file.driver == "sec2" else None


class StoredBlock(Block):
    """The rows of a `StoredArray`. Its parts are blocks in memory."""

    def __init__(self, array: StoredArray) -> None:
        self.array = array

    def __len__(self) -> int:
        return len(self.array)

    def _slice(self, start: int, stop: int) -> Block:
        return ArrayBlock(self.array[start:stop])

    def _take(self, rows: Rows) -> Block:
        # HDF5 picks only rows that rise.
        wanted, places = np.unique(rows, return_inverse=True)
        if not len(wanted):
            return self._slice(0, 0)
        first, stop = int(wanted[0]), int(wanted[-1]) + 1
        if stop - first <= _MOST_SPARE_ROWS * len(wanted):
            return ArrayBlock(self.array[first:stop][rows - first])
        return ArrayBlock(self.array[wanted][places])

    def elements(self) -> list[Any]:
        return self._slice(0, len(self)).elements()

    def nbytes(self) -> int:
        return self.array.nbytes
