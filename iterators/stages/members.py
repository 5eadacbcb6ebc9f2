"""The members of a mixture: opening them, and joining their rows in the order of their turns.

Where `skip` or `shard` follows, an indexable member gives only positions. Its elements are gathered after that stage
has chosen among them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import cache
from itertools import chain
from typing import Any, Self

import numpy as np

from feedline.formats.columns.blocks import Block, ListBlock, Rows, concatenate, in_turns
from feedline.formats.columns.failures import NOT_RUN
from feedline.iterators.plans.context import Context
from feedline.iterators.plans.kinds import Mixture, Selector
from feedline.iterators.plans.nodes import INFINITE, Gather, Node
from feedline.iterators.runtime.buffering import Buffered
from feedline.iterators.runtime.pacing import MergePacer
from feedline.iterators.runtime.stream import ENDLESS, Chunk, Cursor, Mark, Output, Relay, Stream
from feedline.iterators.stages.indexed import Counted, Demand, GatheredCursor, checked_meaning, gather_by_owner

# A member that seldom has a turn is always short of work, and must not make the first element wait for ever more.
_MOST_DEMANDED = 1024


class Ungathered(Block):
    """Rows that are gathered only when the block is resolved."""

    def __init__(self, gather: Gather, rows: Rows, row_bytes: int = 0) -> None:
        self._gather, self._rows, self._row_bytes = gather, rows, row_bytes

    def __len__(self) -> int:
        return len(self._rows)

    def _slice(self, start: int, stop: int) -> Block:
        return Ungathered(self._gather, self._rows[start:stop], self._row_bytes)

    def _take(self, rows: Rows) -> Block:
        return Ungathered(self._gather, self._rows[rows], self._row_bytes)

    def _join(self, blocks: Sequence[Self]) -> Block:
        return Ungathered(self._gather, np.concatenate([block._rows for block in blocks]), self._row_bytes)

    def layout(self) -> object:
        return (Ungathered, self._gather)

    def elements(self) -> list[Any]:
        return self.resolve().elements()

    def nbytes(self) -> int:
        return len(self) * self._row_bytes

    def resolve(self) -> Block:
        return self._gather(self._rows)


def open_members(context: Context, members: Sequence[Node], cursors: Sequence[Cursor]) -> Iterator[Buffered]:
    """The caller closes each."""
    inner, resources = context._replace(sparse=None), context.sparse
    streamed = {n: member for n, member in enumerate(members) if resources is None or not context.can_index(member)}
    opened = inner.open_together(list(streamed.values()), [cursors[n] for n in streamed])
    for number, (member, cursor) in enumerate(zip(members, cursors, strict=True)):
        if number in streamed or resources is None:
            yield next(opened)
        else:
            yield Buffered(_Positions(inner, member, cursor, resources), cursor)


def cursor_by_position(context: Context, member: Node, cursor: Cursor) -> Cursor:
    """For a member that version 1 saved as a stream."""
    if cursor is None or not context.can_index(member):
        return cursor
    with closing(context._replace(sparse=None, serial=True).open(member, cursor)) as stream:
        return GatheredCursor(stream.position, 0, checked_meaning(member, None))


class _Positions(Counted):
    def __init__(self, context: Context, member: Node, cursor: Cursor, resources: ExitStack) -> None:
        saved, length = GatheredCursor(*cursor or ()), member.cardinality()
        meaning, gatherer = checked_meaning(member, saved.meaning), cache(lambda: context.gatherer(member, resources))

        def gather(positions: Rows) -> Block:
            return gatherer()(positions)

        super().__init__(
            context,
            saved.round,
            ENDLESS if length == INFINITE else length,
            lambda start, stop: Ungathered(gather, np.arange(start, stop)),
            lambda position: GatheredCursor(position, 0, meaning),
        )
        # As `Context.open` does. In a rehearsal, reading ahead would have ranks disagree on where new weights begin.
        self.on_demand = context.serial


def by_owner(owners: Rows, count: int) -> Rows:
    """The rows of each of `count` owners, in order. NumPy sorts 16-bit numbers in linear time."""
    return np.argsort(owners.astype(np.min_scalar_type(count)), kind="stable")


def take_in_turns(readers: Sequence[Buffered], owners: Rows) -> tuple[Block, Callable[[int], list[Cursor]]]:
    """The next row of each owner, and a function from a count of those rows to every member's cursor."""
    firsts, counts = [reader.position for reader in readers], np.bincount(owners, minlength=len(readers))
    pieces, marks = zip(*map(Buffered.take_pieces, readers, counts.tolist()), strict=True)
    order = by_owner(owners, len(readers))

    def cursors(count: int) -> list[Cursor]:
        used = np.bincount(owners[:count], minlength=len(firsts)).tolist()
        return [mark(first + rows) for mark, first, rows in zip(marks, firsts, used, strict=True)]

    blocks = list(chain.from_iterable(pieces))
    if not any(isinstance(block, Ungathered) for block in blocks):
        return in_turns(blocks, order), cursors
    joined, within = [concatenate(part) if part else ListBlock([]) for part in pieces], np.empty_like(order)
    within[order] = np.arange(len(owners)) - np.repeat(np.cumsum(counts) - counts, counts)

    def gather(rows: Rows) -> Block:
        return gather_by_owner(owners[rows], within[rows], lambda owner, at: joined[owner].take(at).resolve())

    return Ungathered(gather, np.arange(len(owners)), sum(block.nbytes() for block in blocks) // len(owners)), cursors


def selecting_first(context: Context, stage: Selector, open_stage: Callable[[Context], Stream]) -> Stream:
    """The stream of a `skip` or `shard`. After a mixture, it gathers only the rows that it keeps."""
    below: Node = stage
    while isinstance(below, Selector):
        below = below.input
    if context.sparse is not None or not isinstance(below, Mixture):
        return open_stage(context)
    return _Gathering(context, open_stage, len(below.members))


class _Gathering(Relay):
    def __init__(self, context: Context, open_stage: Callable[[Context], Stream], members: int) -> None:
        demand, resources = Demand(), ExitStack()
        self._pacer, self._demand = MergePacer(members, context.byte_budget // 4, 0.05), demand
        super().__init__(
            context.scope,
            open_stage(
                context._replace(sparse=resources, ask_for_more=demand.ask, ask_for_multiple=demand.ask_for_multiple)
            ),
        )
        self._own(resources)
        # Rows that were chosen, and that gathering has not reached.
        self._rest: Chunk | None = None

    def discard(self, count: int) -> Mark | None:
        if self._upstream.position != self.position:
            return super().discard(count)
        mark = self._upstream.discard(count)
        self.position = self._upstream.position
        return mark

    def _produce(self, limit: int) -> Output | None:
        paced = self._pacer.start_for(limit, on_demand=self.on_demand)
        wanted = limit if self.on_demand else min(self._demand.count(paced), max(limit, paced, _MOST_DEMANDED))
        if (chunk := self._rest or self._upstream.read(wanted)) is None:
            return None
        block = chunk.block.slice(0, wanted).resolve()
        self._pacer.finish(block)
        self._demand.settle(block)
        if block.failures is not None:
            row = int(np.flatnonzero(block.failures)[0])
            if (failure := block.failures[row]) is not NOT_RUN:
                self._fail_next(error := failure.to_raise())
                if not row:
                    raise error
            block, self._pacer.rows = block.slice(0, row), 1
            self._demand.forget()
        rest = chunk.block.slice(len(block), len(chunk.block))
        self._rest = chunk._replace(block=rest) if len(rest) else None
        return (block, chunk.mark) if len(block) else self._produce(1)
