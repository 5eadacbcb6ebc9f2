"""The stream of `from_lanes`: it takes one rank's turns, from the lanes that they fall on."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from feedline.formats.columns.blocks import BLOCK_BYTES, Block, Rows, in_turns
from feedline.formats.errors import CheckpointError, DataLossError, InvalidArgumentError
from feedline.iterators.checkpoints.lane_cursors import SavedLane, TurnsCursor
from feedline.iterators.plans.context import Context
from feedline.iterators.plans.turns import Rota
from feedline.iterators.runtime.buffering import Buffered
from feedline.iterators.runtime.pacing import Pacer
from feedline.iterators.runtime.stream import ENDLESS, Cursor, Labels, Mark, Output, Stream
from feedline.iterators.stages.open_lanes import OpenLanes

# Each lane needs a block of its own to work well, so they are read ahead together: for this long each, and by at most
# this part of what they have given, so that a short run makes little that it does not deliver.
_LANE_SECONDS, _MOST_SECONDS = 0.01, 0.5
_LEAD = 1 / 12


class _Place(NamedTuple):
    """Just after the last element that a lane has given."""

    position: int
    mark: Mark


class _Stretch(NamedTuple):
    """From `position` on, the turns from number `first` on fall on `slots`, since the other lanes have ended."""

    position: int
    first: int
    slots: Rows


class _Reader:
    """The elements of one lane that this rank's turns fall on."""

    def __init__(self, lanes: OpenLanes, rota: Rota, slot: int) -> None:
        self._lanes, self.lane, self._stride = lanes, rota.lanes[slot], rota.stride
        self._next = rota.first_element(slot)
        self._stream: Stream | None = None
        self._rows: Buffered | None = None
        # The element that this lane was found to lack before the checkpoint, if its turns have been passed over.
        self._lacking = ENDLESS

    def restore(self) -> None:
        self._stream = self._lanes.open(self.lane)
        if passed_over := (self._next - self._stream.position) // self._stride:
            self._lacking = self._next - passed_over * self._stride

    def ready(self, count: int) -> int:
        """How many of `count` elements it has. An error is raised only if it has none."""
        rows = self._rows or self._start()
        rows.fill(self._span(rows, count), needed=self._span(rows, 1))
        return max(0, min(count, -((self._next - rows.position - rows.available) // self._stride)))

    def take(self, count: int) -> tuple[Block, _Place]:
        """The next elements, and the place after the first of them."""
        rows, first = self._rows, self._next
        assert rows is not None
        span = self._span(rows, count)
        block, mark = rows.take(span)
        self._next += count * self._stride
        if span > count:
            block = block.take(np.arange(span - 1 - (count - 1) * self._stride, span, self._stride))
        return block, _Place(first + 1, mark)

    def close(self) -> None:
        if (opened := self._rows or self._stream) is not None:
            opened.close()

    def _span(self, rows: Buffered, count: int) -> int:
        return self._next + (count - 1) * self._stride + 1 - rows.position

    def _start(self) -> Buffered:
        stream = self._stream = self._stream or self._lanes.open(self.lane)
        stream.discard(self._next - stream.position)
        if stream.position > self._lacking:
            raise CheckpointError(
                "This lane had ended when the checkpoint was saved, and its turns were passed over. It is longer now, "
                "so elements would be lost. Build it as it was."
            )
        self._rows = Buffered(stream, None)
        return self._rows


class Rotating(Stream):
    """The turns of a lane that has ended are passed over, unless `may_end` is false."""

    def __init__(self, context: Context, lanes: OpenLanes, rota: Rota, position: int, *, may_end: bool) -> None:
        super().__init__(context.scope, position)
        self._lanes, self._rota, self._may_end = self._own_input(lanes), rota, may_end
        slots = range(len(rota.lanes))
        self._readers = [self._own(_Reader(lanes, rota, slot)) for slot in slots]
        self._places: list[_Place | None] = [None] * len(slots)
        self._next, self._alive = 0, np.arange(len(slots))
        count = max(1, len(slots))
        nbytes = min(4 * BLOCK_BYTES * count, context.byte_budget // 4)
        self._pacer = Pacer(min(_LANE_SECONDS * count, _MOST_SECONDS), nbytes)
        self._stretches = [_Stretch(position, 0, self._alive)]
        self.labels = Labels(lookup=partial(_turns_at, rota, self._stretches))
        for slot, reader in enumerate(self._readers):
            if (saved := lanes.saved.get(reader.lane)) is not None:
                try:
                    reader.restore()
                except Exception as error:
                    self._name_lane(error, reader)
                    raise
                self._places[slot] = _Place(saved.position, lambda _, saved=saved: saved.cursor)  # type: ignore[misc]

    def _produce(self, limit: int) -> Output | None:
        rota = self._rota
        wanted = limit if self.on_demand else max(limit, int((self.position - self._stretches[0].position) * _LEAD))
        while len(self._alive):
            numbers = rota.among(self._alive, self._next, np.arange(self._pacer.start(wanted)))
            if not len(numbers := numbers[numbers < rota.length]):
                break
            if count := self._ready(rota.slots_of(numbers)):
                return self._taken(numbers[:count])
            self._pass_over(int(numbers[0]))
        return None

    def _ready(self, slots: Rows) -> int:
        """How many of these turns come before the first whose lane has ended or failed."""
        count, cycle = len(slots), len(self._alive)
        for row, slot in enumerate(slots[:cycle].tolist()):
            if row >= count:
                break
            reader, wanted = self._readers[slot], -((row - count) // cycle)
            try:
                found = reader.ready(wanted)
            except Exception as error:
                if not row:
                    self._name_lane(error, reader)
                    raise
                found = 0
            if found < wanted:
                count = row + found * cycle
        return count

    def _taken(self, numbers: Rows) -> Output:
        rota, cycle, start = self._rota, len(self._alive), self.position
        slots, before = rota.slots_of(numbers[:cycle]).tolist(), self._places.copy()
        blocks, firsts = [], []
        for row, slot in enumerate(slots):
            block, first = self._readers[slot].take(-((row - len(numbers)) // cycle))
            self._places[slot] = _Place(first.position + (len(block) - 1) * rota.stride, first.mark)
            blocks.append(block)
            firsts.append(first)
        self._next = int(numbers[-1]) + 1
        order = np.argsort(np.arange(len(numbers)) % cycle, kind="stable")
        merged = blocks[0] if len(blocks) == 1 else in_turns(blocks, order)
        self._pacer.finish(merged)
        describe = self._lanes.pipelines.describe

        def mark(position: int) -> Cursor:
            places, used = before.copy(), position - start
            for row, (slot, first) in enumerate(zip(slots[:used], firsts, strict=False)):
                places[slot] = _Place(first.position + (used - 1 - row) // cycle * rota.stride, first.mark)
            found = [
                SavedLane(lane, (), place.mark(place.position), place.position)
                for lane, place in zip(rota.lanes, places, strict=True)
                if place is not None
            ]
            return TurnsCursor(position, rota.next_round(int(numbers[used - 1])), *describe(sorted(found)))

        return merged, mark

    def _pass_over(self, number: int) -> None:
        slot = self._rota.slots_of(number)
        if not self._may_end:
            raise InvalidArgumentError(
                f"Lane {self._rota.lanes[slot]} has ended, so shard(drop_remainder=True) cannot give all ranks the "
                "same number of elements. For training, repeat() inside the lanes and take(n) before shard. For "
                "validation, leave drop_remainder out."
            )
        self._next, self._alive = number + 1, self._alive[self._alive != slot]
        if len(self._alive):
            self._stretches.append(_Stretch(self.position, self._next, self._alive))

    def _name_lane(self, error: Exception, reader: _Reader) -> None:
        lane = f"lane {reader.lane} of {self._lanes.count}"
        if isinstance(error, DataLossError | CheckpointError):
            error.args = (f"In {lane}: {error}",)
        else:
            error.add_note(f"in {lane}")


def _turns_at(rota: Rota, stretches: list[_Stretch], positions: Any) -> Any:
    """The turns that gave the elements at these positions. Those before the stream was opened are never asked for."""
    wanted = np.atleast_1d(positions)
    turns, left = np.zeros(len(wanted), np.int64), np.ones(len(wanted), bool)
    for start, first, slots in reversed(stretches):
        inside = left & (wanted >= start)
        turns[inside] = rota.turn(rota.among(slots, first, wanted[inside] - start))
        if not (left := left & ~inside).any():
            break
    return turns if np.ndim(positions) else int(turns[0])
