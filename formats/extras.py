"""Optional dependencies, imported when they are first used."""

from __future__ import annotations

import importlib
from typing import Any


def require(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module.partition(".")[0]:
            raise
        raise ImportError(
            f"This needs {error.name}, which is not installed. Install Feedline with its '{extra}' extra: "
            f'pip install ".[{extra}]" in its folder.',
            name=error.name,
        ) from None
