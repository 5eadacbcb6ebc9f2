"""Running a transform over a stage's input. Every stage that calls users' code is built on it."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from feedline.formats.columns.batching import split_keys
from feedline.formats.columns.blocks import Block, Rows, StructBlock
from feedline.formats.columns.failures import NOT_RUN, Failure, failures_of, good_rows, with_failures
from feedline.formats.columns.trees import Branch
from feedline.formats.errors import WorkerError
from feedline.iterators.plans.context import Context
from feedline.iterators.plans.kinds import Elementwise
from feedline.iterators.plans.nodes import Gather, Operator, RandomAccess
from feedline.iterators.runtime.stream import Chunk, Cursor, Labels, Mark, Output, Stream
from feedline.iterators.runtime.transforms import EachElement, OverBudget, Result, Transform, WholeBlockError
from feedline.iterators.workers.dispatch import Dispatcher, Dispatching

PAIR = Branch(tuple, (0, 1))


class DroppingCursor(NamedTuple):
    position: int = 0
    input: Cursor = None
    dropped: int = 0


class Calls(Stream):
    """Gives the results of a dispatcher, or with `paired`, a block of the inputs and the results.

    The cursor is the input's, and under `ignore_errors` a `DroppingCursor`. The dispatcher also runs the `earlier`
    stages, which lie just before `stage`.
    """

    def __init__(
        self,
        context: Context,
        stage: Operator,
        cursor: Cursor,
        make_dispatcher: Callable[[Labels], Dispatching],
        *,
        paired: bool = False,
        earlier: Sequence[Operator] = (),
    ) -> None:
        self._context, self._stages, self._paired = context, [*earlier, stage], paired
        saved = DroppingCursor(*cursor or ()) if context.tolerances else DroppingCursor(input=cursor)
        upstream = context.open(self._stages[0].input, saved.input)
        super().__init__(context.scope, saved.position if context.tolerances else upstream.position)
        self._upstream, self._dropped, self.labels = self._own_input(upstream), saved.dropped, upstream.labels
        self._dispatcher = self._own(make_dispatcher(upstream.labels))

    def discard(self, count: int) -> Mark | None:
        if self._context.tolerances or self._upstream.position != self.position:
            return super().discard(count)
        mark = self._upstream.discard(count)
        self.position = self._upstream.position
        return mark

    def at_hand(self) -> int:
        # Making up for a row that is dropped, or filling a function's batch, would read on.
        is_exact = not self._context.tolerances and self._dispatcher.multiple == 1
        return self.surplus + (self._upstream.at_hand() if is_exact else 0)

    def _produce(self, limit: int) -> Output | None:
        while work := self._dispatcher.next(self._upstream, limit):
            chunk, result = work
            if not result.failures and not self._context.tolerances:
                return self._with_inputs(chunk.block, result.block), chunk.mark
            if output := self._past_failures(chunk, result):
                return output
            if self._failure is not None:
                raise self._failure[0]
        return None

    def _past_failures(self, chunk: Chunk, result: Result) -> Output | None:
        """Drops the failures that it may, and ends the chunk at the first that it may not."""
        context, failures = self._context, failures_of(chunk.block)
        dropped: list[int] = []
        for row, error in result.failures:
            label = self._upstream.labels.of(chunk.start + row)
            failure = _failure(_at_fault(self._stages, result, error), error, label, chunk.block, row)
            if not context.drops(failure, self._dropped + len(dropped)):
                self._fail_next(failure.to_raise())
                failures = failures[:row]
                break
            failures[row] = failure
            dropped.append(row)
        dropped_before, self._dropped, rows = self._dropped, self._dropped + len(dropped), good_rows(failures)
        inputs = chunk.block if len(rows) == len(chunk.block) else chunk.block.take(rows)
        block = self._with_inputs(inputs, result.block.slice(0, len(rows)))
        if context.keeps_failures:
            block, rows = with_failures(block, failures), np.arange(len(failures))
        if not len(rows):
            return None
        start, first, upstream_mark = self.position, chunk.start, chunk.mark

        def mark(position: int) -> Cursor:
            row = int(rows[position - start - 1])
            return DroppingCursor(position, upstream_mark(first + row + 1), dropped_before + bisect_right(dropped, row))

        return block, mark if context.tolerances else upstream_mark

    def _with_inputs(self, inputs: Block, results: Block) -> Block:
        return (StructBlock(PAIR, [inputs, results]) if self._paired else results).located(inputs.origins)


def paired_calls(context: Context, stage: Operator, cursor: Cursor, function: Callable[..., Any]) -> Calls:
    """Each element beside what `function` gives for it. `unpair` takes the blocks apart."""
    return Calls(context, stage, cursor, lambda _: Dispatcher(context, stage, EachElement(function)), paired=True)


def unpair(block: Block) -> tuple[Block, Block]:
    """Blocks of unlike layouts that were joined have become a list of pairs."""
    parts = split_keys(block)
    assert parts is not None
    inputs, results = parts[1]
    return inputs.located(block.origins), results


class Transforming(Elementwise):
    """An operator that a transform defines. It gets workers, `ignore_errors` and random access from here."""

    def transform(self, context: Context, labels: Labels) -> Transform:
        raise NotImplementedError

    def dispatcher(self, context: Context, labels: Labels) -> Dispatcher:
        return Dispatcher(context, self, self.transform(context, labels))

    def fused(self) -> list[Transforming]:
        """The stages just before it that its dispatcher can run in the same job, in order."""
        return []

    def fused_in(self, context: Context) -> list[Transforming]:
        return self.fused() if context.may_fuse else []

    def open(self, context: Context, cursor: Cursor) -> Stream:
        return Calls(context, self, cursor, partial(self.dispatcher, context), earlier=self.fused_in(context))

    def random_access(self) -> RandomAccess | None:
        access = self.input.random_access()
        return access and RandomAccess(partial(self._gatherer, access.labels), access.labels)

    def _gatherer(self, labels: Labels, context: Context, resources: ExitStack) -> Gather:
        stages = [*self.fused_in(context), self]
        gather = context.gatherer(stages[0].input, resources)
        dispatcher = resources.enter_context(closing(self.dispatcher(context._replace(ahead=False), labels)))
        context.ask_for_multiple(dispatcher.multiple)

        def transformed(positions: Rows) -> Block:
            block, labelled = gather(positions), labels.of(positions)
            result = dispatcher.run(block, labelled)
            if dispatcher.is_short_of_work(len(block)):
                context.ask_for_more(dispatcher.byte_budget)
            if not result.failures and block.failures is None:
                return result.block.located(block.origins)
            failures, end = failures_of(block), len(block)
            for row, error in result.failures:
                left = isinstance(error, OverBudget)
                suspects = _at_fault(stages, result, error)
                failures[row] = NOT_RUN if left else _failure(suspects, error, labelled[row], block, row)
                if left or not any(tolerance.covers(error) for tolerance in context.tolerances):
                    end = row
                    break
            rows = good_rows(failures[:end])
            return with_failures(result.block.slice(0, len(rows)).located(block.take(rows).origins), failures)

        return transformed


def _at_fault(stages: Sequence[Operator], result: Result, error: Exception) -> Sequence[Operator]:
    """Of the stages of one job, that of the first failure. Any of them may have killed a worker."""
    failed = [stages[step.number] for step in result.steps if step.failed]
    return failed[:1] if failed and not isinstance(error, WorkerError) else stages


def _failure(suspects: Sequence[Operator], error: Exception, label: int, block: Block, row: int) -> Failure:
    origin = block.slice(row, row + 1).origin(0)
    calls = " or ".join(f"{stage.name}({stage.details().get('function', '')})" for stage in suspects)
    return Failure(error, f"{calls} on element {label}" + (f" ({origin})" if origin else ""))


def measured(size: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    """What a user's function gives as the size of an element."""
    if size is len and isinstance(arguments[0], dict):
        raise WholeBlockError(
            f"len would count the keys of an element, which are {list(arguments[0])}. Pass a function that measures "
            "one of their values, such as lambda row: len(row[key])."
        )
    return size(*arguments)
