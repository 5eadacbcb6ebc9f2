"""Writing tf.train.Example records."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from feedline.formats import kernels
from feedline.formats.arguments import has_masked_values, lost_mask
from feedline.formats.columns.blocks import Array
from feedline.formats.errors import InvalidArgumentError
from feedline.formats.kernels.codes import Kind
from feedline.formats.kernels.protobuf import delimited, varint

_INT64_RANGE = range(-(1 << 63), 1 << 63)


def encode_example(features: Mapping[str, Any]) -> bytes:
    """Makes a serialized `tf.train.Example`, such as a TFRecord file holds.

    Integers and booleans are stored as int64, floats as float32, and `str` as UTF-8 bytes. Arrays and lists are
    flattened, since an Example has no shapes. `None` and `[]` are stored as a feature with no value.

    Args:
        features: A dict of values by name.

    Returns:
        The record's bytes.

    Raises:
        InvalidArgumentError: A value is of another kind.

    >>> fl.encode_example({"a": [1, 2]}).hex(" ")
    '0a 0d 0a 0b 0a 01 61 12 06 1a 04 0a 02 01 02'
    """
    if not isinstance(features, Mapping):
        raise InvalidArgumentError(f"encode_example takes a dict of features, not {type(features).__name__}")
    entries = []
    for name, value in features.items():
        if not isinstance(name, str):
            raise InvalidArgumentError(f"a feature's name must be a str, not {name!r}")
        try:
            entries.append(delimited(1, delimited(1, _utf8(name)) + delimited(2, encode_feature(value))))
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"feature {name!r}: {error}") from None
    return delimited(1, b"".join(entries))


def encode_feature(value: Any) -> bytes:
    """A serialized Feature."""
    if type(value) is int and value in _INT64_RANGE:
        return _packed(Kind.INT64, varint(value))
    if isinstance(value, bytes | str | bytearray | memoryview):
        return _encode_strings([value])
    if value is None or (isinstance(value, list | tuple | range) and not value):
        return b""
    # NumPy would drop trailing zeros from strings, and turn numbers that are mixed with them into text.
    if isinstance(value, list | tuple) and all(isinstance(item, bytes | str | bytearray) for item in value):
        return _encode_strings(value)
    try:
        array = np.asarray(value)
    except ValueError:
        raise InvalidArgumentError("its rows differ in length; flatten it, and store the lengths beside it") from None
    if array is not value and _hides_values(value, array.ndim):
        raise lost_mask("it")
    kind = array.dtype.kind
    if kind in "biu":
        return _encode_integers(array)
    # NumPy also makes floats of integers that fit no one dtype, such as -1 and 2**63.
    if kind == "f" and not (isinstance(value, list | tuple) and _all_integers(_flattened(value))):
        return _encode_floats(array)
    if kind in "fOSUT":
        return _objects(_flattened(value))
    raise InvalidArgumentError(f"an Example cannot hold {array.dtype} values; convert them to numbers or bytes")


def _hides_values(value: Any, rank: int) -> bool:
    """The items of the innermost lists are not looked at, for speed. NumPy itself warns of a masked one."""
    if isinstance(value, list | tuple):
        return rank > 1 and any(_hides_values(row, rank - 1) for row in value)
    return has_masked_values(value)


def _flattened(value: Any) -> list[Any]:
    leaves: list[Any] = np.asarray(value, object).reshape(-1).tolist()
    return leaves


def _all_integers(items: list[Any]) -> bool:
    return bool(items) and all(isinstance(item, int | np.integer | np.bool_) for item in items)


def _objects(items: list[Any]) -> bytes:
    if all(isinstance(item, bytes | str | bytearray) for item in items):
        return _encode_strings(items)
    if _all_integers(items):
        return _encode_integers(np.array([int(item) for item in items], object))
    if all(isinstance(item, int | float | np.integer | np.floating | np.bool_) for item in items):
        return _encode_floats(np.array(items, np.float64))
    names = " and ".join(sorted({type(item).__name__ for item in items}))
    raise InvalidArgumentError(f"its values must be all numbers or all strings, not {names}")


def _encode_integers(array: Array) -> bytes:
    if array.dtype.kind in "uO" and array.size:
        for extreme in int(array.min()), int(array.max()):
            if extreme not in _INT64_RANGE:
                raise InvalidArgumentError(f"{extreme} does not fit in int64; store it as bytes")
    return _packed(Kind.INT64, kernels.encode_varints(array.astype(np.int64, order="C").reshape(-1)))


def _encode_floats(array: Array) -> bytes:
    try:
        with np.errstate(over="raise", under="ignore", invalid="ignore"):
            return _packed(Kind.FLOAT, array.astype("<f4").tobytes())
    except FloatingPointError:
        raise InvalidArgumentError("a value is too large for float32; store the array's bytes instead") from None


def _packed(kind: Kind, run: bytes) -> bytes:
    return delimited(kind, delimited(1, run) if run else b"")


def _encode_strings(items: Any) -> bytes:
    encoded = [_utf8(item) if isinstance(item, str) else bytes(item) for item in items]
    return delimited(Kind.BYTES, b"".join([delimited(1, item) for item in encoded]))


def _utf8(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise InvalidArgumentError(f"the text cannot be written as UTF-8 ({error.reason}); pass bytes") from None
