"""What every file format provides: the records of one file, in blocks, from any place in it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple

from feedline.formats.columns.blocks import Block
from feedline.formats.errors import DataLossError

# A few JSON values that say where in a file to go on. The first is the number of records that lie before.
Place = Sequence[Any]
OnDamage = Callable[[DataLossError], None]

DEFAULT_MAX_RECORD_BYTES = 1 << 30


class Records(NamedTuple):
    """Consecutive records, at least one.

    `place_after(row)` is where the record after `row` starts. It is the same wherever blocks begin and end, and
    it keeps no records alive, since a shuffle holds it long after the block has gone.
    """

    block: Block
    place_after: Callable[[int], Place]


RecordsIterator = Generator[Records, None, None]


class RecordFormat(ABC):
    """A format and its options, as a frozen dataclass."""

    @abstractmethod
    def read(self, path: str, place: Place | None, on_damage: OnDamage) -> RecordsIterator:
        """Yields the records of `path` from `place`, or from the start, in blocks of about `BLOCK_BYTES`.

        Damage is passed to `on_damage` after the good records before it were yielded. If that returns, the damaged
        record is dropped, or the rest of the file where the framing is lost.
        """

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """The options that decide which elements come out, as JSON values, for a checkpoint's fingerprint."""
