"""Datasets of row numbers for the training frameworks' tests, and the steps that a run over them must take."""

import os
from itertools import islice

import feedline as fl

# Of all ranks together.
BATCH = 8
ELASTIC = ["indexable", "streamed", "laned"]


def rank_and_size():
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def streamed(count):
    return fl.Dataset.range(count).filter(lambda _: True)


def dataset(kind):
    """An epoch has five batches, of which the last is short."""
    rank, size = rank_and_size()

    def lanes(make_lane):
        return fl.Dataset.from_lanes(make_lane, 4)

    return {
        "indexable": lambda: fl.Dataset.range(36).shuffle(seed=0),
        "streamed": lambda: streamed(36).shuffle(10, seed=0).prefetch(),
        "laned": lambda: lanes(lambda lane: lane.share(fl.Dataset.range(40)).repeat().shuffle(5, seed=0)).take(36),
        "lanes that end": lambda: lanes(lambda lane: lane.share(fl.Dataset.range(36)).shuffle(5, seed=0)),
        "sharded": lambda: fl.Dataset.range(36).shuffle(seed=0).shard(size, rank),
        "sharded unevenly": lambda: streamed(48).shard(size, rank).filter(lambda row: row < 20 or row % 2),
        "batched": lambda: fl.Dataset.range(40).shuffle(seed=0).batch(BATCH // 2),
        "unseeded": lambda: fl.Dataset.range(36).shuffle(),
        "endless": lambda: streamed(36).shuffle(10, seed=0).repeat(),
        "odd": lambda: fl.Dataset.range(33).shuffle(seed=0),
    }[kind]()


def validation(kind):
    """The rows 0 to 16 or 18, which leave one of two ranks without a last batch, or with a shorter one."""

    def unequal(lane):
        return streamed(17).filter(lambda row: (row < 2) == bool(lane.index))

    return {
        "indexable": lambda: fl.Dataset.range(17),
        "streamed": lambda: streamed(19),
        "laned": lambda: fl.Dataset.from_lanes(unequal, 2),
    }[kind]()


def validation_rows(kind):
    return sorted(map(int, validation(kind)))


def expected_steps(kind, epochs, limit=None):
    """Each step's rows, straight from the dataset."""
    whole = dataset(kind).unbatch() if kind == "batched" else dataset(kind)
    passes = [islice(whole.with_epoch(epoch).batch(BATCH), limit) for epoch in range(epochs)]
    return [sorted(batch.tolist()) for batches in passes for batch in batches]


def steps_of(results, key="train"):
    """Each step's rows, from each rank's list of batches."""
    return [
        sorted(row for batch in batches for row in batch)
        for batches in zip(*(result[key] for result in results), strict=True)
    ]
