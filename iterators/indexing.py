"""`dataset[i]`."""

from __future__ import annotations

import weakref
from contextlib import ExitStack, suppress
from time import perf_counter
from typing import Any

import numpy as np

from feedline.formats.errors import DataLossError, InvalidArgumentError, MissingFileError
from feedline.formats.storage.files import FileVersion, are_current
from feedline.iterators.plans.kinds import Source, refreshed
from feedline.iterators.plans.nodes import INFINITE, Node, checked_length, random_stages, walk, why_not_indexable
from feedline.iterators.program import Program

# So few files are looked at in every call. For more, this many times as long as a look takes goes by between two.
_FEW_FILES = 16
_PAUSE_FOR_EACH_LOOK = 20


class NotIndexableError(InvalidArgumentError, TypeError):
    """`ds[i]` on a dataset that can only be read in order."""


class Indexer:
    """Opening a plan takes longer the more files it has, so it stays open from call to call, until one changes."""

    def __init__(self, plan: Node) -> None:
        self._plan = plan
        # Each serves one thread at a time.
        self._idle: list[_OpenPlan] = []

    def element_at(self, epoch: int, index: int) -> Any:
        try:
            opened: _OpenPlan | None = self._idle.pop()
        except IndexError:
            opened = None
        if opened is not None and opened.epoch == epoch and opened.has(index) and opened.is_current():
            with suppress(DataLossError, MissingFileError):
                return self._read(opened, index)
        opened = _OpenPlan(self._plan, epoch, index)
        if not opened.has(index):
            length = "endless" if opened.length == INFINITE else opened.length
            raise IndexError(f"Index {index} is outside a dataset of {length} elements")
        return self._read(opened, index)

    def _read(self, opened: _OpenPlan, index: int) -> Any:
        element = opened.element_at(index)
        self._idle.append(opened)
        return element


class _OpenPlan:
    def __init__(self, plan: Node, epoch: int, index: int) -> None:
        if plan.random_access() is None:
            raise NotIndexableError(f"A dataset is indexed by position, and {why_not_indexable(plan)} Or iterate.")
        for stage, drawn in random_stages(plan):
            if drawn.unseeded and not drawn.unseeded.pinned:
                raise InvalidArgumentError(
                    f"{stage.name} has no seed, so each iterator has another element {index}. Give it seed=."
                )
        self._versions: dict[str, FileVersion] = {}
        context = Program(refreshed(plan)).context(epoch, serial=True).watched_by(self._versions.__setitem__)
        self.epoch, self.length, self._next_look = epoch, checked_length(plan), 0.0
        self._generations = {stage: stage.generation() for stage in walk(plan) if isinstance(stage, Source)}
        resources = ExitStack()
        weakref.finalize(self, resources.close)
        if self.has(index):
            self._gather = context.gatherer(plan, resources)

    def has(self, index: int) -> bool:
        return index >= 0 if self.length == INFINITE else -self.length <= index < self.length

    def is_current(self) -> bool:
        """The file that holds an element is also checked when that is read, and all of them by `len` and `iter`."""
        if any(source.generation() != known for source, known in self._generations.items()):
            return False
        if not self._versions or (began := perf_counter()) < self._next_look:
            return True
        is_current = are_current(list(self._versions.values()))
        if len(self._versions) > _FEW_FILES:
            self._next_look = (now := perf_counter()) + _PAUSE_FOR_EACH_LOOK * (now - began)
        return is_current

    def element_at(self, index: int) -> Any:
        return self._gather(np.array([index if index >= 0 else index + self.length])).elements()[0]
