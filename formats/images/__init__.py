"""Decoding images: JPEG by libjpeg-turbo, and the other formats by Pillow."""

from __future__ import annotations

import io
import re
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from feedline.formats import kernels
from feedline.formats.arguments import integer, require
from feedline.formats.errors import DataLossError, Error, InvalidArgumentError
from feedline.formats.images.jpeg import Pixels, decode_jpeg, jpeg_shape

DEFAULT_MAX_PIXELS = 1 << 27

Box = tuple[int, int, int, int]
Crop = Sequence[int] | Callable[[int, int], Sequence[int]]

_SIGNATURES = re.compile(
    rb"(?P<Jpeg>\xff\xd8\xff)|(?P<Png>\x89PNG\r\n\x1a\n)|(?P<Gif>GIF8[79]a)|(?P<Bmp>BM)|(?P<WebP>RIFF....WEBP)",
    re.DOTALL,
)
_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}


class _Request(NamedTuple):
    channels: int | None
    crop: Crop | None
    size: tuple[int, ...] | None
    max_pixels: int


def decode_image(
    data: bytes,
    channels: int | None = None,
    *,
    crop: Crop | None = None,
    size: int | Sequence[int] | None = None,
    max_pixels: int = DEFAULT_MAX_PIXELS,
) -> Pixels:
    """A JPEG, PNG, GIF, BMP or WebP image as a uint8 array of height x width x channels. It releases the GIL.

    `channels` is 1 (grey), 2 (grey and alpha), 3 (RGB), 4 (RGBA) or None for the image's own. `crop` is
    `(top, left, height, width)`, or a function from the image's height and width to that. `size` is the
    `(height, width)`, or one side for both, that the crop is then resized to. An image of more than `max_pixels` is
    refused before it is decoded.

    >>> import io, PIL.Image
    >>> file = io.BytesIO()
    >>> PIL.Image.new("RGB", (640, 480), "teal").save(file, "JPEG")
    >>> fl.decode_image(file.getvalue()).shape
    (480, 640, 3)
    >>> fl.decode_image(file.getvalue(), 1, crop=lambda h, w: (0, (w - h) // 2, h, h), size=224).shape
    (224, 224, 1)
    """
    request = _check_request(channels, crop, size, max_pixels)
    data = data if type(data) is bytes else _as_bytes(data)
    signature = _SIGNATURES.match(data)
    if not signature:
        found = f"starts with {data[:12]!r}" if data else "is empty"
        raise InvalidArgumentError(f"the data is not a JPEG, PNG, GIF, BMP or WebP image: it {found}")
    kind, box = str(signature.lastgroup), None
    if kind == "Jpeg" and (shape := jpeg_shape(data)):
        top, _, height, width = box = _box(request, *shape[:2])
        shrink = max(1, min(height // request.size[0], width // request.size[1])) if request.size else 1
        if decoded := decode_jpeg(data, (*shape[:2], request.channels or shape[2]), top + height, shrink):
            return _cut(*decoded, box, request)
    return _decode_with_pillow(data, kind, request, box)


def _decode_with_pillow(data: bytes, kind: str, request: _Request, box: Box | None) -> Pixels:
    """`box` is given if it was chosen already, since a random crop must be drawn only once."""
    # The format's own class, unlike Image.open, leaves the limit on pixels to us and tries no other decoder.
    image_file = getattr(require(f"PIL.{kind}ImagePlugin", "image"), f"{kind}ImageFile")
    with _reporting_damage(kind):
        if early_size := _size_that_opening_allocates(data, kind):
            _check_pixels(*early_size, request.max_pixels)
        image = image_file(io.BytesIO(data))
    with image:
        box = box or _box(request, image.height, image.width)
        with _reporting_damage(kind):
            if kind == "Png":
                # Decoding alone checks no checksum of the pixels' chunks.
                image_file(io.BytesIO(data)).verify()
            pixels = _pixels(image, request.channels)
    return _cut(pixels, 1, box, request)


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


@contextmanager
def _reporting_damage(kind: str) -> Iterator[None]:
    try:
        yield
    except (Error, MemoryError):
        raise
    except Exception as error:
        # Pillow reports damage as SyntaxError, OSError, EOFError, IndexError and more.
        name = "WebP" if kind == "WebP" else kind.upper()
        raise DataLossError(
            f"the {name} image is cut short or damaged ({error}); replace it, or use ignore_errors"
        ) from None


def _pixels(image: Any, channels: int | None) -> Pixels:
    if image.mode.startswith("I"):
        # Pillow would clip 16-bit grey at 255.
        deep, clear = np.asarray(image), image.info.get("transparency")
        grey = deep >> 8 if clear is None else np.dstack([deep >> 8, 255 * (deep != clear)])
        image = require("PIL.Image", "image").fromarray(grey.astype(np.uint8))
    own = (1 if image.mode in ("1", "L", "LA") else 3) + image.has_transparency_data
    for mode in _MODES[own], _MODES[channels or own]:
        if image.mode != mode:
            image = image.convert(mode)
    return np.asarray(image).reshape(image.height, image.width, -1)


def _cut(pixels: Pixels, shrunk_by: int, box: Box, request: _Request) -> Pixels:
    top, left, height, width = box
    if request.size is None or request.size == (height, width):
        if pixels.shape[:2] == (height, width) and pixels.flags.writeable:
            return pixels
        return pixels[top : top + height, left : left + width].copy()
    resized = np.empty((*request.size, pixels.shape[2]), np.uint8)
    kernels.resize_image(pixels, box, shrunk_by, resized)
    return resized


def _box(request: _Request, height: int, width: int) -> Box:
    _check_pixels(height, width, request.max_pixels)
    if request.crop is None:
        return 0, 0, height, width
    crop = request.crop(height, width) if callable(request.crop) else request.crop
    top, left, rows, columns = box = _integers("crop", crop, "top, left, height, width")
    if not (0 <= top < top + rows <= height and 0 <= left < left + columns <= width):
        raise InvalidArgumentError(
            f"crop={box} (top, left, height, width) does not lie inside an image {height} high and {width} wide; "
            "pass a function of the height and width to fit each image"
        )
    return top, left, rows, columns


def _check_pixels(height: int, width: int, max_pixels: int) -> None:
    if height * width > max_pixels:
        raise InvalidArgumentError(
            f"the image is {height:,} high and {width:,} wide, more than max_pixels={max_pixels}; "
            "raise that if the image is sound"
        )


def _check_request(channels: Any, crop: Any, size: Any, max_pixels: Any) -> _Request:
    # TensorFlow says 0 for the image's own.
    if channels is not None and (channels := integer("channels", channels, 0)) > 4:
        raise InvalidArgumentError(f"channels must be 1, 2, 3, 4 or None, not {channels}")
    if size is not None:
        size = _integers("size", (size, size) if isinstance(size, (int, np.integer)) else size, "height, width")
        if min(size) < 1:
            raise InvalidArgumentError(f"size must be at least 1 pixel each way, not {size}")
    return _Request(channels or None, crop, size, integer("max_pixels", max_pixels, 1))


def _integers(name: str, value: Any, meaning: str) -> tuple[int, ...]:
    numbers = value.tolist() if isinstance(value, np.ndarray) else value
    if not isinstance(numbers, (tuple, list)) or len(numbers) != meaning.count(",") + 1:
        raise InvalidArgumentError(f"{name} must be ({meaning}), not {value!r}")
    return tuple([number if type(number) is int else integer(f"each number in {name}", number) for number in numbers])


def _as_bytes(data: Any) -> bytes:
    if isinstance(data, np.ndarray) and data.dtype == np.uint8 and data.ndim == 1:
        return data.tobytes()
    if isinstance(data, bytes | bytearray | memoryview):
        return bytes(data)
    batch = isinstance(data, np.ndarray | list)
    advice = "decode each image before batching" if batch else "for a path, pass Path(path).read_bytes()"
    raise InvalidArgumentError(f"decode_image takes the bytes of one image, not {type(data).__name__}; {advice}")
