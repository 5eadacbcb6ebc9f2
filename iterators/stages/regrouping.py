"""The stream of any stage that makes several outputs from each window of its input."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from feedline.formats import kernels
from feedline.formats.columns.blocks import Block
from feedline.formats.errors import CheckpointError
from feedline.iterators.plans.context import Context
from feedline.iterators.plans.random_keys import derive_key
from feedline.iterators.runtime.buffering import Buffered
from feedline.iterators.runtime.stream import Cursor, Output, Stream
from feedline.iterators.stages.expanding import ExpandingCursor


class Regrouping(Stream):
    """`regroup` takes a window and the position of its first element. A restore reads one window again, and no more."""

    def __init__(
        self,
        context: Context,
        call: str,
        cursor: Cursor,
        open_input: Callable[[Cursor], Stream],
        window: int,
        regroup: Callable[[Block, int], Block],
    ) -> None:
        position, anchor, delivered = ExpandingCursor(*cursor or ())
        super().__init__(context.scope, position - delivered)
        self._window, self._regroup = window, regroup
        self._reader = self._own_input(Buffered(open_input(anchor), anchor))
        if delivered:
            first = self._reader.position
            self.replay(delivered)
            if self._reader.position > first + window:
                raise CheckpointError(
                    f"{call} makes fewer outputs of the window at element {first} than when the checkpoint was saved. "
                    "The data has changed, or a function does not give the same results on each run."
                )

    def _produce(self, limit: int) -> Output | None:
        reader, start = self._reader, self.position
        while count := reader.fill(self._window, needed=self._window):
            first = reader.position
            elements, mark = reader.take(count)
            if len(outputs := self._regroup(elements, first)):
                break
        else:
            return None
        return outputs, lambda position: ExpandingCursor(position, mark(first), position - start)


def scattered(groups: list[list[int]]) -> list[list[int]]:
    """Groups that were formed in order of size, each sorted, in an order that a hash of their contents decides."""
    groups, order = list(map(sorted, groups)), np.arange(len(groups))
    kernels.permute(derive_key("scattered", *[group[0] for group in groups]), order)
    return [groups[number] for number in order.tolist()]
