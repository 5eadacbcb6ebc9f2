"""A thread that reads a stream ahead of its consumer. Marks travel with the chunks, so checkpoints ignore it."""

from __future__ import annotations

import threading
from collections import deque
from contextlib import AbstractContextManager, nullcontext

from feedline.formats.columns.blocks import BLOCK_BYTES, concatenate
from feedline.iterators.plans.context import Context
from feedline.iterators.plans.nodes import AUTOTUNE
from feedline.iterators.runtime.buffering import joined_mark
from feedline.iterators.runtime.cancellation import Cancelled, Scope, join_briefly, start_thread
from feedline.iterators.runtime.pacing import Pacer
from feedline.iterators.runtime.stream import Chunk, Output, Stream

_FIRST_DEPTH = 4
_MAX_DEPTH = 64
_MOST_AWAITED = 4 * BLOCK_BYTES


class ReadAhead(Stream):
    """Buffers up to `buffer_size` elements of `upstream`, which was opened in `scope`. Closing cancels that.

    With `AUTOTUNE`, the buffer doubles whenever it ran dry after it had been full, within the byte budget. What a
    reader is waiting for is not ahead of it, and is read however small the buffer is.
    `turn` is held while reading, so that several of these can share a number of threads.
    """

    def __init__(
        self,
        context: Context,
        scope: Scope,
        upstream: Stream,
        buffer_size: int,
        turn: AbstractContextManager[object] | None = None,
        byte_budget: int | None = None,
    ) -> None:
        super().__init__(context.scope, upstream.position)
        self._own_scope = scope
        self.labels = upstream.labels
        self._upstream, self._buffer_size = self._own_input(upstream), buffer_size
        self._stage_meter = context.meter
        self._turn, self._byte_budget = turn or nullcontext(), byte_budget or context.byte_budget
        self._changed = threading.Condition()
        self._chunks: deque[tuple[Chunk, int]] = deque()
        self._rows = self._bytes = 0
        self._depth, self._was_full = _FIRST_DEPTH, False
        # How many elements the reader last asked for, and how many of those it waits for that are not yet read.
        self._limit, self._awaited = 1, 0
        self._finished = False
        self._error: BaseException | None = None
        self._thread: threading.Thread | None = None
        self._own_scope.listen(self._wake)

    def start(self) -> None:
        if self._thread is None:
            self._thread = start_thread(self._own_scope, "prefetch", self._fill)

    def close(self) -> None:
        self._own_scope.cancel()
        if self._thread is None:
            self._upstream.close()
        else:
            join_briefly([self._thread])
        self._chunks.clear()

    def ready(self, seconds: float) -> bool:
        self.start()
        with self._changed:
            if not self._ready():
                self._wait_for_chunk(seconds)
            return self._ready()

    def _ready(self) -> bool:
        return bool(self._chunks or self._surplus or self._finished or self._own_scope.cancelled)

    def _wait_for_chunk(self, seconds: float | None) -> None:
        if self._was_full:
            self._depth, self._was_full = min(2 * self._depth, _MAX_DEPTH), False
        self._awaited = self._limit
        began = self._stage_meter.begin()
        self._changed.wait(seconds)
        self._stage_meter.record_wait(began)

    def _produce(self, limit: int) -> Output | None:
        self.start()
        with self._changed:
            self._limit = limit
            while not self._ready():
                self._wait_for_chunk(None)
            if self._own_scope.cancelled:
                raise Cancelled
            if not self._chunks:
                if self._error is not None:
                    raise self._error
                return None
            # A generator's elements come one a chunk, and are handed over together.
            chunks = [self._pop()]
            while self._chunks and self._chunks[0][0].stop <= self.position + limit and self.on_demand:
                chunks.append(self._pop())
            self._changed.notify()
        if len(chunks) == 1:
            return chunks[0].block, chunks[0].mark
        stops, marks = [chunk.stop for chunk in chunks], [chunk.mark for chunk in chunks]
        return concatenate([chunk.block for chunk in chunks]), joined_mark(stops, marks)

    def _pop(self) -> Chunk:
        chunk, nbytes = self._chunks.popleft()
        self._rows -= chunk.stop - chunk.start
        self._bytes -= nbytes
        return chunk

    def _fill(self) -> None:
        pacer = Pacer(0.01, min(4 * BLOCK_BYTES, self._byte_budget))
        try:
            while room := self._wait_for_room():
                with self._turn:
                    began = self._stage_meter.begin()
                    most = min(room, self._upstream.at_hand() or 1) if self._upstream.on_demand else room
                    chunk = self._upstream.read(pacer.start(most))
                if chunk is None:
                    break
                # Reading from a memory map is the work that this thread is for.
                chunk = chunk._replace(block=chunk.block.resolve())
                self._stage_meter.record_ahead(began)
                nbytes = chunk.block.nbytes()
                pacer.finish(chunk.block, nbytes)
                with self._changed:
                    self._chunks.append((chunk, nbytes))
                    self._rows += chunk.stop - chunk.start
                    self._bytes += nbytes
                    is_full = self._bytes >= min(_MOST_AWAITED, self._byte_budget)
                    self._awaited = 0 if is_full else max(0, self._awaited - len(chunk.block))
                    self._changed.notify()
                del chunk
        except BaseException as error:
            self._error = error
        finally:
            try:
                self._upstream.close()
            finally:
                self._finished = True
                self._wake()

    def _wait_for_room(self) -> int:
        """How many elements to read next; 0 when cancelled."""
        with self._changed:
            while not (room := max(self._room(), self._awaited)) and not self._own_scope.cancelled:
                self._was_full = True
                self._changed.wait()
        return 0 if self._own_scope.cancelled else room

    def _room(self) -> int:
        if self._buffer_size != AUTOTUNE:
            return min(self._buffer_size - self._rows, max(1, self._buffer_size // 2))
        full = len(self._chunks) >= self._depth or self._bytes >= self._byte_budget
        return 0 if full else 1 << 30

    def _wake(self) -> None:
        with self._changed:
            self._changed.notify_all()
