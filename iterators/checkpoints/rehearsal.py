"""Finding where a saved run had stopped reading, so that changed weights and counts can begin there."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from feedline.iterators.plans.kinds import Adjustable, Partition
from feedline.iterators.plans.nodes import Node, count_upstream
from feedline.iterators.plans.revisions import Instance, Revising, Revisions, Segment, Timeline
from feedline.iterators.runtime.stream import ENDLESS, Stream


class _Seen(NamedTuple):
    stage: Adjustable
    timeline: Timeline
    revising: Revising


class Rehearsal(Revisions):
    """Gives each stream the values that it was saved with, and watches how far a restore takes it."""

    def __init__(self, saved: Any) -> None:
        super().__init__(saved)
        self._seen: dict[Instance, list[_Seen]] = {}
        # How far the input of each `shard` was read.
        self.dealt: dict[object, int] = {}
        self.caught_up: set[Node] = set()
        self._settled: dict[Timeline, tuple[bool, bool]] = {}
        self._owed: dict[tuple[Node, object], tuple[Stream, int]] = {}

    def note(self, site: str, value: str) -> None:
        pass

    def timeline(self, revising: Revising, stage: Adjustable, key: int, first: int) -> Timeline:
        timeline, site = super().timeline(revising, stage, key, first), revising.sites.get(stage, "")
        timeline.value = self.before.get(site, timeline.value)
        self._seen.setdefault((site, key), []).append(_Seen(stage, timeline, revising))
        return timeline

    def holds_back(self, site: str) -> bool:
        return True

    def catch_up(self, stage: Node, path: object, upstream: Stream, position: int) -> None:
        self._owed[stage, path] = upstream, position

    def settle(self, furthest: Mapping[object, int]) -> None:
        """Reads what the restore left for later, and the input of each `shard` as far as any rank had.

        An end after which that gives nothing has had no effect yet.
        """
        for (stage, path), (upstream, position) in list(self._owed.items()):
            if isinstance(stage, Partition):
                key = (count_upstream(stage), path)
                position = self.dealt[key] = max(position, upstream.position, furthest.get(key, 0))
                self.caught_up.add(stage)
            while upstream.position < position:
                verdicts = self._verdicts()
                if upstream.discard(1) is None:
                    self._settled = verdicts | self._settled
                    break

    def _verdicts(self) -> dict[Timeline, tuple[bool, bool]]:
        """For each stream, whether it has ended, and whether a shuffle could go on past that end."""
        return {
            timeline: (timeline.ended, revising.refill is not None and not revising.refill.too_late)
            for group in self._seen.values()
            for _, timeline, revising in group
        }

    def is_uneven(self, even: Collection[Node]) -> bool:
        """Whether a stream is read through a `shard` whose ranks may stand at different places."""
        return any(shard not in even for group in self._seen.values() for shard in group[-1].revising.shards)

    def history(self, even: Collection[Node]) -> dict[Instance, list[Segment]]:
        """The values that must stay in force, back to the oldest place that a restore reads from."""
        history, verdicts = {}, self._verdicts() | self._settled
        for instance, group in self._seen.items():
            stage, timeline, revising = group[-1]
            segments = list(timeline.segments)
            ended = any(verdicts[seen.timeline][0] for seen in group)
            until = ENDLESS if ended else max(seen.timeline.reached for seen in group)
            if timeline.value != json.dumps(stage.adjustable()):
                uneven = any(shard not in even for shard in revising.shards)
                stage.check_change(uneven=uneven, ended=ended, refills=verdicts[timeline][1])
                segments += [(until, timeline.value)] * (not segments or segments[-1][0] < until)
            first = min(seen.timeline.first for seen in group)
            if kept := [segment for segment in segments if segment[0] > first]:
                history[instance] = kept
        return history
