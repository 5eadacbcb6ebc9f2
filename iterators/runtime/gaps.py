"""Gaps: where a function inside a `zip` failed under `ignore_errors`.

Dropping the element there would pair every later one with the wrong partner. A gap keeps its place until the `zip`
drops the whole tuple.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum

import numpy as np

from feedline.formats.columns.blocks import Block, ListBlock, Rows
from feedline.iterators.runtime.transforms import Outcome, Transform


class _Gap(Enum):
    """An enum, since it must stay the same object in a worker process."""

    GAP = 0


def gap_rows(block: Block) -> list[int]:
    return [row for row, item in enumerate(block.items) if item is _Gap.GAP] if isinstance(block, ListBlock) else []


def with_gaps(block: Block, rows: Rows, length: int) -> Block:
    """`length` rows: those of `block` at `rows`, and gaps between."""
    items: list[object] = [_Gap.GAP] * length
    for row, element in zip(rows.tolist(), block.elements(), strict=False):
        items[row] = element
    return ListBlock(items)


@dataclass(eq=False)
class AroundGaps:
    """A transform that passes gaps on untouched."""

    transform: Transform

    def __call__(self, block: Block, labels: Sequence[int]) -> Outcome:
        if not (gaps := gap_rows(block)):
            return self.transform(block, labels)
        if not len(rows := np.delete(np.arange(len(block)), gaps)):
            return block, None
        results, error = self.transform(block.take(rows), [labels[row] for row in rows.tolist()])
        return with_gaps(results, rows, len(block) if error is None else rows[len(results)]), error
