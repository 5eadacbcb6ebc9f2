"""The numbers and shapes that the kernels and their callers agree on. The C files repeat them."""

from __future__ import annotations

from enum import IntEnum
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Buffer: TypeAlias = "bytes | bytearray | memoryview"

# A feature's values end to end (numbers as their bytes), and int64 offsets if its rows vary in length.
RawColumn: TypeAlias = "tuple[Any, bytearray | None]"
Bytes: TypeAlias = "Buffer | NDArray[np.uint8]"
Int64s: TypeAlias = NDArray[np.int64]
Matrix: TypeAlias = NDArray[Any]

ANY_COUNT = -1


class Stop(IntEnum):
    """What `split_tfrecords` found after the last good record."""

    INCOMPLETE = 0
    BAD_LENGTH = 1
    BAD_PAYLOAD = 2
    TOO_LONG = 3


class Kind(IntEnum):
    """The first three are field numbers in a Feature. TEXT is BYTES, decoded as UTF-8."""

    BYTES = 1
    FLOAT = 2
    INT64 = 3
    TEXT = 4


class Adjustment(IntEnum):
    """What `render_image` can do to colours. The amount is a factor, or for HUE 255ths of a turn."""

    BRIGHTNESS = 0
    CONTRAST = 1
    SATURATION = 2
    HUE = 3


class ColumnSpec(NamedTuple):
    """A feature for `parse_examples` to read. `default` is a serialized map entry that stands in for a missing one."""

    name: str
    kind: Kind
    size: int
    default: bytes | None


def mask_crc(crc: int) -> int:
    """A CRC32C as TFRecord and snappy store it. The checksum of data that holds plain checksums would be weak."""
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
