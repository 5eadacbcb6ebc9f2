"""A list of files, and `list_files`. Their names and sizes are part of a checkpoint's fingerprint."""

from __future__ import annotations

import os
from typing import Any

from feedline._operators.permute import Permute
from feedline._sources.in_memory import InMemory
from feedline.formats.blocks import StringBlock, object_array
from feedline.formats.files import base_name, expand_paths, file_size
from feedline.iterators.keys import seed_argument
from feedline.iterators.plan import Node, node
from feedline.iterators.specs import TensorSpec


@node
class Paths(InMemory):
    @property
    def name(self) -> str:
        return "list_files"

    @property
    def paths(self) -> list[str]:
        return self.block.elements()

    def settings(self) -> dict[str, Any]:
        return describe_files(self.paths)

    def spec(self) -> Any:
        return TensorSpec((), str)

    def content_key(self) -> str:
        return repr([file_version(path) for path in self.paths])


def describe_files(paths: list[str]) -> dict[str, Any]:
    sizes = [_size(path) for path in paths]
    listing = ", ".join(f"{base_name(path)} ({size} bytes)" for path, size in zip(paths, sizes, strict=True))
    if len(paths) == 1:
        return {"file": listing}
    return {"files": len(paths), "bytes": sum(size or 0 for size in sizes), "listing": listing}


def file_version(path: str) -> list[Any]:
    """What changes when a file is written again."""
    try:
        status = os.stat(path)
    except OSError:
        return [path, None, None]
    return [os.path.abspath(path), status.st_size, status.st_mtime_ns]


def _size(path: str) -> int | None:
    try:
        return file_size(path)
    except FileNotFoundError:
        return None


def make_paths(filenames: Any) -> Node:
    return Paths(StringBlock(object_array(expand_paths(filenames))))


def make_file_list(file_pattern: Any, shuffle: Any, seed: int | None) -> Node:
    paths = Paths(StringBlock(object_array(sorted(set(expand_paths(file_pattern))))))
    return Permute(paths, seed_argument(seed), True) if shuffle else paths
