"""Loaders that are built again from another's attributes, as training frameworks do, and loaders on several ranks."""

import pickle
from itertools import islice

import pytest

import feedline as fl

torch = pytest.importorskip("torch")
data = torch.utils.data
DataLoader = fl.torch.DataLoader

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*use of fork")

NUMBERS = fl.Dataset.range(22)
LOADERS = {
    "in order": lambda: DataLoader(range(22), 4),
    "seeded": lambda: DataLoader(range(22), 4, True, seed=0),
    "unseeded": lambda: DataLoader(range(22), 4, True, drop_last=True),
    "shuffled by the loader": lambda: DataLoader(NUMBERS, 4, True, seed=0),
    "shuffled twice": lambda: DataLoader(NUMBERS.shuffle(seed=0).shard(2, 1), 4, True, seed=0),
    "draws": lambda: DataLoader(NUMBERS.random_map(lambda x, rng: rng.random(), seed=1).with_epoch(3), 4),
    "stream": lambda: DataLoader(NUMBERS.shuffle(8).map(lambda x: 2 * x).with_epoch(3), 4, seed=5),
}


def lists(batches):
    return [batch.tolist() for batch in batches]


def rebuilt(loader, **arguments):
    if isinstance(loader.dataset, data.IterableDataset):
        return data.DataLoader(loader.dataset, loader.batch_size, **arguments)
    return data.DataLoader(loader.dataset, batch_sampler=loader.batch_sampler, **arguments)


@pytest.fixture
def two_ranks():
    store = pytest.importorskip("torch.testing._internal.distributed.fake_pg").FakeStore()
    torch.distributed.init_process_group("fake", rank=1, world_size=2, store=store)
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("name", LOADERS)
def test_a_rebuilt_loader_gives_the_same_batches_in_the_same_epochs(name, workers):
    loader = LOADERS[name]()
    list(loader)
    other = rebuilt(loader, num_workers=workers, persistent_workers=bool(workers))
    assert [lists(other), lists(other)] == [lists(loader), lists(loader)]


@pytest.mark.parametrize("name", ["seeded", "unseeded", "draws", "stream"])
def test_set_epoch_reaches_both_and_a_position_that_is_not_known_is_not_saved(name):
    loader = LOADERS[name]()
    (loader.dataset if name == "stream" else loader.sampler).set_epoch(7)
    batches = lists(rebuilt(loader))
    with pytest.raises(fl.FailedPreconditionError, match=r"feedline\.integrations"):
        loader.state_dict()
    assert lists(loader) == batches and loader.state_dict()["iterator"]["epoch"] == 8


def test_a_look_at_the_sampler_does_not_disturb_an_iteration():
    loader, again = LOADERS["seeded"](), LOADERS["seeded"]()
    batches = iter(loader)
    next(batches)
    list(loader.batch_sampler)
    again.load_state_dict(loader.state_dict())
    assert lists(again) == lists(batches)


def test_the_attributes_are_of_the_kinds_that_frameworks_expect():
    assert isinstance(LOADERS["in order"]().sampler, data.SequentialSampler)
    assert isinstance(LOADERS["unseeded"]().sampler, data.RandomSampler)
    assert not isinstance(LOADERS["seeded"]().sampler, data.RandomSampler)
    assert DataLoader(NUMBERS).dataset is NUMBERS
    assert isinstance(DataLoader(NUMBERS.repeat()).dataset, data.IterableDataset)
    assert LOADERS["stream"]().dataset.cardinality() == 22
    for build in LOADERS.values():
        loader = build()
        list(loader)
        assert lists(pickle.loads(pickle.dumps(loader))) == lists(loader)


def test_ranks_that_share_a_generator_agree_on_an_unseeded_order():
    orders = []
    for rank in range(2):
        torch.manual_seed(rank)
        sampler = LOADERS["unseeded"]().sampler
        sampler.generator = torch.Generator().manual_seed(0)
        orders.append(list(sampler))
    assert orders[0] == orders[1] != sorted(orders[0])


@pytest.mark.parametrize("in_batches", [False, True])
def test_the_state_of_rank_zero_restores_every_rank(in_batches):
    def build(rank, epoch=0, ranks=3):
        sampler = data.DistributedSampler(range(40), ranks, rank)
        sampler.set_epoch(epoch)
        arguments = {"batch_sampler": data.BatchSampler(sampler, 1, False)} if in_batches else {"sampler": sampler}
        return DataLoader(range(40), **arguments)

    first = build(0, 4)
    list(islice(first, 5))
    for rank in range(3):
        again = build(rank)
        again.load_state_dict(first.state_dict())
        assert lists(again) == lists(build(rank, 4))[5:]
    with pytest.raises(fl.CheckpointError, match="sampler does not give"):
        build(1, ranks=2).load_state_dict(first.state_dict())


def test_sharding_twice_warns():
    half = NUMBERS.shard(2, 0)
    DataLoader(NUMBERS, sampler=data.DistributedSampler(NUMBERS, 2, 0))
    DataLoader(half, sampler=data.DistributedSampler(half, 1, 0))
    with pytest.warns(UserWarning, match="sharded already"):
        DataLoader(half, sampler=data.DistributedSampler(half, 2, 0))


def test_giving_every_rank_the_whole_stream_warns(two_ranks):
    for ds in (NUMBERS.shard(2, 1), NUMBERS.shard(1, 0)):
        list(DataLoader(ds))
    loader = LOADERS["stream"]()
    with pytest.warns(UserWarning, match="Each of the 2 ranks") as caught:
        list(loader), list(loader)
    assert len(caught) == 1


def test_under_accelerate():
    accelerate = pytest.importorskip("accelerate")
    prepare = accelerate.Accelerator(cpu=True).prepare
    for name in ("seeded", "shuffled twice"):
        prepared, loader = prepare(LOADERS[name]()), LOADERS[name]()
        assert [lists(prepared), lists(prepared)] == [lists(loader), lists(loader)]
    assert lists(accelerate.skip_first_batches(LOADERS["stream"](), 2)) == lists(LOADERS["stream"]())[2:]
    state = (loader := DataLoader(range(8), batch_sampler=[[1], [2]])).state_dict()
    prepare(loader)
    with pytest.raises(fl.FailedPreconditionError, match=r"feedline\.integrations\.accelerate"):
        loader.state_dict()
    loader.load_state_dict(state)
    with pytest.warns(UserWarning, match="does not go on from the state"):
        prepare(loader)
