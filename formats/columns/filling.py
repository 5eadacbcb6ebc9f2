"""Replacing None by a value of its column's type.

A typed block knows that type. Among Python values a None does not, so the caller gives an *example*: any value that
the place may hold. An example array has no rows, unless every value there has its shape.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from enum import Enum
from typing import Any

import numpy as np

from feedline.formats.arguments import checked_fill
from feedline.formats.columns.blocks import (
    ArrayBlock,
    Block,
    ListBlock,
    RaggedBlock,
    StringBlock,
    StructBlock,
    concatenate,
    object_array,
)
from feedline.formats.columns.nullable import NullableBlock
from feedline.formats.columns.ragged import Ragged
from feedline.formats.columns.stacking import stack, types_of
from feedline.formats.columns.trees import Branch, Path, as_type_of, branch_of, copy_values, describe_path
from feedline.formats.errors import InvalidArgumentError

# The step of a path that enters a list.
ITEM = ...
_SCALARS = (int, float, str, bytes, np.generic)
_NUMBERS = (int, float, np.number, np.bool_)


class Unnamed(Enum):
    """Stands where the user's values say nothing. There, None says that gaps are to stay."""

    DEFAULT = 0


DEFAULT = Unnamed.DEFAULT


class BadValuesError(InvalidArgumentError):
    """The values to fill with are at fault, and no row is."""


class Filler:
    """`example(path, needed)` is None where nothing is known. It may try harder for one that is `needed`."""

    def __init__(self, example: Callable[[Path, bool], Any]) -> None:
        self._example = example
        # The values that went in as they were given, for want of an example.
        self.unconverted: dict[Path, Any] = {}

    def block(self, block: Block, given: Any, path: Path = ()) -> Block:
        """`given` is what the user's values hold for `path`."""
        block = block.resolve()
        if given is None:
            return block
        if isinstance(block, NullableBlock):
            # The fields of a missing struct are missing too.
            is_struct = isinstance(block.values, StructBlock)
            return self.block(block.values, given, path) if is_struct else self._typed(block, given, path)
        if isinstance(block, StructBlock) and not _other_keys(given, block.branch):
            pairs = zip(block.children, _parts(given, block.branch, path), strict=True)
            return StructBlock(block.branch, [self.block(child, *part) for child, part in pairs])
        if _has_no_gaps(block) and not isinstance(given, Mapping):
            return block
        items = block.elements()
        kinds = types_of(items)
        if type(None) in kinds and all(issubclass(kind, _SCALARS) for kind in kinds - {type(None)}):
            fill = self._value(None, given, path)
            if isinstance(fill, _SCALARS):
                return ListBlock([fill if item is None else item for item in items])
        return ListBlock([self._value(item, given, path) for item in items])

    def _typed(self, block: NullableBlock, given: Any, path: Path) -> Block:
        values, missing = block.values, block.missing
        if isinstance(values, RaggedBlock) and isinstance(items := values.ragged.values, np.ndarray):
            row = self._replacement(items[:0], given, path)
            both = concatenate([values, RaggedBlock(Ragged._from_lengths(row, [len(row)]))])
            return both.take(np.where(missing, len(values), np.arange(len(values))))
        if not isinstance(values, ArrayBlock | StringBlock):
            return self.block(ListBlock(block.elements()), given, path)
        array = values.columns()[0].copy()
        example = array[missing.argmin()]
        fill = self._value(None, given, path) if example is None else self._replacement(example, given, path)
        array[np.flatnonzero(missing)] = object_array([fill]) if isinstance(values, StringBlock) else fill
        return StringBlock(array) if isinstance(values, StringBlock) else ArrayBlock(array)

    def _value(self, value: Any, given: Any, path: Path) -> Any:
        if given is None:
            return value
        if value is None:
            if (example := self._example(path, given is DEFAULT)) is None:
                self.unconverted[path] = given
            return self._replacement(example, given, path)
        if (branch := branch_of(value)) is not None:
            return self._tree(value, branch, given, path)
        if isinstance(value, list) or (isinstance(value, np.ndarray) and value.dtype.kind == "O" and value.ndim):
            items = list(value)
            if all(issubclass(kind, _SCALARS) for kind in types_of(items)) and _is_whole(value):
                return value
            for_items = DEFAULT if _is_list(given) else given
            filled = [self._value(item, for_items, (*path, ITEM)) for item in items]
            return filled if isinstance(value, list) else stack(filled, path)
        if isinstance(given, Mapping):
            raise BadValuesError(f"fill_missing has a dict for {_name(path)}, which has no fields. Give one value.")
        return value

    def _tree(self, tree: Any, branch: Branch, given: Any, path: Path) -> Any:
        """A key that is named and absent is a gap too, as an optional field of JSON is."""
        absent = _other_keys(given, branch)
        for key in absent:
            if not isinstance(tree, Mapping) or self._example((*path, key), True) is None:
                raise BadValuesError(
                    f"fill_missing has a value for {key!r}, but the keys of {_name(path)} are {list(branch.keys)}"
                )
        children, branch = [*branch.children(tree), *[None] * len(absent)], Branch(branch.kind, (*branch.keys, *absent))
        pairs = zip(children, _parts(given, branch, path), strict=True)
        filled = branch.build([self._value(child, *part) for child, part in pairs])
        return filled if type(tree) is branch.kind else as_type_of(tree, filled)

    def _replacement(self, example: Any, given: Any, path: Path) -> Any:
        if (branch := branch_of(example)) is not None:
            return self._tree(branch.build([None] * len(branch.keys)), branch, given, path)
        if isinstance(example, list):
            return copy_values(list(given)) if _is_list(given) else []
        if not isinstance(example, np.ndarray):
            return _default(example, path) if given is DEFAULT else _converted(given, example, path)
        if not len(example) and not (_is_list(given) and len(given)):
            return example.copy()
        if _is_list(given) and len(example) not in (0, len(given)):
            raise BadValuesError(f"fill_missing has {len(given)} items for {_name(path)}, which has {len(example)}")
        inside = (*path, ITEM)
        item = (
            self._example(inside, False)
            if example.dtype.kind == "O"
            else np.zeros(example.shape[1:], example.dtype)[()]
        )
        return stack(
            [self._replacement(item, one, inside) for one in (given if _is_list(given) else [given] * len(example))]
        )


def note_examples(value: Any, examples: dict[Path, Any], path: Path = ()) -> None:
    """Adds the first value at each path within `value`. Among Python's numbers, a float goes before an integer."""
    known = examples.get(path)
    if value is None:
        return
    if known is None or (type(known) is int and type(value) is float):
        examples[path] = value[:0].copy() if isinstance(value, np.ndarray) and value.ndim else value
    if (branch := branch_of(value)) is not None:
        for key, child in zip(branch.keys, branch.children(value), strict=True):
            note_examples(child, examples, (*path, key))
    elif isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim):
        if isinstance(value, np.ndarray) and getattr(known, "dtype", None) == np.dtype(object):
            # The first array may have had that dtype only for a gap.
            examples[path] = value[:0].copy()
        for item in value[:64]:
            note_examples(item, examples, (*path, ITEM))


def batches_alike(given: Any, example: Any, path: Path) -> bool:
    """Whether a number has the dtype and rank that it would get from `example`."""
    if not isinstance(given, _NUMBERS) or not isinstance(example, (*_NUMBERS, np.ndarray)):
        return True
    return np.ndim(example) == 0 and np.asarray(given).dtype == np.asarray(_converted(given, example, path)).dtype


def _has_no_gaps(block: Block) -> bool:
    if isinstance(block, ArrayBlock):
        return block.array.dtype.kind != "O"
    if isinstance(block, RaggedBlock):
        items = block.ragged.values
        return block.ragged.dtype.kind != "O" or (
            isinstance(items, np.ndarray) and types_of(items.tolist()) <= {str, bytes}
        )
    if isinstance(block, ListBlock):
        return all(issubclass(kind, _SCALARS) for kind in types_of(block.items))
    return isinstance(block, StringBlock)


def _is_whole(items: Any) -> bool:
    """An array of numbers has the dtype `object` only as part of one that has a gap."""
    return isinstance(items, list) or not len(items) or not isinstance(items[0], np.generic)


def _is_list(given: Any) -> bool:
    return isinstance(given, list | tuple) or (isinstance(given, np.ndarray) and given.ndim > 0)


def _other_keys(given: Any, branch: Branch) -> list[Any]:
    if not isinstance(given, Mapping) or given.keys() <= (keys := set(branch.keys)):
        return []
    return [key for key in given if key not in keys]


def _parts(given: Any, branch: Branch, path: Path) -> list[tuple[Any, Path]]:
    """What is given for each key, and its path. One value holds for everything beneath it."""
    if isinstance(given, tuple) and issubclass(branch.kind, tuple):
        if len(given) != len(branch.keys):
            raise BadValuesError(
                f"fill_missing has {len(given)} values for {_name(path)}, which has {len(branch.keys)}"
            )
        given = dict(zip(branch.keys, given, strict=True))
    return [(given.get(key, DEFAULT) if isinstance(given, Mapping) else given, (*path, key)) for key in branch.keys]


def _default(example: Any, path: Path) -> Any:
    if isinstance(example, str | bytes):
        return example[:0]
    if isinstance(example, np.datetime64 | np.timedelta64):
        return np.array("NaT", example.dtype)[()]
    if isinstance(example, float | np.inexact):
        return type(example)(np.nan)
    is_bool, is_integer = isinstance(example, bool | np.bool_), isinstance(example, int | np.integer)
    values = "False" if is_bool else "0" if is_integer else "value"
    for key in reversed(path):
        values = values if key is ITEM else f"{{{key!r}: {values}}}"
    kind = "bools" if is_bool else "integers" if is_integer else f"values of {type(example).__name__}"
    reason = "no value at hand shows its type" if example is None else f"{kind} have nothing that stands for one"
    raise InvalidArgumentError(
        f"{_name(path)} has a missing value, and {reason}. Say what to put there, as in fill_missing({values}), or "
        "give None for it to keep its gaps."
    )


def _converted(given: Any, example: Any, path: Path) -> Any:
    """`given`, with the type of `example`."""
    try:
        if isinstance(example, str | bytes):
            if isinstance(given, str if isinstance(example, str) else bytes):
                return given
        elif isinstance(example, np.datetime64 | np.timedelta64):
            if (time := np.array(given, example.dtype)[()]) == type(example)(given) or np.isnat(time):
                return time
        elif not isinstance(example, _NUMBERS):
            return copy_values(given)
        elif isinstance(given, _NUMBERS):
            # A JSON number is an integer or a float by how it was written, and so may take either.
            dtype = np.asarray(given if type(example) is int and float(given) % 1 else example).dtype
            number = np.array(checked_fill(given, dtype, ""), dtype)[()]
            return number if isinstance(example, np.generic) else number.item()
    except (ValueError, TypeError, OverflowError):
        pass
    kind = example.dtype if isinstance(example, np.generic) else type(example).__name__
    raise BadValuesError(
        f"fill_missing cannot put {given!r:.80} in {_name(path)}, which holds {kind}. Give such a value, or read the "
        "column with the type that you want."
    )


def _name(path: Path) -> str:
    return describe_path(path).replace("[Ellipsis]", "[...]")
