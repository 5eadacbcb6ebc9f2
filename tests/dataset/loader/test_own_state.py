"""Datasets and iterators that have `state_dict` and `load_state_dict`."""

import json
import threading
from collections import deque
from itertools import islice

import pytest

import feedline as fl

torch = pytest.importorskip("torch")
data = torch.utils.data
DataLoader = fl.torch.DataLoader

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*use of fork")


def share():
    worker = data.get_worker_info()
    return range(5) if worker is None else [range(3), range(10, 16)][worker.id]


class Fields:
    """Its attributes are its state. `salt` differs between instances, so a replay would not give the same samples."""

    salts = iter(range(100, 10**9, 100))

    def __init__(self):
        self.salt, self.place, self.passes = next(self.salts), 0, 0

    def state_dict(self):
        return vars(self)

    def load_state_dict(self, state):
        vars(self).update(state)


class ResetsAtItsEnd(Fields, data.IterableDataset):
    def __iter__(self):
        for item in share()[self.place :]:
            self.place += 1
            yield item + self.salt + self.passes / 10
        self.place, self.passes = 0, self.passes + 1


class GoesOnOnlyAfterALoad(Fields, data.IterableDataset):
    def load_state_dict(self, state):
        vars(self).update(state, start=state["place"])

    def __iter__(self):
        self.place = vars(self).pop("start", 0)
        for item in share()[self.place :]:
            self.place += 1
            yield item + self.salt


class OwnIterator(Fields, data.IterableDataset):
    def __iter__(self):
        self.place = 0
        return self

    def __next__(self):
        if self.place == len(share()):
            raise StopIteration
        self.place += 1
        return share()[self.place - 1] + self.salt


class Counting(Fields):
    def __len__(self):
        return 5

    def __getitem__(self, index):
        self.place += 1
        return index + self.salt + self.place / 100


class StatefulIterator(data.IterableDataset):
    def __iter__(self):
        return OwnIterator()


def lists(batches):
    return [batch.tolist() for batch in batches]


def restored(loader, state):
    loader.load_state_dict(json.loads(json.dumps(state)))
    return loader


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", [ResetsAtItsEnd, GoesOnOnlyAfterALoad, OwnIterator, Counting])
def test_resumes_at_every_cut_and_through_the_next_epoch(kind, workers):
    def build():
        return DataLoader(kind(), 2, num_workers=workers, persistent_workers=bool(workers))

    loader, epochs, cuts = build(), [], []
    for epoch in range(3):
        epochs.append([])
        cuts.append((epoch, 0, loader.state_dict()))
        for batch in loader:
            epochs[-1].append(batch.tolist())
            cuts.append((epoch, len(epochs[-1]), loader.state_dict()))
    loader.close()
    for epoch, count, state in cuts:
        if (epoch, count) <= (1, 1):
            again = restored(build(), restored(build(), state).state_dict())
            assert [lists(again), lists(again)] == [epochs[epoch][count:], epochs[epoch + 1]], (epoch, count)
            again.close()


@pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", [ResetsAtItsEnd, OwnIterator, StatefulIterator, Counting])
def test_the_rest_of_an_epoch_is_what_torchdata_gives(kind, workers, monkeypatch):
    theirs = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader

    def rest(make):
        monkeypatch.setattr(Fields, "salts", iter([100]))
        loader = make(kind(), 1, num_workers=workers)
        head = lists(islice(loader, 3))
        monkeypatch.setattr(Fields, "salts", iter([200]))
        again = make(kind(), 1, num_workers=workers)
        again.load_state_dict(loader.state_dict())
        return head + lists(again)

    assert rest(DataLoader) == rest(theirs)


@pytest.mark.parametrize("count", [0, 1])
def test_a_worker_that_has_made_no_batch_starts_from_the_original_and_its_init(count):
    def init(number):
        data.get_worker_info().dataset.salt += number / 2

    first, again = (DataLoader(OwnIterator(), 2, num_workers=2, worker_init_fn=init) for _ in range(2))
    batches = iter(first)
    list(islice(batches, count))
    assert lists(restored(again, first.state_dict())) == lists(batches)


@pytest.mark.parametrize("count", [1, 3, None])
def test_a_hugging_face_stream_gives_whole_epochs_after_the_restored_one(count, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    table = pytest.importorskip("datasets").Dataset.from_dict({"x": range(6)})
    loader, again = (DataLoader(table.to_iterable_dataset(2), 2, collate_fn=list) for _ in range(2))
    head = list(islice(loader, count))
    restored(again, loader.state_dict())
    whole = [list(table)[start : start + 2] for start in (0, 2, 4)]
    assert head + (list(again) if count else []) == whole == list(again)


def test_a_state_may_hold_tensors_sets_and_deques():
    dataset, other = Counting(), Counting()
    dataset.more = (torch.Generator().get_state(), {1, "a"}, deque([2], 3), 1 << 100)
    loader = DataLoader(dataset)
    next(iter(loader))
    restored(DataLoader(other), loader.state_dict())
    assert other.more[0].equal(dataset.more[0]) and other.more[1:] == dataset.more[1:] and other.more[2].maxlen == 3


@pytest.mark.parametrize(("value", "words"), [(threading.Lock(), "could not be taken"), (object(), "holds a object")])
def test_a_state_that_is_not_plain_data_fails_only_a_save(value, words):
    dataset = Counting()
    dataset.more = value
    loader = DataLoader(dataset)
    assert len(list(islice(loader, 2))) == 2
    with pytest.raises(fl.CheckpointError, match=words):
        loader.state_dict()


def test_states_that_differ_between_workers_need_as_many_workers():
    loader = DataLoader(Counting(), num_workers=2)
    list(islice(loader, 2))
    assert len(list(restored(DataLoader(Counting()), loader.state_dict()))) == 3
    list(islice(loader, 3))
    with pytest.raises(fl.CheckpointError, match="num_workers=2"):
        DataLoader(Counting()).load_state_dict(loader.state_dict())


def test_a_checkpoint_without_the_datasets_state_is_replayed():
    class Plain(data.IterableDataset):
        def __iter__(self):
            return iter(range(5))

    loader, dataset = DataLoader(Plain(), 2), OwnIterator()
    next(iter(loader))
    dataset.salt = 0
    assert lists(restored(DataLoader(dataset, 2), loader.state_dict())) == [[2, 3], [4]]
