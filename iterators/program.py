"""A plan made ready to run, and the rehearsal of a restore at which its weights or counts have changed."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

from feedline.iterators.checkpoints.rehearsal import Rehearsal
from feedline.iterators.checkpoints.state import RunCursor, State
from feedline.iterators.checkpoints.version1 import saved_run
from feedline.iterators.plans.context import Context
from feedline.iterators.plans.kinds import Partition, elastic_stages, optimize
from feedline.iterators.plans.nodes import Node, pinned_seeds, stages, walk
from feedline.iterators.plans.random_keys import draw_entropy
from feedline.iterators.plans.revisions import Revising, Revisions, encoded_revisions
from feedline.iterators.runtime.cancellation import Scope
from feedline.iterators.runtime.cores import CoreShares
from feedline.iterators.runtime.stats import Clock, Meter


class Program:
    """A plan made ready to run, with what lasts from one epoch to the next."""

    def __init__(self, plan: Node, entropy: int | None = None, pinned: list[int] | None = None) -> None:
        self.plan = plan
        self.optimized = optimize(plan)
        clock = Clock()
        self.meters = {stage: Meter(clock) for stage in stages(self.optimized)}
        self.entropy = draw_entropy() if entropy is None else entropy
        self.pinned = pinned_seeds(plan) if pinned is None else pinned

    def context(self, epoch: int, revisions: Revisions | None = None, *, serial: bool = False) -> Context:
        revising = Revising(revisions or Revisions(), {}).entering(self.optimized)
        root = Context(Scope(), epoch, self.entropy, {}, self.meters, Meter(), revising, CoreShares(), serial)
        return root.entering(self.plan, self.pinned)

    def revised(self, epoch: int, cursor: RunCursor, ranks: Sequence[State]) -> Revisions:
        """For a restore at which an adjustable setting has changed. `ranks` are the states that a merged one holds."""
        rehearsal, even = self._rehearsed(epoch, cursor, {}), set[Node](elastic_stages(self.optimized))
        if ranks and rehearsal.is_uneven(even):
            # Each rank's buffers took it to another place. All begin anew at the furthest.
            places = [self._as_rank(state)._rehearsed(epoch, saved_run(state)[1], {}).dealt for state in ranks]
            if all(dealt.keys() == rehearsal.dealt.keys() for dealt in places):
                furthest = {shard: max(dealt[shard] for dealt in places) for shard in rehearsal.dealt}
                rehearsal = self._rehearsed(epoch, cursor, furthest)
                even.update(rehearsal.caught_up)
        return Revisions(encoded_revisions({}, rehearsal.history(even)))

    def _rehearsed(self, epoch: int, cursor: RunCursor, furthest: dict[object, int]) -> Rehearsal:
        rehearsal = Rehearsal(cursor.revisions)
        context = self.context(epoch, rehearsal, serial=True)._replace(meters={})
        with closing(context.open(self.optimized, cursor.stream)):
            rehearsal.settle(furthest)
        return rehearsal

    def _as_rank(self, state: State) -> Program:
        """With the shards and the random seeds of the rank that saved `state`."""
        (saved, _), (entropy, *pinned) = saved_run(state), state["seeds"]
        shards = [stage for stage in walk(self.plan) if isinstance(stage, Partition)]
        names = {stage.name for stage in shards}
        # From the end, since the members of a mixture may differ.
        indexes = dict(
            zip(shards, [stage.settings.get("index") for stage in saved[::-1] if stage.name in names], strict=False)
        )

        def rebuilt(stage: Node) -> Node:
            copy = stage.with_inputs(list(map(rebuilt, stage.inputs)))
            index = indexes.get(stage) if isinstance(stage, Partition) else None
            return replace(copy, index=index) if isinstance(copy, Partition) and index is not None else copy

        return Program(rebuilt(self.plan), entropy, pinned)
