"""`batch`, `padded_batch` and `ragged_batch`."""

from __future__ import annotations

import math
from contextlib import ExitStack
from typing import Any
from weakref import WeakSet

import numpy as np

from feedline._operators.order_checks import warn
from feedline.formats.arguments import integer
from feedline.formats.columns.batching import LeafBatcher, dense_batches, make_batches, ragged_batches
from feedline.formats.columns.blocks import ArrayBlock, Block, ListBlock, Rows, StringBlock
from feedline.formats.columns.failures import first_failures, on_good_rows
from feedline.formats.columns.padding import Padding, refuse_misspelt_keys
from feedline.formats.columns.ragged import Ragged
from feedline.formats.columns.trees import Path, describe_path, leaves, map_leaves, with_leaves
from feedline.iterators.plans.context import Context
from feedline.iterators.plans.kinds import is_impure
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

    @property
    def stacks(self) -> bool:
        """Whether all that it does to arrays is to stack them, which the workers of its input can do."""
        return type(self) is Batch and self.batcher is dense_batches

    def open(self, context: Context, cursor: Cursor) -> Stream:
        upstream = context._replace(batched=(self.input, self.size) if self.stacks else None).open(self.input, cursor)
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
    leaf_batcher = _warning_of_gaps(_typing_empty_lists(batcher, source), source, from_file=block.origins is not None)
    batches = make_batches(block, size, leaf_batcher)
    if isinstance(batcher, Padding):
        refuse_misspelt_keys(batcher.values, batches[0], ())
    return batches


_warned: WeakSet[Node] = WeakSet()


def _warning_of_gaps(batcher: LeafBatcher, source: Node, *, from_file: bool) -> LeafBatcher:
    """Warns, once for `source`, when missing values make an object array of a table's numbers."""

    def batches(block: Block, size: int, path: Path) -> list[Any]:
        made = batcher(block, size, path)
        if (type(block) is ArrayBlock and not block.array.dtype.hasobject) or isinstance(block, StringBlock):
            return made
        if not (from_file or any(isinstance(key, str) for key in path)) or source in _warned:
            return made
        if any(_lost_its_dtype(batch, source, path) for batch in made):
            warn(
                f"{describe_path(path)} has missing values (None), so the batches that hold one have the dtype object, "
                "which a model cannot use, and its dtype may change from batch to batch. Call fill_missing() before "
                "batching, with a value for each column of integers or bools."
            )
            _warned.add(source)
        return made

    return batches


def _lost_its_dtype(batch: Any, source: Node, path: Path) -> bool:
    while isinstance(batch, Ragged):
        batch = batch.values
    if batch.dtype != object or not batch.size or isinstance(batch.flat[0], str | bytes):
        return False
    kinds = set(map(type, batch.flat))
    if kinds == {type(None)}:
        spec = None if is_impure(source) else dict(leaves(declared_spec(source))).get(path)
        return spec is None or isinstance(spec.dtype, np.dtype)
    return type(None) in kinds and all(issubclass(kind, int | float | np.generic | None) for kind in kinds)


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
