"""Reads a whole Example in plain Python, as protobuf does. It is the C parser's oracle, and explains its refusals."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from feedline.formats.kernels.codes import ANY_COUNT, ColumnSpec, Kind
from feedline.formats.kernels.protobuf import DELIMITED, FIXED32, VARINT, MalformedError, fields, int64s

_UNPACKED = {Kind.BYTES: DELIMITED, Kind.FLOAT: FIXED32, Kind.INT64: VARINT}
_DTYPE_NAMES = {Kind.BYTES: "bytes", Kind.FLOAT: "np.float32", Kind.INT64: "np.int64", Kind.TEXT: "str"}


class FeatureValues(NamedTuple):
    """Floats stay as their four bytes, so that no NaN is altered."""

    kind: Kind | None
    values: list[Any]


class MismatchError(ValueError):
    """A feature is not as its spec says."""


def read_example(record: bytes) -> dict[str, FeatureValues]:
    return {name: feature for name, feature in map(_read_entry, _entries(record, 1)) if name is not None}


def read_feature_lists(record: bytes) -> dict[str, list[bytes]]:
    """The steps of each feature list in a SequenceExample, as serialized Features."""
    entries = map(_split_entry, _entries(record, 2))
    return {
        name: [step for value in values for step in _messages(value, 1)] for name, values in entries if name is not None
    }


def read_feature(message: bytes) -> FeatureValues:
    return _merge_feature(FeatureValues(None, []), message)


def column_values(features: Mapping[str, FeatureValues], spec: ColumnSpec) -> list[Any]:
    """One record's values for `spec`."""
    kind, values = features.get(spec.name, FeatureValues(None, []))
    if kind is None and spec.default is not None:
        kind, values = _read_entry(spec.default)[1]
    if kind is None:
        if spec.size == ANY_COUNT:
            return []
        if spec.name in features:
            raise MismatchError("has no value; give it a default_value, or use VarLenFeature")
        present = ", ".join(map(repr, sorted(features)[:30])) + (", ..." if len(features) > 30 else "")
        raise MismatchError(
            f"is missing; correct its name or give it a default_value. The record has {present or 'no features'}"
        )
    if kind != (Kind.BYTES if spec.kind == Kind.TEXT else spec.kind):
        actual = _DTYPE_NAMES[kind]
        raise MismatchError(f"holds {actual} values, not {_DTYPE_NAMES[spec.kind]}; give it dtype={actual}")
    if spec.size not in (ANY_COUNT, len(values)):
        raise MismatchError(
            f"has {len(values)} value{'s' * (len(values) != 1)}, but its shape needs {spec.size}; "
            "correct the shape, or use VarLenFeature if the count varies"
        )
    try:
        return [value.decode() for value in values] if spec.kind == Kind.TEXT else values
    except UnicodeDecodeError as error:
        raise MismatchError(f"is not UTF-8 text ({error.reason}); give it dtype=bytes") from None


def _messages(message: bytes, wanted: int) -> list[bytes]:
    return [body for number, wire_type, body in fields(message) if (number, wire_type) == (wanted, DELIMITED)]


def _entries(record: bytes, field: int) -> Iterator[bytes]:
    return (entry for part in _messages(record, field) for entry in _messages(part, 1))


def _read_entry(entry: bytes) -> tuple[str | None, FeatureValues]:
    name, values = _split_entry(entry)
    return name, functools.reduce(_merge_feature, values, FeatureValues(None, []))


def _split_entry(entry: bytes) -> tuple[str | None, list[bytes]]:
    """The name is None for an entry with an unknown field, which protobuf keeps out of the map."""
    name, values, known = "", [], True
    for number, wire_type, body in fields(entry):
        if (number, wire_type) == (1, DELIMITED):
            try:
                name = body.decode()
            except UnicodeDecodeError:
                raise MalformedError("a feature's name is not UTF-8") from None
        elif (number, wire_type) == (2, DELIMITED):
            values.append(body)
        else:
            known = False
    return (name if known else None), values


def _merge_feature(feature: FeatureValues, message: bytes) -> FeatureValues:
    """Lists of one kind are joined, and another kind replaces them."""
    for number, wire_type, body in fields(message):
        if wire_type == DELIMITED and number <= Kind.INT64:
            kind = Kind(number)
            if kind != feature.kind:
                feature = FeatureValues(kind, [])
            feature.values.extend(_read_list(kind, body))
    return feature


def _read_list(kind: Kind, message: bytes) -> list[Any]:
    values: list[Any] = []
    for number, wire_type, body in fields(message):
        if number != 1 or wire_type not in (DELIMITED, _UNPACKED[kind]):
            continue
        if kind == Kind.BYTES:
            values.append(body)
        elif kind == Kind.INT64:
            values.extend(int64s(body))
        elif len(body) % 4:
            raise MalformedError("a run of floats is not a multiple of 4 bytes long")
        else:
            values.extend(body[start : start + 4] for start in range(0, len(body), 4))
    return values
