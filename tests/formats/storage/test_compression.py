import bz2
import errno
import gzip
import io
import lzma
import tracemalloc
import zlib
from random import Random

import pyarrow
import pytest
from record_reading import read, read_every_way

from feedline.formats import kernels
from feedline.formats.columns.blocks import BLOCK_BYTES
from feedline.formats.fixed_length import FixedLengthFormat
from feedline.formats.storage import byte_streams as streams
from feedline.formats.storage import compression
from feedline.formats.storage.compression import check_compression_type
from feedline.formats.text import TextFormat
from feedline.formats.tfrecord import TFRecordFormat

COMPRESS = {
    "GZIP": gzip.compress,
    "ZLIB": zlib.compress,
    "BZ2": bz2.compress,
    "XZ": lambda data: lzma.compress(data, preset=0),
    "ZSTD": lambda data: pyarrow.compress(data, "zstd", asbytes=True),
}
RECORDS = [b"record %d" % number for number in range(6)]
DATA = b"".join(map(kernels.frame_tfrecord, RECORDS))

each_kind = pytest.mark.parametrize("name", COMPRESS)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data"


@each_kind
def test_every_member_is_read(path, name):
    path.write_bytes(b"".join(map(COMPRESS[name], [b"one\ntw", b"", b"o\nthree"])))
    records, _, damage = read_every_way(TextFormat(), path)
    assert (records, damage) == (["one", "two", "three"], [])


@each_kind
def test_cut_at_every_offset(path, name):
    first, second = COMPRESS[name](DATA[:72]), COMPRESS[name](DATA[72:])
    for size in set(range(len(first + second))) - {len(first)}:
        path.write_bytes((first + second)[:size])
        records, _, damage = read(TFRecordFormat(name), path)
        assert records == RECORDS[: len(records)]
        assert len(records) >= (3 if size > len(first) else 0)
        assert [before for before, _ in damage] == [len(records)]


@each_kind
def test_a_flipped_bit_never_gives_wrong_records(path, name):
    data = COMPRESS[name](DATA)
    for offset in range(len(data)):
        path.write_bytes(data[:offset] + bytes([data[offset] ^ 1 << offset % 8]) + data[offset + 1 :])
        records, _, damage = read(TFRecordFormat(), path)
        assert set(records) <= set(RECORDS)
        assert damage or records == RECORDS


@each_kind
def test_a_damaged_later_member_is_not_the_end(path, name):
    path.write_bytes(COMPRESS[name](DATA[:72]) + b"\xff" + COMPRESS[name](DATA[72:])[1:])
    records, _, damage = read(TFRecordFormat(name), path)
    assert (records, len(damage)) == (RECORDS[:3], 1)


@each_kind
def test_a_long_stream_resumes_and_reports_a_cut(path, name):
    lines = [Random(number).randbytes(500).hex() for number in range(1200)]
    data = COMPRESS[name]("\n".join(lines).encode())
    path.write_bytes(data)
    records, places, damage = read(TextFormat(), path)
    assert (records, damage) == (lines, [])
    assert read(TextFormat(), path, places[999]) == (lines[1000:], places[1000:], [])
    path.write_bytes(data[:-100])
    records, _, [(before, _)] = read(TextFormat(), path)
    assert records == lines[:before]
    assert before > 800


def test_zeros_after_a_stream_are_padding_and_anything_else_is_damage(path):
    path.write_bytes(gzip.compress(DATA) + bytes(100_000))
    assert read(TFRecordFormat(), path)[::2] == (RECORDS, [])
    path.write_bytes(gzip.compress(DATA) + b"junk")
    records, _, damage = read(TFRecordFormat(), path)
    assert (records, len(damage)) == (RECORDS, 1)


@pytest.mark.parametrize("line", ["x^2 + y^2", "x^", "HK", "HKEY_LOCAL_MACHINE", "8O", "(S)", "XG", "BZh9 is text"])
@pytest.mark.parametrize("count", [1, 100])
def test_text_that_starts_like_a_compressed_stream(path, line, count):
    path.write_text(f"{line}\n" * count)
    assert read(TextFormat(), path)[::2] == ([line] * count, [])


def test_memory_stays_flat_however_far_a_stream_expands(path):
    path.write_bytes(gzip.compress(bytes(40 * BLOCK_BYTES), 1))
    tracemalloc.start()
    try:
        blocks = FixedLengthFormat(4096, compression_type="GZIP").read(str(path), None, pytest.fail)
        count = sum(len(block) for block, _ in blocks)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert count * 4096 == 40 * BLOCK_BYTES
    assert peak < 8 * BLOCK_BYTES


def test_names_are_normalized():
    assert [check_compression_type(name) for name in (None, "", "gzip", b"ZLIB")] == [None, "", "GZIP", "ZLIB"]


@each_kind
@pytest.mark.parametrize("failure", [OSError(errno.EIO, "Input/output error"), TimeoutError("no answer")])
def test_a_failing_disk_is_not_damage(path, monkeypatch, name, failure):
    class Failing(io.FileIO):
        def read(self, size=-1):
            raise failure

    path.write_bytes(COMPRESS[name](DATA))
    for module in compression, streams:
        monkeypatch.setattr(module, "open_file", Failing)
    with pytest.raises(type(failure), match=failure.args[-1]):
        read(TFRecordFormat(name), path)
