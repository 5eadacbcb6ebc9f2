"""Draws in lanes. Inside `lane.share` they are alike in every lane, and outside it nothing may count on that."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack

from feedline._operators.order_checks import call_name
from feedline._operators.split import Split
from feedline.formats.errors import InvalidArgumentError
from feedline.iterators.plans.context import SHARE, Context
from feedline.iterators.plans.kinds import Limit, OneToOne, Partition, Selector
from feedline.iterators.plans.nodes import Gather, Node, RandomAccess, node
from feedline.iterators.runtime.stream import Cursor, Relay, Stream


@node
class LaneShare(OneToOne):
    """Its input is one lane's part of `whole`."""

    whole: Node

    name = "lane.share"

    def open(self, context: Context, cursor: Cursor) -> Stream:
        return Relay(context.scope, _alike_in_all_lanes(context).open(self.input, cursor))

    def random_access(self) -> RandomAccess | None:
        return (access := self.input.random_access()) and RandomAccess(self._gatherer, access.labels)

    def _gatherer(self, context: Context, resources: ExitStack) -> Gather:
        return _alike_in_all_lanes(context).gatherer(self.input, resources)


def _alike_in_all_lanes(context: Context) -> Context:
    guards = [guard for guard in context.guards if guard not in (refuse_lane_draws, refuse_draws)]
    return context.below(SHARE)._replace(lane=None, guards=(*guards, refuse_unseeded_share))


def refuse_unseeded_share(plan: Node) -> None:
    for stage in _deciding_draws(plan):
        if (drawn := stage.randomness()) and drawn.unseeded:
            raise InvalidArgumentError(
                f"lane.share comes after {call_name(stage)} without a seed, so each lane would take its part of "
                "another order, and elements would be lost and repeated. Give it seed=, or put it after lane.share."
            )


def refuse_lane_draws(plan: Node) -> None:
    """Refuses a lane that divides its elements by position after a draw of its own."""
    if isinstance(plan, Partition) or (isinstance(plan, Split) and plan.key is None):
        refuse_draws(plan.input, plan.name)
    for source in () if isinstance(plan, LaneShare) else plan.inputs:
        refuse_lane_draws(source)


def refuse_draws(plan: Node, call: str = "shard") -> None:
    for stage in _deciding_draws(plan):
        raise InvalidArgumentError(
            f"{call} inside a lane comes after {call_name(stage)}, which draws anew for each lane, so elements would "
            "be lost and repeated. Use lane.share(dataset): the stages inside it draw alike in every lane."
        )


def _deciding_draws(plan: Node, values_decide: bool = False) -> Iterator[Node]:
    """The stages outside any share that decide, by chance, which element a position of `plan` holds."""
    if (drawn := plan.randomness()) and not drawn.for_children and (drawn.reorders or values_decide):
        yield plan
    by_position = isinstance(plan, OneToOne | Selector | Limit) or plan.random_access() is not None
    for source in () if isinstance(plan, LaneShare) else plan.inputs:
        yield from _deciding_draws(source, values_decide or not by_position)
