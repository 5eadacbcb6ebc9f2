"""What a type checker must conclude. test_types.py checks this file, where an `ignore` that is not needed fails."""

import json
import pickle
from typing import Any, BinaryIO, NamedTuple, assert_type

import numpy as np
from numpy.typing import NDArray

import feedline as fl
from feedline import Dataset


class Point(NamedTuple):
    x: float
    y: float


def repeated(text: str, times: int) -> str:
    return text * times


def jittered(point: Point, rng: np.random.Generator) -> float:
    return point.x + rng.random()


def read_point(file: BinaryIO) -> Point | None:
    line = file.readline()
    return Point(*json.loads(line)) if line else None


Row = dict[str, Any]
numbers = Dataset.range(4)
words = Dataset.from_sequence(["tea", "rice"])
lengths = words.map(len)
pairs = Dataset.zip(words, lengths)
points = Dataset.from_generator(lambda: [Point(0.0, 1.0)])
unknown = Dataset.from_tensor_slices((["a"], [2]))

# Sources
assert_type(numbers, Dataset[np.int64])
assert_type(words, Dataset[str])
assert_type(points, Dataset[Point])
assert_type(unknown, Dataset[Any])
assert_type(Dataset.from_tensor_slices({"x": np.zeros(3)}), Dataset[dict[str, Any]])
assert_type(Dataset.from_tensor_slices(["a.txt"]), Dataset[str])
assert_type(Dataset.from_lanes(lambda lane: lane.share(words), 2), Dataset[str])

# Combining
assert_type(pairs, Dataset[tuple[str, int]])
assert_type(Dataset.zip((words, lengths)), Dataset[tuple[str, int]])
assert_type(Dataset.zip(words, lengths, points), Dataset[tuple[str, int, Point]])
assert_type(Dataset.zip({"word": words, "length": lengths}), Dataset[dict[str, Any]])
assert_type(words + lengths, Dataset[str | int])
assert_type(Dataset.mix({"a": words, "b": words}), Dataset[str])
assert_type(Dataset.sample_from_datasets([words, words]), Dataset[str])

# Functions. Only a plain tuple is unpacked.
assert_type(lengths, Dataset[int])
assert_type(pairs.map(repeated, 2, executor="thread"), Dataset[str])
assert_type(pairs.map(lambda word, length: (length, word)), Dataset[tuple[int, str]])
assert_type(points.map(lambda point: point.y), Dataset[float])
assert_type(unknown.map(repeated), Dataset[str])
assert_type(unknown.map(lambda word, times: len(word)), Dataset[int])
assert_type(numbers.map(np.negative, vectorized=True), Dataset[Any])
assert_type(points.random_map(jittered), Dataset[float])
assert_type(pairs.random_map(lambda word, length, rng: rng.random()), Dataset[float])
assert_type(pairs.take_while(lambda word, length: length < 4), Dataset[tuple[str, int]])
assert_type(words.filter(str.islower), Dataset[str])
assert_type(pairs.filter(lambda word, length: length < 4), Dataset[tuple[str, int]])
assert_type(points.filter(lambda point: point.x > 0), Dataset[Point])
assert_type(unknown.filter(repeated), Dataset[Any])
assert_type(numbers.filter(lambda batch: batch[:] > 1, vectorized=True), Dataset[np.int64])
assert_type(words.flat_map(lambda word: Dataset.range(len(word))), Dataset[np.int64])
assert_type(pairs.interleave(lambda word, length: Dataset.from_sequence([word]), 2), Dataset[str])
assert_type(words.scan(0, lambda count, word: (count + 1, word.encode())), Dataset[bytes])
assert_type(words.apply(lambda ds: ds.map(str.encode)), Dataset[bytes])

# Order, batches and results
assert_type(words.cache().shuffle(8, seed=0).repeat(2).shard(2, 0).take(5).prefetch().with_epoch(1), Dataset[str])
assert_type(words.split([0.5, 0.5])[0], Dataset[str])
assert_type(words.enumerate(), Dataset[tuple[np.int64, str]])
assert_type(numbers.batch(2), Dataset[NDArray[np.int64]])
assert_type(words.map(lambda word: {"word": word}).batch(2), Dataset[dict[str, Any]])
assert_type(unknown.batch(2), Dataset[Any])
assert_type(numbers.sliding_window(2), Dataset[NDArray[np.int64]])
assert_type(words.map(lambda word: {"word": word}).sliding_window(2), Dataset[Row])
assert_type(unknown.sliding_window(2), Dataset[Any])
assert_type(iter(words), fl.Iterator[str])
assert_type(next(iter(pairs)), tuple[str, int])
assert_type(words[0], str)
assert_type(words.reduce(0, lambda total, word: total + len(word)), int)


def file_sources(path: str, flag: bool, encoding: str | None) -> None:
    assert_type(fl.TFRecordDataset(path, "GZIP", index=True, on_corrupt="skip")[0], bytes)
    assert_type(fl.TFRecordDataset(path, with_keys=True)[0], tuple[str, bytes])
    assert_type(fl.TFRecordDataset(path, with_keys=flag)[0], Any)
    assert_type(fl.TextLineDataset(path).shuffle_files(), Dataset[str])
    assert_type(fl.TextLineDataset(path, with_keys=True).map(lambda key, line: line), Dataset[str])
    assert_type(fl.TextLineDataset(path, encoding=None)[0], bytes)
    assert_type(fl.TextLineDataset(path, encoding=None, with_keys=True)[0], tuple[str, bytes])
    assert_type(fl.TextLineDataset(path, encoding=encoding).map(len), Dataset[int])
    assert_type(fl.FixedLengthRecordDataset(path, 8)[0], bytes)
    assert_type(fl.FixedLengthRecordDataset(path, 8, with_keys=True)[0], tuple[str, bytes])
    assert_type(fl.RecordIODataset(path)[0], bytes)
    assert_type(fl.RecordIODataset(path, with_keys=True)[0], tuple[str, bytes])
    assert_type(fl.RecordDataset(path, read_point)[0], Point)
    assert_type(fl.RecordDataset(path, read_point, with_keys=True)[0], tuple[str, Point])
    assert_type(fl.RecordDataset(path, pickle.load)[0], Any)
    assert_type(fl.TarDataset(path)[0], Row)
    assert_type(fl.TarDataset(path, with_keys=True)[0], tuple[str, Row])
    assert_type(fl.TokenDataset(path, 8)[0], NDArray[Any])
    assert_type(fl.TokenDataset(path, with_keys=True)[0], tuple[str, NDArray[Any]])
    assert_type(fl.JsonLinesDataset(path, columns=["text"])[0], Row)
    assert_type(fl.JsonLinesDataset(path, with_keys=True)[0], tuple[str, Row])
    assert_type(fl.ParquetDataset(path, partitioning="hive").fill_missing(0), Dataset[Row])
    assert_type(fl.ParquetDataset(path, with_keys=True)[0], tuple[str, Row])
    assert_type(fl.ArrowDataset(path, ["text"])[0], Row)
    assert_type(fl.ArrowDataset(path, with_keys=True)[0], tuple[str, Row])
    assert_type(fl.CsvDataset(path, {"age": 0}, field_delim=";")[0], Row)
    assert_type(fl.CsvDataset(path, with_keys=True)[0], tuple[str, Row])
    assert_type(fl.CsvDataset(path, ["", 0])[0], Any)
    assert_type(fl.CsvDataset(path, ["", 0], with_keys=True)[0], tuple[str, Any])
    assert_type(fl.CsvDataset(path, ["", 0]).map(repeated), Dataset[str])
    assert_type(fl.CsvDataset(path, ["", 0]).filter(lambda word, times: times > 1)[0], Any)
    assert_type(fl.CsvDataset(path, ["", 0]).random_map(lambda word, times, rng: len(word)), Dataset[int])
    assert_type(fl.CsvDataset(path, header=False)[0], Any)


def pictures(path: str) -> None:
    assert_type(fl.ImageFolder(path)[0], Row)
    assert_type(fl.ImageFolder(path).decode_images(fl.image.Resize(8), seed=0), Dataset[Row])
    assert_type(fl.TFRecordDataset(path).decode_images(key=None), Dataset[NDArray[Any]])
    assert_type(fl.TFRecordDataset(path, with_keys=True).decode_images(key=1), Dataset[Any])


class Mine(fl.TextLineDataset):
    """A source may be named without its element type."""

    def __init__(self, path: str) -> None:
        super().__init__(path, encoding=None, with_keys=True)


def rejected() -> None:
    fl.TFRecordDataset("a").map(str.upper)  # type: ignore[arg-type]
    fl.TFRecordDataset("a", on_corrupt="ignore")  # type: ignore[call-overload]
    fl.TextLineDataset("a", with_key=True)  # type: ignore[call-overload]
    fl.RecordIODataset("a", index=True)  # type: ignore[call-overload]
    fl.CsvDataset("a", delimiter=";")  # type: ignore[call-overload]
    fl.ParquetDataset("a", partitioning="folders")  # type: ignore[call-overload]
    fl.ImageFolder("a").decode_images(channel=1)  # type: ignore[call-overload]
    lengths.filter(str.islower)  # type: ignore[arg-type]
    words.filter(repeated)  # type: ignore[arg-type]
    lengths.map(str.upper)  # type: ignore[arg-type]
    words.map(repeated)  # type: ignore[arg-type]
    Dataset.zip(lengths, words).map(repeated)  # type: ignore[arg-type]
    lengths.map(lambda length: length.upper())  # type: ignore[attr-defined]
    words.random_map(len)  # type: ignore[arg-type]
    words.flat_map(str.split)  # type: ignore[arg-type]
    lengths.take_while(str.islower)  # type: ignore[arg-type]
    words.map(len, executor="processes")  # type: ignore[call-overload]
    words.map(len, vectorised=True)  # type: ignore[call-overload]
    words.batch(2, drop_last=True)  # type: ignore[call-arg]
    words.pack(8, too_long="cut")  # type: ignore[arg-type]
    words.shufle(8)  # type: ignore[attr-defined]
