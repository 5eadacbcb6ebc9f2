"""The figures behind `Iterator.stats()`.

Each thread has a clock that leaves out the time already given to some stage. A stage's inputs finish before it does,
so what that clock shows for a piece of work is the stage's own time, whatever the shape of the plan.
"""

from __future__ import annotations

import threading
from collections import Counter, defaultdict
from functools import reduce
from time import perf_counter
from typing import Any


class _Account:
    """The time of one thread that has been given to stages."""

    __slots__ = ("given", "thread")

    def __init__(self) -> None:
        self.given, self.thread = 0.0, threading.get_ident()


class Clock(threading.local):
    """Each iterator has its own, so a pipeline that runs inside a user's function counts as that function's work."""

    def __init__(self) -> None:
        self.account = _Account()


def claim(began: tuple[_Account, float]) -> float:
    """The time since `Meter.begin` that no stage has been given yet. No other stage will be given it."""
    account, start = began
    given, account.given = account.given, perf_counter() - start
    return account.given - given


class Meter:
    """One stage's totals. Call `begin` before a piece of work, and pass what it returns to a `record` method after.

    `seconds` is its own work, on whichever threads. `waited` is how long its reader waited for those other threads.
    Lanes may run one stage on several threads, so each thread keeps its own counts, and none is lost without the GIL.
    """

    __slots__ = ("_clock", "_counts", "_elements", "_parts", "seconds", "waited")

    def __init__(self, clock: Clock | None = None) -> None:
        self._clock = clock or Clock()
        self._parts: dict[tuple[int, str], Meter] = {}
        self._elements: defaultdict[int, int] = defaultdict(int)
        self._counts: defaultdict[int, Counter[Any]] = defaultdict(Counter)
        self.seconds = self.waited = 0.0

    @property
    def elements(self) -> int:
        return sum(self._elements.copy().values())

    @property
    def counts(self) -> Counter[Any]:
        """To add to: "dropped", or a figure that only this kind of stage has, by name or by a tuple of nested names."""
        return self._counts[threading.get_ident()]

    def begin(self) -> Any:
        account = self._clock.account
        return account, perf_counter() - account.given

    def record(self, began: Any, elements: int) -> None:
        """Work on the reader's thread, which made `elements`."""
        # `claim`, written out: this runs for every block of every stage.
        account, start = began
        given = perf_counter() - start
        self.seconds += given - account.given
        account.given = given
        self._elements[account.thread] += elements

    def count(self, elements: int) -> None:
        """Elements that were made for this stage in a later stage's job."""
        self._elements[threading.get_ident()] += elements

    def record_ahead(self, began: Any) -> None:
        """Work on a thread that reads ahead."""
        seconds = claim(began)
        self.seconds += seconds

    def record_wait(self, began: Any) -> None:
        seconds = claim(began)
        self.waited += seconds

    def record_task(self, started_at: float, seconds: float, cpu_seconds: float) -> None:
        """Work that a worker has timed for itself."""
        self.seconds += seconds

    def pass_on(self, other: Meter, seconds: float, cpu_seconds: float, waited: float | None) -> None:
        """Gives `other` the part of the work that was done for it in the same job. `waited` is for work by workers."""
        self.seconds -= seconds
        other.seconds += seconds
        self.waited -= waited or 0.0
        other.waited += waited or 0.0

    def part(self, number: int, stage: Any) -> Meter:
        """For the stage at this place in any of the lanes that this stage runs."""
        return self._parts.get(key := (number, stage.name)) or self._parts.setdefault(
            key, self._new_part(number, stage)
        )

    def rows(self, name: str) -> list[dict[str, Any]]:
        """The totals of its parts, and then its own."""
        inner = [row for (_, part_name), part in self._parts.copy().items() for row in part.rows(part_name)]
        return [*inner, {"stage": name} | self.totals()]

    def _new_part(self, number: int, stage: Any) -> Meter:
        return Meter(self._clock)

    def totals(self) -> dict[str, Any]:
        counts: Counter[Any] = Counter()
        for of_one_thread in self._counts.copy().values():
            counts.update(dict.copy(of_one_thread))
        totals: dict[str, Any]
        totals = {"elements": self.elements, "seconds": self.seconds, "dropped": 0, "waited": self.waited}
        for key, total in counts.items():
            *outer, name = key if isinstance(key, tuple) else [key]
            reduce(lambda within, part: within.setdefault(part, {}), outer, totals)[name] = total
        return totals
