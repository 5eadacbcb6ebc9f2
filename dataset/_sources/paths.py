"""A list of files, and `list_files`. Their names and sizes are part of a checkpoint's fingerprint."""

from __future__ import annotations

from functools import cached_property
from typing import Any

from feedline._operators.full_shuffle import Permute
from feedline.formats.columns.blocks import StringBlock, object_array
from feedline.formats.storage.files import expand_paths, file_versions, path_text
from feedline.formats.storage.urls import revealed
from feedline.iterators.plans.kinds import FileList
from feedline.iterators.plans.nodes import Node, node
from feedline.iterators.plans.random_keys import seed_argument
from feedline.iterators.plans.specs import TensorSpec
from feedline.iterators.stages.in_memory import InMemory


@node
class Paths(InMemory, FileList):
    name = "list_files"

    @cached_property
    def paths(self) -> list[str]:
        return [path_text(path) for path in self.block.elements()]

    def spec(self) -> Any:
        return TensorSpec((), str)

    def content_key(self) -> str:
        return repr(list(map(list, file_versions(self.paths))))


def make_paths(filenames: Any) -> Node:
    return Paths(StringBlock(object_array(expand_paths(filenames))))


def make_file_list(file_pattern: Any, shuffle: Any, seed: int | None) -> Node:
    paths = Paths(StringBlock(object_array(sorted(set(map(revealed, expand_paths(file_pattern)))))))
    return Permute(paths, seed_argument(seed), True) if shuffle else paths
