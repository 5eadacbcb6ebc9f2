"""For JAX: batches as `jax.Array`. Importing this makes `Ragged` a pytree of its values and offsets."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from feedline._dataset import Dataset
from feedline._operators.to_device import ToDevice
from feedline.formats.arguments import has_masked_values, integer, lost_mask, require
from feedline.formats.columns.ragged import Ragged
from feedline.formats.columns.sparse import Sparse
from feedline.formats.columns.trees import Path, branch_of, describe_path, leaves, outline
from feedline.formats.errors import InvalidArgumentError
from feedline.integrations._ranks import DataRanks, sharded_once

__all__ = ["to_device"]

_jax = require("jax", "jax")
_jax.tree_util.register_pytree_node(
    Ragged, lambda rows: ((rows.values, rows.offsets), None), lambda _, parts: Ragged._of(*parts)
)


def to_device(sharding: Any = None, *, buffer_size: int = 2) -> Callable[[Dataset[Any]], Dataset[Any]]:
    """Turns each batch's numbers into `jax.Array` objects, copied ahead of the step on another thread.

    Text and other objects stay as they are. If the sharding divides the first axis among processes, the batches of
    `ds` are dealt out among them, and those of one step are the parts of a global array.

    Args:
        sharding: A `Sharding`, a device, None for the default device, or a dict or tuple of those like the batch.
        buffer_size: How many batches may be on the devices before they are asked for.

    Returns:
        A function for `ds.apply`.

    Raises:
        InvalidArgumentError: For anything else as `sharding`. While iterating, for a batch that does not fit it, or
            has integers that JAX would cut down to 32 bits.

    >>> from feedline.integrations.jax import to_device
    >>> next(iter(fl.Dataset.range(4).batch(2).apply(to_device())))
    Array([0, 1], dtype=int32)
    """
    ahead, targets = integer("buffer_size", buffer_size, 0), [target for _, target in leaves(sharding)]
    for target in targets:
        if not isinstance(target, _jax.sharding.Sharding | _jax.Device | None):
            raise InvalidArgumentError(
                f"to_device takes a Sharding, such as NamedSharding(mesh, spec), or a device, not {target!r:.80}"
            )
    ranks = {_ranks_of(target) for target in targets if _spans_processes(target)}
    if len(ranks) > 1:
        raise InvalidArgumentError("The shardings of to_device must all divide the first axis alike among processes")

    def placed(ds: Dataset[Any]) -> Dataset[Any]:
        plan = sharded_once(ds._plan, min(ranks), drop_remainder=True).plan if ranks else ds._plan
        stage = ToDevice(plan, lambda: partial(_placed, sharding, ()), ", ".join(map(str, targets)))
        return ds._with(stage).prefetch(ahead)

    return placed


def _spans_processes(target: Any) -> bool:
    return isinstance(target, _jax.sharding.Sharding) and not target.is_fully_addressable


def _ranks_of(sharding: Any) -> DataRanks:
    """Processes that hold the same rows, as those of one model replica do, read the same data."""
    shape = (len(sharding.device_set),) * max(1, len(getattr(sharding, "spec", ())))
    starts: dict[int, set[int]] = {}
    for device, index in sharding.devices_indices_map(shape).items():
        starts.setdefault(device.process_index, set()).add(index[0].start or 0)
    firsts = sorted(set(map(min, starts.values())))
    return DataRanks(len(firsts), firsts.index(min(starts[_jax.process_index()])))


def _placed(target: Any, path: Path, value: Any) -> Any:
    branch, targets = branch_of(value), branch_of(target)
    if targets is not None and not targets.matches(branch):
        raise InvalidArgumentError(
            f"The sharding for {describe_path(path)} is {outline(target)}, but the batch has {outline(value)} there"
        )
    if branch is None:
        return _placed_leaf(target, path, value)
    each = [target] * len(branch.keys) if targets is None else branch.children(target)
    return branch.build(map(_placed, each, [(*path, key) for key in branch.keys], branch.children(value)))


def _placed_leaf(target: Any, path: Path, leaf: Any) -> Any:
    if isinstance(leaf, list):
        return [_placed(target, (*path, number), item) for number, item in enumerate(leaf)]
    if isinstance(leaf, Sparse):
        raise InvalidArgumentError(f"{describe_path(path)} is a Sparse. Map it through to_dense() before to_device.")
    if isinstance(leaf, Ragged):
        return (
            leaf
            if leaf.dtype == object
            else Ragged._of(*_placed(_whole(target, path), path, (leaf.values, leaf.offsets)))
        )
    if not isinstance(leaf, int | float | complex) and not hasattr(leaf, "__array__"):
        return leaf
    if has_masked_values(leaf):
        raise lost_mask(describe_path(path))
    array = leaf if isinstance(leaf, _jax.Array) else np.asarray(leaf)
    if array.dtype.kind in "OSUTMm":
        return leaf
    _refuse_to_wrap(array, path)
    target = target if array.ndim else _whole(target, path)
    try:
        if _spans_processes(target):
            return _jax.make_array_from_process_local_data(target, array)
        return _jax.device_put(array if array.dtype.isnative else array.astype(array.dtype.name), target)
    except ValueError as error:
        raise InvalidArgumentError(
            f"{describe_path(path)} has shape {array.shape}, which does not fit the sharding. If the last batch is "
            f"short, use pad_last_batch or drop_remainder=True. JAX says: {error}"
        ) from None


def _whole(target: Any, path: Path) -> Any:
    """What has no rows of one size to divide is copied to every device."""
    if _spans_processes(target) and _ranks_of(target).size > 1:
        raise InvalidArgumentError(
            f"{describe_path(path)} is a scalar or a Ragged, which cannot be joined across processes. Use "
            "padded_batch, or give it None in a tree of shardings."
        )
    if isinstance(target, _jax.sharding.NamedSharding):
        return _jax.sharding.NamedSharding(target.mesh, _jax.sharding.PartitionSpec(), memory_kind=target.memory_kind)
    return target


def _refuse_to_wrap(array: Any, path: Path) -> None:
    """JAX would cut 64-bit integers down to 32 without a word."""
    if array.dtype.kind not in "iu" or array.itemsize < 8 or not array.size or _jax.config.jax_enable_x64:
        return
    limits = np.iinfo(f"{array.dtype.kind}4")
    if array.min() < limits.min or array.max() > limits.max:
        raise InvalidArgumentError(
            f"{describe_path(path)} has integers that do not fit {limits.dtype}, which JAX would turn them into. "
            'Call jax.config.update("jax_enable_x64", True), or leave them out of the batch.'
        )
