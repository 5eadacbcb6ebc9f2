import gzip
import re
import tracemalloc
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from record_reading import read, read_every_way

import feedline as fl
from feedline.formats import text_layout as lines
from feedline.formats.columns.blocks import BLOCK_BYTES
from feedline.formats.errors import InvalidArgumentError
from feedline.formats.text import TextFormat


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data"


def lines_of(path, data, **options):
    path.write_bytes(data)
    records, _, damage = read_every_way(TextFormat(**options), path)
    assert not damage
    return records


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (b"", []),
        (b"\n", [""]),
        (b"\xef\xbb\xbf", []),
        (b"a\n\nb", ["a", "", "b"]),
        (b"a\r\nb\r\n", ["a", "b"]),
        (b"a\rb\nc\r\r\nd\r", ["a\rb", "c\r", "d\r"]),
        (b"a\r\rb\r", ["a", "", "b"]),
        ("a\u2028b\x85c\x0bd\x0ce\x1cf\n".encode(), ["a\u2028b\x85c\x0bd\x0ce\x1cf"]),
        (b"a\0\n\0\0\n", ["a\0", "\0\0"]),
    ],
)
def test_where_lines_end(path, data, expected):
    assert lines_of(path, data) == expected
    assert lines_of(path, data, encoding=None) == [line.encode() for line in expected]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("store", [bytes, gzip.compress])
def test_a_byte_order_mark_is_obeyed_and_dropped(path, encoding, end, store):
    # In UTF-16 the second line holds the bytes of LF and CR, across and within code units.
    expected = ["é😀", "\u0a41\u0100\u0a0d", "", "\ufeffkept"]
    assert lines_of(path, store(("\ufeff" + end.join(expected)).encode(encoding))) == expected


@pytest.mark.parametrize(
    ("encoding", "word"), [("cp1252", "café"), ("shift_jis", "表示"), ("utf-16-be", "é"), ("cp037", "é")]
)
def test_named_encodings(path, encoding, word):
    assert lines_of(path, f"{word}\r\nb\n".encode(encoding), encoding=encoding) == [word, "b"]


def test_utf16_with_no_mark_is_not_misread(path):
    path.write_bytes("first line\nsecond\n".encode("utf-16-le"))
    records, _, [(_, message)] = read(TextFormat(), path)
    assert records == []
    assert 'encoding="utf-16-le"' in message


@pytest.mark.parametrize(("returns", "count"), [(1023, 2), (1024, 1026)])
def test_a_lone_return_ends_lines_only_if_the_first_megabyte_has_no_line_feed(path, returns, count):
    path.write_bytes((b"x" * 1023 + b"\r") * returns + b"y\r\nz\n")
    records, places, _ = read(TextFormat(), path)
    assert (len(records), records[-1]) == (count, "z")
    assert read(TextFormat(), path, places[0]).records == records[1:]


@pytest.mark.parametrize(
    "data", [b"ok\ncaf\xe9\nfine\n", "\ufeffok\n\ud800\nfine".encode("utf-16-le", "surrogatepass")]
)
def test_an_undecodable_line_is_named_and_dropped_alone(path, data):
    path.write_bytes(data)
    records, places, [(before, message)] = read_every_way(TextFormat(), path)
    assert (records, [place[0] for place in places], before) == (["ok", "fine"], [1, 3], 1)
    assert message.startswith(f"{path}, line 2: ")
    assert "encoding=" in message


def test_header_lines_count_and_need_not_decode(path):
    path.write_bytes(b"caf\xe9\nunits\na\nb\n")
    assert read_every_way(TextFormat(skip_header_lines=2), path) == (["a", "b"], [[3, 13], [4, 15]], [])
    assert read(TextFormat(skip_header_lines=9), path) == ([], [], [])


def test_a_line_without_end_is_not_held(path):
    path.write_bytes(gzip.compress(b"a\n" + b"x" * (40 * BLOCK_BYTES) + b"\nb\n", 1))
    tracemalloc.start()
    try:
        records, _, [(_, message)] = read(TextFormat(max_record_bytes=1000), path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert records == ["a", "b"]
    assert "line 2: it is longer than max_record_bytes=1000" in message
    assert peak < 8 * BLOCK_BYTES


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    pieces=st.lists(st.sampled_from(["a", "é", "\n", "\r", "\r\n", "b" * 150]), max_size=16),
    encoding=st.sampled_from(["utf-8", "utf-16-be", "utf-32-le"]),
    headers=st.integers(0, 2),
    limit=st.sampled_from([2, 4, 150, 1 << 30]),
)
def test_random_text_against_a_regular_expression(tmp_path_factory, pieces, encoding, headers, limit):
    path = tmp_path_factory.getbasetemp() / "random-text"
    text = "".join(pieces)
    data = ("\ufeff" + text).encode(encoding)
    path.write_bytes(data)
    found = re.split("\r?\n" if "\n" in data[:256].decode(encoding, "ignore") else "\r\n|\r|\n", text)
    numbered = list(enumerate(found if found[-1] else found[:-1], 1))
    too_long = [number for number, line in numbered if len(line.encode(encoding)) > limit]
    with mock.patch.object(lines, "LINE_FEED_SEARCH_BYTES", 256):
        records, places, damage = read_every_way(TextFormat(None, "utf-8", headers, max_record_bytes=limit), path)
    got = [(place[0], record) for place, record in zip(places, records, strict=True)]
    assert got == [(number, line) for number, line in numbered[headers:] if number not in too_long]
    assert [int(re.search(r", line (\d+): ", message)[1]) for _, message in damage] == too_long


@pytest.mark.parametrize(
    "options", [{"encoding": "nonsense"}, {"encoding": "hex"}, {"encoding": 8}, {"skip_header_lines": -1}]
)
def test_bad_arguments(options):
    with pytest.raises(InvalidArgumentError, match=next(iter(options))):
        TextFormat(**options)


def test_settings_ignore_spelling_and_storage():
    assert TextFormat("GZIP", "UTF8").settings() == TextFormat().settings() != TextFormat(encoding=None).settings()


def test_text_and_bytes_stay_apart_in_one_shuffle(path):
    path.write_text("é\nb\n" * 20)
    both = fl.TextLineDataset(path) + fl.TextLineDataset(path, encoding=None)
    assert list(both.shuffle(8, seed=0)) == list(fl.Dataset.from_sequence(list(both)).shuffle(8, seed=0))
    assert next(iter(both.cache().batch(80))).tolist() == ["é", "b"] * 20 + ["é".encode(), b"b"] * 20
