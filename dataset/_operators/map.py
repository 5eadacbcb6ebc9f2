"""`map`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from feedline._operators.vectorized import Vectorized
from feedline.formats.arguments import function, integer
from feedline.formats.errors import InvalidArgumentError
from feedline.iterators.plans.context import Context
from feedline.iterators.plans.nodes import Node, node
from feedline.iterators.plans.parallelism import Parallelism, parallelism
from feedline.iterators.plans.prose import function_name
from feedline.iterators.probing import probe_spec
from feedline.iterators.runtime.stream import Labels
from feedline.iterators.runtime.transforms import EachElement, Transform
from feedline.iterators.stages.calls import Transforming
from feedline.iterators.workers.dispatch import Dispatcher


@node
class Map(Transforming):
    function: Callable[..., Any]
    parallelism: Parallelism

    name = "map"

    def details(self) -> dict[str, Any]:
        return {"function": function_name(self.function)} | self.parallelism.details()

    def spec(self) -> Any:
        return probe_spec(self)

    def transform(self, context: Context, labels: Labels) -> Transform:
        return EachElement(self.function)

    def dispatcher(self, context: Context, labels: Labels) -> Dispatcher:
        earlier = [(stage, stage.transform(context, labels)) for stage in self.fused_in(context)]
        transform = self.transform(context, labels)
        return Dispatcher(context, self, transform, self.parallelism, self.rows_at_once or 1, earlier)

    @property
    def rows_at_once(self) -> int | None:
        """How many rows the function must be given together."""
        return None

    def fused(self) -> list[Transforming]:
        """A map without workers stays in the caller, since it may hold a lock.

        One with a single worker keeps it to itself, since its function may count on one thread and on the order.
        """
        before = self.input
        if self.parallelism.calls in (0, 1) or not isinstance(before, Map) or before.parallelism != self.parallelism:
            return []
        return [] if self.rows_at_once or before.rows_at_once else [*before.fused(), before]


@node
class VectorizedMap(Map):
    batch_size: int | None = None

    def details(self) -> dict[str, Any]:
        sized = {} if self.batch_size is None else {"batch_size": self.batch_size}
        return super().details() | {"vectorized": True} | sized

    def transform(self, context: Context, labels: Labels) -> Transform:
        return Vectorized(self.function, self.batch_size)

    @property
    def rows_at_once(self) -> int | None:
        return self.batch_size


def make_map(source: Node, map_func: Any, calls: Any, executor: Any, vectorized: Any, batch_size: Any) -> Node:
    arguments = source, function("map_func", map_func), parallelism(calls, executor)
    if batch_size is None:
        return VectorizedMap(*arguments) if vectorized else Map(*arguments)
    if not vectorized:
        raise InvalidArgumentError("map's batch_size needs vectorized=True. For batches as elements, call batch first.")
    return VectorizedMap(*arguments, integer("batch_size", batch_size, 1))
