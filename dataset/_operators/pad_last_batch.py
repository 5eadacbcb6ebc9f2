"""`pad_last_batch`."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np

from feedline._operators.batch import Batch
from feedline._operators.batch_by_size import BatchBySize
from feedline._operators.bucket import Bucket
from feedline._operators.rebatch import Rebatch
from feedline.formats.arguments import integer
from feedline.formats.columns.ragged import Ragged
from feedline.formats.columns.sparse import Sparse
from feedline.formats.columns.trees import is_tensor, map_leaves
from feedline.formats.columns.unbatching import rows_of
from feedline.formats.errors import InvalidArgumentError
from feedline.iterators.plans.context import Context
from feedline.iterators.plans.nodes import Node, node
from feedline.iterators.plans.specs import TensorSpec, with_first_axis, without_first_axis
from feedline.iterators.runtime.stream import Labels
from feedline.iterators.runtime.transforms import Transform, call_directly
from feedline.iterators.stages.calls import Transforming

# After these, elements are no longer the batches that were made before.
_TAKING_APART = ("unbatch", "flat_map", "interleave", "pack", "window", "group_by_window")


@node
class PadLastBatch(Transforming):
    size: int

    name = "pad_last_batch"
    resizable = ("batch_size",)

    def settings(self) -> dict[str, Any]:
        return {"batch_size": self.size}

    def spec(self) -> Any:
        return with_first_axis(without_first_axis(self.input.spec()), self.size), TensorSpec((self.size,), bool)

    def transform(self, context: Context, labels: Labels) -> Transform:
        return partial(call_directly, partial(_padded, self.size))


def _padded(size: int, batch: Any) -> tuple[Any, Any]:
    rows = len(rows_of(batch, "pad_last_batch"))
    if rows > size:
        raise InvalidArgumentError(
            f"pad_last_batch({size}) was given a batch of {rows} rows. Pass the batches' size, or call rebatch({size})."
        )
    return batch if rows == size else map_leaves(partial(_longer, size - rows), batch), np.arange(size) < rows


def _longer(missing: int, leaf: Any) -> Any:
    if isinstance(leaf, Ragged):
        return Ragged(leaf.values, np.pad(leaf.offsets, (0, missing), "edge"))
    if isinstance(leaf, Sparse):
        return Sparse(leaf.data, leaf.indices, np.pad(leaf.indptr, (0, missing), "edge"), leaf.shape[1])
    if isinstance(leaf, list):
        return leaf + [_blank(leaf[:1])] * missing
    if is_tensor(leaf):
        return sys.modules["torch"].cat([leaf, leaf.new_zeros((missing, *leaf.shape[1:]))])
    array = np.asarray(leaf)
    filler = np.zeros((missing, *array.shape[1:]), array.dtype)
    if array.dtype == object:
        filler.fill(_blank(array.flat[:1]))
    return np.concatenate([array, filler])


def _blank(sample: Iterable[Any]) -> Any:
    return next((kind() for item in sample for kind in (str, bytes, int, float, list) if isinstance(item, kind)), None)


def _gives_batches(plan: Node) -> bool:
    if isinstance(plan, Batch | BatchBySize | Bucket | Rebatch):
        return True
    return plan.name not in _TAKING_APART and bool(plan.inputs) and all(map(_gives_batches, plan.inputs))


def make_pad_last_batch(source: Node, batch_size: Any) -> Node:
    size = integer("batch_size", batch_size, 1)
    return PadLastBatch(source if _gives_batches(source) else Batch(source, size, False), size)
