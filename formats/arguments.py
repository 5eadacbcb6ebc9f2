"""Checks of what users pass in, and of the optional dependencies that a call needs."""

from __future__ import annotations

import contextlib
import importlib
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from feedline.formats.errors import InvalidArgumentError


def integer(name: str, value: Any, minimum: int | None = None) -> int:
    try:
        if isinstance(value, bool):
            raise TypeError
        number = operator.index(value)
    except TypeError:
        raise InvalidArgumentError(f"{name} must be an integer, not {value!r}") from None
    if minimum is not None and number < minimum:
        raise InvalidArgumentError(f"{name} must be at least {minimum}, not {number}")
    return number


def real_number(name: str, value: Any, minimum: float | None = None) -> float:
    """An `int` or a `float`, from Python's, NumPy's or a tensor's."""
    number: float = value.item() if getattr(value, "ndim", None) == 0 else value
    if isinstance(number, bool) or not isinstance(number, int | float) or number != number:
        raise InvalidArgumentError(f"{name} must be a number, not {value!r:.80}")
    if minimum is not None and number < minimum:
        raise InvalidArgumentError(f"{name} must be at least {minimum}, not {number}")
    return number


def function(name: str, value: Any) -> Callable[..., Any]:
    if not callable(value):
        raise InvalidArgumentError(f"{name} must be a function, not {type(value).__name__}")
    checked: Callable[..., Any] = value
    return checked


def check_columns(columns: Any) -> tuple[str, ...] | None:
    if columns is None:
        return None
    names = (columns,) if isinstance(columns, str) or not hasattr(columns, "__iter__") else tuple(columns)
    if not names or not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
        raise InvalidArgumentError(f"columns must be None or a list of different names, not {columns!r}")
    return tuple(map(str, names))


def dtype_among(dtype: Any, *allowed: type) -> np.dtype[Any]:
    with contextlib.suppress(TypeError):
        given: np.dtype[Any] = np.dtype(dtype)
        if given in allowed:
            return given
    raise InvalidArgumentError(f"dtype must be {' or '.join(f'np.{one.__name__}' for one in allowed)}, not {dtype!r}")


def checked_fill(fill: Any, dtype: np.dtype[Any], what: str) -> Any:
    """`fill` as a scalar of `dtype`. NumPy would silently wrap -1 to 255, or cut 0.5 to 0."""
    try:
        given = np.array(fill)
        if given.ndim == 0 and given.dtype.kind not in ("SU" if dtype.kind == "c" else "SUc"):
            with np.errstate(invalid="ignore", over="raise"):
                cast = given.astype(dtype)
            if dtype.kind not in "biu" or cast.item() == fill:
                return cast[()]
    except (TypeError, ValueError, OverflowError, FloatingPointError):
        pass
    raise InvalidArgumentError(f"The padding value {fill!r} does not fit {what}, whose dtype is {dtype}")


def has_masked_values(value: Any) -> bool:
    """Whether `np.asarray` would bring to light values that a mask hides."""
    return type(value) is not np.ndarray and isinstance(value, np.ndarray) and bool(np.any(getattr(value, "mask", 0)))


def lost_mask(what: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"{what} has masked values, and its mask would be lost; use filled()")


def require(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module.partition(".")[0]:
            raise
        raise ImportError(
            f"This needs {error.name}, which is not installed. Install Feedline with its '{extra}' extra: "
            f'pip install ".[{extra}]" in its folder.',
            name=error.name,
        ) from None
