"""PaddlePaddle's way of naming several patterns in one string."""

from __future__ import annotations

import os
import re
from typing import Any

from feedline.formats.storage.urls import is_web


def split_patterns(paths: Any) -> Any:
    if isinstance(paths, list | tuple):
        return [split_patterns(path) for path in paths]
    if not isinstance(paths, str) or os.path.exists(paths):
        return paths
    # A comma inside braces belongs to its pattern, and one in a web address's query to that.
    separator = r",(?=\w+://)" if is_web(paths) else r",(?![^{}]*\})"
    return [part for part in re.split(separator, paths) if part]
