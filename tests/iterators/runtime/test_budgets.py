"""What is held at once is bounded by bytes. These count what is alive or was made, and time nothing."""

import weakref

import numpy as np
import pytest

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
