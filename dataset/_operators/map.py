"""`map`, and what the other elementwise transforms share with it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from feedline._operators.vectorized import Vectorized
from feedline.formats.arguments import function
from feedline.iterators.plans.context import Context
from feedline.iterators.plans.nodes import Elementwise, Gather, Node, function_name, node
from feedline.iterators.plans.parallelism import Parallelism, parallelism
from feedline.iterators.run import probe_spec
from feedline.iterators.runtime.stream import Cursor, Labels, Stream
from feedline.iterators.runtime.transforms import EachElement, Transform
from feedline.iterators.stages.calls import Calls, transform_gatherer


@node
class Map(Elementwise):
    function: Callable[..., Any]
    parallelism: Parallelism

    @property
    def name(self) -> str:
        return "map"

    def details(self) -> dict[str, Any]:
        return {"function": function_name(self.function)} | self.parallelism.details()

    def spec(self) -> Any:
        return probe_spec(self)

    def transform(self, context: Context, labels: Labels) -> Transform:
        return EachElement(self.function)

    def open(self, context: Context, cursor: Cursor) -> Stream:
        return Calls(context, self, cursor, lambda labels: self.transform(context, labels), self.parallelism)

    def gatherer(self, context: Context, resources: ExitStack) -> Gather:
        return transform_gatherer(context, self, resources, self.transform(context, self.labels()), self.parallelism)


@node
class VectorizedMap(Map):
    def details(self) -> dict[str, Any]:
        return super().details() | {"vectorized": True}

    def transform(self, context: Context, labels: Labels) -> Transform:
        return Vectorized(self.function)


def make_map(source: Node, map_func: Any, calls: Any, executor: Any, vectorized: Any) -> Node:
    kind = VectorizedMap if vectorized else Map
    return kind(source, function("map_func", map_func), parallelism(calls, executor))
