"""Threads that share an iterator, a stage or a kernel. These matter most on free-threaded Python."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from pictures import encoded, picture
from pipelines import block_size

import feedline as fl
from feedline.formats import kernels
from feedline.formats.storage.background import map_in_parallel
from feedline.image import RandomResizedCrop

D = fl.Dataset
THREADS = 4


def at_once(*works):
    start = threading.Barrier(len(works))
    with ThreadPoolExecutor(len(works)) as pool:
        return list(pool.map(lambda work: (start.wait(), work())[1], works))


@pytest.mark.skipif("t" not in sys.abiflags, reason="this Python always has the GIL")
def test_the_extensions_and_dependencies_leave_the_gil_off(run_python):
    script = """
        import pkgutil, sys, feedline.formats as formats
        for module in pkgutil.walk_packages(formats.__path__, "feedline.formats."):
            __import__(module.name)
        print(formats.kernels.NATIVE, sys._is_gil_enabled())
    """
    assert run_python(script).stdout.split() == ["True", "False"]


@pytest.mark.filterwarnings("ignore:This seeded dataset")
def test_readers_of_one_iterator_get_each_element_once_while_another_thread_saves():
    ds = D.range(20_000).map(int, 2).prefetch().shuffle(100, seed=0)
    whole, it = list(ds), iter(ds)
    states, *shares = at_once(lambda: [it.state_dict() for _ in range(200)], *[lambda: list(it)] * THREADS)
    assert sorted(number for share in shares for number in share) == list(range(20_000))
    for state in states[::25]:
        it.load_state_dict(state)
        assert list(it) == whole[state["cursor"][0] if state["cursor"] else 0 :]


def test_a_stage_that_runs_on_several_threads_counts_every_element():
    stage = D.range(2000).map(lambda x: x)
    with block_size(1):
        it = iter(D.zip(*[stage.prefetch() for _ in range(THREADS)]))
        assert len(list(it)) == 2000
    assert [row["elements"] for row in it.stats() if row["stage"] == "map"] == [2000 * THREADS]


def test_requests_in_parallel_are_each_made_once():
    made = []
    assert map_in_parallel(lambda n: made.append(n) or n, range(100_000)) == sorted(made) == list(range(100_000))


def test_lists_may_change_while_a_kernel_reads_them():
    rows = [[1000 + n] * 200 for n in range(8)]

    def change():
        for n in range(20_000):
            rows[n % 8][:] = [1000 + n] * (n % 400)
            rows[-n % 8] = [1000 + n] * 200

    def join():
        return min(np.frombuffer(kernels.join_integers(rows), np.int64).min(initial=1000) for _ in range(5000))

    assert at_once(change, join, join)[1:] == [1000, 1000]


def test_threads_decode_the_same_pixels():
    files = [encoded(picture(90 + n, 120), "JPEG") for n in range(32)]
    ds = D.from_sequence(files).decode_images(RandomResizedCrop(48), key=None, seed=0).repeat(4).batch(128)
    alone = next(iter(ds))
    assert all(np.array_equal(batch, alone) for batch in at_once(*[lambda: next(iter(ds))] * THREADS))
