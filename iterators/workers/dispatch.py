"""Hands a stage's blocks to its workers, and gives the results back in order."""

from __future__ import annotations

import math
import threading
from collections import deque
from collections.abc import Sequence
from functools import partial
from time import perf_counter, thread_time
from typing import Protocol

from feedline.formats.columns.blocks import BLOCK_BYTES, Block, join_results
from feedline.formats.columns.failures import PartialBlock, good_rows
from feedline.iterators.plans.context import Context
from feedline.iterators.plans.nodes import AUTOTUNE, Node
from feedline.iterators.plans.parallelism import SERIAL, Parallelism, usable_cores
from feedline.iterators.plans.prose import describe
from feedline.iterators.runtime.buffering import Buffered
from feedline.iterators.runtime.cancellation import Scope
from feedline.iterators.runtime.pacing import MAX_ROWS, Pacer
from feedline.iterators.runtime.stream import Chunk, Stream
from feedline.iterators.runtime.transforms import Job, Result, Transform
from feedline.iterators.workers.autotune import ThreadTuner
from feedline.iterators.workers.threads import Task, ThreadPool

# Long enough to hide the hand-over, and short enough to share out the end of an epoch.
_TASK_SECONDS = {"thread": 0.02, "process": 0.025, "ray": 0.1}
# After this long, a finished result goes out before a slow input is read again.
_READ_AHEAD_SECONDS = 0.002


class Backend(Protocol):
    """Runs a job somewhere. Several threads call it at once, and each waits for its own result."""

    def run(self, block: Block, labels: Sequence[int]) -> Result: ...


class Dispatching(Protocol):
    def next(self, upstream: Stream, limit: int) -> tuple[Chunk, Result] | None:
        """The next chunk of `upstream` with its results, or None at the end."""

    def close(self) -> None: ...


class _Workers:
    """The threads of one stage, and how many it should have. The lanes of a rank share them."""

    def __init__(self, context: Context, parallelism: Parallelism) -> None:
        self.scope = Scope(context.scope if context.commons is None else context.commons.scope)
        self.pool: ThreadPool[Result] = ThreadPool(self.scope)
        self.width = parallelism.calls
        self._tuner = ThreadTuner(usable_cores()) if parallelism == Parallelism(AUTOTUNE, "thread") else None
        self._lock = threading.Lock()

    def resized(self) -> int:
        with self._lock:
            width = self.width if self._tuner is None else self._tuner.threads
            if width != self.pool.size:
                self.pool.resize(width)
            return width

    def observe(self, rows: int, seconds: float, cpu_seconds: float, *, threaded: bool) -> None:
        if self._tuner is not None:
            with self._lock:
                self._tuner.observe(rows, seconds, cpu_seconds, threaded=threaded)

    def join(self) -> None:
        self.scope.cancel()
        self.pool.join()


class Dispatcher:
    """The transform gets blocks of a `multiple` of rows, where the input has them."""

    def __init__(
        self, context: Context, stage: Node, transform: Transform, parallelism: Parallelism = SERIAL, multiple: int = 1
    ) -> None:
        self.multiple = 1 if context.serial else multiple
        droppable = tuple(kind for tolerance in context.tolerances for kind in tolerance.exceptions)
        self._job = job = Job(transform, droppable)
        self._meter = context.meter
        self._pool: ThreadPool[Result] | None = None
        # What is left of a chunk whose results went over the budget, and the bytes of one result as last seen.
        self._rest: Chunk | None = None
        self._result_bytes = math.inf
        if not parallelism or context.serial:
            # Looser than the stages that ask, so that they mostly get what they ask for in one block.
            self._pacer = Pacer(0.02, 8 * BLOCK_BYTES)
            return
        self._workers = workers = context.shared((stage.name, parallelism), lambda: _Workers(context, parallelism))
        self._pool, self._owns_workers = workers.pool, context.commons is None
        self._lanes, self._byte_budget = context.lanes_here, context.byte_budget
        seconds = _TASK_SECONDS[parallelism.executor if isinstance(parallelism.executor, str) else "process"]
        # Every lane has a task or two under way, so theirs are smaller.
        self._pacer = Pacer(seconds / min(self._lanes, 4), min(4 * BLOCK_BYTES, self._byte_budget // 4))
        self._in_flight: deque[tuple[Chunk, Task[Result]]] = deque()
        self._task_bytes = 1
        self._automatic = parallelism.calls == AUTOTUNE
        self._backend: Backend = job
        if parallelism.executor != "thread":
            from feedline.iterators.workers.backends import open_backend

            self._backend, workers.width = open_backend(
                workers.scope, job, parallelism, describe(stage), context.commons
            )

    def next(self, upstream: Stream, limit: int) -> tuple[Chunk, Result] | None:
        if (chunk := self._rest) is not None:
            count = min(len(chunk.block), self._pacer.rows * max(1, self._pool.size if self._pool else 1))
            result = self.run(chunk.block.slice(0, count), upstream.labels.between(chunk.start, chunk.start + count))
        elif work := self._next_whole(upstream, limit):
            (chunk, result), count = work, work[0].stop - work[0].start
        else:
            return None
        if result.failures and (row := result.stopped_at) is not None:
            count, result = row, Result(result.block, result.failures[:-1])
        self._rest = None
        if (middle := chunk.start + count) < chunk.stop:
            self._rest = chunk._replace(block=chunk.block.slice(count, len(chunk.block)), start=middle)
            chunk = chunk._replace(block=chunk.block.slice(0, count), stop=middle)
        return chunk, result

    def _next_whole(self, upstream: Stream, limit: int) -> tuple[Chunk, Result] | None:
        if self._pool is not None and (width := self._workers.resized()):
            self._read_ahead(self._pool, upstream, width, limit)
        if self._pool is not None and self._in_flight:
            chunk, task = self._in_flight.popleft()
            return chunk, self._collect(self._pool, chunk.block, task)
        # Workers that find nothing in flight have met the end or an error, and reading again repeats it.
        direct = self._read(upstream, min(limit, self._pacer.rows))
        return direct and (direct, self._run_here(direct.block, upstream.labels.between(direct.start, direct.stop)))

    def run(self, block: Block, labels: Sequence[int]) -> Result:
        """The results for one block, up to its first failure. It stops early only if they have suddenly grown."""
        expected = self._result_bytes
        result = self._shared_out(block, labels)
        while (row := result.stopped_at) is not None and self._result_bytes < 2 * expected:
            later = self._shared_out(block.slice(row, len(block)), labels[row:])
            result = _joined([(0, Result(result.block, result.failures[:-1])), (row, later)])
        return result

    def _shared_out(self, block: Block, labels: Sequence[int]) -> Result:
        pool, count = self._pool, len(block)
        if pool is None or not (width := self._workers.resized()):
            return self._run_here(block, labels)
        size = self._rounded(min(self._pacer.rows, -(-count // width)))
        parts = [(start, block.slice(start, start + size)) for start in range(0, count, size)]
        tasks = [pool.submit(partial(_run, self._backend, part, labels[at : at + size])) for at, part in parts]
        return _joined([(at, self._collect(pool, part, task)) for (at, part), task in zip(parts, tasks, strict=True)])

    def is_short_of_work(self, count: int) -> bool:
        """Whether blocks of `count` rows leave workers idle."""
        return self._pool is not None and count < 2 * self._pool.size * self._rounded(self._pacer.rows)

    def close(self) -> None:
        if self._pool is not None:
            self._in_flight.clear()
            if self._owns_workers:
                self._workers.join()

    def _rounded(self, rows: int) -> int:
        return max(rows - rows % self.multiple, self.multiple)

    def _read(self, upstream: Stream, rows: int) -> Chunk | None:
        if self.multiple == 1:
            return upstream.read(rows)
        reader, start = Buffered(upstream, None), upstream.position
        if not (count := reader.fill(self._rounded(rows), least=self.multiple)):
            return None
        block, mark = reader.take(count)
        return Chunk(block, start, start + count, mark)

    def _read_ahead(self, pool: ThreadPool[Result], upstream: Stream, width: int, limit: int) -> None:
        # What every lane has under way at the end of a run is wasted, so theirs is a small part of what they have done.
        most = MAX_ROWS if self._lanes == 1 else max(limit // 2, upstream.position // 64, 1)
        least = 1 if self._automatic else -(-width // self._lanes)
        affordable = max(self._byte_budget // self._task_bytes, least)
        deadline = perf_counter() + _READ_AHEAD_SECONDS
        while len(self._in_flight) < min(-(-2 * width // self._lanes) + 1, affordable):
            while self._in_flight and not upstream.ready(_READ_AHEAD_SECONDS):
                if self._in_flight[0][1].finished.is_set():
                    return
            try:
                chunk = self._read(upstream, min(self._pacer.rows, most))
            except Exception:
                return
            if chunk is None:
                return
            labels = upstream.labels.between(chunk.start, chunk.stop)
            self._in_flight.append((chunk, pool.submit(partial(_run, self._backend, chunk.block, labels))))
            if perf_counter() > deadline and self._in_flight[0][1].finished.is_set():
                return

    def _collect(self, pool: ThreadPool[Result], block: Block, task: Task[Result]) -> Result:
        began = self._meter.begin()
        result = pool.wait(task)
        self._meter.record_wait(began)
        self._meter.record_task(task.started_at, task.seconds, task.cpu_seconds)
        self._observe(block, result, task.seconds, task.cpu_seconds, threaded=True)
        return result

    def _run_here(self, block: Block, labels: Sequence[int]) -> Result:
        if self._pool is None:
            self._pacer.start()
            result = _run(self._job, block, labels)
            self._pacer.finish(self._done(block, result), result.block.nbytes())
            return result
        began, cpu_began = perf_counter(), thread_time()
        result = _run(self._job, block, labels)
        self._observe(block, result, perf_counter() - began, thread_time() - cpu_began, threaded=False)
        return result

    def _done(self, block: Block, result: Result) -> Block:
        """The rows that were run."""
        self._result_bytes = result.block.nbytes() / (len(result.block) or 1)
        return block.slice(0, row) if result.failures and (row := result.stopped_at) is not None else block

    def _observe(self, block: Block, result: Result, seconds: float, cpu_seconds: float, *, threaded: bool) -> None:
        block = self._done(block, result)
        self._task_bytes = max(1, block.nbytes() + result.block.nbytes())
        self._pacer.observe(len(block), seconds, self._task_bytes)
        self._workers.observe(len(block), seconds, cpu_seconds, threaded=threaded)


def _joined(parts: list[tuple[int, Result]]) -> Result:
    """The results of parts that begin at these rows, up to the first that stopped early."""
    parts = parts[: next((n + 1 for n, (_, result) in enumerate(parts) if result.stopped_at is not None), None)]
    failures = [(start + row, error) for start, result in parts for row, error in result.failures]
    return Result(join_results(result.block for _, result in parts), failures)


def _run(backend: Backend, block: Block, labels: Sequence[int]) -> Result:
    """Leaves out the rows that failed upstream."""
    if not isinstance(block, PartialBlock):
        return backend.run(block, labels)
    if not (rows := good_rows(block.failures).tolist()):
        return Result(block.good, [])
    results, failures = backend.run(block.good, [labels[row] for row in rows])
    return Result(results, [(rows[row], error) for row, error in failures])
