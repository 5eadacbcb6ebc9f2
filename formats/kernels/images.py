"""The Python version of `render_image`, and its contract."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.formats.kernels.codes import Adjustment

Pixels = NDArray[np.uint8]
AxisNumbers = tuple[int, int, int, int, int, bool]

MAX_SIDE, _MAX_AMOUNT = 1 << 27, 1 << 20


def render_image(
    image: Pixels,
    unit: int,
    down: AxisNumbers,
    across: AxisNumbers,
    adjustments: tuple[tuple[int, float], ...],
    affine: tuple[tuple[float, float], ...],
    channels_first: bool,
    out: NDArray[Any],
    /,
) -> None:
    """Fills `out` with part of `image`, which is height x width x channels, with 1 to 4 channels.

    Each axis is `(start, length, scaled, first, count, flip)`. `length` pixels from `start` on, counted in 1/`unit` of
    a pixel, are resized to `scaled` by antialiased bilinear interpolation. Of those, `count` from `first` on are kept,
    backwards if `flip`. Then come up to four `adjustments`, each an `Adjustment` and its amount.

    `out` is uint8, or float16 or float32 with a scale and a shift for each channel in `affine`.
    """
    if image.ndim != 3 or out.ndim != 3 or not image.size or image.shape[2] > 4 or not 1 <= unit <= 8:
        raise ValueError("cannot render this image")
    target = out.transpose(1, 2, 0) if channels_first else out
    if target.shape != (down[4], across[4], image.shape[2]) or out.itemsize > 4:
        raise ValueError("cannot render an image with this output")
    if len(affine) != (out.itemsize > 1) * image.shape[2] or not np.isfinite(affine).all():
        raise ValueError("cannot render an image with these scales")
    if len(adjustments) > 4 or not all(abs(amount) <= _MAX_AMOUNT for _, amount in adjustments):
        raise ValueError("cannot render an image with these adjustments")
    for axis in down, across:
        image = _blend_rows(image, unit, *axis).swapaxes(0, 1)
    colours = image[..., : 1 if image.shape[2] < 3 else 3]
    for kind, amount in adjustments:
        colours[...] = _adjusted(colours.astype(np.int32), Adjustment(kind), np.float32(amount))
    scales, shifts = np.array(affine, np.float32).reshape(-1, 2).T
    with np.errstate(over="ignore"):
        target[...] = image * scales + shifts if affine else image


render_image_portable = render_image


def grey_of(colours: NDArray[Any]) -> NDArray[Any]:
    """One channel for red, green and blue, weighted as in Pillow."""
    grey: NDArray[Any] = colours @ np.array([[19595], [38470], [7471]], np.uint32) + 0x8000 >> 16
    return grey


def _blend_rows(
    image: Pixels, unit: int, start: int, length: int, scaled: int, first: int, count: int, flip: bool
) -> Pixels:
    if not (0 <= start < start + length <= len(image) * unit and 0 <= first < first + count <= scaled <= MAX_SIDE):
        raise ValueError("cannot render an image with this axis")
    pixel = 2 * scaled * unit
    reach, low, end = max(2 * length, pixel), start // unit, -(-(start + length) // unit)
    blended = np.empty((count, *image.shape[1:]), np.uint8)
    for row in range(count):
        centre = 2 * scaled * start + (2 * (first + row) + 1) * length - pixel // 2
        near = np.arange(max(low, (centre - reach) // pixel), min(end, (centre + reach) // pixel + 1))
        sums = np.maximum(reach - abs(near * pixel - centre), 0).cumsum()
        weights = np.diff((sums / sums[-1] * 16384 + 0.5).astype(np.int64), prepend=0)
        blended[row] = np.tensordot(weights, image[near], 1) + 8192 >> 14
    return blended[::-1] if flip else blended


def _adjusted(colours: NDArray[np.int32], kind: Adjustment, amount: np.float32) -> Any:
    if kind == Adjustment.HUE:
        return _with_hue_turned(colours, int(amount)) if colours.shape[2] == 3 else colours
    grey = grey_of(colours) if colours.shape[2] == 3 else colours
    mean = (2 * grey.sum() + grey.size) // (2 * grey.size)
    anchors = {Adjustment.BRIGHTNESS: 0, Adjustment.CONTRAST: mean, Adjustment.SATURATION: grey}
    anchor = np.asarray(anchors[kind], np.float32)
    return np.clip(anchor + amount * (colours.astype(np.float32) - anchor), 0, 255)


def _with_hue_turned(colours: NDArray[np.int32], steps: int) -> Any:
    """`steps` are 255ths of a turn. colour.c has the reasons for each type."""
    strongest = colours.argmax(axis=2, keepdims=True)
    top, ahead, behind = (np.take_along_axis(colours, (strongest + n) % 3, 2).astype(np.float32) for n in range(3))
    spread, sixth = top - np.minimum(ahead, behind), 2 * strongest.astype(np.float32)
    lag = (top - np.maximum(ahead, behind)) / np.maximum(spread, 1)
    sixths = np.where(ahead >= behind, sixth + 1 - lag, sixth - 1 + lag)
    turns = (sixths.astype(np.float64) * (1 / 6) + (sixths < 0)).astype(np.float32)
    hue = (turns.astype(np.float64) * 255).astype(np.int32) + steps & 255
    angles = ((6 * hue + np.array([5, 3, 1]) * 255) % (6 * 255)).astype(np.float32)
    faded = np.clip(np.minimum(angles, 4 * 255 - angles), 0, 255)
    saturation = np.floor(255 * spread / np.maximum(top, 1))
    return top * (255 * 255 - saturation * faded) * (np.float32(1) / np.float32(255 * 255)) + np.float32(0.5)
