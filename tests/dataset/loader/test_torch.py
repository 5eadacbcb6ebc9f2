"""`feedline.torch` against PyTorch's own loader."""

import gc
import inspect
import json
import os
import pickle
import random
import signal
import tempfile
import threading
import time
from collections import OrderedDict, namedtuple
from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import feedline as fl

torch = pytest.importorskip("torch")
data = torch.utils.data
DataLoader, iterable = fl.torch.DataLoader, fl.torch.iterable

# These come from torch's own loader, which forks.
pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*use of fork")

Pair = namedtuple("Pair", "x y")


class Items(data.Dataset):
    def __init__(self, length, item=lambda index: index):
        self.length, self.item = length, item

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.item(index)


class Stream(data.IterableDataset):
    """Divides itself unevenly among the workers."""

    def __init__(self, item=lambda index: index):
        self.item = item

    def __len__(self):
        return 11

    def __iter__(self):
        worker = data.get_worker_info()
        return map(self.item, range(11) if worker is None else [range(3), range(3, 11)][worker.id])


def augmented(index):
    return index, random.random(), np.random.random(), torch.rand(())


def plain(value):
    """Something that compares equal only where types, dtypes, shapes and values all are."""
    if isinstance(value, torch.Tensor):
        return type(value), value.dtype, value.shape, value.is_contiguous(), value.tolist()
    if isinstance(value, dict):
        return type(value), plain(list(value.items()))
    if isinstance(value, tuple | list):
        return type(value), [plain(item) for item in value]
    return type(value), value


def assert_like_torch(dataset, make_arguments=dict, **arguments):
    """Two epochs, the length, and the next global draw."""

    def outcome(kind):
        torch.manual_seed(0)
        np.random.seed(0)
        random.seed(0)
        loader = kind(dataset, **make_arguments(), **arguments)
        return plain([list(loader), list(loader), len(loader), torch.rand(())])

    assert outcome(DataLoader) == outcome(data.DataLoader)


def seeded(seed=7):
    return torch.Generator().manual_seed(seed)


def restored(loader, state):
    loader.load_state_dict(json.loads(json.dumps(state)))
    return loader


SAMPLES = {
    "tuple": lambda i: (np.full((2, 3), i, np.float32), i, i / 2, i > 2),
    "list": lambda i: [torch.full((2,), i), [i, i + 1]],
    "dict": lambda i: {"b": np.int16(i), "a": {"text": f"t{i}", "raw": b"\0"}, "o": OrderedDict(k=i)},
    "namedtuple": lambda i: Pair(torch.tensor(i), (f"s{i}", np.array(i))),
    "string": str,
    "tensor": lambda i: torch.full((2, 3), i, dtype=torch.bfloat16).T,
    "mixed": lambda i: (i if i % 2 else i / 2, np.ones(2, [np.int8, np.float32][i % 2]), np.uint16(i)),
}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("batch_size", [3, None])
def test_the_same_batches(workers, batch_size):
    everything = Items(40, lambda index: {name: make(index) for name, make in SAMPLES.items() if name != "mixed"})
    assert_like_torch(everything, batch_size=batch_size, num_workers=workers)


@pytest.mark.parametrize("name", SAMPLES)
@pytest.mark.parametrize("drop_last", [False, True])
def test_the_same_batches_of_each_kind(name, drop_last):
    assert_like_torch(Items(7, SAMPLES[name]), batch_size=3, drop_last=drop_last)


LEAVES = st.sampled_from(
    [
        1,
        2.5,
        True,
        2**70,
        "a",
        None,
        np.float16(2),
        np.True_,
        np.array(["a"]),
        np.arange(2),
        np.ones(3, "f4"),
        np.ones((2, 2), "u1").T,
        np.ones(0),
        torch.ones(2),
        torch.tensor(3),
        torch.tensor(0.5),
        np.ones(2, ">i4"),
    ]
)
TREES = st.recursive(
    LEAVES,
    lambda inner: st.lists(inner, max_size=2) | st.tuples(inner, inner) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=4,
)


@settings(max_examples=60)
@given(st.lists(TREES, min_size=1, max_size=2), st.integers(1, 3))
def test_collation_gives_torchs_result_or_its_error(samples, copies):
    def outcome(kind):
        try:
            return plain(list(kind(samples * copies, batch_size=6)))
        except Exception as error:
            return type(error)

    assert outcome(DataLoader) == outcome(data.DataLoader)


IMAGE = np.arange(1 << 16, dtype=np.float64).reshape(256, 256)
LARGE = [
    IMAGE,
    IMAGE.T,
    IMAGE.astype(np.int64),
    IMAGE[1:],
    torch.tensor(IMAGE),
    torch.tensor(IMAGE, requires_grad=True),
]


@pytest.mark.parametrize(
    "wrap", [lambda x: x, lambda x: (x, 1, x), lambda x: {"a": "s", "b": x}], ids=["x", "()", "{}"]
)
def test_large_fields_collate_as_in_torch_even_where_samples_disagree(wrap):
    def outcome(kind, samples):
        try:
            (batch,) = kind(samples, batch_size=3)
        except Exception as error:
            return type(error)
        fields, structure = torch.utils._pytree.tree_flatten(batch)
        return structure, [
            (x.dtype, x.requires_grad, x.detach().numpy().tobytes()) for x in fields if torch.is_tensor(x)
        ]

    for first in LARGE:
        for other in [*(wrap(x + 1) for x in LARGE), (), {}]:
            samples = [wrap(first), other, wrap(first * 2)]
            assert outcome(DataLoader, samples) == outcome(data.DataLoader, samples)


@pytest.mark.parametrize("start", [0, 6, 13])
@pytest.mark.parametrize("way", ["tensor", "array", "dict", "placeholder"])
def test_a_dataset_that_begins_to_reuse_a_buffer_gives_the_right_batches_and_draws(way, start):
    tensor, array, row, placeholder = torch.zeros(()), np.zeros((), np.float32), {}, torch.zeros(())

    def item(index):
        sample = {"x": torch.tensor(float(index)), "draw": torch.rand(()), "mask": torch.zeros(())}
        if index < start:
            return sample
        array[...] = index
        row.update(sample)
        reused = {"tensor": {"x": tensor.fill_(index)}, "array": {"x": torch.from_numpy(array)}}
        return row if way == "dict" else sample | reused.get(way, {"mask": placeholder})

    fresh = Items(20, lambda index: {"x": torch.tensor(float(index)), "draw": torch.rand(()), "mask": torch.zeros(())})
    assert plain(list(DataLoader(Items(20, item), 4, seed=0))) == plain(list(DataLoader(fresh, 4, seed=0)))


SAMPLERS = {
    "list": lambda: {"sampler": [3, 1, 1, 8], "batch_size": 3},
    "random": lambda: {"sampler": data.RandomSampler(range(9)), "batch_size": 2},
    "generator": lambda: {"shuffle": True, "generator": seeded(), "batch_size": 2},
    "replacement": lambda: {"sampler": data.RandomSampler(range(9), True, 70, seeded()), "batch_size": 20},
    "subset": lambda: {"sampler": data.SubsetRandomSampler([1, 4, 5, 7]), "batch_size": 3, "drop_last": True},
    "weighted": lambda: {"sampler": data.WeightedRandomSampler([1, 2, 3], 6), "batch_size": None},
    "batch": lambda: {"batch_sampler": data.BatchSampler(data.RandomSampler(range(9), generator=seeded()), 4, False)},
    "distributed": lambda: {"sampler": data.DistributedSampler(range(9), 2, 1), "batch_size": 2},
}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("name", SAMPLERS)
def test_samplers_and_unseeded_augmentation_are_as_in_torch(name, workers):
    assert_like_torch(Items(9, augmented), SAMPLERS[name], num_workers=workers)


@pytest.mark.parametrize("name", SAMPLERS)
def test_samplers_resume_at_every_batch_whatever_the_global_generator_holds(name):
    def build():
        return DataLoader(Items(9), **SAMPLERS[name]())

    loader, batches, states = build(), [], []
    list(loader)
    for batch in loader:
        batches.append(batch)
        states.append(loader.state_dict())
    ended, following = loader.state_dict(), list(loader)
    for count, state in [*enumerate(states, 1), (None, ended)]:
        before = torch.manual_seed(99).get_state()
        again = restored(build(), state)
        assert torch.get_rng_state().equal(before)
        if count is not None:
            assert plain(list(again)) == plain(batches[count:])
        # The other samplers draw each epoch from the global generator, which is the program's to restore.
        if name not in ("random", "subset", "weighted"):
            assert plain(list(again)) == plain(following)


def test_a_distributed_sampler_follows_set_epoch_and_resumes_in_it():
    def build(kind, workers=0):
        return kind(Items(21), 2, sampler=data.DistributedSampler(range(21), 2, 0), num_workers=workers)

    ours, theirs = build(DataLoader, 2), build(data.DataLoader)
    ours.sampler.set_epoch(3)
    theirs.sampler.set_epoch(3)
    head = list(islice(ours, 2))
    assert plain(head + list(restored(build(DataLoader), ours.state_dict()))) == plain(list(theirs))


def test_manual_seed_decides_the_order_and_each_epoch_has_its_own():
    def orders(seed, save_first=False):
        torch.manual_seed(seed)
        loader = DataLoader(Items(30), 30, shuffle=True)
        if save_first:
            loader.state_dict()
        return [tuple(next(iter(loader)).tolist()) for _ in range(2)]

    assert orders(0) == orders(0, save_first=True)
    assert len({*orders(0), *orders(1)}) == 4


@pytest.mark.parametrize(("saved_with", "restored_with"), [(0, 2), (2, 1), (2, 0)])
def test_resumes_in_the_middle_of_an_epoch_with_any_workers_and_the_same_augmentation(saved_with, restored_with):
    def build(workers):
        return DataLoader(Items(50, augmented), 4, True, num_workers=workers, persistent_workers=workers == 2, seed=3)

    unbroken, loader = build(0), build(saved_with)
    expected = [list(unbroken) for _ in range(3)]
    first, head = list(loader), list(islice(loader, 5))
    state = loader.state_dict()
    loader.close()
    again = restored(build(restored_with), state)
    assert plain([first, head + list(again), list(again)]) == plain(expected)


@pytest.mark.parametrize("workers", [0, 2])
def test_getitems_and_collate_fn(workers):
    class Many(Items):
        def __getitems__(self, indices):
            return [(index, len(indices)) for index in indices]

    assert_like_torch(Many(7), batch_size=3, num_workers=workers)
    assert_like_torch(Many(7), batch_size=3, num_workers=workers, collate_fn=lambda s: (s, data.default_collate(s)))


def test_tensor_datasets_and_their_subsets():
    whole = data.TensorDataset(torch.rand(3, 9, 2).transpose(0, 1), torch.arange(9))
    subsets = data.Subset(data.Subset(whole, [8, -2, 0, 3]), [3, 1, 0]), data.Subset(whole, torch.tensor([4, 2]))
    for dataset in (whole, *subsets, whole + whole):
        assert_like_torch(dataset, lambda: {"generator": seeded()}, batch_size=4, shuffle=True)
    assert_like_torch(whole, batch_size=4, num_workers=2)


def test_added_collation_rules_hold_in_workers(monkeypatch):
    monkeypatch.setitem(data._utils.collate.default_collate_fn_map, int, lambda batch, collate_fn_map: sum(batch))
    for workers in (0, 2):
        assert list(DataLoader(Items(6), 3, num_workers=workers)) == [3, 12]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("batching", [{"batch_size": 2}, {"batch_size": 2, "drop_last": True}, {"batch_size": None}])
def test_an_iterable_dataset(workers, batching):
    assert_like_torch(Stream(augmented), num_workers=workers, **batching)


@pytest.mark.parametrize(("workers", "seed"), [(0, 1), (2, 1), (2, None)])
def test_an_iterable_dataset_resumes(workers, seed):
    def build(workers=workers):
        return DataLoader(Stream(augmented), 2, num_workers=workers, seed=seed)

    loader = build()
    batches, states = zip(*[(batch, loader.state_dict()) for batch in loader], strict=True)
    for count, state in enumerate(states, 1):
        assert plain(tuple(restored(build(), state))) == plain(batches[count:])
    with pytest.raises(fl.CheckpointError, match="copies_of_the_iterable=3"):
        build(3).load_state_dict(states[0])


def test_worker_init_fn_and_worker_info():
    def remember(number):
        worker = data.get_worker_info()
        worker.dataset.item = lambda index: (index, number, worker.id, worker.num_workers, worker.seed, random.random())
        random.seed(number)

    assert_like_torch(Items(200), batch_size=2, num_workers=2, worker_init_fn=remember)
    assert list(fl.Dataset.range(1).map(lambda _: data.get_worker_info(), 1, executor="process")) == [None]


def test_an_error_in_worker_init_fn_arrives():
    with pytest.raises(ZeroDivisionError) as caught:
        list(DataLoader(Items(4), num_workers=2, worker_init_fn=lambda number: 1 / number))
    assert "while starting worker 0" in caught.value.__notes__


@pytest.mark.parametrize("persistent", [False, True])
def test_persistent_workers_keep_their_dataset_and_others_start_afresh(persistent):
    calls = []
    counting = Items(6, lambda index: calls.append(index) or (len(calls), torch.rand(())))
    assert_like_torch(counting, num_workers=2, persistent_workers=persistent)
    assert_like_torch(Stream(augmented), num_workers=2, persistent_workers=persistent)


def test_persistent_workers_outlive_a_break_and_end_with_the_loader(tmp_path):
    def log(number):
        with open(tmp_path / "log", "a") as file:
            print(number, file=file)

    gc.collect()
    before = threading.active_count()
    loader = DataLoader(Items(300), 2, num_workers=2, persistent_workers=True, worker_init_fn=log)
    list(islice(loader, 20))
    assert torch.cat(list(loader)).tolist() == list(range(300))
    assert sorted((tmp_path / "log").read_text().split()) == ["0", "1"]
    del loader
    gc.collect()
    deadline = time.monotonic() + 10
    while threading.active_count() > before and time.monotonic() < deadline:
        time.sleep(0.01)
    assert threading.active_count() <= before


def test_prefetch_factor_bounds_what_is_loaded_ahead(tmp_path):
    touching = Items(500, lambda index: (tmp_path / str(index)).touch() or index)
    batches = iter(DataLoader(touching, num_workers=2, prefetch_factor=3))
    assert torch.cat(list(islice(batches, 100))).tolist() == list(range(100))
    assert len(list(tmp_path.iterdir())) <= 106


def test_tensors_cross_processes_as_they_are():
    big = torch.arange(1 << 22, dtype=torch.float32)
    tensors = [
        big[5:9],
        big[: 1 << 16].view(4, 4, 64, 64).to(memory_format=torch.channels_last),
        big[:99:3],
        torch.ones(1).expand(3, 2),
        torch.tensor(2, dtype=torch.bfloat16),
        torch.ones(2, dtype=torch.complex64).conj(),
        torch.ones(2, requires_grad=True),
        torch.nn.Parameter(torch.ones(2)),
        torch.empty(0, 3),
    ]
    results = list(fl.Dataset.range(len(tensors)).map(lambda n: tensors[n], 1, executor="process"))
    for result, tensor in zip(results, tensors, strict=True):
        assert (type(result), result.dtype, result.requires_grad) == (type(tensor), tensor.dtype, tensor.requires_grad)
        assert result.equal(tensor)
    assert results[0].untyped_storage().nbytes() == 16
    assert results[1].is_contiguous(memory_format=torch.channels_last)


def test_a_collate_fn_that_calls_torchs_does_not_use_shared_memory():
    loader = DataLoader([torch.ones(2)] * 2, 2, num_workers=1, collate_fn=lambda s: data.default_collate(s).is_shared())
    assert list(loader) == [False]


def test_pin_memory_without_an_accelerator_warns_as_in_torch():
    if torch.accelerator.is_available():
        assert next(iter(DataLoader(Items(4), 2, pin_memory=True))).is_pinned()
    else:
        with pytest.warns(UserWarning, match="pin_memory"):
            assert plain(list(DataLoader(Items(4), 2, pin_memory=True))) == plain(list(DataLoader(Items(4), 2)))


class Pinnable(list):
    def pin_memory(self):
        return ("pinned", *self)


@pytest.mark.parametrize("workers", [0, 2])
def test_pin_memory_pins_each_batch_and_may_change_at_a_restore(workers, monkeypatch):
    monkeypatch.setattr(fl.torch, "can_pin", lambda: True)
    loader = DataLoader(Items(6), 2, collate_fn=Pinnable, pin_memory=True, num_workers=workers)
    assert list(loader) == [("pinned", 0, 1), ("pinned", 2, 3), ("pinned", 4, 5)]
    next(iter(loader))
    assert list(restored(DataLoader(Items(6), 2, collate_fn=list), loader.state_dict())) == [[2, 3], [4, 5]]


def test_it_stands_in_for_torchs_class():
    loader = DataLoader(Items(9), 2, True)
    assert isinstance(loader, data.DataLoader) and DataLoader[int]
    assert (len(loader.sampler), len(loader.batch_sampler), loader.batch_size, loader.num_workers) == (9, 5, 2, 0)
    ours, theirs = (list(inspect.signature(kind.__init__).parameters) for kind in (DataLoader, data.DataLoader))
    assert ours == [*theirs, "seed"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"pin_memory_device": "cuda"}, "pin_memory_device"),
        ({"dataset": fl.Dataset.range(3), "num_workers": 1, "multiprocessing_context": "fork"}, "fork"),
        ({"multiprocessing_context": "spawn"}, "multiprocessing_context"),
        ({"timeout": 1}, "timeout"),
        ({"num_workers": 1, "timeout": -1}, "timeout"),
        ({"persistent_workers": True}, "persistent_workers"),
        ({"prefetch_factor": 2}, "prefetch_factor"),
        ({"num_workers": 1, "prefetch_factor": 0}, "prefetch_factor"),
        ({"seed": 0, "generator": seeded()}, "not both"),
        ({"generator": 3}, "generator"),
        ({"worker_init_fn": 3}, "worker_init_fn"),
        ({"dataset": Stream(), "shuffle": True}, "IterableDataset"),
        ({"dataset": Stream(), "sampler": [0]}, "IterableDataset"),
    ],
)
def test_what_cannot_be_honoured_raises(arguments, words):
    with pytest.raises(fl.InvalidArgumentError, match=words):
        DataLoader(**{"dataset": Items(3)} | arguments)


def test_the_numpy_loader_takes_torch_datasets_but_no_iterable_ones():
    batches = [batch.tolist() for _ in range(2) for batch in fl.DataLoader(Items(2, lambda _: torch.rand(())), seed=0)]
    assert batches[:2] == batches[2:] and batches[0] != batches[1]
    with pytest.raises(fl.InvalidArgumentError, match=r"feedline\.torch"):
        fl.DataLoader(Stream())


def test_a_dataset_becomes_tensors():
    ds = fl.Dataset.from_tensor_slices({"x": np.eye(5, dtype=np.float32), "name": list("abcde")})
    expected = plain(list(data.DataLoader(list(ds), 2)))
    assert plain(list(DataLoader(ds, 2))) == plain(list(DataLoader(iterable(ds), 2))) == expected
    assert plain(list(DataLoader(ds.map(dict), 2, num_workers=2))) == expected
    assert next(iter(DataLoader(ds.batch(2), None)))["x"].equal(torch.eye(5)[:2])


NUMBERS = fl.Dataset.range(31)
PIPELINES = {
    "seeded": NUMBERS.shuffle(8, seed=1),
    "unseeded": NUMBERS.shuffle(8).map(int),
    "permuted": NUMBERS.shuffle(),
    "children": fl.Dataset.range(4).shuffle(4).interleave(lambda n: NUMBERS.shard(4, n).shuffle(5)),
}


@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (3, False), (2, True)])
@pytest.mark.parametrize("name", PIPELINES)
def test_iterable_gives_each_element_once_in_a_new_order_under_torchs_loader(name, workers, persistent):
    loader = data.DataLoader(iterable(PIPELINES[name]), None, num_workers=workers, persistent_workers=persistent)
    first, second = ([int(x) for x in loader] for _ in range(2))
    assert sorted(first) == sorted(second) == list(range(31)) and first != second
    if name == "seeded":
        assert second == list(PIPELINES[name].with_epoch(1))


@pytest.mark.parametrize("kind", [data.DataLoader, DataLoader])
def test_iterable_has_a_length_and_set_epoch(kind):
    dataset = iterable(PIPELINES["seeded"])
    loader = kind(dataset, None, num_workers=2, persistent_workers=True)
    assert len(list(loader)) == len(loader) == 31
    dataset.set_epoch(5)
    for epoch in (5, 6):
        assert [int(x) for x in loader] == list(PIPELINES["seeded"].with_epoch(epoch))


def test_iterable_pickles_for_spawned_workers_and_removes_its_file(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    dataset = iterable(NUMBERS.shuffle(8).map(lambda x: int(x)))
    copy = pickle.loads(pickle.dumps(dataset))
    assert list(dataset) != list(copy)
    del dataset
    assert not list(tmp_path.iterdir())


# These kill workers, which leaves none warm for tests after them.


def test_timeout_raises_after_the_good_batches():
    slow, good = Items(9, lambda index: time.sleep(600) if index == 3 else index), []
    loader = DataLoader(slow, num_workers=2, timeout=1)
    with pytest.raises(RuntimeError, match="timed out after 1 seconds") as caught:
        good.extend(map(int, loader))
    assert isinstance(caught.value, fl.WorkerError) and good == [0, 1, 2]
    assert list(map(int, restored(DataLoader(Items(9)), loader.state_dict()))) == list(range(3, 9))


def test_a_worker_that_dies_with_its_copy_of_an_iterable_is_an_error():
    dying = Stream(lambda index: os.kill(os.getpid(), signal.SIGKILL) if index == 1 else index)
    with pytest.raises(fl.WorkerError, match="died with signal SIGKILL"):
        list(DataLoader(dying, num_workers=1))
