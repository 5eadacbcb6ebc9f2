"""The timestamps of Spark and Impala. Arrow lets one that its unit cannot hold wrap around, so they are checked."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa

from feedline.formats.columns.from_arrow import missing_in, numbers_in
from feedline.formats.errors import InvalidArgumentError

# Milliseconds hold every day that INT96 can name.
SAFE_UNIT = "ms"
UNITS = ("ns", "us", "ms", "s")
# How many milliseconds from 1970 each finer unit reaches.
REACH = {"ns": (1 << 63) // 10**6, "us": (1 << 63) // 10**3}


def check_range(batch: Any, unit: str, path: str, first: int) -> None:
    """`batch` was read in `SAFE_UNIT`, and `first` records lie before it."""
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        if (far := _far_date(column, REACH[unit])) is not None:
            row = next(row for row in range(len(column)) if _far_date(column[row : row + 1], REACH[unit]) is not None)
            coarser = "us" if _far_date(column, REACH["us"]) is None else SAFE_UNIT
            raise InvalidArgumentError(
                f"{path}, record {first + row + 1}: column {name!r} has the date {far}, which int96_unit={unit!r} "
                f"cannot hold. Pass int96_unit={coarser!r}."
            )


def _far_date(column: Any, reach: int) -> np.datetime64 | None:
    kind = column.type
    if kind == pa.timestamp(SAFE_UNIT):
        times = numbers_in(column, np.dtype(np.int64))[~missing_in(column)]
        beyond = times[(times < -reach) | (times >= reach)]
        return np.datetime64(int(beyond[0]), "ms").astype("M8[D]") if len(beyond) else None
    if isinstance(kind, pa.StructType):
        parts = column.flatten()
    elif isinstance(kind, pa.MapType):
        parts = [column.values[column.offsets[0].as_py() : column.offsets[-1].as_py()]]
    else:
        parts = [column.flatten()] if kind.num_fields else []
    return next((far for part in parts if (far := _far_date(part, reach)) is not None), None)
