"""A generator is read only as far as needed, and the branches beside it still run in blocks."""

from itertools import count, islice

import pytest

import feedline as fl

D = fl.Dataset


def hundred(_):
    return D.range(100).map(int)


BESIDE = {
    "zip": lambda pulled, other: D.zip(pulled, other),
    "sample": lambda pulled, other: D.sample_from_datasets([pulled, other], seed=0),
    "after": lambda pulled, other: pulled.take(1) + other,
    "before": lambda pulled, other: other + pulled,
}


@pytest.mark.parametrize("combine", BESIDE.values(), ids=BESIDE)
def test_another_branch_runs_in_blocks(combine):
    calls = []
    other = D.range(5000).map(lambda x: calls.append(len(x)) or x, vectorized=True)
    assert len(list(islice(combine(D.from_generator(count), other), 2000))) == 2000
    assert sum(calls) > 20 * len(calls)


@pytest.mark.parametrize("then", [lambda ds: ds, lambda ds: ds.batch(2), lambda ds: ds.shuffle(9).filter(bool)])
@pytest.mark.parametrize("cycle", [1, 3])
def test_what_a_generator_names_runs_in_blocks(cycle, then):
    inside, after = [], []
    child = D.range(3000).map(lambda x: inside.append(len(x)) or x, vectorized=True)
    rows = D.from_generator(count).interleave(lambda _: child, cycle)
    assert len(list(islice(then(rows.map(lambda x: after.append(len(x)) or x, vectorized=True)), 5000))) == 5000
    assert sum(inside) > 20 * len(inside) and sum(after) > 20 * len(after)


@pytest.mark.parametrize(
    ("build", "taken", "needed"),
    [
        (lambda pulled: D.zip(D.range(9000), pulled).batch(4), 500, 2000),
        (lambda pulled: (D.range(3000) + pulled).batch(4), 760, 40),
        (lambda pulled: (D.range(3000) + pulled).filter(lambda x: x % 2), 1505, 10),
        (lambda pulled: (pulled.take(2) + D.range(3000)).repeat().batch(2), 1502, 4),
        (lambda pulled: D.range(1).flat_map(lambda _: pulled).map(int), 100, 100),
        (lambda pulled: D.range(40).interleave(lambda _: pulled, 40), 100, 100),
        (lambda pulled: pulled.flat_map(hundred), 1000, 10),
        (lambda pulled: pulled.flat_map(hundred).map(int).batch(30), 10, 3),
        (lambda pulled: pulled.flat_map(hundred).filter(lambda x: x < 50).batch(10), 25, 5),
        (lambda pulled: pulled.flat_map(hundred).map(lambda x: 1 // int(x < 50)).ignore_errors().batch(10), 25, 5),
        (lambda pulled: pulled.flat_map(hundred).shuffle(11).batch(10), 49, 5),
        (lambda pulled: pulled.interleave(hundred, 3).batch(10), 60, 6),
        (lambda pulled: pulled.interleave(hundred, 30), 3000, 30),
    ],
)
def test_no_more_is_pulled_than_is_needed(build, taken, needed):
    pulls = []
    it = iter(build(D.from_generator(lambda: (pulls.append(n) or n for n in count()))))
    assert len(list(islice(it, taken))) == taken
    assert len(pulls) == needed
