"""Parsing tf.train.Example records, many at a time, into columns."""

from __future__ import annotations

import functools
import math
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from feedline.formats import kernels
from feedline.formats.columns.blocks import (
    Array,
    ArrayBlock,
    Block,
    RaggedBlock,
    StringBlock,
    StructBlock,
    object_array,
)
from feedline.formats.columns.packed import PackedBlock
from feedline.formats.columns.ragged import Ragged
from feedline.formats.columns.trees import Branch
from feedline.formats.errors import DataLossError, Error, InvalidArgumentError
from feedline.formats.example.features import KINDS, FixedLenFeature, FixedLenSequenceFeature, VarLenFeature
from feedline.formats.kernels.codes import ANY_COUNT, ColumnSpec, Kind, RawColumn
from feedline.formats.kernels.example_reader import MismatchError, column_values, read_example
from feedline.formats.kernels.protobuf import MalformedError, delimited

Feature = FixedLenFeature | FixedLenSequenceFeature | VarLenFeature
Features = Mapping[str, Feature]


def parse_single_example(record: bytes, features: Features) -> dict[str, Any]:
    """Parses one serialized `tf.train.Example`.

    Args:
        record: The record's bytes.
        features: As for `parse_example`.

    Returns:
        A dict with a scalar for each feature of shape `()`, and an array for each other.

    Raises:
        InvalidArgumentError: A feature is missing, or has another type or size.
        DataLossError: The record is not an Example.

    >>> fl.parse_single_example(fl.encode_example({"word": "tea"}), {"word": fl.FixedLenFeature((), str)})
    {'word': 'tea'}
    """
    return _parser_for(features).parse_one(record)


def parse_example(records: Iterable[bytes], features: Features) -> dict[str, Any]:
    """Parses a batch of serialized `tf.train.Example` records. In a pipeline, use `Dataset.parse_example`.

    Args:
        records: A list or array of `bytes`.
        features: A dict from names to `FixedLenFeature`, `VarLenFeature` or `FixedLenSequenceFeature`.

    Returns:
        A dict of arrays with a row for each record. A `VarLenFeature` comes as a `fl.Ragged`, and a
        `FixedLenSequenceFeature` is padded to the longest.

    Raises:
        InvalidArgumentError: A feature is missing, or has another type or size.
        DataLossError: A record is not an Example.

    >>> fl.parse_example([fl.encode_example({"y": y}) for y in (3, 4)], {"y": fl.FixedLenFeature((), np.int64)})
    {'y': array([3, 4])}
    """
    return _parser_for(features).decode_batch(records)


class ExampleParser:
    """A checked feature spec, ready for the kernel."""

    def __init__(self, features: Features) -> None:
        self.features = _check_features(features)
        self._branch = Branch(dict, tuple(self.features))
        self._specs = tuple(_column_spec(name, feature) for name, feature in self.features.items())
        ints, floats = ([spec.name for spec in self._specs if spec[1:3] == (kind, 1)] for kind in _NUMBERS)
        self._scalar_counts = len(ints), len(floats)
        scalars = {name: index for index, name in enumerate(ints + floats)}
        others = [name for name in self.features if name not in scalars]
        self._others = [self.features[name] for name in others]
        # The kernel gives the scalars first, by dtype. This is where each feature is found among its results.
        places = scalars | {name: len(scalars) + index for index, name in enumerate(others)}
        self._order = [places[name] for name in self.features]
        shapes = ((index, getattr(self.features[name], "shape", ())) for name, index in scalars.items())
        self._shaped_scalars = [(index, shape) for index, shape in shapes if shape]
        # The kernel takes these for variable-length features, and does not know that their values come in steps.
        self._step_sizes = [
            (index, math.prod(feature.shape))
            for index, feature in enumerate(self._others)
            if isinstance(feature, FixedLenSequenceFeature) and math.prod(feature.shape) > 1
        ]

    def __reduce__(self) -> tuple[Any, ...]:
        return ExampleParser, (self.features,)

    def settings(self) -> dict[str, Any]:
        """What decides the output, as JSON values, for a checkpoint's fingerprint."""
        return {name: _feature_settings(feature) for name, feature in self.features.items()}

    def decode(self, block: Block) -> tuple[Block, Exception | None]:
        """The rows that parsed before the first bad one, and that row's error."""
        block = block.resolve()
        rows, columns = self._columns(block if type(block) is PackedBlock else block.elements())
        parsed = StructBlock(self._branch, [_block_of(column) for column in columns])
        if rows == len(block):
            return parsed, None
        return parsed, self._explain(block.slice(rows, rows + 1).elements()[0], block.origin(rows))

    def decode_batch(self, records: Any) -> dict[str, Any]:
        if isinstance(records, bytes | bytearray | memoryview | str) or not isinstance(records, Iterable):
            raise InvalidArgumentError(
                f"parse_example takes a list or array of records, not {type(records).__name__}; "
                "use parse_single_example for one"
            )
        if isinstance(records, np.ndarray) and (records.ndim != 1 or records.dtype.kind == "S"):
            raise InvalidArgumentError(
                f"records must be a list or a 1-D object array, not {records.dtype} of shape {records.shape}"
                + ("; S arrays drop trailing zeros" if records.dtype.kind == "S" else "")
            )
        return self.parse_many(list(records.tolist() if isinstance(records, np.ndarray) else records), "records[{}]")

    def parse_many(self, records: list[Any], origin: str) -> dict[str, Any]:
        """An error names its record by `origin.format(row)`."""
        rows, columns = self._columns(records)
        if rows < len(records):
            raise self._explain(records[rows], origin.format(rows))
        return dict(zip(self.features, map(_padded, self.features.values(), columns), strict=True))

    def parse_one(self, record: Any) -> dict[str, Any]:
        rows, ints, floats, others = self._run([record])
        if not rows:
            raise self._explain(record, None)
        values = [*ints.flat, *floats.flat]
        for index, shape in self._shaped_scalars:
            values[index] = np.full(shape, values[index])
        values += map(_single_value, self._others, others)
        return dict(zip(self.features, map(values.__getitem__, self._order), strict=True))

    def _run(self, records: list[Any] | PackedBlock) -> tuple[int, Array, Array, list[RawColumn]]:
        # Rows a power of two apart would compete for the same lines of the processor's cache.
        width = len(records) + 16 if len(records) % 64 == 0 else len(records)
        ints = np.empty((self._scalar_counts[0], width), np.int64)
        floats = np.empty((self._scalar_counts[1], width), np.float32)
        if isinstance(records, PackedBlock):
            spans = (records.data, records.starts, records.sizes)
            rows, others = kernels.parse_example_spans(*spans, self._specs, ints, floats)
        else:
            rows, others = kernels.parse_examples(records, self._specs, ints, floats)
            if rows < len(records) and isinstance(records[rows], bytearray | memoryview):
                return self._run(
                    [bytes(item) if isinstance(item, bytearray | memoryview) else item for item in records]
                )
        for index, step_size in self._step_sizes:
            if len(uneven := np.flatnonzero(_offsets(others[index]) % step_size)):
                return self._run((records.elements() if isinstance(records, PackedBlock) else records)[: uneven[0] - 1])
        return rows, ints, floats, others

    def _columns(self, records: list[Any] | PackedBlock) -> tuple[int, list[Any]]:
        rows, ints, floats, others = self._run(records)
        columns: list[Any] = [*ints[:, :rows], *floats[:, :rows]]
        for index, shape in self._shaped_scalars:
            columns[index] = columns[index].reshape(rows, *shape)
        for feature, column in zip(self._others, others, strict=True):
            flat = _flat_array(feature, column[0])
            if isinstance(feature, FixedLenFeature):
                columns.append(flat.reshape(rows, *feature.shape))
            elif isinstance(feature, VarLenFeature):
                columns.append(Ragged._of(flat, _offsets(column)))
            else:
                steps = flat.reshape(-1, *feature.shape)
                columns.append(Ragged._of(steps, _offsets(column) // math.prod(feature.shape)))
        return rows, [columns[index] for index in self._order]

    def _explain(self, record: Any, origin: str | None) -> Error:
        where = f"{origin}: " if origin else ""
        if not isinstance(record, bytes | bytearray | memoryview):
            return InvalidArgumentError(
                f"{where}an Example is parsed from bytes, not from {type(record).__name__}{_advice(record)}"
            )
        try:
            found = read_example(bytes(record))
        except MalformedError as error:
            return DataLossError(
                f"{where}the record is not a tf.train.Example ({error}); it is damaged, or holds something else"
            )
        for spec, feature in zip(self._specs, self.features.values(), strict=True):
            try:
                count = len(column_values(found, spec))
                if isinstance(feature, FixedLenSequenceFeature) and count % math.prod(feature.shape):
                    raise MismatchError(
                        f"has {count} values, which is no whole number of steps of shape {feature.shape}"
                    )
            except MismatchError as error:
                return InvalidArgumentError(f"{where}feature {spec.name!r} {error}")
        raise AssertionError(f"{where}the kernel refused a record that is sound")


_NUMBERS = (Kind.INT64, Kind.FLOAT)
_latest_parser: ExampleParser | None = None


def _parser_for(features: Features) -> ExampleParser:
    """Callers pass the same spec with every record, and comparing with the latest is far quicker than hashing."""
    global _latest_parser
    parser = _latest_parser
    if parser is None or parser.features != features or parser._branch.keys != tuple(features):
        parser = _latest_parser = _cached_parser(tuple(_check_features(features).items()))
    return parser


@functools.lru_cache(maxsize=32)
def _cached_parser(features: tuple[tuple[str, Feature], ...]) -> ExampleParser:
    return ExampleParser(dict(features))


def _check_features(features: Any) -> dict[str, Feature]:
    if not isinstance(features, Mapping) or not features:
        raise InvalidArgumentError(
            f'features must be a dict such as {{"label": FixedLenFeature((), np.int64)}}, not {features!r}'
        )
    for name, feature in features.items():
        if not isinstance(name, str):
            raise InvalidArgumentError(f"a feature's name must be a str, not {name!r}")
        if not isinstance(feature, Feature):
            raise InvalidArgumentError(
                f"features[{name!r}] must be Feedline's FixedLenFeature, VarLenFeature or FixedLenSequenceFeature, "
                f"not {feature!r}"
            )
        if isinstance(feature, FixedLenSequenceFeature) and not feature.allow_missing:
            raise InvalidArgumentError(
                f"features[{name!r}] needs allow_missing=True to be read from an Example; "
                "for the feature lists of a SequenceExample, use parse_single_sequence_example"
            )
    return dict(features)


def _column_spec(name: str, feature: Feature) -> ColumnSpec:
    if not isinstance(feature, FixedLenFeature):
        return ColumnSpec(name, KINDS[feature.dtype], ANY_COUNT, None)
    default = None if feature._encoded_default is None else delimited(2, feature._encoded_default)
    return ColumnSpec(name, KINDS[feature.dtype], math.prod(feature.shape), default)


def _feature_settings(feature: Feature) -> dict[str, Any]:
    if isinstance(feature, VarLenFeature):
        return {"dtype": feature.dtype.__name__, "shape": None}
    # A checksum, so that a large default does not make a large checkpoint.
    default = {} if feature._encoded_default is None else {"default": zlib.crc32(feature._encoded_default)}
    return {"dtype": feature.dtype.__name__, "shape": list(parsed_shape(feature)), **default}


def parsed_shape(feature: Feature) -> tuple[int | None, ...]:
    """The shape that one record gives."""
    if isinstance(feature, VarLenFeature):
        return (None,)
    return tuple(feature.shape) if isinstance(feature, FixedLenFeature) else (None, *feature.shape)


def _offsets(column: RawColumn) -> Array:
    assert column[1] is not None
    return np.frombuffer(column[1], np.int64)


def _padded(feature: Feature, column: Any) -> Any:
    return column._padded(None, feature._padding) if isinstance(feature, FixedLenSequenceFeature) else column


def _flat_array(feature: Feature, values: Any) -> Array:
    return object_array(values) if isinstance(values, list) else np.frombuffer(values, feature.dtype)


def _single_value(feature: Feature, column: RawColumn) -> Any:
    if isinstance(feature, VarLenFeature):
        return _flat_array(feature, column[0])
    if isinstance(feature, FixedLenSequenceFeature):
        return _flat_array(feature, column[0]).reshape(-1, *feature.shape)
    return _flat_array(feature, column[0]).reshape(feature.shape) if feature.shape else column[0][0]


def _block_of(column: Array | Ragged) -> Block:
    if isinstance(column, Ragged):
        return RaggedBlock(column)
    return StringBlock(column) if column.ndim == 1 and column.dtype.hasobject else ArrayBlock(column)


def _advice(record: Any) -> str:
    if isinstance(record, np.ndarray | list):
        return "; for a batch of records, use parse_example"
    if isinstance(record, tuple | dict):
        return "; pick the record out of the element first, or call parse_single_example in a map"
    return "; read the file with TFRecordDataset" if isinstance(record, str) else ""
