"""`sliding_window`."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from feedline._operators.window import Windows
from feedline.formats.arguments import integer
from feedline.formats.columns.batching import dense_batches, make_batches, split_keys
from feedline.formats.columns.blocks import ArrayBlock, Block, ListBlock, Rows, StructBlock
from feedline.formats.columns.failures import failures_of, first_failures, on_good_rows
from feedline.formats.columns.stacking import stack, types_of
from feedline.formats.columns.trees import Path
from feedline.formats.columns.unbatching import as_columns, as_kept
from feedline.iterators.plans.context import Context
from feedline.iterators.plans.nodes import Gather, Node, RandomAccess, node
from feedline.iterators.plans.specs import with_first_axis


@node
class SlidingWindow(Windows):
    name = "sliding_window"

    def settings(self) -> dict[str, Any]:
        return {"size": self.size, "shift": self.shift}

    def spec(self) -> Any:
        return with_first_axis(self.input.spec(), self.size)

    def cut(self, rows: Block, count: int) -> Block:
        return _windows(rows, np.arange(count) * self.shift, self.size, ())

    def random_access(self) -> RandomAccess | None:
        return self.input.random_access() and RandomAccess(self._gatherer)

    def _gatherer(self, context: Context, resources: ExitStack) -> Gather:
        gather = context.gatherer(self.input, resources)

        def windows_at(positions: Rows) -> Block:
            # Windows that overlap share the work on their rows.
            wanted, places = np.unique(_rows_of(positions * self.shift, self.size), return_inverse=True)
            rows, places = gather(wanted), places.reshape(len(positions), self.size)
            failures = first_failures(failures_of(rows)[places]) if rows.failures is not None else None

            def cut(chosen: Rows) -> Block:
                return _windows(rows.take(places[chosen].ravel()), np.arange(len(chosen)) * self.size, self.size, ())

            return on_good_rows(np.full(len(positions), None) if failures is None else failures, cut)

        return windows_at


def _rows_of(starts: Rows, size: int) -> Rows:
    return (starts[:, None] + np.arange(size)).ravel()


def _windows(block: Block, starts: Rows, size: int, path: Path) -> Block:
    """`starts` are evenly spaced from 0. Numbers are not copied until a window or a batch of them is handed out."""
    block = block.resolve()
    if (parts := split_keys(block, path)) is not None and parts[1]:
        pairs = zip(parts[0].keys, parts[1], strict=True)
        return StructBlock(parts[0], [_windows(child, starts, size, (*path, key)) for key, child in pairs])
    block = _as_numbers(as_columns(block))
    if isinstance(block, ArrayBlock) and block.array.dtype.kind != "O":
        every = np.moveaxis(sliding_window_view(block.array, size, axis=0), -1, 1)
        return ArrayBlock(every[: starts[-1] + 1 : starts[1] if len(starts) > 1 else 1])
    return ListBlock(make_batches(as_kept(block).take(_rows_of(starts, size)), size, dense_batches, path))


def _as_numbers(block: Block) -> Block:
    """Python's numbers as one array, where each window of them would have its dtype."""
    if isinstance(block, ListBlock) and types_of(block.items) in ({int}, {float}, {bool}):
        array = stack(block.items)
        return ArrayBlock(array) if array.dtype.kind in "bif" else block
    return block


def make_sliding_window(source: Node, size: Any, shift: Any) -> Node:
    return SlidingWindow(source, integer("size", size, 1), integer("shift", shift, 1), 1, True)
