import warnings
from collections import Counter
from itertools import islice

import numpy as np
import pytest
from shards import plain, write_shards

import feedline as fl
from feedline.iterators.plans.random_keys import derive_key
from feedline.testing import assert_resumable

D = fl.Dataset


def order(ds, epoch=0):
    return plain(ds.with_epoch(epoch))


def draws(ds, seed=0):
    return ds.random_map(lambda _, rng: int(rng.bit_generator.random_raw()), seed)


# Programs depend on these. A change that alters one breaks them.
GOLDEN = {
    "buffer": (D.range(12).shuffle(4, seed=0), [0, 4, 1, 2, 5, 8, 6, 9, 11, 10, 3, 7]),
    "whole buffer": (D.range(10).shuffle(100, seed=7), [8, 1, 2, 7, 6, 4, 9, 3, 5, 0]),
    "epoch": (D.range(10).shuffle(4, seed=0).with_epoch(3), [3, 2, 0, 4, 1, 7, 8, 9, 5, 6]),
    "passes": (D.range(4).shuffle(4, seed=-1).repeat(3), [2, 1, 0, 3, 1, 2, 3, 0, 3, 2, 1, 0]),
    "fixed": (D.range(5).shuffle(5, 2**70, reshuffle_each_iteration=False).repeat(2), [1, 2, 0, 3, 4, 1, 2, 0, 3, 4]),
    "children": (D.range(2).flat_map(lambda _: D.range(5).shuffle(5, seed=1)), [4, 1, 3, 0, 2, 0, 4, 2, 1, 3]),
    "late in a buffer": (
        D.range(10**5)
        .shuffle(1025, seed=0)
        .filter(bool)
        .enumerate()
        .filter(lambda i, _: i % 25000 == 0)
        .map(lambda _, x: x),
        [385, 25299, 50051, 75351],
    ),
    "permutation": (D.range(9).shuffle(seed=0), [1, 0, 6, 3, 4, 2, 8, 5, 7]),
    "2^16": (D.range(2**16).shuffle(seed=0).take(4), [15053, 60103, 59590, 41100]),
    "2^16 + 1": (D.range(2**16 + 1).shuffle(seed=0).take(4), [27019, 28125, 29797, 52907]),
    "2^40 + 1": (D.range(2**40 + 1).shuffle(seed=0).take(3), [1037290118484, 936426896892, 858622281411]),
    "sample": (D.sample_from_datasets([D.range(4), D.range(10, 14)], [1, 2], seed=0), [0, 10, 1, 11, 12, 13, 2, 3]),
    "split": (D.range(20).split([0.3, 0.7], seed=0)[0], [1, 11, 12, 13, 15, 17, 18]),
    "split by key": (D.range(20).split([0.3, 0.7], seed=0, key=str)[0], [1, 6, 7, 9, 15]),
    "draws": (draws(D.range(2)), [16462808454417993472, 2529435671875565567]),
}


@pytest.mark.parametrize(("ds", "expected"), GOLDEN.values(), ids=GOLDEN)
def test_seeded_orders_never_change(ds, expected):
    assert plain(ds) == expected


def assert_uniform(counts, cells):
    """A chi-squared test, at about one chance in a hundred thousand. The seeds are fixed, so it cannot flicker."""
    observed = np.array([*counts.values(), *[0] * (cells - len(counts))])
    statistic = ((observed - observed.mean()) ** 2 / observed.mean()).sum()
    assert statistic < cells + 4.5 * np.sqrt(2 * cells) + 5


@pytest.mark.parametrize("buffer_size", [4, 5, 1000, None])
def test_a_buffer_as_large_as_the_data_gives_every_permutation_alike(buffer_size):
    by_pass = D.range(4).shuffle(buffer_size, seed=0).repeat(2400).batch(4)
    assert_uniform(Counter(map(tuple, by_pass)), 24)
    assert_uniform(Counter(tuple(D.range(4).shuffle(buffer_size, seed)) for seed in range(1200)), 24)


def test_the_first_draws_of_a_buffer_are_uniform():
    assert_uniform(Counter(int(next(iter(D.range(100).shuffle(20, seed)))) for seed in range(2000)), 20)


@pytest.mark.parametrize("length", [1, 2, 257, 65_536, 65_537, 2**20 + 1, 300_007])
def test_a_permutation_is_true_at_every_length(length):
    (found,) = D.range(length).shuffle(seed=length).batch(length)
    assert (np.sort(found) == np.arange(length)).all()


def test_a_large_permutation_shows_no_pattern():
    (found,) = D.range(10**6).shuffle(seed=0).batch(10**6)
    for first, second in [(np.arange(10**6), found), (found[:-1], found[1:]), (found[:-1000], found[1000:])]:
        assert_uniform(Counter((first // 50_000 * 20 + second // 50_000).tolist()), 400)
        assert_uniform(Counter((first % 20 * 20 + second % 20).tolist()), 400)


@pytest.mark.parametrize("size", [1, 2, 7, 100])
def test_an_element_comes_from_the_buffer_and_waits_at_most_four_buffers(size):
    (found,) = D.range(20_000).shuffle(size, seed=size).batch(20_000)
    delay = np.arange(20_000) - found
    assert -size < delay.min() <= delay.max() <= 4 * size
    assert size < 100 or delay.std() > 0.8 * size


def test_seeds_epochs_and_passes_are_unrelated():
    orders = [order(D.range(30).shuffle(30, seed), epoch) for seed in range(4) for epoch in range(4)]
    orders += plain(D.range(30).shuffle(30, 9).repeat(3).repeat(3).batch(30))
    assert len(set(map(tuple, orders))) == len(orders)
    assert derive_key(1, 0) != derive_key(0, 1)


def test_one_seed_keeps_zipped_datasets_aligned_and_no_seed_does_not():
    for size in (7, None):
        left, right = D.range(50).shuffle(size, 1), D.from_sequence(range(50)).map(int).prefetch().shuffle(size, 1)
        assert all(a == b for a, b in D.zip(left, right).repeat(2))
        assert any(a != b for a, b in D.zip(D.range(50).shuffle(size), D.range(50).shuffle(size)))
    shared = D.range(50).shuffle(50)
    assert all(a == b for a, b in D.zip(shared, shared.map(int)))


def test_without_a_seed():
    ds = D.range(50).shuffle(50)
    assert order(ds) != order(ds)

    def fixed():
        return D.range(20).shuffle(50, reshuffle_each_iteration=False)

    ds = fixed()
    assert order(ds.repeat(2)) == order(ds, 5) * 2 != order(fixed()) * 2
    assert_resumable(lambda: fixed().repeat(2))
    assert_resumable(lambda: D.range(3).flat_map(lambda _: fixed().take(3) + D.range(5).shuffle(3)))


def test_draws_differ_across_elements_epochs_passes_stages_children_and_shards():
    base = D.range(8)
    streams = [
        draws(base),
        draws(base).with_epoch(1),
        draws(base, 1),
        draws(draws(base)),
        draws(base).repeat(2).skip(8),
    ]
    streams.append(base.flat_map(lambda _: draws(base)))
    streams += [draws(base.shard(2, rank).batch(2)) for rank in range(2)]
    found = [draw for ds in streams for draw in ds]
    assert len(set(found)) == len(found)
    assert plain(draws(base.shard(2, 1))) == plain(draws(base).shard(2, 1)) == plain(draws(base))[1::2]


def test_a_random_maps_generator_can_spawn():
    ds = D.range(2).random_map(lambda _, rng: [child.random() for child in (*rng.spawn(1), *rng.spawn(1))], seed=0)
    assert len({draw for pair in ds for draw in pair}) == 4


def test_sampling_follows_the_weights():
    ds = D.sample_from_datasets([D.from_tensors(x).repeat() for x in range(3)], [0.2, 0, 0.8], seed=0)
    counts = Counter(islice(ds, 20_000))
    assert (counts[1], round(counts[0] / 20_000, 1)) == (0, 0.2)


def test_split_is_disjoint_in_every_epoch():
    train, validation = D.range(2000).split([0.8, 0.2])
    assert 1500 < len(train) < 1700
    for epoch in range(2):
        assert sorted(order(train.shuffle(100), epoch) + order(validation, epoch)) == list(range(2000))
    assert 600 < len(train.split([0.5, 0.5])[0]) < 1000
    parts = D.range(2000).shuffle(100).split([0.5, 0.5], key=lambda x: x // 10)
    assert not {x // 10 for x in order(parts[0])} & {x // 10 for x in order(parts[1], 1)}


def test_traps_are_caught_when_the_pipeline_is_built(tmp_path):
    write_shards(tmp_path, [1, 1])
    base = D.range(9)
    for unseeded in (base.shuffle(3), base.shuffle(), D.list_files(tmp_path), D.sample_from_datasets([base, base])):
        unseeded.shard(1, 0)
        with pytest.raises(ValueError, match="without a seed"):
            unseeded.map(str).shard(2, 0)
    with pytest.raises(ValueError, match="key="):
        base.shuffle(3, seed=0).split([0.5, 0.5])
    with pytest.warns(UserWarning, match="Use split") as caught:
        base.shuffle(3, seed=0).skip(2)
    assert caught[0].filename == __file__
    for random in (base.shuffle(3), draws(base)):
        with pytest.warns(UserWarning, match="cache after"):
            random.cache()
    base.shuffle(3, 0, reshuffle_each_iteration=False).skip(2).split([0.5, 0.5])


def test_traps_inside_a_function_are_caught_when_it_runs():
    ds = D.range(3).interleave(lambda _: D.range(9).shuffle(3))
    for trap, message in [(ds.shard(2, 0), "without a seed"), (ds.split([0.5, 0.5])[0], "key=")]:
        with pytest.raises(ValueError, match=message):
            list(trap)


def test_replaying_a_seeded_dataset_warns_once():
    ds = D.range(20).shuffle(5, seed=0)
    next(iter(ds))
    first = iter(ds)
    state, expected = first.state_dict(), list(first)
    restored = iter(ds)
    restored.load_state_dict(state)
    assert list(restored) == list(ds.with_epoch(0)) == expected
    with pytest.warns(UserWarning, match="with_epoch"):
        assert list(ds) == expected
    with warnings.catch_warnings(action="error"):
        list(ds)


@pytest.mark.filterwarnings("ignore:cache after")
def test_an_order_drawn_at_the_build_holds_under_a_cache_and_a_placeholder(tmp_path):
    ds = D.range(100).shuffle(100, reshuffle_each_iteration=False)
    for filename in (None, tmp_path / "cache"):
        assert sorted(plain(ds.take(20).cache(filename)) + plain(ds.skip(20))) == list(range(100))
    size, it, found = fl.placeholder(np.int64), fl.Iterator.from_structure(np.int64), []
    fed = D.range(100).shuffle(size, reshuffle_each_iteration=False)
    for part in (fed.take(20), fed.skip(20)):
        it.make_initializer(part)({size: 100})
        found += it
    assert sorted(found) == list(range(100))


def test_repeats_before_a_shuffle_do_not_put_it_out_of_step():
    labels = D.from_tensors(0).repeat(50) + D.from_tensors(1).repeat(50)
    pairs = D.zip(*[ds.shuffle(100, seed=0).repeat(2) for ds in (D.range(100), labels)])
    assert all(x // 50 == label for x, label in pairs)


def test_a_replay_is_noticed_when_the_end_of_the_pipeline_is_built_anew():
    ds = D.range(20).shuffle(5, seed=0)
    list(ds.batch(2))
    with pytest.warns(UserWarning, match="with_epoch"):
        list(ds.batch(2))
    with pytest.warns(UserWarning, match="before shard"):
        ds.shard(2, 0, drop_remainder=True).ignore_errors()


@pytest.mark.filterwarnings("ignore:cache after")
def test_a_cache_does_not_hide_an_order_that_each_process_draws():
    with pytest.raises(ValueError, match="without a seed"):
        D.range(9).shuffle(9, reshuffle_each_iteration=False).cache().shard(2, 0)
    assert sorted(x for rank in range(2) for x in D.range(9).shuffle(9).cache().shard(2, rank)) == list(range(9))


def test_unseeded_draws_differ_between_the_children_of_two_stages():
    def build():
        return D.zip(*[D.range(3).flat_map(lambda _: draws(D.range(2), None)) for _ in range(2)])

    assert len({draw for pair in build() for draw in pair}) == 12
    assert_resumable(build)
