"""Reading records from files, whatever the format: an interleave of one child for each file."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import closing
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from feedline._sources.paths import Paths
from feedline.formats.columns.blocks import BLOCK_BYTES, Block, StringBlock, object_array, tree_block
from feedline.formats.columns.origins import pack_origins
from feedline.formats.errors import DataLossError, InvalidArgumentError
from feedline.formats.records.format import Place, RecordFormat, RecordsIterator
from feedline.formats.storage.files import is_remote, known_version, path_text
from feedline.iterators.plans.context import Context
from feedline.iterators.plans.kinds import FileList, Source, beneath_transparent
from feedline.iterators.plans.nodes import AUTOTUNE, Node, Operator, node
from feedline.iterators.plans.specs import TensorSpec
from feedline.iterators.probing import probe_spec
from feedline.iterators.runtime.cancellation import Scope
from feedline.iterators.runtime.stream import Cursor, Output, Stream
from feedline.iterators.stages.interleaving import DEFAULT_CYCLE, Interleaving
from feedline.iterators.workers.read_ahead import ReadAhead

_BYTES_AHEAD = 4 * BLOCK_BYTES


class Reading(NamedTuple):
    """How each file is read. `record_spec` is None where only the data can tell."""

    call: str
    format: RecordFormat
    record_spec: Any
    with_keys: bool
    on_corrupt: str

    def element_spec(self, record_spec: Any) -> Any:
        return (TensorSpec((), str), record_spec) if self.with_keys else record_spec


@node
class Files(Operator, Source):
    """The records of the files that its input names."""

    reading: Reading
    parallel_reads: int

    def __post_init__(self) -> None:
        self.name = self.reading.call

    @property
    def cycle_length(self) -> int:
        return DEFAULT_CYCLE if self.parallel_reads == AUTOTUNE else max(1, self.parallel_reads)

    def settings(self) -> dict[str, Any]:
        options = {"with_keys": self.reading.with_keys, "on_corrupt": self.reading.on_corrupt}
        return self.reading.format.settings() | options | {"num_parallel_reads": self.cycle_length}

    def spec(self) -> Any:
        if self.reading.record_spec is None:
            return probe_spec(self)
        return self.reading.element_spec(self.reading.record_spec)

    def open(self, context: Context, cursor: Cursor) -> Stream:
        if not context.may_overlap(self):
            return self._records(context, cursor)
        # Reading, checking and decompressing release the GIL, and so run beside the stages that follow.
        scope = Scope(context.scope)
        records = self._records(context._replace(scope=scope), cursor)
        return ReadAhead(context, scope, records, AUTOTUNE, byte_budget=_BYTES_AHEAD)

    def _records(self, context: Context, cursor: Cursor) -> Stream:
        names = beneath_transparent(self.input)
        if isinstance(names, Paths) and names.cardinality() == 1:
            return self._one_file(names.paths[0]).open(context, cursor)
        threads = self.parallel_reads if self.cycle_length > 1 else 0
        return Interleaving(
            context,
            self,
            cursor,
            lambda at: context.open(self.input, at),
            self._one_file,
            self.cycle_length,
            1,
            threads,
        )

    def _one_file(self, path: Any) -> Node:
        return _OneFile(path_of(path, self.name), self._final_reading())

    def _final_reading(self) -> Reading:
        return self.reading


def path_of(element: Any, call: str) -> str:
    if not isinstance(element, str | bytes | os.PathLike):
        raise InvalidArgumentError(f"{call} needs a dataset of paths, and this one gave {element!r:.80}")
    return path_text(element)


def keyed(records: Block, places: Iterable[tuple[str, int]]) -> Block:
    """Pairs each record with its key, which is made of its file and its number there."""
    return tree_block((StringBlock(object_array([f"{path}:{number}" for path, number in places])), records))


@node
class _OneFile(FileList):
    path: str
    reading: Reading

    def __post_init__(self) -> None:
        self.name = self.reading.call

    @property
    def paths(self) -> list[str]:
        return [self.path]

    def open(self, context: Context, cursor: Cursor) -> Stream:
        return _FileStream(context, self.path, self.reading, cursor)


class FileCursor(NamedTuple):
    position: int = 0
    place: Place | None = None


class _FileStream(Stream):
    def __init__(self, context: Context, path: str, reading: Reading, cursor: Cursor) -> None:
        position, place = FileCursor(*cursor or ())
        super().__init__(context.scope, position)
        self._path, self._reading = path, reading

        def on_damage(error: DataLossError) -> None:
            if reading.on_corrupt != "skip":
                raise error
            context.count_drop(f"damaged data in {path}", error)

        self._records = self._own(_noting_version(context, path, reading.format.read(path, place, on_damage)))

    def _produce(self, limit: int) -> Output | None:
        records = next(self._records, None)
        if records is None:
            return None
        (block, place_after), start = records, self.position
        first = place_after(0)[0]
        if block.origins is None:
            block.located(pack_origins(self._path, self._reading.format.unit, np.arange(first, first + len(block))))
        if self._reading.with_keys:
            block = keyed(block, [(self._path, place_after(row)[0]) for row in range(len(block))])
        return block, lambda position: FileCursor(position, place_after(position - start - 1))


def _noting_version(context: Context, path: str, records: RecordsIterator) -> RecordsIterator:
    """A local file is measured just before it is opened, and a remote one by its first response."""
    with closing(records):
        version = None if is_remote(path) else known_version(path)
        try:
            first = list(islice(records, 1))
        finally:
            context.note_file(path, version or known_version(path))
        while first:
            yield first.pop()
        yield from records
