"""Memory for large batches, used again once nothing refers to it.

The allocator gives memory of this size back to the kernel, which must then clear each page again at its first use. For
a batch of float images, that costs a fifth as much as decoding them.
"""

from __future__ import annotations

import math
import sys
import threading
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from feedline.formats.columns.blocks import BLOCK_BYTES, Array, Block, SpareBlock

_SMALLEST_RECYCLED = 16 * BLOCK_BYTES
_SPARES = 2


class Recycler:
    """Every view of an array, and whatever shares its memory, holds a reference to the array that owns the memory."""

    def __init__(self) -> None:
        self._owners: list[Array] = []
        self._lock = threading.Lock()

    def empty(self, shape: Sequence[int], dtype: np.dtype[Any]) -> RecycledBlock:
        nbytes = math.prod(shape) * dtype.itemsize
        if nbytes < _SMALLEST_RECYCLED:
            return RecycledBlock(np.empty(shape, dtype), self)
        with self._lock:
            return RecycledBlock(self._owner_of(nbytes).view(dtype).reshape(shape), self)

    def _owner_of(self, nbytes: int) -> Array:
        # An array that nothing else has seen shows how many references the list and the counting add.
        self._owners.append(np.empty(0))
        counts = list(map(sys.getrefcount, self._owners))
        free = [owner for owner, count in zip(self._owners, counts, strict=True) if count == counts[-1]]
        busy = [owner for owner, count in zip(self._owners, counts, strict=True) if count != counts[-1]]
        fitting = [owner for owner in free if len(owner) == nbytes][: _SPARES + 1] or [np.empty(nbytes, np.uint8)]
        self._owners = busy + fitting
        return fitting[0]


class RecycledBlock(SpareBlock):
    """Joining several gives another, which a batch need not copy again."""

    def __init__(self, array: Array, recycler: Recycler) -> None:
        self.array, self._recycler = array, recycler

    def _slice(self, start: int, stop: int) -> Block:
        return RecycledBlock(self.array[start:stop], self._recycler)

    def _join(self, blocks: Sequence[Self]) -> Block:
        joined = self._recycler.empty((sum(map(len, blocks)), *self.array.shape[1:]), self.array.dtype)
        np.concatenate([block.array for block in blocks], out=joined.array)
        return joined

    def __reduce__(self) -> tuple[Any, ...]:
        return (SpareBlock, (self.array,), {"origins": self.origins})
