"""The stream of any stage that turns each run of elements into one."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from feedline.formats.columns.blocks import Block, join_results
from feedline.formats.columns.failures import until_failure
from feedline.iterators.plans.context import Context
from feedline.iterators.runtime.buffering import Buffered
from feedline.iterators.runtime.fusion import SMALLEST_BATCH
from feedline.iterators.runtime.pacing import Pacer
from feedline.iterators.runtime.stream import Output, Stream


class Batching(Stream):
    """Cuts its input into groups of `size`. The cursor is the input's, which is what makes a resume elastic."""

    def __init__(
        self,
        context: Context,
        call: str,
        reader: Buffered,
        size: int,
        drop_remainder: bool,
        batched: Callable[[Block, int], Block],
    ) -> None:
        super().__init__(context.scope, -(-reader.position // size))
        self._call, self._size, self._drop_remainder, self._batched = call, size, drop_remainder, batched
        self._reader, self._pacer = self._own_input(reader), Pacer()

    def at_hand(self) -> int:
        return self.surplus + (self._reader.available + self._reader.stream.at_hand()) // self._size

    def _produce(self, limit: int) -> Output | None:
        reader, size = self._reader, self._size
        wanted = self._pacer.start(limit) * size
        # Whole batches that come in a large block are not joined to the next, which would copy both.
        is_whole = not reader.available and (count := reader.read_more(wanted)) and not count % size
        enough = is_whole and (count == wanted or reader.newest.nbytes() >= SMALLEST_BATCH)
        available = reader.available if enough else reader.fill(wanted, needed=size)
        count = available - available % size or (0 if self._drop_remainder else available)
        if not count:
            return None
        start, first = self.position, reader.position
        rows, mark = reader.take(count)
        pieces, error = until_failure(partial(self._batches, rows), 0, -(-count // size))
        batches = join_results(pieces)
        if error is not None:
            origin = f", which starts at {place}" if (place := rows.origin(len(batches) * size)) else ""
            error.add_note(f"while running {self._call}() on batch {start + len(batches)}{origin}")
            if not pieces:
                raise error
            self._fail_next(error)
        self._pacer.finish(batches)
        return batches, lambda position: mark(first + min((position - start) * size, count))

    def _batches(self, rows: Block, first: int, last: int) -> Block:
        whole = not first and last * self._size >= len(rows)
        return self._batched(rows if whole else rows.slice(first * self._size, last * self._size), self._size)
