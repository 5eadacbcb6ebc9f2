"""Decoding records that each hold one CSV row."""

from __future__ import annotations

from typing import Any

import numpy as np

from feedline.formats.columns.blocks import Block, StructBlock
from feedline.formats.columns.trees import Branch
from feedline.formats.csv.columns import Numerals, convert, convert_cell, declared_columns, plain_numbers
from feedline.formats.csv.number_rows import number_fields
from feedline.formats.csv.options import na_values
from feedline.formats.csv.syntax import (
    Dialect,
    RowShape,
    cells_of,
    check_delimiter,
    quoting_problem,
    split_records,
    text_columns,
    wrong_width,
)
from feedline.formats.errors import InvalidArgumentError

# Below this, Arrow's cost for each call outweighs its speed.
_MANY_RECORDS = 32


class CsvDecoder:
    def __init__(
        self, record_defaults: Any, field_delim: Any = ",", use_quote_delim: Any = True, na_value: Any = ""
    ) -> None:
        self.columns = declared_columns(record_defaults)
        dialect = Dialect(check_delimiter(field_delim), bool(use_quote_delim))
        self._na_values = na_values(na_value)
        numbers = () if self._na_values else plain_numbers(enumerate(self.columns))
        width = len(self.columns)
        only_numbers = None if self._na_values else number_fields(width, range(width), self.columns)
        self._shape = RowShape(dialect, width, range(width), numbers=numbers, only_numbers=only_numbers)

    def settings(self) -> dict[str, Any]:
        return {"record_defaults": ", ".join(map(str, self.columns)), "field_delim": self._shape.dialect.delimiter}

    def decode(self, block: Block) -> tuple[Block, Exception | None]:
        """The rows before the first bad one, and that row's error."""
        rows, problem = self._decode(block.elements())
        if problem is None:
            return rows, None
        origin = block.origin(len(rows))
        return rows, InvalidArgumentError(f"{origin}: {problem}" if origin else problem)

    def decode_now(self, records: Any) -> tuple[Any, ...]:
        """A tuple of values for one record, and a tuple of arrays for a list or array of them."""
        if isinstance(records, np.ndarray):
            records = records.tolist()
        if isinstance(records, list | tuple):
            rows, problem = self._decode(list(records))
            if problem:
                raise InvalidArgumentError(f"line[{len(rows)}]: {problem}")
            return tuple(column.copy() for column in rows.columns())
        cells, problem = self._cells(records)
        if problem is None:
            values = [
                convert_cell(cell, column, self._na_values) for cell, column in zip(cells, self.columns, strict=True)
            ]
            if not any(value is None for value in values):
                return tuple(values)
        raise InvalidArgumentError(self._decode([records])[1])

    def _decode(self, records: list[Any]) -> tuple[Block, str | None]:
        texts = split_records(records, self._shape) if len(records) >= _MANY_RECORDS else None
        count, problem = len(records), None
        if texts is None:
            rows = []
            for record in records:
                cells, problem = self._cells(record)
                if problem:
                    break
                rows.append(cells)
            count, texts = len(rows), text_columns(rows, self._shape.wanted)
        blocks = []
        for position, (column, text) in enumerate(zip(self.columns, texts, strict=True)):
            values, misfits = convert(text, column, Numerals(), self._na_values)
            blocks.append(values)
            if min(misfits, default=count) < count:
                count = min(misfits)
                problem = f"column {position} (counting from 0): {misfits[count]}"
        return StructBlock(Branch(tuple, tuple(self._shape.wanted)), blocks).slice(0, count), problem

    def _cells(self, record: Any) -> tuple[list[str], str | None]:
        if not isinstance(record, str | bytes):
            return [], f"decode_csv takes str or bytes, not {type(record).__name__}; decode before batching"
        try:
            text, data = (record, record.encode()) if isinstance(record, str) else (record.decode(), record)
        except UnicodeError:
            return [], "it is not valid UTF-8; read the lines with the encoding that they were saved in"
        dialect = self._shape.dialect
        if dialect.quoting and ('"' in text or "\n" in text) and (problem := quoting_problem(data, dialect)):
            return [], problem
        cells = cells_of(text, dialect)
        return cells, None if len(cells) == self._shape.width else wrong_width(len(cells), self._shape)
