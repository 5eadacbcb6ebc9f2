"""What every file format provides: the records of one file, in blocks, from any place in it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

from feedline.formats.arguments import integer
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


@dataclass(frozen=True)
class RecordFormat(ABC):
    """A format and its options, as a frozen dataclass."""

    # What the first number of a place counts, in the words of an error message.
    unit: ClassVar[str] = "record"

    max_record_bytes: int = field(default=DEFAULT_MAX_RECORD_BYTES, kw_only=True)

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

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """The options that decide which elements come out, as JSON values, for a checkpoint's fingerprint."""

    def _check_integer(self, name: str, minimum: int) -> None:
        # The kernels count in 64 bits, and no file is as large as this.
        object.__setattr__(self, name, min(integer(name, getattr(self, name), minimum), 1 << 62))

    def _too_long(self, size: int | None = None, subject: str = "it has") -> str:
        """The problem of a record beyond `max_record_bytes`, whose `size` may be unknown."""
        length = "it is longer" if size is None else f"{subject} {size:,} bytes, more"
        return f"{length} than max_record_bytes={self.max_record_bytes}; raise that if the file is sound"
