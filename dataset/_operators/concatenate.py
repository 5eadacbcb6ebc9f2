"""`concatenate`."""

from __future__ import annotations

from contextlib import ExitStack
from functools import cache, reduce
from itertools import takewhile
from typing import Any

import numpy as np

from feedline.formats.columns.blocks import Block, Rows
from feedline.iterators.plans.context import Context
from feedline.iterators.plans.kinds import Transparent, is_impure
from feedline.iterators.plans.nodes import INFINITE, UNKNOWN, Combiner, Gather, Node, RandomAccess, node
from feedline.iterators.plans.specs import common_spec
from feedline.iterators.runtime.stream import Cursor, Stream
from feedline.iterators.stages.chaining import Chaining
from feedline.iterators.stages.indexed import gather_by_owner


@node
class Concatenate(Combiner):
    name = "concatenate"

    def spec(self) -> Any:
        return shared_spec(self.members)

    def cardinality(self) -> int:
        counts = [member.cardinality() for member in self.members]
        return INFINITE if INFINITE in counts else UNKNOWN if UNKNOWN in counts else sum(counts)

    def open(self, context: Context, cursor: Cursor) -> Stream:
        def open_member(number: int, at: Cursor, last_was_empty: bool) -> Stream | None:
            return context.open(self.members[number], at) if number < len(self.members) else None

        impure = [number for number, member in enumerate(self.members) if is_impure(member)]
        return Chaining(context, cursor, open_member, max(impure, default=0))

    def random_access(self) -> RandomAccess | None:
        indexable = all(member.random_access() for member in self.members)
        return RandomAccess(self._gatherer, measured=self.members[:-1]) if indexable else None

    def _gatherer(self, context: Context, resources: ExitStack) -> Gather:
        finite = takewhile(lambda count: count != INFINITE, [member.cardinality() for member in self.members[:-1]])
        starts = np.cumsum([0, *finite])

        @cache
        def gatherer_of(number: int) -> Gather:
            return context.gatherer(self.members[number], resources)

        def gather_from(number: int, positions: Rows) -> Block:
            return gatherer_of(number)(positions - starts[number])

        return lambda positions: gather_by_owner(
            np.searchsorted(starts, positions, "right") - 1, positions, gather_from
        )


def shared_spec(members: tuple[Node, ...]) -> Any:
    """The spec that covers the elements of all the members that have any."""
    return reduce(common_spec, [member.spec() for member in [m for m in members if m.cardinality()] or members[:1]])


def make_concatenate(*sources: Node) -> Node:
    """Nested sums become one node, so that adding a thousand datasets does not nest a thousand deep."""
    return Concatenate(tuple(member for source in sources for member in _parts(source)))


def _parts(plan: Node) -> tuple[Node, ...]:
    """Looks through `prefetch`, which must not change a checkpoint's meaning."""
    if isinstance(plan, Transparent) and len(parts := _parts(plan.input)) > 1:
        return tuple(plan.with_inputs([part]) for part in parts)
    return plan.members if isinstance(plan, Concatenate) else (plan,)
