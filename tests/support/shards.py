"""Small files of numbered records."""

import numpy as np

import feedline as fl

FEATURES = {"x": fl.FixedLenFeature((), np.int64)}


def write_shards(folder, counts, compression_type=None):
    """TFRecord files of Examples whose `x` counts from 0 across the files."""
    folder.mkdir(exist_ok=True)
    paths, numbers = [], iter(range(sum(counts)))
    for shard, count in enumerate(counts):
        paths.append(str(folder / f"part-{shard:04}.tfrecord"))
        with fl.TFRecordWriter(paths[-1], compression_type) as writer:
            for _ in range(count):
                writer.write(fl.encode_example({"x": next(numbers)}))
    return paths


def values(records):
    return records.parse_example(FEATURES).map(lambda row: int(row["x"]))


def plain(elements):
    """Elements as nested Python lists and numbers, for comparing with literals."""
    return [_plain(element) for element in elements]


def _plain(value):
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return tuple(map(_plain, value))
    if isinstance(value, fl.Dataset):
        return plain(value)
    return value.to_list() if isinstance(value, fl.Ragged) else value.tolist() if hasattr(value, "tolist") else value
