"""The programs whose checkpoints, caches and indexes are kept in tests/golden/. They run in a copy of that folder.

Stored files stand for those on users' disks, so add cases and leave the old ones as they are.
"""

import os
from contextlib import contextmanager, suppress
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pytest

import feedline as fl
from feedline import Dataset

# Caches and indexes hold their data's absolute path and time of change. On Linux this is one absolute path wherever
# the working folder is, and `pin_times` puts back the times that git does not keep.
HERE = Path("/proc/self/cwd")
FEATURES = {"n": fl.FixedLenFeature((), np.int64), "tokens": fl.VarLenFeature(np.int64)}
FOLLOWING = 40


def pin_times():
    for path in Path("data").iterdir():
        os.utime(path, (1_700_000_000, 1_700_000_000))


def plain(value):
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, fl.Sparse):
        return plain(value.to_dense())
    if isinstance(value, np.ndarray | np.generic):
        return plain(value.tolist())
    if isinstance(value, tuple | list | Dataset | fl.Ragged):
        return [plain(item) for item in value]
    return value.decode("latin-1") if isinstance(value, bytes) else value


def take(elements, count=FOLLOWING):
    return plain(list(islice(elements, count)))


class Counting:
    def __init__(self):
        self.count = 0

    def __iter__(self):
        return self

    def __next__(self):
        self.count += 1
        return self.count

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def numbers():
    """A streamed input with a cursor of its own, which nothing after it can bypass."""
    return Dataset.range(40).shuffle(6, seed=1).filter(lambda x: x % 7)


def rows():
    return numbers().map(lambda x: np.full(x % 4 + 1, x))


def draw(x, rng):
    # Raw bits, which every version of NumPy gives alike.
    return x, rng.bit_generator.random_raw() % 1000


def fragile(x):
    return x + 0 // (int(x) % 5)


def doubtful(ds):
    return ds.map(fragile)


def many_files():
    """So many that their names do not all fit in a checkpoint."""
    return sorted(Path("data").glob("*.txt")) * 8


def read_line(file):
    return file.readline()


def many_features():
    return FEATURES | {f"absent_{n}": fl.FixedLenFeature((), np.int64, n) for n in range(12)}


def middle_share(ds):
    from feedline._sources.file_shares import share_of_files

    return ds._with(share_of_files(ds._plan, 1, 3)).repeat(4)


def text_lane(lane):
    return lane.share(fl.TextLineDataset("data/*.txt").shuffle_files(seed=1)).repeat(3).shuffle(3, seed=1)


def pictures():
    return fl.ImageFolder("data/pictures").repeat(4).shuffle(seed=1)


def augmented(ds):
    steps = fl.image.RandomResizedCrop(3), fl.image.RandomCrop(2), fl.image.RandomFlip(), fl.image.ColorJitter(0.3, 0.3)
    return ds.decode_images(*steps, channels=1, seed=2).map(lambda row: row["image"].ravel())


def joined():
    files = fl.train.string_input_producer("data/*.txt", num_epochs=2, seed=1)
    return fl.train.shuffle_batch_join([fl.TextLineDataset(files) for _ in range(2)], 2, 12, 4, seed=2)


DATASETS = {
    "range": lambda: Dataset.range(3, 40, 2),
    "counter": lambda: Dataset.counter(5, 3),
    "from_tensors": lambda: Dataset.from_tensors(np.arange(2)).repeat(9),
    "from_tensor_slices": lambda: Dataset.from_tensor_slices({"x": np.arange(12), "name": list("abcdefghijkl")}),
    "from_sequence": lambda: Dataset.from_sequence(list("abcdefghijkl")),
    "replayed generator": lambda: Dataset.from_generator(range, args=(12,)),
    "generator with state": lambda: Dataset.from_generator(Counting),
    "from_reader": lambda: Dataset.from_reader(lambda: iter(range(12))),
    "list_files": lambda: Dataset.list_files("data/*.txt", seed=1).map(os.path.basename).repeat(4),
    "zip": lambda: Dataset.zip(numbers(), Dataset.counter()),
    "sample_from_datasets": lambda: Dataset.sample_from_datasets([numbers(), Dataset.range(-3, 0)], [0.6, 0.4], 2),
    "mix": lambda: Dataset.mix({"a": numbers(), "b": Dataset.range(1, 9)}, {"a": 2, "b": 1}, size=abs),
    "mix by position": lambda: Dataset.mix({"a": numbers(), "b": Dataset.range(30).shuffle(seed=2)}).shard(2, 1),
    "choose_from_datasets": lambda: Dataset.choose_from_datasets([numbers(), numbers()], Dataset.range(2).repeat(9)),
    "from_lanes": lambda: Dataset.from_lanes(text_lane, 4).skip(1).shard(2, 1),
    "text": lambda: fl.TextLineDataset("data/*.txt", skip_header_lines=1),
    "text in parallel": lambda: fl.TextLineDataset("data/*.txt", num_parallel_reads=2),
    "shuffle_files": lambda: fl.TextLineDataset("data/*.txt").shuffle_files(seed=1).repeat(2),
    "shuffled row groups": lambda: fl.ParquetDataset(["data/table.parquet"] * 9).shuffle_files(seed=1),
    "share of text": lambda: middle_share(fl.TextLineDataset("data/*.txt", skip_header_lines=1).shuffle_files(seed=1)),
    "share of compressed text": lambda: middle_share(fl.TextLineDataset("data/lines.gz")),
    "share of json lines": lambda: middle_share(fl.JsonLinesDataset("data/table.jsonl")),
    "share of parquet": lambda: middle_share(fl.ParquetDataset("data/table.parquet").shuffle_files(seed=1)),
    "compressed text": lambda: fl.TextLineDataset("data/lines.gz"),
    "indexed text": lambda: fl.TextLineDataset("data/*.txt", index=True, index_dir="scratch").shuffle(seed=1),
    "fixed-length records": lambda: fl.FixedLengthRecordDataset("data/a.txt", 4).decode_raw(np.uint8),
    "tfrecord": lambda: fl.TFRecordDataset("data/examples.tfrecord").parse_example(FEATURES),
    "csv": lambda: fl.CsvDataset("data/table.csv"),
    "decode_csv": lambda: fl.TextLineDataset("data/table.csv").skip(1).decode_csv([0, ""]),
    "parquet": lambda: fl.ParquetDataset("data/table.parquet"),
    "filtered parquet": lambda: fl.ParquetDataset("data/table.parquet", filters=[("n", "not in", {3, 5, 8})]),
    "arrow": lambda: fl.ArrowDataset("data/table.arrow"),
    "json lines": lambda: fl.JsonLinesDataset("data/table.jsonl"),
    "tar": lambda: fl.TarDataset("data/samples.tar.gz"),
    "json columns": lambda: fl.JsonLinesDataset("data/table.jsonl", columns=["n", "absent"]),
    "own records": lambda: fl.RecordDataset("data/*.txt", read_line),
    "indexed own records": lambda: fl.RecordDataset("data/*.txt", read_line, index=True, index_dir="scratch").shuffle(
        seed=1
    ),
    "recordio": lambda: fl.RecordIODataset("data/records.recordio"),
    "map and prefetch": lambda: numbers().map(lambda x: -x, 2).prefetch(3),
    "vectorized map": lambda: numbers().map(np.negative, vectorized=True),
    "random_map": lambda: numbers().random_map(draw, seed=2),
    "image folder": lambda: pictures().map(lambda row: row["label"]),
    "decode_images": lambda: augmented(pictures()),
    "batch": lambda: numbers().batch(3),
    "unbatch": lambda: rows().unbatch(),
    "padded_batch": lambda: rows().padded_batch(3),
    "ragged_batch": lambda: rows().ragged_batch(3),
    "shuffle": lambda: numbers().shuffle(4, seed=2),
    "draining shuffle": lambda: numbers().shuffle(100, seed=2),
    "unseeded shuffle": lambda: numbers().shuffle(4),
    "unseeded fixed shuffle": lambda: Dataset.range(20).shuffle(4, reshuffle_each_iteration=False),
    "whole shuffle": lambda: Dataset.range(33).shuffle(seed=2),
    "repeat": lambda: numbers().take(3).repeat(4),
    "shard": lambda: numbers().shard(3, 1, drop_remainder=True),
    "indexed shard": lambda: Dataset.range(40).shuffle(seed=2).shard(2, 1).batch(2),
    "interleave": lambda: numbers().interleave(lambda x: Dataset.range(x, x + x % 4).shuffle(2, seed=2), 3, 2),
    "flat_map": lambda: rows().flat_map(Dataset.from_tensor_slices),
    "skip and take": lambda: Dataset.range(40).filter(lambda x: x % 3).skip(4).take(12),
    "take_while": lambda: numbers().take_while(lambda x: x < 30),
    "enumerate": lambda: numbers().enumerate(10),
    "concatenate": lambda: Dataset.range(3).concatenate(numbers()),
    "scan": lambda: numbers().scan(0, lambda total, x: (total + x, total)),
    "window": lambda: numbers().window(3, 2),
    "sliding_window": lambda: numbers().sliding_window(3, 2),
    "vectorized filter": lambda: numbers().filter(lambda x: x % 3 > 0, vectorized=True),
    "fill_missing": lambda: numbers().map(lambda x: {"x": x if x % 3 else None}).fill_missing({"x": -1}),
    "unique": lambda: numbers().map(lambda x: x // 2).unique(),
    "group_by_window": lambda: numbers().group_by_window(lambda x: x % 3, lambda _, group: group.batch(2), 4),
    "bucket_by_sequence_length": lambda: rows().bucket_by_sequence_length(len, [3], [3, 2]),
    "rebatch": lambda: rows().ragged_batch(4).rebatch([3, 2]),
    "pad_last_batch": lambda: numbers().pad_last_batch(3),
    "get_single_element": lambda: numbers().map(lambda x: Dataset.range(x + 1).batch(50).get_single_element()),
    "rejection_resample": lambda: numbers().rejection_resample(lambda x: x % 2, [0.4, 0.6], seed=2),
    "resampling known shares": lambda: numbers().rejection_resample(lambda x: x % 2, [0.4, 0.6], [0.5, 0.5], seed=2),
    "assert_cardinality": lambda: numbers().assert_cardinality(34),
    "pack": lambda: rows().pack(7),
    "pack whole": lambda: rows().pack(3, split=False, window=7, too_long="split"),
    "batch_by_size": lambda: rows().batch_by_size(8, window=7, multiple_of=2),
    "max_wait": lambda: rows().bucket_by_sequence_length(len, [2.5], [3, 4], max_wait=4),
    "vectorized batches": lambda: numbers().map(np.negative, vectorized=True, batch_size=4),
    "some padding values": lambda: rows().map(lambda row: {"a": row, "b": row}).padded_batch(2, None, {"b": -1}),
    "token windows": lambda: fl.TokenDataset("data/tokens.bin", 3, stride=2),
    "token sequences": lambda: fl.TokenDataset("data/tokens.bin").shuffle(seed=1),
    "split": lambda: Dataset.range(40).split([0.5, 0.5], seed=2)[1],
    "split by key": lambda: numbers().split([0.5, 0.5], key=int)[0],
    "cache": lambda: Dataset.range(1100).filter(lambda x: x % 100).cache().filter(lambda x: x > 1070),
    "ignore_errors": lambda: numbers().map(lambda x: 60 // (int(x) % 5)).ignore_errors(),
    "with_epoch": lambda: Dataset.zip(numbers().with_epoch(2), numbers()).with_epoch(3),
    "shuffle_batch_join": joined,
    "drops in two maps": lambda: doubtful(doubtful(numbers()).map(lambda x: x + 1, 2)).ignore_errors(),
    "drops before a batch": lambda: doubtful(numbers()).batch(3).ignore_errors(),
    "drops before a buffer": lambda: doubtful(numbers()).shuffle(2, seed=3).ignore_errors(),
    "drops before a shard": lambda: doubtful(Dataset.range(60)).skip(2).shard(2, 1).ignore_errors(),
    "drops in a filter": lambda: numbers().filter(fragile).ignore_errors(),
    "drops in a scan": lambda: numbers().scan(0, lambda total, x: (total + fragile(x), total)).ignore_errors(),
    "drops in a zip": lambda: Dataset.zip(doubtful(Dataset.range(30)).skip(2), doubtful(numbers())).ignore_errors(),
    "drops by position": lambda: doubtful(Dataset.range(30)).shuffle(seed=2).ignore_errors(),
    "drops of whole batches": lambda: doubtful(Dataset.range(60)).batch(2).shuffle(seed=2).ignore_errors(),
    "drops in children": lambda: numbers().interleave(lambda x: doubtful(Dataset.range(fragile(x))), 2).ignore_errors(),
    "drops in buckets": lambda: rows().bucket_by_sequence_length(lambda r: fragile(r[0]), [9], [2, 2]).ignore_errors(),
    "drops up to a limit": lambda: doubtful(Dataset.range(40)).ignore_errors(max_errors=8, exceptions=ArithmeticError),
    "files as children": lambda: Dataset.list_files("data/*.txt", seed=1).interleave(fl.TextLineDataset, 2),
    "many files": lambda: fl.TextLineDataset(many_files()).skip(20),
    "many features": lambda: fl.TFRecordDataset("data/examples.tfrecord").parse_example(many_features()),
    "repeat in children": lambda: numbers().flat_map(lambda x: fl.TextLineDataset("data/b.txt").repeat(2)),
    "padding values": lambda: rows().map(lambda row: {"a": row}).padded_batch(2, {"a": [5]}, {"a": -1}),
}

# Each takes a `datasets.Dataset`, so their states are stored and tested in tests/frameworks.
HUGGING_FACE = {
    "table": lambda table: Dataset.from_huggingface(table.shuffle(seed=1)).shuffle(seed=2),
    "stream": lambda table: Dataset.from_huggingface(table.to_iterable_dataset(3)),
    "replayed stream": lambda table: Dataset.from_huggingface(table.to_iterable_dataset(3).shuffle(1, buffer_size=4)),
}


class Program(NamedTuple):
    """`begin` runs up to the checkpoint of `saved`, and `go_on` gives what follows it."""

    saved: Any
    begin: Any
    go_on: Any


def rest_and_next_epoch(iterator):
    rest = take(iterator)
    iterator.next_epoch()
    return [rest, take(iterator, 5)]


def one_shot(make_dataset):
    def program():
        iterator = iter(make_dataset())
        return Program(iterator, lambda: take(iterator, 5), lambda: rest_and_next_epoch(iterator))

    return program


def initializable():
    count = fl.placeholder(np.int64, shape=(), name="count")
    iterator = Dataset.range(count).shuffle(4).make_initializable_iterator()

    def run(size, steps):
        iterator.initialize({count: size})
        return take(iterator, steps)

    return Program(iterator, lambda: [run(5, 5), run(12, 5)], lambda: [take(iterator), run(6, 6)])


def reinitializable():
    iterator = fl.Iterator.from_structure(np.int64, ())
    train, validate = iterator.make_initializer(numbers()), iterator.make_initializer(Dataset.range(9).shuffle(3))

    def run(initializer):
        initializer()
        return take(iterator, 5)

    return Program(iterator, lambda: [run(train), run(validate)], lambda: [take(iterator), run(train), run(validate)])


def feedable():
    handle = fl.placeholder(str)
    iterator = fl.Iterator.from_string_handle(handle)
    members = {"golden train": iter(numbers()), "golden validation": iter(Dataset.counter(100))}
    members = {member.string_handle(name): member for name, member in members.items()}

    def alternate():
        return plain([iterator.get_next({handle: each}) for each in list(members) * 4])

    return Program(iterator, alternate, lambda: [take(iterator, 2), alternate()])


def loading(batches, steps=15):
    # Chained, so that the program that saved stays in its epoch, as the one that restores does.
    epochs = chain.from_iterable(repeat(batches))
    return Program(batches, lambda: take(epochs, steps), lambda: take(epochs, 15))


def loader(make_dataset, steps=15, **options):
    return lambda: loading(fl.DataLoader(make_dataset(), batch_size=3, **options), steps)


def torch_loader(make_arguments):
    def program():
        torch = pytest.importorskip("torch")
        return loading(fl.torch.DataLoader(batch_size=3, collate_fn=plain, **make_arguments(torch.utils.data)))

    return program


def with_distributed_sampler(data):
    sampler = data.DistributedSampler(range(40), 2, 1, shuffle=False)
    return {"dataset": range(40), "sampler": sampler}


def with_iterable(data):
    class Letters(data.IterableDataset):
        def __iter__(self):
            return iter("abcdefghijklmnopqrst")

    return {"dataset": Letters()}


def on_a_device():
    pytest.importorskip("torch")
    return numbers().batch(2).apply(fl.torch.to_device("cpu")).map(np.asarray)


def paddle_reader():
    shuffled = fl.reader.shuffle(fl.reader.chain(lambda: range(9), fl.reader.creator.text_file("data/a.txt")), 4, 1)
    iterator = fl.reader.batch(fl.reader.map_readers(str, shuffled), 2)()
    return Program(iterator, lambda: take(iterator, 3), lambda: take(iterator))


PROGRAMS = {name: one_shot(make_dataset) for name, make_dataset in DATASETS.items()} | {
    "initializable iterator": initializable,
    "reinitializable iterator": reinitializable,
    "feedable iterator": feedable,
    "shuffling loader": loader(lambda: list(range(20)), shuffle=True),
    "loader with a sampler": loader(lambda: list(range(20)), sampler=range(19, 0, -1), seed=1),
    "loader of a dataset": loader(numbers),
    "reader": paddle_reader,
    "loader before its first batch": loader(lambda: list(range(20)), steps=0, shuffle=True),
    "loader with workers": loader(lambda: list(range(20)), shuffle=True, num_workers=2, seed=1),
    "loader of a mapped shard": loader(lambda: numbers().shard(2, 1).map(abs), seed=1),
    "loader that drops errors": loader(lambda: doubtful(numbers()).ignore_errors()),
    "torch loader": torch_loader(lambda _: {"dataset": range(20), "shuffle": True, "seed": 1}),
    "torch loader with a sampler": torch_loader(with_distributed_sampler),
    "torch loader of an iterable": torch_loader(with_iterable),
    "to_device": one_shot(on_a_device),
}


def saver():
    iterator, counting = iter(numbers()), Counting()
    pairs = zip(iterator, counting, strict=False)
    return Program(fl.Saver({"data": iterator, "model": counting}), lambda: take(pairs, 5), lambda: take(pairs))


@contextmanager
def started(make_program):
    program = make_program()
    try:
        yield program
    finally:
        with suppress(AttributeError):
            program.saved.close()


def cached(calls):
    """Datasets on disk caches, with every kind of column. `calls` gains an item for each element that is computed."""

    def widen(line):
        calls.append(line)
        n = int(line[1:])
        return {"text": line, "bytes": line.encode(), "pair": (n / 2, np.full(n % 3, n)), "any": n % 2 or None}

    def irregular(n):
        calls.append(n)
        return own_types(int(n))

    def noted(x):
        calls.append(x)
        return x

    names = Dataset.range(12).map("n{}".format)
    repeated = fl.TextLineDataset([HERE / path for path in many_files()] * 7, num_parallel_reads=2)
    files = Dataset.list_files(HERE / "data" / "*.txt", shuffle=False).interleave(fl.TextLineDataset, 2)
    return {
        "range": names.map(widen).cache("caches/range.cache", version=3),
        "arrays": Dataset.from_tensor_slices(np.arange(12)).map("n{}".format).map(widen).cache("caches/arrays.cache"),
        "files": files.map(widen).cache("caches/files.cache"),
        "own types": Dataset.range(4).map(irregular).cache("caches/own-types.cache"),
        "ragged source": Dataset.from_tensor_slices(own_types(3)["ragged"]).map(noted).cache("caches/ragged.cache"),
        "sparse source": Dataset.from_sequence([own_types(3)]).map(noted).cache("caches/sparse.cache"),
        "dropping": doubtful(Dataset.range(12).map(noted)).cache("caches/dropping.cache").ignore_errors(),
        "many files": repeated.map(noted).cache("caches/many-files.cache").skip(1200),
    }


def own_types(n):
    """Batches as users pickle them. A pickle names the module of each class."""
    ragged = fl.Ragged(np.arange(n + 2), [0, n, n + 2])
    return {"ragged": ragged, "nested": fl.Ragged(ragged, [0, 2]), "sparse": fl.Sparse([n, 0.5], [2, 0], [0, 1, 2], 3)}


def indexed():
    options = {"index": True, "index_dir": "indexes"}
    datasets = {
        "tfrecord": fl.TFRecordDataset(HERE / "data/examples.tfrecord", **options).parse_example(FEATURES),
        "text": fl.TextLineDataset(HERE / "data/a.txt", skip_header_lines=1, **options),
        "json lines": fl.JsonLinesDataset(HERE / "data/table.jsonl", **options),
    }
    return {name: ds.shuffle(seed=1) for name, ds in datasets.items()}
