"""Checks of users' arguments, so that a bad one raises at the call that was given it."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from feedline.formats.errors import InvalidArgumentError


def integer(name: str, value: Any, minimum: int | None = None) -> int:
    try:
        if isinstance(value, bool):
            raise TypeError
        number = operator.index(value)
    except TypeError:
        raise InvalidArgumentError(f"{name} must be an integer, not {value!r}") from None
    if minimum is not None and number < minimum:
        raise InvalidArgumentError(f"{name} must be at least {minimum}, not {number}")
    return number


def function(name: str, value: Any) -> Callable[..., Any]:
    if not callable(value):
        raise InvalidArgumentError(f"{name} must be a function, not {type(value).__name__}")
    checked: Callable[..., Any] = value
    return checked
