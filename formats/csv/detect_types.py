"""What a sample of a CSV file's cells says about how numbers are written, and about each column's type."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from feedline.formats.columns.blocks import Array
from feedline.formats.csv.columns import (
    NO_BREAK_SPACES,
    NOT_FINITE,
    Column,
    Numerals,
    convert_all,
    gaps_in,
    matches,
    text_parts,
)
from feedline.formats.csv.detect_layout import Unreadable

# Postal codes, account numbers and telephone numbers.
_CODE = r"0[0-9].*|\+[0-9]{7,}"
# Numbers as people write them: $5, (5), 5-, 5%, 5 kg, 1,5 and full-width digits.
_AMOUNT = r"[-(]?\p{Sc}? ?\p{Nd}+([.,\x{ff0e}]\p{Nd}{3})*([.,\x{ff0e}]\p{Nd}+)?( ?[-)%\p{Sc}]| [a-z]{1,2})?"

_TEXT, _INTEGERS, _FLOATS = (Column(dtype, inferred=True) for dtype in (str, np.dtype(np.int64), np.dtype(np.float64)))


class _SampleTable:
    """Compiling a pattern costs more than trying it on a short column, so each is tried on all columns at once."""

    def __init__(self, columns: Sequence[Any], na_values: tuple[str, ...]) -> None:
        self._cells, self._shape = pa.concat_arrays(columns), (len(columns), len(columns[0]))
        self._found: dict[str, Array] = {}
        self.gaps = gaps_in(self._cells, na_values).reshape(self._shape)

    def matches(self, pattern: str) -> Array:
        if pattern not in self._found:
            self._found[pattern] = matches(self._cells, pattern).reshape(self._shape)
        return self._found[pattern]


class CellSample(NamedTuple):
    """The first cells of one column."""

    cells: Any
    table: _SampleTable
    number: int

    @property
    def gaps(self) -> Array:
        gaps: Array = self.table.gaps[self.number]
        return gaps

    def matches(self, pattern: str) -> Array:
        found: Array = self.table.matches(pattern)[self.number]
        return found

    def first(self, rows: Array) -> str:
        return str(self.cells[int(rows.argmax())].as_py())


def cell_samples(columns: Sequence[Any], na_values: tuple[str, ...]) -> list[CellSample]:
    table = _SampleTable(columns, na_values) if columns else None
    return [CellSample(cells, table, number) for number, cells in enumerate(columns) if table]


ColumnSamples = Sequence[tuple[CellSample, Column | None]]


class Precedent(NamedTuple):
    """How the first file of a dataset writes numbers, for the files that do not show it themselves."""

    numerals: Numerals
    between_commas: bool
    # A number such as "2.500", if it was taken for a fraction only because nothing spoke against that.
    doubtful: str | None


def possible_numerals(decimal: str | None, thousands: str | None) -> list[Numerals]:
    """The ways of writing numbers that the arguments leave open, the plainest first."""
    points = [decimal] if decimal else [point for point in ".," if point != thousands]
    if thousands is not None:
        return [Numerals(point, thousands + NO_BREAK_SPACES * (thousands == " ")) for point in points]
    return [Numerals(point, groups) for point in points for groups in ("", ".,".replace(point, "") + NO_BREAK_SPACES)]


def has_signs(data: Any, ways: list[Numerals], ignored: str = "") -> bool:
    """Whether some bytes hold a character that the plainest of `ways` does not allow in a number and another does."""
    signs = {sign for way in ways for sign in way.decimal + way.thousands} - {ways[0].decimal, *ways[0].thousands}
    text = data.tobytes()
    plain = text.isascii()
    return any(sign.encode() in text for sign in signs - set(ignored) if sign.isascii() or not plain)


def detect_numerals(ways: list[Numerals], samples: ColumnSamples, delimiter: str, first: Precedent | None) -> Numerals:
    """The way that suits all the samples of columns that are numeric, or whose type is still open."""
    samples = _numeric(samples)
    if first and first.numerals != ways[0]:
        votes = [_fitting(ways, cells, column, delimiter) or ways for cells, column in samples]
        for way in first.numerals, *ways:
            if way.decimal == first.numerals.decimal and all(way in vote for vote in votes):
                return way
    numerals = _own_numerals(ways, samples, delimiter)
    if first and first.doubtful and numerals.decimal != first.numerals.decimal:
        raise Unreadable(
            f"this file has decimal commas, so {first.doubtful!r} in the first file may not be a fraction; pass "
            'decimal="," if its point parts thousands, and otherwise read the files as two datasets'
        )
    return numerals


def doubtful_number(ways: list[Numerals], samples: ColumnSamples, delimiter: str) -> str | None:
    """A number with a point, if the samples would suit decimal commas as well as they do decimal points."""
    samples = _numeric(samples)
    for cells, column in samples:
        if len({way.decimal for way in _fitting(ways, cells, column, delimiter)}) == 1:
            return None
    for cells, _ in samples:
        if (pointed := cells.matches(ways[0].number_pattern()) & cells.matches(r".*\..*")).any():
            return cells.first(pointed)
    return None


def _numeric(samples: ColumnSamples) -> ColumnSamples:
    return [(cells, column) for cells, column in samples if len(cells.cells) and (not column or column.has_numerals)]


def _own_numerals(ways: list[Numerals], samples: ColumnSamples, delimiter: str) -> Numerals:
    telling = [(cells, column) for cells, column in samples if has_signs(text_parts(cells.cells)[1], ways)]
    fits = [(cells, _fitting(ways, cells, column, delimiter)) for cells, column in telling]
    witnesses = [cells for cells, fitting in fits if fitting and ways[0] not in fitting]
    if not witnesses:
        return ways[0]
    votes = [_fitting(ways, cells, column, delimiter) or ways for cells, column in samples]
    # Where the columns disagree, those that are not plain stay text or fail, each with its own message.
    ways = [way for way in ways if all(way in vote for vote in votes)] or ways[:1]
    if len({way.decimal for way in ways}) > 1:
        example = next((cell for cells in witnesses for cell in cells.cells.to_pylist() if "," in cell), None)
        if example:
            raise Unreadable(
                f'the comma in numbers such as {example!r} may start a fraction or part thousands; pass decimal="," '
                'for the first or decimal="." for the second, or make the column str in record_defaults'
            )
    return ways[0]


def _fitting(ways: list[Numerals], cells: CellSample, column: Column | None, delimiter: str) -> list[Numerals]:
    whole = column is not None and column.dtype.kind != "f"
    read = [cells.matches(way.integer_pattern() if whole else way.number_pattern()) for way in ways]
    numbers = np.logical_or.reduce(read)
    if column is None and not (numbers | cells.gaps | cells.matches(f"{NOT_FINITE}|")).all():
        return []
    fitting = [way for way, rows in zip(ways, read, strict=True) if (rows == numbers).all()]
    # Between commas, a quoted "1,5" is as likely a list as a number. As text it loses nothing.
    if column is None and delimiter == "," and ways[0].decimal == "." and all(way.decimal == "," for way in fitting):
        return []
    return fitting


def infer_columns(
    samples: Sequence[CellSample], keys: Sequence[Any], numerals: Numerals, na_values: tuple[str, ...], path: str
) -> list[Column]:
    """`keys` are the columns' names, or their positions in the file."""
    columns = [_apparent_column(cells, numerals, key, path) for cells, key in zip(samples, keys, strict=True)]
    numeric = [number for number, column in enumerate(columns) if not column.is_text]
    trials = convert_all([samples[n].cells for n in numeric], [columns[n] for n in numeric], numerals, na_values)
    for number, (_, problems) in zip(numeric, trials, strict=True):
        # Digits too many for 64 bits are an identifier.
        if problems:
            columns[number] = _TEXT
    return columns


def _apparent_column(cells: CellSample, numerals: Numerals, key: Any, path: str) -> Column:
    present = ~(cells.gaps | cells.matches(""))
    numbers = cells.matches(numerals.number_pattern()) & present
    if (cells.matches(_CODE) & numbers).any():
        return _TEXT
    others = present & ~numbers & ~cells.matches(NOT_FINITE)
    if others.any():
        _explain_text(cells, present, numbers, others, key, path)
    if others.any() or not numbers.any():
        return _TEXT
    return _INTEGERS if cells.matches(numerals.integer_pattern())[present].all() else _FLOATS


def _explain_text(cells: CellSample, present: Array, numbers: Array, others: Array, key: Any, path: str) -> None:
    log = logging.getLogger("feedline").warning
    where = f"Column {key!r}{'' if isinstance(key, str) else ' (counting from 0)'} of {path}"
    if cells.matches("(?i:true|false)")[present].all():
        entry, gaps = ("bool", "") if present.all() else ("False", ", and reads its gaps as False")
        argument = f"record_defaults={{{key!r}: {entry}}}" if isinstance(key, str) else f"{entry} in record_defaults"
        log("%s holds only true and false, and is read as text. %s makes it bool%s.", where, argument, gaps)
    elif 2 * (numbers | cells.matches(_AMOUNT)).sum() > present.sum():
        log(
            "%s is mostly numbers, and is read as text because it holds %r. If that marks a gap, pass it as "
            "na_value. To choose the type yourself, name the column in record_defaults.",
            where,
            cells.first(others)[:80],
        )
