"""Sources that a function builds over memory of its own, and that are read after its later calls.

A source does not copy its data. One that is built during a call, and outlives it, is treated as a result of that call.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol, TypeVar

from feedline.iterators.runtime.aliasing import NO_LOAN, Loan


class Borrower(Protocol):
    def secure(self, lent: Loan) -> None:
        """Replaces its data by what `secured_attribute` gives."""


_Borrower = TypeVar("_Borrower", bound=Borrower)


class Borrowers(list[weakref.ref[Borrower]]):
    """Those built since the last call ended."""

    def secure(self, lent: Loan = NO_LOAN) -> None:
        for reference in self:
            if (borrower := reference()) is not None:
                borrower.secure(lent)
        self.clear()


class _Thread(threading.local):
    borrowers: Borrowers | None = None


_thread = _Thread()


def borrowing(source: _Borrower) -> _Borrower:
    """Announces a source that was just built over a user's data."""
    if (borrowers := _thread.borrowers) is not None:
        borrowers.append(weakref.ref(source))
    return source


@contextmanager
def new_borrowers() -> Iterator[Borrowers]:
    """Collects those that this thread builds."""
    outer, _thread.borrowers = _thread.borrowers, Borrowers()
    try:
        yield _thread.borrowers
    finally:
        _thread.borrowers = outer
