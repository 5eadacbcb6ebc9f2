"""The cursor of `from_lanes`. It is keyed by lane, so the cursors of all ranks join into one that any rank can use."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from feedline.iterators.checkpoints.state import canonical_json
from feedline.iterators.plans.fingerprint import SavedStage
from feedline.iterators.runtime.stream import Cursor


class SavedLane(NamedTuple):
    """A lane that has given an element."""

    lane: int
    # Its pipeline, as numbers in `TurnsCursor.stages`.
    stages: Sequence[int]
    cursor: Cursor
    # Elements that it has made, up to the last that this rank delivered.
    position: int
    # What its unseeded stages draw from, if that is not the run's: each rank had drawn its own.
    entropy: int | None = None


class TurnsCursor(NamedTuple):
    position: int = 0
    # Where the next round of turns begins, counted from the first that is not skipped.
    turn: int = 0
    lanes: Sequence[Sequence[Any]] = ()
    # Lanes mostly have the same stages, so each is written once.
    stages: Sequence[Sequence[Any]] = ()
    # Every lane stands exactly at `turn`. In one rank's cursor, a lane that others run too may be behind.
    merged: bool = False

    def saved_lanes(self) -> list[SavedLane]:
        return [SavedLane(*lane) for lane in self.lanes]

    def pipeline_of(self, lane: SavedLane) -> list[SavedStage]:
        return [SavedStage.from_lists(self.stages[number]) for number in lane.stages]


def numbered_stages(pipelines: Iterable[Sequence[Any]]) -> tuple[list[list[int]], list[Any]]:
    """Each pipeline as numbers in one list of the distinct stages, and that list."""
    found: dict[str, tuple[int, Any]] = {}
    numbers = [
        [found.setdefault(canonical_json(stage), (len(found), stage))[0] for stage in pipeline]
        for pipeline in pipelines
    ]
    return numbers, [stage for _, stage in found.values()]


def joined_turns(cursors: Sequence[Cursor], entropies: Sequence[int]) -> TurnsCursor | None:
    """One cursor for all the ranks, which come in order. None if some have run ahead, past lanes that have ended."""
    ranks = [TurnsCursor(*cursor or ()) for cursor in cursors]
    turn = max(rank.turn for rank in ranks)
    # The last round before a `take` may have no turn for the higher ranks.
    if any(rank.turn + index < turn for index, rank in enumerate(ranks)):
        return None
    furthest: dict[int, tuple[SavedLane, list[Any]]] = {}
    for rank, entropy in zip(ranks, entropies, strict=True):
        for lane in rank.saved_lanes():
            if lane.lane not in furthest or lane.position > furthest[lane.lane][0].position:
                pipeline = [rank.stages[number] for number in lane.stages]
                furthest[lane.lane] = lane._replace(entropy=lane.entropy or entropy), pipeline
    ordered = [furthest[lane] for lane in sorted(furthest)]
    numbers, stages = numbered_stages(pipeline for _, pipeline in ordered)
    lanes = [lane._replace(stages=own) for (lane, _), own in zip(ordered, numbers, strict=True)]
    return TurnsCursor(max(rank.position for rank in ranks), turn, lanes, stages, merged=True)
