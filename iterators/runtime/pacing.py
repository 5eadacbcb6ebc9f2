"""How many rows to ask for at once: few at first, then as many as fit a budget of time and bytes."""

from __future__ import annotations

from functools import cache
from time import perf_counter

import numpy as np

from feedline.formats.columns.blocks import BLOCK_BYTES, Block

MAX_ROWS = 8192
# Far above what pacing aims at. Work stops here, whatever was asked for, when elements have suddenly grown.
MOST_BYTES_AT_ONCE = 32 * BLOCK_BYTES
_GROWTH = 8


class Pacer:
    """Call `start` before a piece of work and `finish` after it, or report work timed elsewhere to `observe`."""

    __slots__ = ("_began", "_bytes", "_seconds", "rows")

    def __init__(self, seconds: float = 0.01, nbytes: int = 4 * BLOCK_BYTES) -> None:
        self.rows = 1
        self._seconds, self._bytes = seconds, nbytes
        self._began = 0.0

    def start(self, limit: int = MAX_ROWS) -> int:
        self._began = perf_counter()
        return min(limit, self.rows)

    def finish(self, block: Block, other_bytes: int = 0) -> None:
        self.observe(len(block), perf_counter() - self._began, max(block.nbytes(), other_bytes))

    def observe(self, rows: int, seconds: float, nbytes: int) -> None:
        share = max(seconds / self._seconds, nbytes / self._bytes, 1e-9)
        # A few rows say little about many, unless they have used up the budget.
        if rows and (share > 1 or rows * _GROWTH > self.rows):
            self.rows = max(1, min(int(rows / share), rows * _GROWTH, MAX_ROWS))


@cache
def keep_freed_memory() -> None:
    """Has glibc reuse the memory of freed blocks, where it would return it to the kernel and fault it in again.

    It keeps up to twice the size of the largest allocation freed so far. This one is never touched.
    """
    np.empty(16 * BLOCK_BYTES, np.uint8)
