"""The survey of a CSV file: all that its first bytes say about how to read the rest.

Every opening repeats it, so a checkpoint holds none of it.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from feedline.formats.csv import detect_layout as sniffing
from feedline.formats.csv.columns import Numerals, plain_numbers, text_column
from feedline.formats.csv.detect_layout import Unreadable
from feedline.formats.csv.detect_types import (
    Precedent,
    cell_samples,
    detect_numerals,
    doubtful_number,
    has_signs,
    infer_columns,
    possible_numerals,
)
from feedline.formats.csv.encoding import after_lines
from feedline.formats.csv.number_rows import number_fields
from feedline.formats.csv.options import CsvOptions, Schema
from feedline.formats.csv.syntax import Dialect, RowShape, Text, cut, frame


class Survey(NamedTuple):
    # The lines above the first row of data.
    heading_lines: int
    # It wants the columns of `schema`, and then any that must stay empty.
    shape: RowShape
    schema: Schema
    labels: list[str]
    numerals: Numerals
    # Whether quotes stand where no CSV writer puts them.
    loose_quotes: bool
    # Whether types were inferred with no row to go by.
    guessed: bool
    # Only from a survey that is `learning`, and has rows to go by.
    precedent: Precedent | None


class Known(NamedTuple):
    """What a dataset's first file has settled. With no `schema`, it is inferred."""

    schema: Schema | None = None
    precedent: Precedent | None = None
    # Whether this survey is the one that settles it.
    learning: bool = False


def survey(text: Text, final: bool, options: CsvOptions, known: Known, lone_return: bool, path: str) -> Survey | None:
    """None if there is nothing but blank lines."""
    skipped = options.skip_header_lines or 0
    announced = sniffing.announced_delimiter(after_lines(text, skipped))
    skipped += announced is not None
    text = after_lines(text, skipped)
    dialect = Dialect(options.field_delim or announced or ",", options.use_quote_delim, lone_return=lone_return)
    try:
        if not (options.field_delim or announced):
            dialect = sniffing.detect_dialect(text, final, dialect, options.width, path)
        dialect = dialect._replace(spaced=options.has_header and sniffing.is_spaced(text, final, dialect))
        found = _survey_table(text, final, dialect, options, known, path)
    except Unreadable as error:
        raise Unreadable(error.problem, error.line + skipped) from None
    return found and found._replace(heading_lines=found.heading_lines + skipped)


def _survey_table(
    text: Text, final: bool, dialect: Dialect, options: CsvOptions, known: Known, path: str
) -> Survey | None:
    schema = known.schema
    rows = sniffing.first_rows(text, final, dialect)
    names: list[str] | None = None
    unused: list[int] = []
    width, heading, header_line = options.width or sniffing.usual_width(rows), 0, 0
    if options.has_header:
        titles = options.skip_header_lines is None
        header = sniffing.find_header(rows, titles=titles, presumed=options.header is None and titles)
        if header is None:
            return None
        width, heading, header_line = len(header.cells), header.last, header.first
        names = [cell.strip() or f"column_{position}" for position, cell in enumerate(header.cells)]
        if options.select_cols is None and options.width != width:
            body = [row.cells for row in rows if row.first >= header.first and len(row.cells) == width]
            unused = [position for position in range(width) if not any(cells[position].strip() for cells in body)]
    elif options.width is None and all(len(row.cells) == 1 and row.is_blank for row in rows):
        return None
    try:
        if options.column_names is not None:
            if len(options.column_names) != width:
                raise Unreadable(f"the header has {width} fields, and column_names has {len(options.column_names)}")
            names = list(options.column_names)
        positions = options.select(names, width, unused)
        if schema is not None:
            positions = _in_order_of(schema, positions)
    except Unreadable as error:
        raise Unreadable(error.problem, header_line) from None

    spare = sniffing.spare_fields([row for row in rows if row.first >= heading], width)
    wanted = [*positions.values(), *unused, *range(width, width + spare)]
    shape = RowShape(dialect, width + spare, wanted, options.gives_dicts, spare=spare)
    labels = [repr(names[n]) if names and n < width else f"{n} (counting from 0)" for n in wanted]
    columns = [(schema or options.declared).get(key) for key in positions]
    text = after_lines(text, heading)
    frames = frame(text, dialect, final)
    ways = possible_numerals(options.decimal, options.thousands)
    ignored = "" if dialect.quoting and ord('"') in text.data else dialect.delimiter
    numeric = any(column and column.has_numerals for column in columns)
    cells = [text_column([])] * len(columns)
    first, between_commas = known.precedent, dialect.delimiter == ","
    # Programs that write decimal commas avoid the comma as a delimiter, so such files have different authors.
    if first and first.between_commas != between_commas:
        first = None
    unusual = first is not None and first.numerals != ways[0]
    if len(frames.lines) and (
        None in columns or known.learning or (numeric and (unusual or has_signs(text.data, ways, ignored)))
    ):
        cells = cut(text, frames, shape).columns[: len(columns)]
    samples = cell_samples(cells, options.na_values)
    try:
        numerals = detect_numerals(ways, list(zip(samples, columns, strict=True)), dialect.delimiter, first)
    except Unreadable as error:
        raise Unreadable(error.problem, heading) from None
    undeclared = {key: sample for key, sample, column in zip(positions, samples, columns, strict=True) if not column}
    known_as = [key if isinstance(key, str) else positions[key] for key in undeclared]
    inferred = iter(infer_columns(list(undeclared.values()), known_as, numerals, options.na_values, path))
    found: Schema = {key: column or next(inferred) for key, column in zip(positions, columns, strict=True)}
    if numerals == Numerals() and not options.na_values:
        shape = shape._replace(numbers=plain_numbers(zip(wanted, found.values(), strict=False)))
        shape = shape._replace(only_numbers=number_fields(shape.width, wanted, found.values()))
    guessed = None in columns and not len(cells[0])
    precedent = None
    if known.learning and any(map(len, cells)):
        typed = list(zip(samples, found.values(), strict=True))
        precedent = Precedent(numerals, between_commas, doubtful_number(ways, typed, dialect.delimiter))
    return Survey(heading, shape, found, labels, numerals, not frames.regular and width > 1, guessed, precedent)


def _in_order_of(schema: Schema, positions: dict[Any, int]) -> dict[Any, int]:
    if absent := [key for key in schema if key not in positions]:
        problem = f"the first file has the column {absent[0]!r}, and this one has not"
    elif extra := [key for key in positions if key not in schema]:
        problem = f"this file has the column {extra[0]!r}, and the first has not"
    else:
        return {key: positions[key] for key in schema}
    raise Unreadable(f"{problem}; choose the columns that they share with select_cols")
