"""Noticing a function that keeps hold of what it returns, and so may write its next result over this one.

Results are collected many at a time, so such a function's would all end up equal to the last. Copying every result
would be dear. A fresh one is told apart by having no reference to it but ours.
"""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from feedline.formats.columns.trees import is_tensor, leaves

_MUTABLE = (np.ndarray, list, dict)
# A long list is data, whose first items stand for the rest.
_LIST_ITEMS = 4


def is_kept_elsewhere(results: list[Any], element: Any) -> bool:
    """Whether something besides `results` and the input `element` can change part of the last result."""
    if not isinstance(results[-1], (*_MUTABLE, tuple)) and not is_tensor(results[-1]):
        return False
    given = {id(element)} | {id(part) for _, leaf in leaves(element) for part in (leaf, getattr(leaf, "base", None))}
    return _shared(results, -1, given)


def _shared(holder: Any, key: Any, given: set[int]) -> bool:
    references, value = _references(holder, key), holder[key]
    if id(value) in given:
        return False
    if (isinstance(value, _MUTABLE) or is_tensor(value)) and references > _ONLY_HOLDER:
        return True
    if isinstance(value, np.ndarray):
        # A view refers to its base, and the list made here does too.
        writable_base = isinstance(value.base, np.ndarray | bytearray) and id(value.base) not in given
        return writable_base and value.flags.writeable and _references_to([value.base]) > _ONLY_HOLDER + 1
    count = len(value) if isinstance(value, tuple) else min(len(value), _LIST_ITEMS) if type(value) is list else 0
    keys = value if type(value) is dict else range(count)
    return any(_shared(value, inner, given) for inner in keys)


def _references(holder: Any, key: Any) -> int:
    return sys.getrefcount(holder[key])


def _references_to(box: list[Any]) -> int:
    return _references(box, 0)


# How much counting itself adds differs between Python versions.
_ONLY_HOLDER = _references_to([[]])
