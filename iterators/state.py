"""The saved form of an iterator: a flat, versioned dict of plain JSON with a checksum."""

from __future__ import annotations

import json
import os
import zlib
from collections.abc import Mapping
from typing import Any

from feedline.formats.errors import CheckpointError
from feedline.formats.files import atomic_write, path_text, read_bytes

VERSION = 1
State = dict[str, Any]
PathArgument = str | os.PathLike[str]

canonical_json = json.JSONEncoder(separators=(",", ":"), sort_keys=True, check_circular=False).encode


def seal(kind: str, fields: State) -> State:
    """A state that shares nothing with `fields`."""
    return unpack(sealed_text(kind, fields))


def sealed_text(kind: str, fields: State) -> str:
    return canonical_json({"feedline": kind, "version": VERSION, **fields})


def unpack(text: str) -> State:
    state: State = json.loads(text)
    state["checksum"] = zlib.crc32(text.encode())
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
        copy = unpack(canonical_json({key: value for key, value in state.items() if key != "checksum"}))
    except (TypeError, ValueError, RecursionError) as error:
        raise CheckpointError(f"The checkpoint is damaged: it is not plain JSON ({error})") from None
    if copy["checksum"] != state["checksum"]:
        raise CheckpointError("The checkpoint is damaged: its checksum does not match. Restore an earlier one.")
    if copy["feedline"] != kind:
        raise CheckpointError(f"The checkpoint was saved by the kind '{copy['feedline']}', and this is '{kind}'.")
    return copy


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
