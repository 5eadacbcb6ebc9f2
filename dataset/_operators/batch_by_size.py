"""`batch_by_size`: each window is sorted by size, and cut into the largest batches that fit."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from feedline._operators.batch import batches_of, padded_spec
from feedline._operators.order_checks import warn_if_shards_go_uneven
from feedline.formats.arguments import function, integer, real_number
from feedline.formats.columns.blocks import Block, ListBlock
from feedline.formats.columns.padding import Padding
from feedline.formats.columns.trees import leaves
from feedline.formats.errors import InvalidArgumentError
from feedline.iterators.plans.context import Context
from feedline.iterators.plans.nodes import INFINITE, UNKNOWN, Node, Operator, node
from feedline.iterators.plans.prose import function_name
from feedline.iterators.plans.specs import with_first_axis
from feedline.iterators.runtime.stream import Cursor, Stream
from feedline.iterators.stages.calls import measured, paired_calls, unpair
from feedline.iterators.stages.regrouping import Regrouping, scattered


@node
class BatchBySize(Operator):
    max_size: float
    size_func: Callable[..., Any] | None
    window: int
    max_batch_size: int | None
    padding: Padding

    name = "batch_by_size"

    def settings(self) -> dict[str, Any]:
        own = {"max_size": self.max_size, "window": self.window, "max_batch_size": self.max_batch_size}
        return own | self.padding.settings()

    def details(self) -> dict[str, Any]:
        return {} if self.size_func is None else {"function": function_name(self.size_func)}

    def spec(self) -> Any:
        return with_first_axis(padded_spec(self.input.spec(), self.padding), None)

    def cardinality(self) -> int:
        return count if (count := self.input.cardinality()) in (0, INFINITE) else UNKNOWN

    def open(self, context: Context, cursor: Cursor) -> Stream:
        def sized(at: Cursor) -> Stream:
            return paired_calls(context, self, at, self._size)

        return Regrouping(context, self.name, cursor, sized, self.window, self._batches)

    def _size(self, *arguments: Any) -> float:
        found = size = real_number("An element's size", measured(self.size_func or _first_length, arguments), 0)
        # A float is in a unit of its own, such as seconds, and says nothing of the padded length.
        if isinstance(size, int):
            size += -size % self.padding.multiple_of
        if size > self.max_size:
            padded = f", which is padded to {size}," if size != found else ""
            raise InvalidArgumentError(
                f"An element of size {found}{padded} is too large for max_size={self.max_size} even alone. "
                "Raise max_size, or filter or shorten such elements first."
            )
        return size

    def _batches(self, window: Block, first: int) -> Block:
        elements, sizes = unpair(window)
        try:
            blocks = [elements.take(np.array(group)) for group in scattered(self._groups(sizes.elements()))]
            return ListBlock([batches_of(block, len(block), self.padding, self.input)[0] for block in blocks])
        except Exception as error:
            origin = f" ({place})" if (place := elements.origin(0)) else ""
            error.add_note(f"while running {self.name}() on the window that starts at element {first}{origin}")
            raise

    def _groups(self, sizes: list[float]) -> list[list[int]]:
        groups: list[list[int]] = [[]]
        for number in sorted(range(len(sizes)), key=sizes.__getitem__):
            rows = len(groups[-1])
            if rows == self.max_batch_size or (rows + 1) * sizes[number] > self.max_size:
                groups.append([])
            groups[-1].append(number)
        return groups


def _first_length(*arguments: Any) -> int:
    leaf: Any = next((leaf for _, leaf in leaves(arguments)), None)
    # Text is batched whole, so its length says nothing of a batch's size.
    if isinstance(leaf, str | bytes) or not hasattr(leaf, "__len__") or getattr(leaf, "ndim", 1) == 0:
        raise InvalidArgumentError(
            f"batch_by_size measures an element by the length of its first leaf, which is a single "
            f"{type(leaf).__name__}. Pass size_func."
        )
    return len(leaf)


def make_batch_by_size(
    source: Node, max_size: Any, size_func: Any, window: Any, max_batch_size: Any, multiple_of: Any, values: Any
) -> Node:
    if (max_size := real_number("max_size", max_size)) <= 0:
        raise InvalidArgumentError(f"max_size must be above 0, not {max_size}")
    warn_if_shards_go_uneven(source, "batch_by_size")
    return BatchBySize(
        source,
        max_size,
        None if size_func is None else function("size_func", size_func),
        integer("window", window, 1),
        None if max_batch_size is None else integer("max_batch_size", max_batch_size, 1),
        Padding(values=values, multiple_of=integer("multiple_of", multiple_of, 1)),
    )
