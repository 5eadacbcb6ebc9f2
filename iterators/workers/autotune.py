"""`AUTOTUNE`: how many workers to use, from how a function has behaved. Pure arithmetic, with no clock."""

from __future__ import annotations

import math

MAX_THREADS = 64

# Below this, a call is over before a thread could wake for it.
_WORTH_A_THREAD = 30e-6
# Threads stay only if they bring at least this much.
_MIN_GAIN = 1.15
_FIRST_LOOK = 0.005
_TRIAL = 0.05
# The part of its time from which a function counts as computing, and not as waiting.
_COMPUTING = 0.5


def workers_for(share: float, cores: int) -> int:
    """Mostly rounded up: a stage that lacks a part of a core holds up all the others."""
    return max(1, math.ceil(share * cores - 0.25))


class ThreadTuner:
    """Starts in the caller, where no other thread distorts the timing.

    A function that mostly waits then gets as many threads as would fill the cores. One that holds the GIL gains
    nothing from its trial and goes back to the caller, with ever longer gaps before the next trial. One that
    computes gets its `share` of the cores, where other stages need some.
    """

    def __init__(self, cores: int) -> None:
        self.threads, self.share = 0, 1.0
        self._cores = cores
        self._look = _FIRST_LOOK
        self._cost_alone, self._busy = 0.0, 1.0
        self._reset()

    def observe(self, rows: int, seconds: float, cpu_seconds: float, *, threaded: bool) -> None:
        if threaded != bool(self.threads):
            return
        self._rows += rows
        self._seconds += seconds
        self._cpu_seconds += cpu_seconds
        if not threaded and self._seconds >= self._look:
            self._cost_alone = self._seconds / self._rows
            self._busy = max(self._cpu_seconds / self._seconds, 1 / MAX_THREADS)
            self.threads = self._wanted() if self._cost_alone >= _WORTH_A_THREAD else 0
            self._reset()
        elif threaded and self._seconds >= _TRIAL * self.threads and self._rows >= 2 * self.threads:
            if self.threads * self._cost_alone / (self._seconds / self._rows) < _MIN_GAIN:
                self.threads, self._look = 0, min(self._look * 4 + _TRIAL, 30.0)
            else:
                self.threads, self._look = self._wanted(), _FIRST_LOOK
            self._reset()

    def _wanted(self) -> int:
        filling = math.floor(self._cores / self._busy + 0.25)
        if self._busy < _COMPUTING:
            return min(filling, MAX_THREADS)
        return max(2, workers_for(self.share, filling)) if filling > 1 else 0

    def _reset(self) -> None:
        self._rows, self._seconds, self._cpu_seconds = 0, 0.0, 0.0
