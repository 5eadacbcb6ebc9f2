"""Files of tables, whose columns are learned from the first file when the dataset is first used."""

from __future__ import annotations

import os
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import field
from functools import cached_property
from itertools import islice
from typing import Any

from feedline._operators.cache import Cache
from feedline._operators.epoch import EpochShift
from feedline._operators.repeat import Repeat
from feedline._operators.shard import Shard
from feedline._operators.shuffle import Reorder
from feedline._operators.skip import Skip
from feedline._operators.split import Split
from feedline._operators.take import Take
from feedline._sources.files import Files, Reading
from feedline._sources.indexed_files import IndexedFiles, in_any_order
from feedline._sources.paths import Paths
from feedline.formats.errors import DataLossError, FailedPreconditionError
from feedline.formats.records.format import OnDamage, RecordFormat
from feedline.formats.storage.background import map_in_parallel
from feedline.formats.storage.files import FileVersion, file_version, is_remote, known_version, path_text
from feedline.iterators.one_shot import OneShotIterator, start_run
from feedline.iterators.plans.kinds import Transparent
from feedline.iterators.plans.lengths import Countable
from feedline.iterators.plans.nodes import Node, node, random_stages
from feedline.iterators.plans.placeholders import Deferred

# Given a format, paths and what to do about damage: the format to read all the files with, and a record's spec.
Learn = Callable[[Any, Iterator[str], OnDamage], tuple[RecordFormat, Any]]

# These only choose among their input's elements, or reorder them.
_CHOOSERS = (Reorder, Repeat, Shard, Take, Skip, Split, Cache, EpochShift, Transparent)
# So many paths are looked at, unless they are a list; others may be endless.
_MOST_FILES = 1000


@node
class TableFiles(Files):
    learn: Learn
    # Whether the files can be read without learning anything first.
    independent: bool
    _memo: list[Reading] = field(default_factory=list, init=False)

    def spec(self) -> Any:
        # Where the arguments give the spec, asking for it opens no file.
        spec = self._learned.record_spec if self.reading.record_spec is None else self.reading.record_spec
        if spec is None:
            raise FailedPreconditionError(f"The spec of {self.name} comes from its files, and they are all empty")
        return self.reading.element_spec(spec)

    def final_reading(self) -> Reading:
        return self.reading if self.independent else self._learned

    @property
    def _learned(self) -> Reading:
        if not self._memo:
            self._memo.append(self._learn())
        return self._memo[0]

    def _learn(self) -> Reading:
        def on_damage(error: DataLossError) -> None:
            # With "skip", the pass that reads the file logs and counts it.
            if self.reading.on_corrupt != "skip":
                raise error

        with closing(_first_paths(self.input)) as paths:
            record_format, spec = self.learn(self.reading.format, paths, on_damage)
        return self.reading._replace(format=record_format, record_spec=spec)


@node
class IndexedTableFiles(IndexedFiles):
    learn: Learn

    def spec(self) -> Any:
        return self._in_order.spec()

    def indexing_advice(self) -> str:
        return super().indexing_advice().replace(" uncompressed", "")

    @cached_property
    def _in_order(self) -> TableFiles:
        return TableFiles(self.input, self.reading, self.parallel_reads, self.learn, independent=True)


class _UncountableError(DataLossError, TypeError):
    """`list(ds)` asks for the length first. It passes over a TypeError, and then meets the damage in its turn."""


@node
class CountedTableFiles(TableFiles, Countable):
    """Files that say how many rows they have. `count_rows` is None where not all of those come out."""

    count_rows: Callable[[str], int] | None = None
    _counts: dict[str, tuple[FileVersion, int]] = field(default_factory=dict, init=False)

    def can_count(self) -> bool:
        names = in_any_order(self.input)
        return bool(self.count_rows and names.random_access() and not names.endless() and not random_stages(names))

    def count(self, files: int) -> int:
        with closing(_paths_of(in_any_order(self.input))) as listed:
            paths = list(islice(listed, files))
        counted = map_in_parallel(self._count, paths) if any(map(is_remote, paths)) else map(self._count, paths)
        return sum(counted)

    def _count(self, path: str) -> int:
        assert self.count_rows is not None
        if path not in self._counts or self._counts[path][0] != file_version(path):
            try:
                count = self.count_rows(path)
            except DataLossError as error:
                raise _UncountableError(*error.args) from None
            self._counts[path] = (known_version(path), count)
        return self._counts[path][1]


def _first_paths(plan: Node) -> Generator[str, None, None]:
    """The paths as they were listed, before any shuffle or shard, so that every epoch and rank finds one schema."""
    while isinstance(plan, _CHOOSERS) or (
        isinstance(plan, Deferred) and plan.sources and not any(map(callable, plan.arguments))
    ):
        plan = plan.inputs[0]
    return _paths_of(plan, None if isinstance(plan, Paths) else _MOST_FILES)


def _paths_of(plan: Node, most: int | None = None) -> Generator[str, None, None]:
    paths: OneShotIterator[Any] = OneShotIterator(start_run(plan, 0))
    with paths:
        for path in islice(paths, most):
            if isinstance(path, str | bytes | os.PathLike):
                yield path_text(path)
