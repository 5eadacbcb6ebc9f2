"""Maps and a batch that share one job give what they give apart, and the cores and budgets are shared out."""

import os
import threading
import time
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pipelines import block_size

import feedline as fl
from feedline.formats.columns.trees import leaves
from feedline.iterators.plans import parallelism
from feedline.iterators.runtime.cores import CoreShares
from feedline.iterators.workers.autotune import ThreadTuner, workers_for

D = fl.Dataset
WIDE = 70_000
Pair = namedtuple("Pair", "image label")


def outcome(ds):
    """All that a user can tell of each element and state, and of the error."""
    found = []
    with iter(ds) as it:
        try:
            for element in it:
                arrays = [(path, np.asarray(leaf)) for path, leaf in leaves(element)]
                contents = [(path, one.dtype, one.shape, one.flags.c_contiguous, one.sum()) for path, one in arrays]
                found.append((type(element), contents, it.state_dict()["cursor"]))
        except Exception as error:
            found.append((type(error), error.args, error.__notes__))
    return found


RESULTS = {
    "array": lambda x: np.full(WIDE, x, np.float32),
    "tree": lambda x: {"pair": Pair(np.full((WIDE, 1), x)[::-1], int(x)), "none": ()},
    "dtypes differ": lambda x: np.full(WIDE, x, np.float32 if x % 7 else np.int64),
    "shapes differ": lambda x: np.full(WIDE + (x == 17), x),
    "keys differ": lambda x: {"a" if x != 17 else "b": np.full(WIDE, x)},
    "masked": lambda x: np.ma.masked_equal(np.full(WIDE, x), 17),
}


def three_maps(result, bad, workers, executor="thread", arrange=lambda ds: ds):
    def first(x):
        return x + 0 // int(x != bad[0])

    def second(x, rng):
        return x + 0 // int(x != bad[1]) + 0 * rng.integers(9)

    def third(x):
        return RESULTS[result](x + 0 // int(x != bad[2]))

    ds = D.range(30).map(first, workers, executor=executor).random_map(second, 0, workers, executor=executor)
    return arrange(ds.map(third, workers, executor=executor))


@settings(max_examples=settings.default.max_examples * 6 // 10)
@given(
    result=st.sampled_from(list(RESULTS)),
    bad=st.tuples(*[st.integers(0, 90)] * 3),
    workers=st.sampled_from([1, 3, fl.AUTOTUNE]),
    rows=st.sampled_from([1, 3, 8, 1000]),
    size=st.integers(1, 6),
    arrange=st.sampled_from([lambda ds: ds, lambda ds: ds.shuffle(seed=0), lambda ds: ds.shard(2, 1)]),
)
def test_batches_states_and_errors_are_those_without_workers(result, bad, workers, rows, size, arrange):
    expected = outcome(three_maps(result, bad, None, arrange=arrange).batch(size))
    with block_size(rows):
        assert outcome(three_maps(result, bad, workers, arrange=arrange).batch(size)) == expected


@pytest.mark.parametrize(("result", "bad"), [("tree", (99, 25, 99)), ("array", (99, 99, 99)), ("masked", (9, 9, 9))])
def test_so_are_those_of_processes(result, bad):
    assert outcome(three_maps(result, bad, 2, "process").batch(4)) == outcome(three_maps(result, bad, None).batch(4))


def test_a_result_stays_in_its_process_between_maps():
    made = D.range(50).map(lambda _: (os.getpid(), threading.Lock()), 2, executor="process")
    ds = made.map(lambda pid, lock: pid == os.getpid(), 2, executor="process")
    assert all(ds) and all(ds.shuffle(seed=0))
    assert "Fused: map(<lambda>) and map(<lambda>) run as one job" in ds.explain()
    assert "Fused" not in ds.ignore_errors().explain() + made.map(max).explain() + made.map(max, 2).explain()


@pytest.mark.parametrize("executor", ["thread", "process"])
def test_a_map_with_one_worker_has_it_to_itself_and_sees_elements_in_order(executor):
    def noting(seen):
        def note(*earlier):
            time.sleep(1e-4)
            seen.append(None)
            return *earlier, len(seen) - 1, (os.getpid(), threading.get_ident())

        return note

    ds = D.range(300).map(noting([]), 1, executor=executor).map(noting([]), 1, executor=executor)
    elements, first_calls, first_workers, second_calls, second_workers = zip(*ds, strict=True)
    assert elements == first_calls == second_calls
    assert len(set(first_workers)) == len(set(second_workers)) == 1 and first_workers != second_workers


def test_a_death_is_laid_to_every_function_of_the_job():
    def fatal(x):
        return os._exit(3) if x == 2 else x

    ds = D.range(4).map(fatal, 2, executor="process").map(int, 2, executor="process")
    with pytest.raises(fl.WorkerError) as caught:
        list(ds)
    assert caught.value.__notes__ == ["while running map(fatal) or map(int) on element 2"]


@pytest.mark.parametrize("executor", ["thread", "process"])
@pytest.mark.parametrize("restored_at", [0, 3])
def test_large_batches_are_stacked_by_the_workers_and_stay_as_delivered(executor, restored_at):
    elements = D.range(200).map(lambda x: np.full(150_000, x), 2, executor=executor).shard(1, 0)
    with iter(elements.batch(1)) as first, iter(elements.batch(8)) as it:
        list(islice(first, restored_at))
        it.load_state_dict(first.state_dict())
        batches = list(it)
    assert np.concatenate([batch[:, -1] for batch in batches]).tolist() == list(range(restored_at, 200))
    # A batch that the caller has stacked owns its memory.
    assert sum(batch.base is not None and batch.flags.writeable for batch in batches) > len(batches) // 2


def test_results_beyond_the_budget_between_maps_are_made_once():
    made = []
    large = D.range(300).map(lambda x: made.append(x) or (x, np.empty(4 << 20, np.uint8)), 2)
    with block_size(100):
        assert list(large.map(lambda x, _: x, 2)) == sorted(made) == list(range(300))


def test_each_fused_map_keeps_its_own_number_of_threads():
    running, most, lock = [0, 0], [0, 0, 0], threading.Lock()

    def waiting(stage):
        def wait(x):
            with lock:
                running[stage] += 1
                most[:] = map(max, most, [*running, sum(running)])
            time.sleep(0.02)
            with lock:
                running[stage] -= 1
            return x

        return wait

    assert list(D.range(40).map(waiting(0), 2).map(waiting(1), 2)) == list(range(40))
    assert most == [2, 2, 4]


@pytest.mark.parametrize(("workers", "executor"), [(2, "thread"), (fl.AUTOTUNE, "thread"), (2, "process")])
def test_stats_and_the_profile_tell_fused_maps_apart(workers, executor, monkeypatch):
    # On a busy machine, starting many threads would outlast the work.
    monkeypatch.setattr("feedline.iterators.workers.autotune.MAX_THREADS", 2)

    def slow(x):
        return time.sleep(0.02) or x

    ds = D.range(20).map(slow, workers, executor=executor).map(int, workers, executor=executor).batch(2)
    list(it := iter(ds))
    _, first, second, _ = it.stats()
    assert (first["elements"], second["elements"]) == (20, 20)
    assert first["seconds"] >= 0.4 and 0 <= second["seconds"] < first["seconds"]
    assert fl.profile(ds, 10).bottleneck.label == "map(slow)"


def test_starting_up_is_not_laid_to_the_last_of_fused_maps():
    class SlowToStart(ThreadPoolExecutor):
        def submit(self, *arguments):
            return time.sleep(0.1) or super().submit(*arguments)

    with SlowToStart() as pool:
        list(it := iter(D.range(4).map(lambda x: time.sleep(0.05) or x, 2, executor=pool).map(int, 2, executor=pool)))
    _, first, second = it.stats()
    assert 0 <= second["seconds"] < first["seconds"] / 2 and second["waited"] < first["waited"]


def test_a_finished_batch_does_not_wait_for_an_input_that_pauses():
    answered = threading.Semaphore(0)

    def conversation():
        for x in range(64):
            yield x
            assert x % 4 != 1 or x < 4 or answered.acquire(timeout=30)

    for batch in D.from_generator(conversation).prefetch().map(RESULTS["array"], 2).batch(4):
        answered.release()
        last = batch[-1, 0]
    assert last == 63


@pytest.mark.parametrize(
    ("own", "launcher", "quota", "ranks", "expected"),
    [(64, 64, None, "", 64), (64, 64, None, "8", 8), (8, 64, None, "8", 8), (64, 64, 16, "8", 2), (2, 2, None, "8", 1)],
)
def test_a_machines_ranks_divide_its_cores(monkeypatch, own, launcher, quota, ranks, expected):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", ranks)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(launcher if pid else own), raising=False)
    monkeypatch.setattr(parallelism, "cgroup_quota", lambda: quota)
    assert parallelism.usable_cores() == expected


def test_stages_divide_the_cores_by_their_recent_work():
    shares = CoreShares()
    for heavy, light in ("ab", "ba"):
        for _ in range(1000):
            shares.add(heavy, 0.03)
            shares.add(light, 0.01)
        assert (workers_for(shares.share(heavy), 16), workers_for(shares.share(light), 16)) == (12, 4)
    shares.remove(heavy)
    assert shares.share(light) == 1


@pytest.mark.parametrize(("cpu_seconds", "expected"), [(1, 4), (0.25, 64)])
def test_only_threads_that_compute_keep_to_their_share(cpu_seconds, expected):
    tuner = ThreadTuner(16)
    tuner.share = 0.25
    tuner.observe(100, 1, cpu_seconds, threaded=False)
    assert tuner.threads == expected


def test_two_stages_with_autotune_start_with_half_of_the_cores_each(monkeypatch):
    monkeypatch.setattr("feedline.iterators.workers.dispatch.usable_cores", lambda: 4)
    monkeypatch.setattr("feedline.iterators.workers.backends.usable_cores", lambda: 4)
    monkeypatch.setattr("feedline.iterators.workers.dispatch._PRESUMED_SECONDS", 1e6)
    monkeypatch.setattr("feedline.iterators.runtime.cores._MEMORY_SECONDS", 1e9)
    branches = [D.range(99).map(lambda _: os.getpid(), fl.AUTOTUNE, executor="process") for _ in range(2)]
    assert [len(set(pids)) for pids in zip(*D.zip(*branches), strict=True)] == [2, 2]


def test_the_budget_grows_with_the_workers(monkeypatch):
    monkeypatch.setattr("feedline.iterators.plans.context.BYTE_BUDGET", 4 << 20)
    monkeypatch.setattr("feedline.iterators.workers.dispatch.usable_cores", lambda: 8)

    def lead(workers):
        with iter(D.counter().map(lambda _: np.empty(2_500_000, np.uint8), workers)) as it:
            list(islice(it, 50))
            return it.stats()[0]["elements"] - 50

    assert (lead(3), lead(6)) == (4, 9)
