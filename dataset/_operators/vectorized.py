"""`map(vectorized=True)`: calling a function on batches, of `batch_size` or of whatever size is at hand."""

from __future__ import annotations

from bisect import bisect
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline.formats.columns.batching import dense_batches, make_batches
from feedline.formats.columns.blocks import ArrayBlock, Block, ListBlock, StringBlock, StructBlock, join_results
from feedline.formats.columns.stacking import types_of
from feedline.formats.columns.trees import leaves
from feedline.formats.columns.unbatching import as_columns, as_kept, rows_of
from feedline.formats.errors import InvalidArgumentError
from feedline.iterators.runtime.aliasing import secured
from feedline.iterators.runtime.transforms import Outcome, WholeBlockError, call_with, not_the_end

# These share a batch without changing one another.
_KEPT_AS_OBJECTS = frozenset({str, bytes, type(None)})


@dataclass(eq=False)
class Vectorized:
    function: Callable[..., Any]
    batch_size: int | None = None

    def __call__(self, block: Block, labels: Sequence[int]) -> Outcome:
        # A batch that fails is tried again, so the function must not change the block itself.
        block = as_kept(as_columns(block))
        if _is_uniform(block):
            return self._in_batches(block)
        elements, first_error, stop = block.elements(), None, len(block)
        results, places = [], []
        for group in _alike_rows(elements):
            # Rows after a failure are not wanted.
            rows = group[: bisect(group, stop)]
            result, error = self._in_batches(ListBlock([elements[row] for row in rows]))
            if error is not None:
                first_error, stop = error, rows[len(result)]
            results.append(result)
            places += rows[: len(result)]
        return join_results(results).take(np.argsort(places)[:stop]), first_error

    def _in_batches(self, block: Block) -> Outcome:
        pieces: list[Block] = []
        size = self.batch_size or len(block) or 1
        for start in range(0, len(block), size):
            if (error := self._apply(block.slice(start, start + size), pieces)) is not None:
                return join_results(pieces), error
        return join_results(pieces), None

    def _apply(self, block: Block, pieces: list[Block]) -> Exception | None:
        """Halves a batch that fails, to find the row at fault and keep those before it."""
        try:
            result = secured([call_with(self.function, make_batches(block, len(block), dense_batches)[0])])
        except Exception as error:
            if len(block) == 1:
                return not_the_end(error)
        else:
            return _append_rows(result, len(block), pieces)
        middle = len(block) // 2
        return self._apply(block.slice(0, middle), pieces) or self._apply(block.slice(middle, len(block)), pieces)


def _append_rows(result: Any, expected: int, pieces: list[Block]) -> Exception | None:
    try:
        rows = rows_of(result, "A vectorized map")
    except InvalidArgumentError as error:
        return WholeBlockError(*error.args)
    if len(rows) != expected:
        return WholeBlockError(
            f"A vectorized map must return one row for each it gets, but it returned {len(rows)} for {expected}. "
            "To drop elements, use filter."
        )
    pieces.append(rows)
    return None


def _alike_rows(elements: list[Any]) -> Iterable[list[int]]:
    """The rows of each structure, dtype and shape, wherever they lie. No row is promoted by its neighbours."""
    groups: defaultdict[Any, list[int]] = defaultdict(list)
    for row, element in enumerate(elements):
        groups[_signature(element)].append(row)
    return groups.values()


def _is_uniform(block: Block) -> bool:
    if isinstance(block, StructBlock):
        return all(map(_is_uniform, block.children))
    if isinstance(block, ListBlock):
        kinds = types_of(block.items)
        return kinds <= _KEPT_AS_OBJECTS or (
            len(kinds) == 1 and issubclass(kinds.pop(), int | float | str | bytes | np.number)
        )
    return isinstance(block, StringBlock) or (isinstance(block, ArrayBlock) and block.array.dtype.kind != "O")


def _signature(element: Any) -> Any:
    return tuple([(path, _leaf_signature(leaf)) for path, leaf in leaves(element)])


def _leaf_signature(leaf: Any) -> Any:
    if type(leaf) in _KEPT_AS_OBJECTS:
        return object
    if isinstance(leaf, list):
        return len(leaf), frozenset(_leaf_signature(item) if isinstance(item, list) else type(item) for item in leaf)
    shape, dtype = getattr(leaf, "shape", None), getattr(leaf, "dtype", None)
    return type(leaf), *[part if isinstance(part, Hashable) else repr(part) for part in (shape, dtype)]
