"""What a user says about the features of an Example."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from feedline.formats.arguments import integer
from feedline.formats.errors import InvalidArgumentError
from feedline.formats.example_encoding import encode_feature
from feedline.formats.kernel_codes import Kind

KINDS: dict[Any, Kind] = {np.int64: Kind.INT64, np.float32: Kind.FLOAT, bytes: Kind.BYTES, str: Kind.TEXT}

_ALIASES = {
    int: np.int64,
    float: np.float32,
    np.bytes_: bytes,
    np.str_: str,
    "int64": np.int64,
    "float32": np.float32,
    "bytes": bytes,
    "string": bytes,
    "str": str,
}


@dataclass(frozen=True)
class FixedLenFeature:
    """A feature with the same `shape` in every record.

    `dtype` is `np.int64`, `np.float32`, `bytes` or `str`. A record without the feature gets `default_value`, which
    has that shape or is one value to fill it with. With no default, such a record is an error.
    """

    shape: Any
    dtype: Any
    default_value: Any = field(default=None, compare=False)
    # The default as a serialized Feature, which unlike an array can be compared and hashed.
    _encoded_default: bytes | None = field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", _check_shape(self.shape))
        object.__setattr__(self, "dtype", _check_dtype(self.dtype))
        if self.default_value is not None:
            object.__setattr__(self, "_encoded_default", encode_feature(self._default_values()))

    def _default_values(self) -> Any:
        numeric = self.dtype in (np.int64, np.float32)
        size = math.prod(self.shape)
        problem = f"default_value={self.default_value!r} does not fit dtype={self.dtype.__name__}"
        try:
            values = np.asarray(self.default_value, None if numeric else object)
        except ValueError:
            raise InvalidArgumentError(problem) from None
        if values.ndim and values.size != size:
            raise InvalidArgumentError(f"default_value has {values.size} values, but shape {self.shape} needs {size}")
        values = np.broadcast_to(values, size) if values.ndim == 0 else values.reshape(-1)
        if not size:
            return np.empty(0, self.dtype)
        if not numeric:
            if not all(isinstance(value, str | bytes) for value in values):
                raise InvalidArgumentError(problem)
            try:
                return [value.decode() if self.dtype is str and isinstance(value, bytes) else value for value in values]
            except UnicodeDecodeError:
                raise InvalidArgumentError(problem) from None
        if values.dtype.kind not in ("biu" if self.dtype is np.int64 else "biuf"):
            raise InvalidArgumentError(problem)
        return values if self.dtype is np.int64 else values.astype(np.float64)


@dataclass(frozen=True)
class VarLenFeature:
    """A feature with any number of values: a 1-D array for one record, and a `Ragged` for several.

    `dtype` is `np.int64`, `np.float32`, `bytes` or `str`. A record without the feature has no values.
    """

    dtype: Any

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", _check_dtype(self.dtype))


def _check_shape(shape: Any) -> tuple[int, ...]:
    try:
        sizes = tuple(shape)
    except TypeError:
        sizes = (shape,)
    if any(size is None or size == -1 for size in sizes):
        raise InvalidArgumentError(f"shape must be fully known, not {shape!r}; use VarLenFeature if the count varies")
    checked = tuple([integer("each size in shape", size, 0) for size in sizes])
    if math.prod(checked) >= 1 << 31:
        raise InvalidArgumentError(f"shape {checked} has more values than an Example can hold")
    return checked


def _check_dtype(dtype: Any) -> Any:
    # NumPy's and TensorFlow's dtype objects both have a name.
    key = dtype if isinstance(dtype, type | str) else getattr(dtype, "name", None)
    checked = _ALIASES.get(key, key)
    if checked not in KINDS:
        raise InvalidArgumentError(
            f"dtype must be np.int64, np.float32, bytes or str, which are all that an Example holds, not {dtype!r}; "
            "cast after parsing"
        )
    return checked
