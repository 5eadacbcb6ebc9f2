"""EXIF's orientation: how a picture must be turned to stand upright."""

from __future__ import annotations

import struct
from typing import Any, NamedTuple

from numpy.typing import NDArray

_ORIENTATION_TAG = 0x0112
_NUMBER_FORMATS = {1: "B", 3: "H", 4: "I"}


class Orientation(NamedTuple):
    """The stored rows and columns are reversed first, and then swapped."""

    reverses_rows: bool = False
    reverses_columns: bool = False
    swaps: bool = False

    def upright(self, pixels: NDArray[Any]) -> NDArray[Any]:
        """A view of `pixels`."""
        pixels = pixels[:: -1 if self.reverses_rows else 1, :: -1 if self.reverses_columns else 1]
        return pixels.swapaxes(0, 1) if self.swaps else pixels


AS_STORED = Orientation()
_BY_NUMBER = {
    2: Orientation(reverses_columns=True),
    3: Orientation(reverses_rows=True, reverses_columns=True),
    4: Orientation(reverses_rows=True),
    5: Orientation(swaps=True),
    6: Orientation(reverses_rows=True, swaps=True),
    7: Orientation(reverses_rows=True, reverses_columns=True, swaps=True),
    8: Orientation(reverses_columns=True, swaps=True),
}


def orientation_in(exif: bytes) -> Orientation:
    """EXIF that is missing or damaged says nothing. Pillow's parser would warn of damage in any other tag."""
    exif = exif.removeprefix(b"Exif\0\0")
    order = "<" if exif.startswith(b"II") else ">"
    try:
        (directory,) = struct.unpack_from(f"{order}I", exif, 4)
        (count,) = struct.unpack_from(f"{order}H", exif, directory)
        for number in range(count):
            tag, kind, _, value = struct.unpack_from(f"{order}HHI4s", exif, directory + 2 + 12 * number)
            if tag == _ORIENTATION_TAG:
                return _BY_NUMBER[struct.unpack_from(order + _NUMBER_FORMATS[kind], value)[0]]
    except (struct.error, KeyError):
        pass
    return AS_STORED
