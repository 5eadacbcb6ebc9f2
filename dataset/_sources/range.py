"""`range` and `counter`."""

from __future__ import annotations

from typing import Any

import numpy as np

from feedline.formats.arguments import integer
from feedline.formats.columns.blocks import ArrayBlock, Block, Rows
from feedline.formats.errors import InvalidArgumentError
from feedline.iterators.plans.nodes import INFINITE, Node, node
from feedline.iterators.plans.specs import TensorSpec
from feedline.iterators.runtime.pacing import MAX_ROWS
from feedline.iterators.stages.in_memory import DirectSource

_INT64 = range(-(1 << 63), 1 << 63)


@node
class Range(DirectSource):
    start: int
    stop: int | None
    step: int

    def __post_init__(self) -> None:
        self.name = "counter" if self.stop is None else "range"

    def settings(self) -> dict[str, Any]:
        return {"start": self.start} | ({} if self.stop is None else {"stop": self.stop}) | {"step": self.step}

    def spec(self) -> Any:
        return TensorSpec((), np.int64)

    def cardinality(self) -> int:
        return INFINITE if self.stop is None else max(0, -((self.start - self.stop) // self.step))

    def endless(self) -> bool:
        return self.stop is None

    def whole(self) -> Block | None:
        if self.stop is None or (length := self.cardinality()) > MAX_ROWS:
            return None
        return (
            self.rows_at(np.arange(length))
            if self.step != 1
            else ArrayBlock(np.arange(self.start, self.start + length))
        )

    def rows_at(self, positions: Rows) -> Block:
        return ArrayBlock(positions * self.step + self.start)


def make_range(start: Any, stop: Any, step: Any) -> Node:
    if stop is None:
        start, stop = 0, start
    step = 1 if step is None else _int64("step", step)
    if not step:
        raise InvalidArgumentError("step must not be 0")
    return Range(_int64("start", start), _int64("stop", stop), step)


def make_counter(start: Any, step: Any) -> Node:
    return Range(_int64("start", start), None, _int64("step", step))


def _int64(name: str, value: Any) -> int:
    number = integer(name, value)
    if number not in _INT64:
        raise InvalidArgumentError(f"{name} must fit an int64, and {number} does not")
    return number
