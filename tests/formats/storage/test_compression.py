import bz2
import errno
import gzip
import io
import logging
import lzma
import struct
import sys
import tracemalloc
import zlib
from importlib import import_module
from random import Random

import pyarrow
import pytest
from record_reading import read, read_every_way

import feedline as fl
from feedline.formats import kernels
from feedline.formats.columns.blocks import BLOCK_BYTES
from feedline.formats.fixed_length import FixedLengthFormat
from feedline.formats.storage import byte_streams as streams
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

zstd = import_module("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")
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

        def fileno(self):
            raise io.UnsupportedOperation

    path.write_bytes(COMPRESS[name](DATA))
    monkeypatch.setattr(streams, "open_file", Failing)
    with pytest.raises(type(failure), match=failure.args[-1]):
        read(TFRecordFormat(name), path)


@pytest.mark.skipif(sys.platform != "linux", reason="reading address 0 in /proc stands for a bad sector")
def test_a_disk_that_fails_under_arrow_is_not_damage(path, monkeypatch):
    path.write_bytes(COMPRESS["ZSTD"](DATA))
    with open("/proc/self/mem", "rb") as unreadable:

        class Failing(io.FileIO):
            def fileno(self):
                return unreadable.fileno()

        monkeypatch.setattr(streams, "open_file", Failing)
        with pytest.raises(OSError, match="Input/output error"):
            read(TFRecordFormat("ZSTD"), path)


def test_a_gzip_header_may_lie_across_two_reads(path):
    """ISA-L loses its place in such a header."""
    header = b"\x1f\x8b\x08\x0a" + bytes(6) + b"name\0"
    second = header + struct.pack("<H", zlib.crc32(header) & 0xFFFF) + gzip.compress(DATA[72:])[10:]
    for before in range(1, len(header)):
        path.write_bytes(gzip.compress(DATA[:72]).ljust((1 << 16) - before, b"\0") + second)
        assert read(TFRecordFormat(), path)[::2] == (RECORDS, [])


def test_long_windows_are_read(path):
    long = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 15})
    frame = bytearray(long.compress(DATA) + long.flush())
    frame[5] = (31 - 10) << 3
    path.write_bytes(COMPRESS["ZSTD"](DATA * 3000) + frame + frame)
    assert read(TFRecordFormat(), path)[::2] == (RECORDS * 3002, [])
    path.write_bytes(frame + frame[:-1])
    assert "cut short" in read(TFRecordFormat(), path).damage[0][1]
    xz = bytearray(COMPRESS["XZ"](DATA))
    xz[16] = 36  # a dictionary of 1 GiB
    xz[20:24] = struct.pack("<I", zlib.crc32(xz[12:20]))
    path.write_bytes(xz)
    assert read(TFRecordFormat(), path)[::2] == (RECORDS, [])


def with_preset_dictionary():
    packer = zlib.compressobj(zdict=b"record")
    return packer.compress(DATA) + packer.flush()


UNSUPPORTED = [
    (pyarrow.compress(DATA, "lz4", asbytes=True), "LZ4"),
    (lzma.compress(DATA, lzma.FORMAT_ALONE, preset=0), "LZMA"),
    (b"PK\x03\x04\x14\0" + DATA, "zip"),
    (b"Salted__" + DATA, "encrypted"),
    (b"\x8c\x0d\x04\x09\x03\x02" + DATA, "encrypted"),
    (b"age-encryption.org/v1\n-> X25519 " + DATA, "encrypted"),
    # A frame that names dictionary 7.
    (b"\x28\xb5\x2f\xfd\x21\x07\x01\x09\x00\x00a", "dictionary"),
    (with_preset_dictionary(), "dictionary"),
]


@pytest.mark.parametrize("name", ["TextLine", "Csv", "JsonLines", "Tar", "TFRecord", "RecordIO"])
def test_a_sound_file_that_cannot_be_read_is_not_called_damaged(tmp_path, caplog, name):
    source = getattr(fl, f"{name}Dataset")
    for number, (data, kind) in enumerate(UNSUPPORTED):
        (path := tmp_path / str(number)).write_bytes(data)
        with pytest.raises(fl.DataLossError, match=kind):
            list(source(path))
        with caplog.at_level(logging.WARNING):
            assert list(source(path, on_corrupt="skip")) == []
    assert len(caplog.messages) == len(UNSUPPORTED)
    assert not [text for text in caplog.messages if "damaged" in text.replace(str(tmp_path), "") or "again" in text]


def test_the_wrong_compression_type_is_not_damage(path):
    path.write_bytes(COMPRESS["XZ"](DATA))
    with pytest.raises(fl.DataLossError, match="compressed with XZ, not GZIP; correct"):
        list(fl.TFRecordDataset(path, "GZIP"))
    path.write_bytes(b"Salted__ peanuts")
    assert list(fl.TextLineDataset(path, "")) == ["Salted__ peanuts"]
