"""What every file format provides: the records of one file, in blocks, from any place in it."""

from __future__ import annotations

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np

from feedline.formats.arguments import integer
from feedline.formats.columns.blocks import Block, Rows
from feedline.formats.columns.origins import pack_origins
from feedline.formats.errors import DataLossError
from feedline.formats.records.parts import Part

T = TypeVar("T")
R = TypeVar("R")

# A few JSON values that say where in a file to go on. The first is the number of records that lie before.
Place = Sequence[Any]
OnDamage = Callable[[DataLossError], None]

DEFAULT_MAX_RECORD_BYTES = 1 << 30
# A smaller piece of a file is not worth handing to another thread.
LARGE_PIECE_BYTES = 1 << 17


class Records(NamedTuple):
    """Records in their order, at least one. They are consecutive unless the block has origins.

    `place_after(row)` is where the record after `row` starts. It is the same wherever blocks begin and end, and
    it keeps no records alive, since a shuffle holds it long after the block has gone.
    """

    block: Block
    place_after: Callable[[int], Place]

    def located(self, path: str, unit: str) -> Block:
        if self.block.origins is not None:
            return self.block
        return self.block.located(pack_origins(path, unit, self.place_after(0)[0] + np.arange(len(self.block))))


RecordsIterator = Generator[Records, None, None]
# Reads one file or some of it, from a place or from the start.
Reader = Callable[[Place | None, OnDamage], RecordsIterator]


class Parsers:
    """Where a format has its pieces parsed. These parse in the caller; a source may lend some that have threads."""

    def map(self, parse: Callable[[T], R], pieces: Iterable[T], is_large: Callable[[T], bool]) -> Iterator[R]:
        """The results in order. `pieces` may be read ahead, but never beyond one that is not large."""
        return map(parse, pieces)

    def ahead(self, pieces: Generator[T, None, None]) -> Generator[T, None, None]:
        """`pieces`, whose making needs no GIL and may go on while the caller works on earlier ones."""
        return pieces


@dataclass(frozen=True)
class RecordFormat(ABC):
    """A format and its options, as a frozen dataclass."""

    # What the first number of a place counts, in the words of an error message.
    unit: ClassVar[str] = "record"
    # How many blocks' worth of records a thread may read ahead.
    blocks_ahead: ClassVar[int] = 4

    max_record_bytes: int = field(default=DEFAULT_MAX_RECORD_BYTES, kw_only=True)
    parsers: Parsers = field(default=Parsers(), kw_only=True, compare=False, repr=False)

    def __post_init__(self) -> None:
        self._check_integer("max_record_bytes", 1)

    @property
    def record_type(self) -> type | None:
        """`bytes` or `str`, or None where only the data can tell what a record holds."""
        return None

    @abstractmethod
    def read(self, path: str, place: Place | None, on_damage: OnDamage) -> RecordsIterator:
        """Yields the records of `path` from `place`, or from the start, in blocks of about `BLOCK_BYTES`.

        Damage is passed to `on_damage` after the good records before it were yielded. If that returns, the damaged
        record is dropped, or the rest of the file where the framing is lost.
        """

    def read_part(self, path: str, part: Part, place: Place | None, on_damage: OnDamage) -> RecordsIterator:
        """As `read`, for the records of one part. Unless a format knows better, it reads them all and keeps some."""
        return self._dealt(path, part, partial(self.read, path), place, on_damage)

    def entry_gap(self, path: str, numbered: bool) -> int | None:
        """About how many bytes lie between the places where `read_part` can begin. None if it reads the whole file."""
        return None

    def reader(self, path: str, part: Part | None) -> Reader:
        return partial(self.read, path) if part is None else partial(self.read_part, path, part)

    def sections(self, path: str, part: Part | None) -> list[Reader]:
        """The file or its part, in the smallest pieces that cost no more when they are read in another order."""
        return [self.reader(path, part)]

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """The options that decide which elements come out, as JSON values, for a checkpoint's fingerprint."""

    def _dealt(self, path: str, part: Part, read: Reader, place: Place | None, on_damage: OnDamage) -> RecordsIterator:
        with closing(read(place, unreported if part.skips_damage and part.start else on_damage)) as whole:
            for records in whole:
                if len(rows := part.dealt(records.place_after(0)[0] + np.arange(len(records.block)))):
                    block = records.located(path, self.unit).take(rows)
                    yield Records(block, partial(_place_after, records.place_after, rows))

    def _check_integer(self, name: str, minimum: int) -> None:
        # The kernels count in 64 bits, and no file is as large as this.
        object.__setattr__(self, name, min(integer(name, getattr(self, name), minimum), 1 << 62))

    def _too_long(self, size: int | None = None, subject: str = "it has") -> str:
        """The problem of a record beyond `max_record_bytes`, whose `size` may be unknown."""
        length = "it is longer" if size is None else f"{subject} {size:,} bytes, more"
        return f"{length} than max_record_bytes={self.max_record_bytes}; raise that if the file is sound"


@lru_cache(maxsize=1 << 14)
def warn_once(message: str) -> None:
    """For a doubt about a file, which the message names. Every epoch meets it again."""
    logging.getLogger("feedline").warning("%s", message)


def raised(error: DataLossError) -> None:
    raise error


def unreported(error: DataLossError) -> None:
    """For damage that another reader meets too, and reports."""


def _place_after(place_after: Callable[[int], Place], rows: Rows, row: int) -> Place:
    return place_after(int(rows[row]))
