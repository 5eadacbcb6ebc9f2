"""Running an indexable plan by position, so that what is passed over is never read."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack

import numpy as np

from feedline.formats.columns.blocks import Block, Rows, in_turns
from feedline.formats.errors import CheckpointError
from feedline.iterators.plans.context import Context
from feedline.iterators.plans.fingerprint import digest
from feedline.iterators.plans.nodes import INFINITE, Gather, Node, walk
from feedline.iterators.plans.parallelism import BYTE_BUDGET
from feedline.iterators.runtime.pacing import Pacer
from feedline.iterators.runtime.stream import Cursor, Mark, Output, Stream, ended_early
from feedline.iterators.stages.calls import came_from_a_transform

ENDLESS = 1 << 62


def position_mark(position: int) -> Cursor:
    return (position,)


class Counted(Stream):
    """A source that can start anywhere. `rows(start, stop)` gives its elements, and cursors start with the position."""

    def __init__(
        self,
        context: Context,
        cursor: Cursor,
        length: int,
        rows: Callable[[int, int], Block],
        mark: Mark = position_mark,
    ) -> None:
        super().__init__(context.scope, 0 if cursor is None else cursor[0])
        self._length, self._rows, self._mark = length, rows, mark
        if self.position > length:
            raise ended_early(length, self.position)

    def discard(self, count: int) -> Mark | None:
        before, self.position = self.position, min(self.position + count, self._length)
        return self._mark if self.position > before else None

    def _produce(self, limit: int) -> Output | None:
        stop = min(self.position + limit, self._length)
        return (self._rows(self.position, stop), self._mark) if stop > self.position else None


class Gathered(Stream):
    """Gathers positions `first`, `first + step` and so on of a plan.

    The cursor is (where the next round of `step` begins, elements dropped, a digest of what positions mean). It is
    the same for every `first`.
    """

    def __init__(
        self,
        context: Context,
        plan: Node,
        cursor: Cursor,
        make_gather: Callable[[Context, ExitStack], Gather],
        *,
        first: int = 0,
        step: int = 1,
        whole_rounds: bool = False,
    ) -> None:
        self._round: int = 0 if cursor is None else cursor[0]
        self._dropped: int = 0 if cursor is None else cursor[1]
        super().__init__(context.scope, self._round // step - self._dropped)
        self._context, self._name, self._first, self._step = context, plan.name, first, step
        length = plan.cardinality()
        self._length = ENDLESS if length == INFINITE else length
        if whole_rounds:
            self._length -= max(0, self._length - self._round) % step
        self.labels = plan.labels()
        self._meaning = digest(str([stage.lengths_that_matter() for stage in walk(plan) if not stage.transparent]))
        if cursor is not None and cursor[2] != self._meaning:
            raise CheckpointError(
                f"A dataset before {plan.name} has another length than when the checkpoint was saved, so its positions "
                "hold other elements. A repeat count can grow only after shuffle() and concatenate, not before them."
            )
        self._gather = make_gather(context._replace(tolerances=()), self._own(ExitStack()))
        self._pacer = Pacer(0.05)
        # Enough for every worker upstream, however long that takes.
        self._least, self._failed = 1, False

    def _produce(self, limit: int) -> Output | None:
        step, shared, meaning = self._step, self._context.shared, self._meaning
        while (begin := self._round + self._first) < self._length:
            count, shared.short_of_work = max(self._pacer.start(limit), self._least), False
            positions = np.arange(begin, min(begin + count * step, self._length), step)
            try:
                block = self._gather(positions)
            except Exception as error:
                self._recover(error, positions)
                continue
            self._pacer.finish(block)
            if shared.short_of_work and not self._failed and 4 * block.nbytes() < BYTE_BUDGET:
                self._least = 2 * len(positions)
            offset, dropped = self._round - self.position * step, self._dropped
            self._round += len(positions) * step
            return block, lambda position: (offset + position * step, dropped, meaning)  # noqa: B023 - it returns here
        return None

    def _recover(self, error: Exception, positions: Rows) -> None:
        """Closes in on the element that fails, so that those before it are delivered."""
        self._failed = len(positions) > 1
        if self._failed:
            self._pacer.rows = self._least = 1
        elif came_from_a_transform(error) and self._context.tolerates(error, self._dropped):
            self._context.count_drop(f"element {positions[0]} of {self._name}", error)
            self._dropped += 1
            self._round += self._step
        else:
            raise error


def gather_by_owner(owners: Rows, positions: Rows, gather_from: Callable[[int, Rows], Block]) -> Block:
    """Gathers each position from the input that owns it, asking each input once."""
    if (owners == owners[0]).all():
        return gather_from(int(owners[0]), positions)
    order = np.argsort(owners, kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(owners[order])) + 1)
    return in_turns([gather_from(int(owners[group[0]]), positions[group]) for group in groups], order)
