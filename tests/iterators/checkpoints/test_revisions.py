"""Weights and repeat counts may change at a restore, whatever buffers follow."""

import json
import random
from collections import Counter
from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pipelines import block_size

import feedline as fl
from feedline.iterators.runtime.pacing import Pacer

D = fl.Dataset
SIZE = 40
pytestmark = pytest.mark.filterwarnings("ignore:cache after", "ignore:This seeded dataset")

# Each gives every element of its input exactly once.
BUFFERS = {
    "shuffle": lambda ds: ds.shuffle(7, seed=0),
    "unseeded shuffle": lambda ds: ds.shuffle(3),
    "workers": lambda ds: ds.map(int, 2).prefetch(5),
    "filter": lambda ds: ds.filter(lambda x: x >= 0),
    "batch": lambda ds: ds.batch(4).unbatch(),
    "pack": lambda ds: ds.map(lambda x: [x, -1, -1]).pack(7, pad_value=-1).map(tokens).unbatch().filter(is_token),
    "bucket": lambda ds: ds.bucket_by_sequence_length(lambda x: x % 3, [1, 2], [3, 2, 5], no_padding=True).unbatch(),
    "pack whole": lambda ds: (
        ds.map(lambda x: [x] + [-1] * (x % 3))
        .pack(4, pad_value=-1, split=False, window=5)
        .map(tokens)
        .unbatch()
        .filter(is_token)
    ),
    "batch_by_size": lambda ds: ds.batch_by_size(4, lambda x: x % 3, window=5).unbatch(),
    "max_wait": lambda ds: ds.bucket_by_sequence_length(lambda x: x % 3, [1], [4, 3], max_wait=4).unbatch(),
    "vectorized": lambda ds: ds.map(lambda x: x, vectorized=True, batch_size=6),
    "window": lambda ds: ds.window(3).flat_map(lambda window: window),
    "interleave": lambda ds: ds.batch(3).interleave(D.from_tensor_slices, 3),
    "concatenate": lambda ds: ds + D.range(0),
    "zip": lambda ds: D.zip(ds, D.counter()).map(lambda x, _: x),
    "cache": lambda ds: ds.cache(),
}
buffers = st.lists(st.sampled_from(sorted(BUFFERS)), max_size=3)
weights = st.sampled_from([(1, 1), (1, 9), (9, 1), (3, 2)])
block_sizes = st.sampled_from([1, 3, 1000])


@pytest.fixture(autouse=True)
def unsteady_clock(monkeypatch):
    """Ranks run at unlike speeds, so their blocks have unlike sizes. They must agree all the same."""
    observe, choose = Pacer.observe, random.Random(0).choice
    monkeypatch.setattr(
        Pacer, "observe", lambda pacer, rows, _, nbytes: observe(pacer, rows, choose([1e-5, 1e-5, 0.003, 0.05]), nbytes)
    )


def tokens(row):
    return row["tokens"]


def is_token(x):
    return x >= 0


def sampled(shares, size=SIZE):
    return D.sample_from_datasets([D.range(size), D.range(size, 2 * size).map(int)], shares, seed=0)


def through(names, ds):
    for name in names:
        ds = BUFFERS[name](ds)
    return ds


def resumed(ds, state):
    it = iter(ds)
    if state is not None:
        it.load_state_dict(json.loads(json.dumps(state)))
    return it


def in_stages(stages):
    """Takes `count` elements of each dataset in turn, with a restore between."""
    found, state = [], None
    for ds, count in stages:
        with resumed(ds, state) as it:
            found += map(int, islice(it, count))
            state = it.state_dict()
    return found


PLACES = {
    "alone": (lambda make: make(), 1),
    "repeated": (lambda make: make().repeat(2), 2),
    "in children": (lambda make: D.range(2).flat_map(lambda _: make()), 2),
    "nested": (lambda make: D.sample_from_datasets([make(), D.range(0)], seed=1), 1),
}


@settings(max_examples=settings.default.max_examples // 2)
@given(
    place=st.sampled_from(sorted(PLACES)),
    names=buffers,
    changes=st.lists(st.tuples(weights, st.integers(0, 45)), min_size=1, max_size=4),
    last=weights,
    sizes=st.tuples(block_sizes, block_sizes),
)
def test_new_weights_lose_and_repeat_nothing_whatever_the_block_size(place, names, changes, last, sizes):
    put, copies = PLACES[place]

    def run(rows):
        with block_size(rows):
            steps = [*changes, (last, None)]
            return in_stages([(through(names, put(lambda w=w: sampled(w))), count) for w, count in steps])

    found = run(sizes[0])
    assert Counter(found) == dict.fromkeys(range(2 * SIZE), copies)
    assert "unseeded shuffle" in names or found == run(sizes[1])


def test_new_weights_begin_where_the_saved_run_had_stopped_reading():
    def build(shares):
        return sampled(shares, 10_000).prefetch().shuffle(100, seed=0).prefetch()

    found = in_stages([(build((1, 0)), 1000), (build((0, 1)), 10), (build((0, 1)), 2000)])
    assert sorted(x for x in found if x < 10_000) == list(range(1099))


def test_old_weights_are_forgotten_once_no_buffer_reaches_them():
    state = None
    for step in range(60):
        with resumed(sampled((1, step + 1), 10_000).shuffle(10, seed=0), state) as it:
            list(islice(it, 30))
            state = it.state_dict()
    assert len(json.dumps(state)) < 600


@settings(max_examples=settings.default.max_examples // 2)
@given(counts=st.lists(st.tuples(st.integers(1, 4), weights, st.integers(0, 4)), min_size=2, max_size=4), names=buffers)
def test_ranks_change_weights_at_one_place(counts, names):
    found, state = [], None
    for number, (ranks, shares, steps) in enumerate(counts, 1):
        source = through([name for name in names if name != "unseeded shuffle"], sampled(shares))
        iterators = [resumed(source.shard(ranks, rank).map(int).prefetch(), state) for rank in range(ranks)]
        for it in iterators:
            found += islice(it, None if number == len(counts) else steps)
            it.close()
        state = iterators[0].state_dict()
    assert sorted(found) == list(range(2 * SIZE))


def test_ranks_that_have_read_to_different_places_refuse_new_weights():
    def build(shares):
        return sampled(shares).shard(2, 0).filter(lambda x: x % 3)

    with pytest.raises(fl.CheckpointError, match="different places"):
        in_stages([(build((1, 1)), 5), (build((1, 2)), 5)])


def test_a_cache_file_of_the_new_weights_does_not_stand_in_for_the_epoch_in_progress(tmp_path):
    def build(shares):
        return sampled(shares).cache(tmp_path / "cache")

    list(build((1, 1)))
    it = iter(build((1, 1)))
    head, state = list(islice(it, 30)), it.state_dict()
    it.close()
    fresh = list(build((9, 1)))
    assert sorted(head + list(resumed(build((9, 1)), state))) == list(range(2 * SIZE))
    assert list(build((9, 1))) == fresh == list(sampled((9, 1)))


REPEATED = {
    "numbers": lambda count: D.range(10).repeat(count),
    "streamed": lambda count: D.range(10).filter(is_token).repeat(count),
    "by position": lambda count: D.range(10).shuffle(seed=0).repeat(count).skip(0),
    "files": lambda count: D.range(5).repeat(count).interleave(lambda n: D.range(2 * n, 2 * n + 2), 3),
}


@settings(max_examples=2 * settings.default.max_examples)
@given(
    source=st.sampled_from(sorted(REPEATED)), names=buffers, cuts=st.lists(st.integers(0, 22), min_size=3, max_size=3)
)
def test_a_larger_count_adds_its_passes_or_is_refused(source, names, cuts):
    stages = zip((2, 3, 3, 4), (*cuts, None), strict=True)
    try:
        found = in_stages([(through(names, REPEATED[source](count)), cut) for count, cut in stages])
    except fl.CheckpointError as error:
        assert "had met its end" in str(error) or source == "by position"
    else:
        assert Counter(found) == dict.fromkeys(range(10), 4)


@pytest.mark.parametrize("cut", [3, 14, 16, 19, 20, 21])
@pytest.mark.parametrize("source", ["streamed", "files"])
@pytest.mark.parametrize(
    "names", [["shuffle"], ["batch", "shuffle"], ["bucket", "shuffle", "workers"], ["shuffle"] * 2]
)
def test_a_run_that_ends_in_a_shuffle_can_be_made_longer(source, names, cut):
    stages = [(through(names, REPEATED[source](count)), take) for count, take in ((2, cut), (3, 4), (3, None))]
    assert Counter(in_stages(stages)) == dict.fromkeys(range(10), 3)


def test_a_repeat_that_is_over_stays_over():
    def build(count):
        return (D.range(10).repeat(count) + D.range(10, 40)).shuffle(8, seed=0)

    assert sorted(in_stages([(build(2), 18), (build(3), None)])) == sorted([*np.arange(20) % 10, *range(10, 40)])


@settings(max_examples=settings.default.max_examples // 3)
@given(names=buffers, steps=st.integers(0, 12), ranks=st.integers(2, 3), passes=st.integers(1, 2), last=weights)
def test_with_a_merged_state_uneven_ranks_change_weights_at_the_furthest_place(names, steps, ranks, passes, last):
    def build(shares, rank):
        return through(names, sampled(shares).repeat(passes).shard(ranks, rank).filter(lambda x: x % 3))

    before = [iter(build((1, 1), rank)) for rank in range(ranks)]
    found = [x for it in before for x in islice(it, steps)]
    state = fl.merge_states([it.state_dict() for it in before])
    for rank, it in enumerate(before):
        it.close()
        found += resumed(build(last, rank), state)
    assert Counter(found) == {x: passes for x in range(2 * SIZE) if x % 3}


@pytest.mark.parametrize("counts", [(4, 2, 1), (3, 4, 3)])
@pytest.mark.filterwarnings("ignore:.*lane")
def test_a_corpus_joins_lanes_and_weights_change_with_the_number_of_ranks(counts):
    def rows(**shares):
        def make_lane(lane):
            parts = {name: lane.share(D.range(ord(name) * 1000, ord(name) * 1000 + 200)) for name in shares}
            return D.mix(parts, shares, size=lambda x: x % 3).shuffle(5, seed=0)

        return D.from_lanes(make_lane, 4)

    found, state = [], None
    mixtures = [rows(b=1, c=1), rows(b=9, c=1), rows(a=1, b=1, c=1)]
    for ranks, ds, steps in zip(counts, mixtures, (20, 2, None), strict=True):
        iterators = [resumed(ds.shard(ranks, rank), state) for rank in range(ranks)]
        found += [x for it in iterators for x in islice(it, steps)]
        state = steps and fl.merge_states([it.state_dict() for it in iterators])
    assert sorted(found) == [ord(name) * 1000 + n for name in "abc" for n in range(200)]


def test_the_place_of_another_rank_is_found_with_that_ranks_random_order():
    def build(shares, rank):
        return through(["unseeded shuffle", "batch_by_size"], sampled(shares).shard(2, rank).filter(lambda x: x % 3))

    everything = sorted(x for rank in range(2) for x in build((1, 1), rank))
    for steps in [2, 5, 9] * 10:
        before = [iter(build((1, 1), rank)) for rank in range(2)]
        found = [x for it in before for x in islice(it, steps)]
        state = fl.merge_states([it.state_dict() for it in before])
        assert sorted(found + [x for rank in range(2) for x in resumed(build((1, 9), rank), state)]) == everything
