"""One encoded picture of any format: its size from its header, and its pixels on request."""

from __future__ import annotations

import io
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.formats.arguments import require
from feedline.formats.errors import DataLossError, Error, InvalidArgumentError, UnsupportedFileError
from feedline.formats.images import jpeg
from feedline.formats.images.canvases import Axis
from feedline.formats.images.exif import AS_STORED, orientation_in
from feedline.formats.images.png import Png
from feedline.formats.kernels.images import Pixels, grey_of

DEFAULT_MAX_PIXELS = 1 << 27

_SIGNATURES = re.compile(
    rb"(?P<Jpeg>\xff\xd8\xff)|(?P<Png>\x89PNG\r\n\x1a\n)|(?P<Gif>GIF8[79]a)|(?P<Bmp>BM)|(?P<WebP>RIFF....WEBP)",
    re.DOTALL,
)
_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
# How Pillow's messages start for a 12-bit JPEG, a BMP that wraps another format, and the like.
_UNSUPPORTED = ("cannot handle", "Unsupported")
_CONVERT = "convert it to PNG, decode it in a map of your own, or use ignore_errors"


class Picture:
    """`height` and `width` are as stored, and `size` is the two once it stands upright."""

    _png: Png | None = None
    _image: Any = None

    def __init__(self, data: bytes, max_pixels: int, exif_orientation: bool) -> None:
        signature = _SIGNATURES.match(data)
        if not signature:
            found = f"starts with {data[:12]!r}" if data else "is empty"
            raise InvalidArgumentError(f"the data is not a JPEG, PNG, GIF, BMP or WebP image: it {found}; {_CONVERT}")
        self.data, self._kind = data, str(signature.lastgroup)
        self.is_jpeg = self._kind == "Jpeg"
        self.height, self.width = (self.is_jpeg and jpeg.jpeg_size(data)) or self._size_by_pillow(max_pixels)
        check_pixels(self.height, self.width, max_pixels)
        self.orientation = orientation_in(self._exif()) if exif_orientation else AS_STORED
        self.size = (self.width, self.height) if self.orientation.swaps else (self.height, self.width)

    def as_stored(self, down: Axis, across: Axis) -> tuple[Axis, Axis]:
        """The stored picture's axes for these of the upright one. What they give may still have to be transposed."""
        if self.orientation.swaps:
            down, across = across, down
        return (
            down.from_the_other_end(self.height) if self.orientation.reverses_rows else down,
            across.from_the_other_end(self.width) if self.orientation.reverses_columns else across,
        )

    def reduction(self, down: Axis, across: Axis) -> int:
        """The factor by which decoding can reduce the picture, with enough left for these axes."""
        shrink = min(down.length // down.scaled, across.length // across.scaled)
        return jpeg.reduction(self.height, self.width, shrink) if self.is_jpeg else 1

    def quickly(self, channels: int | None, rows: int, factor: int) -> Pixels | None:
        """At least the first `rows` rows of an ordinary JPEG, reduced by `factor`. None for any other picture."""
        if self.is_jpeg and (shape := jpeg.jpeg_shape(self.data)):
            return jpeg.decode_jpeg(self.data, (self.height, self.width, channels or shape[2]), rows, factor)
        return None

    def reduced(self, channels: int, rows: int, factor: int) -> Pixels:
        """As `quickly`, for every picture, and with the pixels that partial decoding gives."""
        if (pixels := self.quickly(channels, rows, factor)) is not None:
            return pixels
        if self.is_jpeg:
            with self._reporting_damage():
                self._opened().draft("L" if channels == 1 else None, (self.width // factor, self.height // factor))
        return self.whole(channels)

    def whole(self, channels: int | None, *, deep: bool = False, numbers: bool = False) -> NDArray[Any]:
        """All of it, as stored, and perhaps read-only. It can be asked for once.

        With `deep`, 16 bits are kept. With `numbers`, a palette is not looked up, nor is grey of few bits scaled.
        """
        with self._reporting_damage():
            if self._png is not None and not self._png.suits_pillow(deep):
                return _from_samples(self._png.samples(), self._png.depth, channels, deep=deep, numbers=numbers)
            with self._opened() as image:
                self._image = None
                if numbers and image.mode in ("P", "1"):
                    indexes = np.asarray(image).astype(np.uint8)[..., None]
                    return _from_samples(indexes, 8, channels, deep=False, numbers=True)
                return _converted(image, channels)

    def _size_by_pillow(self, max_pixels: int) -> tuple[int, int]:
        with self._reporting_damage():
            if early_size := _size_that_opening_allocates(self.data, self._kind):
                check_pixels(*early_size, max_pixels)
            self._png = Png(self.data) if self._kind == "Png" else None
            return self._opened().height, self._opened().width

    def _opened(self) -> Any:
        if self._image is None:
            data = jpeg.without_metadata(self.data) if self.is_jpeg else self.data
            # The format's own class, unlike Image.open, leaves the limit on pixels to us and tries no other decoder.
            image_file = getattr(require(f"PIL.{self._kind}ImagePlugin", "image"), f"{self._kind}ImageFile")
            self._image = image_file(io.BytesIO(self._png.without_metadata if self._png else data))
            if self.is_jpeg:
                # libjpeg cannot wait for more input in an arithmetic-coded file.
                self._image.decodermaxblock = len(data)
        return self._image

    def _exif(self) -> bytes:
        if self.is_jpeg:
            return jpeg.exif_of(self.data)
        return self._png.chunk(b"eXIf") if self._png else bytes(self._opened().info.get("exif", b""))

    @contextmanager
    def _reporting_damage(self) -> Iterator[None]:
        try:
            yield
        except (Error, MemoryError, ImportError):
            raise
        except Exception as error:
            # Pillow reports damage as SyntaxError, OSError, EOFError, IndexError and more.
            name = "WebP" if self._kind == "WebP" else self._kind.upper()
            if str(error).startswith(_UNSUPPORTED):
                raise UnsupportedFileError(
                    f"this kind of {name} image is not supported ({error}); {_CONVERT}"
                ) from None
            raise DataLossError(
                f"the {name} image is cut short or damaged ({error}); replace it, or use ignore_errors"
            ) from None


def encoded_bytes(value: Any) -> bytes | None:
    """None if `value` is no kind of bytes."""
    if isinstance(value, bytes | bytearray | memoryview):
        return value if type(value) is bytes else bytes(value)
    if isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.ndim == 1:
        return value.tobytes()
    return None


def check_pixels(height: int, width: int, max_pixels: int, what: str = "the image is") -> None:
    if height * width > max_pixels:
        raise InvalidArgumentError(
            f"{what} {height:,} high and {width:,} wide, more than max_pixels={max_pixels}; "
            "raise that if the image is sound"
        )


def _size_that_opening_allocates(data: bytes, kind: str) -> tuple[int, int] | None:
    if kind == "Gif":
        width, height = struct.unpack_from("<HH", data, 6)
        return height, width
    if kind != "WebP":
        return None
    if data[12:16] == b"VP8X":
        return int.from_bytes(data[27:30], "little") + 1, int.from_bytes(data[24:27], "little") + 1
    if data[12:16] == b"VP8L":
        bits = int.from_bytes(data[21:25], "little")
        return (bits >> 14 & 0x3FFF) + 1, (bits & 0x3FFF) + 1
    width, height = struct.unpack_from("<HH", data, 26)
    return height & 0x3FFF, width & 0x3FFF


def _converted(image: Any, channels: int | None) -> Pixels:
    own = (1 if image.mode in ("1", "L", "LA") else 3) + image.has_transparency_data
    for mode in _MODES[own], _MODES[channels or own]:
        if image.mode != mode:
            image = image.convert(mode)
    return np.asarray(image).reshape(image.height, image.width, -1)


def _from_samples(
    samples: NDArray[Any], depth: int, channels: int | None, *, deep: bool, numbers: bool
) -> NDArray[Any]:
    """What `_converted` does, for samples of any `depth`."""
    if depth == 16 and not deep:
        samples = (samples >> 8).astype(np.uint8)
    elif depth < 8 and not numbers:
        samples = samples * (255 // ((1 << depth) - 1))
    own = samples.shape[2]
    if channels is None or channels == own:
        return samples
    result = np.full((*samples.shape[:2], channels), np.iinfo(samples.dtype).max, samples.dtype)
    colours = samples[..., : 1 if own < 3 else 3]
    result[..., : 1 if channels < 3 else 3] = grey_of(colours) if channels < 3 <= own else colours
    if channels % 2 == own % 2 == 0:
        result[..., -1] = samples[..., -1]
    return result
