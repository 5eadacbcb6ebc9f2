"""TensorFlow reads what we write, we read what it writes, and our Example reader agrees with protobuf."""

import re
import warnings
from random import Random

import kernel_cases
import numpy as np
import pytest
from record_reading import read

from feedline.formats.example.encoding import encode_example
from feedline.formats.example.features import FixedLenFeature, VarLenFeature
from feedline.formats.example.parsing import parse_example
from feedline.formats.kernels.codes import Kind
from feedline.formats.kernels.example_reader import read_example
from feedline.formats.kernels.protobuf import MalformedError
from feedline.formats.tfrecord import TFRecordFormat, TFRecordWriter

with warnings.catch_warnings(action="ignore"):
    tf = pytest.importorskip("tensorflow")
    DecodeError = pytest.importorskip("google.protobuf.message").DecodeError

ROWS = [{"ids": [-1, 1 << 40, *range(n)], "score": n / 4, "name": b"a\0" * n} for n in range(200)]
LISTS = {
    "bytes_list": (Kind.BYTES, bytes),
    "float_list": (Kind.FLOAT, np.float32),
    "int64_list": (Kind.INT64, np.int64),
}

each_compression = pytest.mark.parametrize("compression_type", ["", "GZIP", "ZLIB"])


@each_compression
def test_tensorflow_reads_ours(tmp_path, compression_type):
    with TFRecordWriter(tmp_path / "data", compression_type) as writer:
        for row in ROWS:
            writer.write(encode_example(row))
    records = list(tf.data.TFRecordDataset(str(tmp_path / "data"), compression_type).as_numpy_iterator())
    features = {
        "ids": tf.io.RaggedFeature(tf.int64),
        "score": tf.io.FixedLenFeature((), tf.float32),
        "name": tf.io.FixedLenFeature((), tf.string),
    }
    for name, column in tf.io.parse_example(records, features).items():
        assert (column.to_list() if name == "ids" else column.numpy().tolist()) == [row[name] for row in ROWS]


@each_compression
def test_we_read_tensorflows(tmp_path, compression_type):
    with tf.io.TFRecordWriter(str(tmp_path / "data"), compression_type) as writer:
        for row in ROWS:
            lists = {
                "ids": {"int64_list": {"value": row["ids"]}},
                "score": {"float_list": {"value": [row["score"]]}},
                "name": {"bytes_list": {"value": [row["name"]]}},
            }
            writer.write(tf.train.Example(features={"feature": lists}).SerializeToString())
    features = {
        "ids": VarLenFeature(tf.int64),
        "score": FixedLenFeature((), tf.float32),
        "name": FixedLenFeature((), tf.string),
    }
    for name, column in parse_example(read(TFRecordFormat(), tmp_path / "data").records, features).items():
        assert (column.to_list() if name == "ids" else column.tolist()) == [row[name] for row in ROWS]


def test_samples_read_the_same(samples):
    for path in (samples / "tfrecord").iterdir():
        records = list(tf.data.TFRecordDataset(str(path), "GZIP" if path.suffix == ".gz" else "").as_numpy_iterator())
        assert read(TFRecordFormat(), path).records == records
        if "example" not in path.name and "sequence" not in path.name:
            continue
        examples = [tf.train.Example.FromString(record).features.feature for record in records]
        kinds = {name: kind for found in examples for name in found if (kind := found[name].WhichOneof("kind"))}
        parsed = parse_example(records, {name: VarLenFeature(LISTS[kind][1]) for name, kind in kinds.items()})
        for name, kind in kinds.items():
            assert parsed[name].to_list() == [list(getattr(found[name], kind).value) for found in examples]


def as_protobuf_reads(record):
    try:
        features = tf.train.Example.FromString(record).features.feature
    except DecodeError:
        return None
    kinds = {name: feature.WhichOneof("kind") for name, feature in features.items()}
    return {
        name: (LISTS[kind][0], repr(list(getattr(features[name], kind).value))) if kind else (None, "[]")
        for name, kind in kinds.items()
    }


def as_we_read(record):
    try:
        features = read_example(record)
    except MalformedError:
        return None
    return {
        name: (kind, repr(np.frombuffer(b"".join(values), "<f4").tolist() if kind == Kind.FLOAT else values))
        for name, (kind, values) in features.items()
    }


def test_odd_and_damaged_records_read_as_protobuf_reads_them():
    for rng in map(Random, range(20_000)):
        record = kernel_cases.example_record(rng, kernel_cases.column_specs(rng))
        # Both stop at 100 levels of nesting, but protobuf counts the messages around a group and we do not.
        if not re.search(rb"(.{1,5}?)\1{40}", record, re.DOTALL):
            assert as_we_read(record) == as_protobuf_reads(record), record.hex()
