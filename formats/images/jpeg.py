"""JPEG through libjpeg-turbo, leaving out the parts and the resolution that will not be used.

Our own extension decodes only a crop's rows and columns, but it may not be built, and it declines irregular files.
simplejpeg gives the same pixels, and can leave out only the rows below the crop.
"""

from __future__ import annotations

import functools
import importlib
import re
import struct
from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np

from feedline.formats import kernels
from feedline.formats.arguments import require
from feedline.formats.errors import DataLossError
from feedline.formats.kernels.images import Pixels

_COLOURSPACES = {1: "GRAY", 3: "RGB", 4: "RGBA"}
_CHANNELS = {"Gray": 1, "YCbCr": 3, "RGB": 3}
_SEGMENT = struct.Struct(">BBHB")
_SEQUENTIAL_FRAMES, _START_OF_SCAN, _RESTART_INTERVAL = (0xC0, 0xC1), 0xDA, 0xDD
# Colour is interpolated from the rows below, so a few more are decoded than are needed.
_SPARE_ROWS = 2
# The binding picks a scale from the size that is asked for, which in a smaller image may fit several.
_SMALLEST_SCALED_SIDE = 64
_LOST_PIXELS = re.compile("[Pp]remature end|bad (Huffman|arithmetic) code|instead of RST")
# A marker that a length follows. Stray bytes before it are passed over, as libjpeg does.
_MARKER = re.compile(rb"\xff[\xc0-\xcf\xda-\xfe]")
_FIRST_METADATA, _EXIF = 0xE0, 0xE1
# These two say which colour space the samples are in: by marker, how each starts and its least length.
_COLOUR_SEGMENTS = {0xE0: (b"JFIF\0", 14), 0xEE: (b"Adobe", 12)}


class PartialDecoder(Protocol):
    """The extension, whose source is in `native/jpeg/`. It never prints, and keeps no state."""

    def jpeg_size(self, data: bytes, /) -> tuple[int, int] | None:
        """Height and width, or None if the file is declined."""

    def render_jpegs(self, *calls: tuple[Any, ...]) -> list[bool]:
        """Each call is the arguments of `kernels.render_image`, with a JPEG to be decoded at 1/`unit` as the image.

        They run without the GIL. False stands for a file that was declined.
        """


@functools.cache
def partial_decoder() -> PartialDecoder | None:
    try:
        return importlib.import_module("feedline.formats._jpeg") if kernels.NATIVE else None
    except ImportError:
        return None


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


def jpeg_size(data: bytes) -> tuple[int, int] | None:
    """Height and width. None for a header that only Pillow may make sense of."""
    if decoder := partial_decoder():
        return decoder.jpeg_size(data)
    return (shape := jpeg_shape(data)) and shape[:2]


def reduction(height: int, width: int, shrink: int) -> int:
    """By what factor to reduce a picture while decoding it, if it will be shrunk by at least `shrink`."""
    return 1 if shrink < 2 or min(height, width) < _SMALLEST_SCALED_SIDE else min(1 << shrink.bit_length() - 1, 8)


def decode_jpeg(data: bytes, shape: tuple[int, int, int], rows: int, factor: int) -> Pixels | None:
    """At least the first `rows` rows, reduced by a `factor` that `reduction` gave.

    None if the file is irregular in some way that loses no pixels, so that a more lenient decoder should try.
    """
    height, width, channels = shape
    if channels not in _COLOURSPACES:
        return None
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
            return pixels
        # libjpeg only warns of these, so another decoder would go on and fill the rest of the image with grey.
        if _LOST_PIXELS.search(problem):
            raise DataLossError(
                f"the JPEG image is cut short or damaged ({problem}); replace it, or use ignore_errors"
            ) from None
        return None
    return pixels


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


def exif_of(data: bytes) -> bytes:
    found = (data[start + 4 : end] for marker, start, end in _segments(data) if marker == _EXIF)
    return next((content for content in found if content.startswith(b"Exif\0\0")), b"")


def without_metadata(data: bytes) -> bytes:
    """Pillow parses metadata when it opens a file, and warns or fails if that is damaged."""
    kept = [data[:2]]
    for marker, start, end in _segments(data):
        name, length = _COLOUR_SEGMENTS.get(marker, (b"", len(data)))
        if marker < _FIRST_METADATA or (data.startswith(name, start + 4) and end - start - 4 >= length):
            kept.append(data[start:end])
    return b"".join(kept)


def _segments(data: bytes) -> Iterator[tuple[int, int, int]]:
    """Each segment's marker, start and end. The first scan is the last, and takes the rest of the file."""
    end = 2
    while found := _MARKER.search(data, end):
        marker, start = found[0][1], found.start()
        length = max(int.from_bytes(data[start + 2 : start + 4]), 2)
        end = len(data) if marker == _START_OF_SCAN else start + 2 + length
        yield marker, start, end
