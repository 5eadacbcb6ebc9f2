"""`merge_states`: one state from those of all ranks, and each rank's way back to its place.

Where ranks stand at one global place, the result is an ordinary state. Otherwise it holds each rank's.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from feedline.formats.errors import CheckpointError, InvalidArgumentError
from feedline.iterators.checkpoints.comparison import check_pipeline
from feedline.iterators.checkpoints.lane_cursors import TurnsCursor, joined_turns
from feedline.iterators.checkpoints.ranks import Rank, RankRun, check_one_pipeline, check_one_step, rank_order
from feedline.iterators.checkpoints.state import RunCursor, State, canonical_json, is_state, seal, unseal, unseal_any
from feedline.iterators.plans.fingerprint import RANK, SavedStage
from feedline.iterators.plans.kinds import shards_in
from feedline.iterators.plans.nodes import Node
from feedline.iterators.plans.revisions import Instance, Revisions, Segment, encoded_revisions
from feedline.iterators.runtime.stream import Cursor

BY_RANK = "merged state"


def merge_states(states: Iterable[State]) -> State:
    """Joins the states of all ranks into one that every rank can load.

    It restores any number of ranks, at any batch size, if the iterators are `elastic`, or have lanes that have not
    ended with only maps, batching and `prefetch` after `shard`. Otherwise, and for loaders, it restores the same number
    of ranks, each to its own place.

    Args:
        states: Each rank's `state_dict()` at the same step, in rank order.

    Returns:
        A dict of plain JSON, for `load_state_dict`.

    Raises:
        CheckpointError: The states are of different steps or pipelines, or a rank is missing or there twice.

    >>> rows = fl.Dataset.from_lanes(lambda lane: lane.share(fl.Dataset.range(8)), 4)
    >>> ranks = [iter(rows.shard(2, rank)) for rank in range(2)]
    >>> [int(next(it)) for it in ranks]
    [0, 1]
    >>> alone = iter(rows.shard(1, 0))
    >>> alone.load_state_dict(fl.merge_states([it.state_dict() for it in ranks]))
    >>> [int(x) for x in alone]
    [2, 3, 4, 5, 6, 7]
    """
    if isinstance(states, Mapping | str) or not isinstance(states, Iterable) or not (given := list(states)):
        raise InvalidArgumentError("merge_states takes a list with the state_dict() of each rank")
    return _merged(given, None)


def merged_parts(states: Sequence[Any], reader: Rank | None = None) -> State:
    """For what the ranks of a `Saver` wrote, in order. `reader` is the rank that will load the result."""
    distinct = _without_replicas(states)
    try:
        # With replicas, a rank is not its shard, and then the shard tells which place is the reader's.
        return _merged(distinct, reader if len(distinct) == len(states) else None)
    except CheckpointError as error:
        if reader is not None and reader.num_ranks != len(states):
            raise CheckpointError(
                f"The states of the {len(states)} ranks that saved cannot be merged. {error}"
            ) from None
        # Each rank can go back to its own place, whatever the others had done.
        return seal(BY_RANK, {"states": states, "reader": reader})


def _without_replicas(states: Sequence[Any]) -> Sequence[Any]:
    """Ranks that hold parts of one model read the same shard."""
    if not all(is_state(state) and "cursor" in state for state in states) or not RankRun.of(states[0]).shards:
        return states
    return list(
        {canonical_json([one["epoch"], one["pipeline"], one["cursor"], *_drawn(one)]): one for one in states}.values()
    )


def _drawn(state: State) -> list[int]:
    """The seeds that were drawn for stages that were given none."""
    unseeded = any(stage.settings.get("seed", 0) is None for stage in RankRun.of(state).stages)
    return list(state["seeds"]) if unseeded else []


def _merged(states: Sequence[Any], reader: Rank | None) -> State:
    checked = [_checked(rank, state) for rank, state in enumerate(states)]
    kind = checked[0]["feedline"]
    for rank, fields in enumerate(checked):
        if fields["feedline"] != kind:
            raise CheckpointError(f"State {rank} is of the kind '{fields['feedline']}', and state 0 of '{kind}'.")
    if kind == "feedable iterator":
        return _merged_members(checked, reader)
    runs = list(map(RankRun.of, checked))
    check_one_pipeline(runs)
    order = rank_order(runs)
    checked, runs = [checked[at] for at in order], [runs[at] for at in order]
    check_one_step(runs)
    joined = None if kind == "data loader" else _joined(checked, runs)
    # A Saver knows its rank, which need not be its shard.
    return joined or seal(BY_RANK, {"states": checked if reader is None else states, "reader": reader})


def _joined(states: Sequence[State], runs: Sequence[RankRun]) -> State | None:
    """The state of the one global place at which all these ranks stand, if there is one."""
    first, run = states[0], runs[0]
    shard = run.resizable_shard
    # A restore feeds the placeholders as they were, and one of them may be the rank.
    if shard is None or any(state.get("feeds") != first.get("feeds") for state in states):
        return None
    if RANK not in shard.settings:
        return _furthest(states, runs) if len({tuple(one.shards) for one in runs}) == 1 else None
    turns = joined_turns([one.cursor.stream for one in runs], [state["seeds"][0] for state in states])
    if turns is None:
        return None
    shard.settings.pop(RANK)
    cursor = _joined_cursor([one.cursor for one in runs], turns)
    return seal(first["feedline"], first | {"pipeline": list(map(SavedStage.as_lists, run.stages)), "cursor": cursor})


def _joined_cursor(cursors: Sequence[RunCursor], turns: TurnsCursor) -> RunCursor:
    """Each rank knows the adjustable settings of its own lanes, and their history."""
    current: dict[str, str] = {}
    earlier: dict[Instance, list[Segment]] = {}
    for revisions in (Revisions(cursor.revisions) for cursor in cursors):
        current |= revisions.before
        for instance, segments in revisions.earlier.items():
            earlier[instance] = max(earlier.get(instance, segments), segments, key=lambda history: history[-1][0])
    position, ended = max(cursor.position or 0 for cursor in cursors), all(cursor.ended for cursor in cursors)
    return RunCursor(position, turns, encoded_revisions(current, earlier), ended)


def _furthest(states: Sequence[State], runs: Sequence[RankRun]) -> State:
    """Elastic states are the same, but for a last round that had no element for the higher ranks."""
    dealt = [_dealt_out(run.cursor.stream) for run in runs]
    if max(dealt) - min(dealt) > len(runs):
        raise CheckpointError(
            f"The states are of different steps: rank {dealt.index(max(dealt))} counts {max(dealt):,} elements dealt "
            f"out, and rank {dealt.index(min(dealt))} {min(dealt):,}. Give every rank the same batch size."
        )
    return states[dealt.index(max(dealt))]


def _dealt_out(cursor: Cursor) -> int:
    """Where the next round of a `shard` begins: first in a `GatheredCursor`, and third in a `ShardingCursor`."""
    return 0 if cursor is None else cursor[0] if isinstance(cursor[0], int) else int([*cursor, 0][2])


def _checked(rank: int, state: Any) -> State:
    try:
        fields = unseal_any(state)
    except CheckpointError as error:
        raise CheckpointError(f"State {rank}: {error}") from None
    if fields["feedline"] in (BY_RANK, "saver"):
        raise CheckpointError(f"State {rank} is a {fields['feedline']}'s. Merge those of iterators or loaders.")
    return fields


def _merged_members(states: Sequence[State], reader: Rank | None) -> State:
    first = states[0]
    for rank, state in enumerate(states):
        if (state["current"], state["iterators"].keys()) != (first["current"], first["iterators"].keys()):
            raise CheckpointError(
                f"State {rank} has been fed other handles than state 0. Call string_handle(name) with the same names "
                "on every rank, and save all at the same step."
            )
    members = {name: _merged([state["iterators"][name] for state in states], reader) for name in first["iterators"]}
    return seal(first["feedline"], {"current": first["current"], "iterators": members})


def rank_states(state: Any) -> list[State]:
    """Each rank's, if `state` is one that holds them."""
    return list(state["states"]) if isinstance(state, Mapping) and state.get("feedline") == BY_RANK else []


def own_state(state: Any, plan: Node | None, rank: Rank | None = None, *, whole_plan: bool = True) -> Any:
    """This rank's part of a state that holds each rank's; any other state as it is.

    `plan` and `rank` are what the caller knows of itself. Without `whole_plan`, only the plan's shards count.
    """
    if not isinstance(state, Mapping) or state.get("feedline") != BY_RANK:
        return state
    fields = unseal(BY_RANK, state)
    states = fields["states"]
    if fields["reader"] is not None:
        return _place_of(Rank(*fields["reader"]), states)
    runs, found = list(map(RankRun.of, states)), list(range(len(states)))
    shards = [Rank(*shard) for shard in (() if plan is None else shards_in(plan))]
    if shards and len({tuple(run.shards) for run in runs}) > 1:
        found = [number for number in found if set(runs[number].shards) <= set(shards)]
        if not found:
            raise _other_count(len(states), shards[0].num_ranks)
        # Two shards in a row, of the same count, give several ranks the same set.
        return states[min(found, key=lambda number: runs[number].shards != shards[::-1])]
    if rank is None and shards and runs[0].resizable_shard is not None:
        rank = shards[0]
    if rank is not None:
        return _place_of(rank, states)
    if plan is not None and whole_plan and any(run.stages != runs[0].stages for run in runs):
        found = [number for number in found if _is_of(plan, runs[number])] or [0]
    if (rank := _rank_in_torch()) is not None and rank.num_ranks == len(states) and rank.number in found:
        return states[rank.number]
    if len({canonical_json(states[number]) for number in found}) > 1:
        raise CheckpointError(
            f"The merged state has a place for each of {len(states)} ranks, and nothing here tells which rank this is. "
            "Use shard or a DistributedSampler, or save and restore with fl.Saver(..., rank=, num_ranks=)."
        )
    return states[found[0]]


def _place_of(rank: Rank, states: Sequence[State]) -> State:
    if rank.num_ranks != len(states):
        raise _other_count(len(states), rank.num_ranks)
    return states[rank.number]


def _is_of(plan: Node, run: RankRun) -> bool:
    try:
        check_pipeline(plan, run.stages)
    except CheckpointError:
        return False
    return True


def _rank_in_torch() -> Rank | None:
    group = sys.modules.get("torch.distributed")
    if group is None or not group.is_available() or not group.is_initialized():
        return None
    return Rank(group.get_world_size(), group.get_rank())


def _other_count(saved: int, now: int) -> CheckpointError:
    return CheckpointError(
        f"The merged state has a place for each of {saved} ranks, and none for this one of {now}, so it restores only "
        f"the same {saved}. Another number needs an iterator with only maps, batching and prefetch after shard, and no "
        "lane that has ended."
    )
