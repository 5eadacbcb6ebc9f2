"""What a format provides for random access: finding the records of a file, and reading those that were cut out."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from feedline.formats.columns.blocks import Array, Block, Rows
from feedline.formats.records.format import RecordFormat
from feedline.formats.storage.files import FileVersion


class Table(Protocol):
    """Where the records of one file lie. `version` is the `file_version` that it describes."""

    version: FileVersion
    count: int

    def spans(self, rows: Rows, hold: bool) -> tuple[Rows, Rows]:
        """The offset and size of each of `rows`. With `hold`, it may keep all the offsets in memory."""


class Framing(Protocol):
    @property
    def format(self) -> RecordFormat: ...

    @property
    def records_before(self) -> int:
        """How many records at the start of each file are numbered and not delivered."""

    def table(self, path: str, folder: str | None) -> Table: ...

    def cut(self, data: Array, ends: Rows, paths: Sequence[str], origins: Rows, offsets: Rows) -> Block | None:
        """The records in `data`, which end at `ends` and lay at `offsets` in `paths`. None if it holds others."""
