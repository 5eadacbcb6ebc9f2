"""Whose turn it is, so that every member stays close to its share. Seeded orders depend on this file.

Of the members that are not ahead, it takes the one that would first fall a whole element behind. That keeps each within
one element of its share, for any number of members. The turns follow from the amounts given alone, so a restore needs
only those.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from heapq import heapify, heappop, heappush


class Quotas:
    """`given` and `largest` are sizes. With a `phase`, the members start as they would stand after that many turns."""

    def __init__(self, weights: Sequence[float], given: Sequence[float], largest: float, phase: int = 0) -> None:
        total = math.fsum(weights)
        self._shares = [weight / total for weight in weights]
        self.given, self.largest, self._total = list(given), largest, sum(given)
        self._behind = [0.0] * len(weights)
        if phase:
            earlier = Quotas(weights, [0] * len(weights), 1)
            for _ in range(phase):
                earlier.charge(earlier.turn(), 1)
            self._behind = [share * phase - count for share, count in zip(self._shares, earlier.given, strict=True)]
        self._sort()

    def turn(self) -> int:
        waiting, due = self._waiting, self._due
        while waiting and (waiting[0][0] < self._total or not due):
            _, deadline, member = heappop(waiting)
            heappush(due, (deadline, member))
        return due[0][1]

    def charge(self, member: int, size: float) -> None:
        """Counts an element of the member whose turn it is."""
        heappop(self._due)
        self.given[member] += size
        self._total += size
        if size > self.largest:
            self.largest = size
            self._sort()
        else:
            heappush(self._waiting, self._times(member))

    def _times(self, member: int) -> tuple[float, float, int]:
        """The totals at which it is no longer ahead, and at which it is a whole element behind."""
        unit, share = self.largest or 1, self._shares[member]
        had = self.given[member] - self._behind[member] * unit
        return had / share - unit, (had + unit) / share, member

    def _sort(self) -> None:
        self._waiting = [self._times(member) for member, share in enumerate(self._shares) if share]
        self._due: list[tuple[float, int]] = []
        heapify(self._waiting)
