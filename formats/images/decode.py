"""`decode_image`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from feedline.formats import kernels
from feedline.formats.arguments import dtype_among, integer, require
from feedline.formats.errors import InvalidArgumentError
from feedline.formats.images.canvases import Axis, MaskCanvas
from feedline.formats.images.picture import DEFAULT_MAX_PIXELS, Picture, encoded_bytes

Crop = Sequence[int] | Callable[[int, int], Sequence[int]]


def decode_image(
    data: bytes,
    channels: int | None = None,
    *,
    crop: Crop | None = None,
    size: int | Sequence[int] | None = None,
    max_pixels: int = DEFAULT_MAX_PIXELS,
    dtype: Any = np.uint8,
    interpolation: Literal["bilinear", "nearest"] = "bilinear",
    palette: Literal["rgb", "index"] = "rgb",
    exif_orientation: bool = False,
) -> NDArray[Any]:
    """Decodes one JPEG, PNG, GIF, BMP or WebP image. It releases the GIL.

    To decode and augment a whole dataset, `Dataset.decode_images` is faster.

    Args:
        data: The bytes of the file.
        channels: 1 (grey), 2 (grey and alpha), 3 (RGB), 4 (RGBA), or None for the image's own.
        crop: `(top, left, height, width)`, or a function from the image's height and width to that.
        size: The `(height, width)`, or one side for both, that the crop is then resized to.
        max_pixels: A larger image is refused before it is decoded.
        dtype: `np.uint8`, which keeps the upper 8 bits of a 16-bit PNG, or `np.uint16`, which keeps every value as
            it is stored. An 8-bit image then still has values from 0 to 255.
        interpolation: `"bilinear"`, which is antialiased, or `"nearest"`, which invents no values.
        palette: `"rgb"` for a palette image's colours, or `"index"` for its numbers, in one channel.
        exif_orientation: Whether to turn the image upright as its EXIF says, before `crop`.

    Returns:
        An array of height x width x channels.

    Raises:
        DataLossError: The image is cut short or damaged.
        InvalidArgumentError: The data is in none of these formats, the image is too large, or the crop lies outside it.

    >>> import io, PIL.Image
    >>> file = io.BytesIO()
    >>> PIL.Image.new("RGB", (640, 480), "teal").save(file, "JPEG")
    >>> fl.decode_image(file.getvalue()).shape
    (480, 640, 3)
    >>> fl.decode_image(file.getvalue(), 1, crop=lambda h, w: (0, (w - h) // 2, h, h), size=224).shape
    (224, 224, 1)
    """
    channels, sides, dtype = _channels(channels), _size(size), dtype_among(dtype, np.uint8, np.uint16)
    blends = _choice("interpolation", interpolation, "bilinear", "nearest") == "bilinear"
    numbers = _choice("palette", palette, "rgb", "index") == "index"
    if numbers and blends and sides:
        raise InvalidArgumentError('blending palette indexes would invent new ones; pass interpolation="nearest"')
    picture = Picture(_as_bytes(data), integer("max_pixels", max_pixels, 1), exif_orientation)
    top, left, height, width = _box(crop, *picture.size)
    sides = sides or (height, width)
    down, across = picture.as_stored(Axis.of(top, height, sides[0]), Axis.of(left, width, sides[1]))
    factor = picture.reduction(down, across) if blends else 1
    if (pixels := picture.quickly(channels, down.start + down.length, factor)) is None:
        pixels, factor = picture.whole(channels, deep=dtype == np.uint16, numbers=numbers), 1
    resizes = sides != (height, width)
    if resizes and blends and pixels.dtype == np.uint8:
        result = np.empty((down.kept, across.kept, pixels.shape[2]), np.uint8)
        kernels.render_image(pixels, factor, down, across, (), (), False, result)
        return np.ascontiguousarray(result.swapaxes(0, 1) if picture.orientation.swaps else result, dtype)
    rows, columns = (slice(axis.start, axis.start + axis.length) for axis in (down, across))
    part = picture.orientation.upright(pixels[rows, columns])
    if resizes:
        return np.ascontiguousarray((_blended_deeply if blends else _sampled)(part, *sides), dtype)
    # A part must not keep the whole alive.
    return part.astype(dtype, "C", copy=part.size < pixels.size or not part.flags.writeable)


def _sampled(pixels: NDArray[Any], height: int, width: int) -> NDArray[Any]:
    canvas = MaskCanvas(*pixels.shape[:2])
    canvas.resize(height, width)
    return canvas.moved(pixels)


def _blended_deeply(pixels: NDArray[Any], height: int, width: int) -> NDArray[Any]:
    pillow = require("PIL.Image", "image")
    planes = map(pillow.fromarray, np.moveaxis(pixels, 2, 0).astype(np.float32))
    return np.dstack([np.asarray(plane.resize((width, height), pillow.BILINEAR)) for plane in planes]).round()


def _box(crop: Crop | None, height: int, width: int) -> tuple[int, ...]:
    if crop is None:
        return 0, 0, height, width
    given = crop(height, width) if callable(crop) else crop
    top, left, rows, columns = box = _integers("crop", given, "top, left, height, width")
    if not (0 <= top < top + rows <= height and 0 <= left < left + columns <= width):
        raise InvalidArgumentError(
            f"crop={box} (top, left, height, width) does not lie inside an image {height} high and {width} wide; "
            "pass a function of the height and width to fit each image"
        )
    return box


def _channels(channels: Any) -> int | None:
    # TensorFlow says 0 for the image's own.
    if (count := 0 if channels is None else integer("channels", channels, 0)) > 4:
        raise InvalidArgumentError(f"channels must be 1, 2, 3, 4 or None, not {count}")
    return count or None


def _size(size: Any) -> tuple[int, ...] | None:
    if size is None:
        return None
    sides = _integers("size", (size, size) if isinstance(size, (int, np.integer)) else size, "height, width")
    if min(sides) < 1:
        raise InvalidArgumentError(f"size must be at least 1 pixel each way, not {sides}")
    return sides


def _choice(name: str, value: str, *allowed: str) -> str:
    if value not in allowed:
        raise InvalidArgumentError(f"{name} must be {' or '.join(map(repr, allowed))}, not {value!r}")
    return value


def _integers(name: str, value: Any, meaning: str) -> tuple[int, ...]:
    numbers = value.tolist() if isinstance(value, np.ndarray) else value
    if not isinstance(numbers, (tuple, list)) or len(numbers) != meaning.count(",") + 1:
        raise InvalidArgumentError(f"{name} must be ({meaning}), not {value!r}")
    return tuple([number if type(number) is int else integer(f"each number in {name}", number) for number in numbers])


def _as_bytes(data: Any) -> bytes:
    if (encoded := encoded_bytes(data)) is not None:
        return encoded
    batch = isinstance(data, np.ndarray | list)
    advice = "decode each image before batching" if batch else "for a path, pass Path(path).read_bytes()"
    raise InvalidArgumentError(f"decode_image takes the bytes of one image, not {type(data).__name__}; {advice}")
