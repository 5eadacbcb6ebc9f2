"""How the stages that ask for `AUTOTUNE` divide a rank's cores: by the work that each has done lately."""

from __future__ import annotations

import threading

# Work counts half as much each time that the cores have been busy for this long.
_MEMORY_SECONDS = 2.0


class CoreShares:
    """Work is given in seconds of all the cores, so that nothing here depends on their number."""

    def __init__(self) -> None:
        self._work: dict[object, float] = {}
        self._lock = threading.RLock()

    def add(self, stage: object, seconds: float) -> None:
        with self._lock:
            self._work[stage] = self._work.get(stage, 0.0) + seconds
            if sum(self._work.values()) > 2 * _MEMORY_SECONDS:
                self._work = {other: work / 2 for other, work in self._work.items()}

    def share(self, stage: object) -> float:
        with self._lock:
            whole = sum(self._work.values())
            return self._work.get(stage, 0.0) / whole if whole else 1.0

    def remove(self, stage: object) -> None:
        with self._lock:
            self._work = {other: work for other, work in self._work.items() if other is not stage}
