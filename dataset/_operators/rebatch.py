"""`rebatch`."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable
from itertools import accumulate
from typing import Any

from feedline._operators.unbatch import Unbatch, unbatched
from feedline.formats.arguments import integer
from feedline.formats.columns.batching import dense_batches, make_batches, ragged_batches
from feedline.formats.columns.blocks import Block, ListBlock
from feedline.formats.columns.ragged import Ragged
from feedline.formats.columns.trees import Path, leaves
from feedline.formats.errors import InvalidArgumentError
from feedline.iterators.plans.context import Context
from feedline.iterators.plans.nodes import Node, Operator, node
from feedline.iterators.plans.specs import with_first_axis
from feedline.iterators.runtime.buffering import Buffered
from feedline.iterators.runtime.pacing import Pacer
from feedline.iterators.runtime.stream import Cursor, Output, Stream
from feedline.iterators.stages.expanding import Expanding, Expansion


@node
class Rebatch(Operator):
    # Used in turn.
    sizes: tuple[int, ...]
    drop_remainder: bool

    name = "rebatch"

    def __post_init__(self) -> None:
        self._starts = [0, *accumulate(self.sizes)]

    def settings(self) -> dict[str, Any]:
        return {"batch_size": ", ".join(map(str, self.sizes)), "drop_remainder": self.drop_remainder}

    def spec(self) -> Any:
        is_fixed = self.drop_remainder and len(set(self.sizes)) == 1
        return with_first_axis(Unbatch(self.input).spec(), self.sizes[0] if is_fixed else None)

    def cardinality(self) -> int:
        rows = Unbatch(self.input).cardinality()
        return rows if rows < 0 else self.batches_in(rows, whole=self.drop_remainder)

    def open(self, context: Context, cursor: Cursor) -> Stream:
        return _Rebatching(context, self, cursor)

    def start_of(self, batch: int) -> int:
        cycles, turn = divmod(batch, len(self.sizes))
        return cycles * self._starts[-1] + self._starts[turn]

    def batches_in(self, rows: int, *, whole: bool) -> int:
        cycles, rest = divmod(rows, self._starts[-1])
        begun = cycles * len(self.sizes) + bisect_left(self._starts, rest)
        return begun - (whole and self.start_of(begun) > rows)


class _Rebatching(Stream):
    """Its cursor is that of the rows."""

    def __init__(self, context: Context, stage: Rebatch, cursor: Cursor) -> None:
        self._stage, self._pacer = stage, Pacer()
        self._ragged: set[Path] = set()
        reader = Buffered(Expanding(context, stage, cursor, self._rows), cursor)
        super().__init__(context.scope, stage.batches_in(reader.position, whole=False))
        self._reader = self._own_input(reader)

    def _rows(self, batches: Block) -> Expansion:
        self._ragged |= {path for one in batches.elements() for path, leaf in leaves(one) if isinstance(leaf, Ragged)}
        return unbatched(batches, "rebatch")

    def _like_the_input(self, block: Block, size: int, path: Path) -> list[Any]:
        return (ragged_batches if path in self._ragged else dense_batches)(block, size, path)

    def _produce(self, limit: int) -> Output | None:
        stage, reader, start, first = self._stage, self._reader, self.position, self._reader.position
        needed = stage.start_of(start + 1) - first
        available = reader.fill(stage.start_of(start + self._pacer.start(limit)) - first, needed)
        stop = stage.batches_in(first + available, whole=stage.drop_remainder or available >= needed)
        if stop <= start:
            return None
        rows, mark = reader.take(count := min(stage.start_of(stop) - first, available))
        batches: list[Any] = []
        try:
            for number in range(start, stop):
                part = rows.slice(stage.start_of(number) - first, min(stage.start_of(number + 1) - first, count))
                batches += make_batches(part, len(part), self._like_the_input)
        except Exception as error:
            error.add_note(f"while running rebatch() on batch {start + len(batches)}")
            if not batches:
                raise
            self._fail_next(error)
        self._pacer.finish(block := ListBlock(batches))
        return block, lambda position: mark(min(stage.start_of(position), first + count))


def make_rebatch(source: Node, batch_size: Any, drop_remainder: Any) -> Node:
    is_several = isinstance(batch_size, Iterable) and getattr(batch_size, "shape", None) != ()
    sizes = tuple(integer("batch_size", size, 1) for size in (batch_size if is_several else [batch_size]))
    if not sizes:
        raise InvalidArgumentError("batch_size must be an integer, or a list of at least one")
    return Rebatch(source, sizes, bool(drop_remainder))
