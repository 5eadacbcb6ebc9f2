"""Sequence features, written shards and decoded images agree with TensorFlow's."""

import io
import warnings

import numpy as np
import pytest

import feedline as fl

with warnings.catch_warnings(action="ignore"):
    tf = pytest.importorskip("tensorflow")


def test_sequence_samples(samples):
    for name in "tfds_starcraft_sequence.tfrecord", "tfx_taxi_sequence.tfrecord.gz":
        path = samples / "tfrecord" / name
        [(key, feature)] = fl.infer_features(path, sequences=True).items()
        dtype = tf.string if feature.dtype is bytes else tf.as_dtype(feature.dtype)
        for record in fl.TFRecordDataset(path).take(200):
            theirs = tf.io.parse_single_sequence_example(record, None, {key: tf.io.RaggedFeature(dtype)})[1]
            ours = fl.parse_single_sequence_example(record, None, {key: fl.VarLenFeature(dtype)})[1]
            assert ours[key].to_list() == theirs[key].to_list()


@pytest.mark.parametrize(("shape", "default"), [((), None), ((2,), -1)])
def test_sequence_features_of_written_shards(tmp_path, shape, default):
    rows = fl.Dataset.from_sequence([{"ids": np.arange(2 * count)} if count else {} for count in (1, 0, 3, 2)])
    paths = rows.write_tfrecords(tmp_path / "rows", compression_type="GZIP")
    [records] = tf.data.TFRecordDataset(paths, "GZIP").batch(4)
    theirs = tf.io.parse_example(records, {"ids": tf.io.FixedLenSequenceFeature(shape, tf.int64, True, default)})
    features = {"ids": fl.FixedLenSequenceFeature(shape, np.int64, True, default)}
    [ours] = fl.TFRecordDataset(paths).batch(4).parse_example(features)
    fl.testing.assert_same(ours["ids"], theirs["ids"].numpy())


@pytest.mark.parametrize(
    ("kind", "mode"),
    [("JPEG", "RGB"), ("JPEG", "L"), ("JPEG", "CMYK"), ("PNG", "RGBA"), ("PNG", "P"), ("GIF", "P"), ("BMP", "RGB")],
)
def test_images(kind, mode):
    file, pixels = io.BytesIO(), np.random.default_rng(0).integers(0, 256, (9, 11, 3), np.uint8)
    pytest.importorskip("PIL.Image").fromarray(pixels).resize((70, 50)).convert(mode).save(file, kind)
    if kind == "JPEG":
        theirs = tf.io.decode_jpeg(file.getvalue(), 3, dct_method="INTEGER_ACCURATE")
    else:
        theirs = tf.io.decode_image(file.getvalue(), 3, expand_animations=False)
    assert np.abs(fl.decode_image(file.getvalue(), 3) - theirs.numpy().astype(int)).max() <= (mode == "CMYK")
