"""Folders of Delta, Iceberg and Hudi tables, where only the table's log says which files and rows still count."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable

from feedline.formats.errors import InvalidArgumentError

HIDDEN_LOG_FOLDER = ".hoodie"

_LOG_FOLDERS = ("_delta_log", "metadata", HIDDEN_LOG_FOLDER)
_LOG_FILE = re.compile(
    r"(?:^|/)(?:(?P<Delta>_delta_log/)|(?P<Hudi>\.hoodie/)"
    r"|(?P<Iceberg>metadata/(?:v\d+|\d+-[^/]*)(?:\.gz)?\.metadata\.json(?:\.gz)?$))"
)
# The folders in which a table keeps its rows: Iceberg's `data`, and partitions.
_INNER_FOLDERS = re.compile(r"(?:/data)?(?:/[^/=]+=[^/]*)*/*$")


def refuse_tables(folder: object, path: str, files: Iterable[str], names_in: Callable[[str], list[str]]) -> None:
    """Raises if `folder` holds a table or lies in one. `path` leads to it from the root, and `files` lie under it."""
    path = "/" + path.strip("/")
    around = []
    if (root := _INNER_FOLDERS.sub("", path, count=1)) != path.rstrip("/"):
        around = [f"{root}/{log}/{name}" for log in _LOG_FOLDERS for name in names_in(f"{root}/{log}")]
    for found in filter(None, map(_LOG_FILE.search, [*files, *around])):
        kind = found.lastgroup
        raise InvalidArgumentError(
            f"the folder {folder!r} holds files of a table in the {kind} format, and those may hold rows that were "
            f"deleted or replaced. Export the table to plain Parquet with a library for {kind}. If it was only ever "
            "appended to, name its data files by a glob or a list"
        )
