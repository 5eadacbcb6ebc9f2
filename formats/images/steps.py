"""The steps of `feedline.image`, and the recipe that a list of them makes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from feedline.formats.arguments import dtype_among, integer, real_number
from feedline.formats.errors import InvalidArgumentError
from feedline.formats.images.canvases import Canvas, Margins
from feedline.formats.kernels.codes import Adjustment

Size = int | Sequence[int]
Range = float | Sequence[float]

_CROP_ATTEMPTS = 10
# Far beyond the factor at which every value is clipped.
_LARGEST_FACTOR = 1 << 16


class Step:
    """Its attributes are its arguments."""

    # How many numbers from 0 to 1 it is given for each picture.
    _draws = 0

    def _apply(self, canvas: Canvas, draws: Sequence[float]) -> None:
        """Steps that only decide how the result is stored do nothing here."""

    def _size_after(self, size: tuple[int, int] | None) -> tuple[int, int] | None:
        """None stands for a size that differs between pictures."""
        return size

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(str, vars(self).values()))})"


class Resize(Step):
    """Resizes the picture, by antialiased bilinear interpolation.

    Args:
        size: `(height, width)`, or one number for the shorter side, in which case the picture keeps its proportions.

    >>> fl.image.Resize(256)
    Resize(256)
    """

    def __init__(self, size: Size) -> None:
        sides = _several(size, "size", 1, 2)
        self.size = integer("size", sides[0], 1) if len(sides) == 1 else _sides(size)

    def _apply(self, canvas: Canvas, draws: Sequence[float]) -> None:
        canvas.resize(*self._size_for(canvas.height, canvas.width))

    def _size_after(self, size: tuple[int, int] | None) -> tuple[int, int] | None:
        return self.size if isinstance(self.size, tuple) else size and self._size_for(*size)

    def _size_for(self, height: int, width: int) -> tuple[int, int]:
        if isinstance(self.size, tuple):
            return self.size
        return self.size * height // min(height, width), self.size * width // min(height, width)


class _Crop(Step):
    def __init__(self, size: Size) -> None:
        self.size = _sides(size)

    def _size_after(self, size: tuple[int, int] | None) -> tuple[int, int] | None:
        return self.size

    def _room(self, canvas: Canvas) -> tuple[int, int]:
        """How many rows and columns the crop leaves out."""
        rows, columns = canvas.height - self.size[0], canvas.width - self.size[1]
        if rows < 0 or columns < 0:
            raise InvalidArgumentError(
                f"{self!r} does not fit a picture that is {canvas.height} high and {canvas.width} wide at that step; "
                f"put Resize({max(self.size)}) just before it"
            )
        return rows, columns


class CenterCrop(_Crop):
    """Keeps the middle of the picture. A picture that is smaller than the crop is an error.

    Args:
        size: `(height, width)`, or one number for a square.

    >>> fl.image.CenterCrop(224)
    CenterCrop((224, 224))
    """

    def _apply(self, canvas: Canvas, draws: Sequence[float]) -> None:
        rows, columns = self._room(canvas)
        canvas.crop(round(rows / 2), round(columns / 2), *self.size)


class RandomCrop(_Crop):
    """Keeps a part of the picture, at a random place. A picture that is smaller than the crop is an error.

    Args:
        size: `(height, width)`, or one number for a square.
        padding: A border of zeros that is added first: one width for all sides, `(left and right, top and bottom)`,
            or `(left, top, right, bottom)`.

    >>> fl.image.RandomCrop(32, padding=4)
    RandomCrop((32, 32), (4, 4, 4, 4))
    """

    _draws = 2

    def __init__(self, size: Size, padding: Size = 0) -> None:
        super().__init__(size)
        widths = tuple(integer("padding", width, 0) for width in _several(padding, "padding", 1, 2, 4))
        self.padding = widths * (4 // len(widths))

    def _apply(self, canvas: Canvas, draws: Sequence[float]) -> None:
        if any(self.padding):
            canvas.pad(Margins(*self.padding))
        rows, columns = self._room(canvas)
        canvas.crop(int(draws[0] * (rows + 1)), int(draws[1] * (columns + 1)), *self.size)


class RandomResizedCrop(_Crop):
    """Keeps a part of random area, shape and place, and resizes it.

    If none of ten such parts fits the picture, it takes the largest in the middle whose shape is within `ratio`.

    Args:
        size: The result's `(height, width)`, or one number for a square.
        scale: The least and the greatest share of the picture's area.
        ratio: The least and the greatest width over height.

    >>> fl.image.RandomResizedCrop(224, scale=(0.5, 1), ratio=(1, 1))
    RandomResizedCrop((224, 224), (0.5, 1.0), (1.0, 1.0))
    """

    _draws = 2 + 2 * _CROP_ATTEMPTS

    def __init__(
        self, size: Size, scale: Sequence[float] = (0.08, 1.0), ratio: Sequence[float] = (3 / 4, 4 / 3)
    ) -> None:
        super().__init__(size)
        self.scale = _bounds("scale", scale, 0, _LARGEST_FACTOR)
        self.ratio = _bounds("ratio", ratio, 1 / _LARGEST_FACTOR, _LARGEST_FACTOR)

    def _apply(self, canvas: Canvas, draws: Sequence[float]) -> None:
        canvas.crop(*self._box(canvas.height, canvas.width, draws))
        canvas.resize(*self.size)

    def _box(self, height: int, width: int, draws: Sequence[float]) -> tuple[int, int, int, int]:
        narrowest, widest = self.ratio
        for at in range(2, self._draws, 2):
            area = height * width * _between(self.scale, draws[at])
            ratio = narrowest * (widest / narrowest) ** draws[at + 1]
            rows, columns = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
            if 0 < rows <= height and 0 < columns <= width:
                return int(draws[0] * (height - rows + 1)), int(draws[1] * (width - columns + 1)), rows, columns
        rows, columns = min(height, round(width / narrowest) or 1), min(width, round(height * widest) or 1)
        return (height - rows) // 2, (width - columns) // 2, rows, columns


class RandomFlip(Step):
    """Mirrors some of the pictures from left to right.

    Args:
        p: The probability that a picture is mirrored.

    >>> fl.image.RandomFlip()
    RandomFlip(0.5)
    """

    _draws = 1

    def __init__(self, p: float = 0.5) -> None:
        self.p = _number("p", p, 0, 1)

    def _apply(self, canvas: Canvas, draws: Sequence[float]) -> None:
        if draws[0] < self.p:
            canvas.flip()


class ColorJitter(Step):
    """Changes brightness, contrast, saturation and hue by random amounts, in a random order.

    Each argument is one number, or the least and the greatest amount.

    Args:
        brightness: A number x stands for factors from `max(0, 1 - x)` to `1 + x`.
        contrast: As `brightness`.
        saturation: As `brightness`.
        hue: A number x, at most 0.5, stands for `-x` to `x` of a turn of the colour wheel.

    >>> fl.image.ColorJitter(brightness=0.5, hue=0.1)
    ColorJitter((0.5, 1.5), (1.0, 1.0), (1.0, 1.0), (-0.1, 0.1))
    """

    _draws = 8

    def __init__(self, brightness: Range = 0, contrast: Range = 0, saturation: Range = 0, hue: Range = 0) -> None:
        self.brightness = _around("brightness", brightness, 1, 0, _LARGEST_FACTOR)
        self.contrast = _around("contrast", contrast, 1, 0, _LARGEST_FACTOR)
        self.saturation = _around("saturation", saturation, 1, 0, _LARGEST_FACTOR)
        self.hue = _around("hue", hue, 0, -0.5, 0.5)

    def _apply(self, canvas: Canvas, draws: Sequence[float]) -> None:
        factors = zip(Adjustment, (self.brightness, self.contrast, self.saturation), draws, strict=False)
        amounts = [(kind, _between(bounds, draw)) for kind, bounds, draw in factors if bounds != (1, 1)]
        if self.hue != (0, 0):
            amounts.append((Adjustment.HUE, _between(self.hue, draws[3]) * 255))
        canvas.adjust(tuple(sorted(amounts, key=lambda amount: draws[4 + amount[0]])))


class Normalize(Step):
    """Turns each value into the float `(value / 255 - mean) / std`. Only `ChannelsFirst` may follow it.

    Args:
        mean: One number, or one for each channel, on a scale of 0 to 1.
        std: The same for the standard deviation.
        dtype: `np.float32` or `np.float16`.

    >>> fl.image.Normalize([0.485, 0.456, 0.406], 0.25, np.float16)
    Normalize((0.485, 0.456, 0.406), (0.25,), float16)
    """

    def __init__(self, mean: Range, std: Range, dtype: Any = np.float32) -> None:
        means = [real_number("mean", one) for one in _several(mean, "mean", 1, 2, 3, 4)]
        if max(means) > 1:
            raise InvalidArgumentError(
                f"mean and std are on a scale of 0 to 1, and mean is {means}; divide both by 255"
            )
        self.mean = tuple(_number("mean", one, -_LARGEST_FACTOR, 1) for one in means)
        deviations = _several(std, "std", 1, 2, 3, 4)
        self.std = tuple(_number("std", one, 1 / _LARGEST_FACTOR, _LARGEST_FACTOR) for one in deviations)
        self.dtype = dtype_among(dtype, np.float32, np.float16)

    def _affine(self, channels: int) -> tuple[tuple[float, float], ...]:
        if not {len(self.mean), len(self.std)} <= {1, channels}:
            raise InvalidArgumentError(
                f"with channels={channels}, {self!r} needs one number or as many as that in each"
            )
        means, deviations = (values * (channels // len(values)) for values in (self.mean, self.std))
        return tuple((1 / (255 * std), -mean / std) for mean, std in zip(means, deviations, strict=True))


class ChannelsFirst(Step):
    """Stores the picture as channels x height x width, as PyTorch wants it. Only `Normalize` may follow it.

    >>> fl.image.ChannelsFirst()
    ChannelsFirst()
    """


class Recipe:
    """A checked list of steps, and what it says about every result."""

    def __init__(self, steps: Sequence[Step], channels: int) -> None:
        _check_steps(steps)
        self.steps, self.channels = tuple(steps), integer("channels", channels, 1)
        if self.channels > 4:
            raise InvalidArgumentError(f"channels must be 1, 2, 3 or 4, not {channels}")
        normalize = next((step for step in steps if isinstance(step, Normalize)), None)
        self.affine = normalize._affine(self.channels) if normalize else ()
        self.dtype = normalize.dtype if normalize else np.dtype(np.uint8)
        self.channels_first = any(isinstance(step, ChannelsFirst) for step in steps)
        self.draws = 0
        # The height and width of every result, or None if they differ between pictures.
        self.size: tuple[int, int] | None = None
        self._shares: list[tuple[Step, slice]] = []
        for step in steps:
            self._shares.append((step, slice(self.draws, self.draws + step._draws)))
            self.draws, self.size = self.draws + step._draws, step._size_after(self.size)

    def apply(self, canvas: Canvas, draws: Sequence[float]) -> None:
        for step, share in self._shares:
            step._apply(canvas, draws[share])

    def shape(self, height: Any, width: Any) -> tuple[Any, ...]:
        return (self.channels, height, width) if self.channels_first else (height, width, self.channels)


def _check_steps(steps: Sequence[Any]) -> None:
    for number, step in enumerate(steps):
        if isinstance(step, type) and issubclass(step, Step):
            raise InvalidArgumentError(f"{step.__name__} must be called to make a step, as {step.__name__}(...)")
        if not isinstance(step, Step):
            advice = "write *steps" if isinstance(step, list | tuple) else "put other work in a map afterwards"
            raise InvalidArgumentError(f"decode_images takes steps from feedline.image, not {step!r:.80}; {advice}")
        for last in (earlier for earlier in steps[:number] if isinstance(earlier, Normalize | ChannelsFirst)):
            if type(step) is type(last):
                raise InvalidArgumentError(f"{type(step).__name__} is given twice; leave one out")
            if not isinstance(step, Normalize | ChannelsFirst):
                raise InvalidArgumentError(f"{step!r} cannot follow {type(last).__name__}; put it before")


def _between(bounds: tuple[float, float], draw: float) -> float:
    return bounds[0] + (bounds[1] - bounds[0]) * draw


def _several(value: Any, name: str, *counts: int) -> Sequence[Any]:
    value = value.tolist() if hasattr(value, "tolist") else value
    values = value if isinstance(value, list | tuple) else [value]
    if len(values) not in counts:
        raise InvalidArgumentError(f"{name} must be {' or '.join(map(str, counts))} numbers, not {value!r}")
    return values


def _sides(size: Any) -> tuple[int, int]:
    sides = _several(size, "size", 1, 2)
    return integer("size", sides[0], 1), integer("size", sides[-1], 1)


def _number(name: str, value: Any, least: float, most: float) -> float:
    if not least <= (number := real_number(name, value)) <= most:
        raise InvalidArgumentError(f"{name} must be from {least:g} to {most:g}, not {number}")
    return float(number)


def _bounds(name: str, value: Any, least: float, most: float) -> tuple[float, float]:
    low, high = (_number(name, bound, least, most) for bound in _several(value, name, 2))
    if low > high:
        raise InvalidArgumentError(f"{name} must be the least and then the greatest, not {value!r}")
    return low, high


def _around(name: str, value: Any, centre: float, least: float, most: float) -> tuple[float, float]:
    if len(values := _several(value, name, 1, 2)) == 1:
        spread = _number(name, values[0], 0, most - centre)
        values = (max(centre - spread, least), centre + spread)
    return _bounds(name, values, least, most)
