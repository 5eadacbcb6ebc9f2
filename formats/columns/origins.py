"""Which file and record a row came from, packed in one int64 so that it can travel through a shuffle."""

from __future__ import annotations

import os
import threading

import numpy as np
from numpy.typing import NDArray

NO_ORIGIN = -1
_NUMBER_BITS = 38
_files: list[tuple[str, str]] = []
_file_ids: dict[tuple[str, str], int] = {}
_lock = threading.Lock()
# A forked child must not find it held by a thread that it does not have.
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def pack_origins(path: str, unit: str, numbers: NDArray[np.int64]) -> NDArray[np.int64]:
    """Origins for the records of `path` with these numbers. `unit` is "record" or "line"."""
    with _lock:
        file_id = _file_ids.setdefault((path, unit), len(_files))
        if file_id == len(_files):
            _files.append((path, unit))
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
    path, unit = _files[file_id]
    return f"{path}, {unit} {number}"
