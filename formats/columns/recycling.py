"""Memory for large batches, used again once nothing refers to it.

The allocator gives memory of this size back to the kernel, which must then clear each page again at its first use. For
a batch of float images, that costs a fifth as much as decoding them.
"""

from __future__ import annotations

import math
import threading
import weakref
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from feedline.formats.columns.blocks import BLOCK_BYTES, Array, Block, SpareBlock

_SMALLEST_RECYCLED = 16 * BLOCK_BYTES
_SPARES = 2


class Recycler:
    """Lends memory through a buffer, which every view, tensor and export of the loan keeps alive.

    A weak reference tells when that has gone. Without the GIL, a count of references can be read too low.
    """

    def __init__(self) -> None:
        self._loans: list[tuple[Array, weakref.ref[Any]]] = []
        self._lock = threading.Lock()

    def empty(self, shape: Sequence[int], dtype: np.dtype[Any]) -> RecycledBlock:
        nbytes = math.prod(shape) * dtype.itemsize
        if nbytes < _SMALLEST_RECYCLED:
            return RecycledBlock(np.empty(shape, dtype), self)
        with self._lock:
            return RecycledBlock(self._lend(nbytes).view(dtype).reshape(shape), self)

    def _lend(self, nbytes: int) -> Array:
        busy, spares = [], []
        for memory, buffer in self._loans:
            if buffer() is not None:
                busy.append((memory, buffer))
            elif len(memory) == nbytes:
                spares.append((memory, buffer))
        memory = spares.pop(0)[0] if spares else np.empty(nbytes, np.uint8)
        loan = np.frombuffer(memory.data, np.uint8)
        self._loans = [*busy, (memory, weakref.ref(loan.base)), *spares[:_SPARES]]
        return loan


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
