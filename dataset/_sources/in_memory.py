"""`from_tensors` and `from_tensor_slices`."""

from __future__ import annotations

import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

from feedline.formats.columns.blocks import ArrayBlock, KeptBlock
from feedline.formats.columns.dataframes import frame_columns
from feedline.formats.columns.stacking import UnevenListError, as_array
from feedline.formats.columns.trees import describe_path, leaves, map_leaves
from feedline.formats.columns.unbatching import rows_of
from feedline.formats.errors import InvalidArgumentError
from feedline.formats.pickling import dumps
from feedline.iterators.plans.nodes import Node, node
from feedline.iterators.plans.specs import spec_of, without_first_axis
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
            plain = isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc" and leaf.ndim
            for part in np.array_split(leaf, leaf.nbytes // (1 << 24) + 1) if plain else [leaf]:
                content = part.dtype.str.encode() + part.tobytes() if plain else _unshared_pickle(part)
                checksum = zlib.crc32(content, checksum)
        return str(checksum)

    def spec(self) -> Any:
        return spec_of(self.data, sizes_hold=True)

    def __reduce__(self) -> tuple[Callable[[Any], Node], tuple[Any]]:
        return (make_tensors, (self.data,))


@node
class Slices(Tensors):
    name = "from_tensor_slices"

    def spec(self) -> Any:
        return map_leaves(_row_spec, self.data)

    def __reduce__(self) -> tuple[Callable[[Any], Node], tuple[Any]]:
        return (make_slices, (self.data,))


def _row_spec(column: Any) -> Any:
    """The items of an object array may be anything, so the first one speaks for them."""
    if isinstance(column, np.ndarray) and column.dtype.kind == "O" and column.ndim == 1 and len(column):
        return spec_of(column[0], sizes_hold=False)
    return without_first_axis(spec_of(column, sizes_hold=True))


def _unshared_pickle(value: Any) -> bytes:
    strings = isinstance(value, np.ndarray) and {str, bytes}.issuperset(map(type, value.flat))
    return repr(value.tolist()).encode("utf-8", "surrogatepass") if strings else dumps(value)


def make_tensors(tensors: Any) -> Node:
    data = map_leaves(lambda leaf: _array_of(leaf) if isinstance(leaf, list) else leaf, tensors)
    return Tensors(KeptBlock([data]), data)


def make_slices(tensors: Any) -> Node:
    if type(tensors) is np.ndarray and tensors.ndim and tensors.dtype.kind in "biufc":
        return Slices(ArrayBlock(tensors), tensors)
    data = map_leaves(_sliceable, tensors)
    return Slices(rows_of(data, "from_tensor_slices"), data)


def _sliceable(leaf: Any) -> Any:
    if isinstance(leaf, list | range):
        return _array_of(list(leaf))
    if not isinstance(leaf, np.ndarray) and (columns := frame_columns(leaf)) is not None:
        return columns
    return leaf if isinstance(leaf, np.memmap) or not hasattr(leaf, "__array__") else as_array(leaf)


def _array_of(items: list[Any]) -> Any:
    try:
        return as_array(items)
    except UnevenListError:
        raise InvalidArgumentError(
            "A list becomes one array, but this one's items differ in shape. For separate arrays use a tuple, as in "
            "(images, labels). For rows of varying length use Dataset.from_sequence or fl.Ragged."
        ) from None
