"""`repeat`."""

from __future__ import annotations

import json
from contextlib import ExitStack
from typing import Any

import numpy as np

from feedline.formats.arguments import integer
from feedline.formats.columns.blocks import Block, Rows, Selection
from feedline.formats.errors import CheckpointError, InvalidArgumentError
from feedline.iterators.plans.context import Context
from feedline.iterators.plans.fingerprint import Growable
from feedline.iterators.plans.kinds import Adjustable, Impure, Partition, is_impure
from feedline.iterators.plans.nodes import INFINITE, UNKNOWN, Gather, Node, Operator, RandomAccess, node, walk
from feedline.iterators.runtime.stream import ENDLESS, Cursor, PositionCursor, Stream
from feedline.iterators.stages.chaining import Chaining, ChainingCursor
from feedline.iterators.stages.in_memory import whole_of
from feedline.iterators.stages.indexed import Counted, gather_by_owner

_PASSES_KEPT_OPEN = 4
# In a row. A share that varies may still be empty in every pass.
_MOST_EMPTY_PASSES = 200


@node
class Repeat(Operator, Adjustable):
    count: int | None

    name = "repeat"

    def settings(self) -> dict[str, Any]:
        return {"count": Growable(self.count)}

    def cardinality(self) -> int:
        each = self.input.cardinality()
        if each == 0 or self.count == 0:
            return 0
        if self.count is None or each == INFINITE:
            return INFINITE
        return UNKNOWN if each == UNKNOWN else each * self.count

    def endless(self) -> bool:
        return self.count is None or (self.count > 0 and self.input.endless())

    def adjustable(self) -> int | None:
        return self.count

    def check_change(self, *, uneven: bool, ended: bool, refills: bool) -> None:
        if ended and (uneven or not refills):
            raise CheckpointError(
                "The count of repeat has changed, but the saved run had met its end, and the stages after it cannot go "
                "on past that. Restore with the count as it was, and call next_epoch() for more passes."
            )

    def open(self, context: Context, cursor: Cursor) -> Stream:
        saved, refill = ChainingCursor(*cursor or ()), context.revising.refill
        timeline = context.timeline(self, saved.part, refill.base if refill else 0)
        empty_passes = 0

        def open_pass(number: int, at: Cursor, last_was_empty: bool) -> Stream | None:
            nonlocal empty_passes
            count = json.loads(in_force := timeline.at(number)[1])
            if count is not None and number >= count:
                timeline.ended = True
                if refill is not None and in_force != timeline.value:
                    refill.wanted_by = self
                return None
            empty_passes = empty_passes + 1 if last_was_empty else 0
            if empty_passes and not self._goes_on_after(empty_passes, endless=count is None):
                return None
            timeline.reached = number + 1
            if refill is not None and at is None and number:
                refill.begun.add(self)
            return self.in_pass(context, number).open(self.input, at)

        # The fingerprint does not hold the count of a `repeat` inside a function.
        if cursor is not None and self.count is not None and saved.part >= self.count:
            raise CheckpointError(
                f"The checkpoint is in pass {saved.part + 1} of a repeat whose count is now {self.count}. "
                "The count may grow, but not shrink."
            )
        block = whole_of(self.input)
        if block is None or context.revising.holds_back(self):
            return Chaining(context, cursor, open_pass, ENDLESS if is_impure(self.input) else 0)
        length = ENDLESS if (count := self.cardinality()) == INFINITE else count
        each = len(block)

        def mark(position: int) -> Cursor:
            """The same as above, which is the way that runs if a `prefetch` is put in between."""
            return ChainingCursor(position, (position - 1) // each, PositionCursor((position - 1) % each + 1))

        return Counted(context, saved.position, length, lambda a, b: Selection(block, np.arange(a, b) % each), mark)

    def _goes_on_after(self, empty_passes: int, *, endless: bool) -> bool:
        if not endless:
            # A random filter may empty one pass and not the next, so a counted repeat tries them all.
            return self._may_vary()
        if empty_passes == _MOST_EMPTY_PASSES:
            raise InvalidArgumentError(
                f"This lane's share of the shuffled files gave repeat no element in {empty_passes} passes in a row. "
                "Use fewer lanes, or put repeat inside lane.share, as in lane.share(dataset.repeat())."
            )
        return any(isinstance(stage, Partition) and stage.varies_in_length() for stage in walk(self.input))

    def _may_vary(self) -> bool:
        return any(stage.randomness() or isinstance(stage, Impure) for stage in walk(self.input))

    def in_pass(self, context: Context, number: int) -> Context:
        """The first pass has the order that the input has alone."""
        inner = context._replace(repeats=context.repeats + 1)
        return inner.below("repeat", context.repeats, number) if number else inner

    def random_access(self) -> RandomAccess | None:
        return self.input.random_access() and RandomAccess(self._gatherer, measured=[self.input])

    def _gatherer(self, context: Context, resources: ExitStack) -> Gather:
        gather, timeline = self._over_passes(context, resources), context.revised(refill=None).timeline(self, 0)
        if (before := json.loads(timeline.value)) in (None, self.count):
            return gather

        def rehearsed(positions: Rows) -> Block:
            timeline.ended |= bool(positions.max() >= before * self.input.cardinality() >= 0)
            return gather(positions)

        return rehearsed

    def _over_passes(self, context: Context, resources: ExitStack) -> Gather:
        each = self.input.cardinality()
        if each == INFINITE or not self._may_vary():
            gather = context.gatherer(self.input, resources)
            return gather if each == INFINITE else lambda positions: gather(positions % each)
        passes: dict[int, tuple[Gather, ExitStack]] = {}

        def close_passes(keep: int = 0) -> None:
            while len(passes) > keep:
                passes.pop(next(iter(passes)))[1].close()

        def gather_in_pass(number: int, positions: Rows) -> Block:
            if number not in passes:
                close_passes(_PASSES_KEPT_OPEN - 1)
                stack = ExitStack()
                passes[number] = self.in_pass(context, number).gatherer(self.input, stack), stack
            return passes[number][0](positions % each)

        resources.callback(close_passes)
        return lambda positions: gather_by_owner(positions // each, positions, gather_in_pass)


def make_repeat(source: Node, count: Any) -> Node:
    return Repeat(source, None if count is None or integer("count", count, -1) == -1 else int(count))
