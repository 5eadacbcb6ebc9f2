"""Failures that travel beside their block.

A row that failed cannot always be dropped or raised at once: inside a `zip` that would put the datasets out of step,
and under random access only the stage that chose the positions knows their order. It then keeps its place in a
`PartialBlock`, and stages work on the other rows.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from feedline.formats.columns.blocks import Array, Block, Rows, join_results

T = TypeVar("T")


@dataclass(eq=False)
class Failure:
    """`place` names the call of a function or decoder. Other failures have none, and are never dropped."""

    error: Exception
    place: str | None = None

    def to_raise(self) -> Exception:
        if self.place is not None:
            self.error.add_note(f"while running {self.place}")
        return self.error


# For the rows after a failure that ended the work, or after results that grew too large. They may be asked for again.
NOT_RUN = Failure(RuntimeError("An earlier element failed"))


class PartialBlock(Block):
    """`failures` has a `Failure` or None for each row, and `good` has the rows with None."""

    failures: Array

    def __init__(self, good: Block, failures: Array) -> None:
        self.good, self.failures = good, failures

    def __len__(self) -> int:
        return len(self.failures)

    def _slice(self, start: int, stop: int) -> Block:
        return self._take(np.arange(len(self))[start:stop])

    def _take(self, rows: Rows) -> Block:
        failures = self.failures[rows]
        places = np.searchsorted(good_rows(self.failures), rows[good_rows(failures)])
        return with_failures(self.good.take(places), failures)

    def _join(self, blocks: Sequence[Block]) -> Block:
        good = join_results(block.good if isinstance(block, PartialBlock) else block for block in blocks)
        return PartialBlock(good, np.concatenate(list(map(failures_of, blocks))))

    def elements(self) -> list[Any]:
        raise next(filter(None, self.failures)).to_raise()

    def nbytes(self) -> int:
        return self.good.nbytes()


def failures_of(block: Block) -> Array:
    """A new array, with a `Failure` or None for each row."""
    return np.full(len(block), None) if block.failures is None else block.failures.copy()


def good_rows(failures: Array) -> Rows:
    return np.flatnonzero(~failures.astype(bool))


def with_failures(good: Block, failures: Array) -> Block:
    """`good` at the rows that have no failure. If it is too short for them, the rest were not run."""
    failures[good_rows(failures)[len(good) :]] = NOT_RUN
    return good if len(good) == len(failures) else PartialBlock(good, failures)


def side_by_side(blocks: Sequence[Block], join: Callable[[Sequence[Block]], Block]) -> Block:
    """`join(blocks)`, in which a row fails if it does in any of them."""
    partial = [block.failures for block in blocks if block.failures is not None]
    if not partial:
        return join(blocks)
    failures = first_failures(np.stack(partial, axis=1))
    return with_failures(join([block.take(good_rows(failures)) for block in blocks]), failures)


def first_failures(table: Array) -> Array:
    """For each row of a table of failures, its first, or None."""
    first: Array = table[np.arange(len(table)), table.astype(bool).argmax(axis=1)]
    return first


def until_failure(
    work: Callable[[int, int], T], start: int, stop: int, caught: Any = Exception
) -> tuple[list[T], Exception | None]:
    """What `work(start, stop)` gives for the rows before the first that fails, in pieces, and that row's error.

    Work that is done on many rows at once cannot tell which is at fault, so it is halved.
    """
    try:
        return [work(start, stop)], None
    except caught as error:
        if stop - start == 1:
            return [], error
    pieces, failure = until_failure(work, start, (start + stop) // 2, caught)
    if failure is None:
        later, failure = until_failure(work, (start + stop) // 2, stop, caught)
        pieces += later
    return pieces, failure


def on_good_rows(failures: Array, work: Callable[[Rows], Block], caught: Any = Exception) -> Block:
    """`work(rows)` for the rows that have no failure yet, up to the first on which it raises."""
    rows = good_rows(failures)
    pieces, error = until_failure(lambda a, b: work(rows[a:b]), 0, len(rows), caught) if len(rows) else ([], None)
    good = join_results(pieces)
    if error is not None:
        failures[rows[len(good)]] = Failure(error)
    return with_failures(good, failures)
