"""What a type checker must conclude. test_types.py checks this file, where an `ignore` that is not needed fails."""

from typing import Any, NamedTuple, assert_type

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
assert_type(iter(words), fl.Iterator[str])
assert_type(next(iter(pairs)), tuple[str, int])
assert_type(words[0], str)
assert_type(words.reduce(0, lambda total, word: total + len(word)), int)


def rejected() -> None:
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
