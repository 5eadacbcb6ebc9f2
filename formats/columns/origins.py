"""Which file and record a row came from, packed in one int64 so that it can travel through a shuffle."""

from __future__ import annotations

import itertools
import os
import threading
from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

NO_ORIGIN = -1
_NUMBER_BITS = 38
_files: dict[int, tuple[str, str]] = {}
_file_ids: dict[tuple[str, str], int] = {}
_listings: WeakValueDictionary[int, Listing] = WeakValueDictionary()
_ids = itertools.count()
_lock = threading.Lock()
# A forked child must not find it held by a thread that it does not have.
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class Listing:
    """Origins for rows that are paths themselves. They can be put into words for as long as this object lives."""

    def __init__(self, paths: Sequence[str]) -> None:
        self.paths, self._id = paths, next(_ids)
        _listings[self._id] = self

    def origins(self, rows: NDArray[np.int64]) -> NDArray[np.int64]:
        return rows + (self._id << _NUMBER_BITS)

    def __reduce__(self) -> tuple[Any, ...]:
        return (Listing, (self.paths,))


def pack_origins(path: str, unit: str, numbers: NDArray[np.int64]) -> NDArray[np.int64]:
    """Origins for the records of `path` with these numbers. `unit` is "record" or "line"."""
    with _lock:
        if (file_id := _file_ids.get((path, unit))) is None:
            file_id = next(_ids)
            _files[file_id], _file_ids[path, unit] = (path, unit), file_id
    return numbers + (file_id << _NUMBER_BITS)


def pack_offsets(path: str, unit: str, offsets: NDArray[np.int64]) -> NDArray[np.int64]:
    """Origins for neighbouring records whose numbers are unknown, by the bytes at which they start."""
    # An offset in a file of hundreds of gigabytes would not fit.
    base = int(offsets[0]) >> (_NUMBER_BITS - 1) << (_NUMBER_BITS - 1)
    return pack_origins(path, f"{unit} at byte {base} +" if base else f"{unit} at byte", offsets - base)


def origin_text(origin: int) -> str | None:
    """For example "train.tfrecord, record 12"."""
    if origin == NO_ORIGIN:
        return None
    file_id, number = divmod(origin, 1 << _NUMBER_BITS)
    if file_id not in _files:
        listing = _listings.get(file_id)
        return None if listing is None else str(listing.paths[number])
    path, unit = _files[file_id]
    return f"{path}, {unit} {number}"
