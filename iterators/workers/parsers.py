"""Threads that parse the pieces of a file while its next pieces are read."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, TypeVar

from feedline.formats.records.format import Parsers
from feedline.iterators.plans.parallelism import usable_cores
from feedline.iterators.runtime.cancellation import Scope
from feedline.iterators.workers.threads import Task, ThreadPool

T = TypeVar("T")
R = TypeVar("R")

# One thread reads and frames the pieces, and cannot keep more than these busy.
_MOST_THREADS = 8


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

    def close(self) -> None:
        self._scope.cancel()
        self._pool.join()


def _or_error(pieces: Iterable[T]) -> Iterator[T | Exception]:
    """A failure to read must wait for the pieces before it."""
    try:
        yield from pieces
    except Exception as error:
        yield error
