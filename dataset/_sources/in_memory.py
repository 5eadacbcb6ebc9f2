"""`from_tensors` and `from_tensor_slices`."""

from __future__ import annotations

import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

from feedline.formats.columns.blocks import ArrayBlock, Block, KeptBlock, StructBlock
from feedline.formats.columns.dataframes import frame_columns
from feedline.formats.columns.stacking import UnevenListError, as_array, lacks_numpy_dtype
from feedline.formats.columns.stored_arrays import StoredArray, StoredBlock, stored_array
from feedline.formats.columns.trees import describe_path, is_tensor, leaves, map_leaves
from feedline.formats.columns.unbatching import rows_of
from feedline.formats.errors import InvalidArgumentError
from feedline.formats.pickling import array_checksum, content_checksum, dumps
from feedline.iterators.plans.nodes import Node, node
from feedline.iterators.plans.specs import spec_of, without_first_axis
from feedline.iterators.runtime.aliasing import Loan, secured_attribute
from feedline.iterators.runtime.borrowers import borrowing
from feedline.iterators.stages.in_memory import InMemory


@node
class Tensors(InMemory):
    data: Any

    name = "from_tensors"

    def settings(self) -> dict[str, Any]:
        shapes = sorted((describe_path(path), getattr(leaf, "shape", ())) for path, leaf in leaves(self.data))
        return {"shapes": " ".join(f"{path.removeprefix('element')}{tuple(shape)}" for path, shape in shapes)}

    def content_key(self) -> str:
        checksum = 0
        for _, leaf in leaves(self.data):
            if isinstance(leaf, np.ndarray | StoredArray) and leaf.dtype.kind in "biufc" and leaf.shape:
                checksum = array_checksum(leaf, checksum)
            else:
                checksum = zlib.crc32(_unshared_pickle(leaf[:] if isinstance(leaf, StoredArray) else leaf), checksum)
        return str(checksum)

    def newer_content_key(self) -> str:
        # The checksum goes by the order of the keys, and the settings by their names.
        paths = [describe_path(path) for path, _ in leaves(self.data)]
        return "" if paths == sorted(paths) else repr(paths)

    def spec(self) -> Any:
        return spec_of(self.data, sizes_hold=True)

    def secure(self, lent: Loan) -> None:
        self.data = secured_attribute(self, "data", lent)
        self.block = self.block_of(self.data)

    @staticmethod
    def block_of(data: Any) -> Block:
        return KeptBlock([data])

    def __reduce__(self) -> tuple[Callable[[Any], Node], tuple[Any]]:
        return (make_tensors, (self.data,))


@node
class Slices(Tensors):
    name = "from_tensor_slices"

    def spec(self) -> Any:
        return map_leaves(_row_spec, self.data)

    @staticmethod
    def block_of(data: Any) -> Block:
        return ArrayBlock(data) if _is_numeric_array(data) else rows_of(data, "from_tensor_slices")

    def whole(self) -> Block | None:
        return None if _is_stored(self.block) else self.block

    def __reduce__(self) -> tuple[Callable[[Any], Node], tuple[Any]]:
        return (make_slices, (self.data,))


def _is_numeric_array(data: Any) -> bool:
    return type(data) is np.ndarray and data.ndim > 0 and data.dtype.kind in "biufc"


def _is_stored(block: Block) -> bool:
    return any(map(_is_stored, block.children)) if isinstance(block, StructBlock) else isinstance(block, StoredBlock)


def _row_spec(column: Any) -> Any:
    """The items of an object array may be anything, so the first one speaks for them."""
    column = column[:1] if isinstance(column, StoredArray) else column
    if isinstance(column, np.ndarray) and column.dtype.kind == "O" and column.ndim == 1 and len(column):
        return spec_of(column[0], sizes_hold=False)
    return without_first_axis(spec_of(column, sizes_hold=True))


def _unshared_pickle(value: Any) -> bytes:
    if is_tensor(value) or stored_array(value) is not None:
        # Its pickle holds an address or a path.
        return str(content_checksum(value)).encode()
    strings = isinstance(value, np.ndarray) and {str, bytes}.issuperset(map(type, value.flat))
    return repr(value.tolist()).encode("utf-8", "surrogatepass") if strings else dumps(value, views_by_path=False)


def make_tensors(tensors: Any) -> Node:
    data = map_leaves(lambda leaf: _array_of(leaf) if isinstance(leaf, list) else leaf, tensors)
    return borrowing(Tensors(Tensors.block_of(data), data))


def make_slices(tensors: Any) -> Node:
    data = tensors if _is_numeric_array(tensors) else map_leaves(_sliceable, tensors)
    return borrowing(Slices(Slices.block_of(data), data))


def _sliceable(leaf: Any) -> Any:
    if isinstance(leaf, list | range):
        return _array_of(list(leaf))
    if not isinstance(leaf, np.ndarray) and (columns := frame_columns(leaf)) is not None:
        return columns
    if (stored := stored_array(leaf)) is not None:
        return stored
    stays = isinstance(leaf, np.memmap) or not hasattr(leaf, "__array__") or lacks_numpy_dtype(leaf)
    return leaf if stays else as_array(leaf)


def _array_of(items: list[Any]) -> Any:
    try:
        return as_array(items)
    except UnevenListError:
        raise InvalidArgumentError(
            "A list becomes one array, but this one's items differ in shape. For separate arrays use a tuple, as in "
            "(images, labels). For rows of varying length use Dataset.from_sequence or fl.Ragged."
        ) from None
