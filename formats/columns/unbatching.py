"""Batches to blocks: the rows of every leaf's first axis."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from feedline.formats.columns.batching import split_keys
from feedline.formats.columns.blocks import (
    ArrayBlock,
    Block,
    KeptBlock,
    ListBlock,
    RaggedBlock,
    SpareBlock,
    StringBlock,
    StructBlock,
    object_array,
)
from feedline.formats.columns.nullable import NullableBlock
from feedline.formats.columns.packed import PackedBlock
from feedline.formats.columns.ragged import Ragged
from feedline.formats.columns.stacking import as_array, lacks_numpy_dtype, types_of
from feedline.formats.columns.stored_arrays import StoredArray, StoredBlock
from feedline.formats.columns.trees import Path, branch_of, describe_path, leaves
from feedline.formats.errors import InvalidArgumentError


def rows_of(batch: Any, call: str) -> Block:
    """The rows of `batch`, without copying them. `call` is named in errors."""
    if branch_of(batch) is None:
        return _leaf_rows(batch, (), call)
    columns = [(path, _leaf_rows(leaf, path, call)) for path, leaf in leaves(batch)]
    if not columns:
        raise InvalidArgumentError(f"{call} needs at least one array, and was given {batch!r}")
    first_path, first = columns[0]
    for path, column in columns:
        if len(column) != len(first):
            raise InvalidArgumentError(
                f"{call} needs one length on the first axis, but {describe_path(first_path)} has {len(first)} rows "
                f"and {describe_path(path)} has {len(column)}"
            )
    return _assemble(batch, iter([column for _, column in columns]), len(first))


def _assemble(tree: Any, columns: Any, length: int) -> Block:
    branch = branch_of(tree)
    if branch is None:
        column: Block = next(columns)
        return column
    if not branch.keys:
        return KeptBlock([tree] * length)
    return StructBlock(branch, [_assemble(child, columns, length) for child in branch.children(tree)])


def _leaf_rows(leaf: Any, path: Path, call: str) -> Block:
    if isinstance(leaf, Ragged):
        return RaggedBlock(leaf)
    if isinstance(leaf, list):
        return StringBlock(object_array(leaf)) if _all_strings(leaf) else ListBlock(leaf.copy())
    if isinstance(leaf, StoredArray):
        return StoredBlock(leaf)
    if lacks_numpy_dtype(leaf) and leaf.ndim:
        return KeptBlock(list(leaf))
    array = as_array(leaf, path)
    if array.ndim == 0:
        raise InvalidArgumentError(
            f"{call} cuts along the first axis, but {describe_path(path)} is a single {type(leaf).__name__}. "
            "Give it an array or a list."
        )
    if array.dtype.kind == "O" and array.ndim == 1 and _all_strings(array):
        return StringBlock(array)
    return ArrayBlock(array)


def _all_strings(items: Sequence[Any] | Any) -> bool:
    return len(items) > 0 and {str, bytes}.issuperset(map(type, items))


def as_columns(block: Block) -> Block:
    """The same elements, with small arrays of one shape and dtype stacked. They then pickle many times faster."""
    return _stacked(block.resolve()).located(block.origins)


def _stacked(block: Block) -> Block:
    if isinstance(block, StructBlock):
        return StructBlock(block.branch, [as_columns(child) for child in block.children])
    if type(block) is not ListBlock or len(block) < 4 or len(types_of(block.items)) > 1:
        return block
    items, first = block.items, block.items[0]
    if type(first) is tuple or type(first) is dict:
        keys = len if type(first) is tuple else tuple
        parts = split_keys(block) if first and len(set(map(keys, items))) == 1 else None
        return block if parts is None else as_columns(StructBlock(*parts))
    if isinstance(first, np.number | np.bool_) and not isinstance(first, np.timedelta64):
        return ArrayBlock(np.fromiter(items, first.dtype, len(items)))
    if type(first) is np.ndarray and first.ndim and first.dtype.kind in "biufc" and first.nbytes <= 1 << 16:
        if len({(item.dtype, item.shape) for item in items}) == 1:
            return ArrayBlock(np.array(items, first.dtype))
        if first.ndim == 1 and len({(item.dtype, item.ndim) for item in items}) == 1:
            return RaggedBlock(Ragged._from_lengths(np.concatenate(items, dtype=first.dtype), list(map(len, items))))
    return block


def as_kept(block: Block) -> Block:
    """The same elements, in a block that may be handed out any number of times."""
    if isinstance(block, StructBlock):
        return StructBlock(block.branch, [as_kept(child) for child in block.children]).located(block.origins)
    if isinstance(block, NullableBlock):
        return NullableBlock(as_kept(block.values), block.missing).located(block.origins)
    if isinstance(block, PackedBlock):
        return block.kept()
    if isinstance(block, SpareBlock):
        return ArrayBlock(block.array).located(block.origins)
    return KeptBlock(block.items).located(block.origins) if type(block) is ListBlock else block
