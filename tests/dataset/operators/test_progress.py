import pickle
import re
import sys
import threading
import time

import pytest

import feedline as fl

pytest.importorskip("tqdm")

D = fl.Dataset


@pytest.fixture
def shown(capsys):
    """The bars drawn since the last call."""
    return lambda: [line for line in re.split(r"[\r\n]", capsys.readouterr().err) if line.strip()]


def test_the_bar_has_a_total_where_that_is_known(shown):
    assert len(list(D.range(25).batch(10).progress("train"))) == 3
    assert re.match(r"train: 100%.* 3/3 ", shown()[-1])


def test_the_bar_only_counts_where_it_is_not(shown):
    list(D.range(25).filter(lambda x: x % 2).progress())
    assert shown()[-1].startswith("12it")
    list(D.range(4).map(lambda x: 1 // int(x)).progress().ignore_errors())
    assert shown()[-1].startswith("3it")


@pytest.mark.parametrize("ending", [lambda ds: ds, lambda ds: ds.prefetch()])
def test_the_count_is_right_just_after_a_restore(shown, ending):
    plain = D.range(100).shuffle(10, seed=0).batch(10)
    with iter(plain) as it, iter(ending(plain.progress())) as resumed:
        for _ in range(7):
            next(it)
        resumed.load_state_dict(it.state_dict())
        assert " 7/10 " in shown()[-1]
        assert [x.tolist() for x in resumed] == [x.tolist() for x in it]
    assert " 10/10 " in shown()[-1]


def test_the_bar_keeps_to_the_pace_of_a_slow_loop(shown):
    with iter(D.range(1000).progress()) as it:
        for _ in range(4):
            next(it)
            time.sleep(0.06)
    assert " 4/1000 " in shown()[-1]


def test_a_rank_counts_its_own_elements(shown):
    list(D.range(30).progress().shard(3, 1))
    assert " 10/10 " in shown()[-1]


def test_random_access_passes_through(shown):
    ds = D.range(20).progress()
    assert ds[7] == 7
    assert not shown()
    assert list(ds.shuffle(seed=1)) == list(D.range(20).shuffle(seed=1))
    assert shown()[-1].startswith("20it")


def test_probing_a_spec_shows_no_bar(shown):
    assert D.range(5).progress().map(float).element_spec.shape == ()
    assert not shown()


def test_elements_that_are_passed_over_are_still_not_computed():
    seen = []
    ds = D.range(10).filter(lambda _: True).map(lambda x: seen.append(x) or x).progress().take(9).skip(7)
    assert list(ds) == seen == [7, 8]


BEFORE = {
    "range": lambda: D.range(12),
    "joined": lambda: D.range(5) + D.range(7),
    "shard": lambda: D.range(24).shard(2, 1),
    "stream": lambda: D.range(12).filter(lambda x: x % 5),
}
AFTER = {
    "batch": lambda ds: ds.batch(2),
    "draws": lambda ds: ds.random_map(lambda x, rng: rng.random(), seed=0).skip(2),
    "repeat": lambda ds: ds.repeat(2),
    "shuffle": lambda ds: ds.shuffle(3, seed=1),
    "joined": lambda ds: ds + D.range(3),
}


@pytest.mark.parametrize("after", AFTER)
@pytest.mark.parametrize("before", BEFORE)
def test_it_changes_neither_the_stream_nor_the_checkpoints(before, after):
    plain, watched = AFTER[after](BEFORE[before]()), AFTER[after](BEFORE[before]().progress())
    assert watched.cardinality() == plain.cardinality()
    with iter(plain) as one, iter(watched) as other:
        assert one.elastic == other.elastic
        for expected, found in zip(one, other, strict=True):
            assert repr(expected) == repr(found)
            assert one.state_dict() == other.state_dict()


def test_it_is_resumable_and_pickles():
    fl.testing.assert_resumable(pickle.loads(pickle.dumps(D.range(12).progress("x").batch(5))))


def test_it_leaves_no_thread():
    before = set(threading.enumerate())
    list(D.range(3).progress())
    assert set(threading.enumerate()) <= before


def test_bad_arguments_and_a_missing_tqdm_fail_at_the_call(monkeypatch):
    with pytest.raises(fl.InvalidArgumentError, match="desc"):
        D.range(3).progress(3)
    monkeypatch.setitem(sys.modules, "tqdm", None)
    with pytest.raises(ImportError, match="'progress' extra"):
        D.range(3).progress()
