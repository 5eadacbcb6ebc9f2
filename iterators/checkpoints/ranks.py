"""Whether the states of several ranks belong together: one pipeline, one step, and each rank once."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from feedline.formats.errors import CheckpointError
from feedline.iterators.checkpoints.state import RunCursor, State
from feedline.iterators.checkpoints.version1 import saved_run
from feedline.iterators.plans.fingerprint import RANK, SavedStage


class Rank(NamedTuple):
    num_ranks: int
    number: int


class RankRun(NamedTuple):
    """What a checked state says of its run."""

    epoch: int
    stages: list[SavedStage]
    cursor: RunCursor
    # A loader has moved on to the next epoch as soon as it has ended.
    between_epochs: bool = False

    @staticmethod
    def of(fields: State) -> RankRun:
        run = fields.get("iterator", fields)
        if run["pipeline"] is None:
            return RankRun(0, [], RunCursor())
        return RankRun(run["epoch"], *saved_run(run), not fields.get("started", True))

    @property
    def shards(self) -> list[Rank]:
        """Those that it names. An elastic `shard` names none."""
        settings = [stage.settings for stage in self.stages if stage.name == "shard"]
        return [
            Rank(*reversed(one[RANK])) if RANK in one else Rank(one["num_shards"], one["index"])
            for one in settings
            if RANK in one or "index" in one
        ]

    @property
    def resizable_shard(self) -> SavedStage | None:
        """The last `shard`, if only maps, batching and `prefetch` follow it."""
        return next((stage for stage in self.stages if stage.name == "shard" and "index" not in stage.settings), None)


def check_one_pipeline(runs: Sequence[RankRun]) -> None:
    names = [stage.name for stage in runs[0].stages]
    last_shard = max((number for number, name in enumerate(names) if name == "shard"), default=-1)
    for rank, run in enumerate(runs):
        if (other := [stage.name for stage in run.stages]) != names:
            raise _other_pipeline(rank, ".".join(other) or "no stages", ".".join(names) or "no stages")
        for number, (first, stage) in enumerate(zip(runs[0].stages, run.stages, strict=True)):
            if stage == first:
                continue
            expected, found = (_common_settings(one, sharded_later=number < last_shard) for one in (first, stage))
            for key in expected | found:
                if expected.get(key) != found.get(key) and not (key == "digest" and _unsized(first, stage)):
                    raise _other_pipeline(rank, f"{stage.name} with {key}={found.get(key)}", f"{expected.get(key)}")


def _common_settings(stage: SavedStage, *, sharded_later: bool) -> dict[str, Any]:
    """Ranks must deal from the same data. From there on, they may have seeds and files of their own."""
    if stage.name == "list_files":
        return {key: stage.settings[key] for key in ("files", "digest")} if sharded_later else {}
    settings = dict(stage.settings)
    if RANK in settings:
        settings["num_shards"] = settings.pop(RANK)[1]
    own = ("index",) if stage.name == "shard" else () if sharded_later else ("seed", "args")
    return {key: value for key, value in settings.items() if key not in own}


def _unsized(*listings: SavedStage) -> bool:
    """Each rank knows the sizes of other remote files."""
    return any("unsized" in listing.settings for listing in listings)


def _other_pipeline(rank: int, found: str, expected: str) -> CheckpointError:
    return CheckpointError(
        f"State {rank} is of another pipeline: it has {found}, where state 0 has {expected}. Every rank must build "
        "the same one."
    )


def rank_order(runs: Sequence[RankRun]) -> list[int]:
    """Where each rank's state is in `runs`. Those that name no rank are taken to be in order."""
    by_shard = [column for column in zip(*(run.shards for run in runs), strict=True) if column[0].num_ranks > 1]
    naming = [column for column in by_shard if len(set(column)) > 1] or by_shard[-1:]
    if not naming:
        return list(range(len(runs)))
    # Each of several branches may have the same shard, and one shard may follow another.
    naming = list(dict.fromkeys(naming))
    sizes = [column[0].num_ranks for column in naming]
    numbers = [0] * len(runs)
    for column in naming:
        numbers = [number * rank.num_ranks + rank.number for number, rank in zip(numbers, column, strict=True)]
    expected = len(runs) if len(runs) in sizes and len(naming) > 1 else math.prod(sizes)
    counts = Counter(numbers)
    faults = [f"rank {number} is doubled" for number, count in sorted(counts.items()) if count > 1][:1]
    if len(counts) < expected:
        missing = [number for number in range(expected) if number not in counts]
        faults.append(f"rank {missing[0]} is missing" + (f", as are {len(missing) - 1} more" if missing[1:] else ""))
    if faults:
        raise CheckpointError(
            f"merge_states needs one state from each of {expected} ranks, but {' and '.join(faults)}."
        )
    return sorted(range(len(runs)), key=numbers.__getitem__)


def check_one_step(runs: Sequence[RankRun]) -> None:
    """A rank that has come to the end of its data may be behind."""
    lead, ahead = max(enumerate(runs), key=lambda pair: (not pair[1].between_epochs, *_step(pair[1])))
    for rank, run in enumerate(runs):
        finished = run.between_epochs and not ahead.between_epochs and run.epoch == ahead.epoch + 1
        if _step(run) != _step(ahead) and not finished and not (run.cursor.ended and run.epoch == ahead.epoch):
            first, second = (
                f"rank {number} is at step {_step(runs[number])[1]:,} of epoch {runs[number].epoch}"
                for number in sorted((rank, lead))
            )
            raise CheckpointError(
                f"The states are of different steps: {first}, and {second}. Save all at the same one."
            )


def _step(run: RankRun) -> tuple[int, int]:
    return run.epoch, run.cursor.position or 0
