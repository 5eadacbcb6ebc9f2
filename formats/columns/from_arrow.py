"""Arrow columns as blocks. What an element is follows from its column's type and its own value, never its neighbours.

Numbers, times and strings are scalars, and a null is None. A list of those is an array, which has the dtype `object`
only if that very list holds a null. A struct is a dict, and any deeper list is a Python list.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from feedline.formats import kernels
from feedline.formats.columns.blocks import (
    Array,
    ArrayBlock,
    Block,
    ListBlock,
    RaggedBlock,
    Rows,
    StringBlock,
    StructBlock,
    object_array,
)
from feedline.formats.columns.nullable import NullableBlock
from feedline.formats.columns.ragged import Ragged
from feedline.formats.columns.trees import Branch
from feedline.formats.errors import InvalidArgumentError

_DAYS = np.dtype("M8[D]")
_NUMBERS = ["float16", "float32", "float64", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))]
# By the type's id, which is many times quicker to get than its name or its hash.
_SCALARS: dict[int, Any] = {
    **{getattr(pa, name)().id: np.dtype(name) for name in _NUMBERS},
    pa.bool_().id: np.dtype(bool),
    pa.date32().id: _DAYS,
    pa.date64().id: np.dtype("M8[ms]"),
    **{kind.id: str for kind in (pa.string(), pa.large_string(), pa.string_view())},
    **{kind.id: bytes for kind in (pa.binary(), pa.large_binary(), pa.binary_view())},
}
_OFFSETS: dict[int, np.dtype[Any]] = {
    **{kind.id: np.dtype(np.int32) for kind in (pa.string(), pa.binary())},
    **{kind.id: np.dtype(np.int64) for kind in (pa.large_string(), pa.large_binary())},
}


def table_block(table: Any, names: Branch | None = None) -> Block:
    """The rows of a record batch or table, as dicts. A caller that has many passes their `names`, checked once."""
    return StructBlock(names or named(table.schema.names), [column_block(column) for column in table.columns])


def picked_rows(batch: Any, rows: Rows) -> Block:
    """`table_block(batch).take(rows)`, without converting the other rows."""
    try:
        return table_block(batch.take(pa.Array.from_buffers(pa.int64(), len(rows), [None, pa.py_buffer(rows)])))
    except pa.ArrowNotImplementedError:
        # Arrow cannot yet pick from views.
        return table_block(batch).take(rows)


def named(names: list[Any]) -> Branch:
    if not names:
        raise InvalidArgumentError("the table has no columns")
    if len(set(names)) < len(names):
        repeated = next(name for name in names if names.count(name) > 1)
        raise InvalidArgumentError(f"several columns are named {repeated!r}; rename them, or select others")
    return Branch(dict, tuple(names))


def column_block(column: Any) -> Block:
    if isinstance(column, pa.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    if isinstance(column, pa.DictionaryArray):
        return _coded(column)
    return NullableBlock.of(_values(column), missing_in(column)) if column.null_count else _values(column)


def _coded(column: Any) -> Block:
    """Rows that share an entry share one string, however long it is."""
    if dtype_of_type(column.type.value_type) not in (str, bytes) or column.null_count == len(column):
        return column_block(column.dictionary_decode())
    missing, codes = missing_in(column), numbers_in(column.indices, dtype_of_type(column.type.index_type))
    used, places = np.unique(np.where(missing, codes[missing.argmin()], codes), return_inverse=True)
    entries = column.dictionary.take(
        pa.Array.from_buffers(column.type.index_type, len(used), [None, pa.py_buffer(used)])
    )
    return NullableBlock(StringBlock(strings_in(entries)[places]), missing | missing_in(entries)[places]).resolve()


def missing_in(column: Any) -> Array:
    if column.null_count in (0, len(column)):
        return np.full(len(column), bool(column.null_count))
    return numbers_in(column.is_null(), np.dtype(bool))


def numbers_in(column: Any, dtype: np.dtype[Any]) -> Array:
    """A column's buffer as an array, with anything at all in the place of a null."""
    if not len(column):
        return np.empty(0, dtype)
    data, start, stop = column.buffers()[1], column.offset, column.offset + len(column)
    if dtype.kind == "b":
        return np.unpackbits(np.frombuffer(data, np.uint8), count=stop, bitorder="little")[start:].view(bool)
    if dtype == _DAYS:
        return np.frombuffer(data, np.int32, stop)[start:].astype(dtype)
    return np.frombuffer(data, dtype, stop - start, start * dtype.itemsize)


def dtype_of_type(kind: Any) -> Any:
    """A NumPy dtype, `str` or `bytes` for an Arrow type whose values are such scalars, and otherwise None."""
    dtype = _SCALARS.get(kind.id)
    if dtype is None and isinstance(kind, pa.TimestampType | pa.DurationType):
        return np.dtype(f"{'M' if isinstance(kind, pa.TimestampType) else 'm'}8[{kind.unit}]")
    return dtype


def spec_of_type(
    kind: Any, leaf: Callable[[tuple[int | None, ...], Any], Any], shape: tuple[int | None, ...] = ()
) -> Any:
    """The tree of `leaf(shape, dtype)` for the elements of a column of this type."""
    if isinstance(kind, pa.FixedShapeTensorType):
        return spec_of_type(kind.value_type, leaf, (*shape, *(kind.shape[axis] for axis in _axes(kind))))
    if isinstance(kind, pa.DictionaryType):
        return spec_of_type(kind.value_type, leaf, shape)
    if isinstance(kind, pa.BaseExtensionType):
        return spec_of_type(kind.storage_type, leaf, shape)
    if isinstance(kind, pa.StructType) and kind.num_fields and not shape:
        return {field.name: spec_of_type(field.type, leaf) for field in kind}
    if isinstance(kind, pa.MapType):
        return leaf((*shape, None, 2), object)
    if isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        return spec_of_type(kind.value_type, leaf, (*shape, getattr(kind, "list_size", None)))
    dtype = dtype_of_type(kind)
    return leaf(shape, object if dtype is None else dtype)


def _values(column: Any) -> Block:
    """The elements, with anything at all in the place of a null."""
    kind = column.type
    dtype = dtype_of_type(kind)
    if isinstance(dtype, np.dtype):
        return ArrayBlock(numbers_in(column, dtype))
    if dtype is not None:
        return StringBlock(strings_in(column))
    if isinstance(kind, pa.FixedShapeTensorType):
        flat, axes = _values(column.storage), _axes(kind)
        if isinstance(flat, ArrayBlock):
            stored = flat.array.reshape(len(flat), *kind.shape)
            return ArrayBlock(np.ascontiguousarray(stored.transpose(0, *(axis + 1 for axis in axes))))
        return ListBlock([row.reshape(kind.shape).transpose(axes).copy() for row in flat.elements()])
    if isinstance(kind, pa.BaseExtensionType):
        return _values(column.storage)
    if isinstance(kind, pa.StructType) and kind.num_fields:
        return StructBlock(named([field.name for field in kind]), [column_block(part) for part in column.flatten()])
    if isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType | pa.MapType):
        return _lists(column)
    return ListBlock(column.to_pylist())


def _axes(tensor: Any) -> list[int]:
    """For each axis of a tensor, the stored axis that it is. The type's `shape` is the stored one."""
    return list(tensor.permutation or range(len(tensor.shape)))


def strings_in(column: Any) -> Array:
    """A column of strings as an object array, with anything at all in the place of a null."""
    if not len(column) or (offset_type := _OFFSETS.get(column.type.id)) is None:
        # `to_numpy` would import pandas where that is installed, which takes longer than reading most files.
        return object_array(column.to_pylist())
    _, offsets, data = column.buffers()
    edges = np.frombuffer(offsets, offset_type, len(column) + 1, column.offset * offset_type.itemsize).astype(np.int64)
    sizes = np.where(missing_in(column), 0, np.diff(edges)) if column.null_count else np.diff(edges)
    cut = kernels.decode_spans if _SCALARS[column.type.id] is str else kernels.cut_spans
    return object_array(cut(data or b"", edges[:-1], sizes))


def _lists(column: Any) -> Block:
    kind = column.type
    if isinstance(kind, pa.FixedSizeListType):
        offsets = np.arange(column.offset, column.offset + len(column) + 1) * kind.list_size
    else:
        offsets = numbers_in(column.offsets, dtype_of_type(column.offsets.type)) if len(column) else np.zeros(1)
    offsets = offsets.astype(np.int64)
    items, offsets = column_block(column.values[offsets[0] : offsets[-1]]), offsets - offsets[0]
    bounds = pairwise(offsets.tolist())
    if isinstance(kind, pa.MapType) or not _is_array(kind.value_type):
        flat = items.elements()
        if isinstance(kind, pa.MapType):
            flat = [tuple(entry.values()) for entry in flat]
        return ListBlock([flat[start:stop] for start, stop in bounds])
    whole = items.resolve()
    if not isinstance(whole, ArrayBlock | StringBlock):
        return ListBlock([_array_of(items.slice(start, stop), kind.value_type) for start, stop in bounds])
    array = whole.columns()[0]
    if isinstance(kind, pa.FixedSizeListType) and array.dtype.kind != "O":
        return ArrayBlock(array.reshape(len(column), kind.list_size, *array.shape[1:]))
    return RaggedBlock(Ragged._of(array, offsets))


def _is_array(item: Any) -> bool:
    """Whether a list of this type is one array."""
    if isinstance(item, pa.DictionaryType):
        return _is_array(item.value_type)
    if isinstance(item, pa.FixedSizeListType):
        return _is_array(item.value_type) and isinstance(spec_of_type(item, lambda _, dtype: dtype), np.dtype)
    return dtype_of_type(item) is not None


def _array_of(items: Block, kind: Any) -> Array:
    """One list's items, from a column in which some lists hold nulls."""
    whole = items.resolve()
    if isinstance(whole, ArrayBlock | StringBlock):
        return whole.columns()[0].copy()
    rows = whole.elements()
    if not rows:
        return np.empty(*spec_of_type(kind, lambda shape, dtype: ((0, *shape), dtype)))
    return object_array(rows) if any(row is None for row in rows) else np.stack(rows)
