import os
import pickle
import subprocess
import sys
from itertools import islice

import numpy as np
import pytest
from shards import plain, values, write_shards

import feedline as fl
from feedline.testing import assert_resumable, assert_same

D = fl.Dataset


@pytest.fixture(params=["memory", "disk"])
def filename(request, tmp_path):
    return None if request.param == "memory" else tmp_path / "caches" / "train"


def counted(calls, source):
    return source.map(lambda x: calls.append(x) or x)


def test_a_whole_pass_is_kept_and_a_partial_one_is_not(filename):
    calls = []
    ds = counted(calls, D.range(3000)).cache(filename)
    assert plain(ds.take(5)) == list(range(5))
    calls.clear()
    assert plain(ds.repeat(2)) == list(range(3000)) * 2
    assert plain(ds.with_epoch(4)) == list(range(3000)) == calls


def test_elements_come_back_as_they_were(filename):
    def element(x):
        return {
            "a": (x, float(x), np.ones((x % 3, 2), np.int8)),
            "b": [b"\0"] * x,
            "c": None,
            "d": np.arange(x),
            "e": {1: {x}},
        }

    ds = D.range(40).map(int).map(element)
    cached = ds.cache(filename)
    for _ in range(2):
        for found, expected in zip(cached, ds, strict=True):
            assert_same(found, expected)
            found["b"].append(0)
            found["e"][1].clear()


def test_a_checkpoint_restores_with_the_cache_or_without(tmp_path, filename):
    calls = []

    def build(name=filename):
        return counted(calls, D.range(5000).filter(lambda x: x % 7)).cache(name).shuffle(3, seed=0)

    ds = build()
    expected = plain(ds.with_epoch(0))
    warm = iter(ds)
    list(islice(warm, 4000))
    calls.clear()
    cold = iter(build(filename and tmp_path / "elsewhere"))
    cold.load_state_dict(warm.state_dict())
    assert plain(cold) == expected[4000:]
    assert len(calls) < 400
    assert_resumable(lambda: D.range(12).cache(filename).repeat(2))


def test_an_unseeded_order_before_a_cache_still_resumes(filename):
    with pytest.warns(UserWarning, match="cache after"):
        assert_resumable(lambda: D.range(12).shuffle(5).cache(filename).repeat(2))


def test_a_pickled_dataset_leaves_its_memory_cache_behind():
    ds = D.range(100_000).cache()
    list(ds)
    assert len(pickle.dumps(ds)) < 2000


def test_feeds_and_ignored_errors_get_caches_of_their_own(filename):
    n = fl.placeholder(np.int64, ())
    it = D.range(n).cache(filename).make_initializable_iterator()
    for count in (2, 3):
        it.initialize({n: count})
        assert plain(it) == list(range(count))
    ds = D.range(3).map(lambda x: 1 // int(x)).cache(filename)
    assert list(ds.ignore_errors()) == [1, 0]
    with pytest.raises(ZeroDivisionError):
        list(ds)


def test_a_stale_cache_is_rebuilt(tmp_path):
    cache, data = tmp_path / "cache", tmp_path / "data"
    paths = write_shards(data, [2, 2])

    def listed():
        return values(fl.TFRecordDataset(paths))

    def opened_by_a_function():
        return values(D.range(2).flat_map(lambda x: fl.TFRecordDataset(paths[x])))

    for build in (listed, opened_by_a_function):
        write_shards(data, [2, 2])
        assert list(build().cache(cache)) == [0, 1, 2, 3]
        os.rename(paths[0], data / "swap")
        os.rename(paths[1], paths[0])
        (data / "part-0001.tfrecord").write_bytes((data / "swap").read_bytes())
        assert list(build().cache(cache)) == [2, 3, 0, 1]
    assert list(listed().take(1).cache(cache)) == [2]
    for data in ([1, 2], [1, 3], ["a"], ["b"]):
        assert plain(D.from_tensor_slices(data).cache(cache)) == data
    assert plain(D.range(2).map(lambda x: x).cache(cache, version=1)) == [0, 1]
    assert plain(D.range(2).map(lambda x: -x).cache(cache, version=1)) == [0, 1]
    assert plain(D.range(2).map(lambda x: -x).cache(cache, version=2)) == [0, -1]


def test_damage_is_never_served_and_other_files_are_never_overwritten(tmp_path, caplog):
    path = tmp_path / "cache"
    ds = D.range(500).cache(path)
    list(ds)
    whole = path.read_bytes()
    path.write_bytes(whole[:-9])
    assert plain(ds) == list(range(500))
    assert "will be rebuilt" in caplog.text
    path.write_bytes(whole[:900] + b"?" + whole[901:])
    with pytest.raises(fl.DataLossError, match="Delete it"):
        list(ds)
    path.write_text("my thesis")
    with pytest.raises(fl.InvalidArgumentError, match="not a Feedline cache"):
        list(ds)
    assert path.read_text() == "my thesis"


FILL = """
import os, sys, feedline as fl
ds = fl.Dataset.range(50_000).map(lambda x: os._exit(9) if x == int(sys.argv[2]) else x).cache(sys.argv[1])
assert [int(x) for x in ds] == list(range(50_000))
"""


def test_a_killed_pass_leaves_nothing_and_two_processes_may_fill_at_once(tmp_path):
    command = [sys.executable, "-c", FILL, str(tmp_path / "cache")]
    assert subprocess.run([*command, "40000"]).returncode == 9
    assert not os.listdir(tmp_path)
    assert [filler.wait() for filler in [subprocess.Popen([*command, "-1"]) for _ in range(2)]] == [0, 0]
    assert os.listdir(tmp_path) == ["cache"]
    assert subprocess.run([*command, "0"]).returncode == 0


def test_other_sequences_and_arguments_make_a_cache_stale(tmp_path):
    for data in (["a", "b"], ["c", "d"]):
        assert list(D.from_sequence(data).cache(tmp_path / "sequence")) == data
        assert list(D.from_generator(iter, args=(data,)).cache(tmp_path / "generator")) == data


def test_a_reader_that_stops_at_the_known_end_fills_the_cache(filename):
    calls = []
    list(D.zip(D.range(10), counted(calls, D.range(10)).cache(filename)).repeat(3))
    assert len(calls) == 10


def test_two_caches_cannot_share_a_file(tmp_path):
    with pytest.raises(fl.InvalidArgumentError, match="its own file"):
        list(D.range(3).map(abs).cache(tmp_path / "c") + D.range(3).map(str).cache(tmp_path / "c"))


@pytest.mark.parametrize("inside_a_function", [False, True])
def test_a_state_that_cannot_be_saved_can_be_cached(filename, inside_a_function):
    def build(path):
        recent = D.range(2500).scan(range(0), lambda last, x: (last := range(max(x - 1, 0), x + 1), sum(last)))
        return (D.range(1).flat_map(lambda _: recent) if inside_a_function else recent).cache(path)

    expected, ds = [0, *range(1, 4998, 2)], build(filename)
    it = iter(ds)
    assert list(islice(it, 2100)) == expected[:2100]
    state = it.state_dict()
    assert list(it) == expected[2100:]
    for kept_or_lost in (ds, build(None)):
        restored = iter(kept_or_lost)
        restored.load_state_dict(state)
        assert next(restored) == expected[2100]
        assert restored.state_dict()["cursor"][1][1] is None
        assert list(restored) == expected[2101:]


def test_a_cache_file_does_not_keep_what_unique_has_seen(tmp_path):
    for name, ds in {"plain": D.range(20_000), "unique": D.range(20_000).unique()}.items():
        assert len(list(ds.cache(tmp_path / name))) == 20_000
    assert (tmp_path / "unique").stat().st_size < 1.1 * (tmp_path / "plain").stat().st_size
