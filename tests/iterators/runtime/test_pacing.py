"""The sizes that blocks settle at. The pacer is told made-up times, and pipelines have their calls counted."""

import random
import statistics
import time
from itertools import islice

import pytest

import feedline as fl
from feedline.formats.columns.blocks import BLOCK_BYTES
from feedline.iterators.runtime.pacing import MAX_ROWS, Pacer

D = fl.Dataset


def sizes(fixed, each, row_bytes=8, noise=0.0, pacer=None, blocks=200):
    pacer, rng, found = pacer or Pacer(), random.Random(0), []
    for _ in range(blocks):
        found.append(rows := pacer.rows)
        pacer.observe(rows, (fixed + each * rows) * rng.uniform(1 - noise, 1 + noise), row_bytes * rows)
    return found


@pytest.mark.parametrize("noise", [0, 0.2])
@pytest.mark.parametrize(("fixed", "each"), [(0.009, 1e-5), (0.015, 1e-4), (1, 0.01)])
def test_a_fixed_cost_becomes_a_small_part_of_the_time(fixed, each, noise):
    found = sizes(fixed, each, noise=noise)
    assert fixed * len(found) < 0.5 * each * sum(found)
    assert statistics.mean(found) * each < 6 * fixed + 0.02


@pytest.mark.parametrize("noise", [0, 0.2])
def test_slow_rows_stay_in_small_blocks(noise):
    assert statistics.mean(sizes(0, 0.1, noise=noise)) < 1.2
    assert 70 < statistics.median(sizes(0, 1e-4, noise=noise)) < 200


def test_bytes_and_rows_are_bounded_whatever_the_fixed_cost():
    assert max(sizes(1, 0, row_bytes=BLOCK_BYTES)) == 4
    assert max(sizes(1, 0)) == MAX_ROWS


def test_a_fixed_cost_that_comes_or_goes_is_noticed():
    pacer = Pacer()
    assert sizes(0, 0.02, pacer=pacer)[-1] == 1
    assert sizes(1, 0.02, pacer=pacer, blocks=600)[-1] > 100
    assert sizes(0, 0.02, pacer=pacer)[-1] == 1


def test_blocks_of_the_largest_size_shrink_when_rows_become_slow():
    pacer = Pacer()
    assert sizes(0, 1e-8, pacer=pacer)[-1] == MAX_ROWS
    assert sizes(0, 1e-3, pacer=pacer)[1] == 10


def counting(calls, seconds=0):
    return lambda rows: (calls.append(len(rows)), time.sleep(seconds), rows)[2]


@pytest.mark.parametrize("then", [lambda ds: ds, lambda ds: ds.batch(1), lambda ds: ds.shuffle(seed=0).prefetch()])
@pytest.mark.parametrize("workers", [None, 2])
def test_a_slow_vectorized_function_gets_many_rows(then, workers):
    calls = []
    assert len(list(then(D.range(2000).map(counting(calls, 0.03), workers, vectorized=True)))) == 2000
    assert len(calls) < 150


@pytest.mark.parametrize(
    "merge",
    [
        lambda members: D.sample_from_datasets(members, seed=0),
        lambda members: D.mix({str(number): member for number, member in enumerate(members)}),
        lambda members: D.range(len(members)).interleave(members.__getitem__, len(members)),
    ],
)
def test_each_of_many_members_is_read_in_blocks(merge):
    calls = []
    members = [D.counter().map(counting(calls), vectorized=True) for _ in range(200)]
    assert len(list(islice(merge(members).batch(100), 600))) == 600
    assert sum(calls) > 10 * len(calls)


@pytest.mark.parametrize("then", [lambda ds: ds.batch(500), lambda ds: ds.map(int, 2).batch(500)])
def test_a_small_prefetch_hands_over_all_that_is_waited_for(then):
    calls = []
    assert len(list(then(D.range(20_000).map(counting(calls), vectorized=True).prefetch(2)))) == 40
    assert len(calls) < 2000
