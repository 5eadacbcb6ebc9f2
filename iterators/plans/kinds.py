"""The kinds of node that the engine treats in a way of their own. A node that is none of them needs none."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, ClassVar

from feedline.formats.errors import CheckpointError
from feedline.iterators.plans.nodes import Combiner, Node, Operator, RandomAccess, node, regions, rewrite, walk
from feedline.iterators.runtime.stream import Cursor, Labels, Relay, Stream

if TYPE_CHECKING:
    from feedline.iterators.plans.context import Context


class Source(Node):
    """Users start a pipeline with it, even if it has an input, as a file source has its paths."""

    def refresh(self) -> None:
        """Forgets what it has learnt of files that have changed since. Called before a run or a count."""

    def generation(self) -> int:
        """How often `refresh` has found a change."""
        return 0


class Impure(Source):
    """Pulls from users' code that may have side effects, so it is never started or read unasked."""

    # The spec, if the user declared it.
    signature: Any = None


class FileList(Source):
    """Stands for files, whose names and sizes a checkpoint holds."""

    @property
    def paths(self) -> list[str]:
        raise NotImplementedError


class OneToOne(Operator):
    """Has as many elements as its input."""

    def cardinality(self) -> int:
        return self.input.cardinality()


class Elementwise(OneToOne):
    """Makes each output from one input alone, and keeps its input's cursor. A `Selector` moves upstream of it."""

    resizable: ClassVar[tuple[str, ...]] = ()


class Transparent(Elementwise):
    """Changes nothing that comes out, so checkpoints do not know of it."""

    def open(self, context: Context, cursor: Cursor) -> Stream:
        return Relay(context.scope, context.open(self.input, cursor))

    def random_access(self) -> RandomAccess | None:
        return (access := self.input.random_access()) and RandomAccess(self.gathering(), access.labels)


class Selector(Operator):
    """Picks elements by position alone."""


class Limit(Operator):
    """Ends after a number of elements."""


class Rotation(Source):
    """Lanes that take turns. They do the work of a `Selector` or `Limit` that follows, and so run only where needed."""

    @property
    def num_lanes(self) -> int:
        raise NotImplementedError

    def choosing(self, stage: Operator) -> Node:
        """What gives the elements of `stage`, if this were its input."""
        raise NotImplementedError


@node
class Partition(Operator):
    """Keeps one of `num_shards` parts, and leaves the others to pipelines like it."""

    num_shards: int
    index: int

    def varies_in_length(self) -> bool:
        """Whether one pass may leave it empty, and the next not."""
        return False


class SavesValues(Operator):
    """Its cursor holds users' values, and may be large."""


class Replaying(OneToOne):
    """Repeats its input's first epoch, so randomness upstream has no more effect."""


class Adjustable(Node):
    """Has a setting that a restore may change. Its streams read the value from `Context.timeline`."""

    def adjustable(self) -> Any:
        """The setting's value, as JSON."""
        raise NotImplementedError

    def check_change(self, *, uneven: bool, ended: bool, refills: bool) -> None:
        """Raises if the new value has no one place to begin.

        `uneven`: ranks may have read to different places. `ended`: the restore has read the stream to its end.
        `refills`: a shuffle downstream can go on past that end.
        """
        if uneven:
            raise CheckpointError(
                f"The weights of {self.name} have changed, but the stages after shard let ranks read it to different "
                "places. Restore fl.merge_states of every rank's state, or keep the weights; or shard before mixing."
            )


class Mixture(Combiner, Adjustable):
    """Takes each element from one of its members, by weights."""


def makes_children(stage: Node) -> bool:
    return (drawn := stage.randomness()) is not None and drawn.for_children


def is_impure(plan: Node) -> bool:
    return any(isinstance(stage, Impure) for stage in walk(plan))


def beneath_transparent(plan: Node) -> Node:
    return beneath_transparent(plan.input) if isinstance(plan, Transparent) else plan


def refreshed(plan: Node) -> Node:
    for stage in walk(plan):
        if isinstance(stage, Source):
            stage.refresh()
    return plan


def optimize(plan: Node) -> Node:
    """Moves `skip` and `shard` upstream of maps, which then run only for the elements that are kept.

    Maps pass cursors and labels through untouched, so this changes neither the output nor a checkpoint. Lanes take
    over the `skip`, `take` and `shard` that reach them, which then count turns.
    """
    movable = any(isinstance(stage, Selector | Rotation) for stage in walk(plan))
    return rewrite(plan, _sink_selector) if movable else plan


def _sink_selector(stage: Node) -> Node:
    if isinstance(stage, Selector) or (isinstance(stage, Limit) and lanes_chosen_by(stage)):
        if isinstance(below := stage.input, Rotation):
            return below.choosing(stage)
        if isinstance(below, Elementwise):
            return below.with_inputs([_sink_selector(stage.with_inputs(below.inputs))])
    return stage


def lanes_chosen_by(stage: Operator) -> Rotation | None:
    """The lanes whose turns `stage` counts, with only maps, `take` and `skip` in between."""
    below = stage.input
    while isinstance(below, Elementwise | Selector | Limit) and not isinstance(below, Partition):
        below = below.input
    return below if isinstance(below, Rotation) else None


def elastic_stages(plan: Node) -> list[Operator]:
    """The stages from the end back to the last `shard`, if an elastic resume may resize them all."""
    found = []
    while isinstance(plan, Operator) and plan.resizable is not None:
        found.append(plan)
        if isinstance(plan, Partition):
            return found
        plan = plan.input
    return []


def rank_among_lanes(plan: Node) -> Partition | None:
    """The last `shard`, if it deals out lanes and an elastic resume from a merged state may resize it."""
    shard = next(reversed(elastic_stages(plan)), None)
    return shard if isinstance(shard, Partition) and shard.num_shards > 1 and lanes_chosen_by(shard) else None


def is_elastic(plan: Node) -> bool:
    """Whether one rank's state restores every rank."""
    return bool(elastic_stages(plan)) and rank_among_lanes(plan) is None


def shards_in(plan: Node) -> tuple[tuple[int, int], ...]:
    """`(num_shards, index)` of each, last first."""
    return _shards(walk(plan))


def hidden_shards(stage: Node, labels: Labels) -> tuple[tuple[int, int], ...]:
    """The shards upstream that `labels` do not reflect. Draws made by label must also depend on these."""
    (_, own), *members = regions(stage)
    # Those of named members count once each, so that a member which is sharded as the others are may join them.
    within = sorted({shard for _, region in members for shard in _shards(region)})
    return (*_shards(own[::-1])[labels.shards :], *within)


def _shards(found: Iterable[Node]) -> tuple[tuple[int, int], ...]:
    return tuple((stage.num_shards, stage.index) for stage in found if isinstance(stage, Partition))
