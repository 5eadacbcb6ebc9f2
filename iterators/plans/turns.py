"""The arithmetic of lanes: turn t belongs to lane `t % lanes`, and a rank has every R-th turn."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from feedline.formats.columns.blocks import Rows
from feedline.iterators.runtime.stream import ENDLESS


class ChosenTurns(NamedTuple):
    """What `skip`, `take` and then `shard` leave of all the turns."""

    skipped: int = 0
    taken: int = ENDLESS
    num_shards: int = 1
    shard: int = 0
    drop_remainder: bool = False

    def skipping(self, count: int) -> ChosenTurns:
        left = ENDLESS if self.taken == ENDLESS else max(0, self.taken - count)
        return self._replace(skipped=self.skipped + count, taken=left)

    def taking(self, count: int) -> ChosenTurns:
        return self if count < 0 else self._replace(taken=min(self.taken, count))


class Rota:
    """One rank's turns from the round that begins at `start` on, numbered from 0. They fall on `lanes` in a cycle.

    A lane's place in that cycle is its slot. Turns fall on every `stride`-th element of a lane.
    """

    def __init__(self, num_lanes: int, chosen: ChosenTurns, start: int = 0) -> None:
        step = chosen.num_shards
        self._num_lanes, self._step, self._start = num_lanes, step, start
        self._first = chosen.skipped + start + chosen.shard
        self._stop = chosen.taken - (max(0, chosen.taken - start) % step if chosen.drop_remainder else 0)
        self.length = ENDLESS if chosen.taken == ENDLESS else max(0, -((start + chosen.shard - self._stop) // step))
        self.stride = step // math.gcd(step, num_lanes)
        self._period = num_lanes // math.gcd(step, num_lanes)
        self.lanes = [self.turn(slot) % num_lanes for slot in range(min(self._period, self.length))]

    def turn(self, numbers: Any) -> Any:
        """Among the turns of all ranks."""
        return self._first + numbers * self._step

    def next_round(self, number: int) -> int:
        """The `start` of a rota that goes on after turn `number`."""
        return min(self._start + (number + 1) * self._step, self._stop)

    def first_element(self, slot: int) -> int:
        return int(self.turn(slot)) // self._num_lanes

    def count_in(self, slot: int, lane_length: int = ENDLESS) -> int:
        """How many turns fall on a slot, before the end of a lane that long."""
        elements = -((self.first_element(slot) - lane_length) // self.stride)
        return max(0, min(-((slot - self.length) // self._period), elements))

    def slots_of(self, numbers: Any) -> Any:
        return numbers % self._period

    def among(self, slots: Rows, first: int, counts: Any) -> Any:
        """Of the turns from `first` on that fall on `slots`, the number of the one after `counts` others."""
        cycles, places = np.divmod(np.searchsorted(slots, first % self._period) + counts, len(slots))
        return (first // self._period + cycles) * self._period + slots[places]
