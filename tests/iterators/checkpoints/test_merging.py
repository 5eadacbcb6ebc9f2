"""`merge_states`, a `Saver` on many ranks, and `gather_state`."""

import json
import os
from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pipelines import block_size, build, pipelines

import feedline as fl

D = fl.Dataset
pytestmark = [
    pytest.mark.filterwarnings(f"ignore:{text}")
    for text in (".* shards do not divide", "Each of the", "This rank reads", "skip after", "This seeded dataset")
]


def lanes(count=4, length=None, seed=0):
    def make_lane(lane):
        share = lane.share(D.range(length or 40)).shuffle(3, seed)
        return share if length else share.repeat()

    return D.from_lanes(make_lane, count)


def ints(elements, limit=None):
    return [int(x) for element in islice(elements, limit) for x in np.ravel(element)]


def started(make, ranks, steps):
    iterators = [iter(make(ranks, rank)) for rank in range(ranks)]
    for it in iterators:
        ints(it, steps)
    return iterators


def merged(saveables):
    return json.loads(json.dumps(fl.merge_states([one.state_dict() for one in saveables])))


def restored(ds, state):
    it = iter(ds)
    it.load_state_dict(state)
    return it


legs = st.lists(st.tuples(st.integers(1, 5), st.integers(1, 3), st.integers(0, 3)), min_size=2, max_size=3)


@settings(max_examples=settings.default.max_examples // 3)
@given(
    pipeline=pipelines(depth=1),
    num_lanes=st.integers(0, 6),
    skip=st.integers(0, 5),
    take=st.integers(0, 60),
    legs=legs,
    rows=st.sampled_from([1, 3, 20]),
)
def test_any_number_of_ranks_goes_on_with_the_same_turns(tmp_path_factory, pipeline, num_lanes, skip, take, legs, rows):
    """With no lanes, it is a plain elastic pipeline."""
    source = build(pipeline, tmp_path_factory.getbasetemp())

    def make_lane(lane):
        return (lane.share(source).shuffle(3, seed=0) + D.range(5)).repeat()

    stream = D.from_lanes(make_lane, num_lanes) if num_lanes else source.filter(lambda _: True)
    whole = stream.random_map(lambda x, rng: x + 1000 * rng.integers(99), 5).skip(skip).take(take)
    expected, state, done = ints(whole), None, 0
    with block_size(rows):
        for ranks, size, steps in legs:
            iterators = [iter(whole.shard(ranks, rank).batch(size)) for rank in range(ranks)]
            for rank, it in enumerate(iterators):
                it.load_state_dict(state or it.state_dict())
                assert ints(it, steps) == expected[done + rank : done + ranks * size * steps : ranks]
            state, done = merged(iterators), done + ranks * size * steps


@pytest.mark.parametrize("ranks", [2, 3])
def test_weights_change_in_lanes_at_one_place_for_any_number_of_ranks(ranks):
    def rows(weights):
        def make_lane(lane):
            parts = [lane.share(D.counter(sign, sign)) for sign in (1, -1)]
            return D.sample_from_datasets(parts, weights, seed=0).shuffle(5, seed=0)

        return D.from_lanes(make_lane, 4)

    before = started(lambda count, rank: rows([1, 0]).shard(count, rank), 4, 9)
    state = merged(before)
    expected = ints(restored(rows([0, 1]).shard(1, 0), state), 120)
    after = [restored(rows([0, 1]).shard(ranks, rank), state) for rank in range(ranks)]
    found = np.transpose([ints(it, 2) for it in after]).ravel().tolist()
    found += ints(restored(rows([0, 1]).shard(1, 0), merged(after)), 120 - len(found))
    assert found == expected
    assert sorted([x for x in found if x > 0] + ints(rows([1, 0]), 36)) == list(range(1, 36 + 4 * 4 + 1))
    if ranks == 3:
        with pytest.raises(fl.CheckpointError, match="merge_states"):
            restored(rows([1, 1]).shard(3, 0), after[0].state_dict())


def test_unseeded_lanes_keep_their_draws_on_other_ranks():
    before = started(lambda ranks, rank: lanes(seed=None).shard(ranks, rank), 4, 3)
    state = merged(before)
    expected = np.transpose([ints(it, 30) for it in before]).ravel().tolist()
    for ranks, steps in [(2, 20), (1, 40), (4, 10)]:
        after = [restored(lanes(seed=None).shard(ranks, rank), state) for rank in range(ranks)]
        assert np.transpose([ints(it, steps) for it in after]).ravel().tolist() == expected[:40]
        state, expected = merged(after), expected[40:]


@pytest.mark.parametrize(
    "make",
    [
        lambda ranks, rank: lanes(8, 11).shard(ranks, rank),
        lambda ranks, rank: lanes().shard(ranks, rank).shuffle(4, seed=rank).take(9),
        lambda ranks, rank: D.range(30).shard(ranks, rank).filter(lambda x: x % 4 == 0 or x < 8).shuffle(3),
    ],
)
def test_other_pipelines_restore_the_same_ranks_each_to_its_place(make):
    before = started(make, 4, 3)
    state = merged(before)
    assert [ints(restored(make(4, rank), state)) for rank in range(4)] == list(map(ints, before))
    with pytest.raises(fl.CheckpointError, match="each of 4 ranks, and none for this one of 2"):
        restored(make(2, 0), state)


def test_ranks_with_files_of_their_own_find_their_places(tmp_path):
    def make(ranks, rank):
        (path := tmp_path / f"{rank}.txt").write_text("".join(f"{rank}{line}\n" for line in range(4)))
        return fl.TextLineDataset(path).map(int)

    state = merged(started(make, 3, 2))
    assert [ints(restored(make(3, rank), state)) for rank in range(3)] == [[2, 3], [12, 13], [22, 23]]


def test_a_rank_that_nothing_identifies_is_refused():
    state = merged(started(lambda ranks, rank: D.range(99).shuffle(), 2, 1))
    with pytest.raises(fl.CheckpointError, match="nothing here tells which rank"):
        restored(D.range(99).shuffle(), state)


@pytest.mark.parametrize("ds", [lanes(), D.range(99).filter(bool)])
def test_a_ranks_own_state_restores_it_and_no_other(ds):
    tail = (lambda part: part) if "lanes" in repr(ds) else (lambda part: part.filter(bool))
    first = started(lambda ranks, rank: tail(ds.shard(ranks, rank)), 2, 3)[1]
    state = first.state_dict()
    assert not first.elastic and ints(restored(tail(ds.shard(2, 1)), state), 9) == ints(first, 9)
    for ranks, rank in [(2, 0), (4, 1), (1, 0)]:
        with pytest.raises(fl.CheckpointError, match="merge_states"):
            restored(tail(ds.shard(ranks, rank)), state)


def test_states_that_do_not_belong_together_are_refused():
    def state(ds, steps=2):
        it = iter(ds)
        ints(it, steps)
        return it.state_dict()

    a, b, c = (state(lanes(6).shard(3, rank)) for rank in range(3))
    elastic = state(D.range(9).shard(2, 0))
    assert fl.merge_states([c, a, b]) == fl.merge_states(iter([a, b, c]))
    for states, message in [
        ([a, b], "each of 3 ranks, but rank 2 is missing"),
        ([a], "rank 1 is missing, as are 1 more"),
        ([a, a, c], "rank 0 is doubled and rank 1 is missing"),
        ([a, b, c, c], "rank 2 is doubled"),
        ([a, state(lanes(6).shard(3, 1), 3), c], "rank 0 is at step 2 of epoch 0, and rank 1 is at step 3"),
        ([a, b, state(lanes(6).shard(3, 2).with_epoch(1))], "rank 2 is at step 2 of epoch 1"),
        ([a, state(lanes(3).shard(3, 1)), c], "State 1 is of another pipeline: it has from_lanes with num_lanes=3"),
        ([a, state(lanes(6).shard(2, 1)), c], "State 1 is of another pipeline: it has shard with num_shards=2"),
        ([a, b, elastic], "State 2 is of another pipeline"),
        ([elastic, state(D.range(9).shard(2, 1), 1)], "different steps"),
        ([state(D.range(99).shard(2, rank).batch(4 - rank)) for rank in range(2)], "same batch size"),
        ([state(D.range(9).shuffle(seed=rank).shard(2, rank)) for rank in range(2)], "shuffle with seed=1"),
        ([a, b | {"epoch": 7}, c], "State 1: The checkpoint is damaged"),
        ([elastic, fl.DataLoader([1]).state_dict()], "State 1 is of the kind 'data loader'"),
    ]:
        with pytest.raises(fl.CheckpointError, match=message):
            fl.merge_states(states)
    for states in ([], a, None):
        with pytest.raises(fl.InvalidArgumentError, match="a list"):
            fl.merge_states(states)


@pytest.mark.parametrize("kind", ["initializable", "reinitializable", "feedable"])
def test_every_kind_of_iterator_merges(kind):
    def iterator(ranks, rank):
        ds = lanes().shard(ranks, rank)
        if kind == "initializable":
            (it := ds.make_initializable_iterator()).initialize()
        elif kind == "reinitializable":
            (it := fl.Iterator.from_structure(np.int64)).make_initializer(ds)()
        else:
            it, member = fl.Iterator.from_string_handle(handle := fl.placeholder(str)), iter(ds)
            it._fed({handle: member.string_handle("train")})
        return it

    states = []
    for rank in range(4):
        ints(it := iterator(4, rank), 2)
        states.append(it.state_dict())
    it = iterator(2, 1)
    it.load_state_dict(fl.merge_states(states))
    assert ints(it, 9) == ints(lanes(), 26)[9::2]


def test_a_rank_that_was_fed_goes_back_to_its_own_place():
    def iterator(rank):
        it = D.range(12).shard(2, holder := fl.placeholder(np.int64, ())).make_initializable_iterator()
        it.initialize({holder: rank})
        return it

    before, after = [iterator(0), iterator(1)], iterator(1)
    assert [ints(it, 2) for it in before] == [[0, 2], [1, 3]]
    after.load_state_dict(merged(before))
    assert ints(after) == [5, 7, 9, 11]


class EveryNth:
    def __init__(self, num_replicas, rank):
        self.num_replicas, self.rank = num_replicas, rank

    def __iter__(self):
        return iter(range(self.rank, 13, self.num_replicas))


@pytest.mark.parametrize("steps", [0, 2, 4])
@pytest.mark.parametrize(
    "make",
    [
        lambda ranks, rank: fl.DataLoader(list(range(13)), sampler=EveryNth(ranks, rank)),
        lambda ranks, rank: fl.DataLoader(D.range(13).shard(ranks, rank).random_map(lambda x, rng: rng.integers(99))),
        lambda ranks, rank: fl.DataLoader(lanes(4, 13).shard(ranks, rank)),
    ],
)
def test_loaders_restore_the_same_ranks(make, steps):
    loaders = [make(4, rank) for rank in range(4)]
    running = list(map(iter, loaders))
    ended = [len(ints(it, steps)) < steps for it in running]
    state = merged(loaders)
    for rank, loader in enumerate(loaders):
        (again := make(4, rank)).load_state_dict(state)
        assert ints(again) == ints(loader if ended[rank] else running[rank])
    with pytest.raises(fl.CheckpointError, match="each of 4 ranks"):
        make(2, 0).load_state_dict(state)


class Counter:
    def __init__(self, value=None):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


class Job:
    def __init__(self, folder, ranks, make=lambda ranks, rank: lanes().shard(ranks, rank), **options):
        self.folder, self.counters = folder, [Counter(rank) for rank in range(ranks)]
        self.iterators = [iter(make(ranks, rank)) for rank in range(ranks)]
        self.savers = [
            fl.Saver({"train": it, "other": self.counters[rank]}, rank=rank, num_ranks=ranks, **options)
            for rank, it in enumerate(self.iterators)
        ]

    def step(self, number=None, saving=slice(None)):
        for saver in self.savers[saving] if number is not None else ():
            saver.save(self.folder, number)
        return [int(next(it)) for it in self.iterators]

    def restore(self):
        (step,) = {saver.restore(self.folder) for saver in self.savers}
        return step


def test_a_saver_restores_the_newest_whole_step_on_any_number_of_ranks(tmp_path):
    expected, first = ints(lanes(), 40), Job(tmp_path, 4, max_to_keep=2)
    assert first.restore() is None
    for step in range(3):
        first.step(step)
    first.step(3, slice(3))
    first.step(4, slice(2))
    assert len(os.listdir(tmp_path)) == 2 * 4 + 3 + 2
    with pytest.raises(fl.CheckpointError, match=r"step 3, only some ranks' parts of it; it has \[1, 2\]"):
        first.savers[0].restore(tmp_path, 3)
    for ranks, others in [(4, [0, 1, 2, 3]), (3, [0, 0, 0]), (1, [0])]:
        job = Job(tmp_path, ranks, max_to_keep=1)
        assert job.restore() == 2 and [counter.value for counter in job.counters] == others
        assert job.step() == expected[8 : 8 + ranks]
    assert job.savers[0].restore(fl.latest_checkpoint(tmp_path)) == 2 and job.step() == [expected[8]]
    job.step(3)
    assert os.listdir(tmp_path) == ["feedline-3.json"]
    job = Job(tmp_path, 2)
    assert job.restore() == 3 and job.step() == expected[9:11]


@pytest.mark.parametrize("run_ids", [(None, None), ("job 7/0", "job 7/1")])
def test_parts_from_before_a_crash_are_never_joined_with_new_ones(tmp_path, run_ids):
    crashed = Job(tmp_path, 2, run_id=run_ids[0], max_to_keep=1)
    crashed.step(0)
    crashed.step(1, slice(1))
    job = Job(tmp_path, 2, run_id=run_ids[1], max_to_keep=1)
    assert job.restore() == 0
    job.savers[1].save(tmp_path, 1)
    assert "feedline-0." in fl.latest_checkpoint(tmp_path)
    job.step(1)
    job.step(2)
    assert len(os.listdir(tmp_path)) == 2 and job.restore() == 2


def test_a_saver_knows_each_ranks_place_where_the_pipeline_does_not(tmp_path):
    def make(ranks, rank):
        return D.range(50 + rank).shuffle()

    for name, uneven in [("alike", lambda *_: make(2, 0)), ("unlike", make)]:
        first, second = Job(tmp_path / name, 2, uneven), Job(tmp_path / name, 2, uneven)
        first.step()
        expected = first.step(1)
        assert second.restore() == 1 and second.step() == expected
        with pytest.raises(fl.CheckpointError, match="2 ranks"):
            Job(tmp_path / name, 3, uneven).restore()


def test_ranks_that_read_the_same_shard_count_once(tmp_path):
    first = Job(tmp_path, 4, lambda ranks, rank: lanes().shard(2, rank // 2))
    first.step()
    first.step(1)
    job = Job(tmp_path, 4)
    assert job.restore() == 1 and job.step() == ints(lanes(), 6)[2:]
    job = Job(tmp_path, 1)
    assert job.restore() == 1 and job.step() == ints(lanes(), 3)[2:]


@pytest.mark.parametrize("dies_in", ["fsync", "replace", "remove"])
def test_a_kill_during_a_save_leaves_the_last_whole_step(run_python, tmp_path, dies_in):
    script = """
        import os, sys, feedline as fl
        rows = fl.Dataset.from_lanes(lambda lane: lane.share(fl.Dataset.range(99)), 6)
        its = [iter(rows.shard(3, rank)) for rank in range(3)]
        for step in range(2):
            for rank, it in enumerate(its):
                if (step, rank) == (1, 2):
                    setattr(os, sys.argv[1], lambda *_: os._exit(9))
                fl.Saver({"train": it}, 1, rank=rank, num_ranks=3).save("saved", step)
                next(it)
    """
    assert run_python(script, dies_in, check=False).returncode == 9
    it = iter(D.from_lanes(lambda lane: lane.share(D.range(99)), 6).shard(2, 1))
    step = fl.Saver({"train": it}, rank=1, num_ranks=2).restore(tmp_path / "saved")
    assert (step, next(it)) == ((1, 4) if dies_in == "remove" else (0, 1))


def test_a_saver_refuses_bad_ranks():
    for options in ({"rank": 1}, {"rank": -1}, {"num_ranks": 0}, {"run_id": object()}):
        with pytest.raises(fl.InvalidArgumentError, match=next(iter(options))):
            fl.Saver({}, **options)


def test_gather_state_merges_through_torch(run_python):
    pytest.importorskip("torch")
    script = """
        import os, feedline as fl, torch.distributed as dist
        from feedline.torch import gather_state
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        rank = int(not (child := os.fork()))
        dist.init_process_group("gloo", f"file://{os.getcwd()}/group", rank=rank, world_size=2)
        rows = fl.Dataset.from_lanes(lambda lane: lane.share(fl.Dataset.range(6)), 2)
        it, alone = iter(rows.shard(2, rank)), iter(rows.shard(1, 0))
        next(it)
        alone.load_state_dict(gather_state(it))
        assert list(alone) == [2, 3, 4, 5]
        unnamed = fl.Dataset.range(99).shuffle()
        it, again = iter(unnamed), iter(unnamed)
        again.load_state_dict(gather_state(it))
        assert list(again) == list(it)
        dist.destroy_process_group()
        assert not child or not os.waitpid(child, 0)[1]
    """
    run_python(script)
