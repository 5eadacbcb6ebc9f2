import pickle
import weakref

import numpy as np
import pytest

from feedline.formats.columns.blocks import ArrayBlock, concatenate
from feedline.formats.columns.recycling import Recycler

LARGE = (16, 1 << 18), np.dtype(np.float32)


def owner_of(block):
    return weakref.ref(block.array.base.base.obj)


def tensor(array):
    return pytest.importorskip("torch").from_numpy(array)[1]


def strided(array):
    return np.lib.stride_tricks.as_strided(array, (2,))


@pytest.mark.parametrize(
    "share",
    [np.asarray, lambda array: array[3, ::2].T, memoryview, np.from_dlpack, tensor, strided, pickle.PickleBuffer],
)
def test_memory_is_used_again_only_when_nothing_shares_it(share):
    recycler = Recycler()
    block = recycler.empty(*LARGE)
    first, kept = owner_of(block), share(block.array)
    del block
    other = recycler.empty(*LARGE)
    assert owner_of(other)() is not first()
    del kept
    assert owner_of(recycler.empty(*LARGE))() is first() is not None


def test_few_spares_are_kept():
    recycler = Recycler()
    owners = list(map(owner_of, [recycler.empty(*LARGE) for _ in range(6)]))
    recycler.empty(*LARGE)
    assert sum(owner() is not None for owner in owners) == 3


def test_blocks_join_and_travel():
    block = Recycler().empty((3, 2), np.dtype(int))
    block.array[...] = 1
    joined = concatenate([block.slice(1, 3), ArrayBlock(np.zeros((1, 2), int))])
    assert pickle.loads(pickle.dumps(joined)).array.tolist() == [[1, 1], [1, 1], [0, 0]]
