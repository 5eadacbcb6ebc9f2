"""Transforms: what a stage does to a block. Most hold no state, so that any worker can do it, and do it again."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import Any, Literal, NamedTuple

from feedline.formats.columns.blocks import ArrayBlock, Block, ListBlock, StringBlock, StructBlock, join_results
from feedline.formats.columns.trees import copy_arrays
from feedline.formats.errors import CheckpointError, InvalidArgumentError, WorkerError
from feedline.iterators.runtime.aliasing import is_kept_elsewhere

# The results of the rows before the first that failed, and that row's error.
Outcome = tuple[Block, Exception | None]
# Takes a block and its elements' labels.
Transform = Callable[[Block, Sequence[int]], Outcome]


class WholeBlockError(InvalidArgumentError):
    """No one element is at fault, so `ignore_errors` has none to drop."""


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


class Result(NamedTuple):
    """The results of the rows that succeeded, and the rows that failed, in order."""

    block: Block
    failures: list[tuple[int, Exception]]


class Job(NamedTuple):
    """A transform, and the errors that it may carry on after."""

    transform: Transform
    droppable: tuple[type[BaseException], ...] = ()

    def run(self, block: Block, labels: Sequence[int]) -> Result:
        results, error = self.transform(block, labels)
        if error is None:
            return Result(results, [])
        pieces, failures, row = [results], [], 0
        while error is not None:
            row += len(results) + 1
            failures.append((row - 1, error))
            if row == len(block) or not isinstance(error, self.droppable):
                break
            results, error = self.transform(block.slice(row, len(block)), labels[row:])
            pieces.append(results)
        return Result(join_results(pieces), failures)


@dataclass(eq=False)
class EachElement:
    """Calls a user's function on each element. A plain tuple is unpacked into arguments."""

    function: Callable[..., Any]

    def __call__(self, block: Block, labels: Sequence[int]) -> Outcome:
        results: list[Any] = []
        block = block.resolve()
        in_columns = False
        if isinstance(block, StructBlock) and block.branch.kind is tuple:
            in_columns = True
            elements: Iterator[Any] = zip(*map(_one_by_one, block.children), strict=True)
        else:
            elements = _one_by_one(block)
        try:
            function = first_call(self.function, results, next(elements))
            if in_columns:
                for arguments in elements:
                    results.append(function(*arguments))
            elif isinstance(block, StringBlock) or (isinstance(block, ArrayBlock) and block.array.dtype.kind != "O"):
                for element in elements:
                    results.append(function(element))
            else:
                for element in elements:
                    results.append(function(*element) if type(element) is tuple else function(element))
        except Exception as error:
            return ListBlock(results), not_the_end(error)
        return ListBlock(results), None


def _one_by_one(block: Block) -> Iterator[Any]:
    """Numbers are made as they are needed, each in the memory that the last has left."""
    if isinstance(block, ArrayBlock) and block.array.ndim == 1 and block.array.dtype.kind in "biuf":
        return block.array.flat
    return iter(block.elements())


def first_call(function: Callable[..., Any], results: list[Any], element: Any, *more: Any) -> Callable[..., Any]:
    """Appends the result for a block's first element, and returns the function to call for the others."""
    results.append(call_with(function, element, *more))
    if not is_kept_elsewhere(results, element):
        return function
    results[-1] = copy_arrays(results[-1])
    return lambda *arguments: copy_arrays(function(*arguments))


def call_with(function: Callable[..., Any], element: Any, *more: Any) -> Any:
    return function(*element, *more) if type(element) is tuple else function(element, *more)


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
