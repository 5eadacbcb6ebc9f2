"""Descriptions of elements: a tree with a `TensorSpec` for each leaf."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline.formats.arguments import integer
from feedline.formats.columns.ragged import Ragged
from feedline.formats.columns.stacking import lacks_numpy_dtype, stack
from feedline.formats.columns.trees import Path, branch_of, describe_path, map_leaves, outline
from feedline.formats.errors import InvalidArgumentError


class TensorShape(tuple[int | None, ...]):
    """An array's shape, in which some sizes may be unknown. It is a tuple.

    Args:
        dims: The sizes, with `None` for one that varies.

    >>> fl.TensorShape([None, 3]).is_compatible_with((32, 3))
    True
    """

    __slots__ = ()

    def __new__(cls, dims: Iterable[int | None] | int = ()) -> TensorShape:
        sizes = dims if isinstance(dims, Iterable) else [dims]
        return super().__new__(cls, [None if size in (None, -1) else integer("a size", size, 0) for size in sizes])

    @property
    def rank(self) -> int:
        """The number of dimensions."""
        return len(self)

    def as_list(self) -> list[int | None]:
        """TensorFlow's form of `list(shape)`.

        Returns:
            The sizes, with `None` for those that are unknown.
        """
        return list(self)

    def is_compatible_with(self, other: Iterable[int | None]) -> bool:
        """Compares with another shape, letting `None` match any size.

        Args:
            other: The other shape.

        Returns:
            Whether some array has both shapes.
        """
        sizes = tuple(other)
        return len(sizes) == len(self) and all(
            a is None or b is None or a == b for a, b in zip(self, sizes, strict=True)
        )


@dataclass(frozen=True, init=False, repr=False)
class TensorSpec:
    """The shape and dtype of one value in an element.

    Args:
        shape: The sizes, with `None` for one that varies. A shape of `None` allows any number of axes.
        dtype: A NumPy dtype, or `str`, `bytes` or `object`.

    >>> fl.TensorSpec((None, 28), np.uint8)
    TensorSpec(shape=(None, 28), dtype=uint8)
    """

    shape: TensorShape | None
    dtype: Any

    def __init__(self, shape: Iterable[int | None] | None, dtype: Any) -> None:
        object.__setattr__(self, "shape", None if shape is None else TensorShape(shape))
        object.__setattr__(self, "dtype", leaf_dtype(dtype))

    def __repr__(self) -> str:
        return f"TensorSpec(shape={self.shape}, dtype={getattr(self.dtype, '__name__', self.dtype)})"

    def is_compatible_with(self, other: TensorSpec) -> bool:
        """Compares with another spec, letting `None` match any size.

        Args:
            other: The other spec.

        Returns:
            Whether some value fits both.
        """
        if self.dtype is not object and other.dtype is not object and str(self.dtype) != str(other.dtype):
            return False
        return self.shape is None or other.shape is None or self.shape.is_compatible_with(other.shape)


def leaf_dtype(dtype: Any) -> Any:
    try:
        if dtype is None:
            raise TypeError
        numpy_dtype = np.dtype(dtype)
    except TypeError:
        raise InvalidArgumentError(f"dtype must be a NumPy dtype, str or bytes, not {dtype!r}") from None
    return {"U": str, "T": str, "S": bytes, "O": object}.get(numpy_dtype.kind, numpy_dtype)


def spec_of(element: Any, *, sizes_hold: bool) -> Any:
    """The spec of one element. Unless `sizes_hold` for all elements, only the ranks are kept."""
    return map_leaves(lambda leaf: _leaf_spec(leaf, sizes_hold), element)


def _leaf_spec(leaf: Any, sizes_hold: bool) -> TensorSpec:
    if lacks_numpy_dtype(leaf):
        return TensorSpec(leaf.shape if sizes_hold else [None] * leaf.ndim, object)
    if isinstance(leaf, np.ndarray | Ragged):
        values = leaf
    else:
        try:
            values = stack([leaf])[0, ...]
        except InvalidArgumentError:
            return TensorSpec((), object)
    shape = values.shape if sizes_hold else [None] * len(values.shape)
    while isinstance(values, Ragged):
        values = values.values
    dtype = values.dtype
    if dtype.kind == "O" and values.size:
        dtype = next((kind for kind in (str, bytes) if isinstance(values.flat[0], kind)), object)
    return TensorSpec(shape, dtype)


def with_first_axis(spec: Any, size: int | None) -> Any:
    return map_leaves(lambda leaf: TensorSpec(None if leaf.shape is None else (size, *leaf.shape), leaf.dtype), spec)


def without_first_axis(spec: Any) -> Any:
    return map_leaves(lambda leaf: TensorSpec(leaf.shape[1:] if leaf.shape else None, leaf.dtype), spec)


def common_spec(first: Any, second: Any) -> Any:
    """The narrowest spec that covers both."""
    branch = branch_of(first)
    if branch is not None and branch.matches(branch_of(second)):
        return branch.build(map(common_spec, branch.children(first), branch.children(second)))
    if branch is not None or branch_of(second) is not None:
        raise InvalidArgumentError(f"The datasets' elements differ in structure: {first} and {second}")
    shape = None
    if first.shape is not None and second.shape is not None and len(first.shape) == len(second.shape):
        shape = [a if a == b else None for a, b in zip(first.shape, second.shape, strict=True)]
    if str(first.dtype) == str(second.dtype):
        return TensorSpec(shape, first.dtype)
    numeric = all(isinstance(spec.dtype, np.dtype) and spec.dtype.kind in "biufc" for spec in (first, second))
    return TensorSpec(shape, np.result_type(first.dtype, second.dtype) if numeric else object)


def spec_difference(expected: Any, found: Any, path: Path = ()) -> str | None:
    """The first way in which two specs cannot describe the same element."""
    branch = branch_of(expected)
    if branch is None and branch_of(found) is None:
        return None if expected.is_compatible_with(found) else f"{describe_path(path)} is {found}, not {expected}"
    if branch is None or not branch.matches(branch_of(found)):
        return f"{describe_path(path)} is {outline(found)}, not {outline(expected)}"
    pairs = zip(branch.keys, branch.children(expected), branch.children(found), strict=True)
    return next(filter(None, (spec_difference(a, b, (*path, key)) for key, a, b in pairs)), None)


def spec_from(types: Any, shapes: Any = None) -> Any:
    """A spec from a tree of specs, or from a tree of dtypes and a matching tree of shapes."""
    types = tuple(types) if isinstance(types, list) else types
    branch = branch_of(types)
    if branch is None:
        return types if isinstance(types, TensorSpec) else TensorSpec(shapes, types)
    shapes = tuple(shapes) if isinstance(shapes, list) else shapes
    if shapes is None:
        return branch.build(map(spec_from, branch.children(types)))
    if len(shapes) != len(branch.keys) or (isinstance(types, dict) and not branch.matches(branch_of(shapes))):
        raise InvalidArgumentError(f"output_shapes is {outline(shapes)}, but output_types is {outline(types)}")
    return branch.build(map(spec_from, branch.children(types), branch.children(shapes)))


class Described:
    """Gives `output_shapes` and `output_types` to a class that has an `element_spec`."""

    __slots__ = ()

    @property
    def element_spec(self) -> Any:
        raise NotImplementedError

    @property
    def output_shapes(self) -> Any:
        """TensorFlow 1's name for the shapes in `element_spec`.

        >>> fl.Dataset.range(4).batch(2).output_shapes.as_list()
        [None]
        """
        return map_leaves(lambda leaf: leaf.shape, self.element_spec)

    @property
    def output_types(self) -> Any:
        """TensorFlow 1's name for the dtypes in `element_spec`.

        >>> fl.Dataset.range(4).output_types
        dtype('int64')
        """
        return map_leaves(lambda leaf: leaf.dtype, self.element_spec)
