"""String handles: the names by which a feedable iterator finds the others."""

from __future__ import annotations

import os
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

from feedline.formats.errors import InvalidArgumentError

_iterators: WeakValueDictionary[str, Any] = WeakValueDictionary()
_names: WeakKeyDictionary[Any, str] = WeakKeyDictionary()


class StringHandle(str):
    """Keeps its iterator alive, since programs often hold the handle alone."""

    iterator: Any

    def __reduce__(self) -> Any:
        return (str, (str(self),))


def register_handle(iterator: Any, name: str | None) -> StringHandle:
    """A name that is given again passes to the newer iterator."""
    if name is None:
        name = _names.get(iterator) or f"unnamed-{os.urandom(8).hex()}"
    elif not isinstance(name, str) or not name:
        raise InvalidArgumentError(f"A handle's name must be a string that is not empty, not {name!r}")
    _iterators[name], _names[iterator] = iterator, name
    handle = StringHandle(name)
    handle.iterator = iterator
    return handle


def find_iterator(handle: str) -> Any:
    return handle.iterator if isinstance(handle, StringHandle) else _iterators.get(handle)
