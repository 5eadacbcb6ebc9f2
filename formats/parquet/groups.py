"""Which rows of which row groups a part of a file stands for."""

from __future__ import annotations

from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from feedline.formats.records.parts import Part, snapped

WHOLE = Part(size=1, start=0, stop=1)


class RowGroup(NamedTuple):
    """A row group, its rows in the file, and those of them that are to be read."""

    number: int
    rows: range
    wanted: range

    def after(self, records: int) -> RowGroup:
        """What is left once so many of the file's records have gone by."""
        return self._replace(wanted=range(max(self.wanted.start, records), self.wanted.stop))


def groups_of(footer: Any, part: Part) -> list[RowGroup]:
    """The file's bytes stand for its row groups in proportion to their sizes, and a group's for its rows evenly."""
    groups = [footer.row_group(number) for number in range(footer.num_row_groups)]
    counts = [0, *accumulate(group.num_rows for group in groups)]
    edges = np.cumsum([0, *(min(max(group.total_byte_size, 1), 1 << 40) for group in groups)])
    total = int(edges[-1])

    def row_at(offset: int) -> int:
        if offset in (0, part.size):
            return counts[-1] if offset else 0
        cut = snapped(offset * total // part.size, edges, part.slack * total // part.size)
        return round(float(np.interp(cut, edges, counts)))

    first, stop = row_at(part.start), row_at(part.stop)
    found = [
        RowGroup(number, range(start, end), range(max(start, first), min(end, stop)))
        for number, (start, end) in enumerate(pairwise(counts))
    ]
    return [group for group in found if group.wanted]
