"""A pool of threads that can be resized, and never holds up an exit or a `close`.

`ThreadPoolExecutor` can do neither: it cannot shrink, and the interpreter waits for its tasks at exit.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from queue import SimpleQueue
from time import perf_counter, thread_time
from typing import Generic, TypeVar

from feedline.iterators.runtime.cancellation import Cancelled, Scope, join_briefly, start_thread

T = TypeVar("T")


class Task(Generic[T]):
    """A piece of work, and how long it took."""

    value: T
    error: BaseException | None = None
    started_at = seconds = cpu_seconds = 0.0

    def __init__(self, work: Callable[[], T]) -> None:
        self.work = work
        self.finished = threading.Event()

    def run(self) -> None:
        self.started_at, cpu_began = perf_counter(), thread_time()
        try:
            self.value = self.work()
        except BaseException as error:
            self.error = error
        self.seconds, self.cpu_seconds = perf_counter() - self.started_at, thread_time() - cpu_began
        self.finished.set()


class ThreadPool(Generic[T]):
    def __init__(self, scope: Scope) -> None:
        self.size = 0
        self._scope = scope
        self._queue: SimpleQueue[Task[T] | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._awaited: set[Task[T]] = set()
        scope.listen(self._wake_all)

    def resize(self, size: int) -> None:
        """Threads that are no longer needed first finish the tasks submitted so far."""
        self._threads = [thread for thread in self._threads if thread.is_alive()]
        for _ in range(size, self.size):
            self._queue.put(None)
        for _ in range(self.size, size):
            self._threads.append(start_thread(self._scope, "worker", self._serve))
        self.size = size
        if self._scope.cancelled:
            self._wake_all()

    def submit(self, work: Callable[[], T]) -> Task[T]:
        task = Task(work)
        self._queue.put(task)
        return task

    def wait(self, task: Task[T]) -> T:
        self._awaited.add(task)
        if not self._scope.cancelled:
            task.finished.wait()
        self._awaited.discard(task)
        if self._scope.cancelled:
            raise Cancelled
        if task.error is not None:
            raise task.error
        return task.value

    def join(self) -> None:
        """Call after cancelling the scope."""
        join_briefly(self._threads)

    def _serve(self) -> None:
        while (task := self._queue.get()) is not None and not self._scope.cancelled:
            task.run()
            del task

    def _wake_all(self) -> None:
        for _ in self._threads:
            self._queue.put(None)
        for task in self._awaited.copy():
            task.finished.set()
