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
# A block may take this many times its fixed cost, beyond the budget.
_FIXED_COSTS = 5
# An estimate of that cost fades, until blocks have shrunk enough to give a new one.
_FADING = 0.98
_MOST_PATIENCE = 512
# The usual budget serves this many inputs that are read side by side.
_FEW_INPUTS = 16


class Pacer:
    """Call `start` before a piece of work and `finish` after it, or report work timed elsewhere to `observe`.

    Part of a block's time may not depend on its rows, as when a function calls a service. Smaller blocks would only pay
    that more often, so it is added to the budget. Two blocks of unlike sizes tell how much it is. Where the size has
    settled, twice as many rows are tried now and then.
    """

    __slots__ = ("_alike", "_began", "_bytes", "_fixed", "_last", "_most", "_patience", "_seconds", "rows")

    def __init__(self, seconds: float = 0.01, nbytes: int = 4 * BLOCK_BYTES, most: int = MAX_ROWS) -> None:
        self.rows = 1
        self._seconds, self._bytes, self._most = seconds, nbytes, most
        self._began = self._fixed = 0.0
        # The rows and seconds of an earlier block, how many since had about its size, and how many start a trial.
        self._last, self._alike, self._patience = (0, 0.0), -1, 1

    def start(self, limit: int = MAX_ROWS) -> int:
        self._began = perf_counter()
        return min(limit, self.rows)

    def finish(self, block: Block, other_bytes: int = 0) -> None:
        self.observe(len(block), perf_counter() - self._began, max(block.nbytes(), other_bytes))

    def observe(self, rows: int, seconds: float, nbytes: int) -> None:
        if not rows:
            return
        self._learn_fixed_cost(rows, seconds)
        time_share = seconds / (self._seconds + _FIXED_COSTS * self._fixed)
        has_settled = rows == 1 or time_share < 1.5
        if has_settled and self._alike >= self._patience:
            time_share = min(time_share, 0.5)
        share = max(time_share, nbytes / self._bytes, 1e-9)
        # A few rows say little about many, unless they have used up the budget.
        if share > 1 or rows * _GROWTH > self.rows:
            self.rows = max(1, min(int(rows / share), rows * _GROWTH, self._most))

    def _learn_fixed_cost(self, rows: int, seconds: float) -> None:
        last_rows, last_seconds = self._last
        if not last_rows or last_rows < 2 * rows < 4 * last_rows:
            # The first block's time is mostly that of starting.
            if self._alike >= 0 and (rows > last_rows or self._alike + 1 >= self._patience):
                self._last = rows, seconds
            self._alike += 1
            self._fixed *= _FADING
            return
        at_no_rows = (last_seconds * rows - seconds * last_rows) / (rows - last_rows)
        self._fixed = max(0.0, min(at_no_rows, seconds, last_seconds))
        if self._alike >= self._patience:
            self._patience = min(self._patience * _GROWTH, _MOST_PATIENCE)
        self._last, self._alike = (rows, seconds), 0


class MergePacer(Pacer):
    """For a stage that reads many inputs side by side, and pays for each in every block.

    Its blocks grow with the number of inputs, within `most_bytes`, however few rows it is asked for.
    """

    __slots__ = ("_is_wide",)

    def __init__(self, inputs: int, most_bytes: int, seconds: float = 0.01) -> None:
        scale = max(1.0, inputs / _FEW_INPUTS)
        nbytes = max(4 * BLOCK_BYTES, min(int(4 * BLOCK_BYTES * scale), most_bytes))
        super().__init__(max(seconds, 0.01 * scale), nbytes, int(MAX_ROWS * scale))
        self._is_wide = scale > 1

    def start_for(self, limit: int, *, on_demand: bool) -> int:
        return self.start(self._most if self._is_wide and not on_demand else limit)


@cache
def keep_freed_memory() -> None:
    """Has glibc reuse the memory of freed blocks, where it would return it to the kernel and fault it in again.

    It keeps up to twice the size of the largest allocation freed so far. This one is never touched.
    """
    np.empty(16 * BLOCK_BYTES, np.uint8)
