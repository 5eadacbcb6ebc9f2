"""A dataset's own `state_dict`, and its iterator's: taken after each batch from each worker's copy, and saved."""

from __future__ import annotations

import json
import pickle
from dataclasses import dataclass
from typing import Any, NamedTuple

from feedline.formats.errors import CheckpointError
from feedline.iterators.checkpoints.json_values import decode_value, encode_value
from feedline.iterators.checkpoints.state import RunCursor, State, seal
from feedline.iterators.checkpoints.version1 import saved_run
from feedline.iterators.runtime.stream import Cursor
from feedline.iterators.workers.pickler import dumps_for_worker

# A pickle, which is quicker to make than JSON and is never stored; or why there is none; or None for no state.
Snapshot = bytes | str | None
_TAG = "copies"


def is_stateful(value: Any) -> bool:
    return callable(getattr(value, "state_dict", None)) and callable(getattr(value, "load_state_dict", None))


def snapshot(value: Any) -> Snapshot:
    """A failure waits for a checkpoint, which many programs never take."""
    if not is_stateful(value):
        return None
    try:
        return dumps_for_worker(value.state_dict(), to_parent=True)
    except Exception as error:
        return f"The state_dict of {type(value).__name__} could not be taken ({error!r}). It must give plain data."


def put_back(value: Any, saved: Snapshot) -> None:
    if not isinstance(saved, bytes):
        return
    try:
        value.load_state_dict(pickle.loads(saved))
    except Exception as error:
        raise CheckpointError(f"{type(value).__name__} could not load its own state: {error!r}") from error


def forget_loaded_place(dataset: Any) -> None:
    """A Hugging Face stream would begin every later pass at the place that it was given, until `set_epoch`."""
    if getattr(dataset, "_starting_state_dict", None) is not None:
        dataset._starting_state_dict = None


def has_state(value: Any, saved: Snapshot) -> bool:
    try:
        return bool(_encoded(snapshot(value), "") == _encoded(saved, ""))
    except CheckpointError:
        return False


class Note(NamedTuple):
    """What a restore needs to know of one copy of the dataset."""

    dataset: Snapshot = None
    iterator: Snapshot = None
    is_own_iterator: bool = False
    ended: bool = False
    # The turns at which its iterator raised, and how many samples each had taken by then.
    failures: tuple[tuple[int, int], ...] = ()
    # The worker has made no batch yet, so this is the state of the dataset that it was copied from.
    of_original: bool = False

    def between_passes(self) -> Note | None:
        return None if self.dataset is None else Note(self.dataset, of_original=self.of_original)


Notes = tuple[Note | None, ...]


@dataclass(slots=True)
class Noted:
    """A batch, and the note of the copy that has just made it."""

    batch: Any
    note: Note


def for_copies(notes: Notes, copies: int) -> Notes:
    if len(notes) in (0, copies):
        return notes
    if len(distinct := {note.dataset: note for note in notes if note}) > 1:
        raise CheckpointError(
            f"The checkpoint holds the dataset's own state_dict from each of {len(notes)} workers, and they differ. "
            f"Restore it with num_workers={len(notes)}."
        )
    return (*distinct.values(),) * copies


def noted_cursor(cursor: Cursor, notes: Notes) -> Cursor:
    return (_TAG, cursor, [note and _as_text(note) for note in notes]) if any(notes) else cursor


def split_cursor(cursor: Cursor) -> tuple[Cursor, Notes]:
    if not isinstance(cursor, list | tuple) or tuple(cursor[:1]) != (_TAG,):
        return cursor, ()
    return cursor[1], tuple(text and _from_text(text) for text in cursor[2])


def with_first_notes(place: State, notes: Notes) -> State:
    """The state of an iterator that has delivered nothing, with the notes that its copies start from."""
    return seal(place["feedline"], place | {"cursor": RunCursor(0, noted_cursor(None, notes))}) if any(notes) else place


def split_first_notes(place: State) -> tuple[State, Notes]:
    cursor, notes = split_cursor(saved_run(place)[1].stream)
    return (seal(place["feedline"], place | {"cursor": None}), notes) if notes and cursor is None else (place, ())


def _as_text(note: Note) -> str:
    """Text, because a generator's state has integers that not every JSON parser keeps."""
    dataset = _encoded(note.dataset, "The dataset's state_dict")
    return json.dumps([dataset, _encoded(note.iterator, "The state_dict of the dataset's iterator"), *note[2:]])


def _encoded(saved: Snapshot, owner: str) -> Any:
    if isinstance(saved, str):
        raise CheckpointError(saved)
    return saved and [encode_value(pickle.loads(saved), owner)]


def _from_text(text: str) -> Note:
    *states, is_own_iterator, ended, failures, of_original = json.loads(text)
    dataset, iterator = (state and dumps_for_worker(decode_value(state[0])) for state in states)
    return Note(dataset, iterator, is_own_iterator, ended, tuple(map(tuple, failures)), of_original)
