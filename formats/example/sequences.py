"""Parsing tf.train.SequenceExample records: a context, which is an Example, and lists of steps."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from feedline.formats.errors import DataLossError, InvalidArgumentError
from feedline.formats.example.features import FixedLenFeature, FixedLenSequenceFeature, VarLenFeature
from feedline.formats.example.parsing import ExampleParser, Features, parse_single_example
from feedline.formats.kernels.example_reader import read_feature_lists
from feedline.formats.kernels.protobuf import MalformedError, delimited

SequenceFeature = FixedLenSequenceFeature | VarLenFeature


def parse_single_sequence_example(
    record: bytes,
    context_features: Features | None = None,
    sequence_features: Mapping[str, SequenceFeature] | None = None,
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Parses one serialized `tf.train.SequenceExample`.

    Args:
        record: The record's bytes.
        context_features: The features to read from its context, as for `parse_example`.
        sequence_features: The feature lists to read. A `FixedLenSequenceFeature` gives an array with a row for each
            step, and a `VarLenFeature` gives a `fl.Ragged`.

    Returns:
        A dict of the context, and a dict of the feature lists.

    Raises:
        InvalidArgumentError: A feature is missing, or has another type or size.
        DataLossError: The record is not a SequenceExample.

    >>> record = bytes.fromhex("0a0c0a0a0a016312051a030a0107 12150a130a0173120e 0a051a030a0101 0a051a030a0102")
    >>> context, lists = fl.parse_single_sequence_example(
    ...     record, {"c": fl.FixedLenFeature((), np.int64)}, {"s": fl.FixedLenSequenceFeature((), np.int64)}
    ... )
    >>> int(context["c"]), lists["s"].tolist()
    (7, [1, 2])
    """
    if not context_features and not sequence_features:
        raise InvalidArgumentError("give context_features, sequence_features or both; infer_features can find them")
    wanted = _check_sequence_features(sequence_features or {})
    if not isinstance(record, bytes | bytearray | memoryview):
        raise InvalidArgumentError(f"a SequenceExample is parsed from bytes, not from {type(record).__name__}")
    try:
        lists = read_feature_lists(bytes(record))
    except MalformedError as error:
        raise DataLossError(
            f"the record is not a tf.train.SequenceExample ({error}); it is damaged, or holds something else"
        ) from None
    context = parse_single_example(record, context_features) if context_features else {}
    return context, {name: _parse_steps(lists, name, feature) for name, feature in wanted.items()}


def _parse_steps(lists: dict[str, list[bytes]], name: str, feature: SequenceFeature) -> Any:
    if name not in lists and isinstance(feature, FixedLenSequenceFeature) and not feature.allow_missing:
        present = ", ".join(map(repr, sorted(lists)[:30])) or "no feature lists"
        raise InvalidArgumentError(
            f"feature list {name!r} is missing; correct its name or pass allow_missing=True. The record has {present}"
        )
    # Each step becomes an Example of one feature, which the kernel can read.
    key = delimited(1, name.encode())
    steps = [delimited(1, delimited(1, key + delimited(2, step))) for step in lists.get(name, ())]
    return _step_parser(name, feature).parse_many(steps, "step {}")[name]


@functools.lru_cache(maxsize=256)
def _step_parser(name: str, feature: SequenceFeature) -> ExampleParser:
    if isinstance(feature, VarLenFeature):
        return ExampleParser({name: feature})
    return ExampleParser({name: FixedLenFeature(feature.shape, feature.dtype, feature.default_value)})


def _check_sequence_features(features: Any) -> Mapping[str, SequenceFeature]:
    if not isinstance(features, Mapping):
        raise InvalidArgumentError(f"sequence_features must be a dict, not {features!r}")
    for name, feature in features.items():
        if not isinstance(name, str) or not isinstance(feature, SequenceFeature):
            raise InvalidArgumentError(
                f"sequence_features maps names to FixedLenSequenceFeature or VarLenFeature, not {name!r} to {feature!r}"
            )
    return features
