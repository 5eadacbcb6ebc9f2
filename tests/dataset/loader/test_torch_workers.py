"""What the workers of `feedline.torch.DataLoader` inherit, as forks and as fresh interpreters, and bad batches."""

import enum
import gc
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections import namedtuple
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import feedline as fl
from feedline.iterators.workers import fork_safety, forking

torch = pytest.importorskip("torch")
data = torch.utils.data
DataLoader = fl.torch.DataLoader

pytestmark = [
    pytest.mark.skipif(multiprocessing.get_all_start_methods()[0] != "fork", reason="torch does not fork here"),
    pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*use of fork"),
]


class Items:
    def __init__(self, length, item):
        self.length, self.item = length, item

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.item(index)


def loaded(length, item, **arguments):
    return list(DataLoader(Items(length, item), None, **{"num_workers": 1} | arguments))


def is_forked(_):
    return "_pytest.main" in sys.modules


@contextmanager
def thread_named(name):
    done = threading.Event()
    thread = threading.Thread(target=done.wait)
    thread.start()
    Path(f"/proc/self/task/{thread.native_id}/comm").write_text(name)
    try:
        yield
    finally:
        done.set()
        thread.join()
    while Path(f"/proc/self/task/{thread.native_id}").exists():
        time.sleep(0.001)


def test_forks_see_modules_as_they_are_at_each_iter(monkeypatch):
    loader = DataLoader(Items(2, lambda index: index * np.gain), None, num_workers=2)
    for gain in (10, 20):
        monkeypatch.setattr(np, "gain", gain, raising=False)
        batches = iter(loader)
        np.gain = 0
        assert list(batches) == [0, gain]


def test_forks_know_the_rank():
    store = pytest.importorskip("torch.testing._internal.distributed.fake_pg").FakeStore()
    torch.distributed.init_process_group("fake", rank=1, world_size=2, store=store)
    try:
        assert loaded(1, lambda _: torch.distributed.get_rank()) == [1]
    finally:
        torch.distributed.destroy_process_group()


def test_each_fork_has_its_own_place_in_an_open_file(tmp_path):
    (tmp_path / "bytes").write_bytes(bytes(range(200)))
    with open(tmp_path / "bytes", "rb", 0) as file:
        file.seek(5)
        assert loaded(4, lambda _: file.read(1)[0], num_workers=2) == [5, 5, 6, 6]
        assert file.tell() == 5


def test_classes_keep_their_identity_on_the_way_to_a_fork_and_back():
    Colour, Row = enum.Enum("Colour", "red green"), namedtuple("Row", "same colour")

    class Refusal(Exception):
        lock = threading.Lock()

    def item(colour):
        if colour is Colour.green:
            raise Refusal
        return Row(colour is Colour.red, colour), namedtuple("Late", "x")(3)

    batches = iter(DataLoader(Items(2, item), None, sampler=list(Colour), num_workers=1))
    row, late = next(batches)
    assert type(row) is Row and row == (True, Colour.red) and late.x == 3
    with pytest.raises(Refusal):
        next(batches)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_shared_tensors_values_queues_and_proxies(method):
    context = multiprocessing.get_context(method)
    with multiprocessing.get_context("fork").Manager() as manager:
        tensor, count, table, queue = (
            torch.zeros(4).share_memory_(),
            context.Value("i"),
            manager.dict(),
            context.Queue(),
        )
        epoch, view, private = multiprocessing.get_context("fork").Value("i"), tensor[1::2], torch.zeros(1)

        def item(index):
            with count.get_lock():
                count.value += 1
            view[index] += 1
            private.add_(1)
            queue.put(index)
            table[index] = table["gain"]
            return int(tensor[0]), epoch.value

        loader = DataLoader(
            Items(2, item), None, num_workers=1, persistent_workers=True, multiprocessing_context=method
        )
        for number in range(2):
            tensor[0] = epoch.value = table["gain"] = number
            assert list(loader) == [[number, number]] * 2
        loader.close()
        assert (count.value, dict(table), tensor.tolist()) == (4, {0: 1, 1: 1, "gain": 1}, [1, 2, 0, 2])
        assert [queue.get(timeout=10) for _ in range(4)] == [0, 1, 0, 1] and private.item() == 0


def test_a_fresh_worker_takes_hundreds_of_shared_tensors_and_refuses_a_lock_that_it_cannot_share():
    tensors, value = [torch.tensor(n).share_memory_() for n in range(260)], multiprocessing.Value("i")
    total = loaded(1, lambda _: sum(int(x) for x in tensors if x.is_shared()), multiprocessing_context="spawn")
    assert total == [sum(range(260))]
    with pytest.raises(fl.FailedPreconditionError, match="get_context"):
        loaded(1, lambda _: value.get_lock(), multiprocessing_context="spawn")


def test_datasets_and_the_numpy_loader_never_fork():
    assert list(DataLoader(fl.Dataset.range(1).map(is_forked), None, num_workers=1)) == [False]
    assert list(DataLoader(fl.Dataset.range(1).map(is_forked), None, sampler=[0], num_workers=1)) == [False]
    assert list(fl.DataLoader(Items(1, is_forked), None, num_workers=1)) == [False]


@pytest.mark.parametrize(
    ("name", "runtime"), [("tf_Compute", "TensorFlow"), ("polars-0", "Polars"), ("event_engine", "gRPC")]
)
def test_no_fork_beside_a_runtime_that_would_not_survive_it_unless_asked_for(name, runtime):
    loader = DataLoader(Items(1, is_forked), None, num_workers=1)
    with thread_named(name):
        with pytest.warns(UserWarning, match=f"{runtime} is running.*do not inherit") as caught:
            assert list(loader) + list(loader) == [False, False]
        assert len(caught) == 1 and caught[0].filename == __file__
        assert loaded(1, is_forked, multiprocessing_context="fork") == [True]
        assert loaded(1, is_forked, multiprocessing_context="spawn") == [False]


def test_a_fork_that_fails_for_being_one_is_replaced_by_a_fresh_worker():
    def item(index):
        if is_forked(index) and index > 0:
            torch.cuda._is_in_bad_fork = lambda: True
            torch.cuda._lazy_init()
        return index

    class Stream(data.IterableDataset):
        def __iter__(self):
            return map(item, range(3))

    for dataset in (Items(3, item), Stream()):
        loader = DataLoader(dataset, None, num_workers=1, timeout=1)
        with pytest.warns(UserWarning, match="forked subprocess") as caught:
            assert list(loader) + list(loader) == [0, 1, 2] * 2
        assert len(caught) == 1
    with pytest.raises(RuntimeError, match="forked subprocess"):
        loaded(3, item, multiprocessing_context="fork")
    assert not fork_safety.blames_fork(FileNotFoundError("cutlery/fork/1.jpg"))


def test_jax_counts_once_it_has_started(run_python):
    pytest.importorskip("jaxlib")
    done = run_python(
        """
        import jax
        from feedline.iterators.workers.fork_safety import running_runtime
        print(running_runtime(), jax.numpy.ones(()), running_runtime())
    """,
        env={"JAX_PLATFORMS": "cpu"},
    )
    assert done.stdout == "None 1.0 JAX or TensorFlow\n"


def test_forks_are_made_safely_while_a_pipeline_draws_on_other_threads():
    def draw(_):
        return float(torch.rand(300_000)[0]) + np.random.random(300_000)[0]

    with iter(fl.Dataset.counter().map(draw, 2).prefetch(100_000)) as busy:
        next(busy)
        for _ in range(4):
            assert len(loaded(2, lambda index: draw(index) + sum(fl.Dataset.range(3).prefetch()), num_workers=2)) == 2


def test_a_fork_that_is_stuck_on_a_lock_is_replaced(monkeypatch):
    class Output:
        lock = threading.Lock()

        def flush(self):
            if os.getpid() != parent:
                with self.lock:
                    pass

    parent = os.getpid()
    monkeypatch.setattr(forking, "_ANSWER_SECONDS", 0.2)
    monkeypatch.setattr(sys, "stdout", Output())
    with Output.lock:
        batches = iter(DataLoader(range(3), None, num_workers=1))
    assert list(batches) == [0, 1, 2]


def test_a_fork_that_dies_is_replaced_by_the_loops_own_thread(tmp_path):
    def item(index):
        if index == 3 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return index, torch.is_grad_enabled()

    with torch.no_grad():
        assert loaded(6, item, num_workers=2) == [[index, False] for index in range(6)]


def test_no_fork_outlasts_its_loop():
    def children():
        return {pid for path in Path("/proc/self/task").glob("*/children") for pid in path.read_text().split()}

    gc.collect()
    before, loader = children(), DataLoader(Items(999, lambda index: 1 // index), num_workers=2)
    iter(loader)
    assert children() <= before
    with pytest.raises(ZeroDivisionError):
        list(loader)
    assert children() <= before


def outcomes(loader):
    batches, found = iter(loader), []
    for _ in range(30):
        try:
            found.append(next(batches).tolist())
        except StopIteration:
            return found
        except OSError:
            found.append("error")
    raise AssertionError("The loop does not end")


def fragile(index):
    if index in (0, 5, 6, 13):
        raise OSError(index)
    return index


class FragileIterator(data.IterableDataset):
    def __iter__(self):
        return map(fragile, range(14))


class FragileGenerator(data.IterableDataset):
    def __iter__(self):
        worker = data.get_worker_info()
        yield from map(fragile, range(7 if worker and worker.id else 1, 13))


FRAGILE = [Items(14, fragile), FragileIterator(), FragileGenerator()]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("dataset", FRAGILE, ids=lambda dataset: type(dataset).__name__)
def test_next_goes_on_after_a_bad_batch_as_in_torch(dataset, workers):
    assert outcomes(DataLoader(dataset, 2, num_workers=workers)) == outcomes(
        data.DataLoader(dataset, 2, num_workers=workers)
    )


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("dataset", FRAGILE, ids=lambda dataset: type(dataset).__name__)
def test_the_state_is_that_of_the_last_good_batch(dataset, workers):
    loader = DataLoader(dataset, 2, num_workers=workers)
    expected, batches, done = outcomes(loader), iter(loader), 0
    for count, outcome in enumerate(expected[:6], 1):
        if outcome == "error":
            with pytest.raises(OSError, match=r"\d"):
                next(batches)
        else:
            assert next(batches).tolist() == outcome
            done = count
        again = DataLoader(dataset, 2, num_workers=workers)
        again.load_state_dict(loader.state_dict())
        assert outcomes(again) == expected[done:]


def test_an_error_that_is_not_of_one_batch_ends_the_epoch_with_a_warning():
    loader = DataLoader(fl.Dataset.range(1, 9).map(fragile).filter(bool), 2)
    with pytest.warns(UserWarning, match="ends early.*ignore_errors"):
        assert outcomes(loader) == [[1, 2], [3, 4], "error"]
    again = DataLoader(fl.Dataset.range(1, 9).map(int).filter(bool), 2)
    again.load_state_dict(loader.state_dict())
    assert outcomes(again) == [[5, 6], [7, 8]]


def test_in_order_may_be_false():
    loader = DataLoader(range(4), 2, num_workers=2, in_order=False)
    assert not loader.in_order and outcomes(loader) == [[0, 1], [2, 3]]
