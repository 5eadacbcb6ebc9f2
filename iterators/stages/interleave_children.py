"""The children of an interleave: making them from the outer stream, reading them, and finding them again."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import islice, starmap
from time import perf_counter
from typing import Any, NamedTuple

from feedline.formats.columns.blocks import BLOCK_BYTES, Block
from feedline.formats.errors import CheckpointError
from feedline.formats.storage.files import measured_sizes
from feedline.iterators.checkpoints.version1 import version1_child_digest
from feedline.iterators.plans.context import Context
from feedline.iterators.plans.fingerprint import FileSizes, child_digest
from feedline.iterators.plans.kinds import hidden_shards, optimize
from feedline.iterators.plans.nodes import AUTOTUNE, Node, count_upstream
from feedline.iterators.plans.prose import as_written
from feedline.iterators.runtime.buffering import Buffered
from feedline.iterators.runtime.cancellation import Scope
from feedline.iterators.runtime.stream import ENDLESS, Cursor, Mark, PositionCursor, Stream, ended_early
from feedline.iterators.stages.in_memory import whole_of
from feedline.iterators.workers.autotune import MAX_THREADS
from feedline.iterators.workers.read_ahead import ReadAhead

# Children made this close together share one saved outer cursor, and a restore passes over those between.
_NEARBY = 64
_MAX_MADE_AHEAD = 512
# What a child that is not in memory holds cannot be measured, so few are made at once.
_MAX_STREAMS_AHEAD = 8
# `AUTOTUNE` starts threads after a read this slow, in all and for each row.
_SLOW_READ, _SLOW_ROW = 5e-4, 1e-5


class OpenChild(NamedTuple):
    number: int
    slot: int
    # Of its plan, and of the sizes of its files where those are known.
    digest: int | str
    cursor: Cursor
    sizes: int | None = None


class ChildrenCursor(NamedTuple):
    made: int = 0
    # Each is an outer cursor, and then the open children that follow it closely.
    groups: Sequence[Sequence[Any]] = ((None,),)


class Newest(NamedTuple):
    """How many children have had a slot, and a mark for the outer stream there."""

    made: int
    mark: Mark


class _InMemoryRows:
    """Stands for a `Buffered` whose rows are all in memory. Tiny children need no stream."""

    __slots__ = ("available", "block", "position")
    on_demand = False

    def __init__(self, block: Block, position: int) -> None:
        self.block, self.position = block, position
        self.available = len(block) - position


class Child:
    __slots__ = (
        "_digest",
        "after",
        "before",
        "element",
        "index",
        "mark",
        "number",
        "placed_at",
        "plan",
        "reserved",
        "retired_at",
        "rows",
        "scope",
        "sizes",
        "slot",
    )
    # Set when it is opened.
    plan: Node | None
    rows: Buffered | _InMemoryRows
    mark: Mark
    scope: Scope
    # Set when it takes a slot.
    slot: int
    index: int
    placed_at: int

    def __init__(self, number: int, element: Any, before: Mark, after: Mark) -> None:
        self.number, self.element, self.before, self.after = number, element, before, after
        self.reserved, self.retired_at = 0, ENDLESS
        self.plan = None
        self.sizes: FileSizes | None = None
        self._digest = 0

    @property
    def on_demand(self) -> bool:
        return self.rows.on_demand

    def digest(self) -> int:
        if (plan := self.plan) is not None and not self._digest:
            self._digest = child_digest(plan)
        return self._digest

    def saved(self, cursor: Cursor) -> OpenChild:
        return OpenChild(
            self.number, self.slot, self.digest(), cursor, None if self.sizes is None else self.sizes.checksum()
        )

    def take_reserved(self, pieces: list[Block]) -> int:
        """Moves the rows scheduled for this chunk to `pieces`, and returns the position before them."""
        rows, count = self.rows, self.reserved
        start, self.reserved = rows.position, 0
        if count and isinstance(rows, _InMemoryRows):
            whole = not start and count == rows.available
            pieces.append(rows.block if whole else rows.block.slice(start, start + count))
            rows.position += count
            rows.available -= count
        elif count and isinstance(rows, Buffered):
            blocks, self.mark = rows.take_pieces(count)
            pieces += blocks
        if self.retired_at != ENDLESS and self.plan is None:
            del self.rows
        return start

    def release(self) -> None:
        """Lets go of all but the rows that are scheduled, unless it is tiny. Marks and chunks outlive a child."""
        rows = self.rows
        if isinstance(rows, Buffered):
            rows.compact()
        elif rows.position + self.reserved <= _NEARBY and rows.block.nbytes() <= BLOCK_BYTES // 64:
            return
        self.digest()
        self.plan = None


class Children:
    def __init__(
        self,
        context: Context,
        stage: Node,
        open_outer: Callable[[Cursor], Stream],
        plan_of: Callable[[Any], Node],
        cycle_length: int,
        parallel_calls: int,
    ) -> None:
        self.slots: list[Child | None] = [None] * cycle_length
        self.open_count = 0
        self.exhausted = False
        self.bytes_fetched = 0
        # Once the outer stream or any child is, since the next child is likely to be too.
        self.on_demand = False
        self.newest = Newest(0, lambda _: None)
        self._context, self._stage, self._open_outer, self._plan_of = context, stage, open_outer, plan_of
        self._outer: Stream | None = None
        self._upcoming: deque[Child] = deque()
        self._rows_retired = self._children_retired = self._most_ahead = 0
        self._parallel_calls = 0 if context.serial else parallel_calls
        self._threads = self._slow_reads = 0
        if self._parallel_calls > 0:
            self._use_threads(parallel_calls)

    @staticmethod
    def cursor(standing: list[tuple[Child, Cursor]], newest: Newest) -> Cursor:
        groups: list[list[Any]] = []
        previous = -ENDLESS
        for child, cursor in sorted(standing, key=lambda pair: pair[0].number):
            if child.number - previous > _NEARBY:
                groups.append([child.before(child.number)])
            groups[-1].append(child.saved(cursor))
            previous = child.number
        if newest.made - previous > _NEARBY:
            groups.append([newest.mark(newest.made)])
        return ChildrenCursor(newest.made, groups)

    def restore(self, cursor: Cursor) -> None:
        made, groups = ChildrenCursor(*cursor or ())
        for anchor, *members in groups:
            if self._outer is not None:
                self._outer.close()
            outer = self._outer = self._open_outer(anchor)
            self._outer_mark: Mark = lambda _, anchor=anchor: anchor  # type: ignore[misc]
            self._identity = (count_upstream(self._stage), hidden_shards(self._stage, outer.labels))
            self.on_demand |= outer.on_demand
            for saved in starmap(OpenChild, members):
                self._pass_to(outer, saved.number)
                if not self._make(outer, 1):
                    raise ended_early(outer.position, saved.number + 1)
                child = self._upcoming.popleft()
                self._open(child, saved)
                self._seat(child, saved.slot, -1)
        self._pass_to(outer, made)
        self.newest = Newest(made, self._outer_mark)

    def place(self, slot: int, position: int, rows_wanted: int) -> Child | None:
        """Puts the next child in an empty slot, if there is one."""
        upcoming, outer = self._upcoming, self._outer
        if not upcoming:
            assert outer is not None
            if self.exhausted or not self._make(outer, self._children_for(rows_wanted)):
                self.exhausted = True
                return None
        child = upcoming[0]
        if child.plan is None:
            self._open(child)
        upcoming.popleft()
        self._seat(child, slot, position)
        self.newest = Newest(child.number + 1, child.after)
        if self._threads and isinstance(child.rows, Buffered):
            self._open_ahead()
        return child

    def fetch(self, child: Child, count: int) -> int:
        """Reads about `count` more rows of `child`, and returns how many came. 0 is its end."""
        rows = child.rows
        if isinstance(rows, _InMemoryRows):
            return 0
        began = perf_counter()
        fetched = rows.read_more(count)
        self.on_demand |= rows.on_demand
        self.bytes_fetched += rows.newest.nbytes() if fetched else 0
        seconds = perf_counter() - began
        if self._parallel_calls == AUTOTUNE and not self._threads and seconds > max(_SLOW_READ, fetched * _SLOW_ROW):
            self._slow_reads += 1
            if self._slow_reads > 1:
                self._use_threads(min(2 * len(self.slots), MAX_THREADS))
        else:
            self._slow_reads = 0
        return fetched

    def retire(self, child: Child, position: int) -> None:
        child.retired_at = position
        self.slots[child.slot] = None
        self.open_count -= 1
        if self._parallel_calls and isinstance(child.rows, Buffered):
            child.scope.cancel()
        child.release()
        self._most_ahead = _MAX_STREAMS_AHEAD if isinstance(child.rows, Buffered) else _MAX_MADE_AHEAD
        self._children_retired += 1
        self._rows_retired += child.rows.position + child.reserved

    def close(self) -> None:
        children = [child for child in (*self.slots, *self._upcoming) if child and child.plan is not None]
        readers = [(child, child.rows) for child in children if isinstance(child.rows, Buffered)]
        for child, _ in readers if self._threads else ():
            child.scope.cancel()
        for _, reader in readers:
            reader.close()
        self._upcoming.clear()
        if self._outer is not None:
            self._outer.close()

    def _children_for(self, rows_wanted: int) -> int:
        """How many children to make at once: many if they have been tiny, and otherwise one."""
        if self.on_demand or not self._children_retired:
            return 1
        enough = rows_wanted * self._children_retired // max(self._rows_retired, 1)
        return max(1, min(enough, self._children_retired, self._most_ahead))

    def _make(self, outer: Stream, count: int) -> bool:
        chunk = outer.read(count)
        if chunk is None:
            return False
        self.on_demand |= outer.on_demand
        before, after = self._outer_mark, chunk.mark
        for number, element in enumerate(chunk.block.elements(), chunk.start):
            self._upcoming.append(Child(number, element, before, after))
            before = after
        self._outer_mark = after
        return True

    def _pass_to(self, outer: Stream, number: int) -> None:
        self._outer_mark = outer.discard(number - outer.position) or self._outer_mark
        if outer.position < number:
            raise ended_early(outer.position, number)

    def _open(self, child: Child, saved: OpenChild | None = None) -> None:
        plan, cursor = self._plan_of(child.element), saved and saved.cursor
        if saved is not None:
            _check_child(plan, saved, self._stage)
        if (block := whole_of(plan)) is not None:
            child.rows, child.mark = _InMemoryRows(block, PositionCursor(*cursor or ()).position), PositionCursor
        else:
            for guard in self._context.guards:
                guard(plan)
            assert self._outer is not None
            context = self._context.below("child", self._identity, self._outer.labels.of(child.number))
            if self._parallel_calls:
                child.scope = Scope(context.scope)
                context = context._replace(scope=child.scope)
            if (sizes := FileSizes(plan)).by_path:
                child.sizes, context = sizes, context.watched_by(sizes.note)
            running = optimize(plan) if plan.inputs else plan
            context = context._replace(revising=context.revising.entering_child(self._stage, running))
            stream = context.entering(plan).open(running, cursor)
            child.rows, child.mark = Buffered(stream, cursor), lambda _: cursor
            self.on_demand |= stream.on_demand
            if self._threads:
                self._read_on_thread(child)
        child.plan, child.element = plan, None

    def _seat(self, child: Child, slot: int, position: int) -> None:
        child.slot, child.placed_at = slot, position
        self.slots[slot] = child
        self.open_count += 1

    def _use_threads(self, count: int) -> None:
        self._threads = count
        self._turn = self._context.shared(("reads", count), lambda: threading.Semaphore(count))
        for child in self.slots:
            if child is not None:
                self._read_on_thread(child)
        if self._outer is not None:
            self._open_ahead()

    def _read_on_thread(self, child: Child) -> None:
        if isinstance(child.rows, Buffered):
            context, budget = self._context, self._context.byte_budget // (2 * len(self.slots))
            ahead = ReadAhead(context, child.scope, child.rows.stream, AUTOTUNE, self._turn, budget)
            child.rows.stream = ahead
            ahead.start()

    def _open_ahead(self) -> None:
        """Starts the next children early. What fails here fails again when its turn comes."""
        assert self._outer is not None
        count = max(len(self.slots) - self.open_count, min(self._threads, len(self.slots)))
        with suppress(Exception):
            while len(self._upcoming) < count and self._make(self._outer, count - len(self._upcoming)):
                pass
        with suppress(Exception):
            for child in islice(self._upcoming, count):
                if child.plan is None:
                    self._open(child)


def _check_child(plan: Node, saved: OpenChild, stage: Node) -> None:
    digest_of = version1_child_digest if isinstance(saved.digest, str) else child_digest
    if digest_of(plan) != saved.digest or (
        saved.sizes is not None and saved.sizes != FileSizes(plan, measure=measured_sizes).checksum()
    ):
        raise CheckpointError(
            f"{stage.name} had another dataset open for its input {saved.number} when the checkpoint was saved than it "
            f"has now: {as_written(plan)}. A file's name or size has changed, or the function makes other operators."
        )
