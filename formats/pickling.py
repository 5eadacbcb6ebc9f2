"""Pickles that hold lambdas, closures and what `__main__` defines, and hold memory maps by path."""

from __future__ import annotations

import io
import mmap
import os
import sys
import types
import zlib
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np

from feedline.formats.errors import DataLossError


def dumps(value: Any) -> bytes:
    file = io.BytesIO()
    pickler_class()(file, protocol=5).dump(value)
    return file.getvalue()


def content_checksum(value: Any) -> int | None:
    """A checksum of plain data: containers, arrays, paths and scalars. None for anything else."""
    if isinstance(
        value, tuple | list | dict | range | np.ndarray | np.generic | os.PathLike | str | bytes | int | float
    ):
        with suppress(Exception):
            file = io.BytesIO()
            pickler = pickler_class()(file, protocol=5)
            # A file that is written again with the same data must still match what was saved about it.
            pickler.stamps_maps = False
            pickler.dump(value)
            return zlib.crc32(file.getvalue())
    return None


@cache
def pickler_class() -> Any:
    import cloudpickle

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        stamps_maps = True

        def reducer_override(self, value: Any) -> Any:
            if isinstance(value, np.memmap):
                return _by_path(value, self.stamps_maps)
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


def _by_path(view: np.memmap[Any, Any], stamped: bool) -> Any:
    root: Any = view
    while isinstance(root.base, np.ndarray):
        root = root.base
    # Changes to a copy-on-write map are not in its file.
    if not isinstance(root.base, mmap.mmap) or view.filename is None or view.mode == "c":
        return np.asarray(view).__reduce_ex__(5)
    start = view.ctypes.data - root.ctypes.data
    place = (str(view.filename), root.offset, root.nbytes, start, view.dtype, view.shape, view.strides)
    # The size is that of the file that is mapped, which may no longer be the one at the path.
    return (_map_again, (*place, (root.base.size(), os.stat(view.filename).st_mtime_ns)) if stamped else place)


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
