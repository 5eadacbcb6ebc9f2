"""A dataset's length, as `len` gives it: with the help of sources that must open their files to count."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from feedline.iterators.plans.kinds import Source
from feedline.iterators.plans.nodes import UNKNOWN, Node, checked_length, node, walk
from feedline.iterators.runtime.stream import ENDLESS


class Countable(Source):
    """Counting opens its files, so a run never does: its `cardinality` is unknown, and only `length_of` asks."""

    def can_count(self) -> bool:
        raise NotImplementedError

    def count(self, files: int) -> int:
        """The elements in so many of its first files."""
        raise NotImplementedError


@node
class _Counted(Source):
    count: int

    def cardinality(self) -> int:
        return self.count


def length_of(plan: Node) -> int:
    """It opens few files where those settle the answer, since `list(ds.take(5))` asks for a length too."""
    length = checked_length(plan)
    if length != UNKNOWN or not any(isinstance(stage, Countable) for stage in walk(plan)):
        return length
    most = _with_counts(plan, lambda _: ENDLESS).cardinality()
    for files in () if most == UNKNOWN else (1, 32, 1024, ENDLESS):
        if (length := checked_length(_with_counts(plan, partial(_count, files)))) == most:
            break
    return length


def _count(files: int, source: Countable) -> int:
    return source.count(files)


def _with_counts(plan: Node, count: Callable[[Countable], int]) -> Node:
    if isinstance(plan, Countable):
        return _Counted(count(plan)) if plan.can_count() else plan
    if plan.cardinality() != UNKNOWN:
        return plan
    return plan.with_inputs([_with_counts(source, count) for source in plan.inputs])
