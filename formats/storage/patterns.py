"""Brace ranges, lists with commas, and which names in a folder are data."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator
from typing import Any

from feedline.formats.storage.urls import is_web

# What Spark and Hadoop leave beside their data.
_MARKERS = ("_SUCCESS", "_metadata", "_common_metadata", "_committed_", "_started_", "_temporary", "_spark_metadata")
_BRACES = re.compile(r"\{(?:([0-9]+)\.\.([0-9]+)|([^{},]*(?:,[^{},]*)+))\}")
_WILDCARD = re.compile(r"[*?[]")


def is_data_name(name: str) -> bool:
    return not name.startswith((".", *_MARKERS))


def without_indexes(paths: list[str], pattern: str = "*") -> list[str]:
    """What a folder or glob holds, without each DALI index `x.idx` that lies beside its data, `x` or `x.*`."""
    if not pattern.endswith("*") or not any(path.endswith(".idx") for path in paths):
        return paths
    data = {stem for path in paths if not path.endswith(".idx") for stem in _stems(path)}
    return [path for path in paths if not (path.endswith(".idx") and path.removesuffix(".idx") in data)]


def _stems(path: str) -> Iterator[str]:
    while True:
        yield path
        path, suffix = os.path.splitext(path)
        if not suffix:
            return


def has_wildcards(pattern: str) -> bool:
    return _WILDCARD.search(pattern) is not None


def split_at_real_folder(pattern: str, is_folder: Callable[[str], bool]) -> tuple[str, str]:
    """The leading folders whose braces belong to their names, since they exist, and the rest of the pattern."""
    start = 0
    while braces := _BRACES.search(pattern, start):
        stop = pattern.find("/", braces.end())
        if stop < 0 or not is_folder(pattern[:stop]):
            break
        start = stop + 1
    return pattern[:start], pattern[start:]


def has_braces(pattern: str) -> bool:
    return _BRACES.search(pattern) is not None


def expand_first_braces(pattern: str) -> Iterator[str]:
    braces = _BRACES.search(pattern)
    assert braces is not None
    first, last, words = braces.groups()
    for choice in words.split(",") if words else _numbers(first, last):
        yield pattern[: braces.start()] + choice + pattern[braces.end() :]


def expand_braces(pattern: str) -> Iterator[str]:
    if has_braces(pattern):
        for choice in expand_first_braces(pattern):
            yield from expand_braces(choice)
    else:
        yield pattern


def _numbers(first: str, last: str) -> Iterator[str]:
    padded = any(len(end) > 1 and end.startswith("0") for end in (first, last))
    width = max(len(first), len(last)) if padded else 0
    step = 1 if int(first) <= int(last) else -1
    return (str(number).zfill(width) for number in range(int(first), int(last) + step, step))


def split_patterns(paths: Any) -> Any:
    """PaddlePaddle's way of naming several patterns in one string."""
    if isinstance(paths, list | tuple):
        return [split_patterns(path) for path in paths]
    if not isinstance(paths, str) or os.path.exists(paths):
        return paths
    # A comma inside braces belongs to its pattern, and one in a web address's query to that.
    separator = r",(?=\w+://)" if is_web(paths) else r",(?![^{}]*\})"
    return [part for part in re.split(separator, paths) if part]
