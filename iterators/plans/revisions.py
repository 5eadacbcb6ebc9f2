"""Settings that may change between a save and a restore: mixing weights, and `repeat`'s count.

A restore refills buffers by reading their input again, so that input must be as it was. The state therefore holds each
such setting's value. If one has changed, the restore is first rehearsed with the old values, reading no more than it
must, which shows where the saved run had stopped reading. The old value stays in force up to there, and the state
keeps it for later restores, whose buffers may reach back as far.
"""

from __future__ import annotations

import json
import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from feedline.iterators.plans.kinds import Adjustable, makes_children
from feedline.iterators.plans.nodes import Node, regions, walk
from feedline.iterators.runtime.cancellation import Cancelled
from feedline.iterators.runtime.stream import ENDLESS, Stream

# A stage's site, and a key for the pass or child that it runs in.
Instance = tuple[str, int]
# A position, and the value, as JSON, that holds before it.
Segment = tuple[int, str]


class SavedRevisions(NamedTuple):
    """Each value is written once, and named by its number."""

    values: Sequence[str] = ()
    # (site, value)
    current: Sequence[Sequence[Any]] = ()
    # (site, key, (position, value)...)
    earlier: Sequence[Sequence[Any]] = ()


class Refill:
    """A shuffle's offer to open its input again at the end, as a `repeat` whose count was held back needs."""

    def __init__(self, base: int) -> None:
        self.base, self.too_late = base, False
        # The stage that has more to give, and the stages that have begun a pass since the input was opened.
        self.wanted_by: Adjustable | None = None
        self.begun: set[Node] = set()


class Timeline:
    """The value in force at each position of one stream. The stream tells it how far it has come."""

    def __init__(self, segments: list[Segment], value: str, first: int) -> None:
        self.segments, self.value = segments, value
        self.first = self.reached = first
        self.ended = False

    def at(self, position: int) -> Segment:
        return next((segment for segment in self.segments if position < segment[0]), (ENDLESS, self.value))


class Revisions:
    """What one run knows of such settings. Threads that open children share it."""

    def __init__(self, saved: Any = None) -> None:
        values, current, earlier = SavedRevisions(*saved or ())
        # While the run is being restored, the values that it was saved with.
        self.before: dict[str, str] = {site: values[number] for site, number in current}
        self.earlier = {(site, key): [(until, values[n]) for until, n in rest] for site, key, *rest in earlier}
        self.changed = False
        # None for a site whose children differ, so that their values must come from the data.
        self._current: dict[str, str | None] = {}
        self._lock = threading.Lock()
        self._cached: tuple[object, SavedRevisions | None] = (None, None)

    def note(self, site: str, value: str) -> None:
        if self._current.get(site, "") in (value, None):
            return
        with self._lock:
            if self.before.get(site, value) != value:
                # Whichever thread finds it, this attempt at a restore is over.
                self.changed = True
                raise Cancelled
            self._current = self._current | {site: None if self._current.get(site, value) != value else value}

    def restored(self) -> bool:
        """Ends a restore. False if a value had changed."""
        with self._lock:
            self.before = {}
            return not self.changed

    def timeline(self, revising: Revising, stage: Adjustable, key: int, first: int) -> Timeline:
        segments = self.earlier.get((revising.sites.get(stage, ""), key), [])
        return Timeline(segments, json.dumps(stage.adjustable()), first)

    def holds_back(self, site: str) -> bool:
        return any(f"{other}>".startswith(f"{site}>") for other, _ in self.earlier)

    def catch_up(self, stage: Node, path: object, upstream: Stream, position: int) -> None:
        """For a stage that would read its input again up to `position` only when it is next asked."""

    def saved(self) -> SavedRevisions | None:
        current, cached = self._current, self._cached
        if cached[0] is not current:
            known = {site: value for site, value in current.items() if value not in (None, "null")}
            cached = self._cached = current, encoded_revisions(known, self.earlier)
        return cached[1]


def encoded_revisions(current: Mapping[str, Any], earlier: Mapping[Instance, list[Segment]]) -> SavedRevisions | None:
    values = sorted({*current.values(), *[value for segments in earlier.values() for _, value in segments]})
    if not values:
        return None
    number = {value: n for n, value in enumerate(values)}
    histories = [(*at, *[(until, number[value]) for until, value in earlier[at]]) for at in sorted(earlier)]
    return SavedRevisions(values, [(site, number[current[site]]) for site in sorted(current)], histories)


class Revising(NamedTuple):
    """A context's view of the run's `Revisions`."""

    revisions: Revisions
    # Of the plan that is being opened. A site names a stage, in a way that lasts through what a restore may change.
    sites: dict[Node, str]
    # The `shard` stages downstream.
    shards: tuple[Node, ...] = ()
    refill: Refill | None = None

    def entering(self, plan: Node, prefix: str = "") -> Revising:
        """Notes the values in a plan that is about to be opened."""
        sites: dict[Node, str] = {}
        for address, region in regions(plan):
            placed = [stage for stage in region if isinstance(stage, Adjustable) or makes_children(stage)]
            sites = {stage: f"{prefix}{address}{number}" for number, stage in enumerate(placed)} | sites
        for stage, site in sites.items():
            if isinstance(stage, Adjustable):
                self.revisions.note(site, json.dumps(stage.adjustable()))
        return self._replace(sites=sites)

    def entering_child(self, parent: Node, plan: Node, label: str = "") -> Revising:
        """Children that have one `label` are taken to have one value, unless they turn out to differ."""
        return self.entering(plan, f"{self.sites.get(parent, '')}>{label}")

    def holds_back(self, plan: Node) -> bool:
        """Whether some stage of `plan` runs with a value that is no longer its own."""
        return any(self.revisions.holds_back(self.sites[stage]) for stage in walk(plan) if stage in self.sites)
