"""What a node is opened with: where it stands in the run, and what stages downstream ask of it."""

from __future__ import annotations

import logging
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any, Literal, NamedTuple, TypeVar

from feedline.formats.columns.blocks import Block, Rows
from feedline.formats.columns.failures import Failure, PartialBlock
from feedline.formats.storage.files import FileVersion
from feedline.iterators.plans.fingerprint import FileSizes
from feedline.iterators.plans.kinds import Adjustable, Elementwise, Selector, is_impure
from feedline.iterators.plans.nodes import Gather, Node, count_upstream, regions, unseeded_tokens
from feedline.iterators.plans.parallelism import BYTE_BUDGET, usable_cores
from feedline.iterators.plans.random_keys import Unseeded, derive_key
from feedline.iterators.plans.revisions import Revising, Timeline
from feedline.iterators.runtime.buffering import Buffered
from feedline.iterators.runtime.cancellation import Scope
from feedline.iterators.runtime.commons import Commons
from feedline.iterators.runtime.cores import CoreShares
from feedline.iterators.runtime.stats import Meter
from feedline.iterators.runtime.stream import Cursor, InBulk, Stream
from feedline.iterators.runtime.transforms import Tolerance

logger = logging.getLogger("feedline")

# The steps of a path that enter a lane, and `lane.share` within it.
LANE, SHARE = "lane", "share"
Path = tuple[tuple[object, ...], ...]
T = TypeVar("T")


class Context(NamedTuple):
    scope: Scope
    epoch: int
    entropy: int
    seeds: dict[Unseeded, int]
    # Of every stage that `stats()` lists, and of the one that is being opened.
    meters: dict[Node, Meter]
    meter: Meter
    revising: Revising
    cores: CoreShares
    # Only what is asked for is read, and no threads or processes are started.
    serial: bool = False
    # The pass of each `repeat` and the number of each interleaved child and lane on the way here.
    path: Path = ()
    repeats: int = 0
    # A `prefetch` downstream has asked for work to be done ahead, on other threads.
    ahead: bool = False
    tolerances: tuple[Tolerance, ...] = ()
    # Checks that stages downstream make of each dataset that a user's function returns.
    guards: tuple[Callable[[Node], None], ...] = ()
    # Each is told the version of every file that is opened.
    file_watchers: tuple[Callable[[str, FileVersion], object], ...] = ()
    # The sizes that checkpoints hold.
    file_sizes: FileSizes | None = None
    # A `skip` or `shard` downstream gathers a mixture's rows once it has chosen them, and keeps this open for that.
    sparse: ExitStack | None = None
    # The stage whose elements go straight into a plain `batch`, and the batch size.
    batched: tuple[Node, int] | None = None
    # Tells the stage that chooses positions that it asked for too few to keep a map's workers busy, and their budget.
    ask_for_more: Callable[[int], None] = lambda _: None
    # Tells it, at the start, to ask for multiples of a count.
    ask_for_multiple: Callable[[int], None] = lambda _: None
    # The index and count of the lane. None inside `lane.share`, where every lane must do the same.
    lane: tuple[int, int] | None = None
    commons: Commons | None = None

    @property
    def lanes_here(self) -> int:
        """How many lanes of this rank share its workers and its memory."""
        return 1 if self.commons is None else self.commons.lanes

    @property
    def byte_budget(self) -> int:
        return BYTE_BUDGET // self.lanes_here

    def shared(self, key: Hashable, make: Callable[[], T]) -> T:
        """What `make` gives, once for this stage in all the lanes."""
        return make() if self.commons is None else self.commons.get((self.meter, key), make)

    def open(self, plan: Node, cursor: Cursor) -> Stream:
        """Opens `plan`, and has its work counted in `stats()`."""
        keeps_rows = not self.keeps_failures or isinstance(plan, Elementwise | Selector)
        context = self if keeps_rows else self.acting("raise")
        if (meter := self.meters.get(plan)) is None:
            stream = plan.open(context, cursor)
        else:
            stream = plan.open(context._replace(meter=meter), cursor)
            stream.meter = meter
        stream.on_demand |= self.serial
        return stream

    def open_together(self, members: Sequence[Node], cursors: Sequence[Cursor]) -> Iterator[Buffered]:
        """Opens datasets that are read side by side. The caller closes each."""
        beside_a_generator = any(map(is_impure, members))
        for member, cursor in zip(members, cursors, strict=True):
            stream = self.open(member, cursor)
            yield Buffered(
                InBulk(self.scope, stream) if beside_a_generator and not stream.on_demand else stream, cursor
            )

    def gatherer(self, plan: Node, resources: ExitStack) -> Gather:
        """Random access to an indexable `plan`, counted in `stats()`, until `resources` is closed."""
        access, meter = plan.random_access(), self.meters.get(plan)
        assert access is not None
        if meter is None:
            return access.gatherer(self, resources)
        gather = access.gatherer(self._replace(meter=meter), resources)

        def counted(positions: Rows) -> Block:
            began = meter.begin()
            block = gather(positions)
            meter.record(began, len(block.good if isinstance(block, PartialBlock) else block))
            return block

        return counted

    def may_overlap(self, stage: Node) -> bool:
        """Whether `stage` may take a thread unasked. In many children or lanes, it would not pay."""
        alone = stage in self.meters and self.lanes_here == 1
        return self.ahead and alone and not is_impure(stage) and usable_cores() > 1

    @property
    def may_fuse(self) -> bool:
        """Under `ignore_errors`, each stage has a count and a cursor of its own, and batches have no fixed rows."""
        return not self.tolerances and not self.serial

    def batch_size_after(self, stage: Node) -> int | None:
        return self.batched[1] if self.may_fuse and self.batched is not None and self.batched[0] is stage else None

    def can_index(self, plan: Node) -> bool:
        """Functions that drop elements move the positions of the rest."""
        return not self.tolerances and plan.random_access() is not None

    def entering(self, plan: Node, pinned: list[int] | None = None) -> Context:
        """Prepares to run a whole plan. `pinned` holds the seeds of its unseeded nodes that never reshuffle."""
        seeds: dict[Unseeded, int] = {}
        for address, region in regions(plan):
            unseeded = [drawn for stage in region if (drawn := stage.randomness()) and drawn.unseeded]
            tokens = dict.fromkeys(drawn.unseeded for drawn in sorted(unseeded, key=lambda drawn: drawn.for_children))
            entropy = derive_key(self.entropy, ascii(address)) if address else self.entropy
            seeds = {token: derive_key(entropy, number) for number, token in enumerate(tokens) if token} | seeds
        if not seeds:
            return self
        if pinned is not None:
            seeds.update(zip([token for token in unseeded_tokens(plan) if token.pinned], pinned, strict=True))
        return self._replace(seeds=seeds | self.seeds)

    def below(self, *step: object) -> Context:
        return self._replace(path=(*self.path, step))

    def key(self, stage: Node, purpose: str, *more: object) -> int:
        """A random stage's key. If its randomness varies, each epoch, pass and child gets another, as any lane does."""
        drawn = stage.randomness()
        assert drawn is not None
        parts = (purpose, count_upstream(stage, lambda other: other.randomness().seed == drawn.seed), *more)
        seed = self.seeds[drawn.unseeded] if drawn.unseeded else drawn.seed
        path = drawing_path(self.path)
        return derive_key(seed, parts, self.epoch, path) if drawn.varies else derive_key(seed, parts, *lane_steps(path))

    def timeline(self, stage: Adjustable, first: int, *more: object) -> Timeline:
        """The values of the stage's adjustable setting, for a stream that begins at position `first`."""
        return self.revising.revisions.timeline(self.revising, stage, derive_key(self.path, *more) >> 16, first)

    def revised(self, **changes: Any) -> Context:
        return self._replace(revising=self.revising._replace(**changes))

    def watched_by(self, watcher: Callable[[str, FileVersion], object]) -> Context:
        return self._replace(file_watchers=(*self.file_watchers, watcher))

    def measured_by(self, sizes: FileSizes) -> Context:
        """For a stage whose checkpoints hold `sizes`. Every share of files upstream is then cut by them."""
        return self.watched_by(sizes.note)._replace(file_sizes=sizes)

    def note_file(self, path: str, version: FileVersion) -> None:
        for watcher in self.file_watchers:
            watcher(path, version)

    @property
    def keeps_failures(self) -> bool:
        return bool(self.tolerances) and self.tolerances[-1].action == "keep"

    def acting(self, action: Literal["keep", "raise"]) -> Context:
        changed = [old if old.action == "raise" else old._replace(action=action) for old in self.tolerances]
        return self._replace(tolerances=tuple(changed))

    def drops(self, failure: Failure, dropped: int) -> bool:
        """Logs and counts `failure` if a stage that has dropped `dropped` elements may drop this one too."""
        error = failure.error
        covering = [tolerance for tolerance in self.tolerances if failure.place and tolerance.covers(error)]
        limits = [tolerance.max_errors for tolerance in covering if tolerance.action != "raise"]
        if any(limit is None or dropped < limit for limit in limits):
            self.count_drop(str(failure.place), error, loud=any(tolerance.warns for tolerance in self.tolerances))
            return True
        if limits:
            error.add_note(f"ignore_errors has reached max_errors: this stage has dropped {dropped} elements already")
        elif covering:
            error.add_note(
                "ignore_errors cannot drop this, since the datasets of a zip would go out of step. Zip first and then "
                "map, or put ignore_errors on the one dataset if they need not stay aligned."
            )
        return False

    def count_drop(self, what: str, error: BaseException, *, loud: bool = True) -> None:
        self.meter.counts["dropped"] += 1
        what += "".join(f" in lane {step[1]}" for step in self.path if step[0] == LANE)
        logger.log(logging.WARNING if loud else logging.DEBUG, "Dropped %s: %s: %s", what, type(error).__name__, error)


def drawing_path(path: Path) -> Path:
    """The steps that draws depend on. Inside `lane.share`, they are the same in every lane."""
    if (SHARE,) not in path:
        return path
    last = len(path) - path[::-1].index((SHARE,))
    return tuple(step for step in path[:last] if step[0] not in (LANE, SHARE)) + path[last:]


def lane_steps(path: Path) -> Path:
    return tuple(step for step in path if step[0] in (LANE, SHARE))
