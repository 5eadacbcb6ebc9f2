"""What is held at once is bounded by bytes. These count what is alive or was made, and time nothing."""

import weakref

import numpy as np
import pytest
from pipelines import block_size

import feedline as fl

D = fl.Dataset


@pytest.mark.parametrize("cycle", [1, 3])
@pytest.mark.parametrize(
    "thin",
    [lambda ds: ds.filter(lambda row: row[0] == 199), lambda ds: ds.take(0), lambda ds: ds.take(1), lambda ds: ds],
    ids=["nothing until the last", "nothing", "one row", "all"],
)
def test_children_that_give_little_are_let_go(thin, cycle):
    alive, most = weakref.WeakValueDictionary(), []

    def load(n):
        array = alive[int(n)] = np.full((40, 10_000), n)
        most.append(len(alive))
        return thin(D.from_tensor_slices(array))

    for _ in D.range(200).interleave(load, cycle):
        pass
    assert (len(most), max(most) <= 16) == (200, True)


LARGE = bytes(10_000_000)
AFTER_A_MAP = {
    "alone": lambda mapped: mapped(None),
    "workers": lambda mapped: mapped(2).prefetch(),
    "batch": lambda mapped: mapped(None).batch(2).map(lambda pair: pair[1]),
    "by position": lambda mapped: mapped(None).repeat(1).skip(1),
    "batches by position": lambda mapped: mapped(None).batch(8).skip(1).map(lambda batch: batch[-1]),
    "child": lambda mapped: D.range(1).interleave(lambda _: mapped(None), 2),
    "mixed": lambda mapped: D.sample_from_datasets([mapped(None), D.range(9)], seed=0),
}


@pytest.mark.parametrize("build", AFTER_A_MAP.values(), ids=AFTER_A_MAP)
def test_results_that_suddenly_grow_are_made_few_at_a_time(build):
    made = []

    def grow(n):
        return b"x" if n < 20_000 else (made.append(n), LARGE)[1]

    with iter(build(lambda workers: D.range(40_000).map(grow, workers))) as it:
        next(element for element in it if element is LARGE)
    # A check comes every 32 results, in each task that is under way.
    assert len(made) <= 250


@pytest.mark.parametrize("workers", [None, 2])
@pytest.mark.parametrize("read", [lambda ds: ds, lambda ds: ds.split([1.0])[0]], ids=["in order", "by position"])
def test_stopping_early_changes_neither_elements_nor_drops_nor_states(workers, read):
    def grow(n):
        return n + 0 // int(n % 9), LARGE if n % 200 > 150 else b""

    ds = read(D.range(600).map(grow, workers)).ignore_errors().map(lambda n, _: n)
    with block_size(1):
        expected = [(n, it.state_dict()) for it in [iter(ds)] for n in it]
    with block_size(1000):
        assert [(n, it.state_dict()) for it in [iter(ds)] for n in it] == expected
    assert [n for n, _ in expected] == [n for n in range(600) if n % 9]
