"""Requests that run on threads of their own, which a stalled server cannot make the process wait for."""

from __future__ import annotations

import atexit
import itertools
import os
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

_PARALLEL_REQUESTS = 32
_EXIT_SECONDS = 2
_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
_lock = threading.Lock()
# A forked child must not find it held by a thread that it does not have.
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def in_background(work: Callable[[], R]) -> Future[R]:
    future: Future[R] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    thread = threading.Thread(target=run, name="feedline-request", daemon=True)
    try:
        thread.start()
    except RuntimeError:
        # No thread can start once the interpreter is exiting, which is when some programs save.
        run()
    else:
        with _lock:
            _threads.add(thread)
    return future


def map_in_parallel(request: Callable[[T], R], items: Sequence[T]) -> list[R]:
    if len(items) < 2:
        return [request(item) for item in items]
    results: dict[int, R] = {}
    # Without the GIL, two threads may get one number from the iterator of a range, but not from a count.
    numbers, stop = itertools.count(), threading.Event()

    def work() -> None:
        try:
            while not stop.is_set() and (number := next(numbers)) < len(items):
                results[number] = request(items[number])
        finally:
            stop.set()

    try:
        for worker in [in_background(work) for _ in range(min(len(items), _PARALLEL_REQUESTS))]:
            worker.result()
    finally:
        stop.set()
    return [results[number] for number in range(len(items))]


@atexit.register
def _let_requests_finish() -> None:
    deadline = time.monotonic() + _EXIT_SECONDS
    with _lock:
        threads = list(_threads)
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))
