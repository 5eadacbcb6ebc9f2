"""Unpickling records that may come from anywhere: plain data and NumPy arrays, and nothing that runs code.

A pickle never reaches NumPy's own constructors or `__setstate__`, which trust their arguments with raw pointers. It
fills in drafts, and arrays are built from those afterwards through calls that check what they are given.
"""

from __future__ import annotations

import io
import pickle
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, cast

import numpy as np

from feedline.formats.columns.blocks import object_array
from feedline.formats.errors import DataLossError, InvalidArgumentError


def load_sample(record: bytes) -> Any:
    """The sample in a pickle from Python 2 or 3. A Python 2 `str` is read as Latin-1, which keeps every byte."""
    unpickler = _Unpickler(io.BytesIO(record), encoding="latin1")
    try:
        sample = unpickler.load()
        return _finished(sample, {}) if unpickler.has_drafts else sample
    except InvalidArgumentError:
        raise
    except Exception as error:
        raise DataLossError(
            f"The record is not a pickle of plain data ({type(error).__name__}: {error}); it starts {record[:20]!r}. "
            "Pass decode=None for the bytes, or a function that reads them."
        ) from error


class _Unpickler(pickle.Unpickler):
    has_drafts = False

    def find_class(self, module: str, name: str) -> Any:
        maker = _MAKERS.get((_OLD_MODULES.get(module, module), name))
        if maker is None:
            raise InvalidArgumentError(
                f"The record is a pickle that calls {module}.{name}, which could run any code, so it is refused. Only "
                "plain data and NumPy arrays are read. If you trust the file, pass decode=pickle.loads."
            )
        self.has_drafts = True
        return _Call(maker)


class _Call:
    """Keeps the pickle from setting attributes on the function itself."""

    __slots__ = ("_function",)

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __call__(self, *arguments: Any) -> Any:
        return self._function(*arguments)

    def __setstate__(self, state: Any) -> None:
        raise TypeError("a function has no state")


class _Draft:
    """What a pickle says of a dtype or an array."""

    __slots__ = ("arguments", "state")

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __hash__(self) -> int:
        raise TypeError("an array or a dtype is used as a key")


class _DtypeDraft(_Draft):
    __slots__ = ()

    def build(self) -> np.dtype[Any]:
        code, (_, order, subarray, names, fields, size, *rest) = _text(self.arguments[0]), self.state
        if subarray is not None:
            return np.dtype((_dtype(subarray[0]), subarray[1]))
        if names is not None:
            formats, offsets = [_dtype(fields[name][0]) for name in names], [fields[name][1] for name in names]
            titles = [fields[name][2] if len(fields[name]) > 2 else None for name in names]
            layout = {"names": names, "formats": formats, "offsets": offsets, "titles": titles, "itemsize": size}
            return np.dtype(cast(Any, layout))  # type: ignore[no-any-return]
        if code in ("M8", "m8"):
            unit, count, *_ = rest[2][1]
            code += "" if _text(unit) == "generic" else f"[{count}{_text(unit)}]"
        return np.dtype(object) if code in ("O4", "O8") else np.dtype(code).newbyteorder(order)


class _ArrayDraft(_Draft):
    __slots__ = ()


def _finished(value: Any, done: dict[int, Any]) -> Any:
    """`value` with its drafts built. What the pickle shares stays shared."""
    if isinstance(value, _Call):
        raise TypeError("it holds a function or a class")
    if not isinstance(value, tuple | list | dict | _Draft):
        return value
    if id(value) not in done:
        done[id(value)] = _built(value, done)
    return done[id(value)]


def _built(value: Any, done: dict[int, Any]) -> Any:
    if isinstance(value, _DtypeDraft):
        return value.build()
    if isinstance(value, _ArrayDraft):
        shape, draft, fortran, data = value.state[-4:]
        dtype = _dtype(draft)
        if not dtype.hasobject:
            return _from_buffer(data, draft, shape, "F" if fortran else "C")
        items = _finished(data, done)
        return (object_array(items) if dtype.kind == "O" else np.array(items, dtype)).reshape(shape)
    if isinstance(value, dict):
        return type(value)((key, _finished(item, done)) for key, item in dict(value).items())
    return type(value)([_finished(item, done) for item in value])


def _from_buffer(data: Any, draft: Any, shape: Any, order: Any, axis_order: Any = None) -> Any:
    values = np.frombuffer(_bytes(data), _dtype(draft)).copy()
    if axis_order is not None:
        return values.reshape(shape).transpose(axis_order)
    return values.reshape(shape, order=order)


def _scalar(draft: Any, data: Any) -> Any:
    dtype = _dtype(draft)
    return _from_buffer(data, draft, (), "C")[()] if dtype.itemsize else dtype.type()


def _dtype(draft: Any) -> np.dtype[Any]:
    if not isinstance(draft, _DtypeDraft):
        raise TypeError(f"a {type(draft).__name__} stands where a dtype should")
    return draft.build()


def _bytes(data: Any = b"", encoding: str = "latin1") -> bytes:
    if not isinstance(data, str | bytes | bytearray | memoryview) or encoding not in ("latin1", "latin-1"):
        raise TypeError(f"a {type(data).__name__} in {encoding} stands where bytes should")
    return data.encode("latin1") if isinstance(data, str) else bytes(data)


def _text(data: Any) -> str:
    return _bytes(data).decode("ascii")


def _only_named(*arguments: Any) -> Any:
    raise TypeError("it calls numpy.ndarray on raw memory")


_OLD_MODULES = {
    "__builtin__": "builtins",
    "numpy.core.multiarray": "numpy._core.multiarray",
    "numpy.core.numeric": "numpy._core.numeric",
}
_MAKERS: dict[tuple[str, str], Callable[..., Any]] = {
    ("_codecs", "encode"): _bytes,
    ("builtins", "bytearray"): lambda *arguments: bytearray(_bytes(*arguments)),
    ("builtins", "bytes"): _bytes,
    ("builtins", "complex"): complex,
    ("builtins", "frozenset"): frozenset,
    ("builtins", "set"): set,
    ("collections", "OrderedDict"): OrderedDict,
    ("numpy", "dtype"): _DtypeDraft,
    ("numpy", "ndarray"): _only_named,
    ("numpy._core.multiarray", "_reconstruct"): _ArrayDraft,
    ("numpy._core.multiarray", "scalar"): _scalar,
    ("numpy._core.numeric", "_frombuffer"): _from_buffer,
}
