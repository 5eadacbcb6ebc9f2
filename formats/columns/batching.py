"""Blocks to batches: the element's structure, with a new first axis on every leaf."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from feedline.formats.columns.blocks import (
    Array,
    ArrayBlock,
    Block,
    KeptBlock,
    ListBlock,
    RaggedBlock,
    Selection,
    SpareBlock,
    StringBlock,
    StructBlock,
)
from feedline.formats.columns.nullable import NullableBlock
from feedline.formats.columns.ragged import Ragged
from feedline.formats.columns.stacking import (
    FILL_FIRST,
    as_array,
    as_torch_batch,
    check_leaves,
    common_dtype,
    stack,
    typed_arrays,
    types_of,
    unequal_structures,
)
from feedline.formats.columns.trees import Branch, Path, branch_of, copy_values, describe_path
from feedline.formats.errors import InvalidArgumentError

# Cuts a block of leaves into batches of a size; the last may be shorter.
LeafBatcher = Callable[[Block, int, Path], list[Any]]

# A smaller batch that is kept would keep too much else alive with it.
_SMALLEST_UNCOPIED = 1 << 18


def make_batches(block: Block, size: int, batch_leaves: LeafBatcher, path: Path = ()) -> list[Any]:
    if isinstance(block, NullableBlock) and isinstance(block := block.resolve(), NullableBlock):
        if len(block) > size:
            # Only the batches that have a gap are made from Python objects.
            pieces = (block.slice(start, start + size) for start in range(0, len(block), size))
            return [make_batches(piece, size, batch_leaves, path)[0] for piece in pieces]
        block = ListBlock(block.elements())
    parts = split_keys(block, path)
    if parts is None:
        try:
            return batch_leaves(block, size, path)
        except InvalidArgumentError as error:
            if FILL_FIRST not in str(error) and any(value is None for value in block.slice(0, size).elements()):
                error.args = (f"{str(error).removesuffix('.')}.{FILL_FIRST}",)
            raise
    branch, children = parts
    if not children:
        return [branch.build(()) for _ in range(0, len(block), size)]
    pairs = zip(branch.keys, children, strict=True)
    # A table may have thousands of columns of numbers, which need none of the above.
    return branch.build_rows(
        [
            batch_leaves(child, size, (*path, key))
            if type(child) is ArrayBlock and not child.array.dtype.hasobject
            else make_batches(child, size, batch_leaves, (*path, key))
            for key, child in pairs
        ]
    )


def split_keys(block: Block, path: Path = ()) -> tuple[Branch, list[Block]] | None:
    """A block of tuples or dicts as one block for each key. None for a block of leaves."""
    if isinstance(block, StructBlock):
        return block.branch, list(block.children)
    if isinstance(block, Selection) and isinstance(source := block.source, StructBlock):
        return source.branch, [Selection(child, block.rows) for child in source.children]
    items = _python_items(block)
    branch = branch_of(items[0]) if items else None
    if not items or branch is None:
        return None
    return branch, [ListBlock(column) for column in _transposed(branch, items, path)]


def _python_items(block: Block) -> list[Any] | None:
    if type(block) is ArrayBlock and not block.array.dtype.hasobject:
        return None
    held = block.source if isinstance(block, Selection) else block
    if isinstance(held, ListBlock):
        return held.items if type(block) is ListBlock else block.elements() if _is_tree(block) else None
    if isinstance(held, ArrayBlock) and held.array.dtype.kind == "O" and held.array.ndim == 1 and _is_tree(block):
        return block.elements()
    return block.elements() if isinstance(held, NullableBlock) and _is_tree(block) else None


def _is_tree(block: Block) -> bool:
    return branch_of(block.slice(0, 1).elements()[0]) is not None


def _transposed(branch: Branch, items: list[Any], path: Path) -> list[list[Any]]:
    if len(types_of(items)) == 1 and len(set(map(len, items))) == 1:
        if isinstance(items[0], tuple):
            return list(map(list, zip(*items, strict=True)))
        if type(items[0]) is dict:
            try:
                return [[item[key] for item in items] for key in branch.keys]
            except KeyError:
                pass
    for number, item in enumerate(items):
        if not branch.matches(branch_of(item)):
            raise unequal_structures(path, items[0], item, number)
    return list(map(list, zip(*map(branch.children, items), strict=True)))


def dense_batches(block: Block, size: int, path: Path) -> list[Any]:
    if type(block) is ArrayBlock and not (array := block.array).dtype.hasobject:
        if 0 < len(array) <= size:
            return [array.copy()]
        return [array[start : start + size].copy() for start in range(0, len(array), size)]
    starts = range(0, len(block), size)
    if isinstance(block, Selection) and _is_numeric(block.source):
        gathered = [block.source.take(block.rows[start : start + size]) for start in starts]
        return [np.ascontiguousarray(batch.columns()[0]) for batch in gathered]
    block = block.resolve()
    if isinstance(block, RaggedBlock):
        block = _as_matrix(block)
    if isinstance(block, SpareBlock) and size * block.array[0].nbytes >= _SMALLEST_UNCOPIED:
        return [block.array[start : start + size] for start in starts]
    if isinstance(block, StringBlock) or _is_numeric(block):
        array = block.columns()[0]
        return [array[start : start + size].copy() for start in starts]
    values = leaf_values(block, path)
    batches = [as_torch_batch(values[start : start + size], partial(stack, path=path)) for start in starts]
    return [own_objects(block, batch) for batch in batches]


def _as_matrix(block: RaggedBlock) -> Block:
    """Lists of numbers that all have one length, as embeddings do, are one array."""
    values, lengths = block.ragged.values, block.ragged.row_lengths()
    if not _is_plain(values) or not len(lengths) or (lengths != lengths[0]).any():
        return block
    return ArrayBlock(values.reshape(len(lengths), lengths[0], *values.shape[1:]))


def _is_plain(array: Any) -> bool:
    return type(array) is np.ndarray and array.dtype.kind in "biufc" and array.dtype.isnative


def ragged_batches(block: Block, size: int, path: Path) -> list[Any]:
    """Leaves of rank 1 or more become `Ragged`."""
    block = block.resolve()
    if isinstance(block, StringBlock) or (_is_numeric(block) and block.columns()[0].ndim == 1):
        return dense_batches(block, size, path)
    starts = range(0, len(block), size)
    if isinstance(block, ArrayBlock) and block.array.ndim > 1 and _is_plain(block.array):
        count, length, *rest = block.array.shape
        block = RaggedBlock(Ragged._of(block.array.reshape(count * length, *rest), np.arange(count + 1) * length))
    if isinstance(block, RaggedBlock):
        return [block.ragged[start : start + size].copy() for start in starts]
    values = block.elements()
    check_leaves(values, path)
    return [_ragged_or_dense(values[start : start + size], path) for start in starts]


def _ragged_or_dense(values: list[Any], path: Path) -> Any:
    if all(isinstance(value, list) for value in values):
        inner = [item for value in values for item in value]
        return Ragged._from_lengths(_joined_items(inner, path), list(map(len, values)))
    if any(isinstance(value, Ragged) for value in values):
        inner = [row for value in values for row in value]
        return Ragged._from_lengths(_ragged_or_dense(inner, path), list(map(len, values)))
    arrays = [as_array(value, path) for value in values]
    if not any(array.ndim for array in arrays):
        return stack(values, path)
    counted = typed_arrays(values, arrays)
    if len(ranks := {array.ndim for array in counted}) > 1:
        raise InvalidArgumentError(f"Cannot batch {describe_path(path)}: it has ranks {sorted(ranks)} in one batch")
    if len({array.shape[1:] for array in counted}) > 1:
        flat = _ragged_or_dense([row for array in counted for row in array], path)
    else:
        flat = np.concatenate(counted, dtype=common_dtype(values, arrays))
    return Ragged._from_lengths(flat, list(map(len, arrays)))


def _joined_items(items: list[Any], path: Path) -> Any:
    """The items of several lists: one array if they have one shape, and otherwise another `Ragged`."""
    if not items:
        return np.empty(0)
    try:
        return stack(items, path)
    except InvalidArgumentError:
        return _ragged_or_dense(items, path)


def leaf_values(block: Block, path: Path) -> list[Any]:
    """The leaves of a block, to be read and not changed."""
    values = block.items if isinstance(block, ListBlock) else block.elements()
    check_leaves(values, path)
    return values


def own_objects(block: Block, batch: Array) -> Array:
    """`batch`, which was made from `leaf_values(block)`, sharing no object that `block` will hand out again."""
    if isinstance(block, KeptBlock) and batch.dtype == object and not set(map(type, batch.flat)) <= {str, bytes}:
        copied: Array = copy_values(batch)
        return copied
    return batch


def _is_numeric(block: Block) -> bool:
    return isinstance(block, ArrayBlock) and block.array.dtype.kind != "O"
