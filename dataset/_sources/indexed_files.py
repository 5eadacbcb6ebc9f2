"""Files whose records can be read by position: those opened with `index=True`, and fixed-length records."""

from __future__ import annotations

import heapq
from contextlib import ExitStack
from typing import Any

import numpy as np

from feedline._operators.full_shuffle import Permute
from feedline._sources.files import Files, keyed, path_of
from feedline.formats.columns.blocks import Block, Rows
from feedline.formats.fixed_length import FixedFraming
from feedline.formats.records.random_access import Catalog, RecordFetcher
from feedline.iterators.plans.context import Context
from feedline.iterators.plans.nodes import UNKNOWN, Gather, Node, node, walk
from feedline.iterators.run import Program


@node
class IndexedFiles(Files):
    """Read in order, it is a plain `Files`, and needs no index."""

    catalog: Catalog

    def settings(self) -> dict[str, Any]:
        # It decides how `skip` and `shard` run, and so what their cursors mean.
        return super().settings() | {"index": self.indexable()}

    def refresh(self) -> None:
        self.catalog.forget_changed()

    def indexable(self) -> bool:
        names = _in_any_order(self.input)
        listed = names.indexable() and not names.endless() and not any(stage.random for stage in walk(names))
        if not listed or self.reading.on_corrupt != "error":
            return False
        framing = self.catalog.framing
        return not isinstance(framing, FixedFraming) or all(map(framing.is_plain, self._paths(names)))

    def cardinality(self) -> int:
        if not self.indexable():
            return UNKNOWN
        return sum(table.count for table in self.catalog.tables(self._paths(_in_any_order(self.input))))

    def gatherer(self, context: Context, resources: ExitStack) -> Gather:
        paths = self._paths(self.input, context)
        if context.opened_files is not None:
            context.opened_files.update(paths)
        fetcher = RecordFetcher(self.catalog, paths)
        resources.callback(fetcher.close)
        order = _RoundRobin([table.count for table in fetcher.tables], self.cycle_length)
        first_number = self.catalog.framing.records_before + 1

        def gather(positions: Rows) -> Block:
            files, rows = order.locate(positions)
            block = fetcher.fetch(files, rows)
            if not self.reading.with_keys:
                return block
            return keyed(block, zip([paths[file] for file in files], (rows + first_number).tolist(), strict=True))

        return gather

    def _paths(self, names: Node, context: Context | None = None) -> list[str]:
        block = names.whole()
        if block is None and (count := names.cardinality()):
            with ExitStack() as resources:
                block = (context or Program(names).context(0, serial=True)).gatherer(names, resources)(np.arange(count))
        return [] if block is None else [path_of(element, self.name) for element in block.elements()]


def _in_any_order(names: Node) -> Node:
    """The same files, without a shuffle that does not change how many records they hold."""
    return _in_any_order(names.inputs[0]) if isinstance(names, Permute) or names.transparent else names


class _RoundRobin:
    """Which file and record each position holds, when `cycle` files take turns as in `interleave`."""

    def __init__(self, counts: list[int], cycle: int) -> None:
        # A slot gives a record in each round, and stays empty for the round in which its file is found to have ended.
        free = [(0, slot) for slot in range(cycle)]
        first_rounds, slots = np.zeros((2, len(counts)), np.int64)
        for number, count in enumerate(counts):
            first_rounds[number], slots[number] = start, slot = free[0]
            heapq.heapreplace(free, (start + count + 1, slot))
        last_rounds = first_rounds + counts
        # Between two of these rounds, the same files take turns.
        self._edges = edges = np.unique(np.concatenate([[0], first_rounds, last_rounds]))
        turns = np.full((len(edges), cycle), -1)
        spans = zip(np.searchsorted(edges, first_rounds), np.searchsorted(edges, last_rounds), slots, strict=True)
        for number, (first, last, column) in enumerate(spans):
            turns[first:last, column] = number
        self._turns = np.take_along_axis(turns, np.argsort(turns < 0, axis=1, kind="stable"), axis=1)
        self._widths = (turns >= 0).sum(axis=1)
        self._positions = np.concatenate([[0], np.cumsum(np.diff(edges) * self._widths[:-1])])
        self._first_rounds = first_rounds

    def locate(self, positions: Rows) -> tuple[Rows, Rows]:
        stretch = np.searchsorted(self._positions, positions, "right") - 1
        rounds, turn = np.divmod(positions - self._positions[stretch], self._widths[stretch])
        files = self._turns[stretch, turn]
        return files, self._edges[stretch] + rounds - self._first_rounds[files]
