"""`from_lanes` and `lane.share`."""

import gzip
import json
import logging
import os
import threading
import warnings
from itertools import count, islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pipelines import block_size

import feedline as fl

D = fl.Dataset
pytestmark = pytest.mark.filterwarnings("ignore:.* shards do not divide")


def ints(elements, limit=None):
    return [int(x) for x in islice(elements, limit)]


def counting(lengths):
    """Element n of lane l is the number of its turn."""
    step = len(lengths)

    def make_lane(lane):
        numbers = D.counter(lane.index, step)
        return numbers if lengths[lane.index] is None else numbers.take(lengths[lane.index])

    return D.from_lanes(make_lane, step)


def write_lines(folder, sizes, suffix=".txt"):
    numbers, paths = count(), [folder / f"{number}{suffix}" for number in range(len(sizes))]
    for path, size in zip(paths, sizes, strict=True):
        text = "".join(f"{number}\n" for number in islice(numbers, size)).encode()
        path.write_bytes(gzip.compress(text) if suffix.endswith(".gz") else text)
    return paths


@given(
    lengths=st.lists(st.none() | st.integers(0, 9), min_size=1, max_size=6),
    skip=st.integers(0, 9),
    take=st.integers(0, 50),
    ranks=st.integers(1, 7),
    rows=st.sampled_from([1, 3, 1000]),
)
def test_ranks_get_every_rth_turn_and_the_same_draws(lengths, skip, take, ranks, rows):
    def drawn(ds):
        return ds.random_map(lambda x, rng: (int(x), rng.random()), seed=0)

    draws = dict(drawn(D.range(skip + take)))
    chosen = drawn(counting(lengths)).skip(skip).map(lambda *pair: pair).take(take)
    for rank in range(ranks):
        turns = range(skip + rank, skip + take, ranks)
        expected = [t for t in turns if (end := lengths[t % len(lengths)]) is None or t // len(lengths) < end]
        with block_size(rows):
            assert list(chosen.shard(ranks, rank)) == [(turn, draws[turn]) for turn in expected]
        assert len(chosen.shard(ranks, rank)) == len(expected)


@pytest.mark.parametrize("lengths", [[None] * 4, [5, 0, 2, 7], [3, None, 1]])
@pytest.mark.parametrize(("ranks", "rank"), [(1, 0), (2, 1), (3, 0), (8, 5)])
def test_lanes_resume(lengths, ranks, rank):
    ds = counting(lengths).skip(1).shard(ranks, rank).random_map(lambda x, rng: x + rng.random(), 0)
    fl.testing.assert_resumable(ds.batch(2).prefetch(), max_elements=8)


def test_a_rank_builds_and_runs_only_its_lanes():
    built, made = [], []

    def make_lane(lane):
        built.append((lane.index, lane.count))
        return lane.share(D.range(800)).map(lambda x: made.append(x) or x)

    ds = D.from_lanes(make_lane, 8).map(int).take(400).map(abs).shard(4, 1).batch(5)
    assert not built
    assert len(ds) == 20 and ds.element_spec.dtype == np.int64 and "runs 2 of the 8 lanes" in ds.explain()
    made.clear()
    assert np.concatenate(list(ds)).tolist() == sorted(made) == list(range(1, 400, 4))
    assert built == [(1, 8), (5, 8)]


def test_work_done_twice_is_warned_of_once():
    with pytest.warns(UserWarning) as caught:
        assert ints(counting([None] * 8).shard(6, 1), 3) == [1, 7, 13]
    assert len(caught) == 1 and "runs 4 of the lanes, and does 3 times its share" in str(caught[0].message)
    with pytest.warns(UserWarning, match="runs all the lanes"):
        assert ints(counting([None] * 8).filter(lambda x: x % 2).shard(2, 1), 3) == [3, 7, 11]


def test_drop_remainder_evens_out_a_take_and_is_an_error_once_a_lane_ends():
    assert [len(list(counting([None] * 4).take(11).shard(4, r, drop_remainder=True))) for r in range(4)] == [2] * 4
    it = iter(counting([3, 3, 1, 3]).shard(2, 0, drop_remainder=True))
    assert ints(it, 3) == [0, 2, 4]
    with pytest.raises(fl.InvalidArgumentError, match=r"Lane 2 has ended, so shard\(drop_remainder=True\)"):
        next(it)


@pytest.mark.parametrize("kind", ["indexable", "files", "compressed", "other"])
def test_shares_are_disjoint_and_cover_each_pass(tmp_path, kind):
    source = {
        "indexable": lambda: D.range(60).shuffle(seed=1),
        "files": lambda: fl.TextLineDataset(write_lines(tmp_path, [41, 0, 19])).shuffle_files(1).map(int),
        "compressed": lambda: fl.TextLineDataset(write_lines(tmp_path, [41, 19], ".gz")).shuffle_files(1).map(int),
        "other": lambda: D.range(6).interleave(lambda x: D.range(10 * x, 10 * x + 10).shuffle(4, seed=1)),
    }[kind]()

    def make_lane(lane):
        return lane.share(source).batch(100).repeat(3).enumerate()

    with warnings.catch_warnings(record=True, action="always") as caught:
        found = list(D.from_lanes(make_lane, 8))
    passes = [[ints(share) for number, share in found if number == wanted] for wanted in range(3)]
    assert [sorted(x for share in shares for x in share) for shares in passes] == [list(range(60))] * 3
    assert passes[0] != passes[1] or passes[0] != passes[2]
    expected = {"compressed": ["times its share of the files"], "other": ["reads all of the dataset"]}.get(kind, [])
    assert len(caught) == len(expected) and all(a in str(b.message) for a, b in zip(expected, caught, strict=True))


@pytest.mark.parametrize(
    "draw",
    [
        lambda ds: ds.shuffle(seed=0),
        lambda ds: ds.shuffle(50, seed=0, reshuffle_each_iteration=False),
        lambda ds: ds.shuffle(50),
        lambda ds: ds.random_map(lambda x, rng: rng.integers(1 << 40), seed=0),
        lambda ds: ds.shuffle(50, seed=0).cache(),
    ],
)
@pytest.mark.filterwarnings("ignore:cache after")
def test_each_lane_draws_anew_but_splits_alike(draw):
    drawn = draw(D.range(50).split([0.5, 0.5])[0])
    orders = [tuple(order) for order in D.from_lanes(lambda lane: drawn.batch(50), 3)]
    assert len(set(orders)) == 3 and len(set(map(len, orders))) == 1


def test_ranks_draw_differently_after_their_shuffles():
    def draws(rank):
        return list(counting([4, 4]).shard(2, rank).shuffle(2, seed=0).random_map(lambda x, rng: rng.random(), 0))

    assert not set(draws(0)) & set(draws(1))


def shuffled_children(seed):
    return D.range(3).flat_map(lambda x: D.range(9).shuffle(3, seed=seed))


@pytest.mark.parametrize(
    ("make_lane", "message"),
    [
        (lambda lane: D.range(9).shuffle(seed=0).shard(lane.count, lane.index), r"shard inside a lane.*lane\.share"),
        (lambda lane: shuffled_children(0).shard(lane.count, lane.index), r"shard inside a lane.*lane\.share"),
        (lambda lane: D.range(1).flat_map(lambda _: D.range(9).shuffle(seed=0).shard(2, 0)), r"lane\.share"),
        (lambda lane: D.range(9).random_map(lambda x, rng: rng.random(), 0).filter(round).shard(2, 0), "random_map"),
        (lambda lane: D.range(9).shuffle(9, 0, False).split([0.5, 0.5])[0], "split inside a lane"),
        (lambda lane: lane.share(D.range(9).shuffle()), "after shuffle without a seed"),
        (lambda lane: lane.share(shuffled_children(None)), "after shuffle without a seed"),
        (lambda lane: lane.share([1, 2]), "takes a Dataset, not a list"),
        (lambda lane: [1, 2], "must return a Dataset"),
    ],
)
@pytest.mark.filterwarnings("ignore:Each of the 2 lanes")
def test_lanes_that_would_lose_elements_are_refused(make_lane, message):
    with pytest.raises(fl.InvalidArgumentError, match=message):
        list(D.from_lanes(make_lane, 2))


def test_sound_shards_in_lanes_are_allowed_and_bad_arguments_are_not():
    by_hand = D.from_lanes(lambda lane: D.range(9).shard(lane.count, lane.index).shuffle(3), 3)
    assert sorted(by_hand) == list(range(9))
    with pytest.raises(fl.InvalidArgumentError, match="without a seed"):
        list(by_hand.shard(2, 0))
    for arguments, message in [((len, 0), "num_lanes"), ((D.range(3), 2), "make_lane"), ((len, 1.5), "num_lanes")]:
        with pytest.raises(fl.InvalidArgumentError, match=message):
            D.from_lanes(*arguments)


def test_damage_names_its_file_and_lane(tmp_path, caplog):
    paths = write_lines(tmp_path, [500] * 4, ".gz")
    paths[2].write_bytes(paths[2].read_bytes()[:-20])

    def lanes(**options):
        return D.from_lanes(lambda lane: fl.TextLineDataset(paths[lane.index], **options), 4)

    with pytest.raises(fl.DataLossError, match=r"^In lane 2 of 4: .*2\.gz"):
        list(lanes())
    with caplog.at_level(logging.WARNING, "feedline"), iter(lanes(on_corrupt="skip")) as it:
        assert len(list(it)) >= 1500
    assert "2.gz in lane 2" in caplog.text
    assert [row["dropped"] for row in it.stats() if row["stage"] == "TextLineDataset"] == [1]


def test_an_error_comes_at_its_turn():
    it = iter(D.from_lanes(lambda lane: lane.share(D.range(999)).map(lambda x: 1 // int(x - 502) * 0 + x), 4))
    assert ints(it, 502) == list(range(502))
    for _ in range(2):
        with pytest.raises(ZeroDivisionError) as caught:
            next(it)
        assert caught.value.__notes__.count("in lane 2 of 4") == 1


def test_lanes_share_their_threads_and_their_rows_in_stats():
    before, threads = threading.active_count(), set()

    def note(x):
        threads.add(threading.get_ident())
        return x

    with iter(D.from_lanes(lambda lane: lane.share(D.range(640)).map(note, 2).repeat(2), 32)) as it:
        assert ints(it, 1000) == [*range(640), *range(360)]
        assert len(threads) <= 2 and threading.active_count() <= before + 2
        assert len(list(it)) == 280
    assert threading.active_count() <= before
    assert [row["elements"] for row in it.stats() if row["stage"] in ("map", "from_lanes")] == [1280, 1280]
    assert "map(note)" in str(fl.profile(D.from_lanes(lambda lane: D.range(9).map(note), 2), 9))


def test_lanes_share_their_processes_whatever_their_functions():
    def make_lane(lane):
        def work(x, rng):
            return lane.index, int(x), rng.random(), os.getpid()

        return lane.share(D.range(60)).random_map(work, 0, calls, executor="process")

    calls = None
    expected = [row[:3] for row in D.from_lanes(make_lane, 6)]
    calls = 2
    found = list(D.from_lanes(make_lane, 6))
    assert [row[:3] for row in found] == expected
    assert len(processes := {row[3] for row in found}) <= 2 and os.getpid() not in processes


def test_a_loaders_workers_run_the_maps_in_lanes():
    ds = D.from_lanes(lambda lane: D.range(4).map(lambda _: os.getpid()), 4)
    processes = {int(pid) for batch in fl.DataLoader(ds, 2, num_workers=1) for pid in batch}
    assert len(processes) == 1 and os.getpid() not in processes


def test_lanes_share_one_byte_budget(monkeypatch):
    monkeypatch.setattr("feedline.iterators.plans.context.BYTE_BUDGET", 8 << 20)
    made = count()

    def large(x):
        next(made)
        return np.zeros(1 << 16, np.uint8)

    with iter(D.from_lanes(lambda lane: D.counter().map(large, 2), 16)) as it:
        for taken, _ in enumerate(islice(it, 6000)):
            # The lanes' part of the budget, as much again for the chunk being delivered, and one for each look.
            assert taken % 500 or next(made) - taken < (16 << 20) // (1 << 16) + 16


def test_a_generator_in_a_lane_is_read_on_demand():
    pulled = []

    def numbers(lane):
        for number in count(lane, 2):
            pulled.append(number)
            yield number

    it = iter(D.from_lanes(lambda lane: D.from_generator(numbers, args=[lane.index]), 2))
    assert ints(it, 101) == pulled == list(range(101))


def test_a_restore_compares_each_lanes_stages_and_files(tmp_path):
    paths = write_lines(tmp_path, [9, 9])

    def restored(passes=2, seed=0):
        lines = fl.TextLineDataset(paths)
        it = iter(D.from_lanes(lambda lane: lane.share(lines).shuffle(2, seed).repeat(passes), 2))
        it.load_state_dict(state or it.state_dict())
        return it

    state = None
    first = restored()
    assert len(list(islice(first, 3))) == 3
    state = json.loads(json.dumps(first.state_dict()))
    assert len(list(restored(passes=3))) == 3 * 18 - 3
    with pytest.raises(fl.CheckpointError, match="In lane 1 of 2: shuffle has seed=0 in the checkpoint and seed=1"):
        restored(seed=1)
    paths[1].write_text("another\n")
    with pytest.raises(fl.CheckpointError, match=r"1\.txt"):
        restored()


def test_a_lane_cannot_grow_once_its_turns_were_passed_over():
    def lanes(passes):
        return iter(D.from_lanes(lambda lane: D.range(1 + 4 * lane.index).repeat(passes), 2))

    first, longer = lanes(1), lanes(2)
    assert ints(first, 4) == [0, 0, 1, 2]
    longer.load_state_dict(first.state_dict())
    with pytest.raises(fl.CheckpointError, match="had ended when the checkpoint was saved"):
        list(longer)


def test_lanes_nest_and_take_placeholders():
    numbers, size = D.range(24).shuffle(seed=0), fl.placeholder(np.int64, ())
    nested = D.from_lanes(lambda outer: D.from_lanes(lambda inner: inner.share(outer.share(numbers)), 2), size)
    it = nested.shard(size, 1).make_initializable_iterator()
    it.initialize({size: 3})
    assert ints(it) == ints(numbers.shard(3, 1))
