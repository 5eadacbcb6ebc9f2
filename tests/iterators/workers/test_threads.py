"""Threads change nothing but speed, stay within bounds, and go away."""

import gc
import os
import signal
import subprocess
import sys
import threading
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest
from shards import plain, values, write_shards

import feedline as fl
from feedline.formats.columns.sizes import size_of
from feedline.iterators.plans.parallelism import BYTE_BUDGET, cgroup_quota
from feedline.iterators.workers.autotune import MAX_THREADS, ThreadTuner

D = fl.Dataset
PATIENCE = 30


def our_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("feedline")]


def assert_threads_end():
    for thread in our_threads():
        thread.join(PATIENCE)
    assert not our_threads()


def test_workers_really_run_at_once():
    barrier = threading.Barrier(8, timeout=PATIENCE)

    def meet(x):
        barrier.wait()
        return x

    assert plain(D.range(8).map(meet, 8)) == list(range(8))
    assert plain(D.range(8).interleave(lambda x: D.from_tensors(x).map(meet), 8, 1, 8)) == list(range(8))


def test_prefetch_runs_ahead_by_its_buffer_and_the_checkpoint_does_not():
    pulled, reached = [], threading.Event()

    def numbers():
        for x in range(1000):
            pulled.append(x)
            if x == 7:
                reached.set()
            yield x

    ds = D.from_generator(numbers).prefetch(5)
    with iter(ds) as it:
        assert list(islice(it, 3)) == [0, 1, 2]
        assert reached.wait(PATIENCE)
        state = it.state_dict()
    assert len(pulled) == 8
    with iter(ds) as it:
        it.load_state_dict(state)
        assert next(it) == 3


@pytest.mark.parametrize("ending", ["close", "collect", "end", "error", "next_epoch", "refused restore"])
def test_threads_and_files_return_to_baseline(tmp_path, ending):
    paths = write_shards(tmp_path, [3000] * 4)
    gc.collect()
    files = set(os.listdir("/dev/fd"))
    records = D.from_tensor_slices(paths).interleave(fl.TFRecordDataset, 3, 1, 3).prefetch(50)
    it = iter(values(records).map(lambda x: 1 // (ending != "error" or x != 100), 3).prefetch(9))
    next(it)
    assert our_threads()
    if ending == "collect":
        del it
        gc.collect()
    elif ending == "error":
        with pytest.raises(ZeroDivisionError):
            list(it)
    elif ending == "refused restore":
        state = it.state_dict()
        it.close()
        write_shards(tmp_path, [10])
        with pytest.raises(fl.CheckpointError):
            it.load_state_dict(state)
    else:
        {"close": it.close, "end": lambda: list(it), "next_epoch": it.next_epoch}[ending]()
    assert_threads_end()
    assert set(os.listdir("/dev/fd")) <= files


@pytest.mark.parametrize("chain", [lambda ds, f: ds.map(f).prefetch(), lambda ds, f: ds.map(f, 2)])
def test_close_waits_for_no_user_code_and_wakes_a_waiting_consumer(chain):
    entered, release, outcome = threading.Event(), threading.Event(), []

    def stuck(x):
        entered.set()
        release.wait()

    def consume():
        with pytest.raises(fl.FailedPreconditionError):
            next(it)
        outcome.append("woken")

    it = iter(chain(D.range(9), stuck))
    consumer = threading.Thread(target=consume, daemon=True)
    consumer.start()
    assert entered.wait(PATIENCE)
    it.close()
    consumer.join(PATIENCE)
    assert outcome == ["woken"]
    release.set()
    assert_threads_end()


STUCK = """
import sys, time, feedline as fl
ds = fl.Dataset.counter().map(lambda x: x and time.sleep(1000), 4).prefetch()
it = iter(ds)
for _ in it:
    print(flush=True)
    if sys.argv[1] == "break":
        break
    assert sys.argv[1] != "exception"
"""


@pytest.mark.parametrize("ending", ["break", "exception", "interrupt"])
def test_the_process_exits_while_workers_are_stuck(ending):
    with subprocess.Popen(
        [sys.executable, "-c", STUCK, ending], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as process:
        try:
            process.stdout.readline()
            if ending == "interrupt":
                process.send_signal(signal.SIGINT)
            assert process.wait(PATIENCE) == {"break": 0, "exception": 1, "interrupt": -signal.SIGINT}[ending]
        finally:
            process.kill()


def test_a_forked_child_goes_on_from_the_parents_place(run_python):
    script = """
        import os, feedline as fl
        it = iter(fl.Dataset.range(100_000).map(int, 2).prefetch(4))
        next(it)
        child = os.fork()
        print(sum(it), flush=True)
        os.waitpid(child, 0) if child else os._exit(0)
    """
    assert run_python(script).stdout.split() == [str(sum(range(100_000)))] * 2


def test_epochs_and_children_leave_nothing_behind():
    ds = D.range(300).interleave(lambda x: D.range(5).map(lambda y: np.zeros(100)), 4).shuffle(50).map(len, 2)
    it = iter(ds.repeat().batch(1500).prefetch(1))
    sizes = []
    with it:
        for _ in range(6):
            list(islice(it, 12))
            gc.collect()
            sizes.append(len(gc.get_objects()))
    # A leak shows in every interval. What is read ahead at the moment goes up and down.
    assert np.median(np.diff(sizes)) < 3000, sizes


def test_autotune_holds_no_more_than_its_byte_budget():
    made, size = [], BYTE_BUDGET // 2
    it = iter(D.range(100).map(lambda x: made.append(x) or np.empty(size, np.uint8)).prefetch())
    for taken in range(1, 30):
        next(it)
        assert len(made) <= taken + 3
    it.close()


def tuned(alone, threaded=None, cores=4):
    """The thread count after calls that take (wall, CPU) seconds alone, and `threaded(count)` seconds on threads."""
    tuner = ThreadTuner(cores)
    tuner.observe(1000, alone[0] * 1000, alone[1] * 1000, threaded=False)
    if threaded:
        tuner.observe(10_000, threaded(tuner.threads) * 10_000, alone[1] * 10_000, threaded=True)
    return tuner.threads


def test_the_tuner_gives_threads_only_where_they_help():
    assert tuned((1e-5, 1e-5)) == tuned((1e-3, 1e-3), cores=1) == 0
    assert tuned((1e-3, 1e-3), lambda count: 1.1e-3) == 4
    assert tuned((1e-3, 1e-3), lambda count: 1e-3 * count) == 0
    assert tuned((1e-2, 5e-3), lambda count: 1e-2) == 8
    assert tuned((1e-2, 1e-5), lambda count: 1e-2) == MAX_THREADS


@pytest.mark.parametrize(
    ("files", "membership", "expected"),
    [
        ({"cpu.max": "max 100000"}, "0::/", None),
        ({"cpu.max": "250000 100000"}, "0::/", 2.5),
        ({"job/cpu.max": "100000 100000", "job/step/cpu.max": "max 100000"}, "0::/job/step", 1),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, "3:cpu,cpuacct:/", None),
        ({"cpu/a/cpu.cfs_quota_us": "300000\n", "cpu/a/cpu.cfs_period_us": "100000\n"}, "3:cpu,cpuacct:/a", 3),
    ],
)
def test_container_quotas_are_read(tmp_path, files, membership, expected):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cgroup_quota(str(tmp_path), str(tmp_path / "membership")) == expected


def test_workers_are_kept_busy_when_elements_are_read_by_position():
    lock, running, most = threading.Lock(), set(), []

    def slow(x):
        with lock:
            running.add(x)
            most.append(len(running))
        threading.Event().wait(0.06)
        running.remove(x)

    list(D.range(64).map(slow, 8).shuffle(seed=0))
    assert max(most) == 8


def test_arrays_inside_objects_count_towards_the_budget():
    assert size_of(SimpleNamespace(image=np.zeros(10_000, np.uint8), name="a")) > 10_000


@pytest.mark.parametrize("buffer_size", [1, fl.AUTOTUNE])
def test_a_parallel_map_after_prefetch_delivers_while_its_input_waits(buffer_size):
    answered = threading.Semaphore(0)

    def conversation():
        for x in range(20):
            yield x
            assert answered.acquire(timeout=PATIENCE)

    got = []
    for x in D.from_generator(conversation).prefetch(buffer_size).map(int, 4):
        got.append(x)
        answered.release()
    assert got == list(range(20))


def test_a_small_prefetch_does_not_starve_the_workers_after_it():
    barrier = threading.Barrier(8, timeout=PATIENCE)
    assert len(list(D.range(8).prefetch(1).map(lambda _: barrier.wait(), 8))) == 8


def test_a_parallel_map_after_prefetch_ends_over_an_input_that_never_does():
    assert plain(D.range(10).repeat().unique().prefetch(1).map(int, 2).take(10)) == list(range(10))
    assert_threads_end()
