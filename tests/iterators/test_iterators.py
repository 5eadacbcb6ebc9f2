"""The four kinds of iterator."""

import gc
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from enum import IntEnum

import numpy as np
import pytest
from shards import plain, values, write_shards

import feedline as fl

D = fl.Dataset


def through_json(iterator):
    return json.loads(json.dumps(iterator.state_dict()))


def test_the_end_repeats():
    it = D.range(1).make_one_shot_iterator()
    assert it.get_next_as_optional().get_value() == 0
    for _ in range(2):
        assert next(it, "end") == "end"
        assert not it.get_next_as_optional().has_value()
        with pytest.raises(fl.OutOfRangeError):
            it.get_next()
    it.next_epoch()
    assert (it.epoch, it.get_next()) == (1, 0)


def test_next_epoch_is_with_epoch():
    ds = D.range(20).shuffle(20, seed=0)
    it = iter(ds.with_epoch(2).map(int))
    it.next_epoch()
    assert (it.epoch, list(it)) == (3, plain(ds.with_epoch(3)))
    assert plain(ds.with_epoch(1) + ds.with_epoch(3)) == plain(ds.with_epoch(1)) + plain(ds.with_epoch(3))


def test_threads_may_share_an_iterator():
    it = iter(D.range(20_000).map(int).prefetch())
    with ThreadPoolExecutor(4) as pool:
        assert sorted(x for part in pool.map(list, [it] * 4) for x in part) == list(range(20_000))


def test_a_closed_iterator_keeps_its_state_and_does_not_pass_for_ended():
    with iter(D.range(500).prefetch()) as it:
        for _ in range(20):
            next(it)
    with pytest.raises(fl.FailedPreconditionError, match="closed"):
        next(it)
    it.load_state_dict(it.state_dict())
    assert next(it) == 20


def test_an_interrupted_next_loses_nothing():
    interrupts = {3, 40, 41}

    def interrupted(x):
        if x in interrupts:
            interrupts.remove(x)
            raise KeyboardInterrupt
        return x

    it, found = iter(D.range(100).map(interrupted).shuffle(5, seed=0)), []
    while len(found) < 100:
        try:
            found.append(next(it))
        except KeyboardInterrupt:
            continue
    assert found == list(D.range(100).shuffle(5, seed=0))


def test_stats_has_a_row_for_each_stage():
    it = iter(D.range(10).filter(lambda x: x % 2).batch(2))
    list(it)
    assert [(row["stage"], row["elements"], row["dropped"]) for row in it.stats()] == [
        ("range", 10, 0),
        ("filter", 5, 0),
        ("batch", 3, 0),
    ]
    assert all(row["seconds"] > 0 for row in it.stats())


def test_placeholders_stand_for_data_files_counts_sizes_and_seeds(tmp_path):
    data, names, n = fl.placeholder(np.float32, (None, 2)), fl.placeholder(str), fl.placeholder(np.int64, (), "n")
    ds = D.zip(D.from_tensor_slices({"x": data}), values(fl.TFRecordDataset(names))).shuffle(n, seed=n).take(n).batch(n)
    with pytest.raises(fl.InvalidArgumentError, match="make_initializable_iterator"):
        iter(ds)
    it, feeds = ds.make_initializable_iterator(), {data: [[1, 2]], names: write_shards(tmp_path, [3]), n: 2}
    with pytest.raises(fl.FailedPreconditionError):
        it.get_next()
    it.initializer(feeds)
    assert it.get_next()[0]["x"].dtype == np.float32
    assert D.from_tensor_slices(data).batch(n, True).element_spec == fl.TensorSpec((None, 2), np.float32)
    for wrong, message in [
        ({n: 0.5}, "cannot hold"),
        ({n: 0}, "at least 1"),
        ({data: [1, 2]}, r"shape \(2,\)"),
        ({names: 3}, "strings"),
    ]:
        with pytest.raises(fl.InvalidArgumentError, match=message):
            it.initialize(feeds | wrong)
    with pytest.raises(fl.InvalidArgumentError, match="not fed"):
        it.initialize({n: 1})


def test_an_initializable_iterator_restores_its_feeds_and_epochs(tmp_path):
    paths = write_shards(tmp_path, [9, 9])

    def start():
        names, size = fl.placeholder(str, (None,)), fl.placeholder(np.int64, ())
        ds = values(fl.TFRecordDataset(names)).shuffle(size).shuffle(size, reshuffle_each_iteration=False)
        return ds.shuffle(4, reshuffle_each_iteration=False).make_initializable_iterator(), {names: paths, size: 6}

    (first, feeds), (second, second_feeds) = start(), start()
    first.initialize(feeds)
    epoch_0 = list(first)
    first.initialize(feeds)
    head = [next(first) for _ in range(5)]
    second.load_state_dict(through_json(first))
    assert (second.epoch, rest := list(second)) == (1, list(first))
    assert head + rest != epoch_0
    first.initialize(feeds)
    second.initialize(second_feeds)
    assert (second.epoch, list(second)) == (2, list(first))


def test_an_array_feed_must_be_fed_again():
    data = fl.placeholder(np.int64, name="data")
    first, second = (D.from_tensor_slices(data).make_initializable_iterator() for _ in range(2))
    first.initialize({data: np.arange(10_000)})
    next(first)
    assert len(json.dumps(first.state_dict())) < 1000
    with pytest.raises(fl.CheckpointError, match=r"'data'.*Initialize with it again"):
        second.load_state_dict(first.state_dict())
    second.initialize({data: np.arange(10_000)})
    second.load_state_dict(first.state_dict())
    assert (second.epoch, next(second)) == (0, 1)


def reinitializable():
    train, validation = D.range(12).shuffle(12), D.range(100, 103)
    it = fl.Iterator.from_structure(train.output_types, train.output_shapes)
    return it, it.make_initializer(train), it.make_initializer(validation)


def test_a_reinitializable_iterator_restores_the_active_initializer_and_every_count():
    (first, train, validate), (second, second_train, _) = reinitializable(), reinitializable()
    second.load_state_dict(through_json(first))
    with pytest.raises(fl.FailedPreconditionError):
        next(second)
    train()
    train()
    validate()
    assert (first.epoch, next(first)) == (0, 100)
    second.load_state_dict(through_json(first))
    assert plain(second) == [101, 102]
    train()
    second_train()
    assert (second.epoch, list(second)) == (2, list(first))
    with pytest.raises(fl.CheckpointError, match="same initializers"):
        fl.Iterator.from_structure(np.int64).load_state_dict(first.state_dict())


@pytest.mark.parametrize("other", [D.range(3).batch(2), D.range(3).map(float), D.range(3).enumerate()])
def test_another_structure_is_refused(other):
    with pytest.raises(fl.InvalidArgumentError, match="structure"):
        fl.Iterator.from_structure(D.range(3).element_spec).make_initializer(other)


def feedable(names=("train", "validation")):
    handle = fl.placeholder(str)
    members = [iter(D.range(9).shuffle(9)), iter(D.range(100, 109))]
    feeds = [{handle: member.string_handle(name)} for member, name in zip(members, names, strict=True)]
    return fl.Iterator.from_string_handle(handle), *feeds


def test_a_feedable_iterator_keeps_and_restores_each_place():
    first, train, validation = feedable()
    gc.collect()
    with pytest.raises(fl.FailedPreconditionError):
        first.get_next()
    first.get_next(train)
    early = through_json(first)
    assert [first.get_next(validation), next(first)] == [100, 101]
    state = through_json(first)
    expected = [first.get_next(feed) for feed in (train, validation) * 4]
    first.load_state_dict(early)
    assert first.get_next(validation) == 100
    second, train, validation = feedable()
    second.load_state_dict(state)
    assert [second.get_next(feed) for feed in (train, validation) * 4] == expected
    with pytest.raises(fl.InvalidArgumentError, match="'typo'"):
        second.get_next(dict.fromkeys(train, "typo"))


def test_unnamed_handles_do_not_hold_across_processes():
    first, train, _ = feedable([None, None])
    first.get_next(train)
    state = through_json(first)
    del first, train
    gc.collect()
    with pytest.raises(fl.CheckpointError, match=r"string_handle\(name\)"):
        feedable([None, None])[0].load_state_dict(state)


def test_a_placeholder_never_passes_for_a_value(tmp_path):
    name, flag = fl.placeholder(str), fl.placeholder(bool)
    it = fl.TFRecordDataset([name]).make_initializable_iterator()
    it.initialize({name: write_shards(tmp_path, [2])[0]})
    assert len(list(it)) == 2
    for misuse in (lambda x: 1 if flag else 2, lambda x: x == flag, lambda x: D.from_tensor_slices([flag])):
        with pytest.raises(fl.InvalidArgumentError, match="no value here"):
            list(D.range(2).map(misuse))


def test_the_spec_is_found_past_an_element_that_fails():
    ds = D.range(3).map(lambda x: 1 / int(x))
    assert ds.ignore_errors().batch(2).output_types == ds.skip(1).output_types == np.float64


def test_another_thread_can_save_while_next_is_stuck():
    entered, release = threading.Event(), threading.Event()
    it = iter(D.range(1).map(lambda _: entered.set() or release.wait()))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(next, it)
        entered.wait()
        assert it.state_dict()["cursor"] is None
        release.set()


def test_a_restore_reaches_the_iterator_that_took_over_a_name():
    handle = fl.placeholder(str)
    feedable, older = fl.Iterator.from_string_handle(handle), iter(D.range(9)).string_handle("reused")
    assert [feedable.get_next({handle: older}) for _ in range(3)] == [0, 1, 2]
    state, newer = through_json(feedable), iter(D.range(9)).string_handle("reused")
    feedable.load_state_dict(state)
    assert feedable.get_next({handle: newer}) == 3
    assert feedable.get_next({handle: iter(D.range(9)).string_handle("reused")}) == 0


def test_an_enum_can_be_fed_and_saved():
    count = fl.placeholder(np.int64)
    it, restored = (D.range(count).make_initializable_iterator() for _ in range(2))
    it.initialize({count: IntEnum("Size", {"SMALL": 3}).SMALL})
    restored.load_state_dict(through_json(it))
    assert list(restored) == [0, 1, 2]
