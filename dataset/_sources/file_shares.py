"""A lane's share of a file source. The files are laid end to end in the pass's order, and cut into equal stretches."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from feedline._operators.filter import Filter
from feedline._sources.file_order import Route, ShuffleFiles, file_order, listed_paths, read_route
from feedline._sources.files import Files
from feedline.formats.columns.blocks import Rows
from feedline.formats.records.parts import Part, snapped
from feedline.formats.storage.compression import suffix_compression
from feedline.iterators.plans.context import Context
from feedline.iterators.plans.fingerprint import FileSizes
from feedline.iterators.plans.kinds import Partition, Transparent, is_impure
from feedline.iterators.plans.nodes import Node, node, random_stages
from feedline.iterators.plans.placeholders import placeholders_of
from feedline.iterators.program import Program
from feedline.iterators.runtime.stream import Cursor, Stream
from feedline.iterators.stages.calls import Transforming

# A cut moves by up to one in so many of a share to the edge of a file or row group, so that two lanes need not both
# read that. Checkpoints depend on it.
_SLACK = 32
# How many orders of shuffled files an estimate tries.
_TRIALS = 4
_PER_ELEMENT = (Transforming, Transparent, Filter)


@node
class FileShare(Partition):
    """Its input is a file source, or `shuffle_files` of one, which it reads in that stage's stead."""

    name = "share"

    def settings(self) -> dict[str, Any]:
        return {"count": self.num_shards, "index": self.index}

    def varies_in_length(self) -> bool:
        return any(drawn.reorders and drawn.varies for _, drawn in random_stages(self.input))

    def open(self, context: Context, cursor: Cursor) -> Stream:
        source = _files_of(self.input)
        key = self.input.key(context) if isinstance(self.input, ShuffleFiles) else None
        paths = listed_paths(source, context)
        sizes = (context.file_sizes or FileSizes(source)).fixed(paths)
        route = _route(source, paths, sizes, key, self.index, self.num_shards)
        return read_route(source, route, context, cursor)


def share_of_files(plan: Node, index: int, count: int) -> Node | None:
    """Share `index` of `count`, or None unless `plan` is a file source with only maps and filters after it."""
    if isinstance(plan, _PER_ELEMENT):
        share = share_of_files(plan.input, index, count)
        return share and plan.with_inputs([share])
    if not isinstance(plan, Files | ShuffleFiles) or plan.endless() or is_impure(plan):
        return None
    return FileShare(plan, count, index)


def read_factor(plan: Node, lanes: Sequence[int], count: int) -> float:
    """About how many times their share these lanes read, of a `plan` that `share_of_files` is given."""
    while isinstance(plan, _PER_ELEMENT):
        plan = plan.input
    if share_of_files(plan, 0, count) is None:
        return float(count)
    if placeholders_of(plan) or not lanes:
        return 1.0
    source = _files_of(plan)
    paths = listed_paths(source, Program(source.input).context(0, serial=True))
    sizes = FileSizes(source).fixed(paths)
    # The first file of a kind speaks for the others, since asking may read a footer.
    gaps: dict[str, int | None] = {}

    def bytes_read(path: str, part: Part) -> int:
        if (kind := suffix_compression(path)) not in gaps:
            gaps[kind] = source.reading.format.entry_gap(path, part.numbered)
        if not (gap := gaps[kind]):
            return part.size
        before = part.start % gap
        return part.stop - part.start + (before if part.slack < before < gap - part.slack else 0)

    keys = range(_TRIALS) if isinstance(plan, ShuffleFiles) else [None]
    read = 0
    for route in (_route(source, paths, sizes, key, lane, count) for key in keys for lane in lanes):
        read += int(sizes[route.files].sum())
        for turn, part in route.parts.items():
            read += bytes_read(paths[route.files[turn]], part) - part.size
    total = int(sizes.sum())
    return read * count / (total * len(lanes) * len(keys)) if total else 1.0


def _files_of(plan: Node) -> Files:
    source = plan.input if isinstance(plan, ShuffleFiles) else plan
    assert isinstance(source, Files)
    return source


def _route(source: Files, paths: Sequence[str], sizes: Rows, key: int | None, index: int, count: int) -> Route:
    order = file_order(len(paths), key)
    line = _Line(sizes[order], count)
    start, stop = line.cut(index), line.cut(index + 1)
    # An empty file, which may be damage, goes with the byte that follows it.
    first = min(line.edge_from(start), line.edge_until(start))
    last = len(paths) if index == count - 1 else line.edge_from(stop) if start < stop else first
    places, reading = first + np.argsort(line.turns[first:last]), source.reading
    parts = {}
    for turn in np.flatnonzero((line.edges[places] < start) | (line.edges[places + 1] > stop)).tolist():
        begin, end = line.edges[places[turn] : places[turn] + 2].tolist()
        cuts = max(start, begin) - begin, min(stop, end) - begin
        parts[turn] = Part(end - begin, *cuts, line.slack, reading.with_keys, reading.on_corrupt == "skip")
    return Route(paths, order[line.turns[places]], key, parts, sizes)


class _Line:
    """Files end to end. The n-th is `turns[n]` in the pass's order, and lies between `edges[n]` and `edges[n + 1]`."""

    def __init__(self, sizes: Rows, count: int) -> None:
        self.turns, self.edges = np.arange(len(sizes)), np.concatenate([[0], np.cumsum(sizes)])
        self._total, self._count = int(self.edges[-1]), count
        self.slack = self._total // count // _SLACK

    def edge_from(self, offset: int) -> int:
        return int(np.searchsorted(self.edges, offset))

    def edge_until(self, offset: int) -> int:
        return int(np.searchsorted(self.edges, offset, "right")) - 1

    def cut(self, number: int) -> int:
        """Where share `number` starts. Only files within half a share of it move, so no cut depends on another."""
        low, cut, high = (self._total * (2 * number + half) // (2 * self._count) for half in (-1, 0, 1))
        first, last = self.edge_until(low) + 1, self.edge_from(high) - 1
        in_a_file = snapped(cut, self.edges, self.slack) not in self.edges
        if in_a_file and first < last and self.edges[first] < cut < self.edges[last]:
            self._fill_up_to(cut, first, last)
        return snapped(cut, self.edges, self.slack)

    def _fill_up_to(self, cut: int, first: int, last: int) -> None:
        """Puts the largest files that fit before `cut`, so that it falls between two files or in a small one."""
        sizes, room = np.diff(self.edges[first : last + 1]), cut - int(self.edges[first])
        before, after = [], []
        for row in np.argsort(-sizes, kind="stable").tolist():
            if sizes[row] <= room:
                before.append(row)
                room -= sizes[row]
            else:
                after.append(row)
        rows = before + after[::-1]
        self.turns[first:last] = self.turns[first:last][rows]
        self.edges[first + 1 : last + 1] = self.edges[first] + np.cumsum(sizes[rows])
