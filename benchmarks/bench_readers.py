"""The reader decorators over a generator that costs nothing, so that what is measured is their own overhead."""

from harness import Bound, rate

import feedline as fl

SAMPLES = 50_000


def samples():
    for number in range(SAMPLES):
        yield number, 1


def shuffled_batches():
    return rate(fl.reader.batch(fl.reader.shuffle(samples, 1000), 128), SAMPLES, len)


def buffered_batches():
    return rate(fl.reader.buffered(fl.reader.batch(samples, 128), 10), SAMPLES, len)


def buffered_samples():
    return rate(fl.reader.batch(fl.reader.buffered(samples, 1000), 128), SAMPLES, len)


BENCHMARKS = [
    Bound("reader: batch of shuffle", shuffled_batches, unit="/s"),
    Bound("reader: buffered of batch", buffered_batches, unit="/s"),
    Bound("reader: batch of buffered", buffered_samples, unit="/s"),
]
