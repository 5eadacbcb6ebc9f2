"""A list of files, and `list_files`. Their names and sizes are part of a checkpoint's fingerprint."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np

from feedline._operators.full_shuffle import Permute
from feedline.formats.columns.blocks import Block, Rows, StringBlock, object_array
from feedline.formats.columns.origins import Listing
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

    @cached_property
    def _listing(self) -> Listing:
        return Listing(self.paths)

    def rows_at(self, positions: Rows) -> Block:
        return self.block.take(positions).located(self._listing.origins(positions))

    def whole(self) -> Block | None:
        return self.rows_at(np.arange(len(self.block)))

    def spec(self) -> Any:
        return TensorSpec((), str)

    def content_key(self) -> str:
        return repr(list(map(list, file_versions(self.paths))))


def make_paths(filenames: Any) -> Node:
    return Paths(StringBlock(object_array(expand_paths(filenames))))


def make_file_list(file_pattern: Any, shuffle: Any, seed: int | None) -> Node:
    paths = Paths(StringBlock(object_array(sorted(set(map(revealed, expand_paths(file_pattern)))))))
    return Permute(paths, seed_argument(seed), True) if shuffle else paths
