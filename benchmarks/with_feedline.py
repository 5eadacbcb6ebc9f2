"""Each workload as a Feedline user would first write it, with no tuning."""

import data
import numpy as np
import work

import feedline as fl

D, AUTO = fl.Dataset, fl.AUTOTUNE


def _records(kind):
    return D.from_tensor_slices(data.files(kind)).interleave(fl.TFRecordDataset, cycle_length=4, block_length=16)


def _run(dataset):
    return dataset.prefetch(AUTO).__iter__


def arrays():
    return _run(D.from_tensor_slices(data.arrays()).shuffle(60_000, seed=0).batch(128).map(work.scale))


def light_map():
    return _run(D.range(300_000).map(work.light).batch(256))


def cifar():
    records = fl.FixedLengthRecordDataset(data.files("cifar"), 3073).shuffle(10_000, seed=0)
    return _run(records.decode_raw(np.uint8).batch(128).map(work.split_cifar))


def clicks():
    spec = {name: fl.FixedLenFeature((), np.float32) for name in data.DENSE}
    spec |= {name: fl.FixedLenFeature((), np.int64) for name in [*data.SPARSE, "label"]}
    return _run(_records("clicks").shuffle(10_000, seed=0).parse_example(spec).batch(512))


def tokens():
    spec = {"ids": fl.VarLenFeature(np.int64), "label": fl.FixedLenFeature((), np.int64)}
    return _run(_records("tokens").shuffle(10_000, seed=0).parse_example(spec).padded_batch(64))


def text():
    return _run(fl.TextLineDataset(data.files("text")).shuffle(10_000, seed=0).batch(256))


def csv():
    return _run(fl.CsvDataset(data.files("csv"), [[0.0]] * 8 + [[0]] * 4).shuffle(10_000, seed=0).batch(512))


def photos():
    spec = {"image": fl.FixedLenFeature((), bytes), "label": fl.FixedLenFeature((), np.int64)}
    rows = _records("photos").shuffle(512, seed=0).parse_example(spec)
    return _run(rows.decode_images(fl.image.RandomCrop(224), fl.image.RandomFlip(), seed=0).batch(32))


def python_map():
    lines = fl.TextLineDataset(data.files("text")).take(40_000)
    return _run(lines.map(work.featurize, num_parallel_calls=AUTO, executor="process").batch(128))
