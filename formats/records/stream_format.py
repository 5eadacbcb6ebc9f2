"""The read loop of formats whose records follow one another in a stream of bytes.

A format only says where its records lie. Opening, numbering, places and reports of damage are done here. A place is
`[records before, offset in the decompressed stream]`, with a chunk's offset before the last where there are chunks.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np

from feedline.formats.columns.blocks import Array, Block, Rows, StringBlock
from feedline.formats.columns.origins import pack_offsets, pack_origins
from feedline.formats.columns.packed import PackedBlock, record_block
from feedline.formats.errors import DataLossError, InvalidArgumentError
from feedline.formats.records.format import OnDamage, Place, RecordFormat, Records, RecordsIterator
from feedline.formats.records.parts import Part
from feedline.formats.storage.byte_streams import ByteStream, ByteWindow, FileStream, StreamDamage
from feedline.formats.storage.compression import (
    Decompressed,
    check_compression_type,
    open_stream,
    suffix_compression,
    supported_compression,
)

_SNIFFED_BYTES = 4096


@dataclass
class Spans:
    """Records that lie in bytes which a window has given away."""

    data: memoryview
    starts: Rows
    sizes: Rows
    kind: type[PackedBlock] = PackedBlock

    def __len__(self) -> int:
        return len(self.starts)


class Found(NamedTuple):
    """Consecutive good records, in an object array or as spans, and the offset in the stream after each.

    Where records lie in chunks, `within` holds the chunk's offset and `ends` count from there.
    """

    records: Array | Spans
    ends: Rows
    within: tuple[int, ...] = ()
    # Where the first record starts, if the records' numbers are unknown.
    start: int | None = None


class Dropped(NamedTuple):
    """Records that are counted and not delivered. `problem` is None if they were merely unwanted."""

    problem: str | None
    records: int = 1
    # Where it starts, if its number is unknown.
    start: int | None = None
    # What ended the reading, if something did.
    damage: StreamDamage | None = None

    def error(self, place: str) -> DataLossError:
        error = (self.damage.reported_as if self.damage else DataLossError)(f"{place}: {self.problem}")
        if self.damage and self.damage.__cause__:
            error.__cause__ = self.damage.__cause__
        return error


Findings = Iterator[Found | Dropped]
_Scan = Callable[..., Generator[Found | Dropped, None, None]]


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
        return supported_compression(head)

    def read(self, path: str, place: Place | None, on_damage: OnDamage) -> RecordsIterator:
        return self._read(path, partial(self._scan_file, path), place, on_damage)

    def _read(self, path: str, scan_from: _Scan, place: Place | None, on_damage: OnDamage) -> RecordsIterator:
        passed, *start = place or (0, 0)
        with closing(scan_from(*start)) as scan:
            for found in scan:
                if isinstance(found, Dropped):
                    if found.problem:
                        where = passed + 1 if found.start is None else f"at byte {found.start}"
                        on_damage(found.error(f"{path}, {self.unit} {where}"))
                    passed += found.records
                elif count := len(found.records):
                    records = found.records
                    if found.start is None:
                        origins = pack_origins(path, self.unit, np.arange(passed + 1, passed + 1 + count))
                    else:
                        origins = pack_offsets(path, self.unit, np.append(found.start, found.ends[:-1]))
                    if isinstance(records, Spans):
                        block = record_block(records.data, records.starts, records.sizes, origins, records.kind)
                    else:
                        block = self._block(records).located(origins)
                    yield Records(block, partial(_place_after, passed, found.within, found.ends))
                    passed += count

    def record_ends(self, path: str, see: Callable[[Any], None] = lambda _: None) -> list[Rows]:
        """The offset after each record, for an index. `see` is shown the records on the way."""
        compression = self.compression_type
        # The scan reports a file that cannot be read at all.
        with closing(FileStream(path)) as stream, suppress(StreamDamage):
            compression = compression or self._detect_compression(path, stream.read(_SNIFFED_BYTES))
        if compression and self.compression_type != "":
            raise InvalidArgumentError(
                f"{path} is compressed with {compression}, so it can be read only from its start. Decompress it, or "
                "leave out index=True and shuffle with a buffer_size."
            )
        ends, passed = [], 0
        with closing(self._scan_file(path, 0)) as scan:
            for found in scan:
                if not isinstance(found, Found):
                    raise found.error(f"{path}, {self.unit} {passed + 1}")
                if len(found.records):
                    see(found.records)
                ends.append(found.ends)
                passed += len(found.ends)
        return ends

    def _block(self, records: Array) -> Block:
        return StringBlock(records)

    def _scan_file(self, path: str, *start: int) -> Generator[Found | Dropped, None, None]:
        with closing(self._open(path)) as stream:
            yield from _until_damage(self._scan, ByteWindow(stream), *start)

    def _open(self, path: str) -> ByteStream:
        try:
            detect = partial(self._detect_compression, path)
            return open_stream(path, self.compression_type, detect, self.parsers.ahead)
        except StreamDamage as damage:
            return Decompressed(_failing(damage))


class EnterableFormat(StreamFormat):
    """A format in which, unless the file is compressed, the next record can be found from any byte."""

    # Whether that tells the record's number too.
    knows_numbers: ClassVar[bool]

    @abstractmethod
    def _scan_part(self, window: ByteWindow, part: Part, offset: int) -> Findings:
        """As `_scan`, for the records that start in `part`."""

    def entry_gap(self, path: str, numbered: bool) -> int | None:
        return 1 if self.is_plain(path) and (self.knows_numbers or not numbered) else None

    def is_plain(self, path: str) -> bool:
        """Whether neither the file's name nor `compression_type` says that it is compressed."""
        return not (suffix_compression(path) if self.compression_type is None else self.compression_type)

    def read_part(self, path: str, part: Part, place: Place | None, on_damage: OnDamage) -> RecordsIterator:
        with closing(self._open(path)) as stream:
            window = ByteWindow(stream)
            if isinstance(stream, FileStream) and (self.knows_numbers or not part.numbered):
                stream.wanted_until(part.stop)
                yield from self._read(path, partial(_until_damage, self._scan_part, window, part), place, on_damage)
            else:
                whole = partial(self._read, path, partial(_until_damage, self._scan, window))
                yield from self._dealt(path, part, whole, place, on_damage)


def _until_damage(scan: Callable[..., Findings], *arguments: Any) -> Generator[Found | Dropped, None, None]:
    try:
        yield from scan(*arguments)
    except StreamDamage as damage:
        dropped = Dropped(str(damage), damage=damage)
    else:
        return
    yield dropped


def _failing(damage: StreamDamage) -> Generator[bytes, None, None]:
    yield b""
    raise damage


def resume_at(window: ByteWindow, offset: int) -> None:
    if not window.advance(offset):
        raise StreamDamage(f"the data ends before byte {offset:,}, where reading was to go on; the file has changed")


def _place_after(passed: int, within: tuple[int, ...], ends: Rows, row: int) -> Place:
    return [passed + int(row) + 1, *within, int(ends[row])]
