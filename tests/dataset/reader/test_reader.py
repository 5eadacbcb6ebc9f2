"""The reader decorators and creators."""

import itertools
import json
import os
import pickle
import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from recordio_writer import write_recordio

import feedline as fl
from feedline import reader as R


def numbers(count):
    return lambda: range(count)


def failing():
    yield from range(3)
    raise KeyError("no such row")


def saved(iterator):
    return json.loads(json.dumps(iterator.state_dict()))


def flat(samples):
    return tuple(item for sample in samples for item in (sample if isinstance(sample, tuple) else [sample]))


# For each decorator: how to apply it to a reader, and what that does to a list.
STEPS = {
    "firstn": (R.firstn, lambda xs, n: xs[:n]),
    "buffered": (R.buffered, lambda xs, n: xs),
    "batch": (lambda r, n: R.batch(r, n + 1), lambda xs, n: [xs[i : i + n + 1] for i in range(0, len(xs), n + 1)]),
    "drop_last": (
        lambda r, n: R.batch(r, n + 1, drop_last=True),
        lambda xs, n: [xs[i : i + n + 1] for i in range(0, len(xs) - n, n + 1)],
    ),
    "chain": (lambda r, n: R.chain(r, numbers(n), r), lambda xs, n: [*xs, *range(n), *xs]),
    "compose": (lambda r, n: R.compose(r, r), lambda xs, n: [flat([x, x]) for x in xs]),
    "shortest": (
        lambda r, n: R.compose(r, numbers(n), check_alignment=False),
        lambda xs, n: [flat(pair) for pair in zip(xs, range(n), strict=False)],
    ),
    "map": (lambda r, n: R.map_readers(lambda *a: [a], r), lambda xs, n: [[(x,)] for x in xs]),
    "xmap": (
        lambda r, n: R.xmap_readers(lambda x: (x, 1), r, 2, n, executor="thread"),
        lambda xs, n: [(x, 1) for x in xs],
    ),
}
samples = st.recursive(st.none() | st.integers(0, 9) | st.binary(max_size=2), lambda x: st.tuples(x, x), max_leaves=3)


@settings(max_examples=60)
@given(st.lists(samples, max_size=6), st.lists(st.tuples(st.sampled_from(list(STEPS)), st.integers(0, 5)), max_size=3))
def test_stacks_of_decorators_match_lists_and_resume(data, steps):
    reader, expected = lambda: iter(data), data
    for name, n in steps:
        reader, expected = STEPS[name][0](reader, n), STEPS[name][1](expected, n)
    assert list(reader()) == expected == list(reader())
    fl.testing.assert_resumable(fl.Dataset.from_reader(reader), max_elements=12)


def test_samples_pass_through_as_the_same_objects():
    data = [(np.zeros(2), [1], {"a": 2.0}) for _ in range(9)]
    batches = R.batch(R.buffered(R.shuffle(R.chain(lambda: data), 4), 2), 2)()
    assert sorted(id(sample) for batch in batches for sample in batch) == sorted(map(id, data))


def test_nothing_runs_until_it_is_read_and_firstn_reads_no_more():
    pulled = []

    def source():
        pulled.append("called")
        return (pulled.append(n) or n for n in itertools.count())

    iterator = R.firstn(R.compose(source), 3)()
    assert not pulled
    assert list(iterator) == [(0,), (1,), (2,)]
    assert pulled == ["called", 0, 1, 2]


def test_sizes_that_mean_no_limit():
    assert list(R.firstn(R.buffered(R.shuffle(numbers(9), 0), -5), -3)()) == list(range(9))
    assert list(R.chain()()) == []


@pytest.mark.parametrize("lengths", [(2, 3), (3, 2), (0, 1), (2, 2, 3)])
def test_compose_raises_after_the_common_part(lengths):
    iterator = R.compose(*map(numbers, lengths))()
    assert [next(iterator) for _ in range(min(lengths))] == [(n,) * len(lengths) for n in range(min(lengths))]
    with pytest.raises(R.ComposeNotAligned, match=f"reader {lengths.index(min(lengths))} has ended"):
        next(iterator)
    assert issubclass(R.ComposeNotAligned, ValueError)


@pytest.mark.parametrize("seed", [None, 0])
def test_each_call_has_a_new_order(seed):
    reader = R.shuffle(numbers(40), 20, seed)
    decorated_anew = [list(R.firstn(reader, 40)()) for _ in range(2)]
    chained = list(R.chain(reader, reader)())
    orders = [list(reader()), list(reader()), *decorated_anew, chained[:40], chained[40:]]
    assert len(set(map(tuple, orders))) == 6
    assert all(sorted(order) == list(range(40)) for order in orders)


def test_a_seed_fixes_every_epoch_and_keeps_readers_aligned():
    base = R.creator.np_array(np.arange(30))
    first, second = R.shuffle(base, 9, seed=3), R.shuffle(base, 9, seed=3)
    assert [list(first()) for _ in range(3)] == [list(second()) for _ in range(3)]
    assert all(a == b for a, b in R.compose(first, R.shuffle(numbers(30), 9, seed=3))())


def wrapped(inner):
    def reader():
        for _ in range(2):
            for sample in inner():
                yield sample + 100

    return reader


@pytest.mark.parametrize("seed", [None, 5])
@pytest.mark.parametrize("wrap", [lambda inner: inner, wrapped, lambda inner: lambda: inner()])
def test_a_restore_holds_through_later_calls(seed, wrap):
    def build():
        return R.batch(R.buffered(wrap(R.shuffle(numbers(20), 8, seed)), 4), 3)

    reader = build()
    first_epoch, _, iterator = list(reader()), list(reader()), reader()
    next(iterator), next(iterator)
    state, expected = saved(iterator), [list(iterator), list(reader()), list(reader())]
    assert first_epoch != expected[1] != expected[2]

    reader = build()
    iterator = reader()
    iterator.load_state_dict(state)
    assert [list(iterator), list(reader()), list(reader())] == expected


def test_a_reader_called_twice_in_one_pass_has_two_orders():
    order = list(R.buffered(wrapped(R.shuffle(numbers(20), 20, seed=0)), 1)())
    assert order[:20] != order[20:]


def test_a_checkpoint_of_other_decorators_is_refused():
    with pytest.raises(fl.CheckpointError, match="batch_size=2"):
        R.batch(numbers(9), 3)().load_state_dict(R.batch(numbers(9), 2)().state_dict())


def test_datasets_and_readers_convert():
    ds = fl.Dataset.range(20).shuffle(seed=1)
    reader = ds.with_epoch(4).as_reader()
    assert [list(reader()), list(reader())] == [list(ds.with_epoch(4)), list(ds.with_epoch(5))]
    assert list(pickle.loads(pickle.dumps(reader))()) == list(ds.with_epoch(6))
    assert next(iter(fl.Dataset.from_reader(lambda: [(1, [2])] * 2).batch(2)))[1].tolist() == [[2], [2]]


@pytest.mark.parametrize("decorate", [lambda r: R.buffered(r, 2), lambda r: R.xmap_readers(abs, r, 2, 2)])
def test_an_error_in_the_source_reaches_the_consumer(decorate):
    with decorate(failing)() as iterator:
        assert [next(iterator) for _ in range(3)] == [0, 1, 2]
        with pytest.raises(KeyError, match="no such row"):
            next(iterator)


def test_xmap_runs_in_processes_in_order_and_raises_in_place():
    pairs = lambda: ((n, 5 - n) for n in range(9))  # noqa: E731
    with R.xmap_readers(lambda pair: (os.getpid(), pair[0], 1 / pair[1]), pairs, 2, 4)() as iterator:
        results = [next(iterator) for _ in range(5)]
        with pytest.raises(ZeroDivisionError):
            next(iterator)
    assert [n for _, n, _ in results] == list(range(5))
    assert os.getpid() not in {pid for pid, _, _ in results}


def test_stopping_early_strands_no_thread():
    before = set(threading.enumerate())
    for _ in R.buffered(itertools.count, 2)():
        started = set(threading.enumerate()) - before
        break
    for thread in started:
        thread.join(5)
    assert started and not any(thread.is_alive() for thread in started)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: R.batch(range(3), 2), "without calling it"),
        (lambda: R.batch(fl.Dataset.range(3), 2), "as_reader"),
        (lambda: R.batch(numbers(3), 0), "batch_size"),
        (lambda: R.shuffle(numbers(3), 2.5), "buf_size"),
        (lambda: R.xmap_readers(abs, numbers(3), 0, 1), "process_num"),
        (lambda: R.map_readers(None, numbers(3)), "func"),
        (lambda: R.compose(), "at least one"),
        (lambda: R.creator.text_file("absent.txt"), "absent.txt"),
    ],
)
def test_bad_arguments_raise_at_the_call(call, message):
    with pytest.raises(fl.InvalidArgumentError, match=message):
        call()


def test_np_array_and_text_file(tmp_path):
    assert [row.tolist() for row in R.creator.np_array(np.arange(4).reshape(2, 2))()] == [[0, 1], [2, 3]]
    assert list(R.creator.np_array(np.array(7))()) == [7]
    (tmp_path / "a.txt").write_bytes(b"a \n\nlast")
    assert list(R.creator.text_file(tmp_path / "a.txt")()) == ["a ", "", "last"]
    assert list(R.creator.text_file(tmp_path / "a.txt", encoding=None)()) == [b"a ", b"", b"last"]


def test_recordio_takes_patterns_in_order(tmp_path):
    for name in ("a-0", "a-1", "b", "c,d"):
        write_recordio(tmp_path / name, [pickle.dumps((name, n), 0) for n in range(2)])

    def names(paths):
        return [name for name, n in R.creator.recordio(paths)() if n]

    assert (
        names(f"{tmp_path}/b,{tmp_path}/a-*") == names([tmp_path / "b", f"{tmp_path}/a-{{0,1}}"]) == ["b", "a-0", "a-1"]
    )
    assert names(f"{tmp_path}/c,d") == ["c,d"]
    fl.testing.assert_resumable(fl.Dataset.from_reader(R.creator.recordio(tmp_path)))


def test_recordio_refuses_code_and_names_the_record(tmp_path):
    path = write_recordio(tmp_path / "data", [pickle.dumps(1), f"cos\nmkdir\n(V{tmp_path}/ran\ntR.".encode()])
    iterator = R.creator.recordio(path)()
    assert next(iterator) == 1
    with pytest.raises(fl.InvalidArgumentError, match=r"(?s)os\.mkdir.*data.*2"):
        next(iterator)
    assert not (tmp_path / "ran").exists()


def test_recordio_reads_paddles_own_files(samples):
    folder = samples / "recordio"
    assert list(R.creator.recordio(folder / "test_reader_recordio.dat")()) == [(1, 2, 3), (4, 5, 6)]
    digits = folder / "test_recordio_creator.dat"
    assert list(R.creator.recordio(digits, decode=None)()) == [b"%d" % n for n in range(10)]
    assert list(R.creator.recordio(digits, decode=int)()) == list(range(10))
    with pytest.raises(fl.DataLossError, match="decode=None"):
        list(R.creator.recordio(digits)())
