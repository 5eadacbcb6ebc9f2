"""The folders that `save_to_disk` of Hugging Face's `datasets` writes."""

from __future__ import annotations

import json
from collections.abc import Sequence

from feedline.formats.errors import InvalidArgumentError, MissingFileError
from feedline.formats.storage.files import base_name, read_bytes


def without_descriptions(paths: Sequence[str]) -> list[str]:
    """Of a folder that has a state.json, only the files which that names. The others describe them, or are caches."""
    names = {path: base_name(path) for path in paths}
    for path, name in names.items():
        if name == "dataset_dict.json":
            splits = json.loads(read_bytes(path))["splits"]
            raise InvalidArgumentError(f"{path} lists the splits {splits}. Name the folder of one of them.")
    listed = {_folder_of(path): _data_files(path, names) for path, name in names.items() if name == "state.json"}
    kept = []
    for path in paths:
        if _folder_of(path) not in listed:
            kept += [path] if names[path] != "dataset_info.json" else []
        elif names[path] == "state.json":
            kept += listed[_folder_of(path)]
    return kept


def _data_files(state: str, names: dict[str, str]) -> list[str]:
    try:
        wanted = [entry["filename"] for entry in json.loads(read_bytes(state))["_data_files"]]
    except (ValueError, LookupError, TypeError):
        raise InvalidArgumentError(f"{state} is not from save_to_disk. Name the Arrow files by a pattern.") from None
    beside = {name: path for path, name in names.items() if _folder_of(path) == _folder_of(state)}
    if absent := [name for name in wanted if name not in beside]:
        raise MissingFileError(f"{state} names the file {absent[0]!r}, which is not beside it")
    return [beside[name] for name in wanted]


def _folder_of(path: str) -> str:
    return path[: path.rfind(base_name(path))]
