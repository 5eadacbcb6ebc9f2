"""Keyed permutations and draws, as pure functions of integers. Seeded orders depend on this file."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.formats import kernels
from feedline.formats.columns.blocks import Rows
from feedline.iterators.plans.random_keys import derive_key

# Up to here a permutation is a table, and exactly uniform. A Feistel network on few values is visibly not.
_TABLE_LIMIT = 1 << 16
_ROUNDS = 8


def draws(key: int, counters: NDArray[Any]) -> NDArray[np.uint64]:
    """`kernels.python.draw` for many counters at once."""
    mixed = (counters.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(key)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed ^= mixed >> np.uint64(shift)
        mixed *= np.uint64(factor)
    mixed ^= mixed >> np.uint64(31)
    return mixed


def uniforms(key: int, counters: NDArray[Any]) -> NDArray[np.float64]:
    """A number in [0, 1) for each counter."""
    return (draws(key, counters) >> np.uint64(11)).astype(np.float64) * 2.0**-53


def permuted(key: int, values: Rows) -> Rows:
    values = values.copy()
    kernels.permute(key, values)
    return values


class Permutation:
    """A permutation of `range(length)` in bounded memory."""

    def __init__(self, key: int, length: int) -> None:
        self._length = length
        self._table = permuted(key, np.arange(length)) if length <= _TABLE_LIMIT else None
        self._keys = [derive_key(key, number) for number in range(_ROUNDS)] if self._table is None else []

    def __call__(self, positions: Rows) -> Rows:
        if self._table is not None:
            return self._table[positions]
        values = self._feistel(positions)
        # The network permutes a rectangle a little larger than the length. Following a cycle leads back inside.
        while len(outside := np.flatnonzero(values >= self._length)):
            values[outside] = self._feistel(values[outside])
        return values

    def _feistel(self, values: Rows) -> Rows:
        width = math.isqrt(self._length - 1) + 1
        sizes = (np.uint64(-(-self._length // width)), np.uint64(width))
        halves = list(np.divmod(values.astype(np.uint64), sizes[1]))
        for number, key in enumerate(self._keys):
            side = number % 2
            step = (draws(key, halves[1 - side]) >> np.uint64(32)) * sizes[side] >> np.uint64(32)
            total = halves[side] + step
            halves[side] = np.minimum(total, total - sizes[side])
        joined: Rows = (halves[0] * sizes[1] + halves[1]).astype(np.int64)
        return joined
