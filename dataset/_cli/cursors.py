"""What a saved cursor says, read with no pipeline at hand: only the stages that its fingerprint lists.

Each stream's docstring gives the shape of its cursor. Where a stage is not known here, nothing is claimed.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from feedline._wording import counted
from feedline.iterators.runtime.stream import Cursor

_MAPS = {"map", "random_map", "from_sequence", "parse_example", "decode_raw", "decode_csv"}
_RELAYS = {"take", "enumerate", "with_epoch", "later_call", "DataLoader", "ignore_errors"}
_BATCHES = {"batch", "padded_batch", "ragged_batch", "reader.batch"}
_AT_HAND = {"range", "counter", "from_tensors", "from_tensor_slices", "list_files", "elements"}
# Their cursors begin with their position, and then their input's cursor.
_NESTING = {"filter", "unique", "unbatch", "cache"}
# Their cursors begin with their position.
_COUNTING = _AT_HAND | {"from_generator", "from_reader", "cloud_reader", "split", "share", "concatenate"}
_COUNTING |= {"sample_from_datasets", "choose_from_datasets", "reduce_func", "bucket_by_sequence_length"}
_KEEPS_INDEX = _MAPS | _BATCHES | {"take", "enumerate", "with_epoch", "skip", "shard", "repeat"}
_STREAMS = _NESTING | {"interleave", "flat_map", "from_generator", "scan", "take_while", "ignore_errors"}


class Stage(NamedTuple):
    """One line of a fingerprint."""

    name: str
    arguments: str

    @staticmethod
    def parse(line: str) -> Stage:
        name, _, arguments = line.partition("(")
        return Stage(name, arguments.removesuffix(")"))

    def number(self, name: str) -> int | None:
        found = re.search(rf"(?:^|, ){name}=(\d+)", self.arguments)
        return None if found is None else int(found[1])

    @property
    def reads_files(self) -> bool:
        return self.name.endswith("Dataset")

    def listed_files(self) -> list[tuple[str, int | None]]:
        """The names and sizes in a `list_files`. Only the first few of a long list were saved."""
        listing = re.sub(r"^file=|^files=\d+, bytes=\d+, listing=", "", self.arguments)
        found = re.findall(r"(.+?) \((\d+|None) bytes\)(?:, |$|(?=,?\.\.\. #))", listing)
        return [(name, None if size == "None" else int(size)) for name, size in found]


@dataclass
class Place:
    """`position` counts the elements delivered in this epoch, and is None where the checkpoint does not tell."""

    position: int | None = 0
    # What went into the last batching stage, and what all the ranks of an elastic run have taken together.
    elements_batched: int | None = None
    global_position: int | None = None
    notes: list[str] = field(default_factory=list)


def place_of(pipeline: list[str], cursor: Cursor) -> Place:
    place = Place()
    place.position = _Follower(place).position(_as_run(list(map(Stage.parse, pipeline))), cursor)
    return place


def _as_run(stages: list[Stage]) -> list[Stage]:
    """`skip` and `shard` run before the maps that they were written after."""
    running: list[Stage] = []
    for stage in stages:
        at = len(running)
        while stage.name in ("skip", "shard") and at and running[at - 1].name in _MAPS:
            at -= 1
        running.insert(at, stage)
    return running


class _Follower:
    """Follows a cursor from the last stage towards the source. Stages come after their inputs."""

    def __init__(self, place: Place) -> None:
        self._place = place
        self._tolerant = False
        # Above a buffer, a cursor is where a restore starts to read again, and no longer what was delivered.
        self._delivered = True

    def position(self, stages: list[Stage], cursor: Cursor) -> int | None:
        if cursor is None:
            return 0
        *before, stage = stages
        name = stage.name
        self._tolerant |= name == "ignore_errors"
        if name in _MAPS or name in ("take_while", "scan"):
            cursor = cursor[0] if name == "scan" else cursor
            return self._own(cursor[0], before, cursor[1]) if self._tolerant else self.position(before, cursor)
        if name in _RELAYS:
            return self.position(before, cursor)
        if name == "zip":
            return int(cursor[0]) if self._tolerant else self.position(before, cursor[-1])
        if name in _BATCHES:
            return self._batches(stage, before, cursor)
        if name in ("shard", "skip"):
            return (self._shard if name == "shard" else self._skip)(stage, before, cursor)
        if name == "shuffle" and stage.number("buffer_size") is None:
            return int(cursor[0] - cursor[1])
        if name == "shuffle":
            self._note("A restore refills the shuffle buffer, so it reads again from a little before the position.")
            return self._own(cursor[0], before, cursor[1])
        if name == "repeat":
            self._note(f"repeat is in pass {cursor[1] + 1}, counting from 1.")
            return self._own(cursor[0], before, cursor[2])
        if name == "pack":
            return _ceiling(cursor[0], stage.number("length"))
        if name == "window":
            start, shift = self._anchor(before, cursor[0]), stage.number("shift")
            return None if start is None or not shift else start // shift + 1
        if stage.reads_files or name in ("interleave", "flat_map"):
            self._note_files(stage, before, cursor)
        elif name not in _COUNTING | _NESTING:
            return None
        elif name == "cache" or (name in _NESTING and not self._tolerant):
            return self._own(cursor[0], before, cursor[1])
        return int(cursor[0])

    def _own(self, position: int, before: list[Stage], cursor: Cursor) -> int:
        self._anchor(before, cursor)
        return position

    def _anchor(self, before: list[Stage], cursor: Cursor) -> int | None:
        self._delivered = False
        return self.position(before, cursor)

    def _batches(self, stage: Stage, before: list[Stage], cursor: Cursor) -> int | None:
        delivered, elements = self._delivered, self.position(before, cursor)
        if delivered:
            self._place.elements_batched = elements
        return _ceiling(elements, stage.number("batch_size"))

    def _shard(self, stage: Stage, before: list[Stage], cursor: Cursor) -> int | None:
        shards, dropped = stage.number("num_shards"), 0
        if isinstance(cursor[0], int):
            dealt, dropped = cursor[:2]
        else:
            start = self._anchor(before, cursor[0])
            dealt = None if start is None else start + cursor[1]
        # The count of shards is left out of an elastic checkpoint.
        if shards is None:
            self._place.global_position = dealt
        return None if shards is None or dealt is None else dealt // shards - dropped

    def _skip(self, stage: Stage, before: list[Stage], cursor: Cursor) -> int | None:
        indexed = False if self._tolerant else _is_indexable(before)
        if indexed is None:
            return None
        if indexed:
            return int(cursor[0])
        read = self.position(before, cursor)
        return None if read is None else max(0, read - (stage.number("count") or 0))

    def _note_files(self, stage: Stage, before: list[Stage], cursor: Cursor) -> None:
        names = [name for name, _ in before[-1].listed_files()] if before[-1].name == "list_files" else []
        if len(cursor) == 2:
            self._note(f"Reading goes on in {names[0] if names else 'its file'} after {_records(cursor)}.")
            return
        started, groups = cursor[2]
        self._note(f"{stage.name} has started on {counted(started, 'file' if stage.reads_files else 'input')}.")
        for number, _, _, child in [member for _, *members in groups for member in members]:
            name = names[number] if number < len(names) else f"number {number + 1} of this epoch's order"
            # A function's dataset may be anything, and so may its cursor.
            self._note(f"Reading goes on in {name}{f' after {_records(child)}' if stage.reads_files else ''}.")

    def _note(self, note: str) -> None:
        self._place.notes.append(note)


def _records(file_cursor: Cursor) -> str:
    return counted(0 if file_cursor is None else file_cursor[0], "record")


def _ceiling(count: int | None, size: int | None) -> int | None:
    return None if count is None or size is None else -(-count // size)


def _is_indexable(stages: list[Stage]) -> bool | None:
    """None if the names do not tell."""
    for stage in reversed(stages):
        if stage.name in _AT_HAND or (stage.name == "shuffle" and stage.number("buffer_size") is None):
            return True
        if stage.reads_files:
            return None if "... #" in stage.arguments else "index=True" in stage.arguments
        if stage.name not in _KEEPS_INDEX:
            return False if stage.name in _STREAMS | {"shuffle"} else None
    return None
