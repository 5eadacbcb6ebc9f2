"""CSV syntax: where the rows of some text lie, and their cells.

Text that follows RFC 4180 to the letter is cut with NumPy and Arrow. The patterns here define the dialect, and take
over wherever those might read something else.
"""

from __future__ import annotations

import codecs
import re
from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.csv

from feedline.formats.columns.blocks import Array, Rows
from feedline.formats.csv.columns import is_finite, text_column, widened
from feedline.formats.csv.number_rows import NumberFields
from feedline.formats.errors import InvalidArgumentError

_QUOTE, _LF, _CR = b'"\n\r'
_IN_QUOTES = '(?:[^"]++|"")*+'
_UNQUOTING = "if quotes are ordinary characters in this file, pass use_quote_delim=False"
NEVER_CLOSED = f"a quote opens here and is never closed; {_UNQUOTING}"
STRAY_QUOTE = f"a field starts with a quote, and goes on after the quote that closes it; {_UNQUOTING}"
# The reader words these two, since it knows the limit and the encoding.
TOO_LONG, UNDECODABLE = "too long", "undecodable"
SWALLOWS_ROWS = f"a quote opens here, and would join lines that each look like a whole row; {_UNQUOTING}"

JOINS_ROWS = f"a quote opens here, and joins lines that each look like a whole row into one; {_UNQUOTING}"


class Dialect(NamedTuple):
    delimiter: str = ","
    quoting: bool = True
    # A space follows each delimiter, and is no part of the field.
    spaced: bool = False
    # CR alone ends a line.
    lone_return: bool = False


class Text(NamedTuple):
    """Whole lines as UTF-8 bytes, and the offset after each."""

    data: Array
    stops: Rows


class Frames(NamedTuple):
    """Consecutive rows of a text: the number of lines up to the end of each, and what is wrong with some."""

    lines: Rows
    problems: dict[int, str]
    # Whether quotes stand only where RFC 4180 puts them.
    regular: bool


class RowShape(NamedTuple):
    """What rows look like, and which of their fields are wanted."""

    dialect: Dialect
    width: int
    wanted: Sequence[int]
    skips_empty_rows: bool = False
    # The positions and dtypes of fields that Arrow may turn into numbers as it cuts them, which is quicker.
    numbers: tuple[tuple[int, np.dtype[Any]], ...] = ()
    # The last so many of `width` are empty, since rows end with delimiters. A row may do without those.
    spare: int = 0
    # Set if all the wanted fields are numbers.
    only_numbers: NumberFields | None = None


class Cut(NamedTuple):
    """The rows that are not blank, with the number of lines before and after each.

    `columns` are Arrow text, or numbers where the shape allows it, and leave out the rows that have problems.
    """

    firsts: Rows
    lasts: Rows
    problems: dict[int, str]
    columns: list[Any]


def check_delimiter(delimiter: Any) -> str:
    text = delimiter.decode("latin-1") if isinstance(delimiter, bytes) else delimiter
    if not isinstance(text, str) or len(text) != 1 or not text.isascii() or text in '"\r\n\0':
        raise InvalidArgumentError(
            f'field_delim must be one ASCII character other than a quote or line end, such as "\\t", not {delimiter!r}'
        )
    return text


class _Patterns(NamedTuple):
    row: re.Pattern[bytes]
    open_row: re.Pattern[bytes]
    cell: re.Pattern[str]


@cache
def _patterns(dialect: Dialect) -> _Patterns:
    delimiter = re.escape(dialect.delimiter)
    between = f"{delimiter} ?+" if dialect.spaced else delimiter
    ends, end = (r"\r\n", r"(?:\r\n?|\n|\Z)") if dialect.lone_return else (r"\n", r"\r*+(?:\n|\Z)")
    field = f'(?:"{_IN_QUOTES}"|(?!")[^{delimiter}{ends}]*+)'
    return _Patterns(
        re.compile(f"(?:{field}{between})*+{field}{end}".encode()),
        re.compile(rf'(?:{field}{between})*+"{_IN_QUOTES}\Z'.encode()),
        re.compile(f'{between}(?:"({_IN_QUOTES})"|([^{delimiter}]*+))'),
    )


def cells_of(row: str, dialect: Dialect) -> list[str]:
    """The cells of one row whose quotes are in order."""
    row = row.rstrip("\r\n")
    if dialect.spaced or (dialect.quoting and '"' in row):
        if not dialect.quoting:
            return re.split(f"{re.escape(dialect.delimiter)} ?", row)
        found = _patterns(dialect).cell.findall(dialect.delimiter + " " * dialect.spaced + row)
        return [bare or quoted.replace('""', '"') for quoted, bare in found]
    return row.split(dialect.delimiter)


def quoting_problem(row: bytes, dialect: Dialect) -> str | None:
    """What keeps `row` from being exactly one row."""
    patterns = _patterns(dialect)
    if patterns.row.fullmatch(row):
        return None
    if patterns.row.match(row):
        return "it holds a line break outside quotes"
    return NEVER_CLOSED if patterns.open_row.match(row) else STRAY_QUOTE


def frame(text: Text, dialect: Dialect, final: bool, width: int | None = None, limit: int = 1 << 62) -> Frames:
    """The whole rows of `text`. A row with a problem is one line long, and the next line starts afresh.

    With `width`, quotes are not trusted to join lines that each have that many fields.
    """
    data, stops = text
    quotes = np.flatnonzero(data == _QUOTE) if dialect.quoting else np.arange(0)
    before = np.searchsorted(quotes, stops) if len(quotes) else np.zeros(len(stops), np.int64)
    regular = _is_regular(data, quotes, dialect) and not (final and len(quotes) % 2)
    if regular:
        lines = np.flatnonzero(before % 2 == 0) + 1
        trusted = width is None or len(lines) == len(stops)
        if trusted and (len(data) <= limit or np.diff(stops[lines - 1], prepend=0, append=len(data)).max() <= limit):
            return Frames(lines, {}, True)
    patterns, view, bounds = _patterns(dialect), data.data, [0, *stops.tolist()]
    has_quote = (np.diff(before, prepend=0) > 0).tolist()
    ends: list[int] = []
    problems: dict[int, str] = {}
    line = 0
    while line < len(stops):
        start, after, problem = bounds[line], line + 1, None
        stop = bounds[after]
        if has_quote[line]:
            if match := patterns.row.match(view, start):
                stop = match.end()
                after = after if stop == bounds[after] else int(np.searchsorted(stops, stop)) + 1
                if width and after > line + 1 and _all_whole(view, bounds[line : after + 1], dialect, width):
                    problem = SWALLOWS_ROWS
            elif not patterns.open_row.match(view, start):
                problem = STRAY_QUOTE
            elif final:
                problem = NEVER_CLOSED
            elif len(data) - start > limit + 2:
                stop = len(data)
            else:
                break
        if stop - start > limit and stop - start - _end_bytes(view, start, stop) > limit:
            problem = TOO_LONG
        if problem is not None:
            problems[len(ends)], after = problem, line + 1
        ends.append(line := after)
    return Frames(np.array(ends, np.int64), problems, regular and not problems)


def _end_bytes(view: memoryview, start: int, stop: int) -> int:
    tail = bytes(view[max(start, stop - 2) : stop])
    return 2 if tail == b"\r\n" else int(tail.endswith((b"\n", b"\r")))


def _all_whole(view: memoryview, bounds: list[int], dialect: Dialect, width: int) -> bool:
    lines = (bytes(view[start:stop]) for start, stop in pairwise(bounds))
    return all(line.count(dialect.delimiter.encode()) == width - 1 for line in lines)


def first_swallowing(text: Text, rows: Cut, shape: RowShape) -> int | None:
    """The lines above the first row whose quotes join lines that each look like a whole row."""
    joining = np.flatnonzero(rows.lasts - rows.firsts > 1)
    if not len(joining) or shape.width < 2:
        return None
    delimiters = np.flatnonzero(text.data == ord(shape.dialect.delimiter))
    counts = np.diff(np.searchsorted(delimiters, text.stops), prepend=0)
    empty = (counts == 0) & (np.diff(text.stops, prepend=0) <= 2)
    unlike = np.concatenate([[0], np.cumsum((counts != shape.width - 1) & ~empty)])
    firsts, lasts = rows.firsts[joining], rows.lasts[joining]
    suspect = unlike[firsts] == unlike[lasts]
    if shape.dialect.delimiter == ",":
        # Ordinary prose has a comma or two.
        suspect &= (lasts - firsts - 1) * (shape.width - 1) > 1
    return int(firsts[suspect.argmax()]) if suspect.any() else None


def _is_regular(data: Array, quotes: Rows, dialect: Dialect) -> bool:
    """Whether quotes only enclose whole fields, and any CR outside them ends a line."""
    edges = np.zeros(256, bool)
    edges[[ord(dialect.delimiter), _QUOTE, _LF, _CR]] = True
    # At either end of the data the neighbour is the quote itself, which passes.
    if not (
        edges[data.take(quotes[::2] - 1, mode="clip")].all() and edges[data.take(quotes[1::2] + 1, mode="clip")].all()
    ):
        return False
    if dialect.lone_return:
        return True
    returns = np.flatnonzero(data == _CR)
    lone = returns[data.take(returns + 1, mode="clip") != _LF]
    return bool((np.searchsorted(quotes, lone) % 2).all())


def _blank_rows(data: Array, starts: Rows, stops: Rows, shape: RowShape) -> Array:
    delimiter = shape.dialect.delimiter
    spaces = " \t".replace(delimiter, "") if shape.width > 1 else ""
    pattern, letters = f"[{spaces}\r\n]*+", spaces + "\r\n"
    if shape.skips_empty_rows:
        cell = '(?:"")?' if shape.dialect.quoting else ""
        pattern += f"|{cell}(?:{re.escape(delimiter)}{' ?' * shape.dialect.spaced}{cell})*+[\r\n]*+"
        letters += delimiter + '"'
    table = np.zeros(256, bool)
    table[list(letters.encode())] = True
    # Two bytes rule out nearly every row.
    blank: Array = table[data[starts]]
    suspects = np.flatnonzero(blank)
    blank[suspects] = table[data[np.minimum(starts[suspects] + 1, stops[suspects] - 1)]]
    is_blank, view, suspects = re.compile(pattern.encode()).fullmatch, data.data, np.flatnonzero(blank)
    bounds = zip(starts[suspects].tolist(), stops[suspects].tolist(), strict=True)
    blank[suspects] = [is_blank(view, start, stop) is not None for start, stop in bounds]
    return blank


def cut(text: Text, frames: Frames, shape: RowShape) -> Cut:
    """Cuts the rows into cells. There is at least one row."""
    bounds, firsts = np.concatenate([[0], text.stops]), np.concatenate([[0], frames.lines[:-1]])
    starts, stops = bounds[firsts], bounds[frames.lines]
    data = text.data[: stops[-1]]
    kept = ~_blank_rows(data, starts, stops, shape)
    kept[list(frames.problems)] = True
    rows = np.flatnonzero(kept)
    if frames.regular and len(rows):
        unbroken = data if len(rows) == len(kept) else data[np.repeat(kept, stops - starts)]
        if (columns := _split_regular(unbroken, len(rows), shape)) is not None:
            return Cut(firsts[rows], frames.lines[rows], {}, columns)
    view, problems, sound = data.data, {}, []
    for number, (row, start, stop) in enumerate(
        zip(rows.tolist(), starts[rows].tolist(), stops[rows].tolist(), strict=True)
    ):
        try:
            cells = [] if row in frames.problems else cells_of(str(view[start:stop], "utf-8"), shape.dialect)
        except UnicodeDecodeError:
            problems[number] = UNDECODABLE
            continue
        if len(cells) == shape.width:
            sound.append(cells)
        elif cells and cells[-1] and len(cells) == shape.width - shape.spare:
            sound.append(cells + [""] * shape.spare)
        elif "\r" in "".join(cells).replace("\r\n", "") and len(cells) > shape.width:
            problems[number] = f"{wrong_width(len(cells), shape)}. If the CR in it ends a row, use LF throughout"
        else:
            problems[number] = frames.problems.get(row) or wrong_width(len(cells), shape)
    return Cut(firsts[rows], frames.lines[rows], problems, text_columns(sound, shape.wanted))


def _split_regular(data: Array, count: int, shape: RowShape) -> list[Any] | None:
    """The wanted columns of `count` regular rows. None if some row is at fault, or Arrow cannot be asked."""
    dialect = shape.dialect
    if dialect.spaced:
        if dialect.quoting and _QUOTE in data:
            return None
        delimiter = dialect.delimiter.encode()
        data = np.frombuffer(data.tobytes().replace(delimiter + b" ", delimiter), np.uint8)
    # Arrow would drop the mark, and counts a block's bytes in 31 bits.
    if data[:3].tobytes() == codecs.BOM_UTF8 or len(data) >= 1 << 30:
        return None
    highest = data.max()
    if highest > 127:
        try:
            codecs.utf_8_decode(data.data, "strict", True)
        except UnicodeDecodeError:
            return None
    if shape.only_numbers and (columns := shape.only_numbers.read(data, dialect.delimiter, count)):
        return columns
    numbers = dict(shape.numbers)
    if numbers and not (highest >= ord("X") and _has_hexadecimal(data)):
        columns = _read_with_arrow(data, count, shape, numbers)
        # Only the text can tell "inf" from a number that is too large.
        if columns and all(
            is_finite(c, numbers[n]) for n, c in zip(shape.wanted, columns, strict=True) if n in numbers
        ):
            return columns
    return _read_with_arrow(data, count, shape, {})


def _has_hexadecimal(data: Array) -> bool:
    """Arrow takes 0x10 for an integer."""
    return bool((data[np.flatnonzero(data[1:] | 0x20 == ord("x"))] == ord("0")).any())


def _read_with_arrow(data: Array, count: int, shape: RowShape, numbers: dict[int, np.dtype[Any]]) -> list[Any] | None:
    types = {str(n): pa.from_numpy_dtype(widened(numbers[n])) if n in numbers else pa.string() for n in shape.wanted}
    delimiter, quote = shape.dialect.delimiter, shape.dialect.quoting and '"'
    names = list(map(str, range(shape.width)))
    try:
        table = pyarrow.csv.read_csv(
            pa.py_buffer(data),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(data) + 1),
            pyarrow.csv.ParseOptions(delimiter=delimiter, quote_char=quote, newlines_in_values=True),
            pyarrow.csv.ConvertOptions(
                check_utf8=False, column_types=types, null_values=[""], include_columns=list(types)
            ),
        )
    except pa.ArrowInvalid:
        return None
    if table.num_rows != count:
        return None
    columns = map(table.column, map(str, shape.wanted))
    return [column.chunk(0) if column.num_chunks == 1 else column.combine_chunks() for column in columns]


def split_records(records: list[Any], shape: RowShape) -> list[Any] | None:
    """The columns of records that are each one regular row on one line. None if some record is anything else."""
    try:
        joined = "\n".join([*records, ""]).encode() if isinstance(records[0], str) else b"\n".join([*records, b""])
    except (TypeError, UnicodeError):
        return None
    data = np.frombuffer(joined, np.uint8)
    frames = frame(Text(data, np.flatnonzero(data == _LF) + 1), shape.dialect, final=True)
    one_each = frames.regular and len(frames.lines) == frames.lines[-1] == len(records)
    return _split_regular(data, len(records), shape) if one_each else None


def text_columns(rows: list[list[str]], wanted: Sequence[int]) -> list[Any]:
    return [text_column([row[position] for row in rows]) for position in wanted]


def wrong_width(found: int, shape: RowShape) -> str:
    return (
        f"it has {found} field{'s' * (found != 1)} parted by {shape.dialect.delimiter!r}, not {shape.width}; "
        "mend the row, or check field_delim, select_cols and record_defaults"
    )
