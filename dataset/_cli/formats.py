"""The formats that the commands read: one for each file source that Feedline exports."""

from __future__ import annotations

import inspect
from typing import Any, NamedTuple

import feedline
from feedline._files.base import FileDataset

# The name and title of a source that is not called as `RecordIODataset` is: `--format recordio`, and "RecordIO".
_OTHER_NAMES = {
    "TextLine": ("text", "text"),
    "Csv": ("csv", "CSV"),
    "JsonLines": ("jsonl", "JSON Lines"),
    "Tar": ("tar", "tar"),
    "FixedLengthRecord": ("fixed", "fixed-length"),
}


class FileFormat(NamedTuple):
    name: str
    title: str
    source: type[FileDataset[Any]]

    def takes(self, keyword: str) -> bool:
        return keyword in inspect.signature(self.source).parameters


def _format_of(source: type[FileDataset[Any]]) -> FileFormat:
    stem = source.__name__.removesuffix("Dataset")
    return FileFormat(*_OTHER_NAMES.get(stem, (stem.lower(), stem)), source)


# `RecordDataset` needs a function.
_DATASETS = [getattr(feedline, name) for name in dir(feedline) if name.endswith("Dataset") and name != "RecordDataset"]
FORMATS = {each.name: each for each in (_format_of(kind) for kind in _DATASETS if issubclass(kind, FileDataset))}
