"""torch's collation, with the same results and less work per sample. Anything unusual is left to torch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves
from torch.utils.data import Subset, TensorDataset
from torch.utils.data._utils import collate as torch_collate

from feedline._loader.fetch import LoadAgain, samples_at
from feedline.iterators.runtime.aliasing import secured

_DTYPES = frozenset(map(np.dtype, "? u1 i1 i2 i4 i8 f2 f4 f8 c8 c16".split()))  # noqa: SIM905
_PYTHON_NUMBERS = {bool: np.dtype(np.bool_), int: np.dtype(np.int64), float: np.dtype(np.float64)}
_NUMPY_NUMBERS = {dtype.type: dtype for dtype in _DTYPES}
_NUMBERS: dict[type, np.dtype[Any]] = {**_PYTHON_NUMBERS, **_NUMPY_NUMBERS}
_ARRAY_DTYPES: dict[Any, np.dtype[Any]] = {torch.from_numpy(np.empty(0, dtype)).dtype: dtype for dtype in _DTYPES}
_LARGE_BYTES = 1 << 16
# A view of an array may free no memory, so it must be larger to be worth the detour.
_LARGE_VIEW_BYTES = 1 << 18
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


def _collated(samples: list[Any] | tuple[Any, ...], collate: Callable[[Any], Any] = collate_tensors) -> Any:
    first = samples[0]
    kind = type(first)
    if kind is torch.Tensor:
        return torch.stack(samples) if first.layout is torch.strided and not first.is_nested else None
    if kind is tuple or kind is list:
        return [collate(column) for column in zip(*samples, strict=True)]
    if kind is dict:
        return {key: collate([sample[key] for sample in samples]) for key in first}
    if kind is str or kind is bytes:
        return samples
    if len(set(map(type, samples))) > 1:
        return None
    if kind in _NUMBERS:
        return torch.from_numpy(np.fromiter(samples, _NUMBERS[kind], len(samples)))
    if (kind is np.ndarray or kind is np.memmap) and first.dtype in _DTYPES and len(set(map(_dtype, samples))) == 1:
        return torch.from_numpy(np.array(samples, first.dtype, order="C"))
    return None


class SampleLoader:
    """`load_and_collate`, without a copy of each small tensor where the dataset shows that it reuses no buffer.

    Those copies would take longer than all the rest. The first batch is made with them, and compared with what the
    dataset returned. In each later one, no two samples may have one address.
    """

    def __init__(self) -> None:
        self._is_trusted: bool | None = None

    def __call__(self, dataset: Any, indices: Any) -> Any:
        if self._is_trusted is False or not _all_differ(indices):
            return load_and_collate(dataset, indices)
        if self._is_trusted is None:
            return self._first_batch(dataset, indices)
        samples = [dataset[index] for index in indices]
        try:
            return _collate_separate(samples)
        except Exception:
            self._is_trusted = False
            raise LoadAgain from None

    def _first_batch(self, dataset: Any, indices: list[int]) -> Any:
        self._is_trusted, originals = False, [dataset[indices[0]]]
        leaves = tree_leaves(originals[0])
        if any(map(_is_large, leaves)) or not any(type(leaf) is torch.Tensor for leaf in leaves):
            del leaves
            return load_and_collate(dataset, indices, originals)
        copies = [secured([originals[0]])]
        for index in indices[1:]:
            originals.append(dataset[index])
            copies.append(secured([originals[-1]]))
        batch = collate_tensors(copies)
        with suppress(Exception):
            pairs = zip(tree_leaves(batch), tree_leaves(_collate_separate(originals)), strict=True)
            self._is_trusted = all(ours.equal(theirs) for ours, theirs in pairs if type(ours) is torch.Tensor)
        return batch


def _all_differ(indices: Any) -> bool:
    try:
        return type(indices) is list and 0 < len(set(indices)) == len(indices)
    except TypeError:
        return False


def _collate_separate(samples: list[Any] | tuple[Any, ...]) -> Any:
    """For samples of tensors and scalars in which no field is at one address twice. Any others raise."""
    kind = type(samples[0])
    address: Any = torch.Tensor.data_ptr if kind is torch.Tensor else id if kind is list or kind is dict else None
    shared = address is not None and len(set(map(address, samples))) < len(samples)
    if shared or kind is np.ndarray or kind is np.memmap or (batch := _collated(samples, _collate_separate)) is None:
        raise LoadAgain
    return batch


def load_and_collate(dataset: Any, indices: Any, boxed_first: list[Any] | None = None) -> Any:
    """Copies each large field into the batch as its sample is loaded, and lets go of it.

    Its memory then serves the next sample, still in the cache. A whole batch of samples would be returned to the
    system each time, and faulting those pages in again costs more than everything else.
    """
    if type(indices) is not list or not indices:
        return collate_tensors(samples_at(dataset, indices))
    first = secured(boxed_first or [dataset[indices[0]]])
    kind = type(first)
    bare = kind is not tuple and kind is not list and kind is not dict
    fields = [(0, first)] if bare else first.items() if kind is dict else enumerate(first)
    columns = {key: _Column(value, len(indices)) for key, value in fields if _is_large(value)}
    if not columns:
        return collate_tensors([first, *samples_at(dataset, indices[1:])])
    samples = []
    for row, index in enumerate(indices):
        sample = secured([dataset[index]]) if row else first
        if type(sample) is kind:
            sample = [sample] if bare else sample.copy() if kind is dict else list(sample)
            for key, column in columns.items():
                with suppress(LookupError):
                    sample[key] = column.put(row, sample[key])
        elif bare:
            sample = [sample]
        samples.append(sample)
    whole = {key: column.batch for key, column in columns.items() if column.filled == len(samples)}
    for sample in samples:
        for key in whole:
            sample[key] = 0
    batch = collate_tensors(samples)
    for key, tensor in whole.items():
        batch[key] = tensor
    return batch[0] if bare else batch


def _is_large(value: Any) -> bool:
    if type(value) is np.ndarray:
        return value.nbytes >= (_LARGE_BYTES if value.base is None else _LARGE_VIEW_BYTES) and value.dtype in _DTYPES
    if type(value) is not torch.Tensor or value.is_nested or value.layout is not torch.strided:
        return False
    # A view most likely shows data that the dataset keeps, so letting go of it would free nothing.
    return value.nbytes >= _LARGE_BYTES and value._base is None and _is_plain(value)


def _is_plain(tensor: torch.Tensor) -> bool:
    return tensor.dtype in _ARRAY_DTYPES and tensor.is_cpu and not tensor.requires_grad


class _Column:
    """One large field of a batch that is being filled."""

    def __init__(self, example: Any, length: int) -> None:
        self._kind = (type(example), example.dtype, example.shape)
        self._array = np.empty((length, *example.shape), _ARRAY_DTYPES.get(example.dtype, example.dtype))
        self.batch, self.filled = torch.from_numpy(self._array), 0

    def put(self, row: int, value: Any) -> Any:
        """What stands for `value` from now on: its row of the batch, or itself if it does not fit."""
        if not _is_large(value) or (type(value), value.dtype, value.shape) != self._kind:
            return value
        self.filled += 1
        if type(value) is torch.Tensor:
            return self.batch[row].copy_(value)
        # torch would wake its threads for each sample, which costs more than the copy.
        self._array[row] = value
        return self._array[row]


def holds_only_tensors(dataset: Any) -> bool:
    """Whether it is torch's own `TensorDataset`, or a `Subset` of one, and no subclass that might do more."""
    while type(dataset) is Subset:
        dataset = dataset.dataset
    return type(dataset) is TensorDataset and all(
        type(tensor) is torch.Tensor and tensor.layout is torch.strided for tensor in dataset.tensors
    )


def gather_tensors(dataset: Any, indices: Any) -> Any:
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
