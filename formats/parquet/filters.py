"""pyarrow's `filters`: which files and row groups may hold a wanted row, and which rows are wanted."""

from __future__ import annotations

import operator
import pickle
import re
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from functools import reduce
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq

from feedline.formats.columns.blocks import Rows
from feedline.formats.columns.from_arrow import numbers_in
from feedline.formats.errors import InvalidArgumentError
from feedline.formats.parquet.partitions import partitioning_advice

_ROW_NUMBER = "__feedline_row__"


class RowFilter:
    """`text` stands for it in checkpoints."""

    def __init__(self, filters: Any) -> None:
        try:
            plain = filters if isinstance(filters, ds.Expression) else _plain(filters)
            self._expression = pq.filters_to_expression(plain)
        except (ValueError, TypeError, LookupError, pa.ArrowException) as error:
            raise InvalidArgumentError(
                'filters must be a pyarrow expression, a list of conditions such as [("year", ">=", 2020)], or a list '
                f"of such lists, not {filters!r:.200} ({error})"
            ) from None
        self._words = str(self._expression)
        if "FieldPath(" in self._words:
            raise InvalidArgumentError(f"filters must name its columns, and not number them: {self._words:.200}")
        self.text = self._words if plain is self._expression else repr(plain)
        # An expression prints only the ends of a long list.
        if plain is self._expression and "..." in self.text:
            self.text += f" #{zlib.crc32(pickle.dumps(plain, 4)):08x}"

    def columns_of(self, schema: Any, path: str) -> list[str]:
        """The columns that it looks at. pyarrow does not tell, so a word in a value may add one that it does not."""
        words = self._words
        names = [
            name for name in schema.names if name in words and re.search(rf"(?<!\w){re.escape(name)}(?!\w)", words)
        ]
        with self._applied_to(path, schema):
            ds.dataset([], pa.schema(map(schema.field, names))).scanner(filter=self._expression)
        return names

    def may_match_folder(self, values: Mapping[str, Any], schema: Any, path: str) -> bool:
        """By its partition's `values` alone, without opening the file."""
        parquet = ds.ParquetFileFormat()
        unread = parquet.make_fragment(pa.BufferReader(b""), partition_expression=_holding(values))
        with self._applied_to(path, schema):
            return bool(list(ds.FileSystemDataset([unread], schema, parquet).get_fragments(self._expression)))

    def groups_that_may_match(self, file: Any, values: Mapping[str, Any], schema: Any, int96_unit: str) -> set[int]:
        """By the statistics in the footer."""
        parquet = ds.ParquetFileFormat(coerce_int96_timestamp_unit=int96_unit)
        whole = parquet.make_fragment(file, partition_expression=_holding(values))
        return {group.id for group in whole.subset(self._expression, schema).row_groups}

    def rows_of(self, batch: Any, names: Sequence[str], path: str) -> Rows:
        """`names` are the `columns_of` the batch."""
        numbers = pa.Array.from_buffers(pa.int64(), len(batch), [None, pa.py_buffer(np.arange(len(batch)))])
        numbered = pa.Table.from_arrays([*map(batch.column, names), numbers], [*names, _ROW_NUMBER])
        with self._applied_to(path, batch.schema):
            kept = ds.dataset(numbered).to_table([_ROW_NUMBER], self._expression, use_threads=False)
        return numbers_in(kept.column(0).combine_chunks(), np.dtype(np.int64))

    @contextmanager
    def _applied_to(self, path: str, schema: Any) -> Iterator[None]:
        """A filter that does not fit is no fault of the file's."""
        try:
            yield
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError) as error:
            problem = re.sub(r"(No match for .*?\)) in .*", r"\1", str(error), flags=re.DOTALL).partition("\n")[0]
            kinds = ", ".join(f"{field.name}: {field.type}" for field in schema)
            advice = partitioning_advice(path, schema) if "No match for" in problem else ""
            raise InvalidArgumentError(
                f"filters={self.text:.200} does not fit {path}: {problem}. Its columns are {kinds:.2000}{advice}"
            ) from None


def _holding(values: Mapping[str, Any]) -> Any:
    facts = [ds.field(key) == value if value.is_valid else ds.field(key).is_null() for key, value in values.items()]
    return reduce(operator.and_, facts) if facts else ds.scalar(True)


def _plain(filters: Any) -> Any:
    """The same conditions, which print in full, and alike in every process."""
    if isinstance(filters, Set):
        return sorted(map(_plain, filters), key=repr)
    if isinstance(filters, tuple):
        return tuple(map(_plain, filters))
    if isinstance(filters, np.generic):
        # `item` would make a bare integer of a time in nanoseconds.
        return filters if filters.dtype.kind in "mM" and isinstance(filters.item(), int) else filters.item()
    if isinstance(filters, pa.Array | pa.ChunkedArray):
        return filters.to_pylist()
    is_list = isinstance(filters, Collection) and not isinstance(filters, str | bytes)
    return list(map(_plain, filters)) if is_list else filters
