"""What a sample of a CSV file's cells says about how numbers are written, and about each column's type."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from feedline.formats.csv.columns import (
    NO_BREAK_SPACES,
    NOT_FINITE,
    Column,
    Numerals,
    convert,
    gaps_in,
    matches,
    text_parts,
)
from feedline.formats.csv.detect_layout import Unreadable

# Postal codes, account numbers and telephone numbers.
_CODE = r"0[0-9].*|\+[0-9]{7,}"
# Numbers as people write them: $5, (5), 5-, 5%, 5 kg, 1,5 and full-width digits.
_AMOUNT = r"[-(]?\p{Sc}? ?\p{Nd}+([.,\x{ff0e}]\p{Nd}{3})*([.,\x{ff0e}]\p{Nd}+)?( ?[-)%\p{Sc}]| [a-z]{1,2})?"

ColumnSamples = Sequence[tuple[Any, Column | None]]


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


def detect_numerals(
    ways: list[Numerals], samples: ColumnSamples, na_values: tuple[str, ...], delimiter: str, first: Precedent | None
) -> Numerals:
    """The way that suits all the samples of columns that are numeric, or whose type is still open."""
    samples = _numeric(samples)
    if first and first.numerals != ways[0]:
        votes = [_fitting(ways, cells, column, na_values, delimiter) or ways for cells, column in samples]
        for way in first.numerals, *ways:
            if way.decimal == first.numerals.decimal and all(way in vote for vote in votes):
                return way
    numerals = _own_numerals(ways, samples, na_values, delimiter)
    if first and first.doubtful and numerals.decimal != first.numerals.decimal:
        raise Unreadable(
            f"this file has decimal commas, so {first.doubtful!r} in the first file may not be a fraction; pass "
            'decimal="," if its point parts thousands, and otherwise read the files as two datasets'
        )
    return numerals


def doubtful_number(
    ways: list[Numerals], samples: ColumnSamples, na_values: tuple[str, ...], delimiter: str
) -> str | None:
    """A number with a point, if the samples would suit decimal commas as well as they do decimal points."""
    samples = _numeric(samples)
    for cells, column in samples:
        if len({way.decimal for way in _fitting(ways, cells, column, na_values, delimiter)}) == 1:
            return None
    for cells, _ in samples:
        if (pointed := matches(cells, ways[0].number_pattern()) & matches(cells, r".*\..*")).any():
            return str(cells[int(pointed.argmax())].as_py())
    return None


def _numeric(samples: ColumnSamples) -> ColumnSamples:
    return [(cells, column) for cells, column in samples if len(cells) and not (column and column.is_text)]


def _own_numerals(ways: list[Numerals], samples: ColumnSamples, na_values: tuple[str, ...], delimiter: str) -> Numerals:
    telling = [(cells, column) for cells, column in samples if has_signs(text_parts(cells)[1], ways)]
    fits = [(cells, _fitting(ways, cells, column, na_values, delimiter)) for cells, column in telling]
    witnesses = [cells for cells, fitting in fits if fitting and ways[0] not in fitting]
    if not witnesses:
        return ways[0]
    votes = [_fitting(ways, cells, column, na_values, delimiter) or ways for cells, column in samples]
    # Where the columns disagree, those that are not plain stay text or fail, each with its own message.
    ways = [way for way in ways if all(way in vote for vote in votes)] or ways[:1]
    if len({way.decimal for way in ways}) > 1:
        example = next((cell for cells in witnesses for cell in cells.to_pylist() if "," in cell), None)
        if example:
            raise Unreadable(
                f'the comma in numbers such as {example!r} may start a fraction or part thousands; pass decimal="," '
                'for the first or decimal="." for the second, or make the column str in record_defaults'
            )
    return ways[0]


def _fitting(
    ways: list[Numerals], cells: Any, column: Column | None, na_values: tuple[str, ...], delimiter: str
) -> list[Numerals]:
    whole = column is not None and column.dtype.kind != "f"
    read = [matches(cells, way.integer_pattern() if whole else way.number_pattern()) for way in ways]
    numbers = np.logical_or.reduce(read)
    if column is None and not (numbers | gaps_in(cells, na_values) | matches(cells, f"{NOT_FINITE}|")).all():
        return []
    fitting = [way for way, rows in zip(ways, read, strict=True) if (rows == numbers).all()]
    # Between commas, a quoted "1,5" is as likely a list as a number. As text it loses nothing.
    if column is None and delimiter == "," and ways[0].decimal == "." and all(way.decimal == "," for way in fitting):
        return []
    return fitting


def infer_column(cells: Any, numerals: Numerals, na_values: tuple[str, ...], where: str) -> Column:
    text = Column(str, inferred=True)
    present = ~(gaps_in(cells, na_values) | matches(cells, ""))
    numbers = matches(cells, numerals.number_pattern()) & present
    if (matches(cells, _CODE) & numbers).any():
        return text
    others = present & ~numbers & ~matches(cells, NOT_FINITE)
    if others.any() or not numbers.any():
        if others.any() and 2 * (numbers | matches(cells, _AMOUNT)).sum() > present.sum():
            logging.getLogger("feedline").warning(
                "%s is mostly numbers, and is read as text because it holds %r. If that marks a gap, pass it as "
                "na_value. To choose the type yourself, name the column in record_defaults.",
                where,
                cells[int(others.argmax())].as_py()[:80],
            )
        return text
    whole = matches(cells, numerals.integer_pattern())[present].all()
    column = Column(np.dtype(np.int64 if whole else np.float64), inferred=True)
    # Digits too many for 64 bits are an identifier.
    return text if convert(cells, column, numerals, na_values)[1] else column
