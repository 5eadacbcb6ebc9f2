"""Pipelines that run without complaint and train on the wrong data. They are caught when they are built."""

from __future__ import annotations

import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from types import FrameType
from weakref import WeakKeyDictionary

from feedline.formats.errors import InvalidArgumentError
from feedline.iterators.plans.nodes import Node, Reordering, walk


def refuse_unseeded_order(plan: Node) -> None:
    for stage, reordering in _reorderings(plan):
        if not reordering.seeded:
            raise InvalidArgumentError(
                f"shard comes after {_call(stage)} without a seed, so each rank would deal from another order, and "
                "elements would be lost and repeated. Give every rank the same seed=, or shard first."
            )


def refuse_varying_order(plan: Node) -> None:
    for stage, reordering in _reorderings(plan):
        if reordering.varies or not reordering.seeded:
            raise InvalidArgumentError(
                f"split goes by position, but the order after {_call(stage)} varies, so the parts would leak into "
                "each other. Split before shuffling (for list_files, pass shuffle=False), or pass key=."
            )


def warn_if_skip_leaks(plan: Node) -> None:
    if any(reordering.varies and stage.name == "shuffle" for stage, reordering in _reorderings(plan)):
        _warn(
            "skip after a shuffle that reshuffles passes over other elements in each epoch, so a take/skip pair leaks "
            "validation data into training. Use split, or a seed with reshuffle_each_iteration=False."
        )


def warn_if_cache_freezes(plan: Node) -> None:
    if random := [stage for stage in _unfrozen(plan) if stage.random]:
        _warn(f"cache after {_call(random[0])} repeats one random outcome in every epoch. Cache first, then randomize.")


def warn_if_shards_go_uneven(plan: Node) -> None:
    if any(stage.deals_out() and stage.settings()["drop_remainder"] for stage in walk(plan)):
        _warn(
            "ignore_errors after shard(drop_remainder=True) lets ranks drop different numbers of elements, and then "
            "wait for each other. Put ignore_errors before shard, or repeat and train for a fixed number of steps."
        )


# Counted on the shuffle, since loops often build the end of a pipeline anew in each epoch.
_plays: WeakKeyDictionary[Node, Counter[object]] = WeakKeyDictionary()


def warn_if_replayed(plan: Node) -> None:
    """Called when a plain iterator reads `plan` from its start, for more than a peek."""
    varying = [(stage, reordering) for stage, reordering in _reorderings(plan) if reordering.varies]
    if not varying or not all(reordering.seeded for _, reordering in varying):
        return
    plays, shape = (
        _plays.setdefault(varying[0][0], Counter()),
        tuple((stage.name, stage.deals_out()) for stage in walk(plan)),
    )
    plays[shape] += 1
    if plays[shape] == 2:
        _warn(
            "This seeded dataset is being read from its start again, and gives the same order again. For a new order "
            "in each epoch, iterate over ds.with_epoch(epoch), or keep one iterator and call its next_epoch()."
        )


def _unfrozen(plan: Node) -> Iterator[Node]:
    stack = [plan]
    while stack:
        stage = stack.pop()
        yield stage
        stack.extend(() if stage.freezes else stage.inputs)


def _reorderings(plan: Node) -> list[tuple[Node, Reordering]]:
    """A cache fixes every order but one that was drawn when the dataset was built, which differs in each process."""
    found = [(stage, reordering) for stage in walk(plan) if (reordering := stage.reorders())]
    unfrozen = set(_unfrozen(plan)) if found else set()
    return [(stage, order) for stage, order in found if stage in unfrozen or not (order.seeded or order.varies)]


def _call(stage: Node) -> str:
    return "list_files" if stage.name == "shuffle" and stage.inputs[0].name == "list_files" else stage.name


def _warn(message: str) -> None:
    """Points at the user's line, however deep in the library this is."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] == "feedline":
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
