"""The figures behind `Iterator.stats()`.

Each thread has a clock that leaves out the time already given to some stage. A stage's inputs finish before it does,
so what that clock shows for a piece of work is the stage's own time, whatever the shape of the plan.
"""

from __future__ import annotations

import threading
from collections.abc import Iterable, Mapping
from time import perf_counter
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from feedline.iterators.plan import Node


class Clock(threading.local):
    """Each iterator has its own, so a pipeline that runs inside a user's function counts as that function's work."""

    given = 0.0

    def claim(self, began: float) -> float:
        """The time since `Meter.begin` that no stage has been given yet. No other stage will be given it."""
        given = self.given
        seconds = perf_counter() - given - began
        self.given = given + seconds
        return seconds


class Meter:
    """One stage's totals. Call `begin` before a piece of work, and pass what it returns to a `record` method after.

    `seconds` is its own work, on whichever threads. `waited` is how long its reader waited for those other threads.
    """

    __slots__ = ("_clock", "dropped", "elements", "seconds", "waited")

    def __init__(self, clock: Clock | None = None) -> None:
        self._clock = clock or Clock()
        self.elements = self.dropped = 0
        self.seconds = self.waited = 0.0

    def begin(self) -> Any:
        return perf_counter() - self._clock.given

    def record(self, began: Any, elements: int) -> None:
        """Work on the reader's thread, which made `elements`."""
        seconds = self._clock.claim(began)
        self.seconds += seconds
        self.elements += elements

    def record_ahead(self, began: Any) -> None:
        """Work on a thread that reads ahead."""
        seconds = self._clock.claim(began)
        self.seconds += seconds

    def record_wait(self, began: Any) -> None:
        seconds = self._clock.claim(began)
        self.waited += seconds

    def record_task(self, started_at: float, seconds: float, cpu_seconds: float) -> None:
        """Work that a worker has timed for itself."""
        self.seconds += seconds


def make_meters(stages: Iterable[Node]) -> dict[Node, Meter]:
    clock = Clock()
    return {stage: Meter(clock) for stage in stages}


def stage_stats(meters: Mapping[Node, Meter]) -> list[dict[str, Any]]:
    return [
        {
            "stage": stage.name,
            "elements": meter.elements,
            "seconds": meter.seconds,
            "dropped": meter.dropped,
            "waited": meter.waited,
        }
        for stage, meter in meters.items()
    ]
