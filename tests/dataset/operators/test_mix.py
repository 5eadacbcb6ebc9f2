"""`mix`, and reading the members of any mixture by position."""

import json
from collections import Counter
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import feedline as fl

D = fl.Dataset
pytestmark = pytest.mark.filterwarnings("ignore:This seeded dataset")
some_weights = st.lists(st.sampled_from([0.001, 0.1, 0.3, 1, 2, 7, 50]), min_size=1, max_size=30)


def forever(weights, **options):
    parts = {f"{n:02}": D.from_tensors(n).repeat() for n in range(len(weights))}
    return D.mix(parts, dict(zip(parts, weights, strict=True)), **options)


def furthest_from_share(owners, sizes, weights):
    given = np.cumsum(np.eye(len(weights))[owners] * np.reshape(sizes, (-1, 1)), axis=0)
    return np.abs(given - np.cumsum(sizes)[:, None] * np.divide(weights, sum(weights))).max()


def in_lane(ds, index):
    return D.from_lanes(lambda _: ds, 16).shard(16, index)


def resumed(ds, it):
    other = iter(ds)
    other.load_state_dict(json.loads(json.dumps(it.state_dict())))
    return other


@settings(max_examples=settings.default.max_examples // 2)
@given(weights=some_weights, lane=st.integers(0, 15))
def test_every_prefix_is_within_two_elements_of_the_weights(weights, lane):
    owners = list(islice(in_lane(forever(weights), lane), 600))
    assert furthest_from_share(owners, np.ones(600), weights) < (2 if lane else 1 + 1e-9)


@settings(max_examples=settings.default.max_examples // 2)
@given(weights=some_weights, lane=st.integers(0, 15), seed=st.integers(0, 99), fixed=st.booleans())
def test_with_sizes_it_is_within_two_of_the_largest(weights, lane, seed, fixed):
    lengths = np.random.default_rng(seed).choice([0.25, 1, 9, 100], (len(weights), 1 if fixed else 50))
    parts = {f"{n:02}": D.from_tensor_slices((np.full(len(row), n), row)).repeat() for n, row in enumerate(lengths)}
    mixed = D.mix(parts, dict(zip(parts, weights, strict=True)), size=lambda _, length: length)
    owners, sizes = next(iter(in_lane(mixed, lane).batch(600)))
    assert furthest_from_share(owners, sizes, weights) <= 2 * sizes.max()


def test_lanes_start_out_of_step():
    for batch in D.from_lanes(lambda _: forever([0.8, 0.2]), 20).batch(20).take(10):
        assert abs(batch.sum() - 4) <= 1


def test_a_schedule_counts_what_was_given():
    parts = {"a": D.from_tensors("aa").repeat(), "b": D.from_tensors("b").repeat()}
    schedule = [(0, {"a": 1, "b": 0}), (6, {"a": 0, "b": 1}), (8, {"a": 2, "b": 1})]
    assert "".join(D.mix(parts, schedule).take(8)) == "aa" * 6 + "bb"
    by_size = D.mix(parts, schedule, size=len).take(25)
    assert list(by_size)[:5] == ["aa", "aa", "aa", "b", "b"]
    assert Counter(by_size.skip(5))["aa"] == pytest.approx(10, abs=1)
    fl.testing.assert_resumable(by_size)


def test_ends_lengths_and_stats():
    parts = {"short": D.range(2), "long": D.range(10, 18)}
    assert len(D.mix(parts)) == len(list(D.mix(parts))) == 10
    assert len(list(D.mix(parts, stop_on_empty_dataset=True))) == 5
    list(it := iter(D.mix(parts, size=lambda x: x)))
    assert it.stats()[-1]["members"] == {"long": {"elements": 8, "size": 108}, "short": {"elements": 2, "size": 1}}


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda ds: D.mix([ds]), "dict of datasets"),
        (lambda ds: D.mix({"a": ds}, {"b": 1}), r"names, \['a'\]"),
        (lambda ds: D.mix({"a": ds}, {"a": -1}), "none negative"),
        (lambda ds: D.mix({"a": ds}, [1.0]), "or a schedule"),
        (lambda ds: D.mix({"a": ds}, [(5, {"a": 1})]), "begin at 0"),
        (lambda ds: list(D.mix({"a": ds}, size=str)), "must return a number"),
        (lambda ds: list(D.mix({"a": ds, "none": D.range(0)})), "'none' of mix has a weight and no elements"),
    ],
)
def test_bad_arguments(build, message):
    with pytest.raises(fl.InvalidArgumentError, match=message):
        build(D.range(3))


def corpus(number):
    return D.range(100 * number, 100 * number + 60).shuffle(4).map(int).shuffle(3, seed=0).repeat(1)


@settings(max_examples=settings.default.max_examples // 3)
@given(cuts=st.lists(st.integers(0, 25), min_size=3, max_size=3), size=st.sampled_from([None, lambda x: x % 5]))
def test_members_join_and_weights_change_behind_a_buffer(cuts, size):
    def build(**weights):
        parts = {name: corpus("abc".index(name)) for name in weights}
        return D.mix(parts, weights, size=size).shuffle(9, seed=0).prefetch()

    it, found = iter(build(b=1)), []
    for cut, ds in zip(cuts, [build(c=3, b=1), build(a=5, b=0, c=1), build(c=1, b=1, a=1)], strict=True):
        found += islice(it, cut)
        it = resumed(ds, it)
    assert sorted([*found, *it]) == [100 * number + n for number in range(3) for n in range(60)]


def test_a_member_is_retired_before_it_is_removed():
    def build(**weights):
        return D.mix({name: D.from_tensors(name).repeat() for name in weights}, weights).shuffle(4, seed=0)

    list(islice(it := iter(build(a=1, b=1)), 30))
    for _ in range(2):
        with pytest.raises(fl.CheckpointError, match=r"still reads 'b'.*weight 0"):
            resumed(build(a=1), it)
        it = resumed(build(a=1, b=0), it)
    list(islice(it, 30))
    assert Counter(islice(resumed(build(a=1), it), 20)) == {"a": 20}


def test_a_member_that_has_changed_is_refused():
    next(it := iter(D.mix({"a": D.range(5), "b": D.range(6)})))
    with pytest.raises(fl.CheckpointError, match="stop=6 in the checkpoint and stop=7"):
        resumed(D.mix({"0": D.range(9), "a": D.range(5), "b": D.range(7)}), it)


MIXTURES = {
    "mix": lambda parts: D.mix(dict(zip("abc", parts, strict=False))),
    "sample": lambda parts: D.sample_from_datasets(parts, seed=0),
}


@pytest.mark.parametrize("mixture", MIXTURES.values(), ids=MIXTURES)
@pytest.mark.parametrize("streamed", [0, 1])
def test_shard_and_skip_read_only_what_they_deliver(mixture, streamed):
    reads = []
    parts = [D.range(k, 9000, 2).map(lambda x: reads.append(x) or x).shuffle(None, k, False) for k in range(2)]
    mixed = mixture(parts + [D.range(-900, 0).filter(bool)] * streamed)
    expected = list(mixed)[1000:][5::64]
    reads.clear()
    chosen = mixed.prefetch().skip(1000).map(int).shard(64, 5)
    assert list(chosen) == expected
    assert sorted(reads) == sorted(x for x in expected if x >= 0)
    fl.testing.assert_resumable(chosen, max_elements=5)


@pytest.mark.parametrize("mixture", MIXTURES.values(), ids=MIXTURES)
def test_an_error_in_a_member_that_is_read_by_position_comes_in_its_place(mixture):
    def build(function):
        return mixture([D.range(50).map(function), D.range(50, 99)]).skip(3)

    whole, it, found = list(build(int)), iter(build(lambda x: x + 0 // int(x != 30))), []
    with pytest.raises(ZeroDivisionError):
        found.extend(it)
    assert found == whole[: whole.index(30)]
    assert found + list(resumed(build(int), it)) == whole


def test_a_sharded_sample_that_version_1_saved_goes_on_by_position():
    state = json.loads(Path(__file__).with_name("sharded_sample_v1.json").read_text())
    parts = [D.range(20).shuffle(seed=1).repeat(2), D.range(20, 60).filter(bool), D.range(60, 63)]
    ds = D.sample_from_datasets(parts, seed=0).shard(2, 1)
    it = iter(ds)
    it.load_state_dict(state)
    fl.testing.assert_same(list(resumed(ds, it)), list(ds)[20:])


def test_a_member_that_is_empty_on_this_rank_is_warned_of():
    mixed = D.sample_from_datasets([D.range(9), D.range(3).shard(8, 5)], seed=0)
    with pytest.warns(UserWarning, match="Dataset 1 of a mixture is empty on this rank.*lane.share"):
        assert len(list(mixed)) == 9


def test_len_is_refused_as_the_size_of_a_dict():
    rows = D.from_tensors({"ids": [1, 2, 3]})
    for ds in D.mix({"a": rows}, size=len), rows.batch_by_size(10, len):
        with pytest.raises(fl.InvalidArgumentError, match="count the keys"):
            list(ds.ignore_errors())
