"""A part of a file. The parts of one file give each of its records once, though none knows of the others."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from feedline.formats.columns.blocks import Rows

# Multiples of the golden ratio spread evenly, over any run of numbers and at any stride.
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


class Part(NamedTuple):
    """Stands for bytes `start` to `stop` of a file of `size` bytes, as it is stored."""

    size: int
    start: int
    stop: int
    # A cut may move this far, to where reading can begin.
    slack: int = 0
    # The records' numbers in the file are needed.
    numbered: bool = False
    # Damage is skipped, so what several parts meet should be counted by one.
    skips_damage: bool = False

    def dealt(self, numbers: Rows) -> Rows:
        """Which of these records are this part's, where the file is divided by number."""
        places = (numbers.astype(np.uint64) * _GOLDEN >> np.uint64(1)).astype(np.int64)
        least, most = (self.start << 63) // self.size, (self.stop << 63) // self.size - 1
        return np.flatnonzero((places >= least) & (places <= most))


def snapped(cut: int, edges: Rows, slack: int) -> int:
    """The nearest of the sorted `edges` if it is within `slack` of `cut`, and otherwise `cut`."""
    after = int(np.searchsorted(edges, cut))
    nearest: int = min(edges[max(after - 1, 0) : after + 1].tolist(), key=lambda edge: abs(edge - cut))
    return nearest if abs(nearest - cut) <= slack else cut
