"""Plans: trees of frozen nodes that describe a pipeline, and hold no files, threads or counters."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeVar, dataclass_transform

from feedline.formats.columns.blocks import Block, Rows
from feedline.iterators.plans.random_keys import Unseeded
from feedline.iterators.runtime.stream import Cursor, Labels, Stream

if TYPE_CHECKING:
    from feedline.iterators.plans.context import Context

INFINITE = -1
UNKNOWN = -2
AUTOTUNE = -1

# Gives the elements at the positions asked for, in that order.
Gather = Callable[[Rows], Block]

_NodeClass = TypeVar("_NodeClass", bound=type)


@dataclass_transform(eq_default=False)
def node(cls: _NodeClass) -> _NodeClass:
    """Declares a node's fields. They are never assigned again; enforcing that would slow down tiny children."""
    # Without a docstring, `dataclass` makes one from the signature, which is slow enough to show in the import.
    cls.__doc__ = cls.__doc__ or cls.__name__
    dataclasses.dataclass(eq=False, repr=False)(cls)
    return cls


class Reordering(NamedTuple):
    seeded: bool
    # Whether each epoch and pass has another order.
    varies: bool


class Node:
    """One source or operator. A subclass defines `open` and `spec`, and overrides what else applies to it."""

    # One output for each input, from that input alone: selections may move upstream of it.
    elementwise: ClassVar[bool] = False
    # Picks elements by position alone, and so may move upstream of elementwise nodes.
    selects: ClassVar[bool] = False
    # Changes nothing that comes out, and so is left out of fingerprints.
    transparent: ClassVar[bool] = False
    # Pulls from users' code that may have side effects, so nothing reads ahead unasked.
    on_demand: ClassVar[bool] = False
    # Runs datasets that a user's function makes.
    makes_children: ClassVar[bool] = False
    # Its function must see every element, even those that nobody wants.
    keeps_state: ClassVar[bool] = False
    # Its cursor holds users' values, and may be large.
    saves_values: ClassVar[bool] = False
    # Draws from a key.
    random: ClassVar[bool] = False
    # Repeats its input's first epoch, so randomness upstream has no more effect.
    freezes: ClassVar[bool] = False
    # Users write it as `name(inputs)`, and not as a method of its input.
    takes_inputs: ClassVar[bool] = False

    @property
    def name(self) -> str:
        """The call that made this node, as users know it."""
        raise NotImplementedError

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

    def refresh(self) -> None:
        """Forgets what it has learnt of files that have changed since. Called before a run or a count."""

    def endless(self) -> bool:
        """For an indexable plan, `cardinality() == INFINITE`, without building any index to find out."""
        return any(source.endless() for source in self.inputs)

    def settings(self) -> dict[str, Any]:
        """The arguments that decide the stream. A checkpoint is refused if they have changed."""
        return {}

    def details(self) -> dict[str, Any]:
        """Other arguments, for people to read."""
        return {}

    def resharded_settings(self) -> dict[str, Any] | None:
        """What must stay the same in an elastic resume. None if this node, placed after `shard`, prevents one."""
        return self.settings() if self.elementwise else None

    def deals_out(self) -> tuple[int, int] | None:
        """`(num_shards, index)` if this node is a shard."""
        return None

    def accepts(self, saved: str, current: str) -> bool:
        """Whether a checkpoint that describes this stage as `saved` may be restored."""
        return saved == current

    def content_key(self) -> str:
        """What else, beyond `settings`, makes a cache of this node's output stale."""
        return ""

    def unseeded(self) -> Unseeded | None:
        """What stands for this node's seed, if it is random and was given none."""
        return None

    def children_seed(self) -> Unseeded | None:
        """What stands for the seed of all that is unseeded in the datasets that this node's function makes."""
        return None

    def reorders(self) -> Reordering | None:
        """How this node changes the order at random, if it does."""
        return None

    def indexable(self) -> bool:
        """Whether `gatherer` works. The cardinality is then known."""
        return False

    def gatherer(self, context: Context, resources: ExitStack) -> Gather:
        raise NotImplementedError

    def lengths_that_matter(self) -> list[int]:
        """The lengths of inputs that decide which element a gathered position holds."""
        return []

    def labels(self) -> Labels:
        """The labels of gathered elements: the same that a stream from the beginning gives."""
        return Labels()

    def whole(self) -> Block | None:
        """Every element at once, if they are at hand and none is random. The cursor after n of them is `(n,)`."""
        return None


@node
class Operator(Node):
    """A node with one input."""

    input: Node

    @property
    def inputs(self) -> tuple[Node, ...]:
        return (self.input,)

    def with_inputs(self, inputs: Sequence[Node]) -> Node:
        return self if inputs[0] is self.input else dataclasses.replace(self, input=inputs[0])

    def spec(self) -> Any:
        return self.input.spec()


@node
class Elementwise(Operator):
    """An operator with one output for each input, which keeps its input's positions."""

    elementwise = True

    def cardinality(self) -> int:
        return self.input.cardinality()

    def indexable(self) -> bool:
        return self.input.indexable()

    def labels(self) -> Labels:
        return self.input.labels()


@node
class Combiner(Node):
    """A node with several inputs."""

    members: tuple[Node, ...]
    takes_inputs = True

    @property
    def inputs(self) -> tuple[Node, ...]:
        return self.members

    def with_inputs(self, inputs: Sequence[Node]) -> Node:
        return self if tuple(inputs) == self.members else dataclasses.replace(self, members=tuple(inputs))

    def settings(self) -> dict[str, Any]:
        return {"datasets": len(self.members)}


def walk(plan: Node) -> Iterator[Node]:
    """Every node, each before its inputs."""
    stack = [plan]
    while stack:
        current = stack.pop()
        yield current
        stack.extend(current.inputs)


def beneath_transparent(plan: Node) -> Node:
    return beneath_transparent(plan.inputs[0]) if plan.transparent else plan


def stages(plan: Node) -> list[Node]:
    """Every node in the order that users wrote them, each after its inputs."""
    return list(walk(plan))[::-1]


def refreshed(plan: Node) -> Node:
    for stage in walk(plan):
        stage.refresh()
    return plan


def rewrite(plan: Node, rule: Callable[[Node], Node]) -> Node:
    """Applies `rule` to every node, inputs first."""
    return rule(plan.with_inputs([rewrite(source, rule) for source in plan.inputs]))


def optimize(plan: Node) -> Node:
    """Moves `skip` and `shard` upstream of maps, which then run only for the elements that are kept.

    Maps pass cursors and labels through untouched, so this changes neither the output nor a checkpoint.
    """
    return rewrite(plan, _sink_selection) if any(stage.selects for stage in walk(plan)) else plan


def _sink_selection(stage: Node) -> Node:
    if stage.selects and (below := stage.inputs[0]).elementwise:
        return below.with_inputs([_sink_selection(stage.with_inputs(below.inputs))])
    return stage


def count_upstream(stage: Node, alike: Callable[[Any], bool] = lambda _: True) -> int:
    """How many nodes of the same kind lie upstream. It tells apart their random keys."""
    return sum(type(other) is type(stage) and alike(other) for other in walk(stage)) - 1


def hidden_shards(stage: Node, labels: Labels) -> tuple[tuple[int, int], ...]:
    """The shards upstream that `labels` do not reflect. Draws made by label must also depend on these."""
    shards = [shard for other in walk(stage) if (shard := other.deals_out())]
    return tuple(shards[labels.shards :])


def function_name(function: Any) -> str:
    return str(getattr(function, "__name__", None) or type(getattr(function, "func", function)).__name__)
