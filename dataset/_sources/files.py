"""Reading records from files, whatever the format: an interleave of one child for each file."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from feedline._sources.paths import Paths
from feedline.formats.columns.blocks import BLOCK_BYTES, Block, StringBlock, object_array, tree_block
from feedline.formats.errors import DataLossError, InvalidArgumentError, UnsupportedFileError
from feedline.formats.records.format import OnDamage, Place, Reader, RecordFormat, RecordsIterator
from feedline.formats.storage.commits import at_one_commit
from feedline.formats.storage.files import FileVersion, base_name, is_remote, known_version, path_text, pinned
from feedline.iterators.plans.context import Context
from feedline.iterators.plans.kinds import FileList, Source, beneath_transparent
from feedline.iterators.plans.nodes import AUTOTUNE, Node, Operator, node, walk
from feedline.iterators.plans.specs import TensorSpec
from feedline.iterators.probing import probe_spec
from feedline.iterators.runtime.cancellation import Scope
from feedline.iterators.runtime.stream import Cursor, Output, Stream
from feedline.iterators.stages.interleaving import DEFAULT_CYCLE, Interleaving
from feedline.iterators.workers.parsers import ThreadedParsers
from feedline.iterators.workers.read_ahead import ReadAhead


class Reading(NamedTuple):
    """How each file is read. `record_spec` is None where only the data can tell."""

    call: str
    format: RecordFormat
    record_spec: Any
    with_keys: bool
    on_corrupt: str
    takes_index: bool = False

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

    def indexing_advice(self) -> str:
        if not self.reading.takes_index:
            return "Write the records to a format that has it, as with write_tfrecords."
        without = "" if self.reading.on_corrupt == "error" else ' and without on_corrupt="skip"'
        return f"Open uncompressed files with index=True{without}."

    def open(self, context: Context, cursor: Cursor) -> Stream:
        return self.overlapped(context, lambda within, reading: self._records(within, reading, cursor))

    def overlapped(self, context: Context, open_records: Callable[[Context, Reading], Stream]) -> Stream:
        reading = self.final_reading()
        if not context.may_overlap(self):
            return open_records(context, reading)
        # Reading, checking and decompressing release the GIL, and so run beside the stages that follow.
        scope = Scope(context.scope)
        parsers = ThreadedParsers(scope)
        # Files that are read at once have a thread each already.
        if self.cycle_length == 1:
            reading = reading._replace(format=replace(reading.format, parsers=parsers))
        records = open_records(context._replace(scope=scope), reading)
        records._own(parsers)
        return ReadAhead(context, scope, records, AUTOTUNE, byte_budget=reading.format.blocks_ahead * BLOCK_BYTES)

    def in_turns(
        self, context: Context, cursor: Cursor, open_files: Callable[[Cursor], Stream], plan_of: Callable[[Any], Node]
    ) -> Stream:
        threads = self.parallel_reads if self.cycle_length > 1 else 0
        if threads > 1 and self._lists_remote_files():
            # The next files wait for the server on threads of their own, so that open ones need not queue behind them.
            opening = context.shared("opening", partial(threading.Semaphore, threads))
            plan_of, threads = partial(_taking_turns_to_open, opening, plan_of), 2 * threads
        return Interleaving(context, self, cursor, open_files, plan_of, self.cycle_length, 1, threads)

    def final_reading(self) -> Reading:
        return self.reading

    def _lists_remote_files(self) -> bool:
        return any(isinstance(stage, Paths) and any(map(is_remote, stage.paths[:1])) for stage in walk(self.input))

    def _records(self, context: Context, reading: Reading, cursor: Cursor) -> Stream:
        @at_one_commit
        def one_file(element: Any) -> Node:
            path = pinned(path_of(element, self.name))
            return OneFile(path, reading, reading.format.reader(path, None))

        names = beneath_transparent(self.input)
        if isinstance(names, Paths) and names.cardinality() == 1:
            return one_file(names.paths[0]).open(context, cursor)
        return self.in_turns(context, cursor, lambda at: context.open(self.input, at), one_file)


def _taking_turns_to_open(turn: threading.Semaphore, plan_of: Callable[[Any], Node], element: Any) -> Node:
    file = plan_of(element)
    assert isinstance(file, _FileRecords)

    def read(place: Place | None, on_damage: OnDamage) -> RecordsIterator:
        with closing(file.read(place, on_damage)) as records:
            with turn:
                first = list(islice(records, 1))
            while first:
                yield first.pop()
            yield from records

    return replace(file, read=read)


def path_of(element: Any, call: str) -> str:
    if not isinstance(element, str | bytes | os.PathLike):
        raise InvalidArgumentError(f"{call} needs a dataset of paths, and this one gave {element!r:.80}")
    return path_text(element)


def keyed(records: Block, places: Iterable[tuple[str, int]]) -> Block:
    """Pairs each record with its key, which is made of its file and its number there."""
    return tree_block((StringBlock(object_array([f"{path}:{number}" for path, number in places])), records))


@node
class _FileRecords(Source):
    path: str
    reading: Reading
    read: Reader

    def __post_init__(self) -> None:
        self.name = self.reading.call

    def open(self, context: Context, cursor: Cursor) -> Stream:
        return _FileStream(context, self, cursor)

    def check(self, version: FileVersion) -> None:
        """Raises if the file that was opened will not do."""


@node
class OneFile(_FileRecords, FileList):
    @property
    def paths(self) -> list[str]:
        return [self.path]


@node
class FileSection(_FileRecords):
    """What a share has of a file. It was cut by this `size`, and by the other files', for which `layout` stands."""

    size: int
    layout: int

    def settings(self) -> dict[str, Any]:
        return {"file": base_name(self.path), "sizes": self.layout}

    def check(self, version: FileVersion) -> None:
        if version.size not in (None, self.size):
            raise DataLossError(
                f"{self.path} has {version.size:,} bytes, and had {self.size:,} when the files were divided among the "
                "lanes, so their shares would overlap or leave gaps. Put the file back, or start a new iterator."
            )


class FileCursor(NamedTuple):
    position: int = 0
    place: Place | None = None


class _FileStream(Stream):
    def __init__(self, context: Context, file: _FileRecords, cursor: Cursor) -> None:
        position, place = FileCursor(*cursor or ())
        super().__init__(context.scope, position)
        path, reading = self._path, self._reading = file.path, file.reading

        def on_damage(error: DataLossError) -> None:
            if reading.on_corrupt != "skip":
                raise error
            kind = "unsupported" if isinstance(error, UnsupportedFileError) else "damaged"
            context.count_drop(f"{kind} data in {path}", error)

        self._records = self._own(_noting_version(context, file, file.read(place, on_damage)))

    def _produce(self, limit: int) -> Output | None:
        records = next(self._records, None)
        if records is None:
            return None
        block = records.located(self._path, self._reading.format.unit)
        place_after, start = records.place_after, self.position
        if self._reading.with_keys:
            block = keyed(block, [(self._path, place_after(row)[0]) for row in range(len(block))])
        return block, lambda position: FileCursor(position, place_after(position - start - 1))


def _noting_version(context: Context, file: _FileRecords, records: RecordsIterator) -> RecordsIterator:
    """A local file is measured just before it is opened, and a remote one by its first response."""
    path = file.path
    with closing(records):
        version = None if is_remote(path) else known_version(path)
        try:
            first = list(islice(records, 1))
        finally:
            version = version or known_version(path)
            file.check(version)
            context.note_file(path, version)
        while first:
            yield first.pop()
        yield from records
