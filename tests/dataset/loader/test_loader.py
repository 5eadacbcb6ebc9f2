"""`fl.DataLoader` and `fl.MapDataset`, which need no torch."""

import gc
import itertools
import json
import os
import pickle
import random
import signal
import threading
from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import feedline as fl
from feedline.testing import assert_same


class Items(fl.MapDataset):
    def __init__(self, length, item=lambda index: index):
        self.length, self.item = length, item

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.item(index)


def augmented(index):
    return index, random.random(), np.random.random()


def lists(batches):
    return [batch.tolist() for batch in batches]


def restored(loader, state):
    loader.load_state_dict(json.loads(json.dumps(state)))
    return loader


def assert_resumes_at_every_cut(build, build_again=None):
    """Over two epochs, and after the end of each. The epoch that follows must match too."""
    loader, epochs, cuts = build(), [], []
    for epoch in range(3):
        epochs.append([])
        cuts.append((epoch, 0, loader.state_dict()))
        for batch in loader:
            epochs[-1].append(batch)
            cuts.append((epoch, len(epochs[-1]), loader.state_dict()))
    for epoch, count, state in cuts:
        if epoch < 2:
            again = (build_again or build)()
            again = restored(again, restored(again, state).state_dict())
            assert again.epoch == epoch
            assert_same([list(again), list(again)], [epochs[epoch][count:], epochs[epoch + 1]])


@given(st.integers(0, 50), st.integers(1, 9), st.booleans(), st.booleans())
def test_batches_and_len_agree_with_slicing(length, size, shuffle, drop_last):
    loader = fl.DataLoader(Items(length), size, shuffle, drop_last=drop_last, seed=3)
    order = [int(x) for x in (fl.Dataset.range(length).shuffle(seed=3) if shuffle else range(length))]
    expected = [order[start : start + size] for start in range(0, length, size)]
    expected = [batch for batch in expected if len(batch) == size or not drop_last]
    assert lists(loader) == expected
    assert len(loader) == len(iter(loader)) == len(expected)


def test_batches_are_those_of_dataset_batch():
    items = Items(5, lambda i: {"x": np.full(2, i, np.float32), "rest": (f"s{i}", b"a\0", [i, 1], None)})
    with pytest.warns(UserWarning, match="fill_missing"):
        expected = list(fl.Dataset.from_sequence(items).batch(2))
    assert_same(list(fl.DataLoader(items, 2)), expected)
    assert list(fl.DataLoader(Items(3, type), None)) == [int] * 3


@pytest.mark.parametrize("seed", [None, 0])
def test_each_iteration_has_a_new_order_even_after_a_break(seed):
    loader = fl.DataLoader(Items(60), 30, True, seed=seed)
    firsts = [next(iter(loader)).tolist() for _ in range(2)]
    orders = [np.concatenate(list(loader)).tolist() for _ in range(2)]
    assert len({tuple(order[:30]) for order in firsts + orders}) == 4
    assert sorted(orders[0]) == sorted(orders[1]) == list(range(60))
    assert loader.epoch == 4


def test_samplers_collate_fn_and_getitems():
    class Many(Items):
        def __getitems__(self, indices):
            return [-index for index in indices]

    assert lists(fl.DataLoader({"a": 1, "b": 2}, 2, sampler=["b", "a", "b"])) == [[2, 1], [2]]
    assert list(fl.DataLoader(Many(9), batch_sampler=[[1, 2], [5]], collate_fn=tuple)) == [(-1, -2), (-5,)]
    assert lists(islice(fl.DataLoader(Items(9), 2, sampler=itertools.cycle([4, 5, 6])), 2)) == [[4, 5], [6, 4]]


def test_with_a_seed_augmentation_is_the_same_for_any_workers_and_differs_everywhere_else():
    def draws(workers, seed=5, sampler=None):
        loader = fl.DataLoader(Items(90, augmented), 4, sampler=sampler, num_workers=workers, seed=seed)
        return [value for _ in range(2) for _, first, second in loader for value in (*first, *second)]

    assert draws(0) == draws(1) == draws(3)
    others = draws(0) + draws(0, 6) + draws(0, sampler=range(1, 90)) + draws(2, None)
    assert len(set(others)) == len(others)


def test_a_seed_leaves_the_training_loops_generators_alone():
    def next_draws(loader):
        random.seed(1)
        np.random.seed(1)
        list(loader)
        return augmented(0)

    assert next_draws(fl.DataLoader(Items(5, augmented), seed=0, sampler=range(5))) == next_draws([])


def test_without_workers_nothing_is_loaded_before_it_is_asked_for():
    loaded = []
    for number, _ in enumerate(fl.DataLoader(Items(400, loaded.append), 2), 1):
        assert len(loaded) == 2 * number


class OwnGenerator:
    def __init__(self, rng):
        self.rng = rng

    def __iter__(self):
        return (int(self.rng.random() * 7) for _ in range(7))


class Stateful:
    passes = 0

    def __iter__(self):
        self.passes += 1
        return iter(np.random.default_rng(self.passes).permutation(7))

    def state_dict(self):
        return {"passes": self.passes}

    def load_state_dict(self, state):
        self.passes = state["passes"]


STREAM = fl.Dataset.range(9).shuffle(4).filter(lambda x: x != 3)
LOADERS = {
    "unseeded": lambda: fl.DataLoader(Items(7), 2, True),
    "augmented": lambda: fl.DataLoader(Items(7, augmented), 2, True, drop_last=True, seed=1),
    "unbatched": lambda: fl.DataLoader(Items(3), None, True),
    "empty": lambda: fl.DataLoader([], 2),
    "numpy sampler": lambda: fl.DataLoader(Items(7), 2, sampler=OwnGenerator(np.random.default_rng())),
    "legacy sampler": lambda: fl.DataLoader(Items(7), 2, sampler=OwnGenerator(np.random.RandomState())),
    "python sampler": lambda: fl.DataLoader(Items(7), 2, sampler=OwnGenerator(random.Random())),
    "global sampler": lambda: fl.DataLoader(Items(7, augmented), 2, sampler=OwnGenerator(np.random), seed=1),
    "stateful sampler": lambda: fl.DataLoader(Items(7), 2, sampler=Stateful()),
    "dataset": lambda: fl.DataLoader(STREAM, 3),
    "mapped dataset": lambda: fl.DataLoader(STREAM.map(augmented), 3, seed=2),
    "shuffled dataset": lambda: fl.DataLoader(fl.Dataset.range(7), 2, True, collate_fn=list),
}


@pytest.mark.parametrize("name", LOADERS)
def test_resumes_at_every_cut(name):
    assert_resumes_at_every_cut(LOADERS[name])


@pytest.mark.parametrize(("saved_with", "restored_with"), [(2, 0), (0, 2)])
@pytest.mark.parametrize("dataset", [Items(5, augmented), STREAM.map(augmented)], ids=["map-style", "Dataset"])
def test_resumes_with_another_number_of_workers(dataset, saved_with, restored_with):
    def build(workers):
        return lambda: fl.DataLoader(dataset, 2, isinstance(dataset, Items), num_workers=workers, seed=1)

    assert_resumes_at_every_cut(build(saved_with), build(restored_with))


def test_a_restore_loads_nothing_that_was_delivered_and_the_state_is_small():
    loaded = []
    loader = fl.DataLoader(Items(10**9, lambda index: loaded.append(index) or index), 4, True)
    list(islice(loader, 50))
    state = loader.state_dict()
    loaded.clear()
    assert next(iter(restored(loader, state))).tolist() == loaded
    assert len(json.dumps(state)) < 600


def test_a_state_of_another_loader_is_refused_and_changes_nothing():
    saved = fl.DataLoader(Items(8), 2, True, seed=1)
    next(iter(saved))
    for length, size, seed in ((9, 2, 1), (8, 4, 1), (8, 2, 2), (8, 2, None)):
        loader = fl.DataLoader(Items(length), size, True, seed=seed)
        before = loader.state_dict()
        with pytest.raises(fl.CheckpointError, match=r"in the checkpoint and .* here"):
            loader.load_state_dict(saved.state_dict())
        assert loader.state_dict() == before
    with pytest.raises(fl.CheckpointError, match="damaged"):
        saved.load_state_dict(saved.state_dict() | {"started": False})


def test_a_sampler_that_changed_is_noticed():
    saved = fl.DataLoader(Items(8), 2, sampler=[1, 2, 3, 4])
    next(iter(saved))
    with pytest.raises(fl.CheckpointError, match="sampler does not give"):
        fl.DataLoader(Items(8), 2, sampler=[2, 1, 3, 4]).load_state_dict(saved.state_dict())


def test_a_saver_holds_a_loader(tmp_path):
    first, second = (fl.DataLoader(Items(9), 2, True) for _ in range(2))
    batches = iter(first)
    next(batches)
    fl.Saver({"train": first}).save(tmp_path, 1)
    assert fl.Saver({"train": second}).restore(tmp_path) == 1
    assert lists(second) == lists(batches)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(("raised", "seen"), [(KeyError, KeyError), (StopIteration, RuntimeError)])
def test_an_error_follows_the_good_batches_and_the_state_is_before_it(workers, raised, seen):
    def fragile(index):
        if index == 301:
            raise raised
        return index

    loader, good = fl.DataLoader(Items(400, fragile), 2, num_workers=workers), []
    batches = iter(loader)
    for _ in range(2):
        with pytest.raises(seen) as caught:
            good.extend(batches)
    assert "element 150" in caught.value.__notes__[0]
    rest = list(restored(fl.DataLoader(Items(400), 2), loader.state_dict()))
    assert np.concatenate(good + rest).tolist() == list(range(400))


def test_a_dataset_that_cannot_be_pickled_is_refused_with_the_fix():
    with pytest.raises(fl.InvalidArgumentError, match=r"cannot be pickled.*lock.*num_workers=0"):
        list(fl.DataLoader([threading.Lock()], num_workers=1))


def test_a_killed_worker_loses_nothing(tmp_path):
    def dies_once(index):
        if index == 50 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return index

    assert lists(fl.DataLoader(Items(99, dies_once), 3, num_workers=2)) == lists(fl.DataLoader(Items(99), 3))


def test_break_stops_the_workers_threads():
    gc.collect()
    before, loader = threading.active_count(), fl.DataLoader(Items(9999), num_workers=2)
    for _ in loader:
        assert threading.active_count() > before
        break
    assert threading.active_count() <= before


def test_a_datasets_maps_run_in_the_workers():
    pids = fl.Dataset.range(8).map(lambda _: os.getpid())
    for ds in (pids, pids.filter(bool), fl.Dataset.from_sequence(Items(8, lambda _: os.getpid()))):
        found = np.concatenate(list(fl.DataLoader(ds, 2, num_workers=2)))
        assert len(found) == 8 and os.getpid() not in found


def test_a_dataset_keeps_its_epochs_length_and_elastic_resume():
    ds = fl.Dataset.range(24).shuffle(seed=1)
    loader = fl.DataLoader(ds.with_epoch(4), 24)
    assert lists(loader) + lists(loader) == [list(ds.with_epoch(4)), list(ds.with_epoch(5))]
    assert len(loader) == 1
    with pytest.raises(TypeError, match="unknown"):
        len(fl.DataLoader(STREAM))
    ranks = [fl.DataLoader(ds.shard(2, rank).map(int), 3) for rank in range(2)]
    seen = [next(iter(rank)) for rank in ranks]
    for rank in range(3):
        seen += restored(fl.DataLoader(ds.shard(3, rank).map(int), 2), ranks[0].state_dict())
    assert sorted(np.concatenate(seen)) == list(range(24))


def test_a_loader_pickles():
    loader = fl.DataLoader(list(range(9)), 2, True)
    list(loader)
    assert lists(pickle.loads(pickle.dumps(loader))) == lists(loader)


@pytest.mark.parametrize(
    ("dataset", "arguments", "words"),
    [
        ([1], {"batch_size": 0}, "batch_size"),
        ([1], {"num_workers": -1}, "num_workers"),
        ([1], {"seed": 0.5}, "seed"),
        ([1], {"collate_fn": 3}, "collate_fn"),
        ([1], {"sampler": 3}, "iterable"),
        ([1], {"sampler": [0], "shuffle": True}, "exclusive"),
        ([1], {"batch_sampler": [[0]], "batch_size": 2}, "exclusive"),
        ([1], {"batch_size": None, "drop_last": True}, "exclusive"),
        (iter([1]), {}, "from_generator"),
        (STREAM, {"shuffle": True}, "buffer_size"),
        (STREAM, {"sampler": [0]}, "indexable"),
    ],
)
def test_bad_arguments_raise_at_once(dataset, arguments, words):
    with pytest.raises(fl.InvalidArgumentError, match=words):
        fl.DataLoader(dataset, **arguments)


@given(st.lists(st.integers(0, 4), min_size=2, max_size=5))
def test_adding_map_datasets_is_like_adding_lists(lengths):
    parts = [Items(length, lambda index, part=part: (part, index)) for part, length in enumerate(lengths)]
    joined, expected = sum(parts[1:], parts[0]), [part[index] for part in parts for index in range(len(part))]
    assert [joined[index] for index in range(-len(joined), len(joined))] == expected * 2
    with pytest.raises(IndexError):
        joined[len(expected)]


def test_torch_is_never_imported(run_python):
    done = run_python("""
        import sys, feedline as fl
        loader = fl.DataLoader([1, 2], num_workers=1, seed=0, collate_fn=lambda _: "torch" in sys.modules)
        print(list(loader), "torch" in sys.modules)
        sys.modules["torch"] = None
        try:
            import feedline.torch
        except ImportError as error:
            print("'torch' extra" in str(error))
    """)
    assert done.stdout == "[False, False] False\nTrue\n"
