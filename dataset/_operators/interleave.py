"""`interleave` and `flat_map`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import field
from typing import Any

from feedline._operators.epoch import EpochShift
from feedline.formats.arguments import function, integer
from feedline.formats.errors import InvalidArgumentError
from feedline.iterators.plans.context import Context
from feedline.iterators.plans.nodes import AUTOTUNE, Node, Operator, function_name, node
from feedline.iterators.plans.parallelism import SERIAL, Parallelism, parallelism
from feedline.iterators.plans.random_keys import Unseeded, draw_entropy
from feedline.iterators.run import probe_spec
from feedline.iterators.runtime.stream import Cursor, Stream
from feedline.iterators.runtime.transforms import EachElement
from feedline.iterators.stages.calls import Calls
from feedline.iterators.stages.interleaving import DEFAULT_CYCLE, Interleaving


@node
class Interleave(Operator):
    call: str
    function: Callable[..., Any]
    cycle_length: int
    block_length: int
    parallelism: Parallelism
    seed: Unseeded = field(default_factory=lambda: Unseeded(draw_entropy(), pinned=False))

    makes_children = True

    @property
    def name(self) -> str:
        return self.call

    def settings(self) -> dict[str, Any]:
        return (
            {"cycle_length": self.cycle_length, "block_length": self.block_length} if self.call == "interleave" else {}
        )

    def details(self) -> dict[str, Any]:
        return {"function": function_name(self.function)} | self.parallelism.details()

    def children_seed(self) -> Unseeded:
        return self.seed

    def spec(self) -> Any:
        return probe_spec(self)

    def open(self, context: Context, cursor: Cursor) -> Stream:
        def open_outer(at: Cursor) -> Stream:
            return Calls(context, self, at, lambda _: EachElement(self.function))

        cycle, block, calls = self.cycle_length, self.block_length, self.parallelism.calls
        within = context._replace(entropy=context.seeds[self.seed])
        return Interleaving(within, self, cursor, open_outer, self._plan_of, cycle, block, calls)

    def _plan_of(self, dataset: Any) -> Node:
        plan = getattr(dataset, "_plan", None)
        if not isinstance(plan, Node):
            raise InvalidArgumentError(
                f"The function of {self.name}({function_name(self.function)}) must return a Dataset, not a "
                f"{type(dataset).__name__}. Wrap a list or an array in Dataset.from_tensor_slices."
            )
        return EpochShift(plan, dataset._epoch) if dataset._epoch else plan


def make_interleave(source: Node, map_func: Any, cycle_length: Any, block_length: Any, num_parallel_calls: Any) -> Node:
    automatic = cycle_length is None or integer("cycle_length", cycle_length) == AUTOTUNE
    return Interleave(
        source,
        "interleave",
        function("map_func", map_func),
        DEFAULT_CYCLE if automatic else integer("cycle_length", cycle_length, 1),
        1 if block_length is None else integer("block_length", block_length, 1),
        parallelism(num_parallel_calls),
    )


def make_flat_map(source: Node, map_func: Any) -> Node:
    return Interleave(source, "flat_map", function("map_func", map_func), 1, 1, SERIAL)
