"""What steps act on. A picture's canvas only plans the work; those of masks and boxes follow the same geometry."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Adjustments = tuple[tuple[int, float], ...]


class Margins(NamedTuple):
    left: int
    top: int
    right: int
    bottom: int


class Canvas:
    """It keeps track of the size. Subclasses do the rest, and then call these methods."""

    def __init__(self, height: int, width: int) -> None:
        self.height, self.width = height, width

    def crop(self, top: int, left: int, height: int, width: int) -> None:
        self.height, self.width = height, width

    def resize(self, height: int, width: int) -> None:
        self.height, self.width = height, width

    def pad(self, margins: Margins) -> None:
        self.height += margins.top + margins.bottom
        self.width += margins.left + margins.right

    def flip(self) -> None:
        """From left to right."""

    def adjust(self, adjustments: Adjustments) -> None:
        """Changes the colours."""


class Axis(NamedTuple):
    """`length` pixels from `start` on are resized to `scaled`. Of those, `kept` from `first` on remain.

    That is a box with fractional edges, written in whole numbers.
    """

    start: int
    length: int
    scaled: int
    first: int
    kept: int
    flip: bool

    @staticmethod
    def of(start: int, length: int, scaled: int) -> Axis:
        return Axis(start, length, scaled, 0, scaled, False)

    def cropped(self, offset: int, count: int) -> Axis:
        start, length, scaled, first, kept, flip = self
        first += kept - offset - count if flip else offset
        if scaled == length:
            return Axis(start + first, count, count, 0, count, flip)
        return Axis(start, length, scaled, first, count, flip)

    def can_resize(self, size: int) -> bool:
        return self.scaled == self.length or size == self.kept

    def resized(self, size: int) -> Axis:
        return self if size == self.kept else Axis(self.start, self.length, size, 0, size, self.flip)

    def flipped(self) -> Axis:
        return Axis(*self[:-1], not self.flip)

    def from_the_other_end(self, size: int) -> Axis:
        """The same pixels, of a picture that is stored backwards and is `size` long."""
        start, length, scaled, first, kept, flip = self
        return Axis(size - start - length, length, scaled, scaled - first - kept, kept, not flip)


@dataclass(slots=True)
class Pass:
    """One call of `render_image`, and the padding that follows it."""

    down: Axis
    across: Axis
    adjustments: Adjustments = ()
    margins: Margins | None = None


class PictureCanvas(Canvas):
    """Joins steps into one pass. It starts another only where joining them would change the result."""

    def __init__(self, height: int, width: int) -> None:
        super().__init__(height, width)
        self.passes: list[Pass] = []
        self.start_pass()

    def start_pass(self) -> None:
        self._last = Pass(Axis.of(0, self.height, self.height), Axis.of(0, self.width, self.width))
        self.passes.append(self._last)

    def crop(self, top: int, left: int, height: int, width: int) -> None:
        # Contrast depends on the mean of all that was there.
        if self._last.adjustments:
            self.start_pass()
        self._last.down, self._last.across = (
            self._last.down.cropped(top, height),
            self._last.across.cropped(left, width),
        )
        super().crop(top, left, height, width)

    def resize(self, height: int, width: int) -> None:
        if self._last.adjustments or not (self._last.down.can_resize(height) and self._last.across.can_resize(width)):
            self.start_pass()
        self._last.down, self._last.across = self._last.down.resized(height), self._last.across.resized(width)
        super().resize(height, width)

    def pad(self, margins: Margins) -> None:
        self._last.margins = margins
        super().pad(margins)
        self.start_pass()

    def flip(self) -> None:
        self._last.across = self._last.across.flipped()

    def adjust(self, adjustments: Adjustments) -> None:
        if self._last.adjustments:
            self.start_pass()
        self._last.adjustments = adjustments


class MaskCanvas(Canvas):
    """Knows which row and column each pixel comes from, by nearest neighbour. -1 stands for padding."""

    def __init__(self, height: int, width: int) -> None:
        super().__init__(height, width)
        self._rows, self._columns = np.arange(height), np.arange(width)

    def crop(self, top: int, left: int, height: int, width: int) -> None:
        self._rows, self._columns = self._rows[top : top + height], self._columns[left : left + width]
        super().crop(top, left, height, width)

    def resize(self, height: int, width: int) -> None:
        self._rows, self._columns = _nearest(self._rows, height), _nearest(self._columns, width)
        super().resize(height, width)

    def pad(self, margins: Margins) -> None:
        self._rows = np.pad(self._rows, (margins.top, margins.bottom), constant_values=-1)
        self._columns = np.pad(self._columns, (margins.left, margins.right), constant_values=-1)
        super().pad(margins)

    def flip(self) -> None:
        self._columns = self._columns[::-1]

    def moved(self, mask: NDArray[Any]) -> NDArray[Any]:
        result = mask[self._rows].take(self._columns, axis=1)
        result[self._rows < 0] = result[:, self._columns < 0] = 0
        return result


def _nearest(sources: NDArray[Any], size: int) -> NDArray[Any]:
    # Adding the steps up, as Pillow does, decides the ties as it does.
    steps = np.full(size, len(sources) / size)
    steps[0] /= 2
    return sources.take(steps.cumsum().astype(np.intp), mode="clip")


class BoxCanvas(Canvas):
    """`corners` is boxes x 2 corners x (x, y), and always lies inside the canvas."""

    def __init__(self, height: int, width: int, boxes: NDArray[np.float64]) -> None:
        super().__init__(height, width)
        self.corners = boxes.reshape(-1, 2, 2).clip(0, (width, height))

    def crop(self, top: int, left: int, height: int, width: int) -> None:
        self.corners = (self.corners - (left, top)).clip(0, (width, height))
        super().crop(top, left, height, width)

    def resize(self, height: int, width: int) -> None:
        self.corners = self.corners * (width, height) / (self.width, self.height)
        super().resize(height, width)

    def pad(self, margins: Margins) -> None:
        self.corners += (margins.left, margins.top)
        super().pad(margins)

    def flip(self) -> None:
        self.corners[:, :, 0] = self.width - self.corners[:, ::-1, 0]
