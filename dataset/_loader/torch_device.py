"""Batches as tensors, and `feedline.torch.to_device`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from feedline._dataset import Dataset
from feedline._loader.fetch import unchanged
from feedline._operators.to_device import ToDevice
from feedline.formats.arguments import has_masked_values, integer, lost_mask
from feedline.formats.columns.ragged import Ragged
from feedline.formats.columns.sparse import Sparse
from feedline.formats.columns.trees import map_leaves
from feedline.formats.errors import InvalidArgumentError

_Move = Callable[[torch.Tensor], torch.Tensor]


def to_device(device: str | int | torch.device, *, buffer_size: int = 2) -> Callable[[Dataset[Any]], Dataset[Any]]:
    """Makes each batch's numbers tensors on a device, copied ahead of the step on another thread.

    Text and other objects stay as they are. A `Ragged` gets tensors for its values and offsets, and a `Sparse`
    becomes a sparse tensor.

    Args:
        device: Anything that `torch.device` takes.
        buffer_size: How many batches may be on the device before they are asked for.

    Returns:
        A function for `ds.apply`.

    Raises:
        InvalidArgumentError: If there is no such device.

    >>> from feedline.torch import to_device
    >>> next(iter(fl.Dataset.range(4).batch(2).apply(to_device("cpu"))))
    tensor([0, 1])
    """
    ahead = integer("buffer_size", buffer_size, 0)
    try:
        # This also settles which device a bare "cuda" is. Another thread would have another current one.
        target = torch.empty(0, device=torch.device(device)).device
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:
        raise InvalidArgumentError(f"to_device cannot use {device!r:.80}: {error}") from None
    return lambda ds: ds._with(ToDevice(ds._plan, partial(_mover, target), str(target))).prefetch(ahead)


def as_tensors(batch: Any) -> Any:
    """Numbers become tensors. Text, times and other objects stay as they are."""
    return _moved(unchanged, batch)


def _mover(device: torch.device) -> Callable[[Any], Any]:
    if device.type == "cuda":
        return _BesideTheStep(device)
    return partial(_moved, lambda tensor: tensor.to(device))


class _BesideTheStep:
    """Copies on a CUDA stream of its own, so that a copy does not queue behind the kernels of a step."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._training = device, torch.cuda.current_stream(device)
        self._copying: Any = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]

    def __call__(self, batch: Any) -> Any:
        batch = _moved(self._start_copy, batch)
        self._copying.synchronize()
        return batch

    def _start_copy(self, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_cpu or tensor.layout is not torch.strided or tensor.is_nested:
            return tensor.to(self._device)
        with torch.cuda.device(self._device), torch.cuda.stream(self._copying):
            moved = tensor.contiguous().pin_memory().to(self._device, non_blocking=True)
        # Otherwise its memory could go to a later copy while the step still reads it.
        moved.record_stream(self._training)
        return moved


def _moved(move: _Move, tree: Any) -> Any:
    return map_leaves(partial(_moved_leaf, move), tree)


def _moved_leaf(move: _Move, leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray | np.generic):
        return move(_tensor_of(leaf)) if leaf.dtype.kind in "biufc" or leaf.dtype.name == "bfloat16" else leaf
    if isinstance(leaf, torch.Tensor):
        return move(leaf)
    if isinstance(leaf, list):
        return [_moved(move, item) for item in leaf]
    if isinstance(leaf, Ragged) and leaf.dtype != object:
        return Ragged._of(*_moved(move, (leaf.values, leaf.offsets)))
    if isinstance(leaf, Sparse):
        places = np.stack([np.repeat(np.arange(len(leaf)), np.diff(leaf.indptr)), leaf.indices])
        parts = _tensor_of(places), _tensor_of(leaf.data)
        return move(torch.sparse_coo_tensor(*parts, leaf.shape, check_invariants=False))
    return leaf


def _tensor_of(array: Any) -> torch.Tensor:
    if has_masked_values(array):
        raise lost_mask("An array that is to become a tensor")
    if array.dtype.name == "bfloat16":
        return _tensor_of(array.view(np.int16)).view(torch.bfloat16)
    if (
        isinstance(array, np.generic)
        or not (array.flags.carray and array.dtype.isnative)
        or min(array.strides, default=0) < 0
    ):
        array = np.array(array, array.dtype.newbyteorder("="), order="C")
    return torch.from_numpy(array)
