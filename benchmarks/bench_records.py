"""Images, compressed TFRecord, and how reading scales with the size of a file."""

import gzip
import io
import math
import shutil
import sys
import tarfile
import time
from pathlib import Path

import data
import numpy as np
from harness import Bound, Ratio, isolated, peak_megabytes, rate

FOLDER = data.ROOT / "records"
PHOTOS, CLICKS, SIDE = 2048, 200_000, 224


def kept(name, write):
    """The path of a file that `write` fills the first time that it is needed."""
    path = FOLDER / name
    if not path.exists():
        FOLDER.mkdir(exist_ok=True)
        partial = path.with_name(f"{name}.partial")
        with open(partial, "wb") as file:
            write(file)
        partial.rename(path)
    return str(path)


def crops():
    """One box for each photo, drawn as in ImageNet training: 8% to 100% of the area, in ratios of 3:4 to 4:3."""
    rng, boxes = np.random.default_rng(0), []
    while len(boxes) < PHOTOS:
        area, ratio = 375 * 500 * rng.uniform(0.08, 1), math.exp(rng.uniform(-1, 1) * math.log(4 / 3))
        height, width = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        if height <= 375 and width <= 500:
            boxes.append((rng.integers(376 - height), rng.integers(501 - width), height, width))
    return np.array(boxes, np.int32)


def crop_and_resize():
    import feedline as fl

    def load(row, box):
        return fl.decode_image(row["image"], 3, crop=box, size=SIDE), row["label"]

    features = {"image": fl.FixedLenFeature((), bytes), "label": fl.FixedLenFeature((), np.int64)}
    rows = fl.TFRecordDataset(data.files("photos")).parse_example(features)
    ds = fl.Dataset.zip(rows, fl.Dataset.from_tensor_slices(crops())).map(load, fl.AUTOTUNE).batch(32)
    return rate(ds.prefetch().as_numpy_iterator, PHOTOS)


def _crop_and_resize_tf(finish):
    import tensorflow as tf

    features = {"image": tf.io.FixedLenFeature((), tf.string), "label": tf.io.FixedLenFeature((), tf.int64)}

    def load(record, box):
        row = tf.io.parse_single_example(record, features)
        image = tf.io.decode_and_crop_jpeg(row["image"], box, 3, dct_method="INTEGER_ACCURATE")
        return finish(tf, tf.image.resize(image, (SIDE, SIDE))), row["label"]

    ds = tf.data.Dataset.zip(tf.data.TFRecordDataset(data.files("photos")), tf.data.Dataset.from_tensor_slices(crops()))
    return rate(ds.map(load, tf.data.AUTOTUNE).batch(32).prefetch(tf.data.AUTOTUNE).as_numpy_iterator, PHOTOS)


def crop_and_resize_tf_uint8():
    return _crop_and_resize_tf(lambda tf, image: tf.cast(image, tf.uint8))


def crop_and_resize_tf_float():
    return _crop_and_resize_tf(lambda tf, image: image)


def gzipped_clicks():
    return [
        kept(f"{Path(path).name}.gz", lambda file, path=path: file.write(gzip.compress(Path(path).read_bytes(), 6)))
        for path in data.files("clicks")
    ]


def gzip_tfrecord():
    import feedline as fl

    features = {name: fl.FixedLenFeature((), np.float32) for name in data.DENSE}
    features |= {name: fl.FixedLenFeature((), np.int64) for name in [*data.SPARSE, "label"]}
    ds = fl.TFRecordDataset(gzipped_clicks(), "GZIP", num_parallel_reads=4).parse_example(features).batch(512)
    return rate(ds.prefetch().as_numpy_iterator, CLICKS)


def _gzip_tfrecord_tf(reads):
    import tensorflow as tf

    features = {name: tf.io.FixedLenFeature((), tf.float32) for name in data.DENSE}
    features |= {name: tf.io.FixedLenFeature((), tf.int64) for name in [*data.SPARSE, "label"]}
    ds = tf.data.TFRecordDataset(gzipped_clicks(), "GZIP", num_parallel_reads=reads).batch(512)
    ds = ds.map(lambda records: tf.io.parse_example(records, features), tf.data.AUTOTUNE)
    return rate(ds.prefetch(tf.data.AUTOTUNE).as_numpy_iterator, CLICKS)


def gzip_tfrecord_tf_serial():
    return _gzip_tfrecord_tf(None)


def gzip_tfrecord_tf_parallel():
    return _gzip_tfrecord_tf(4)


def _clicks():
    import feedline as fl

    return list(fl.TFRecordDataset(data.files("clicks")[0]))


def _write_gzip(file, copies):
    with gzip.GzipFile(fileobj=file, mode="wb", compresslevel=1) as out:
        for _ in range(copies):
            with open(data.files("clicks")[0], "rb") as source:
                shutil.copyfileobj(source, out)


def _write_tar(file, copies):
    with tarfile.open(fileobj=file, mode="w", format=tarfile.GNU_FORMAT) as archive:
        for number, record in enumerate(_clicks()[:10_000] * copies):
            info = tarfile.TarInfo(f"{number:08}.example")
            info.size = len(record)
            archive.addfile(info, io.BytesIO(record))


def _write_recordio(file, copies):
    sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
    from recordio_writer import chunk

    records = _clicks()
    file.writelines([chunk(records[start : start + 1000]) for start in range(0, len(records), 1000)] * copies)


SOURCES = {
    "gzip": ("TFRecordDataset", _write_gzip),
    "tar": ("TarDataset", _write_tar),
    "recordio": ("RecordIODataset", _write_recordio),
}


def _sized_file(kind, copies):
    return kept(f"{kind}-x{copies}", lambda file: SOURCES[kind][1](file, copies))


def _seconds(kind, copies):
    import feedline as fl

    ds = getattr(fl, SOURCES[kind][0])(_sized_file(kind, copies)).batch(256)
    start = time.perf_counter()
    for _ in ds:
        pass
    return time.perf_counter() - start


def write_sized_files():
    return len([_sized_file(kind, copies) for kind in SOURCES for copies in (1, 10)])


def _time_growth(kind):
    isolated(write_sized_files)
    small, large = np.min([(_seconds(kind, 1), _seconds(kind, 10)) for _ in range(3)], axis=0)
    return large / small


def _memory_growth(kind):
    # In another process, so that writing them does not set this one's peak.
    isolated(write_sized_files)
    _seconds(kind, 1)
    before = peak_megabytes()
    _seconds(kind, 10)
    return peak_megabytes() - before


def gzip_time():
    return _time_growth("gzip")


def gzip_memory():
    return _memory_growth("gzip")


def tar_time():
    return _time_growth("tar")


def tar_memory():
    return _memory_growth("tar")


def recordio_time():
    return _time_growth("recordio")


def recordio_memory():
    return _memory_growth("recordio")


BENCHMARKS = [
    Ratio(
        "jpeg_crop_and_resize",
        crop_and_resize,
        {"tf.data uint8": crop_and_resize_tf_uint8, "tf.data float32": crop_and_resize_tf_float},
        1.3,
    ),
    Ratio(
        "gzip_tfrecord",
        gzip_tfrecord,
        {"tf.data serial": gzip_tfrecord_tf_serial, "tf.data parallel": gzip_tfrecord_tf_parallel},
        2.0,
    ),
    *[Bound(f"tenfold_{each.__name__}", each, at_most=12, unit="x") for each in (gzip_time, tar_time, recordio_time)],
    *[
        Bound(f"tenfold_{each.__name__}", each, at_most=5, unit=" MB more")
        for each in (gzip_memory, tar_memory, recordio_memory)
    ],
]
