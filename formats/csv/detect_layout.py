"""What the first rows of a CSV file say about its delimiter and header. Where they leave a doubt, it is raised."""

from __future__ import annotations

import re
from collections import Counter
from typing import NamedTuple

import numpy as np

from feedline.formats.columns.blocks import Array, Rows
from feedline.formats.csv.encoding import first_lines
from feedline.formats.csv.syntax import UNDECODABLE, Dialect, Text, cells_of, frame

_DELIMITERS = ",\t;|"
_LINES = 100
_LF, _CR = b"\n\r"
_NUMBER = re.compile(r"\s*[+-]?(?:[0-9]+(?:[.,][0-9]+)*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?\s*")
_YEAR = re.compile(r"\s*(?:19|20)[0-9]{2}\s*")


class Unreadable(Exception):
    """The file as a whole cannot be read with these arguments. `line` counts from 0, at the text that was given."""

    def __init__(self, problem: str, line: int = 0) -> None:
        super().__init__(problem)
        self.problem, self.line = problem, line


class Row(NamedTuple):
    """`first` and `last` are the numbers of lines before and after it. With a problem it has no cells."""

    first: int
    last: int
    cells: list[str]
    problem: str | None

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)

    @property
    def is_blank(self) -> bool:
        return self.problem is None and not any(map(str.strip, self.cells))


def first_rows(text: Text, final: bool, dialect: Dialect) -> list[Row]:
    count = _LINES
    while True:
        head, whole = first_lines(text, count), count >= len(text.stops)
        frames = frame(head, dialect, final and whole)
        bounds, rows, first = [0, *head.stops.tolist()], [], 0
        for number, last in enumerate(frames.lines.tolist()):
            problem, data = frames.problems.get(number), head.data[bounds[first] : bounds[last]].data
            cells = [] if problem else cells_of(str(data, "utf-8", "surrogateescape"), dialect)
            rows.append(Row(first, last, cells, problem))
            first = last
        if whole or sum(not row.is_blank for row in rows) >= 3:
            return rows
        count *= 16


def announced_delimiter(text: Text) -> str | None:
    """What a first line such as `sep=;` names, which Excel obeys."""
    match = re.fullmatch(rb'"?sep=([,;|\t:])"?[\r\n]*', first_lines(text, 1).data.data)
    return match and match[1].decode()


def usual_width(rows: list[Row]) -> int:
    """The commonest number of fields, and of several the greatest."""
    widths = Counter(len(row.cells) for row in rows if row.cells and (len(row.cells) > 1 or not row.is_blank))
    return max(widths, key=lambda width: (widths[width], width), default=1)


def spare_fields(body: list[Row], width: int) -> int:
    """How many empty fields follow the `width` that are expected, if most rows end with delimiters."""
    rows = [row.cells for row in body if row.cells and not row.is_blank]
    longer = Counter(len(cells) - width for cells in rows if len(cells) > width and not "".join(cells[width:]).strip())
    return next((spare for spare, count in longer.items() if 2 * count >= len(rows)), 0)


def returns_end_rows(data: Array, dialect: Dialect) -> bool:
    """Whether a CR alone ends a row in `data`, which has LFs too, or is part of a value.

    `dialect` has the delimiter, if that is known. A CR ends rows if more rows then have the usual width.
    """
    returns = np.flatnonzero(data == _CR)
    following = data.take(returns + 1, mode="clip")
    lone = returns[(following != _LF) & (following != _CR)]
    if dialect.quoting:
        lone = lone[np.searchsorted(np.flatnonzero(data == ord('"')), lone) % 2 == 0]
    if not len(lone):
        return False
    feeds = np.flatnonzero(data == _LF)
    if len(lone) >= len(feeds) and not any(ord(each) in data for each in dialect.delimiter or _DELIMITERS):
        return True
    # From a few lines above the first such CR.
    above = int(np.searchsorted(feeds, lone[0])) - _LINES // 2
    start = feeds[above] + 1 if above >= 0 else 0
    all_ends = np.union1d(feeds, returns[following != _LF])
    stop = int(np.append(all_ends[all_ends >= start] + 1, len(data))[:_LINES][-1])

    def most_rows(ends: Rows, lone_return: bool) -> int:
        stops = np.union1d(ends[(ends >= start) & (ends < stop)] + 1, [stop])
        text, best = Text(data[start:stop], stops - start), 0
        for delimiter in dialect.delimiter or _DELIMITERS:
            rows = first_rows(text, True, dialect._replace(delimiter=delimiter, lone_return=lone_return))
            widths = Counter(len(row.cells) for row in rows if len(row.cells) > 1)
            best = max(best, *widths.values(), 0)
        return best

    return most_rows(all_ends, True) > most_rows(feeds, False)


def detect_dialect(text: Text, final: bool, dialect: Dialect, width: int | None, path: str) -> Dialect:
    """`dialect` with the delimiter that gives the most rows of one width, which is `width` if that is known."""
    if width == 1:
        return dialect
    scores: dict[str, tuple[bool, float]] = {}
    head = first_lines(text, 16 * _LINES).data[: 1 << 20].tobytes()
    for delimiter in _DELIMITERS:
        if delimiter.encode() in head:
            trials = [
                dialect._replace(delimiter=delimiter, spaced=spaced)
                for spaced in {False, f'{delimiter} "'.encode() in head}
            ]
            if score := max(_score(first_rows(text, final, trial), width) for trial in trials):
                scores[delimiter] = score
    best = [delimiter for delimiter, score in scores.items() if score == max(scores.values())]
    if len(best) > 1 and "," in best and not re.search(rb"(?<![0-9]),|,(?![0-9])", head):
        best.remove(",")
    if len(best) > 1:
        suffixes = path.lower().rpartition("/")[2].split(".")[1:]
        named = "\t" if {"tsv", "tab"} & set(suffixes) else "," if "csv" in suffixes else None
        if named not in best:
            raise Unreadable(f"{best[0]!r} and {best[1]!r} both cut the rows evenly; name the delimiter as field_delim")
        best = [str(named)]
    return dialect._replace(delimiter=best[0]) if best else dialect


def _score(rows: list[Row], width: int | None) -> tuple[bool, float] | tuple[()]:
    rows = [row for row in rows if len(row.cells) > 1 or not row.is_blank]
    if not rows:
        return ()
    widths = [len(row.cells) for row in rows]
    fits = width is not None and width in widths
    usual = width if fits and width else usual_width(rows)
    if usual == 1 and not fits:
        usual = widths[0]
    return (fits, widths.count(usual) / len(rows)) if usual > 1 else ()


def is_spaced(text: Text, final: bool, dialect: Dialect) -> bool:
    """Whether a space follows every delimiter, in the header too. A quoted field may do without."""
    if dialect.delimiter == " " or f"{dialect.delimiter} ".encode() not in first_lines(text, _LINES).data.tobytes():
        return False
    spaced = first_rows(text, final, dialect._replace(spaced=True))
    width, bounds = usual_width(spaced), [0, *first_lines(text, spaced[-1].last if spaced else 0).stops.tolist()]
    rows = [text.data[bounds[row.first] : bounds[row.last]].tobytes() for row in spaced if len(row.cells) == width]
    rows, delimiter = [re.sub(rb'"[^"]*"', b'"', row) for row in rows], dialect.delimiter.encode()
    unspaced = re.compile(re.escape(delimiter) + rb'[^ "\r\n]')
    return width > 1 and any(delimiter + b" " in row for row in rows[:1]) and not any(map(unspaced.search, rows))


def find_header(rows: list[Row], *, titles: bool, presumed: bool) -> Row | None:
    """The header, which may lie below `titles`. One that is only `presumed` to exist must not look like data."""
    filled = [number for number, row in enumerate(rows) if not row.is_blank]
    if not filled:
        return None
    width = usual_width(rows)
    whole = [row.cells for row in rows if len(row.cells) == width]
    used = sum(any(map(str.strip, column)) for column in zip(*whole, strict=True))
    at = next((n for n in filled if not (titles and _is_title(rows, n, width, used))), filled[0])
    header = rows[at]
    named = len(header.cells)
    if 0 < width < named and not "".join(header.cells[width:]).strip() and _all_have(rows[at + 1 :], width):
        # Only the header ends with a delimiter.
        header, named = header._replace(cells=header.cells[:width]), width
    widths = named, named + spare_fields(rows[at + 1 :], named)
    body = [row.cells[:named] for row in rows[at + 1 :] if len(row.cells) in widths and not row.is_blank]
    if header.problem:
        raise Unreadable(header.problem, header.first)
    if re.search("[\udc80-\udcff]", "".join(header.cells)):
        raise Unreadable(UNDECODABLE, header.first)
    if any("\r" in cell.replace("\r\n", "").strip() for cell in header.cells) and not body:
        raise Unreadable("the lines end in CR, and some in LF; save the file with one kind of line end", header.first)
    shown = f"{header.cells[:5]}"[:200]
    if at != filled[0] and (
        _looks_like_data(header.cells, body)
        or _may_be_one_column(rows[filled[0] : at], body)
        or _may_lack_names(rows[at - 1], header.cells, body)
    ):
        raise Unreadable(
            f"it is not clear whether the header is {shown} or a line above; "
            "pass skip_header_lines with the number of lines above the header, and field_delim",
            header.first,
        )
    if titles and _may_name_groups(header.cells, body):
        raise Unreadable(
            f"{shown} may be the header, or name groups of the columns in the next row; "
            "pass skip_header_lines with the number of lines above the header",
            header.first,
        )
    if presumed and _looks_like_data(header.cells, body):
        raise Unreadable(
            f"the first row, {shown}, looks like data; pass header=True if it names the columns, and otherwise "
            "column_names or a list as record_defaults",
            header.first,
        )
    return header


def _all_have(rows: list[Row], width: int) -> bool:
    return {len(row.cells) for row in rows if not row.is_blank} == {width}


def _is_title(rows: list[Row], number: int, width: int, used: int) -> bool:
    """Whether a row is a title, a note or the names of groups of columns."""
    row = rows[number]
    if row.problem or used < 2:
        return row.problem is not None and width > 1 and number + 1 < len(rows) and rows[number + 1].is_blank
    if len(row.cells) == width:
        # A spreadsheet pads every row. Only the first name is missing where pandas saved its index.
        if row.filled == used - 1 and not row.cells[0].strip():
            return False
        if row.filled <= used // 2:
            return True
        if row.filled >= used or row.filled > 2:
            return False
    elif row.filled == 1 or row.cells[0].startswith("#"):
        return True
    # Such as "Exported:,2024-01-31", or any short row with an empty one between it and the table.
    if row.cells[0].rstrip().endswith(":"):
        return True
    for later in rows[number + 1 :]:
        if later.is_blank or later.filled >= used or (len(later.cells) == width and len(row.cells) != width):
            return later.is_blank and len(row.cells) <= width
    return False


def _looks_like_data(names: list[str], body: list[list[str]]) -> bool:
    numbers = [name.strip() for name in names if _NUMBER.fullmatch(name)]
    are_labels = all(map(_YEAR.fullmatch, numbers)) or numbers == list(map(str, range(max(len(numbers), 2))))
    columns = list(zip(*body, strict=True))
    if not columns:
        return False
    over_numbers = [name for name, column in zip(names, columns, strict=True) if _holds_only_numbers(column)]
    if any(name.strip() and not _NUMBER.fullmatch(name) for name in over_numbers):
        return False
    if any(name.strip() for name in over_numbers) and not are_labels:
        return True
    # A label such as "spam" beside a sentence.
    recurs = any(name and column.count(name) > 1 for name, column in zip(names, columns, strict=True))
    return recurs and max(map(len, names)) > 40


def _may_name_groups(names: list[str], body: list[list[str]]) -> bool:
    """Some names are missing, and the next row is all words, even above numbers."""
    if not body or not names[0].strip() or all(map(str.strip, names)):
        return False
    all_words = all(cell.strip() and not _NUMBER.fullmatch(cell) for cell in body[0])
    return all_words and any(map(_holds_only_numbers, zip(*body[1:], strict=True)))


def _holds_only_numbers(column: tuple[str, ...]) -> bool:
    cells = [cell for cell in column if cell.strip()]
    return bool(cells) and all(map(_NUMBER.fullmatch, cells))


def _may_be_one_column(above: list[Row], body: list[list[str]]) -> bool:
    """A single word right above rows of text may name one column, whose values hold the delimiter."""
    one_word = len(above) == 1 and len(above[0].cells) == 1 and " " not in above[0].cells[0].strip()
    return one_word and not any(map(_holds_only_numbers, zip(*body, strict=True)))


def _may_lack_names(above: Row, names: list[str], body: list[list[str]]) -> bool:
    """A padded title looks like a header with few names. Only a name that is unlike its column tells them apart."""
    if above.is_blank or len(above.cells) != len(names):
        return False
    return not any(map(_stands_out, names, zip(*body, strict=True)))


def _stands_out(name: str, column: tuple[str, ...]) -> bool:
    if not name.strip() or not _holds_only_numbers(column):
        return False
    return not _NUMBER.fullmatch(name) or bool(_YEAR.fullmatch(name) and not any(map(_YEAR.fullmatch, column)))
