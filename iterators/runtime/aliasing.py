"""Keeping a function's results safe from its later calls.

Results are collected many at a time, so those of a function that writes into one buffer would all end up equal to the
last. Each result is therefore copied, unless it is provably fresh. Small arrays and plain containers are simply copied,
which is quicker than a proof. For the rest, the proof is that every reference to each part is the result's own.
"""

from __future__ import annotations

import array
import copy
import datetime
import gc
import io
import mmap
import numbers
import operator
import re
import sys
import types
import weakref
from collections.abc import Callable
from enum import Enum
from functools import lru_cache
from pathlib import PurePath
from typing import Any, Literal, NamedTuple

import numpy as np

from feedline.formats.columns.ragged import Ragged
from feedline.formats.columns.trees import copy_arrays, library_of

SCALARS = frozenset({int, float, bool, complex, str, bytes, type(None), *np.sctypeDict.values()} - {np.void})

# An instance refers to its class.
_NOT_PARTS = SCALARS | {type}
_SMALL_BYTES = 1 << 15
# An input may refer to a whole graph of objects. One of more parts is not lent, and is copied if it is returned.
_MOST_LENT = 512
# Free-threaded Python goes on counting a reference that another thread has dropped, until the object's maker next runs.
# A count is then never too low, but if it falls during a call, it hides a reference that the function has taken.
_COUNTS_LAG = "t" in sys.abiflags
_BASE_TYPE = 1 << 10
_IMMUTABLE: tuple[Any, ...] = (
    *SCALARS,
    *(numbers.Number, Enum, PurePath, range, re.Pattern, np.dtype, types.ModuleType),
    *(datetime.date, datetime.time, datetime.timedelta, datetime.tzinfo),
)
# What an array may be a view of, if all who can write there are to be known. NumPy's `DummyArray` is one too.
_OWNERS = (np.ndarray, bytes, bytearray, memoryview, mmap.mmap, array.array)


class Loan(NamedTuple):
    """The parts of a function's input by id, and the references to each before the call, in the same order."""

    parts: dict[int, Any]
    references: list[int]
    # How many of those came from the input itself, by id.
    inner: dict[int, int]
    # All that the parts held.
    contents: list[Any]


NO_LOAN = Loan({}, [], {}, [])


def secured(box: list[Any], lent: Loan = NO_LOAN) -> Any:
    """The one result in `box`, with a copy of each part that something else could change.

    The box stands in for a variable, which would count as something else.
    """
    if (role := _role(type(box[0]))) == "constant":
        return box[0]
    likely_dear = role == "object" or lent is not NO_LOAN
    if likely_dear and _is_plainly_fresh(box, lent):
        return box[0]
    try:
        return _rebuilt(box[0], _refuse)
    except _TooDear:
        pass
    if not likely_dear and _is_plainly_fresh(box, lent):
        return box[0]
    return _without(_exposed(box, lent), box[0])


def secured_attribute(holder: Any, name: str, lent: Loan) -> Any:
    """Like `secured`. The references from the holder's other attributes count as the value's own."""
    try:
        return _rebuilt(getattr(holder, name), _refuse)
    except _TooDear:
        pass
    return _without(_exposed(holder, lent), getattr(holder, name))


def loan(box: list[Any]) -> Loan:
    """Taken of the one input in `box` before a call, it lets the function return parts or views of that uncopied."""
    parts, inner = _walk([] if _COUNTS_LAG else [box], _MOST_LENT)
    box.clear()
    if not parts or len(parts) == _MOST_LENT:
        return NO_LOAN
    inner[next(iter(parts))] -= 1
    contents = gc.get_referents(*parts.values())
    return Loan(parts, list(map(sys.getrefcount, parts.values())), inner, contents)


def is_dear_to_copy(value: Any) -> bool:
    try:
        _rebuilt(value, _refuse)
    except _TooDear:
        return True
    return False


class _TooDear(Exception):
    pass


def _refuse(leaf: Any) -> Any:
    raise _TooDear


def _without(exposed: set[int], value: Any) -> Any:
    return _rebuilt(value, lambda leaf: _copy_if(exposed, leaf)) if exposed else value


def _rebuilt(value: Any, dear: Callable[[Any], Any]) -> Any:
    """A copy of the plain containers and small arrays, with `dear(leaf)` for each other leaf that can change."""
    kind = type(value)
    if kind is np.ndarray:
        small = value.nbytes < _SMALL_BYTES and not value.dtype.hasobject
        return value.copy("K") if small or _holds_scalars(value) else dear(value)
    if kind is dict:
        return {key: item if type(item) in SCALARS else _rebuilt(item, dear) for key, item in value.items()}
    if kind is tuple:
        return tuple([item if type(item) in SCALARS else _rebuilt(item, dear) for item in value])
    if kind is list:
        return value.copy() if SCALARS.issuperset(map(type, value)) else [_rebuilt(item, dear) for item in value]
    role = _role(kind)
    if role == "constant":
        return value
    if role == "namedtuple":
        return tuple.__new__(kind, [_rebuilt(item, dear) for item in value])
    if role == "opaque":
        return _deep_copy(value, {})
    if role == "tensor" and _is_plain_tensor(value) and value.nbytes < _SMALL_BYTES:
        return value.clone()
    return dear(value)


def _holds_scalars(value: Any) -> bool:
    return bool(value.dtype.kind == "O" and SCALARS.issuperset(map(type, value.flat)))


# How each type is treated. A constant cannot change, or is not data: a function, a model, an open file, a dataset. What
# is opaque may be a view of memory that cannot be traced, or has its own idea of a copy. An `Enum` would be slow.
_Role = Literal["constant", "array", "tensor", "image", "container", "namedtuple", "opaque", "object"]

# All that these hold is known to the garbage collector.
_SHOWS_ALL = ("object", "container", "namedtuple")


def _role_of(kind: type) -> _Role:
    def has(*names: str) -> bool:
        return any(name in vars(base) for base in kind.__mro__ for name in names)

    if issubclass(kind, np.ndarray | np.void):
        return "array"
    if issubclass(kind, _IMMUTABLE) or (has("__call__", "__next__", "__del__") and kind is not io.BytesIO):
        return "constant"
    if library_of(kind) in ("h5py", "zarr") or has("make_one_shot_iterator"):
        return "constant"
    if kind in (dict, list, tuple):
        return "container"
    if has("untyped_storage"):
        return "tensor"
    if has("getbands"):
        return "image"
    if issubclass(kind, tuple) and has("_fields") and not has("__dict__"):
        return "namedtuple"
    traceable = issubclass(kind, (*_OWNERS, Ragged))
    return "opaque" if has("__deepcopy__", "__array__", "_b_base_") and not traceable else "object"


_role: Callable[[Any], _Role] = lru_cache(1024)(_role_of)


def _is_plainly_fresh(box: list[Any], lent: Loan) -> bool:
    """A quick proof for the usual result: a tree of objects and arrays that each have one holder, or are lent."""
    parts, returned = box.copy(), []
    for count, part in zip(map(sys.getrefcount, parts), parts):  # noqa: B905 - for speed
        if (kind := type(part)) in _NOT_PARTS:
            continue
        if id(part) in lent.parts:
            returned.append(id(part))
        elif count > _ONLY_LISTED + 1 or weakref.getweakrefcount(part):
            if not (SCALARS.issuperset(map(type, part)) if kind is tuple else _role(kind) == "constant"):
                return False
        elif kind is np.ndarray and not part.dtype.hasobject:
            if not (part.flags.owndata or isinstance(part.base, _OWNERS)):
                return False
            parts.append(part.base)
        elif (role := _role(kind)) in _SHOWS_ALL and kind is not memoryview:
            parts += gc.get_referents(part)
        elif role != "constant":
            return False
    parts = part = None  # type: ignore[assignment]
    return not returned or _is_as_lent(lent, returned)


def _is_as_lent(lent: Loan, returned: list[int]) -> bool:
    """Whether the function can have put nothing into its input, and has kept no part of it."""
    counts = list(map(sys.getrefcount, lent.parts.values()))
    for (key, part), count, before in zip(lent.parts.items(), counts, lent.references):  # noqa: B905 - for speed
        if count - returned.count(key) > before or weakref.getweakrefcount(part):
            return False
        if part.dtype.hasobject if (kind := type(part)) is np.ndarray else _role(kind) not in _SHOWS_ALL:
            return False
    contents = gc.get_referents(*lent.parts.values())
    return len(contents) == len(lent.contents) and all(map(operator.is_, contents, lent.contents))


def _walk(holders: list[Any], most: int = sys.maxsize) -> tuple[dict[int, Any], dict[int, int]]:
    """The parts that can change of what `holders` refer to, and how often they and the holders refer to each, by id."""
    parts: dict[int, Any] = {}
    references: dict[int, int] = {}
    for holder in holders:
        for part in _held_by(holder):
            if (kind := type(part)) in _NOT_PARTS or (kind is not np.ndarray and _role(kind) == "constant"):
                continue
            if (key := id(part)) in parts:
                references[key] += 1
            elif len(parts) == most:
                return parts, references
            else:
                parts[key], references[key] = part, 1
                holders.append(part)
    return parts, references


def _held_by(value: Any) -> list[Any]:
    if type(value) is np.ndarray and not value.dtype.hasobject:
        return [value.base]
    role = _role(type(value))
    if role == "array":
        if _is_read_only_map(value):
            return []
        owns_objects = value.base is None and value.dtype.kind == "O"
        return [value.base, *(value.flat if owns_objects else ()), *gc.get_referents(value)]
    if role == "tensor":
        return [value._base]
    return [] if role == "opaque" else gc.get_referents(value)


def _exposed(holder: Any, lent: Loan) -> set[int]:
    """The ids of the parts that can be reached, or whose memory can be, from outside `holder`.

    All of the input is looked at, since a part that the function has kept may lead to one that it has returned.
    """
    parts, known = _walk([holder, lent.parts])
    counts = list(map(sys.getrefcount, parts.values()))
    before = {key: count - lent.inner[key] for key, count in zip(lent.parts, lent.references, strict=True)}
    held = [
        part
        for (key, part), count in zip(parts.items(), counts, strict=True)
        if count - known[key] > before.get(key, _ONLY_LISTED)
        or weakref.getweakrefcount(part)
        or _has_foreign_memory(part, parts, key in before)
    ]
    return set(_walk([held])[0]) if held else set()


def _has_foreign_memory(part: Any, parts: dict[int, Any], is_lent: bool) -> bool:
    """Whether it can be written to in a way that the references to it do not show."""
    role = _role(type(part))
    if role == "array":
        base = part.base
        if base is None:
            return not (is_lent or part.flags.owndata)
        return not (is_lent or isinstance(base, _OWNERS) or type(base).__name__ == "DummyArray")
    if role == "tensor":
        return not _owns_its_storage(part, parts, is_lent)
    if role == "image":
        # Pillow marks an image over another's buffer as it does a file that is not loaded yet.
        return bool(not is_lent and part.readonly and not hasattr(part, "fp"))
    return role == "opaque" or (type(part) is memoryview and part.obj is None)


def _owns_its_storage(tensor: Any, parts: dict[int, Any], is_lent: bool) -> bool:
    if not _is_plain_tensor(tensor):
        return False
    box = [tensor.untyped_storage()]
    users = sum(
        _role(type(part)) == "tensor" and _is_plain_tensor(part) and part.untyped_storage() is box[0]
        for part in parts.values()
    )
    # A storage that NumPy or a buffer shares cannot be resized. Its Python object is one more user.
    return bool(
        (is_lent or box[0].resizable())
        and sys.modules["torch"]._C._storage_Use_Count(box[0]._cdata) == users + 1
        and next(map(sys.getrefcount, box)) <= _unheld_storage()
    )


@lru_cache(1)
def _unheld_storage() -> int:
    tensor = sys.modules["torch"].empty(1, device="cpu")
    return next(map(sys.getrefcount, [tensor.untyped_storage()]))


def _is_plain_tensor(tensor: Any) -> bool:
    torch = sys.modules["torch"]
    return (
        type(tensor) is torch.Tensor
        and tensor.layout is torch.strided
        and not tensor.is_nested
        and not tensor.requires_grad
    )


def _is_read_only_map(value: Any) -> bool:
    """It shows a file, which may be far larger than memory."""
    while type(value) is np.ndarray:
        value = value.base
    return isinstance(value, np.memmap) and value.mode == "r"


def _copy_if(exposed: set[int], leaf: Any) -> Any:
    if exposed.isdisjoint(_walk([[leaf]])[0]):
        return leaf
    copies: dict[int, Any] = {}
    _copy_special_parts(leaf, copies)
    return _deep_copy(leaf, copies)


def _copy_special_parts(value: Any, copies: dict[int, Any]) -> None:
    """Fills in, by id, what a deep copy would refuse or get wrong. Of a tensor, it would take all that is viewed."""
    seen, waiting = set(), [value]
    while waiting:
        if id(part := waiting.pop()) in seen or type(part) in SCALARS:
            continue
        seen.add(id(part))
        role = _role(type(part))
        if role == "constant" or _is_read_only_map(part) or _is_marker(part):
            copies[id(part)] = part
        elif role == "tensor":
            copies[id(part)] = copy_arrays(part)
        elif type(part) is memoryview:
            copies[id(part)] = (
                np.array(part).data if part.format != "B" or part.ndim != 1 else memoryview(bytearray(part))
            )
        elif type(part) is mmap.mmap and not part.closed:
            copies[id(part)] = own = mmap.mmap(-1, len(part))
            own[:] = part
        elif role != "array":
            waiting += _held_by(part)
        elif part.dtype.kind == "O":
            waiting += part.flat


def _is_marker(value: Any) -> bool:
    """An object without contents, which is told by `is`."""
    kind: Any = type(value)
    # A lock looks as empty, but its class cannot be derived from.
    return bool(kind.__new__ is object.__new__ and kind.__flags__ & _BASE_TYPE and object.__getstate__(value) is None)


def _deep_copy(value: Any, copies: dict[int, Any]) -> Any:
    try:
        if type(value).__module__ == "pyarrow.lib" and hasattr(value, "take"):
            # A deep copy of a slice would take the whole table.
            return value.take(np.arange(len(value)))
        return copy.deepcopy(value, copies)
    except Exception:
        # It holds a lock or a connection, as a future does, and a copy would not be the same thing.
        return value


# Counts are taken through `map`. From Python 3.14 on, whether a variable that is passed to a call counts once more is
# up to the compiler, and may differ from one line to the next.
_ONLY_LISTED = next(map(sys.getrefcount, {0: object()}.values()))
