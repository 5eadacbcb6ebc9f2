"""Random pipelines of integers, as plain data, and how to build each with Feedline.

A pipeline is `(operator, input, *arguments)`, where the input is None for a source. `model.py` gives their meaning.
"""

import threading
import warnings
from contextlib import contextmanager
from functools import partial
from unittest import mock

import numpy as np
from hypothesis import strategies as st
from pictures import png
from reuse import LENGTHS, WAYS, reusing, write_on_this_thread

import feedline as fl
from feedline.iterators.runtime.pacing import Pacer

D = fl.Dataset


@contextmanager
def block_size(rows):
    """Makes every stage work on `rows` at a time, in place of the sizes that it would measure."""

    def fixed(pacer, *_):
        pacer.rows = rows

    original = Pacer.__init__
    with (
        mock.patch.object(Pacer, "observe", fixed),
        mock.patch.object(Pacer, "__init__", lambda pacer, *args: (original(pacer, *args), fixed(pacer))[0]),
    ):
        yield


def checksum(values):
    """One integer that depends on every value and its place."""
    return sum((place + 1) * int(value) for place, value in enumerate(np.ravel(values))) % 1009 + 1009 * len(values)


def row_checksum(row):
    return checksum(list(row.values()))


def tokens(x):
    return [int(x) + 1 + offset for offset in range(int(x) % 5)]


def size_of(x):
    return int(x) % 4


def ramp(x):
    """A picture of eight pixels in a row, which count up from `x % 200`."""
    return png(np.arange(8).reshape(1, 8, 1) + int(x) % 200, 8, 0)


def fail_on_multiples(k):
    def function(x):
        if x % k == 0:
            raise ArithmeticError(x)
        return x

    return function


_buffers = threading.local()


def child(kind, x, workers=None):
    length = int(x) % 7
    numbers = D.range(10 * int(x), 10 * int(x) + length)
    if kind == "refilled":
        buffer = vars(_buffers).setdefault("array", np.zeros(7, np.int64))
        buffer[:length] = range(10 * int(x), 10 * int(x) + length)
        return D.from_tensor_slices(buffer[:length])
    return numbers if kind == "plain" else numbers.map(int, workers) if kind == "mapped" else numbers.shuffle(3, seed=1)


def build(pipeline, folder, workers=None):
    with warnings.catch_warnings(action="ignore"):
        return _build(pipeline, folder, workers)


def _build(pipeline, folder, workers):
    name, source, *args = pipeline
    if source is None:
        return _source(name, folder, *args)
    ds = _build(source, folder, workers)
    others = [_build(arg, folder, workers) for arg in args if isinstance(arg, tuple)]
    a, b, c, d = [*args, None, None, None, None][:4]
    operators = {
        "map": lambda: ds.map(lambda x: (x * 3 + a) % 101, workers),
        "vectorized": lambda: ds.map(lambda x: (x * 3 + a) % 101, workers, vectorized=True),
        "vectorized_in_batches": lambda: ds.map(lambda x: (x * 3 + a) % 101, workers, vectorized=True, batch_size=b),
        "random_map": lambda: ds.random_map(lambda x, rng: x + int(rng.integers(50)), a, workers),
        "decode_images": lambda: (
            ds.map(ramp)
            .decode_images(fl.image.RandomCrop(1), key=None, channels=1, seed=a, num_parallel_calls=workers)
            .map(lambda pixel: pixel.item())
        ),
        "ignore_errors": lambda: ds.map(fail_on_multiples(a), workers).ignore_errors(),
        "reuse": lambda: ds.map(partial(write_on_this_thread, a, b, c)).map(reusing(a, b)[1]),
        "filter": lambda: ds.filter(lambda x: x % a),
        "vectorized_filter": lambda: ds.filter(lambda x: x % a != 0, vectorized=True),
        "fill_missing": lambda: ds.map(lambda x: int(x) if x % a else None).fill_missing(b),
        "sliding_window": lambda: ds.sliding_window(a, b).map(checksum),
        "take": lambda: ds.take(a),
        "skip": lambda: ds.skip(a),
        "take_while": lambda: ds.take_while(lambda x: x != a),
        "shard": lambda: ds.shard(a, b % a, drop_remainder=c),
        "shuffle": lambda: ds.shuffle(a, b, c),
        "permute": lambda: ds.shuffle(seed=a),
        "repeat": lambda: ds.repeat(a),
        "forever": lambda: ds.repeat().take(a),
        "prefetch": lambda: ds.prefetch(a) if workers else ds,
        "cache": lambda: ds.cache(),
        "unique": lambda: ds.unique(),
        "split": lambda: ds.split([0.3, 0.7], a)[b],
        "split_by_key": lambda: ds.split([0.3, 0.7], a, key=lambda x: x)[b],
        "enumerate": lambda: ds.enumerate(a).map(lambda i, x: i * 7 + x),
        "scan": lambda: ds.scan(a, lambda total, x: ((total + x) % 97, total)),
        "batch": lambda: ds.batch(a, b).map(checksum),
        "fused": lambda: _fused(ds, a, b, c, workers),
        "unbatch": lambda: ds.batch(a, b).unbatch(),
        "rebatch": lambda: ds.batch(a).rebatch(b, c).map(checksum),
        "pad_last_batch": lambda: ds.batch(a).pad_last_batch(a).map(lambda rows, mask: checksum([rows, mask])),
        "single": lambda: ds.map(lambda x: D.range(x, x + a).batch(a).map(checksum).get_single_element()),
        "resample": lambda: ds.rejection_resample(lambda x: x % 3, [1, 3, 0], b, a).map(lambda kind, x: kind + x),
        "assert_cardinality": lambda: (ds + D.range(a)).take(a).assert_cardinality(a),
        "padded_batch": lambda: ds.map(tokens).padded_batch(a, padding_values=-1).map(checksum),
        "ragged_batch": lambda: ds.map(tokens).ragged_batch(a).unbatch().map(checksum),
        "pack": lambda: ds.map(tokens).pack(a, drop_remainder=b).map(row_checksum),
        "pack_whole": lambda: ds.map(tokens).pack(a, split=False, window=b, too_long=c).map(row_checksum),
        "batch_by_size": lambda: (
            ds.map(tokens).batch_by_size(a, window=b, max_batch_size=c, multiple_of=d).map(checksum)
        ),
        "window": lambda: ds.window(a, b, c, d).map(lambda window: checksum(list(window))),
        "group": lambda: ds.group_by_window(lambda x: x % a, lambda key, window: window.map(lambda x: x + key), b),
        "bucket": lambda: ds.map(tokens).bucket_by_sequence_length(len, [1.5, 4], [a, b, 2], max_wait=c).map(checksum),
        "flat_map": lambda: ds.flat_map(lambda x: child(a, x, workers)),
        "interleave": lambda: ds.interleave(lambda x: child(a, x), b, c, workers),
        "lanes": lambda: _lanes(ds, *args, workers),
        "concatenate": lambda: ds + others[0],
        "zip": lambda: D.zip(ds, others[0]).map(lambda x, y: x * 5 + y),
        "sample": lambda: D.sample_from_datasets([ds, others[0]], [1, 2], b, c),
        "mix": lambda: D.mix(
            {"a": ds + D.range(1), "b": others[0] + D.range(1)},
            {"a": b, "b": 2},
            size=size_of if c else None,
            stop_on_empty_dataset=d,
        ),
        "choose": lambda: D.choose_from_datasets([ds, others[0]], D.from_sequence(b), c),
    }
    return operators[name]()


def _fused(ds, batch_size, drop_remainder, vectorized, workers):
    """Maps that share a job, with results so large that it makes their batches too."""
    large = ds.map(lambda x: x + 1, workers).map(lambda x: {"x": x, "wide": np.full(33_000, x)}, workers)
    batches = large.map(lambda row: row, workers, vectorized=vectorized).batch(batch_size, drop_remainder)
    return batches.map(lambda batch: checksum(batch["x"] + batch["wide"][:, -1]))


def _lanes(ds, count, buffer_size, skip, ranks, rank, workers):
    """`skip(0)` keeps files from being cut by their bytes, and `filter` ends the stages that count turns."""
    lanes = D.from_lanes(lambda lane: lane.share(ds.skip(0)).map(int, workers).shuffle(buffer_size, seed=9), count)
    drawn = lanes.random_map(lambda x, rng: x + int(rng.integers(50)), 9, workers)
    return drawn.skip(skip).take(50).shard(ranks, rank % ranks).filter(lambda _: True)


def _source(name, folder, length, *args):
    values = list(range(length))
    if name == "files":
        count, reads, shuffled = args
        paths = [folder / f"{length}-{count}-{number}.tfrecord" for number in range(count)]
        for number, path in enumerate(paths):
            if not path.exists():
                with fl.TFRecordWriter(path, "GZIP" if number == 2 else None) as writer:
                    for value in values[number::count]:
                        writer.write(fl.encode_example({"x": value}))
        records = fl.TFRecordDataset(paths, num_parallel_reads=reads)
        rows = (records.shuffle_files(7) if shuffled else records).parse_example(
            {"x": fl.FixedLenFeature((), np.int64)}
        )
        return rows.map(lambda row: row["x"])
    if name == "token_file":
        path = folder / f"{length}.bin"
        if not path.exists():
            np.arange(length + 1, dtype=np.int64).tofile(path)
        return fl.TokenDataset(path, 2, dtype=np.int64, stride=1).map(lambda window: window[0])
    if name == "image_folder":
        root = folder / f"pictures-{length}"
        for value in range(0 if root.exists() else length + 1):
            (root / str(value // 10)).mkdir(parents=True, exist_ok=True)
            (root / str(value // 10) / f"{value % 10}.png").write_bytes(b"%d" % (value % 10))
        return fl.ImageFolder(root).map(lambda row: 10 * row["label"] + int(row["image"])).take(length)
    sources = {
        "range": lambda: D.range(length),
        "counter": lambda: D.counter().take(length),
        "slices": lambda: D.from_tensor_slices(np.array(values, np.int64)),
        "sequence": lambda: D.from_sequence(values),
        "generator": lambda: D.from_generator(lambda: values),
    }
    return sources[name]()


def indexable(pipeline):
    name, source, *args = pipeline
    if source is None:
        return name in ("range", "counter", "slices", "sequence", "token_file", "image_folder")
    keeps = ("map", "vectorized", "random_map", "take", "skip", "shard", "permute", "repeat", "forever", "prefetch")
    keeps += ("decode_images", "fill_missing", "sliding_window")
    others = all(indexable(arg) for arg in args if isinstance(arg, tuple))
    return (
        name
        in (
            *keeps,
            "fused",
            "split",
            "enumerate",
            "batch",
            "padded_batch",
            "concatenate",
            "zip",
            "vectorized_in_batches",
        )
        and indexable(source)
        and others
    )


def order_varies(pipeline):
    name, source, *args = pipeline
    if source is None or name == "cache":
        return name == "files" and args[3]
    here = name in ("permute", "resample", "sample", "lanes") or (name == "shuffle" and args[2]) or "shuffled" in args
    return here or order_varies(source) or any(order_varies(arg) for arg in args if isinstance(arg, tuple))


small, size, seed, flag = st.integers(0, 12), st.integers(1, 5), st.integers(0, 2), st.booleans()
kinds = st.sampled_from(["plain", "mapped", "shuffled", "refilled"])

sources = st.one_of(
    st.tuples(st.sampled_from(["range", "counter", "slices", "sequence", "generator"]), st.none(), st.integers(0, 40)),
    st.tuples(st.sampled_from(["token_file", "image_folder"]), st.none(), st.integers(0, 40)),
    st.tuples(st.just("files"), st.none(), st.integers(0, 40), st.integers(1, 3), st.sampled_from([None, 2]), flag),
)

ARGUMENTS = {
    "map": (small,),
    "vectorized": (small,),
    "vectorized_in_batches": (small, size),
    "random_map": (seed,),
    "decode_images": (seed,),
    "ignore_errors": (st.integers(2, 5),),
    "reuse": (st.sampled_from(list(WAYS)), st.sampled_from(LENGTHS), size),
    "filter": (st.integers(2, 4),),
    "vectorized_filter": (st.integers(2, 4),),
    "fill_missing": (st.integers(2, 4), small),
    "sliding_window": (size, size),
    "take": (st.integers(0, 30),),
    "skip": (small,),
    "take_while": (st.integers(5, 30),),
    "shard": (size, small, flag),
    "shuffle": (st.sampled_from([1, 2, 3, 5, 8, 50]), seed, flag),
    "permute": (seed,),
    "repeat": (st.integers(0, 3),),
    "forever": (st.integers(0, 50),),
    "prefetch": (st.sampled_from([fl.AUTOTUNE, 1, 4]),),
    "cache": (),
    "unique": (),
    "split": (seed, st.integers(0, 1)),
    "split_by_key": (seed, st.integers(0, 1)),
    "enumerate": (small,),
    "scan": (small,),
    "batch": (size, flag),
    "fused": (size, flag, flag),
    "unbatch": (size, flag),
    "rebatch": (size, st.lists(size, min_size=1, max_size=3), flag),
    "pad_last_batch": (size,),
    "single": (size,),
    "resample": (seed, st.sampled_from([None, [2, 1, 1]])),
    "assert_cardinality": (st.integers(0, 30),),
    "padded_batch": (size,),
    "ragged_batch": (size,),
    "pack": (size, flag),
    "pack_whole": (st.integers(1, 7), st.integers(1, 12), st.sampled_from(["truncate", "split", "drop"])),
    "batch_by_size": (st.integers(6, 14), st.integers(1, 12), st.none() | size, st.integers(1, 3)),
    "window": (size, size, st.integers(1, 3), flag),
    "group": (size, size),
    "bucket": (size, size, st.none() | st.integers(0, 8)),
    "flat_map": (kinds,),
    "interleave": (kinds, size, size),
    "lanes": (size, size, small, st.integers(1, 3), small),
    "concatenate": (None,),
    "zip": (None,),
    "sample": (None, seed, flag),
    "mix": (None, size, flag, flag),
    "choose": (None, st.lists(st.integers(0, 1), max_size=40), flag),
}


@st.composite
def pipelines(draw, depth=5, names=tuple(ARGUMENTS), last=None):
    """Up to `depth` operators out of `names`, and then `last`."""
    pipeline = draw(sources)
    for name in [*draw(st.lists(st.sampled_from(names), max_size=depth)), *([last] if last else [])]:
        if (name == "permute" and not indexable(pipeline)) or (name == "split" and order_varies(pipeline)):
            pipeline = ("slices", None, draw(st.integers(0, 40)))
        arguments = [draw(pipelines(depth // 2, names) if kind is None else kind) for kind in ARGUMENTS[name]]
        pipeline = (name, pipeline, *arguments)
        if name in ("flat_map", "interleave", "repeat"):
            pipeline = ("take", pipeline, 60)
    return pipeline
