"""Finding the feature spec of TFRecord files by looking at their records."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from feedline._files.records import TFRecordDataset
from feedline.formats.arguments import integer
from feedline.formats.errors import DataLossError, InvalidArgumentError
from feedline.formats.example.features import KINDS, FixedLenFeature, FixedLenSequenceFeature, VarLenFeature, dtype_name
from feedline.formats.kernels.example_reader import FeatureValues, read_example, read_feature, read_feature_lists
from feedline.formats.kernels.protobuf import MalformedError

_DTYPES = {kind: dtype for dtype, kind in KINDS.items()}
# Files often differ from one another more than the records of one file do.
_FILES_AT_ONCE = 8


@dataclass
class _Seen:
    """What the records have shown of one feature. `dtypes` has the first record that held each."""

    records: int = 0
    counts: set[int] = field(default_factory=set)
    dtypes: dict[Any, str] = field(default_factory=dict)

    def add(self, steps: list[FeatureValues], origin: str) -> None:
        self.records += 1
        for kind, values in steps:
            self.counts.add(len(values))
            if kind:
                self.dtypes.setdefault(_DTYPES[kind], origin)


def infer_features(
    filenames: Any, compression_type: str | None = None, *, max_records: int | None = 1000, sequences: bool = False
) -> dict[str, Any]:
    """Works out the `features` for `parse_example` by looking into TFRecord files.

    Args:
        filenames: The files, as for `fl.TFRecordDataset`.
        compression_type: As for `fl.TFRecordDataset`.
        max_records: How many records to look at. `None` reads all.
        sequences: For SequenceExamples, whether to describe the feature lists rather than the context.

    Returns:
        A dict by name. A feature that has the same number of values in each record is a `FixedLenFeature`, and any
        other is a `VarLenFeature`.

    Raises:
        DataLossError: A file is damaged, or a record is not an Example.

    >>> paths = fl.Dataset.from_sequence([{"id": 1, "tags": ["a", "b"]}, {"id": 2}]).write_tfrecords("rows")
    >>> fl.infer_features(paths)
    {'id': FixedLenFeature((), np.int64), 'tags': VarLenFeature(bytes)}
    """
    source = TFRecordDataset(filenames, compression_type, with_keys=True, num_parallel_reads=_FILES_AT_ONCE)
    sample = source if max_records is None else source.take(integer("max_records", max_records, 1))
    seen: defaultdict[str, _Seen] = defaultdict(_Seen)
    count = 0
    with sample._elements() as records:
        for key, record in records:
            count += 1
            origin = ", record ".join(key.rsplit(":", 1))
            for name, steps in _steps_by_name(record, sequences, origin).items():
                seen[name].add(steps, origin)
    if not seen:
        advice = "they may not be SequenceExamples" if sequences else "for SequenceExamples, pass sequences=True"
        raise InvalidArgumentError(
            f"the {count:,} records read from {filenames!r:.200} have no features; {advice}"
            if count
            else f"{filenames!r:.200} holds no records to infer features from"
        )
    return {name: _feature(name, seen[name], count, sequences) for name in sorted(seen)}


def _steps_by_name(record: bytes, sequences: bool, origin: str) -> dict[str, list[FeatureValues]]:
    try:
        if sequences:
            return {name: list(map(read_feature, steps)) for name, steps in read_feature_lists(record).items()}
        return {name: [feature] for name, feature in read_example(record).items()}
    except MalformedError as error:
        message = "SequenceExample" if sequences else "Example"
        raise DataLossError(
            f"{origin}: the record is not a tf.train.{message} ({error}); it is damaged, or holds something else"
        ) from None


def _feature(name: str, seen: _Seen, records: int, sequences: bool) -> Any:
    if len(seen.dtypes) > 1:
        found = " and ".join(f"{dtype_name(dtype)} in {origin}" for dtype, origin in seen.dtypes.items())
        raise InvalidArgumentError(f"feature {name!r} holds {found}; no one spec can read both")
    dtype, missing = next(iter(seen.dtypes), bytes), seen.records < records
    if len(seen.counts) != 1 or 0 in seen.counts or (missing and not sequences):
        return VarLenFeature(dtype)
    shape = () if seen.counts == {1} else tuple(seen.counts)
    return FixedLenSequenceFeature(shape, dtype, missing) if sequences else FixedLenFeature(shape, dtype)
