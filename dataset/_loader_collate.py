"""torch's collation, with the same results and less work per sample. Anything unusual is left to torch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset
from torch.utils.data._utils import collate as torch_collate

_DTYPES = frozenset(map(np.dtype, "? u1 i1 i2 i4 i8 f2 f4 f8 c8 c16".split()))  # noqa: SIM905
_PYTHON_NUMBERS = {bool: np.dtype(np.bool_), int: np.dtype(np.int64), float: np.dtype(np.float64)}
_NUMPY_NUMBERS = {dtype.type: dtype for dtype in _DTYPES}
_NUMBERS: dict[type, np.dtype[Any]] = {**_PYTHON_NUMBERS, **_NUMPY_NUMBERS}
_default_collate: Callable[[Any], Any] = torch_collate.default_collate
_dtype = attrgetter("dtype")


def collate_tensors(samples: Sequence[Any]) -> Any:
    """`torch.utils.data.default_collate(samples)`."""
    try:
        batch = _collated(samples) if type(samples) is list or type(samples) is tuple else None
    except (ValueError, TypeError, OverflowError):
        # torch words the error, or has a rule for the case.
        batch = None
    return _default_collate(samples) if batch is None else batch


def _collated(samples: list[Any] | tuple[Any, ...]) -> Any:
    first = samples[0]
    kind = type(first)
    if kind is torch.Tensor:
        return torch.stack(samples) if first.layout is torch.strided and not first.is_nested else None
    if kind is tuple or kind is list:
        return [collate_tensors(column) for column in zip(*samples, strict=True)]
    if kind is dict:
        return {key: collate_tensors([sample[key] for sample in samples]) for key in first}
    if kind is str or kind is bytes:
        return samples
    if len(set(map(type, samples))) > 1:
        return None
    if kind in _NUMBERS:
        return torch.from_numpy(np.fromiter(samples, _NUMBERS[kind], len(samples)))
    if (kind is np.ndarray or kind is np.memmap) and first.dtype in _DTYPES and len(set(map(_dtype, samples))) == 1:
        return torch.from_numpy(np.array(samples, first.dtype, order="C"))
    return None


def holds_only_tensors(dataset: Any) -> bool:
    """Whether it is torch's own `TensorDataset`, or a `Subset` of one, and no subclass that might do more."""
    while type(dataset) is Subset:
        dataset = dataset.dataset
    return type(dataset) is TensorDataset and all(
        type(tensor) is torch.Tensor and tensor.layout is torch.strided for tensor in dataset.tensors
    )


def gather_rows(dataset: Any, indices: Any) -> Any:
    """A batch of a dataset that `holds_only_tensors`, with one look-up for each tensor."""
    while type(dataset) is Subset:
        dataset, indices = dataset.dataset, [dataset.indices[index] for index in indices]
    if set(map(type, indices)) != {int}:
        return collate_tensors([dataset[index] for index in indices])
    rows = torch.from_numpy(np.fromiter(indices, np.int64, len(indices)))
    return [tensor[rows].contiguous() for tensor in dataset.tensors]


def has_custom_rules() -> bool:
    """Whether the program has added to torch's `default_collate_fn_map`, or changed it."""
    return any(rule.__module__ != torch_collate.__name__ for rule in torch_collate.default_collate_fn_map.values())


def stack_in_private_memory(batch: list[torch.Tensor], *, collate_fn_map: Any = None) -> Any:
    """In a worker, torch's own rule stacks into /dev/shm, which may be small and which our workers do not use."""
    if batch[0].layout is torch.strided and not batch[0].is_nested:
        return torch.stack(batch)
    return torch_collate.collate_tensor_fn(batch, collate_fn_map=collate_fn_map)
