"""CSV files. A place is `[rows before, offset in the decompressed stream, lines before]`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np

from feedline.formats.columns.blocks import BLOCK_BYTES, Block, Rows, StructBlock
from feedline.formats.columns.trees import Branch
from feedline.formats.csv.columns import convert_all, gaps_in
from feedline.formats.csv.detect import Known, Survey, survey
from feedline.formats.csv.detect_layout import Unreadable, returns_end_rows
from feedline.formats.csv.encoding import SAMPLE_BYTES, detect_layout, whole_lines
from feedline.formats.csv.options import CsvOptions
from feedline.formats.csv.syntax import (
    JOINS_ROWS,
    NEVER_CLOSED,
    TOO_LONG,
    UNDECODABLE,
    Cut,
    Dialect,
    Frames,
    Text,
    cut,
    first_swallowing,
    frame,
)
from feedline.formats.errors import BadRowError, DataLossError
from feedline.formats.records.format import (
    LARGE_PIECE_BYTES,
    OnDamage,
    Place,
    RecordFormat,
    Records,
    RecordsIterator,
    warn_once,
)
from feedline.formats.records.stream_format import resume_at
from feedline.formats.storage.byte_streams import ByteWindow, StreamDamage
from feedline.formats.storage.compression import check_compression_type, open_stream
from feedline.formats.text_layout import TextLayout, pass_line

_MOST_HEADING_LINES = 1 << 16


@dataclass(frozen=True)
class CsvFormat(RecordFormat):
    unit: ClassVar[str] = "row"

    options: CsvOptions
    compression_type: str | None = None
    known: Known = field(default_factory=Known)

    def __post_init__(self) -> None:
        object.__setattr__(self, "compression_type", check_compression_type(self.compression_type))
        super().__post_init__()

    def settings(self) -> dict[str, Any]:
        return self.options.settings()

    def survey(self, path: str, on_damage: OnDamage) -> Survey | None:
        with closing(_CsvReader(self, path, on_damage)) as reader:
            try:
                return reader.begin(self.known._replace(learning=True))
            except (StreamDamage, Unreadable) as error:
                failure = reader.failure(error)
        on_damage(failure)
        return None

    def read(self, path: str, place: Place | None, on_damage: OnDamage) -> RecordsIterator:
        with closing(_CsvReader(self, path, on_damage)) as reader:
            try:
                if found := reader.begin(self.known):
                    yield from reader.rows(found, place)
                return
            except (StreamDamage, Unreadable) as error:
                failure = reader.failure(error)
        on_damage(failure)


class _Piece(NamedTuple):
    """Whole rows, the offset in the file after each line, and the number of lines above."""

    text: Text
    frames: Frames
    ends: Rows
    lines: int


class _Parsed(NamedTuple):
    """The values of a piece's rows, and the offset after each row."""

    block: Block
    misfits: dict[int, str]
    rows: Cut
    ends: Rows
    lines: int
    swallowing: int | None


def _is_large(piece: _Piece | BadRowError) -> bool:
    return isinstance(piece, _Piece) and len(piece.text.data) >= LARGE_PIECE_BYTES


class _CsvReader:
    """One pass over one file."""

    _layout: TextLayout

    def __init__(self, csv: CsvFormat, path: str, on_damage: OnDamage) -> None:
        self._csv, self._path, self._on_damage = csv, path, on_damage
        self._stream = open_stream(path, csv.compression_type)
        self._window = ByteWindow(self._stream)
        self._rows = self._lines = self._data_offset = self._last_line = 0
        self._warned = False

    def close(self) -> None:
        self._stream.close()

    def begin(self, known: Known) -> Survey | None:
        window, options = self._window, self._csv.options
        layout = self._layout = detect_layout(window, options.encoding)
        window.advance(layout.mark_bytes)
        if not layout.lone_return_ends_line:
            either = layout._replace(lone_return_ends_line=True)
            sample, dialect = window.peek(SAMPLE_BYTES), Dialect(options.field_delim or "", options.use_quote_delim)
            if b"\r" in bytes(sample) and returns_end_rows(whole_lines(sample, either, True)[0].data, dialect):
                layout = self._layout = either
        size = SAMPLE_BYTES
        while True:
            # One byte more, so that a file of exactly this size is known to end here.
            data = window.peek(size + 1)
            final = window.at_end and len(data) <= size
            text, ends = whole_lines(data[:size], layout, final)
            hopeless = size >= 16 * SAMPLE_BYTES and len(ends) > _MOST_HEADING_LINES
            last_try = len(data) <= size or size >= self._longest_wait or hopeless
            if last_try or len(ends) > (options.skip_header_lines or 0) + options.has_header:
                found = survey(text, final, options, known, layout.lone_return_ends_line, self._path)
                if found is not None and (last_try or not found.guessed):
                    if found.heading_lines <= len(ends):
                        self._data_offset = window.offset + int(ends[: found.heading_lines][-1:].sum())
                        return found
                    found = None
                if final:
                    return None
                if len(data) <= size:
                    window.fill()
                if last_try:
                    raise Unreadable(NEVER_CLOSED if hopeless else TOO_LONG)
            del data, text
            size = min(4 * size, max(self._longest_wait, SAMPLE_BYTES))

    @property
    def _longest_wait(self) -> int:
        """A row with no end in this many bytes is too long, even as UTF-8 and without its line end."""
        return (self._csv.max_record_bytes + 4) * len(self._layout.line_feed)

    def rows(self, found: Survey, place: Place | None) -> RecordsIterator:
        self._rows, offset, self._lines = place or (0, self._data_offset, found.heading_lines)
        self._last_line = self._lines
        resume_at(self._window, offset - self._window.offset)
        for parsed in self._csv.parsers.map(partial(self._parse, found), self._pieces(found), _is_large):
            if isinstance(parsed, BadRowError):
                self._on_damage(parsed)
                self._rows += 1
            else:
                self._warn_of_doubts(found, parsed)
                yield from self._deliver(parsed)

    def _pieces(self, found: Survey) -> Iterator[_Piece | BadRowError]:
        window, layout, shape = self._window, self._layout, found.shape
        # Each column of a piece costs some microseconds, so a wide file's pieces must hold enough rows.
        usual_span = span = BLOCK_BYTES * min(1 + shape.width // 256, 16)
        width = shape.width if found.loose_quotes else None
        while True:
            final = window.at_end and len(window.data) <= span
            text, ends = whole_lines(window.data[:span], layout, final)
            frames = frame(text, shape.dialect, final, width, self._csv.max_record_bytes)
            if len(frames.lines):
                window.give_away()
                yield _Piece(text, frames, ends + window.offset, self._lines)
                lines = int(frames.lines[-1])
                window.advance(int(ends[lines - 1]))
                self._lines += lines
                window.peek(span := usual_span)
                continue
            del text
            if final:
                return
            too_long = min(span, len(window.data)) >= self._longest_wait
            if problem := TOO_LONG if too_long else self._await_quote(int(ends[-1])) if len(ends) else None:
                yield self._bad_row(self._lines, problem)
                pass_line(window, layout)
                self._lines, span = self._lines + 1, usual_span
            elif len(window.data) >= span:
                span = min(2 * span, self._longest_wait)
            else:
                window.fill(span)

    def _await_quote(self, searched: int) -> str | None:
        """Reads on until a quote might close the open field, without cutting lines. Says why if none comes."""
        window, quote = self._window, max('"'.encode(str(self._layout.encoding)))
        while searched < self._longest_wait:
            if searched < len(window.data):
                piece = window.data[searched : searched + SAMPLE_BYTES]
                if quote in piece.tobytes():
                    return None
                searched += len(piece)
                del piece
            elif window.at_end:
                return NEVER_CLOSED
            else:
                window.fill(self._longest_wait)
        return TOO_LONG

    def _parse(self, found: Survey, piece: _Piece | BadRowError) -> _Parsed | BadRowError:
        """It may run on any thread."""
        if isinstance(piece, BadRowError):
            return piece
        rows = cut(piece.text, piece.frames, found.shape)
        block, misfits = self._block(found, rows.columns)
        swallowing = first_swallowing(piece.text, rows, found.shape)
        return _Parsed(block, misfits, rows._replace(columns=[]), piece.ends[rows.lasts - 1], piece.lines, swallowing)

    def _warn_of_doubts(self, found: Survey, parsed: _Parsed) -> None:
        if self._warned or not len(parsed.ends):
            return
        firsts, lasts = parsed.rows.firsts + parsed.lines, parsed.rows.lasts + parsed.lines
        if parsed.swallowing is not None:
            self._warned = True
            warn_once(f"{self._path}, line {parsed.lines + parsed.swallowing + 1}: {JOINS_ROWS}.")
        elif found.shape.width == 1:
            before, self._last_line = np.append(self._last_line, lasts[:-1]), int(lasts[-1])
            # Blank lines after the last row shift nothing.
            if len(blank := before[before < firsts]):
                self._warned, skip = True, f", skip_header_lines={found.heading_lines}" * bool(found.heading_lines)
                warn_once(
                    f"{self._path}, line {blank[0] + 1}: a blank row is dropped, though in a file of one column it may "
                    f"be a missing value. To keep such rows, use TextLineDataset(path{skip}).decode_csv([default])."
                )

    def _deliver(self, parsed: _Parsed) -> Iterator[Records]:
        block, misfits, rows, ends, lines, _ = parsed
        count, problems = len(ends), rows.problems
        if misfits:
            sound = np.delete(np.arange(count), list(problems))
            problems = problems | {int(sound[row]): problem for row, problem in misfits.items()}
        places = partial(_place_after, self._rows, ends, rows.lasts + lines)
        start = uncut = 0
        for stop in [*sorted(problems), count]:
            if stop > start:
                yield Records(
                    block if stop - start == count else block.slice(start - uncut, stop - uncut), partial(places, start)
                )
            if stop < count:
                self._on_damage(self._bad_row(lines + int(rows.firsts[stop]), problems[stop], self._rows + stop == 0))
            start, uncut = stop + 1, uncut + (stop in rows.problems)
        self._rows += count

    def _block(self, found: Survey, cells: list[Any]) -> tuple[Block, dict[int, str]]:
        """The values, and the first misfit of each row that has one."""
        options, columns = self._csv.options, list(found.schema.values())
        converted = convert_all(cells[: len(columns)], columns, found.numerals, options.na_values)
        each_columns = [problems for _, problems in converted]
        for texts in cells[len(columns) :]:
            unnamed = "it has a value, and the column has no name; give it one, or choose with select_cols"
            filled = np.flatnonzero(~gaps_in(texts, ())).tolist()
            each_columns.append({row: unnamed for row in filled if texts[row].as_py().strip()})
        misfits: dict[int, str] = {}
        for label, problems in zip(found.labels, each_columns, strict=True):
            for row, problem in problems.items():
                misfits.setdefault(row, f"column {label}: {problem}")
        branch = Branch(dict if options.gives_dicts else tuple, tuple(found.schema))
        return StructBlock(branch, [values for values, _ in converted]), misfits

    def failure(self, error: StreamDamage | Unreadable) -> DataLossError:
        if isinstance(error, Unreadable):
            return self._bad_row(error.line, error.problem)
        return error.reported_as(f"{self._path}, line {self._lines + 1}: {error}")

    def _bad_row(self, line: int, problem: str, is_first: bool = False) -> BadRowError:
        if problem == TOO_LONG:
            problem = (
                f"the row is longer than max_record_bytes={self._csv.max_record_bytes}, or a quote in it is never "
                "closed; raise that if the file is sound, or pass use_quote_delim=False"
            )
        elif problem == UNDECODABLE:
            remedy = 'pass the encoding that the file was saved in, such as encoding="cp1252"'
            problem = (
                f"it is not valid {self._layout.encoding}; {'mend the line' if self._layout.mark_bytes else remedy}"
            )
        elif is_first and not self._csv.options.has_header:
            problem += ". If this line is a header or a title, pass header=True or skip_header_lines"
        joint = "," if problem.startswith("column ") else ":"
        return BadRowError(f"{self._path}, line {line + 1}{joint} {problem}")


def _place_after(passed: int, ends: Rows, lines: Rows, start: int, row: int) -> Place:
    return [passed + start + int(row) + 1, int(ends[start + row]), int(lines[start + row])]
