"""One job for several maps and the `batch` after them, so that results do not pass through the caller in between."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from time import perf_counter, thread_time
from typing import Any

import numpy as np

from feedline.formats.columns.batching import split_keys
from feedline.formats.columns.blocks import (
    BLOCK_BYTES,
    ArrayBlock,
    Block,
    ListBlock,
    SpareBlock,
    StructBlock,
    join_results,
)
from feedline.formats.columns.stacking import lacks_numpy_dtype, stack, types_of
from feedline.formats.columns.trees import branch_of, is_tensor
from feedline.iterators.runtime.pacing import MOST_BYTES_AT_ONCE
from feedline.iterators.runtime.transforms import FusedStep, Job, OverBudget, Result, Transform

# Smaller batches cost the caller little to make, and larger ones are too much for each worker to hold.
SMALLEST_BATCH, LARGEST_BATCH = BLOCK_BYTES // 4, 128 * BLOCK_BYTES


@dataclass(frozen=True, kw_only=True)
class FusedJob(Job):
    """Runs the `earlier` transforms and then its own, up to the first failure.

    Given whole batches of `batch_size`, it stacks their large arrays, which `batch` then only has to pass on.
    """

    earlier: Sequence[Transform]
    batch_size: int | None
    # On threads, one for each transform, to limit its calls at once.
    turns: Sequence[AbstractContextManager[Any]] = ()

    def run(self, block: Block, labels: Sequence[int]) -> Result:
        size = self.batch_size if self.batch_size and not len(block) % self.batch_size else 0
        work = _Work([*self.earlier, self.transform], self.turns, LARGEST_BATCH if size else MOST_BYTES_AT_ONCE)
        error = work.run(0, block, labels)
        results = join_results(work.pieces)
        if error is not None:
            return Result(results, [(len(results), error)], work.steps)
        if size:
            began, cpu_began = perf_counter(), thread_time()
            results = stacked(results, size)
            spent = perf_counter() - began, thread_time() - cpu_began
            work.steps.append(FusedStep(len(self.earlier), 0, 0.0, *spent, 0, False))
        return Result(results, [], work.steps)


class _Work:
    """A transform stops when its results grow large. They then go through the rest before it is given more."""

    def __init__(
        self, transforms: Sequence[Transform], turns: Sequence[AbstractContextManager[Any]], most_bytes: int
    ) -> None:
        self.pieces: list[Block] = []
        self.steps: list[FusedStep] = []
        self._transforms, self._turns, self._room = transforms, turns, most_bytes

    def run(self, number: int, block: Block, labels: Sequence[int]) -> Exception | None:
        while len(block):
            arrived = perf_counter()
            with self._turns[number] if self._turns else nullcontext():
                began, cpu_began = perf_counter(), thread_time()
                results, error = self._transforms[number](block, labels)
                spent = perf_counter() - began, thread_time() - cpu_began
            done, nbytes, failure = len(results), results.nbytes(), None
            if number + 1 < len(self._transforms):
                failure = self.run(number + 1, results, labels[:done])
            else:
                self.pieces.append(results)
                self._room -= nbytes
            is_at_fault = failure is None and not isinstance(error, OverBudget | None)
            self.steps.append(FusedStep(number, done, began - arrived, *spent, nbytes, is_at_fault))
            if failure is not None:
                return failure
            if not isinstance(error, OverBudget) or (self._room <= 0 and done < len(block)):
                return error
            del results
            block, labels = block.slice(done, len(block)), labels[done:]
        return None


def stacked(block: Block, batch_size: int) -> Block:
    """The same batches. Whatever is uneven is left for `batch` to promote or to refuse."""
    if isinstance(block, SpareBlock) or block.nbytes() * batch_size < SMALLEST_BATCH * len(block):
        return block
    if isinstance(block, StructBlock):
        return StructBlock(block.branch, [stacked(child, batch_size) for child in block.children])
    if isinstance(block, ArrayBlock) and block.array.dtype.kind in "biufc":
        return SpareBlock(block.array.copy())
    if type(block) is not ListBlock or len(types_of(block.items)) > 1:
        return block
    items, first = block.items, block.items[0]
    if (branch := branch_of(first)) is not None:
        parts = split_keys(block) if branch.keys and all(branch_of(item) == branch for item in items) else None
        return block if parts is None else stacked(StructBlock(*parts), batch_size)
    if type(first) is np.ndarray or (is_tensor(first) and not lacks_numpy_dtype(first)):
        with suppress(Exception):
            if len({(item.dtype, item.shape) for item in items}) == 1 and np.asarray(first).dtype.kind in "biufc":
                return SpareBlock(stack(items))
    return block
