"""`progress`: a tqdm bar of the elements that pass."""

from __future__ import annotations

from contextlib import ExitStack
from functools import cache
from time import perf_counter
from typing import Any

from feedline.formats.arguments import require
from feedline.formats.columns.blocks import Block, Rows
from feedline.formats.errors import InvalidArgumentError
from feedline.iterators.plans.context import Context
from feedline.iterators.plans.kinds import Transparent
from feedline.iterators.plans.nodes import Gather, Node, RandomAccess, node
from feedline.iterators.runtime.pacing import Pacer
from feedline.iterators.runtime.stream import Cursor, Mark, Output, Relay, Stream

# The bar runs at most about this far ahead of its reader.
_LEAD_SECONDS = 0.05


@node
class Progress(Transparent):
    desc: str | None

    name = "progress"

    def details(self) -> dict[str, Any]:
        return {} if self.desc is None else {"desc": repr(self.desc)}

    def open(self, context: Context, cursor: Cursor) -> Stream:
        if context.serial:
            return super().open(context, cursor)
        # Under `ignore_errors`, fewer may come than the input counts.
        count = -1 if context.tolerances else self.input.cardinality()
        return _Counting(context, context.open(self.input, cursor), self.desc, None if count < 0 else count)

    def random_access(self) -> RandomAccess | None:
        return (access := self.input.random_access()) and RandomAccess(self._gatherer, access.labels)

    def _gatherer(self, context: Context, resources: ExitStack) -> Gather:
        gather = context.gatherer(self.input, resources)
        if context.serial:
            return gather
        # A later stage picks the positions, and only that knows how many it wants or has had.
        bar = resources.enter_context(progress_bar(desc=self.desc))

        def counted(positions: Rows) -> Block:
            block = gather(positions)
            bar.update(len(block))
            return block

        return counted


class _Counting(Relay):
    def __init__(self, context: Context, upstream: Stream, desc: str | None, total: int | None) -> None:
        super().__init__(context.scope, upstream)
        self._bar = self._own(progress_bar(desc=desc, total=total, initial=upstream.position))
        self._pacer = Pacer(_LEAD_SECONDS)
        self._last_count = 0
        self._last_read = 0.0

    def discard(self, count: int) -> Mark | None:
        before, mark = self.position, self._upstream.discard(count)
        self.position = self._upstream.position
        self._bar.update(self.position - before)
        return mark

    def _produce(self, limit: int) -> Output | None:
        # Timed from read to read, so that the reader's time counts: a slow training loop gets one element at a time.
        now = perf_counter()
        self._pacer.observe(self._last_count, now - self._last_read, 0)
        output = super()._produce(min(limit, self._pacer.rows))
        self._last_count, self._last_read = 0 if output is None else len(output[0]), now
        self._bar.update(self._last_count)
        return output


def progress_bar(**options: Any) -> Any:
    """A tqdm bar, for a terminal or a notebook."""
    return _bar_class()(miniters=1, **options)


@cache
def _bar_class() -> Any:
    # tqdm's monitor is a thread that would outlive the iterator. With miniters=1 it has nothing to do.
    return type("Bar", (require("tqdm.auto", "progress").tqdm,), {"monitor_interval": 0})


def make_progress(source: Node, desc: Any) -> Node:
    if not isinstance(desc, str | None):
        raise InvalidArgumentError(f"desc must be a string or None, not {desc!r}")
    require("tqdm", "progress")
    return Progress(source, desc)
