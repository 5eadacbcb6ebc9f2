"""Files whose records can be read by position: those opened with `index=True`, and fixed-length records."""

from __future__ import annotations

import heapq
from contextlib import ExitStack, closing, nullcontext
from typing import Any

import numpy as np

from feedline._operators.full_shuffle import Permute
from feedline._sources.files import Files, keyed, path_of
from feedline.formats.columns.blocks import Block, Rows
from feedline.formats.columns.failures import on_good_rows
from feedline.formats.errors import DataLossError, MissingFileError
from feedline.formats.fixed_length import FixedFraming
from feedline.formats.records.random_access import Catalog
from feedline.iterators.plans.context import Context
from feedline.iterators.plans.kinds import Transparent
from feedline.iterators.plans.nodes import UNKNOWN, Gather, Node, RandomAccess, node, random_stages
from feedline.iterators.program import Program
from feedline.iterators.stages.in_memory import whole_of


@node
class IndexedFiles(Files):
    """Read in order, it is a plain `Files`, and needs no index."""

    catalog: Catalog

    def settings(self) -> dict[str, Any]:
        # It decides how `skip` and `shard` run, and so what their cursors mean.
        return super().settings() | {"index": self.random_access() is not None}

    def refresh(self) -> None:
        self.catalog.forget_changed()

    def generation(self) -> int:
        return self.catalog.changes

    def random_access(self) -> RandomAccess | None:
        names, framing = in_any_order(self.input), self.catalog.framing
        if self.reading.on_corrupt != "error" or not names.random_access() or names.endless() or random_stages(names):
            return None
        plain = not isinstance(framing, FixedFraming) or all(map(framing.format.is_plain, self._paths(names)))
        return RandomAccess(self._gatherer) if plain else None

    def indexing_advice(self) -> str:
        if self.reading.on_corrupt != "error":
            return 'Leave out on_corrupt="skip".'
        return "Give it a plain list of uncompressed files."

    def cardinality(self) -> int:
        if self.random_access() is None:
            return UNKNOWN
        return sum(table.count for table in self.catalog.tables(self._paths(in_any_order(self.input))))

    def check_length(self) -> None:
        if isinstance(self.catalog.framing, FixedFraming) and self.random_access():
            paths = self._paths(in_any_order(self.input))
            for path, table in zip(paths, self.catalog.tables(paths), strict=True):
                self.catalog.framing.check_whole(path, table)

    def _gatherer(self, context: Context, resources: ExitStack) -> Gather:
        paths = self._paths(self.input, context)
        fetcher = self.catalog.fetcher(paths)
        resources.callback(fetcher.close)
        for path, table in zip(paths, fetcher.tables, strict=True):
            context.note_file(path, table.version)
        order = _RoundRobin([table.count for table in fetcher.tables], self.cycle_length)
        first_number = self.catalog.framing.records_before + 1

        def gather(positions: Rows) -> Block:
            files, rows = order.locate(positions)
            # For `dataset[i]`, the fetcher lasts as long as the dataset does, and its files must not.
            with closing(fetcher) if context.serial else nullcontext():
                block = fetcher.fetch(files, rows)
            if not self.reading.with_keys:
                return block
            return keyed(block, zip([paths[file] for file in files], (rows + first_number).tolist(), strict=True))

        faults = (DataLossError, MissingFileError)
        return lambda positions: on_good_rows(
            np.full(len(positions), None), lambda rows: gather(positions[rows]), faults
        )

    def _paths(self, names: Node, context: Context | None = None) -> list[str]:
        block = whole_of(names)
        if block is None and (count := names.cardinality()):
            with ExitStack() as resources:
                block = (context or Program(names).context(0, serial=True)).gatherer(names, resources)(np.arange(count))
        return [] if block is None else [path_of(element, self.name) for element in block.elements()]


def in_any_order(names: Node) -> Node:
    """The same files, without a shuffle that does not change how many records they hold."""
    return in_any_order(names.inputs[0]) if isinstance(names, Permute | Transparent) else names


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
