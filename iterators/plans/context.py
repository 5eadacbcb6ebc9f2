"""What a node is opened with: where it stands in the run, and what stages downstream ask of it."""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import ExitStack
from typing import Literal, NamedTuple

from feedline.formats.columns.blocks import Block, Rows
from feedline.formats.errors import CheckpointError, WorkerError
from feedline.iterators.plans.nodes import Gather, Node, stages
from feedline.iterators.plans.parallelism import usable_cores
from feedline.iterators.plans.random_keys import Seed, Unseeded, derive_key
from feedline.iterators.runtime.cancellation import Scope
from feedline.iterators.runtime.stats import Meter
from feedline.iterators.runtime.stream import Cursor, Stream
from feedline.iterators.runtime.transforms import WholeBlockError

logger = logging.getLogger("feedline")


class Shared:
    """What all the streams of one iterator share."""

    def __init__(self, meters: dict[Node, Meter], *, serial: bool = False) -> None:
        self.meters = meters
        # Only one element is wanted, so no threads or processes are started.
        self.serial = serial
        # The plan holds a generator, so nothing may be read before it is asked for.
        self.on_demand = serial
        # A gather asked for too few elements to keep a map's workers busy.
        self.short_of_work = False


class Tolerance(NamedTuple):
    """The errors that an `ignore_errors` downstream lets functions drop."""

    exceptions: tuple[type[BaseException], ...]
    max_errors: int | None
    warns: bool
    # Inside a member of a `zip`, a function leaves a gap instead. Where one cannot reach the `zip`, it must raise.
    action: Literal["drop", "gap", "raise"] = "drop"

    def covers(self, error: BaseException) -> bool:
        never = WorkerError | CheckpointError | WholeBlockError
        return isinstance(error, self.exceptions) and not isinstance(error, never)


class Context(NamedTuple):
    shared: Shared
    scope: Scope
    epoch: int
    entropy: int
    seeds: dict[Unseeded, int]
    meter: Meter
    # The pass of each `repeat` and the number of each interleaved child on the way here.
    path: tuple[object, ...] = ()
    repeats: int = 0
    # A `prefetch` downstream has asked for work to be done ahead, on other threads.
    ahead: bool = False
    tolerances: tuple[Tolerance, ...] = ()
    # Checks that stages downstream make of each dataset that a user's function returns.
    guards: tuple[Callable[[Node], None], ...] = ()
    # Where a cache downstream learns which files were read.
    opened_files: set[str] | None = None

    def open(self, plan: Node, cursor: Cursor) -> Stream:
        """Opens `plan`, and has its work counted in `stats()`."""
        context = self if not self.leaves_gaps or plan.elementwise or plan.selects else self.acting("raise")
        meter = self.shared.meters.get(plan)
        if meter is None:
            return plan.open(context, cursor)
        stream = plan.open(context._replace(meter=meter), cursor)
        stream.meter = meter
        return stream

    def gatherer(self, plan: Node, resources: ExitStack) -> Gather:
        """Random access to an indexable `plan`, counted in `stats()`, until `resources` is closed."""
        meter = self.shared.meters.get(plan)
        if meter is None:
            return plan.gatherer(self, resources)
        gather = plan.gatherer(self._replace(meter=meter), resources)

        def counted(positions: Rows) -> Block:
            began = meter.begin()
            block = gather(positions)
            meter.record(began, len(block))
            return block

        return counted

    @property
    def leaves_gaps(self) -> bool:
        return bool(self.tolerances) and self.tolerances[-1].action == "gap"

    def acting(self, action: Literal["gap", "raise"]) -> Context:
        changed = [old if old.action == "raise" else old._replace(action=action) for old in self.tolerances]
        return self._replace(tolerances=tuple(changed))

    def may_overlap(self, stage: Node) -> bool:
        """Whether `stage` may take a thread unasked. In an interleave's many children, it would not pay."""
        return self.ahead and not self.shared.on_demand and stage in self.shared.meters and usable_cores() > 1

    def can_index(self, plan: Node) -> bool:
        """Functions that drop elements move the positions of the rest."""
        return not self.tolerances and plan.indexable()

    def entering(self, plan: Node, pinned: list[int] | None = None) -> Context:
        """Prepares to run a whole plan. `pinned` holds the seeds of its unseeded nodes that never reshuffle."""
        in_order = stages(plan)
        if any(stage.on_demand for stage in in_order):
            self.shared.on_demand = True
        tokens = unseeded_tokens(plan) + [token for stage in in_order if (token := stage.children_seed())]
        if not tokens:
            return self
        seeds = {token: derive_key(self.entropy, number) for number, token in enumerate(tokens)}
        if pinned is not None:
            seeds.update(zip([token for token in tokens if token.pinned], pinned, strict=True))
        return self._replace(seeds=seeds | self.seeds)

    def below(self, *step: object) -> Context:
        return self._replace(path=(*self.path, step))

    def key(self, seed: Seed, *parts: object, varies: bool = True) -> int:
        """A stage's random key. Unless `varies` is false, each epoch, pass and child gets another."""
        value = self.seeds[seed] if isinstance(seed, Unseeded) else seed
        return derive_key(value, parts, self.epoch, self.path) if varies else derive_key(value, parts)

    def tolerates(self, error: BaseException, dropped: int) -> bool:
        """Whether a stage that has dropped `dropped` elements may drop one more for `error`."""
        covering = [tolerance for tolerance in self.tolerances if tolerance.covers(error)]
        limits = [tolerance.max_errors for tolerance in covering if tolerance.action != "raise"]
        if any(limit is None or dropped < limit for limit in limits):
            return True
        if limits:
            error.add_note(f"ignore_errors has reached max_errors: this stage has dropped {dropped} elements already")
        elif covering:
            error.add_note(
                "ignore_errors cannot drop this, since the datasets of a zip would go out of step. Zip first and then "
                "map, or put ignore_errors on the one dataset if they need not stay aligned."
            )
        return False

    def count_drop(self, what: str, error: BaseException, *, damage: bool = False) -> None:
        self.meter.dropped += 1
        quiet = self.tolerances and not any(tolerance.warns for tolerance in self.tolerances)
        level = logging.DEBUG if quiet and not damage else logging.WARNING
        logger.log(level, "Dropped %s: %s: %s", what, type(error).__name__, error)


def pinned_seeds(plan: Node) -> list[int]:
    """The seeds that were drawn when the dataset was built."""
    return [seed.token for seed in unseeded_tokens(plan) if seed.pinned]


def unseeded_tokens(plan: Node) -> list[Unseeded]:
    return list(dict.fromkeys(token for stage in stages(plan) if (token := stage.unseeded())))
