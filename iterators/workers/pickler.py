"""How tensors, and classes that only `__main__` knows, are pickled between a parent and its workers."""

from __future__ import annotations

import gc
import io
import pickle
import sys
from collections.abc import Callable
from functools import cache
from importlib import import_module
from multiprocessing.context import get_spawning_popen
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

from feedline.formats.pickling import pickler_class
from feedline.iterators.workers.sharing import reduce_shared

# In a worker: the classes that came by value with a job, and the ids by which cloudpickle knows them.
_parents_classes: WeakKeyDictionary[type, str] = WeakKeyDictionary()
# Classes that a parent and its forked worker both have, at the same address.
_by_address: WeakValueDictionary[int, type] = WeakValueDictionary()
in_forked_worker = False


def dumps_for_worker(
    value: Any, buffer_callback: Callable[[Any], bool] | None = None, *, to_parent: bool = False, to_fork: bool = False
) -> bytes:
    file = io.BytesIO()
    pickler = _worker_pickler()(file, protocol=5, buffer_callback=buffer_callback)
    pickler.to_parent, pickler.to_fork, pickler.shares = to_parent, to_fork, get_spawning_popen() is not None
    # What is mapped again is read-only, and a result may be changed by its receiver.
    pickler.views_by_path = not to_parent
    pickler.dump(value)
    return file.getvalue()


def loads_from_parent(pickled: Any, buffers: list[Any]) -> Any:
    """Notes the classes that come by value, so that they go back by reference.

    Sent back by value, they would replace the methods of the parent's class with copies that see stale globals.
    """
    return _NotingUnpickler(io.BytesIO(pickled), buffers=buffers).load()


class _NotingUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if not module.startswith("cloudpickle") or name not in ("_make_skeleton_class", "_make_skeleton_enum"):
            return found

        def make_and_note(*arguments: Any) -> type:
            kind: type = found(*arguments)
            if (identity := _tracker("BY_CLASS").get(kind)) is not None:
                _parents_classes[kind] = identity
            return kind

        return make_and_note


def _tracker(direction: str) -> Any:
    return getattr(sys.modules.get("cloudpickle.cloudpickle"), f"_DYNAMIC_CLASS_TRACKER_{direction}", {})


def _own_class(identity: str) -> Any:
    return _tracker("BY_ID")[identity]


@cache
def _is_inherited(kind: type) -> bool:
    """A forked worker froze what it inherited, which the collector then does not list."""
    return not any(made_here is kind for made_here in gc.get_objects())


def _class_at(address: int, name: str) -> type:
    if address not in _by_address:
        pending = [object]
        seen = set()
        while pending:
            if id(kind := pending.pop()) not in seen:
                seen.add(id(kind))
                pending += type.__subclasses__(kind)
                if id(kind) == address:
                    _by_address[address] = kind
    if (found := _by_address.get(address)) is None or found.__qualname__ != name:
        raise pickle.UnpicklingError(f"The class {name} is not in both processes. Define it before the workers start.")
    return found


@cache
def _worker_pickler() -> Any:
    class Pickler(pickler_class()):  # type: ignore[misc]
        def reducer_override(self, value: Any) -> Any:
            kind = type(value)
            if self.shares and (shared := reduce_shared(value)) is not None:
                return shared
            if kind.__name__ == "Tensor" and kind.__module__ == "torch":
                return _tensor_as_array(value)
            if not isinstance(value, type):
                return super().reducer_override(value)
            if self.to_parent and value in _parents_classes:
                return (_own_class, (_parents_classes[value],))
            by_value = super().reducer_override(value)
            if by_value is not NotImplemented and (
                self.to_fork or (self.to_parent and in_forked_worker and _is_inherited(value))
            ):
                return (_class_at, (id(value), value.__qualname__))
            return by_value

    return Pickler


def _tensor_as_array(tensor: Any) -> Any:
    """An array is sent from where it lies. torch's own pickle copies, twice, the whole storage behind a view."""
    if tensor.__dict__:
        return NotImplemented
    try:
        if tensor.dtype is sys.modules["torch"].bfloat16 and not tensor.requires_grad:
            return (_tensor_of, (tensor.view(sys.modules["torch"].int16).numpy(), None, "bfloat16"))
        array = tensor.numpy()
    except (TypeError, RuntimeError):
        # It is sparse, on a device, part of a graph, or of a dtype that NumPy lacks.
        return NotImplemented
    if array.flags.c_contiguous:
        return (_tensor_of, (array,))
    # Axes go in the order of their strides, which keeps a layout such as channels-last.
    axes = sorted(range(array.ndim), key=lambda axis: -array.strides[axis])
    dense = array.transpose(axes)
    return (_tensor_of, (dense if dense.flags.c_contiguous else dense.copy(), list(map(axes.index, range(len(axes))))))


def _tensor_of(array: Any, axes: list[int] | None = None, dtype: str | None = None) -> Any:
    torch = import_module("torch")
    tensor = torch.from_numpy(array if axes is None else array.transpose(axes))
    return tensor if dtype is None else tensor.view(getattr(torch, dtype))
