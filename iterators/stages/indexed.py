"""Running an indexable plan by position, so that what is passed over is never read."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np

from feedline.formats.columns.blocks import Block, Rows, in_turns
from feedline.formats.columns.failures import NOT_RUN, good_rows
from feedline.formats.errors import CheckpointError
from feedline.iterators.plans.context import Context
from feedline.iterators.plans.fingerprint import digest
from feedline.iterators.plans.kinds import Transparent
from feedline.iterators.plans.nodes import INFINITE, Node, Operator, RandomAccess, walk
from feedline.iterators.runtime.pacing import Pacer
from feedline.iterators.runtime.stream import ENDLESS, Cursor, Mark, Output, PositionCursor, Stream, ended_early


class Counted(Stream):
    """A source that can start anywhere. `rows(start, stop)` gives its elements."""

    def __init__(
        self,
        context: Context,
        position: int,
        length: int,
        rows: Callable[[int, int], Block],
        mark: Mark = PositionCursor,
    ) -> None:
        super().__init__(context.scope, position)
        self._length, self._rows, self._mark = length, rows, mark
        if self.position > length:
            raise ended_early(length, self.position)

    def discard(self, count: int) -> Mark | None:
        before, self.position = self.position, min(self.position + count, self._length)
        return self._mark if self.position > before else None

    def _produce(self, limit: int) -> Output | None:
        stop = min(self.position + limit, self._length)
        return (self._rows(self.position, stop), self._mark) if stop > self.position else None


class GatheredCursor(NamedTuple):
    """It is the same for every `first`."""

    # Where the next round of `step` begins.
    round: int = 0
    dropped: int = 0
    # A digest of the lengths that decide what each position holds.
    meaning: str | None = None


class Gathered(Stream):
    """Gathers positions `first`, `first + step` and so on of the stage, or with `of_input` of its input."""

    def __init__(
        self,
        context: Context,
        stage: Operator,
        cursor: Cursor,
        *,
        of_input: bool = False,
        first: int = 0,
        step: int = 1,
        whole_rounds: bool = False,
    ) -> None:
        plan, saved = stage.input if of_input else stage, GatheredCursor(*cursor or ())
        super().__init__(context.scope, saved.round // step - saved.dropped)
        self._context, self._first, self._step = context, first, step
        self._round, self._dropped = saved.round, saved.dropped
        length, access = plan.cardinality(), _access(plan)
        self._length = ENDLESS if length == INFINITE else length
        if whole_rounds:
            self._length -= max(0, self._length - self._round) % step
        self.labels = access.labels
        self._meaning = checked_meaning(plan, saved.meaning)
        self._pacer, self._demand = Pacer(0.05), Demand()
        inner = context._replace(ask_for_more=self._demand.ask, ask_for_multiple=self._demand.ask_for_multiple)
        resources = self._own(ExitStack())
        # The stage's own work is counted as this stream's.
        self._gather = inner.gatherer(plan, resources) if of_input else access.gatherer(inner, resources)

    def _produce(self, limit: int) -> Output | None:
        while (begin := self._round + self._first) < self._length:
            count = self._demand.count(self._pacer.start(limit))
            block = self._gather(np.arange(begin, min(begin + count * self._step, self._length), self._step))
            self._pacer.finish(block)
            self._demand.settle(block)
            if output := self._past_failures(block):
                return output
            if self._failure is not None:
                raise self._failure[0]
        return None

    def _past_failures(self, block: Block) -> Output | None:
        """Drops the failures that it may, and ends the block at the first that it may not."""
        step, meaning, start, round, dropped = self._step, self._meaning, self.position, self._round, self._dropped
        end = len(block)
        rows: Any = range(end)
        if block.failures is not None:
            for row in np.flatnonzero(block.failures).tolist():
                failure = block.failures[row]
                if not self._context.drops(failure, self._dropped):
                    if failure is not NOT_RUN:
                        self._fail_next(failure.to_raise())
                    self._pacer.rows = 1
                    self._demand.forget()
                    end = row
                    break
                self._dropped += 1
            rows = good_rows(block.failures[:end])
            block = block.take(rows)
        self._round += end * step

        def mark(position: int) -> Cursor:
            used = int(rows[position - start - 1]) + 1
            return GatheredCursor(round + used * step, dropped + used - (position - start), meaning)

        return (block, mark) if len(rows) else None


class Demand:
    """How many rows keep every worker upstream busy and fill a map's batches, however long they take."""

    _rows, _multiple = 1, 1
    # Of the workers that have asked for more since the last block.
    _byte_budget = 0

    def count(self, wanted: int) -> int:
        rows = max(wanted, self._rows, self._multiple)
        return rows - rows % self._multiple

    def ask_for_multiple(self, rows: int) -> None:
        self._multiple = max(self._multiple, rows)

    def forget(self) -> None:
        self._rows = 1

    def ask(self, byte_budget: int) -> None:
        self._byte_budget = max(self._byte_budget, byte_budget)

    def settle(self, block: Block) -> None:
        if 4 * block.nbytes() < self._byte_budget:
            self._rows = 2 * len(block)
        self._byte_budget = 0


def checked_meaning(plan: Node, saved: str | None) -> str:
    measured = [_access(part).measured for part in walk(plan) if not isinstance(part, Transparent)]
    meaning = digest(str([[source.cardinality() for source in sources] for sources in measured]))
    if saved not in (None, meaning):
        raise CheckpointError(
            f"A dataset before {plan.name} has another length than when the checkpoint was saved, so its positions "
            "hold other elements. A repeat count can grow only after shuffle() and concatenate, not before them."
        )
    return meaning


def _access(plan: Node) -> RandomAccess:
    access = plan.random_access()
    assert access is not None
    return access


def gather_by_owner(owners: Rows, positions: Rows, gather_from: Callable[[int, Rows], Block]) -> Block:
    """Gathers each position from the input that owns it, asking each input once."""
    if (owners == owners[0]).all():
        return gather_from(int(owners[0]), positions)
    order = np.argsort(owners, kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(owners[order])) + 1)
    return in_turns([gather_from(int(owners[group[0]]), positions[group]) for group in groups], order)
