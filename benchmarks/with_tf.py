"""Each workload as tf.data's performance guide recommends: batch before parsing, autotune, prefetch."""

import data
import tensorflow as tf
import work

D, AUTO = tf.data.Dataset, tf.data.AUTOTUNE


def _records(kind):
    return D.from_tensor_slices(data.files(kind)).interleave(tf.data.TFRecordDataset, cycle_length=4, block_length=16)


def _run(dataset):
    return dataset.prefetch(AUTO).as_numpy_iterator


def arrays():
    ds = D.from_tensor_slices(data.arrays()).shuffle(60_000, seed=0).batch(128)
    return _run(ds.map(lambda x, y: (tf.cast(x, tf.float32) * (1 / 255), y), AUTO))


def light_map():
    return _run(D.range(300_000).map(work.light).batch(256))


def cifar():
    def split(raw):
        records = tf.io.decode_raw(raw, tf.uint8)
        return tf.reshape(records[:, 1:], (-1, 3, 32, 32)), records[:, 0]

    return _run(
        tf.data.FixedLengthRecordDataset(data.files("cifar"), 3073).shuffle(10_000, seed=0).batch(128).map(split, AUTO)
    )


def clicks():
    spec = {name: tf.io.FixedLenFeature((), tf.float32) for name in data.DENSE}
    spec |= {name: tf.io.FixedLenFeature((), tf.int64) for name in [*data.SPARSE, "label"]}
    return _run(
        _records("clicks").shuffle(10_000, seed=0).batch(512).map(lambda raw: tf.io.parse_example(raw, spec), AUTO)
    )


def tokens():
    spec = {
        "ids": tf.io.FixedLenSequenceFeature((), tf.int64, allow_missing=True),
        "label": tf.io.FixedLenFeature((), tf.int64),
    }
    return _run(
        _records("tokens").shuffle(10_000, seed=0).batch(64).map(lambda raw: tf.io.parse_example(raw, spec), AUTO)
    )


def text():
    return _run(tf.data.TextLineDataset(data.files("text")).shuffle(10_000, seed=0).batch(256))


def csv():
    lines = tf.data.TextLineDataset(data.files("csv")).shuffle(10_000, seed=0).batch(512)
    return _run(lines.map(lambda raw: tuple(tf.io.decode_csv(raw, [[0.0]] * 8 + [[0]] * 4)), AUTO))


def photos():
    spec = {"image": tf.io.FixedLenFeature((), tf.string), "label": tf.io.FixedLenFeature((), tf.int64)}

    def load(raw):
        row = tf.io.parse_single_example(raw, spec)
        image = tf.io.decode_jpeg(row["image"], 3, dct_method="INTEGER_ACCURATE")
        return tf.image.random_flip_left_right(tf.image.random_crop(image, (224, 224, 3))), row["label"]

    return _run(_records("photos").shuffle(512, seed=0).map(load, AUTO).batch(32))


def python_map():
    lines = tf.data.TextLineDataset(data.files("text")).take(40_000)
    return _run(lines.map(lambda line: tf.numpy_function(work.featurize, [line], tf.float32), AUTO).batch(128))
