"""Quick estimates of the memory that values need, for byte budgets."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np

from feedline.formats.columns.ragged import Ragged


def size_of(value: Any) -> int:
    """An estimate of the bytes that one element needs."""
    if type(value) is np.ndarray:
        return value.size * mean_size(value.reshape(-1)) if value.dtype.kind == "O" else value.nbytes
    if isinstance(value, int | float | str | bytes):
        return sys.getsizeof(value)
    try:
        nbytes = getattr(value, "nbytes", None)
    except RuntimeError:
        # torch's sparse tensors refuse to say.
        nbytes = None
    if isinstance(nbytes, int):
        return size_of(value.values) + value.offsets.nbytes if type(value) is Ragged else nbytes
    if isinstance(value, list):
        return len(value) * mean_size(value)
    if isinstance(value, tuple | dict):
        return sum(map(size_of, value.values() if isinstance(value, dict) else value))
    if hasattr(value, "getbands"):
        return int(value.width * value.height * len(value.getbands()))
    return sys.getsizeof(value) + _attribute_bytes(value)


def _attribute_bytes(value: Any) -> int:
    """Of the arrays and strings that an object such as a dataclass holds directly."""
    held = [*getattr(value, "__dict__", {}).values()]
    if is_dataclass(value):
        held = [getattr(value, field.name, None) for field in fields(value)]
    return sum(size_of(item) for item in held if isinstance(item, bytes | str) or hasattr(type(item), "nbytes"))


def mean_size(items: Sequence[Any] | np.ndarray[Any, Any]) -> int:
    count = len(items)
    if count < 16:
        return size_of(items[-1]) if count else 0
    return (size_of(items[0]) + size_of(items[count // 2]) + size_of(items[-1])) // 3
