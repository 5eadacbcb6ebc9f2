"""Taking turns among child datasets, in tf.data's order. It runs `interleave`, `flat_map` and every file source.

A chunk is scheduled in integers, turn by turn or many rounds at once, and its rows are then merged in one step.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from feedline.formats.columns.blocks import Block, concatenate, in_turns
from feedline.iterators.plans.context import Context
from feedline.iterators.plans.nodes import Node
from feedline.iterators.runtime.pacing import MAX_ROWS, MOST_BYTES_AT_ONCE, MergePacer
from feedline.iterators.runtime.stream import ENDLESS, Cursor, Mark, Output, Stream
from feedline.iterators.stages.interleave_children import Child, Children, Newest

# tf.data uses the core count. A constant gives one order on every machine.
DEFAULT_CYCLE = 16
# So many rows from one read are passed on as they are, since joining them to the next would copy both.
_WORTH_A_CHUNK = 64


class InterleavingCursor(NamedTuple):
    position: int = 0
    # Of the last element.
    slot: int = 0
    children: Cursor = None


class Interleaving(Stream):
    def __init__(
        self,
        context: Context,
        stage: Node,
        cursor: Cursor,
        open_outer: Callable[[Cursor], Stream],
        plan_of: Callable[[Any], Node],
        cycle_length: int,
        block_length: int,
        parallel_calls: int,
    ) -> None:
        position, turn, saved_children = InterleavingCursor(*cursor or ())
        self._turn = turn
        super().__init__(context.scope, position)
        self._block_length = block_length if cycle_length > 1 else ENDLESS
        self._children = Children(context, stage, open_outer, plan_of, cycle_length, parallel_calls)
        self._slots = self._children.slots
        self._own_input(self._children).restore(saved_children)
        self.on_demand = self._children.on_demand
        self._pacer, self._serial = MergePacer(cycle_length, context.byte_budget // 4), context.serial
        # Every turn but a child's last is full, so its count tells how far the current turn has come.
        self._taken = 0
        if (current := self._slots[self._turn]) is not None:
            self._taken = current.rows.position % self._block_length
            self._turn = self._turn if self._taken else (self._turn + 1) % cycle_length

    def _produce(self, limit: int) -> Output | None:
        involved = [child for child in self._slots if child is not None]
        for number, child in enumerate(involved):
            child.index = number
        newest = self._children.newest
        owners: list[int] = []
        counts: list[int] = []
        # What a generator names is read in whole blocks, which end where the generator would be needed again.
        reads_on = self.on_demand and not self._serial and not any(child.on_demand for child in involved)
        wanted = self._pacer.start_for(MAX_ROWS if reads_on else limit, on_demand=self.on_demand and not reads_on)
        try:
            self._schedule(wanted, limit, involved, owners, counts)
        except Exception as error:
            if not owners:
                raise
            self._fail_next(error)
        if not owners:
            return None
        pieces: list[Block] = []
        starts = [child.take_reserved(pieces) for child in involved]
        mark = _mark(self.position, involved, starts, [child.mark for child in involved], owners, counts, newest)
        if len(self._slots) == 1 or len(owners) == 1:
            block = concatenate(pieces)
        else:
            block = in_turns(pieces, np.argsort(np.repeat(np.array(owners, np.uint32), counts), kind="stable"))
        self._pacer.finish(block)
        return block, mark

    def _schedule(self, limit: int, needed: int, involved: list[Child], owners: list[int], counts: list[int]) -> None:
        """Appends runs, each a child's index in `involved` and a number of rows, until there are `limit` rows.

        Users' code that is read on demand is asked only for what the first `needed` of them take.
        """
        optional = max(0, limit - needed)
        slots, children, block_length = self._slots, self._children, self._block_length
        cycle, turn, taken, left = len(slots), self._turn, self._taken, limit
        children.bytes_fetched = 0
        try:
            while left:
                child = slots[turn]
                if child is None:
                    if left <= optional and children.on_demand and not children.exhausted:
                        return
                    child = children.place(turn, self.position + limit - left, left)
                    if child is None:
                        if not children.open_count:
                            return
                        turn = (turn + 1) % cycle
                        continue
                    child.index = len(involved)
                    involved.append(child)
                count = child.rows.available - child.reserved
                if not count and cycle == 1 and child.reserved >= _WORTH_A_CHUNK:
                    return
                if not count and owners and children.bytes_fetched > MOST_BYTES_AT_ONCE:
                    return
                if not count and left <= optional and child.on_demand:
                    return
                if not count and not (count := children.fetch(child, self._share(child, left, optional, taken))):
                    children.retire(child, self.position + limit - left)
                    # Of a run of children that gave nothing, marks need only the last.
                    if len(involved) > 1 and _gave_nothing(involved[-1]) and _gave_nothing(involved[-2]):
                        del involved[-2]
                    turn, taken = (turn + 1) % cycle, 0
                    continue
                count = min(count, block_length - taken, left)
                owners.append(child.index)
                counts.append(count)
                child.reserved += count
                left -= count
                taken += count
                if taken == block_length:
                    turn, taken = (turn + 1) % cycle, 0
                    if turn == 0:
                        left -= self._whole_rounds(left, owners, counts)
        finally:
            self._turn, self._taken = turn, taken

    def _share(self, child: Child, left: int, optional: int, taken: int) -> int:
        """How many rows to ask one child for."""
        if child.on_demand:
            return min(left - optional, self._block_length - taken)
        if len(self._slots) == 1:
            return left
        sharing = self._children.open_count if self._children.exhausted else len(self._slots)
        return left // sharing + min(self._block_length, left)

    def _whole_rounds(self, left: int, owners: list[int], counts: list[int]) -> int:
        """Schedules at once all the rounds for which every child has rows at hand."""
        if self._children.open_count < len(self._slots) and not self._children.exhausted:
            return 0
        active, block_length = [child for child in self._slots if child is not None], self._block_length
        rounds = min(left // len(active), *[child.rows.available - child.reserved for child in active]) // block_length
        if rounds:
            owners += [child.index for child in active] * rounds
            counts += [block_length] * (len(active) * rounds)
            for child in active:
                child.reserved += rounds * block_length
        return rounds * block_length * len(active)


def _gave_nothing(child: Child) -> bool:
    return child.placed_at == child.retired_at


def _mark(
    start: int,
    involved: list[Child],
    starts: list[int],
    marks: list[Mark],
    owners: list[int],
    counts: list[int],
    newest: Newest,
) -> Mark:
    def mark(position: int) -> Cursor:
        owner_of_row = np.repeat(owners, counts)[: position - start]
        used = np.bincount(owner_of_row, minlength=len(involved)).tolist()
        latest, standing = newest, []
        for child, first, count, child_mark in zip(involved, starts, used, marks, strict=True):
            if child.placed_at < position:
                if child.number >= latest.made:
                    latest = Newest(child.number + 1, child.after)
                if child.retired_at >= position:
                    standing.append((child, child_mark(first + count)))
        return InterleavingCursor(position, involved[owner_of_row[-1]].slot, Children.cursor(standing, latest))

    return mark
