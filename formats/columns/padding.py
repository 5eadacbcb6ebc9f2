"""Batches of leaves whose sizes vary, filled up to one shape."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from feedline.formats.arguments import checked_fill, integer
from feedline.formats.columns.batching import dense_batches, leaf_values, own_objects
from feedline.formats.columns.blocks import Array, ArrayBlock, Block, RaggedBlock, StringBlock
from feedline.formats.columns.ragged import Ragged
from feedline.formats.columns.stacking import as_array, as_torch_batch, common_dtype, stack, typed_arrays, types_of
from feedline.formats.columns.trees import Path, branch_of, describe_path, outline
from feedline.formats.errors import InvalidArgumentError

Shape = tuple[int | None, ...]


@dataclass(frozen=True)
class Padding:
    """A leaf batcher. `shapes` and `values` are trees like the element's, or one value for all that lies below.

    A dict in `values` may leave keys out.
    """

    shapes: Any = None
    values: Any = None
    # The size of the axes that `shapes` leaves open. None is the batch's longest.
    open_size: int | None = None
    # Of the padded size of each leaf's first axis.
    multiple_of: int = 1

    def __call__(self, block: Block, size: int, path: Path) -> list[Any]:
        batches = self._batches(block, size, path)
        return batches if self.multiple_of == 1 else [self._rounded_up(batch, path) for batch in batches]

    def _rounded_up(self, batch: Array, path: Path) -> Array:
        if batch.ndim < 2 or not (missing := -batch.shape[1] % self.multiple_of):
            return batch
        filler = np.empty((len(batch), missing, *batch.shape[2:]), batch.dtype)
        filler.fill(_fill_for(self._value_at(path), batch.dtype, [batch], path))
        return np.concatenate([batch, filler], axis=1)

    def _value_at(self, path: Path) -> Any:
        return _option_at(self.values, path, "padding_values", may_lack_keys=True)

    def _batches(self, block: Block, size: int, path: Path) -> list[Any]:
        block, shape, starts = block.resolve(), self.shape_at(path), range(0, len(block), size)
        if not shape and isinstance(block, ArrayBlock | StringBlock):
            array = block.columns()[0]
            if (array.dtype.kind != "O" or isinstance(block, StringBlock)) and (shape is None or array.ndim == 1):
                return dense_batches(block, size, path)
        fill = self._value_at(path)
        if isinstance(block, RaggedBlock) and len(block.ragged.shape) == 2:
            return [_pad_rows(block.ragged[start : start + size], shape, fill, path) for start in starts]
        values = leaf_values(block, path)
        pad = partial(_pad, shape=shape, fill=fill, path=path)
        return [own_objects(block, as_torch_batch(values[start : start + size], pad)) for start in starts]

    def settings(self) -> dict[str, Any]:
        options = {"padded_shapes": self.shapes, "padding_values": self.values}
        options["multiple_of"] = self.multiple_of if self.multiple_of > 1 else None
        return {name: plain_option(option) for name, option in options.items() if option is not None}

    def shape_at(self, path: Path) -> Shape | None:
        shape = _option_at(self.shapes, path, "padded_shapes")
        if shape is None:
            return None
        sizes = shape if isinstance(shape, Iterable) else [shape]
        return tuple(self.open_size if size in (None, -1) else integer("A padded size", size, 0) for size in sizes)


def refuse_misspelt_keys(values: Any, batch: Any, path: Path) -> None:
    """A key too many is harmless, unless another is left out."""
    if not isinstance(values, Mapping | tuple | list) or (branch := branch_of(batch)) is None:
        return
    if isinstance(values, Mapping) and branch.keys - values.keys() and (unknown := values.keys() - branch.keys):
        raise InvalidArgumentError(
            f"padding_values has {sorted(unknown, key=str)}, but {describe_path(path)} is {outline(batch)}"
        )
    for key, child in zip(branch.keys, branch.children(batch), strict=True):
        refuse_misspelt_keys(_option_at(values, (key,), "padding_values", may_lack_keys=True), child, (*path, key))


def plain_option(option: Any) -> Any:
    """The same text for equal options, however they were written and under any NumPy version."""
    if isinstance(option, Mapping):
        return {key: plain_option(option[key]) for key in sorted(option, key=str)}
    if isinstance(option, tuple | list):
        return [plain_option(item) for item in option]
    return option.tolist() if isinstance(option, np.ndarray | np.generic) else option


def _option_at(option: Any, path: Path, name: str, *, may_lack_keys: bool = False) -> Any:
    for key in path:
        if not isinstance(option, Mapping | tuple | list):
            break
        try:
            option = getattr(option, key) if isinstance(option, tuple) and isinstance(key, str) else option[key]
        except (LookupError, TypeError, AttributeError):
            if may_lack_keys and isinstance(option, Mapping):
                return None
            raise InvalidArgumentError(
                f"{name} has no entry for {describe_path(path)}. Give it the element's structure."
            ) from None
    return option


def _pad(values: list[Any], shape: Shape | None, fill: Any, path: Path) -> Array:
    kinds = types_of(values)
    if kinds <= {int, float} and not shape:
        return stack(values, path)
    if kinds == {list} and (items := list(chain.from_iterable(values))) and types_of(items) <= {int, float}:
        return _pad_rows(Ragged._from_lengths(stack(items, path), list(map(len, values))), shape, fill, path)
    arrays = values if kinds == {np.ndarray} else [as_array(value, path) for value in values]
    dtype = common_dtype(values, arrays, fill)
    if dtype.kind in "SUT":
        dtype = np.dtype(object)
    ranks = {array.ndim for array in arrays}
    if ranks == {1}:
        flat = np.concatenate(arrays, dtype=dtype, casting="unsafe")
        return _pad_rows(Ragged._from_lengths(flat, list(map(len, arrays))), shape, fill, path)
    counted = typed_arrays(values, arrays)
    for array in counted:
        if array.ndim != counted[0].ndim:
            raise InvalidArgumentError(
                f"Cannot pad {describe_path(path)}: shapes {counted[0].shape} and {array.shape} differ in rank"
            )
    longest = tuple(map(max, zip(*[array.shape for array in counted], strict=True)))
    padded = np.empty((len(arrays), *_target(longest, shape, path)), dtype)
    if longest:
        padded.fill(_fill_for(fill, dtype, counted, path))
    for number, array in enumerate(arrays):
        if array.size:
            corner: Any = (number, *map(slice, array.shape), ...)
            padded[corner] = array
    return padded


def _pad_rows(rows: Ragged, shape: Shape | None, fill: Any, path: Path) -> Array:
    length = None if shape is None else _target((int(rows.row_lengths().max()),), shape, path)[0]
    return rows._padded(length, _fill_for(fill, rows.dtype, [rows.values], path))


def _target(longest: tuple[int, ...], shape: Shape | None, path: Path) -> tuple[int, ...]:
    if shape is None:
        return longest
    if len(shape) != len(longest):
        raise InvalidArgumentError(
            f"padded_shapes gives {describe_path(path)} the shape {shape}, but its rank is {len(longest)}. "
            "Give one size, or None, for each axis."
        )
    target = tuple(found if size is None else size for found, size in zip(longest, shape, strict=True))
    if any(found > size for found, size in zip(longest, target, strict=True)):
        raise InvalidArgumentError(
            f"Cannot pad {describe_path(path)} of shape {longest} to the smaller shape {shape}. "
            "Raise padded_shapes, use None, or shorten the elements with map."
        )
    return target


def _fill_for(fill: Any, dtype: np.dtype[Any], arrays: list[Array], path: Path) -> Any:
    if dtype.kind == "O":
        sample = next((array.flat[0] for array in arrays if array.size), b"")
        return fill if fill is not None else sample[:0] if isinstance(sample, str | bytes) else 0
    return 0 if fill is None else checked_fill(fill, dtype, describe_path(path))
