"""Transforms: what a stage does to a block. Most hold no state, so that any worker can do it, and do it again."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice, repeat
from typing import Any, Literal, NamedTuple

import numpy as np

from feedline.formats.columns.blocks import (
    BLOCK_BYTES,
    ArrayBlock,
    Block,
    ListBlock,
    StringBlock,
    StructBlock,
    join_results,
)
from feedline.formats.columns.sizes import size_of
from feedline.formats.errors import CheckpointError, InvalidArgumentError, WorkerError
from feedline.iterators.runtime.aliasing import NO_LOAN, SCALARS, is_dear_to_copy, loan, secured
from feedline.iterators.runtime.borrowers import new_borrowers
from feedline.iterators.runtime.pacing import MOST_BYTES_AT_ONCE

# The results of the rows before the first that failed, and that row's error.
Outcome = tuple[Block, Exception | None]
# Takes a block and its elements' labels.
Transform = Callable[[Block, Sequence[int]], Outcome]


_RESULTS_BETWEEN_CHECKS = 32
_NUMBERS = SCALARS - {str, bytes, np.str_, np.bytes_}


class WholeBlockError(InvalidArgumentError):
    """No one element is at fault, so `ignore_errors` has none to drop."""


class OverBudget(Exception):
    """No fault, but the row at which a transform stopped because its results were taking too much memory."""


class Tolerance(NamedTuple):
    """The errors that an `ignore_errors` downstream lets functions drop."""

    exceptions: tuple[type[BaseException], ...]
    max_errors: int | None
    warns: bool
    # In a member of a `zip`, a failure keeps its row until the `zip` drops it. One that cannot get there must raise.
    action: Literal["drop", "keep", "raise"] = "drop"

    def covers(self, error: BaseException) -> bool:
        never = WorkerError | CheckpointError | WholeBlockError
        return isinstance(error, self.exceptions) and not isinstance(error, never)


class FusedStep(NamedTuple):
    """One call of transform `number` of a fused job."""

    number: int
    elements: int
    # The wait for its turn, which is no work.
    queued: float
    seconds: float
    cpu_seconds: float
    nbytes: int
    failed: bool


class Result(NamedTuple):
    """The results of the rows that succeeded, and the rows that failed, in order."""

    block: Block
    failures: list[tuple[int, Exception]]
    steps: Sequence[FusedStep] = ()

    @property
    def stopped_at(self) -> int | None:
        """The first row that was left for later."""
        return self.failures[-1][0] if self.failures and isinstance(self.failures[-1][1], OverBudget) else None


def joined(parts: list[tuple[int, Result]]) -> Result:
    """The results of parts that begin at these rows, up to the first that stopped early."""
    parts = parts[: next((n + 1 for n, (_, result) in enumerate(parts) if result.stopped_at is not None), None)]
    failures = [(start + row, error) for start, result in parts for row, error in result.failures]
    steps = [step for _, result in parts for step in result.steps]
    return Result(join_results(result.block for _, result in parts), failures, steps)


@dataclass(frozen=True)
class Job:
    """A transform, and the errors that it may carry on after."""

    transform: Transform
    droppable: tuple[type[BaseException], ...] = ()

    def run(self, block: Block, labels: Sequence[int]) -> Result:
        results, error = self.transform(block, labels)
        if error is None:
            return Result(results, [])
        pieces, failures, row = [results], [], 0
        while error is not None and (row := row + len(results) + 1) <= len(block):
            failures.append((row - 1, error))
            if row == len(block) or isinstance(error, OverBudget) or not isinstance(error, self.droppable):
                break
            results, error = self.transform(block.slice(row, len(block)), labels[row:])
            pieces.append(results)
        return Result(join_results(pieces), failures)


@dataclass(eq=False)
class EachElement:
    """Calls a user's function on each element. A plain tuple is unpacked into arguments."""

    function: Callable[..., Any]

    def __call__(self, block: Block, labels: Sequence[int]) -> Outcome:
        block = block.resolve()
        if _is_numbers(block):
            return _call_on_scalars(self.function, _numbers(block))
        if isinstance(block, StringBlock):
            return _call_on_scalars(self.function, block.elements())
        if isinstance(block, StructBlock) and block.branch.kind is tuple and all(map(_is_numbers, block.children)):
            return call_each(self.function, zip(*map(_numbers, block.children), strict=True), lends=False)
        elements = block.elements()
        return call_each(self.function, elements, lends=is_dear_to_copy(elements[0]))


def _is_numbers(block: Block) -> bool:
    return isinstance(block, ArrayBlock) and block.array.ndim == 1 and block.array.dtype.kind in "biuf"


def _numbers(block: Block) -> Iterator[Any]:
    """They are made as they are needed, each in the memory that the last has left."""
    return block.columns()[0].flat


def within_budget(elements: Iterable[Any], results: list[Any]) -> Iterator[Any]:
    """For a loop that adds a result for each element. Blocks are sized by earlier results, which may mislead."""

    def groups(remaining: Iterator[Any]) -> Iterator[Iterator[Any]]:
        count, done, nbytes = 1, len(results), 0
        while nbytes < MOST_BYTES_AT_ONCE:
            yield islice(remaining, count)
            if len(results) < (done := done + count):
                return
            nbytes += count * (each := size_of(results[-1]))
            count = _RESULTS_BETWEEN_CHECKS if each < BLOCK_BYTES else 1
        raise OverBudget

    return chain.from_iterable(groups(iter(elements)))


def call_each(function: Callable[..., Any], elements: Iterable[Any], *, lends: bool) -> Outcome:
    """With `lends`, each call costs a little more, and large parts of an element may be returned uncopied."""
    results: list[Any] = []
    try:
        with new_borrowers() as borrowers:
            for element in within_budget(elements, results):
                lent = loan([element]) if lends else NO_LOAN
                box = [function(*element) if type(element) is tuple else function(element)]
                if borrowers:
                    borrowers.secure(lent)
                results.append(box[0] if type(box[0]) in SCALARS else secured(box, lent))
    except Exception as error:
        return ListBlock(results), not_the_end(error)
    return ListBlock(results), None


def call_directly(function: Callable[[Any], Any], block: Block, labels: Sequence[int]) -> Outcome:
    """A transform for a function of our own, which takes the element whole and keeps nothing that it returns."""
    results: list[Any] = []
    try:
        for element in block.elements():
            results.append(function(element))
    except Exception as error:
        return ListBlock(results), error
    return ListBlock(results), None


def _call_on_scalars(function: Callable[[Any], Any], elements: Iterable[Any]) -> Outcome:
    """`call_each` for the lightest maps, where each step of the loop shows."""
    results: list[Any] = []
    remaining, number = iter(elements), None
    try:
        with new_borrowers() as borrowers:
            # Numbers need neither a copy nor a budget.
            for element in remaining:
                result = function(element)
                if type(result) is not number and (number := type(result)) not in _NUMBERS:
                    break
                results.append(result)
            else:
                return ListBlock(results), None
            box, result = [result], None
            borrowers.secure()
            results.append(secured(box))
            for element in within_budget(remaining, results):
                box = [function(element)]
                if borrowers:
                    borrowers.secure()
                results.append(box[0] if type(box[0]) in SCALARS else secured(box))
    except Exception as error:
        return ListBlock(results), not_the_end(error)
    return ListBlock(results), None


def call_with(function: Callable[..., Any], element: Any) -> Any:
    return function(*element) if type(element) is tuple else function(element)


def resumable_loop(iterator: Iterator[Any]) -> Iterator[Any]:
    """A user's iterator, fit for several loops. Each loop calls `__iter__`, which often starts from the beginning."""
    return map(next, repeat(iterator))


def not_the_end(error: Exception) -> Exception:
    """A user's `StopIteration` would end the training loop as if the data had run out."""
    if not isinstance(error, StopIteration):
        return error
    replacement = RuntimeError("The function raised StopIteration. To end a dataset, use take or take_while.")
    replacement.__cause__ = error
    return replacement
