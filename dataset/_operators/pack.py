"""`pack`: sequences become tokens, each flagged if it starts a sequence, which are then cut or fitted into rows."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Mapping
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from feedline._operators.order_checks import warn_if_shards_go_uneven
from feedline.formats import kernels
from feedline.formats.arguments import checked_fill, integer
from feedline.formats.columns.batching import dense_batches, split_keys
from feedline.formats.columns.blocks import (
    Array,
    ArrayBlock,
    Block,
    ListBlock,
    RaggedBlock,
    Rows,
    StructBlock,
    concatenate,
    tree_block,
)
from feedline.formats.columns.ragged import Ragged
from feedline.formats.columns.stacking import FILL_FIRST, as_array, stack, types_of
from feedline.formats.columns.trees import leaves
from feedline.formats.errors import InvalidArgumentError
from feedline.iterators.plans.context import Context
from feedline.iterators.plans.nodes import Node, Operator, node
from feedline.iterators.plans.specs import TensorSpec
from feedline.iterators.runtime.buffering import Buffered
from feedline.iterators.runtime.stats import Meter
from feedline.iterators.runtime.stream import Cursor, Stream
from feedline.iterators.stages.batching import Batching
from feedline.iterators.stages.expanding import Expanding, Expansion, expand_until_failure
from feedline.iterators.stages.regrouping import Regrouping, scattered

_ADDED_KEYS = ("segment_ids", "positions")
_STARTS = _ADDED_KEYS[0]
_TOO_LONG = ("error", "truncate", "split", "drop")


@node
class Pack(Operator):
    length: int
    pad_value: Any
    drop_remainder: bool

    name = "pack"

    def settings(self) -> dict[str, Any]:
        return {"length": self.length, "pad_value": self.pad_value, "drop_remainder": self.drop_remainder}

    def spec(self) -> Any:
        spec = self.input.spec()
        dtypes = {key: leaf.dtype for key, leaf in (spec if isinstance(spec, dict) else {"tokens": spec}).items()}
        return {
            key: TensorSpec((self.length,), dtype)
            for key, dtype in (dtypes | dict.fromkeys(_ADDED_KEYS, np.int32)).items()
        }

    def open(self, context: Context, cursor: Cursor) -> Stream:
        tokens = Buffered(Expanding(context, self, cursor, _tokens_of), cursor)
        return Batching(context, self.name, tokens, self.length, self.drop_remainder, self._cut_rows)

    def _cut_rows(self, tokens: Block, length: int) -> Block:
        if len(tokens) > length and not _is_columns(tokens):
            # Sequences differ in dtype, and each row gets the promotion of its own tokens.
            return concatenate(
                [self._cut_rows(tokens.slice(at, at + length), length) for at in range(0, len(tokens), length)]
            )
        columns = _columns_of(tokens)
        starts = columns.pop(_STARTS).copy()
        starts[::length] = True
        return self._rows(columns, np.flatnonzero(starts), np.append(np.arange(0, len(tokens), length), len(tokens)))

    def _rows(self, columns: dict[Any, Array], segment_starts: Rows, row_offsets: Rows) -> Block:
        """Both count tokens in `columns`. Each row begins with a segment."""
        if isinstance(self.pad_value, Mapping) and (unknown := self.pad_value.keys() - columns.keys()):
            raise InvalidArgumentError(f"pad_value has {list(unknown)}, but the sequences are {list(columns)}")
        fills = {key: self._fill(key, column) for key, column in columns.items()}
        sizes = np.diff(segment_starts, append=row_offsets[-1])
        columns = columns | {
            "segment_ids": np.repeat(_count_up(np.diff(np.searchsorted(segment_starts, row_offsets))) + 1, sizes),
            "positions": _count_up(sizes),
        }
        rows = {
            key: Ragged._of(column, row_offsets)._padded(self.length, fills.get(key, 0))
            for key, column in columns.items()
        }
        return tree_block({key: ArrayBlock(array) for key, array in rows.items()})

    def _fill(self, key: Any, column: Array) -> Any:
        fill = self.pad_value.get(key, 0) if isinstance(self.pad_value, Mapping) else self.pad_value
        return checked_fill(fill, column.dtype, repr(key))


@node
class PackWhole(Pack):
    """`split=False`."""

    window: int
    too_long: str

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"split": False, "window": self.window, "too_long": self.too_long}

    def open(self, context: Context, cursor: Cursor) -> Stream:
        context.meter.counts.update(cut=0, dropped_tokens=0)
        fitted = partial(self._fitted_rows, context.meter)
        return Regrouping(context, self.name, cursor, partial(context.open, self.input), self.window, fitted)

    def _fitted_rows(self, meter: Meter, sequences: Block, first: int) -> Block:
        (tokens, lengths), error = expand_until_failure(self.name, self._checked_tokens, sequences, first)
        if error is not None:
            raise error
        # Each sequence is cut into pieces of at most a row, and `too_long` says which of them are kept.
        counts = -(-lengths // self.length)
        numbers, whole_lengths = _count_up(counts).astype(np.int64), np.repeat(lengths, counts)
        sizes = np.minimum(whole_lengths - numbers * self.length, self.length)
        drops = self.too_long == "drop"
        kept = np.flatnonzero(whole_lengths <= self.length if drops else (numbers == 0) | (self.too_long == "split"))
        overlong = int((counts > 1).sum())
        meter.counts["dropped"] += overlong * drops
        meter.counts.update(cut=overlong * (not drops), dropped_tokens=int(sizes.sum() - sizes[kept].sum()))
        if not len(kept):
            return ListBlock([])
        rows = scattered(_best_fit(sizes[kept], self.length))
        order = kept[list(chain.from_iterable(rows))]
        columns = _columns_of(tokens)
        del columns[_STARTS]
        columns = {key: Ragged._from_lengths(column, sizes)[order].values for key, column in columns.items()}
        offsets = np.append(0, np.cumsum(sizes[order]))
        return self._rows(columns, offsets[:-1], offsets[np.cumsum([0, *map(len, rows)])])

    def _checked_tokens(self, sequences: Block) -> Expansion:
        tokens, lengths = _tokens_of(sequences)
        if self.too_long == "error" and lengths.max() > self.length:
            raise InvalidArgumentError(
                f"A sequence of {lengths.max()} tokens does not fit a row of {self.length}. Raise the length, or pass "
                'too_long="truncate", "split" or "drop".'
            )
        return tokens, lengths


def _best_fit(sizes: Rows, length: int) -> list[list[int]]:
    """The numbers of the sizes in each row. From the largest on, each goes to the fullest row that has room for it."""
    rows: list[list[int]] = []
    # Each is `room * count + row`, which sorts as the pair would, and is quicker to compare.
    open_rows: list[int] = []
    count, order = len(sizes), np.argsort(-sizes, kind="stable")
    for number, needed in zip(order.tolist(), (sizes[order] * count).tolist(), strict=True):
        if (at := bisect_left(open_rows, needed)) < len(open_rows):
            entry = open_rows.pop(at)
            rows[entry % count].append(number)
        else:
            entry = length * count + len(rows)
            rows.append([number])
        insort(open_rows, entry - needed)
    return rows


def _count_up(counts: Rows) -> Array:
    """`range(count)` for each count, end to end."""
    numbers = np.arange(counts.sum(), dtype=np.int32)
    numbers -= np.repeat((np.cumsum(counts) - counts).astype(np.int32), counts)
    return numbers


def _is_columns(tokens: Block) -> bool:
    return isinstance(tokens, StructBlock) and all(isinstance(child, ArrayBlock) for child in tokens.children)


def _columns_of(tokens: Block) -> dict[Any, Array]:
    parts = split_keys(tokens)
    assert parts is not None
    return {
        key: child.array if isinstance(child, ArrayBlock) else dense_batches(child, len(child), (key,))[0]
        for key, child in zip(parts[0].keys, parts[1], strict=True)
    }


def _tokens_of(sequences: Block) -> Expansion:
    sequences = sequences.resolve()
    parts = split_keys(sequences)
    if parts is not None and (
        not issubclass(parts[0].kind, dict) or not parts[1] or set(_ADDED_KEYS) & set(parts[0].keys)
    ):
        raise InvalidArgumentError(
            f"pack takes a 1-D sequence, or a dict of them without the keys {_ADDED_KEYS}. Use map to make one."
        )
    named = {"tokens": sequences} if parts is None else dict(zip(parts[0].keys, parts[1], strict=True))
    flattened = {key: _flattened(key, column) for key, column in named.items()}
    first_key, (_, lengths) = next(iter(flattened.items()))
    for key, (_, other) in flattened.items():
        if (other != lengths).any():
            raise InvalidArgumentError(
                f"pack needs equal lengths, but {first_key!r} has {lengths[0]} values and {key!r} has {other[0]}"
            )
    starts = np.zeros(lengths.sum(), bool)
    starts[(np.cumsum(lengths) - lengths)[lengths > 0]] = True
    return tree_block({key: values for key, (values, _) in flattened.items()} | {_STARTS: ArrayBlock(starts)}), lengths


def _flattened(key: Any, column: Block) -> tuple[Block, Array]:
    if isinstance(column, RaggedBlock) and len(column.ragged.shape) == 2 and column.ragged.dtype.kind != "O":
        return ArrayBlock(column.ragged.values), column.ragged.row_lengths()
    sequences = column.items if isinstance(column, ListBlock) else column.elements()
    if joined := kernels.join_integers(sequences):
        return ArrayBlock(np.frombuffer(joined, np.int64)), np.array(list(map(len, sequences)))
    # Some are beyond int64, and sequences converted one by one would be promoted to floats.
    if types_of(sequences) == {list} and types_of(tokens := list(chain.from_iterable(sequences))) == {int}:
        return ArrayBlock(stack(tokens)), np.array(list(map(len, sequences)))
    arrays = [sequence if type(sequence) is np.ndarray else as_array(sequence, (key,)) for sequence in sequences]
    kinds = {(array.ndim, array.dtype) for array in arrays if array.shape != (0,)}
    for rank, dtype in kinds:
        if rank != 1 or dtype.kind not in "biuf":
            raise InvalidArgumentError(
                f"pack takes 1-D sequences of numbers, but {key!r} has rank {rank} and dtype {dtype}"
                + (f".{FILL_FIRST}" if any(item is None for array in arrays for item in array.flat) else "")
            )
    lengths, filled = np.array(list(map(len, arrays))), [array for array in arrays if len(array)] or arrays[:1]
    return ArrayBlock(np.concatenate(filled)) if len(kinds) < 2 else concatenate(list(map(ArrayBlock, filled))), lengths


def make_pack(
    source: Node, length: Any, pad_value: Any, drop_remainder: Any, split: Any, window: Any, too_long: Any
) -> Node:
    if any(np.asarray(fill).dtype.kind not in "biuf" for _, fill in leaves(pad_value)):
        raise InvalidArgumentError(f"pad_value must be a number, or a dict of them, not {pad_value!r}")
    if too_long not in _TOO_LONG:
        raise InvalidArgumentError(f"too_long must be one of {_TOO_LONG}, not {too_long!r}")
    length, window = integer("length", length, 1), integer("window", window, 1)
    if split and too_long in ("truncate", "drop"):
        raise InvalidArgumentError(
            f"too_long={too_long!r} needs split=False; otherwise sequences run on into the next row"
        )
    warn_if_shards_go_uneven(source, "pack")
    if split:
        return Pack(source, length, pad_value, bool(drop_remainder))
    if drop_remainder:
        raise InvalidArgumentError(
            "With split=False any row may have padding, and none is a remainder to drop. Leave out drop_remainder."
        )
    return PackWhole(source, length, pad_value, False, window, too_long)
