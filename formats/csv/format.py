"""CSV files. A place is `[rows before, offset in the decompressed stream, lines before]`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar

import numpy as np

from feedline.formats.columns.blocks import BLOCK_BYTES, Block, Rows, StructBlock
from feedline.formats.columns.trees import Branch
from feedline.formats.csv.columns import convert, gaps_in
from feedline.formats.csv.detect import Known, Survey, survey
from feedline.formats.csv.detect_layout import Unreadable
from feedline.formats.csv.encoding import SAMPLE_BYTES, detect_layout, whole_lines
from feedline.formats.csv.options import CsvOptions
from feedline.formats.csv.syntax import NEVER_CLOSED, TOO_LONG, UNDECODABLE, Cut, cut, frame
from feedline.formats.errors import BadRowError, DataLossError
from feedline.formats.records.format import OnDamage, Place, RecordFormat, Records, RecordsIterator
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


class _CsvReader:
    """One pass over one file."""

    _layout: TextLayout

    def __init__(self, csv: CsvFormat, path: str, on_damage: OnDamage) -> None:
        self._csv, self._path, self._on_damage = csv, path, on_damage
        self._stream = open_stream(path, csv.compression_type)
        self._window = ByteWindow(self._stream)
        self._rows = self._lines = self._data_offset = 0

    def close(self) -> None:
        self._stream.close()

    def begin(self, known: Known) -> Survey | None:
        window, options = self._window, self._csv.options
        layout = self._layout = detect_layout(window, options.encoding)
        window.advance(layout.mark_bytes)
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
        window, layout, shape = self._window, self._layout, found.shape
        self._rows, offset, self._lines = place or (0, self._data_offset, found.heading_lines)
        resume_at(window, offset - window.offset)
        span, width = BLOCK_BYTES, shape.width if found.loose_quotes else None
        while True:
            final = window.at_end and len(window.data) <= span
            text, ends = whole_lines(window.data[:span], layout, final)
            frames = frame(text, shape.dialect, final, width, self._csv.max_record_bytes)
            if len(frames.lines):
                rows, lines = cut(text, frames, shape), int(frames.lines[-1])
                yield from self._deliver(found, rows, ends[rows.lasts - 1] + window.offset)
                window.advance(int(ends[lines - 1]))
                self._lines += lines
                span = BLOCK_BYTES
                continue
            del text
            if final:
                return
            if min(span, len(window.data)) >= self._longest_wait:
                self._drop_line(TOO_LONG)
                span = BLOCK_BYTES
            elif len(ends) and (problem := self._await_quote(int(ends[-1]))):
                self._drop_line(problem)
                span = BLOCK_BYTES
            elif len(window.data) >= span:
                span = min(2 * span, self._longest_wait)
            else:
                window.fill(span)

    def _drop_line(self, problem: str) -> None:
        self._on_damage(self._bad_row(0, problem))
        pass_line(self._window, self._layout)
        self._rows, self._lines = self._rows + 1, self._lines + 1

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

    def _deliver(self, found: Survey, rows: Cut, ends: Rows) -> Iterator[Records]:
        count = len(ends)
        block, misfits = self._block(found, rows.columns)
        problems = rows.problems
        if misfits:
            sound = np.delete(np.arange(count), list(problems))
            problems = problems | {int(sound[row]): problem for row, problem in misfits.items()}
        places = partial(_place_after, self._rows, ends, rows.lasts + self._lines)
        start = uncut = 0
        for stop in [*sorted(problems), count]:
            if stop > start:
                yield Records(
                    block if stop - start == count else block.slice(start - uncut, stop - uncut), partial(places, start)
                )
            if stop < count:
                self._on_damage(self._bad_row(int(rows.firsts[stop]), problems[stop], self._rows + stop == 0))
            start, uncut = stop + 1, uncut + (stop in rows.problems)
        self._rows += count

    def _block(self, found: Survey, cells: list[Any]) -> tuple[Block, dict[int, str]]:
        """The values, and the first misfit of each row that has one."""
        options, columns = self._csv.options, list(found.schema.values())
        blocks: list[Block] = []
        misfits: dict[int, str] = {}
        for number, (texts, label) in enumerate(zip(cells, found.labels, strict=True)):
            if number < len(columns):
                values, problems = convert(texts, columns[number], found.numerals, options.na_values)
                blocks.append(values)
            else:
                unnamed = "it has a value, and the column has no name; give it one, or choose with select_cols"
                filled = np.flatnonzero(~gaps_in(texts, ())).tolist()
                problems = {row: unnamed for row in filled if texts[row].as_py().strip()}
            for row, problem in problems.items():
                misfits.setdefault(row, f"column {label}: {problem}")
        return StructBlock(Branch(dict if options.gives_dicts else tuple, tuple(found.schema)), blocks), misfits

    def failure(self, error: StreamDamage | Unreadable) -> DataLossError:
        if isinstance(error, Unreadable):
            return self._bad_row(error.line, error.problem)
        return DataLossError(f"{self._path}, line {self._lines + 1}: {error}")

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
        return BadRowError(f"{self._path}, line {self._lines + line + 1}{joint} {problem}")


def _place_after(passed: int, ends: Rows, lines: Rows, start: int, row: int) -> Place:
    return [passed + start + int(row) + 1, int(ends[start + row]), int(lines[start + row])]
