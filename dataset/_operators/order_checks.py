"""Pipelines that run without complaint and train on the wrong data. They are caught when they are built."""

from __future__ import annotations

import math
import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from types import FrameType
from weakref import WeakKeyDictionary

from feedline.formats.errors import InvalidArgumentError
from feedline.iterators.plans.kinds import (
    Elementwise,
    FileList,
    Partition,
    Replaying,
    Rotation,
    lanes_chosen_by,
    shards_in,
)
from feedline.iterators.plans.nodes import Node, Operator, Randomness, walk


def refuse_unseeded_order(plan: Node) -> None:
    for stage, reordering in _reorderings(plan):
        if reordering.unseeded:
            raise InvalidArgumentError(
                f"shard comes after {call_name(stage)} without a seed, so each rank would deal from another order, and "
                "elements would be lost and repeated. Give every rank the same seed=, or shard first."
            )


def refuse_varying_order(plan: Node) -> None:
    for stage, reordering in _reorderings(plan):
        if reordering.varies or reordering.unseeded:
            raise InvalidArgumentError(
                f"split goes by position, but the order after {call_name(stage)} varies, so the parts would leak into "
                "each other. Split before shuffling (for list_files, pass shuffle=False), or pass key=."
            )


def warn_if_skip_leaks(plan: Node) -> None:
    if any(reordering.varies and isinstance(stage, Operator) for stage, reordering in _reorderings(plan)):
        warn(
            "skip after a shuffle that reshuffles passes over other elements in each epoch, so a take/skip pair leaks "
            "validation data into training. Use split, or a seed with reshuffle_each_iteration=False."
        )


def warn_if_cache_freezes(plan: Node) -> None:
    if random := [stage for stage in _unfrozen(plan) if (drawn := stage.randomness()) and not drawn.for_children]:
        warn(
            f"cache after {call_name(random[0])} repeats one random outcome in every epoch. Cache first, then "
            "randomize."
        )


def warn_if_lanes_are_run_twice(shard: Partition) -> None:
    ranks, lanes = shard.num_shards, lanes_chosen_by(shard)
    if lanes is not None and lanes.num_lanes % ranks:
        common = math.gcd(lanes.num_lanes, ranks)
        warn(
            f"{ranks} shards do not divide {lanes.num_lanes} lanes. The rows are right, but each rank runs "
            f"{lanes.num_lanes // common} of the lanes, and does {ranks // common} times its share of the work. Use a "
            "number of ranks that divides num_lanes."
        )
    elif lanes is None and len(shards_in(shard)) == 1 < ranks and any(isinstance(one, Rotation) for one in walk(shard)):
        warn(
            f"Each of the {ranks} ranks runs all the lanes, since more than maps, take and skip comes between "
            "from_lanes and shard. Move the other stages into the lanes, or after shard."
        )


def warn_if_shards_go_uneven(plan: Node, call: str) -> None:
    """`call` follows `plan`, and how many elements it gives depends on their values."""
    shards = [stage for stage in walk(plan) if isinstance(stage, Partition) and stage.num_shards > 1]
    if any(stage.settings().get("drop_remainder") for stage in shards) and not plan.endless():
        warn(
            f"{call} after shard(drop_remainder=True) gives ranks different numbers of steps, and then they wait for "
            f"each other for ever. Put {call} before shard, or repeat before {call} and take a fixed number of steps."
        )


# Counted on the random stage, since loops often build the end of a pipeline anew in each epoch.
_plays: WeakKeyDictionary[Node, Counter[object]] = WeakKeyDictionary()


def warn_if_replayed(plan: Node) -> None:
    """Called when a plain iterator reads `plan` from its start, for more than a peek."""
    unfrozen = [(stage, drawn) for stage in _unfrozen(plan) if (drawn := stage.randomness()) and not drawn.for_children]
    repeating = [(stage, drawn) for stage, drawn in unfrozen if drawn.varies and not _has_fresh_order(stage)]
    orders = [] if _has_fresh_order(plan) else [stage for stage, drawn in repeating if drawn.reorders]
    draws = [stage for stage, drawn in repeating if not drawn.reorders and not drawn.unseeded]
    if not orders + draws:
        return
    plays = _plays.setdefault((orders + draws)[0], Counter())
    shape = (tuple(stage.name for stage in walk(plan)), shards_in(plan))
    plays[shape] += 1
    if plays[shape] == 2:
        same = "gives the same order" if orders else f"{draws[0].name} makes the same draws for each element"
        warn(
            f"This seeded dataset is being read from its start again, and {same} again. For "
            f"{'a new order' if orders else 'new draws'} in each epoch, iterate over ds.with_epoch(epoch), or keep one "
            "iterator and call its next_epoch()."
        )


def warn_of_only_none(stage: Node) -> None:
    warn(
        f"The predicate of {stage.name}({stage.details()['function']}) has returned None for every element, so none is "
        "kept. If it lacks a return statement, add one. If None is meant, as from re.match, return bool() of it."
    )


def _has_fresh_order(plan: Node) -> bool:
    return any(order.varies and order.unseeded for _, order in _reorderings(plan))


def _unfrozen(plan: Node) -> Iterator[Node]:
    stack = [plan]
    while stack:
        stage = stack.pop()
        yield stage
        stack.extend(() if isinstance(stage, Replaying) else stage.inputs)


def _reorderings(plan: Node) -> list[tuple[Node, Randomness]]:
    """A cache fixes every order but one that was drawn when the dataset was built, which differs in each process."""
    found = [(stage, drawn) for stage in walk(plan) if (drawn := stage.randomness()) and drawn.reorders]
    unfrozen = set(_unfrozen(plan)) if found else set()
    return [(stage, order) for stage, order in found if stage in unfrozen or (order.unseeded and not order.varies)]


def call_name(stage: Node) -> str:
    """`list_files` shuffles its own list."""
    shuffles_files = (
        isinstance(stage, Operator) and isinstance(stage.input, FileList) and not isinstance(stage, Elementwise)
    )
    return stage.inputs[0].name if shuffles_files else stage.name


def warn(message: str) -> None:
    """Points at the user's line, however deep in the library this is."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] == "feedline":
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
