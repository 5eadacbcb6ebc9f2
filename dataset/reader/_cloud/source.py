"""One trainer's part of a pass, as a source. It decides when records count as consumed, and so when a task is done."""

from __future__ import annotations

import logging
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any, NamedTuple
from weakref import WeakSet

from feedline.formats.columns.blocks import ListBlock
from feedline.formats.errors import CheckpointError
from feedline.formats.records.format import Place
from feedline.iterators.plans.context import Context
from feedline.iterators.plans.kinds import Impure
from feedline.iterators.plans.nodes import node
from feedline.iterators.probing import probe_spec
from feedline.iterators.runtime.cancellation import Cancelled
from feedline.iterators.runtime.stream import Cursor, Output, PositionCursor, Stream
from feedline.iterators.runtime.transforms import not_the_end
from feedline.reader._cloud.etcd import EtcdError
from feedline.reader._cloud.queue import Claim, CloudJob, TaskQueue
from feedline.reader._cloud.tasks import CloudTask

logger = logging.getLogger("feedline")

Decorator = Callable[[Callable[[], Iterable[Any]]], Callable[[], Iterable[Any]]]
Samples = Generator[Any, None, None]

_FIRST_POLL_SECONDS = 0.01
_LONGEST_POLL_SECONDS = 0.5


@dataclass
class Delivery:
    """How far a trainer that reads with no stage in between has come."""

    # The end of the latest block, which the trainer's iterator empties as it delivers.
    undelivered: list[Any] = field(default_factory=list)
    # An iterator that is merely dropped cannot tell `break` from an exception in the middle of its last sample.
    used_last: bool = False
    # The iterator's own lock.
    lock: threading.RLock = field(default_factory=threading.RLock)


class SharingCursor(NamedTuple):
    """The rest of the place is in etcd."""

    position: int
    pass_number: int


@node
class SharedPass(Impure):
    job: CloudJob
    decode: Callable[[Any], Any] | None
    per_task: Decorator | None
    # How many samples later stages may hold, which the trainer has not seen yet.
    held_later: int
    # Given if this is the whole plan of a trainer's iterator, which asks for a block only after delivering the last.
    progress: Delivery | None = None

    name = "cloud_reader"

    def settings(self) -> dict[str, Any]:
        return {"job": self.job.root}

    def spec(self) -> Any:
        return probe_spec(self)

    def open(self, context: Context, cursor: Cursor) -> Stream:
        if context.serial:
            return _Peeking(context, self)
        if cursor is not None and self.progress is None:
            raise CheckpointError(
                "A pipeline on cloud_reader cannot be restored: it would discard records that nobody has seen. Its "
                "place is kept in etcd, so call the reader again."
            )
        return _Sharing(context, self, cursor)

    def samples(self, task: CloudTask, on_block: Callable[[int, Callable[[int], Place]], None]) -> Samples:
        if self.per_task is None:
            return self._decoded(task, on_block)
        return _generated(self.per_task(lambda: self._decoded(task, lambda count, place_after: None)))

    def _decoded(self, task: CloudTask, on_block: Callable[[int, Callable[[int], Place]], None]) -> Samples:
        with closing(self.job.files.read(task)) as runs:
            for block, place_after in runs:
                on_block(len(block), place_after)
                if self.decode is None:
                    yield from block.elements()
                    continue
                for row, record in enumerate(block.elements()):
                    try:
                        sample = self.decode(record)
                    except StopIteration as error:
                        raise not_the_end(error) from error
                    except Exception as error:
                        error.add_note(f"while decoding {block.origin(row)}")
                        raise
                    yield sample


def _generated(reader: Callable[[], Iterable[Any]]) -> Samples:
    yield from reader()


class _Peeking(Stream):
    """For finding the spec, which must take nothing from the pass."""

    def __init__(self, context: Context, plan: SharedPass) -> None:
        super().__init__(context.scope, 0)
        files = range(len(plan.job.files.paths))
        self._samples = self._own(sample for file in files for sample in plan.samples(CloudTask(file), lambda *_: None))

    def _produce(self, limit: int) -> Output | None:
        samples = list(islice(self._samples, limit))
        return (ListBlock(samples), PositionCursor) if samples else None


class _Held:
    """A claimed task. Its samples lie in the stream from `start` to `stop`, which is None until they have run out."""

    def __init__(self, plan: SharedPass, claim: Claim, start: int) -> None:
        self.claim, self.start = claim, start
        self.stop: int | None = None
        # For each block, the positions of its ends and the places within it.
        blocks: list[tuple[int, int, Callable[[int], Place]]] = []

        def on_block(count: int, place_after: Callable[[int], Place]) -> None:
            first = blocks[-1][1] if blocks else start
            blocks.append((first, first + count, place_after))

        self._blocks, self.samples = blocks, plan.samples(claim.task, on_block)

    def forget(self, consumed: int) -> None:
        while len(self._blocks) > 1 and self._blocks[0][1] < consumed:
            del self._blocks[0]

    def rest(self, consumed: int) -> CloudTask:
        for first, stop, place_after in self._blocks:
            if first < consumed <= stop:
                return self.claim.task._replace(start=place_after(consumed - first - 1))
        return self.claim.task


class _Sharing(Stream):
    def __init__(self, context: Context, plan: SharedPass, cursor: Cursor) -> None:
        start = SharingCursor(*cursor or (0, plan.job.next_pass))
        super().__init__(context.scope, start.position)
        self._plan, self._job, self._progress = plan, plan.job, plan.progress
        self.on_demand = plan.progress is None
        self._queue = TaskQueue(plan.job, plan.job.outage)
        self._number = start.pass_number
        self._joined, self._is_restored = False, cursor is not None
        # A trainer that comes back to a pass that it left, and finds it over, wants the next one.
        self._came_back = cursor is None and plan.job.left_early
        self._held: deque[_Held] = deque()
        self._consumed = 0
        # Raised by the next request, which is also what shows that the samples before it were used.
        self._error: Exception | None = None
        self._lock, self._thread = threading.RLock(), threading.current_thread()
        self._process, self._cancelled = os.getpid(), threading.Event()
        context.scope.listen(self._cancelled.set)
        with _open_lock:
            _open_passes.add(self)

    def close(self) -> None:
        # No request can be made so late. The lease lapses, as if the trainer had died.
        if sys.is_finalizing():
            return
        with self._lock:
            if self._joined and self._number == self._job.next_pass:
                self._job.left_early = True
            self._joined = False
            try:
                # If that fails, the lease lapses and the tasks are read again.
                with suppress(EtcdError):
                    self._leave(used_last=self._progress is not None and self._progress.used_last)
            finally:
                self._drop_tasks()
                self._queue.close()

    def _produce(self, limit: int) -> Output | None:
        with self._lock:
            self._thread = threading.current_thread()
            # Asking for more is the sign that the earlier samples have been used.
            self._consumed = max(self._consumed, self.position - self._plan.held_later)
            try:
                while not (samples := self._take(limit)):
                    if not self._next_task():
                        return None
            except EtcdError:
                # So that closing does not wait for etcd a second time.
                self._drop_tasks()
                raise
            if self._progress is not None:
                self._progress.undelivered = samples
            return ListBlock(samples), partial(SharingCursor, pass_number=self._number)

    def _take(self, limit: int) -> list[Any]:
        self._finish(self._consumed)
        if self._error is not None:
            raise self._error
        samples: list[Any] = []
        if self._held and (current := self._held[-1]).stop is None:
            try:
                samples.extend(() if current.claim.lost else islice(current.samples, limit))
            except Exception as error:
                if not samples:
                    raise
                self._error = error
            if not samples:
                current.samples.close()
                current.stop = self.position
                self._finish(self._consumed)
        return samples

    def _finish(self, consumed: int) -> None:
        while self._held and (stop := self._held[0].stop) is not None and stop <= consumed:
            self._queue.finish(self._held[0].claim)
            self._held.popleft()
        if self._held:
            self._held[0].forget(consumed)

    def _next_task(self) -> bool:
        pause = _FIRST_POLL_SECONDS
        while not self._cancelled.is_set():
            if not self._joined:
                self._join()
            found = self._queue.claim(self._number)
            if isinstance(found, Claim):
                self._held.append(_Held(self._plan, found, self.position))
                return True
            if self._held:
                # Later stages let go of their samples only at the end, and that waits for these very tasks.
                self._consumed = self.position
                self._finish(self.position)
            elif found:
                self._relieve_this_thread()
                self._cancelled.wait(pause)
                pause = min(2 * pause, _LONGEST_POLL_SECONDS)
            elif self._came_back and not self.position:
                self._number, self._joined, self._came_back = self._number + 1, False, False
            else:
                self._end()
                return False
        raise Cancelled

    def _join(self) -> None:
        self._number, self._joined = self._queue.begin(self._number), True
        if not self._is_restored or self._number >= self._job.next_pass:
            self._job.next_pass, self._job.left_early = self._number, False

    def _end(self) -> None:
        if self._number >= self._job.next_pass:
            self._job.next_pass, self._job.left_early = self._number + 1, False
        if not self.position:
            logger.warning(
                "Pass %d over %s had no records left for this trainer. A new run needs a job= of its own.",
                self._number,
                self._job.files.paths[0],
            )

    def _relieve_this_thread(self) -> None:
        """A thread would wait for ever for a task that it holds through another iterator."""
        with _open_lock:
            others = [other for other in _open_passes if other is not self and other._job.root == self._job.root]
        for other in others:
            progress = other._progress or Delivery()
            with _if_free(progress.lock) as is_idle, _if_free(other._lock) as is_paused:
                if is_idle and is_paused and (other._process, other._thread) == (self._process, self._thread):
                    other._leave(used_last=True)
                    progress.undelivered.clear()

    def _leave(self, *, used_last: bool) -> None:
        consumed = self._consumed
        if self._progress is not None:
            consumed = max(consumed, self.position - len(self._progress.undelivered) - (not used_last))
        self._finish(consumed)
        while self._held:
            held = self._held.popleft()
            held.samples.close()
            self._queue.hand_back(held.claim, held.rest(consumed))

    def _drop_tasks(self) -> None:
        while self._held:
            self._held.pop().samples.close()


@contextmanager
def _if_free(lock: threading.RLock) -> Generator[bool, None, None]:
    acquired = lock.acquire(blocking=False)
    try:
        yield acquired
    finally:
        if acquired:
            lock.release()


_open_passes: WeakSet[_Sharing] = WeakSet()
_open_lock = threading.Lock()
