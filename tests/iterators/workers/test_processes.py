"""Process workers and executors change nothing but speed, and never hang, leak or lose an element."""

import gc
import importlib
import json
import multiprocessing
import os
import re
import signal
import subprocess
import sys
import threading
import time
import traceback
import tracemalloc
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import feedline as fl
from feedline.iterators.workers.processes import stop_warm_workers

needs_proc = pytest.mark.skipif(not Path("/proc/self/smaps_rollup").exists(), reason="reads Linux's /proc")


def in_processes(function, count=20, workers=2):
    return fl.Dataset.range(count).map(function, workers, executor="process")


def until_error(ds, kind):
    good, iterator = [], iter(ds)
    with pytest.raises(kind) as caught:
        good.extend(map(int, iterator))
    return good, caught.value, iterator


def eventually(condition, seconds=10):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def meet(folder, count):
    """Returns once `count` processes have called it, so that a test is sure to have used them all."""
    (folder / str(os.getpid())).touch()
    while len(list(folder.iterdir())) < count:
        time.sleep(0.01)


def megabytes(field, file="status"):
    return int(Path(f"/proc/self/{file}").read_text().partition(f"\n{field}:")[2].split()[0]) / 1024


# The same stream


@settings(max_examples=15)
@given(count=st.integers(0, 300), workers=st.sampled_from([1, 2, fl.AUTOTUNE]), cut=st.integers(0, 300))
def test_output_and_checkpoints_are_those_of_the_serial_map(count, workers, cut):
    def build(*parallel, **executor):
        return fl.Dataset.range(count).map(lambda x: {"x": np.arange(x % 3), "s": (str(x), x)}, *parallel, **executor)

    serial, parallel = iter(build()), iter(build(workers, executor="process"))
    fl.testing.assert_same(list(islice(parallel, cut)), list(islice(serial, cut)))
    assert parallel.state_dict() == serial.state_dict()
    fl.testing.assert_same(list(parallel), list(serial))


def test_a_state_restores_with_any_number_of_workers():
    def build(workers):
        ds = fl.Dataset.range(40).shuffle(8, seed=1)
        return ds.random_map(lambda x, rng: x + rng.random(), 2, workers, executor="process").batch(3)

    with iter(build(2)) as iterator:
        list(islice(iterator, 4))
        state, rest = json.dumps(iterator.state_dict()), list(iterator)
    for workers in (0, 1, 7):
        restored = iter(build(workers))
        restored.load_state_dict(json.loads(state))
        fl.testing.assert_same(list(restored), rest)


def test_resumable():
    fl.testing.assert_resumable(in_processes(lambda x: x * 2, 4, 1).shuffle(seed=0))


# What processes accept


def test_lambdas_and_closures():
    offset = 100
    assert list(in_processes(lambda x: int(x) + offset)) == list(range(100, 120))
    assert os.getpid() not in set(in_processes(lambda _: os.getpid()))


PROGRAM = """
import collections, feedline as fl
print("started")
Point = collections.namedtuple("Point", "x y")
SCALE = 3
def scaled(x): return Point(int(x), int(x) * SCALE)
points = list(fl.Dataset.range(4).map(scaled, 2, executor="process"))
print({type(point) for point in points} == {Point}, [point.y for point in points])
"""


@pytest.mark.parametrize("how", ["script", "stdin", "-c"])
def test_programs_need_no_main_guard_or_file(how, tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    arguments = {"script": ["program.py"], "stdin": ["-"], "-c": ["-c", PROGRAM]}[how]
    done = subprocess.run([sys.executable, *arguments], input=PROGRAM, cwd=tmp_path, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("started\nTrue [0, 3, 6, 9]\n", "")


def test_a_class_of_the_script_comes_back_unchanged_and_redefined_functions_take_effect(run_python):
    done = run_python("""
        import feedline as fl
        STEP = 1
        class Box:
            def step(self): return STEP
        def run(): return list(fl.Dataset.range(3).map(lambda x: (Box(), Box().step()), 1, executor="process"))
        first = run()
        STEP = 2
        print(first[0][1], type(first[0][0]) is Box, Box().step(), run()[0][1])
    """)
    assert done.stdout == "1 True 2 2\n"


class CountsArrivals:
    def __init__(self, log):
        self.log = log

    def __setstate__(self, state):
        self.log = state["log"]
        with open(self.log, "a") as file:
            print(os.getpid(), file=file)

    def __call__(self, x):
        time.sleep(0.002)
        return x


def test_a_function_reaches_each_process_once(tmp_path):
    assert list(in_processes(CountsArrivals(tmp_path / "log"), 200)) == list(range(200))
    arrivals = (tmp_path / "log").read_text().split()
    assert 1 <= len(arrivals) == len(set(arrivals)) <= 2


def test_large_arrays_go_both_ways_and_belong_to_the_receiver():
    source = np.random.default_rng(0).random((6, 500, 500))
    before = source.copy()

    def doubled(x):
        x *= 2
        return x, x.T, x[::2, ::3]

    results = list(fl.Dataset.from_tensor_slices(source).map(doubled, 2, executor="process"))
    fl.testing.assert_same(results, [(x, x.T, x[::2, ::3]) for x in before * 2])
    assert all(array.flags.writeable and array.flags.aligned for result in results for array in result)
    assert (source == before).all()


def test_a_large_result_is_received_without_a_copy():
    iterator = iter(in_processes(lambda _: np.ones(32 << 20, np.uint8), 1, 1))
    tracemalloc.start()
    try:
        assert next(iterator).all()
        assert tracemalloc.get_traced_memory()[1] < 40 << 20
    finally:
        tracemalloc.stop()


def test_a_memory_map_is_opened_again_and_not_sent(tmp_path):
    np.save(tmp_path / "table.npy", np.arange(1000))
    table = np.load(tmp_path / "table.npy", mmap_mode="r")[10:]
    assert list(in_processes(lambda x: (int(table[x]), type(table).__name__), 2)) == [(10, "memmap"), (11, "memmap")]


def test_what_one_job_does_to_its_surroundings_does_not_reach_the_next(tmp_path):
    def meddle(_):
        os.chdir(tmp_path)
        os.environ["MEDDLED"] = "1"
        return os.getpid()

    (pid,) = in_processes(meddle, 1, 1)
    seen = in_processes(lambda _: (os.getpid(), os.getcwd(), "MEDDLED" in os.environ), 1, 1)
    assert list(seen) == [(pid, os.getcwd(), False)]


# Randomness


def test_global_generators_differ_between_workers_even_if_seeded_on_import(tmp_path, monkeypatch):
    (tmp_path / "seeds_itself.py").write_text(
        "import random, numpy as np\nrandom.seed(0)\nnp.random.seed(0)\n"
        "def draw(): return random.random(), np.random.random()\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    draw, folder = importlib.import_module("seeds_itself").draw, tmp_path / "met"
    folder.mkdir()
    ds = in_processes(lambda _: meet(folder, 2) or draw(), 10)
    draws = [value for _ in range(2) for pair in ds for value in pair]
    assert len(set(draws)) == 40


def test_random_map_draws_differ_across_elements_epochs_shards_and_stages():
    def build(shard, workers):
        ds = (
            fl.Dataset.range(20).shard(2, shard).random_map(lambda _, rng: rng.random(), 0, workers, executor="process")
        )
        return ds.random_map(lambda first, rng: (first, rng.random()), 0, workers, executor="process")

    def draws(workers):
        runs = [build(shard, workers).with_epoch(epoch) for shard in (0, 1) for epoch in (0, 1)]
        return [value for run in runs for pair in run for value in pair]

    assert draws(1) == draws(0)
    assert len(set(draws(1))) == 80


# Errors


class NeedsTwo(Exception):
    def __init__(self, code, reason):
        super().__init__(f"{code}: {reason}")
        self.code = code


class HoldsALock(KeyError):
    def __init__(self, message):
        super().__init__(message)
        self.lock = threading.Lock()


class Prefixes(ValueError):
    def __init__(self, message):
        super().__init__(f"bad {message}")


ERRORS = {
    "builtin": lambda: ZeroDivisionError("plain"),
    "os": lambda: FileNotFoundError(2, "No such file", "a.txt"),
    "two arguments": lambda: NeedsTwo(7, "no"),
    "lock": lambda: HoldsALock("locked"),
    "rewords": lambda: Prefixes("row"),
    "unpicklable argument": lambda: ValueError("held", (x for x in ())),
    "group": lambda: ExceptionGroup("several", [ValueError(1), KeyError(2)]),
}


@pytest.mark.parametrize("name", ERRORS)
def test_an_exception_arrives_in_its_place_with_type_message_and_traceback(name):
    make = ERRORS[name]

    def fragile(x):
        if x == 13:
            raise make()
        return x

    good, error, iterator = until_error(in_processes(fragile), type(make()))
    text = "".join(traceback.format_exception(error))
    assert good == list(range(13))
    assert type(error) is type(make())
    assert str(make()).partition("0x")[0] in str(error)
    assert "in fragile" in text and "on element 13" in text
    assert getattr(error, "code", None) == getattr(make(), "code", None)
    with pytest.raises(type(error)):
        next(iterator)


def test_an_exception_whose_text_fails_still_arrives():
    class Mute(Exception):
        def __str__(self):
            raise TypeError

    def fail(_):
        raise Mute

    assert until_error(in_processes(fail), Mute)[0] == []


def test_stop_iteration_is_not_the_end():
    good, error, _ = until_error(in_processes(lambda x: x if x < 3 else next(iter(()))), RuntimeError)
    assert good == [0, 1, 2] and "StopIteration" in str(error)


def test_errors_can_be_ignored():
    assert list(in_processes(lambda x: 6 // (int(x) % 3), 6).ignore_errors()) == [6, 3, 6, 3]


def test_an_unpicklable_function_is_named_with_the_fix():
    lock = threading.Lock()

    def guarded(x):
        with lock:
            return x

    with pytest.raises(fl.InvalidArgumentError, match=r'guarded.*cannot be pickled.*executor="thread"'):
        list(in_processes(guarded))


def test_an_unpicklable_result_comes_after_the_good_ones():
    good, error, _ = until_error(in_processes(lambda x: threading.Lock() if x == 11 else x), fl.WorkerError)
    assert good == list(range(11)) and "result cannot be pickled" in str(error)


class CannotArrive:
    def __reduce__(self):
        return (int, ("not a number",))

    def __call__(self, x):
        return x


@pytest.mark.parametrize(
    ("make", "words"),
    [(threading.Lock, "input .* cannot be pickled"), (CannotArrive, "input .* could not be unpickled")],
)
def test_a_bad_input_comes_after_the_good_ones(make, words):
    ds = fl.Dataset.range(20).map(lambda x: make() if x == 11 else x).map(int, 2, executor="process")
    good, error, _ = until_error(ds, fl.WorkerError)
    assert good == list(range(11)) and re.search(words, str(error))


def test_a_result_that_cannot_be_unpickled_comes_after_the_good_ones():
    good, error, _ = until_error(in_processes(lambda x: CannotArrive() if x == 11 else x), fl.WorkerError)
    assert good == list(range(11)) and "could not be unpickled" in str(error)


def test_a_function_that_cannot_be_loaded_says_so():
    assert "could not load the function" in str(until_error(in_processes(CannotArrive(), 1, 1), fl.WorkerError)[1])


# Workers that die


def test_a_killed_worker_is_replaced_and_nothing_is_lost(tmp_path):
    def dies_once(x):
        if x == 30 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return x

    assert list(in_processes(dies_once, 100)) == list(range(100))
    assert (tmp_path / "died").exists()


@pytest.mark.parametrize(
    ("die", "words"),
    [(lambda: os.kill(os.getpid(), signal.SIGKILL), "signal SIGKILL"), (lambda: sys.exit(3), "exit code 3")],
)
def test_an_element_that_always_kills_is_named_and_the_checkpoint_resumes(die, words):
    ds = in_processes(lambda x: die() if x == 5 else x, 8, 1).ignore_errors()
    good, error, iterator = until_error(ds, fl.WorkerError)
    assert good == list(range(5)) and f"with {words}" in str(error) and "element 5" in error.__notes__[0]
    mended = iter(in_processes(lambda x: x, 8).ignore_errors())
    mended.load_state_dict(iterator.state_dict())
    assert list(mended) == [5, 6, 7]


@needs_proc
def test_a_worker_killed_while_it_is_kept_warm_is_not_used():
    (pid,) = in_processes(lambda _: os.getpid(), 1, 1)
    os.kill(pid, signal.SIGKILL)
    assert list(in_processes(int, 3, 1)) == [0, 1, 2]


def test_a_warm_worker_is_not_used_after_a_module_is_reloaded(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "edited_module.py").write_text("def word(x): return 'old'")
    module = importlib.import_module("edited_module")
    assert list(in_processes(module.word, 1, 1)) == ["old"]
    (tmp_path / "edited_module.py").write_text("def word(x): return 'newer'")
    assert list(in_processes(importlib.reload(module).word, 1, 1)) == ["newer"]


# Endings

STUCK = """
import os, re, sys, time, feedline as fl
def stuck(x):
    if x:
        os.write(1, b"%d\\n" % os.getpid())
        {stall}
    return x
try:
    for x in fl.Dataset.range(100).map(stuck, 2, executor="process").prefetch():
        sys.stdin.readline()
        {ending}
except KeyboardInterrupt:
    sys.exit(130)
"""


@needs_proc
@pytest.mark.parametrize(
    ("ending", "sent", "stall", "code"),
    [
        ("break", None, "time.sleep(600)", 0),
        ("1 / 0", None, "time.sleep(600)", 1),
        ("pass", signal.SIGINT, "time.sleep(600)", 130),
        ("pass", signal.SIGKILL, "time.sleep(600)", -signal.SIGKILL),
        ("pass", signal.SIGKILL, "re.match('(a*)*b', 'a' * 32)", -signal.SIGKILL),
    ],
    ids=["break", "exception", "ctrl-c", "killed", "killed while a worker holds the GIL"],
)
def test_however_the_parent_ends_it_is_quick_and_leaves_no_workers(ending, sent, stall, code):
    program = STUCK.format(ending=ending, stall=stall)
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", program], text=True, start_new_session=True, **pipes) as parent:
        try:
            workers = [int(parent.stdout.readline()) for _ in range(2)]
            parent.stdin.close()
            if sent is not None:
                # To the whole group, as a terminal does.
                os.killpg(parent.pid, sent)
            assert parent.wait(5) == code
            assert eventually(lambda: not any(map(alive, workers)), 5)
            assert parent.stderr.read().count("Traceback") == (code == 1)
        finally:
            parent.kill()


def test_after_ctrl_c_the_same_iterator_goes_on(run_python):
    done = run_python("""
        import os, pathlib, signal, time, feedline as fl
        signal.signal(signal.SIGINT, signal.default_int_handler)
        def interrupts_once(x):
            if x == 20 and not os.path.exists("sent"):
                pathlib.Path("sent").touch()
                time.sleep(0.2)
                os.kill(os.getppid(), signal.SIGINT)
                time.sleep(600)
            return int(x)
        seen, iterator = [], iter(fl.Dataset.range(50).map(interrupts_once, 2, executor="process"))
        try:
            seen.extend(iterator)
        except KeyboardInterrupt:
            print(seen + list(iterator) == list(range(50)))
    """)
    assert done.stdout == "True\n"


@needs_proc
@pytest.mark.parametrize("ending", ["close", "collect", "exhaust"])
def test_threads_files_and_processes_return_to_baseline(ending):
    def in_use():
        stop_warm_workers()
        return threading.active_count(), len(os.listdir("/proc/self/fd"))

    gc.collect()
    before, table = in_use(), np.ones(1 << 18)
    iterator = iter(in_processes(lambda x: os.getpid() * int(table[x]), 50))
    pids = {next(iterator) for _ in range(5)}
    if ending == "close":
        iterator.close()
    elif ending == "exhaust":
        pids.update(iterator)
    else:
        del iterator
    assert eventually(lambda: all(now <= then for now, then in zip(in_use(), before, strict=True)))
    assert not any(map(alive, pids))


def test_a_forked_child_has_workers_of_its_own(run_python):
    done = run_python("""
        import os, feedline as fl
        iterator = iter(fl.Dataset.range(3000).map(int, 1, executor="process"))
        next(iterator)
        child = os.fork()
        whole = list(iterator) == list(range(1, 3000))
        if not child:
            os._exit(not whole)
        print(whole, os.waitpid(child, 0)[1])
    """)
    assert done.stdout == "True 0\n"


# Memory


@needs_proc
def test_nothing_is_put_in_dev_shm():
    table = np.ones(1 << 18)

    def uses_shm(_=None):
        links = [os.path.realpath(entry) for entry in Path("/proc/self/fd").iterdir()]
        return "/dev/shm" in Path("/proc/self/maps").read_text() + "".join(links)

    before = uses_shm()
    for _, in_worker in in_processes(lambda x: (table * x, uses_shm()), 6):
        assert not in_worker and uses_shm() == before


@needs_proc
def test_workers_share_a_large_closure_and_may_each_change_it(tmp_path):
    table = np.ones(128 << 20, np.uint8)

    def own_memory(x):
        meet(tmp_path, 2)
        table[0] = 2
        return os.getpid(), int(table[:: 1 << 12].sum()), megabytes("Anonymous", "smaps_rollup")

    pids, totals, used = zip(*in_processes(own_memory, 6), strict=True)
    assert len(set(pids)) == 2 and set(totals) == {(1 << 15) + 1}
    assert max(used) < 100 and table[0] == 1


@needs_proc
def test_memory_is_flat_over_epochs_and_a_source_stays_in_the_parent():
    source = np.ones((128, 1 << 20), np.uint8)
    ds = fl.Dataset.from_tensor_slices(source).map(lambda row: (row + 1, megabytes("VmRSS")), 1, executor="process")
    stop_warm_workers()
    peaks = [(max(used for _, used in ds), megabytes("VmRSS")) for _ in range(5)]
    (worker_first, parent_first), (worker_last, parent_last) = peaks[1], peaks[-1]
    assert worker_last < min(worker_first + 30, 120) and parent_last < parent_first + 60


def test_a_slow_consumer_does_not_let_results_pile_up(tmp_path):
    def large(x):
        (tmp_path / str(x)).touch()
        return np.zeros(4 << 20, np.uint8)

    with iter(in_processes(large, 1000)) as iterator:
        list(islice(iterator, 20))
        time.sleep(0.2)
        assert len(list(tmp_path.iterdir())) <= 30


# Users' executors


@pytest.fixture(scope="module", params=["threads", "processes"])
def executor(request):
    spawn = multiprocessing.get_context("spawn")
    with ThreadPoolExecutor(2) if request.param == "threads" else ProcessPoolExecutor(2, spawn) as pool:
        yield pool


def test_an_executor_runs_closures_and_stays_open(executor):
    table = np.arange(1 << 16)
    ds = fl.Dataset.range(12).map(lambda x: table * x, fl.AUTOTUNE, executor=executor)
    results = list(ds)
    fl.testing.assert_same(results, [table * x for x in range(12)])
    assert all(result.flags.writeable for result in results)
    fl.testing.assert_resumable(ds.take(4))
    assert executor.submit(abs, -1).result() == 1


def test_an_executor_passes_on_an_exception_that_pickle_cannot_rebuild(executor):
    def fragile(x):
        if x == 4:
            raise NeedsTwo(7, "no")
        return x

    good, error, _ = until_error(fl.Dataset.range(9).map(fragile, 2, executor=executor), NeedsTwo)
    assert good == [0, 1, 2, 3] and str(error) == "7: no"


def test_a_function_is_loaded_once_by_each_process_of_an_executor(executor, tmp_path):
    (tmp_path / "log").touch()
    assert list(fl.Dataset.range(99).map(CountsArrivals(tmp_path / "log"), 2, executor=executor)) == list(range(99))
    arrivals = (tmp_path / "log").read_text().split()
    assert len(arrivals) == len(set(arrivals))


def test_forked_workers_of_an_executor_draw_differently_and_a_dead_one_is_reported(run_python):
    done = run_python("""
        import multiprocessing, os, time, numpy as np, feedline as fl
        from concurrent.futures import ProcessPoolExecutor
        np.random.seed(0)
        with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool:
            ds = fl.Dataset.range(40).map(lambda _: time.sleep(0.005) or np.random.random(), 2, executor=pool)
            print(len(set(ds)))
            try:
                list(fl.Dataset.range(4).map(lambda _: os._exit(1), 2, executor=pool))
            except fl.WorkerError as error:
                print("died" in str(error))
    """)
    assert done.stdout == "40\nTrue\n"
