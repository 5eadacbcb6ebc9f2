"""The contract between running stages.

A stream gives chunks: a block, and a *mark*. A mark is a function from a position in that chunk to the stream's
*cursor* there. Marks cost nothing until a checkpoint calls one, keep no records alive, and travel with their block
through buffers and threads, so a checkpoint never has to stop a stage or ask it anything.

A cursor depends on the position alone, never on where blocks begin and end. Opening a node at a cursor gives the
elements that follow it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import TracebackType
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from feedline.formats.columns.blocks import Block
from feedline.formats.errors import CheckpointError
from feedline.iterators.runtime.cancellation import Cancelled, Scope
from feedline.iterators.runtime.pacing import Pacer
from feedline.iterators.runtime.stats import Meter

# Nested sequences of JSON scalars: named tuples when a mark makes them, and lists once saved. None is the beginning.
Cursor = Any
Mark = Callable[[int], Cursor]
Output = tuple[Block, Mark]


# A length that no stream reaches.
ENDLESS = 1 << 62


class Chunk(NamedTuple):
    """Elements `start` to `stop` of a stream. `mark(n)` is the cursor after n elements, for start < n <= stop."""

    block: Block
    start: int
    stop: int
    mark: Mark


class Labels(NamedTuple):
    """Element n's label is `offset + n * stride`: its position before any `skip` or `shard` just upstream.

    Random draws and error messages go by label, so they are the same however the data is dealt out.
    """

    offset: int = 0
    stride: int = 1
    shards: int = 0
    # Turns that number into the label. Lanes label by turn, and pass over the turns of those that have ended.
    lookup: Callable[[Any], Any] | None = None

    def of(self, positions: Any) -> Any:
        numbers = self.offset + positions * self.stride
        return numbers if self.lookup is None else self.lookup(numbers)

    def between(self, start: int, stop: int) -> Sequence[int]:
        if self.lookup is None:
            return range(self.of(start), self.of(stop), self.stride)
        labels: list[int] = self.of(np.arange(start, stop)).tolist()
        return labels

    def skipping(self, count: int) -> Labels:
        return self._replace(offset=self.offset + count * self.stride)

    def sharded(self, num_shards: int, first: int) -> Labels:
        return self.skipping(first)._replace(stride=self.stride * num_shards, shards=self.shards + 1)


class Closeable(Protocol):
    def close(self) -> None: ...


class Input(Closeable, Protocol):
    @property
    def on_demand(self) -> bool: ...


_Resource = TypeVar("_Resource", bound=Closeable)
_Input = TypeVar("_Input", bound=Input)


class Stream:
    """A running stage. A subclass restores itself in `__init__`, and defines `_produce`."""

    labels = Labels()
    meter: Meter | None = None
    # Whether it pulls from users' code that may wait or have side effects. It is then asked only for what is needed.
    on_demand = False
    _surplus: Chunk | None = None
    _failure: tuple[Exception, TracebackType | None] | None = None
    _ended = False

    def __init__(self, scope: Scope, position: int) -> None:
        self.position = position
        self._scope = scope
        self._resources: list[Closeable] = []
        self._inputs: list[Input] = []

    def _produce(self, limit: int) -> Output | None:
        """The next elements, at least one, or None at the end.

        `limit` is how many are wanted. Fewer will do, and more are kept for later, but a stage that has no workers
        asks an `on_demand` input for no more than `limit` outputs need. If it fails part of the way, it returns what it
        has and calls `_fail_next`, or lets its input raise again.
        """
        raise NotImplementedError

    def read(self, limit: int) -> Chunk | None:
        """From 1 to `limit` elements, or None at the end. The end and errors both repeat."""
        chunk = self._surplus or self._next_chunk(limit)
        if chunk is None:
            return None
        start = self.position
        stop = self.position = min(start + limit, chunk.stop)
        self._surplus = chunk if stop < chunk.stop else None
        if start == chunk.start and stop == chunk.stop:
            return chunk
        return Chunk(chunk.block.slice(start - chunk.start, stop - chunk.start), start, stop, chunk.mark)

    @property
    def surplus(self) -> int:
        """How many elements are made already, and wait to be read."""
        return 0 if self._surplus is None else self._surplus.stop - self.position

    def at_hand(self) -> int:
        """How many elements an `on_demand` stream can give without pulling from users' code. It may be too low."""
        return self.surplus

    def ready(self, seconds: float) -> bool:
        """False if, after up to `seconds`, a read would still wait for a thread that reads ahead."""
        return True

    def discard(self, count: int) -> Mark | None:
        """Passes over up to `count` elements. Returns a mark for the new position, or None if it did not move."""
        target, mark, pacer = self.position + count, None, Pacer()
        while self.position < target and (chunk := self.read(pacer.start(target - self.position))):
            pacer.finish(chunk.block)
            mark = chunk.mark
        return mark

    def replay(self, count: int) -> None:
        """Passes over `count` elements that were there when the checkpoint was saved."""
        target = self.position + count
        self.discard(count)
        if self.position < target:
            raise ended_early(self.position, target)

    def close(self) -> None:
        while self._resources:
            self._resources.pop().close()

    def _own(self, resource: _Resource) -> _Resource:
        """Has `resource` closed with this stream."""
        self._resources.append(resource)
        return resource

    def _own_input(self, upstream: _Input) -> _Input:
        """Has `upstream` closed with this stream, which is `on_demand` while any of its inputs is."""
        self._inputs.append(upstream)
        self.on_demand = self.on_demand or upstream.on_demand
        return self._own(upstream)

    def _fail_next(self, error: Exception) -> None:
        self._failure = (error, error.__traceback__)

    def _next_chunk(self, limit: int) -> Chunk | None:
        if self._scope.cancelled:
            raise Cancelled
        if self._failure is not None:
            raise self._failure[0].with_traceback(self._failure[1])
        if self._ended:
            return None
        began = None if self.meter is None else self.meter.begin()
        try:
            output = self._produce(limit)
        except Exception as error:
            self._fail_next(error)
            raise
        count = 0 if output is None else len(output[0])
        if self.meter is not None:
            self.meter.record(began, count)
        if output is None:
            self._ended = True
            self.close()
            return None
        if self._inputs:
            self.on_demand = True in [upstream.on_demand for upstream in self._inputs]
        block, mark = output
        return Chunk(block, self.position, self.position + count, mark)


class Relay(Stream):
    """A stream with the positions, labels and cursors of its input."""

    def __init__(self, scope: Scope, upstream: Stream) -> None:
        super().__init__(scope, upstream.position)
        self._upstream = self._own_input(upstream)
        self.labels = upstream.labels

    def at_hand(self) -> int:
        return self.surplus + self._upstream.at_hand()

    def _produce(self, limit: int) -> Output | None:
        chunk = self._upstream.read(limit)
        return chunk and (chunk.block, chunk.mark)


class InBulk(Relay):
    """Reads whole blocks, however few elements it is asked for, so that a generator beside it does not slow it."""

    def __init__(self, scope: Scope, upstream: Stream) -> None:
        super().__init__(scope, upstream)
        self._pacer = Pacer()

    def _produce(self, limit: int) -> Output | None:
        output = super()._produce(limit if self.on_demand else max(limit, self._pacer.start()))
        if output is not None:
            self._pacer.finish(output[0])
        return output


class PositionCursor(NamedTuple):
    """The cursor of a source that can start anywhere."""

    position: int = 0


def ended_early(found: int, expected: int) -> CheckpointError:
    return CheckpointError(
        f"While restoring, an input ended after {found} elements, but it had at least {expected} when the checkpoint "
        "was saved. The data has changed, or a function or generator does not give the same results on each run."
    )
