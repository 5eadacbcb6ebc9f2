"""`shuffle_files`, and reading a source's files in an order and in parts that another stage decides."""

from __future__ import annotations

import zlib
from collections.abc import Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from feedline._operators.shuffle import Reorder
from feedline._sources.files import Files, FileSection, OneFile, Reading, path_of
from feedline._sources.paths import Paths
from feedline.formats.columns.blocks import ListBlock, Rows
from feedline.formats.errors import InvalidArgumentError
from feedline.formats.records.parts import Part
from feedline.formats.storage.background import map_in_parallel
from feedline.formats.storage.commits import at_one_commit
from feedline.formats.storage.files import is_remote, pinned
from feedline.iterators.plans.context import Context
from feedline.iterators.plans.kinds import beneath_transparent
from feedline.iterators.plans.nodes import Node, node
from feedline.iterators.plans.permutation import permuted
from feedline.iterators.plans.random_keys import derive_key, seed_argument
from feedline.iterators.runtime.pacing import MAX_ROWS
from feedline.iterators.runtime.stream import Cursor, PositionCursor, Relay, Stream
from feedline.iterators.stages.chaining import Chaining
from feedline.iterators.stages.indexed import Counted

# The row groups of so many files are shuffled together. Their footers are read first, and held. Orders depend on it.
_FILES_AT_ONCE = 8


@node
class ShuffleFiles(Reorder):
    input: Files

    name = "shuffle_files"

    def key(self, context: Context) -> int:
        return context.key(self, "shuffle_files")

    def open(self, context: Context, cursor: Cursor) -> Stream:
        paths, key = listed_paths(self.input, context), self.key(context)
        route = Route(paths, file_order(len(paths), key), key, {})
        return read_route(self.input, route, context, cursor)


def make_shuffle_files(source: Files, seed: Any) -> Node:
    if source.input.endless():
        raise InvalidArgumentError(
            "shuffle_files needs the whole list of files, and this dataset of paths repeats for ever. Put repeat after "
            "shuffle_files."
        )
    return ShuffleFiles(source, seed_argument(seed), True)


def listed_paths(source: Files, context: Context) -> Sequence[str]:
    if isinstance(names := beneath_transparent(source.input), Paths):
        return names.paths
    paths = []
    with closing(context.acting("raise").open(source.input, None)) as stream:
        while chunk := stream.read(MAX_ROWS):
            paths += [path_of(element, source.name) for element in chunk.block.elements()]
    return list(map(at_one_commit(pinned), paths))


def file_order(count: int, key: int | None) -> Rows:
    return np.arange(count) if key is None else permuted(key, np.arange(count))


class Route(NamedTuple):
    """What one pass reads."""

    paths: Sequence[str]
    # The numbers of the files to read, in their order.
    files: Rows
    # For the order of their row groups, if those are shuffled.
    key: int | None
    # What to read of the n-th of `files`, where that is not all of it.
    parts: Mapping[int, Part]
    # Those of `paths`, if the route depends on them.
    sizes: Rows | None = None


def read_route(source: Files, route: Route, context: Context, cursor: Cursor) -> Stream:
    sizes = route.sizes
    layout = 0 if sizes is None else zlib.crc32(sizes.astype("<i8").tobytes())

    def sections_of(reading: Reading, turn: int) -> list[Node]:
        path, part = route.paths[route.files[turn]], route.parts.get(turn)
        readers = [reading.format.reader(path, part)] if route.key is None else reading.format.sections(path, part)
        if sizes is None:
            return [OneFile(path, reading, reader) for reader in readers]
        return [FileSection(path, reading, reader, int(sizes[route.files[turn]]), layout) for reader in readers]

    def open_some(reading: Reading, number: int, at: Cursor, last_was_empty: bool) -> Stream | None:
        turns = range(len(route.files))[number * _FILES_AT_ONCE : (number + 1) * _FILES_AT_ONCE]
        if not turns:
            return None
        waits = route.key is not None and is_remote(route.paths[route.files[turns[0]]])
        cut = partial(sections_of, reading)
        by_file = map_in_parallel(cut, turns) if waits else map(cut, turns)
        found = [section for sections in by_file for section in sections]
        order = file_order(len(found), None if route.key is None else derive_key(route.key, number))
        sections = ListBlock([found[row] for row in order.tolist()])
        return Counted(context, PositionCursor(*at or ()).position, len(sections), sections.slice)

    def records(within: Context, reading: Reading) -> Stream:
        opener = partial(open_some, reading)
        return source.in_turns(within, cursor, lambda at: Chaining(within, at, opener, 0), lambda section: section)

    # The work is the source's, in `stats()`.
    meter = context.meters.get(source)
    stream = source.overlapped(context._replace(meter=meter or context.meter).acting("raise"), records)
    stream.meter = meter
    return Relay(context.scope, stream)
