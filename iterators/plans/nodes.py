"""Plans: trees of nodes that describe a pipeline. What a run changes lives in the streams that they open."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeVar, dataclass_transform

from feedline.formats.columns.blocks import Block, Rows
from feedline.iterators.plans.random_keys import Seed, Unseeded
from feedline.iterators.runtime.stream import Cursor, Labels, Stream

if TYPE_CHECKING:
    from feedline.iterators.plans.context import Context

INFINITE = -1
UNKNOWN = -2
AUTOTUNE = -1

# Gives the elements at the positions asked for, in that order. Those that fail keep their rows, in a `PartialBlock`.
Gather = Callable[[Rows], Block]
# Makes a `Gather` that works until the stack is closed.
Gatherer = Callable[["Context", ExitStack], Gather]

_NodeClass = TypeVar("_NodeClass", bound=type)


@dataclass_transform(eq_default=False)
def node(cls: _NodeClass) -> _NodeClass:
    """Declares a node's fields. They are never assigned again; enforcing that would slow down tiny children."""
    # Without a docstring, `dataclass` makes one from the signature, which is slow enough to show in the import.
    cls.__doc__ = cls.__doc__ or cls.__name__
    dataclasses.dataclass(eq=False, repr=False)(cls)
    return cls


class Randomness(NamedTuple):
    """How a node draws."""

    seed: Seed
    # It changes the order of the elements, and not their values.
    reorders: bool = False
    # Each epoch and pass draws anew.
    varies: bool = True
    # It draws nothing itself. The seed is for what is unseeded in the datasets that a user's function makes.
    for_children: bool = False

    @property
    def unseeded(self) -> Unseeded | None:
        return self.seed if isinstance(self.seed, Unseeded) else None


class RandomAccess(NamedTuple):
    """How a node gives elements by position. Its cardinality is then known."""

    gatherer: Gatherer
    # The same that a stream from the beginning gives.
    labels: Labels = Labels()
    # The inputs whose lengths decide which element a position holds.
    measured: Sequence[Node] = ()


class Node:
    """One source or operator. A subclass gives `name`, `open` and `spec`, and overrides what else applies to it."""

    # The call that made this node, as users know it.
    name: str

    @property
    def inputs(self) -> tuple[Node, ...]:
        return ()

    def with_inputs(self, inputs: Sequence[Node]) -> Node:
        return self

    def open(self, context: Context, cursor: Cursor) -> Stream:
        """Starts at `cursor`, which one of this node's streams gave, or at the beginning if it is None."""
        raise NotImplementedError

    def spec(self) -> Any:
        """The elements' tree of `TensorSpec`."""
        raise NotImplementedError

    def cardinality(self) -> int:
        return UNKNOWN

    def check_length(self) -> None:
        """Raises if `cardinality` counts an element that is known to be damaged."""
        for source in self.inputs:
            source.check_length()

    def endless(self) -> bool:
        """For an indexable plan, `cardinality() == INFINITE`, without building any index to find out."""
        return any(source.endless() for source in self.inputs)

    def settings(self) -> dict[str, Any]:
        """The arguments that decide the stream. A checkpoint is refused if they have changed."""
        return {}

    def details(self) -> dict[str, Any]:
        """Other arguments, for people to read."""
        return {}

    def remarks(self) -> Iterable[str]:
        """What `explain` should say about how it runs here."""
        return ()

    def content_key(self) -> str:
        """What else, beyond `settings`, makes a cache of this node's output stale."""
        return ""

    def newer_content_key(self) -> str:
        """More of the same, which the caches of 0.1 do not hold and are opened without."""
        return ""

    def randomness(self) -> Randomness | None:
        return None

    def random_access(self) -> RandomAccess | None:
        return None

    def indexing_advice(self) -> str:
        """How to get random access, if this is the first node that has none."""
        return f"Do this before {self.name}." if self.inputs else "Hold the data in from_sequence."


@node
class Operator(Node):
    """A node with one input."""

    input: Node

    # The settings that an elastic resume may change. None if this node, placed after `shard`, prevents one.
    resizable: ClassVar[tuple[str, ...] | None] = None

    @property
    def inputs(self) -> tuple[Node, ...]:
        return (self.input,)

    def with_inputs(self, inputs: Sequence[Node]) -> Node:
        return self if inputs[0] is self.input else dataclasses.replace(self, input=inputs[0])

    def spec(self) -> Any:
        return self.input.spec()

    def gathering(self, positions_in_input: Callable[[Rows], Rows] = lambda positions: positions) -> Gatherer:
        """For a node whose elements are those of its input at other positions."""

        def gatherer(context: Context, resources: ExitStack) -> Gather:
            gather = context.gatherer(self.input, resources)
            return lambda positions: gather(positions_in_input(positions))

        return gatherer


@node
class Combiner(Node):
    """A node with several inputs."""

    members: tuple[Node, ...]

    @property
    def inputs(self) -> tuple[Node, ...]:
        return self.members

    def with_inputs(self, inputs: Sequence[Node]) -> Node:
        return self if tuple(inputs) == self.members else dataclasses.replace(self, members=tuple(inputs))

    def settings(self) -> dict[str, Any]:
        return {"datasets": len(self.members)}


@node
class NamedCombiner(Combiner):
    """Its members may come and go at a restore, so nothing outside of one may depend on what is inside."""

    # Sorted.
    names: tuple[str, ...]


def regions(plan: Node, address: str = "") -> Iterator[tuple[str, list[Node]]]:
    """The stages outside any named member, in the order written, and then each member's under an address."""
    own = _region(plan)[::-1]
    yield address, own
    for number, stage in enumerate(stage for stage in own if isinstance(stage, NamedCombiner)):
        for name, member in zip(stage.names, stage.members, strict=True):
            yield from regions(member, f"{address}{number or ''}:{name}/")


def _region(plan: Node) -> list[Node]:
    found, stack = [], [plan]
    while stack:
        found.append(stage := stack.pop())
        stack += () if isinstance(stage, NamedCombiner) else stage.inputs
    return found


def checked_length(plan: Node) -> int:
    """`cardinality`, for those who rely on all of the elements being there. Reading in order does not."""
    if (count := plan.cardinality()) != UNKNOWN:
        plan.check_length()
    return count


def walk(plan: Node) -> Iterator[Node]:
    """Every node, each before its inputs."""
    stack = [plan]
    while stack:
        current = stack.pop()
        yield current
        stack.extend(current.inputs)


def stages(plan: Node) -> list[Node]:
    """Every node in the order that users wrote them, each after its inputs."""
    return list(walk(plan))[::-1]


def why_not_indexable(plan: Node) -> str:
    culprit = next(stage for stage in stages(plan) if stage.random_access() is None)
    return f"there is no random access after {culprit.name}. {culprit.indexing_advice()}"


def rewrite(plan: Node, rule: Callable[[Node], Node]) -> Node:
    """Applies `rule` to every node, inputs first."""
    return rule(plan.with_inputs([rewrite(source, rule) for source in plan.inputs]))


def count_upstream(stage: Node, alike: Callable[[Any], bool] = lambda _: True) -> int:
    """Tells apart the random keys of nodes of one kind: how many lie upstream, with named members as a great many."""
    region = _region(stage)
    beyond = sum(isinstance(other, NamedCombiner) for other in region) << 20
    return beyond + sum(type(other) is type(stage) and alike(other) for other in region) - 1


def random_stages(plan: Node) -> list[tuple[Node, Randomness]]:
    """The stages that draw, in the order written."""
    return [(stage, drawn) for stage in stages(plan) if (drawn := stage.randomness()) and not drawn.for_children]


def unseeded_tokens(plan: Node) -> list[Unseeded]:
    return list(dict.fromkeys(drawn.unseeded for _, drawn in random_stages(plan) if drawn.unseeded))


def pinned_seeds(plan: Node) -> list[int]:
    """The seeds that were drawn when the dataset was built."""
    return [seed.token for seed in unseeded_tokens(plan) if seed.pinned]
