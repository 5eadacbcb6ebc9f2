"""`shuffle(buffer_size)`.

With a buffer of B, step t puts input t + B - 1 into the slot that the step before emptied, and emits a slot drawn
from the key and t. Every fourth draw is the next of a fixed sweep over all the slots, so whatever came in 4 B steps ago
has left. A checkpoint therefore needs only t and the input's cursor from that long ago: replaying from there refills
every slot. At the end of the input, what is left comes out in a keyed permutation.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from feedline.formats import kernels
from feedline.formats.columns.blocks import BLOCK_BYTES, Block, Rows
from feedline.formats.columns.row_store import RowStore
from feedline.iterators.plans.context import Context
from feedline.iterators.plans.kinds import Adjustable, OneToOne
from feedline.iterators.plans.nodes import Randomness, node
from feedline.iterators.plans.permutation import permuted
from feedline.iterators.plans.random_keys import Seed, derive_key
from feedline.iterators.plans.revisions import Refill
from feedline.iterators.runtime.buffering import Trail
from feedline.iterators.runtime.pacing import MAX_ROWS
from feedline.iterators.runtime.stream import Cursor, Mark, Output, Stream, ended_early

_MAX_STAGED_BYTES = 8 * BLOCK_BYTES


@node
class Reorder(OneToOne):
    """What both kinds of shuffle share."""

    seed: Seed
    reshuffle: bool

    name = "shuffle"

    def settings(self) -> dict[str, Any]:
        return {"seed": self.seed} | ({} if self.reshuffle else {"reshuffle_each_iteration": False})

    def randomness(self) -> Randomness:
        return Randomness(self.seed, reorders=True, varies=self.reshuffle)


@node
class Shuffle(Reorder):
    buffer_size: int

    def settings(self) -> dict[str, Any]:
        return {"buffer_size": self.buffer_size} | super().settings()

    def open(self, context: Context, cursor: Cursor) -> Stream:
        return _Shuffling(context, self, cursor)


class _Buffer:
    """Slots that name cells of a store. Rows are written once and read once, and only the cell numbers move."""

    def __init__(self, size: int, key: int, loaded: int) -> None:
        self.loaded, self.staged = loaded, 0
        self._size, self._key = size, key
        self._store = RowStore(size + min(size, MAX_ROWS))
        self._slots: Rows | None = None
        self._free = np.arange(0)
        self._emptied = -1

    def fill(self, block: Block) -> None:
        """Stores inputs from before the first step."""
        start, self.loaded = self.loaded, self.loaded + len(block)
        self._store.put(np.arange(start, self.loaded), block, self.loaded)

    def stage(self, block: Block) -> None:
        """Stores the inputs of coming steps in cells that no slot names."""
        size, first = self._size, self.staged
        self.staged += len(block)
        if self.staged > len(self._free):
            self._free = np.concatenate([self._free, np.arange(size + len(self._free), size + self.staged)])
        self._store.put(self._free[first : self.staged], block, size + len(self._free))

    def exchange(self) -> Rows:
        """Takes one step for each staged row, and returns the cells that those steps emit."""
        if self._slots is None:
            self._slots = np.arange(self._size)
            self._sweep = permuted(derive_key(self._key, "sweep"), self._slots)
        cells = self._free[: self.staged]
        kernels.exchange(self._key, self.loaded - self._size + 1, self._sweep, self._slots, cells)
        self.loaded, self.staged, self._emptied = self.loaded + self.staged, 0, int(cells[-1])
        return cells

    def remaining(self) -> Rows:
        cells = np.arange(self.loaded) if self._slots is None else self._slots[self._slots != self._emptied]
        return permuted(derive_key(self._key, "drain"), cells)

    def rows(self, cells: Rows) -> Block:
        return self._store.get(cells)


class ShuffleCursor(NamedTuple):
    position: int = 0
    anchor: Cursor = None
    # Where this buffer began: after 0 only if the input went on past a saved end, as when a `repeat` count was raised.
    base: int = 0
    # The input's length, once that is known.
    end: int | None = None


class _Shuffling(Stream):
    def __init__(self, context: Context, stage: Shuffle, cursor: Cursor) -> None:
        position, anchor_cursor, base, end = ShuffleCursor(*cursor or ())
        super().__init__(context.scope, position)
        self._size, self._key = stage.buffer_size, context.key(stage, "shuffle")
        self._context, self._input = context, stage.input
        self._open_input(base, anchor_cursor)
        self._end_was_saved = end is not None
        self._begin(base, anchor_cursor)
        if cursor is not None:
            target = position + self._size - 1 if end is None else end
            while self._upstream.position < target:
                if self._load(min(target - self._upstream.position, MAX_ROWS)) is None:
                    raise ended_early(self._upstream.position, target)
            if end is not None:
                self._drain()

    def _open_input(self, base: int, cursor: Cursor) -> None:
        self._refill = Refill(base)
        self._upstream = self._own_input(self._context.revised(refill=self._refill).open(self._input, cursor))

    def _reopen_input(self, base: int, cursor: Cursor, longer: Adjustable) -> None:
        """The stages between must get back to where they ended without reading any of the added passes."""
        trial = Refill(base)
        self._context._replace(serial=True, meters={}).revised(refill=trial).open(self._input, cursor).close()
        longer.check_change(uneven=False, ended=True, refills=longer not in trial.begun)
        self._open_input(base, cursor)

    def _begin(self, base: int, anchor_cursor: Cursor) -> None:
        self._base = base
        self._last_mark: Mark = lambda _: anchor_cursor
        self._buffer = _Buffer(self._size, self._key, self._upstream.position - base)
        self._trail = Trail(self._upstream.position, anchor_cursor, self._size)
        self._end: int | None = None
        # The last anchor and its cursor. Anchors move seldom, so most checkpoints find theirs here.
        self._memo: list[tuple[int, Cursor]] = [(self._upstream.position, anchor_cursor)]

    def at_hand(self) -> int:
        return self._upstream.at_hand() if self._buffer.loaded >= self._size - 1 else 0

    def _produce(self, limit: int) -> Output | None:
        while self._end is None:
            cells = self._load(limit if self._buffer.loaded >= self._size - 1 else MAX_ROWS)
            if cells is None:
                self._drain()
            elif len(cells):
                return self._buffer.rows(cells), self._mark()
        if self.position < self._end:
            first = len(self._draining) - (self._end - self.position)
            return self._buffer.rows(self._draining[first : first + limit]), self._mark()
        longer = self._refill.wanted_by if self._refill.base < self._end else None
        if not (longer or self._end_was_saved):
            self._refill.too_late = True
            return None
        self._end_was_saved, cursor = False, self._last_mark(self._end)
        if longer:
            self._reopen_input(self._end, cursor, longer)
        self._begin(self._end, cursor)
        return self._produce(limit)

    def _load(self, limit: int) -> Rows | None:
        """Returns the cells that come out, which are none while filling, or None at the input's end."""
        buffer = self._buffer
        if (unfilled := self._size - 1 - buffer.loaded) > 0:
            if (block := self._read(min(limit, unfilled))) is None:
                return None
            buffer.fill(block)
            return np.arange(0)
        # Giving all that was asked for spares `batch` from joining blocks.
        room = _MAX_STAGED_BYTES
        try:
            while buffer.staged < limit and room > 0 and (block := self._read(limit - buffer.staged)) is not None:
                buffer.stage(block)
                room -= block.nbytes()
        except Exception as error:
            if not buffer.staged:
                raise
            self._fail_next(error)
        return buffer.exchange() if buffer.staged else None

    def _read(self, limit: int) -> Block | None:
        chunk = self._upstream.read(limit)
        if chunk is None:
            return None
        self._trail.add(chunk.stop, chunk.mark)
        self._last_mark = chunk.mark
        return chunk.block

    def _drain(self) -> None:
        self._end, self._draining = self._upstream.position, self._buffer.remaining()

    def _mark(self) -> Mark:
        size, base, end, memo = self._size, self._base, self._end, self._memo

        def anchor_at(position: int) -> int:
            steps = position if end is None else end - size + 1
            return max(base, (steps // size - 3) * size)

        trail = self._trail.since(anchor_at(self.position + 1))

        def mark(position: int) -> Cursor:
            anchor, known = anchor_at(position), memo[0]
            if known[0] != anchor:
                known = memo[0] = (anchor, trail(anchor))
            return ShuffleCursor(position, known[1], base, end)

        return mark
