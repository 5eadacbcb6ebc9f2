"""The stream of any stage that turns each run of elements into one."""

from __future__ import annotations

from collections.abc import Callable

from feedline.formats.columns.blocks import Block
from feedline.iterators.plans.context import Context
from feedline.iterators.runtime.buffering import Buffered
from feedline.iterators.runtime.pacing import Pacer
from feedline.iterators.runtime.stream import Output, Stream
from feedline.iterators.runtime.transforms import join_results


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
        self._reader, self._pacer = self._own(reader), Pacer()

    def _produce(self, limit: int) -> Output | None:
        reader, size = self._reader, self._size
        available = reader.fill(self._pacer.start(limit) * size, needed=size)
        count = available - available % size or (0 if self._drop_remainder else available)
        if not count:
            return None
        start, first = self.position, reader.position
        rows, mark = reader.take(count)
        try:
            batches = self._batched(rows, size)
        except Exception:
            batches = None
        if batches is None:
            batches = self._one_by_one(rows)
        self._pacer.finish(batches)
        return batches, lambda position: mark(first + min((position - start) * size, count))

    def _one_by_one(self, rows: Block) -> Block:
        """Finds the batch at fault, so that those before it are delivered."""
        batches: list[Block] = []
        for first in range(0, len(rows), self._size):
            try:
                batches.append(self._batched(rows.slice(first, first + self._size), self._size))
            except Exception as error:
                origin = f", which starts at {place}" if (place := rows.origin(first)) else ""
                error.add_note(f"while running {self._call}() on batch {self.position + len(batches)}{origin}")
                if not batches:
                    raise
                self._fail_next(error)
                break
        return join_results(batches)
