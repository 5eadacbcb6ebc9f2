"""The lanes of one rank: opening each with what they share, and tying each to its pipeline in a checkpoint."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from feedline.iterators.checkpoints.comparison import check_pipeline
from feedline.iterators.checkpoints.lane_cursors import SavedLane, TurnsCursor, numbered_stages
from feedline.iterators.checkpoints.state import canonical_json
from feedline.iterators.plans.context import LANE, Context
from feedline.iterators.plans.fingerprint import FileSizes, fingerprint, saved_stages
from feedline.iterators.plans.kinds import FileList, is_impure, optimize
from feedline.iterators.plans.nodes import Node, stages
from feedline.iterators.plans.random_keys import derive_key
from feedline.iterators.runtime.commons import Commons
from feedline.iterators.runtime.stream import Stream


class LanePipelines:
    """The fingerprints of lanes. Marks hold this, so it holds nothing that runs."""

    def __init__(self, plans: Mapping[int, Node], saved: Mapping[int, SavedLane]) -> None:
        self._plans, self._entropies = plans, {lane: one.entropy for lane, one in saved.items()}
        self.sizes = FileSizes(*plans.values())
        # Lanes mostly list the same files, of which there may be many.
        self._listings: dict[tuple[Node, int], list[Any]] = {}
        self._latest: tuple[Any, list[list[int]], list[Any]] = (None, [], [])

    def of(self, lane: int) -> list[list[Any]]:
        return [self._saved(stage, settings) for stage, settings in saved_stages(self._plans[lane])]

    def describe(self, lanes: Sequence[SavedLane]) -> tuple[list[SavedLane], list[Any]]:
        """`lanes` with their stages and entropy filled in, and the stages that those numbers stand for."""
        key, latest = ([one.lane for one in lanes], self.sizes.changes), self._latest
        if latest[0] != key:
            latest = self._latest = (key, *numbered_stages(self.of(one.lane) for one in lanes))
        _, numbers, table = latest
        return [
            SavedLane(one.lane, own, one.cursor, one.position, self._entropies.get(one.lane))
            for one, own in zip(lanes, numbers, strict=True)
        ], table

    def _saved(self, stage: Node, settings: dict[str, Any]) -> list[Any]:
        key = (stage, self.sizes.changes)
        if (saved := self._listings.get(key)) is None:
            saved = fingerprint([(stage, settings)], self.sizes.by_path)[0].as_lists()
            if isinstance(stage, FileList):
                self._listings[key] = saved
        return saved


class OpenLanes:
    """`plans` has the lanes of `stage` with turns on this rank, out of `count`."""

    def __init__(
        self, context: Context, stage: Node, plans: Mapping[int, Node], count: int, cursor: TurnsCursor
    ) -> None:
        self._plans, self.count, self._cursor = plans, count, cursor
        self._site = context.revising.sites.get(stage, "")
        self._running = {lane: optimize(plan) for lane, plan in plans.items()}
        self._revising = {
            lane: context.revising.entering_child(stage, running, f"{lane}/") for lane, running in self._running.items()
        }
        self.saved = {one.lane: one for one in cursor.saved_lanes() if one.lane in plans}
        self.pipelines = LanePipelines(plans, self.saved)
        self.on_demand = any(map(is_impure, plans.values()))
        self._commons = Commons(context.scope, max(1, len(plans)) * context.lanes_here)
        sizes = self.pipelines.sizes
        self._context = context.watched_by(sizes.note)._replace(commons=self._commons, file_sizes=sizes)

    def open(self, lane: int) -> Stream:
        plan, saved, outer = self._plans[lane], self.saved.get(lane), self._context
        if saved is not None:
            before = [self._cursor.stages[number] for number in saved.stages]
            # The full comparison looks at every file again.
            if canonical_json(before) != canonical_json(self.pipelines.of(lane)):
                check_pipeline(plan, self._cursor.pipeline_of(saved))
        for guard in outer.guards:
            guard(plan)
        running = self._running[lane]
        context = outer.below(LANE, lane)._replace(
            lane=(lane, self.count),
            entropy=derive_key((saved and saved.entropy) or outer.entropy, LANE, ascii(self._site), lane),
            revising=self._revising[lane],
            meters={stage: outer.meter.part(number, stage) for number, stage in enumerate(stages(running))},
        )
        stream = context.entering(plan).open(running, saved and saved.cursor)
        self.on_demand |= stream.on_demand
        return stream

    def close(self) -> None:
        self._commons.close()
