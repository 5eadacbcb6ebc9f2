"""The stream that runs a transform over its input. Every stage that calls users' code is built on it."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable
from contextlib import ExitStack

import numpy as np

from feedline.formats.columns.blocks import Block, Rows, StructBlock
from feedline.formats.columns.trees import Branch
from feedline.iterators.plans.context import Context
from feedline.iterators.plans.fingerprint import describe
from feedline.iterators.plans.nodes import Gather, Operator
from feedline.iterators.plans.parallelism import SERIAL, Parallelism
from feedline.iterators.runtime.gaps import AroundGaps, with_gaps
from feedline.iterators.runtime.stream import Chunk, Cursor, Labels, Mark, Output, Stream
from feedline.iterators.runtime.transforms import Job, Result, Transform
from feedline.iterators.workers.dispatch import Dispatcher

PAIR = Branch(tuple, (0, 1))
_FROM_A_TRANSFORM = "_feedline_from_a_transform"


class Calls(Stream):
    """Gives the transform's results, or with `paired`, a block of the inputs and the results.

    The cursor is the input's. Under `ignore_errors` it is (position, the input's, elements dropped).
    """

    def __init__(
        self,
        context: Context,
        stage: Operator,
        cursor: Cursor,
        make_transform: Callable[[Labels], Transform],
        parallelism: Parallelism = SERIAL,
        *,
        paired: bool = False,
    ) -> None:
        self._context, self._stage, self._paired = context, stage, paired
        position, self._dropped = 0, 0
        if context.tolerances and cursor is not None:
            position, cursor, self._dropped = cursor
        upstream = context.open(stage.input, cursor)
        super().__init__(context.scope, position if context.tolerances else upstream.position)
        self._upstream = self._own(upstream)
        self.labels = upstream.labels
        droppable = tuple(kind for tolerance in context.tolerances for kind in tolerance.exceptions)
        transform = make_transform(upstream.labels)
        self._job = Job(AroundGaps(transform) if context.leaves_gaps else transform, droppable)
        self._dispatcher = self._own(
            Dispatcher(context, self._job, parallelism, describe(stage) if parallelism else "")
        )

    def discard(self, count: int) -> Mark | None:
        if self._context.tolerances or self._stage.keeps_state or self._upstream.position != self.position:
            return super().discard(count)
        mark = self._upstream.discard(count)
        self.position = self._upstream.position
        return mark

    def _produce(self, limit: int) -> Output | None:
        while work := self._dispatcher.next(self._upstream, limit):
            chunk, result = work
            if not result.failures and not self._context.tolerances:
                return self._with_inputs(chunk.block, result.block), chunk.mark
            if output := self._without_failures(chunk, result):
                return output
            if self._failure is not None:
                raise self._failure[0]
        return None

    def _without_failures(self, chunk: Chunk, result: Result) -> Output | None:
        dropped_before, end = self._dropped, len(chunk.block)
        dropped: list[int] = []
        for row, error in result.failures:
            place = place_of(self._stage, self._upstream.labels.of(chunk.start + row), chunk.block, row)
            if not self._context.tolerates(error, self._dropped):
                error.add_note(f"while running {place}")
                self._fail_next(error)
                end = row
                break
            self._context.count_drop(place, error)
            self._dropped += 1
            dropped.append(row)
        rows = np.delete(np.arange(end), dropped)
        block = result.block.slice(0, len(rows))
        if dropped and self._context.leaves_gaps:
            block, rows = with_gaps(block, rows, end), np.arange(end)
        if not len(rows):
            return None
        block = self._with_inputs(chunk.block.take(rows), block) if self._paired else block
        if not self._context.tolerances:
            return block, chunk.mark
        start, first, upstream_mark = self.position, chunk.start, chunk.mark

        def mark(position: int) -> Cursor:
            row = int(rows[position - start - 1])
            return (position, upstream_mark(first + row + 1), dropped_before + bisect_right(dropped, row))

        return block, mark

    def _with_inputs(self, inputs: Block, results: Block) -> Block:
        return StructBlock(PAIR, [inputs, results]) if self._paired else results


def unpair(block: Block) -> tuple[Block, Block]:
    """The inputs and the results in a block from a paired `Calls`."""
    assert isinstance(block, StructBlock)
    return block.children[0], block.children[1]


def place_of(stage: Operator, label: int, block: Block, row: int) -> str:
    origin = block.origin(row)
    function = stage.details().get("function", "")
    return f"{stage.name}({function}) on element {label}" + (f" ({origin})" if origin else "")


def transform_gatherer(
    context: Context, stage: Operator, resources: ExitStack, transform: Transform, parallelism: Parallelism = SERIAL
) -> Gather:
    """Random access through a transform."""
    gather, labels = context.gatherer(stage.input, resources), stage.input.labels()
    dispatcher = Dispatcher(context, Job(transform), parallelism, describe(stage))
    resources.callback(dispatcher.close)

    def transformed(positions: Rows) -> Block:
        block, labelled = gather(positions), labels.of(positions)
        results, failures = dispatcher.run(block, labelled)
        for row, error in failures:
            error.add_note(f"while running {place_of(stage, labelled[row], block, row)}")
            vars(error)[_FROM_A_TRANSFORM] = True
            raise error
        return results

    return transformed


def came_from_a_transform(error: Exception) -> bool:
    """Whether a gather failed in a function or a decoder, and so not in a source or a `batch`."""
    return _FROM_A_TRANSFORM in vars(error)
