"""`batch`, `padded_batch` and `ragged_batch`."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np

from feedline.formats.arguments import integer
from feedline.formats.batching import LeafBatcher, dense_batches, make_batches, ragged_batches
from feedline.formats.blocks import Block, ListBlock, Rows
from feedline.formats.padding import Padding
from feedline.formats.structure import leaves, map_leaves, with_leaves
from feedline.iterators.context import Context
from feedline.iterators.indexed import gather_by_owner
from feedline.iterators.pacing import Pacer
from feedline.iterators.plan import INFINITE, Gather, Node, Operator, node
from feedline.iterators.reader import Reader
from feedline.iterators.specs import TensorSpec, with_first_axis
from feedline.iterators.stream import Cursor, Output, Stream
from feedline.iterators.transforms import join_results


@node
class Batch(Operator):
    size: int
    drop_remainder: bool
    call: str = "batch"
    batcher: LeafBatcher = dense_batches

    @property
    def name(self) -> str:
        return self.call

    def settings(self) -> dict[str, Any]:
        return {"batch_size": self.size} | self.resharded_settings()

    def resharded_settings(self) -> dict[str, Any]:
        padding = self.batcher.settings() if isinstance(self.batcher, Padding) else {}
        return {"drop_remainder": self.drop_remainder} | padding

    def spec(self) -> Any:
        spec = self.input.spec()
        if isinstance(self.batcher, Padding):
            spec = padded_spec(spec, self.batcher)
        elif self.batcher is ragged_batches:
            spec = map_leaves(lambda leaf: TensorSpec(leaf.shape and (None, *leaf.shape[1:]), leaf.dtype), spec)
        return with_first_axis(spec, self.size if self.drop_remainder else None)

    def cardinality(self) -> int:
        count = self.input.cardinality()
        return count if count < 0 else count // self.size if self.drop_remainder else -(-count // self.size)

    def open(self, context: Context, cursor: Cursor) -> Stream:
        upstream = context.open(self.input, cursor)
        return Batching(context, self.name, Reader(upstream, cursor), self.size, self.drop_remainder, self._batched)

    def indexable(self) -> bool:
        return self.input.indexable()

    def gatherer(self, context: Context, resources: ExitStack) -> Gather:
        gather, count = context.gatherer(self.input, resources), self.input.cardinality()

        def batches_at(is_short: int, positions: Rows) -> Block:
            size = count % self.size if is_short else self.size
            return self._batched(gather((positions[:, None] * self.size + np.arange(size)).ravel()), size)

        if count == INFINITE:
            return lambda positions: batches_at(0, positions)
        return lambda positions: gather_by_owner((positions == count // self.size) * 1, positions, batches_at)

    def _batched(self, block: Block, size: int) -> Block:
        return ListBlock(make_batches(block, size, self.batcher))


class Batching(Stream):
    """Cuts its input into groups of `size`. The cursor is the input's, which is what makes a resume elastic."""

    def __init__(
        self,
        context: Context,
        call: str,
        reader: Reader,
        size: int,
        drop_remainder: bool,
        batched: Callable[[Block, int], Block],
    ) -> None:
        super().__init__(context.scope, -(-reader.position // size))
        self._call, self._size, self._drop_remainder, self._batched = call, size, drop_remainder, batched
        self._reader, self._pacer = self._own(reader), Pacer()

    def _produce(self, limit: int) -> Output | None:
        reader, size = self._reader, self._size
        available = reader.fill(self._pacer.start(limit) * size, needed=size)
        count = available - available % size or (0 if self._drop_remainder else available)
        if not count:
            return None
        start, first = self.position, reader.position
        rows, mark = reader.take(count)
        try:
            batches = self._batched(rows, size)
        except Exception:
            batches = None
        if batches is None:
            batches = self._one_by_one(rows)
        self._pacer.finish(batches)
        return batches, lambda position: mark(first + min((position - start) * size, count))

    def _one_by_one(self, rows: Block) -> Block:
        """Finds the batch at fault, so that those before it are delivered."""
        batches: list[Block] = []
        for first in range(0, len(rows), self._size):
            try:
                batches.append(self._batched(rows.slice(first, first + self._size), self._size))
            except Exception as error:
                origin = f", which starts at {place}" if (place := rows.origin(first)) else ""
                error.add_note(f"while running {self._call}() on batch {self.position + len(batches)}{origin}")
                if not batches:
                    raise
                self._fail_next(error)
                break
        return join_results(batches)


def padded_spec(spec: Any, padding: Padding) -> Any:
    shapes = [(leaf, padding.shape_at(path)) for path, leaf in leaves(spec)]
    return with_leaves(spec, [leaf if shape is None else TensorSpec(shape, leaf.dtype) for leaf, shape in shapes])


def make_batch(source: Node, call: str, size: Any, drop_remainder: Any, batcher: LeafBatcher) -> Node:
    return Batch(source, integer("batch_size", size, 1), bool(drop_remainder), call, batcher)
