"""`dataset[i]`."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import numpy as np

from feedline.formats.errors import InvalidArgumentError
from feedline.iterators.plan import INFINITE, Node, stages
from feedline.iterators.run import Program


def element_at(plan: Node, epoch: int, index: int) -> Any:
    if not plan.indexable():
        culprit = next(stage for stage in stages(plan) if not stage.indexable())
        raise NotIndexableError(
            f"This dataset has no random access, because of {culprit.name}. Open files with index=True, and shuffle "
            "with no buffer_size; or iterate."
        )
    for stage in stages(plan):
        if (seed := stage.unseeded()) and not seed.pinned:
            raise InvalidArgumentError(
                f"{stage.name} has no seed, so each iterator has another element {index}. Give it seed=."
            )
    program = Program(plan)
    length = plan.cardinality()
    position = index + length if index < 0 and length != INFINITE else index
    if position < 0 or (length != INFINITE and position >= length):
        raise IndexError(
            f"Index {index} is outside a dataset of {'endless' if length == INFINITE else length} elements"
        )
    with ExitStack() as resources:
        return program.context(epoch, serial=True).gatherer(plan, resources)(np.array([position])).elements()[0]


class NotIndexableError(InvalidArgumentError, TypeError):
    """`ds[i]` on a dataset that can only be read in order."""
