"""Files that claim, or expand to, far more than memory holds. Each is read under a cap on memory."""

import bz2
import gzip
import lzma
import struct
import tarfile
import zlib

import memory_cap
import pyarrow
import pytest
from recordio_writer import with_header

import feedline as fl
from feedline.formats import kernels

PIECE = 1 << 23
PIECES = 48
MEMBERS = {
    "gz": gzip.compress,
    "zz": zlib.compress,
    "bz2": bz2.compress,
    "xz": lambda data: lzma.compress(data, preset=0),
    "zst": lambda data: pyarrow.compress(data, "zstd", asbytes=True),
}
READ_EACH = """
    import pathlib, sys, pyarrow, feedline as fl
    from memory_cap import allow_megabytes

    pyarrow.decompress(pyarrow.compress(b"starts Arrow's allocator", "snappy"), 24, "snappy")
    allow_megabytes(200)
    options = {"max_record_bytes": int(sys.argv[1])} if sys.argv[1:] else {}
    for path in sorted(pathlib.Path().glob("*Dataset*")):
        try:
            print(path, sum(1 for _ in getattr(fl, path.name.partition(".")[0])(path, **options)), "records")
        except fl.DataLossError as error:
            print(error)
"""


@pytest.fixture
def read_capped(tmp_path, run_python):
    def read(files, *arguments):
        for name, data in files.items():
            (tmp_path / name).write_bytes(data)
        lines = run_python(READ_EACH, *arguments, env=memory_cap.environment()).stdout.splitlines()
        return dict(zip(sorted(files), lines, strict=True))

    return read


@pytest.fixture(scope="module")
def zeros():
    """For each codec, a few kilobytes that expand to twice the cap."""
    return {name: compress(bytes(PIECE)) * PIECES for name, compress in MEMBERS.items()}


def tfrecord_header(size):
    length = struct.pack("<Q", size)
    return length + kernels.frame_tfrecord(length)[-4:]


def tar_header(size, kind=tarfile.REGTYPE):
    info = tarfile.TarInfo("a.bin")
    info.size, info.type = size, kind
    return info.tobuf(tarfile.GNU_FORMAT)


def chunk_header(size):
    return struct.pack("<5I", 0x01020304, 0, 0, size, 1)


def claiming(size):
    return {
        "TFRecordDataset": tfrecord_header(size),
        "TarDataset": tar_header(size),
        "RecordIODataset.chunk": chunk_header(size),
        "RecordIODataset.record": with_header(struct.pack("<I", size), 1, "none"),
    }


def test_a_length_over_the_limit_is_refused_in_every_codec(read_capped, zeros):
    files = claiming(4 * 10**9)
    files |= {f"{name}.{codec}": MEMBERS[codec](head) + zeros[codec] for name, head in files.items() for codec in zeros}
    for name, message in read_capped(files).items():
        assert message.startswith(name)
        assert "4,000,000,000 bytes" in message
        assert "max_record_bytes" in message


def test_a_false_length_under_the_limit_allocates_nothing(read_capped):
    for message in read_capped({name: head + b"rest" * 9999 for name, head in claiming(10**9).items()}).values():
        assert "cut short" in message or "damaged" in message


def test_a_bomb_stops_at_the_limit_that_was_set(read_capped, zeros):
    size = PIECE * PIECES
    heads = {"TFRecordDataset": tfrecord_header(size), "TarDataset": tar_header(size), "TextLineDataset": b"no end"}
    files = {f"{name}.{codec}": MEMBERS[codec](head) + zeros[codec] for name, head in heads.items() for codec in zeros}
    files["RecordIODataset"] = with_header(gzip.compress(struct.pack("<I", size)) + zeros["gz"], 1, "gzip")
    for message in read_capped(files, PIECE).values():
        assert f"max_record_bytes={PIECE}" in message


def test_a_chunk_that_expands_beyond_memory_is_streamed(read_capped):
    record = gzip.compress(struct.pack("<I", 1 << 20) + bytes(1 << 20))
    files = {"RecordIODataset": with_header(record * 400, 400, "gzip")}
    assert read_capped(files) == {"RecordIODataset": "RecordIODataset 400 records"}


def test_the_formats_own_limits(read_capped):
    block = b"\xff\xff\xff\xff\x0f"
    snappy = b"\xff\x06\x00\x00sNaPpY" + struct.pack("<II", (len(block) + 4) << 8, 0) + block
    xz = bytearray(MEMBERS["xz"](b"data"))
    xz[16] = 40  # a dictionary of 4 GiB
    xz[20:24] = struct.pack("<I", zlib.crc32(xz[12:20]))
    found = read_capped(
        {
            "RecordIODataset": with_header(snappy, 1, "snappy"),
            "TarDataset": tar_header(10**9, tarfile.XHDTYPE),
            "TextLineDataset.xz": xz,
            # A frame that asks for a window of 2 GiB.
            "TextLineDataset.zst": b"\x28\xb5\x2f\xfd\x00\xa8\x09\x00\x00a",
        }
    )
    assert "the format allows 65,536" in found["RecordIODataset"]
    assert "the limit is 1,048,576" in found["TarDataset"]
    assert "limit" in found["TextLineDataset.xz"]
    assert "more memory for its window" in found["TextLineDataset.zst"]


def test_a_sample_of_countless_files(tmp_path, monkeypatch):
    monkeypatch.setattr("feedline.formats.webdataset._MAX_FIELDS", 10)
    with tarfile.open(tmp_path / "data", "w") as archive:
        for number in range(11):
            archive.addfile(tarfile.TarInfo(f"frame.{number}.jpg"))
    with pytest.raises(fl.DataLossError, match="'frame' has more than 10 files"):
        list(fl.TarDataset(tmp_path / "data"))
