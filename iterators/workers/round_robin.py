"""Numbered worker processes that take elements in turn, for functions that keep state in their process.

Element n always goes to worker n mod the crew's size, and each worker gets its elements in order. A crew may outlive
a stream, with its function still loaded.
"""

from __future__ import annotations

import time
from collections import deque
from dataclasses import dataclass
from functools import cache, partial
from math import inf
from typing import NamedTuple
from weakref import finalize

import numpy as np

from feedline.formats.columns.blocks import Block, ListBlock
from feedline.formats.errors import WorkerError
from feedline.iterators.runtime.cancellation import Cancelled, Scope
from feedline.iterators.runtime.pacing import Pacer
from feedline.iterators.runtime.stream import Chunk, Stream
from feedline.iterators.runtime.transforms import Job, Result
from feedline.iterators.workers.channel import Broadcast, PackedJob
from feedline.iterators.workers.fork_safety import ForkPolicy
from feedline.iterators.workers.forking import Forker
from feedline.iterators.workers.processes import ProcessBackend, fresh_worker
from feedline.iterators.workers.threads import Task, ThreadPool

_TASK_SECONDS = 0.025
_ROUNDS_AHEAD = 3
_ADVICE = "That includes the dataset. Open its files, locks and connections on first use, or use num_workers=0."
# A busy worker gets this long to finish when its crew stops. It is then kept warm, and otherwise killed.
_GRACE_SECONDS = 0.2
# One that is still importing gets longer if another is up, since the next epoch would have to wait for it anyway.
_STRAGGLER_SECONDS = 2.0
# A forked one gets longer too: killed, it would never release a lock that it shares with the program.
_FORKED_GRACE_SECONDS = 1.0
_ERRAND_SECONDS = 0.05


class WorkerTimeout(WorkerError, RuntimeError):
    """A worker took longer than the user allowed. It is a `RuntimeError` too, as in PyTorch."""


@dataclass(eq=False)
class Crew:
    """Starts at `start`, and may start again after `stop`. A `persistent` one is not stopped when a stream ends."""

    job: Job
    size: int
    stage: str
    persistent: bool = False
    retries: bool = True
    timeout: float | None = None
    # How many elements each worker may be ahead. With None, tasks are sized by measured time.
    ahead: int | None = None
    # With None, the workers are fresh interpreters.
    forking: ForkPolicy | None = None

    def __post_init__(self) -> None:
        self.pacer = Pacer(_TASK_SECONDS)
        self._scope: Scope | None = None
        self._members: list[_Member] = []
        self._forker: Forker | None = None

    def start(self) -> list[_Member]:
        if self._scope is None or self._scope.cancelled:
            self._scope = scope = Scope()
            self._members, self._forker = [], None
            try:
                packed = cache(partial(_packed, scope, self.job, self.stage))
                if self.forking is not None and self.forking.allows():
                    self._forker = Forker(scope, self.job, self.forking, packed)
                    self._forker.fork_ahead(self.size)
                else:
                    packed()
                launch = self._forker or fresh_worker
                for number in range(self.size):
                    backend = ProcessBackend(scope, packed, self.stage, number, retries=self.retries, launch=launch)
                    self._members.append(_Member(scope, backend))
            except BaseException:
                scope.cancel()
                raise
            finally:
                if self._forker is not None:
                    scope.listen(self._forker.reap)
            finalize(self, scope.cancel)
        return self._members

    def run_errands(self) -> None:
        if (forker := self._forker) is not None:
            forker.run_errands()

    def stop(self) -> None:
        scope, members, self._scope, self._members = self._scope, self._members, None, []
        if scope is not None:
            try:
                if not scope.cancelled and self._forker is not None:
                    _wait_for([member.latest for member in members], _FORKED_GRACE_SECONDS)
                elif not scope.cancelled and any(member.started.finished.is_set() for member in members):
                    _wait_for([member.started for member in members], _STRAGGLER_SECONDS)
                    _wait_for([member.latest for member in members], _GRACE_SECONDS)
            finally:
                scope.cancel()
            for member in members:
                member.thread.join()


class _Member:
    """One worker, and the thread that talks to it."""

    def __init__(self, scope: Scope, backend: ProcessBackend) -> None:
        self.backend = backend
        self.thread: ThreadPool[Result | None] = ThreadPool(scope)
        self.thread.resize(1)
        self.started = self.latest = self.thread.submit(backend.start)


class _Round(NamedTuple):
    """A chunk that has been dealt out. Its row r is result r // n of task r % n, where there are n tasks."""

    chunk: Chunk
    tasks: list[Task[Result | None]]


class Dealer:
    """Dispatches a stage's input to a crew. Labels are positions."""

    multiple = 1

    def __init__(self, scope: Scope, crew: Crew) -> None:
        self._scope, self._crew = Scope(scope), crew
        self._members: list[_Member] = []
        self._rounds: deque[_Round] = deque()
        self._delivered = 0
        self._awaited: Task[Result | None] | None = None
        self._scope.listen(self._wake)

    def next(self, upstream: Stream, limit: int) -> tuple[Chunk, Result] | None:
        """The results that are ready, at least one, up to the first failure."""
        self._deal(upstream)
        if not self._rounds:
            return None
        (block, start, stop, mark), tasks = self._rounds[0]
        first = row = self._delivered
        items: list[object] = []
        failures: list[tuple[int, Exception]] = []
        try:
            self._wait(self._members[(start + row) % self._crew.size], tasks[row % len(tasks)])
        except WorkerTimeout as error:
            return Chunk(block.slice(row, row + 1), start + row, start + row + 1, mark), Result(
                ListBlock([]), [(0, error)]
            )
        results = [self._outcome(task) for task in tasks]
        while row < len(block) and not failures and (result := results[row % len(tasks)]) is not None:
            elements, error_after = result
            if row // len(tasks) < len(elements):
                items.append(elements[row // len(tasks)])
            else:
                failures.append((row - first, error_after))
            row += 1
        self._delivered = row % len(block)
        if start + row == stop:
            self._rounds.popleft()
            self._observe(tasks[0])
        return Chunk(block.slice(first, row), start + first, start + row, mark), Result(ListBlock(items), failures)

    def close(self) -> None:
        self._scope.cancel()
        self._rounds.clear()
        if self._members and not self._crew.persistent:
            self._crew.stop()

    def _deal(self, upstream: Stream) -> None:
        crew = self._crew
        rows = 1 if crew.ahead or crew.timeout else crew.pacer.rows
        allowed = (crew.ahead or _ROUNDS_AHEAD * rows) * crew.size
        while (room := allowed - self._pending(upstream)) >= (1 if crew.ahead else rows * crew.size):
            try:
                chunk = upstream.read(min(room, rows * crew.size))
            except Exception:
                # The stream raises it again when the results before it have been delivered.
                if self._rounds:
                    return
                raise
            if chunk is None:
                return
            self._members = self._members or crew.start()
            turns = range(chunk.start, min(chunk.stop, chunk.start + crew.size))
            self._rounds.append(_Round(chunk, [self._submit(chunk, position) for position in turns]))

    def _pending(self, upstream: Stream) -> int:
        return upstream.position - self._rounds[0].chunk.start - self._delivered if self._rounds else 0

    def _submit(self, chunk: Chunk, first: int) -> Task[Result | None]:
        member, positions = self._members[first % self._crew.size], range(first, chunk.stop, self._crew.size)
        share = chunk.block.take(np.asarray(positions) - chunk.start)
        member.latest = member.thread.submit(partial(_run, self._scope, member.backend, share, positions))
        return member.latest

    def _wait(self, member: _Member, task: Task[Result | None]) -> None:
        timeout, waited = self._crew.timeout or inf, 0.0
        self._awaited = task
        while not self._scope.cancelled and not task.finished.wait(step := min(_ERRAND_SECONDS, timeout - waited)):
            self._crew.run_errands()
            # The time that a process takes to start and import is not held against it.
            waited = 0.0 if member.backend.loading or not member.started.finished.is_set() else waited + step
            if waited >= timeout:
                self._scope.cancel()
                self._crew.stop()
                raise WorkerTimeout(f"{self._crew.stage} timed out after {timeout} seconds of waiting for a worker")
        self._awaited = None
        if self._scope.cancelled:
            raise Cancelled

    def _outcome(self, task: Task[Result | None]) -> tuple[list[object], Exception] | None:
        """A finished task's results, and the error that follows them if they are too few."""
        if not task.finished.is_set():
            return None
        if task.error is not None:
            raise task.error
        assert task.value is not None
        block, failures, _ = task.value
        assert isinstance(block, ListBlock)
        return block.items, failures[0][1] if failures else WorkerError("A worker gave too few results")

    def _observe(self, task: Task[Result | None]) -> None:
        if task.value is not None:
            self._crew.pacer.observe(len(task.value.block), task.seconds, task.value.block.nbytes())

    def _wake(self) -> None:
        if (task := self._awaited) is not None:
            task.finished.set()


def _packed(scope: Scope, job: Job, stage: str) -> Broadcast:
    packed = Broadcast(PackedJob(job, stage, _ADVICE))
    scope.listen(packed.close)
    return packed


def _wait_for(tasks: list[Task[Result | None]], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for task in tasks:
        task.finished.wait(max(0.0, deadline - time.monotonic()))


def _run(scope: Scope, backend: ProcessBackend, share: Block, positions: range) -> Result | None:
    if scope.cancelled:
        return None
    block, failures, _ = backend.run(share, positions)
    return Result(ListBlock(block.elements()), failures)
