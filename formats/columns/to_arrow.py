"""Python values to Arrow columns: the inverse of `from_arrow`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from feedline.formats.arguments import has_masked_values, lost_mask
from feedline.formats.columns.blocks import Array
from feedline.formats.columns.ragged import Ragged

_SEQUENCES = (list, tuple, np.ndarray, Ragged)


def arrow_column(values: list[Any]) -> Any:
    """The values, with None as null. Raises `TypeError`, `ValueError` or `OverflowError` if no type holds them."""
    kinds = set(map(type, values))
    if any(kind is np.ndarray or (hasattr(kind, "__array__") and not issubclass(kind, np.generic)) for kind in kinds):
        if any(hasattr(kind, "mask") for kind in kinds) and any(map(has_masked_values, values)):
            raise lost_mask("it")
        values = [np.asarray(value)[()] if hasattr(value, "__array__") else value for value in values]
        kinds = set(map(type, values))
    missing = np.array([value is None for value in values]) if type(None) in kinds else None
    present = values if missing is None else [value for value in values if value is not None]
    kinds.discard(type(None))
    if not kinds:
        return pa.nulls(len(values))
    if all(issubclass(kind, Mapping) for kind in kinds):
        return _structs(values, present, missing)
    if all(issubclass(kind, _SEQUENCES) for kind in kinds):
        return _lists(values, present, missing)
    if all(issubclass(kind, np.number | np.bool_ | np.datetime64) for kind in kinds):
        numbers = np.array(present)
        if missing is None:
            return pa.array(numbers)
        spread = np.zeros(len(values), numbers.dtype)
        spread[~missing] = numbers
        return pa.array(spread, mask=missing)
    if {str, bytes} <= kinds:
        raise TypeError("it holds both str and bytes")
    column = pa.array(values)
    return column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column


def _mask(missing: Array | None) -> Any:
    return None if missing is None else pa.array(missing)


def _structs(values: list[Any], present: list[Any], missing: Array | None) -> Any:
    names = list(dict.fromkeys(key for value in present for key in value))
    if not names or not all(isinstance(name, str) for name in names):
        raise TypeError(f"a dict needs at least one key, and only strings as keys, not {names}")
    children = [arrow_column([None if value is None else value.get(name) for value in values]) for name in names]
    return pa.StructArray.from_arrays(children, names, mask=_mask(missing))


def _lists(values: list[Any], present: list[Any], missing: Array | None) -> Any:
    plain = all(type(value) is np.ndarray and value.dtype.kind in "biufmM" for value in present)
    if plain and len({value.shape[1:] for value in present}) == 1 and all(present[0].shape[1:]):
        flat = np.concatenate(present)
        items = pa.array(flat.reshape(-1))
        for size in reversed(flat.shape[1:]):
            items = pa.FixedSizeListArray.from_arrays(items, size)
    else:
        items = arrow_column([item for value in present for item in value])
    offsets = np.cumsum([0, *(0 if value is None else len(value) for value in values)])
    return pa.ListArray.from_arrays(pa.array(offsets).cast(pa.int32()), items, mask=_mask(missing))


def has_untyped_part(kind: Any) -> bool:
    """Whether some part of the type has held nothing but None and empty lists."""
    return kind == pa.null() or any(has_untyped_part(kind.field(number).type) for number in range(kind.num_fields))
