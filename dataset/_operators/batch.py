"""`batch`, `padded_batch` and `ragged_batch`."""

from __future__ import annotations

import math
from contextlib import ExitStack
from typing import Any

import numpy as np

from feedline.formats.arguments import integer
from feedline.formats.columns.batching import LeafBatcher, dense_batches, make_batches, ragged_batches
from feedline.formats.columns.blocks import Block, ListBlock, Rows
from feedline.formats.columns.failures import first_failures, on_good_rows
from feedline.formats.columns.padding import Padding, refuse_misspelt_keys
from feedline.formats.columns.ragged import Ragged
from feedline.formats.columns.trees import Path, leaves, map_leaves, with_leaves
from feedline.iterators.plans.context import Context
from feedline.iterators.plans.nodes import INFINITE, Gather, Node, Operator, RandomAccess, node
from feedline.iterators.plans.specs import TensorSpec, with_first_axis
from feedline.iterators.probing import declared_spec
from feedline.iterators.runtime.buffering import Buffered
from feedline.iterators.runtime.stream import Cursor, Stream
from feedline.iterators.stages.batching import Batching
from feedline.iterators.stages.indexed import gather_by_owner


@node
class Batch(Operator):
    size: int
    drop_remainder: bool
    name: str = "batch"
    batcher: LeafBatcher = dense_batches

    resizable = ("batch_size",)

    def settings(self) -> dict[str, Any]:
        padding = self.batcher.settings() if isinstance(self.batcher, Padding) else {}
        return {"batch_size": self.size, "drop_remainder": self.drop_remainder} | padding

    def spec(self) -> Any:
        spec = self.input.spec()
        if isinstance(self.batcher, Padding):
            spec = padded_spec(spec, self.batcher)
        elif self.batcher is ragged_batches:
            spec = _with_open_length(spec)
        return with_first_axis(spec, self.size if self.drop_remainder else None)

    def cardinality(self) -> int:
        count = self.input.cardinality()
        return count if count < 0 else count // self.size if self.drop_remainder else -(-count // self.size)

    def open(self, context: Context, cursor: Cursor) -> Stream:
        upstream = context.open(self.input, cursor)
        return Batching(context, self.name, Buffered(upstream, cursor), self.size, self.drop_remainder, self._batched)

    def random_access(self) -> RandomAccess | None:
        return self.input.random_access() and RandomAccess(self._gatherer)

    def _gatherer(self, context: Context, resources: ExitStack) -> Gather:
        def ask_for_multiple(rows: int) -> None:
            context.ask_for_multiple(rows // math.gcd(rows, self.size))

        gather = context._replace(ask_for_multiple=ask_for_multiple).gatherer(self.input, resources)
        count = self.input.cardinality()

        def batches_at(is_short: int, positions: Rows) -> Block:
            size = count % self.size if is_short else self.size
            rows = gather(_rows_of_batches(positions, self.size, size))

            def batches(chosen: Rows) -> Block:
                whole = len(chosen) == len(positions)
                return self._batched(rows if whole else rows.take(_rows_of_batches(chosen, size, size)), size)

            if rows.failures is None:
                return on_good_rows(np.full(len(positions), None), batches)
            return on_good_rows(first_failures(rows.failures.reshape(-1, size)), batches)

        if count == INFINITE:
            return lambda positions: batches_at(0, positions)
        return lambda positions: gather_by_owner((positions == count // self.size) * 1, positions, batches_at)

    def _batched(self, block: Block, size: int) -> Block:
        return ListBlock(batches_of(block, size, self.batcher, self.input))


def _rows_of_batches(numbers: Rows, stride: int, size: int) -> Rows:
    return (numbers[:, None] * stride + np.arange(size)).ravel()


def batches_of(block: Block, size: int, batcher: LeafBatcher, source: Node) -> list[Any]:
    """`make_batches` for elements of `source`, with what needs more than one leaf to see."""
    batches = make_batches(block, size, _typing_empty_lists(batcher, source))
    if isinstance(batcher, Padding):
        refuse_misspelt_keys(batcher.values, batches[0], ())
    return batches


def _typing_empty_lists(batcher: LeafBatcher, source: Node) -> LeafBatcher:
    """Gives the dtype that `source` declares to a batch of only empty lists, which has none of its own."""

    def batches(block: Block, size: int, path: Path) -> list[Any]:
        made = batcher(block, size, path)
        if not isinstance(block, ListBlock):
            return made
        for number, batch in enumerate(made):
            lists = block.items[number * size : (number + 1) * size] if batch.dtype == np.float64 else [None]
            if all(type(item) is list and not item for item in lists):
                made[number] = _retyped(batch, dict(leaves(declared_spec(source))).get(path))
        return made

    return batches


def _retyped(batch: Any, spec: TensorSpec | None) -> Any:
    """Padding other than zeros has decided the dtype already."""
    if spec is None:
        return batch
    dtype = spec.dtype if isinstance(spec.dtype, np.dtype) else np.dtype(object)
    if isinstance(batch, Ragged):
        return Ragged(np.empty(0, dtype), batch.offsets)
    return batch if batch.any() or (batch.size and dtype.kind == "O") else batch.astype(dtype)


def _with_open_length(spec: Any) -> Any:
    return map_leaves(lambda leaf: TensorSpec(leaf.shape and (None, *leaf.shape[1:]), leaf.dtype), spec)


def padded_spec(spec: Any, padding: Padding) -> Any:
    if padding.multiple_of > 1:
        spec = _with_open_length(spec)
    shapes = [(leaf, padding.shape_at(path)) for path, leaf in leaves(spec)]
    return with_leaves(spec, [leaf if shape is None else TensorSpec(shape, leaf.dtype) for leaf, shape in shapes])


@node
class Lists(Batch):
    """`batch` that gives plain lists of elements."""

    def _batched(self, block: Block, size: int) -> Block:
        elements = self._elements(block)
        return ListBlock([elements[start : start + size] for start in range(0, len(elements), size)])

    def _elements(self, block: Block) -> list[Any]:
        return block.elements()


def make_batch(source: Node, call: str, size: Any, drop_remainder: Any, batcher: LeafBatcher) -> Node:
    return Batch(source, integer("batch_size", size, 1), bool(drop_remainder), call, batcher)
