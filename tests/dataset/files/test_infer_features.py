import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import feedline as fl


def written(folder, rows, shards=1):
    return fl.Dataset.from_sequence(rows).write_tfrecords(folder / "rows", shards)


def test_fixed_where_every_record_agrees(tmp_path):
    rows = [
        {"one": 1, "pair": [0.5, 1], "varies": [1], "gap": b"x", "null": None, "unset": None},
        {"one": 2, "pair": [1.5, 2], "varies": [1, 2], "null": 0.5, "unset": None},
    ]
    features = fl.infer_features(written(tmp_path, rows))
    assert features == {
        "one": fl.FixedLenFeature((), np.int64),
        "pair": fl.FixedLenFeature((2,), np.float32),
        "varies": fl.VarLenFeature(np.int64),
        "gap": fl.VarLenFeature(bytes),
        "null": fl.VarLenFeature(np.float32),
        "unset": fl.VarLenFeature(bytes),
    }
    assert eval(repr(features), {"np": np, **vars(fl)}) == features


values = {"i": st.lists(st.integers(0, 9), max_size=2), "b": st.lists(st.binary(max_size=2), max_size=2)}


@settings(max_examples=30)
@given(st.lists(st.fixed_dictionaries({"id": st.just([1])}, optional=values), min_size=1, max_size=4))
def test_the_spec_reads_every_value(tmp_path_factory, rows):
    paths = written(tmp_path_factory.mktemp("infer"), rows)
    for row, parsed in zip(rows, fl.TFRecordDataset(paths).parse_example(fl.infer_features(paths)), strict=True):
        found = {
            name: [value] if isinstance(value, bytes) else np.ravel(value).tolist() for name, value in parsed.items()
        }
        assert found == {name: [] for name in found} | row


def test_the_sample_is_limited_and_spans_files(tmp_path):
    paths = written(tmp_path, [{"a": 1}, {"b": 1}, {"c": 1}, {"d": 1}], shards=2)
    assert list(fl.infer_features(paths, max_records=2)) == ["a", "b"]
    assert list(fl.infer_features(paths, max_records=None)) == ["a", "b", "c", "d"]


@pytest.mark.parametrize(
    ("rows", "error", "message"),
    [
        (
            [{"a": 1}, {"a": 0.5}],
            fl.InvalidArgumentError,
            r"'a' holds np.int64 in .*record 1 and np.float32 in .*record 2",
        ),
        ([{"a": 1}, b"hello"], fl.DataLossError, r"tfrecord, record 2: the record is not a tf.train.Example"),
        ([{}], fl.InvalidArgumentError, "sequences=True"),
        ([], fl.InvalidArgumentError, "no records"),
    ],
)
def test_refusals(tmp_path, rows, error, message):
    with pytest.raises(error, match=message):
        fl.infer_features(written(tmp_path, rows))


def test_example_samples(samples):
    paths = list((samples / "tfrecord").glob("*example*"))
    counts = [len(list(fl.TFRecordDataset(path).parse_example(fl.infer_features(path)))) for path in paths]
    assert sorted(counts) == [2, 3, 200, 234, 424]


def test_sequence_samples(samples):
    path = samples / "tfrecord/tfds_starcraft_sequence.tfrecord"
    [record] = fl.TFRecordDataset(path)
    lists = fl.infer_features(path, sequences=True)
    assert lists == {"rgb_screen": fl.FixedLenSequenceFeature((), bytes)}
    context, steps = fl.parse_single_sequence_example(record, fl.infer_features(path), lists)
    assert (len(context), steps["rgb_screen"].shape) == (4, (20,))
