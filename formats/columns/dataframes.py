"""pandas and Arrow objects in memory, as NumPy columns. Neither library is imported unless the object is one of its."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from feedline.formats.columns.blocks import ArrayBlock, Block, RaggedBlock, StringBlock, StructBlock, object_array


def frame_columns(value: Any) -> Any:
    """A dict of columns for a table, one column for a series or an Arrow array, and None for anything else."""
    pandas, arrow = sys.modules.get("pandas"), sys.modules.get("pyarrow")
    is_frame = pandas is not None and isinstance(value, pandas.DataFrame)
    if pandas is not None and isinstance(value, pandas.Series):
        return _series_column(value)
    if not is_frame and not (
        arrow and isinstance(value, arrow.Table | arrow.RecordBatch | arrow.Array | arrow.ChunkedArray)
    ):
        return None
    from feedline.formats.columns.from_arrow import column_block, named, table_block

    if is_frame:
        return named(list(value.columns)).build([_series_column(series) for _, series in value.items()])
    return _columns(table_block(value) if hasattr(value, "schema") else column_block(value))


def _series_column(series: Any) -> Any:
    if isinstance(series.dtype, np.dtype):
        return series.to_numpy()
    import pyarrow

    # Nullable, categorical and zoned columns: NumPy has no dtype for them, and Arrow has.
    column = pyarrow.array(series.sparse.to_dense() if hasattr(series, "sparse") else series)
    # Periods and intervals mean nothing as the numbers that Arrow stores.
    is_opaque = getattr(column.type, "extension_name", "").startswith("pandas.")
    return series.to_numpy(object) if is_opaque else frame_columns(column)


def _columns(block: Block) -> Any:
    block = block.resolve()
    if isinstance(block, StructBlock):
        return block.branch.build(map(_columns, block.children))
    if isinstance(block, RaggedBlock):
        return block.ragged
    return block.columns()[0] if isinstance(block, ArrayBlock | StringBlock) else object_array(block.elements())
