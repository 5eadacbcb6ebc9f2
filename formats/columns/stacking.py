"""Python values to one array with a new first axis: the rules of a batch's dtype."""

from __future__ import annotations

import sys
from collections.abc import Callable
from operator import countOf
from typing import Any

import numpy as np

from feedline.formats import kernels
from feedline.formats.arguments import has_masked_values, lost_mask
from feedline.formats.columns.blocks import Array, object_array
from feedline.formats.columns.ragged import Ragged
from feedline.formats.columns.trees import Path, branch_of, describe_path, is_tensor, outline
from feedline.formats.errors import InvalidArgumentError

_STRINGS = frozenset({str, bytes})
_NUMBERS = (int, float, complex, np.number, np.bool_)
_SCALARS = (*_NUMBERS, str, bytes, np.datetime64, type(None))
_ARRAY_LIKE = frozenset({np.ndarray, list})
FILL_FIRST = " Some of its values are missing (None). Replace them first, with fill_missing()."


class UnevenListError(InvalidArgumentError):
    """A list, which counts as one array, has items of different shapes."""


def stack(values: list[Any], path: Path = ()) -> Array:
    """A new, C-contiguous array of `values`, which are leaves of one shape."""
    kinds = types_of(values)
    if kinds <= _STRINGS:
        return object_array(values)
    if type(None) in kinds and all(issubclass(kind, _SCALARS) for kind in kinds):
        return object_array(values)
    if all(issubclass(kind, _NUMBERS) for kind in kinds):
        only = next(iter(kinds))
        if len(kinds) == 1 and issubclass(only, np.generic) and only is not np.timedelta64:
            # Joining their buffers is three times as quick as NumPy's own conversion.
            return np.frombuffer(b"".join(values), only).copy()
        array = np.array(values)
        # NumPy would round 64-bit hashes to floats.
        return _large_integers(values) if kinds == {int} and array.dtype.kind == "f" else array
    if kinds <= _ARRAY_LIKE and not _has_mirrored_images(values) and _starts_numeric(values[0]):
        try:
            array = np.array(values, order="C")
        except ValueError:
            pass
        else:
            if array.dtype.kind in "biufc" and array.size and not (list in kinds and _may_be_rounded(array)):
                return array
    arrays = [as_array(value, path) for value in values]
    for number, array in enumerate(arrays):
        if array.shape != arrays[0].shape:
            raise unequal_shapes(path, arrays[0].shape, array.shape, number)
    stacked = np.empty((len(arrays), *arrays[0].shape), common_dtype(values, arrays))
    for number, array in enumerate(arrays):
        if _is_mirrored(array) and array.dtype == stacked.dtype:
            kernels.mirror_image(array[:, ::-1], stacked[number])
        else:
            stacked[number, ...] = array
    return stacked


def types_of(values: list[Any]) -> set[type]:
    """Most lists have one type, and counting it is quicker than hashing each."""
    if values and countOf(map(type, values), type(values[0])) == len(values):
        return {type(values[0])}
    return set(map(type, values))


def as_array(value: Any, path: Path = ()) -> Array:
    """One leaf as an array, not copied if it is one. Strings and other objects become object arrays."""
    if type(value) is np.ndarray and value.dtype.kind not in "SUT":
        return value
    if isinstance(value, list):
        return _list_as_array(value, path)
    if isinstance(value, str | bytes):
        return _boxed(value.item() if isinstance(value, np.generic) else value)
    if isinstance(value, Ragged):
        raise InvalidArgumentError(
            f"{describe_path(path)} is a Ragged. Use ragged_batch, or map it with to_dense first."
        )
    if lacks_numpy_dtype(value):
        raise InvalidArgumentError(
            f"{describe_path(path)} is a tensor of {value.dtype}, which NumPy lacks. batch and padded_batch take "
            "such tensors if all have that dtype. For anything else, convert them with float()."
        )
    if isinstance(value, _NUMBERS) or (hasattr(value, "__array__") and not isinstance(value, type)):
        if has_masked_values(value):
            raise lost_mask(describe_path(path))
        array = np.asarray(value)
        return array.astype(object) if array.dtype.kind in "SUT" else array
    return _boxed(value)


def lacks_numpy_dtype(value: Any) -> bool:
    """Whether it is a tensor of bfloat16 or of an 8-bit float."""
    return is_tensor(value) and str(value.dtype).startswith(("torch.bfloat16", "torch.float8"))


def as_torch_batch(values: list[Any], batch: Callable[[list[Any]], Array]) -> Any:
    """`batch(values)`, or a tensor of their own dtype if NumPy lacks that. float32 holds each such value exactly."""
    if not lacks_numpy_dtype(values[0]) or any(
        getattr(value, "dtype", None) is not values[0].dtype for value in values
    ):
        return batch(values)
    return sys.modules["torch"].from_numpy(batch([value.float() for value in values])).to(values[0].dtype)


def typed_arrays(values: list[Any], arrays: list[Array]) -> list[Array]:
    """Those of the arrays made from `values` that count. An empty list has neither a dtype nor a rank."""
    return [array for value, array in zip(values, arrays, strict=True) if array.size or type(value) is not list]


def common_dtype(values: list[Any], arrays: list[Array], fill: Any = None) -> np.dtype[Any]:
    """NumPy's promotion over the arrays made from `values`, except that lists of integers are never rounded.

    Where all are empty lists, it is that of the padding value `fill`.
    """
    arrays = typed_arrays(values, arrays)
    if not (dtypes := {array.dtype for array in arrays}):
        return np.dtype(np.float64) if fill is None else as_array(fill).dtype
    try:
        common = np.result_type(*dtypes)
    except TypeError:
        return np.dtype(object)
    if common.kind == "f" and all(dtype.kind in "iu" for dtype in dtypes) and types_of(values) == {list}:
        return _large_integers([int(array.min()) for array in arrays]).dtype
    return common


def unequal_shapes(path: Path, first: tuple[int, ...], other: tuple[int, ...], number: int) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"Cannot batch {describe_path(path)}: it has shape {first} in the batch's first element and shape {other} in "
        f"element {number}. Use padded_batch or ragged_batch where sizes vary."
    )


def unequal_structures(path: Path, first: Any, other: Any, number: int) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"Cannot batch {describe_path(path)}: it is {outline(first)} in the batch's first element and {outline(other)} "
        f"in element {number}. Give every element the same structure."
        + (FILL_FIRST if first is None or other is None else "")
    )


def check_leaves(values: list[Any], path: Path) -> None:
    """Raises if some of `values`, whose first is a leaf, are tuples or dicts."""
    if len(types_of(values)) > 1:
        for number, value in enumerate(values):
            if branch_of(value) is not None:
                raise unequal_structures(path, values[0], value, number)


def _list_as_array(items: list[Any], path: Path) -> Array:
    if not items:
        return np.empty(0)
    try:
        return stack([list(item) if isinstance(item, tuple) else item for item in items], path)
    except InvalidArgumentError:
        shapes = list(dict.fromkeys(as_array(list(x) if isinstance(x, tuple) else x, path).shape for x in items))
        raise UnevenListError(
            f"{describe_path(path)} is a list with items of shapes {shapes[0]} and {shapes[-1]}, and a list counts "
            "as one array. For separate values, use a tuple: (image, label), not [image, label]. "
            "For lists of lists that vary in length, use ragged_batch."
        ) from None


def _is_mirrored(value: Any) -> bool:
    """NumPy copies a flipped image one pixel at a time, many times slower than the kernel."""
    if type(value) is not np.ndarray or value.ndim != 3 or value.strides[1] >= 0:
        return False
    return bool(value.dtype.kind in "biuf" and value[:1, ::-1].flags.c_contiguous)


def _has_mirrored_images(values: list[Any]) -> bool:
    return getattr(values[0], "size", 0) > 4096 and any(map(_is_mirrored, values))


def _large_integers(values: list[int]) -> Array:
    return np.array(values, np.uint64) if min(values) >= 0 else object_array(values)


def _may_be_rounded(array: Array) -> bool:
    return bool(array.dtype == np.float64 and array.max() >= 2.0**63)


def _starts_numeric(value: Any) -> bool:
    while type(value) is list and value:
        value = value[0]
    if isinstance(value, np.ndarray):
        # Masks are looked at on the slower way.
        return value.dtype.kind in "biufc" and not hasattr(value, "mask")
    return isinstance(value, _NUMBERS)


def _boxed(value: Any) -> Array:
    box = np.empty((), object)
    box[()] = value
    return box
