"""Hands a stage's blocks to its workers, and gives the results back in order."""

from __future__ import annotations

import math
import threading
from collections import deque
from collections.abc import Sequence
from functools import partial
from time import perf_counter, thread_time
from typing import Protocol

from feedline.formats.columns.blocks import BLOCK_BYTES, Block
from feedline.formats.columns.failures import PartialBlock, good_rows
from feedline.iterators.plans.context import Context
from feedline.iterators.plans.nodes import AUTOTUNE, Node
from feedline.iterators.plans.parallelism import SERIAL, Parallelism, usable_cores
from feedline.iterators.plans.prose import describe
from feedline.iterators.runtime.buffering import READ_FOR_EACH_AHEAD, Buffered
from feedline.iterators.runtime.cancellation import Scope
from feedline.iterators.runtime.fusion import LARGEST_BATCH, SMALLEST_BATCH, FusedJob
from feedline.iterators.runtime.pacing import MAX_ROWS, Pacer
from feedline.iterators.runtime.stream import Chunk, Stream
from feedline.iterators.runtime.transforms import Job, Result, Transform, joined
from feedline.iterators.workers.autotune import ThreadTuner, workers_for
from feedline.iterators.workers.threads import Task, ThreadPool

# Long enough to hide the hand-over, and short enough to share out the end of an epoch.
_TASK_SECONDS = {"thread": 0.02, "process": 0.025, "ray": 0.1}
# After this long, a finished result goes out before a slow input is read again.
_READ_AHEAD_SECONDS = 0.002
# `AUTOTUNE` runs less than this in the caller. The handover would cost a good part of it.
_SHORTEST_TASK = 0.002
# A batch that takes longer is shared among the workers, who would otherwise idle at the end of an epoch.
_BATCH_SECONDS = 0.5
# The work that each stage with processes is taken to have done before it starts, so that they begin with equal shares.
_PRESUMED_SECONDS = 0.25


class Backend(Protocol):
    """Runs a job somewhere. Several threads call it at once, and each waits for its own result."""

    def run(self, block: Block, labels: Sequence[int]) -> Result: ...


class Dispatching(Protocol):
    multiple: int

    def next(self, upstream: Stream, limit: int) -> tuple[Chunk, Result] | None:
        """The next chunk of `upstream` with its results, or None at the end."""

    def close(self) -> None: ...


class _Workers:
    """The threads of one job of so many `stages`, and how many it should have. The lanes of a rank share them."""

    def __init__(self, context: Context, parallelism: Parallelism, stages: int) -> None:
        self.scope = Scope(context.scope if context.commons is None else context.commons.scope)
        self.pool: ThreadPool[Result] = ThreadPool(self.scope)
        self.width, self._cores, self._on_threads = parallelism.calls, usable_cores(), parallelism.executor == "thread"
        self.turns: list[threading.Semaphore] = []
        if self._on_threads and self.width != AUTOTUNE and stages > 1:
            # Functions that wait need all their threads, and may have been given so few to spare a server.
            self.turns, self.width = [threading.Semaphore(self.width) for _ in range(stages)], self.width * stages
        self._tuner = ThreadTuner(self._cores) if parallelism == Parallelism(AUTOTUNE, "thread") else None
        self._shares = context.cores if self._tuner or parallelism == Parallelism(AUTOTUNE, "process") else None
        self._lock = threading.Lock()
        if self._shares is not None:
            self._shares.add(self, 0.0 if self._on_threads else _PRESUMED_SECONDS)
            self.scope.listen(partial(self._shares.remove, self))

    @property
    def computing(self) -> int:
        """How many workers can make results at once. More threads than cores only wait."""
        return max(1, min(self.pool.size, self._cores) if self._on_threads else self.pool.size)

    def resized(self) -> int:
        with self._lock:
            if self._tuner is not None:
                width = self._tuner.threads
            else:
                width = self.width if self._shares is None else workers_for(self._shares.share(self), self.width)
            if width != self.pool.size:
                self.pool.resize(width)
            return width

    def observe(self, rows: int, seconds: float, cpu_seconds: float, *, threaded: bool) -> None:
        if self._shares is not None:
            self._shares.add(self, (cpu_seconds if self._on_threads else seconds) / self._cores)
        if self._tuner is not None and self._shares is not None:
            with self._lock:
                self._tuner.share = self._shares.share(self)
                self._tuner.observe(rows, seconds, cpu_seconds, threaded=threaded)

    def join(self) -> None:
        self.scope.cancel()
        self.pool.join()


class Dispatcher:
    """The transform gets blocks of a `multiple` of rows, where the input has them, after the `earlier` stages' have.

    Where `batch` follows and results are large, it gets whole batches, so that they need not be copied again.
    """

    def __init__(
        self,
        context: Context,
        stage: Node,
        transform: Transform,
        parallelism: Parallelism = SERIAL,
        multiple: int = 1,
        earlier: Sequence[tuple[Node, Transform]] = (),
    ) -> None:
        self.multiple = 1 if context.serial else multiple
        droppable = tuple(kind for tolerance in context.tolerances for kind in tolerance.exceptions)
        self._job = Job(transform, droppable)
        self._meter, self._earlier_meters = context.meter, [context.meters.get(other) for other, _ in earlier]
        self._pool: ThreadPool[Result] | None = None
        self._in_flight: deque[tuple[Chunk, Task[Result]]] = deque()
        self._lanes, self._budget_each = context.lanes_here, context.byte_budget
        self._batch_size = context.batch_size_after(stage) if multiple == 1 else None
        # Where the first batch begins.
        self._origin: int | None = None
        # What is left of a chunk whose results went over the budget.
        self._rest: Chunk | None = None
        # For one row as last seen: the bytes of its result, those with its input's, and its time.
        self._result_bytes, self._row_bytes, self._row_seconds = math.inf, 1.0, math.inf
        if not parallelism or context.serial:
            # Looser than the stages that ask, so that they mostly get what they ask for in one block.
            self._pacer = Pacer(0.02, 8 * BLOCK_BYTES)
            return
        make_workers = partial(_Workers, context, parallelism, len(earlier) + 1)
        self._workers = workers = context.shared((stage.name, parallelism, len(earlier)), make_workers)
        self._pool, self._owns_workers = workers.pool, context.commons is None
        if earlier or self._batch_size:
            before = [other for _, other in earlier]
            self._job = FusedJob(transform, earlier=before, batch_size=self._batch_size, turns=workers.turns)
        seconds = _TASK_SECONDS[parallelism.executor if isinstance(parallelism.executor, str) else "process"]
        self._pacer = Pacer(seconds, min(4 * BLOCK_BYTES, self._budget_each // 4))
        self._automatic = parallelism.calls == AUTOTUNE
        self._backend: Backend = self._job
        if parallelism.executor != "thread":
            from feedline.iterators.workers.backends import open_backend

            calls = " and ".join(map(describe, [*(other for other, _ in earlier), stage]))
            self._backend, workers.width = open_backend(workers.scope, self._job, parallelism, calls, context.commons)

    @property
    def byte_budget(self) -> int:
        return self._budget_each * (1 if self._pool is None else self._workers.computing)

    def next(self, upstream: Stream, limit: int) -> tuple[Chunk, Result] | None:
        if (chunk := self._rest) is not None:
            count = min(len(chunk.block), self._pacer.rows * max(1, self._pool.size if self._pool else 1))
            result = self.run(chunk.block.slice(0, count), upstream.labels.between(chunk.start, chunk.start + count))
        elif work := self._next_whole(upstream, limit):
            (chunk, result), count = work, work[0].stop - work[0].start
        else:
            return None
        if result.failures and (row := result.stopped_at) is not None:
            count, result = row, result._replace(failures=result.failures[:-1])
        self._rest = None
        if (middle := chunk.start + count) < chunk.stop:
            self._rest = chunk._replace(block=chunk.block.slice(count, len(chunk.block)), start=middle)
            chunk = chunk._replace(block=chunk.block.slice(0, count), stop=middle)
        return chunk, result

    def _next_whole(self, upstream: Stream, limit: int) -> tuple[Chunk, Result] | None:
        if self._origin is None:
            self._origin = upstream.position
        if self._pool is not None and (width := self._workers.resized()):
            self._read_ahead(self._pool, upstream, width, limit)
        if self._pool is not None and self._in_flight:
            chunk, task = self._in_flight.popleft()
            return chunk, self._collect(self._pool, chunk.block, task)
        # Workers that find nothing in flight have met the end or an error, and reading again repeats it.
        batched = self._rows_of_batches(upstream, 0 if self._pool is None else 1)
        direct = self._read(upstream, min(limit, batched or self._pacer.rows), whole=bool(batched))
        return direct and (direct, self._run_here(direct.block, upstream.labels.between(direct.start, direct.stop)))

    def run(self, block: Block, labels: Sequence[int]) -> Result:
        """The results for one block, up to its first failure. It stops early only if they have suddenly grown."""
        expected = self._result_bytes
        result = self._shared_out(block, labels)
        while (row := result.stopped_at) is not None and self._result_bytes < 2 * expected:
            later = self._shared_out(block.slice(row, len(block)), labels[row:])
            result = joined([(0, result._replace(failures=result.failures[:-1])), (row, later)])
        return result

    def _shared_out(self, block: Block, labels: Sequence[int]) -> Result:
        pool, count = self._pool, len(block)
        if pool is None or not (width := self._workers.resized()):
            return self._run_here(block, labels)
        size = self._rounded(min(self._pacer.rows, -(-count // width)))
        parts = [(start, block.slice(start, start + size)) for start in range(0, count, size)]
        tasks = [pool.submit(partial(_run, self._backend, part, labels[at : at + size])) for at, part in parts]
        return joined([(at, self._collect(pool, part, task)) for (at, part), task in zip(parts, tasks, strict=True)])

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

    def _rows_of_batches(self, upstream: Stream, width: int) -> int:
        """How many rows end the next task with a batch, or 0 if that would not pay."""
        size, rows = self._batch_size, self._pacer.rows
        if size is None or not SMALLEST_BATCH <= size * self._result_bytes < LARGEST_BATCH:
            return 0
        done = upstream.position - (self._origin or 0)
        # A short dataset has too few batches to keep every worker busy.
        keeps_busy = size * self._row_seconds <= _BATCH_SECONDS and done >= width * size
        fits = (-(-width // self._lanes) + 1) * size * self._row_bytes <= self.byte_budget
        if rows < size and not (keeps_busy and fits):
            return 0
        return -done % size or max(size, rows - rows % size)

    def _read(self, upstream: Stream, rows: int, *, whole: bool) -> Chunk | None:
        if self.multiple == 1 and not whole:
            return upstream.read(rows)
        reader, start = Buffered(upstream, None), upstream.position
        goes_on = partial(self._may_read, upstream) if whole else None
        if not (count := reader.fill(self._rounded(rows), least=self.multiple, goes_on=goes_on)):
            return None
        block, mark = reader.take(count)
        return Chunk(block, start, start + count, mark)

    def _read_ahead(self, pool: ThreadPool[Result], upstream: Stream, width: int, limit: int) -> None:
        # What every lane has under way at the end of a run is wasted, so theirs is a small part of what they have done.
        most = MAX_ROWS if self._lanes == 1 else max(limit // 2, upstream.position // READ_FOR_EACH_AHEAD, 1)
        if self._automatic and self._backend is self._job and most * self._row_seconds < _SHORTEST_TASK:
            return
        least = 1 if self._automatic else -(-width // self._lanes)
        deadline = perf_counter() + _READ_AHEAD_SECONDS
        while len(self._in_flight) < -(-2 * width // self._lanes) + 1:
            batched = self._rows_of_batches(upstream, width)
            rows = min(batched or self._pacer.rows, most)
            if (len(self._in_flight) >= least and not self._can_afford(rows)) or not self._may_read(upstream):
                return
            try:
                chunk = self._read(upstream, rows, whole=bool(batched))
            except Exception:
                return
            if chunk is None:
                return
            labels = upstream.labels.between(chunk.start, chunk.stop)
            self._in_flight.append((chunk, pool.submit(partial(_run, self._backend, chunk.block, labels))))
            if perf_counter() > deadline and self._in_flight[0][1].finished.is_set():
                return

    def _can_afford(self, rows: int) -> bool:
        under_way = self._in_flight[-1][0].stop - self._in_flight[0][0].start
        return (under_way + rows) * self._row_bytes <= self.byte_budget

    def _may_read(self, upstream: Stream) -> bool:
        """False if the input pauses while a finished result waits."""
        while self._in_flight and not upstream.ready(_READ_AHEAD_SECONDS):
            if self._in_flight[0][1].finished.is_set():
                return False
        return True

    def _collect(self, pool: ThreadPool[Result], block: Block, task: Task[Result]) -> Result:
        began, waited_before = self._meter.begin(), self._meter.waited
        result = pool.wait(task)
        self._meter.record_wait(began)
        seconds = task.seconds - sum(step.queued for step in result.steps)
        self._meter.record_task(task.started_at, seconds, task.cpu_seconds)
        self._credit_earlier(result, seconds, self._meter.waited - waited_before)
        self._workers.observe(self._observe(block, result, seconds), seconds, task.cpu_seconds, threaded=True)
        return result

    def _run_here(self, block: Block, labels: Sequence[int]) -> Result:
        began, cpu_began = perf_counter(), 0.0 if self._pool is None else thread_time()
        result = _run(self._job, block, labels)
        rows = self._observe(block, result, seconds := perf_counter() - began)
        if self._pool is not None:
            self._credit_earlier(result, seconds, None)
            self._workers.observe(rows, seconds, thread_time() - cpu_began, threaded=False)
        return result

    def _credit_earlier(self, result: Result, seconds: float, waited: float | None) -> None:
        """Sending and starting up are for all of a job's stages, which share them as they share the work."""
        worked = sum(step.seconds for step in result.steps) or 1
        for step in result.steps:
            if step.number < len(self._earlier_meters) and (meter := self._earlier_meters[step.number]):
                meter.count(step.elements)
                share = step.seconds / worked
                self._meter.pass_on(meter, share * seconds, step.cpu_seconds, waited and share * waited)

    def _observe(self, block: Block, result: Result, seconds: float) -> int:
        """Returns how many rows were run."""
        if result.failures and (row := result.stopped_at) is not None:
            block = block.slice(0, row)
        rows, results = len(block), result.block.nbytes()
        nbytes = block.nbytes() + results
        self._result_bytes = results / (len(result.block) or 1)
        self._row_bytes, self._row_seconds = nbytes / (rows or 1), seconds / (rows or 1)
        self._pacer.observe(rows, seconds, max([nbytes, *(step.nbytes for step in result.steps)]))
        return rows


def _run(backend: Backend, block: Block, labels: Sequence[int]) -> Result:
    """Leaves out the rows that failed upstream."""
    if not isinstance(block, PartialBlock):
        return backend.run(block, labels)
    if not (rows := good_rows(block.failures).tolist()):
        return Result(block.good, [])
    result = backend.run(block.good, [labels[row] for row in rows])
    return result._replace(failures=[(rows[row], error) for row, error in result.failures])
