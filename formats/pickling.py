"""Pickles that hold lambdas, closures and what `__main__` defines, and hold memory maps by path."""

from __future__ import annotations

import array
import io
import mmap
import os
import pickle
import re
import sys
import types
import zlib
from collections import deque
from contextlib import suppress
from datetime import date, timedelta
from decimal import Decimal
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np

from feedline.formats.columns.ragged import Ragged
from feedline.formats.columns.stored_arrays import stored_array
from feedline.formats.columns.trees import is_tensor, library_of
from feedline.formats.errors import DataLossError

# A smaller view of a memory map is quicker to send than to map again.
_LEAST_BY_PATH = 1 << 12
_CHECKSUM_BYTES = 1 << 24
_PLAIN_DATA = (tuple, list, dict, range, np.ndarray, np.generic, os.PathLike, str, bytes, int, float)
_OTHER_DATA = (bytearray, memoryview, array.array, deque, set, frozenset, complex, Decimal, date, timedelta, Ragged)
_DATA_LIBRARIES = ("torch", "jax", "jaxlib", "pandas", "pyarrow", "h5py", "zarr", "scipy")
# The pickles of arrays name a package that NumPy 2 renamed.
_ANY_NUMPY_CORE = re.compile(r"^numpy\._?core\b")
_NUMPY_CORE = "numpy.core" if np.__version__.startswith("1.") else "numpy._core"


def dumps(value: Any, *, views_by_path: bool = True) -> bytes:
    file = io.BytesIO()
    pickler = pickler_class()(file, protocol=5)
    pickler.views_by_path = views_by_path
    pickler.dump(value)
    return file.getvalue()


def loads(data: bytes) -> Any:
    """For a pickle that was stored, perhaps under the other major version of NumPy."""
    return _StoredUnpickler(io.BytesIO(data)).load()


class _StoredUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(_ANY_NUMPY_CORE.sub(_NUMPY_CORE, module), name)


def content_checksum(value: Any) -> int | None:
    """A checksum of data: containers, arrays, tensors, tables, paths and scalars. None for anything else."""
    if not (isinstance(value, _PLAIN_DATA + _OTHER_DATA) or is_library_data(value)):
        return None
    with suppress(Exception):
        return _pickle_checksum(value)
    # What cannot be pickled must not hide the data beside it.
    if isinstance(value, dict):
        value = list(value.items())
    return _pickle_checksum(list(map(content_checksum, value))) if isinstance(value, tuple | list | deque) else None


def is_library_data(value: Any) -> bool:
    """An array or a table of another library, as opposed to a user's own object."""
    return library_of(type(value)) in _DATA_LIBRARIES and (hasattr(value, "shape") or hasattr(value, "__array__"))


def array_checksum(values: Any, checksum: int = 0) -> int:
    """`checksum` continued over an array of numbers, which is read in the pieces that `np.array_split` would cut."""
    count = values.nbytes // _CHECKSUM_BYTES + 1
    size, longer = divmod(len(values), count)
    for start, stop in pairwise(number * size + min(number, longer) for number in range(count + 1)):
        part = values[start:stop]
        checksum = zlib.crc32(part.dtype.str.encode() + part.tobytes(), checksum)
    return checksum


def _pickle_checksum(value: Any) -> int:
    file = io.BytesIO()
    # The order of a set differs between processes.
    _content_pickler()(file, protocol=5).dump(sorted(value, key=repr) if isinstance(value, set | frozenset) else value)
    return zlib.crc32(file.getvalue())


@cache
def _content_pickler() -> Any:
    class Pickler(pickler_class()):  # type: ignore[misc]
        """Its pickles are never loaded. They hold the contents of what would be pickled by its place."""

        views_by_path = False

        def reducer_override(self, value: Any) -> Any:
            if is_tensor(value) and is_library_data(value):
                data = value.detach().cpu().to_dense().resolve_conj().contiguous().reshape(-1)
                raw = data.view(sys.modules["torch"].uint8).numpy()
                return (tuple, ((str(value.dtype), tuple(value.shape), array_checksum(raw)),))
            stored: Any = (
                value if isinstance(value, np.memmap) and _mapped_root(value) is not None else stored_array(value)
            )
            if stored is None and is_library_data(value) and library_of(type(value)) == "h5py":
                stored = np.asarray(value)
            if stored is None:
                return super().reducer_override(value)
            if not stored.shape:
                return np.array(stored).__reduce_ex__(5)
            contents = stored[:].tolist() if stored.dtype.kind in "OSUT" else array_checksum(stored)
            return (tuple, ((str(stored.dtype), stored.shape, contents),))

    return Pickler


@cache
def pickler_class() -> Any:
    import cloudpickle

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        # For plain arrays over a memory map, such as its sliding windows.
        views_by_path = True

        def reducer_override(self, value: Any) -> Any:
            if isinstance(value, np.memmap):
                return _by_path(value) or np.asarray(value).__reduce_ex__(5)
            if type(value) is np.ndarray and self.views_by_path and value.nbytes >= _LEAST_BY_PATH:
                return _by_path(value) or NotImplemented
            if isinstance(value, types.FunctionType | type):
                module = sys.modules.get(value.__module__)
                if module is not None and not _importable(module.__name__):
                    cloudpickle.register_pickle_by_value(module)
            return super().reducer_override(value)

    return Pickler


@cache
def _importable(name: str) -> bool:
    """Whether a new process would find the module. One that was loaded from a path, as by pytest, is sent by value."""
    top = name.partition(".")[0]
    if top == "__main__" or top in sys.stdlib_module_names or not getattr(sys.modules[name], "__file__", None):
        return True
    return any(finder.find_spec(top, None) for finder in sys.meta_path if hasattr(finder, "find_spec"))


def _mapped_root(view: Any) -> Any:
    """The memory map that `view` shows part of, if its contents are those of a file."""
    # The strided views of NumPy's have a stand-in between them and the array.
    while isinstance(view.base, np.ndarray) or type(view.base).__name__ == "DummyArray":
        view = view.base
    is_mapped = isinstance(view, np.memmap) and isinstance(view.base, mmap.mmap) and view.filename is not None
    # Changes to a copy-on-write map are not in its file.
    return view if is_mapped and view.mode != "c" else None


def _by_path(view: Any) -> Any:
    root = _mapped_root(view)
    # A map outlives its file's name, and a plain view of one can then still be sent whole.
    if root is None or (type(view) is np.ndarray and not os.path.exists(root.filename)):
        return None
    start = view.ctypes.data - root.ctypes.data
    place = (str(root.filename), root.offset, root.nbytes, start, view.dtype, view.shape, view.strides)
    # The size is that of the file that is mapped, which may no longer be the one at the path.
    stamp = (root.base.size(), os.stat(root.filename).st_mtime_ns)
    return (_map_again if isinstance(view, np.memmap) else _view_again, (*place, stamp))


def _view_again(*place: Any) -> Any:
    return np.asarray(_map_again(*place))


def _map_again(
    path: str, offset: int, size: int, start: int, dtype: Any, shape: Any, strides: Any, stamp: Any = None
) -> Any:
    with open(path, "rb") as file:
        status = os.fstat(file.fileno())
        if stamp not in (None, (status.st_size, status.st_mtime_ns)):
            raise DataLossError(
                f"{path} has changed since a memory map of it was made or pickled. Map it and build the dataset again."
            )
        root = np.memmap(file, np.uint8, "r", offset, (size,))
    view: Any = np.ndarray.__new__(np.memmap, shape, dtype, root, start, strides)
    view.filename, view.mode, view.offset = root.filename, "r", offset
    return view
