"""What a saved cursor tells beyond the position: batches, passes and open files. No pipeline is at hand.

A stage that is not known here ends the search, so a new operator needs no entry. Version 1 states hold no position,
so it is worked out too.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from feedline._operators.mix import MemberCursor, MixCursor
from feedline._operators.scan import ScanCursor
from feedline._operators.shard import ShardingCursor
from feedline._operators.window import WindowCursor
from feedline._sources.files import FileCursor
from feedline._wording import counted
from feedline.iterators.checkpoints.lane_cursors import TurnsCursor
from feedline.iterators.plans.fingerprint import SavedStage
from feedline.iterators.runtime.stream import Cursor
from feedline.iterators.stages.chaining import ChainingCursor
from feedline.iterators.stages.expanding import ExpandingCursor
from feedline.iterators.stages.indexed import GatheredCursor
from feedline.iterators.stages.interleave_children import ChildrenCursor, OpenChild
from feedline.iterators.stages.interleaving import InterleavingCursor
from feedline.iterators.stages.selecting import SelectingCursor

_MAPS = {"map", "random_map", "from_sequence", "parse_example", "decode_raw", "decode_csv"}
_RELAYS = {"take", "enumerate", "with_epoch", "later_call", "DataLoader", "ignore_errors", "lane", "lane.share"}
_BATCHES = {"batch", "padded_batch", "ragged_batch", "reader.batch"}
_DIRECT = {"range", "counter", "from_tensors", "from_tensor_slices", "list_files", "elements"}
# Their cursors begin with their position, and then their input's cursor.
_NESTING = {"filter", "unique", "unbatch", "cache"}
# Their cursors begin with their position.
_COUNTING = _DIRECT | {"from_generator", "from_reader", "cloud_reader", "split", "share", "concatenate"}
_COUNTING |= {
    "sample_from_datasets",
    "choose_from_datasets",
    "reduce_func",
    "bucket_by_sequence_length",
    "batch_by_size",
}
_KEEPS_INDEX = _MAPS | _BATCHES | {"take", "enumerate", "with_epoch", "skip", "shard", "repeat"}
_STREAMS = _NESTING | {"interleave", "flat_map", "from_generator", "scan", "take_while", "ignore_errors", "shuffle"}


@dataclass
class Headway:
    """`position` counts the elements delivered in this epoch, and is None where the checkpoint does not tell."""

    position: int | None = None
    # What went into the last batching stage, and what all the ranks of an elastic run have taken together.
    elements_batched: int | None = None
    global_position: int | None = None
    notes: list[str] = field(default_factory=list)
    turns: TurnsCursor | None = None


def headway_of(stages: list[SavedStage], cursor: Cursor) -> Headway:
    follower = _Follower()
    try:
        follower.found.position = follower.position(_as_run(stages), cursor)
    except (LookupError, TypeError, ValueError):
        # The checksum holds, so this is a user's own stage that is named like one of ours.
        return Headway()
    return follower.found


def _as_run(stages: list[SavedStage]) -> list[SavedStage]:
    """`skip` and `shard` run before the maps that they were written after."""
    running: list[SavedStage] = []
    for stage in stages:
        at = len(running)
        while stage.name in ("skip", "shard") and at and running[at - 1].name in _MAPS:
            at -= 1
        running.insert(at, stage)
    return running


class _Follower:
    """Follows a cursor from the last stage towards the source. Stages come after their inputs."""

    def __init__(self) -> None:
        self.found, self._tolerant = Headway(), False
        # Above a buffer, a cursor is where a restore starts to read again, and no longer what was delivered.
        self._delivered = True

    def position(self, stages: list[SavedStage], cursor: Cursor) -> int | None:
        if cursor is None:
            return 0
        *before, (name, settings) = stages
        self._tolerant |= name == "ignore_errors"
        if name in _MAPS or name in ("take_while", "scan"):
            cursor = ScanCursor(*cursor).input if name == "scan" else cursor
            return self._nesting(before, *cursor) if self._tolerant else self.position(before, cursor)
        if name == "from_lanes" or (name in ("shard", "skip") and _counts_turns(before)):
            self.found.turns = turns = TurnsCursor(*cursor)
            if name == "shard" and settings.keys() == {"drop_remainder"}:
                self.found.global_position = turns.turn
            return turns.position
        if name in _RELAYS:
            return self.position(before, cursor)
        if name == "zip":
            return SelectingCursor(*cursor).position if self._tolerant else self.position(before, cursor[-1])
        if name in _BATCHES:
            delivered, elements = self._delivered, self.position(before, cursor)
            self.found.elements_batched = elements if delivered else self.found.elements_batched
            return _ceiling(elements, settings.get("batch_size"))
        if name == "shard":
            return self._shard(settings.get("num_shards"), before, cursor)
        if name == "skip":
            return self._skip(settings["count"], before, cursor)
        if name == "shuffle" and "buffer_size" not in settings:
            return (gathered := GatheredCursor(*cursor)).round - gathered.dropped
        if name == "shuffle":
            self._note("A restore refills the shuffle buffer, so it reads again from a little before the position.")
            return self._nesting(before, *cursor)
        if name == "repeat":
            self._note(f"repeat is in pass {(chained := ChainingCursor(*cursor)).part + 1}, counting from 1.")
            return self._nesting(before, chained.position, chained.input)
        if name == "mix":
            for member in [MemberCursor(*member) for member in MixCursor(*cursor).members]:
                since = f"a size of {member.given:,}" if settings["sized"] else counted(int(member.given), "element")
                self._note(
                    f"mix has had {since} from {member.name} at these weights{', and it has ended' * member.ended}."
                )
            return MixCursor(*cursor).position
        if name == "pack":
            return _ceiling(ExpandingCursor(*cursor).position, settings["length"] if settings.get("split", True) else 1)
        if name in ("window", "sliding_window"):
            start = self._anchor(before, WindowCursor(*cursor).anchor)
            return None if start is None else start // int(settings["shift"]) + 1
        if name.endswith("Dataset") or name in ("interleave", "flat_map"):
            self._note_children(name, before[-1], cursor)
        elif name not in _COUNTING | _NESTING:
            return None
        elif name == "cache" or (name in _NESTING and not self._tolerant):
            return self._nesting(before, *cursor)
        return int(cursor[0])

    def _nesting(self, before: list[SavedStage], position: int, inner: Cursor, *_: Any) -> int:
        self._anchor(before, inner)
        return position

    def _anchor(self, before: list[SavedStage], cursor: Cursor) -> int | None:
        self._delivered = False
        return self.position(before, cursor)

    def _shard(self, shards: int | None, before: list[SavedStage], cursor: Cursor) -> int | None:
        dealt: int | None
        if isinstance(cursor[0], int):
            dealt, dropped, _ = GatheredCursor(*cursor)
        else:
            start, dropped = self._anchor(before, (sharding := ShardingCursor(*cursor)).anchor), 0
            dealt = None if start is None else start + sharding.last_round
        # The count of shards is left out of an elastic checkpoint.
        if shards is None:
            self.found.global_position = dealt
        return None if shards is None or dealt is None else dealt // shards - dropped

    def _skip(self, count: int, before: list[SavedStage], cursor: Cursor) -> int | None:
        indexed = False if self._tolerant else _is_indexable(before)
        if indexed:
            return GatheredCursor(*cursor).round
        read = None if indexed is None else self.position(before, cursor)
        return None if read is None else max(0, read - count)

    def _note_children(self, name: str, source: SavedStage, cursor: Cursor) -> None:
        names, reads_files = [file for file, _ in source.settings.get("first", ())], name.endswith("Dataset")
        if len(cursor) == len(FileCursor._fields):
            self._note(f"Reading goes on in {names[0] if names else 'its file'} after {_records(cursor)}.")
            return
        made, groups = ChildrenCursor(*InterleavingCursor(*cursor).children)
        self._note(f"{name} has started on {counted(made, 'file' if reads_files else 'input')}.")
        for child in [OpenChild(*member) for _, *members in groups for member in members]:
            which = (
                names[child.number] if child.number < len(names) else f"number {child.number + 1} of this epoch's order"
            )
            # A function's dataset may be anything, and so may its cursor.
            self._note(f"Reading goes on in {which}{f' after {_records(child.cursor)}' if reads_files else ''}.")

    def _note(self, note: str) -> None:
        self.found.notes.append(note)


def _counts_turns(before: list[SavedStage]) -> bool:
    return [one.name for one in before if one.name not in _MAPS | {"take", "skip"}][-1:] == ["from_lanes"]


def _records(cursor: Cursor) -> str:
    return counted(FileCursor(*cursor or ()).position, "record")


def _ceiling(count: int | None, size: int | None) -> int | None:
    return None if count is None or size is None else -(-count // size)


def _is_indexable(stages: list[SavedStage]) -> bool | None:
    """None if the names do not tell."""
    for name, settings in reversed(stages):
        if name in _DIRECT or (name == "shuffle" and "buffer_size" not in settings):
            return True
        if name.endswith("Dataset"):
            return bool(settings.get("index")) if "num_parallel_reads" in settings else None
        if name not in _KEEPS_INDEX:
            return False if name in _STREAMS else None
    return None
