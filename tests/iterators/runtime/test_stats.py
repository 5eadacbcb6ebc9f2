"""Own times, checked exactly: the clock moves only when a function spends time, and by as much as it says."""

import threading
import time

import pytest

import feedline as fl
from feedline.iterators.runtime import stats

D = fl.Dataset


@pytest.fixture
def spend(monkeypatch):
    clock = threading.local()
    monkeypatch.setattr(stats, "perf_counter", lambda: getattr(clock, "now", 0.0))

    def spend(seconds):
        def function(x):
            clock.now = stats.perf_counter() + seconds
            return x

        return function

    return spend


def busy_stages(dataset):
    it = iter(dataset)
    list(it)
    return [(row["stage"], row["elements"], row["seconds"]) for row in it.stats() if row["seconds"]]


def test_a_stage_has_none_of_its_inputs_time(spend):
    ds = D.range(12).map(spend(1)).batch(4).map(spend(100))
    assert busy_stages(ds) == [("map", 12, 12), ("map", 3, 300)]


@pytest.mark.parametrize("buffer_size", [0, 2, fl.AUTOTUNE])
def test_prefetch_has_none_of_its_inputs_time_and_hides_none_of_the_next_stages(spend, buffer_size):
    ds = D.range(12).map(spend(100)).prefetch(buffer_size).map(spend(1))
    assert busy_stages(ds) == [("map", 12, 1200), ("map", 12, 12)]


def test_gathered_stages_have_their_own_times(spend):
    ds = D.range(12).map(spend(1)).prefetch().batch(2).map(spend(100)).shuffle(seed=0)
    assert busy_stages(ds) == [("map", 12, 12), ("map", 6, 600)]


def test_a_stage_used_twice_has_one_row_and_takes_nothing_from_its_readers(spend):
    shared = D.range(10).map(spend(100))
    ds = D.zip(shared.map(spend(1)), shared.take(10).map(spend(2)).prefetch())
    assert sorted(busy_stages(ds)) == [("map", 10, 10), ("map", 10, 20), ("map", 20, 2000)]


def test_what_skip_passes_over_is_counted_once(spend):
    ds = D.range(10).filter(lambda x: spend(1)(True)).take(8).skip(5)
    assert [(name, seconds == count) for name, count, seconds in busy_stages(ds)] == [("filter", True)]


def test_a_restores_replay_takes_nothing_from_later_stages(spend):
    ds = D.range(40).map(spend(100)).shuffle(8, seed=0).map(spend(1))
    it, resumed = iter(ds), iter(ds)
    for _ in range(30):
        next(it)
    resumed.load_state_dict(it.state_dict())
    list(resumed)
    assert [row["seconds"] for row in resumed.stats()[2:]] == [0, 10]


@pytest.mark.parametrize("calls", [None, 3])
def test_an_interleave_has_the_time_of_its_children(spend, calls):
    ds = D.range(3).interleave(lambda _: D.range(4).map(spend(1)), 3, num_parallel_calls=calls)
    assert busy_stages(ds) == [("interleave", 12, 12)]


def test_a_pipeline_inside_a_function_is_that_functions_work(spend):
    inner = D.range(5).map(spend(1))
    assert busy_stages(D.from_generator(lambda: inner)) == [("from_generator", 5, 5)]


def test_a_parallel_map_adds_up_its_workers_and_tells_the_wait_apart():
    it = iter(D.range(32).map(lambda x: time.sleep(0.01), num_parallel_calls=8).prefetch())
    list(it)
    _, mapped, prefetched = it.stats()
    assert mapped["seconds"] >= 32 * 0.01
    assert mapped["waited"] > 0 < prefetched["waited"]
    assert prefetched["seconds"] < mapped["seconds"]
