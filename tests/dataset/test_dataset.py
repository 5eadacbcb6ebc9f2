"""What holds for every dataset: descriptions, arguments and users' functions."""

import copy
import pickle
import sys
import threading
from collections import Counter, defaultdict, namedtuple
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from shards import plain, write_shards

import feedline as fl
from feedline.testing import assert_resumable, assert_same

D, Spec = fl.Dataset, fl.TensorSpec


def test_building_runs_nothing_and_changes_nothing():
    calls, threads = [], threading.active_count()
    base = D.range(3)
    ds = base.map(calls.append, 4).shuffle(5).batch(2).prefetch()
    iter(ds).state_dict()
    assert (calls, threading.active_count(), len(ds)) == ([], threads, 2)
    assert plain(base) == plain(base) == [0, 1, 2]
    assert D.range(0)
    assert copy.deepcopy(ds) is ds


def test_repr_shows_the_chain():
    ds = D.zip(D.range(3).map(abs), D.counter()).shuffle(4, seed=1).batch(2).prefetch(1)
    assert repr(ds) == (
        "<Dataset zip(range(start=0, stop=3, step=1).map(function=abs), counter(start=0, step=1), keys=[0][1])"
        ".shuffle(buffer_size=4, seed=1).batch(batch_size=2, drop_remainder=False).prefetch(buffer_size=1)>"
    )


def test_a_live_executor_is_not_pickled():
    with ThreadPoolExecutor(1) as pool, pytest.raises(fl.InvalidArgumentError, match="live ThreadPoolExecutor"):
        pickle.dumps(D.range(3).map(abs, 1, executor=pool))


def test_specs(tmp_path):
    slices = D.from_tensor_slices({"x": np.zeros((5, 3), np.float32), "name": ["a"] * 5})
    assert slices.element_spec == {"x": Spec((3,), np.float32), "name": Spec((), str)}
    assert slices.batch(2).output_shapes == {"x": (None, 3), "name": (None,)}
    assert slices.batch(2, True).unbatch().element_spec == slices.element_spec
    assert slices.map(lambda row: (row["x"], 1.0, [b"a"])).element_spec == (
        Spec((None,), np.float32),
        Spec((), np.float64),
        Spec((None,), bytes),
    )
    assert (D.from_tensors(np.zeros((2, 3))) + D.from_tensors(np.zeros((2, 4)))).output_shapes == (2, None)
    records = fl.TFRecordDataset(write_shards(tmp_path, [1]))
    features = {"a": fl.FixedLenFeature((2,), np.int64), "b": fl.VarLenFeature(bytes)}
    assert records.parse_example(features).element_spec == {"a": Spec((2,), np.int64), "b": Spec((None,), bytes)}
    assert records.decode_raw(np.uint8, (-1, 2)).enumerate().element_spec == (
        Spec((), np.int64),
        Spec((None, 2), np.uint8),
    )


@pytest.mark.parametrize(
    "call",
    [
        lambda ds: ds.batch(0),
        lambda ds: ds.batch(2.0),
        lambda ds: ds.shuffle(0),
        lambda ds: ds.shuffle(2, seed="a"),
        lambda ds: ds.shard(2, 2),
        lambda ds: ds.take(-2),
        lambda ds: ds.repeat(-2),
        lambda ds: ds.map(3),
        lambda ds: ds.map(abs, -2),
        lambda ds: ds.map(abs, 2, executor="fibre"),
        lambda ds: ds.interleave(D.range, cycle_length=0),
        lambda ds: ds.prefetch(-2),
        lambda ds: ds.window(2, shift=0),
        lambda ds: ds.split([0.5, 0.6]),
        lambda ds: ds.with_epoch(-1),
        lambda ds: ds.concatenate([1]),
        lambda ds: ds.apply(lambda _: 3),
        lambda ds: ds.ignore_errors(exceptions="ValueError"),
        lambda ds: ds.bucket_by_sequence_length(len, [3, 2], [1, 1, 1]),
        lambda ds: ds.bucket_by_sequence_length(len, [3], [1]),
        lambda ds: ds.group_by_window(abs, abs),
        lambda ds: ds.repeat().reduce(0, max),
        lambda ds: D.zip(ds, 3),
        lambda ds: D.sample_from_datasets([ds, ds], [1]),
        lambda ds: D.sample_from_datasets([ds, ds], [1, -1]),
        lambda ds: D.range(0, 5, 0),
        lambda ds: D.range(2**63),
        lambda ds: D.from_sequence(iter(ds)),
        lambda ds: fl.TFRecordDataset("no-such-file"),
        lambda ds: fl.TextLineDataset(__file__, on_corrupt="ignore"),
    ],
)
def test_a_bad_argument_raises_at_its_call(call):
    with pytest.raises(fl.InvalidArgumentError):
        call(D.range(5))


def test_only_plain_tuples_are_unpacked():
    pair = namedtuple("pair", "a b")(1, 2)
    assert list(D.from_sequence([(1, 2), pair, [1, 2], {"a": 1}]).map(lambda *arguments: len(arguments))) == [
        2,
        1,
        1,
        1,
    ]


def explode(*arguments):
    if arguments[0] == 5:
        raise KeyError("five")
    return arguments[0] + 1


def stop(*arguments):
    return next(iter(())) if arguments[0] == 5 else arguments[0] + 1


CALLERS = {
    "map": lambda ds, f: ds.map(f),
    "threads": lambda ds, f: ds.map(f, 3).prefetch(),
    "vectorized": lambda ds, f: ds.map(lambda rows: [f(row) for row in rows], vectorized=True),
    "random_map": lambda ds, f: ds.random_map(f),
    "filter": lambda ds, f: ds.filter(f),
    "take_while": lambda ds, f: ds.take_while(f),
    "flat_map": lambda ds, f: ds.flat_map(lambda x: D.from_tensors(f(x))),
    "child": lambda ds, f: ds.flat_map(lambda x: D.from_tensors(x).map(f)),
    "scan": lambda ds, f: ds.scan(0, lambda state, x: (state, f(x))),
    "key": lambda ds, f: ds.group_by_window(f, lambda _, window: window, 1),
}


@pytest.mark.parametrize("chain", CALLERS.values(), ids=CALLERS)
def test_a_functions_error_comes_at_its_place_and_repeats(chain):
    it = iter(chain(D.range(1000), explode))
    for _ in range(5):
        next(it)
    state = it.state_dict()
    for _ in range(2):
        with pytest.raises(KeyError, match=r"five'\nwhile running \w+\(.*\) on element [05]$") as caught:
            next(it)
        assert caught.traceback[-1].name == "explode"
    assert it.state_dict() == state
    assert len(list(chain(D.range(1000), explode).take(5))) == 5
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(chain(D.range(9), stop))
    lenient = chain(D.range(9), explode).ignore_errors()
    assert len(list(lenient)) == 8
    assert_resumable(lenient)


def test_a_mended_function_goes_on_from_the_failed_element():
    broken = iter(D.range(8).map(explode))
    with pytest.raises(KeyError):
        list(broken)
    mended = iter(D.range(8).map(lambda x: x + 1))
    mended.load_state_dict(broken.state_dict())
    assert plain(mended) == [6, 7, 8]


def test_ignore_errors_counts_logs_and_has_limits(caplog):
    ds = D.range(10).map(lambda x: 1 // int(x % 3) + x - x + x)
    it = iter(ds.batch(2).ignore_errors(exceptions=ArithmeticError))
    assert plain(it) == [[2, 2], [5, 5], [8, 8]]
    assert {stage["stage"]: stage["dropped"] for stage in it.stats()}["map"] == 4
    assert "map(<lambda>) on element 9: ZeroDivisionError" in caplog.text
    with pytest.raises(ZeroDivisionError):
        list(ds.ignore_errors(exceptions=KeyError))
    assert plain(ds.shuffle(seed=0).ignore_errors().batch(9).map(np.sort)) == [[2, 2, 5, 5, 8, 8]]
    limited = ds.ignore_errors(max_errors=2)
    first, second = iter(limited), iter(limited)
    assert plain([next(first) for _ in range(3)]) == [2, 2, 5]
    second.load_state_dict(first.state_dict())
    assert next(second) == 5
    with pytest.raises(ZeroDivisionError, match="max_errors"):
        next(second)


@pytest.mark.parametrize("source", [D.range(20), D.from_generator(lambda: range(20))])
def test_maps_before_skip_and_shard_run_only_on_what_is_kept(source):
    seen = []
    assert plain(source.map(lambda x: seen.append(x) or x).prefetch().skip(10).shard(4, 1)) == [11, 15, 19] == seen


def test_a_vectorized_function_must_return_as_many_rows():
    ds = D.range(50).map(
        lambda x: {"a": x, "b": fl.Ragged(x, np.arange(len(x) + 1)), "c": list(map(str, x))}, vectorized=True
    )
    assert plain(ds.skip(49)) == [{"a": 49, "b": [49], "c": "49"}]
    with pytest.raises(fl.InvalidArgumentError, match="returned 2 for 1"):
        list(D.range(5).map(lambda x: np.repeat(x, 2), vectorized=True))


def test_scan_saves_values_exactly_or_says_why_not():
    State = namedtuple("State", "total tag")

    def step(state, x):
        state.total[:] += x
        return State(state.total, {"last": (b"\0", float("inf"), np.float32(x))}), state.total

    ds = D.range(4).scan(State(np.zeros(2, np.int8), None), step)
    assert_same(list(ds)[-1], np.int8([6, 6]))
    assert_resumable(ds)
    it = iter(D.range(3).scan(frozenset(), lambda seen, x: (seen | {x}, x)))
    next(it)
    with pytest.raises(fl.CheckpointError, match="state of scan holds a frozenset"):
        it.state_dict()


def test_unique_and_reduce():
    ds = D.from_sequence([(1, "a"), (np.int8(1), "a"), (1, b"a"), (np.nan, [2]), (np.nan, np.array([2]))]).unique()
    assert len(list(ds)) == 3
    assert_resumable(ds)
    assert D.range(5).reduce(0, lambda total, x: total + x) == 10


def test_a_thousand_datasets_can_be_added():
    total = sum((D.range(x, x + 1) for x in range(1, 2000)), D.range(1))
    assert plain(total) == list(range(2000))


def test_the_harness_catches_a_pipeline_that_does_not_resume():
    counter = iter(range(10**6))
    with pytest.raises(AssertionError, match="After a restore at element 0"):
        assert_resumable(D.range(5).map(lambda _: next(counter)))


def fail_on_2_and_3(x):
    return 1 // 0 if x in (2, 3) else x


@pytest.mark.parametrize("source", [D.range(9), D.from_generator(lambda: range(9))])
def test_ignore_errors_drops_whole_tuples_of_a_zip(source):
    left = source.map(fail_on_2_and_3).prefetch(2).random_map(lambda x, rng: 1 // 0 if x == 7 else x, 0, 2)
    ds = D.zip({"x": left, "y": (source, source.map(lambda x: 1 // 0 if x == 5 else x))}).ignore_errors()
    assert plain(ds) == [{"x": x, "y": (x, x)} for x in (0, 1, 4, 6, 8)]
    assert_resumable(ds)
    with pytest.raises(ZeroDivisionError, match="out of step"):
        list(D.zip(left.batch(2), source.batch(2)).ignore_errors())
    assert plain(D.zip(left.ignore_errors(), source))[2] == (4, 2)


def test_split_stays_disjoint_under_ignore_errors():
    train, validation = D.range(200).map(fail_on_2_and_3).split([0.8, 0.2])
    found = plain(train.shuffle(seed=0).ignore_errors()) + plain(validation.ignore_errors())
    assert sorted(found) == [0, 1, *range(4, 200)]


@pytest.mark.parametrize("wrap", [lambda a: a, lambda a: a[:1], lambda a: {"k": (0, a)}])
@pytest.mark.parametrize("random", [False, True])
def test_a_function_may_reuse_its_output_buffer(wrap, random):
    buffer = np.zeros(2)

    def fill(x, *_):
        buffer[:] = x
        return wrap(buffer)

    ds = D.range(100).random_map(fill) if random else D.range(100).map(fill)
    assert plain(ds) == plain(wrap(np.full(2, x)) for x in range(100))


@pytest.mark.skipif("t" in sys.abiflags, reason="without the GIL, counts cannot prove that an input was not kept")
def test_fresh_results_are_not_copied():
    made = []

    def crop(row):
        fresh = np.zeros(9000)
        made.append((fresh.ctypes.data, row.ctypes.data))
        return {"fresh": fresh[:6000], "given": (row[:5000],)}

    found = list(D.from_tensor_slices(np.zeros((20, 6000))).map(crop))
    assert [(row["fresh"].ctypes.data, row["given"][0].ctypes.data) for row in found] == made


def test_a_counter_stays_a_counter():
    def count(counts, x):
        counts.update([int(x) % 2])
        return counts

    assert D.range(10).reduce(Counter(), count) == {0: 5, 1: 5}
    ds = D.range(6).scan(Counter(), lambda counts, x: (count(counts, x), counts[0]))
    assert list(ds) == [1, 1, 2, 2, 3, 3]
    assert_resumable(ds)


def test_a_restored_scan_has_the_same_order_and_types():
    Last = namedtuple("Last", "value")

    def step(state, x):
        state["queue"][x % 3] = state["queue"].pop(x % 3)
        state["pairs"][x % 2][x] += 1
        previous, state["last"] = state["last"] and state["last"].value, Last(x)
        return state, (next(iter(state["queue"])), len(state["pairs"][0]), previous)

    initial = {"queue": dict.fromkeys(range(3)), "pairs": defaultdict(Counter), "last": None}
    assert_resumable(D.range(7).map(int).scan(initial, step))


def test_a_reused_buffer_is_noticed_in_a_list_and_in_a_scan():
    buffer = np.zeros(1)

    def fill(x):
        buffer[0] = x
        return buffer

    assert plain(D.range(200).scan(0, lambda state, x: (state, fill(x)))) == [[x] for x in range(200)]
    assert [row[0][0] for row in D.range(200).map(lambda x: [fill(x)])] == list(range(200))


def test_a_vectorized_maps_wrong_row_count_is_never_dropped():
    with pytest.raises(fl.InvalidArgumentError, match="use filter"):
        list(D.range(100).map(lambda x: x[x != 50], vectorized=True).ignore_errors())


def test_ignore_errors_can_be_quiet(caplog):
    it = iter(D.from_sequence(["1", "x"]).map(int).ignore_errors(log_warning=False))
    assert (list(it), sum(stage["dropped"] for stage in it.stats()), caplog.records) == ([1], 1, [])
