"""Pipelines that would train on the wrong data without a word. Any other warning fails a test."""

import re

import pytest

import feedline as fl

D = fl.Dataset


def noisy(ds, seed=0):
    return ds.random_map(lambda x, rng: (int(x), rng.random()), seed)


@pytest.mark.parametrize(
    "then", [lambda ds: ds, lambda ds: ds.shuffle(8), lambda ds: ds.shuffle(), lambda ds: ds.shuffle(8).prefetch()]
)
def test_frozen_augmentation_warns(then):
    ds = then(noisy(D.range(8)))
    first = dict(list(ds))
    with pytest.warns(UserWarning, match="random_map makes the same draws .* ds.with_epoch"):
        assert dict(list(ds)) == first
    assert dict(list(ds.with_epoch(1))) != dict(list(ds.with_epoch(0))) == first


def test_augmentation_that_is_fresh_does_not_warn():
    for ds in noisy(D.range(50), None), noisy(D.range(50).shuffle(50)):
        assert dict(list(ds)) != dict(list(ds))


def test_a_predicate_that_returns_none_for_everything_warns():
    def forgetful(x):
        abs(x)

    for ds in D.range(50).filter(forgetful), D.range(50).take_while(forgetful):
        with pytest.warns(UserWarning, match=r"forgetful\) has returned None for every element") as caught:
            assert list(ds) == []
        assert len(caught) == 1
    with pytest.raises(UserWarning, match="None for every element"):
        next(iter(D.counter().filter(forgetful)))


def test_none_may_mean_false():
    words = D.from_sequence(["a"] * 50 + ["b"])
    assert list(words.filter(re.compile("b").match)) == ["b"]
    assert len(list(words.take_while(re.compile("a").match))) == 50
    assert list(words.filter(lambda word: bool(re.match("c", word)))) == list(D.range(0).filter(print)) == []
