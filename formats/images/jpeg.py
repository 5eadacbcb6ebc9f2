"""JPEG through libjpeg-turbo, leaving out the rows and the resolution that will not be used."""

from __future__ import annotations

import functools
import re
import struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.formats.arguments import require
from feedline.formats.errors import DataLossError

Pixels = NDArray[np.uint8]

_COLOURSPACES = {1: "GRAY", 3: "RGB", 4: "RGBA"}
_CHANNELS = {"Gray": 1, "YCbCr": 3, "RGB": 3}
_SEGMENT = struct.Struct(">BBHB")
_SEQUENTIAL_FRAMES, _START_OF_SCAN, _RESTART_INTERVAL = (0xC0, 0xC1), 0xDA, 0xDD
# Colour is interpolated from the rows below, so a few more are decoded than are needed.
_SPARE_ROWS = 2
# The binding picks a scale from the size that is asked for, which in a smaller image may fit several.
_SMALLEST_SCALED_SIDE = 64
_LOST_PIXELS = re.compile("[Pp]remature end|bad (Huffman|arithmetic) code|instead of RST")


@functools.cache
def _binding() -> Any:
    return require("simplejpeg", "image")


def jpeg_shape(data: bytes) -> tuple[int, int, int] | None:
    """Height, width and channels. None for CMYK and for headers that libjpeg-turbo's simple interface refuses."""
    try:
        height, width, colourspace, _ = _binding().decode_jpeg_header(data)
    except (ValueError, KeyError):
        return None
    return (height, width, _CHANNELS[colourspace]) if colourspace in _CHANNELS else None


def decode_jpeg(data: bytes, shape: tuple[int, int, int], rows: int, shrink: int) -> tuple[Pixels, int] | None:
    """At least the first `rows` rows, and the factor that they were shrunk by, which is at most `shrink`.

    None if the file is irregular in some way that loses no pixels, so that a more lenient decoder should try.
    """
    height, width, channels = shape
    if channels not in _COLOURSPACES:
        return None
    factor = 1 if min(height, width) < _SMALLEST_SCALED_SIDE else min(1 << shrink.bit_length() - 1, 8)
    rows += _SPARE_ROWS * factor
    shortened = _shortened(data, rows) if rows < height else None
    if shortened:
        data, height = shortened, rows
    pixels = np.empty((-(-height // factor), -(-width // factor), channels), np.uint8)
    least = {"min_height": pixels.shape[0], "min_width": pixels.shape[1]} if factor > 1 else {}
    try:
        _binding().decode_jpeg(data, _COLOURSPACES[channels], buffer=pixels, strict=True, **least)
    except ValueError as error:
        problem = str(error)
        # This comes after the last row is out. The bytes are those of the rows that were left out.
        if shortened and problem.endswith("extraneous bytes before marker 0xd9"):
            return pixels, factor
        # libjpeg only warns of these, so another decoder would go on and fill the rest of the image with grey.
        if _LOST_PIXELS.search(problem):
            raise DataLossError(
                f"the JPEG image is cut short or damaged ({problem}); replace it, or use ignore_errors"
            ) from None
        return None
    return pixels, factor


def _shortened(data: bytes, height: int) -> bytes | None:
    """`data` with a header that claims only `height` rows. None unless it has one plain scan, from top to bottom."""
    position, frame = 2, None
    while position + 5 <= len(data):
        prefix, marker, length, components = _SEGMENT.unpack_from(data, position)
        if prefix != 0xFF or marker == _RESTART_INTERVAL:
            return None
        if marker in _SEQUENTIAL_FRAMES:
            frame = position
        elif marker == _START_OF_SCAN:
            if frame is None or components != data[frame + 9]:
                return None
            return b"".join((data[: frame + 5], height.to_bytes(2, "big"), memoryview(data)[frame + 7 :]))
        position += 2 + length
    return None
