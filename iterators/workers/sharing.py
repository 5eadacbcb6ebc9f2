"""Shared tensors and the objects of `multiprocessing`, pickled so that a fresh worker shares them and has no copy.

`multiprocessing` lets them be pickled only while it starts a process, whose launcher passes their file descriptors on.
`Handover` stands in for that launcher.
"""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing import context, reduction
from typing import Any, NamedTuple, NoReturn

from feedline.formats.errors import FailedPreconditionError

# In a worker: the descriptors that came with the job that it is loading.
_received: dict[int, int] = {}


def accept(descriptors: list[int]) -> None:
    """Closes what the job before has left unclaimed."""
    while _received:
        os.close(_received.popitem()[1])
    _received.update(enumerate(descriptors))


class Descriptor(NamedTuple):
    number: int

    def detach(self) -> int:
        return _received.pop(self.number)


class Handover:
    """The descriptors that must go with a pickle. They are its own, until `close`."""

    DupFd = Descriptor

    def __init__(self) -> None:
        self.descriptors: list[int] = []

    def duplicate_for_child(self, descriptor: int) -> int:
        self.descriptors.append(os.dup(descriptor))
        return len(self.descriptors) - 1

    @contextmanager
    def collecting(self) -> Iterator[None]:
        context.set_spawning_popen(self)  # type: ignore[arg-type]
        try:
            yield
        finally:
            context.set_spawning_popen(None)

    def close(self) -> None:
        while self.descriptors:
            os.close(self.descriptors.pop())

    __del__ = close


def reduce_shared(value: Any) -> Any:
    """How to pickle `value` for a `Handover`, or None if it is not shared."""
    kind, torch = type(value), sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        # torch's own pickle of a tensor refers to its storage.
        dense = value.layout is torch.strided and kind in (torch.Tensor, torch.nn.Parameter)
        return NotImplemented if dense and _is_shared(value.untyped_storage()) else None
    if torch is not None and kind is torch.TypedStorage and _is_shared(value._untyped_storage):
        return _reduce_storage(value._untyped_storage, value.dtype)
    if kind.__module__ == "multiprocessing.sharedctypes" and hasattr(value, "get_lock"):
        # The lock of a fork context has no name by which another program could open it.
        unnamed = getattr(getattr(value.get_lock(), "_semlock", None), "name", "") is None
        return (_without_lock, (value.get_obj(),)) if unnamed else None
    reducer = reduction.ForkingPickler._extra_reducers.get(kind)  # type: ignore[attr-defined]
    in_shared_memory = isinstance(value, ctypes._SimpleCData | ctypes.Array | ctypes.Structure) and hasattr(
        value, "_wrapper"
    )
    return reducer(value) if reducer and (in_shared_memory or kind.__module__.startswith("multiprocessing.")) else None


def _is_shared(storage: Any) -> bool:
    """One that maps a named file says that it is too, but has kept no descriptor."""
    return bool(storage.device.type == "cpu" and storage.is_shared() and storage.size() and storage.filename is None)


def _reduce_storage(storage: Any, dtype: Any) -> Any:
    """torch's own reduction counts on being unpickled once, and every worker unpickles this."""
    if sys.modules["torch"].multiprocessing.get_sharing_strategy() == "file_system":
        return (_storage_of, (dtype, None, storage._share_filename_cpu_()))
    descriptor, size = storage._share_fd_cpu_()
    return (_storage_of, (dtype, reduction.DupFd(descriptor), (size,)))


def _storage_of(dtype: Any, handed: Descriptor | None, place: tuple[Any, ...]) -> Any:
    torch = sys.modules["torch"]
    if handed is None:
        storage = torch.UntypedStorage._new_shared_filename_cpu(*place)
    else:
        with open(handed.detach(), "rb", 0) as file:
            storage = torch.UntypedStorage._new_shared_fd_cpu(file.fileno(), *place)
    return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def _without_lock(raw: Any) -> Any:
    raw.get_obj = lambda: raw
    raw.get_lock = raw.acquire = _refuse_lock
    return raw


def _refuse_lock(*arguments: Any, **keywords: Any) -> NoReturn:
    raise FailedPreconditionError(
        "The lock of this shared value reaches only forked processes, and this worker is a fresh interpreter. "
        'Make the value with multiprocessing.get_context("spawn").'
    )
