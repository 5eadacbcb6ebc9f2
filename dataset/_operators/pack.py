"""`pack`: sequences become one stream of tokens, each flagged if it starts a sequence, which is then cut into rows."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import chain
from typing import Any

import numpy as np

from feedline._operators.order_checks import warn_if_shards_go_uneven
from feedline.formats.arguments import checked_fill, integer
from feedline.formats.columns.batching import dense_batches, split_keys
from feedline.formats.columns.blocks import (
    Array,
    ArrayBlock,
    Block,
    ListBlock,
    RaggedBlock,
    StructBlock,
    concatenate,
    tree_block,
)
from feedline.formats.columns.stacking import as_array, stack
from feedline.formats.columns.trees import leaves
from feedline.formats.errors import InvalidArgumentError
from feedline.iterators.plans.context import Context
from feedline.iterators.plans.nodes import Node, Operator, node
from feedline.iterators.plans.specs import TensorSpec
from feedline.iterators.runtime.buffering import Buffered
from feedline.iterators.runtime.stream import Cursor, Stream
from feedline.iterators.stages.batching import Batching
from feedline.iterators.stages.expanding import Expanding, Expansion

_ADDED_KEYS = ("segment_ids", "positions")
_STARTS = _ADDED_KEYS[0]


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
        return Batching(context, self.name, tokens, self.length, self.drop_remainder, self._rows)

    def _rows(self, tokens: Block, length: int) -> Block:
        if len(tokens) > length and not _is_columns(tokens):
            # Sequences differ in dtype, and each row gets the promotion of its own tokens.
            return concatenate(
                [self._rows(tokens.slice(at, at + length), length) for at in range(0, len(tokens), length)]
            )
        parts = split_keys(tokens)
        assert parts is not None
        columns = {
            key: child.array if isinstance(child, ArrayBlock) else dense_batches(child, len(child), (key,))[0]
            for key, child in zip(parts[0].keys, parts[1], strict=True)
        }
        starts = _filled(columns.pop(_STARTS), length, False)
        starts[:, 0] = True
        if isinstance(self.pad_value, Mapping) and (unknown := self.pad_value.keys() - columns.keys()):
            raise InvalidArgumentError(f"pad_value has {list(unknown)}, but the sequences are {list(columns)}")
        along = np.arange(length, dtype=np.int32)
        segment_ids = np.cumsum(starts, axis=1, dtype=np.int32)
        positions = along - np.maximum.accumulate(starts * along, axis=1)
        segment_ids.ravel()[len(tokens) :] = positions.ravel()[len(tokens) :] = 0
        rows = {key: _filled(column, length, self._fill(key, column)) for key, column in columns.items()}
        rows |= {"segment_ids": segment_ids, "positions": positions}
        return tree_block({key: ArrayBlock(array) for key, array in rows.items()})

    def _fill(self, key: Any, column: Array) -> Any:
        fill = self.pad_value.get(key, 0) if isinstance(self.pad_value, Mapping) else self.pad_value
        return checked_fill(fill, column.dtype, repr(key))


def _is_columns(tokens: Block) -> bool:
    return isinstance(tokens, StructBlock) and all(isinstance(child, ArrayBlock) for child in tokens.children)


def _filled(column: Array, length: int, fill: Any) -> Array:
    rows = np.empty(-(-len(column) // length) * length, column.dtype)
    rows[: len(column)], rows[len(column) :] = column, fill
    return rows.reshape(-1, length)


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
    if set(map(type, sequences)) == {list} and set(map(type, tokens := list(chain.from_iterable(sequences)))) == {int}:
        return ArrayBlock(stack(tokens)), np.array(list(map(len, sequences)))
    arrays = [sequence if type(sequence) is np.ndarray else as_array(sequence, (key,)) for sequence in sequences]
    kinds = {(array.ndim, array.dtype) for array in arrays if array.shape != (0,)}
    for rank, dtype in kinds:
        if rank != 1 or dtype.kind not in "biuf":
            raise InvalidArgumentError(
                f"pack takes 1-D sequences of numbers, but {key!r} has rank {rank} and dtype {dtype}"
            )
    lengths, filled = np.array(list(map(len, arrays))), [array for array in arrays if len(array)] or arrays[:1]
    return ArrayBlock(np.concatenate(filled)) if len(kinds) < 2 else concatenate(list(map(ArrayBlock, filled))), lengths


def make_pack(source: Node, length: Any, pad_value: Any, drop_remainder: Any) -> Node:
    if any(np.asarray(fill).dtype.kind not in "biuf" for _, fill in leaves(pad_value)):
        raise InvalidArgumentError(f"pad_value must be a number, or a dict of them, not {pad_value!r}")
    warn_if_shards_go_uneven(source, "pack")
    return Pack(source, integer("length", length, 1), pad_value, bool(drop_remainder))
