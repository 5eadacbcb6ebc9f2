"""The queue recipes."""

import threading
from collections import Counter
from itertools import islice, zip_longest

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import feedline as fl
from feedline import train

D = fl.Dataset


def write(folder, lengths):
    paths = [folder / f"{number}-{length}.txt" for number, length in enumerate(lengths)]
    for number, (path, length) in enumerate(zip(paths, lengths, strict=True)):
        path.write_text("".join(f"{100 * number + row}\n" for row in range(length)))
    return paths


def rows(lengths):
    return [100 * number + row for number, length in enumerate(lengths) for row in range(length)]


def read(producer):
    return fl.TextLineDataset(producer).map(int)


def flat(batches):
    return [value for batch in batches for value in batch.tolist()]


def test_the_producer_gives_each_file_once_an_epoch(tmp_path):
    paths = list(map(str, write(tmp_path, [1] * 12)))[::-1]
    assert list(train.string_input_producer(paths, 2, shuffle=False)) == paths * 2
    given = list(islice(train.string_input_producer(paths, seed=0), 36))
    epochs = [given[:12], given[12:24], given[24:]]
    assert all(sorted(epoch) == sorted(paths) for epoch in epochs)
    assert len(set(map(tuple, epochs))) == 3


def test_the_end_of_the_last_epoch_is_out_of_range(tmp_path):
    examples = read(train.string_input_producer(write(tmp_path, [3, 2]), num_epochs=2, shuffle=False))
    iterator = iter(train.batch(examples, 4))
    assert [iterator.get_next().tolist() for _ in range(2)] == [[0, 1, 2, 100], [101, 0, 1, 2]]
    with pytest.raises(fl.OutOfRangeError):
        iterator.get_next()
    assert flat(train.batch(examples, 4, allow_smaller_final_batch=True)) == rows([3, 2]) * 2


def test_shuffle_batch_mixes_within_its_bounds_and_keeps_labels_with_features():
    ds = D.range(1000).map(lambda x: (x, -x))
    batches = list(train.shuffle_batch(ds, 10, capacity=130, min_after_dequeue=100, seed=0))
    order = flat(features for features, _ in batches)
    assert sorted(order) == list(range(1000))
    assert all((features == -labels).all() for features, labels in batches)
    assert 100 <= max(value - place for place, value in enumerate(order)) < 130
    assert order == flat(x for x, _ in train.shuffle_batch(ds, 10, 500, 100, num_threads=3, seed=0))


def test_num_threads_runs_the_maps_at_once():
    barrier = threading.Barrier(3, timeout=20)

    def meet(x):
        if x < 3:
            barrier.wait()
        return x

    assert flat(train.batch(D.range(8).map(meet).filter(lambda x: True), 4, num_threads=3)) == list(range(8))


def test_enqueue_many_and_dynamic_pad():
    ds = D.from_sequence([fl.Ragged([1, 2, 3], [0, 1, 3])])
    assert flat(train.batch(ds, 2, enqueue_many=True, dynamic_pad=True)) == [[1, 0], [2, 3]]


@settings(max_examples=30)
@given(st.lists(st.integers(0, 7), min_size=1, max_size=4), st.integers(1, 4))
def test_a_join_takes_turns_until_all_have_ended(lengths, size):
    parts = [range(100 * number, 100 * number + length) for number, length in enumerate(lengths)]
    joined = train.batch_join([D.from_sequence(part) for part in parts], size, allow_smaller_final_batch=True)
    assert flat(joined) == [value for turn in zip_longest(*parts) for value in turn if value is not None]


@settings(max_examples=30)
@given(
    lengths=st.lists(st.integers(0, 4), min_size=1, max_size=5),
    readers=st.integers(1, 4),
    epochs=st.integers(1, 4),
    shuffle=st.booleans(),
    seed=st.sampled_from([None, 1]),
    same_reader=st.booleans(),
)
def test_readers_of_one_producer_divide_its_files(tmp_path, lengths, readers, epochs, shuffle, seed, same_reader):
    def build():
        producer = train.string_input_producer(paths, epochs, shuffle, seed)
        datasets = [read(producer)] * readers if same_reader else [read(producer) for _ in range(readers)]
        return train.shuffle_batch_join(datasets, 5, 12, 3, seed=seed, allow_smaller_final_batch=True)

    paths = write(tmp_path, lengths)
    assert sorted(flat(build())) == sorted(rows(lengths) * epochs)
    fl.testing.assert_resumable(build, max_elements=6)


def test_readers_of_two_producers_each_read_everything(tmp_path):
    paths = write(tmp_path, [2, 2])
    joined = train.batch_join([read(train.string_input_producer(paths, 1)) for _ in range(2)], 1)
    assert sorted(flat(joined)) == sorted(rows([2, 2]) * 2)


def test_no_reader_is_stuck_with_the_small_file(tmp_path):
    producer = train.string_input_producer(write(tmp_path, [1, 9]), shuffle=False)
    counts = Counter(flat(islice(train.batch_join([read(producer)] * 2, 10), 20)))
    assert counts == dict.fromkeys(rows([1, 9]), 20)


def test_joined_readers_draw_differently(tmp_path):
    noisy = read(train.string_input_producer(write(tmp_path, [3, 3]), 1)).random_map(lambda x, rng: rng.random(), 0)
    assert len(set(flat(train.batch_join([noisy] * 2, 6)))) == 6


def test_joins_nest_and_take_placeholders(tmp_path):
    names = fl.placeholder(str)
    examples = read(train.string_input_producer(names, num_epochs=2))
    inner = train.batch_join([examples] * 2, 1, num_threads=2)
    iterator = train.batch_join([inner, examples.batch(1)], 1).unbatch().make_initializable_iterator()
    iterator.initialize({names: write(tmp_path, [1, 2, 3, 1, 2])})
    assert sorted(flat(iterator)) == sorted(rows([1, 2, 3, 1, 2]) * 2)


def test_num_epochs_may_grow_after_a_checkpoint(tmp_path):
    def build(epochs):
        return iter(train.batch_join([read(train.string_input_producer(paths, epochs, seed=0))] * 2, 2))

    paths = write(tmp_path, [4, 4, 4, 4])
    short, long = build(1), build(3)
    head = flat(islice(short, 3))
    long.load_state_dict(short.state_dict())
    assert head + flat(long) == flat(build(3))


def test_bad_arguments(tmp_path):
    paths, ds = write(tmp_path, [1]), D.range(3)
    cached = read(train.string_input_producer(paths, 1, shuffle=False)).cache()
    for call, message in [
        (lambda: train.string_input_producer([]), "empty"),
        (lambda: train.string_input_producer(paths, 0), "num_epochs"),
        (lambda: train.batch([np.ones(3), np.ones(3)], 2), "Dataset.zip"),
        (lambda: train.batch(ds, 2, num_threads=0), "num_threads"),
        (lambda: train.shuffle_batch(ds, 2, 10, 10), "more than min_after_dequeue"),
        (lambda: train.batch_join([], 2), "at least one"),
        (lambda: train.batch_join([cached, cached], 2), "cache"),
    ]:
        with pytest.raises(fl.InvalidArgumentError, match=message):
            call()
