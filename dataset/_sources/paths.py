"""A list of files, and `list_files`. Their names and sizes are part of a checkpoint's fingerprint."""

from __future__ import annotations

from typing import Any

from feedline._operators.full_shuffle import Permute
from feedline.formats.columns.blocks import StringBlock, object_array
from feedline.formats.storage.files import base_name, expand_paths, file_sizes, file_versions, path_text
from feedline.formats.storage.urls import revealed
from feedline.iterators.plans.nodes import Node, node
from feedline.iterators.plans.random_keys import seed_argument
from feedline.iterators.plans.specs import TensorSpec
from feedline.iterators.stages.in_memory import InMemory


@node
class Paths(InMemory):
    @property
    def name(self) -> str:
        return "list_files"

    @property
    def paths(self) -> list[str]:
        return [path_text(path) for path in self.block.elements()]

    def settings(self) -> dict[str, Any]:
        return describe_files(self.paths)

    def spec(self) -> Any:
        return TensorSpec((), str)

    def content_key(self) -> str:
        return repr(file_versions(self.paths))


def describe_files(paths: list[str]) -> dict[str, Any]:
    sizes = file_sizes(paths)
    listing = ", ".join(f"{base_name(path)} ({size} bytes)" for path, size in zip(paths, sizes, strict=True))
    if len(paths) == 1:
        return {"file": listing}
    return {"files": len(paths), "bytes": sum(size or 0 for size in sizes), "listing": listing}


def make_paths(filenames: Any) -> Node:
    return Paths(StringBlock(object_array(expand_paths(filenames))))


def make_file_list(file_pattern: Any, shuffle: Any, seed: int | None) -> Node:
    paths = Paths(StringBlock(object_array(sorted(set(map(revealed, expand_paths(file_pattern)))))))
    return Permute(paths, seed_argument(seed), True) if shuffle else paths
