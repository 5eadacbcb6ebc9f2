"""Feedline: fast input pipelines for training loops, with exact resume from small checkpoints.

The public API is the names in `__all__`, and those of the submodules `data_type`, `image`, `integrations`,
`reader`, `testing`, `torch` and `train`. Everything else may change.
"""

import ast
from importlib import import_module
from pathlib import Path
from typing import Any

# The core is loaded now, and the rest when it is first used, to keep `import feedline` quick.
from feedline import _dataset  # noqa: F401

__version__ = "0.2.0"

_MODULE_OF = {
    alias.name: statement.module
    for statement in ast.parse(Path(__file__).with_suffix(".pyi").read_bytes()).body
    if isinstance(statement, ast.ImportFrom)
    for alias in statement.names
}

# `from feedline import *` must not need PyTorch.
__all__ = sorted(_MODULE_OF.keys() - {"torch"})


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'feedline' has no attribute {name!r}")
    if _MODULE_OF[name] == "feedline":
        return import_module(f"feedline.{name}")
    value = globals()[name] = getattr(import_module(_MODULE_OF[name]), name)
    return value


def __dir__() -> list[str]:
    return __all__
