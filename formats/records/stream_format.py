"""The read loop of formats whose records follow one another in a stream of bytes.

A format only says where its records lie. Opening, numbering, places and reports of damage are done here. A place is
`[records before, offset in the decompressed stream]`, with a chunk's offset before the last where there are chunks.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from feedline.formats.columns.blocks import Array, Block, Rows, StringBlock
from feedline.formats.columns.origins import pack_origins
from feedline.formats.columns.packed import record_block
from feedline.formats.errors import DataLossError, InvalidArgumentError
from feedline.formats.records.format import OnDamage, Place, RecordFormat, Records, RecordsIterator
from feedline.formats.storage.byte_streams import ByteWindow, FileStream, StreamDamage
from feedline.formats.storage.compression import check_compression_type, detect_compression, open_stream

_SNIFFED_BYTES = 4096


@dataclass
class Spans:
    """Records that lie in bytes which a window has given away."""

    data: memoryview
    starts: Rows
    sizes: Rows

    def __len__(self) -> int:
        return len(self.starts)


class Found(NamedTuple):
    """Consecutive good records, in an object array or as spans, and the offset in the stream after each.

    Where records lie in chunks, `within` holds the chunk's offset and `ends` count from there.
    """

    records: Array | Spans
    ends: Rows
    within: tuple[int, ...] = ()


class Dropped(NamedTuple):
    """Records that are counted and not delivered. `problem` is None if they were merely unwanted."""

    problem: str | None
    records: int = 1


Findings = Iterator[Found | Dropped]


class StreamFormat(RecordFormat):
    compression_type: str | None

    def __post_init__(self) -> None:
        object.__setattr__(self, "compression_type", check_compression_type(self.compression_type))
        super().__post_init__()

    @property
    def record_type(self) -> type | None:
        return bytes

    @abstractmethod
    def _scan(self, window: ByteWindow, offset: int) -> Findings:
        """What lies from `offset` on; `window` is at the start. Raises `StreamDamage` where the framing is lost."""

    def _detect_compression(self, path: str, head: bytes) -> str:
        return detect_compression(head)

    def read(self, path: str, place: Place | None, on_damage: OnDamage) -> RecordsIterator:
        passed, *start = place or (0, 0)
        with closing(self._scan_file(path, *start)) as scan:
            for found in scan:
                if isinstance(found, Dropped):
                    if found.problem:
                        on_damage(DataLossError(f"{path}, {self.unit} {passed + 1}: {found.problem}"))
                    passed += found.records
                elif count := len(found.records):
                    numbers = np.arange(passed + 1, passed + 1 + count, dtype=np.int64)
                    records, origins = found.records, pack_origins(path, self.unit, numbers)
                    if isinstance(records, Spans):
                        block = record_block(records.data, records.starts, records.sizes, origins)
                    else:
                        block = self._block(records).located(origins)
                    yield Records(block, partial(_place_after, passed, found.within, found.ends))
                    passed += count

    def record_ends(self, path: str) -> list[Rows]:
        """The offset after each record, for an index."""
        with closing(FileStream(path)) as stream:
            compression = self.compression_type or self._detect_compression(path, stream.read(_SNIFFED_BYTES))
        if compression and self.compression_type != "":
            raise InvalidArgumentError(
                f"{path} is compressed with {compression}, so it can be read only from its start. Decompress it, or "
                "leave out index=True and shuffle with a buffer_size."
            )
        ends, passed = [], 0
        with closing(self._scan_file(path, 0)) as scan:
            for found in scan:
                if not isinstance(found, Found):
                    raise DataLossError(f"{path}, {self.unit} {passed + 1}: {found.problem}")
                ends.append(found.ends)
                passed += len(found.ends)
        return ends

    def _block(self, records: Array) -> Block:
        return StringBlock(records)

    def _scan_file(self, path: str, *start: int) -> Generator[Found | Dropped, None, None]:
        try:
            with closing(open_stream(path, self.compression_type, partial(self._detect_compression, path))) as stream:
                yield from self._scan(ByteWindow(stream), *start)
        except StreamDamage as damage:
            problem = str(damage)
        else:
            return
        yield Dropped(problem)


def resume_at(window: ByteWindow, offset: int) -> None:
    if not window.advance(offset):
        raise StreamDamage(f"the data ends before byte {offset:,}, where reading was to go on; the file has changed")


def _place_after(passed: int, within: tuple[int, ...], ends: Rows, row: int) -> Place:
    return [passed + int(row) + 1, *within, int(ends[row])]
