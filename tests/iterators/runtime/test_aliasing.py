"""A function's results are never overwritten by its later calls, and fresh ones are not copied."""

import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from pipelines import block_size
from reuse import LENGTHS, WAYS, Sample, last, over, reusing, zeros

import feedline as fl
from feedline.iterators.plans.nodes import stages

D = fl.Dataset
COUNT = 12
NUMBERS = list(range(COUNT))
LARGE = LENGTHS[-1]
# Free-threaded Python cannot prove that a function has not kept its input.
LENDS = "t" not in sys.abiflags


class Lookup:
    def __init__(self, write):
        self.write = write

    def __len__(self):
        return COUNT

    def __getitem__(self, n):
        return self.write(n)


def flat(batches):
    return [sample for batch in batches for sample in batch]


CALLERS = {
    "map": lambda write: D.range(COUNT).map(write),
    "map on a thread": lambda write: D.range(COUNT).map(write, 1),
    "map of large elements": lambda write: D.range(COUNT).map(lambda n: (n, zeros(LARGE))).map(lambda n, _: write(n)),
    "random_map": lambda write: D.range(COUNT).random_map(lambda n, rng: write(n)),
    "vectorized": lambda write: (
        D.range(COUNT).map(lambda n: np.full(n + 1, n)).map(lambda x: [write(x[0, 0])], vectorized=True)
    ),
    "scan": lambda write: D.range(COUNT).scan(0, lambda state, n: (state, write(n))),
    "generator": lambda write: D.from_generator(lambda: map(write, NUMBERS)),
    "sequence": lambda write: D.from_sequence(Lookup(write)),
    "flat_map": lambda write: D.range(COUNT).flat_map(lambda n: D.from_sequence([write(n)])),
    "interleave": lambda write: D.range(COUNT).interleave(lambda n: D.from_sequence([write(n)]).take(1), 5),
    "loader": lambda write: flat(fl.DataLoader(Lookup(write), 5, collate_fn=list)),
    "loader of maps": lambda write: flat(fl.DataLoader(D.range(COUNT).map(write), 5, collate_fn=list)),
    "collate_fn": lambda write: fl.DataLoader(NUMBERS, 1, collate_fn=lambda samples: write(samples[0])),
}


@pytest.mark.parametrize("caller", CALLERS)
def test_results_survive_whatever_holds_their_memory(caller):
    for way in WAYS:
        for length, every in (LENGTHS[0], 5), (LARGE, 1), (LARGE, 5):
            write, read = reusing(way, length, every)
            with block_size(1000):
                assert list(map(read, list(CALLERS[caller](write)))) == NUMBERS, (way, length, every)


@pytest.mark.parametrize("length", LENGTHS)
def test_results_in_the_memory_of_other_libraries(length):
    torch, pandas, arrow, pillow = map(pytest.importorskip, ["torch", "pandas", "pyarrow", "PIL.Image"])
    tensor, storage = torch.zeros(length, dtype=torch.int64), torch.UntypedStorage(8 * length)
    writes = [
        tensor.fill_,
        lambda n: tensor.fill_(n)[:],
        lambda n: tensor.fill_(n).detach(),
        lambda n: Sample(tensor.fill_(n).data),
        lambda n: torch.empty(0, dtype=torch.int64).set_(storage).fill_(n),
        lambda n: tensor.fill_(n).numpy(),
        *[over(zeros, show)(length)[0] for show in (torch.from_numpy, arrow.array, torch.from_dlpack)],
        over(zeros, lambda memory: pandas.Series(memory, copy=False))(length)[0],
        over(zeros, lambda memory: pillow.fromarray(memory.view(np.uint8)[None, :-7]))(length)[0],
    ]
    for number, write in enumerate(writes):
        results = list(D.range(COUNT).map(int).map(write))
        assert [last(x.data if isinstance(x, Sample) else x) for x in results] == NUMBERS, number


@pytest.mark.parametrize("length", LENGTHS)
def test_torch_loaders_batch_samples_that_share_a_buffer(length):
    torch = pytest.importorskip("torch")
    from feedline.torch import DataLoader

    write, tensor = reusing("array over a bytearray", length)[0], torch.zeros(4 * length)

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return map(write, NUMBERS)

    for dataset in Lookup(write), Lookup(tensor.fill_), Stream():
        assert list(map(last, flat(DataLoader(dataset, 5)))) == NUMBERS
    mixed = DataLoader(Lookup(lambda n: (np.zeros(20_000), write(n))), 5)
    assert list(map(last, flat(batch[1] for batch in mixed))) == NUMBERS


@pytest.mark.parametrize("length", LENGTHS)
def test_a_function_that_keeps_its_first_input_as_its_buffer(length):
    held = []

    def running_total(x):
        if held:
            held[0] += x
        else:
            held.append(x)
        return held[0]

    with block_size(1000):
        totals = list(D.range(COUNT).map(lambda _: np.ones(length)).map(running_total))
    assert list(map(last, totals)) == list(range(1, COUNT + 1))


@pytest.mark.parametrize("take", [lambda sample: sample["x"], lambda sample: sample.pop("x")])
def test_a_function_that_keeps_one_part_of_its_input_and_returns_another(take):
    held = []

    def into_the_first(sample):
        held.append(take(sample))
        held[0][:] = held[-1]
        return held[0][1:]

    with block_size(1000):
        results = list(D.range(COUNT).map(lambda n: {"x": np.full(LARGE + 1, n)[1:]}).map(into_the_first))
    assert list(map(last, results)) == NUMBERS


def test_a_function_that_puts_its_buffer_into_its_input():
    write = reusing("array", LARGE)[0]

    def fill(sample):
        sample.data = write(sample.data)
        return sample

    with block_size(1000):
        assert [last(sample.data) for sample in list(D.range(COUNT).map(Sample).map(fill))] == NUMBERS


SOURCES = {
    "slices": lambda buffer: D.from_tensor_slices(buffer[None]),
    "slices of a tree": lambda buffer: D.from_tensor_slices({"x": buffer[None], "y": ["a"]}).map(lambda row: row["x"]),
    "tensors": D.from_tensors,
    "sequence": lambda buffer: D.from_sequence(buffer[None]),
    "generator's arguments": lambda buffer: D.from_generator(iter, args=[buffer[None]]),
    "member": lambda buffer: D.range(0) + D.from_tensors(buffer).cache(),
    "in a closure": lambda buffer: (lambda inner: D.range(1).flat_map(lambda _: inner))(D.from_tensors(buffer)),
}
PARENTS = {
    "flat_map": lambda make: D.range(COUNT).flat_map(make),
    "interleave": lambda make: D.range(COUNT).interleave(make, 5, num_parallel_calls=2),
    "group_by_window": lambda make: D.range(COUNT).group_by_window(int, lambda key, _: make(key), 1),
    "map": lambda make: D.range(COUNT).map(make).flat_map(lambda child: child),
    "scan": lambda make: D.range(COUNT).scan(0, lambda state, n: (state, make(n))).flat_map(lambda child: child),
}


@pytest.mark.parametrize("parent", PARENTS)
def test_datasets_over_a_buffer_that_is_refilled(parent):
    for name, source in SOURCES.items():
        for length in LENGTHS:
            write = reusing("array", length)[0]
            with block_size(1000):
                children = PARENTS[parent](lambda n, source=source, write=write: source(write(n)))
                assert list(map(last, list(children))) == NUMBERS, (name, length)


def test_datasets_that_need_no_copy_get_none(tmp_path):
    np.save(tmp_path / "x.npy", zeros(LARGE))
    mapped, outside, addresses = np.load(tmp_path / "x.npy", mmap_mode="r"), D.from_tensor_slices(zeros(LARGE)), []

    def address(ds):
        return stages(ds._plan)[0].block.columns()[0].ctypes.data

    def noted(ds):
        addresses.append(address(ds))
        return ds

    rows = D.range(3).map(lambda _: zeros(LARGE))
    for parent, make in [
        (rows, lambda _: outside.take(2)),
        (rows, lambda _: D.from_tensor_slices(mapped[1:])),
        (rows, lambda _: D.from_tensor_slices(np.asarray(mapped))),
        (rows, lambda _: D.from_tensor_slices({"x": zeros(LARGE)})),
        *[(rows, lambda row: D.from_tensor_slices(row[1:]))] * LENDS,
        (D.range(3 * LARGE).window(LARGE), lambda window: window.batch(2)),
    ]:
        addresses.clear()
        assert list(map(address, list(parent.map(lambda x, make=make: noted(make(x)))))) == addresses


def test_children_share_what_is_not_data():
    rng, lookup = np.random.default_rng(0), Lookup([].append)
    draws = D.range(COUNT).flat_map(lambda _: D.from_generator(lambda rng: [rng.random()], args=[rng]))
    assert len(set(draws)) == COUNT
    assert all(child._plan.function.sequence is lookup for child in D.range(3).map(lambda _: D.from_sequence(lookup)))


def test_large_fresh_results_and_views_of_the_input_are_not_copied():
    torch = pytest.importorskip("torch")
    addresses = []

    def noted(value):
        addresses.append(value.data_ptr() if torch.is_tensor(value) else value.ctypes.data)
        return value

    constant = np.arange(3)
    makers = [
        lambda x: noted(np.ones(LARGE)),
        lambda x: noted(np.ones((2, LARGE))[1]),
        lambda x: noted(np.frombuffer(bytearray(8 * LARGE))),
        lambda x: noted(torch.ones(2, 4 * LARGE)[1]),
        *[lambda x: noted(x), lambda x: noted(x[:, 1:])] * LENDS,
    ]
    batches = D.from_tensor_slices([bytes(40 * LARGE)] * 8).decode_raw(np.uint8).batch(2)
    for number, make in enumerate(makers):
        addresses.clear()
        results = list(batches.map(lambda x, make=make: {"sample": Sample(make(x)), "shared": constant}))
        for result in results:
            noted(result["sample"].data)
        assert addresses[:4] == addresses[4:], number


def test_what_is_not_data_is_passed_on_as_it_is(tmp_path):
    class Marker:
        pass

    np.save(tmp_path / "x.npy", zeros(LARGE))
    guarded = SimpleNamespace(lock=threading.Lock())
    with open(tmp_path / "x.npy", "rb") as file:
        for thing in object(), Marker(), Marker, last, file, guarded, np.load(tmp_path / "x.npy", mmap_mode="r"):
            assert all(result is thing for result in D.range(3).map(lambda _, thing=thing: thing))
    with ThreadPoolExecutor(1) as pool:
        assert list(D.range(5).map(lambda n: pool.submit(int, n)).map(lambda future: future.result(10))) == NUMBERS[:5]
    samples = [Sample(0), Sample(1)]
    assert list(map(id, D.from_sequence(samples))) == list(map(id, samples))
    assert (list(map(id, list(D.from_sequence(samples).map(lambda sample: sample)))) == list(map(id, samples))) == LENDS


def test_a_kept_input_is_noticed_while_the_thread_that_made_it_catches_up():
    """Without the GIL, a reference that another thread dropped is counted until the object's maker next runs."""
    samples, held, turns = [], [], threading.Barrier(2)

    def make():
        samples.extend([Sample(0)] * 2)
        for _ in range(3):
            turns.wait()

    def keep(x):
        held.append(x)
        turns.wait()
        turns.wait()
        return x

    with ThreadPoolExecutor(1) as pool:
        pool.submit(make)
        turns.wait()
        while not turns.n_waiting:
            time.sleep(0.01)
        time.sleep(0.01)
        del samples[1]
        (result,) = D.from_sequence(samples).map(keep)
    assert result is not held[0]
