"""Carrying out a recipe: on many pictures in one call, and on the masks and boxes that go with each."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.formats import kernels
from feedline.formats.errors import Error, InvalidArgumentError
from feedline.formats.images import jpeg
from feedline.formats.images.canvases import Adjustments, Axis, BoxCanvas, MaskCanvas, Pass, PictureCanvas
from feedline.formats.images.picture import Picture, check_pixels, encoded_bytes
from feedline.formats.images.steps import Recipe
from feedline.formats.kernels.images import MAX_SIDE

Array = NDArray[Any]


class Planned(NamedTuple):
    """A picture whose header has been read, and what the steps will do to it."""

    picture: Picture
    canvas: PictureCanvas
    draws: Sequence[float]


class _Call(NamedTuple):
    """The arguments of `render_image`."""

    source: Any
    unit: int
    down: Axis
    across: Axis
    adjustments: Adjustments
    affine: tuple[tuple[float, float], ...]
    channels_first: bool
    out: Array


@dataclass(frozen=True)
class Renderer:
    recipe: Recipe
    max_pixels: int
    exif_orientation: bool

    def plan(self, value: Any, draws: Sequence[float]) -> Planned:
        if (data := _encoded(value)) is None:
            raise _not_a_picture(value)
        picture = Picture(data, self.max_pixels, self.exif_orientation)
        canvas = PictureCanvas(*picture.size)
        self.recipe.apply(canvas, draws)
        # The kernel does not transpose, so the result cannot come straight from the decoder.
        if picture.orientation.swaps and len(canvas.passes) == 1:
            canvas.start_pass()
        for one in canvas.passes:
            check_pixels(one.down.kept, one.across.kept, self.max_pixels, "the steps make the image")
            if max(one.down.scaled, one.across.scaled) > MAX_SIDE:
                raise InvalidArgumentError(
                    f"the steps make the image {one.down.scaled:,} high and {one.across.scaled:,} wide, which is too "
                    "long to resize; give Resize a height and a width, or use ignore_errors"
                )
        return Planned(picture, canvas, draws)

    def render(self, plans: Sequence[Planned], outs: Sequence[Array]) -> tuple[int, Exception | None]:
        """Fills `outs` up to the first picture that fails. Returns how many that are, and its error."""
        calls = [self._first_call(plan, out) for plan, out in zip(plans, outs, strict=True)]
        jpegs = [call for call, plan in zip(calls, plans, strict=True) if plan.picture.is_jpeg]
        decoder = jpeg.partial_decoder()
        taken = iter(decoder.render_jpegs(*jpegs) if decoder and jpegs else ())
        for row, ((picture, canvas, _), call, out) in enumerate(zip(plans, calls, outs, strict=True)):
            if not (picture.is_jpeg and next(taken, False)):
                try:
                    pixels = picture.reduced(self.recipe.channels, call.down.start + call.down.length, call.unit)
                except Error as error:
                    return row, error
                kernels.render_image(*call._replace(source=pixels))
            if len(canvas.passes) > 1:
                self._run_later_passes(call.out.swapaxes(0, 1) if picture.orientation.swaps else call.out, canvas, out)
        return len(plans), None

    def masks(self, plan: Planned, values: Mapping[Any, Any]) -> dict[Any, Array]:
        """`values` and the results are by the name of their field, as for `boxes`."""
        if not values:
            return {}
        canvas = MaskCanvas(*plan.picture.size)
        self.recipe.apply(canvas, plan.draws)
        return {name: canvas.moved(self._mask(name, value, plan.picture.size)) for name, value in values.items()}

    def boxes(self, plan: Planned, values: Mapping[Any, Any]) -> dict[Any, Array]:
        canvases = {name: BoxCanvas(*plan.picture.size, _boxes(name, value)) for name, value in values.items()}
        for canvas in canvases.values():
            self.recipe.apply(canvas, plan.draws)
        return {name: canvas.corners.reshape(-1, 4).astype(np.float32) for name, canvas in canvases.items()}

    def _first_call(self, plan: Planned, out: Array) -> _Call:
        picture, passes = plan.picture, plan.canvas.passes
        down, across = picture.as_stored(passes[0].down, passes[0].across)
        first = Pass(down, across, passes[0].adjustments)
        return self._call(picture.data, picture.reduction(down, across), first, out if len(passes) == 1 else None)

    def _run_later_passes(self, pixels: Array, canvas: PictureCanvas, out: Array) -> None:
        for earlier, later in zip(canvas.passes, canvas.passes[1:], strict=False):
            left, top, right, bottom = earlier.margins or (0, 0, 0, 0)
            padded = np.zeros((top + len(pixels) + bottom, left + pixels.shape[1] + right, pixels.shape[2]), np.uint8)
            padded[top : top + len(pixels), left : left + pixels.shape[1]] = pixels
            call = self._call(padded, 1, later, out if later is canvas.passes[-1] else None)
            kernels.render_image(*call)
            pixels = call.out

    def _call(self, source: Any, unit: int, work: Pass, out: Array | None) -> _Call:
        """Without `out`, its result is a new array of plain pixels, for the next pass."""
        recipe, down, across = self.recipe, work.down, work.across
        if out is not None:
            return _Call(source, unit, down, across, work.adjustments, recipe.affine, recipe.channels_first, out)
        pixels = np.empty((down.kept, across.kept, recipe.channels), np.uint8)
        return _Call(source, unit, down, across, work.adjustments, (), False, pixels)

    def _mask(self, name: Any, value: Any, size: tuple[int, int]) -> Array:
        if (data := _encoded(value)) is None:
            mask = _array(value)
        else:
            try:
                mask = _ids(Picture(data, self.max_pixels, self.exif_orientation))
            except Error as error:
                raise type(error)(f"in the mask {name!r}, {error}") from None
        if mask.ndim not in (2, 3) or mask.dtype.kind not in "biuf":
            raise InvalidArgumentError(
                f"the mask {name!r} must be the bytes of an image, or numbers of height x width with or without "
                f"channels, not {value!r:.60}"
            )
        if mask.shape[:2] != size:
            raise InvalidArgumentError(
                f"the mask {name!r} is {mask.shape[0]} high and {mask.shape[1]} wide, but its picture is "
                f"{size[0]} high and {size[1]} wide; check that they belong together, or resize the mask first"
            )
        return mask


def _ids(picture: Picture) -> Array:
    """Without alpha, and without an axis for a single channel."""
    pixels = picture.quickly(None, picture.height, 1)
    ids = picture.orientation.upright(picture.whole(None, deep=True, numbers=True) if pixels is None else pixels)
    return ids[..., 0] if ids.shape[2] < 3 else ids[..., :3]


def _encoded(value: Any) -> bytes | None:
    # Hugging Face stores a picture as a struct of its bytes and its path.
    return value if type(value) is bytes else encoded_bytes(value.get("bytes") if isinstance(value, dict) else value)


def _not_a_picture(value: Any) -> InvalidArgumentError:
    if isinstance(value, list) or (isinstance(value, np.ndarray) and value.dtype.hasobject):
        advice = "call it before batch"
    elif isinstance(value.get("path") if isinstance(value, dict) else value, str | os.PathLike):
        advice = "read the file in a map first"
    elif hasattr(value, "__array_interface__") and np.ndim(value) > 1:
        advice = "it is decoded already. For a Hugging Face dataset, use cast_column(key, datasets.Image(decode=False))"
    else:
        advice = "check key, or filter such elements out"
    return InvalidArgumentError(f"decode_images takes the bytes of a picture, not {type(value).__name__}; {advice}")


def _array(value: Any, dtype: Any = None) -> Array:
    """What makes no array becomes a scalar, which is then refused for its shape."""
    try:
        return np.asarray(value, dtype)
    except (TypeError, ValueError):
        return np.array(np.nan)


def _boxes(name: Any, value: Any) -> NDArray[np.float64]:
    boxes = _array(value, np.float64)
    if boxes.size and boxes.shape[1:] != (4,):
        found = f"of shape {boxes.shape}" if boxes.ndim else f"{value!r:.60}"
        raise InvalidArgumentError(
            f"the boxes {name!r} must be n x 4 numbers, not {found}; reshape them in a map first"
        )
    if (backwards := (boxes.reshape(-1, 4)[:, 2:] < boxes.reshape(-1, 4)[:, :2]).any(axis=1)).any():
        raise InvalidArgumentError(
            f"the boxes {name!r} must be x0, y0, x1, y1, but {boxes[backwards][0].tolist()} ends before it starts; "
            "if they hold a width and a height, add x0 and y0 to those in a map first"
        )
    return boxes
