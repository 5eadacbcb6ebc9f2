"""The saved form of an iterator: a flat, versioned dict of plain JSON with a checksum.

torch's distributed checkpoints load a state into a fresh one key by key, and look inside lists that hold dicts. So
every version of a kind has the same keys, and what varies from state to state is made of lists.
"""

from __future__ import annotations

import json
import marshal
import os
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from feedline.formats import kernels
from feedline.formats.errors import CheckpointError
from feedline.formats.storage.files import atomic_write, path_text, read_bytes

VERSION = 2
State = dict[str, Any]
PathArgument = str | os.PathLike[str]

canonical_json = json.JSONEncoder(separators=(",", ":"), sort_keys=True, check_circular=False).encode


class RunCursor(NamedTuple):
    """A state's "cursor", once an element has been delivered. Version 1 had the stream's alone."""

    position: int | None = 0
    stream: Any = None
    revisions: Any = None
    # Whether the next element was asked for, and there was none. Other ranks may then have gone further.
    ended: bool = False


def seal(kind: str, fields: State) -> State:
    """A state that shares nothing with `fields`."""
    return _with_checksum({"feedline": kind, "version": VERSION, **fields})


class Sealer:
    """`seal` for states that differ only in their cursor, as at every step of an epoch. The rest is encoded once."""

    def __init__(self, kind: str, fields: State) -> None:
        self.fields = fields
        self._rest = marshal.dumps(seal(kind, fields))

    def __call__(self, cursor: Any) -> State:
        state: State = marshal.loads(self._rest)
        state["cursor"], state["checksum"] = kernels.copy_cursor(cursor, state["checksum"])
        return state


def _with_checksum(fields: State) -> State:
    """A copy, with the CRC-32 of its canonical JSON without the cursor, continued over the cursor."""
    text = canonical_json({key: value for key, value in fields.items() if key not in ("cursor", "checksum")})
    state: State = json.loads(text) | {"checksum": zlib.crc32(text.encode())}
    if "cursor" in fields:
        state["cursor"], state["checksum"] = kernels.copy_cursor(fields["cursor"], state["checksum"])
    return state


def unseal(kind: str, state: Any) -> State:
    """A checked copy of a state that should be of this `kind`."""
    if not isinstance(state, Mapping) or not {"feedline", "version", "checksum"} <= state.keys():
        raise CheckpointError(
            "This is not a Feedline checkpoint, or it is damaged: it should be a dict with the keys 'feedline', "
            "'version' and 'checksum', as state_dict() returns."
        )
    if type(state["version"]) is int and state["version"] > VERSION:
        raise CheckpointError(
            f"The checkpoint has format version {state['version']}, newer than the {VERSION} that this Feedline "
            "reads. Upgrade Feedline."
        )
    try:
        copy = _with_checksum(dict(state))
    except (TypeError, ValueError, RecursionError) as error:
        raise CheckpointError(f"The checkpoint is damaged: it is not plain JSON ({error})") from None
    if copy["checksum"] != state["checksum"]:
        raise CheckpointError("The checkpoint is damaged: its checksum does not match. Restore an earlier one.")
    if copy["feedline"] != kind:
        raise CheckpointError(f"The checkpoint was saved by the kind '{copy['feedline']}', and this is '{kind}'.")
    return copy


def is_state(value: Any) -> bool:
    return isinstance(value, Mapping) and "feedline" in value


def unseal_any(state: Any) -> State:
    return unseal(state.get("feedline", "") if isinstance(state, Mapping) else "", state)


def write_state(path: PathArgument, state: State) -> None:
    with atomic_write(path_text(path)) as file:
        file.write(canonical_json(state).encode())


def read_state(path: PathArgument) -> Any:
    try:
        data = read_bytes(path_text(path))
    except IsADirectoryError:
        raise CheckpointError(f"{path_text(path)} is a folder. Name one file, or use Saver.restore.") from None
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path_text(path)} is damaged or not a checkpoint ({error})") from None
