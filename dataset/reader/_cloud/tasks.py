"""The files that trainers share: cutting them into tasks, and reading one task."""

from __future__ import annotations

import json
import logging
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from hashlib import sha256
from itertools import islice, pairwise
from typing import Any, NamedTuple

from feedline.formats.errors import DataLossError
from feedline.formats.recordio import RecordIOFormat, chunk_places
from feedline.formats.records.format import Place, RecordFormat, Records, RecordsIterator
from feedline.formats.storage.compression import detect_compression
from feedline.formats.storage.files import file_size, file_version, open_file

# etcd takes 128 operations in a transaction.
_RECORDIO_CUTS_AT_ONCE = 100
# These files are read to find their cuts, and other trainers may be waiting for the first few.
_STREAM_CUTS_AT_ONCE = 16


class CloudTask(NamedTuple):
    """The records of one file from the place `start`, until `stop` records lie before. None is either end."""

    file: int
    start: Place | None = None
    stop: int | None = None
    too_large: bool = False

    @property
    def first(self) -> int:
        return int(self.start[0]) if self.start else 0


def shared_key(value: Any) -> str:
    """A short text for a JSON value, on which all trainers agree."""
    return sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:24]


@dataclass(frozen=True)
class SharedFiles:
    paths: tuple[str, ...]
    sizes: tuple[int, ...]
    format: RecordFormat
    task_bytes: int
    skips_damage: bool

    def whole(self, file: int) -> CloudTask:
        return CloudTask(file, too_large=self.sizes[file] > self.task_bytes)

    def cutting_key(self, task: CloudTask) -> str:
        """Under this name the result of `cut` holds for later passes too."""
        return shared_key([task, self.task_bytes, file_version(self._checked_path(task))])

    def cut(self, task: CloudTask) -> list[CloudTask]:
        """Tasks of whole chunks that together are `task`. The last may still be too large."""
        path, starts = self.paths[task.file], [task.start]
        most = _RECORDIO_CUTS_AT_ONCE if isinstance(self.format, RecordIOFormat) else _STREAM_CUTS_AT_ONCE
        with open_file(path) as file:
            # Every task of a compressed file would have to decompress it from the start.
            compressed = detect_compression(file.read(4096))
        # Damage is left in the last task, whose reader meets it after the good records.
        with suppress(DataLossError):
            for place in () if compressed else islice(self._cuts(task), most):
                starts.append(place)
        tasks = [CloudTask(task.file, start) for start in starts]
        pieces = [piece._replace(stop=after.first) for piece, after in pairwise(tasks)]
        return [*pieces, tasks[-1]._replace(too_large=len(pieces) == most)]

    def _cuts(self, task: CloudTask) -> Iterator[Place]:
        path, (passed, offset, *_) = self.paths[task.file], task.start or (0, 0)
        if isinstance(self.format, RecordIOFormat):
            for place, _count in chunk_places(path):
                if place[0] > passed and place[1] >= offset + self.task_bytes:
                    yield place
                    passed, offset = place[:2]
            return
        with closing(self.format.read(path, task.start, _raise)) as runs:
            for block, place_after in runs:
                while (row := _first_row_reaching(offset + self.task_bytes, len(block), place_after)) < len(block):
                    if (offset := place_after(row)[1]) < self.sizes[task.file]:
                        yield place_after(row)

    def read(self, task: CloudTask) -> RecordsIterator:
        path, passed = self._checked_path(task), task.first
        if passed == task.stop:
            return
        with closing(self.format.read(path, task.start, _log if self.skips_damage else _raise)) as runs:
            for block, place_after in runs:
                passed = place_after(len(block) - 1)[0]
                if task.stop is not None and passed >= task.stop:
                    if (count := len(block) - (passed - task.stop)) > 0:
                        yield Records(block.slice(0, count), place_after)
                    return
                yield Records(block, place_after)
        if task.stop is not None and not self.skips_damage:
            raise DataLossError(f"{path} ends after {passed:,} records, and had more when the pass began")

    def _checked_path(self, task: CloudTask) -> str:
        path, expected = self.paths[task.file], self.sizes[task.file]
        if (size := file_size(path)) != expected:
            raise DataLossError(
                f"{path} has {size:,} bytes, and had {expected:,} when the job began. Put the file back, or start "
                "a new job= on the new data."
            )
        return path


def _first_row_reaching(offset: int, rows: int, place_after: Any) -> int:
    return bisect_left(range(rows), offset, key=lambda row: place_after(row)[1])


def _raise(error: DataLossError) -> None:
    raise error


def _log(error: DataLossError) -> None:
    logging.getLogger("feedline").warning("Dropped damaged data: %s", error)
