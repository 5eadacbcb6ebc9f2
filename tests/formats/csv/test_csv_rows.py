"""The CSV reader against Python's `csv` module, and its quick paths against its plain ones."""

import csv
import io
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import feedline as fl
from feedline.formats import kernels
from feedline.formats.csv import columns as csv_columns
from feedline.formats.csv import format as csv_files
from feedline.formats.csv import syntax as csv_rows
from feedline.formats.storage import byte_streams as streams

PIECES = ["a", "é", "1", " ", '"', '""', ",", ",", "\t", ";", "\n", "\n", "\r\n", "\r", "\0", "\ufeff", "\u2028"]
CELLS = st.lists(st.sampled_from(PIECES), max_size=4).map("".join)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("csv") / "data.csv"


def read(path, *arguments, place=None, **options):
    """Rows with their places, and the lines of damage, in the order that they came."""
    events = []
    record_format = fl.CsvDataset(path, *arguments, **options)._plan.reading.format
    for block, place_after in record_format.read(
        str(path), place, lambda error: events.append(str(error).split(": ")[0])
    ):
        events.extend((row, place_after(number)) for number, row in enumerate(block.elements()))
    return events


def plain_frame(*arguments):
    with mock.patch.object(csv_rows, "_is_regular", return_value=False):
        return csv_rows.frame(*arguments)


def read_every_way(path, *arguments, **options):
    """The events, once they have proved the same in tiny blocks, without Arrow, and from every place."""
    whole = read(path, *arguments, **options)
    with mock.patch.object(csv_files, "frame", plain_frame):
        assert read(path, *arguments, **options) == whole
    for size in 1, 7:
        with mock.patch.object(csv_files, "BLOCK_BYTES", size), mock.patch.object(streams, "BLOCK_BYTES", size):
            assert read(path, *arguments, **options) == whole
    for done, event in enumerate(whole, 1):
        if not isinstance(event, str):
            assert read(path, *arguments, place=event[1], **options) == whole[done:]
    return whole


@settings(max_examples=120)
@given(
    rows=st.integers(1, 3).flatmap(lambda n: st.lists(st.tuples(*[CELLS] * n), min_size=1, max_size=5)),
    delimiter=st.sampled_from(",\t;"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    encoding=st.sampled_from(["utf-8-sig", "utf-16", "utf-32"]),
)
def test_whatever_csv_writer_writes_reads_back(path, rows, delimiter, quoting, encoding):
    with open(path, "w", newline="", encoding=encoding) as file:
        csv.writer(file, delimiter=delimiter, quoting=quoting).writerows(rows)
    defaults = [""] * len(rows[0])
    events = read_every_way(path, defaults, field_delim=delimiter)
    assert [event[0] for event in events] == rows
    if delimiter == ",":
        assert list(fl.CsvDataset(path, defaults)) == rows


@settings(max_examples=250)
@given(
    text=st.lists(st.sampled_from([*PIECES, "\udcff"]), max_size=24).map("".join),
    width=st.integers(1, 2),
    quoting=st.booleans(),
    limit=st.sampled_from([3, 1 << 30]),
    encoding=st.sampled_from(["utf-8", "utf-16-le"]),
    header=st.booleans(),
)
def test_any_text_is_read_alike_by_every_path(path, text, width, quoting, limit, encoding, header):
    names = ",".join("xy"[:width]) + "\n"
    path.write_bytes(("\ufeff" + names * header + text).encode(encoding, "surrogatepass"))
    defaults = dict.fromkeys("xy"[:width], "") if header else [""] * width
    options = {"field_delim": ",", "use_quote_delim": quoting, "max_record_bytes": limit, "header": header}
    events = read_every_way(path, defaults, skip_header_lines=0, **options)
    if not header and not any(isinstance(event, str) for event in events) and "\r" not in text.replace("\r\n", ""):
        model = csv.reader(io.StringIO(text, newline=""), quoting=csv.QUOTE_MINIMAL if quoting else csv.QUOTE_NONE)
        whole = [tuple(row[:width]) for row in model if len(row) >= width and not "".join(row[width:]).strip()]
        assert [row for row, _ in events] == whole


NUMBERS = st.lists(st.sampled_from([*"0019.,-+e x_()", "nan", "inf", "38", "99999999999"]), max_size=4).map("".join)


@settings(max_examples=600)
@given(
    cell=NUMBERS | st.floats().map(repr) | st.integers(-(2**64), 2**64).map(str),
    dtype=st.sampled_from(["int8", "uint16", "int64", "uint64", "float16", "float32", "float64"]),
    decimal=st.sampled_from(".,"),
    inferred=st.booleans(),
)
def test_a_number_does_not_depend_on_its_neighbours(cell, dtype, decimal, inferred):
    column, numerals = csv_columns.Column(np.dtype(dtype), None, inferred), csv_columns.Numerals(decimal)
    outcomes = []
    for neighbour in "1", "not a number":
        block, problems = csv_columns.convert(csv_columns.text_column([cell, neighbour]), column, numerals, ())
        outcomes.append(problems.get(0) or block.elements()[0])
    fl.testing.assert_same(*outcomes)
    if decimal == "." and not inferred:
        for lines in f'"{cell}"', [f'"{cell}"'] * 40:
            try:
                fl.testing.assert_same(np.ravel(fl.decode_csv(lines, [column.dtype]))[0], outcomes[0])
            except fl.InvalidArgumentError as error:
                assert str(error).endswith(outcomes[0])
    if isinstance(outcomes[0], np.number):
        parse = float if "float" in dtype else int
        fl.testing.assert_same(outcomes[0], np.dtype(dtype).type(parse(cell.replace(",", "."))))


@given(rows=st.lists(st.tuples(CELLS, st.integers(-9, 9)), min_size=1, max_size=3), as_bytes=st.booleans())
def test_decode_csv_reads_back_one_row_or_many(rows, as_bytes):
    rows, lines = rows * 20, []
    for row in rows:
        out = io.StringIO()
        csv.writer(out).writerow(row)
        lines.append(out.getvalue()[:-2].encode() if as_bytes else out.getvalue()[:-2])
    assert fl.decode_csv(lines[0], ["", 0]) == rows[0]
    assert list(zip(*fl.decode_csv(lines, ["", 0]), strict=True)) == rows


@settings(max_examples=100)
@given(
    cells=st.lists(NUMBERS | st.floats(-1e5, 1e5).map(repr) | st.integers(-300, 300).map(str), min_size=3, max_size=3),
    declared=st.lists(st.sampled_from([np.uint8, np.int64(7), np.float16, 0.5, float]), min_size=2, max_size=2),
    inferred=st.booleans(),
)
def test_rows_of_numbers_are_read_alike_without_the_kernel(path, cells, declared, inferred):
    path.write_text("a;b;c\n1;x;2.5\n" + ";".join(cells))
    options = {"select_cols": ["c", "a"], "header": True, "field_delim": ";", "decimal": ".", "thousands": ""}
    with mock.patch.object(csv_files, "SAMPLE_BYTES", 14):
        quick = read(path, None if inferred else declared, **options)
        with mock.patch.object(kernels, "parse_number_rows", return_value=None):
            assert repr(read(path, None if inferred else declared, **options)) == repr(quick)
