"""`filter(vectorized=True)`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline._operators.filter import Filter
from feedline.formats.columns.batching import dense_batches, make_batches, ragged_batches, split_keys
from feedline.formats.columns.blocks import ArrayBlock, Block, ListBlock, Rows, in_turns, join_results, object_array
from feedline.formats.columns.failures import until_failure
from feedline.formats.columns.stacking import types_of
from feedline.formats.columns.trees import Path, branch_of, leaves
from feedline.formats.columns.unbatching import as_kept
from feedline.formats.errors import InvalidArgumentError
from feedline.iterators.plans.context import Context
from feedline.iterators.plans.kinds import is_impure
from feedline.iterators.plans.nodes import node
from feedline.iterators.probing import declared_spec
from feedline.iterators.runtime.stream import Chunk, Cursor, Stream
from feedline.iterators.runtime.transforms import Outcome, WholeBlockError, call_with, not_the_end
from feedline.iterators.stages.calls import Calls, unpair
from feedline.iterators.stages.selecting import Selecting
from feedline.iterators.workers.dispatch import Dispatcher


@node
class VectorizedFilter(Filter):
    def details(self) -> dict[str, Any]:
        return super().details() | {"vectorized": True}

    def open(self, context: Context, cursor: Cursor) -> Stream:
        spec = None if is_impure(self.input) else declared_spec(self.input)
        lists = {path for path, leaf in leaves(spec) if leaf and leaf.shape and leaf.shape[0] is None}
        verdicts = _Verdicts(self.predicate, lists)

        def judged(at: Cursor) -> Stream:
            return Calls(context, self, at, lambda _: Dispatcher(context, self, verdicts), paired=True)

        return Selecting(context, cursor, judged, _chosen)


def _chosen(chunk: Chunk) -> tuple[Block, Rows]:
    elements, verdicts = unpair(chunk.block)
    return elements, np.flatnonzero(verdicts.columns()[0])


@dataclass(eq=False)
class _Verdicts:
    """A transform. `lists` has the leaves that are declared to vary in length."""

    predicate: Callable[..., Any]
    lists: set[Path]

    def __call__(self, block: Block, labels: Sequence[int]) -> Outcome:
        block = as_kept(block.resolve())
        misfits: list[Exception] = []

        def judge(start: int, stop: int) -> Block:
            rows = block if stop - start == len(block) else block.slice(start, stop)
            if len(groups := _by_keys(rows)) == 1:
                return self._judge(rows, misfits)
            return in_turns([self._judge(rows.take(group), misfits) for group in groups], np.concatenate(groups))

        pieces, error = until_failure(judge, 0, len(block))
        return (ListBlock([]), misfits[0]) if misfits else (join_results(pieces), error and not_the_end(error))

    def _judge(self, rows: Block, misfits: list[Exception]) -> Block:
        """A wrong kind of result is no row's fault, so it is noted and not raised."""
        result = call_with(self.predicate, self._batch(rows, ()))
        verdicts = np.asarray(result)
        if verdicts.shape == (len(rows),) and verdicts.dtype.kind in "biuO":
            return ArrayBlock(verdicts.astype(bool))
        found = f"{verdicts.dtype} of shape {verdicts.shape}" if verdicts.ndim else f"{result!r:.80}"
        misfits.append(
            WholeBlockError(
                f"A vectorized filter must return one bool for each row, but for {len(rows)} it gave {found}"
            )
        )
        return ArrayBlock(np.zeros(len(rows), bool))

    def _batch(self, block: Block, path: Path) -> Any:
        """A column that `batch` would refuse must not stop a predicate that may never look at it."""
        with suppress(InvalidArgumentError):
            if (parts := split_keys(block, path)) is not None:
                branch, children = parts
                return branch.build(
                    [self._batch(child, (*path, key)) for key, child in zip(branch.keys, children, strict=True)]
                )
            if path not in self.lists and not (isinstance(block, ListBlock) and list in types_of(block.items)):
                with suppress(InvalidArgumentError):
                    return make_batches(block, len(block), dense_batches, path)[0]
            return make_batches(block, len(block), ragged_batches, path)[0]
        return object_array(block.elements())


def _by_keys(block: Block) -> list[Any]:
    """The rows of each structure, since rows of JSON may differ in their keys."""
    if not isinstance(block, ListBlock):
        return [range(len(block))]
    groups = defaultdict(list)
    for row, item in enumerate(block.items):
        groups[branch_of(item)].append(row)
    return list(map(np.array, groups.values()))
