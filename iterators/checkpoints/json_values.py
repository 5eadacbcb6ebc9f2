"""Users' values as plain JSON and back, exactly, for the few stages that must save any."""

from __future__ import annotations

import math
import sys
from base64 import b64decode, b64encode
from collections import Counter, deque, namedtuple
from collections.abc import Mapping
from contextlib import suppress
from importlib import import_module
from typing import Any

import numpy as np

from feedline.formats.columns.blocks import object_array
from feedline.formats.columns.trees import as_type_of, branch_of
from feedline.formats.errors import CheckpointError


def encode_value(value: Any, owner: str) -> Any:
    """Lists are tagged with what they stand for. `owner` names the value in an error."""
    kind = type(value)
    if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
        return value
    if isinstance(value, str) and not isinstance(value, np.generic):
        return "".join(value)
    if kind is float:
        return ["float", repr(value)]
    if isinstance(value, np.ndarray) and value.dtype.kind == "O":
        return ["objects", value.shape, *[encode_value(item, owner) for item in value.flat]]
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcmMSU":
        tag = "array" if isinstance(value, np.ndarray) else "scalar"
        return [tag, value.dtype.str, value.shape, b64encode(value.tobytes()).decode()]
    if kind is bytes:
        return ["bytes", b64encode(value).decode()]
    if isinstance(value, Mapping):
        parts = [encode_value(part, owner) for item in value.items() for part in item]
        return ["counter" if kind is Counter else "dict", *parts]
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return ["named", kind.__name__, encode_value(dict(zip(value._fields, value, strict=True)), owner)]
    if isinstance(value, tuple | list):
        return ["list" if isinstance(value, list) else "tuple", *[encode_value(item, owner) for item in value]]
    if kind is set:
        return ["set", *sorted((encode_value(item, owner) for item in value), key=repr)]
    if kind is deque:
        return ["deque", value.maxlen, *[encode_value(item, owner) for item in value]]
    if kind is getattr(sys.modules.get("torch"), "Tensor", None):
        with suppress(TypeError):
            return ["tensor", encode_value(value.numpy(force=True), owner)]
    raise CheckpointError(
        f"{owner} holds a {kind.__name__}, which a checkpoint cannot. Keep to numbers, strings, bytes and arrays, "
        "in tuples, lists and dicts."
    )


def decode_value(encoded: Any) -> Any:
    if not isinstance(encoded, list | tuple):
        return encoded
    tag, *parts = encoded
    if tag == "float":
        return float(parts[0])
    if tag == "bytes":
        return b64decode(parts[0])
    if tag in ("array", "scalar"):
        array = np.ndarray(parts[1], parts[0], bytearray(b64decode(parts[2])))
        return array if tag == "array" else array[()]
    if tag == "objects":
        return object_array([decode_value(part) for part in parts[1:]]).reshape(parts[0])
    items = [decode_value(part) for part in parts]
    if tag in ("dict", "counter"):
        mapping = dict(zip(items[::2], items[1::2], strict=True))
        return mapping if tag == "dict" else Counter(mapping)
    if tag == "set":
        return set(items)
    if tag == "deque":
        return deque(items[1:], items[0])
    if tag == "tensor":
        return import_module("torch").from_numpy(items[0])
    if tag == "named":
        return namedtuple(items[0], items[1], rename=True)(*items[1].values())
    return items if tag == "list" else tuple(items)


def with_types_of(template: Any, value: Any) -> Any:
    """A decoded value with the namedtuple and dict classes of `template`, which JSON does not keep."""
    branch, found = branch_of(template), branch_of(value)
    if branch is None or found is None:
        return value
    if isinstance(value, tuple):
        return branch.build(map(with_types_of, template, value)) if branch.matches(found) else value
    if not isinstance(template, Mapping):
        return value
    default = getattr(template, "default_factory", None)
    for key, child in value.items():
        value[key] = with_types_of(template[key] if key in template else default and default(), child)
    return as_type_of(template, value)


def identity_of(value: Any) -> Any:
    """A hashable stand-in that is equal for equal values, in every process."""
    if hasattr(value, "__array__"):
        array = np.asarray(value)
        value = (array.astype(str) if array.dtype.kind in "mM" else array).tolist()
    if isinstance(value, Mapping):
        return tuple((key, identity_of(value[key])) for key in sorted(value, key=repr))
    if isinstance(value, tuple | list):
        return tuple(map(identity_of, value))
    if isinstance(value, float):
        return int(value) if value.is_integer() else (None, "nan") if math.isnan(value) else value
    return value
