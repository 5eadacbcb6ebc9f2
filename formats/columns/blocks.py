"""Blocks: runs of elements held as columns, so that Python is paid per block and not per element.

A block is never changed once made. `elements` hands out values that the receiver may change.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from feedline.formats.columns.origins import NO_ORIGIN, origin_text
from feedline.formats.columns.ragged import Ragged
from feedline.formats.columns.sizes import mean_size, size_of
from feedline.formats.columns.trees import Branch, branch_of, copy_values

Array = NDArray[Any]
Rows = NDArray[np.int64]

# Small enough to stay in the processor's cache between stages, large enough to hide Python's cost per block.
BLOCK_BYTES = 1 << 20


class Block:
    """Not an `ABC`, whose `isinstance` is several times slower. That is asked of every column of every block."""

    # For rows that come from a file, which file and record: see `pack_origins`.
    origins: Rows | None = None
    # Only a `PartialBlock` has any.
    failures: Array | None = None

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def _slice(self, start: int, stop: int) -> Block: ...

    @abstractmethod
    def _take(self, rows: Rows) -> Block: ...

    @abstractmethod
    def elements(self) -> list[Any]:
        """A new list of the elements, as users see them."""

    @abstractmethod
    def nbytes(self) -> int:
        """A quick estimate of the memory that the elements need."""

    def layout(self) -> object:
        """Blocks with equal layouts are joined by `_join`."""
        return type(self)

    def columns(self) -> list[Array]:
        """The contents as arrays with one row per element."""
        return [object_array(self.elements())]

    def _join(self, blocks: Sequence[Self]) -> Block:
        """`blocks`, which have this layout, end to end."""
        return _as_objects(blocks)

    def _join_unlike(self, blocks: Sequence[Block]) -> Block | None:
        """`blocks`, which include this one, end to end. None if they must become Python objects for that."""
        return None

    def resolve(self) -> Block:
        """The same elements, in a block that is not a `Selection`."""
        return self

    def detached(self) -> Block:
        """The same elements, in a block that keeps no larger one alive."""
        return self

    def slice(self, start: int, stop: int) -> Block:
        part = self._slice(start, stop)
        return part if self.origins is None else part.located(self.origins[start:stop])

    def take(self, rows: Rows) -> Block:
        part = self._take(rows)
        return part if self.origins is None else part.located(self.origins[rows])

    def located(self, origins: Rows | None) -> Self:
        """Gives its origins to a block that was just made."""
        self.origins = origins
        return self

    def origin(self, row: int) -> str | None:
        """The file and record that `row` came from, where that is known."""
        return None if self.origins is None else origin_text(int(self.origins[row]))


class ArrayBlock(Block):
    """Elements are the slices of an array's first axis."""

    def __init__(self, array: Array) -> None:
        self.array = array

    def __len__(self) -> int:
        return len(self.array)

    def _slice(self, start: int, stop: int) -> Block:
        return ArrayBlock(self.array[start:stop])

    def _take(self, rows: Rows) -> Block:
        # `take` is the quicker, but it first copies the whole of an array that is not contiguous.
        array = self.array
        return ArrayBlock(array.take(rows, axis=0) if array.flags.c_contiguous else array[rows])

    def elements(self) -> list[Any]:
        if self.array.dtype.kind in "OV":
            return [copy_values(item) for item in self.array.copy()]
        if self.array.ndim > 1:
            return [row.copy() for row in self.array]
        return list(self.array)

    def nbytes(self) -> int:
        array = self.array
        return array.size * mean_size(array.reshape(-1)) if array.dtype.kind == "O" else array.nbytes

    def layout(self) -> object:
        return (ArrayBlock, self.array.dtype, self.array.shape[1:])

    def columns(self) -> list[Array]:
        return [self.array]

    def _join(self, blocks: Sequence[Self]) -> Block:
        return ArrayBlock(np.concatenate([block.array for block in blocks]))


class SpareBlock(ArrayBlock):
    """An array that nothing else will read, so that large batches may be parts of it and need not be copied."""

    def _slice(self, start: int, stop: int) -> Block:
        return SpareBlock(self.array[start:stop])


class StringBlock(Block):
    """Elements are `bytes` or `str`, in an object array."""

    def __init__(self, strings: Array, origins: Rows | None = None) -> None:
        self.strings, self.origins = strings, origins

    def __len__(self) -> int:
        return len(self.strings)

    def _slice(self, start: int, stop: int) -> Block:
        return StringBlock(self.strings[start:stop])

    def _take(self, rows: Rows) -> Block:
        return StringBlock(self.strings[rows])

    def elements(self) -> list[Any]:
        strings: list[Any] = self.strings.tolist()
        return strings

    def nbytes(self) -> int:
        return len(self) * mean_size(self.strings)

    def columns(self) -> list[Array]:
        return [self.strings]

    def _join(self, blocks: Sequence[Self]) -> Block:
        return StringBlock(np.concatenate([block.strings for block in blocks]))

    def _join_unlike(self, blocks: Sequence[Any]) -> Block | None:
        return StringBlock._join(self, blocks) if all(isinstance(block, StringBlock) for block in blocks) else None


class RaggedBlock(Block):
    """Elements are arrays whose first axis varies in length."""

    def __init__(self, ragged: Ragged) -> None:
        self.ragged = ragged

    def __len__(self) -> int:
        return len(self.ragged)

    def _slice(self, start: int, stop: int) -> Block:
        return RaggedBlock(self.ragged[start:stop])

    def _take(self, rows: Rows) -> Block:
        return RaggedBlock(self.ragged[rows])

    def elements(self) -> list[Any]:
        return [row.copy() for row in self.ragged]

    def nbytes(self) -> int:
        return size_of(self.ragged)

    def layout(self) -> object:
        return (RaggedBlock, self.ragged.dtype, self.ragged.shape[1:])

    def _join(self, blocks: Sequence[Self]) -> Block:
        return RaggedBlock(Ragged._join([block.ragged for block in blocks]))


class ListBlock(Block):
    """Elements are any Python values, such as the results of a user's function."""

    def __init__(self, items: list[Any]) -> None:
        self.items = items
        self._nbytes = -1

    def __len__(self) -> int:
        return len(self.items)

    def _slice(self, start: int, stop: int) -> Block:
        return type(self)(self.items[start:stop])

    def _take(self, rows: Rows) -> Block:
        items = self.items
        return type(self)([items[row] for row in rows.tolist()])

    def elements(self) -> list[Any]:
        return self.items.copy()

    def nbytes(self) -> int:
        if self._nbytes < 0:
            self._nbytes = len(self) * mean_size(self.items)
        return self._nbytes

    def _join(self, blocks: Sequence[Self]) -> Block:
        return type(self)([item for block in blocks for item in block.items])


class KeptBlock(ListBlock):
    """Python values that will be handed out again, as from a cache. Each receiver gets its own copy."""

    def elements(self) -> list[Any]:
        return [copy_values(item) for item in self.items]


class StructBlock(Block):
    """Elements are tuples or dicts, with one block for each key. There is at least one key."""

    def __init__(self, branch: Branch, children: Sequence[Block]) -> None:
        self.branch = branch
        self.children = children
        self._nbytes = -1

    def __len__(self) -> int:
        return len(self.children[0])

    def _slice(self, start: int, stop: int) -> Block:
        return StructBlock(self.branch, [child._slice(start, stop) for child in self.children])

    def _take(self, rows: Rows) -> Block:
        return StructBlock(self.branch, [child._take(rows) for child in self.children])

    def elements(self) -> list[Any]:
        return self.branch.build_rows([child.elements() for child in self.children])

    def nbytes(self) -> int:
        # Every stage asks, and a table may have thousands of columns.
        if self._nbytes < 0:
            self._nbytes = sum([child.nbytes() for child in self.children])
        return self._nbytes

    def detached(self) -> Block:
        return StructBlock(self.branch, [child.detached() for child in self.children]).located(self.origins)

    def layout(self) -> object:
        return (self.branch, [child.layout() for child in self.children])

    def columns(self) -> list[Array]:
        return [column for child in self.children for column in child.columns()]

    def _join(self, blocks: Sequence[Self]) -> Block:
        per_key = zip(*[block.children for block in blocks], strict=True)
        return StructBlock(self.branch, [children[0]._join(children) for children in per_key])

    def _join_unlike(self, blocks: Sequence[Any]) -> Block | None:
        if not all(isinstance(block, StructBlock) and block.branch == self.branch for block in blocks):
            return None
        per_key = zip(*[block.children for block in blocks], strict=True)
        return StructBlock(self.branch, list(map(concatenate, per_key)))


class Selection(Block):
    """Rows of a source that stays in memory. A shuffle moves the row numbers, and the data is gathered once."""

    def __init__(self, source: Block, rows: Rows) -> None:
        self.source = source
        self.rows = rows
        if source.origins is not None:
            self.origins = source.origins[rows]

    def __len__(self) -> int:
        return len(self.rows)

    def _slice(self, start: int, stop: int) -> Block:
        return Selection(self.source, self.rows[start:stop])

    def _take(self, rows: Rows) -> Block:
        return Selection(self.source, self.rows[rows])

    def elements(self) -> list[Any]:
        return self.resolve().elements()

    def nbytes(self) -> int:
        return len(self) * self.source.nbytes() // len(self.source)

    def layout(self) -> object:
        return (Selection, id(self.source))

    def _join(self, blocks: Sequence[Self]) -> Block:
        return Selection(self.source, np.concatenate([block.rows for block in blocks]))

    def resolve(self) -> Block:
        return self.source.take(self.rows)

    def detached(self) -> Block:
        return self.resolve() if 2 * len(self) < len(self.source) else self


def concatenate(blocks: Sequence[Block]) -> Block:
    """`blocks` end to end. A column whose parts are unlike becomes Python objects, so that no dtype changes."""
    if len(blocks) == 1:
        return blocks[0]
    if not _alike(blocks):
        blocks = [block.resolve() for block in blocks]
        if not _alike(blocks):
            return _joined_unlike(blocks).located(_origins(blocks))
    return blocks[0]._join(blocks).located(_origins(blocks))


def _joined_unlike(blocks: Sequence[Block]) -> Block:
    if failed := [block for block in blocks if block.failures is not None]:
        return failed[0]._join(blocks)
    for one_of_its_kind in {type(block): block for block in blocks}.values():
        if (joined := one_of_its_kind._join_unlike(blocks)) is not None:
            return joined
    return _as_objects(blocks)


def _as_objects(blocks: Sequence[Block]) -> Block:
    return ListBlock([element for block in blocks for element in block.elements()])


def join_results(pieces: Iterable[Block]) -> Block:
    """`concatenate` for any number of blocks, which may be empty."""
    return concatenate([piece for piece in pieces if len(piece)] or [ListBlock([])])


def _origins(blocks: Sequence[Block]) -> Rows | None:
    if all(block.origins is None for block in blocks):
        return None
    return np.concatenate([np.full(len(one), NO_ORIGIN) if one.origins is None else one.origins for one in blocks])


def in_turns(blocks: Sequence[Block], order: Rows) -> Block:
    """Joins `blocks` and sends their row i to row `order[i]`."""
    inverse = np.empty_like(order)
    inverse[order] = np.arange(len(order))
    return concatenate(blocks).take(inverse)


def _alike(blocks: Sequence[Block]) -> bool:
    layout = blocks[0].layout()
    return all(block.layout() == layout for block in blocks)


def tree_block(blocks: Any) -> Block:
    """One block from a tree of equally long blocks, such as `{"x": ArrayBlock(...), "y": StringBlock(...)}`."""
    branch = branch_of(blocks)
    if branch is None:
        leaf: Block = blocks
        return leaf
    children = [tree_block(child) for child in branch.children(blocks)]
    return StructBlock(branch, children).located(
        next((one.origins for one in children if one.origins is not None), None)
    )


def object_array(items: Sequence[Any]) -> Array:
    """A 1-D object array of `items`, whatever they are."""
    return np.fromiter(items, object, len(items))
