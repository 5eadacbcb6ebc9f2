"""Threads that parse the pieces of a file while its next pieces are read and decompressed."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from functools import partial
from time import perf_counter, thread_time
from typing import Any, TypeVar

from feedline.formats.records.format import Parsers
from feedline.iterators.plans.parallelism import usable_cores
from feedline.iterators.runtime.cancellation import Scope
from feedline.iterators.workers.threads import Task, ThreadPool

T = TypeVar("T")
R = TypeVar("R")

# One thread reads and frames the pieces, and cannot keep more than these busy.
_MOST_THREADS = 8
# So many pieces are made ahead, if one takes this long, and this share of the time that the caller spends on it.
_AHEAD, _SHORTEST_PIECE_SECONDS, _LEAST_SHARE = 4, 0.0003, 0.15


class ThreadedParsers(Parsers):
    """The threads start with the first large piece."""

    def __init__(self, scope: Scope) -> None:
        self._scope = Scope(scope)
        self._pool: ThreadPool[Any] = ThreadPool(self._scope)

    def map(self, parse: Callable[[T], R], pieces: Iterable[T], is_large: Callable[[T], bool]) -> Iterator[R]:
        pool = self._pool
        pending: deque[Task[R]] = deque()
        for piece in _or_error(pieces):
            if not isinstance(piece, Exception) and is_large(piece):
                if not pool.size:
                    pool.resize(min(usable_cores(), _MOST_THREADS))
                pending.append(pool.submit(partial(parse, piece)))
                while len(pending) > pool.size or (pending and pending[0].finished.is_set()):
                    yield pool.wait(pending.popleft())
                continue
            while pending:
                yield pool.wait(pending.popleft())
            if isinstance(piece, Exception):
                raise piece
            yield parse(piece)
        while pending:
            yield pool.wait(pending.popleft())

    def ahead(self, pieces: Generator[T, None, None]) -> Generator[T, None, None]:
        scope = Scope(self._scope)
        pool: ThreadPool[T | None] = ThreadPool(scope)
        pending: deque[Task[T | None]] = deque()
        seconds_away = math.inf
        try:
            while True:
                if pending:
                    piece, seconds = pool.wait(task := pending.popleft()), task.cpu_seconds
                else:
                    began = thread_time()
                    piece, seconds = next(pieces, None), thread_time() - began
                if piece is None:
                    return
                # Of many files that are read in turns, or behind a slow stage, none gains by a thread.
                if seconds > max(_SHORTEST_PIECE_SECONDS, _LEAST_SHARE * seconds_away):
                    pool.resize(1)
                    pending.extend(pool.submit(partial(next, pieces, None)) for _ in range(_AHEAD - len(pending)))
                left = perf_counter()
                yield piece
                seconds_away = perf_counter() - left
        finally:
            scope.cancel()
            pool.join()

    def close(self) -> None:
        self._scope.cancel()
        self._pool.join()


def _or_error(pieces: Iterable[T]) -> Iterator[T | Exception]:
    """A failure to read must wait for the pieces before it."""
    try:
        yield from pieces
    except Exception as error:
        yield error
