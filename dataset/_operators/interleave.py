"""`interleave` and `flat_map`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import field
from typing import Any, NamedTuple

from feedline._operators.epoch import EpochShift
from feedline.formats.arguments import function, integer
from feedline.formats.errors import InvalidArgumentError
from feedline.formats.storage.commits import at_one_commit
from feedline.iterators.plans.context import Context
from feedline.iterators.plans.nodes import AUTOTUNE, Node, Operator, Randomness, node
from feedline.iterators.plans.parallelism import SERIAL, Parallelism, parallelism
from feedline.iterators.plans.prose import function_name
from feedline.iterators.plans.random_keys import Unseeded, draw_entropy
from feedline.iterators.probing import probe_spec
from feedline.iterators.runtime.stream import Cursor, Stream
from feedline.iterators.runtime.transforms import EachElement
from feedline.iterators.stages.calls import Calls
from feedline.iterators.stages.interleaving import DEFAULT_CYCLE, Interleaving
from feedline.iterators.workers.dispatch import Dispatcher


class Turns(NamedTuple):
    cycle_length: int
    block_length: int


@node
class Interleave(Operator):
    function: Callable[..., Any]
    # None for `flat_map`, which reads one dataset after another.
    turns: Turns | None = None
    parallelism: Parallelism = SERIAL
    name: str = "interleave"
    seed: Unseeded = field(default_factory=lambda: Unseeded(draw_entropy(), pinned=False))

    def settings(self) -> dict[str, Any]:
        return {} if self.turns is None else self.turns._asdict()

    def details(self) -> dict[str, Any]:
        return {"function": function_name(self.function)} | self.parallelism.details()

    def randomness(self) -> Randomness:
        return Randomness(self.seed, for_children=True)

    def spec(self) -> Any:
        return probe_spec(self)

    def open(self, context: Context, cursor: Cursor) -> Stream:
        make_datasets = at_one_commit(EachElement(self.function))

        def open_outer(at: Cursor) -> Stream:
            return Calls(context, self, at, lambda _: Dispatcher(context, self, make_datasets))

        (cycle, block), calls = self.turns or Turns(1, 1), self.parallelism.calls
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
    cycle = DEFAULT_CYCLE if automatic else integer("cycle_length", cycle_length, 1)
    turns = Turns(cycle, 1 if block_length is None else integer("block_length", block_length, 1))
    return Interleave(source, function("map_func", map_func), turns, parallelism(num_parallel_calls))


def make_flat_map(source: Node, map_func: Any) -> Node:
    return Interleave(source, function("map_func", map_func), name="flat_map")
