"""`from_lanes`: datasets that take turns, of which a rank builds and runs only those whose turns `shard` gives it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import field, replace
from typing import Any

from feedline._operators.epoch import EpochShift
from feedline._operators.lane_checks import refuse_lane_draws
from feedline._operators.order_checks import warn
from feedline._operators.shard import Shard
from feedline._operators.skip import Skip
from feedline._operators.take import Take
from feedline._sources.lane_shares import Lane, costly_shares
from feedline.formats.arguments import function, integer
from feedline.formats.errors import FailedPreconditionError, InvalidArgumentError
from feedline.formats.storage.commits import at_one_commit
from feedline.iterators.checkpoints.lane_cursors import TurnsCursor
from feedline.iterators.plans.context import Context
from feedline.iterators.plans.fingerprint import all_settings, fingerprint
from feedline.iterators.plans.kinds import OneToOne, Partition, Rotation, Source, optimize
from feedline.iterators.plans.nodes import INFINITE, UNKNOWN, Node, Operator, Randomness, node, stages, walk
from feedline.iterators.plans.prose import function_name
from feedline.iterators.plans.random_keys import Unseeded, draw_entropy
from feedline.iterators.plans.turns import ChosenTurns, Rota
from feedline.iterators.runtime.stream import ENDLESS, Cursor, Relay, Stream
from feedline.iterators.stages.open_lanes import OpenLanes
from feedline.iterators.stages.rotating import Rotating


class LaneMaker:
    """Calls the user's function once for each lane that is needed."""

    def __init__(self, make_lane: Callable[[Lane], Any], count: int) -> None:
        self.function, self.count = make_lane, count
        self._make_lane = at_one_commit(make_lane)
        self.built: dict[int, Node] = {}
        self._sources: set[Source] = set()
        self._warned: set[str] = set()

    def __reduce__(self) -> Any:
        return (LaneMaker, (self.function, self.count))

    def plan_of(self, index: int) -> Node:
        if index not in self.built:
            try:
                plan = self._build(index)
            except Exception as error:
                error.add_note(f"while building lane {index} of {self.count} with {function_name(self.function)}")
                raise
            self.built.setdefault(index, plan)
        return self.built[index]

    def refresh(self) -> None:
        for source in self._sources.copy():
            source.refresh()

    def warn_of_costs(self, lanes: Sequence[int]) -> None:
        """The first of a rank's lanes speaks for the others."""
        for message in costly_shares(self.plan_of(lanes[0]), lanes, self.count):
            if message not in self._warned:
                self._warned.add(message)
                warn(message)

    def _build(self, index: int) -> Node:
        dataset = self._make_lane(Lane(index, self.count))
        if not isinstance(plan := getattr(dataset, "_plan", None), Node):
            raise InvalidArgumentError(f"The function of from_lanes must return a Dataset, not {dataset!r:.80}")
        refuse_lane_draws(plan)
        for source in {stage for stage in walk(plan) if isinstance(stage, Source)} - self._sources:
            self._sources.add(source)
            source.refresh()
        return _WholeLane(EpochShift(plan, dataset._epoch) if dataset._epoch else plan)


@node
class _WholeLane(OneToOne):
    """Ends a lane's plan, so that a `shard` in it is never taken for one that an elastic resume may change."""

    name = "lane"

    def open(self, context: Context, cursor: Cursor) -> Stream:
        guarded = context._replace(guards=(*context.guards, refuse_lane_draws))
        return Relay(context.scope, guarded.open(self.input, cursor))


@node
class Lanes(Rotation):
    maker: LaneMaker
    chosen: ChosenTurns = field(default_factory=ChosenTurns)
    seed: Unseeded = field(default_factory=lambda: Unseeded(draw_entropy(), pinned=False))
    # Changes how each lane runs, and not what it gives.
    adjust: Callable[[Node], Node] | None = None

    name = "from_lanes"

    @property
    def num_lanes(self) -> int:
        return self.maker.count

    @property
    def rota(self) -> Rota:
        return Rota(self.num_lanes, self.chosen)

    def settings(self) -> dict[str, Any]:
        skipped, taken, *_ = self.chosen
        settings = {"num_lanes": self.num_lanes} | ({"skip": skipped} if skipped else {})
        return settings | ({} if taken == ENDLESS else {"take": taken})

    def details(self) -> dict[str, Any]:
        return {"function": function_name(self.maker.function)}

    def content_key(self) -> str:
        plans = list(map(self.maker.plan_of, self.rota.lanes))
        contents = {stage: None for plan in plans for stage in stages(plan)}
        return repr(([fingerprint(all_settings(plan), {}) for plan in plans], [one.content_key() for one in contents]))

    def randomness(self) -> Randomness:
        return Randomness(self.seed, for_children=True)

    def refresh(self) -> None:
        self.maker.refresh()

    def spec(self) -> Any:
        """A lane may be empty, and then cannot tell."""
        *others, last = self.rota.lanes or [0]
        for index in others:
            with suppress(FailedPreconditionError):
                return self.maker.plan_of(index).spec()
        return self.maker.plan_of(last).spec()

    def cardinality(self) -> int:
        rota = self.rota
        lengths = [optimize(self.maker.plan_of(index)).cardinality() for index in rota.lanes]
        if INFINITE in lengths and rota.length == ENDLESS:
            return INFINITE
        if UNKNOWN in lengths:
            return UNKNOWN
        return sum(rota.count_in(slot, ENDLESS if one == INFINITE else one) for slot, one in enumerate(lengths))

    def check_length(self) -> None:
        for index in self.rota.lanes:
            self.maker.plan_of(index).check_length()

    def choosing(self, stage: Operator) -> Node:
        if isinstance(stage, Skip | Take):
            narrowed = self.chosen.skipping if isinstance(stage, Skip) else self.chosen.taking
            return replace(self, chosen=narrowed(stage.count))
        assert isinstance(stage, Shard)
        count, index = stage.num_shards, stage.index
        chosen = self.chosen._replace(num_shards=count, shard=index, drop_remainder=stage.drop_remainder)
        return _Dealt(replace(self, chosen=chosen), count, index, stage)

    def open(self, context: Context, cursor: Cursor) -> Stream:
        saved = TurnsCursor(*cursor or ())
        rota = Rota(self.num_lanes, self.chosen, saved.turn)
        plans = {index: self.maker.plan_of(index) for index in rota.lanes}
        if plans and not context.serial:
            self.maker.warn_of_costs(list(plans))
        if self.adjust is not None:
            plans = {index: self.adjust(plan) for index, plan in plans.items()}
        lanes = OpenLanes(context, self, plans, self.num_lanes, saved)
        may_end = not self.chosen.drop_remainder or self.chosen.num_shards == 1
        return Rotating(context, lanes, rota, saved.position, may_end=may_end)


@node
class _Dealt(Partition):
    """What is left of a `shard` once the lanes have taken over its work."""

    input: Lanes
    written: Shard

    name = "shard"

    def settings(self) -> dict[str, Any]:
        return self.written.settings()

    def cardinality(self) -> int:
        return self.input.cardinality()

    def open(self, context: Context, cursor: Cursor) -> Stream:
        if self.input.rota.stride > 1:
            # Several ranks run each lane, and must find the same elements there.
            context = context._replace(guards=(*context.guards, self.written.check_child))
            if not TurnsCursor(*cursor or ()).merged:
                context = context.revised(shards=(*context.revising.shards, self))
        stream = Relay(context.scope, context.open(self.input, cursor))
        stream.labels = stream.labels._replace(shards=1)
        return stream


def make_lanes(make_lane: Any, num_lanes: Any) -> Node:
    return Lanes(LaneMaker(function("make_lane", make_lane), integer("num_lanes", num_lanes, 1)))
