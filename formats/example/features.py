"""What a user says about the features of an Example."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from feedline.formats.arguments import integer
from feedline.formats.errors import InvalidArgumentError
from feedline.formats.example.encoding import encode_feature
from feedline.formats.kernels.codes import Kind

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
    """Describes a feature that has the same shape in every record, for `parse_example`.

    Args:
        shape: The shape; `()` for a single value.
        dtype: `np.int64`, `np.float32`, `bytes` or `str`.
        default_value: What a record without the feature gets: an array of that shape, or one value to fill it with.
            Without a default, such a record is an error.

    >>> int(fl.parse_single_example(fl.encode_example({}), {"label": fl.FixedLenFeature((), np.int64, -1)})["label"])
    -1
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

    def __repr__(self) -> str:
        return f"FixedLenFeature({self.shape}, {dtype_name(self.dtype)}{_default_text(self.default_value)})"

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
    """Describes a feature with any number of values, for `parse_example`.

    It gives a 1-D array for one record, and a `fl.Ragged` for several. A record without the feature has no values.

    Args:
        dtype: `np.int64`, `np.float32`, `bytes` or `str`.

    >>> fl.parse_single_example(fl.encode_example({"ids": [4, 5]}), {"ids": fl.VarLenFeature(np.int64)})
    {'ids': array([4, 5])}
    """

    dtype: Any

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", _check_dtype(self.dtype))

    def __repr__(self) -> str:
        return f"VarLenFeature({dtype_name(self.dtype)})"


@dataclass(frozen=True)
class FixedLenSequenceFeature:
    """Describes a feature with any number of steps of one shape. It gives an array with a row for each step.

    In a SequenceExample it reads a feature list. In an Example it cuts the feature's values into steps.

    Args:
        shape: The shape of one step.
        dtype: `np.int64`, `np.float32`, `bytes` or `str`.
        allow_missing: Whether a record without the feature has no steps. Otherwise it is an error. For an Example,
            it must be true.
        default_value: What a step with no value gets. It also pads Examples that are parsed together, in place of
            zeros or empty strings.

    >>> records = [fl.encode_example({"ids": ids}) for ids in ([1, 2, 3], [4])]
    >>> fl.parse_example(records, {"ids": fl.FixedLenSequenceFeature((), np.int64, allow_missing=True)})["ids"].tolist()
    [[1, 2, 3], [4, 0, 0]]
    """

    shape: Any
    dtype: Any
    allow_missing: bool = False
    default_value: Any = field(default=None, compare=False)
    _encoded_default: bytes | None = field(default=None, init=False, repr=False)
    _padding: Any = field(default=None, init=False, compare=False)

    def __post_init__(self) -> None:
        single = FixedLenFeature((), self.dtype, self.default_value)
        object.__setattr__(self, "shape", _check_shape(self.shape))
        object.__setattr__(self, "dtype", single.dtype)
        object.__setattr__(self, "_encoded_default", single._encoded_default)
        padding = self.dtype() if self.default_value is None else single._default_values()[0]
        object.__setattr__(
            self, "_padding", padding.encode() if self.dtype is bytes and isinstance(padding, str) else padding
        )
        if 0 in self.shape:
            raise InvalidArgumentError(f"a step must have at least one value, and shape {self.shape} has none")

    def __repr__(self) -> str:
        options = ", allow_missing=True" * bool(self.allow_missing) + _default_text(self.default_value)
        return f"FixedLenSequenceFeature({self.shape}, {dtype_name(self.dtype)}{options})"


def dtype_name(dtype: type) -> str:
    """As a program would spell it."""
    return dtype.__name__ if dtype in (bytes, str) else f"np.{dtype.__name__}"


def _default_text(default_value: Any) -> str:
    return "" if default_value is None else f", default_value={default_value!r}"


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
