"""Checks for your own pipelines and sources. Feedline's tests put every operator through the same ones."""

from __future__ import annotations

import json
from collections.abc import Callable
from itertools import islice
from typing import Any

import numpy as np

from feedline._dataset import Dataset
from feedline.formats.columns.ragged import Ragged
from feedline.formats.columns.trees import Path, branch_of, describe_path, outline
from feedline.iterators.iterator import Iterator

__all__ = ["assert_resumable", "assert_same"]

_NEXT_EPOCH_ELEMENTS = 8


def assert_resumable(ds: Dataset[Any] | Callable[[], Dataset[Any]], *, max_elements: int = 200) -> None:
    """Checks that a dataset resumes exactly. Every built-in source and method passes this check.

    It saves after every element, restores each state through JSON into a new iterator, and compares what follows. It
    also saves and restores after every element in turn, and checks the start of the next epoch.

    Args:
        ds: The dataset, or a function that builds it anew each time.
        max_elements: How many elements to try, so the dataset may be endless.

    Raises:
        AssertionError: A restored iterator gives other elements.

    >>> fl.testing.assert_resumable(fl.Dataset.range(20).shuffle(5).batch(3))
    """

    def fresh(state: str | None = None) -> Iterator[Any]:
        iterator = (ds if isinstance(ds, Dataset) else ds())._elements()
        if state is not None:
            iterator.load_state_dict(json.loads(state))
        return iterator

    with fresh() as unbroken:
        elements, states = [], [_saved(unbroken)]
        for element in islice(unbroken, max_elements):
            elements.append(element)
            states.append(_saved(unbroken))
        ended = len(elements) < max_elements
        cuts = list(enumerate(states)) + ([(len(elements), _saved(unbroken))] if ended else [])
        unbroken.next_epoch()
        next_epoch = list(islice(unbroken, _NEXT_EPOCH_ELEMENTS))

    for cut, state in cuts:
        with fresh(state) as restored:
            _expect(restored, elements[cut:], f"After a restore at element {cut}", ends=ended)
            if cut in (0, len(elements) // 2, len(elements)):
                restored.next_epoch()
                _expect(restored, next_epoch, f"In the epoch after a restore at element {cut}", ends=False)

    state = states[0]
    for cut, element in enumerate(elements):
        with fresh(state) as first, fresh(_saved(first)) as second:
            _expect(second, [element], f"After restoring twice at each element up to {cut}", ends=False)
            state = _saved(second)


def assert_same(actual: Any, expected: Any) -> None:
    """Checks that two elements, or lists of them, have the same structure, types, dtypes, shapes and values.

    Args:
        actual: What was given.
        expected: What should have been.

    Raises:
        AssertionError: They differ. The message says where.

    >>> fl.testing.assert_same(list(fl.Dataset.range(2).batch(2)), [np.array([0, 1])])
    """
    if difference := _difference(actual, expected, ()):
        raise AssertionError(difference)


def _saved(iterator: Iterator[Any]) -> str:
    return json.dumps(iterator.state_dict(), allow_nan=False)


def _expect(iterator: Iterator[Any], expected: list[Any], when: str, *, ends: bool) -> None:
    actual = list(islice(iterator, len(expected) + ends))
    for number, (found, wanted) in enumerate(zip(actual, expected, strict=False)):
        if difference := _difference(found, wanted, ()):
            raise AssertionError(f"{when}, {number} elements on: {difference}")
    if len(actual) != len(expected):
        count = "more" if len(actual) > len(expected) else len(actual)
        raise AssertionError(f"{when}, {len(expected)} elements should follow, and {count} did")


def _difference(actual: Any, expected: Any, path: Path) -> str | None:
    where, branch = describe_path(path), branch_of(expected)
    if isinstance(actual, Dataset) and isinstance(expected, Dataset):
        return _difference(list(actual._elements()), list(expected._elements()), path)
    if type(actual) is not type(expected) or (branch is not None and not branch.matches(branch_of(actual))):
        return f"{where} is {outline(actual)}, not {outline(expected)}"
    if branch is not None:
        return _first_difference(branch.keys, branch.children(actual), branch.children(expected), path)
    if isinstance(expected, Ragged):
        return _difference((actual.values, actual.offsets), (expected.values, expected.offsets), path)
    if isinstance(expected, list):
        if len(actual) != len(expected):
            return f"{where} has {len(actual)} items, not {len(expected)}"
        return _first_difference(range(len(expected)), actual, expected, path)
    if isinstance(expected, float | complex) or hasattr(expected, "__array__"):
        found, wanted = np.asarray(actual), np.asarray(expected)
        if (found.dtype, found.shape) != (wanted.dtype, wanted.shape):
            return f"{where} is {found.dtype} of shape {found.shape}, not {wanted.dtype} of shape {wanted.shape}"
        if wanted.dtype.kind == "O":
            return _first_difference(range(wanted.size), found.flat, wanted.flat, path)
        equal = np.array_equal(found, wanted, equal_nan=wanted.dtype.kind in "fcmM")
    else:
        equal = actual == expected
    return None if equal else f"{where} is {actual!r:.200}, not {expected!r:.200}"


def _first_difference(keys: Any, actual: Any, expected: Any, path: Path) -> str | None:
    differences = (_difference(a, b, (*path, key)) for key, a, b in zip(keys, actual, expected, strict=True))
    return next(filter(None, differences), None)
